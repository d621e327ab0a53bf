"""What the `mma.sync` kernels share. They run on every generation from Ampere on.

Pallas's layouts give each warp rows of its own, so that all four load all of b. These blocks are
written for one thread instead, and run inside `compat.per_thread`.
"""
