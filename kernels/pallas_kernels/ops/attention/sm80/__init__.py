"""Flash attention on `mma.sync`, for any generation and all of the arguments."""
