"""`st.async` and `red.async`: stores to another block's shared memory that an mbarrier counts."""

import numpy as np

from pallas_bench.emulator.isa.common import atomics, mbarriers, spaces
from pallas_bench.emulator.isa.decoder import INTEGERS, TYPES, Decoder, Rules, elements, size_of
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

RULES = Rules()


@RULES.of("st.async", "red.async")
def _store(op: Decoder) -> Effect:
    """Stores or reduces at once. Only a wait on the mbarrier orders later accesses after it.

    ISA: 9.7.9.12 "st.async", 9.7.13.7 "red.async".
    """
    atomics.take_order(op, "weak", "relaxed")
    space = op.need("shared::cluster")
    op.need("mbarrier::complete_tx::bytes")
    operation = atomics.OPERATIONS[op.need(*atomics.OPERATIONS)] if op.mnemonic == "red" else None
    kind = op.need(*(INTEGERS if operation else TYPES))
    spaces.note_width(op, space, size_of(kind) * int((op.take("v2", "v4") or "v1")[1]))
    address, signal = op.address(op.operands[0]), op.address(op.operands[2])
    readers = [op.reader(name, kind) for name in elements(op.operands[1])]

    def run(warp: Warp, lanes: Lanes) -> None:
        data = np.array([read(warp.registers) for read in readers]).T.copy()
        signals = signal(warp.registers)
        for at in set(signals[lanes].tolist()):
            barrier, signalling = mbarriers.find(warp, at), lanes & (signals == at)
            access = barrier.copies.begin(warp.site, warp.clock, asynchronous=False)
            targets = spaces.resolve(warp, space, address(warp.registers), signalling)
            for memory, offsets, group in targets:
                if operation:
                    memory.update(offsets, operation, [data[group]], access)
                else:
                    memory.store(offsets, data[group].view(np.uint8), access)
            barrier.complete(data[signalling].nbytes)

    return Effect(run)
