"""The `reduction` suite: the memory-bound ops."""
