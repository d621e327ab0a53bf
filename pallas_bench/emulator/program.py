"""A kernel decoded into steps, which are closures over the slots of a register file."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from pallas_bench.emulator import ptx

if TYPE_CHECKING:
    from pallas_bench.emulator.warp import Warp

# Each slot is an array of 32 lanes: unsigned bits, or bools for a predicate. A write replaces the
# array and never changes it, so that `mov` and constants need no copies. The type is not narrower
# because a running `wgmma` puts placeholders in its accumulator's slots. The timing simulator
# keeps only a few slots, in a dict.
type Registers = list[Any] | dict[int, Any]
type Lanes = np.ndarray  # 32 bools.


class Wait(NamedTuple):
    """Ends a warp's turn. It runs on, starting with `then`, some time after `ready()` is true."""

    ready: Callable[[], bool]
    reason: Callable[[], str]  # For the report of a deadlock.
    then: Callable[[], None] | None = None


class Compute(NamedTuple):
    """An instruction that only writes registers. It computes every lane, active or not.

    It must take registers of any number of lanes. One that only `copies` must not be batched,
    since it may be copying a placeholder.
    """

    run: Callable[[Registers], None]
    copies: bool = False


class Effect(NamedTuple):
    """Any other instruction. A `converged` one waits for the other lanes of its warp.

    If it has `members`, it waits only for the lanes that this returns for the active ones.

    Only an instruction that never waits or branches may set `batches`. With "memory" or
    "registers", which say what it touches, it takes the registers of several instructions side by
    side. With "alone" it takes only its own, and keeps its place among the memory accesses.
    """

    run: Callable[["Warp", Lanes], Wait | None]
    converged: bool = False
    members: Callable[[Registers, Lanes], Lanes] | None = None
    batches: Literal["memory", "registers", "alone"] | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    action: Compute | Effect
    guard: Callable[[Registers], Lanes] | None
    writes: tuple[int, ...]  # In the operands' order. The warp restores their inactive lanes.
    site: str
    reads: tuple[int, ...]  # The slots of its source operands, in order, and then its guard's.
    address: Callable[[Registers], np.ndarray] | None  # Reads its last `[base+offset]` operand.
    # Steps of one form differ only in their slots. It is None if the step cannot be batched.
    form: Hashable | None

    @property
    def inputs(self) -> tuple[int, ...]:
        """The slots whose values it may need.

        A guard keeps some lanes of its targets, and a `wgmma` adds to its targets.
        """
        overwrites = isinstance(self.action, Compute) or self.action.batches in (
            "memory",
            "registers",
        )
        return self.reads if overwrites and not self.guard else self.reads + self.writes


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    module: ptx.Module
    steps: list[Step]
    registers: Registers  # The initial values. Each warp fills in the special registers.
    special: dict[str, int]  # The slot of each special register, such as `%tid.x`.
    narrowest_shared_access: int

    @functools.cached_property
    def starts_early(self) -> bool:
        """Whether Mosaic launches the kernel with PDL, as it does one that waits for the last."""
        return any(i.opcode == "griddepcontrol.wait" for i in self.module.instructions)

    @functools.cached_property
    def cancels_clusters(self) -> bool:
        """Whether the kernel takes over other clusters' work, through cluster launch control."""
        return any(".try_cancel." in i.opcode for i in self.module.instructions)

    @functools.cached_property
    def mbarriers(self) -> int:
        """The number of instructions that initialise an mbarrier."""
        return sum(i.opcode.startswith("mbarrier.init") for i in self.module.instructions)
