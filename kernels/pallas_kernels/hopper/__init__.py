"""Building blocks that Hopper kernels share."""
