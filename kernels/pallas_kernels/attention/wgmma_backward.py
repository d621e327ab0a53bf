"""The fifth matmul of the fused backward kernel: each key tile's share of q's gradient.

The shares are added in global memory, in float32, by TMA. A counter for each part of that array
says how many key tiles have added theirs, so they do so in order and the sum repeats bit for bit.
A tile only ever waits for one with an earlier ticket, which a running block therefore holds.

This matmul takes a copy of the keys less their mean, which leaves q's gradient as it is. Otherwise
the mean would multiply the rounding errors of the score gradients, as `residue` explains.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import gradients, masks, reference, registers, wgmma_tiles
from pallas_kernels.attention.masks import Mask, MaskTables, TileLoop, Tiling
from pallas_kernels.attention.problem import Operands, Problem
from pallas_kernels.attention.registers import PER_COLUMN, prevent_hoisting
from pallas_kernels.attention.scheduler import TileScheduler, WorkTile
from pallas_kernels.attention.softmax import LOG2_E
from pallas_kernels.attention.wgmma_plan import Plan
from pallas_kernels.attention.wgmma_tiles import Consumer, Tile
from pallas_kernels.hardware import Card
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.pipeline import Pipeline
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import divide
from pallas_kernels.launch import varying_alike

# The fifth matmul of the fused backward kernel: each key tile's share of q's gradient.
#
# The shares are added in global memory, in float32, by TMA. A counter for each part of that array
# says how many key tiles have added theirs, so they do so in order and the sum repeats bit for bit.
# A tile only ever waits for one with an earlier ticket, which a running block therefore holds.
#
# This matmul takes a copy of the keys less their mean, which leaves q's gradient as it is. Otherwise
# the mean would multiply the rounding errors of the score gradients, as `residue` explains.


ORDERED_SUMS_CONSUMERS = 2
SLOTS = 2  # So that one consumer may write its next score gradients while the other reads these.
LAG = 2  # Steps from adding a share until the next key tile can: the signal comes a step late.

type Place = tuple[jax.Array, jax.Array, jax.Array]  # A batch, a head and a tile of queries.


def array_types(problem: Problem, tile_q: int) -> list[jax.ShapeDtypeStruct]:
    """The sums, and their counters, which must start at 0."""
    heads, count = (problem.batch, problem.heads), math.ceil(problem.queries / tile_q)
    return [
        jax.ShapeDtypeStruct((*heads, count * tile_q, problem.head_size), jnp.float32),
        jax.ShapeDtypeStruct((*heads, count, ORDERED_SUMS_CONSUMERS), jnp.int32),
    ]


def key_offsets(problem: Problem, k: jax.Array) -> jax.Array:
    """What to subtract from each head's keys, as (batch, kv_heads, head size) in float32."""
    first_head = problem.kv_head_offsets[0]
    k = k[:, :, first_head : first_head + problem.kv_heads]
    if not problem.causal:
        return k.mean(axis=1, dtype=jnp.float32)
    # Nearly all queries see the first tile of keys. The rest must not suffer from a huge key that
    # they do not see, so the first key, which they all see, sets a limit.
    mean = k[:, : min(problem.queries, ORDERED_SUMS_CONSUMERS * WGMMA_M)].mean(
        axis=1, dtype=jnp.float32
    )
    limit = 2 * abs(k[:, 0].astype(jnp.float32)).max(axis=-1, keepdims=True)
    return jnp.clip(mean, -limit, limit)


def scratch_types(problem: Problem, tile_q: int) -> list[Any]:
    return [
        smem.tiles(SLOTS, (ORDERED_SUMS_CONSUMERS * WGMMA_M, tile_q), problem.dtype),
        smem.tiles(
            ORDERED_SUMS_CONSUMERS, (WGMMA_M, WGMMA_M), "float32", swizzle=64
        ),  # 128 takes more registers.
        plgpu.Barrier(num_arrivals=ORDERED_SUMS_CONSUMERS),
    ]


@dataclasses.dataclass(frozen=True)
class OrderedSums:
    """A share is 64 by 128 or 128 by 64, and each consumer makes half of it from all the keys."""

    consumer: Consumer
    sums_gmem: Ref
    counters_gmem: Ref
    grads_smem: Ref  # Of the transposed scores.
    share_smem: Ref
    published: Ref

    def subtract_offset(self, k_smem: Ref, offset_gmem: Ref, centred_smem: Ref) -> None:
        """Each consumer copies its own keys. The first `publish` shows them to the other."""
        source, target = self.consumer.rows_of([k_smem, centred_smem])
        offset = plgpu.load(offset_gmem, layout=PER_COLUMN, optimized=False)
        keys = wgmma_tiles.load([source])
        centred = keys - lax.broadcast_in_dim(offset, keys.shape, [1])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile's gradients left from here.
        target[...] = warp_specialized.rounded(centred, target.dtype)
        plgpu.commit_smem()  # A tile that no query sees frees the keys with no other fence.

    def finish(self) -> None:
        """Waits until the other consumer, too, is done with the centred keys."""
        plgpu.barrier_arrive(self.published)
        plgpu.barrier_wait(self.published)

    def publish(self, item: jax.Array, score_grads: jax.Array) -> None:
        (own,) = self.consumer.rows_of([self.grads_smem.at[item & (SLOTS - 1)]], item)
        own[...] = score_grads
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.published)

    def add(self, item: jax.Array, k_smem: Ref, place: Place, rank: jax.Array) -> None:
        """Adds the share of the `rank`th key tile. No `wgmma` is left running."""
        (batch, head, tile), tile_q = place, self.grads_smem.shape[-1]
        # A plain 0 would let the compiler keep `wgmma`'s descriptors in registers that we lack.
        half, first = self.consumer.index * WGMMA_M, prevent_hoisting(jnp.int32(0), item) * WGMMA_M
        row, column = (half, first) if tile_q > WGMMA_M else (first, half)

        def multiply(acc: Ref) -> jax.Array:
            grads = self.grads_smem.at[item & (SLOTS - 1), :, pl.ds(row, WGMMA_M)]
            plgpu.barrier_wait(self.published)
            plgpu.wgmma(acc, smem.transposed(grads), k_smem.at[:, pl.ds(column, WGMMA_M)])
            mosaic.overwrite_accumulator(self.consumer.arch, depth=k_smem.shape[0])
            counter = self._counter(place)
            lax.while_loop(
                lambda seen: seen < rank, lambda _: mosaic.load_acquire(counter), jnp.int32(0)
            )
            return warp_specialized.result(acc)

        staged = self.share_smem.at[self.consumer.index]
        staged[...] = warp_specialized.with_accumulators(multiply, WGMMA_M)
        mosaic.fence(self.consumer.arch, "fence.proxy.async.global;")
        plgpu.commit_smem()
        window = self.sums_gmem.at[
            batch, head, pl.ds(tile * tile_q + row, WGMMA_M), pl.ds(column, WGMMA_M)
        ]
        lax.cond(
            rank == 0,  # The first key tile sees every query, so the sums need no zeroing.
            lambda: plgpu.copy_smem_to_gmem(staged, window),
            lambda: plgpu.copy_smem_to_gmem(staged, window, reduction_op="add"),
        )

    def signal(self, place: Place, rank: jax.Array) -> None:
        """Call between an `add` and the next, once its copy has had time to land."""
        plgpu.wait_smem_to_gmem(0)
        mosaic.store_release(self._counter(place), rank + 1)

    def _counter(self, place: Place) -> Ref:
        return self.counters_gmem.at[*place, pl.ds(self.consumer.index, 1)]


# The backward kernel in which each block keeps 128 keys and values and streams their queries.
#
# It works on transposed scores, from the last query to the first. One block sums all the query heads
# that share its keys. Fused, it also makes q's gradient; otherwise `query_gradient` runs first.


KEY_GRADIENTS_CONSUMERS = 2
TILE_KV = KEY_GRADIENTS_CONSUMERS * WGMMA_M
TILE_Q = {64: 128, 128: 64}  # By head size: the four accumulators take 192 registers.
KEY_GRADIENTS_STAGES = {64: (2, 3), 128: (1, 3)}  # Of keys and of queries: what fits.
FUSED_STAGES = (1, 2)


def key_gradients_launch(
    problem: Problem,
    card: Card,
    scale: float,
    operands: Operands,
    others: Sequence[Any],
    packed: Ref | None,
    counters: Ref | None,
) -> tuple[Any, Any]:
    """Returns the gradients of k and v, as a list. If the problem is packed, they go to that ref.

    `others` are lse, delta, out_grad and, if fused, the keys' offsets. Given `counters`, it is
    fused, and also returns q's unscaled gradient, head by head.
    """
    fused, tile_q = counters is not None, TILE_Q[problem.head_size]
    key_stages, query_stages = FUSED_STAGES if fused else KEY_GRADIENTS_STAGES[problem.head_size]
    stages = wgmma_tiles.buffers(problem, card.arch, problem.queries)
    matrix, vector = stages(query_stages, tile_q), [plgpu.SMEM((query_stages, tile_q), jnp.float32)]
    results = [] if problem.packed else [jax.ShapeDtypeStruct(operands.k.shape, problem.dtype)] * 2
    grads, sums = wgmma_tiles.launch(
        "pallas_attention_backward" if fused else "pallas_attention_dkv",
        functools.partial(_KeyGradientsBlock, problem, scale),
        scheduler=scheduler(problem, card, fused),
        consumers=KEY_GRADIENTS_CONSUMERS,
        inputs=[
            *operands[:3],
            masks.tables(_tiling(problem), operands.masks),
            *others,
            packed,
            counters,
        ],
        outputs=[results, array_types(problem, tile_q)[0] if fused else None],
        scratch=[
            Pipeline.of([stages(key_stages, TILE_KV)] * 2, KEY_GRADIENTS_CONSUMERS),
            Pipeline.of([matrix, matrix, vector, vector], KEY_GRADIENTS_CONSUMERS),
            [stages(1, TILE_KV)] if fused else [stages(KEY_GRADIENTS_CONSUMERS, WGMMA_M)] * 2,
            scratch_types(problem, tile_q) if fused else None,
        ],
    )
    return grads, sums


@functools.lru_cache(maxsize=64)
def scheduler(problem: Problem, card: Card, fused: bool) -> TileScheduler:
    return TileScheduler(
        card=card,
        heads=problem.batch * problem.kv_heads,
        steps_by_rank=tuple(problem.group * steps for steps in _tiling(problem).steps_by_rank),
        head_bytes=2 * problem.group * problem.tile_bytes(problem.queries),
        lag=LAG if fused else 0,
    )


def _tiling(problem: Problem) -> Tiling:
    return Tiling(problem, TILE_KV, TILE_Q[problem.head_size], transposed=True)


class _KeyGradientsExtent(NamedTuple):
    batch: jax.Array
    kv_head: jax.Array
    first_key: jax.Array
    mask: Mask
    steps: jax.Array  # Each tile of queries takes one for each head of the group.
    unmasked: jax.Array  # The first steps.
    tile: Callable[[jax.Array], jax.Array]  # Of queries, by its place in the block's order.


@dataclasses.dataclass(frozen=True)
class _KeyGradientsBlock:
    problem: Problem
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    tables: MaskTables
    lse_gmem: Ref
    delta_gmem: Ref
    out_grad_gmem: Ref
    offsets_gmem: Ref
    packed_grad_gmem: Ref | None
    counters_gmem: Ref | None
    grad_gmems: Sequence[Ref]  # Of k and of v, unless they are packed.
    sums_gmem: Ref | None
    keys: Pipeline  # With the values.
    queries: Pipeline  # With the output's gradient, the lse and the delta.
    grad_smems: Sequence[Tile]  # If fused, one, which holds the centred keys until the end.
    sums_scratch: Sequence[Ref] | None

    @property
    def tile_q(self) -> int:
        return TILE_Q[self.problem.head_size]

    def produce(self, tile: WorkTile) -> jax.Array:
        work = self._extent(tile)
        own = self._windows([self.k_gmem, self.v_gmem], work, pl.ds(work.first_key, TILE_KV))
        self.keys.produce(tile.tiles_done, *own)

        @pl.loop(jnp.int32(0), work.steps)
        def _(step: jax.Array) -> None:
            _, head, query_tile = self._place(work, step)
            rows = pl.ds(query_tile * self.tile_q, self.tile_q)
            # Rows past the end arrive as zeros, and so add nothing.
            matrices = [x.at[work.batch, rows, head] for x in (self.q_gmem, self.out_grad_gmem)]
            vectors = [x.at[work.batch, head, rows] for x in (self.lse_gmem, self.delta_gmem)]
            self.queries.produce(tile.steps_done + step, *matrices, *vectors)

        return work.steps

    def consume(self, tile: WorkTile) -> jax.Array:
        problem, work, tile_q = self.problem, self._extent(tile), self.tile_q
        first_key = work.first_key + self.consumer.index * WGMMA_M
        kept, fused = self.keys.read(tile.tiles_done), self.sums_scratch is not None
        centred = self.grad_smems[0][0].at[0]
        # Keys past the end must not reach q's gradient. Their own gradients are never stored.
        overhangs = fused and problem.keys % TILE_KV > 0

        def factors(masked: bool, step: jax.Array, scores_acc: Ref, grads_acc: Ref) -> Any:
            item = tile.steps_done + step
            k_smem, v_smem = (self.consumer.rows_of(ref, item) for ref in kept)
            q_smem, out_grad_smem, (lse_smem,), (delta_smem,) = self.queries.read(item)
            self.queries.wait(item)
            self.consumer.start(scores_acc, k_smem, q_smem)
            self.consumer.start(grads_acc, v_smem, out_grad_smem)
            scores = warp_specialized.result(scores_acc, still_running=len(q_smem))
            if masked:
                scores = work.mask.apply(scores, first_key, self._place(work, step)[2])
            if masked and overhangs:
                real = registers.iota((WGMMA_M, registers.STRIP), 0) < problem.keys - first_key
                scores = registers.map_strips(lambda x, _: jnp.where(real, x, -jnp.inf), scores)
            weights = jnp.exp2(scores * (self.scale * LOG2_E) - _per_column(lse_smem, scores))
            weights = lax.optimization_barrier(weights)
            grads = weights * (warp_specialized.result(grads_acc) - _per_column(delta_smem, scores))
            return warp_specialized.rounded(weights, problem.dtype), warp_specialized.rounded(
                grads, problem.dtype
            )

        def accumulate(k_acc: Ref, v_acc: Ref) -> list[jax.Array]:
            def advance(masked: bool, step: jax.Array) -> None:
                body = functools.partial(factors, masked, step)
                weights, grads = warp_specialized.with_accumulators(body, tile_q, tile_q)
                q_smem, out_grad_smem, *_ = self.queries.read(tile.steps_done + step)
                if fused:
                    sums, _ = self._share(tile, step)
                    sums.publish(tile.steps_done + step, grads)
                wgmma_tiles.accumulate(v_acc, weights, out_grad_smem)
                wgmma_tiles.accumulate(k_acc, grads, q_smem)
                if fused:
                    self._signal_before(tile, step)
                    sums, place = self._share(tile, step)
                    sums.add(tile.steps_done + step, centred, place, tile.rank)
                else:
                    plgpu.commit_smem()  # For the two vectors, which registers read.
                    plgpu.wgmma_wait(0)
                self.queries.release(tile.steps_done + step)

            unmasked = work.unmasked
            if overhangs:
                unmasked = jnp.where(first_key + WGMMA_M > problem.keys, 0, unmasked)
            pl.loop(jnp.int32(0), unmasked)(functools.partial(advance, False))
            if problem.causal or overhangs or problem.has_extra_masks:
                # Worked out afresh, since the fused loop above has no register to keep it in.
                again = tile._replace(rank=registers.prevent_hoisting(tile.rank, unmasked))
                stop = self._extent(again).steps if fused else work.steps
                pl.loop(unmasked, stop)(functools.partial(advance, True))
            if fused:
                self._signal_before(tile, work.steps)
                self._share(tile, work.steps)[0].finish()
            self.keys.release(tile.tiles_done)
            return [warp_specialized.result(k_acc) * self.scale, warp_specialized.result(v_acc)]

        self.keys.wait(tile.tiles_done)
        if fused:
            offset = self.offsets_gmem.at[work.batch, work.kv_head]
            self._share(tile, jnp.int32(0))[0].subtract_offset(kept[0][0], offset, centred)
        grads = warp_specialized.with_accumulators(accumulate, problem.head_size, problem.head_size)
        grads = [work.mask.without_padding(grad, first_key) for grad in grads]
        gmems = self.grad_gmems or [self.packed_grad_gmem] * 2
        windows = self._windows(gmems, work, pl.ds(first_key, WGMMA_M))
        if fused:
            for grad, window in zip(grads, windows, strict=True):
                self.consumer.store([grad], [self.consumer.rows_of([centred])], [window])
        else:
            self.consumer.store(grads, [*map(self.consumer.slot_of, self.grad_smems)], windows)
        return work.steps

    def _share(self, tile: WorkTile, step: jax.Array) -> tuple[OrderedSums, Place]:
        """Works both out afresh, since the loop has no registers to keep them in."""
        assert self.sums_scratch
        work = self._extent(tile._replace(stream=registers.prevent_hoisting(tile.stream, step)))
        consumer = dataclasses.replace(
            self.consumer, index=registers.prevent_hoisting(self.consumer.index, step)
        )
        sums = OrderedSums(consumer, self.sums_gmem, self.counters_gmem, *self.sums_scratch)
        return sums, self._place(work, step)

    def _signal_before(self, tile: WorkTile, step: jax.Array) -> None:
        @pl.when(step > 0)
        def _() -> None:
            sums, place = self._share(tile, step - 1)
            sums.signal(place, tile.rank)

    def _place(self, work: _KeyGradientsExtent, step: jax.Array) -> Place:
        back, member = divide(step, self.problem.group)
        return work.batch, work.kv_head * self.problem.group + member, work.tile(back)

    def _windows(self, gmems: Sequence[Ref], work: _KeyGradientsExtent, rows: Any) -> list[Ref]:
        arrays = zip(gmems, self.problem.kv_head_offsets, strict=True)
        return [gmem.at[work.batch, rows, first + work.kv_head] for gmem, first in arrays]

    def _extent(self, tile: WorkTile) -> _KeyGradientsExtent:
        problem = self.problem
        batch, kv_head = divide(tile.stream, problem.kv_heads)
        first_key = tile.rank * TILE_KV
        tiling = _tiling(problem)
        mask, group = Mask.of(tiling, self.tables, batch, kv_head), problem.group
        where = batch, kv_head, first_key
        if problem.has_extra_masks:
            count, masked, tile_of = mask.walk(first_key)
            counts = count * group, (count - masked) * group
            return _KeyGradientsExtent(
                *where, mask, *counts, lambda back: tile_of(count - 1 - back)
            )
        # The fused kernel's sums rely on this order, and it has no registers for a general walk.
        size, end = tiling.tile_columns, tiling.tiles[1]
        last_key = first_key + (self.consumer.index + 1) * WGMMA_M - 1
        first_queries = mask.band.start(first_key), mask.band.start(last_key) + size - 1
        steps, clear = (jnp.maximum(end - divide(x, size)[0], 0) * group for x in first_queries)
        mask = mask.with_band(cuts_columns=False)  # Queries past the end are zeros.
        return _KeyGradientsExtent(
            *where, mask, steps, clear if problem.causal else steps, lambda back: end - 1 - back
        )


def _per_column(vector_smem: Ref, like: jax.Array) -> jax.Array:
    vector = plgpu.load(vector_smem, layout=registers.PER_COLUMN)
    return lax.broadcast_in_dim(vector, like.shape, [1])


# The first backward kernel: each block keeps 128 queries and streams their keys.
#
# It also writes `delta`, each row's sum of `out * out_grad`, which the second kernel needs.


QUERY_GRADIENT_CONSUMERS = 2
TILE = (
    QUERY_GRADIENT_CONSUMERS * WGMMA_M
)  # Of queries and of keys, so that the output can travel as a value tile.
QUERY_GRADIENT_STAGES = {
    64: (2, 4),
    128: (1, 2),
}  # Of queries and of keys: what fits, by head size.


def query_gradient_launch(
    problem: Problem, card: Card, scale: float, operands: Operands, others: Sequence[Any]
) -> Sequence[Any]:
    """`others` are out, lse and out_grad. Returns q's gradient and `delta`.

    If the problem is packed, a last one is a ref, which takes the place of the first result.
    """
    q, lse, tiling = operands.q, others[1], Tiling(problem, TILE, TILE)
    stages = wgmma_tiles.buffers(problem, card.arch, problem.queries)
    query_stages, key_stages = QUERY_GRADIENT_STAGES[problem.head_size]
    stream = Pipeline.of([stages(key_stages, TILE)], QUERY_GRADIENT_CONSUMERS)
    scheduler = TileScheduler(
        card=card,
        heads=problem.batch * problem.heads,
        steps_by_rank=tiling.steps_by_rank,
        head_bytes=problem.kv_bytes_per_head,
    )
    return wgmma_tiles.launch(
        "pallas_attention_dq",
        functools.partial(_QueryGradientBlock, problem, scale),
        scheduler=scheduler,
        consumers=QUERY_GRADIENT_CONSUMERS,
        inputs=[*operands[:3], masks.tables(tiling, operands.masks), *others],
        outputs=[
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ([lse] if problem.packed else [q, lse])
        ],
        scratch=[
            Pipeline.of([stages(query_stages, TILE)] * 2, QUERY_GRADIENT_CONSUMERS),
            stream,
            stream,
            stages(QUERY_GRADIENT_CONSUMERS, WGMMA_M),
        ],
        no_steps=_Steps(0, 0),
    )


class _Steps(NamedTuple):
    """The tiles that have gone through each pipeline.

    Some tiles of keys are loaded twice, and `out` uses the values' pipeline.
    """

    keys: Any
    values: Any


class _QueryGradientExtent(NamedTuple):
    batch: jax.Array
    head: jax.Array
    first_row: jax.Array
    mask: Mask
    walk: TileLoop
    again: TileLoop  # The keys that take the rows' residues away.

    @property
    def steps(self) -> _Steps:
        return _Steps(self.walk.steps + self.again.steps, 1 + self.walk.steps)


@dataclasses.dataclass(frozen=True)
class _QueryGradientBlock:
    problem: Problem
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    tables: MaskTables
    out_gmem: Ref
    lse_gmem: Ref
    out_grad_gmem: Ref
    q_grad_gmem: Ref
    delta_gmem: Ref
    queries: Pipeline  # With the output's gradient.
    keys: Pipeline
    values: Pipeline
    q_grad_smem: Tile

    def produce(self, tile: WorkTile) -> _Steps:
        work, done = self._extent(tile), tile.steps_done
        own = (work.batch, pl.ds(work.first_row, TILE), work.head)
        kv_head = divide(work.head, self.problem.group)[0]
        k_head, v_head = (first + kv_head for first in self.problem.kv_head_offsets)
        self.values.produce(done.values, self.out_gmem.at[own])
        self.queries.produce(tile.tiles_done, self.q_gmem.at[own], self.out_grad_gmem.at[own])

        @pl.loop(jnp.int32(0), work.walk.steps)
        def _(step: jax.Array) -> None:
            rows = (work.batch, pl.ds(work.walk.tile(step) * TILE, TILE))
            self.keys.produce(done.keys + step, self.k_gmem.at[*rows, k_head])
            self.values.produce(done.values + 1 + step, self.v_gmem.at[*rows, v_head])

        @pl.loop(jnp.int32(0), work.again.steps)
        def _(step: jax.Array) -> None:
            rows = (work.batch, pl.ds(work.again.tile(step) * TILE, TILE))
            self.keys.produce(done.keys + work.walk.steps + step, self.k_gmem.at[*rows, k_head])

        return work.steps

    def consume(self, tile: WorkTile) -> _Steps:
        problem, work, done = self.problem, self._extent(tile), tile.steps_done
        first_row, tiling = work.first_row + self.consumer.index * WGMMA_M, work.mask.band.tiling
        kept = self.queries.read(tile.tiles_done)
        lse = wgmma_tiles.load_per_row(self.lse_gmem.at[work.batch, work.head], first_row)
        self.queries.wait(tile.tiles_done)
        delta = self._delta(done.values, self.consumer.rows_of(kept[1]))
        wgmma_tiles.store_per_row(self.delta_gmem.at[work.batch, work.head], first_row, delta)

        def softmax(scores: jax.Array) -> jax.Array:
            return jnp.exp2(
                scores * (self.scale * LOG2_E) - registers.broadcast_per_row(lse, scores)
            )

        def score_grads(masked: bool, step: jax.Array, scores_acc: Ref, grads_acc: Ref) -> Any:
            key, value = done.keys + step, done.values + 1 + step
            q_smem, out_grad_smem = (self.consumer.rows_of(ref, key) for ref in kept)
            self.keys.wait(key)
            self.values.wait(value)
            self.consumer.start(scores_acc, q_smem, *self.keys.read(key))
            self.consumer.start(grads_acc, out_grad_smem, *self.values.read(value))
            scores = warp_specialized.result(scores_acc, still_running=len(q_smem))
            if masked:
                scores = work.mask.apply(scores, first_row, work.walk.tile(step))
            weights = lax.optimization_barrier(softmax(scores))
            grads = warp_specialized.result(grads_acc)
            self.values.release(value)
            return warp_specialized.rounded(
                weights * (grads - registers.broadcast_per_row(delta, grads)), problem.dtype
            )

        def weights_again(step: jax.Array, key: jax.Array, scores_acc: Ref) -> jax.Array:
            q_smem = self.consumer.rows_of(kept[0], key)
            self.consumer.start(scores_acc, q_smem, *self.keys.read(key))
            scores = warp_specialized.result(scores_acc)
            return softmax(work.mask.apply(scores, first_row, work.again.tile(step)))

        def run(walk: TileLoop, step: Callable[..., Any], carry: Any) -> Any:
            start = jnp.int32(0)
            if tiling.has_edges:
                carry = lax.fori_loop(start, walk.masked, functools.partial(step, True), carry)
                start = walk.masked
            return lax.fori_loop(start, walk.steps, functools.partial(step, False), carry)

        def accumulate(acc: Ref) -> tuple[jax.Array, jax.Array]:
            def advance(masked: bool, step: jax.Array, sums: jax.Array) -> jax.Array:
                body = functools.partial(score_grads, masked, step)
                grads = warp_specialized.with_accumulators(body, TILE, TILE)
                wgmma_tiles.accumulate(acc, grads, *self.keys.read(done.keys + step))
                sums = gradients.add(sums, grads)
                plgpu.wgmma_wait(0)
                self.keys.release(done.keys + step)
                return sums

            sums = run(work.walk, advance, gradients.empty())
            return warp_specialized.result(acc), sums

        def correct(q_grad: jax.Array, sums: jax.Array, acc: Ref) -> jax.Array:
            def advance(masked: bool, step: jax.Array, _: None) -> None:
                key = done.keys + work.walk.steps + step
                self.keys.wait(key)
                if masked:
                    body = functools.partial(weights_again, step, key)
                    grads = correction.weighted(warp_specialized.with_accumulators(body, TILE))
                else:
                    grads = correction.even(TILE)
                wgmma_tiles.accumulate(
                    acc, warp_specialized.rounded(grads, problem.dtype), *self.keys.read(key)
                )
                plgpu.wgmma_wait(0)
                self.keys.release(key)

            correction = gradients.Correction.of(sums, tiling, work.again)
            total = self.consumer.resume(acc, correction.into_units(q_grad))
            run(work.again, advance, None)
            self.queries.release(tile.tiles_done)
            return correction.from_units(total(), self.scale)

        size = problem.head_size
        uncorrected = warp_specialized.with_accumulators(accumulate, size)
        q_grad = warp_specialized.with_accumulators(functools.partial(correct, *uncorrected), size)
        window = self.q_grad_gmem.at[work.batch, pl.ds(first_row, WGMMA_M), work.head]
        self.consumer.store([q_grad], [self.consumer.slot_of(self.q_grad_smem)], [window])
        return work.steps

    def _extent(self, tile: WorkTile) -> _QueryGradientExtent:
        problem = self.problem
        batch, head = divide(tile.stream, problem.heads)
        tiling = Tiling(problem, TILE, TILE)
        mask, first_row = Mask.of(tiling, self.tables, batch, head), tiling.first_row(tile.rank)
        walk = mask.walk(first_row)
        return _QueryGradientExtent(
            batch, head, first_row, mask, walk, gradients.second_walk(tiling, walk)
        )

    def _delta(self, item: jax.Array, out_grad_smem: Tile) -> jax.Array:
        self.values.wait(item)
        out = wgmma_tiles.load(self.consumer.rows_of(self.values.read(item)[0]))
        delta = (out * wgmma_tiles.load(out_grad_smem)).sum(axis=1)
        plgpu.commit_smem()
        self.values.release(item)
        return delta


# Carries out a plan: the copies that the kernels need before them, and the merge after.


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def differentiate(
    plan: Plan,
    scale: float,
    wants_bias_grad: bool,
    operands: Operands,
    out: Any,
    lse: Any,
    out_grad: Any,
) -> tuple[Any, None]:
    """The gradients of q, k and v, or of the packed array. These kernels take no bias."""
    if plan.problem.cached:  # TMA would load whatever lies past the length.
        k, v = (reference.zeros_past(operands.masks.key_lengths, x) for x in operands[1:3])
        operands = operands._replace(k=k, v=v)
    if not plan.card.arch.inline_ptx:  # A card's config then still works, in two kernels.
        plan = dataclasses.replace(plan, fused_backward=False)
    run = functools.partial(_fused if plan.fused_backward else _in_two_kernels, plan, scale)
    if plan.fused_backward or plan.problem.packed:  # A batch could not share the refs they write.
        run = jax.custom_batching.sequential_vmap(run)
    # Pallas takes no ref that varies over a `shard_map` axis, so a packed result is cast only now.
    return varying_alike(run(operands, out, lse.log2, out_grad), like=out), None


def _in_two_kernels(
    plan: Plan, scale: float, operands: Operands, out: Any, lse: Any, out_grad: Any
) -> Any:
    call = plan.problem, plan.card, scale, operands
    packed = gradients.packed_ref(plan.problem, operands.q)
    written = [packed] if plan.problem.packed else []
    *q_grad, delta = query_gradient_launch(*call, [out, lse, out_grad, *written])
    grads, _ = key_gradients_launch(*call, [lse, delta, out_grad, None], packed, None)
    return [jax.freeze(packed)] if plan.problem.packed else [*q_grad, *grads]


def _fused(plan: Plan, scale: float, operands: Any, out: Any, lse: Any, out_grad: Any) -> Any:
    problem, packed = plan.problem, gradients.packed_ref(plan.problem, operands[0])
    delta = gradients.delta(out, out_grad)
    _, counter_type = array_types(problem, TILE_Q[problem.head_size])
    counters = jax.new_ref(jnp.zeros_like(counter_type))
    saved = [lse, delta, out_grad, key_offsets(problem, operands.k)]
    grads, sums = key_gradients_launch(problem, plan.card, scale, operands, saved, packed, counters)
    q_grad = (sums[:, :, : problem.queries].swapaxes(1, 2) * scale).astype(problem.dtype)
    if problem.packed:
        others = varying_alike(jax.freeze(packed), like=q_grad)
        return [jax.lax.dynamic_update_slice_in_dim(others, q_grad, 0, axis=2)]
    return [q_grad, *grads]
