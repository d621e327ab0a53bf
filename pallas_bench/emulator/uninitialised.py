"""Reads of memory that nothing has written.

Compilers and kernels often load such bytes and then discard them, as in a tile's padding. So a
read is a hazard only if it matters: the launch runs again with other bytes in that memory, and
its outputs must stay the same. If few clusters made such reads, running those again mostly
settles it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.ordering import Access

if TYPE_CHECKING:
    from pallas_bench.emulator.grid import Grid

# In every float type and signed integer type, these bytes make a NaN or -1, a large positive value,
# a negative value and zero. No maximum, minimum, mask or flag gives the same result from all four.
_LARGE = 0x7B
FILLS = (0xFF, _LARGE, 0xFB, 0x00)
# Equal values would cancel in a difference, so the large positive fill varies from byte to byte.
_VARIED = np.random.default_rng(0).integers(0x70, _LARGE, 4099, np.uint8, endpoint=True)
MAX_SITES = 3


@dataclasses.dataclass
class Uninitialised:
    """The byte that a launch's memory starts with, and the lines that have read it."""

    fill: int = FILLS[0]
    reads: dict[str, str] = dataclasses.field(default_factory=dict)  # The first at each site.
    clusters: set[int] = dataclasses.field(default_factory=set)  # Those that have read it.

    def memory(self, size: int) -> np.ndarray:
        """Returns `size` bytes that nothing has written."""
        if self.fill == _LARGE:
            return np.resize(_VARIED, size)
        return np.full(size, self.fill, np.uint8)

    def note(self, access: Access, place: Callable[[str], str]) -> None:
        """Records a read. `place(site)` describes its address, and is called only if needed."""
        self.clusters.add(access.agent.cluster)
        site = access.agent.sites[access.epoch - 1]
        if site not in self.reads:
            self.reads[site] = f"{access.agent.name} reads {place(site)}"

    def hazard(self, kernel: str) -> Hazard:
        (site, what), *others = self.reads.items()
        detail = f"{what}, which nothing has written, and the result depends on such bytes"
        if others:
            detail += "; they are also read at " + ", ".join(at for at, _ in others[:MAX_SITES])
        return Hazard("uninitialised", detail, site, kernel)


def readers_are_unaffected(grid: "Grid", run: Callable[[int, Sequence[int]], "Grid"]) -> bool:
    """Returns whether the clusters that read the fill write the same values with every other fill.

    If so, the launch's result cannot depend on it. If not, or if this would cost about as much as
    running the whole launch, the answer is False and settles nothing. `run(fill, clusters)` runs
    some clusters of the launch.
    """
    needed = grid.traffic.with_sources(grid.uninitialised.clusters)
    if grid.program.cancels_clusters or 2 * len(needed) > len(grid.started):
        return False
    clusters = [number for number in grid.started if number in needed]
    for fill in FILLS[1:]:
        try:
            again = run(fill, clusters)
        except Hazard:
            return False  # They may wait for a cluster that was left out.
        before, after = grid.traffic.checksums, again.traffic.checksums
        if again.abandoned or any(before[number] != after[number] for number in clusters):
            return False
    return True
