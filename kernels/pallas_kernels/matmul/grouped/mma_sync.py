"""The grouped matmul and its weights' gradient, on the `mma.sync` kernel.

Both kernels here only find a block's tile. They then hand it to `Block` in `matmul/mma_sync.py`,
which describes the schedule.

The sizes of the groups are known only on the card, so the forward kernel has enough blocks for any
sizes. Each block reads the sizes and finds its group and rows. It multiplies those rows by the
group's weights, or fills them with zeros if they lie outside the groups, or exits at once if no
tile is left for it.

The weights' gradient is a batch of matmuls, one for each group, whose k runs over the group's rows.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import NamedTuple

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
from pallas_kernels.matmul.formats import Scales
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.scheduler import empty_value, locate, most_row_tiles
from pallas_kernels.matmul.mma_sync import Operands, Work
from pallas_kernels.matmul.plan import PlanOnMatmul
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.registers import GlobalArray, Register

# The plan's `tiles` are those of the matmul of one typical group.
type Plan = PlanOnMatmul[GroupedProblem, MatmulConfig, mma_sync_plan.Plan]


# With a `jit` of its own, the many equal calls in a model are traced and compiled only once.
@functools.partial(jax.jit, static_argnums=0)
def execute(plan: Plan, x: jax.Array, y: jax.Array, scales: Scales, sizes: jax.Array) -> jax.Array:
    """Runs a plan. `y` is the weights, or, for the weights' gradient, the result's gradient."""
    tiles = whole_tiles(plan)
    problem, is_gradient = tiles.problem, plan.problem.weight_gradient
    if is_gradient:
        kernel, name, y = _weight_gradient, "pallas_ragged_dot_weight_gradient", y[None]
        blocks = tiles.blocks
    else:
        kernel, name = _forward, "pallas_ragged_dot"
        # The rows after the last group count as one more group, as do any before the first.
        tiles_m = most_row_tiles(problem.m, len(sizes) + 1, tiles.tile_m)
        blocks = tiles_m * tiles.tile_counts[1]
    arrays, epilogue = tiles.kernel_inputs(x[None], y, scales)
    out = launch.launch(
        functools.partial(kernel, tiles, plan.problem.groups),
        Inputs(mma_sync.named_operands(tiles, arrays), epilogue, sizes),
        name=name,
        out_type=jax.ShapeDtypeStruct((problem.batch, problem.m, problem.n), tiles.out_dtype),
        clusters=blocks,
        scratch=[mma_sync.buffer_type(tiles)],
        **mma_sync.launch_options(tiles),
    )
    return out if is_gradient else out[0]


class Inputs[T](NamedTuple):
    operands: Operands[T]
    epilogue: Epilogue[T]  # It applies the scales of weights that are quantised by column.
    sizes: T


def whole_tiles(plan: Plan) -> mma_sync_plan.Plan:
    """Returns the plan's tiles over the rows of all the groups, which is what the kernel sees."""
    typical, rows = plan.tiles.problem, plan.problem.matmul.m
    if plan.problem.weight_gradient:
        return dataclasses.replace(plan.tiles, problem=dataclasses.replace(typical, k=rows))
    return dataclasses.replace(plan.tiles, problem=dataclasses.replace(typical, m=rows))


def modelled_tiles(plan: Plan) -> mma_sync_plan.Plan:
    """Returns, for the cost model, a dense matmul with as many tiles as random routing gives."""
    if plan.problem.weight_gradient:
        return plan.tiles
    typical, busy, tile_m = plan.tiles.problem, plan.problem.busy_groups, plan.tiles.tile_m
    # On average, each group's last tile is half empty.
    tiles_m = math.ceil(max(busy, plan.problem.rows / tile_m + busy / 2))
    problem = dataclasses.replace(typical, m=min(tile_m, typical.m), batch=tiles_m)
    return dataclasses.replace(plan.tiles, problem=problem)


def _forward(
    plan: mma_sync_plan.Plan, groups: int, inputs: Inputs[Ref], out: Ref, buffer: Ref
) -> None:
    block, tiles_n = lax.axis_index(GRID), plan.tile_counts[1]
    row_tile = divide(block, tiles_n)[0]
    group, first_row_tile, invalid = locate(
        inputs.sizes, groups, plan.problem.m, row_tile, plan.tile_m
    )

    @pl.when(group.start < group.stop)
    def _() -> None:
        tile_in_group = block - first_row_tile * tiles_n
        row, column_tile = group.corner(tile_in_group, plan.tile_m, tiles_n, plan.panel)
        work = Work(group.number, jnp.int32(0), row, column_tile * plan.tile_n, m_end=group.stop)
        value = empty_value(invalid)
        lax.cond(
            group.number < groups,
            lambda: _compute(plan, work, inputs, out, buffer),
            lambda: _fill(plan, work, value, out),
        )


def _weight_gradient(
    plan: mma_sync_plan.Plan, groups: int, inputs: Inputs[Ref], out: Ref, buffer: Ref
) -> None:
    tile = plan.scheduler.work_tile(jnp.int32(0))
    group, _, invalid = locate(inputs.sizes, groups, plan.problem.k, tile.batch, None)
    row, column = tile.m * plan.tile_m, tile.n * plan.tile_n
    # Where the last stage reaches into the next group's rows, `cp.async` reads zeros instead.
    work = Work(tile.batch, tile.part, row, column, k_range=(group.start, group.stop))
    lax.cond(
        invalid,
        lambda: _fill(plan, work, empty_value(invalid), out),
        lambda: _compute(plan, work, inputs, out, buffer),
    )


def _compute(
    plan: mma_sync_plan.Plan, work: Work[jax.Array], inputs: Inputs[Ref], out: Ref, buffer: Ref
) -> None:
    mma_sync.Block(plan, inputs.operands, inputs.epilogue, [out], buffer).compute_tile(work)


def _fill(plan: mma_sync_plan.Plan, work: Work[jax.Array], value: jax.Array, out: Ref) -> None:
    """Stores one value all over a tile. Each thread stores `width` neighbours at a time."""
    n, width = plan.problem.n, math.gcd(4, plan.problem.n)

    def in_thread(work: Work[Register], value: Register, out: GlobalArray) -> None:
        def store(step: Register, _: None) -> None:
            position = (step * plan.threads + registers.thread()) * width
            row, column = position // plan.tile_n, work.n + position % plan.tile_n
            stop = plan.problem.m if work.m_end is None else work.m_end
            inside = (row < plan.tile_m) & (row < stop - work.m) & (column < n)
            offset = ((work.m + row).wide() * n + column.wide()) * ITEMSIZE[plan.out_dtype]
            address = out.matrix(work.batch) + offset
            instructions.store_floats(address, plan.out_dtype, [value] * width, inside)

        registers.loop(math.ceil(plan.tile_m * plan.tile_n / (plan.threads * width)), store, None)

    registers.per_thread(in_thread, work, value, out, writes=[out])
