"""The memory-bound kernels: one body, and a description of each operation."""
