"""What the three kernels share: the launch, the pipeline of copies, and the scores' bias."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import launch as launch_module
from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import (
    decoding,
    gradients,
    masks,
    mma_sync_tiles,
    plain_tiles,
    registers,
)
from pallas_kernels.attention.masks import Mask, TileLoop, Tiling, part_of
from pallas_kernels.attention.mma_sync_plan import QUERY_STAGES, Plan
from pallas_kernels.attention.problem import Operands
from pallas_kernels.attention.registers import ROWS, broadcast_per_row
from pallas_kernels.attention.scheduler import TileScheduler
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp, Softmax
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID, varying_alike

# What the three kernels share: the launch, the pipeline of copies, and the scores' bias.


class Stream(NamedTuple):
    gmem: Ref  # One head's (positions, head size).
    smem: Ref  # Its stages.


@dataclasses.dataclass(frozen=True)
class Block:
    """One tile of rows of one stream of the scheduler. `operands.masks` are `MaskTables`."""

    tiling: Tiling
    scale: float
    tiles: Any  # The module that copies and multiplies.
    operands: Operands
    stream: jax.Array
    first_row: jax.Array

    def mask(self, batch: jax.Array, head: jax.Array) -> Mask:
        tables: Any = self.operands.masks
        return Mask.of(self.tiling, tables, batch, head)

    def keys_and_values(self, batch: jax.Array, kv_head: jax.Array, *gmems: Ref) -> list[Ref]:
        """One head of each of `gmems`, or by default of k and of v."""
        arrays = zip(gmems or self.operands[1:3], self.tiling.problem.kv_head_offsets, strict=True)
        return [gmem.at[batch, :, first + kv_head] for gmem, first in arrays]

    def keep(self, gmem: Ref, smem: Ref, mask: Mask) -> None:
        """Starts to copy the block's own rows. They land with the first tile of a `run`."""
        self.tiles.copy(gmem, smem, self.first_row, mask.band.rows)

    def run[T](
        self,
        mask: Mask,
        walk: TileLoop,
        phases: Sequence[Sequence[Stream]],
        step: Callable[[bool, jax.Array, Callable[[int], list[Ref]], T], T],
        carry: T,
    ) -> T:
        """Calls `step(masked, tile, acquire, carry)` for each tile of columns.

        A step acquires each phase's tiles in turn. That waits for them and, since every warp is
        then done with the phase before, starts the copy that takes that phase's place.
        """
        stages = phases[0][0].smem.shape[0]
        ahead = len(phases) * stages - 1

        def slots(index: jax.Array, phase: int) -> list[Ref]:
            return [stream.smem.at[divide(index, stages)[1]] for stream in phases[phase]]

        def issue(index: jax.Array, item: int) -> None:
            index, phase = index + item // len(phases), item % len(phases)

            @pl.when(index < walk.steps)
            def _() -> None:
                # Hidden from the compiler, which would keep a running address for each copy.
                first = (
                    registers.prevent_hoisting(walk.tile(index), index) * self.tiling.tile_columns
                )
                for stream, slot in zip(phases[phase], slots(index, phase), strict=True):
                    self.tiles.copy(stream.gmem, slot, first, mask.band.columns)

            self.tiles.commit()

        def advance(masked: bool, index: jax.Array, carry: T) -> T:
            def acquire(phase: int) -> list[Ref]:
                self.tiles.wait(ahead - 1)
                issue(index, phase + ahead)
                return slots(index, phase)

            return step(masked, walk.tile(index), acquire, carry)

        start = jnp.int32(0)
        for item in range(ahead):
            issue(start, item)
        if self.tiling.has_edges:
            carry = lax.fori_loop(start, walk.masked, functools.partial(advance, True), carry)
            start = walk.masked
        carry = lax.fori_loop(start, walk.steps, functools.partial(advance, False), carry)
        self.tiles.wait(
            0
        )  # The slots are free again, and a walk of no steps leaves no copy behind.
        return carry

    def logits(
        self, a: Ref, b: Ref, mask: Mask, masked: bool, tile: jax.Array
    ) -> tuple[jax.Array, float | None]:
        """A tile's scores and their scale, as `Softmax.update` takes them."""
        scores = self.tiles.scores(a, b, self.tiling.problem.mma_head_size)
        factor: float | None = self.scale * LOG2_E
        if self.operands.bias is not None:
            scores, factor = scores * self.scale + self._bias(mask, tile, scores.shape), None
        return mask.apply(scores, self.first_row, tile) if masked else scores, factor

    def weights(self, scores: jax.Array, factor: float | None, lse: LogSumExp) -> jax.Array:
        """The forward pass's softmax again."""
        if factor is not None:
            return jnp.exp2(scores * factor - lse.log2)
        # Keys past the end have no bias, and under a huge one their weights would overflow.
        return jnp.exp2(jnp.minimum(scores - lse.shift, 0) * LOG2_E - lse.log2)

    def _bias(self, mask: Mask, tile: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        by_row, by_column, bias = (
            None if ref is None else part_of(ref, mask.batch, mask.head)
            for ref in self.operands.bias
        )
        corner = self.first_row, tile * shape[1]
        for axis, vector in enumerate((by_row, by_column)):
            if vector is not None:
                return registers.load_broadcast(axis, vector, corner[axis], shape)
        assert bias is not None
        window = bias.at[pl.ds(corner[0], shape[0]), pl.ds(corner[1], shape[1])]
        return plgpu.load(window, layout=registers.LAYOUT, optimized=False).astype(jnp.float32)


def run(
    name: str,
    body: Callable[..., None],
    *others: Any,
    card: Card,
    tiling: Tiling,
    scale: float,
    operands: Operands,
    heads: int,
    outputs: Sequence[Any],
    scratch: Sequence[Any],
) -> Sequence[Any]:
    """Runs `body(block, *others, *outputs, *scratch)`, with refs, in one block for each tile."""
    order = TileScheduler(
        card=card,
        heads=heads,
        steps_by_rank=tiling.steps_by_rank,
        head_bytes=tiling.problem.kv_bytes_per_head,
    )

    def kernel(operands: Operands, *refs: Any) -> None:
        stream, rank = order.locate(lax.axis_index(GRID))
        module = mma_sync_tiles if card.arch.inline_ptx else plain_tiles
        body(Block(tiling, scale, module, operands, stream, tiling.first_row(rank)), *refs)

    tables: Any = masks.tables(tiling, operands.masks)
    return launch_module.launch(
        kernel,
        operands._replace(bias=_tiled_bias(tiling, operands.bias), masks=tables),
        *others,
        card=card,
        name=name,
        out_type=list(outputs),
        clusters=order.tiles,
        scratch=scratch,
        approx_math=True,
        unsafe_no_auto_barriers=True,  # Only the pipeline touches shared memory.
        reduction_scratch_bytes=0,
    )


class _Bias(NamedTuple):
    """One of these is set. A bias that is the same along an axis stays a vector."""

    by_row: Any = None
    by_column: Any = None
    matrix: Any = None


def _tiled_bias(tiling: Tiling, bias: jax.Array | None) -> _Bias | None:
    if bias is None:
        return None
    bias, (rows, columns) = bias.mT if tiling.transposed else bias, tiling.padded_shape
    if 1 not in bias.shape[2:]:
        return _Bias(matrix=masks.padded(bias, (rows, columns)))
    bias = bias.astype(jnp.float32)
    if bias.shape[2] > 1:
        return _Bias(by_row=masks.padded(bias, (rows, 1))[..., 0])
    bias = jnp.broadcast_to(bias, (*bias.shape[:3], tiling.shape[1]))
    return _Bias(by_column=masks.padded(bias, (1, columns))[:, :, 0])


# The forward kernel, after FlashAttention-2. Keys and values load under each other's matmul.


def launch(plan: Plan, scale: float, with_lse: bool, operands: Operands) -> Sequence[Any]:
    """The output and, if asked, the log-sum-exp. Their batch axis is `splits` times as long."""
    problem, tiling = plan.problem, plan.tiling
    batch, heads, rows = problem.batch * plan.splits, problem.folded_heads, tiling.shape[0]
    axes = (heads, rows) if problem.decoding else (rows, heads)
    out_dtype = "float32" if plan.splits > 1 else problem.dtype
    lse = jax.ShapeDtypeStruct((batch, heads, tiling.padded_shape[0]), jnp.float32)
    buffer = functools.partial(mma_sync_tiles.buffer, problem.dtype, problem.head_size)
    return run(
        "pallas_attention_mma_decode" if problem.decoding else "pallas_attention_mma",
        functools.partial(_kernel, plan),
        card=plan.card,
        tiling=tiling,
        scale=scale,
        operands=operands,
        heads=batch * heads,
        outputs=[
            jax.ShapeDtypeStruct((batch, *axes, problem.head_size), out_dtype),
            LogSumExp(lse, lse if problem.biased else None) if with_lse else None,
        ],
        scratch=[buffer(plan.tile_q), *[buffer(plan.tile_kv, plan.stages)] * 2],
    )


def _kernel(
    plan: Plan, block: Block, out_gmem: Ref, lse_gmems: Any, q_smem: Ref, *stages: Ref
) -> None:
    problem = plan.problem
    sequence, split = divide(block.stream, plan.splits)
    batch, head = divide(sequence, problem.folded_heads)
    kv_head = divide(head, problem.folded_heads // problem.kv_heads)[0]
    mask = block.mask(batch, head)

    def rows_of(gmem: Ref, batch: jax.Array) -> Ref:
        return gmem.at[batch, head] if problem.decoding else gmem.at[batch, :, head]

    def step(masked: bool, tile: jax.Array, acquire: Callable[[int], list[Ref]], carry: Any) -> Any:
        softmax, out = carry
        logits = block.logits(q_smem, acquire(0)[0], mask, masked, tile)
        softmax, weights, shrink = softmax.update(*logits)
        # Rounded before the next copies need registers for their addresses.
        weights = lax.optimization_barrier(weights.astype(problem.dtype))
        (v_smem,) = acquire(1)
        return softmax, block.tiles.accumulate(
            out * broadcast_per_row(shrink, out), weights, v_smem
        )

    block.keep(rows_of(block.operands.q, batch), q_smem, mask)
    walk = mask.walk(block.first_row)
    softmax, out = block.run(
        mask,
        walk.part(split, plan.splits) if plan.splits > 1 else walk,
        [[stream] for stream in map(Stream, block.keys_and_values(batch, kv_head), stages)],
        step,
        (Softmax.empty(plan.tile_q), registers.zeros(plan.tile_q, problem.mma_head_size)),
    )
    inverse, lse = softmax.finish(mask.counted_queries(block.first_row), problem.biased)
    part = batch * plan.splits + split
    block.tiles.store(
        rows_of(out_gmem, part), out * broadcast_per_row(inverse, out), block.first_row
    )
    for gmem, vector in zip(lse_gmems or (), lse, strict=False):
        if gmem is not None:
            gmem[part, head, pl.ds(block.first_row, plan.tile_q)] = vector


# The backward kernels. One keeps queries and one keeps keys, so no two blocks add to one sum.


type Acquire = Callable[[int], list[Ref]]

LARGEST_FOR_BOTH = 128  # A larger head's two gradients do not fit in registers together.


def query_gradient(
    plan: Plan, scale: float, operands: Operands, saved: Any, packed: Ref | None, of_scores: bool
) -> Sequence[Any]:
    """`saved` are lse, delta and out_grad. Returns q's gradient, unless it goes to `packed`.

    If asked, it also returns the logits' gradient, in whole tiles.
    """
    problem, tiling = plan.problem, plan.query_gradient_tiling
    buffer = functools.partial(mma_sync_tiles.buffer, problem.dtype, problem.head_size)
    scores = jax.ShapeDtypeStruct((problem.batch, problem.heads, *tiling.padded_shape), jnp.float32)
    return run(
        "pallas_attention_mma_dq",
        _query_kernel,
        saved,
        packed,
        card=plan.card,
        tiling=tiling,
        scale=scale,
        operands=operands,
        heads=problem.batch * problem.heads,
        outputs=[None if problem.packed else _like(operands.q), scores if of_scores else None],
        scratch=[[buffer(ROWS)] * 2, buffer(tiling.tile_columns, 2)],
    )


def _query_kernel(
    block: Block,
    saved: Any,
    packed: Ref,
    q_grad_gmem: Ref,
    scores_gmem: Ref,
    kept: Any,
    slots: Ref,
) -> None:
    problem, first_row = block.tiling.problem, block.first_row
    batch, head = divide(block.stream, problem.heads)
    mask, shape = block.mask(batch, head), (ROWS, block.tiling.tile_columns)
    (q_smem, out_grad_smem), (*vectors, out_grad_gmem) = kept, saved
    block.keep(block.operands.q.at[batch, :, head], q_smem, mask)
    block.keep(out_grad_gmem.at[batch, :, head], out_grad_smem, mask)
    lse, delta = jax.tree.map(
        lambda gmem: registers.load_broadcast(0, gmem.at[batch, head], first_row, shape), vectors
    )

    def store_score_grads(tile: jax.Array, grads: jax.Array) -> None:
        window = pl.ds(first_row, ROWS), pl.ds(tile * shape[1], shape[1])
        mosaic.store_with_conflicts(scores_gmem.at[batch, head, *window], grads)

    def step(masked: bool, tile: jax.Array, acquire: Acquire, carry: Any) -> Any:
        q_grad, sums = carry
        weight_grads = block.tiles.scores(out_grad_smem, *acquire(0), problem.mma_head_size)
        (k_smem,) = acquire(1)
        weights = block.weights(*block.logits(q_smem, k_smem, mask, masked, tile), lse)
        grads = weights * (weight_grads - delta)
        if scores_gmem is not None:
            store_score_grads(tile, grads)
        grads = grads.astype(problem.dtype)
        return block.tiles.accumulate(q_grad, grads, k_smem), gradients.add(sums, grads)

    k_gmem, v_gmem = block.keys_and_values(batch, divide(head, problem.group)[0])
    phases = [[Stream(v_gmem, slots.at[0:1])], [Stream(k_gmem, slots.at[1:2])]]
    walk, start = mask.walk(first_row), registers.zeros(ROWS, problem.mma_head_size)
    q_grad, sums = block.run(mask, walk, phases, step, (start, gradients.empty()))
    again = gradients.second_walk(block.tiling, walk)
    correction = gradients.Correction.of(sums, block.tiling, again)

    def correct(masked: bool, tile: jax.Array, acquire: Acquire, q_grad: jax.Array) -> jax.Array:
        (k_smem,) = acquire(0)
        if masked or problem.biased:
            weights = block.weights(*block.logits(q_smem, k_smem, mask, masked, tile), lse)
            grads = correction.weighted(weights)
        else:
            grads = correction.even(shape[1])
        return block.tiles.accumulate(q_grad, grads, k_smem)

    q_grad = block.run(
        mask, again, [[Stream(k_gmem, slots)]], correct, correction.into_units(q_grad)
    )
    gmem = packed if problem.packed else q_grad_gmem
    block.tiles.store(
        gmem.at[batch, :, head], correction.from_units(q_grad, block.scale), first_row
    )
    if scores_gmem is not None:

        @pl.loop(walk.steps, jnp.int32(block.tiling.tiles[1]))
        def _(step: jax.Array) -> None:
            store_score_grads(mask.skipped(first_row, step), registers.zeros(*shape))


def key_gradients(
    plan: Plan, scale: float, operands: Operands, saved: Any, packed: Ref | None
) -> list[Any]:
    """The gradients of k and of v, unless they go to `packed`."""
    problem, tiling = plan.problem, plan.key_gradient_tiling
    buffer = functools.partial(mma_sync_tiles.buffer, problem.dtype, problem.head_size)

    def launch(names: str) -> Sequence[Any]:
        (grads,) = run(
            f"pallas_attention_mma_d{names}",
            functools.partial(_key_kernel, names),
            saved,
            packed,
            card=plan.card,
            tiling=tiling,
            scale=scale,
            operands=operands,
            heads=problem.batch * problem.kv_heads,
            outputs=[[] if problem.packed else [_like(operands.k)] * len(names)],
            scratch=[[buffer(ROWS)] * 2, [buffer(tiling.tile_columns, QUERY_STAGES)] * 2],
        )
        return grads

    launches = ["kv"] if problem.head_size <= LARGEST_FOR_BOTH else ["k", "v"]
    return [grad for names in launches for grad in launch(names)]


def _key_kernel(
    names: str, block: Block, saved: Any, packed: Ref, grad_gmems: Any, kept: Any, stages: Any
) -> None:
    """Works on transposed scores, and sums over the query heads that share its keys."""
    problem, first_key = block.tiling.problem, block.first_row
    batch, kv_head = divide(block.stream, problem.kv_heads)
    (k_smem, v_smem), (lse_gmems, delta_gmem, out_grad_gmem) = kept, saved
    shape, first_head = (ROWS, block.tiling.tile_columns), kv_head * problem.group
    first_mask = block.mask(batch, first_head)
    for gmem, smem in zip(block.keys_and_values(batch, kv_head), kept, strict=True):
        block.keep(gmem, smem, first_mask)

    def one_head(head: jax.Array, grads: dict[str, jax.Array]) -> dict[str, jax.Array]:
        mask = block.mask(batch, head)

        def step(masked: bool, tile: jax.Array, acquire: Acquire, grads: Any) -> Any:
            def per_query(gmem: Ref) -> jax.Array:
                return registers.load_broadcast(1, gmem.at[batch, head], tile * shape[1], shape)

            (q_smem, out_grad_smem), grads = acquire(0), dict(grads)
            logits = block.logits(k_smem, q_smem, mask, masked, tile)
            weights = block.weights(*logits, jax.tree.map(per_query, lse_gmems))
            if "v" in grads:
                grads["v"] = block.tiles.accumulate(grads["v"], weights, out_grad_smem)
            if "k" in grads:
                weight_grads = block.tiles.scores(v_smem, out_grad_smem, problem.mma_head_size)
                score_grads = weights * (weight_grads - per_query(delta_gmem))
                grads["k"] = block.tiles.accumulate(grads["k"], score_grads, q_smem)
            return grads

        gmems = (gmem.at[batch, :, head] for gmem in (block.operands.q, out_grad_gmem))
        return block.run(mask, mask.walk(first_key), [[*map(Stream, gmems, stages)]], step, grads)

    grads = {name: registers.zeros(ROWS, problem.mma_head_size) for name in names}
    if problem.group == 1:
        grads = one_head(first_head, grads)
    else:
        grads = lax.fori_loop(first_head, first_head + problem.group, one_head, grads)
    for index, name in enumerate(names):
        grad = grads[name] * block.scale if name == "k" else grads[name]
        gmem = packed if problem.packed else grad_gmems[index]
        window = block.keys_and_values(batch, kv_head, gmem, gmem)["kv".index(name)]
        block.tiles.store(window, first_mask.without_padding(grad, first_key), first_key)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


# Carries out a plan: the kernels, and XLA's work around them.


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(plan: Plan, scale: float, with_lse: bool, operands: Operands) -> tuple[jax.Array, Any]:
    kernel = functools.partial(launch, plan, scale)
    return decoding.attend(kernel, plan.problem, plan.splits, with_lse, operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def differentiate(
    plan: Plan,
    scale: float,
    wants_bias_grad: bool,
    operands: Operands,
    out: Any,
    lse: Any,
    out_grad: Any,
) -> tuple[Any, Any]:
    """The gradients of q, k and v, or of the packed array, and if asked that of the bias."""
    problem, saved = plan.problem, (lse, gradients.delta(out, out_grad), out_grad)

    def kernels(operands: Operands, saved: Any) -> tuple[Any, Any]:
        packed = gradients.packed_ref(problem, operands.q)
        q_grad, score_grads = query_gradient(plan, scale, operands, saved, packed, wants_bias_grad)
        others = key_gradients(plan, scale, operands, saved, packed)
        return [jax.freeze(packed)] if problem.packed else [q_grad, *others], score_grads

    run: Any = jax.custom_batching.sequential_vmap(kernels) if problem.packed else kernels
    grads, score_grads = varying_alike(run(operands, saved), like=out)
    if not wants_bias_grad:
        return grads, None
    bias, score_grads = operands.bias, score_grads[:, :, : problem.queries, : problem.keys]
    shared = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return grads, score_grads.sum(axis=shared, keepdims=True).astype(bias.dtype)
