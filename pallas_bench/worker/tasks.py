"""The unit of work that crosses to a worker, and the rows that it starts from."""

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any, Literal

from pallas_bench.options import Options
from pallas_bench.results import Row
from pallas_bench.suites import Origin
from pallas_kernels.hardware import Card


@dataclasses.dataclass(frozen=True)
class Variant:
    """The work for one row: an `Impl`, perhaps with config fields set on top of its own."""

    row: Row
    impl: str
    config: Mapping[str, Any]
    card: Card  # The card that its config is chosen for.
    interpreted: bool = False  # Run without a card: emulated, or else interpreted.
    however_slow: bool = False
    sampled: bool = False  # Too large to emulate whole.
    by_kernel: bool = False  # A whole model, whose kernels are emulated one by one.
    emulated: tuple["Variant", ...] = ()  # What `--mode=inspect` runs after compiling this.


@dataclasses.dataclass(frozen=True)
class Task:
    action: Literal["measure", "verify", "compile", "profile"]
    source: Origin
    case: str
    variants: tuple[Variant, ...]
    options: Options
    folder: pathlib.Path
    on_wall_clock: bool = False  # Even where the device reports kernel times.
    data_parallel: str = ""  # As in `Case`.

    @property
    def on_stand_in(self) -> bool:
        return self.variants[0].row.stands_in_for is not None
