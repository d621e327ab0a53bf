"""The `quantized` suite: int4, FP8 and int8 matmuls."""
