"""Hopper's grouped matmul (`ragged_dot`), and the gradient of its weights.

Both are the kernel of matmul/wgmma.py, with its producer, its two consumers, its pipeline and its
main loop. What differs is how a block finds its tiles, since the sizes of the groups are known only
on the GPU. Each warpgroup walks through the sizes once, in order. The tiles are numbered on from
one group to the next, and the clusters take them in turn. So no launch has to sum the sizes first.

`RowKernel` multiplies each group's rows by that group's weights. A group's tiles start at its first
row, wherever that is. Its last tile also multiplies the rows that follow, but does not store them.
If that leaves a consumer with no row of the group, it only releases the stages. At the end, all the
consumers share the zeroing of the rows that no group covers.

`GradientKernel` computes a (k, n) matrix for each group, by summing over that group's rows. So the
main loop's length varies from tile to tile, and its first and last stages also hold rows of other
groups. The producer waits for such a stage itself, clears those rows, and only then arrives on the
full barrier. It clears both operands, since 0 times a neighbour's NaN would be NaN. An empty group
takes one stage, all of it cleared.

If any size is negative, all groups count as empty, and NaN takes the place of those zeros.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Index, Ref
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hopper import smem
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Roles
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER, GRID
from pallas_kernels.matmul import wgmma_plan
from pallas_kernels.matmul.formats import Scales
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.scheduler import (
    Group,
    any_negative,
    empty_value,
    first_row,
    most_row_tiles,
    next_with_rows,
)
from pallas_kernels.matmul.operands import Operand, matrix
from pallas_kernels.matmul.plan import PlanOnMatmul
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.wgmma import (
    ACCUMULATOR_LAYOUT,
    Block,
    Inputs,
    Mainloop,
    MatmulKernel,
    Scratch,
    Stage,
    TileLoader,
    TileWriter,
    in_batch,
)
from pallas_kernels.matmul.wgmma_plan import BARRIER_BYTES, CONSUMERS

type Plan = PlanOnMatmul[GroupedProblem, MatmulConfig, Tiles]


# With a `jit` of its own, the many equal calls in a model are traced and compiled only once.
@functools.partial(jax.jit, static_argnums=0)
def execute(plan: Plan, x: jax.Array, y: jax.Array, scales: Scales, sizes: jax.Array) -> jax.Array:
    """Multiplies the rows `x` by the weights `y`. For the gradient, `y` is that of the result."""
    tiles = plan.tiles
    if isinstance(tiles, RowTiles):
        inputs = Inputs.of(tiles, *tiles.kernel_inputs(x[None], y, scales))
        (out,) = RowKernel(tiles).launch(inputs._replace(group_sizes=sizes)).matrices
        return out[0, :, : tiles.problem.n]
    x_operand, y_operand = tiles.operands
    x, y = x_operand.arrange(x[None], k_first=True), y_operand.arrange(y[None], k_first=True)
    (out,) = GradientKernel(tiles).launch(Inputs(x, y, group_sizes=sizes)).matrices
    return out[..., : tiles.problem.n]


# The walk through the groups.


class GroupTile(NamedTuple):
    """A work tile, with the group that it belongs to."""

    batch: jax.Array  # The group's number.
    part: int  # Always 0, since k is not split.
    m: jax.Array  # In `RowKernel` this is the tile's first row, and not its index.
    n: jax.Array
    group: Group
    steps_before: jax.Array  # The steps of the block's earlier tiles.
    invalid: jax.Array  # Whether any size is negative.


class Walk(NamedTuple):
    """How far a warpgroup has come. Each field counts what lies before the next group."""

    groups: jax.Array
    rows: jax.Array
    items: jax.Array  # The tiles of all the clusters.
    own_tiles: jax.Array  # Those of them that this block took.
    own_steps: jax.Array


@dataclasses.dataclass(frozen=True)
class GroupedKernel(MatmulKernel[GroupTile], abc.ABC):
    """The roles of both kernels. A subclass says how a group is cut into tiles."""

    plan: Tiles

    def roles(self, block: Block) -> Roles:
        def producer() -> None:
            self._walk(block, functools.partial(self.load_tile, block))
            self.round_loads_to_tf32(block)

        def compute_if_own(index: jax.Array, work: GroupTile) -> None:
            is_own = (index & 1) == block.warpgroup if self.plan.pingpong else True
            pl.when(is_own)(lambda: self.compute_tile(block, index, work))

        def consumer() -> None:
            end, invalid = self._walk(block, compute_if_own)
            self.even_out_turns(block, (block.warpgroup == 1) & ((end.own_tiles & 1) == 1))
            self.after_last_group(block, end.rows, invalid)

        return producer, consumer

    def _walk(
        self, block: Block, visit: Callable[[jax.Array, GroupTile], None]
    ) -> tuple[Walk, jax.Array]:
        """Visits this block's tiles. Returns the walk's end, and whether any size is negative."""
        plan, cluster, sizes = self.plan, lax.axis_index(GRID), block.inputs.group_sizes
        assert sizes is not None
        invalid = any_negative(plan.card.arch, sizes)

        def visit_group(before: Walk) -> Walk:
            number, start = before.groups, before.rows
            if plan.skips_empty_groups:
                number = next_with_rows(sizes, plan.grouped.groups, number)
            size = lax.min(sizes[number], plan.grouped.matmul.m - start)
            group = Group(number, start, lax.select(invalid, start, start + size))
            items, steps = before.items + self.items_in(group), self.steps_in(group)
            # This cluster takes the items `cluster`, `cluster + plan.clusters`, and so on.
            own_tiles, _ = divide(items - cluster + plan.clusters - 1, plan.clusters)

            @pl.loop(before.own_tiles, own_tiles)
            def _each_tile(index: jax.Array) -> None:
                m, n = self.position(group, cluster + index * plan.clusters - before.items)
                steps_before = before.own_steps + (index - before.own_tiles) * steps
                visit(index, GroupTile(number, 0, m, n, group, steps_before, invalid))

            own_steps = before.own_steps + (own_tiles - before.own_tiles) * steps
            return Walk(number + 1, group.stop, items, own_tiles, own_steps)

        zero = jnp.int32(0)
        start = Walk(zero, self.first_row(block), zero, zero, zero)
        end = lax.while_loop(lambda walk: walk.groups < plan.grouped.groups, visit_group, start)
        return end, invalid

    def first_row(self, block: Block) -> jax.Array:
        grouped, sizes = self.plan.grouped, block.inputs.group_sizes
        assert sizes is not None
        return first_row(sizes, grouped.groups, grouped.matmul.m)

    @abc.abstractmethod
    def items_in(self, group: Group) -> Index:
        """Returns how many tiles a group has, where a whole cluster's tile counts as one."""

    @abc.abstractmethod
    def position(self, group: Group, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns `m` and `n` for the group's tile of that number."""

    def steps_in(self, group: Group) -> Index:
        """Returns the length of the main loop for each of the group's tiles."""
        return self.plan.steps

    def after_last_group(self, block: Block, covered_rows: jax.Array, invalid: jax.Array) -> None:
        """Each consumer calls this once, after its last tile."""

    @property
    def prefetches(self) -> bool:
        return False  # Which weights come first depends on sizes that the kernel before may write.


# Rows times their groups' weights.


@dataclasses.dataclass(frozen=True)
class RowKernel(GroupedKernel):
    plan: RowTiles

    @property
    def name(self) -> str:
        return "pallas_ragged_dot"

    @property
    def one_producer_warp(self) -> bool:
        return self.plan.card.arch.inline_ptx  # Four warps would each walk through the groups.

    def items_in(self, group: Group) -> jax.Array:
        return group.row_tiles(self.plan.tile_m) * self.plan.cluster_tiles[1]

    def position(self, group: Group, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        plan = self.plan
        first_row, n = group.corner(item, plan.tile_m, plan.cluster_tiles[1], plan.panel)
        if plan.multicast == "a":
            n = 2 * n + lax.axis_index(CLUSTER)
        return first_row, n

    def load_stage(
        self, block: Block, work: GroupTile, step: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        k = self.k_tile(work, step)
        rows = in_batch(block.inputs.a, work)
        self.loaders.a.load(rows, (work.m, k * self.plan.tile_k), stage.a, full)
        self.load_weights(block, work, k, stage, full)

    def compute_tile(self, block: Block, index: jax.Array, work: GroupTile) -> None:
        compute = functools.partial(super().compute_tile, block, index, work)
        if self.plan.consumers_split_m:
            has_rows = self.writer(block, work).m_start < work.group.stop
            lax.cond(has_rows, compute, lambda: self._sit_out(block, index, work))
        else:
            compute()

    def _sit_out(self, block: Block, index: jax.Array, work: GroupTile) -> None:
        """Releases each stage of a tile without reading it."""
        loop = self.mainloop(block, index, work)

        def release(step: jax.Array, slot: jax.Array, carry: None) -> None:
            # In a cluster, one thread releases for all four warps. With no `wgmma` to hold them
            # together, a late warp would miss the stage's phase. This call includes a barrier.
            if self.plan.multicast != "none":
                plgpu.commit_smem()
            loop.release(slot)

        loop.each_stage(release, None)

    def out_matrix(self, out: Ref, work: GroupTile) -> Ref:
        return out.at[0]

    def writer(self, block: Block, work: GroupTile) -> ClippedWriter:
        in_first_tile = super().writer(block, work._replace(m=jnp.int32(0)))
        moved = dataclasses.replace(in_first_tile, m_start=work.m + in_first_tile.m_start)
        return ClippedWriter(**vars(moved), m_stop=work.group.stop)

    def after_last_group(self, block: Block, covered_rows: jax.Array, invalid: jax.Array) -> None:
        self._fill(block, covered_rows, jnp.int32(self.plan.problem.m), invalid)
        if self.plan.grouped.all_groups:
            self._fill(block, jnp.int32(0), self.first_row(block), invalid)

    def _fill(self, block: Block, start: jax.Array, stop: jax.Array, invalid: jax.Array) -> None:
        """Takes this consumer's share of some rows that no group covers."""
        plan, zero = self.plan, jnp.int32(0)

        @pl.when(start < stop)
        def _() -> None:
            block_index = lax.axis_index(GRID) * plan.cluster_size
            block_index += lax.axis_index(CLUSTER) if plan.cluster_size > 1 else 0
            rest = Group(zero, start, stop)
            writer = self.writer(block, GroupTile(zero, 0, start, zero, rest, zero, invalid))
            writer.fill(
                empty_value(invalid),
                start=start,
                consumer=block_index * CONSUMERS + block.warpgroup,
                consumers=plan.clusters * plan.cluster_size * CONSUMERS,
            )


@dataclasses.dataclass(frozen=True)
class ClippedWriter(TileWriter):
    """Stores no row from `m_stop` on. TMA clips only at an array's edge, so the threads store."""

    m_stop: jax.Array

    def store_slot(self, slot: Ref, out: Ref, m_start: jax.Array, n_start: jax.Array) -> None:
        plan = self.plan
        if plan.card.arch.inline_ptx:
            layout = smem.tiled(plan.out_dtype, 128)
            mosaic.store_rows(slot, layout, out, (m_start, n_start), self.m_stop)
            return
        # JAX's interpreter has only copies of a fixed size, so each bit of the row count gets one.
        height, width = plan.subtile
        rows = jnp.clip(self.m_stop - m_start, 0, height)

        def copy(size: int) -> None:
            first = rows & (-2 * size)  # The higher bits, which count the rows of larger copies.
            window = out.at[pl.ds(m_start + first, size), pl.ds(n_start, width)]
            plgpu.copy_smem_to_gmem(slot.at[pl.ds(first, size)], window, commit_group=False)

        for size in (2**bit for bit in range(height.bit_length())):
            pl.when((rows & size) != 0)(functools.partial(copy, size))
        plgpu.commit_smem_to_gmem_group()

    def fill(self, value: jax.Array, start: jax.Array, consumer: jax.Array, consumers: int) -> None:
        """Stores `value` in the rows from `start` to `m_stop`. All consumers share the subtiles."""
        plan, slot = self.plan, self.staging.at[0]
        height, width = plan.subtile
        values = jnp.full((WGMMA_M, plan.subtile_columns), value.astype(plan.out_dtype))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.write_slot(slot, [plgpu.layout_cast(values, ACCUMULATOR_LAYOUT)])
        plgpu.commit_smem()
        along_m, _ = divide(self.m_stop - start + height - 1, height)
        along_n = math.ceil(plan.out_columns / width)
        own_subtiles, _ = divide(along_m * along_n - consumer + consumers - 1, consumers)

        @pl.loop(0, own_subtiles)
        def _each_subtile(count: jax.Array) -> None:
            m, n = divide(consumer + count * consumers, along_n)
            self.store_slot(slot, self.outs[0], start + m * height, n * width)


# The gradient of each group's weights. The matmul's k runs over the group's rows.


@dataclasses.dataclass(frozen=True)
class GradientKernel(GroupedKernel):
    @property
    def name(self) -> str:
        return "pallas_ragged_dot_weight_gradient"

    def scratch(self) -> Scratch:
        landed = mosaic.as_ref(plgpu.Barrier(num_arrivals=self.copies_per_stage))
        return super().scratch()._replace(producer_barrier=landed)

    def items_in(self, group: Group) -> int:
        return self.plan.items // self.plan.problem.batch

    def position(self, group: Group, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        tiles = self.plan.cluster_tiles
        m, n = plgpu.planar_snake(item, tiles, 0, min(self.plan.panel, tiles[0]))
        return m, n

    def steps_in(self, group: Group) -> jax.Array:
        rows, tile_k = group.stop - self._first_loaded_row(group), self.plan.tile_k
        steps, _ = divide(rows + tile_k - 1, tile_k)
        return lax.max(steps, jnp.int32(1))

    def _first_loaded_row(self, group: Group) -> jax.Array:
        """Rounds a group's start down, since a tiled TMA copy starts only at a tile's edge."""
        operand, _ = self.plan.operands
        multiple = 8 if operand.axes[0] == "k" else operand.line
        return divide(group.start, multiple)[0] * multiple

    def mainloop(self, block: Block, index: jax.Array, work: GroupTile) -> Mainloop:
        return Mainloop(self.plan, block, index, self.steps_in(work.group), work.steps_before)

    def load_stage(
        self, block: Block, work: GroupTile, step: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        plan, group, landed = self.plan, work.group, block.scratch.producer_barrier
        assert landed is not None
        row = self._first_loaded_row(group) + step * plan.tile_k

        def load(loader: TileLoader, array: Ref, outer: jax.Array, tile: Ref, barrier: Ref) -> None:
            corner = loader.corner(outer, 0)
            corner[loader.operand.axes.index("k")] = row
            loader.load(array.at[0], corner, tile, barrier)

        def load_both(barrier: Ref) -> None:
            load(self.loaders.a, block.inputs.a, work.m, stage.a, barrier)
            load(self.loaders.b, block.inputs.b, work.n, stage.b, barrier)

        def load_and_clear() -> None:
            load_both(landed)
            plgpu.barrier_wait(landed)
            fill = empty_value(work.invalid).astype(plan.problem.dtype)
            for operand, tile in zip(plan.operands, (stage.a, stage.b), strict=True):
                _fill_outside(operand, tile, group.start - row, group.stop - row, fill)
            plgpu.commit_smem()
            for _ in range(self.copies_per_stage):  # These stand for the copies' own arrivals.
                plgpu.barrier_arrive(full)

        inside_group = (row >= group.start) & (row + plan.tile_k <= group.stop)
        lax.cond(inside_group, lambda: load_both(full), load_and_clear)


def _fill_outside(
    operand: Operand, tile: Ref, start: jax.Array, stop: jax.Array, fill: jax.Array
) -> None:
    """Overwrites a tile with `fill`, except from `start` to `stop` along k.

    It works in pieces that fit the producer's few registers.
    """
    shape, k_axis = (WGMMA_M, operand.line), operand.axes.index("k")
    across = tile.shape[1] // operand.line

    @pl.loop(0, tile.shape[0] // WGMMA_M * across)
    def _each_piece(piece: jax.Array) -> None:
        corner = [x * size for x, size in zip(divide(piece, across), shape, strict=True)]
        window = tile.at[*map(pl.ds, corner, shape)]
        k = plgpu.broadcasted_iota(jnp.int32, shape, k_axis, layout=ACCUMULATOR_LAYOUT)
        k += corner[k_axis]
        values = plgpu.load(window, layout=ACCUMULATOR_LAYOUT)
        window[...] = jnp.where((k >= start) & (k < stop), values, jnp.full(shape, fill))


# The plans. Where a count depends on the groups' sizes, they assume that each row picks its group
# at random.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(wgmma_plan.Plan):
    """The dense matmul's plan, adapted to a grouped problem."""

    grouped: GroupedProblem

    @property
    def shares_sm(self) -> bool:
        return False

    @property
    def skips_empty_groups(self) -> bool:
        """Whether a warp reads 32 sizes at once, to find the next group that has rows.

        In decoding most groups are empty, and reading their sizes one by one would delay the loads.
        """
        grouped = self.grouped
        sparse = grouped.busy_groups < 0.75 * grouped.groups
        return sparse and self.card.arch.inline_ptx and not grouped.weight_gradient

    @property
    def overhang(self) -> float:
        """The rows that are multiplied past the ends of groups, as a share of the real rows."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowTiles(Tiles):
    """The plan of `RowKernel`. `problem` has the rows of all the groups."""

    @property
    def consumers_split_m(self) -> bool:
        """Whether each consumer has half of a tile along m, so that one may have nothing to do."""
        return not (self.swap or self.pingpong)

    @property
    def overhang(self) -> float:
        per_group = self.tile_m / (4 if self.consumers_split_m else 2)
        return per_group * self.grouped.busy_groups / self.grouped.rows

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """The expected number of tiles along m, and the exact number along n."""
        tiles_m = self.grouped.rows * (1 + self.overhang) / self.tile_m
        return math.ceil(max(self.grouped.busy_groups, tiles_m)), super().cluster_tiles[1]

    @property
    def clusters(self) -> int:
        tiles_m = most_row_tiles(self.problem.m, self.grouped.groups, self.tile_m)
        return min(tiles_m * self.cluster_tiles[1], self.card.resident_clusters(self.cluster_size))

    @property
    def takes_turns(self) -> bool:
        return self.pingpong

    @property
    def out_columns(self) -> int:
        return round_up(self.problem.n, 16 // ITEMSIZE[self.out_dtype])

    @property
    def line_staging(self) -> bool:
        return False  # `ClippedWriter` reads tiles.

    @property
    def tiled_staging(self) -> bool:
        return self.card.arch.inline_ptx

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """The rows count as ragged, because a tile may start at any of them."""
        a, b = wgmma_plan.operands_of(
            self.problem, self.tile_m, self.tile_n, self.tile_k, self.swap
        )
        swizzle = 128 if self.problem.format.in_registers else a.swizzle
        return dataclasses.replace(a, ragged=True, swizzle=swizzle), b


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientTiles(Tiles):
    """The plan of `GradientKernel`. `problem` has a matmul of average length for each group."""

    @property
    def smem_bytes(self) -> int:
        return super().smem_bytes + BARRIER_BYTES  # The producer has a barrier of its own.

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """Both are padded to whole tiles of the widest swizzle, which the producer can edit."""
        problem, rows = self.problem, self.grouped.matmul.m
        tf32 = problem.dtype == "float32"  # It needs k contiguous, so XLA transposes the operands.

        def operand(outer: int, tile: int) -> Operand:
            found = matrix(outer, rows, tile, self.tile_k, problem.dtype, k_major=tf32, copied=tf32)
            whole_tiles = found.swizzle == 128 and not found.ragged and found.shape[0] >= 8
            return found if whole_tiles else dataclasses.replace(found.padded(), swizzle=128)

        return operand(problem.m, self.tile_m), operand(problem.n, self.tile_n)
