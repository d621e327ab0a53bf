"""Checks Pallas kernels and times them against XLA. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

from pallas_bench.case import Case, Impl
from pallas_bench.errors import Unsupported

if TYPE_CHECKING:
    from pallas_bench.notebook import run

__all__ = ["Case", "Impl", "Unsupported", "run"]


def __getattr__(name: str) -> Any:
    # Workers import this package too, and have no use for the plotting that `run` brings in.
    if name == "run":
        from pallas_bench.notebook import run

        return run
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
