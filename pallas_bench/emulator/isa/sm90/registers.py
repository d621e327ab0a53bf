"""`setmaxnreg`: warps trade registers through their block's pool."""

from typing import TYPE_CHECKING

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.program import Effect, Lanes, Wait
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()


class _Pool:
    """A block's free registers, which here are only those that its warps have given back.

    All counts are in registers for each thread of one warp.
    """

    def __init__(self, block: "Block") -> None:
        self.free = 0
        self.held = dict.fromkeys(block.warps, block.cluster.grid.kernel.registers)


@RULES.of("setmaxnreg")
def _set_max_registers(op: Decoder) -> Effect:
    """Gives registers back to the pool, or waits until the pool has enough to take.

    ISA: 9.7.19.5 "setmaxnreg".
    """
    increase = op.need("inc", "dec") == "inc"
    op.skip("sync", "aligned", "u32")
    wanted = op.integer(op.operands[0])

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        if not warp.grid.kernel.trades_registers:
            return None
        pool = warp.block.parts[_Pool]
        more = wanted - pool.held[warp]
        if more and increase != (more > 0):
            action = "raise" if increase else "lower"
            raise Hazard("launch", f"it cannot {action} {pool.held[warp]} registers to {wanted}")

        def trade() -> None:
            pool.free -= more
            pool.held[warp] = wanted

        return Wait(
            lambda: pool.free >= more,
            lambda: f"{more} more registers a thread, of which the block has {pool.free} free",
            trade,
        )

    return Effect(run, converged=True)
