"""Checks Pallas kernels and times them against XLA. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pallas_bench.case import Case, Impl
    from pallas_bench.compiled import compile
    from pallas_bench.emulator.context import emulate
    from pallas_bench.emulator.hazards import Hazard
    from pallas_bench.errors import Unsupported
    from pallas_bench.notebook import bench, run

__all__ = ["Case", "Hazard", "Impl", "Unsupported", "bench", "compile", "emulate", "run"]

# Each name is imported when first used. Every pytest run loads our plugin, and so this file.
_MODULES = {
    "Case": "pallas_bench.case",
    "Hazard": "pallas_bench.emulator.hazards",
    "Impl": "pallas_bench.case",
    "Unsupported": "pallas_bench.errors",
    "bench": "pallas_bench.notebook",
    "compile": "pallas_bench.compiled",
    "emulate": "pallas_bench.emulator.context",
    "run": "pallas_bench.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
