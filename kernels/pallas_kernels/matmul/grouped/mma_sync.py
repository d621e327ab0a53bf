"""The grouped matmul's geometry, as that of a dense one."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import launch
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID
from pallas_kernels.matmul import mma_sync, mma_sync_plan
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.scheduler import empty_value, locate, most_row_tiles
from pallas_kernels.matmul.mma_sync import Work
from pallas_kernels.matmul.plan import PlanOnMatmul
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.registers import GlobalArray, Register

# The grouped matmul's geometry, as that of a dense one.


# Its `tiles` are for the matmul of a typical group.
type Plan = PlanOnMatmul[GroupedProblem, MatmulConfig, mma_sync_plan.Plan]


def whole_tiles(plan: Plan) -> mma_sync_plan.Plan:
    """Returns the same tiles, over all the groups' rows."""
    typical, rows = plan.tiles.problem, plan.problem.matmul.m
    if plan.problem.weight_gradient:
        return dataclasses.replace(plan.tiles, problem=dataclasses.replace(typical, k=rows))
    return dataclasses.replace(plan.tiles, problem=dataclasses.replace(typical, m=rows))


def modelled_tiles(plan: Plan) -> mma_sync_plan.Plan:
    """Returns as many tiles as random routing gives, where each group's last one is half full."""
    if plan.problem.weight_gradient:
        return plan.tiles
    typical, busy, tile_m = plan.tiles.problem, plan.problem.busy_groups, plan.tiles.tile_m
    tiles_m = math.ceil(max(busy, plan.problem.matmul.m / tile_m + busy / 2))
    problem = dataclasses.replace(typical, m=min(tile_m, typical.m), batch=tiles_m)
    return dataclasses.replace(plan.tiles, problem=problem)


def _blocks(plan: Plan) -> int:
    """Returns enough blocks for any sizes, and for the rows after the last group."""
    problem, tiles = plan.problem, whole_tiles(plan)
    if problem.weight_gradient:
        return tiles.blocks
    tiles_m = most_row_tiles(problem.matmul.m, problem.groups + 1, tiles.tile_m)
    return tiles_m * tiles.tile_counts[1]


# Finds each block's group, and runs the dense kernel's tile on that group's rows.


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=0)
def execute(plan: Plan, x: jax.Array, y: jax.Array, scales: Any, sizes: jax.Array) -> jax.Array:
    tiles, gradient = whole_tiles(plan), plan.problem.weight_gradient
    shape = tiles.problem.batch, tiles.problem.m, tiles.problem.n
    out = launch.launch(
        functools.partial(_weight_gradient if gradient else _forward, tiles),
        *tiles.kernel_inputs(x[None], y[None] if gradient else y, scales),
        sizes,
        name="pallas_ragged_dot" + "_weight_gradient" * gradient,
        out_type=jax.ShapeDtypeStruct(shape, tiles.out_dtype),
        clusters=_blocks(plan),  # Those that find no tile end at once.
        scratch=[mma_sync.buffer_type(tiles)],
        **mma_sync.launch_options(tiles),
    )
    return out if gradient else out[0]


def _forward(
    plan: mma_sync_plan.Plan,
    operands: Sequence[Ref],
    epilogue: Epilogue[Ref],
    sizes: Ref,
    out: Ref,
    buffer: Ref,
) -> None:
    item, tiles_n = lax.axis_index(GRID), plan.tile_counts[1]
    group, first, invalid = locate(sizes, plan.problem.m, divide(item, tiles_n)[0], plan.tile_m)

    @pl.when(group.start < group.stop)
    def _() -> None:
        m, n = group.corner(item - first * tiles_n, plan.tile_m, tiles_n, plan.panel)
        work = Work(group.number, jnp.int32(0), m, n * plan.tile_n, m_end=group.stop)

        def multiply() -> None:
            mma_sync.compute_tile(plan, work, operands, epilogue, [out], buffer)

        fill = functools.partial(_fill, plan, work, empty_value(invalid), out)
        lax.cond(group.number < sizes.shape[0], multiply, fill)


def _fill(plan: mma_sync_plan.Plan, work: Work, value: jax.Array, out: Ref) -> None:
    """Stores one value all over a tile."""
    n, width = plan.problem.n, math.gcd(4, plan.problem.n)

    def in_thread(work: Work, value: Register, out: GlobalArray) -> None:
        def store(nth: Register, _: None) -> None:
            place = (nth * plan.threads + registers.thread()) * width
            row, column = place // plan.tile_n, work.n + place % plan.tile_n
            inside = (row < plan.tile_m) & (row < plan.problem.m - work.m) & (column < n)
            offset = ((work.m + row).wide() * n + column.wide()) * ITEMSIZE[plan.out_dtype]
            address = out.matrix(work.batch) + offset
            instructions.store_floats(address, plan.out_dtype, [value] * width, inside)

        registers.loop(math.ceil(plan.tile_m * plan.tile_n / (plan.threads * width)), store, None)

    registers.per_thread(in_thread, work, value, out, writes=[out])


def _weight_gradient(
    plan: mma_sync_plan.Plan,
    operands: Sequence[Ref],
    epilogue: Epilogue[Ref],
    sizes: Ref,
    out: Ref,
    buffer: Ref,
) -> None:
    """`cp.async` reads zeros in place of the next group's rows."""
    tile = plan.scheduler.work_tile(jnp.int32(0))
    group, _, invalid = locate(sizes, plan.problem.k, tile.batch, None)
    corner = tile.m * plan.tile_m, tile.n * plan.tile_n
    work = Work(tile.batch, tile.part, *corner, k_range=(group.start, group.stop))
    lax.cond(
        invalid,
        lambda: _fill(plan, work, empty_value(invalid), out),
        lambda: mma_sync.compute_tile(plan, work, operands, epilogue, [out], buffer),
    )
