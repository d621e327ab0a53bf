"""The `sweep` suite: matmuls over lists of shapes."""
