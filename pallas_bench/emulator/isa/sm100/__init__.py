"""What Blackwell adds: tensor memory, `tcgen05` and cluster launch control."""
