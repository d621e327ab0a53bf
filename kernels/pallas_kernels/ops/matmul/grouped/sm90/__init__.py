"""The grouped matmul on Hopper, which runs on the dense kernel with a tile walk of its own."""
