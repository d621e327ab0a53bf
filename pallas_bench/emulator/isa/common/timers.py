"""Lets any instruction read a clock, a timer or the number of its SM as an operand.

ISA: 10.8 "%smid", 10.9 "%nsmid", 10.23 "%clock, %clock_hi", 10.24 "%clock64",
10.28 "%globaltimer, %globaltimer_lo, %globaltimer_hi".
"""

import numpy as np

from pallas_bench.emulator.isa.decoder import TYPES, Decoder, elements
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Compute, Effect, Lanes, Wait
from pallas_bench.emulator.special_registers import VOLATILE
from pallas_bench.emulator.warp import Warp


def refreshing(op: Decoder, action: Compute | Effect) -> Compute | Effect:
    """Makes an action first update those of its operands that are `VOLATILE` registers."""
    names = [name for operand in op.operands for name in elements(operand) if name in VOLATILE]
    if not names:
        return action
    slots = {op.source(name, "b32")[0]: VOLATILE[name] for name in names}

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        for slot, register in slots.items():
            warp.registers[slot] = np.full(WARP, register.read(warp), TYPES[register.kind])
        if isinstance(action, Effect):
            return action.run(warp, lanes)
        action.run(warp.registers)
        return None

    return action._replace(run=run) if isinstance(action, Effect) else Effect(run)
