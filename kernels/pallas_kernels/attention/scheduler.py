"""Which work tiles each block of a persistent grid takes, and in what order.

Causal tiles differ in cost, so giving each block every Nth tile would leave some blocks idle. The
usual remedy is an atomic counter, from which a block takes the next tile whenever it comes free.
We simulate that counter while tracing, and store each block's tiles as a linked list. Only a kernel
whose tiles wait for each other uses a real counter, the `TileCounter`.
"""

import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID

TILE_OVERHEAD = 1  # The cost of a tile's first and last matmuls and its store, in steps.


class WorkTile(NamedTuple):
    """One tile of rows of one head, and how much its block has done before it."""

    flat_head: jax.Array  # One index over the batch, the heads and any splits of the keys.
    rank: jax.Array  # The tile's place within its head. Rank 0 has the most steps.
    tiles_done: jax.Array
    steps_done: Any  # The sum of what the block's earlier tiles returned: a count, or a tuple.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileScheduler:
    """Puts all work tiles in one order. A tile's index in that order is its position.

    The tiles of one head read the same operands, so the heads go in sections whose operands fit in
    L2 together. Within a section, the tiles with the most steps go first.

    Attributes:
      heads: The heads of the whole batch. Each split of the keys counts as a head of its own.
      steps_by_rank: The number of steps in each of one head's tiles.
      head_bytes: The size of the operands that one head's tiles all read.
      cluster: The number of blocks that work on one tile together.
      lag: If not 0, a tile waits for the one before it in its head, and runs this many steps
        behind it.
      shares_rows: The tiles of one rank in neighbouring heads may read the same rows of a bias.
    """

    card: Card
    heads: int
    steps_by_rank: tuple[int, ...]
    head_bytes: int
    cluster: int = 1
    lag: int = 0
    shares_rows: bool = False

    @property
    def tiles(self) -> int:
        return self.heads * len(self.steps_by_rank)

    @property
    def clusters(self) -> int:
        """The size of the grid, in clusters."""
        return max(1, min(self.card.sms // self.cluster, self.tiles))

    @property
    def is_dynamic(self) -> bool:
        """Whether the blocks must claim their tiles from a `TileCounter` at run time."""
        return self.lag > 0

    @property
    def makespan(self) -> int:
        """The number of steps until the last block is done."""
        return self._simulation.makespan

    def successors(self) -> np.ndarray | None:
        """Returns, for each position, the next one that the same block takes.

        Returns None if each block can simply take every Nth position.
        """
        return self._simulation.successors if self._needs_balancing else None

    def in_order(self) -> list[tuple[int, int]]:
        """Returns the head and the number of steps of the tile at each position."""
        size = self._heads_per_section
        edges = [0, *range(self.heads % size, self.heads + 1, size)]
        return [
            (head, steps)
            for start, stop in itertools.pairwise(edges)
            for steps in self.steps_by_rank
            for head in range(start, stop)
        ]

    def locate(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the head and the rank of the tile at a position, inside a kernel.

        If one section has fewer heads, it goes first: the last needs many tiles to end evenly.
        """
        size, ranks = self._heads_per_section, len(self.steps_by_rank)
        short_size = self.heads % size
        past_short = lax.max(position - short_size * ranks, jnp.int32(0))
        section, within_section = divide(past_short, size * ranks)
        rank, head_in_section = divide(within_section, size)
        head = short_size + section * size + head_in_section
        if not short_size:
            return head, rank
        in_short = position < short_size * ranks
        short_rank, short_head = divide(position, short_size)
        return lax.select(in_short, short_head, head), lax.select(in_short, short_rank, rank)

    def for_each_tile(
        self,
        successors: Ref | None,
        body: Callable[[WorkTile], Any],
        zero_steps: int | tuple[int, ...] = 0,
    ) -> None:
        """Calls `body` on this block's tiles. It returns its steps, in the form of `zero_steps`."""

        def one_tile(state: tuple[Any, ...]) -> tuple[Any, ...]:
            position, tiles_done, steps_done = state
            # We read the successor now, so that the load has landed by the end of the tile.
            following = position + self.clusters if successors is None else successors[position]
            steps = body(WorkTile(*self.locate(position), tiles_done, steps_done))
            return following, tiles_done + 1, jax.tree.map(jnp.add, steps_done, steps)

        start: tuple[Any, ...] = (lax.axis_index(GRID), *jax.tree.map(jnp.int32, (0, zero_steps)))
        lax.while_loop(lambda state: state[0] < self.tiles, one_tile, start)

    def for_each_claimed_tile(
        self, next_position: Callable[[jax.Array], jax.Array], body: Callable[[WorkTile], jax.Array]
    ) -> None:
        """Calls `body` on each tile that `next_position(tiles_done)` gives at run time."""

        def one_tile(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            _, tiles_done, steps_done = state
            position = next_position(tiles_done)
            steps = lax.cond(
                position < self.tiles,
                lambda: body(WorkTile(*self.locate(position), tiles_done, steps_done)),
                lambda: jnp.int32(0),
            )
            return position, tiles_done + 1, steps_done + steps

        start: tuple[jax.Array, ...] = (jnp.int32(0),) * 3
        lax.while_loop(lambda state: state[0] < self.tiles, one_tile, start)

    @property
    def _needs_balancing(self) -> bool:
        uneven = len(set(self.steps_by_rank)) > 1 or self.lag > 0
        return uneven and self.tiles > self.clusters

    @property
    def _heads_per_section(self) -> int:
        if not (self._needs_balancing or self.shares_rows):
            return 1
        if self.lag:  # Take just enough heads that a block which comes free finds a tile ready.
            steps = self.steps_by_rank
            return min(math.ceil(self.clusters * self.lag * len(steps) / sum(steps)), self.heads)
        return max(1, min(self.card.l2_bytes // 2 // self.head_bytes, self.heads))

    @functools.cached_property
    def _simulation(self) -> "_Simulation":
        """Gives each tile, in order, to the block that comes free first."""
        successors = np.full(self.tiles, self.tiles, np.int32)
        running: list[tuple[int, int]] = []  # A heap of each block's finishing time and position.
        earliest_start = [0] * self.heads
        for position, (head, steps) in enumerate(self.in_order()):
            start = 0
            if position >= self.clusters:
                start, previous = heapq.heappop(running)
                successors[previous] = position
            start = max(start, earliest_start[head])
            earliest_start[head] = start + self.lag
            heapq.heappush(running, (start + steps + TILE_OVERHEAD, position))
        return _Simulation(successors, makespan=max(running)[0])


class _Simulation(NamedTuple):
    successors: np.ndarray
    makespan: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileCounter:
    """An atomic counter that hands out positions in order, for tiles that wait for earlier ones.

    A fixed assignment could deadlock if the kernel gets fewer SMs than it has blocks, since an
    earlier tile might belong to a block that is not resident yet. Only a running block can claim a
    tile from the counter.

    A block's producer claims each position and passes it on to the consumers. It does so in global
    memory, because the fused backward kernel has no shared memory to spare.
    """

    gmem: Ref  # Each block's current position, followed by the counter itself.
    claimed: Ref  # A barrier: the producer has written a new position.
    read: Ref  # A barrier: every warpgroup has read it.

    @staticmethod
    def new_ref(blocks: int) -> jax.Ref:
        return jax.new_ref(jnp.zeros(blocks + 1, jnp.int32))

    @staticmethod
    def barriers(consumers: int) -> dict[str, plgpu.Barrier]:
        return {"claimed": plgpu.Barrier(), "read": plgpu.Barrier(num_arrivals=consumers + 1)}

    def claim_next(self, tiles_done: jax.Array) -> jax.Array:
        """The producer takes the next position from the counter."""
        pl.when(tiles_done > 0)(lambda: plgpu.barrier_wait(self.read))
        counter = self.gmem.at[pl.ds(self.gmem.shape[0] - 1, 1)]
        mosaic.fetch_and_increment(counter, self._own_position)
        plgpu.barrier_arrive(self.claimed)
        return self.read_claimed(tiles_done)

    def read_claimed(self, tiles_done: jax.Array) -> jax.Array:
        """A warpgroup waits for the position that its block's producer has claimed."""
        plgpu.barrier_wait(self.claimed)
        # ptxas serialises the `wgmma`s in a loop that it thinks some lanes could leave early.
        position = mosaic.warp_uniform(mosaic.load_acquire(self._own_position))
        plgpu.barrier_arrive(self.read)
        return position

    @property
    def _own_position(self) -> Ref:
        return self.gmem.at[pl.ds(lax.axis_index(GRID), 1)]
