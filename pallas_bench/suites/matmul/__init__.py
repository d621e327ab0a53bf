"""The `matmul` suite, and the matmul case that the other suites of matmuls build on."""
