"""The suites. Each is a module with `cases(options)`; it declares, and never times or prints."""

import dataclasses
import functools
import importlib
import pickle

from pallas_bench import user_cases
from pallas_bench.case import Case
from pallas_bench.errors import UsageError
from pallas_bench.options import Options

SUITES = {
    "matmul": "dense, tf32 and bf16 x int8 matmuls at fixed sizes",
    "sweep": "matmuls over a list of shapes, as mmperf does",
    "reduction": "sums, softmax, norms and cross entropy, forward and backward, across widths",
    "ops": "dispatch rates, and common operations beside PyTorch",
}
FLAGS_OF_SUITES = {"shapes": ["sweep"], "sizes_file": ["sweep"], "dtypes": ["sweep", "reduction"]}


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a worker finds a case again: a built-in suite, a user's file, or pickled cases."""

    suite: str
    file: str | None = None
    text: str = ""  # The file's, so that a worker on another host needs no copy.
    pickled: bytes | None = None

    @property
    def flag(self) -> str | None:
        if self.pickled:
            return None
        return f"--cases={self.file}" if self.file else f"--suite={self.suite}"


@functools.lru_cache(maxsize=32)
def load(source: Source, options: Options) -> dict[str, Case]:
    if source.pickled:
        cases = pickle.loads(source.pickled)
    elif source.file:
        cases = user_cases.load(source.file, source.text)
    else:
        cases = importlib.import_module(f"{__name__}.{source.suite}").cases(options)
    named: dict[str, Case] = {}
    for case in cases:
        if named.setdefault(case.name, case) is not case:
            raise UsageError(f"{source.file or source.suite} has two cases named {case.name!r}")
    return named
