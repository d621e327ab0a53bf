"""`matmul`."""
