"""The suites. Each is a module with `cases(options)`; it declares, and never times or prints."""

import dataclasses
import functools
import importlib

from pallas_bench.case import Case
from pallas_bench.options import Options

SUITES = {
    "matmul": "dense, tf32 and bf16 x int8 matmuls at fixed sizes",
    "sweep": "matmuls over a list of shapes, as mmperf does",
}


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a worker finds a case again."""

    suite: str

    @property
    def flag(self) -> str:
        return f"--suite={self.suite}"


@functools.lru_cache(maxsize=32)
def load(source: Source, options: Options) -> dict[str, Case]:
    module = importlib.import_module(f"{__name__}.{source.suite}")
    return {case.name: case for case in module.cases(options)}
