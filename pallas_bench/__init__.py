"""Checks Pallas kernels and times them against XLA. Only the names in `__all__` are public."""

__all__: list[str] = []
