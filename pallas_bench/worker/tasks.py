"""The unit of work that the parent sends to a worker."""

import dataclasses
import pathlib

from pallas_bench.options import Options
from pallas_bench.results import Row
from pallas_bench.results.rows import Action
from pallas_bench.suites import Origin
from pallas_kernels.hardware import Card


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """One action on some rows of one case. It holds no functions, so any process can run it.

    Attributes:
      origin: Where the worker finds the case again.
      case: The name of the full-size case, even if the rows are those of its stand-in.
      rows: The rows to fill in. Each names its `Impl`, and has the config fields that are fixed.
      card: The card that configs are chosen for, and that kernels are compiled for.
      folder: The run folder.
      on_wall_clock: Time on the wall clock, even if the device can report kernel times.
      data_parallel: As in `Case`.
      never_too_slow: The names of rows that are timed however slow the device seems to be.
      by_kernel: The case is a whole model, whose kernels "verify" emulates one by one.
      checks: Tasks of one row each. "compile" runs them after it compiles the row of that name,
        and adds what they find to that row.
    """

    action: Action
    origin: Origin
    case: str
    rows: tuple[Row, ...]
    card: Card
    options: Options
    folder: pathlib.Path
    on_wall_clock: bool = False
    data_parallel: str = ""
    never_too_slow: frozenset[str] = frozenset()
    by_kernel: bool = False
    checks: tuple["Task", ...] = ()

    @property
    def on_stand_in(self) -> bool:
        return self.rows[0].stands_in_for is not None

    @property
    def wants_device_clock(self) -> bool:
        return not self.on_wall_clock and self.options.clock != "wall"

    def checks_of(self, row: Row) -> list["Task"]:
        return [check for check in self.checks if check.rows[0].impl == row.impl]
