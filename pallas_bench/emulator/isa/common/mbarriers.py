"""mbarriers: barriers in shared memory that count arrivals and the bytes of copies."""

import collections
import functools
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator import addresses, reports
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import atomics, spaces
from pallas_bench.emulator.isa.decoder import Decoder, Reader, Rules
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import Agent, Clock
from pallas_bench.emulator.program import Effect, Lanes, Wait
from pallas_bench.emulator.warp import ALL, Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()
MAX_COUNT = 2**20 - 1  # Of arrivals, and of bytes either way.

type _Request = tuple[int, int, int]  # An address, a value, and how many lanes have both.


class MBarrier:
    """One mbarrier. A phase ends when its pending arrivals and its byte count are both zero.

    ISA: 9.7.13.15.2 "Contents of the mbarrier object", 9.7.13.15.4 "Phase of the mbarrier object",
    9.7.13.15.6 "Phase Completion of the mbarrier object".
    """

    def __init__(self, warp: Warp, name: str, count: int, copies: Agent) -> None:
        self.name, self.expected, self.copies = name, count, copies
        self.phase, self.pending, self.bytes = 0, count, 0
        self.made = warp.access()
        self._grid = warp.grid
        self._seen = True  # Whether a wait has seen the last phase end.
        self._arrivals = warp.cluster.new_clock()
        self._released = warp.cluster.new_clock()

    def __str__(self) -> str:
        return (
            f"{self.name}, whose phase {self.phase} lacks {self.pending} of {self.expected} "
            f"arrivals and {self.bytes:,} bytes"
        )

    def arrive(self, count: int, clock: Clock, site: str) -> None:
        if count > self.pending:
            raise Hazard("race", f"{count} threads arrive on {self}")
        if not self._seen:
            detail = f"it arrives on {self}, before any wait has seen the last phase"
            cure = "wait for every phase of a barrier before arriving on it again"
            self._grid.waivers.report("race", Hazard("race", detail, site, cure=cure))
        self.pending -= count
        self._arrivals.join(clock)
        self._advance()

    def expect(self, size: int) -> None:
        """Adds to the byte count. It can be negative for a time, since copies may land first."""
        self.bytes += size
        if abs(self.bytes) > MAX_COUNT:
            raise Hazard("out of bounds", f"the byte count overflows on {self}")

    def complete(self, size: int) -> None:
        self.expect(-size)
        self._advance()

    def cover(self, agent: Agent, epoch: int) -> None:
        """Makes a wait for this phase cover an agent's asynchronous accesses up to `epoch`."""
        self._arrivals.complete(agent, epoch)

    def observe(self, warp: Warp, relaxed: bool) -> None:
        """Orders a warp, whose wait has succeeded, after the phase that has ended."""
        self._seen = True
        warp.acquire(self._released, relaxed)

    def _advance(self) -> None:
        if not self.pending and not self.bytes:
            self.phase, self.pending, self._seen = self.phase + 1, self.expected, False
            self._released = self._arrivals.copy()
            self._released.complete(self.copies, self.copies.epoch)
            self._grid.changes += 1


class _Table:
    """A block's mbarriers, by offset. An mbarrier that is initialised again keeps its agent."""

    def __init__(self, block: "Block") -> None:
        self.valid: dict[int, MBarrier] = {}
        self.agents: dict[int, Agent] = {}


def find(warp: Warp, address: int) -> MBarrier:
    """Returns the mbarrier at a shared address, if the warp is ordered after its `init`."""
    block, offset = warp.cluster.block_at(address)
    block.shared.check_alive()
    if not (barrier := block.parts[_Table].valid.get(offset)):
        raise Hazard("race", f"no mbarrier has been initialised at {block.shared.place(offset)}")
    if not warp.clock.covers(barrier.made.agent, barrier.made.epoch):
        raise Hazard("race", f"no barrier orders this use of {barrier.name} after its `init`")
    return barrier


def shared_address(op: Decoder, operand: str) -> Reader:
    op.need("b64")
    address = op.address(operand)
    if op.take(*spaces.SHARED):
        return address
    return lambda registers: address(registers) - addresses.SHARED_WINDOW


def _requests(warp: Warp, lanes: Lanes, address: Reader, value: Reader) -> list[_Request]:
    """Returns the distinct addresses and values among the active lanes."""
    values = value(warp.registers)
    return _distinct(address(warp.registers).tobytes(), values.tobytes(), lanes.tobytes())


@functools.lru_cache(maxsize=2**12)  # Loops return to the same barriers.
def _distinct(address_bytes: bytes, value_bytes: bytes, lane_bytes: bytes) -> list[_Request]:
    lanes = np.frombuffer(lane_bytes, bool)
    places = np.frombuffer(address_bytes, np.int64)[lanes].tolist()
    values = np.frombuffer(value_bytes, f"u{len(value_bytes) // WARP}")[lanes].tolist()
    counts = collections.Counter(zip(places, values, strict=True))
    return [(*pair, count) for pair, count in counts.items()]


@RULES.of("mbarrier.init")
def _init(op: Decoder) -> Effect:
    """Starts an mbarrier at phase 0, with the number of arrivals that end a phase.

    ISA: 9.7.13.15.9 "mbarrier.init".
    """
    address, count = shared_address(op, op.operands[0]), op.reader(op.operands[1], "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        for at, expected, _ in _requests(warp, lanes, address, count):
            block, offset = warp.cluster.block_at(at)
            block.shared.locate(np.array([offset]), 8, "writes")
            if not 1 <= expected <= MAX_COUNT:
                raise Hazard("out of bounds", f"an mbarrier cannot expect {expected} arrivals")
            table, name = block.parts[_Table], reports.mbarrier(block.shared, offset, warp.site)
            if offset not in table.agents:
                table.agents[offset] = warp.cluster.new_agent("an asynchronous copy")
            table.valid[offset] = MBarrier(warp, name, expected, table.agents[offset])

    return Effect(run, batches="alone")


@RULES.of("mbarrier.inval")
def _invalidate(op: Decoder) -> Effect:
    """Removes an mbarrier, so that any later use of it is a hazard.

    ISA: 9.7.13.15.10 "mbarrier.inval".
    """
    address = shared_address(op, op.operands[0])

    def run(warp: Warp, lanes: Lanes) -> None:
        for at in set(address(warp.registers)[lanes].tolist()):
            find(warp, at)
            block, offset = warp.cluster.block_at(at)
            del block.parts[_Table].valid[offset]

    return Effect(run, batches="alone")


@RULES.of("mbarrier.arrive")
def _arrive(op: Decoder) -> Effect:
    """Arrives once for every active lane. The opaque state that it returns is the phase's number.

    ISA: 9.7.13.15.13 "mbarrier.arrive".
    """
    relaxed = atomics.take_order(op, "release", "relaxed") == "relaxed"
    with_bytes = op.take("expect_tx")
    op.skip("noComplete")
    state, at, *rest = op.operands
    write, address = op.writer(state, "b64"), shared_address(op, at)
    value = op.reader(rest[0] if rest else "1", "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        for at, amount, threads in _requests(warp, lanes, address, value):
            barrier = find(warp, at)
            block, offset = warp.cluster.block_at(at)
            if block is not warp.block and not relaxed:
                block.shared.signal(offset, warp.access())
            if state != "_":
                write(warp.registers, np.full(WARP, barrier.phase, np.uint64))
            if with_bytes:
                barrier.expect(amount * threads)
            count = threads if with_bytes else amount * threads
            barrier.arrive(count, warp.release(relaxed), warp.site)

    return Effect(run, batches="alone")


@RULES.of("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(op: Decoder) -> Effect:
    """Raises or lowers an mbarrier's count of bytes.

    ISA: 9.7.13.15.11 "mbarrier.expect_tx", 9.7.13.15.12 "mbarrier.complete_tx".
    """
    atomics.take_order(op, "relaxed")
    change = MBarrier.expect if "expect_tx" in op.instruction.opcode else MBarrier.complete
    address, size = shared_address(op, op.operands[0]), op.reader(op.operands[1], "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        for at, amount, threads in _requests(warp, lanes, address, size):
            change(find(warp, at), amount * threads)

    return Effect(run, batches="alone")


@RULES.of("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(op: Decoder) -> Effect:
    """Tests whether a phase has ended.

    Only the phase's parity is compared, so a warp that sleeps through two phases misses both.
    `try_wait` may block, and here it blocks until it succeeds. `test_wait` never blocks.

    ISA: 9.7.13.15.16 "mbarrier.test_wait / mbarrier.try_wait".
    """
    relaxed = atomics.take_order(op, "acquire", "relaxed") == "relaxed"
    blocking = "try_wait" in op.instruction.opcode
    write, address = op.writer(op.operands[0], "pred"), shared_address(op, op.operands[1])
    phase = op.reader(op.operands[2], "u32" if op.take("parity") else "b64")

    def run(warp: Warp, lanes: Lanes) -> Wait:
        (at, awaited, _), *others = _requests(warp, lanes, address, phase)
        if others:
            raise op.refusal("lanes that wait for different things in ")
        barrier = find(warp, at)
        warp.count("barriers")

        def passed() -> bool:
            return (barrier.phase - awaited) % 2 == 1

        if blocking:
            write(warp.registers, ALL)
            return Wait(passed, barrier.__str__, lambda: barrier.observe(warp, relaxed))
        write(warp.registers, np.full(WARP, passed()))
        if passed():
            barrier.observe(warp, relaxed)
        return warp.poll()

    return Effect(run)
