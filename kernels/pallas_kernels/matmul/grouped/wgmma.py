"""The grouped matmul's geometry, as that of a dense one. Costs are those of random routing."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hopper import smem
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Roles
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER, GRID
from pallas_kernels.matmul import wgmma, wgmma_plan
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.scheduler import (
    Group,
    any_negative,
    empty_value,
    most_row_tiles,
    next_with_rows,
)
from pallas_kernels.matmul.operands import Operand, matrix
from pallas_kernels.matmul.plan import PlanOnMatmul
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.wgmma import Block, Mainloop, TileWriter, in_batch, loaders
from pallas_kernels.matmul.wgmma_plan import CONSUMERS

# The grouped matmul's geometry, as that of a dense one. Costs are those of random routing.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(wgmma_plan.Plan):
    grouped: GroupedProblem

    @property
    def k_tiles(self) -> int:
        """As far as stages go. The pipeline runs on from one tile to the next."""
        return max(self.steps, wgmma_plan.MOST_DEFAULT_STAGES)

    @property
    def steps(self) -> int:
        return math.ceil(self.problem.k / self.tile_k)

    @property
    def skips_empty_groups(self) -> bool:
        """In decoding most are empty, and reading their sizes one by one would delay the loads."""
        grouped = self.grouped
        sparse = grouped.busy_groups < 0.75 * grouped.groups
        return sparse and self.card.arch.inline_ptx and not grouped.weight_gradient

    @property
    def overhang(self) -> float:
        """The rows that an average group multiplies past its end, over its own."""
        return 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowTiles(Tiles):
    """Each group's tiles start at its first row, wherever that is."""

    @property
    def halves(self) -> bool:
        """Whether the consumers split a tile's rows, so that one that gets none can sit it out."""
        return not (self.swap or self.pingpong)

    @property
    def overhang(self) -> float:
        return self.tile_m / (4 if self.halves else 2) * self.grouped.busy_groups / self.problem.m

    @property
    def cluster_tiles(self) -> tuple[int, int]:
        """On average."""
        tiles_m = self.problem.m * (1 + self.overhang) / self.tile_m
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
    def stages_tiled(self) -> bool:
        return self.card.arch.inline_ptx

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        a, b = wgmma_plan.operands_of(
            self.problem, self.tile_m, self.tile_n, self.tile_k, self.swap
        )
        swizzle = 128 if self.problem.format.in_registers else a.swizzle
        return dataclasses.replace(a, ragged=True, swizzle=swizzle), b


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientTiles(Tiles):
    """`problem` is the typical one."""

    @property
    def smem_bytes(self) -> int:
        return super().smem_bytes + 8  # The producer's own barrier.

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """In whole tiles of the widest swizzle, which the producer can edit."""
        problem, rows = self.problem, self.grouped.matmul.m
        tf32 = problem.dtype == "float32"

        def operand(outer: int, tile: int) -> Operand:
            found = matrix(outer, rows, tile, self.tile_k, problem.dtype, tf32, copied=tf32)
            whole = found.swizzle == 128 and not found.ragged and found.shape[0] >= 8
            return found if whole else dataclasses.replace(found.padded(), swizzle=128)

        return operand(problem.m, self.tile_m), operand(problem.n, self.tile_n)


type Plan = PlanOnMatmul[GroupedProblem, MatmulConfig, Tiles]


# A block that finds its tiles by walking through the groups.
#
# Each warpgroup reads the sizes once, in order. Tiles are numbered on from one group to the next,
# and the clusters take them in turn.


class GroupTile(NamedTuple):
    """A `WorkTile` whose `batch` is its group's number. `before` is as for `Mainloop`.

    It is `invalid` if any size is negative.
    """

    batch: jax.Array
    part: int
    m: jax.Array
    n: jax.Array
    group: Group
    before: jax.Array
    invalid: jax.Array


@dataclasses.dataclass(frozen=True)
class GroupedBlock(Block):
    """The last of `gmems` has the sizes. A subclass says how a group is cut into tiles."""

    plan: Tiles

    def _items(self, group: Group) -> Any:
        """How many tiles the group has, each the size of a cluster's."""
        raise NotImplementedError

    def _corner(self, group: Group, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`m` and `n` of the group's tile of that number."""
        raise NotImplementedError

    def _steps(self, group: Group) -> Any:
        return self.plan.steps

    def _finish(self, rows: jax.Array, invalid: jax.Array) -> None:
        """Each consumer calls this last, with the rows that the groups cover."""

    def roles(self) -> Roles:
        def producer() -> None:
            self._each_tile(lambda index, work: self._produce(index, work, self.gmems))

        def consume(index: jax.Array, work: GroupTile) -> None:
            own = (index & 1) == self.warpgroup if self.plan.pingpong else True
            pl.when(own)(lambda: self._consume(index, work))

        def consumer() -> None:
            rows, count, invalid = self._each_tile(consume)
            self._even_out_turns((self.warpgroup == 1) & ((count & 1) == 1))
            self._finish(rows, invalid)

        return producer, consumer

    def _each_tile(self, visit: Callable[[jax.Array, Any], None]) -> tuple[jax.Array, ...]:
        """Returns the rows that the groups cover, this block's count of tiles, and `invalid`."""
        plan, cluster, sizes = self.plan, lax.axis_index(GRID), self.gmems[-1]
        invalid = any_negative(plan.card.arch, sizes)

        def each_group(state: Any) -> Any:
            number, start, first_item, first_index, before = state
            if plan.skips_empty_groups:
                number = next_with_rows(sizes, number)
            size = lax.min(sizes[number], plan.grouped.matmul.m - start)
            group = Group(number, start, lax.select(invalid, start, start + size))
            last_item, steps = first_item + self._items(group), self._steps(group)
            last_index, _ = divide(last_item - cluster + plan.clusters - 1, plan.clusters)

            @pl.loop(first_index, last_index)
            def _each(index: jax.Array) -> None:
                corner = self._corner(group, cluster + index * plan.clusters - first_item)
                earlier = before + (index - first_index) * steps
                visit(index, GroupTile(number, 0, *corner, group, earlier, invalid))

            before += (last_index - first_index) * steps
            return number + 1, group.stop, last_item, last_index, before

        _, rows, _, count, _ = lax.while_loop(
            lambda state: state[0] < plan.grouped.groups, each_group, (jnp.int32(0),) * 5
        )
        return rows, count, invalid


# Rows times their groups' weights. A tile's `m` is its first row.
#
# A group's last tile also multiplies the rows that follow, and does not store them.


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=0)
def execute(plan: Plan, x: jax.Array, y: jax.Array, scales: Any, sizes: jax.Array) -> jax.Array:
    if isinstance(plan.tiles, RowTiles):
        return forward_launch(plan.tiles, x, y, scales, sizes)
    return weight_gradient_launch(plan.tiles, x, y, sizes)


def forward_launch(
    plan: RowTiles, x: jax.Array, w: jax.Array, scales: Any, sizes: jax.Array
) -> jax.Array:
    operands, epilogue = plan.kernel_inputs(x[None], w, scales)
    flow = dataclasses.replace(
        wgmma.dataflow(plan),
        name="pallas_ragged_dot",
        load=functools.partial(_load_stage, plan),
        out_matrix=lambda out_gmem, work: out_gmem.at[0],
        prefetch=None,  # Which weights come first depends on the kernel before.
    )
    (out,), _ = wgmma.run(plan, flow, plan.scheduler, [*operands, sizes], epilogue, RowBlock)
    return out[0, :, : plan.problem.n]


def _load_stage(plan: RowTiles, gmems: Any, stage: Any, work: Any, k: Any, barrier: Ref) -> None:
    for nth, loader in enumerate(loaders(plan)):
        corner = loader.corner(work.n, k) if nth else (work.m, k * plan.tile_k)
        loader.load(in_batch(gmems[nth], work), corner, stage[nth], barrier)


@dataclasses.dataclass(frozen=True)
class RowBlock(GroupedBlock):
    plan: RowTiles
    producer_warp = True  # Four warps would each walk through the groups.

    def _items(self, group: Group) -> jax.Array:
        return group.row_tiles(self.plan.tile_m) * self.plan.cluster_tiles[1]

    def _corner(self, group: Group, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        plan = self.plan
        m, n = group.corner(item, plan.tile_m, plan.cluster_tiles[1], plan.panel)
        return m, 2 * n + lax.axis_index(CLUSTER) if plan.multicast == "a" else n

    def _consume(self, index: jax.Array, work: GroupTile) -> None:
        consume = functools.partial(super()._consume, index, work)
        if self.plan.halves:
            has_rows = self._writer(work).m_start < work.group.stop
            lax.cond(has_rows, consume, lambda: self._mainloop(work).skip(index))
        else:
            consume()

    def _writer(self, work: GroupTile) -> "ClippedWriter":
        whole = super()._writer(work._replace(m=jnp.int32(0)))
        fields: Any = vars(whole) | {"m_start": work.m + whole.m_start}
        return ClippedWriter(**fields, stop=work.group.stop)

    def _finish(self, rows: jax.Array, invalid: jax.Array) -> None:
        plan, zero = self.plan, jnp.int32(0)

        @pl.when(rows < plan.problem.m)
        def _() -> None:
            block = lax.axis_index(GRID) * plan.cluster_size
            block += lax.axis_index(CLUSTER) if plan.cluster_size > 1 else 0
            rest = Group(zero, rows, jnp.int32(plan.problem.m))
            writer = self._writer(GroupTile(zero, 0, rows, zero, rest, zero, invalid))
            consumers = plan.clusters * plan.cluster_size * CONSUMERS
            writer.fill(empty_value(invalid), rows, block * CONSUMERS + self.warpgroup, consumers)


@dataclasses.dataclass(frozen=True)
class ClippedWriter(TileWriter):
    """Stores no row from `stop` on. TMA cannot clip there, so the threads store."""

    stop: jax.Array

    def fill(self, value: jax.Array, start: jax.Array, rank: jax.Array, ranks: int) -> None:
        """Stores `value` in this consumer's share of the rows from `start` on."""
        (rows, columns), slot = self.plan.subtile, self.out_smem.at[0]
        values = jnp.full((WGMMA_M, self._width), value.astype(self.plan.out_dtype))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self._stage(slot, [plgpu.layout_cast(values, plgpu.Layout.WGMMA)])
        plgpu.commit_smem()
        across = math.ceil(self.plan.out_columns / columns)
        subtiles = divide(self.stop - start + rows - 1, rows)[0] * across

        @pl.loop(0, divide(subtiles - rank + ranks - 1, ranks)[0])
        def _(nth: jax.Array) -> None:
            row, column = divide(rank + nth * ranks, across)
            self._send(slot, self.out_gmems[0], start + row * rows, column * columns)

    def _send(self, slot: Ref, out_gmem: Ref, m_start: jax.Array, n_start: jax.Array) -> None:
        plan = self.plan
        if plan.card.arch.inline_ptx:
            layout = smem.tiled(plan.out_dtype, 128)
            mosaic.store_rows(slot, layout, out_gmem, (m_start, n_start), self.stop)
            return
        # Without inline code, each bit of the rows' count is a copy.
        rows, columns = plan.subtile
        count = jnp.clip(self.stop - m_start, 0, rows)

        def copy(size: int) -> None:
            first = count & -2 * size
            window = out_gmem.at[pl.ds(m_start + first, size), pl.ds(n_start, columns)]
            plgpu.copy_smem_to_gmem(slot.at[pl.ds(first, size)], window, commit_group=False)

        for size in (2**bit for bit in range(rows.bit_length())):
            pl.when((count & size) != 0)(functools.partial(copy, size))
        plgpu.commit_smem_to_gmem_group()


# The gradient of each group's weights: a matmul that sums over the group's rows.
#
# A group's first and last stages also hold its neighbours' rows. The producer waits for such a
# stage itself, and clears those rows of both operands, since 0 times a neighbour's NaN would be
# NaN. The consumers run the dense main loop. An empty group takes one stage, all of it cleared.


def weight_gradient_launch(
    plan: Tiles, x: jax.Array, grad: jax.Array, sizes: jax.Array
) -> jax.Array:
    sides = zip(plan.operands, (x, grad), strict=True)
    operands = [operand.arrange(array[None], k_first=True) for operand, array in sides]
    flow = dataclasses.replace(
        wgmma.dataflow(plan),
        name="pallas_ragged_dot_weight_gradient",
        prefetch=None,
        scratch=plgpu.Barrier(num_arrivals=len(operands)),
    )
    (out,), _ = wgmma.run(plan, flow, plan.scheduler, [*operands, sizes], Epilogue(), GradientBlock)
    return out[..., : plan.problem.n]


@dataclasses.dataclass(frozen=True)
class GradientBlock(GroupedBlock):
    def _items(self, group: Group) -> int:
        return self.plan.items // self.plan.problem.batch

    def _corner(self, group: Group, item: jax.Array) -> tuple[jax.Array, jax.Array]:
        tiles = self.plan.cluster_tiles
        m, n = plgpu.planar_snake(item, tiles, 0, min(self.plan.panel, tiles[0]))
        return m, n

    def _first_row(self, group: Group) -> jax.Array:
        """TMA starts only at the edge of one of the buffer's tiles."""
        operand = self.plan.operands[0]
        multiple = 8 if operand.axes[0] == "k" else operand.line
        return divide(group.start, multiple)[0] * multiple

    def _steps(self, group: Group) -> jax.Array:
        rows, tile_k = group.stop - self._first_row(group), self.plan.tile_k
        return lax.max(divide(rows + tile_k - 1, tile_k)[0], jnp.int32(1))

    def _mainloop(self, work: GroupTile) -> Mainloop:
        steps = self._steps(work.group)
        return dataclasses.replace(super()._mainloop(work), steps=steps, before=work.before)

    def _produce(self, index: jax.Array, work: GroupTile, operands: Sequence[Ref]) -> None:
        plan, group, landed = self.plan, work.group, self.own_scratch

        def load(step: jax.Array, slot: jax.Array, full: Ref) -> None:
            stage = [buffer.at[slot] for buffer in self.buffers[0]]
            row = self._first_row(group) + step * plan.tile_k

            def copy(barrier: Ref) -> None:
                for side, (loader, outer) in enumerate(zip(loaders(plan), work[2:4], strict=True)):
                    corner = loader.corner(outer, 0)
                    corner[loader.operand.axes.index("k")] = row
                    loader.load(operands[side].at[0], corner, stage[side], barrier)

            def copy_and_clear() -> None:
                copy(landed)
                plgpu.barrier_wait(landed)
                fill = empty_value(work.invalid).astype(plan.problem.dtype)
                for operand, tile in zip(plan.operands, stage, strict=True):
                    _keep_only(operand, tile, group.start - row, group.stop - row, fill)
                plgpu.commit_smem()
                for _ in stage:  # In place of each copy's arrival.
                    plgpu.barrier_arrive(full)

            whole = (row >= group.start) & (row + plan.tile_k <= group.stop)
            lax.cond(whole, functools.partial(copy, full), copy_and_clear)

        self._mainloop(work).produce(index, load)


def _keep_only(
    operand: Operand, tile: Ref, start: jax.Array, stop: jax.Array, fill: jax.Array
) -> None:
    """Fills the rest of a tile along k, in pieces that fit the producer's few registers."""
    shape, axis, layout = (WGMMA_M, operand.line), operand.axes.index("k"), plgpu.Layout.WGMMA
    across = tile.shape[1] // operand.line

    @pl.loop(0, tile.shape[0] // WGMMA_M * across)
    def _(piece: jax.Array) -> None:
        corner: Any = [x * size for x, size in zip(divide(piece, across), shape, strict=True)]
        window = tile.at[*map(pl.ds, corner, shape)]
        k = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) + corner[axis]
        values = plgpu.load(window, layout=layout)
        window[...] = jnp.where((k >= start) & (k < stop), values, jnp.full(shape, fill))
