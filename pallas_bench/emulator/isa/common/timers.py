"""Lets any instruction read a clock, a timer or the number of its SM as an operand.

ISA: 10.8 "%smid", 10.9 "%nsmid", 10.23 "%clock, %clock_hi", 10.24 "%clock64",
10.28 "%globaltimer, %globaltimer_lo, %globaltimer_hi".
"""

import logging

import numpy as np

from pallas_bench.emulator import ptx
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, elements
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Compute, Effect, Lanes, Wait
from pallas_bench.emulator.special_registers import VOLATILE
from pallas_bench.emulator.warp import Warp

_CLOCKS = ("%clock", "%globaltimer")


def warn_if_read(module: ptx.Module) -> None:
    """Says that a kernel's clocks give no times here, since its own trace or log will not."""
    if any(name in x for i in module.instructions for x in i.operands for name in _CLOCKS):
        logging.getLogger(__name__).warning(
            "The kernel `%s` reads a clock. In the emulator a clock counts instructions, so its "
            "values, and any profiler trace that is made from them, are not times.",
            module.name,
        )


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

    return action._replace(run=run, batches=None) if isinstance(action, Effect) else Effect(run)
