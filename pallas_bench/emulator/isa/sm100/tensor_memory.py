"""Tensor memory (TMEM): the memory that `tcgen05` instructions use, and its allocation."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import loads, spaces
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.shared_memory import SharedMemory
from pallas_bench.emulator.warp import ALL, LANE, Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()
LANES, COLUMNS = 128, 512
QUARTERS = LANES // WARP  # Each warp of a warpgroup has one quarter of the lanes.
LANE_GROUP = 16  # The fewest lanes that an instruction touches.
_GROUPS = LANES // LANE_GROUP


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
        self.words = self._unwritten_words(COLUMNS)
        self.may_allocate = True
        self._sites: dict[tuple[int, int], str] = {}  # Of each allocation, by column and count.
        self._owned = np.zeros(COLUMNS, bool)
        block.exit_checks.append(self._check_freed)

    def place(self, offset: int) -> str:
        return f"column {offset // _GROUPS} of {self.name}"

    def position(self, offset: int) -> int:
        """Returns an offset's column within its allocation, or -1 if it is in none."""
        column = offset // _GROUPS
        return next((column - at for at, count in self._sites if 0 <= column - at < count), -1)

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
        self.words[:, address : address + count] = self._unwritten_words(count)

    def _unwritten_words(self, columns: int) -> np.ndarray:
        return self._uninitialised.memory(4 * LANES * columns).view(np.uint32).reshape(LANES, -1)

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
    groups = np.arange(lanes.start // LANE_GROUP, lanes.stop // LANE_GROUP)
    return (np.arange(column, column + count)[:, None] * _GROUPS + groups).ravel()


def whole_warp(warp: Warp, lanes: Lanes, values: np.ndarray) -> int:
    """Returns the operand of an instruction that all 32 lanes must run with the same value."""
    if lanes is not ALL:
        raise Hazard("deadlock", f"only some lanes of {warp.agent.name} reach a `tcgen05` step")
    if (values != values[0]).any():
        raise Hazard("out of bounds", "the lanes of a warp give `tcgen05` different operands")
    return int(values[0])


def take_cta_group(op: Decoder) -> int:
    """Returns how many blocks an instruction works on, which is 1 or 2."""
    return int(op.need("cta_group::1", "cta_group::2")[-1])


def cta_group(warp: Warp, count: int) -> list["Block"]:
    """Returns the warp's own block, or both blocks of its pair.

    ISA: 9.7.16.5.1 "CTA Pair".
    """
    blocks = warp.cluster.blocks[warp.block.rank // count * count :][:count]
    if len(blocks) < count:
        raise Hazard("launch", f"{warp.block.name} has no peer for a `cta_group::2` instruction")
    return blocks


@RULES.of("tcgen05.alloc")
def _allocate(op: Decoder) -> Effect:
    """Allocates columns, and writes their address to shared memory.

    Both blocks of a pair make the same allocations, so each is served on its own.

    ISA: 9.7.16.7.1 "tcgen05.alloc, tcgen05.dealloc, tcgen05.relinquish_alloc_permit".
    """
    take_cta_group(op)
    op.skip("sync", "aligned", "b32")
    space = spaces.take_space(op)
    spaces.note_width(op, space, 4)
    address, read_count = op.address(op.operands[0]), op.reader(op.operands[1], "u32")

    def run(warp: Warp, lanes: Lanes) -> None:
        count = whole_warp(warp, lanes, read_count(warp.registers))
        column = warp.block.parts[TensorMemory].allocate(count, warp.site, warp.grid.seed % 2 == 1)
        targets = spaces.resolve(warp, space, address(warp.registers), LANE == 0)
        loads.scatter(warp, targets, np.full((WARP, 1), column, np.uint32).view(np.uint8))

    return Effect(run, converged=True)


@RULES.of("tcgen05.dealloc")
def _deallocate(op: Decoder) -> Effect:
    """Frees the columns of one allocation.

    ISA: 9.7.16.7.1 "tcgen05.alloc, tcgen05.dealloc, tcgen05.relinquish_alloc_permit".
    """
    take_cta_group(op)
    op.skip("sync", "aligned", "b32")
    readers = [op.reader(operand, "u32") for operand in op.operands]

    def run(warp: Warp, lanes: Lanes) -> None:
        address, count = (whole_warp(warp, lanes, read(warp.registers)) for read in readers)
        warp.block.parts[TensorMemory].deallocate(address, count, warp.access())

    return Effect(run, converged=True)


@RULES.of("tcgen05.relinquish_alloc_permit")
def _relinquish(op: Decoder) -> Effect:
    """Gives up the block's right to allocate more columns.

    ISA: 9.7.16.7.1 "tcgen05.alloc, tcgen05.dealloc, tcgen05.relinquish_alloc_permit".
    """
    take_cta_group(op)
    op.skip("sync", "aligned")

    def run(warp: Warp, lanes: Lanes) -> None:
        warp.block.parts[TensorMemory].may_allocate = False

    return Effect(run, converged=True)
