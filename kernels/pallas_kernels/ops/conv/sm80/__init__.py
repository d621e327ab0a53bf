"""The convolution on the `mma.sync` matmul, whose `cp.async` gathers each window in place."""
