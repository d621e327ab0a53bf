"""`cp.async`: copies from global to shared memory that each thread starts, and later waits for."""

import collections
import functools

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import mbarriers, spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import ORDERED, Access
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import ALL, Warp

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
    read_extra = op.reader(rest[0], "pred" if ignores else "u32") if rest else None

    def run(warp: Warp, lanes: Lanes) -> None:
        registers, sources = warp.registers, read_source(warp.registers)
        # Its global reads are taken to be over at once, as an ordinary load's are.
        reading = warp.access()
        wanted = read_extra(registers) if read_extra else None
        if wanted is not None and ignores:
            wanted = np.where(wanted, 0, size)
        if wanted is not None and (wanted != size).any():
            data = _read_parts(
                warp, sources, wanted if lanes is ALL else wanted * lanes, size, reading
            )
        else:
            data = _read_whole(warp, sources, lanes, size, reading)
        targets = read_target(registers)
        if len(targets) == WARP or _all_different(targets.tobytes()):
            _write(warp, targets, lanes, data)
            return
        # Copies are not ordered, so two of a batch race if they have a target in common.
        for start in range(0, len(targets), WARP):
            one = slice(start, start + WARP)
            if (active := ALL if lanes is ALL else lanes[one]).any():
                _write(warp, targets[one], active, data[one])

    return Effect(run, batches="memory")


def _read_whole(
    warp: Warp, addresses: np.ndarray, lanes: Lanes, size: int, access: Access
) -> np.ndarray:
    """Returns `size` bytes of global memory for each of these lanes, and zeros for the others."""
    sources = spaces.resolve(warp, "global", addresses, lanes)
    spaces.count(warp, sources, size)
    return spaces.load(sources, len(addresses), size, access)


def _read_parts(
    warp: Warp, addresses: np.ndarray, wanted: np.ndarray, size: int, access: Access
) -> np.ndarray:
    """Returns each lane's `wanted` bytes of global memory, followed by zeros up to `size`."""
    if wanted.max() > size:
        raise Hazard("out of bounds", f"a `cp.async` of {size} bytes is told to read more")
    if (whole := wanted == size).any():
        data = _read_whole(warp, addresses, whole, size, access)
    else:
        data = np.zeros((len(addresses), size), np.uint8)
    for lane in np.flatnonzero(wanted % size).tolist():
        memory, base = spaces.memory_at(warp, "global", int(addresses[lane]))
        if (start := int(addresses[lane]) - base) % size:
            raise Hazard("out of bounds", f"it reads {memory.place(start)}, misaligned")
        part = np.arange(wanted[lane], dtype=np.int64)
        data[lane, part] = memory.load(start + part, 1, access)[:, 0]
        warp.count("global_bytes", len(part))
    return data


def _write(warp: Warp, addresses: np.ndarray, lanes: Lanes, data: np.ndarray) -> None:
    access = warp.parts[_Copies].agent.begin(warp.site, warp.clock, asynchronous=False)
    targets = spaces.resolve(warp, "shared", addresses, lanes)
    for memory, offsets, group in targets:
        memory.store(offsets, data[group], access)
    spaces.count(warp, targets, data.shape[1])


@functools.lru_cache(maxsize=2**12)  # Loops return to the same addresses.
def _all_different(addresses: bytes) -> bool:
    values = np.frombuffer(addresses, np.int64)
    return len(np.unique(values)) == len(values)


@RULES.of("cp.async.commit_group")
def _commit_group(op: Decoder) -> Effect:
    """Closes a group of the copies issued so far.

    ISA: 9.7.9.25.3.2 "cp.async.commit_group".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        copies = warp.parts[_Copies]
        copies.groups.append(copies.agent.epoch)

    return Effect(run, batches="alone")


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

    return Effect(run, batches="alone")


@RULES.of("cp.async.mbarrier.arrive")
def _arrive_when_done(op: Decoder) -> Effect:
    """Arrives on an mbarrier for each active lane, once the copies issued so far are complete.

    Without `.noinc` it first adds as many pending arrivals. A wait on that phase is ordered after
    the copies, but not after the warp's other accesses.

    ISA: 9.7.13.15.15 "cp.async.mbarrier.arrive".
    """
    increments, address = not op.take("noinc"), mbarriers.shared_address(op, op.operands[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        agent, done = warp.parts[_Copies].agent, warp.cluster.new_clock()
        done.local[ORDERED, agent.index] = agent.epoch
        for at, threads in collections.Counter(address(warp.registers)[lanes].tolist()).items():
            barrier = mbarriers.find(warp, at)
            barrier.pending += threads if increments else 0
            arrive = functools.partial(barrier.arrive, threads, done, warp.site)
            warp.cluster.in_flight.append(arrive)

    return Effect(run, batches="alone")
