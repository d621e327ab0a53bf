"""Atomics and memory fences, and the ordering that they give. All scopes are treated alike."""

from collections.abc import Callable, Sequence

import numpy as np

from pallas_bench.emulator.isa.common import spaces
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules, elements, size_of
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import NOTHING, combined
from pallas_bench.emulator.program import Effect, Lanes, Wait
from pallas_bench.emulator.warp import Warp

RULES = Rules()
SCOPES = ("cta", "cluster", "gpu", "sys")
OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, b: np.where(old >= b, 0, old + 1),
    "dec": lambda old, b: np.where((old == 0) | (old > b), b, old - 1),
    "exch": lambda old, b: b,
    "cas": lambda old, b, c: np.where(old == b, c, old),
}


def take_order(op: Decoder, *choices: str) -> str | None:
    """Consumes an instruction's scope, and returns its memory order if that is among `choices`."""
    op.skip(*SCOPES)
    return op.take(*choices)


def release(warp: Warp, targets: Sequence[spaces.Target], order: str) -> None:
    """Leaves the warp's clock at these addresses, for a later acquire to find.

    ISA: 8.8 "Release and Acquire Patterns".
    """
    published = warp.release(relaxed=order not in ("release", "acq_rel")).publish()
    if published == NOTHING:
        return
    updated = {NOTHING: published}  # Neighbouring addresses mostly hold the same clock.
    for memory, offsets, _ in targets:
        for offset in set(offsets.tolist()):
            if (old := memory.released.get(offset, NOTHING)) not in updated:
                updated[old] = combined(old, published)
            memory.released[offset] = updated[old]


def acquire(warp: Warp, targets: Sequence[spaces.Target], order: str) -> None:
    """Joins the clocks that releases have left at these addresses into the warp's.

    ISA: 8.8 "Release and Acquire Patterns".
    """
    clock = warp.clock if order in ("acquire", "acq_rel") else warp.observed
    for memory, offsets, _ in targets:
        for published in {*map(memory.released.get, offsets.tolist())}:
            if published:
                clock.learn(published)
        warp.cluster.polled[warp] = memory, offsets


@RULES.of("atom", "red")
def _atomic(op: Decoder) -> Effect:
    """Updates memory atomically. `atom` returns the old value, and `red` does not.

    ISA: 9.7.13.5 "atom", 9.7.13.6 "red".
    """
    order = take_order(op, "relaxed", "acquire", "release", "acq_rel") or "relaxed"
    space = spaces.take_space(op)
    operation = OPERATIONS[op.need(*OPERATIONS)]
    kind = op.need(*TYPES)
    op.skip("noftz")
    size = size_of(kind) * int((op.take("v2", "v4", "v8") or "v1")[1])
    spaces.note_width(op, space, size)
    returns = op.mnemonic == "atom"
    writers = [op.writer(name, kind) for name in elements(op.operands[0])] if returns else []
    at, *values = op.operands[1:] if returns else op.operands
    address = op.address(at)
    sources = [[op.reader(name, kind) for name in elements(value)] for value in values]

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        registers = warp.registers
        targets = spaces.resolve(warp, space, address(registers), lanes)
        given = [np.hstack([read(registers).reshape(WARP, -1) for read in x]) for x in sources]
        access, old = warp.access(), np.zeros((WARP, size), np.uint8)
        for memory, offsets, group in targets:
            found = memory.update(offsets, operation, [x[group] for x in given], access)
            old[group] = found
            if found.tobytes() != memory.items(size).take(offsets // size).tobytes():
                warp.grid.changes += 1  # A failed `cas` must not wake its own spinning warp.
        spaces.count(warp, targets, size)
        if returns:
            acquire(warp, targets, order)
        release(warp, targets, order)
        for index, write in enumerate(writers):
            write(registers, old.reshape(WARP, len(writers), -1)[:, index].ravel())
        return warp.poll() if returns else None

    return Effect(run)


@RULES.of("fence", "membar")
def _fence(op: Decoder) -> Effect:
    """Gives release and acquire semantics to the relaxed atomics around the fence.

    A fence that is restricted to some operations or state spaces is taken to cover them all.

    ISA: 9.7.13.4 "membar/fence".
    """
    order = take_order(op, "sc", "acq_rel", "acquire", "release")
    op.skip("gl", "mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster")

    def run(warp: Warp, lanes: Lanes) -> None:
        if order != "release":
            warp.clock.join(warp.observed)
        if order != "acquire":
            warp.fenced = warp.clock.copy()

    return Effect(run)
