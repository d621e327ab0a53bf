"""Runs a sample of a large launch's clusters, and finds the results that depend only on those."""

import dataclasses
import zlib
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.counters import Tally
from pallas_bench.emulator.grid import Grid
from pallas_bench.emulator.hazards import Hazard, NotEmulated
from pallas_bench.emulator.kernel import Kernel
from pallas_bench.emulator.memory import POISON

# Bytes for what no sampled cluster wrote. As floats they are NaN, positive and negative.
FILLS = (POISON, 0x3B, 0xBB)


@dataclasses.dataclass
class Sampling(Emulation):
    """An `Emulation` that runs only some clusters of a launch with more work than `budget`.

    Their counts are scaled up to the whole launch.
    """

    budget: float = 4e6
    grids: list[Grid] = dataclasses.field(default_factory=list)  # The last call's launches.
    _fill: int = POISON
    _done: dict[Hashable, Grid] = dataclasses.field(default_factory=dict)

    def launch(self, kernel: Kernel, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        key = kernel, *(zlib.crc32(np.ravel(x).view(np.uint8)) for x in inputs)
        if key not in self._done:
            self._done[key] = self._sample(kernel, inputs)
        self.grids.append(grid := self._done[key])
        self.tally.merge(grid.tally, grid.clusters / grid.clusters_run)
        self.stream.add(grid, results := grid.results(self._fill))
        return results

    def _sample(self, kernel: Kernel, inputs: Sequence[np.ndarray]) -> Grid:
        try:
            return self._run_and_check(kernel, inputs, self.budget)
        except Hazard as hazard:
            # An earlier sample's output has filler in it, which as an index can point anywhere.
            partial = (x for grid in self.grids if not grid.complete for x in grid.kernel.outputs)
            indices = any(x.dtype.kind in "iu" and x.dtype.itemsize > 1 for x in partial)
            if indices and hazard.kind not in ("launch", "fence"):
                why = "may come from indices that the sample of an earlier kernel left unwritten"
                raise NotEmulated(f"this report {why}: {hazard}") from None
            raise

    def call[T](self, fn: Callable[[], T]) -> tuple[T, list[np.ndarray] | None]:
        """Returns `fn()`, and for each of its arrays a mask of the values that can be judged.

        The masks are None if every launch ran whole. XLA may slice, transpose or sum a kernel's
        output. So the call is repeated with other bytes in the unwritten parts, and a value that
        never changes depends only on what was written.
        """
        self._done.clear()
        result = self._filled(POISON, fn)
        if all(grid.complete for grid in self.grids):
            return result, None
        first = [*map(np.asarray, jax.tree.leaves(result))]
        settled = [np.ones(x.shape, bool) for x in first]
        for fill in FILLS[1:]:
            others = map(np.asarray, jax.tree.leaves(self._filled(fill, fn)))
            for mask, a, b in zip(settled, first, others, strict=True):
                mask &= (a == b) | ((a != a) & (b != b))
        return result, settled

    def _filled[T](self, fill: int, fn: Callable[[], T]) -> T:
        self._fill, self.grids, self.tally = fill, [], Tally()
        return jax.block_until_ready(fn())
