"""Checks Pallas kernels and times them against XLA. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from pallas_bench.case import Case, Impl
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.errors import Unsupported

if TYPE_CHECKING:
    from pallas_bench.emulator.context import emulate
    from pallas_bench.notebook import bench, run

__all__ = ["Case", "Hazard", "Impl", "Unsupported", "bench", "emulate", "run"]

# Imported when first used: workers have no use for the plotting that `run` brings in.
_LAZY = {
    "bench": "pallas_bench.notebook",
    "emulate": "pallas_bench.emulator.context",
    "run": "pallas_bench.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
