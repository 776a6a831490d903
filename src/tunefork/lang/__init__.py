"""The SIMD kernel language: Python code that builds LLVM IR. Chip-specific instructions stay in here."""
