"""What the Hopper kernels share: warp specialisation, and the layouts of shared memory."""
