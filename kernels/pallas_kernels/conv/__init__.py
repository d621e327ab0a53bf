"""`conv2d`, as an implicit matmul."""
