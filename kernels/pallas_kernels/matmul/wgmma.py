"""Launches the matmul kernel, which has one producer and two consumer warpgroups a block.

Another op that can be cut into the same tiles brings a `Dataflow` of its own.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref, round_loads_to_tf32
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Arch
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.smem import transposed
from pallas_kernels.hopper.warp_specialized import WGMMA_M, OrderBarrier, Pipeline, Roles
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER, GRID, WARPGROUP
from pallas_kernels.matmul import plan as matmul_plan
from pallas_kernels.matmul import prologue
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import GROUP, Converted, Groups
from pallas_kernels.matmul.operands import Operand, pad_to
from pallas_kernels.matmul.plan import Stored, TileScheduler, WorkTile
from pallas_kernels.matmul.wgmma_plan import CONSUMERS, INPUT_SLOTS, OUT_SLOTS, STRIP, Plan

# Takes an operand's tiles to shared memory, where `wgmma` reads them in tiles of 8 rows.
#
# One TMA copy makes such tiles, but only from an array that divides into them. A ragged array takes
# a copy for each swizzle line of the tile's width. At that width, plain rows are tiles too.


BOX_ROWS = 256  # The most that one TMA copy takes.


@dataclasses.dataclass(frozen=True)
class TileLoader:
    operand: Operand
    multicast: bool
    arch: Arch

    @property
    def copies(self) -> int:
        return 1

    def buffer(self, stages: int) -> Any:
        operand = self.operand
        if not operand.swizzle:
            return plgpu.SMEM((stages, *operand.tile), operand.dtype)
        return smem.tiles(stages, operand.tile, operand.dtype, operand.swizzle)

    def load(self, gmem: Ref, corner: Sequence[Any], stage: Ref, barrier: Ref) -> None:
        self._copy(gmem, corner, stage, barrier)

    def prefetch(self, gmem: Ref, corner: Sequence[Any]) -> None:
        """Starts a tile on its way to L2."""
        tile = self.operand.tile
        box = [size if size <= BOX_ROWS else math.gcd(size, BOX_ROWS) for size in tile]
        for offsets in itertools.product(*map(range, [0] * len(tile), tile, box)):
            starts = (start + offset for start, offset in zip(corner, offsets, strict=True))
            plgpu.async_prefetch(gmem.at[*map(pl.ds, starts, box)])

    def corner(self, outer: Any, k: Any) -> list[Any]:
        """Of the tile that is the `outer`th along m or n, and the `k`th along k."""
        index, operand = {"outer": outer, "k": k, "fixed": 0}, self.operand
        return [index[axis] * size for axis, size in zip(operand.axes, operand.tile, strict=True)]

    def tiles(self, stage: Ref) -> Ref:
        return stage

    def _copy(self, gmem: Ref, corner: Sequence[Any], target: Ref, barrier: Ref) -> None:
        window = gmem.at[*map(pl.ds, corner, target.shape)]
        cluster = CLUSTER if self.multicast else None
        plgpu.copy_gmem_to_smem(window, target, barrier, collective_axes=cluster)


class LineLoader(TileLoader):
    @property
    def _box_rows(self) -> int:
        """A multicast halves them, and each half must be whole tiles."""
        rows, step = self.operand.tile[0], 16 if self.multicast else 8
        return max(count for count in range(step, BOX_ROWS + 1, step) if rows % count == 0)

    @property
    def _offsets(self) -> list[tuple[int, int]]:
        (rows, width), line = self.operand.tile, self.operand.line
        return list(itertools.product(range(0, rows, self._box_rows), range(0, width, line)))

    @property
    def copies(self) -> int:
        return len(self._offsets)

    def buffer(self, stages: int) -> Any:
        operand, (rows, width) = self.operand, self.operand.tile
        shape = (stages, width // operand.line, rows, operand.line)
        return smem.line_stages(shape, operand.dtype, self.arch)

    def load(self, gmem: Ref, corner: Sequence[Any], stage: Ref, barrier: Ref) -> None:
        for row, column in self._offsets:
            rows = smem.as_rows(stage.at[column // self.operand.line])
            target = rows.at[pl.ds(row, self._box_rows)]
            self._copy(gmem, (corner[0] + row, corner[1] + column), target, barrier)

    def tiles(self, stage: Ref) -> Ref:
        return mosaic.as_ref(Lines(stage))


@dataclasses.dataclass(frozen=True)
class Lines:
    """Stands for a stage's ref, but gives only windows that are exactly one line wide."""

    stage: Ref

    @property
    def at(self) -> "Lines":
        return self

    def __getitem__(self, window: tuple[Any, pl.Slice]) -> Ref:
        (rows, columns), line = window, self.stage.shape[-1]
        assert columns.size == line, "the plan should have padded this operand"
        return smem.as_tiles(self.stage.at[columns.start // line]).at[rows]


def loaders(plan: Plan) -> list[TileLoader]:
    """For a, b and any staged scales. Without ref layouts, any array loads in one copy."""
    arch = plan.card.arch
    by_lines = LineLoader if arch.ref_layouts else TileLoader
    return [
        (by_lines if operand.ragged else TileLoader)(operand, plan.multicast == name, arch)
        for name, operand in zip(("a", "b", "scales"), plan.staged, strict=False)
    ]


def stage_tiles(plan: Plan, smems: Sequence[Ref], slot: Any) -> list[Ref]:
    """One stage of each buffer, as `wgmma` reads it."""
    return [x.tiles(ref.at[slot]) for x, ref in zip(loaders(plan), smems, strict=True)]


# The main loop over k, in which one `wgmma` runs while the next is prepared.


# Given a slot, issues one `wgmma` each time that it is advanced.
type Mmas = Callable[[jax.Array], Iterator[None]]


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A block's `index`-th work tile takes `steps` consecutive slots of the pipeline.

    Where tiles differ in their steps, `before` is the sum of those of the earlier tiles.
    """

    pipeline: Pipeline
    steps: Any
    pingpong: bool
    # Whether consumers read stages into registers, which TMA does not see without a fence.
    register_reads: bool
    before: jax.Array | None = None

    @property
    def in_flight(self) -> int:
        """How many `wgmma`s run on while the next is prepared, and so how late a slot is freed."""
        return min(1, self.pipeline.stages - 1)

    def produce(self, index: jax.Array, load: Callable[[jax.Array, jax.Array, Ref], None]) -> None:
        """Calls `load(step, slot, barrier)` for each step of a tile, as slots come free."""

        def produce_slot(step: jax.Array, slot: jax.Array) -> jax.Array:
            self.pipeline.acquire(slot)
            load(step, slot, self._full(index, slot))
            return self._after(slot)

        lax.fori_loop(0, self.steps, produce_slot, self._first_slot(index))

    def consume(
        self,
        index: jax.Array,
        mmas: Mmas,
        unroll: int,
        turn: AbstractContextManager[None],
        fold: Callable[[jax.Array, Any], Any] = lambda slot, total: total,
        total: Any = None,
    ) -> Any:
        """Multiplies each stage of a tile, issuing within `turn`. No `wgmma` is left running.

        While a stage's first `wgmma` runs, `fold(slot, total)` may read it. Returns the last total.
        """

        def consume_slot(slot: jax.Array, previous: jax.Array | None, total: Any) -> Any:
            plgpu.barrier_wait(self._full(index, slot))
            for issued, _ in enumerate(mmas(slot)):
                plgpu.wgmma_wait(self.in_flight)
                if self.in_flight and issued == 0 and previous is not None:
                    self._release(previous)
                if issued == 0:
                    total = fold(slot, total)
            if not self.in_flight:
                self._release(slot)
            return slot, total

        def advance(state: Any, count: int) -> Any:
            for _ in range(count):
                state = consume_slot(self._after(state[0]), *state)
            return state

        rounds, rest = divmod(self.steps - 1, unroll) if unroll > 1 else (self.steps - 1, 0)
        with turn:
            state = consume_slot(self._first_slot(index), None, total)
            state = advance(state, rest)  # Placed after the loop, these make ptxas serialise.
            if self.before is not None or rounds:
                state = lax.fori_loop(0, rounds, lambda _, state: advance(state, unroll), state)
        last, total = state
        if self.in_flight:
            plgpu.wgmma_wait(0)
            self._release(last)
        return total

    def consume_serially(self, index: jax.Array, add: Callable[..., Any], total: Any) -> Any:
        """Calls `add(step, slot, total, release)` on each stage, and returns the last total."""

        def consume_slot(step: jax.Array, state: Any) -> Any:
            slot, total = state
            plgpu.barrier_wait(self._full(index, slot))
            return self._after(slot), add(step, slot, total, lambda: self._release(slot))

        return lax.fori_loop(0, self.steps, consume_slot, (self._first_slot(index), total))[1]

    def skip(self, index: jax.Array) -> None:
        """Releases each stage of a tile unread."""

        def pass_on(step: jax.Array, slot: jax.Array, total: None, release: Any) -> None:
            # In a cluster, one thread releases for all four warps. With no `wgmma` to hold them
            # together, a late one would miss the stage's phase.
            if self.pipeline.multicast:
                plgpu.commit_smem()
            release()

        self.consume_serially(index, pass_on, None)

    def _release(self, slot: jax.Array) -> None:
        if self.register_reads:
            plgpu.commit_smem()
        self.pipeline.free(slot)

    def _full(self, index: jax.Array, slot: jax.Array) -> Ref:
        if self.pingpong:
            slot += lax.rem(index, jnp.int32(CONSUMERS)) * self.pipeline.stages
        return self.pipeline.full.at[slot]

    def _first_slot(self, index: jax.Array) -> jax.Array:
        stages = self.pipeline.stages
        before = index * (self.steps % stages) if self.before is None else self.before
        return lax.rem(before, jnp.int32(stages))

    def _after(self, slot: jax.Array) -> jax.Array:
        stages = self.pipeline.stages
        if stages.bit_count() == 1:
            return (slot + 1) & (stages - 1)
        return lax.select(slot == stages - 1, jnp.int32(0), slot + 1)


# For operands that both have scales: applies those, and promotes partial sums to float32.
#
# Consumers read the scales straight from global memory, so any shape will do with no copy. A
# block's loads are issued before its `wgmma`s and used after them, and neighbours along k share a
# sector.


LAYOUT = plgpu.Layout.WGMMA


@dataclasses.dataclass(frozen=True)
class Scales:
    """The scales of one consumer's part of a tile. `gmems` and `starts` are a's, then b's."""

    plan: Plan
    gmems: Sequence[Ref]  # Each (outer, k).
    starts: Sequence[jax.Array]

    def zeros(self) -> list[jax.Array]:
        zero = jnp.zeros((WGMMA_M, self.plan.columns), jnp.float32)
        return [plgpu.layout_cast(zero, LAYOUT)] * (self.plan.consumer_rows // WGMMA_M)

    def promote(
        self,
        stage: Sequence[Ref],
        groups: Groups,
        k: jax.Array,
        totals: Sequence[jax.Array],
        release: Callable[[], None],
    ) -> list[jax.Array]:
        """Adds the products of the `k`th tile along k, and releases its stage when they are in."""
        plan, totals = self.plan, list(totals)
        assert plan.promotion
        blocks = plan.tile_k // plan.promotion
        for block in range(blocks):
            factors = self._factors(k * blocks + block)
            ks = pl.ds(block * plan.promotion, plan.promotion)
            for index, group in enumerate(groups):
                part = self._product(stage, group, ks)
                if (block, index) == (blocks - 1, len(groups) - 1):
                    release()
                totals[index] += _times(part, factors[index])
        return totals

    def finish(self, totals: Sequence[jax.Array]) -> list[jax.Array]:
        """Applies the scales that are the same all along k."""
        return list(map(_times, totals, self._factors(None)))

    def _product(self, stage: Sequence[Ref], group: Any, ks: pl.Slice) -> jax.Array:
        plan, format = self.plan, self.plan.problem.format

        def multiply(acc: Ref) -> jax.Array:
            for nth, (left, right) in enumerate(_windows(plan, stage, group, ks)):
                plgpu.wgmma(acc, left, right)
                if nth == 0:  # It counts the depth in 16-bit values.
                    depth = left.shape[1] * ITEMSIZE[plan.problem.dtype] // 2
                    mosaic.overwrite_accumulator(plan.card.arch, depth)
            return warp_specialized.result(acc)

        return warp_specialized.with_accumulators(multiply, plan.columns, dtype=format.accumulator)

    def _factors(self, block: jax.Array | None) -> list[list[tuple[jax.Array, int]]]:
        """For each accumulator, its scales at this block of k, and the axes that they run along."""
        plan, count = self.plan, self.plan.consumer_rows // WGMMA_M
        factors: list[list[tuple[jax.Array, int]]] = [[] for _ in range(count)]
        for side, ref in enumerate(self.gmems):
            if (ref.shape[1] == 1) != (block is None):
                continue
            axis = self._accumulator_axis(side)
            of_columns: Any = self._load(side, 0, plan.columns, block) if axis else None
            for index in range(count):
                own = of_columns if axis else self._load(side, index * WGMMA_M, WGMMA_M, block)
                factors[index].append((own, axis))
        return factors

    def _accumulator_axis(self, side: int) -> int:
        """Returns the axis that the scales of a (side 0) or of b (side 1) run along."""
        return 1 - side if self.plan.swap else side

    def _load(self, side: int, offset: int, size: int, block: jax.Array | None) -> Any:
        """A vector, or a scalar if they are all one. Past an edge, any value in bounds will do."""
        plan, ref, start = self.plan, self.gmems[side], self.starts[side] + offset
        k = 0 if block is None else lax.min(block, jnp.int32(ref.shape[1] - 1))
        extent = (plan.problem.m, plan.problem.n)[side]
        if ref.shape[0] == 1 or extent == 1:
            return ref[0, k]
        if ref.shape[0] < extent:
            outer, _ = divide(start, plan.problem.format.scale_block or 1)
            return ref[lax.min(outer, jnp.int32(ref.shape[0] - 1)), k]
        layout = LAYOUT.reduce(1 - self._accumulator_axis(side))
        if plan.card.arch.inline_ptx:
            return mosaic.load_clamped(ref, [(start, 0, 1), (k, 0, 0)], (size,), layout)
        return plgpu.load(ref.at[pl.ds(start, size), k], layout=layout, optimized=False)


def _times(x: jax.Array, factors: Sequence[tuple[jax.Array, int]]) -> jax.Array:
    """Scalars go into a vector first, which leaves one multiplication for each value of x."""
    x = x.astype(jnp.float32)
    scalars = [factor for factor, _ in factors if not factor.ndim]
    vectors = [(factor, axis) for factor, axis in factors if factor.ndim]
    if not vectors:
        return x * functools.reduce(operator.mul, scalars) if scalars else x
    for vector, axis in vectors:
        wide = lax.broadcast_in_dim(vector * scalars.pop() if scalars else vector, x.shape, [axis])
        x *= plgpu.layout_cast(wide, LAYOUT)
    return x


# Runs a matmul's prologue: a block writes its own copy of a's row, and TMA loads it as usual.


# TMA reads through L2, so the stores must have reached it, and in the other proxy.
_PUBLISH = "fence.acq_rel.gpu; fence.proxy.async.global;"


class Scratch(NamedTuple):
    warp_sums: Ref
    written: Ref  # The barrier that the producer waits on.

    @classmethod
    def types(cls) -> "Scratch":
        return cls(mosaic.as_ref(plgpu.SMEM((4,), "float32")), mosaic.as_ref(plgpu.Barrier()))


def rows_type(plan: Plan) -> jax.ShapeDtypeStruct:
    blocks = plan.clusters * plan.cluster_size
    return jax.ShapeDtypeStruct((blocks, 1, plan.problem.k), plan.problem.dtype)


def own_row(plan: Plan, rows: Ref) -> Ref:
    rank = lax.axis_index(CLUSTER) if plan.cluster_size > 1 else 0
    return rows.at[lax.axis_index(GRID) * plan.cluster_size + rank]


def write_row(plan: Plan, x: Ref, vectors: Sequence[Ref], rows: Ref, scratch: Scratch) -> None:
    """One warpgroup calls this."""
    row = own_row(plan, rows).at[0]
    prologue.compute_row(plan.problem, plan.card, x, vectors, row, scratch.warp_sums)
    mosaic.fence(plan.card.arch, _PUBLISH)
    plgpu.barrier_arrive(scratch.written)


# Brings the epilogue its input: a residual, or where to take an activation's derivative.


type Corner = tuple[jax.Array, jax.Array]  # Of a subtile, along m and n.

FEW_REGISTERS = 16  # An input that takes no more can wait in registers during the main loop.


def input_scratch_types(plan: Plan) -> list[Any] | None:
    if not plan.stages_epilogue_input:
        return None
    count = CONSUMERS * INPUT_SLOTS
    return [smem.tiles(count, plan.subtile, plan.out_dtype), plgpu.Barrier(num_barriers=count)]


class EpilogueInput:
    """One consumer's part of a tile. Making one starts its loads, so make it before the main loop.

    This one loads value by value, which works for any shape, type and layout.
    """

    def __init__(self, plan: Plan, gmem: Ref, corners: Sequence[Corner]) -> None:
        self._plan, self._gmem, self._corners = plan, gmem, corners
        early = plan.accumulator_registers <= FEW_REGISTERS
        self._loaded = [self._load(corner) for corner in corners if early]

    def read(self, index: int) -> list[jax.Array]:
        """A subtile, as one array for each accumulator in it."""
        return self._loaded[index] if self._loaded else self._load(self._corners[index])

    def release(self, index: int) -> None:
        """Call after `read` and a fence."""

    def _load(self, corner: Corner) -> list[jax.Array]:
        plan, (row, column) = self._plan, corner
        shape = (WGMMA_M, plan.subtile[0]) if plan.swap else plan.subtile
        stride = plan.row_group // WGMMA_M
        return [
            mosaic.load_clamped(
                self._gmem,
                [(row, int(plan.swap), 1), (column + parity, 1 - plan.swap, stride)],
                shape,
                plgpu.Layout.WGMMA,
            )
            for parity in range(stride)
        ]


@dataclasses.dataclass(frozen=True)
class StagedEpilogueInput:
    """The same by TMA. The first subtiles come to shared memory, and the rest wait in L2."""

    plan: Plan
    gmem: Ref
    corners: Sequence[Corner]
    consumer: jax.Array
    slots: Ref
    barriers: Ref

    def __post_init__(self) -> None:
        for index in range(len(self.corners)):
            if index < INPUT_SLOTS:
                self._load(index)
            else:
                plgpu.async_prefetch(self._window(index))

    def read(self, index: int) -> list[jax.Array]:
        plgpu.barrier_wait(self.barriers.at[self._slot(index)])
        slot = self.slots.at[self._slot(index)]
        view = smem.transposed(slot) if self.plan.swap else slot
        return [plgpu.load(view, layout=plgpu.Layout.WGMMA)]

    def release(self, index: int) -> None:
        if index + INPUT_SLOTS < len(self.corners):
            self._load(index + INPUT_SLOTS)

    def _load(self, index: int) -> None:
        slot = self._slot(index)
        plgpu.copy_gmem_to_smem(self._window(index), self.slots.at[slot], self.barriers.at[slot])

    def _slot(self, index: int) -> jax.Array:
        return self.consumer * INPUT_SLOTS + index % INPUT_SLOTS

    def _window(self, index: int) -> Ref:
        return self.gmem.at[*map(pl.ds, self.corners[index], self.plan.subtile)]


# Takes accumulators to global memory in subtiles, so that staging leaves room for stages.


def staging_type(plan: Plan) -> Any:
    rows, columns = plan.subtile
    slots = (CONSUMERS, OUT_SLOTS)
    if plan.paired and not plan.stages_tiled:
        return plgpu.SMEM((*slots, rows, columns // 2, 2), plan.out_dtype)
    if plan.stages_tiled:
        transforms = smem.tiled(plan.out_dtype, 128)
    else:
        transforms = (plgpu.SwizzleTransform(span),) if (span := _row_swizzle(plan)) else ()
    return plgpu.SMEM((*slots, rows, columns), plan.out_dtype, transforms=transforms)


def _row_swizzle(plan: Plan) -> int | None:
    """The swizzle of an untiled subtile whose rows are one span.

    One wider than the output takes any span. Unswizzled, it could equal the stride between a
    convolution's rows, and be stored linearly over the pixels that lie between them.
    """
    span = plan.subtile[1] * ITEMSIZE[plan.out_dtype]
    spans = smem.SWIZZLES if plan.subtile[1] > plan.out_columns else (128,)
    return span if span in spans and not plan.paired else None


def _stores_linearly(plan: Plan) -> bool:
    """Whether Mosaic may store a subtile with a linear copy, in place of a tiled one.

    It does so for an unswizzled subtile that spans whole rows. A linear copy is clipped only at the
    end of the whole array, so an overhang would land on the next row or the next matrix.
    """
    return plan.subtile[1] == plan.out_columns and not (plan.stages_tiled or _row_swizzle(plan))


@dataclasses.dataclass(frozen=True)
class TileWriter:
    """Stores one consumer's part of a tile, whose corner is at (`m_start`, `n_start`)."""

    plan: Plan
    out_gmems: Sequence[Ref]  # The result, and the linear part if that is saved.
    out_smem: Ref
    epilogue: Epilogue[Ref]  # Its vectors are those of this tile's matrix.
    m_start: jax.Array
    n_start: jax.Array

    @property
    def _width(self) -> int:
        """The accumulators' columns in one subtile."""
        return self.plan.subtile[0 if self.plan.swap else 1]

    @property
    def _subtiles(self) -> list[tuple[int, int]]:
        """The first column and row of each, as `wgmma` has them."""
        plan = self.plan
        columns = range(0, plan.columns, self._width)
        return list(itertools.product(columns, range(0, plan.consumer_rows, plan.row_group)))

    def corners(self) -> list[Corner]:
        offsets = ((c, r) if self.plan.swap else (r, c) for c, r in self._subtiles)
        return [(self.m_start + m, self.n_start + n) for m, n in offsets]

    def prefetch(self) -> list[Epilogue[jax.Array]]:
        """When swapped, an accumulator's scales and bias are two registers: load them early."""
        plan = self.plan
        if not plan.swap:
            return []
        starts = range(0, plan.consumer_rows, plan.row_group)
        parities = (0, 1) if plan.paired else (None,)
        return [self._vectors(s, plan.row_group, p) for s in starts for p in parities]

    def store(
        self,
        prefetched: Sequence[Epilogue[jax.Array]],
        epilogue_input: EpilogueInput | StagedEpilogueInput | None,
        values: Sequence[jax.Array],
    ) -> None:
        plan, width, stores = self.plan, self._width, itertools.count()
        for index, ((column, row), corner) in enumerate(
            zip(self._subtiles, self.corners(), strict=True)
        ):
            accs = range(row // WGMMA_M, (row + plan.row_group) // WGMMA_M)
            vectors = [
                prefetched[i] if plan.swap else self._vectors(column, width, None) for i in accs
            ]
            inputs = epilogue_input.read(index) if epilogue_input else [None for _ in accs]
            sums = [values[acc][:, column : column + width] for acc in accs]
            results = zip(*map(self._finish, sums, vectors, inputs), strict=True)
            for out_gmem, parts in zip(self.out_gmems, results, strict=True):
                count = next(stores)
                # The previous tile may have ended on either slot.
                plgpu.wait_smem_to_gmem(OUT_SLOTS - 1 if count else 0, wait_read_only=True)
                slot = self.out_smem.at[count % OUT_SLOTS]
                self._stage(slot, parts)
                plgpu.commit_smem()
                self._send(slot, out_gmem, *corner)
            if epilogue_input:
                epilogue_input.release(index)

    def _vectors(self, offset: int, size: int, parity: int | None) -> Epilogue[jax.Array]:
        layout = plgpu.Layout.WGMMA.reduce(1 if self.plan.swap else 0)
        first, stride = self.n_start + offset, 1 if parity is None else 2
        start, size = first if parity is None else first >> 1, size // stride

        def load(ref: Ref) -> jax.Array:
            # A column past the edge is never stored, so any value in bounds will do for it.
            if ref.size % (size * stride):
                return mosaic.load_clamped(
                    ref, [(first + (parity or 0), 0, stride)], (size,), layout
                )
            window = pl.ds(pl.multiple_of(lax.min(start, ref.shape[0] - size), size), size)
            view = ref.at[window] if parity is None else ref.at[window, parity]
            return plgpu.load(view, layout=layout, optimized=False)

        return self.epilogue.load_vectors(load)

    def _finish(
        self, value: jax.Array, vectors: Epilogue[jax.Array], epilogue_input: jax.Array | None
    ) -> list[jax.Array]:
        plan = self.plan

        def spread(vector: jax.Array) -> jax.Array:
            wide = lax.broadcast_in_dim(vector.astype("float32"), value.shape, [1 - plan.swap])
            return plgpu.layout_cast(wide, plgpu.Layout.WGMMA)

        results = vectors.map_vectors(spread).with_input(epilogue_input).apply(value)
        return [warp_specialized.rounded(result, plan.out_dtype) for result in results]

    def _stage(self, slot: Ref, parts: Sequence[jax.Array]) -> None:
        plan = self.plan
        if plan.paired and plan.stages_tiled:
            mosaic.store_interleaved(slot, smem.tiled(plan.out_dtype, 128), *parts)
            return
        for parity, value in enumerate(parts):
            view = slot.at[:, :, parity] if plan.paired else slot
            if plan.swap:
                view = smem.transposed(view)
                # `stmatrix` transposes 16-bit tiles; anything else goes value by value.
                if plan.out_dtype == "float32" or not plan.stages_tiled:
                    value = smem.one_value_per_register(value)
            if plan.stages_tiled:
                view[...] = value
            else:
                mosaic.store_with_conflicts(view, value)

    def _send(self, slot: Ref, out_gmem: Ref, m_start: jax.Array, n_start: jax.Array) -> None:
        plan = self.plan
        rows, columns = plan.subtile
        if len(out_gmem.shape) == 3:  # Without ref layouts; see `kernel.out_type`.
            n_start, columns = n_start >> 1, columns // 2
        elif plan.paired and not plan.stages_tiled:
            slot = slot.reshape(rows, columns)
        if not plan.stores_by_tma:
            mosaic.store_clipped(slot, _row_swizzle(plan), out_gmem, (m_start, n_start))
            return

        def copy(count: int) -> None:
            window = out_gmem.at[pl.ds(m_start, count), pl.ds(n_start, columns)]
            staged = slot if count == rows else slot.at[pl.ds(0, count)]
            plgpu.copy_smem_to_gmem(staged, window, commit_group=False)

        if _stores_linearly(plan) and plan.covered != (plan.problem.m, plan.out_columns):
            whole, rest = divmod(plan.problem.m, rows)
            if whole:
                pl.when((n_start == 0) & (m_start < whole * rows))(lambda: copy(rows))
            if rest:
                pl.when((n_start == 0) & (m_start == whole * rows))(lambda: copy(rest))
        else:
            copy(rows)
        # One group for each subtile, even an empty one, since the wait for a slot counts groups.
        plgpu.commit_smem_to_gmem_group()


# Sums b along k while the tensor cores multiply it, which gives a bias its gradient.
#
# Every tile along m reads the same columns of b. The first few consumers along m take 64 each.


@dataclasses.dataclass(frozen=True)
class ColumnSums:
    """A total is a strip, with a row for each column of b. Threads add theirs up at the end."""

    plan: Plan
    b_smem: Ref
    out_gmem: Ref
    rank: jax.Array  # Of this consumer, among all those along m.
    n_start: jax.Array

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros((WGMMA_M, STRIP), jnp.float32), plgpu.Layout.WGMMA)

    def add(self, slot: jax.Array, total: jax.Array) -> jax.Array:
        def added() -> jax.Array:
            columns = self.b_smem.at[slot, :, pl.ds(self.rank * WGMMA_M, WGMMA_M)]
            values = plgpu.load(transposed(columns), layout=plgpu.Layout.WGMMA).astype("float32")
            plgpu.commit_smem()  # TMA will overwrite what was just read.
            strips = (values[:, at : at + STRIP] for at in range(0, self.plan.tile_k, STRIP))
            return functools.reduce(operator.add, strips, total)

        return lax.cond(self._has_columns, added, lambda: total)

    def store(self, total: jax.Array) -> None:
        start = self.n_start + self.rank * WGMMA_M

        @pl.when(self._has_columns & (start < self.plan.problem.n))
        def _() -> None:
            sums = total.sum(axis=1).astype(self.out_gmem.dtype)
            mosaic.store_with_conflicts(self.out_gmem.at[pl.ds(start, WGMMA_M)], sums)

    @property
    def _has_columns(self) -> jax.Array:
        return self.rank < self.plan.tile_n // WGMMA_M


# Adds the parts of a split k inside a cluster, through its distributed shared memory.
#
# Each block of the cluster multiplies one part for the same tile. Block `c` collects what consumer
# `c` of every other block has summed, so two SMs share the epilogue. The order of the additions is
# fixed. A cluster takes a single tile, so an inbox is filled once and needs no release.
# A large inbox takes the place of the stages, once every block has finished its main loop.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inbox:
    """The other blocks' accumulators. Holds scratch types outside a kernel, and refs inside."""

    parts: Sequence[Ref]  # For each accumulator, a slot for each other block.
    arrived: Ref
    vacant: Ref | None  # A cluster barrier, if `parts` lie where the stages do.

    @classmethod
    def of(cls, plan: Plan) -> "Inbox":
        others, widths = plan.split_k - 1, [plan.columns] * (plan.consumer_rows // WGMMA_M)
        if plan.sums_columns:
            widths.append(STRIP)
        # In tiles of 8 by 8, each warp's store is 256 contiguous bytes.
        parts = [smem.tiles(others, (WGMMA_M, width), "float32", swizzle=32) for width in widths]
        vacant = None
        if plan.inbox_in_stages:
            working = 1 if plan.pingpong else CONSUMERS
            vacant = plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_arrivals=working)
        full = plgpu.Barrier(num_arrivals=others * len(widths))
        return cls(parts, mosaic.as_ref(full), mosaic.as_ref(vacant))

    def reduce(
        self,
        values: Sequence[jax.Array],
        consumer: jax.Array,
        finish: Callable[[Sequence[jax.Array]], None],
    ) -> None:
        """Calls `finish` with the sums, in the one block that collects them."""
        block = lax.axis_index(CLUSTER)
        if self.vacant is not None:
            plgpu.barrier_arrive(self.vacant)
            plgpu.barrier_wait(self.vacant)

        @pl.when(block != consumer)
        def _send() -> None:
            place = block - (block > consumer).astype("int32")
            for value, slots in zip(values, self.parts, strict=True):
                slot = slots.at[place]
                plgpu.async_store_smem(
                    value, slot, self.arrived, cluster_idx=consumer, cluster_dim=CLUSTER
                )

        @pl.when(block == consumer)
        def _collect() -> None:
            plgpu.barrier_wait(self.arrived)
            totals = list(values)
            for index, slots in enumerate(self.parts):
                for place in range(slots.shape[0]):
                    totals[index] += plgpu.load(slots.at[place], layout=plgpu.Layout.WGMMA)
            finish(totals)


# What one block of the matmul kernel does: its producer's loads and its consumers' tiles.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataflow:
    """Where a matmul's tiles come from and go to.

    Attributes:
      buffers: The operands' stages in shared memory.
      copies: TMA loads in one stage.
      load: `load(gmems, stage, work, k, barrier)` issues them, for the `k`th tile along k.
      mmas: `mmas(*smems, accumulators, consumer)` multiplies a stage.
      out_matrix: `out_matrix(out_gmem, work)` is the matrix that a tile lies in.
      input_matrix: The same for the epilogue's input.
      prefetch: As for `core.launch`.
      scratch: The type of `own_scratch`, for a subclass of `Block`.
    """

    name: str
    buffers: list[Any]
    copies: int
    out_type: jax.ShapeDtypeStruct
    load: Callable[..., None]
    mmas: Callable[..., Mmas]
    out_matrix: Callable[[Ref, WorkTile], Ref]
    input_matrix: Callable[[Ref, WorkTile], Ref]
    prefetch: Callable[..., None] | None = None
    scratch: Any = None


def in_batch(ref: Ref, work: WorkTile) -> Ref:
    return ref.at[work.batch if ref.shape[0] > 1 else 0]


def row_groups(plan: Plan, consumer: jax.Array) -> list[Any]:
    """Those of a tile that a consumer owns."""
    count = plan.consumer_rows // plan.row_group
    first = 0 if plan.pingpong else consumer * count
    return [first + nth for nth in range(count)]


@dataclasses.dataclass(frozen=True)
class Block:
    """After `warpgroup` come the kernel's refs. Those of a feature that the plan lacks are None."""

    plan: Plan
    flow: Dataflow
    scheduler: TileScheduler
    warpgroup: jax.Array
    gmems: list[Ref]  # a, b, any scales of the main loop, and any vectors of a prologue.
    epilogue: Epilogue[Ref]
    out_gmems: list[Ref]
    sums_gmem: Ref | None
    rows_gmem: Ref | None
    buffers: Sequence[Any]  # The stages and the inbox's parts, which may share their bytes.
    pipeline: Pipeline
    out_smem: Ref
    input_scratch: list[Ref] | None
    inbox: Inbox | None
    order: OrderBarrier | None
    prologue_scratch: Scratch | None
    own_scratch: Any

    producer_warp: ClassVar[bool] = False  # As for `warp_specialized.run`.

    def roles(self) -> Roles:
        count = self.scheduler.count()
        return functools.partial(self._producer, count), functools.partial(self._consumer, count)

    def _mainloop(self, work: Any) -> Mainloop:
        plan = self.plan
        return Mainloop(self.pipeline, plan.steps, plan.pingpong, plan.problem.format.in_registers)

    def _producer(self, count: jax.Array) -> None:
        operands = self.gmems
        if self.prologue_scratch:
            plgpu.barrier_wait(self.prologue_scratch.written)
            assert self.rows_gmem is not None
            operands = [own_row(self.plan, self.rows_gmem), *self.gmems[1:]]
        pl.loop(0, count)(lambda i: self._produce(i, self.scheduler.work_tile(i), operands))

    def _produce(self, index: jax.Array, work: Any, operands: Sequence[Ref]) -> None:
        def load(step: jax.Array, slot: jax.Array, barrier: Ref) -> None:
            stage = [buffer.at[slot] for buffer in self.buffers[0]]
            self.flow.load(operands, stage, work, work.part * self.plan.steps + step, barrier)

        self._mainloop(work).produce(index, load)

    def _consumer(self, count: jax.Array) -> None:
        if self.prologue_scratch:
            vectors = self.gmems[len(self.plan.staged) :]
            assert self.rows_gmem is not None
            given = self.plan, self.gmems[0], vectors, self.rows_gmem, self.prologue_scratch
            pl.when(self.warpgroup == 0)(functools.partial(write_row, *given))
        first, stride = (self.warpgroup, CONSUMERS) if self.plan.pingpong else (0, 1)
        own = lax.div(count - first + stride - 1, jnp.int32(stride))

        @pl.loop(0, own)
        def _(nth: jax.Array) -> None:
            index = first + nth * stride
            self._consume(index, self.scheduler.work_tile(index))

        self._even_out_turns(own * CONSUMERS < count)

    def _even_out_turns(self, one_short: jax.Array) -> None:
        if self.order:

            @pl.when(one_short)
            def _empty_turn() -> None:  # Both consumers must take as many.
                with self._turn():
                    pass

    def _turn(self) -> Any:
        return self.order.turn(self.warpgroup) if self.order else contextlib.nullcontext()

    def _consume(self, index: jax.Array, work: Any) -> None:
        plan, (stages, parts) = self.plan, self.buffers
        writer, format = self._writer(work), plan.problem.format
        sums, scales = self._column_sums(work, writer), self._scales(work, writer)
        count = plan.consumer_rows // WGMMA_M

        def accumulate(*accs: Ref) -> None:
            early = writer.prefetch(), self._start_input(work, writer)
            if scales and plan.promotion:
                values = self._promoted(index, work, scales)
            else:
                mmas = self.flow.mmas(*stages, accs, self.warpgroup)
                fold = (sums.add, sums.zeros()) if sums else ()
                total = self._mainloop(work).consume(index, mmas, plan.unroll, self._turn(), *fold)
                values = [acc[...] for acc in accs] + ([total] if sums else [])
            values = scales.finish(values) if scales else values

            def finish(values: Sequence[jax.Array]) -> None:
                writer.store(*early, values[:count])
                if sums:
                    sums.store(values[-1])

            if self.inbox:
                dataclasses.replace(self.inbox, parts=parts).reduce(values, self.warpgroup, finish)
            else:
                finish(values)

        if plan.promotion:
            accumulate()
        else:
            warp_specialized.with_accumulators(
                accumulate, *[plan.columns] * count, dtype=format.accumulator
            )

    def _promoted(self, index: jax.Array, work: WorkTile, scales: Scales) -> list[jax.Array]:
        plan, groups = self.plan, row_groups(self.plan, self.warpgroup)

        def add(step: jax.Array, slot: jax.Array, totals: Any, release: Any) -> list[jax.Array]:
            stage = stage_tiles(plan, self.buffers[0], slot)
            return scales.promote(stage, groups, work.part * plan.steps + step, totals, release)

        with self._turn():
            return self._mainloop(work).consume_serially(index, add, scales.zeros())

    def _scales(self, work: WorkTile, writer: TileWriter) -> Scales | None:
        if not self.plan.problem.format.scales_both:
            return None
        gmems = [in_batch(gmem, work) for gmem in self.gmems[2:]]
        return Scales(self.plan, gmems, (writer.m_start, writer.n_start))

    def _writer(self, work: Any) -> TileWriter:
        plan = self.plan
        row = 0 if plan.pingpong else self.warpgroup * plan.consumer_rows
        return TileWriter(
            plan,
            [self.flow.out_matrix(gmem, work) for gmem in self.out_gmems],
            self.out_smem.at[self.warpgroup],
            self.epilogue.map_vectors(lambda ref: in_batch(ref, work)),
            m_start=work.m * plan.tile_m + (0 if plan.swap else row),
            n_start=work.n * plan.tile_n + (row if plan.swap else 0),
        )

    def _column_sums(self, work: WorkTile, writer: TileWriter) -> ColumnSums | None:
        if self.sums_gmem is None:
            return None
        rank = lax.div(writer.m_start, jnp.int32(self.plan.consumer_rows))
        own = self.flow.out_matrix(self.sums_gmem, work)
        return ColumnSums(self.plan, self.buffers[0][1], own, rank, writer.n_start)

    def _start_input(
        self, work: WorkTile, writer: TileWriter
    ) -> EpilogueInput | StagedEpilogueInput | None:
        if self.epilogue.input is None:
            return None
        given = self.plan, self.flow.input_matrix(self.epilogue.input, work), writer.corners()
        if self.input_scratch:
            return StagedEpilogueInput(*given, self.warpgroup, *self.input_scratch)
        return EpilogueInput(*given)


# Three warpgroups start with 168 registers a thread. The producer then gives up most of its own.
REGISTERS = (40, 232)
# A producer that issues many copies a stage needs more for their coordinates. Consumers with small
# accumulators can spare them.
MANY_COPIES, SMALL_ACCUMULATOR, REGISTERS_FOR_MANY_COPIES = 8, 128, (56, 224)


def execute(plan: Plan, *arrays: Any) -> jax.Array | tuple[jax.Array, ...]:
    """Runs a matmul on this kernel. `plan.execute` describes the arrays and the result."""
    if not plan.card.arch.distributed_smem:  # A card's config then still works, in two launches.
        plan = dataclasses.replace(plan, cluster_k=False)
    return matmul_plan.execute(launch, plan, *arrays)


def launch(plan: Plan, operands: list[jax.Array], epilogue: Epilogue[jax.Array]) -> Stored:
    matrices, sums = run(plan, dataflow(plan), plan.scheduler, operands, epilogue)
    return Stored([x.reshape(-1, plan.problem.m, plan.out_columns) for x in matrices], sums)


def dataflow(plan: Plan) -> Dataflow:
    def out_matrix(out_gmem: Ref, work: WorkTile) -> Ref:
        return out_gmem.at[work.batch * plan.stored_parts + (0 if plan.cluster_k else work.part)]

    return Dataflow(
        name="pallas_matmul",
        buffers=[loader.buffer(plan.stages) for loader in loaders(plan)],
        copies=sum(loader.copies for loader in loaders(plan)),
        out_type=kernel_out_type(plan),
        load=functools.partial(_load_stage, plan),
        mmas=functools.partial(_stage_mmas, plan),
        out_matrix=out_matrix,
        input_matrix=in_batch,
        prefetch=functools.partial(_prefetch_weights, plan) if plan.problem.thin else None,
    )


def run(
    plan: Plan,
    flow: Dataflow,
    scheduler: TileScheduler,
    operands: list[jax.Array],
    epilogue: Epilogue[jax.Array],
    block: type[Block] = Block,
) -> Stored:
    """Computes the scheduler's tiles. Each stored matrix has the type `flow.out_type`."""
    matrices = [flow.out_type] * epilogue.results
    teams, multicast = CONSUMERS if plan.pingpong else 1, plan.multicast != "none"
    pipeline = Pipeline.barriers_only(
        stages=plan.stages,
        readers=CONSUMERS // teams,
        multicast=multicast,
        copies=flow.copies,
        teams=teams,
    )
    inbox = Inbox.of(plan) if plan.cluster_k else None
    buffers: Any = flow.buffers, inbox and inbox.parts
    own_rows = rows_type(plan) if plan.problem.prologue else None
    *results, _ = warp_specialized.run(
        lambda *refs: _roles(block(plan, flow, scheduler, *refs)),
        operands,
        epilogue.map_vectors(functools.partial(_readable_vector, plan)),
        card=plan.card,
        name=flow.name,
        out_type=[matrices, plan.column_sums_type if plan.sums_columns else None, own_rows],
        clusters=scheduler.clusters,
        cluster=plan.cluster_size,
        consumers=CONSUMERS,
        producer_warp=block.producer_warp and plan.card.arch.inline_ptx,
        registers=_registers(plan, flow),
        prefetch=flow.prefetch,
        scratch=[
            plgpu.RefUnion(*buffers) if plan.inbox_in_stages else buffers,
            dataclasses.replace(pipeline, buffers=()),
            staging_type(plan),
            input_scratch_types(plan),
            inbox and dataclasses.replace(inbox, parts=()),
            OrderBarrier.among(CONSUMERS) if plan.takes_turns else None,
            Scratch.types() if own_rows else None,
            flow.scratch,
        ],
    )
    return Stored(results[0], results[1])


def _roles(block: Block) -> Roles:
    produce, consume = block.roles()
    a = block.gmems[0] if block.rows_gmem is None else block.rows_gmem

    def producer() -> None:
        produce()
        round_loads_to_tf32(block.plan.card.arch, [a, block.gmems[1]])

    return producer, consume


def kernel_out_type(plan: Plan) -> jax.ShapeDtypeStruct:
    """Paired columns are staged as (..., n / 2, 2), and the same bytes are stored as (..., n).

    TMA takes only the second view, which needs a ref that can be reshaped.
    """
    paired_view = plan.paired and not plan.card.arch.ref_layouts
    columns = (plan.out_columns // 2, 2) if paired_view else (plan.out_columns,)
    shape = (plan.problem.batch * plan.stored_parts, plan.problem.m, *columns)
    return jax.ShapeDtypeStruct(shape, plan.out_dtype)


def _stage_mmas(plan: Plan, *given: Any) -> Mmas:
    *smems, accs, consumer = given
    format, groups = plan.problem.format, row_groups(plan, consumer)
    if isinstance(format, Converted):
        return _mmas_from_registers(plan, format, smems, accs, groups, consumer)

    def multiply(slot: jax.Array) -> Iterator[None]:
        stage = stage_tiles(plan, smems, slot)
        by_group = [_windows(plan, stage, group, pl.ds(0, plan.tile_k)) for group in groups]
        for windows in zip(*by_group, strict=True):
            for acc, (left, right) in zip(accs, windows, strict=True):
                plgpu.wgmma(acc, left, right)
                yield

    return multiply


def _mmas_from_registers(
    plan: Plan,
    format: Converted,
    smems: Sequence[Ref],
    accs: Sequence[Ref],
    groups: Groups,
    consumer: jax.Array,
) -> Mmas:
    """The format converts the next fragment of b while the `wgmma` before it runs."""
    dtype = plan.problem.dtype
    convert = format.converter(plan.card.arch, dtype, zero=consumer >> 8)

    def multiply(slot: jax.Array) -> Iterator[None]:
        a, *weights = stage_tiles(plan, smems, slot)
        fragments = format.wgmma_fragments(dtype, convert, weights, groups, plan.tile_k)
        for k in range(0, plan.tile_k, GROUP):
            activations = transposed(a.at[:, pl.ds(k, GROUP)])
            for acc in accs:
                plgpu.wgmma(acc, next(fragments), activations)
                yield

    return multiply


def _windows(
    plan: Plan, stage: Sequence[Ref], group: int | jax.Array, span: pl.Slice
) -> Iterator[tuple[Ref, Ref]]:
    """Yields the operands of each `wgmma` that one row group takes for a `span` of a stage's k."""
    lines = [op.line for op in plan.operands if op.ragged and op.axes[0] != "k"]
    depth = min([span.size, *lines])
    left, right = (1, 0) if plan.swap else (0, 1)

    def window(side: int, outer: pl.Slice, ks: pl.Slice, k_first: bool) -> Ref:
        by_k = plan.operands[side].axes[0] == "k"
        view = stage[side].at[ks, outer] if by_k else stage[side].at[outer, ks]
        return view if by_k == k_first else transposed(view)

    for start in range(span.start, span.start + span.size, depth):
        ks = pl.ds(start, depth)
        yield (
            window(left, pl.ds(group * WGMMA_M, WGMMA_M), ks, k_first=False),
            window(right, pl.ds(0, plan.columns), ks, k_first=True),
        )


def _load_stage(plan: Plan, gmems: Any, stage: Any, work: WorkTile, k: Any, barrier: Ref) -> None:
    sides = zip(loaders(plan), (work.m, work.n, work.n), gmems, stage, strict=False)
    for loader, outer, gmem, buffer in sides:
        matrix = gmem if gmem.ndim == len(loader.operand.shape) else in_batch(gmem, work)
        loader.load(matrix, loader.corner(outer, k), buffer, barrier)


def _prefetch_weights(plan: Plan, gmems: Sequence[Ref], *_: Ref) -> None:
    """The tiles of b for a block's first stages, which are most of a thin matmul's first bytes."""

    @pl.when(lax.axis_index(WARPGROUP) == CONSUMERS)
    def _producer() -> None:
        work = plan.scheduler.work_tile(jnp.int32(0))

        @pl.loop(0, min(plan.stages, plan.steps))
        def _(step: jax.Array) -> None:
            for loader, gmem in zip(loaders(plan)[1:], gmems[1:], strict=False):
                corner = loader.corner(work.n, work.part * plan.steps + step)
                loader.prefetch(in_batch(gmem, work), corner)


def _registers(plan: Plan, flow: Dataflow) -> tuple[int, int]:
    """Per thread, in the producer and in a consumer."""
    busy_producer = flow.copies > MANY_COPIES and plan.accumulator_registers <= SMALL_ACCUMULATOR
    return REGISTERS_FOR_MANY_COPIES if busy_producer else REGISTERS


def _readable_vector(plan: Plan, vector: jax.Array) -> jax.Array:
    """Scales and bias are read a subtile at a time. Only inline code can stop at their end."""
    if vector.shape[1] % plan.subtile[1] and plan.card.arch.inline_ptx:
        return vector
    vector = pad_to(vector, (round_up(vector.shape[1], plan.subtile[1]),))
    return vector.reshape(len(vector), -1, 2) if plan.paired else vector
