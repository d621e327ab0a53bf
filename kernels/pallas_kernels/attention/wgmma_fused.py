"""Hopper's kernel for all three gradients. It takes no option but `is_causal` and the scale.

It is the kernel of `wgmma_dkdv.py` with one more matmul in each step, which gives its keys' part of
dQ. TMA adds that part to a float32 array in global memory, and counters there make the blocks do so
in a fixed order. Beside its work on dK and dV, in each step a consumer:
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

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers, wgmma_tiles
from pallas_kernels.attention.problem import Operands, Problem
from pallas_kernels.attention.registers import prevent_hoisting
from pallas_kernels.attention.scheduler import WorkTile
from pallas_kernels.attention.softmax import LogSumExp
from pallas_kernels.attention.wgmma_backward_plan import (
    CONSUMERS,
    KeyPlan,
)
from pallas_kernels.attention.wgmma_dkdv import KeyBlock, KeyWork, QueryTile, launch_key_blocks
from pallas_kernels.attention.wgmma_tiles import Consumer, SmemTile
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M

TILE_KV = CONSUMERS * WGMMA_M
# One consumer may write its next dS while the other still reads this one.
SCORE_GRAD_SLOTS = 2


def launch(
    plan: KeyPlan,
    scale: float,
    operands: Operands,
    lse: LogSumExp,
    delta: jax.Array,
    out_grad: jax.Array,
    packed_grad: jax.Ref | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the sums for dQ, and dK and dV as `wgmma_dkdv.launch` does.

    The sums are (batch, heads, padded queries, head size) in float32, and lack the scale.
    """
    problem, tile_q = plan.problem, plan.tile_q
    query_tiles = math.ceil(problem.queries / tile_q)
    counters = jnp.zeros((problem.batch, problem.heads, query_tiles, CONSUMERS), jnp.int32)
    sums_shape = problem.batch, problem.heads, query_tiles * tile_q, problem.head_size
    results = launch_key_blocks(
        "pallas_attention_backward",
        functools.partial(_FusedBlock, plan=plan, scale=scale),
        plan,
        operands,
        lse,
        delta,
        out_grad,
        inputs={
            "key_means_gmem": _key_means(problem, operands.k),
            "packed_grad_gmem": packed_grad,
            "counters_gmem": jax.new_ref(counters),
        },
        outputs={"q_sums_gmem": jax.ShapeDtypeStruct(sums_shape, jnp.float32)},
        scratch={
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
class _FusedBlock(KeyBlock):
    """One block of the kernel."""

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

        def apply_mask(step: jax.Array, scores: jax.Array) -> jax.Array:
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
                    tile, step, kv_smem, functools.partial(apply_mask, step) if masked else None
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

    def _centre_keys(self, tile: WorkTile, work: KeyWork, k_smem: SmemTile) -> None:
        """Copies this consumer's keys less their mean. The first step's barrier publishes them."""
        consumer, _ = self._recompute_indices(tile, jnp.int32(0))
        source, target = consumer.rows_of([*k_smem, self.centred_k_smem.at[0]])
        mean_gmem = self.key_means_gmem.at[work.batch, work.kv_head]
        mean = plgpu.load(mean_gmem, layout=registers.PER_COLUMN, optimized=False)
        keys = wgmma_tiles.load_as_float32([source])
        centred = keys - lax.broadcast_in_dim(mean, keys.shape, [1])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last tile's dV left from `target`.
        mosaic.store(target, warp_specialized.rounded(centred, target.dtype))
        plgpu.commit_smem()  # A tile that no query sees releases the keys with no other fence.

    def _share_score_gradients(self, tile: WorkTile, step: jax.Array, grads: jax.Array) -> None:
        consumer, _ = self._recompute_indices(tile, step)
        item = tile.steps_done + step
        slot = self.score_grads_smem.at[item & (SCORE_GRAD_SLOTS - 1)]
        (own_rows,) = consumer.rows_of([slot], item)
        mosaic.store(own_rows, grads)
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
        row, column = (half, zero) if self.plan.tile_q > WGMMA_M else (zero, half)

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
        mosaic.store(part_smem, warp_specialized.with_accumulators(multiply, WGMMA_M))
        mosaic.fence(consumer.arch, "fence.proxy.async.global;")
        plgpu.commit_smem()
        rows = pl.ds(queries.tile * self.plan.tile_q + row, WGMMA_M)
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

    def _counter(self, consumer: Consumer, queries: QueryTile) -> Ref:
        """Returns the count of key tiles that have added to this consumer's half of the sums."""
        return self.counters_gmem.at[*queries, pl.ds(consumer.index, 1)]

    def _recompute_indices(self, tile: WorkTile, step: jax.Array) -> tuple[Consumer, QueryTile]:
        """Computes a step's indices where they are used, as no registers are free to keep them."""
        work = self._locate(tile._replace(flat_head=prevent_hoisting(tile.flat_head, step)))
        consumer = Consumer(prevent_hoisting(self.consumer.index, step), self.consumer.arch)
        return consumer, self._query_tile(work, step)
