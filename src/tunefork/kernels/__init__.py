"""Kernels: generators specialised to real shapes, each with its tunable parameters."""
