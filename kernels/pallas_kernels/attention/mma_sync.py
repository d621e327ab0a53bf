"""Attention on `mma.sync`, for every card from Ampere on, with the schedule of FlashAttention-2.

These kernels also take the head sizes that Hopper's `wgmma` kernels do not. They are Pallas
kernels, but the instructions of their main loops are inline PTX: the `cp.async` copies, the
`ldmatrix` loads and the `mma.sync` matmuls, all in `_PtxTiles`. The softmax, the masks and the
loops themselves are ordinary Pallas code, on the same registers.

Warps. There is one block for each tile of rows, and it has four warps, which all do the same work.
Each warp owns 16 of every 64 rows, so the softmax needs no exchange between warps.

Forward. A block keeps `tile_q` rows of Q in shared memory, and loops over tiles of keys:

    wait for K[i], start the next copy      S = Q @ K[i].T, P = softmax(S)
    wait for V[i], start the next copy      O = rescale * O + P @ V[i]

Pipeline. K and V each have `stages` buffers. Each tile is one `cp.async` group, and the groups go
in the order K[0], V[0], K[1], V[1]. A wait is `cp.async.wait_group` and then a barrier for the
block. Past that barrier every warp is done with the tile before, so the next copy can overwrite it.
Even with one stage, V thus loads under the matmul with K, and the next K under the matmul with V.

Masks. Key tiles that no query of the block sees are never loaded. The tiles that a mask's edge
crosses come first, in a loop of their own, so the loop over the others holds no masking code.

Backward. Two kernels use the same pipeline, and both recompute P from the saved log-sum-exp. One
keeps 64 rows of Q and dO, streams K and V, and sums dQ. The other keeps 64 rows of K and V, streams
Q and dO, and sums dK and dV. No two blocks add to the same sum. `gradients.py` has the formulas.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import launch
from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import bias as biases
from pallas_kernels.attention import decoding, gradients, masks, registers, soft_cap
from pallas_kernels.attention.bias import Bias
from pallas_kernels.attention.gradients import Gradients, KeyMeanCorrection, RowSums
from pallas_kernels.attention.masks import Mask, MaskTables, TileLoop, Tiling
from pallas_kernels.attention.mma_sync_plan import (
    BUFFER_COLUMNS,
    QUERY_STAGES,
    THREADS,
    Plan,
)
from pallas_kernels.attention.problem import Operands, Problem
from pallas_kernels.attention.registers import STRIP_COLUMNS, WARPGROUP_ROWS, broadcast_per_row
from pallas_kernels.attention.scheduler import TileScheduler
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp, Softmax, load_row_sinks, load_sink
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID, varying_alike
from pallas_kernels.thread import instructions, tiles
from pallas_kernels.thread.registers import (
    Accumulator,
    Fragments,
    GlobalArray,
    Register,
    constant,
    per_thread,
    thread,
)

MMA_M, MMA_N, MMA_K = 16, 8, 16  # The shape of one `mma.sync` on 16-bit values.

# A step's way to its tiles. It waits for the step's Nth group of copies, and returns their buffers.
type WaitForGroup = Callable[[int], list[Ref]]


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(
    plan: Plan, scale: float, with_lse: bool, operands: Operands
) -> tuple[jax.Array, LogSumExp | None]:
    """Returns the output and, if `with_lse`, each query's log-sum-exp for the backward pass."""
    kernel = functools.partial(_launch_forward, plan, scale)
    return decoding.run_forward(kernel, plan.problem, plan.splits, with_lse, operands)


def _launch_forward(
    plan: Plan, scale: float, with_lse: bool, operands: Operands
) -> tuple[jax.Array, LogSumExp | None]:
    """Runs the forward kernel. In its results, each split has its own entry in the batch axis."""
    problem, tiling = plan.problem, plan.tiling
    batch, heads, rows = problem.batch * plan.splits, problem.folded_heads, tiling.shape[0]
    middle_axes = (heads, rows) if problem.decoding else (rows, heads)
    out_dtype = "float32" if plan.splits > 1 else problem.dtype
    lse = jax.ShapeDtypeStruct((batch, heads, tiling.padded_shape[0]), jnp.float32)
    results = _launch(
        "pallas_attention_mma_decode" if problem.decoding else "pallas_attention_mma",
        functools.partial(_forward_kernel, plan),
        plan=plan,
        tiling=tiling,
        scale=scale,
        operands=operands,
        heads=batch * heads,
        inputs={"sinks_gmem": operands.sinks},
        outputs={
            "out_gmem": jax.ShapeDtypeStruct((batch, *middle_axes, problem.value_size), out_dtype),
            "lse_gmem": lse if with_lse else None,
            "lse_shift_gmem": lse if with_lse and problem.biased else None,
        },
        scratch={
            "q_smem": _buffer(problem, problem.head_size, plan.tile_q),
            "k_stages": _buffer(problem, problem.head_size, plan.tile_kv, plan.stages),
            "v_stages": _buffer(problem, problem.value_size, plan.tile_kv, plan.stages),
        },
    )
    saved = LogSumExp(results["lse_gmem"], results["lse_shift_gmem"]) if with_lse else None
    return results["out_gmem"], saved


def _forward_kernel(
    plan: Plan,
    block: _Block,
    *,
    sinks_gmem: Ref | None,
    out_gmem: Ref,
    lse_gmem: Ref | None,
    lse_shift_gmem: Ref | None,
    q_smem: Ref,
    k_stages: Ref,
    v_stages: Ref,
) -> None:
    problem = plan.problem
    batch_and_head, split = divide(block.flat_head, plan.splits)  # `divide` is `divmod`.
    batch, head = divide(batch_and_head, problem.folded_heads)
    kv_head = divide(head, problem.folded_heads // problem.kv_heads)[0]
    mask = block.mask(batch, head)

    def own_head(gmem: Ref, batch: jax.Array) -> Ref:
        return gmem.at[batch, head] if problem.decoding else gmem.at[batch, :, head]

    def step(
        masked: bool, tile: jax.Array, wait_for: WaitForGroup, state: tuple[Softmax, jax.Array]
    ) -> tuple[Softmax, jax.Array]:
        softmax, out = state
        (k_smem,) = wait_for(0)
        scores, scale = block.bias_and_mask(block.scores(q_smem, k_smem), mask, masked, tile)
        softmax, probs, rescale = softmax.update(scores, scale)
        # Round P now, before the next copies need registers for their addresses.
        probs = lax.optimization_barrier(probs.astype(problem.dtype))
        (v_smem,) = wait_for(1)
        return softmax, block.tiles.matmul_add(out * broadcast_per_row(rescale, out), probs, v_smem)

    block.copy_own_rows(own_head(block.q_gmem, batch), q_smem, mask)
    loop = mask.tile_loop(block.first_row)
    if plan.splits > 1:
        loop = loop.split(split, plan.splits)
    k_gmem, v_gmem = block.keys_and_values(batch, kv_head)
    groups = [[_Stream(k_gmem, k_stages)], [_Stream(v_gmem, v_stages)]]
    start = Softmax.empty(plan.tile_q), registers.zeros(plan.tile_q, problem.mma_value_size)
    softmax, out = block.pipelined_loop(mask, loop, groups, step, start)

    sinks = load_row_sinks(
        sinks_gmem,
        batch,
        head,
        split,
        first_row=block.first_row,
        rows=plan.tile_q,
        rows_per_query=problem.rows_per_query,
    )
    inverse_sum, lse = softmax.finish(mask.real_queries(block.first_row), problem.biased, sinks)
    out_batch = batch * plan.splits + split
    out *= broadcast_per_row(inverse_sum, out)
    block.tiles.store(own_head(out_gmem, out_batch), out, block.first_row)
    rows = pl.ds(block.first_row, plan.tile_q)
    if lse_gmem is not None:
        lse_gmem[out_batch, head, rows] = lse.log2
    if lse_shift_gmem is not None and lse.shift is not None:
        lse_shift_gmem[out_batch, head, rows] = lse.shift


# What all three kernels share: the pipeline, the scores and the launch.


class _Stream(NamedTuple):
    """An array that passes through shared memory one tile at a time."""

    gmem: Ref  # One head, as (positions, head size).
    stages: Ref


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Block:
    """One block's tile of rows, and the operands that every kernel reads."""

    tiling: Tiling
    scale: float
    tiles: _PtxTiles | _InterpretedTiles
    flat_head: jax.Array  # One index over the batch, the heads and any splits of the keys.
    first_row: jax.Array
    q_gmem: Ref
    k_gmem: Ref
    v_gmem: Ref
    bias: Bias[Ref] | None
    mask_tables: MaskTables[Ref]

    def mask(self, batch: jax.Array, head: jax.Array) -> Mask:
        return Mask.of(self.tiling, self.mask_tables, batch, head)

    def keys_and_values(self, batch: jax.Array, kv_head: jax.Array) -> tuple[Ref, Ref]:
        return self.kv_heads(self.k_gmem, self.v_gmem, batch, kv_head)

    def kv_heads(
        self, k_gmem: Ref, v_gmem: Ref, batch: jax.Array, kv_head: jax.Array
    ) -> tuple[Ref, Ref]:
        """Returns one head of each of two arrays that are laid out like k and v."""
        k_offset, v_offset = self.tiling.problem.kv_head_offsets
        return k_gmem.at[batch, :, k_offset + kv_head], v_gmem.at[batch, :, v_offset + kv_head]

    def copy_own_rows(self, gmem: Ref, smem: Ref, mask: Mask) -> None:
        """Starts to copy the block's rows. They join the first group of the next pipelined loop."""
        self.tiles.start_copy(gmem, smem, self.first_row, mask.band.rows)

    def pipelined_loop[T](
        self,
        mask: Mask,
        loop: TileLoop,
        groups: Sequence[Sequence[_Stream]],
        body: Callable[[bool, jax.Array, WaitForGroup, T], T],
        carry: T,
    ) -> T:
        """Calls `body(masked, tile, wait_for, carry)` for each tile of columns.

        In each step, the streams of each of the `groups` load as one `cp.async` group. The body
        must call `wait_for(0)`, `wait_for(1)` and so on, in order. Each call shows that the block
        is done with the group before, and so starts the copies that take that group's buffers.
        """
        stages = groups[0][0].stages.shape[0]
        in_flight = len(groups) * stages - 1

        def buffers(step: jax.Array, group: int) -> list[Ref]:
            return [stream.stages.at[divide(step, stages)[1]] for stream in groups[group]]

        def start_group(step: jax.Array, groups_ahead: int) -> None:
            """Starts the group that comes this many after the first group of `step`."""
            step, group = step + groups_ahead // len(groups), groups_ahead % len(groups)

            @pl.when(step < loop.steps)
            def _() -> None:
                # The compiler would otherwise keep a running address in registers for each copy.
                tile = registers.prevent_hoisting(loop.tile_at(step), step)
                first_column = tile * self.tiling.tile_columns
                for stream, buffer in zip(groups[group], buffers(step, group), strict=True):
                    self.tiles.start_copy(stream.gmem, buffer, first_column, mask.band.columns)

            self.tiles.commit_copies()  # A group past the end is empty, but must still be counted.

        def one_step(masked: bool, step: jax.Array, carry: T) -> T:
            def wait_for(group: int) -> list[Ref]:
                self.tiles.wait_for_copies(pending=in_flight - 1)
                start_group(step, group + in_flight)
                return buffers(step, group)

            return body(masked, loop.tile_at(step), wait_for, carry)

        first_step = jnp.int32(0)
        for groups_ahead in range(in_flight):
            start_group(first_step, groups_ahead)
        carry = loop.run(self.tiling, one_step, carry)
        # After this the buffers are free, and even a loop of no steps leaves no copy running.
        self.tiles.wait_for_copies(pending=0)
        return carry

    def scores(self, rows: Ref, columns: Ref) -> jax.Array:
        """Returns a tile of S, after any soft cap."""
        problem = self.tiling.problem
        scores = self.tiles.matmul_transposed(rows, columns, problem.mma_head_size)
        return soft_cap.apply(problem, scores, self.scale)

    def bias_and_mask(
        self, scores: jax.Array, mask: Mask, masked: bool, tile: jax.Array
    ) -> tuple[jax.Array, float | None]:
        """Returns the biased and masked scores, and the factor that makes them logits in base 2.

        With a bias, the scores have been scaled already, and the factor is None.
        """
        scale = soft_cap.logit_scale(self.tiling.problem, self.scale)
        if self.bias is not None:
            scores = scores * scale + self._load_bias(self.bias, mask, tile, scores.shape)
        if masked:
            scores = mask.apply(scores, self.first_row, tile)
        return scores, scale * LOG2_E if self.bias is None else None

    def _load_bias(
        self, bias: Bias[Ref], mask: Mask, tile: jax.Array, shape: tuple[int, ...]
    ) -> jax.Array:
        gmem = masks.broadcast_at(bias.values, mask.batch, mask.head)
        corner = self.first_row, tile * shape[1]
        if bias.vector_axis is not None:
            return registers.load_broadcast(bias.vector_axis, gmem, corner[bias.vector_axis], shape)
        window = gmem.at[pl.ds(corner[0], shape[0]), pl.ds(corner[1], shape[1])]
        return plgpu.load(window, layout=registers.LAYOUT, optimized=False).astype(jnp.float32)


def _launch(
    name: str,
    kernel: Callable[..., None],
    *,
    plan: Plan,
    tiling: Tiling,
    scale: float,
    operands: Operands,
    heads: int,
    inputs: Mapping[str, jax.Array | jax.Ref | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct | None],
    scratch: Mapping[str, pl.MemoryRef],
) -> dict[str, Any]:
    """Runs `kernel(block, **refs)` for each tile of rows of `heads` heads.

    The refs are those of `inputs`, `outputs` and `scratch`. It returns the outputs by name.
    """
    scheduler = TileScheduler(
        card=plan.card,
        heads=heads,
        steps_by_rank=tiling.steps_by_rank,
        head_bytes=tiling.problem.kv_bytes_per_head,
    )
    block_inputs = {
        "q_gmem": operands.q,
        "k_gmem": operands.k,
        "v_gmem": operands.v,
        "bias": None if operands.bias is None else biases.in_whole_tiles(tiling, operands.bias),
        "mask_tables": masks.make_tables(tiling, operands.masks),
    }

    def body(*positional: Any) -> None:
        refs = dict(zip([*block_inputs, *inputs, *outputs, *scratch], positional, strict=True))
        flat_head, rank = scheduler.locate(lax.axis_index(GRID))
        block = _Block(
            tiling=tiling,
            scale=scale,
            tiles=_PtxTiles() if plan.card.arch.inline_ptx else _InterpretedTiles(),
            flat_head=flat_head,
            first_row=tiling.first_row(rank),
            **{name: refs.pop(name) for name in block_inputs},
        )
        kernel(block, **refs)

    results = launch.launch(
        body,
        *block_inputs.values(),
        *inputs.values(),
        card=plan.card,
        name=name,
        out_type=list(outputs.values()),
        clusters=scheduler.tiles,
        scratch=list(scratch.values()),
        approx_math=True,
        unsafe_no_auto_barriers=True,  # Only the pipeline touches shared memory.
        reduction_scratch_bytes=0,
    )
    return dict(zip(outputs, results, strict=True))


def _buffer(problem: Problem, head_size: int, rows: int, *stages: int) -> pl.MemoryRef:
    """Declares shared memory for rows of one head, as panels of 64 columns side by side."""
    panels = math.ceil(head_size / BUFFER_COLUMNS)
    return plgpu.SMEM((*stages, panels, rows, BUFFER_COLUMNS), problem.dtype)


class _PtxTiles:
    """A block's copies and matmuls, in inline PTX.

    `per_thread(body, *args)` runs `body` in each thread. There a ref is an address, and an array is
    that thread's `Fragments`: for each 64 rows and 8 columns, its registers of one `mma.sync`
    accumulator. Each panel of a buffer is swizzled on its own.
    """

    def start_copy(self, gmem: Ref, smem: Ref, first_row: jax.Array, real_rows: jax.Array) -> None:
        """Starts to copy a tile of one head. The rows from `real_rows` on arrive as zeros."""
        panel, columns = _panel_layout(smem), gmem.shape[1]

        def body(
            source: GlobalArray, target: Register, first_row: Register, rows: Register
        ) -> None:
            for index, column in enumerate(range(0, columns, BUFFER_COLUMNS)):
                matrix = tiles.Matrix(
                    address=source,
                    stride=source.row_stride,
                    rows=rows,
                    columns=columns if column + BUFFER_COLUMNS > columns else None,
                )
                start = target + index * panel.bytes
                corner = first_row, constant(column)
                for issue_copy in panel.copies(THREADS, start, matrix, corner, live=True):
                    issue_copy()

        per_thread(body, gmem, smem, first_row, real_rows, writes=[smem])

    def commit_copies(self) -> None:
        """Makes one group of the copies that have been started since the last call."""
        per_thread(instructions.commit_copies)

    def wait_for_copies(self, pending: int) -> None:
        """Waits until all but the last `pending` groups have landed, and every warp has come."""
        per_thread(functools.partial(instructions.await_copies, pending))

    def matmul_transposed(self, a: Ref, b: Ref, depth: int) -> jax.Array:
        """Returns `a @ b.T` over the first `depth` columns of two buffers."""
        a_panel, b_panel = _panel_layout(a), _panel_layout(b)

        def body(a_start: Register, b_start: Register) -> list[Fragments]:
            warp_row = thread() // WARP * MMA_M
            a_reader = tiles.FragmentReader(a_panel, k_major=True, first=warp_row, left=True)
            b_reader = tiles.FragmentReader(b_panel, k_major=True, first=constant(0), left=False)
            zeros = [constant(0.0, "f32")] * 4
            first_rows = range(0, a_panel.rows, WARPGROUP_ROWS)
            sums = [[zeros] * (b_panel.rows // MMA_N) for _ in first_rows]
            for first_k in range(0, depth, MMA_K):
                panel, k = divmod(first_k, BUFFER_COLUMNS)
                a_operands = [
                    a_reader.load(a_start + panel * a_panel.bytes, row, k) for row in first_rows
                ]
                for column in range(0, b_panel.rows, 2 * MMA_N):
                    b_operands = b_reader.load(b_start + panel * b_panel.bytes, column, k)
                    _mma_16_columns(a_panel.dtype, sums, a_operands, b_operands, column)
            return [sums]

        (product,) = per_thread(body, a, b, results=[Accumulator(a_panel.rows, b_panel.rows)])
        return product

    def matmul_add(self, acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        """Returns `acc + a @ b`, with `a` rounded to 16 bits.

        `a` needs no shuffle: two neighbouring accumulators, once rounded, are one left operand.
        """
        b_panel, (rows, columns) = _panel_layout(b), acc.shape

        def body(sums: Fragments, a: Fragments, b_start: Register) -> list[Fragments]:
            b_reader = tiles.FragmentReader(b_panel, k_major=False, first=constant(0), left=False)
            for k in range(0, b_panel.rows, MMA_K):
                a_operands = [strips[k // MMA_N] + strips[k // MMA_N + 1] for strips in a]
                for column in range(0, columns, 2 * MMA_N):
                    panel, panel_column = divmod(column, BUFFER_COLUMNS)
                    b_operands = b_reader.load(b_start + panel * b_panel.bytes, panel_column, k)
                    _mma_16_columns(b_panel.dtype, sums, a_operands, b_operands, column)
            return [sums]

        (total,) = per_thread(body, acc, a.astype(b.dtype), b, results=[Accumulator(rows, columns)])
        return total

    def store(self, gmem: Ref, tile: jax.Array, first_row: jax.Array) -> None:
        """Rounds a tile, and writes what fits of it straight from registers into one head."""
        (rows, columns), itemsize = gmem.shape, ITEMSIZE[gmem.dtype.name]
        always_inside = rows % len(tile) == 0
        words_per_pair = itemsize // 2

        def body(target: GlobalArray, fragments: Fragments, first_row: Register) -> None:
            # Of each 16 by 8 accumulator, a thread holds two columns in two rows that are 8 apart.
            own_row = first_row + thread() // WARP * MMA_M + thread() % WARP // 4
            for (index, strips), half in itertools.product(enumerate(fragments), range(2)):
                row = own_row + (index * WARPGROUP_ROWS + half * (MMA_M // 2))
                element = row.wide() * target.row_stride + (thread() % 4 * 2).wide()
                for strip, held in enumerate(strips[: columns // STRIP_COLUMNS]):
                    pair = held[half * words_per_pair : (half + 1) * words_per_pair]
                    if gmem.dtype == jnp.float32:
                        pair = [value.bits() for value in pair]
                    address, offset = target + element * itemsize, strip * STRIP_COLUMNS * itemsize
                    inside = always_inside or row < rows
                    instructions.store_words("global", address, offset, pair, inside)

        per_thread(body, gmem, tile.astype(gmem.dtype), first_row, writes=[gmem])


def _panel_layout(buffer: Ref) -> tiles.Tile:
    return tiles.Tile(rows=buffer.shape[1], columns=BUFFER_COLUMNS, dtype=buffer.dtype.name)


def _mma_16_columns(
    dtype: str,
    sums: Fragments,
    a_operands: Sequence[list[Register]],
    b_operands: Sequence[Register],
    column: int,
) -> None:
    """Adds to 16 columns of `sums`, in two `mma.sync`s for each of the `a_operands`."""
    for strips, a in zip(sums, a_operands, strict=True):
        for half in range(2):
            strip, b = column // MMA_N + half, b_operands[2 * half : 2 * half + 2]
            strips[strip] = instructions.mma(dtype, a, b, strips[strip])


# The backward pass.


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def differentiate(
    plan: Plan,
    scale: float,
    wants_bias_grad: bool,
    operands: Operands,
    out: jax.Array,
    lse: LogSumExp,
    out_grad: jax.Array,
) -> Gradients:
    problem = plan.problem

    def kernels(
        operands: Operands, lse: LogSumExp, delta: jax.Array, out_grad: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        packed_grad = gradients.packed_gradient_ref(problem, operands.q)
        inputs = {
            "lse_gmem": lse.log2,
            "lse_shift_gmem": lse.shift,
            "delta_gmem": delta,
            "out_grad_gmem": out_grad,
            "packed_grad_gmem": packed_grad,
        }
        q_grad, score_grads = _launch_dq(plan, scale, operands, inputs, wants_bias_grad)
        launch_dkdv = functools.partial(_launch_dkdv, plan, scale, operands, inputs)
        if plan.dkdv_together:
            k_grad, v_grad = launch_dkdv(with_k=True, with_v=True)
        else:
            k_grad, _ = launch_dkdv(with_k=True, with_v=False)
            _, v_grad = launch_dkdv(with_k=False, with_v=True)
        grads = [q_grad, k_grad, v_grad] if packed_grad is None else [jax.freeze(packed_grad)]
        return grads, score_grads

    run: Callable[..., tuple[list[jax.Array], jax.Array]] = kernels
    if problem.packed:  # The items of a `vmap` could not share the ref that they write.
        run = jax.custom_batching.sequential_vmap(kernels)
    delta = gradients.delta(out, out_grad)
    grads, score_grads = varying_alike(run(operands, lse, delta, out_grad), like=out)
    bias = operands.bias if wants_bias_grad else None
    return Gradients(
        grads,
        bias=None if bias is None else biases.gradient(problem, bias, score_grads),
        sinks=gradients.sum_sink_gradients(problem, operands.sinks, lse, delta),
    )


def _launch_dq(
    plan: Plan,
    scale: float,
    operands: Operands,
    inputs: Mapping[str, jax.Array | jax.Ref | None],
    with_score_grads: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns dQ, and dS padded to whole tiles. One that is packed or not asked for is None."""
    problem, tiling = plan.problem, plan.query_gradient_tiling
    q_grad = jax.ShapeDtypeStruct(operands.q.shape, problem.dtype)
    scores = jax.ShapeDtypeStruct((problem.batch, problem.heads, *tiling.padded_shape), jnp.float32)
    results = _launch(
        "pallas_attention_mma_dq",
        _dq_kernel,
        plan=plan,
        tiling=tiling,
        scale=scale,
        operands=operands,
        heads=problem.batch * problem.heads,
        inputs={**inputs, "sinks_gmem": operands.sinks},
        outputs={
            "q_grad_gmem": None if problem.packed else q_grad,
            "score_grads_gmem": scores if with_score_grads else None,
        },
        scratch={
            "q_smem": _buffer(problem, problem.head_size, tiling.tile_rows),
            "out_grad_smem": _buffer(problem, problem.value_size, tiling.tile_rows),
            "two_stages": _buffer(problem, problem.larger_head_size, tiling.tile_columns, 2),
        },
    )
    return results["q_grad_gmem"], results["score_grads_gmem"]


def _dq_kernel(
    block: _Block,
    *,
    lse_gmem: Ref,
    lse_shift_gmem: Ref | None,
    delta_gmem: Ref,
    out_grad_gmem: Ref,
    packed_grad_gmem: Ref | None,
    sinks_gmem: Ref | None,
    q_grad_gmem: Ref | None,
    score_grads_gmem: Ref | None,
    q_smem: Ref,
    out_grad_smem: Ref,
    two_stages: Ref,
) -> None:
    """Computes dQ for 64 queries of one head, and stores dS if a bias needs its gradient."""
    tiling, problem, first_row = block.tiling, block.tiling.problem, block.first_row
    shape = tiling.tile_rows, tiling.tile_columns
    batch, head = divide(block.flat_head, problem.heads)
    mask = block.mask(batch, head)
    block.copy_own_rows(block.q_gmem.at[batch, :, head], q_smem, mask)
    block.copy_own_rows(out_grad_gmem.at[batch, :, head], out_grad_smem, mask)

    def load_per_query(gmem: Ref) -> jax.Array:
        return registers.load_broadcast(0, gmem.at[batch, head], first_row, shape)

    lse = LogSumExp(*jax.tree.map(load_per_query, (lse_gmem, lse_shift_gmem)))
    delta = load_per_query(delta_gmem)

    def store_score_grads(gmem: Ref, tile: jax.Array, score_grads: jax.Array) -> None:
        rows, columns = pl.ds(first_row, shape[0]), pl.ds(tile * shape[1], shape[1])
        mosaic.store_with_conflicts(gmem.at[batch, head, rows, columns], score_grads)

    def step(
        masked: bool, tile: jax.Array, wait_for: WaitForGroup, state: tuple[jax.Array, RowSums]
    ) -> tuple[jax.Array, RowSums]:
        q_grad, row_sums = state
        (v_smem,) = wait_for(0)
        prob_grads = block.tiles.matmul_transposed(out_grad_smem, v_smem, problem.mma_value_size)
        (k_smem,) = wait_for(1)
        scores = block.scores(q_smem, k_smem)
        probs = _probabilities(*block.bias_and_mask(scores, mask, masked, tile), lse)
        score_grads = gradients.score_gradients(probs, prob_grads, delta)
        if score_grads_gmem is not None:
            store_score_grads(score_grads_gmem, tile, score_grads)
        score_grads, row_sums = row_sums.through_cap(score_grads, probs, scores)
        score_grads = score_grads.astype(problem.dtype)
        q_grad = block.tiles.matmul_add(q_grad, score_grads, k_smem)
        return q_grad, row_sums.add_rounded(score_grads)

    k_gmem, v_gmem = block.keys_and_values(batch, divide(head, problem.group)[0])
    groups = [[_Stream(v_gmem, two_stages.at[0:1])], [_Stream(k_gmem, two_stages.at[1:2])]]
    loop = mask.tile_loop(first_row)
    start = registers.zeros(WARPGROUP_ROWS, problem.mma_head_size), RowSums.zeros(problem)
    q_grad, row_sums = block.pipelined_loop(mask, loop, groups, step, start)

    # Take the keys' mean out of dQ, as `gradients.py` explains. This loop loads only keys.
    correction_loop = gradients.correction_loop(tiling, loop)
    sink_grads = None
    if sinks_gmem is not None:
        per_row = jax.tree.map(lambda tile: tile[:, :STRIP_COLUMNS].max(axis=1), (lse, delta))
        sink_grads = gradients.sink_gradients(load_sink(sinks_gmem, batch, head), *per_row)
    correction = KeyMeanCorrection.of(row_sums.error(sink_grads), tiling, correction_loop)

    def correction_step(
        masked: bool, tile: jax.Array, wait_for: WaitForGroup, q_grad: jax.Array
    ) -> jax.Array:
        (k_smem,) = wait_for(0)
        if masked or problem.biased:
            scores = block.scores(q_smem, k_smem)
            probs = _probabilities(*block.bias_and_mask(scores, mask, masked, tile), lse)
            extra_grads = correction.weighted_gradients(probs)
        else:
            extra_grads = correction.uniform_gradients(tiling.tile_columns)
        return block.tiles.matmul_add(q_grad, extra_grads, k_smem)

    groups = [[_Stream(k_gmem, two_stages)]]
    q_grad = correction.to_units(q_grad)
    q_grad = block.pipelined_loop(mask, correction_loop, groups, correction_step, q_grad)
    q_grad = correction.from_units(q_grad, block.scale)
    gmem = gradients.destination(q_grad_gmem, packed_grad_gmem)
    block.tiles.store(gmem.at[batch, :, head], q_grad, first_row)

    if score_grads_gmem is not None:  # dS is 0 in the tiles that the loop skipped.

        @pl.loop(loop.steps, jnp.int32(tiling.column_tiles))
        def _(step: jax.Array) -> None:
            tile = mask.skipped_tile(first_row, step)
            store_score_grads(score_grads_gmem, tile, registers.zeros(*shape))


def _probabilities(scores: jax.Array, factor: float | None, lse: LogSumExp) -> jax.Array:
    """Recomputes P from what `_Block.bias_and_mask` returns."""
    return gradients.probabilities(scores if factor is None else scores * factor, lse)


def _launch_dkdv(
    plan: Plan,
    scale: float,
    operands: Operands,
    inputs: Mapping[str, jax.Array | jax.Ref | None],
    *,
    with_k: bool,
    with_v: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns dK and dV. One that is packed or not asked for is None."""
    problem, tiling = plan.problem, plan.key_gradient_tiling
    k_grad, v_grad = (
        jax.ShapeDtypeStruct(x.shape, problem.dtype) if wanted and not problem.packed else None
        for x, wanted in ((operands.k, with_k), (operands.v, with_v))
    )
    results = _launch(
        f"pallas_attention_mma_d{'k' if with_k else ''}{'v' if with_v else ''}",
        functools.partial(_dkdv_kernel, with_k=with_k, with_v=with_v),
        plan=plan,
        tiling=tiling,
        scale=scale,
        operands=operands,
        heads=problem.batch * problem.kv_heads,
        inputs=inputs,
        outputs={"k_grad_gmem": k_grad, "v_grad_gmem": v_grad},
        scratch={
            "k_smem": _buffer(problem, problem.head_size, tiling.tile_rows),
            "v_smem": _buffer(problem, problem.value_size, tiling.tile_rows),
            "q_stages": _buffer(problem, problem.head_size, tiling.tile_columns, QUERY_STAGES),
            "out_grad_stages": _buffer(
                problem, problem.value_size, tiling.tile_columns, QUERY_STAGES
            ),
        },
    )
    return results["k_grad_gmem"], results["v_grad_gmem"]


class _KvGradients(NamedTuple):
    """The sums for dK and dV. One that this launch does not compute is None."""

    k: jax.Array | None
    v: jax.Array | None


def _dkdv_kernel(
    block: _Block,
    *,
    with_k: bool,
    with_v: bool,
    lse_gmem: Ref,
    lse_shift_gmem: Ref | None,
    delta_gmem: Ref,
    out_grad_gmem: Ref,
    packed_grad_gmem: Ref | None,
    k_grad_gmem: Ref | None,
    v_grad_gmem: Ref | None,
    k_smem: Ref,
    v_smem: Ref,
    q_stages: Ref,
    out_grad_stages: Ref,
) -> None:
    """Computes dK and dV for 64 keys, summed over the query heads that share them.

    It computes S and dP transposed, so that P.T and dS.T come out as left operands in registers.
    """
    tiling, problem, first_key = block.tiling, block.tiling.problem, block.first_row
    shape, value_size = (tiling.tile_rows, tiling.tile_columns), problem.mma_value_size
    batch, kv_head = divide(block.flat_head, problem.kv_heads)
    first_head = kv_head * problem.group
    first_mask = block.mask(batch, first_head)  # It has the lengths, which all heads share.
    k_gmem, v_gmem = block.keys_and_values(batch, kv_head)
    block.copy_own_rows(k_gmem, k_smem, first_mask)
    block.copy_own_rows(v_gmem, v_smem, first_mask)

    def add_one_head(head: jax.Array, grads: _KvGradients) -> _KvGradients:
        mask = block.mask(batch, head)

        def step(
            masked: bool, tile: jax.Array, wait_for: WaitForGroup, grads: _KvGradients
        ) -> _KvGradients:
            def load_per_query(gmem: Ref) -> jax.Array:
                return registers.load_broadcast(1, gmem.at[batch, head], tile * shape[1], shape)

            k_grad, v_grad = grads
            q_smem, out_grad_smem = wait_for(0)
            scores = block.scores(k_smem, q_smem)
            logits, factor = block.bias_and_mask(scores, mask, masked, tile)
            lse = LogSumExp(*jax.tree.map(load_per_query, (lse_gmem, lse_shift_gmem)))
            probs = _probabilities(logits, factor, lse)
            if v_grad is not None:
                v_grad = block.tiles.matmul_add(v_grad, probs, out_grad_smem)
            if k_grad is not None:
                prob_grads = block.tiles.matmul_transposed(v_smem, out_grad_smem, value_size)
                delta = load_per_query(delta_gmem)
                score_grads = gradients.score_gradients(probs, prob_grads, delta)
                if problem.soft_cap:
                    score_grads *= soft_cap.slope(scores)
                k_grad = block.tiles.matmul_add(k_grad, score_grads, q_smem)
            return _KvGradients(k_grad, v_grad)

        group = [
            _Stream(block.q_gmem.at[batch, :, head], q_stages),
            _Stream(out_grad_gmem.at[batch, :, head], out_grad_stages),
        ]
        return block.pipelined_loop(mask, mask.tile_loop(first_key), [group], step, grads)

    grads = _KvGradients(
        k=registers.zeros(WARPGROUP_ROWS, problem.mma_head_size) if with_k else None,
        v=registers.zeros(WARPGROUP_ROWS, value_size) if with_v else None,
    )
    if problem.group == 1:
        grads = add_one_head(first_head, grads)
    else:
        grads = lax.fori_loop(first_head, first_head + problem.group, add_one_head, grads)

    if grads.k is not None:
        k_grad = grads.k * block.scale
        gmem = gradients.destination(k_grad_gmem, packed_grad_gmem)
        target, _ = block.kv_heads(gmem, gmem, batch, kv_head)
        block.tiles.store(target, first_mask.zero_padded_keys(k_grad, first_key), first_key)
    if grads.v is not None:
        gmem = gradients.destination(v_grad_gmem, packed_grad_gmem)
        _, target = block.kv_heads(gmem, gmem, batch, kv_head)
        block.tiles.store(target, first_mask.zero_padded_keys(grads.v, first_key), first_key)


class _InterpretedTiles:
    """The methods of `_PtxTiles` in array operations, for JAX's interpreter, which runs no PTX.

    This lets a machine without a card or a compiler run these kernels. A copy lands at once.
    """

    def start_copy(self, gmem: Ref, smem: Ref, first_row: jax.Array, real_rows: jax.Array) -> None:
        panels, rows, columns = smem.shape
        matrix = jnp.pad(gmem[...], [(0, rows), (0, panels * columns - gmem.shape[1])])
        is_real = first_row + lax.broadcasted_iota(jnp.int32, (rows, 1), 0) < real_rows
        tile = jnp.where(is_real, lax.dynamic_slice_in_dim(matrix, first_row, rows), 0)
        smem[...] = tile.reshape(rows, panels, columns).swapaxes(0, 1)

    def commit_copies(self) -> None:
        pass

    def wait_for_copies(self, pending: int) -> None:
        pass

    def matmul_transposed(self, a: Ref, b: Ref, depth: int) -> jax.Array:
        return self._read(a, depth) @ self._read(b, depth).T

    def matmul_add(self, acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
        return acc + a.astype(b.dtype).astype(jnp.float32) @ self._read(b, acc.shape[1])

    def store(self, gmem: Ref, tile: jax.Array, first_row: jax.Array) -> None:
        (rows, columns), tile_rows = gmem.shape, len(tile)
        tile = tile[:, :columns].astype(gmem.dtype)
        in_whole_tiles = rows - rows % tile_rows

        def write(start: jax.Array | int, count: int) -> None:
            gmem[pl.ds(start, count)] = tile[:count]

        if in_whole_tiles:
            pl.when(first_row < in_whole_tiles)(lambda: write(first_row, tile_rows))
        if in_whole_tiles < rows:
            pl.when(first_row == in_whole_tiles)(lambda: write(in_whole_tiles, rows % tile_rows))

    def _read(self, buffer: Ref, columns: int) -> jax.Array:
        return jnp.concatenate(buffer[...], axis=1)[:, :columns].astype(jnp.float32)
