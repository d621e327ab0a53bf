"""`cp.async`: copies from global to shared memory that each thread starts, and later waits for."""

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import ORDERED
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

RULES = Rules()


class _Copies:
    """One warp's copies. Any access to their targets is a race until a wait covers them."""

    def __init__(self, warp: Warp) -> None:
        self.agent = warp.cluster.new_agent(f"a `cp.async` of {warp.agent.name}")
        self.groups: list[int] = []  # How many had been issued at each commit.


@RULES.of("cp.async.ca", "cp.async.cg")
def _copy(op: Decoder) -> Effect:
    """Copies 4, 8 or 16 bytes for each lane.

    An optional fourth operand is the number of bytes to read, or a predicate that says to read
    none. The rest of the target is filled with zeros.

    ISA: 9.7.9.25.3.1 "cp.async".
    """
    op.need("shared", "shared::cta")
    op.need("global")
    op.take_matching(r"L2::\d+B")
    target, source, count, *rest = op.operands[: -1 if op.take("L2::cache_hint") else None]
    size = op.integer(count)
    if size not in ((16,) if ".cg" in op.instruction.opcode else (4, 8, 16)):
        raise op.refusal(f"a size of {size} in ")
    spaces.note_width(op, "shared", size)
    read_target, read_source = op.address(target), op.address(source)
    ignores = bool(rest) and op.source(rest[0], "u32")[1] == "pred"
    read_extra = op.reader(rest[0] if rest else count, "pred" if ignores else "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        registers, data = warp.registers, np.zeros((WARP, size), np.uint8)
        wanted = np.where(read_extra(registers), 0, size) if ignores else read_extra(registers)
        if wanted[lanes].max() > size:
            raise Hazard("out of bounds", f"a `cp.async` of {size} bytes is told to read more")
        # Its global reads are taken to be over at once, as an ordinary load's are.
        reading, addresses = warp.access(), read_source(registers)
        if (whole := lanes & (wanted == size)).any():
            sources = spaces.resolve(warp, "global", addresses, whole)
            for memory, offsets, group in sources:
                data[group] = memory.load(offsets, size, reading)
            spaces.count(warp, sources, size)
        for lane in np.flatnonzero(lanes & ~whole & (wanted > 0)).tolist():
            memory, base = spaces.memory_at(warp, "global", int(addresses[lane]))
            if (start := int(addresses[lane]) - base) % size:
                raise Hazard("out of bounds", f"it reads {memory.place(start)}, misaligned")
            part = np.arange(wanted[lane], dtype=np.int64)
            data[lane, part] = memory.load(start + part, 1, reading)[:, 0]
            warp.count("global_bytes", len(part))
        writing = warp.parts[_Copies].agent.begin(warp.site, warp.clock, asynchronous=False)
        targets = spaces.resolve(warp, "shared", read_target(registers), lanes)
        for memory, offsets, group in targets:
            memory.store(offsets, data[group], writing)
        spaces.count(warp, targets, size)

    return Effect(run)


@RULES.of("cp.async.commit_group")
def _commit_group(op: Decoder) -> Effect:
    """Closes a group of the copies issued so far.

    ISA: 9.7.9.25.3.2 "cp.async.commit_group".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        copies = warp.parts[_Copies]
        copies.groups.append(copies.agent.epoch)

    return Effect(run)


@RULES.of("cp.async.wait_group", "cp.async.wait_all")
def _wait(op: Decoder) -> Effect:
    """Waits until at most the given number of groups is pending.

    Only this warp learns that the copies are complete. They use the generic proxy, so unlike TMA
    they do not end with a proxy fence.

    ISA: 9.7.9.25.3.3 "cp.async.wait_group / cp.async.wait_all".
    """
    pending = op.integer(op.operands[0]) if op.operands else 0

    def run(warp: Warp, lanes: Lanes) -> None:
        copies = warp.parts[_Copies]
        if not op.operands:
            copies.groups.append(copies.agent.epoch)
        if len(copies.groups) > pending:
            known = warp.clock.local[ORDERED]
            known[copies.agent.index] = max(known[copies.agent.index], copies.groups[-1 - pending])

    return Effect(run)
