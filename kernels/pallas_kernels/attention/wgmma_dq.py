"""Hopper's kernel for dQ. `wgmma_backward.py` has the formulas and the layout of a block.

A work tile is 64 queries of one head for each consumer. The block keeps their rows of Q and dO in
shared memory, and a consumer:
1. sums `O * dO` over each row, and stores that as `delta` for the kernel that follows;
2. in each step, computes S, dP and dS for one tile of keys, and adds `dS @ K` to its dQ;
3. visits some of the keys again, to take their mean out of dQ, as `gradients.py` explains.

If a bias needs its gradient, step 2 also stores dS, which XLA then sums.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import gradients, masks, registers, soft_cap, wgmma_bias, wgmma_tiles
from pallas_kernels.attention.bias import Bias
from pallas_kernels.attention.gradients import KeyMeanCorrection, RowSums
from pallas_kernels.attention.masks import Mask, MaskTables, TileLoop, Tiling
from pallas_kernels.attention.problem import Operands
from pallas_kernels.attention.registers import broadcast_per_row
from pallas_kernels.attention.scheduler import WorkTile
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp, load_sink
from pallas_kernels.attention.wgmma_backward_plan import (
    DqPlan,
)
from pallas_kernels.attention.wgmma_bias import BiasPipeline
from pallas_kernels.attention.wgmma_tiles import ApplyMask, Consumer, SmemTile
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Pipeline
from pallas_kernels.indexing import divide, round_up


def launch(
    plan: DqPlan,
    scale: float,
    operands: Operands,
    out: jax.Array,
    lse: LogSumExp,
    out_grad: jax.Array,
    packed_grad: jax.Ref | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns dQ, `delta`, and the padded dS or None. With `packed_grad`, dQ goes there instead."""
    problem, tiling, stages, consumers = plan.problem, plan.tiling, plan.stages, plan.consumers
    smem_tiles = functools.partial(wgmma_tiles.smem_tiles, problem, plan.card.arch, problem.queries)
    q_stages = smem_tiles(count=stages.queries, rows=tiling.tile_rows)
    k_stages = smem_tiles(count=stages.keys, rows=plan.tile_kv)
    value_tiles = functools.partial(smem_tiles, columns=problem.value_size)
    out_grad_stages = value_tiles(count=stages.queries, rows=tiling.tile_rows)
    v_stages = value_tiles(count=stages.values, rows=plan.tile_kv)
    q_grad = jax.ShapeDtypeStruct(operands.q.shape, problem.dtype)
    bias = wgmma_bias.prepare(operands.bias, tiling)
    score_grads = score_grads_smem = None
    if dtype := plan.score_grad_dtype:
        padded = round_up(problem.queries, 8), round_up(problem.keys, WGMMA_M)  # As TMA needs.
        score_grads = jax.ShapeDtypeStruct((problem.batch, problem.heads, *padded), dtype)
        score_grads_smem = [smem.tiles(consumers, (WGMMA_M, plan.tile_kv), dtype)]
    results = wgmma_tiles.launch(
        "pallas_attention_dq",
        functools.partial(_DqBlock, tiling=tiling, scale=scale),
        scheduler=plan.scheduler,
        consumers=consumers,
        inputs={
            "q_gmem": operands.q,
            "k_gmem": operands.k,
            "v_gmem": operands.v,
            "bias_gmem": bias,
            "sinks_gmem": operands.sinks,
            "mask_tables": masks.make_tables(tiling, operands.masks),
            "out_gmem": out,
            "lse_gmem": lse.log2,
            "lse_shift_gmem": lse.shift,
            "out_grad_gmem": out_grad,
            "packed_grad_gmem": packed_grad,
        },
        outputs={
            "q_grad_gmem": None if problem.packed else q_grad,
            "delta_gmem": jax.ShapeDtypeStruct(lse.log2.shape, jnp.float32),
            "score_grads_gmem": score_grads,
        },
        scratch={
            "q_pipeline": Pipeline.of([q_stages, out_grad_stages], consumers),
            "k_pipeline": Pipeline.of([k_stages], consumers),
            "v_pipeline": Pipeline.of([v_stages], consumers),
            "bias_pipeline": BiasPipeline.of(bias, tiling, plan.card.arch, stages.bias, consumers),
            "q_grad_smem": (
                smem_tiles(count=consumers, rows=WGMMA_M) if plan.has_store_buffer else None
            ),
            "score_grads_smem": score_grads_smem,
        },
        zero_steps=_DqLoads(k=0, v=0),
    )
    return results["q_grad_gmem"], results["delta_gmem"], results["score_grads_gmem"]


class _DqLoads[Count](NamedTuple):
    """The tiles that have passed through the dQ kernel's K and V pipelines.

    The two differ, since the correction loads some keys again and O passes through V's pipeline.
    A bias's pipeline has K's count.
    """

    k: Count
    v: Count


class _DqWork(NamedTuple):
    batch: jax.Array
    head: jax.Array
    first_row: jax.Array
    mask: Mask
    loop: TileLoop
    correction_loop: TileLoop  # The key tiles that `KeyMeanCorrection` visits again.
    out_parts: int  # The stages of V's pipeline that O takes, before the first V.

    @property
    def loads(self) -> _DqLoads[jax.Array]:
        steps = self.loop.steps
        return _DqLoads(k=steps + self.correction_loop.steps, v=self.out_parts + steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DqBlock:
    """One block of the dQ kernel."""

    tiling: Tiling
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    bias_gmem: Bias[Ref] | None
    sinks_gmem: Ref | None
    mask_tables: MaskTables[Ref]
    out_gmem: Ref
    lse_gmem: Ref
    lse_shift_gmem: Ref | None
    out_grad_gmem: Ref
    packed_grad_gmem: Ref | None
    q_grad_gmem: Ref | None
    delta_gmem: Ref
    score_grads_gmem: Ref | None
    q_pipeline: Pipeline  # A stage holds Q and dO.
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    bias_pipeline: BiasPipeline | None
    q_grad_smem: SmemTile | None
    score_grads_smem: SmemTile | None

    def produce(self, tile: WorkTile) -> _DqLoads[jax.Array]:
        """Loads Q, dO and O, then each step's K and V, and then the keys for the correction."""
        problem, work, done = self.tiling.problem, self._locate(tile), tile.steps_done
        tile_kv, kv_head = self.tiling.tile_columns, divide(work.head, problem.group)[0]
        k_head, v_head = (offset + kv_head for offset in problem.kv_head_offsets)

        def load_out(part: int) -> None:
            rows = pl.ds(work.first_row + part * tile_kv, tile_kv)
            self.v_pipeline.produce(done.v + part, self.out_gmem.at[work.batch, rows, work.head])

        def keys(gmem: Ref, head: jax.Array, key_tile: jax.Array) -> Ref:
            return gmem.at[work.batch, pl.ds(key_tile * tile_kv, tile_kv), head]

        def load_bias(item: jax.Array, key_tile: jax.Array) -> None:
            if self.bias_pipeline and self.bias_gmem:
                place = work.mask, work.first_row, key_tile
                self.bias_pipeline.produce(item, self.bias_gmem, *place)

        # O goes first, as its stage is free sooner. But a second part may have to wait until the
        # first has been multiplied by dO.
        parts_before_q = 1 if work.out_parts == 1 else 0
        for part in range(parts_before_q):
            load_out(part)
        rows = work.batch, pl.ds(work.first_row, self.tiling.tile_rows), work.head
        self.q_pipeline.produce(tile.tiles_done, self.q_gmem.at[rows], self.out_grad_gmem.at[rows])
        for part in range(parts_before_q, work.out_parts):
            load_out(part)

        @work.loop.for_each
        def _(step: jax.Array, key_tile: jax.Array) -> None:
            v_item = done.v + work.out_parts + step
            self.k_pipeline.produce(done.k + step, keys(self.k_gmem, k_head, key_tile))
            self.v_pipeline.produce(v_item, keys(self.v_gmem, v_head, key_tile))
            load_bias(done.k + step, key_tile)

        @work.correction_loop.for_each
        def _(step: jax.Array, key_tile: jax.Array) -> None:
            item = done.k + work.loop.steps + step
            self.k_pipeline.produce(item, keys(self.k_gmem, k_head, key_tile))
            load_bias(item, key_tile)

        return work.loads

    def consume(self, tile: WorkTile) -> _DqLoads[jax.Array]:
        """Computes and stores `delta` and dQ for this consumer's 64 queries."""
        problem, work = self.tiling.problem, self._locate(tile)
        first_row = work.first_row + self.consumer.index * WGMMA_M
        q_smem, out_grad_smem = self.q_pipeline.read(tile.tiles_done)

        def load_per_row(gmem: Ref) -> jax.Array:
            return _load_per_row(gmem.at[work.batch, work.head], first_row)

        lse = LogSumExp(*jax.tree.map(load_per_row, (self.lse_gmem, self.lse_shift_gmem)))
        self.q_pipeline.wait(tile.tiles_done)
        delta = self._delta(tile.steps_done.v, work.out_parts, out_grad_smem)
        wgmma_tiles.store_per_row(self.delta_gmem.at[work.batch, work.head], first_row, delta)

        loops = _DqLoops(self, tile, work, first_row, q_smem, out_grad_smem, lse, delta)
        q_grad, row_sums = warp_specialized.with_accumulators(loops.main_loop, problem.head_size)
        correct = functools.partial(loops.correct, q_grad, row_sums)
        q_grad = warp_specialized.with_accumulators(correct, problem.head_size)

        gmem = gradients.destination(self.q_grad_gmem, self.packed_grad_gmem)
        target = gmem.at[work.batch, pl.ds(first_row, WGMMA_M), work.head]
        if self.q_grad_smem:
            wgmma_tiles.store([q_grad], via=[self.consumer.own_tile(self.q_grad_smem)], to=[target])
        else:  # dQ overwrites this consumer's rows in Q's only stage.
            q_stage = [buffer.at[0] for buffer in self.q_pipeline.buffers[0]]
            own_rows = self.consumer.rows_of(q_stage, tile.tiles_done)
            wgmma_tiles.store([q_grad], via=[own_rows], to=[target])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self.q_pipeline.release(tile.tiles_done)
        loops.zero_skipped_score_gradients()
        return work.loads

    def _locate(self, tile: WorkTile) -> _DqWork:
        tiling, problem = self.tiling, self.tiling.problem
        sizes = problem.batch, problem.heads
        batch, head = wgmma_bias.batch_and_head(tile.flat_head, *sizes, self.bias_gmem)
        mask = Mask.of(tiling, self.mask_tables, batch, head)
        first_row = tiling.first_row(tile.rank)
        loop = mask.tile_loop(first_row)
        correction_loop = gradients.correction_loop(tiling, loop)
        out_parts = tiling.tile_rows // tiling.tile_columns
        return _DqWork(batch, head, first_row, mask, loop, correction_loop, out_parts)

    def _delta(self, first_item: jax.Array, parts: int, out_grad_smem: SmemTile) -> jax.Array:
        """Sums `O * dO` over each row. O is one item of V's pipeline, or one for each consumer."""

        def pass_over(part: jax.Array) -> None:
            self.v_pipeline.wait(first_item + part)
            self.v_pipeline.release(first_item + part)

        item = first_item
        if parts > 1:
            pl.loop(jnp.int32(0), self.consumer.index)(pass_over)
            item += self.consumer.index
        self.v_pipeline.wait(item)
        (out_smem,) = self.v_pipeline.read(item)
        own_out = out_smem if parts > 1 else self.consumer.rows_of(out_smem)
        out_grad = wgmma_tiles.load_as_float32(self.consumer.rows_of(out_grad_smem))
        delta = (wgmma_tiles.load_as_float32(own_out) * out_grad).sum(axis=1)
        plgpu.commit_smem()  # This fence orders those loads before TMA's next write to the stage.
        self.v_pipeline.release(item)
        if parts > 1:
            pl.loop(self.consumer.index + 1, jnp.int32(parts))(pass_over)
        return delta


@dataclasses.dataclass(frozen=True)
class _DqLoops:
    """One consumer's two loops over the keys of one work tile."""

    block: _DqBlock
    tile: WorkTile
    work: _DqWork
    first_row: jax.Array  # This consumer's first query.
    q_smem: SmemTile  # All of the block's rows, as in `out_grad_smem`.
    out_grad_smem: SmemTile
    lse: LogSumExp
    delta: jax.Array

    def main_loop(self, q_grad_acc: Ref) -> tuple[jax.Array, RowSums]:
        """Returns the sum of `dS @ K` over all steps, and the sums of the rounded dS's rows."""
        k_pipeline, done = self.block.k_pipeline, self.tile.steps_done
        tile_kv = self.block.tiling.tile_columns

        def one_step(masked: bool, step: jax.Array, row_sums: RowSums) -> RowSums:
            compute = functools.partial(self._score_gradients, masked, step, row_sums)
            score_grads, row_sums = warp_specialized.with_accumulators(compute, tile_kv, tile_kv)
            wgmma_tiles.issue_matmul_add(q_grad_acc, score_grads, *k_pipeline.read(done.k + step))
            row_sums = row_sums.add_rounded(score_grads)
            plgpu.wgmma_wait(0)
            k_pipeline.release(done.k + step)
            return row_sums

        tiling = self.block.tiling
        row_sums = self.work.loop.run(tiling, one_step, RowSums.zeros(tiling.problem))
        return warp_specialized.result(q_grad_acc), row_sums

    def _score_gradients(
        self, masked: bool, step: jax.Array, row_sums: RowSums, scores_acc: Ref, prob_grads_acc: Ref
    ) -> tuple[jax.Array, RowSums]:
        """Issues the matmuls for S and dP, computes P while the second runs, and returns dS."""
        block, consumer, done = self.block, self.block.consumer, self.tile.steps_done
        k_item, v_item = done.k + step, done.v + self.work.out_parts + step
        q_smem = consumer.rows_of(self.q_smem, k_item)
        out_grad_smem = consumer.rows_of(self.out_grad_smem, k_item)
        block.k_pipeline.wait(k_item)
        block.v_pipeline.wait(v_item)
        (k_smem,) = block.k_pipeline.read(k_item)
        consumer.issue_matmul_transposed(scores_acc, q_smem, k_smem)
        (v_smem,) = block.v_pipeline.read(v_item)
        if block.v_pipeline.stages == 1:  # ptxas would hoist and spill these constant descriptors.
            zero = registers.prevent_hoisting(jnp.int32(0), v_item) * WGMMA_M
            v_smem = [buffer.at[pl.ds(zero, buffer.shape[0])] for buffer in v_smem]
        consumer.issue_matmul_transposed(prob_grads_acc, out_grad_smem, v_smem)

        key_tile = self.work.loop.tile_at(step)
        scores, probs, prob_grads = wgmma_tiles.probabilities_under_matmul(
            block.tiling.problem,
            block.scale,
            warp_specialized.result(scores_acc, still_running=len(v_smem)),
            self._mask_of(key_tile) if masked else None,
            functools.partial(self._probabilities, k_item),
            prob_grads_acc,
        )
        block.v_pipeline.release(v_item)
        delta = broadcast_per_row(self.delta, prob_grads)
        score_grads = gradients.score_gradients(probs, prob_grads, delta)
        self._store_score_gradients(score_grads, key_tile)
        score_grads, row_sums = row_sums.through_cap(score_grads, probs, scores)
        return warp_specialized.rounded(score_grads, block.tiling.problem.dtype), row_sums

    def _mask_of(self, key_tile: jax.Array) -> ApplyMask:
        return lambda scores: self.work.mask.apply(scores, self.first_row, key_tile)

    def _probabilities(
        self, item: jax.Array, scores: jax.Array, apply_mask: ApplyMask | None
    ) -> jax.Array:
        """Turns S, after any soft cap, into P."""
        block, bias_pipeline = self.block, self.block.bias_pipeline
        scale = soft_cap.logit_scale(block.tiling.problem, block.scale)
        if bias_pipeline:
            scores = bias_pipeline.logits(item, block.consumer, scores, scale)
        if apply_mask:
            scores = apply_mask(scores)
        logits = scores if bias_pipeline else scores * (scale * LOG2_E)
        lse = jax.tree.map(lambda vector: broadcast_per_row(vector, scores), self.lse)
        probs = gradients.probabilities(logits, lse)
        if bias_pipeline:
            bias_pipeline.release(item)
        return probs

    def _store_score_gradients(self, score_grads: jax.Array, key_tile: jax.Array) -> None:
        """Stores a tile of dS, if a bias needs its gradient."""
        block, work, tile_kv = self.block, self.work, self.block.tiling.tile_columns
        if block.score_grads_gmem is not None and block.score_grads_smem:
            rows, columns = pl.ds(self.first_row, WGMMA_M), pl.ds(key_tile * tile_kv, tile_kv)
            target = block.score_grads_gmem.at[work.batch, work.head, rows, columns]
            staging = block.consumer.own_tile(block.score_grads_smem)
            wgmma_tiles.store([score_grads], via=[staging], to=[target])

    def zero_skipped_score_gradients(self) -> None:
        tiling, work = self.block.tiling, self.work
        if self.block.score_grads_gmem is None:
            return

        @pl.loop(work.loop.steps, jnp.int32(tiling.column_tiles))
        def _(step: jax.Array) -> None:
            zeros = registers.zeros(WGMMA_M, tiling.tile_columns)
            self._store_score_gradients(zeros, work.mask.skipped_tile(work.first_row, step))

    def correct(self, q_grad: jax.Array, row_sums: RowSums, q_grad_acc: Ref) -> jax.Array:
        """Takes the keys' mean out of dQ, as `gradients.py` explains, and applies the scale."""
        block, loop = self.block, self.work.correction_loop
        problem, tile_kv = block.tiling.problem, block.tiling.tile_columns
        sink_grads = None
        if block.sinks_gmem is not None:
            sink = load_sink(block.sinks_gmem, self.work.batch, self.work.head)
            sink_grads = gradients.sink_gradients(sink, self.lse, self.delta)
        correction = KeyMeanCorrection.of(row_sums.error(sink_grads), block.tiling, loop)

        def one_step(masked: bool, step: jax.Array, _: None) -> None:
            item = self.tile.steps_done.k + self.work.loop.steps + step
            (k_smem,) = block.k_pipeline.read(item)

            def probabilities(scores_acc: Ref) -> jax.Array:
                q_smem = block.consumer.rows_of(self.q_smem, item)
                block.consumer.issue_matmul_transposed(scores_acc, q_smem, k_smem)
                scores = soft_cap.apply(problem, warp_specialized.result(scores_acc), block.scale)
                key_tile = loop.tile_at(step)
                return self._probabilities(
                    item, scores, self._mask_of(key_tile) if masked else None
                )

            block.k_pipeline.wait(item)
            if masked or problem.biased:
                probs = warp_specialized.with_accumulators(probabilities, tile_kv)
                extra_grads = correction.weighted_gradients(probs)
            else:
                extra_grads = correction.uniform_gradients(tile_kv)
            extra_grads = warp_specialized.rounded(extra_grads, problem.dtype)
            wgmma_tiles.issue_matmul_add(q_grad_acc, extra_grads, k_smem)
            plgpu.wgmma_wait(0)
            block.k_pipeline.release(item)

        wait_for_q_grad = block.consumer.resume(q_grad_acc, correction.to_units(q_grad))
        loop.run(block.tiling, one_step, None)
        if block.q_grad_smem:
            block.q_pipeline.release(self.tile.tiles_done)
        return correction.from_units(wait_for_q_grad(), block.scale)


def _load_per_row(gmem: Ref, first_row: jax.Array) -> jax.Array:
    """Loads a value for each of 64 rows. Rows past the end are never stored, so any will do."""
    rows = pl.ds(jnp.minimum(first_row, gmem.shape[0] - WGMMA_M), WGMMA_M)
    return plgpu.load(gmem.at[rows], layout=registers.PER_ROW, optimized=False)
