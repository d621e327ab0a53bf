"""Reports. Each reads rows and nothing else."""
