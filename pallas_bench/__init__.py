"""Checks Pallas kernels and times them against XLA. Only the names in `__all__` are public."""

from pallas_bench.case import Case, Impl
from pallas_bench.errors import Unsupported

__all__ = ["Case", "Impl", "Unsupported"]
