"""Counts how often each warp runs each basic block, and finds the SM that has the most to do."""

import dataclasses
import heapq
import math

import numpy as np

from pallas_bench.emulator.launch import WARP
from pallas_bench.simulator.result import NotSimulated
from pallas_bench.simulator.walk import Kernel, Mask, Registers, Walk

SAMPLE_LANES = (2**13, 2**17)
MAX_BLOCKS_RUN = 500_000  # Basic blocks that a census may run. It is about four seconds' work.


@dataclasses.dataclass(frozen=True)
class Census:
    """What all of a launch's clusters do, or an even sample of them if there are many.

    Attributes:
      numbers: The clusters that were counted.
      counts: How often each basic block runs, by cluster, warp of the cluster and basic block.
    """

    numbers: np.ndarray
    counts: np.ndarray
    launched: int

    @property
    def totals(self) -> np.ndarray:
        """How often each basic block runs in the whole launch, once for each warp."""
        return self.counts.sum(axis=(0, 1)) * (self.launched / len(self.numbers))


@dataclasses.dataclass(frozen=True)
class Share:
    """The clusters that the busiest SM runs.

    Attributes:
      members: Their places in the census, in order. They are a sample if the census is one.
      clusters: How many there are.
      working_clusters: How many of them do more than find that they have no work.
      counts: How often they run each basic block, by warp of the cluster and basic block.
      of_launch: The share of the launch's work that they do.
    """

    members: list[int]
    clusters: int
    working_clusters: float
    counts: np.ndarray
    of_launch: float


def take(kernel: Kernel) -> Census:
    """Counts a sample of the clusters, and then larger ones while their mean work is uncertain."""
    whole_warps = kernel.needs_whole_warps(kernel.flow.control)
    lanes = kernel.cluster_warps * (WARP if whole_warps else 1)
    sizes = np.array([len(block.instructions) for block in kernel.flow.blocks])
    for most in SAMPLE_LANES:
        clusters = _even_sample(kernel.launched, max(4, most // lanes))
        census, steps = _count(kernel, clusters, whole_warps)
        work = census.counts.sum(axis=1) @ sizes
        is_certain = work.std() / math.sqrt(len(work)) < 0.03 * work.mean()
        if is_certain or len(clusters) == kernel.launched or steps > 1000:
            break
    return census


def _count(kernel: Kernel, clusters: np.ndarray, whole_warps: bool) -> tuple[Census, int]:
    flow = kernel.flow
    walk = Walk(kernel, clusters, flow.control, whole_warps=whole_warps)
    counts = np.zeros((len(flow.blocks), walk.warps), np.int64)
    # A loop runs with the same lanes for many trips, so those are added up together.
    lanes: list[Mask | None] = [None] * len(flow.blocks)
    trips, steps = [0] * len(flow.blocks), 0

    def flush(number: int) -> None:
        if (mask := lanes[number]) is not None:
            counts[number] += trips[number] * mask.reshape(-1, walk.width).any(axis=1)

    def enter(number: int, registers: Registers) -> None:
        nonlocal steps
        if registers.active is not lanes[number]:
            flush(number)
            lanes[number], trips[number] = registers.active, 0
        trips[number] += 1
        if (steps := steps + 1) > MAX_BLOCKS_RUN:
            raise NotSimulated(f"its loops run more than {MAX_BLOCKS_RUN:,} basic blocks")

    walk.run(enter, {})
    for number in range(len(flow.blocks)):
        flush(number)
    by_cluster = counts.T.reshape(len(clusters), kernel.cluster_warps, -1)
    return Census(clusters, by_cluster, kernel.launched), steps


def _even_sample(total: int, most: int) -> np.ndarray:
    """Draws one number from each of `most` equal ranges. A fixed stride could match the grid's."""
    if total <= most:
        return np.arange(total)
    edges = np.arange(most + 1) * total // most
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def busiest_share(census: Census, block_cycles: np.ndarray, places: int) -> Share:
    """Deals the clusters out as a card does: each goes to the place that is free first.

    Args:
      block_cycles: A rough cost of each basic block.
      places: How many SMs there are, or groups of SMs if a cluster has several blocks.
    """
    work = (census.counts @ block_cycles).max(axis=1) + 1
    is_working = work >= work.max() / 20
    if len(census.numbers) == census.launched:
        queues: list[tuple[float, int, list[int]]] = [(0.0, place, []) for place in range(places)]
        for member, cycles in enumerate(work.tolist()):
            end, place, members = queues[0]
            heapq.heapreplace(queues, (end + cycles, place, [*members, member]))
        members = max(queues)[2]
        counts = census.counts[members].sum(axis=0)
        of_launch = work[members].sum() / work.sum()
        return Share(members, len(members), is_working[members].sum(), counts, of_launch)
    clusters = math.ceil(census.launched / places)
    # If one block outweighs an SM's even share, or is all of it, the longest block decides.
    if clusters == 1 or work.max() > clusters * work.mean():
        longest = int(work.argmax())
        of_launch = work[longest] / (census.launched * work.mean())
        return Share([longest], 1, 1, census.counts[longest], of_launch)
    counts = clusters * census.counts.mean(axis=0)
    working = clusters * is_working.mean()
    return Share(list(range(len(work))), clusters, working, counts, clusters / census.launched)
