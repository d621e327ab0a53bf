"""What Hopper kernels share."""
