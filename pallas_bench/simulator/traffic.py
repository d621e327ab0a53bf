"""Estimates how many of the bytes that a launch loads come from HBM, and not from L2.

It lists what the first waves of blocks load, in the order in which they would. A load hits in L2 if
the same tile was loaded before, and less than the cache holds has come in since.
"""

import collections
import dataclasses

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.emulator.counters import SECTOR_BYTES
from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator import accesses, events
from pallas_bench.simulator.census import Census
from pallas_bench.simulator.trace import Trace
from pallas_bench.simulator.walk import Action, Kernel, Registers, Walk

# These limit the listing, so that it takes under a second.
WAVES = 3
MAX_LANES = 2**17
MAX_LOADS = 1_000_000
MAX_TRIPS = 768  # Of any one basic block, by one warp.
_HASH = np.uint64(0x9E3779B97F4A7C15)


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes of a whole launch. `loaded` and `stored` pass between the SMs and L2."""

    loaded: float
    stored: float
    hbm: float


def estimate(
    kernel: Kernel, census: Census, trace: Trace, wave: int, capacity: float, warm: bool
) -> Traffic:
    """`wave` is how many clusters run at once, and `capacity` is the bytes that L2 can keep."""
    flow, totals = kernel.flow, census.totals
    moved = {index: x.l2_bytes for index, x in trace.patterns.items()} | trace.bulk_bytes
    moved = {index: size * totals[flow.block_of[index]] for index, size in moved.items() if size}
    loads = [index for index in moved if _is_load(kernel, trace, index)]
    loaded = float(sum(moved[index] for index in loads))
    stored = float(sum(moved.values())) - loaded
    footprint = sum(buffer.bytes for buffer in kernel.buffers)
    # The share of the arrays that L2 has lost since the call before. It falls off more slowly than
    # `chance_of_eviction`, since a line that one SM reads need not be in both halves of L2.
    lost = 1 - (capacity / max(footprint, capacity)) ** 2 if warm else 1
    # L2 merges the stores to an array that fits in it, so that array is written to HBM only once.
    small = {i: x.buffer_bytes for i, x in trace.patterns.items() if x.buffer_bytes <= capacity}
    stores = (index for index in moved if index not in loads)
    hbm = min(footprint, sum(min(moved[i], small.get(i, moved[i])) for i in stores))
    if loaded and lost:
        listing = _Listing(kernel, census, trace, loads, wave)
        hbm += listing.missed_bytes(loaded, hbm, capacity)
        hbm += _unused_sector_bytes(kernel, census, trace, loads)
    return Traffic(loaded, stored, float(hbm * lost))


def _unused_sector_bytes(kernel: Kernel, census: Census, trace: Trace, loads: list[int]) -> float:
    """Returns what strided loads bring from HBM and never use, since it comes in whole sectors."""
    # Two arrays of one size are taken for one, which can only make this smaller.
    useful: dict[float, float] = collections.defaultdict(float)
    wasted: dict[float, float] = collections.defaultdict(float)
    totals = census.totals
    for index, pattern in ((i, trace.patterns[i]) for i in loads if i in trace.patterns):
        runs = totals[kernel.flow.block_of[index]]
        useful[pattern.buffer_bytes] += runs * pattern.l2_bytes
        wasted[pattern.buffer_bytes] += runs * pattern.wasted_sectors * SECTOR_BYTES
    return sum(min(wasted[size], max(0, size - useful[size])) for size in useful)


def _is_load(kernel: Kernel, trace: Trace, index: int) -> bool:
    if index in trace.patterns:
        return trace.patterns[index].is_load
    return not events.is_store(kernel.flow.instructions[index])


def chance_of_eviction(distance: np.ndarray, capacity: float) -> np.ndarray:
    """Returns how likely a line is to be gone after this many other bytes have come in.

    L2 does not evict in strict order, so some lines outlast more bytes than it holds.
    """
    return 1 - (capacity / np.maximum(distance, capacity)) ** 3


def misses(tiles: np.ndarray, sizes: np.ndarray, capacity: float, stores: float = 0) -> np.ndarray:
    """Returns the chance that each of a sequence of loads misses, in a cache of this many bytes.

    A tile's first load misses. For a later one, what counts is how many distinct bytes came in
    between. That is estimated from how soon tiles come back, as in Eklöv and Hagersten's StatStack.

    Args:
      stores: How many bytes are written for each one that is loaded.
    """
    order = np.argsort(tiles, kind="stable")
    repeated = tiles[order[1:]] == tiles[order[:-1]]
    later, earlier = order[1:][repeated], order[:-1][repeated]
    loaded = np.cumsum(sizes)
    by_gap = np.argsort(gaps := loaded[later] - loaded[earlier])
    gaps, later = gaps[by_gap], later[by_gap]
    # A load adds distinct bytes to a gap if its own tile has been away for longer than that.
    away_longer = 1 - (np.cumsum(sizes[later]) - sizes[later]) / loaded[-1]
    distinct = np.cumsum(np.diff(gaps, prepend=0) * away_longer)
    missing = np.ones(len(tiles))
    missing[later] = chance_of_eviction(distinct + stores * gaps, capacity)
    return missing


class _Listing:
    """Walks the first waves, and notes each load's tile, its bytes and a rough time.

    A warp's load is known by the address of its first thread, and a TMA load by its coordinates.
    """

    def __init__(
        self, kernel: Kernel, census: Census, trace: Trace, loads: list[int], wave: int
    ) -> None:
        flow, self.trace, self.kernel = kernel.flow, trace, kernel
        operands = {index: self._global_operands(index) for index in loads}
        registers = (flow.registers(i, [flow.instructions[i].guard, *operands[i]]) for i in loads)
        wanted = flow.slice(set().union(*registers))
        whole_warps = kernel.needs_whole_warps(flow.control | wanted)
        most = MAX_LANES // (kernel.cluster_warps * (WARP if whole_warps else 1))
        loads_in = np.bincount([flow.block_of[i] for i in loads], minlength=len(flow.blocks))
        # Blocks that end at once, as in a grid sized for the largest group, take no part in a wave.
        work = (census.counts @ loads_in).sum(axis=1)
        wave = int(wave / np.mean(work >= work.max() / 100))
        clusters = np.arange(min(kernel.launched, WAVES * wave, max(1, most)))
        self.walk = Walk(kernel, clusters, flow.control, wanted, whole_warps)
        # The first wave starts together. Later blocks start one by one, as places come free.
        self.staggered = kernel.launched > 2 * wave
        starts = clusters / wave if self.staggered else clusters // wave
        self.start = np.repeat(starts, kernel.cluster_warps)

        # A warp's progress through its wave is the share of its loads that it has issued.
        planned = (census.counts @ loads_in).max(axis=0)
        self.planned = np.tile(planned, len(clusters)) + 1
        self.issued = np.zeros(self.walk.warps, np.int64)
        self.longest_loop = int(census.counts[..., loads_in > 0].max())
        affordable = self.longest_loop * MAX_LOADS / self.planned.sum()
        self.most_trips = int(np.clip(affordable, 32, MAX_TRIPS))
        self.trips = np.zeros((len(flow.blocks), self.walk.warps), np.int32)

        self.found: list[tuple[np.ndarray, np.ndarray, float]] = []
        self.regions: set[int] = set()
        self.walk.run(self._enter, {i: [self._watcher(i, operands[i])] for i in loads})

    def missed_bytes(self, loaded: float, written: float, capacity: float) -> float:
        """Returns how many of the launch's `loaded` bytes miss, while it writes `written`."""
        bytes_of = self.kernel.region_bytes
        read = sum(bytes_of.get(region, 0) for region in self.regions or bytes_of)
        # A streaming kernel loads little twice, and that is at the edges of its tiles, close by.
        # If the addresses are not known, each array is also taken to be read once.
        if not self.found or self.walk.guessed or read <= loaded < 1.5 * read:
            return min(loaded, read)
        tiles, times, each = zip(*self.found, strict=True)
        order = np.argsort(time := np.concatenate(times), kind="stable")
        time, sizes = time[order], np.repeat(each, [len(x) for x in tiles])[order]
        if self.staggered:  # The rest of each block, which is not listed, would come in between.
            last = self.start.max()
            room = capacity * min(1, self.most_trips / self.longest_loop)
        else:
            last, room = time.max(), capacity
        missed = sizes * misses(np.concatenate(tiles)[order], sizes, room, written / loaded)
        listed = min(loaded, sizes.sum())
        total = listed * missed.sum() / sizes.sum()
        # Late in the listing the cache is full and the card is busy, so that stands for the rest.
        if not (late := (time >= 0.6 * last) & (time <= last)).any():
            late = time >= 0
        total += (loaded - listed) * missed[late].sum() / sizes[late].sum()
        return min(total, read) if read + written <= capacity else total

    def _global_operands(self, index: int) -> list[str]:
        instruction = self.kernel.flow.instructions[index]
        if index in self.trace.patterns:
            return accesses.address_operands(instruction)[-1:]
        return events.global_side(instruction)

    def _enter(self, block: int, registers: Registers) -> None:
        width, trips = self.walk.width, self.trips[block]
        trips += registers.active[::width]
        if trips.max() > self.most_trips:
            registers.active = registers.active & np.repeat(trips <= self.most_trips, width)
            trips.clip(max=self.most_trips, out=trips)

    def _watcher(self, index: int, operands: list[str]) -> Action:
        walk, pattern = self.walk, self.trace.patterns.get(index)
        readers, enabled = [walk.reader(index, x) for x in operands], walk.enabled(index)

        def watch(registers: Registers) -> None:
            reached = registers.active[:: walk.width]
            self.issued += reached
            if not (warps := np.flatnonzero(enabled(registers)[:: walk.width])).size:
                return
            tile, *corner = (x(registers)[warps * walk.width].astype(np.uint64) for x in readers)
            address = int(tile[0])
            if corner:
                address = events.tensor_map(self.kernel.launch, address).base
            self.regions.add(address >> addresses.REGION_BITS)
            for coordinate in corner:
                tile = (tile ^ tile >> np.uint64(29)) * _HASH + coordinate
            per_warp = pattern.l2_bytes if pattern else self.trace.bulk_bytes[index]
            time = self.start[warps] + self.issued[warps] / self.planned[warps]
            self.found.append((tile, time, per_warp * np.count_nonzero(reached) / warps.size))

        return watch
