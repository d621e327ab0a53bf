"""The forward kernel, for long runs of queries and for decoding alike.

Each step issues the scores of one key tile and the weighted values of the one before, and does
the softmax while the second runs. The tiles that need a mask come first.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import decoding, masks, registers, wgmma_tiles
from pallas_kernels.attention.masks import Mask, MaskTables, TileLoop
from pallas_kernels.attention.problem import Operands
from pallas_kernels.attention.scheduler import WorkTile
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp, Softmax
from pallas_kernels.attention.wgmma_plan import Plan
from pallas_kernels.attention.wgmma_tiles import Consumer, Tile
from pallas_kernels.hopper import warp_specialized
from pallas_kernels.hopper.pipeline import Pipeline
from pallas_kernels.hopper.warp_specialized import WGMMA_M, OrderBarrier
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(plan: Plan, scale: float, with_lse: bool, operands: Operands) -> tuple[jax.Array, Any]:
    kernel = functools.partial(launch, plan, scale)
    return decoding.attend(kernel, plan.problem, plan.splits, with_lse, operands)


def launch(plan: Plan, scale: float, with_lse: bool, operands: Operands) -> Sequence[Any]:
    """Returns the output in q's form and, if asked, each row's `LogSumExp`.

    q is (batch, rows, heads, size), or (batch, heads, rows, size) when decoding. The second result
    is (batch, heads, rows rounded up to 64). In both, the batch axis is `splits` times as long.
    """
    problem, consumers = plan.problem, plan.consumers
    heads, rows = problem.folded_heads, plan.tiling.shape[0]
    batch, stages = problem.batch * plan.splits, wgmma_tiles.buffers(problem, plan.card.arch, rows)
    axes = (heads, rows) if problem.decoding else (rows, heads)
    lse = jax.ShapeDtypeStruct((batch, heads, round_up(rows, WGMMA_M)), jnp.float32)
    stream = Pipeline.of([stages(plan.stages, plan.tile_kv)], consumers, plan.multicast)
    return wgmma_tiles.launch(
        "pallas_attention_decode" if problem.decoding else "pallas_attention",
        functools.partial(_Block, plan, scale),
        scheduler=plan.scheduler,
        consumers=consumers,
        inputs=[*operands[:3], masks.tables(plan.tiling, operands.masks)],
        outputs=[
            jax.ShapeDtypeStruct((batch, *axes, problem.head_size), plan.out_dtype),
            LogSumExp(lse) if with_lse else None,
        ],
        scratch=[
            Pipeline.of([stages(plan.query_stages, plan.tile_q)], consumers),
            stream,
            stream,
            stages(consumers, WGMMA_M, plan.out_dtype),
            OrderBarrier.among(consumers) if plan.pingpong else None,
            plgpu.Barrier(num_arrivals=consumers) if problem.cached else None,
        ],
    )


class _Extent(NamedTuple):
    batch: jax.Array
    split: jax.Array
    head: jax.Array
    first_row: jax.Array
    mask: Mask
    walk: TileLoop


class _State(NamedTuple):
    softmax: Softmax
    weights: jax.Array  # Of the last step. Their matmul is not yet in `out`.
    out: jax.Array


@dataclasses.dataclass(frozen=True)
class _Block:
    plan: Plan
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    tables: MaskTables
    out_gmem: Ref
    lse_gmem: LogSumExp | None
    queries: Pipeline
    keys: Pipeline
    values: Pipeline
    out_smem: Tile
    order: OrderBarrier | None
    scrubbed: Ref  # A barrier, if there is a cache.

    def produce(self, tile: WorkTile) -> jax.Array:
        plan, work = self.plan, self._extent(tile)
        kv_head = divide(work.head, plan.problem.folded_heads // plan.problem.kv_heads)[0]

        def load(pipeline: Pipeline, gmem: Ref, first_head: int, step: Any) -> None:
            rows = pl.ds(work.walk.tile(step) * plan.tile_kv, plan.tile_kv)
            window = gmem.at[work.batch, rows, first_head + kv_head]
            pipeline.produce(tile.steps_done + step, window)

        load_keys = functools.partial(load, self.keys, self.k_gmem, plan.problem.kv_head_offsets[0])
        load_values = functools.partial(
            load, self.values, self.v_gmem, plan.problem.kv_head_offsets[1]
        )
        rows = pl.ds(work.first_row, plan.tile_q)
        self.queries.produce(
            tile.tiles_done, self._window(self.q_gmem, work.batch, work.head, rows)
        )
        load_keys(0)

        @pl.loop(jnp.int32(1), work.walk.steps)
        def _(step: jax.Array) -> None:
            load_keys(step)
            load_values(step - 1)

        load_values(work.walk.steps - 1)
        return work.walk.steps

    def consume(self, tile: WorkTile) -> jax.Array:
        plan, work = self.plan, self._extent(tile)
        first_row = work.first_row + self.consumer.index * WGMMA_M
        out, softmax = self._attend(tile, work, first_row)
        inverse, lse = softmax.finish(work.mask.counted_queries(first_row), biased=False)
        part = work.batch * plan.splits + work.split
        window = self._window(self.out_gmem, part, work.head, pl.ds(first_row, WGMMA_M))
        out *= registers.broadcast_per_row(inverse, out)
        self.consumer.store([out], [self.consumer.slot_of(self.out_smem)], [window])
        if self.lse_gmem is not None:
            wgmma_tiles.store_per_row(self.lse_gmem.log2.at[part, work.head], first_row, lse.log2)
        return work.walk.steps

    def _extent(self, tile: WorkTile) -> _Extent:
        plan = self.plan
        sequence, split = divide(tile.stream, plan.splits)
        batch, head = divide(sequence, plan.problem.folded_heads)
        mask, first_row = (
            Mask.of(plan.tiling, self.tables, batch, head),
            plan.tiling.first_row(tile.rank),
        )
        walk = mask.walk(first_row)
        if plan.multicast:
            first_row += lax.axis_index(CLUSTER) * plan.tile_q
        if plan.splits > 1:  # They share the keys that count, however long the cache is.
            walk = walk.part(split, plan.splits)
        if plan.splits > 1 or plan.problem.has_extra_masks:
            # A block with no tile takes the first, all masked, and so needs no code of its own.
            idle, tile_of = walk.steps == 0, walk.tile
            mask = mask.with_band(columns=jnp.where(idle, 0, mask.band.columns), cuts_columns=True)
            walk = TileLoop(
                jnp.maximum(walk.steps, 1),
                walk.masked,
                lambda step: jnp.where(idle, 0, tile_of(step)),
            )
        return _Extent(batch, split, head, first_row, mask, walk)

    def _window(self, gmem: Ref, batch: jax.Array, head: jax.Array, rows: Any) -> Ref:
        decoding = self.plan.problem.decoding
        return gmem.at[batch, head, rows] if decoding else gmem.at[batch, rows, head]

    def _attend(
        self, tile: WorkTile, work: _Extent, first_row: jax.Array
    ) -> tuple[jax.Array, Softmax]:
        plan, size = self.plan, self.plan.problem.head_size
        q_smem = self.consumer.rows_of(self.queries.read(tile.tiles_done)[0])

        def issue_scores(step: Any, acc: Ref) -> None:
            self.consumer.start(acc, q_smem, *self.keys.read(tile.steps_done + step))

        def absorb(masked: bool, step: Any, softmax: Softmax, scores: jax.Array) -> Any:
            self.keys.release(tile.steps_done + step)
            if masked:
                scores = work.mask.apply(scores, first_row, work.walk.tile(step))
            absorbed = softmax.update(scores, self.scale * LOG2_E)
            # Its loop also stops ptxas from hoisting the next `wgmma` wait over the softmax.
            self.values.wait(tile.steps_done + step)
            return absorbed

        def begin(scores_acc: Ref) -> _State:
            self.queries.wait(tile.tiles_done)
            self.keys.wait(tile.steps_done)
            issue_scores(0, scores_acc)
            scores = warp_specialized.result(scores_acc)
            softmax, weights, _ = absorb(plan.masks_first_step, 0, Softmax.empty(WGMMA_M), scores)
            return _State(
                softmax,
                warp_specialized.rounded(weights, plan.problem.dtype),
                registers.zeros(WGMMA_M, size),
            )

        def advance(masked: bool, step: Any, state: _State, scores_acc: Ref, out_acc: Ref) -> Any:
            item = tile.steps_done + step
            total = self.consumer.resume(out_acc, state.out)
            self.keys.wait(item)
            with self.consumer.in_turn(self.order):
                issue_scores(step, scores_acc)
                wgmma_tiles.accumulate(out_acc, state.weights, *self.values.read(item - 1))
            scores = warp_specialized.result(scores_acc, still_running=len(q_smem))
            softmax, weights, shrink = absorb(masked, step, state.softmax, scores)
            out = total()
            self.values.release(item - 1)
            out *= registers.broadcast_per_row(shrink, out)
            return _State(softmax, warp_specialized.rounded(weights, plan.problem.dtype), out)

        def run(masked: bool, start: jax.Array, stop: jax.Array, state: _State) -> _State:
            def step(index: jax.Array, state: _State) -> _State:
                body = functools.partial(advance, masked, index, state)
                return warp_specialized.with_accumulators(body, plan.tile_kv, size)

            return lax.fori_loop(start, stop, step, state)

        def end(state: _State, out_acc: Ref) -> jax.Array:
            item = tile.steps_done + work.walk.steps - 1
            total = self.consumer.resume(out_acc, state.out)
            wgmma_tiles.accumulate(out_acc, state.weights, *self.values.read(item))
            out = total()
            self.values.release(item)
            return out

        state = warp_specialized.with_accumulators(begin, plan.tile_kv)
        if plan.problem.cached:
            self._scrub(tile, work)
        start = jnp.int32(1)
        if plan.masks_later_steps:
            start = jnp.maximum(work.walk.masked, 1)
            state = run(True, jnp.int32(1), start, state)
        state = run(False, start, work.walk.steps, state)
        self.queries.release(tile.tiles_done)
        return warp_specialized.with_accumulators(
            functools.partial(end, state), size
        ), state.softmax

    def _scrub(self, tile: WorkTile, work: _Extent) -> None:
        """Zeroes the values past the cache's length: a weight of 0 does not cancel a NaN."""
        tile_kv = self.plan.tile_kv
        live = work.mask.band.columns - work.walk.tile(0) * tile_kv
        (v_smem,) = self.values.read(tile.steps_done)

        @pl.when(live < tile_kv)
        def _() -> None:
            @pl.when(self.consumer.index == 0)
            def _() -> None:
                @pl.loop(divide(live, WGMMA_M)[0], tile_kv // WGMMA_M)
                def _(index: jax.Array) -> None:
                    for chunk in (block.at[pl.ds(index * WGMMA_M, WGMMA_M)] for block in v_smem):
                        stale = registers.iota(chunk.shape, 0) >= live - index * WGMMA_M
                        held = plgpu.load(chunk, layout=plgpu.Layout.WGMMA)
                        chunk[...] = jnp.where(stale, 0, held)

                plgpu.commit_smem()

            plgpu.barrier_arrive(self.scrubbed)
            plgpu.barrier_wait(self.scrubbed)
