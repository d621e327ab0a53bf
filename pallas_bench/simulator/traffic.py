"""Estimates how many of the bytes that a launch loads come from HBM, and not from L2.

It lists what the first waves of blocks load, in the order in which they would. A load hits in L2 if
the same tile was loaded before, and less than the cache holds has come in since.
"""

import dataclasses

import numpy as np

from pallas_bench.emulator import addresses
from pallas_bench.simulator import accesses, events
from pallas_bench.simulator.census import Census
from pallas_bench.simulator.trace import Trace
from pallas_bench.simulator.walk import Action, Kernel, Registers, Walk

WAVES = 3
MAX_LANES = 2**15
MAX_LOADS = 500_000  # For each role of warps. These limits keep it to about a second.
MAX_TRIPS = 768  # Of any one basic block.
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
    loaded = sum(moved[index] for index in loads)
    stored = sum(moved.values()) - loaded
    footprint = sum(buffer.bytes for buffer in kernel.buffers)
    if warm and footprint <= capacity:
        return Traffic(loaded, stored, 0)
    # Loads from L1 are not in `loaded`, and their few bytes are left out here too.
    missed = (
        _missed(kernel, census, trace, loads, loaded, wave, capacity * loaded / (loaded + stored))
        if loaded
        else 0
    )
    hbm = missed + min(stored, footprint)
    return Traffic(loaded, stored, min(hbm, footprint) if footprint <= capacity else hbm)


def _is_load(kernel: Kernel, trace: Trace, index: int) -> bool:
    if index in trace.patterns:
        return trace.patterns[index].is_load
    return not events.is_store(kernel.flow.instructions[index])


def _missed(
    kernel: Kernel,
    census: Census,
    trace: Trace,
    loads: list[int],
    loaded: float,
    wave: int,
    capacity: float,
) -> float:
    listing = _Listing(kernel, census, trace, loads, wave)
    tiles, sizes = listing.in_order()
    sizes_of = [buffer.bytes for buffer in kernel.buffers]
    touched = sum(sizes_of[region] for region in listing.buffers)
    if not tiles.size:  # No load is by the first thread of a warp.
        return min(loaded, sum(sizes_of))
    missing = sizes * _misses(tiles, sizes, capacity)
    # The last third of the listing stands for the rest of the launch, as the cache is full by then.
    late = slice(2 * len(sizes) // 3, None)
    listed = min(loaded, sizes.sum())
    missed = listed * missing.sum() / sizes.sum()
    missed += (loaded - listed) * missing[late].sum() / sizes[late].sum()
    # A launch that is not listed whole may still have new data to read.
    if listing.walk.guessed or listed < 0.9 * loaded:
        missed = max(missed, min(loaded, touched) if listing.walk.guessed else missed)
    return min(missed, touched) if touched <= capacity else missed


def _misses(tiles: np.ndarray, sizes: np.ndarray, capacity: float) -> np.ndarray:
    """Says which loads miss. Each round adds those whose tile the misses so far have pushed out."""
    order = np.argsort(tiles, kind="stable")
    repeated = tiles[order[1:]] == tiles[order[:-1]]
    later, earlier = order[1:][repeated], order[:-1][repeated]
    misses = np.ones(len(tiles), bool)
    misses[later] = False
    for _ in range(3):
        filled = np.cumsum(sizes * misses)
        misses[later] = filled[later] - filled[earlier] > capacity
    return misses


class _Listing:
    """Walks the first waves, and notes each load's tile, its bytes and a rough time."""

    def __init__(
        self, kernel: Kernel, census: Census, trace: Trace, loads: list[int], wave: int
    ) -> None:
        flow, self.trace, self.kernel = kernel.flow, trace, kernel
        operands = {index: self._global_operands(index) for index in loads}
        wanted = flow.slice(
            register
            for index in loads
            for register in flow.registers(
                index, [flow.instructions[index].guard, *operands[index]]
            )
        )
        whole_warps = kernel.needs_whole_warps(flow.control | wanted)
        most = (
            MAX_LANES
            * (4 if whole_warps else 1)
            // (kernel.cluster_warps * (32 if whole_warps else 1))
        )
        clusters = np.arange(min(kernel.launched, WAVES * wave, max(1, most)))
        self.walk = walk = Walk(kernel, clusters, flow.control, wanted, whole_warps)
        self.wave_of_warp = np.repeat(clusters // wave, kernel.cluster_warps)
        # A warp's progress is the share of its loads that it has issued.
        loads_in = np.bincount([flow.block_of[i] for i in loads], minlength=len(flow.blocks))
        self.planned = np.tile((census.counts @ loads_in).max(axis=0), len(clusters)) + 1
        self.issued = np.zeros(walk.warps, np.int64)
        steady = max(1, int((census.counts[0] @ loads_in).sum()) * len(clusters))
        trips = int(census.counts.max())
        self.most_trips = min(MAX_TRIPS, max(16, trips * MAX_LOADS * 4 // steady))
        self.trips = np.zeros((len(flow.blocks), walk.warps), np.int32)
        self.found: list[tuple[np.ndarray, np.ndarray, float]] = []
        self.buffers: set[int] = set()
        self.horizon = 1.0  # The progress at which the first warp was stopped.
        walk.run(self._enter, {i: [self._watcher(i, operands[i])] for i in loads})

    def in_order(self) -> tuple[np.ndarray, np.ndarray]:
        if not self.found:
            return np.zeros(0), np.zeros(0)
        tiles, times, each = zip(*self.found, strict=True)
        sizes = np.repeat(each, [len(x) for x in tiles])
        order = np.argsort(np.concatenate(times), kind="stable")
        return np.concatenate(tiles)[order], sizes[order]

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
            self.issued += registers.active[:: walk.width]
            if not (warps := np.flatnonzero(enabled(registers)[:: walk.width])).size:
                return
            values = [read(registers)[warps * walk.width].astype(np.uint64) for read in readers]
            tile, address = values[0], int(values[0][0])
            for coordinate in values[1:]:
                tile = (tile ^ tile >> np.uint64(29)) * _HASH + coordinate
            if pattern:
                size = pattern.l2_bytes
            else:
                size = (
                    self.trace.bulk_bytes[index]
                    * registers.active[:: walk.width].sum()
                    / warps.size
                )
            if len(values) > 1:
                address = events.tensor_map(self.kernel.launch, address).base
            buffer = (address >> addresses.REGION_BITS) - addresses.FIRST_BUFFER
            self.buffers |= {buffer} & {*range(len(self.kernel.buffers))}
            time = self.wave_of_warp[warps] + self.issued[warps] / self.planned[warps]
            self.found.append((tile, time, size))

        return watch
