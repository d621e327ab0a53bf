"""Which tiles each block of a persistent grid takes, and in what order.

Causal tiles differ in cost, so a fixed stride would leave blocks idle. The hand-out that an
atomic counter would make at run time is worked out while tracing, and stored as a linked list.
Only tiles that wait for each other need the real counter.
"""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID

TILE_OVERHEAD = 1  # A tile's first and last matmuls and its store, in steps.


class WorkTile(NamedTuple):
    """One tile of one stream, and how much its block has done before it."""

    stream: jax.Array
    rank: jax.Array  # 0 for the heaviest tile.
    tiles_done: jax.Array
    steps_done: Any  # The sum of what the earlier tiles returned.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileScheduler:
    """A stream is a run of tiles that read the same operands, such as one head's queries.

    Streams go in sections that fit in L2, and within a section the heaviest tiles go first.
    With a `lag`, a tile can start only that many steps after the one before it in its stream,
    so the blocks must take their tiles by ticket.
    """

    card: Card
    heads: int
    steps_by_rank: tuple[int, ...]  # Of each tile in a stream, by rank.
    head_bytes: int
    cluster: int = 1
    lag: int = 0

    @property
    def tiles(self) -> int:
        return self.heads * len(self.steps_by_rank)

    @property
    def clusters(self) -> int:
        return max(1, min(self.card.sms // self.cluster, self.tiles))

    def successors(self) -> np.ndarray | None:
        """For each position, the next one of the same block. None where a stride will do."""
        return self._handed_out[0] if self._listed else None

    @property
    def makespan(self) -> int:
        """The steps until the last block is done."""
        return self._handed_out[1]

    @functools.cached_property
    def _handed_out(self) -> tuple[np.ndarray, int]:
        following = np.full(self.tiles, self.tiles, np.int32)
        busy: list[tuple[int, int]] = []  # When each block comes free, and from which position.
        earliest = [0] * self.heads
        for position, (stream, steps) in enumerate(self.in_order()):
            start = 0
            if position >= self.clusters:
                start, previous = heapq.heappop(busy)
                following[previous] = position
            start = max(start, earliest[stream])
            earliest[stream] = start + self.lag
            heapq.heappush(busy, (start + steps + TILE_OVERHEAD, position))
        return following, max(busy)[0]

    def in_order(self) -> list[tuple[int, int]]:
        """The stream and the steps of the tile at each position."""
        starts = range(self.heads % self._section, self.heads + 1, self._section)
        sections = itertools.starmap(range, itertools.pairwise([0, *starts]))
        return [
            (stream, steps) for part in sections for steps in self.steps_by_rank for stream in part
        ]

    def for_each_tile(
        self, successors: Ref | None, body: Callable[[WorkTile], Any], no_steps: Any = 0
    ) -> None:
        """Calls `body` on this block's tiles. It returns its counts of steps, like `no_steps`."""

        def advance(state: tuple[Any, ...]) -> tuple[Any, ...]:
            position, tiles_done, steps_done = state
            # Read now, so that the load's latency is over by the end of the tile.
            following = position + self.clusters if successors is None else successors[position]
            steps = body(WorkTile(*self.locate(position), tiles_done, steps_done))
            return following, tiles_done + 1, jax.tree.map(jnp.add, steps_done, steps)

        start: tuple[Any, ...] = (lax.axis_index(GRID), *jax.tree.map(jnp.int32, (0, no_steps)))
        lax.while_loop(lambda state: state[0] < self.tiles, advance, start)

    def for_each_ticket(
        self, ticket: Callable[[jax.Array], jax.Array], body: Callable[[WorkTile], jax.Array]
    ) -> None:
        """The same, where `ticket(tiles_done)` gives each position at run time."""

        def advance(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            _, tiles_done, steps_done = state
            position = ticket(tiles_done)
            steps = lax.cond(
                position < self.tiles,
                lambda: body(WorkTile(*self.locate(position), tiles_done, steps_done)),
                lambda: jnp.int32(0),
            )
            return position, tiles_done + 1, steps_done + steps

        start: tuple[jax.Array, ...] = (jnp.int32(0),) * 3
        lax.while_loop(lambda state: state[0] < self.tiles, advance, start)

    def locate(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(stream, rank). A short section is first: the last needs many tiles to end evenly."""
        size, ranks = self._section, len(self.steps_by_rank)
        short = self.heads % size
        section, within = divide(lax.max(position - short * ranks, jnp.int32(0)), size * ranks)
        rank, member = divide(within, size)
        stream = short + section * size + member
        if short:
            early = position < short * ranks
            early_rank, early_stream = divide(position, short)
            return lax.select(early, early_stream, stream), lax.select(early, early_rank, rank)
        return stream, rank

    @property
    def _listed(self) -> bool:
        return (len(set(self.steps_by_rank)) > 1 or self.lag > 0) and self.tiles > self.clusters

    @property
    def _section(self) -> int:
        if not self._listed:
            return 1
        if self.lag:  # Just enough streams that a block which comes free finds a tile ready.
            return min(
                -(-self.clusters * self.lag * len(self.steps_by_rank) // sum(self.steps_by_rank)),
                self.heads,
            )
        return max(1, min(self.card.l2_bytes // 2 // self.head_bytes, self.heads))
