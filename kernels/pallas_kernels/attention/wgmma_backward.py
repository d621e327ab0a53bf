"""Attention's backward kernels on Hopper.

The forward pass is `S = Q @ K.T`, `P = softmax(scale * S)` and `O = P @ V`. It saves each row's
log-sum-exp, `lse`. With `delta` as each row's sum of `O * dO`, every tile of scores needs:

    P = exp(scale * S - lse)     dP = dO @ V.T      dS = P * (dP - delta)
    dV += P.T @ dO               dK += dS.T @ Q     dQ += dS @ K

dK and dV are sums over the queries, but dQ is a sum over the keys. A block can keep only one kind
in registers, and there are two schedules for that. Both give the same bits on every run.

Two kernels, seven matmuls. Both recompute S and dP, and no two blocks add to the same sum.
1. `_DqBlock` keeps 128 rows of Q and dO in shared memory, and streams K and V past them. It also
   writes `delta`.
2. `_DkDvBlock` keeps 128 rows of K and V, and streams Q, dO, `lse` and `delta` past them, for every
   query head that shares those keys. It computes S and dP transposed, so that P.T and dS.T come out
   in registers as the left operands of the next two matmuls.

One kernel, five matmuls (`fused_backward`). `_FusedBlock` is the second kernel with one more matmul
in each step, which gives its keys' part of dQ. TMA adds that part to a float32 array in global
memory, and counters there make the blocks do so in a fixed order.

Each kernel has a persistent grid. In a block, one producer warpgroup issues TMA loads into
pipelines, which are rings of stages in shared memory with a "full" and an "empty" mbarrier each.
Two consumer warpgroups each own 64 of the rows that the block keeps. They `wait` for a stage,
multiply, and `release` it. `wgmma_forward.py` explains the pipelines' counts and the accumulators.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import gradients, masks, reference, registers, wgmma_tiles
from pallas_kernels.attention.gradients import KeyMeanCorrection
from pallas_kernels.attention.masks import Mask, MaskTables, TileLoop, Tiling
from pallas_kernels.attention.problem import Operands, Problem
from pallas_kernels.attention.registers import broadcast_per_row, prevent_hoisting
from pallas_kernels.attention.scheduler import TileScheduler, WorkTile
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp
from pallas_kernels.attention.wgmma_plan import Plan
from pallas_kernels.attention.wgmma_tiles import Consumer, SmemTile
from pallas_kernels.hardware import Card
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Pipeline
from pallas_kernels.indexing import divide
from pallas_kernels.launch import varying_alike

CONSUMERS = 2
# The keys in a tile, in all three kernels. The dQ kernel also takes this many queries, so that a
# tile of O fits in a stage of V's pipeline.
TILE_KV = CONSUMERS * WGMMA_M
# The queries in a step of the kernels that keep keys, by head size. Their four accumulators then
# take 192 registers.
TILE_Q = {64: 128, 128: 64}


class _Stages(NamedTuple):
    """The stages of a kernel's pipelines. Each kernel has as many as fit in shared memory."""

    kept: int  # For the rows that a block keeps throughout a work tile.
    streamed: int  # For the rows that change in every step.


DQ_STAGES = {64: _Stages(kept=2, streamed=4), 128: _Stages(kept=1, streamed=2)}  # By head size.
DKDV_STAGES = {64: _Stages(kept=2, streamed=3), 128: _Stages(kept=1, streamed=3)}
FUSED_STAGES = _Stages(kept=1, streamed=2)

# In the fused kernel, one consumer may write its next dS while the other still reads this one.
SCORE_GRAD_SLOTS = 2
# The steps by which a key tile runs behind the one before it, which signals each add a step late.
FUSED_LAG = 2


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def differentiate(
    plan: Plan,
    scale: float,
    wants_bias_grad: bool,
    operands: Operands,
    out: jax.Array,
    lse: LogSumExp,
    out_grad: jax.Array,
) -> tuple[list[jax.Array], None]:
    """Returns the gradients of q, k and v, or that of the packed array. There is never a bias."""
    # TMA would load whatever lies past a cache's length.
    k, v = reference.zero_unused_cache(plan.problem, operands.masks, operands.k, operands.v)
    operands = operands._replace(k=k, v=v)
    # The fused kernel needs inline PTX, which JAX's interpreter cannot run.
    fused = plan.fused_backward and plan.card.arch.inline_ptx
    schedule = _in_one_kernel if fused else _in_two_kernels
    run: Callable[..., list[jax.Array]] = functools.partial(schedule, plan, scale)
    if fused or plan.problem.packed:  # The items of a `vmap` could not share the refs they write.
        run = jax.custom_batching.sequential_vmap(run)
    # Pallas takes no ref that varies over a `shard_map` axis, so a packed result is cast only now.
    return varying_alike(run(operands, out, lse.log2, out_grad), like=out), None


def _in_two_kernels(
    plan: Plan,
    scale: float,
    operands: Operands,
    out: jax.Array,
    lse: jax.Array,
    out_grad: jax.Array,
) -> list[jax.Array]:
    packed_grad = gradients.packed_gradient_ref(plan.problem, operands.q)
    q_grad, delta = _launch_dq(plan, scale, operands, out, lse, out_grad, packed_grad)
    k_grad, v_grad = _launch_dkdv(plan, scale, operands, lse, delta, out_grad, packed_grad)
    return [q_grad, k_grad, v_grad] if packed_grad is None else [jax.freeze(packed_grad)]


def _in_one_kernel(
    plan: Plan,
    scale: float,
    operands: Operands,
    out: jax.Array,
    lse: jax.Array,
    out_grad: jax.Array,
) -> list[jax.Array]:
    problem = plan.problem
    packed_grad = gradients.packed_gradient_ref(problem, operands.q)
    delta = gradients.delta(out, out_grad)
    q_sums, k_grad, v_grad = _launch_fused(plan, scale, operands, lse, delta, out_grad, packed_grad)
    q_grad = (q_sums[:, :, : problem.queries].swapaxes(1, 2) * scale).astype(problem.dtype)
    if packed_grad is not None:
        without_q_grad = varying_alike(jax.freeze(packed_grad), like=q_grad)
        return [lax.dynamic_update_slice_in_dim(without_q_grad, q_grad, 0, axis=2)]
    return [q_grad, k_grad, v_grad]


# The kernel for dQ.


def _launch_dq(
    plan: Plan,
    scale: float,
    operands: Operands,
    out: jax.Array,
    lse: jax.Array,
    out_grad: jax.Array,
    packed_grad: jax.Ref | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns dQ and `delta`. If there is a `packed_grad`, dQ goes there and is None here."""
    problem = plan.problem
    tiling = Tiling(problem, TILE_KV, TILE_KV)
    stages = DQ_STAGES[problem.head_size]
    smem_tiles = functools.partial(wgmma_tiles.smem_tiles, problem, plan.card.arch, problem.queries)
    q_stages = smem_tiles(count=stages.kept, rows=tiling.tile_rows)
    kv_stages = smem_tiles(count=stages.streamed, rows=TILE_KV)
    q_grad = jax.ShapeDtypeStruct(operands.q.shape, problem.dtype)
    results = wgmma_tiles.launch(
        "pallas_attention_dq",
        functools.partial(_DqBlock, tiling=tiling, scale=scale),
        scheduler=TileScheduler(
            card=plan.card,
            heads=problem.batch * problem.heads,
            steps_by_rank=tiling.steps_by_rank,
            head_bytes=problem.kv_bytes_per_head,
        ),
        consumers=CONSUMERS,
        inputs={
            "q_gmem": operands.q,
            "k_gmem": operands.k,
            "v_gmem": operands.v,
            "mask_tables": masks.make_tables(tiling, operands.masks),
            "out_gmem": out,
            "lse_gmem": lse,
            "out_grad_gmem": out_grad,
            "packed_grad_gmem": packed_grad,
        },
        outputs={
            "q_grad_gmem": None if problem.packed else q_grad,
            "delta_gmem": jax.ShapeDtypeStruct(lse.shape, jnp.float32),
        },
        scratch={
            "q_pipeline": Pipeline.of([q_stages, q_stages], CONSUMERS),
            "k_pipeline": Pipeline.of([kv_stages], CONSUMERS),
            "v_pipeline": Pipeline.of([kv_stages], CONSUMERS),
            "q_grad_smem": smem_tiles(count=CONSUMERS, rows=WGMMA_M),
        },
        zero_steps=_DqLoads(k=0, v=0),
    )
    return results["q_grad_gmem"], results["delta_gmem"]


class _DqLoads[Count](NamedTuple):
    """The tiles that have passed through the dQ kernel's K and V pipelines.

    The two differ, since the correction loads some keys again and O passes through V's pipeline.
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

    @property
    def loads(self) -> _DqLoads[jax.Array]:
        return _DqLoads(k=self.loop.steps + self.correction_loop.steps, v=1 + self.loop.steps)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DqBlock:
    """One block of the dQ kernel. A work tile is 128 queries of one head."""

    tiling: Tiling
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    mask_tables: MaskTables[Ref]
    out_gmem: Ref
    lse_gmem: Ref
    out_grad_gmem: Ref
    packed_grad_gmem: Ref | None
    q_grad_gmem: Ref | None
    delta_gmem: Ref
    q_pipeline: Pipeline  # A stage holds Q and dO.
    k_pipeline: Pipeline
    v_pipeline: Pipeline
    q_grad_smem: SmemTile

    def produce(self, tile: WorkTile) -> _DqLoads[jax.Array]:
        """Loads O, Q and dO, then each step's K and V, and then the keys for the correction."""
        problem, work, done = self.tiling.problem, self._locate(tile), tile.steps_done
        rows = work.batch, pl.ds(work.first_row, self.tiling.tile_rows), work.head
        kv_head = divide(work.head, problem.group)[0]
        k_head, v_head = (offset + kv_head for offset in problem.kv_head_offsets)
        self.v_pipeline.produce(done.v, self.out_gmem.at[rows])
        self.q_pipeline.produce(tile.tiles_done, self.q_gmem.at[rows], self.out_grad_gmem.at[rows])

        @pl.loop(jnp.int32(0), work.loop.steps)
        def _(step: jax.Array) -> None:
            keys = pl.ds(work.loop.tile_at(step) * TILE_KV, TILE_KV)
            self.k_pipeline.produce(done.k + step, self.k_gmem.at[work.batch, keys, k_head])
            self.v_pipeline.produce(done.v + 1 + step, self.v_gmem.at[work.batch, keys, v_head])

        @pl.loop(jnp.int32(0), work.correction_loop.steps)
        def _(step: jax.Array) -> None:
            keys = pl.ds(work.correction_loop.tile_at(step) * TILE_KV, TILE_KV)
            item = done.k + work.loop.steps + step
            self.k_pipeline.produce(item, self.k_gmem.at[work.batch, keys, k_head])

        return work.loads

    def consume(self, tile: WorkTile) -> _DqLoads[jax.Array]:
        """Computes and stores `delta` and dQ for this consumer's 64 queries."""
        problem, work = self.tiling.problem, self._locate(tile)
        first_row = work.first_row + self.consumer.index * WGMMA_M
        q_smem, out_grad_smem = self.q_pipeline.read(tile.tiles_done)
        lse = _load_per_row(self.lse_gmem.at[work.batch, work.head], first_row)
        self.q_pipeline.wait(tile.tiles_done)
        delta = self._delta(tile.steps_done.v, self.consumer.rows_of(out_grad_smem))
        wgmma_tiles.store_per_row(self.delta_gmem.at[work.batch, work.head], first_row, delta)

        loops = _DqLoops(self, tile, work, first_row, q_smem, out_grad_smem, lse, delta)
        q_grad, row_sums = warp_specialized.with_accumulators(loops.main_loop, problem.head_size)
        correct = functools.partial(loops.correct, q_grad, row_sums)
        q_grad = warp_specialized.with_accumulators(correct, problem.head_size)

        gmem = gradients.destination(self.q_grad_gmem, self.packed_grad_gmem)
        target = gmem.at[work.batch, pl.ds(first_row, WGMMA_M), work.head]
        wgmma_tiles.store([q_grad], via=[self.consumer.own_tile(self.q_grad_smem)], to=[target])
        return work.loads

    def _locate(self, tile: WorkTile) -> _DqWork:
        tiling = self.tiling
        batch, head = divide(tile.flat_head, tiling.problem.heads)
        mask = Mask.of(tiling, self.mask_tables, batch, head)
        first_row = tiling.first_row(tile.rank)
        loop = mask.tile_loop(first_row)
        return _DqWork(batch, head, first_row, mask, loop, gradients.correction_loop(tiling, loop))

    def _delta(self, item: jax.Array, out_grad_smem: SmemTile) -> jax.Array:
        """Sums `O * dO` over each row. O is this item of V's pipeline."""
        self.v_pipeline.wait(item)
        out = _load_as_float32(self.consumer.rows_of(self.v_pipeline.read(item)[0]))
        delta = (out * _load_as_float32(out_grad_smem)).sum(axis=1)
        plgpu.commit_smem()  # This fence orders those loads before TMA's next write to the stage.
        self.v_pipeline.release(item)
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
    lse: jax.Array
    delta: jax.Array

    def main_loop(self, q_grad_acc: Ref) -> tuple[jax.Array, jax.Array]:
        """Returns the sum of `dS @ K` over all steps, and the sums of the rounded dS's rows."""
        k_pipeline, done = self.block.k_pipeline, self.tile.steps_done

        def one_step(masked: bool, step: jax.Array, row_sums: jax.Array) -> jax.Array:
            compute = functools.partial(self._score_gradients, masked, step)
            score_grads = warp_specialized.with_accumulators(compute, TILE_KV, TILE_KV)
            wgmma_tiles.issue_matmul_add(q_grad_acc, score_grads, *k_pipeline.read(done.k + step))
            row_sums = gradients.add_to_row_sums(row_sums, score_grads)
            plgpu.wgmma_wait(0)
            k_pipeline.release(done.k + step)
            return row_sums

        row_sums = self.work.loop.run(self.block.tiling, one_step, gradients.zero_row_sums())
        return warp_specialized.result(q_grad_acc), row_sums

    def _score_gradients(
        self, masked: bool, step: jax.Array, scores_acc: Ref, prob_grads_acc: Ref
    ) -> jax.Array:
        """Issues the matmuls for S and dP, computes P while the second runs, and returns dS."""
        block, consumer, done = self.block, self.block.consumer, self.tile.steps_done
        k_item, v_item = done.k + step, done.v + 1 + step
        q_smem = consumer.rows_of(self.q_smem, k_item)
        out_grad_smem = consumer.rows_of(self.out_grad_smem, k_item)
        block.k_pipeline.wait(k_item)
        block.v_pipeline.wait(v_item)
        (k_smem,) = block.k_pipeline.read(k_item)
        consumer.issue_matmul_transposed(scores_acc, q_smem, k_smem)
        (v_smem,) = block.v_pipeline.read(v_item)
        consumer.issue_matmul_transposed(prob_grads_acc, out_grad_smem, v_smem)

        scores = warp_specialized.result(scores_acc, still_running=len(q_smem))
        if masked:
            scores = self.work.mask.apply(scores, self.first_row, self.work.loop.tile_at(step))
        # The barrier keeps this work ahead of the wait for dP.
        probs = lax.optimization_barrier(self._probabilities(scores))

        prob_grads = warp_specialized.result(prob_grads_acc)
        block.v_pipeline.release(v_item)
        delta = broadcast_per_row(self.delta, prob_grads)
        score_grads = gradients.score_gradients(probs, prob_grads, delta)
        return warp_specialized.rounded(score_grads, block.tiling.problem.dtype)

    def _probabilities(self, scores: jax.Array) -> jax.Array:
        logits = scores * (self.block.scale * LOG2_E)
        return gradients.probabilities(logits, LogSumExp(broadcast_per_row(self.lse, scores)))

    def correct(self, q_grad: jax.Array, row_sums: jax.Array, q_grad_acc: Ref) -> jax.Array:
        """Takes the keys' mean out of dQ, as `gradients.py` explains, and applies the scale."""
        block, loop = self.block, self.work.correction_loop
        correction = KeyMeanCorrection.of(row_sums, block.tiling, loop)

        def masked_probabilities(step: jax.Array, item: jax.Array, scores_acc: Ref) -> jax.Array:
            q_smem = block.consumer.rows_of(self.q_smem, item)
            block.consumer.issue_matmul_transposed(scores_acc, q_smem, *block.k_pipeline.read(item))
            scores = warp_specialized.result(scores_acc)
            scores = self.work.mask.apply(scores, self.first_row, loop.tile_at(step))
            return self._probabilities(scores)

        def one_step(masked: bool, step: jax.Array, _: None) -> None:
            item = self.tile.steps_done.k + self.work.loop.steps + step
            block.k_pipeline.wait(item)
            if masked:
                compute = functools.partial(masked_probabilities, step, item)
                probs = warp_specialized.with_accumulators(compute, TILE_KV)
                extra_grads = correction.weighted_gradients(probs)
            else:
                extra_grads = correction.uniform_gradients(TILE_KV)
            extra_grads = warp_specialized.rounded(extra_grads, block.tiling.problem.dtype)
            wgmma_tiles.issue_matmul_add(q_grad_acc, extra_grads, *block.k_pipeline.read(item))
            plgpu.wgmma_wait(0)
            block.k_pipeline.release(item)

        wait_for_q_grad = block.consumer.resume(q_grad_acc, correction.to_units(q_grad))
        loop.run(block.tiling, one_step, None)
        block.q_pipeline.release(self.tile.tiles_done)
        return correction.from_units(wait_for_q_grad(), block.scale)


# The kernel for dK and dV.


def _launch_dkdv(
    plan: Plan,
    scale: float,
    operands: Operands,
    lse: jax.Array,
    delta: jax.Array,
    out_grad: jax.Array,
    packed_grad: jax.Ref | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns dK and dV. If there is a `packed_grad`, they go there and are None here."""
    problem = plan.problem
    grad_smem = wgmma_tiles.smem_tiles(
        problem, plan.card.arch, problem.queries, count=CONSUMERS, rows=WGMMA_M
    )
    results = wgmma_tiles.launch(
        "pallas_attention_dkv",
        functools.partial(_DkDvBlock, problem=problem, scale=scale),
        scheduler=key_tile_scheduler(problem, plan.card, fused=False),
        consumers=CONSUMERS,
        inputs={
            **_key_block_inputs(problem, operands, lse, delta, out_grad),
            "packed_grad_gmem": packed_grad,
        },
        outputs=_key_block_outputs(problem, operands),
        scratch={
            **_key_block_pipelines(plan, DKDV_STAGES[problem.head_size]),
            "k_grad_smem": grad_smem,
            "v_grad_smem": grad_smem,
        },
    )
    return results["k_grad_gmem"], results["v_grad_gmem"]


@functools.lru_cache(maxsize=64)
def key_tile_scheduler(problem: Problem, card: Card, fused: bool) -> TileScheduler:
    """Returns the scheduler of a kernel whose work tiles are keys."""
    return TileScheduler(
        card=card,
        heads=problem.batch * problem.kv_heads,
        steps_by_rank=tuple(problem.group * steps for steps in _key_tiling(problem).steps_by_rank),
        head_bytes=2 * problem.group * problem.tile_bytes(problem.queries),
        lag=FUSED_LAG if fused else 0,
    )


def _key_tiling(problem: Problem) -> Tiling:
    return Tiling(problem, TILE_KV, TILE_Q[problem.head_size], transposed=True)


def _key_block_inputs(
    problem: Problem, operands: Operands, lse: jax.Array, delta: jax.Array, out_grad: jax.Array
) -> dict[str, jax.Array | MaskTables[jax.Array]]:
    return {
        "q_gmem": operands.q,
        "k_gmem": operands.k,
        "v_gmem": operands.v,
        "mask_tables": masks.make_tables(_key_tiling(problem), operands.masks),
        "lse_gmem": lse,
        "delta_gmem": delta,
        "out_grad_gmem": out_grad,
    }


def _key_block_outputs(
    problem: Problem, operands: Operands
) -> dict[str, jax.ShapeDtypeStruct | None]:
    grad = None if problem.packed else jax.ShapeDtypeStruct(operands.k.shape, problem.dtype)
    return {"k_grad_gmem": grad, "v_grad_gmem": grad}


def _key_block_pipelines(plan: Plan, stages: _Stages) -> dict[str, Pipeline]:
    problem, tile_q = plan.problem, TILE_Q[plan.problem.head_size]
    smem_tiles = functools.partial(wgmma_tiles.smem_tiles, problem, plan.card.arch, problem.queries)
    keys = smem_tiles(count=stages.kept, rows=TILE_KV)
    queries = smem_tiles(count=stages.streamed, rows=tile_q)
    per_query = [mosaic.as_ref(plgpu.SMEM((stages.streamed, tile_q), jnp.float32))]
    return {
        "kv_pipeline": Pipeline.of([keys, keys], CONSUMERS),
        "q_pipeline": Pipeline.of([queries, queries, per_query, per_query], CONSUMERS),
    }


class _KeyWork(NamedTuple):
    """A work tile of keys. Each tile of queries takes one step for each head of the group.

    Here the unmasked steps come first, because a causal call goes from its last queries backwards.
    """

    batch: jax.Array
    kv_head: jax.Array
    first_key: jax.Array
    mask: Mask
    steps: jax.Array
    unmasked_steps: jax.Array
    nth_query_tile: Callable[[jax.Array], jax.Array]


class _QueryTile(NamedTuple):
    """The queries of one step."""

    batch: jax.Array
    head: jax.Array
    tile: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class _KeyBlock:
    """What `_DkDvBlock` and `_FusedBlock` share. A work tile is 128 keys of one head."""

    problem: Problem
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    mask_tables: MaskTables[Ref]
    lse_gmem: Ref
    delta_gmem: Ref
    out_grad_gmem: Ref
    packed_grad_gmem: Ref | None
    k_grad_gmem: Ref | None
    v_grad_gmem: Ref | None
    kv_pipeline: Pipeline  # A stage holds K and V.
    q_pipeline: Pipeline  # A stage holds Q, dO, `lse` and `delta`.

    @property
    def tile_q(self) -> int:
        return TILE_Q[self.problem.head_size]

    def produce(self, tile: WorkTile) -> jax.Array:
        """Loads K and V, and then each step's Q, dO, `lse` and `delta`."""
        work = self._locate(tile)
        keys = pl.ds(work.first_key, TILE_KV)
        sources = self._kv_slices(self.k_gmem, self.v_gmem, work, keys)
        self.kv_pipeline.produce(tile.tiles_done, *sources)

        @pl.loop(jnp.int32(0), work.steps)
        def _(step: jax.Array) -> None:
            batch, head, query_tile = self._query_tile(work, step)
            rows = pl.ds(query_tile * self.tile_q, self.tile_q)
            # Rows past the end arrive as zeros, and so add nothing.
            self.q_pipeline.produce(
                tile.steps_done + step,
                self.q_gmem.at[batch, rows, head],
                self.out_grad_gmem.at[batch, rows, head],
                self.lse_gmem.at[batch, head, rows],
                self.delta_gmem.at[batch, head, rows],
            )

        return work.steps

    def _probs_and_score_gradients(
        self,
        tile: WorkTile,
        step: jax.Array,
        kv_smem: Sequence[SmemTile],
        apply_mask: Callable[[jax.Array, jax.Array], jax.Array] | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns one step's P.T and dS.T, in 16 bits. P is computed while dP's matmul runs."""

        def compute(scores_acc: Ref, prob_grads_acc: Ref) -> tuple[jax.Array, jax.Array]:
            item = tile.steps_done + step
            k_smem, v_smem = (self.consumer.rows_of(all_rows, item) for all_rows in kv_smem)
            q_smem, out_grad_smem, (lse_smem,), (delta_smem,) = self.q_pipeline.read(item)
            self.q_pipeline.wait(item)
            self.consumer.issue_matmul_transposed(scores_acc, k_smem, q_smem)
            self.consumer.issue_matmul_transposed(prob_grads_acc, v_smem, out_grad_smem)

            scores = warp_specialized.result(scores_acc, still_running=len(q_smem))
            if apply_mask:
                scores = apply_mask(scores, step)
            logits = scores * (self.scale * LOG2_E)
            probs = gradients.probabilities(logits, LogSumExp(_load_per_column(lse_smem, scores)))
            probs = lax.optimization_barrier(probs)  # This keeps P ahead of the wait for dP.

            prob_grads = warp_specialized.result(prob_grads_acc)
            delta = _load_per_column(delta_smem, scores)
            score_grads = gradients.score_gradients(probs, prob_grads, delta)
            return (
                warp_specialized.rounded(probs, self.problem.dtype),
                warp_specialized.rounded(score_grads, self.problem.dtype),
            )

        return warp_specialized.with_accumulators(compute, self.tile_q, self.tile_q)

    def _locate(self, tile: WorkTile) -> _KeyWork:
        problem, tiling, group = self.problem, _key_tiling(self.problem), self.problem.group
        batch, kv_head = divide(tile.flat_head, problem.kv_heads)
        first_key = tile.rank * TILE_KV
        mask = Mask.of(tiling, self.mask_tables, batch, kv_head)
        if problem.has_extra_masks:
            loop = mask.tile_loop(first_key)
            return _KeyWork(
                batch,
                kv_head,
                first_key,
                mask,
                steps=loop.steps * group,
                unmasked_steps=(loop.steps - loop.masked_steps) * group,
                nth_query_tile=lambda n: loop.tile_at(loop.steps - 1 - n),
            )

        # Go from the last tile of queries to the first that sees these keys. The fused kernel's
        # adds rely on this order, and that kernel has no registers for a general `TileLoop`.
        def steps_from(query: jax.Array) -> jax.Array:
            return jnp.maximum(tiling.column_tiles - divide(query, self.tile_q)[0], 0) * group

        last_key = first_key + (self.consumer.index + 1) * WGMMA_M - 1
        sees_first_key = mask.band.start(first_key)
        in_first_unmasked_tile = mask.band.start(last_key) + self.tile_q - 1
        steps, unmasked_steps = steps_from(sees_first_key), steps_from(in_first_unmasked_tile)
        return _KeyWork(
            batch,
            kv_head,
            first_key,
            mask.with_band(has_partial_tile=False),  # Queries past the end are zeros.
            steps=steps,
            unmasked_steps=unmasked_steps if problem.causal else steps,
            nth_query_tile=lambda n: tiling.column_tiles - 1 - n,
        )

    def _query_tile(self, work: _KeyWork, step: jax.Array) -> _QueryTile:
        n, head_in_group = divide(step, self.problem.group)
        head = work.kv_head * self.problem.group + head_in_group
        return _QueryTile(work.batch, head, work.nth_query_tile(n))

    def _kv_slices(self, k_gmem: Ref, v_gmem: Ref, work: _KeyWork, keys: pl.Slice) -> list[Ref]:
        k_offset, v_offset = self.problem.kv_head_offsets
        return [
            k_gmem.at[work.batch, keys, k_offset + work.kv_head],
            v_gmem.at[work.batch, keys, v_offset + work.kv_head],
        ]

    def _gradient_slices(self, work: _KeyWork, first_key: jax.Array) -> list[Ref]:
        """Returns where this consumer's dK and dV go."""
        k_gmem = gradients.destination(self.k_grad_gmem, self.packed_grad_gmem)
        v_gmem = gradients.destination(self.v_grad_gmem, self.packed_grad_gmem)
        return self._kv_slices(k_gmem, v_gmem, work, pl.ds(first_key, WGMMA_M))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DkDvBlock(_KeyBlock):
    """One block of the kernel that computes only dK and dV."""

    k_grad_smem: SmemTile
    v_grad_smem: SmemTile

    def consume(self, tile: WorkTile) -> jax.Array:
        """Computes and stores dK and dV for this consumer's 64 keys."""
        problem, work = self.problem, self._locate(tile)
        first_key = work.first_key + self.consumer.index * WGMMA_M
        kv_smem = self.kv_pipeline.read(tile.tiles_done)

        def apply_mask(scores: jax.Array, step: jax.Array) -> jax.Array:
            return work.mask.apply(scores, first_key, self._query_tile(work, step).tile)

        def main_loop(k_grad_acc: Ref, v_grad_acc: Ref) -> list[jax.Array]:
            def one_step(masked: bool, step: jax.Array) -> None:
                probs, score_grads = self._probs_and_score_gradients(
                    tile, step, kv_smem, apply_mask if masked else None
                )
                q_smem, out_grad_smem, _, _ = self.q_pipeline.read(tile.steps_done + step)
                wgmma_tiles.issue_matmul_add(v_grad_acc, probs, out_grad_smem)
                wgmma_tiles.issue_matmul_add(k_grad_acc, score_grads, q_smem)
                plgpu.commit_smem()  # This fence orders our loads of `lse` and `delta` before TMA.
                plgpu.wgmma_wait(0)
                self.q_pipeline.release(tile.steps_done + step)

            pl.loop(jnp.int32(0), work.unmasked_steps)(functools.partial(one_step, False))
            if problem.causal or problem.has_extra_masks:
                # Only the compiler barrier in this call matters. It affects register allocation.
                prevent_hoisting(tile.rank, work.unmasked_steps)
                pl.loop(work.unmasked_steps, work.steps)(functools.partial(one_step, True))
            self.kv_pipeline.release(tile.tiles_done)
            k_grad = warp_specialized.result(k_grad_acc) * self.scale
            return [k_grad, warp_specialized.result(v_grad_acc)]

        self.kv_pipeline.wait(tile.tiles_done)
        grads = warp_specialized.with_accumulators(main_loop, problem.head_size, problem.head_size)
        grads = [work.mask.zero_padded_keys(grad, first_key) for grad in grads]
        targets = self._gradient_slices(work, first_key)
        staging = [self.consumer.own_tile(tiles) for tiles in (self.k_grad_smem, self.v_grad_smem)]
        wgmma_tiles.store(grads, via=staging, to=targets)
        return work.steps


# The fused kernel.


def _launch_fused(
    plan: Plan,
    scale: float,
    operands: Operands,
    lse: jax.Array,
    delta: jax.Array,
    out_grad: jax.Array,
    packed_grad: jax.Ref | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the sums for dQ, and dK and dV as `_launch_dkdv` does.

    The sums are (batch, heads, padded queries, head size) in float32, and lack the scale.
    """
    problem, tile_q = plan.problem, TILE_Q[plan.problem.head_size]
    query_tiles = math.ceil(problem.queries / tile_q)
    counters = jnp.zeros((problem.batch, problem.heads, query_tiles, CONSUMERS), jnp.int32)
    sums_shape = problem.batch, problem.heads, query_tiles * tile_q, problem.head_size
    results = wgmma_tiles.launch(
        "pallas_attention_backward",
        functools.partial(_FusedBlock, problem=problem, scale=scale),
        scheduler=key_tile_scheduler(problem, plan.card, fused=True),
        consumers=CONSUMERS,
        inputs={
            **_key_block_inputs(problem, operands, lse, delta, out_grad),
            "key_means_gmem": _key_means(problem, operands.k),
            "packed_grad_gmem": packed_grad,
            "counters_gmem": jax.new_ref(counters),
        },
        outputs={
            **_key_block_outputs(problem, operands),
            "q_sums_gmem": jax.ShapeDtypeStruct(sums_shape, jnp.float32),
        },
        scratch={
            **_key_block_pipelines(plan, FUSED_STAGES),
            "centred_k_smem": smem.tiles(1, (TILE_KV, problem.head_size), problem.dtype),
            "score_grads_smem": smem.tiles(SCORE_GRAD_SLOTS, (TILE_KV, tile_q), problem.dtype),
            # A swizzle of 128 bytes would take more registers.
            "q_part_smem": smem.tiles(CONSUMERS, (WGMMA_M, WGMMA_M), "float32", swizzle=64),
            "both_consumers": plgpu.Barrier(num_arrivals=CONSUMERS),
        },
    )
    return results["q_sums_gmem"], results["k_grad_gmem"], results["v_grad_gmem"]


def _key_means(problem: Problem, k: jax.Array) -> jax.Array:
    """Returns what to subtract from each head's keys, as (batch, kv_heads, head size)."""
    k_offset, _ = problem.kv_head_offsets
    k = k[:, :, k_offset : k_offset + problem.kv_heads]
    if not problem.causal:
        return k.mean(axis=1, dtype=jnp.float32)
    # Nearly all queries see the whole first tile of keys. The others must not suffer from a huge
    # key that they do not see, so the first key, which they all see, sets a limit.
    mean = k[:, : min(problem.queries, TILE_KV)].mean(axis=1, dtype=jnp.float32)
    limit = 2 * abs(k[:, 0].astype(jnp.float32)).max(axis=-1, keepdims=True)
    return jnp.clip(mean, -limit, limit)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FusedBlock(_KeyBlock):
    """One block of the kernel that computes all three gradients. It takes no mask but `is_causal`.

    Beside the work of `_DkDvBlock`, in each step a consumer:
    1. writes its 64 keys' rows of dS.T to shared memory, and arrives on `both_consumers`;
    2. waits there, and computes one 64 by 64 half of `dS @ K` over all 128 keys;
    3. spins until that half's counter in global memory equals this key tile's rank, which means
       that every earlier key tile has added its part;
    4. has TMA add the half to the sums;
    5. a step later, when that add has landed, raises the counter.

    The earlier key tiles were claimed earlier from an atomic counter, so running blocks hold them
    and the spinning always ends.

    Step 2 uses a copy of the keys less their mean. That leaves dQ as it is, and keeps the mean from
    multiplying the rounding errors of dS, as `gradients.py` explains.
    """

    key_means_gmem: Ref
    counters_gmem: Ref
    q_sums_gmem: Ref
    centred_k_smem: Ref  # After the last step, dK and dV leave through this buffer.
    score_grads_smem: Ref
    q_part_smem: Ref
    both_consumers: Ref

    def consume(self, tile: WorkTile) -> jax.Array:
        """Computes and stores dK and dV for this consumer's 64 keys, and adds to dQ's sums."""
        problem, work = self.problem, self._locate(tile)
        first_key = work.first_key + self.consumer.index * WGMMA_M
        kv_smem = self.kv_pipeline.read(tile.tiles_done)
        # Keys past the end must not reach dQ. Their own gradients are never stored.
        has_partial_key_tile = problem.keys % TILE_KV > 0

        def apply_mask(scores: jax.Array, step: jax.Array) -> jax.Array:
            scores = work.mask.apply(scores, first_key, self._query_tile(work, step).tile)
            if not has_partial_key_tile:
                return scores
            is_real = (
                registers.iota((WGMMA_M, registers.STRIP_COLUMNS), 0) < problem.keys - first_key
            )
            return registers.map_strips(lambda x, _: jnp.where(is_real, x, -jnp.inf), scores)

        def main_loop(k_grad_acc: Ref, v_grad_acc: Ref) -> list[jax.Array]:
            def one_step(masked: bool, step: jax.Array) -> None:
                probs, score_grads = self._probs_and_score_gradients(
                    tile, step, kv_smem, apply_mask if masked else None
                )
                q_smem, out_grad_smem, _, _ = self.q_pipeline.read(tile.steps_done + step)
                self._share_score_gradients(tile, step, score_grads)
                wgmma_tiles.issue_matmul_add(v_grad_acc, probs, out_grad_smem)
                wgmma_tiles.issue_matmul_add(k_grad_acc, score_grads, q_smem)
                self._signal_previous_add(tile, step)
                self._add_to_q_sums(tile, step)
                self.q_pipeline.release(tile.steps_done + step)

            unmasked_steps = work.unmasked_steps
            if has_partial_key_tile:
                unmasked_steps = jnp.where(first_key + WGMMA_M > problem.keys, 0, unmasked_steps)
            pl.loop(jnp.int32(0), unmasked_steps)(functools.partial(one_step, False))
            if problem.causal or has_partial_key_tile:
                # The loop above has no register to keep `work.steps` in, so we compute it again.
                same_tile = tile._replace(rank=prevent_hoisting(tile.rank, unmasked_steps))
                steps = self._locate(same_tile).steps
                pl.loop(unmasked_steps, steps)(functools.partial(one_step, True))
            self._signal_previous_add(tile, work.steps)
            # Only the compiler barriers in this call matter. They affect register allocation.
            self._recompute_indices(tile, work.steps)
            # The store overwrites the centred keys, so both consumers must be done with them.
            plgpu.barrier_arrive(self.both_consumers)
            plgpu.barrier_wait(self.both_consumers)
            self.kv_pipeline.release(tile.tiles_done)
            k_grad = warp_specialized.result(k_grad_acc) * self.scale
            return [k_grad, warp_specialized.result(v_grad_acc)]

        self.kv_pipeline.wait(tile.tiles_done)
        self._centre_keys(tile, work, kv_smem[0])
        grads = warp_specialized.with_accumulators(main_loop, problem.head_size, problem.head_size)
        for grad, target in zip(grads, self._gradient_slices(work, first_key), strict=True):
            staging = self.consumer.rows_of([self.centred_k_smem.at[0]])
            wgmma_tiles.store([grad], via=[staging], to=[target])
        return work.steps

    def _centre_keys(self, tile: WorkTile, work: _KeyWork, k_smem: SmemTile) -> None:
        """Copies this consumer's keys less their mean. The first step's barrier publishes them."""
        consumer, _ = self._recompute_indices(tile, jnp.int32(0))
        source, target = consumer.rows_of([*k_smem, self.centred_k_smem.at[0]])
        mean_gmem = self.key_means_gmem.at[work.batch, work.kv_head]
        mean = plgpu.load(mean_gmem, layout=registers.PER_COLUMN, optimized=False)
        keys = _load_as_float32([source])
        centred = keys - lax.broadcast_in_dim(mean, keys.shape, [1])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile's dV left from `target`.
        target[...] = warp_specialized.rounded(centred, target.dtype)
        plgpu.commit_smem()  # A tile that no query sees releases the keys with no other fence.

    def _share_score_gradients(self, tile: WorkTile, step: jax.Array, grads: jax.Array) -> None:
        consumer, _ = self._recompute_indices(tile, step)
        item = tile.steps_done + step
        slot = self.score_grads_smem.at[item & (SCORE_GRAD_SLOTS - 1)]
        (own_rows,) = consumer.rows_of([slot], item)
        own_rows[...] = grads
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.both_consumers)

    def _add_to_q_sums(self, tile: WorkTile, step: jax.Array) -> None:
        """Adds this consumer's half of `dS @ K` to the sums. No `wgmma` is left running."""
        consumer, queries = self._recompute_indices(tile, step)
        item = tile.steps_done + step
        half = consumer.index * WGMMA_M
        # With a plain 0, the compiler would keep `wgmma`'s descriptors in registers that we lack.
        zero = prevent_hoisting(jnp.int32(0), item) * WGMMA_M
        # `dS @ K` is 128 by 64 for heads of 64, and 64 by 128 for heads of 128.
        row, column = (half, zero) if self.tile_q > WGMMA_M else (zero, half)

        def multiply(acc: Ref) -> jax.Array:
            grads = self.score_grads_smem.at[item & (SCORE_GRAD_SLOTS - 1), :, pl.ds(row, WGMMA_M)]
            keys = self.centred_k_smem.at[0].at[:, pl.ds(column, WGMMA_M)]
            plgpu.barrier_wait(self.both_consumers)
            plgpu.wgmma(acc, smem.transposed(grads), keys)
            mosaic.overwrite_accumulator(consumer.arch, depth=TILE_KV)
            # While the matmul runs, wait until the earlier key tiles have added their parts.
            counter = self._counter(consumer, queries)
            lax.while_loop(
                lambda added: added < tile.rank,
                lambda _: mosaic.load_acquire(counter),
                jnp.int32(0),
            )
            return warp_specialized.result(acc)

        part_smem = self.q_part_smem.at[consumer.index]
        part_smem[...] = warp_specialized.with_accumulators(multiply, WGMMA_M)
        mosaic.fence(consumer.arch, "fence.proxy.async.global;")
        plgpu.commit_smem()
        rows = pl.ds(queries.tile * self.tile_q + row, WGMMA_M)
        sums = self.q_sums_gmem.at[queries.batch, queries.head, rows, pl.ds(column, WGMMA_M)]
        lax.cond(
            tile.rank == 0,  # Every query sees the first key tile, so the sums need no zeroing.
            lambda: plgpu.copy_smem_to_gmem(part_smem, sums),
            lambda: plgpu.copy_smem_to_gmem(part_smem, sums, reduction_op="add"),
        )

    def _signal_previous_add(self, tile: WorkTile, step: jax.Array) -> None:
        """Waits until the add of `step - 1` has landed, and lets the next key tile add its part."""

        @pl.when(step > 0)
        def _() -> None:
            consumer, queries = self._recompute_indices(tile, step - 1)
            plgpu.wait_smem_to_gmem(0)
            mosaic.store_release(self._counter(consumer, queries), tile.rank + 1)

    def _counter(self, consumer: Consumer, queries: _QueryTile) -> Ref:
        """Returns the count of key tiles that have added to this consumer's half of the sums."""
        return self.counters_gmem.at[*queries, pl.ds(consumer.index, 1)]

    def _recompute_indices(self, tile: WorkTile, step: jax.Array) -> tuple[Consumer, _QueryTile]:
        """Computes a step's indices where they are used, as no registers are free to keep them."""
        work = self._locate(tile._replace(flat_head=prevent_hoisting(tile.flat_head, step)))
        consumer = Consumer(prevent_hoisting(self.consumer.index, step), self.consumer.arch)
        return consumer, self._query_tile(work, step)


def _load_as_float32(tile: SmemTile) -> jax.Array:
    columns = [plgpu.load(buffer, layout=registers.LAYOUT) for buffer in tile]
    return jnp.concatenate(columns, axis=1).astype(jnp.float32)


def _load_per_row(gmem: Ref, first_row: jax.Array) -> jax.Array:
    """Loads a value for each of 64 rows. Rows past the end are never stored, so any will do."""
    rows = pl.ds(jnp.minimum(first_row, gmem.shape[0] - WGMMA_M), WGMMA_M)
    return plgpu.load(gmem.at[rows], layout=registers.PER_ROW, optimized=False)


def _load_per_column(vector_smem: Ref, like: jax.Array) -> jax.Array:
    """Loads a value for each column of a tile, and broadcasts it down that column."""
    vector = plgpu.load(vector_smem, layout=registers.PER_COLUMN)
    return lax.broadcast_in_dim(vector, like.shape, [1])
