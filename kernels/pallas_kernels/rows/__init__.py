"""Memory-bound kernels. They share one launch geometry and use no Hopper instruction."""
