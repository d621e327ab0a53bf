"""The matmul on `mma.sync`, for Ampere, Ada and consumer Blackwell. Later cards run it too."""
