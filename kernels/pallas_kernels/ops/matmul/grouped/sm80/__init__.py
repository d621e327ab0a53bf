"""The grouped matmul on `mma.sync`, for every generation. A block takes one tile of one group."""
