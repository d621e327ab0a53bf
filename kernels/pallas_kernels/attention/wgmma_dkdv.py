"""Hopper's kernel for dK and dV. `wgmma_backward.py` has the formulas and the layout of a block.

A work tile is 128 keys of one head, 64 for each of two consumers. The block keeps their rows of K
and V in shared memory, and streams Q, dO, `lse` and `delta` past them, for every query head that
shares those keys. It computes S and dP transposed, so that P.T and dS.T come out in registers as
the left operands of the next two matmuls.

With large heads, dK and dV do not fit in one consumer's registers. A work tile is then 64 keys.
One consumer sums their dV and the other their dK, and both compute S, which makes five matmuls.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import gradients, masks, registers, soft_cap, wgmma_bias, wgmma_tiles
from pallas_kernels.attention.bias import Bias
from pallas_kernels.attention.masks import Mask, MaskTables
from pallas_kernels.attention.problem import Operands, Problem
from pallas_kernels.attention.registers import prevent_hoisting
from pallas_kernels.attention.scheduler import WorkTile
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp
from pallas_kernels.attention.wgmma_backward_plan import (
    CONSUMERS,
    KeyPlan,
)
from pallas_kernels.attention.wgmma_bias import BiasPipeline
from pallas_kernels.attention.wgmma_tiles import ApplyMask, Consumer, SmemTile
from pallas_kernels.hopper import warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Pipeline
from pallas_kernels.indexing import divide


def launch(
    plan: KeyPlan,
    scale: float,
    operands: Operands,
    lse: LogSumExp,
    delta: jax.Array,
    out_grad: jax.Array,
    packed_grad: jax.Ref | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns dK and dV. If there is a `packed_grad`, they go there and are None here."""
    problem = plan.problem
    smem_tiles = functools.partial(wgmma_tiles.smem_tiles, problem, plan.card.arch, problem.queries)
    staging = smem_tiles(count=CONSUMERS, rows=WGMMA_M, columns=plan.store_columns)
    results = launch_key_blocks(
        "pallas_attention_dkv",
        functools.partial(_DkDvBlock, plan=plan, scale=scale),
        plan,
        operands,
        lse,
        delta,
        out_grad,
        inputs={"packed_grad_gmem": packed_grad},
        outputs={},
        scratch={"grad_smem": [staging] * (1 if plan.one_gradient_each else 2)},
    )
    return results["k_grad_gmem"], results["v_grad_gmem"]


def launch_key_blocks(
    name: str,
    make_block: Callable[..., wgmma_tiles.Block[jax.Array]],
    plan: KeyPlan,
    operands: Operands,
    lse: LogSumExp,
    delta: jax.Array,
    out_grad: jax.Array,
    *,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    scratch: Mapping[str, Any],
) -> dict[str, Any]:
    """Calls `wgmma_tiles.launch` with the refs of a `KeyBlock`, and those that a kernel adds."""
    problem, stages, arch = plan.problem, plan.stages, plan.card.arch
    smem_tiles = functools.partial(wgmma_tiles.smem_tiles, problem, arch, problem.queries)
    sizes = problem.head_size, problem.value_size
    keys, values = (smem_tiles(count=stages.keys, rows=plan.tile_kv, columns=n) for n in sizes)
    queries, out_grads = (
        smem_tiles(count=stages.queries, rows=plan.tile_q, columns=n) for n in sizes
    )
    per_query = [mosaic.as_ref(plgpu.SMEM((stages.queries, plan.tile_q), jnp.float32))]
    k_grad, v_grad = (
        None if problem.packed else jax.ShapeDtypeStruct(x.shape, problem.dtype)
        for x in (operands.k, operands.v)
    )
    bias = wgmma_bias.prepare(operands.bias, plan.tiling)
    bias_parts = plan.tile_kv // WGMMA_M
    return wgmma_tiles.launch(
        name,
        make_block,
        scheduler=plan.scheduler,
        consumers=CONSUMERS,
        inputs={
            "q_gmem": operands.q,
            "k_gmem": operands.k,
            "v_gmem": operands.v,
            "bias_gmem": bias,
            "mask_tables": masks.make_tables(plan.tiling, operands.masks),
            "per_query_gmem": jax.tree.leaves((delta, lse)),
            "out_grad_gmem": out_grad,
            **inputs,
        },
        outputs={"k_grad_gmem": k_grad, "v_grad_gmem": v_grad, **outputs},
        scratch={
            "kv_pipeline": Pipeline.of([keys, values], CONSUMERS),
            "q_pipeline": Pipeline.of(
                [queries, out_grads, *[per_query] * plan.vectors_per_query], CONSUMERS
            ),
            "bias_pipeline": BiasPipeline.of(
                bias, plan.tiling, arch, stages.bias, CONSUMERS, bias_parts
            ),
            **scratch,
        },
    )


class KeyWork(NamedTuple):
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


class QueryTile(NamedTuple):
    """The queries of one step."""

    batch: jax.Array
    head: jax.Array
    tile: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyBlock:
    """What the blocks of this kernel and of the fused one share."""

    plan: KeyPlan
    scale: float
    consumer: Consumer
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    bias_gmem: Bias[Ref] | None
    mask_tables: MaskTables[Ref]
    per_query_gmem: Sequence[Ref]  # `delta`, and then the arrays of the `LogSumExp`.
    out_grad_gmem: Ref
    packed_grad_gmem: Ref | None
    k_grad_gmem: Ref | None
    v_grad_gmem: Ref | None
    kv_pipeline: Pipeline  # A stage holds K and V.
    q_pipeline: Pipeline  # A stage holds Q, dO, and a part of each of `per_query_gmem`.
    bias_pipeline: BiasPipeline | None

    @property
    def problem(self) -> Problem:
        return self.plan.problem

    @property
    def key_owner(self) -> Consumer:
        """The consumer whose index says which 64 of the block's keys this one takes."""
        if self.plan.one_gradient_each:
            return Consumer(jnp.int32(0), self.consumer.arch)
        return self.consumer

    def produce(self, tile: WorkTile) -> jax.Array:
        """Loads K and V, and then each step's Q, dO, `delta`, `lse` and any bias."""
        work, tile_q = self._locate(tile), self.plan.tile_q
        keys = pl.ds(work.first_key, self.plan.tile_kv)
        sources = self._kv_slices(self.k_gmem, self.v_gmem, work, keys)
        self.kv_pipeline.produce(tile.tiles_done, *sources)

        @pl.loop(jnp.int32(0), work.steps)
        def _(step: jax.Array) -> None:
            batch, head, query_tile = self._query_tile(work, step)
            item, rows = tile.steps_done + step, pl.ds(query_tile * tile_q, tile_q)
            # Rows past the end arrive as zeros, and so add nothing.
            self.q_pipeline.produce(
                item,
                self.q_gmem.at[batch, rows, head],
                self.out_grad_gmem.at[batch, rows, head],
                *(gmem.at[batch, head, rows] for gmem in self.per_query_gmem),
            )
            if self.bias_pipeline and self.bias_gmem:
                mask = dataclasses.replace(work.mask, head=head)
                self.bias_pipeline.produce(item, self.bias_gmem, mask, work.first_key, query_tile)

        return work.steps

    def _probs_and_score_gradients(
        self,
        tile: WorkTile,
        step: jax.Array,
        kv_smem: Sequence[SmemTile],
        apply_mask: ApplyMask | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns one step's P.T and dS.T, in 16 bits. P is computed while dP's matmul runs."""

        def compute(scores_acc: Ref, prob_grads_acc: Ref) -> tuple[jax.Array, jax.Array]:
            item = tile.steps_done + step
            k_smem, v_smem = (self.key_owner.rows_of(all_rows, item) for all_rows in kv_smem)
            q_smem, out_grad_smem, (delta_smem,), *lse_smem = self.q_pipeline.read(item)
            self.q_pipeline.wait(item)
            self.consumer.issue_matmul_transposed(scores_acc, k_smem, q_smem)
            self.consumer.issue_matmul_transposed(prob_grads_acc, v_smem, out_grad_smem)

            scores = warp_specialized.result(scores_acc, still_running=len(v_smem))
            scores, probs, prob_grads = wgmma_tiles.probabilities_under_matmul(
                self.problem,
                self.scale,
                scores,
                apply_mask,
                functools.partial(self._probabilities, item, lse_smem),
                prob_grads_acc,
            )
            delta = _load_per_column(delta_smem, scores)
            score_grads = gradients.score_gradients(probs, prob_grads, delta)
            if self.problem.soft_cap:
                score_grads *= soft_cap.slope(scores)
            return (
                warp_specialized.rounded(probs, self.problem.dtype),
                warp_specialized.rounded(score_grads, self.problem.dtype),
            )

        return warp_specialized.with_accumulators(compute, self.plan.tile_q, self.plan.tile_q)

    def _probabilities(
        self,
        item: jax.Array,
        lse_smem: Sequence[SmemTile],
        scores: jax.Array,
        apply_mask: ApplyMask | None,
    ) -> jax.Array:
        """Turns S.T, after any soft cap, into P.T."""
        scale = soft_cap.logit_scale(self.problem, self.scale)
        if self.bias_pipeline:
            scores = self.bias_pipeline.logits(item, self.key_owner, scores, scale)
        if apply_mask:
            scores = apply_mask(scores)
        logits = scores if self.bias_pipeline else scores * (scale * LOG2_E)
        lse = LogSumExp(*(_load_per_column(vector, scores) for (vector,) in lse_smem))
        probs = gradients.probabilities(logits, lse)
        if self.bias_pipeline:
            self.bias_pipeline.release(item)
        return probs

    def _locate(self, tile: WorkTile) -> KeyWork:
        problem, tiling, group = self.problem, self.plan.tiling, self.problem.group
        sizes = problem.batch, problem.kv_heads
        batch, kv_head = wgmma_bias.batch_and_head(tile.flat_head, *sizes, self.bias_gmem)
        first_key = tile.rank * self.plan.tile_kv
        mask = Mask.of(tiling, self.mask_tables, batch, kv_head * group)
        if problem.has_extra_masks:
            loop = mask.tile_loop(first_key)
            return KeyWork(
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
            return jnp.maximum(tiling.column_tiles - divide(query, self.plan.tile_q)[0], 0) * group

        last_key = first_key + (self.key_owner.index + 1) * WGMMA_M - 1
        sees_first_key = mask.band.start(first_key)
        in_first_unmasked_tile = mask.band.start(last_key) + self.plan.tile_q - 1
        steps, unmasked_steps = steps_from(sees_first_key), steps_from(in_first_unmasked_tile)
        return KeyWork(
            batch,
            kv_head,
            first_key,
            mask.with_band(has_partial_tile=False),  # Queries past the end are zeros.
            steps=steps,
            unmasked_steps=unmasked_steps if problem.causal else steps,
            nth_query_tile=lambda n: tiling.column_tiles - 1 - n,
        )

    def _query_tile(self, work: KeyWork, step: jax.Array) -> QueryTile:
        n, head_in_group = divide(step, self.problem.group)
        head = work.kv_head * self.problem.group + head_in_group
        return QueryTile(work.batch, head, work.nth_query_tile(n))

    def _kv_slices(self, k_gmem: Ref, v_gmem: Ref, work: KeyWork, keys: pl.Slice) -> list[Ref]:
        k_offset, v_offset = self.problem.kv_head_offsets
        return [
            k_gmem.at[work.batch, keys, k_offset + work.kv_head],
            v_gmem.at[work.batch, keys, v_offset + work.kv_head],
        ]

    def _gradient_slices(self, work: KeyWork, first_key: jax.Array) -> list[Ref]:
        """Returns where this consumer's dK and dV go."""
        k_gmem = gradients.destination(self.k_grad_gmem, self.packed_grad_gmem)
        v_gmem = gradients.destination(self.v_grad_gmem, self.packed_grad_gmem)
        return self._kv_slices(k_gmem, v_gmem, work, pl.ds(first_key, WGMMA_M))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DkDvBlock(KeyBlock):
    """One block of the kernel that computes only dK and dV."""

    grad_smem: Sequence[SmemTile]  # A buffer for each gradient that a consumer stores.

    def consume(self, tile: WorkTile) -> jax.Array:
        """Computes and stores this consumer's gradients of 64 keys."""
        work = self._locate(tile)
        self.kv_pipeline.wait(tile.tiles_done)
        if self.plan.one_gradient_each:
            lax.cond(
                self.consumer.index == 0,
                lambda: self._sum_and_store(tile, work, "k"),
                lambda: self._sum_and_store(tile, work, "v"),
            )
        else:
            self._sum_and_store(tile, work, "k", "v")
        return work.steps

    def _sum_and_store(self, tile: WorkTile, work: KeyWork, *names: str) -> None:
        """Computes and stores the gradients of "k", of "v", or of both."""
        problem = self.problem
        first_key = work.first_key + self.key_owner.index * WGMMA_M
        kv_smem = self.kv_pipeline.read(tile.tiles_done)

        def apply_mask(step: jax.Array, scores: jax.Array) -> jax.Array:
            _, head, query_tile = self._query_tile(work, step)
            return dataclasses.replace(work.mask, head=head).apply(scores, first_key, query_tile)

        def main_loop(*accumulators: Ref) -> list[jax.Array]:
            sums = dict(zip(names, accumulators, strict=True))

            def one_step(masked: bool, step: jax.Array) -> None:
                arguments = (
                    tile,
                    step,
                    kv_smem,
                    functools.partial(apply_mask, step) if masked else None,
                )
                q_smem, out_grad_smem, *_ = self.q_pipeline.read(tile.steps_done + step)
                if "k" in sums:
                    probs, score_grads = self._probs_and_score_gradients(*arguments)
                else:
                    probs = self._only_probs(*arguments)
                if "v" in sums:
                    wgmma_tiles.issue_matmul_add(sums["v"], probs, out_grad_smem)
                if "k" in sums:
                    wgmma_tiles.issue_matmul_add(sums["k"], score_grads, q_smem)
                plgpu.commit_smem()  # This fence orders our loads of `lse` and `delta` before TMA.
                plgpu.wgmma_wait(0)
                self.q_pipeline.release(tile.steps_done + step)

            pl.loop(jnp.int32(0), work.unmasked_steps)(functools.partial(one_step, False))
            if problem.causal or problem.has_extra_masks:
                # Only the compiler barrier in this call matters. It affects register allocation.
                prevent_hoisting(tile.rank, work.unmasked_steps)
                pl.loop(work.unmasked_steps, work.steps)(functools.partial(one_step, True))
            self.kv_pipeline.release(tile.tiles_done)
            totals = {name: warp_specialized.result(acc) for name, acc in sums.items()}
            return [total * self.scale if name == "k" else total for name, total in totals.items()]

        sizes = {"k": problem.head_size, "v": problem.value_size}
        grads = warp_specialized.with_accumulators(main_loop, *(sizes[name] for name in names))
        grads = [work.mask.zero_padded_keys(grad, first_key) for grad in grads]
        targets = dict(zip("kv", self._gradient_slices(work, first_key), strict=True))
        staging = [self.consumer.own_tile(tiles) for tiles in self.grad_smem]
        if problem.own_value_size:  # One `store` takes only values of one width.
            for name, grad, buffer in zip(names, grads, staging, strict=True):
                wgmma_tiles.store([grad], via=[buffer], to=[targets[name]])
        else:
            wgmma_tiles.store(grads, via=staging, to=[targets[name] for name in names])

    def _only_probs(
        self,
        tile: WorkTile,
        step: jax.Array,
        kv_smem: Sequence[SmemTile],
        apply_mask: ApplyMask | None,
    ) -> jax.Array:
        """Returns one step's P.T in 16 bits, which is all that dV needs."""

        def compute(scores_acc: Ref) -> jax.Array:
            item = tile.steps_done + step
            k_smem = self.key_owner.rows_of(kv_smem[0], item)
            q_smem, _, _, *lse_smem = self.q_pipeline.read(item)
            self.q_pipeline.wait(item)
            self.consumer.issue_matmul_transposed(scores_acc, k_smem, q_smem)
            scores = soft_cap.apply(self.problem, warp_specialized.result(scores_acc), self.scale)
            probs = self._probabilities(item, lse_smem, scores, apply_mask)
            return warp_specialized.rounded(probs, self.problem.dtype)

        return warp_specialized.with_accumulators(compute, self.plan.tile_q)


def _load_per_column(vector_smem: Ref, like: jax.Array) -> jax.Array:
    """Loads a value for each column of a tile, and broadcasts it down that column."""
    vector = plgpu.load(vector_smem, layout=registers.PER_COLUMN)
    return lax.broadcast_in_dim(vector, like.shape, [1])
