"""CPU kernels, written in the SIMD language."""
