"""The B200's grouped matmul (`ragged_dot`), and the gradient of its weights.

Both are the kernel of matmul/tcgen05.py, with all of its roles. What differs is how a block finds
its tiles, since the sizes of the groups are known only on the card. The tiles are numbered on from
one group to the next, and the clusters take them in turn. Each warp works that out for itself.

`RowKernel` multiplies each group's rows by that group's weights. A group's tiles start at its first
row, wherever that is. The width of an MMA is a run-time value, so the group's last tile loads and
multiplies little more than the rows that it has. At the end, the epilogue's warps of all the blocks
share the zeroing of the rows that no group covers.

`GradientKernel` computes a (k, n) matrix for each group, by summing over that group's rows, which
are the tile's `Span`. An empty group takes one stage, all of it cleared.

If any size is negative, all groups count as empty, and NaN takes the place of those zeros.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import WARP
from pallas_kernels.indexing import divide
from pallas_kernels.launch import CLUSTER, GRID, WARPGROUP
from pallas_kernels.matmul import tcgen05_plan
from pallas_kernels.matmul.formats import Scales
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.scheduler import (
    Item,
    empty_value,
    first_row,
    for_each_item,
    most_row_tiles,
)
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.plan import PlanOnMatmul
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.tcgen05 import (
    WARPS_PER_WARPGROUP,
    Inputs,
    MatmulKernel,
    Span,
    Visit,
    Work,
)
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.registers import GlobalArray, Register

type Plan = PlanOnMatmul[GroupedProblem, MatmulConfig, Tiles]


# With a `jit` of its own, the many equal calls in a model are traced and compiled only once.
@functools.partial(jax.jit, static_argnums=0)
def execute(plan: Plan, x: jax.Array, y: jax.Array, scales: Scales, sizes: jax.Array) -> jax.Array:
    """Multiplies the rows `x` by the weights `y`. For the gradient, `y` is that of the result."""
    tiles = plan.tiles
    if isinstance(tiles, RowTiles):
        arrays, epilogue = tiles.kernel_inputs(x[None], y, scales)
        (out,) = RowKernel(tiles).launch(Inputs(arrays, epilogue.with_row_axis(), sizes))
        return out[0]
    (out,) = GradientKernel(tiles).launch(Inputs(*tiles.kernel_inputs(x[None], y[None]), sizes))
    return out


@dataclasses.dataclass(frozen=True)
class GroupedKernel(MatmulKernel):
    """What both kernels share."""

    plan: Tiles

    @property
    def prefetches(self) -> bool:
        return False  # Which weights come first depends on sizes that the kernel before may write.

    def in_cluster(self, index: jax.Array) -> jax.Array:
        """Turns a cluster's index, or that of its tile along n, into this block's."""
        return index if self.plan.blocks == 1 else 2 * index + lax.axis_index(CLUSTER)


# Rows times their groups' weights.


@dataclasses.dataclass(frozen=True)
class RowKernel(GroupedKernel):
    plan: RowTiles
    name: str = "pallas_ragged_dot"

    def for_each_tile(self, inputs: Inputs[Ref], visit: Visit) -> None:
        self._walk(inputs, visit)

    def store_results(self, inputs: Inputs[Ref], results: Sequence[Ref], finish: Visit) -> None:
        covered_rows, invalid = self._walk(inputs, finish)
        grouped, value = self.plan.grouped, empty_value(invalid)
        self._fill(results[0], covered_rows, jnp.int32(grouped.matmul.m), value)
        if grouped.all_groups:
            assert inputs.group_sizes is not None
            stop = first_row(inputs.group_sizes, grouped.groups, grouped.matmul.m)
            self._fill(results[0], jnp.int32(0), stop, value)

    def _walk(self, inputs: Inputs[Ref], visit: Visit) -> tuple[jax.Array, jax.Array]:
        """Visits the block's tiles, and returns what `for_each_item` does."""
        plan, sizes, tiles_n = self.plan, inputs.group_sizes, self.plan.cluster_tiles[1]
        assert sizes is not None

        def tiles_in(size: Register) -> Register:
            return (size + (plan.tile_m - 1)) // plan.tile_m * tiles_n

        def visit_tile(item: Item, _: None) -> None:
            group, part = item.group, jnp.int32(0)
            row, n = group.corner(item.in_group, plan.tile_m, tiles_n, plan.panel)
            visit(Work(item.turn, group.number, part, row, self.in_cluster(n), group.stop))

        cluster, groups, rows = lax.axis_index(GRID), plan.grouped.groups, plan.problem.m
        return for_each_item(
            sizes, groups, rows, tiles_in, cluster, plan.clusters, visit_tile, None
        )

    def _fill(self, out: Ref, start: jax.Array, stop: jax.Array, value: jax.Array) -> None:
        """Stores `value` in the rows from `start` up to `stop`. The epilogue's warps take turns."""
        plan, n = self.plan, self.plan.problem.n
        width = math.gcd(4, n)  # The neighbours that a thread stores at a time.
        warps = plan.clusters * plan.blocks * plan.epilogue_warpgroups * WARPS_PER_WARPGROUP

        def in_thread(out: GlobalArray, own_row: Register, stop: Register, value: Register) -> None:
            own_row += registers.thread() // WARP % WARPS_PER_WARPGROUP

            def fill_row(turn: Register, _: None) -> None:
                row = out + (own_row + turn * warps).wide() * (n * out.itemsize)

                def store(step: Register, _: None) -> None:
                    column = (step * WARP + registers.thread() % WARP) * width
                    address = row + column.wide() * out.itemsize
                    instructions.store_floats(address, plan.out_dtype, [value] * width, column < n)

                registers.loop(math.ceil(n / (WARP * width)), store, None)

            registers.loop((stop - own_row + (warps - 1)) // warps, fill_row, None)

        block = self.in_cluster(lax.axis_index(GRID))
        warpgroup = block * plan.epilogue_warpgroups + lax.axis_index(WARPGROUP) - 1
        own_row = start + warpgroup * WARPS_PER_WARPGROUP
        registers.per_thread(in_thread, out, own_row, stop, value, writes=[out])


# The gradient of each group's weights. The matmul's k runs over the group's rows.


@dataclasses.dataclass(frozen=True)
class GradientKernel(GroupedKernel):
    name: str = "pallas_ragged_dot_weight_gradient"

    def for_each_tile(self, inputs: Inputs[Ref], visit: Visit) -> None:
        plan, sizes, tiles = self.plan, inputs.group_sizes, self.plan.cluster_tiles
        assert sizes is not None
        zero = jnp.int32(0)

        def tiles_in(size: Register) -> Register:
            return registers.constant(math.prod(tiles))

        def visit_tile(item: Item, steps_before: jax.Array) -> jax.Array:
            group = item.group
            m, n = plgpu.planar_snake(item.in_group, tiles, 0, min(plan.panel, tiles[0]))
            steps = lax.max(group.row_tiles(plan.tile_k), jnp.int32(1))
            filler = lax.select(item.invalid, jnp.int32(-1), zero)  # With all bits set, it is NaN.
            span = Span(group.start, group.stop, steps, steps_before, filler)
            row, n = m * plan.tile_m, self.in_cluster(n)
            visit(Work(item.turn, group.number, zero, row, n, span=span))
            # The slot and its parity repeat every 2 × stages steps.
            return divide(steps_before + steps, 2 * plan.stages)[1]

        cluster, groups, rows = lax.axis_index(GRID), plan.grouped.groups, plan.grouped.matmul.m
        for_each_item(sizes, groups, rows, tiles_in, cluster, plan.clusters, visit_tile, zero)


# The plans. Where a count depends on the groups' sizes, they assume that each row picks its group
# at random.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(tcgen05_plan.Plan):
    """The dense matmul's plan, adapted to a grouped problem."""

    grouped: GroupedProblem


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowTiles(Tiles):
    """The plan of `RowKernel`. `problem` has the rows of all the groups."""

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """The expected number of tiles along m, and the exact number along n."""
        return math.ceil(self.grouped.row_tiles(self.tile_m)), super().cluster_tiles[1]

    @property
    def mean_rows(self) -> float:
        return self._mean_rows_in_multiples_of(tcgen05_plan.ROWS_MULTIPLE * self.blocks)

    @property
    def mean_stage_bytes(self) -> float:
        rows = self._mean_rows_in_multiples_of(self.box_heights[0] * self.blocks)
        return self.stage_bytes - self.operands[0].tile_bytes * (1 - rows / self.tile_m)

    def _mean_rows_in_multiples_of(self, multiple: int) -> float:
        rows = multiple * self.grouped.row_tiles(multiple)
        return min(self.tile_m, rows / self.grouped.row_tiles(self.tile_m))

    @property
    def clusters(self) -> int:
        tiles_m = most_row_tiles(self.problem.m, self.grouped.groups, self.tile_m)
        return min(tiles_m * self.cluster_tiles[1], self.card.resident_clusters(self.blocks))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientTiles(Tiles):
    """The plan of `GradientKernel`. `problem` has a matmul of average length for each group."""

    @property
    def has_spans(self) -> bool:
        return True

    @functools.cached_property
    def operands(self) -> tuple[Operand, ...]:
        """Each has the rows of all the groups."""
        whole = dataclasses.replace(self.problem, k=self.grouped.matmul.m)
        return tcgen05_plan.operands_of(whole, self.tile_m // self.blocks, self.tile_n, self.tile_k)
