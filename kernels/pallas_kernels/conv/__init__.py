"""2-D convolution: an implicit GEMM on the matmul kernel, and Winograd's algorithm."""
