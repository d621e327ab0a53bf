"""Launches the kernel, with the copies that it needs before it and the sum after it.

Another op that can be cut into the same tiles brings its own `Views` of the operands.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import GRID, Ref, launch
from pallas_kernels.ops.matmul import activations, prologue
from pallas_kernels.ops.matmul.plan import sum_parts
from pallas_kernels.ops.matmul.sm80 import block
from pallas_kernels.ops.matmul.sm80.mainloop import Views
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.ops.matmul.sm80.work import Work
from pallas_kernels.sm80 import compat, instructions

MOST_CHAINED = 16


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=0)
def execute(
    plan: Plan,
    a: jax.Array,
    b: jax.Array,
    scales: Any,
    bias: jax.Array | None,
    source: jax.Array | None = None,
    *prologue_vectors: jax.Array,
) -> Any:
    """Returns (batch, m, n), and any second result. Every input has a batch axis, perhaps of 1."""
    problem = plan.problem
    operands, scales = block.arranged(plan, a, b, scales)
    results, sums = multiply(
        plan, "pallas_matmul", operands, (scales, bias), source, prologue_vectors=prologue_vectors
    )
    if problem.column_sums:
        total = b.sum(axis=1, dtype=jnp.float32) if sums is None else sums
        shape = problem.batch, problem.n
        results.append(jnp.broadcast_to(total, shape).astype(problem.column_sums))
    return results[0] if len(results) == 1 else tuple(results)


def multiply(
    plan: Plan,
    name: str,
    operands: Sequence[jax.Array],
    vectors: Sequence[jax.Array | None],
    source: jax.Array | None,
    views: Views | None = None,
    prologue_vectors: Sequence[jax.Array] = (),
) -> tuple[list[jax.Array], jax.Array | None]:
    """The finished (batch, m, n) matrices, and any column sums. `vectors` are scales and bias."""
    problem, parts = plan.problem, plan.problem.batch * plan.split_k
    matrix = jax.ShapeDtypeStruct((parts, problem.m, problem.n), plan.out_dtype)
    sums = jax.ShapeDtypeStruct((parts, problem.n), _sums_dtype(plan))
    own_rows = jax.ShapeDtypeStruct((plan.blocks, 1, problem.k), problem.dtype)
    matrices, column_sums, _ = launch.launch(
        functools.partial(_body, plan, views),
        list(operands),
        list(prologue_vectors),
        *((list(vectors), source) if plan.finishes else ([None, None], None)),
        name=name,
        out_type=[
            [matrix] * (1 + (problem.saves_linear and plan.finishes)),
            sums if plan.sums_columns else None,
            own_rows if problem.prologue else None,
        ],
        clusters=plan.blocks,
        scratch=[
            block.buffer_type(plan),
            plgpu.SMEM((4,), "float32") if problem.prologue else None,
        ],
        **block.launch_options(plan),
    )
    if plan.finishes:
        return list(matrices), column_sums

    def total(stored: jax.Array) -> jax.Array:
        by_part = stored.reshape(problem.batch, plan.split_k, *stored.shape[1:])
        return by_part.sum(axis=1) if plan.split_k > MOST_CHAINED else sum_parts(by_part)

    scales, bias = (None if x is None else x[:, None, : problem.n] for x in vectors)
    finished = activations.finish(problem, total(matrices[0]), scales, bias, source)
    return [x.astype(problem.out_dtype) for x in finished], jax.tree.map(total, column_sums)


def _sums_dtype(plan: Plan) -> str:
    return (plan.finishes and plan.problem.column_sums) or "float32"


def _body(
    plan: Plan,
    views: Views | None,
    operands: Sequence[Ref],
    prologue_vectors: Sequence[Ref],
    vectors: Sequence[Ref | None],
    source: Ref | None,
    outs: Sequence[Ref],
    sums_out: Ref | None,
    own_rows: Ref | None,
    buffer: Ref,
    warp_sums: Ref | None,
) -> None:
    tile, problem = plan.scheduler.work_tile(jnp.int32(0)), plan.problem
    work = Work(tile.batch, tile.part, tile.m * plan.tile_m, tile.n * plan.tile_n)
    if own_rows is not None:  # Each block writes its own copy of a's row, and loads it as usual.
        work = work._replace(a_batch=lax.axis_index(GRID))

        @pl.when(lax.axis_index(launch.WARPGROUP) == 0)
        def _(x: Ref = operands[0]) -> None:
            row = own_rows.at[work.a_batch, 0]
            prologue.compute_row(problem, plan.card, x, prologue_vectors, row, warp_sums)

        compat.per_thread(instructions.block_barrier)
        operands = [own_rows, *operands[1:]]
    block.compute_tile(plan, work, operands, vectors, source, outs, buffer, sums_out, views)
