"""What the simulator is told about a launch, and what it says about it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class NotSimulated(Exception):
    """The kernel does something that the simulator has no model for. The message names it."""


class Buffer(NamedTuple):
    """An operand or a result of a launch.

    Attributes:
      values: Returns its contents, or None if they are unknown. It is called only if the kernel's
        branches or addresses depend on them, as a grouped matmul's do on the sizes of its groups.
    """

    bytes: int
    values: Callable[[], np.ndarray | None] = lambda: None


class Stall(NamedTuple):
    """A share of a role's time that goes to one cause, at one source line."""

    cause: str  # Such as "loads", "tensor cores", "other warps" or "its own instructions".
    site: str  # A file and a line, as "path:12". Triton's kernels have an opcode instead.
    share: float


class Role(NamedTuple):
    """Warps of a block that run the same code. `stalls` add up to 1, and the largest is first."""

    name: str  # Such as "warps 0-7 (MMA)" or "warp 8 (loads)".
    stalls: list[Stall]


@dataclasses.dataclass(frozen=True)
class Simulation:
    """The prediction for one launch. It is never a measurement.

    Attributes:
      low: With `high`, the range that holds nine in ten of the published times that were held out
        of the fit, in seconds.
      least: The seconds that its bytes take at the datasheet's rate. A row's range stops there.
      checked: Whether published times exist for this card. If not, the range is wider.
      limit: What binds, such as "tensor cores", "HBM" or "load latency".
      busy: The share of the time that each resource works, by the names that `limit` uses.
      counts: For each source line, the counters of `emulator.counters.NAMES` in the whole launch.
    """

    seconds: float
    low: float
    high: float
    checked: bool
    limit: str
    busy: dict[str, float]
    roles: list[Role]
    counts: dict[str, dict[str, float]]
    least: float = 0
