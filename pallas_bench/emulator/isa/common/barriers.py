"""A block's sixteen named barriers."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import Clock
from pallas_bench.emulator.program import Effect, Lanes, Wait
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()
BARRIERS = 16
_REDUCTIONS: dict[str, Callable[[list[bool]], int]] = {"and": all, "or": any, "popc": sum}


@dataclasses.dataclass
class _Round:
    """One use of a barrier. If `expected` is None, it waits for every warp that has not exited."""

    block: "Block"
    expected: int | None
    clock: Clock
    arrived: int = 0
    votes: list[bool] = dataclasses.field(default_factory=list)
    _over: bool = False

    def over(self) -> bool:
        self._over = self._over or self.arrived >= (self.expected or self.block.running)
        return self._over


class _Barriers(dict[int, _Round]):
    """The current round of each of a block's barriers, by the barrier's number."""

    def __init__(self, block: "Block") -> None:
        super().__init__()


@RULES.of("bar", "barrier")
def _barrier(op: Decoder) -> Effect:
    """Arrives at a named barrier, and for `sync` and `red` waits for the other warps.

    ISA: 9.7.13.1 "bar, barrier".
    """
    op.skip("cta", "aligned")
    action, operands = op.need("sync", "arrive", "red"), op.operands
    if reduces := action == "red":
        reduce, kind = _REDUCTIONS[op.need(*_REDUCTIONS)], op.need("u32", "pred")
        write, read_vote = op.writer(operands[0], kind), op.reader(operands[-1], "pred")
        operands = operands[1:-1]
    read_name, *read_count = (op.reader(operand, "u32") for operand in operands)

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        lane, block = lanes.argmax(), warp.block
        name = int(read_name(warp.registers)[lane])
        threads = int(read_count[0](warp.registers)[lane]) if read_count else 0
        if name >= BARRIERS or threads % WARP:
            raise Hazard("out of bounds", f"there is no barrier {name} for {threads} threads")
        rounds, expected = block.parts[_Barriers], threads // WARP or None
        if name not in rounds or rounds[name].over():
            rounds[name] = _Round(block, expected, warp.cluster.new_clock())
        current = rounds[name]
        if (current.expected or block.running) != (expected or block.running):
            raise Hazard("race", f"warps meet at barrier {name} with different thread counts")
        current.arrived += 1
        warp.count("barriers", action != "arrive")
        current.clock.join(warp.clock)
        if reduces:
            current.votes += read_vote(warp.registers)[lanes].tolist()

        def leave() -> None:
            warp.acquire(current.clock)
            if reduces:
                write(warp.registers, np.full(WARP, reduce(current.votes), TYPES[kind]))

        def reason() -> str:
            return (
                f"barrier {name}, which has {current.arrived} of {expected or block.running} warps"
            )

        return None if action == "arrive" else Wait(current.over, reason, leave)

    return Effect(run, converged=True)
