"""Tensor memory (TMEM): its allocation, and the `tcgen05` loads, stores and fences."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import loads, spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules, elements
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import ORDERED, SHARED_FENCED, Access, Agent
from pallas_bench.emulator.program import Compute, Effect, Lanes
from pallas_bench.emulator.shared_memory import SharedMemory
from pallas_bench.emulator.warp import ALL, LANE, Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block, Cluster

RULES = Rules()
LANES, COLUMNS = 128, 512
CTA_GROUPS = ("cta_group::1", "cta_group::2")
_GROUP = 16  # The fewest lanes that an instruction touches.
_GROUPS = LANES // _GROUP


class TensorMemory(SharedMemory):
    """A block's tensor memory, which has 128 lanes of 512 32-bit words.

    Races are found as in shared memory. The granule is 16 lanes of one column.

    ISA: 9.7.16.1.1 "Tensor Memory Addressing", 9.7.16.1.2 "Tensor Memory Allocation".
    """

    space = "tensor"

    def __init__(self, block: "Block") -> None:
        cluster, name = block.cluster, f"the tensor memory of {block.name}"
        grid = cluster.grid
        size = COLUMNS * _GROUPS
        super().__init__(name, size, 1, cluster.agents, grid.waivers, grid.uninitialised)
        self._unset_word = grid.uninitialised.fill * 0x01010101
        self.words = np.full((LANES, COLUMNS), self._unset_word, np.uint32)
        self.may_allocate = True
        self._sites: dict[tuple[int, int], str] = {}  # Of each allocation, by column and count.
        self._owned = np.zeros(COLUMNS, bool)
        block.exit_checks.append(self._check_freed)

    def place(self, offset: int) -> str:
        return f"column {offset // _GROUPS} of {self.name}"

    def allocate(self, count: int, site: str, highest: bool) -> int:
        """Returns the first of `count` free columns, from the top if `highest` is set."""
        if count.bit_count() != 1 or not 32 <= count <= COLUMNS:
            raise Hazard("out of bounds", f"it cannot allocate {count} columns of {self.name}")
        if not self.may_allocate:
            raise Hazard("launch", f"it allocates in {self.name} after giving up its permit")
        free = np.flatnonzero(~self._owned.reshape(-1, count).any(axis=1)) * count
        if not free.size:
            raise Hazard("deadlock", f"it waits for {count} columns of {self.name}, which is full")
        column = int(free[-1 if highest else 0])
        self._sites[column, count], self._owned[column : column + count] = site, True
        return column

    def deallocate(self, address: int, count: int, access: Access) -> None:
        """Frees columns. Earlier loads need no wait first, since their values have been used."""
        if self._sites.pop((address, count), None) is None:
            raise Hazard("out of bounds", f"it frees {count} columns at {address:#x}, not its own")
        freed = slice(address * _GROUPS, (address + count) * _GROUPS)
        self._check(freed, access, "frees", [])
        self._write_epochs[freed] = 0  # The next allocation finds nothing of use here.
        self._owned[address : address + count] = False
        self.words[:, address : address + count] = self._unset_word

    def use(self, lanes: range, column: int, count: int, access: Access, verb: str) -> np.ndarray:
        """Notes that `access` "reads", "writes" or "adds to" these words, and returns a view."""
        if column + count > COLUMNS or not self._owned[column : column + count].all():
            where = f"columns {column} to {column + count - 1} of {self.name}"
            raise Hazard("out of bounds", f"it {verb} {where}, which are not all allocated")
        granules = _granules(lanes, column, count)
        if verb == "reads":
            self._read(granules, access, atomic=False)
        else:
            if verb == "adds to":
                self._note_unwritten(granules, access)
            self._write(granules, access, lambda: True)
        return self.words[lanes.start : lanes.stop, column : column + count]

    def _check_freed(self) -> None:
        for (_, count), site in self._sites.items():
            raise Hazard("launch", f"{count} columns of {self.name} are never freed", site)


@functools.lru_cache(maxsize=1024)
def _granules(lanes: range, column: int, count: int) -> np.ndarray | slice:
    if len(lanes) == LANES:
        return slice(column * _GROUPS, (column + count) * _GROUPS)
    groups = np.arange(lanes.start // _GROUP, lanes.stop // _GROUP)
    return (np.arange(column, column + count)[:, None] * _GROUPS + groups).ravel()


class MmaAgents(list[Agent]):
    """The MMA agent of each warp in the cluster that has issued a `tcgen05.mma`."""

    def __init__(self, cluster: "Cluster") -> None:
        super().__init__()


class _Transfers:
    """A warp's loads and stores. Each runs until a `tcgen05.wait` of its kind."""

    def __init__(self, warp: Warp) -> None:
        self.agents = {
            kind: warp.cluster.new_agent(f"a `tcgen05.{kind}` of {warp.agent.name}")
            for kind in ("ld", "st")
        }
        self.fenced = warp.cluster.new_clock().local[ORDERED]  # As known at the last fence.

    def begin(self, warp: Warp, kind: str) -> Access:
        clock = warp.clock.copy()
        clock.local[SHARED_FENCED] = clock.local[ORDERED]
        for agent in warp.cluster.parts[MmaAgents]:
            clock.local[SHARED_FENCED, agent.index] = self.fenced[agent.index]
        warp.grid.accesses += 1
        return self.agents[kind].begin(warp.site, clock, asynchronous=True)


def _whole_warp(warp: Warp, lanes: Lanes, values: np.ndarray) -> int:
    """Returns the operand of an instruction that all 32 lanes must run with the same value."""
    if lanes is not ALL:
        raise Hazard("deadlock", f"only some lanes of {warp.agent.name} reach a `tcgen05` step")
    if (values != values[0]).any():
        raise Hazard("out of bounds", "the lanes of a warp give `tcgen05` different operands")
    return int(values[0])


@RULES.of("tcgen05.alloc")
def _allocate(op: Decoder) -> Effect:
    """Allocates columns, and writes their address to shared memory.

    Both blocks of a pair make the same allocations, so each is served on its own.

    ISA: 9.7.16.7.1 "tcgen05.alloc, tcgen05.dealloc, tcgen05.relinquish_alloc_permit".
    """
    op.need(*CTA_GROUPS)
    op.skip("sync", "aligned", "b32")
    space = spaces.take_space(op)
    spaces.note_width(op, space, 4)
    address, read_count = op.address(op.operands[0]), op.reader(op.operands[1], "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        count = _whole_warp(warp, lanes, read_count(warp.registers))
        column = warp.block.parts[TensorMemory].allocate(count, warp.site, warp.grid.seed % 2 == 1)
        targets = spaces.resolve(warp, space, address(warp.registers), LANE == 0)
        loads.scatter(warp, targets, np.full((WARP, 1), column, np.uint32).view(np.uint8))

    return Effect(run, converged=True)


@RULES.of("tcgen05.dealloc")
def _deallocate(op: Decoder) -> Effect:
    """Frees the columns of one allocation.

    ISA: 9.7.16.7.1 "tcgen05.alloc, tcgen05.dealloc, tcgen05.relinquish_alloc_permit".
    """
    op.need(*CTA_GROUPS)
    op.skip("sync", "aligned", "b32")
    readers = [op.reader(operand, "u32") for operand in op.operands]

    def run(warp: Warp, lanes: Lanes) -> None:
        address, count = (_whole_warp(warp, lanes, read(warp.registers)) for read in readers)
        warp.block.parts[TensorMemory].deallocate(address, count, warp.access())

    return Effect(run, converged=True)


@RULES.of("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Decoder) -> Effect:
    """Gives up the block's right to allocate more columns.

    ISA: 9.7.16.7.1 "tcgen05.alloc, tcgen05.dealloc, tcgen05.relinquish_alloc_permit".
    """
    op.need(*CTA_GROUPS)
    op.skip("sync", "aligned")

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.block.parts[TensorMemory].may_allocate = False

    return Effect(run, converged=True)


def _fragment(shape: str, registers: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lane and the column in tensor memory of each (register, thread).

    ISA: 9.7.16.2.3.1.1 "Matrix fragments for shape .32x32b", 9.7.16.2.3.1.3 "Matrix fragments for
    shape .16x128b", 9.7.16.2.3.1.4 "Matrix fragments for shape .16x256b".
    """
    i, t = np.indices((registers, WARP))
    if shape == "32x32b":
        return t, i
    if shape == "16x128b":
        return t // 4 + 8 * (i % 2), t % 4 + 4 * (i // 2)
    return t // 4 + 8 * (i // 2 % 2), 2 * (t % 4) + i % 2 + 8 * (i // 4)


@RULES.of("tcgen05.ld.sync.aligned", "tcgen05.st.sync.aligned")
def _transfer(op: Decoder) -> Effect:
    """Moves words between a warp's registers and its own 32 lanes of tensor memory.

    A load's registers may be read before its wait, since the hardware tracks that dependency.

    ISA: 9.7.16.8.3 "tcgen05.ld", 9.7.16.8.4 "tcgen05.st", 9.7.16.8.1 "Access restrictions",
    9.7.16.6.4.5 "Register dependencies, same thread".
    """
    kind, shape = op.instruction.opcode.split(".")[1], op.need("32x32b", "16x128b", "16x256b")
    op.take_matching(r"x\d+")
    op.need("b32")
    halves = bool(op.take("pack::16b" if kind == "ld" else "unpack::16b"))
    names, at = op.operands if kind == "ld" else op.operands[::-1]
    lane, column = _fragment(shape, len(elements(names)))
    if halves:  # A register holds the low halves of two neighbouring columns.
        lane, column = lane.repeat(2, axis=1), 2 * column.repeat(2, axis=1) + np.arange(64) % 2
    rows, columns, address = int(lane.max()) + 1, int(column.max()) + 1, op.address(at)

    def window(warp: Warp, lanes: Lanes, verb: str) -> np.ndarray:
        first, start = divmod(_whole_warp(warp, lanes, address(warp.registers)), 2**16)
        own = warp.index % 4 * WARP
        first += own * (first < WARP)  # Mosaic leaves it to the hardware to add the warp's lanes.
        if first % _GROUP or not own <= first <= own + WARP - rows:
            detail = f"warp {warp.index} {verb} from lane {first} of tensor memory"
            raise Hazard("out of bounds", f"{detail}, but has only {own} to {own + WARP - 1}")
        access = warp.parts[_Transfers].begin(warp, kind)
        memory = warp.block.parts[TensorMemory]
        return memory.use(range(first, first + rows), start, columns, access, verb)

    if kind == "st":
        readers = [op.reader(name, "b32") for name in elements(names)]

        def store(warp: Warp, lanes: Lanes) -> None:
            words = np.array([read(warp.registers) for read in readers])
            window(warp, lanes, "writes")[lane, column] = words.view("u2") if halves else words

        return Effect(store, converged=True)
    writers = [op.writer(name, "b32") for name in elements(names)]

    def load(warp: Warp, lanes: Lanes) -> None:
        words = window(warp, lanes, "reads")[lane, column]
        for write, register in zip(writers, words.astype("u2") if halves else words, strict=True):
            write(warp.registers, register)

    return Effect(load, converged=True)


@RULES.of("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def _wait(op: Decoder) -> Effect:
    """Waits for all of the warp's earlier loads, or for all of its stores.

    ISA: 9.7.16.8.5 "tcgen05.wait".
    """
    kind = "ld" if "::ld" in op.instruction.opcode else "st"

    def run(warp: Warp, lanes: Lanes) -> None:
        agent = warp.parts[_Transfers].agents[kind]
        warp.clock.complete(agent, agent.epoch)

    return Effect(run, converged=True)


@RULES.of("tcgen05.fence::after_thread_sync")
def _fence_after(op: Decoder) -> Effect:
    """Orders the warp's later loads and stores after the MMAs that it has waited for.

    ISA: 9.7.16.11.1 "tcgen05.fence".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.parts[_Transfers].fenced = warp.clock.local[ORDERED].copy()

    return Effect(run)


@RULES.of("tcgen05.fence::before_thread_sync")
def _fence_before(op: Decoder) -> Compute:
    """Does nothing, since here any barrier passes on what the warp has waited for.

    ISA: 9.7.16.11.1 "tcgen05.fence".
    """
    return Compute(lambda registers: None)
