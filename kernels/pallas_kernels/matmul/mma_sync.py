"""Launches the kernel, with the copies that it needs before it and the sum after it.

Another op that can be cut into the same tiles brings its own `Views` of the operands.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import launch as pallas_launch
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.launch import GRID, WARPGROUP
from pallas_kernels.matmul import plan as matmul_plan
from pallas_kernels.matmul import prologue
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import BLOCK, SliceScales
from pallas_kernels.matmul.mma_sync_plan import Plan
from pallas_kernels.matmul.operands import Side
from pallas_kernels.matmul.plan import Stored
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.instructions import MMA_M, MMA_N, mma_k
from pallas_kernels.thread.pipelines import Loader, Pipeline, TileSource, TmaLoader
from pallas_kernels.thread.registers import GlobalArray, Predicate, Register
from pallas_kernels.thread.tiles import Corner, FragmentReader, Matrix

# The part of a matmul that one block computes, and each warp's place in it.


class Work(NamedTuple):
    """Its fields are int32 scalars, which become registers inside `compat.per_thread`.

    Attributes:
      batch: Picks the matrix of each array that has more than one.
      part: Of a split k.
      m: The tile's first row.
      n: Its first column.
      m_end: Rows from here on are neither read nor written. With it, `m` may be any row.
      k_range: Only these values of k are summed. It needs `cp.async`, no split, and operands whose
        rows run along m and n.
      a_batch: Picks a's matrix, in place of `batch`.
    """

    batch: Any
    part: Any
    m: Any
    n: Any
    m_end: Any = None
    k_range: tuple[Any, Any] | None = None
    a_batch: Any = None

    def batch_of(self, operand: int) -> Any:
        return self.batch if operand or self.a_batch is None else self.a_batch


def warp_corner(plan: Plan) -> tuple[Register, Register]:
    """Where this warp's part lies in the block's tile."""
    warp = registers.thread() // WARP
    return warp % plan.warps_m * plan.warp_m, warp // plan.warps_m % plan.warps_n * plan.warp_n


# Where a warp's sums are kept: plain float32, or for 8-bit operands with both their scales.


type Tiles = list[list[list[Register]]]  # By 16 rows and 8 columns, an `mma`'s four values.
type Factors = list[list[Register]]  # For each of a thread's rows, and of its columns, if any.

# An integer under 2**22 that is added to this float's bits adds as much to its value.
_UNIT_BITS, _UNIT_VALUE = 0x4B400000, 1.5 * 2**23


@dataclasses.dataclass(frozen=True)
class Accumulator:
    plan: Plan

    def start(self) -> Any:
        return self._filled(registers.constant(0.0, "f32"))

    def add(self, k: Register, index: int, mmas: Callable[[Tiles], Tiles], state: Any) -> Any:
        """Takes in the `index`-th slice of the stage that starts at `k`."""
        return mmas(state)

    def finish(self, state: Any) -> Tiles:
        return state

    def _filled(self, value: Register) -> Tiles:
        return [[[value] * 4] * (self.plan.warp_n // MMA_N)] * (self.plan.warp_m // MMA_M)


@dataclasses.dataclass(frozen=True)
class Scaled(Accumulator):
    """Scales are (batch, outer, k), and are read straight from global memory.

    Where the format promotes, `mma` sums at most one block of k. That is scaled and added to the
    float32 totals. Scales that do not change along k are applied once, at the end.
    """

    work: Work
    scales: Sequence[GlobalArray]

    @property
    def _integers(self) -> bool:
        return self.plan.problem.format.accumulator == "int32"

    def start(self) -> Any:
        if self._integers and not self.plan.promotion:
            return self._filled(registers.constant(0))
        return super().start()

    def add(self, k: Register, index: int, mmas: Callable[[Tiles], Tiles], state: Any) -> Any:
        plan = self.plan
        if not plan.promotion:
            return mmas(state)
        slices = plan.promotion // mma_k(plan.problem.dtype)
        if index % slices == 0:  # The scales are on their way while the block is multiplied.
            block = (k + index * mma_k(plan.problem.dtype)) // BLOCK
            empty = (
                self._filled(registers.constant(_UNIT_BITS)) if self._integers else super().start()
            )
            state = state, empty, self._factors(block)
        totals, part, factors = state
        if (index + 1) % slices:
            return totals, mmas(part), factors
        return _each(self._promoted, factors, mmas(part), totals)

    def finish(self, state: Any) -> Tiles:
        def scaled(factor: Register, total: Register) -> Register:
            if self._integers and not self.plan.promotion:
                total = instructions.to_float(total)
            return instructions.float_op("mul", total, factor)

        return _each(scaled, self._factors(None), state)

    def _promoted(self, factor: Register, part: Register, total: Register) -> Register:
        if self._integers:  # An A100 converts integers at a quarter of the rate that it adds.
            unit = registers.constant(_UNIT_VALUE, "f32")
            part = instructions.float_op("sub", part.as_float(), unit)
        return instructions.float_op("fma", part, factor, total)

    def _factors(self, block: Register | None) -> Factors:
        """Those of this block of k, or with None those that hold for all of k."""
        plan, lane, (row, column) = self.plan, registers.thread() % WARP, warp_corner(self.plan)
        rows = range(0, plan.warp_m, 8)
        columns = [first + odd for first in range(0, plan.warp_n, MMA_N) for odd in (0, 1)]
        sides = (
            (plan.problem.m, self.work.m + row, lane // 4, rows),
            (plan.problem.n, self.work.n + column, lane % 4 * 2, columns),
        )
        return [
            self._load(array, block, *side) if (array.shape[2] == 1) == (block is None) else []
            for array, side in zip(self.scales, sides, strict=True)
        ]

    def _load(
        self,
        array: GlobalArray,
        block: Register | None,
        extent: int,
        corner: Register,
        own: Register,
        offsets: Sequence[int],
    ) -> list[Register]:
        """Past an edge, any value in bounds will do. A warp's part lies within one block."""
        _, outer, blocks = array.shape
        first = array.matrix(self.work.batch)
        if block is not None:
            first += 4 * registers.minimum(block, blocks - 1).wide()

        def load(at: Register) -> Register:
            address = first + registers.minimum(at, outer - 1).wide() * (4 * blocks)
            return instructions.load_floats(address, "float32", 1)[0]

        if outer == 1 or outer < extent:
            return [load(corner // BLOCK)] * len(offsets)
        return [load(corner + own + offset) for offset in offsets]


def _each(function: Callable[..., Register], factors: Factors, *arrays: Tiles) -> Tiles:
    """`function(factor, *values)` at each place."""
    (rows, columns), first = factors, arrays[0]
    product = functools.cache(functools.partial(instructions.float_op, "mul"))

    def value(i: int, j: int, nth: int) -> Register:
        own = rows[2 * i + nth // 2 :][:1] + columns[2 * j + nth % 2 :][:1]
        factor = functools.reduce(product, own) if own else registers.constant(1.0, "f32")
        return function(factor, *(array[i][j][nth] for array in arrays))

    return [
        [[value(i, j, nth) for nth in range(4)] for j in range(len(first[0]))]
        for i in range(len(first))
    ]


# One thread's part in summing a block's tile. Its warps lie side by side in two dimensions.


# From a and b as the plan's plain matrices to what `cp.async` reads in their place.
type Views = Callable[[Matrix, Matrix], tuple[Matrix, Matrix]]


class Sums(NamedTuple):
    tiles: Any  # The accumulator's state, and at the end its `Tiles`.
    columns: list[list[Register]]  # Of b, for each 16 columns that the warp sums.


class Slice(NamedTuple):
    """A warp's operands for one `mma` along k, as they were loaded."""

    a: list[list[Register]]
    b: list[Register]
    scales: SliceScales | None


@dataclasses.dataclass(frozen=True)
class MainLoop:
    """`arrays` are those of the plan's sides, and then any scales of both operands."""

    plan: Plan
    work: Work
    arrays: Sequence[GlobalArray]
    views: Views | None = None

    def run(self, buffer: Register) -> Sums:
        plan, steps = self.plan, self.plan.steps
        if self.work.k_range:
            first, end = self.work.k_range
            steps = (end - first + (plan.tile_k - 1)) // plan.tile_k
        slots: Any = {"start": buffer, "stages": plan.stages, "stage_bytes": plan.stage_bytes}
        slots |= {"threads": plan.threads, "sources": list(self._sources())}
        barriers = buffer + plan.slots_bytes
        pipeline = Pipeline(
            loader=TmaLoader(**slots, barriers=barriers) if plan.tma else Loader(**slots),
            slices=plan.slices,
            fetch=self._fetch,
            multiply=self._multiply,
            inspect=self._add_columns,
        )
        columns = [[registers.constant(0.0, "f32")] * 4] * self._strips
        sums = pipeline.run(steps, Sums(self._accumulator.start(), columns))
        return sums._replace(tiles=self._accumulator.finish(sums.tiles))

    @property
    def _accumulator(self) -> Accumulator:
        scales = self.arrays[len(self.plan.sides) :]
        return Scaled(self.plan, self.work, scales) if scales else Accumulator(self.plan)

    def _k(self, step: Register) -> Register:
        if self.work.k_range:
            return self.work.k_range[0] + step * self.plan.tile_k
        return (self.work.part * self.plan.steps + step) * self.plan.tile_k

    def _sources(self) -> Iterator[TileSource]:
        def corner(side: Side, outer: Register, step: Register) -> Corner:
            return side.words(outer, self._k(step))

        plan, work = self.plan, self.work
        for nth, matrix in enumerate(self._matrices()):
            array, place = self.arrays[nth], (plan.sides[nth], work.n if nth else work.m)
            batch = array.index(work.batch_of(nth))
            yield TileSource(
                plan.tiles[nth], matrix, array, batch, functools.partial(corner, *place)
            )

    def _matrices(self) -> Sequence[Matrix]:
        plan, work, (m, n, k) = self.plan, self.work, self.plan.covered
        matrices = [
            side.matrix(self.arrays[nth].matrix(work.batch_of(nth)), n if nth else m, k)
            for nth, side in enumerate(plan.sides)
        ]
        if work.m_end is not None:
            assert plan.sides[0].k_major
            matrices[0] = dataclasses.replace(matrices[0], rows=work.m_end)
        if work.k_range:
            assert not (plan.tma or plan.split_k > 1 or any(x.k_major for x in plan.sides))
            matrices = [dataclasses.replace(x, rows=work.k_range[1]) for x in matrices]
        return self.views(*matrices) if self.views else matrices

    def _fetch(self, slot: Register, index: int, last: Any) -> Slice:
        plan, (first_m, first_n) = self.plan, warp_corner(self.plan)
        (a_side, b_side), (a_tile, b_tile) = plan.sides[:2], plan.tiles[:2]
        format, dtype = plan.problem.format, plan.problem.dtype
        a_k, b_k = format.mma_slice(dtype, index)
        a = FragmentReader(a_tile, a_side.k_major, first_m, left=True)
        rows = [a.load(slot, row, a_k) for row in range(0, plan.warp_m, MMA_M)]
        read = functools.partial(self._read_scales, slot + a_tile.bytes + b_tile.bytes)
        scales = format.mma_scales(dtype, index, read, last and last.scales)
        if b_k is None:
            return Slice(rows, last.b, scales)
        b = FragmentReader(b_tile, b_side.k_major, first_n // b_side.per_word[0], left=False)
        columns = range(0, plan.warp_n // b_side.per_word[0], 2 * MMA_N)
        words = [x for column in columns for x in b.load(slot + a_tile.bytes, column, b_k)]
        return Slice(rows, words, scales)

    def _read_scales(self, start: Register, row: int) -> list[Register]:
        """A thread's fragments of b lie in one of each 8 columns."""
        plan, tile = self.plan, self.plan.tiles[2]
        column = warp_corner(plan)[1] + registers.thread() % WARP // 4
        own, types = start + column * ITEMSIZE[tile.dtype], (tile.dtype, plan.problem.dtype)
        offsets = (tile.offset(row, first) for first in range(0, plan.warp_n, MMA_N))
        return [instructions.load_shared_twice(own, offset, *types) for offset in offsets]

    def _multiply(self, step: Register, index: int, loaded: Slice, sums: Sums) -> Sums:
        plan, a, dtype = self.plan, loaded.a, self.plan.problem.dtype
        b = plan.problem.format.mma_fragments(dtype, index, loaded.b, loaded.scales)
        if dtype == "float32":
            a, b = jax.tree.map(instructions.to_tf32, (a, b))

        def mmas(old: Tiles) -> Tiles:
            tiles = [[*x] for x in old]
            for j in range(len(b) // 2):
                # Back and forth, so that each `mma` reuses an operand of the one before.
                for i in range(len(a))[:: -1 if j % 2 else 1]:
                    right = b[2 * j : 2 * j + 2]
                    tiles[i][j] = instructions.mma(dtype, a[i], right, tiles[i][j], plan.b_dtype)
            return tiles

        return sums._replace(tiles=self._accumulator.add(self._k(step), index, mmas, sums.tiles))

    @property
    def _strips(self) -> int:
        return max(1, self.plan.tile_n // MMA_M // self.plan.warps) * self.plan.sums_columns

    @property
    def _first_strip(self) -> Register:
        return registers.thread() // WARP * (self._strips * MMA_M)

    @property
    def _sums_columns(self) -> Register:
        """Every tile along m reads the same columns of b. The first one's warps sum them."""
        return self.work.m.equals(0) & (self._first_strip < self.plan.tile_n)

    def _add_columns(self, slot: Register, sums: Sums) -> Sums:
        """The transpose of b, times ones."""
        plan, dtype = self.plan, self.plan.problem.dtype
        if not plan.sums_columns:
            return sums
        b = FragmentReader(plan.tiles[1], plan.sides[1].k_major, self._first_strip, left=True)
        ones = [instructions.constant_pair(1, dtype)] * 2

        def added(strip: int, total: list[Register]) -> list[Register]:
            for k in range(0, plan.tile_k, instructions.mma_k(dtype)):
                columns = b.load(slot + plan.tiles[0].bytes, strip * MMA_M, k)
                total = instructions.mma(dtype, columns, ones, total)
            return total

        totals = registers.when(
            self._sums_columns, lambda old: [added(*x) for x in enumerate(old)], sums.columns
        )
        return sums._replace(columns=totals)

    def store_columns(self, sums: Sums, out: Register, dtype: str) -> None:
        """`out` is (batch × split_k, n)."""
        plan, work, lane = self.plan, self.work, registers.thread() % WARP
        row = (work.batch * plan.split_k + work.part).wide() * plan.problem.n
        for half, total in enumerate(x for strip in sums.columns for x in strip[::2]):
            column = work.n + self._first_strip + 8 * half + lane // 4
            inside = self._sums_columns & (lane % 4).equals(0) & (column < plan.problem.n)
            address = out + (row + column.wide()) * ITEMSIZE[dtype]
            instructions.store_floats(address, dtype, [total], inside)


# Finishes and stores a warp's sums, 16 rows at a time.
#
# `mma` leaves a thread two columns in each of many rows. The rows pass through shared memory, so
# that neighbouring threads read the input and write the result in neighbouring words.


def run(
    plan: Plan,
    work: Work,
    sums: jax.Array,
    buffer: Ref,
    epilogue: Epilogue[Ref],
    outs: Sequence[Ref],
) -> None:
    """`outs` are (batch × split_k, m, n)."""
    values = [registers.Vector(MMA_M * plan.warp_n // WARP)]

    def in_band(band: Any, method: Any, *args: Any, **effects: Any) -> Any:
        def body(work: Work, band: Register, *registers: Any) -> Any:
            return method(_Band(plan, work, band), *registers)

        return registers.per_thread(body, work, band, *args, **effects)

    def loaded(band: jax.Array, ref: Ref) -> jax.Array:
        return in_band(band, lambda at, x: [at.load(x, ref)], ref, results=values)[0]

    with_vectors = epilogue.load_vectors(lambda ref: loaded(jnp.int32(0), ref))

    @pl.loop(0, math.ceil(min(plan.warp_m, plan.problem.m) / MMA_M))
    def _(band: jax.Array) -> None:
        # The input is loaded first, so that it is on its way while the sums are transposed.
        own_input = None if epilogue.input is None else loaded(band, epilogue.input)
        (own_sums,) = in_band(band, _Band.transposed, buffer, sums, results=values, writes=[buffer])
        results = with_vectors.with_input(own_input).apply(own_sums)
        in_band(band, _Band.store, list(outs), results, writes=outs)


@dataclasses.dataclass(frozen=True)
class _Band:
    """The `index`-th 16 rows of a warp's part. A thread has runs of `width` columns in them."""

    plan: Plan
    work: Work
    index: Register

    @property
    def width(self) -> int:
        return math.gcd(4, self.plan.problem.n)

    @property
    def _own(self) -> tuple[Register, Register]:
        """The row and column of this thread's first run, in the band."""
        place = registers.thread() % WARP * self.width
        return place // self.plan.warp_n, place % self.plan.warp_n

    @property
    def _runs(self) -> list[tuple[int, int]]:
        """How far each run is below the first, and to its right."""
        places = range(0, MMA_M * self.plan.warp_n, WARP * self.width)
        return [divmod(place, self.plan.warp_n) for place in places]

    def transposed(self, buffer: Register, sums: list[Register]) -> list[list[Register]]:
        plan, thread, stride = self.plan, registers.thread(), self.plan.staging_row_bytes
        staging, count = buffer + thread // WARP * (MMA_M * stride), MMA_M * plan.warp_n // WARP
        # Which values of one `mma`, or of a pair, are neighbours in the upper 8 rows.
        adjacent = (0, 4, 1, 5) if plan.problem.format.paired else (0, 1)
        target = staging + thread % WARP // 4 * stride + thread % 4 * (4 * len(adjacent))

        def stage(band: list[Register], _: None) -> None:
            for first in range(0, count, 2 * len(adjacent)):
                for lower in range(2):
                    words = [band[first + 2 * lower + place].bits() for place in adjacent]
                    offset = 8 * lower * stride + 8 * first
                    instructions.store_words("shared", target, offset, words)

        chosen = registers.opaque(1 << self.index)  # Or LLVM makes a jump table of the tests below.
        for index in range(len(sums) // count):
            band = sums[index * count : (index + 1) * count]
            registers.when((chosen & (1 << index)).differs(0), functools.partial(stage, band), None)
        instructions.warp_barrier()
        row, column = self._own
        own, words = staging + row * stride + 4 * column, []
        for below, right in self._runs:
            words += instructions.load_words("shared", own, below * stride + 4 * right, self.width)
        instructions.warp_barrier()
        return [[word.as_float() for word in words]]

    def _places(
        self, first: Register, stride: int, dtype: str
    ) -> Iterator[tuple[Register, Predicate]]:
        """Each run's address in a matrix, and whether it is inside. A vector has a stride of 0."""
        plan, problem = self.plan, self.plan.problem
        (warp_row, warp_column), (row, column) = warp_corner(plan), self._own
        row += self.work.m + warp_row + self.index * MMA_M
        column += self.work.n + warp_column
        own = first + (row.wide() * stride + column.wide()) * ITEMSIZE[dtype]
        m_end = problem.m if self.work.m_end is None else self.work.m_end
        whole = self.work.m_end is None and problem.m % plan.tile_m == 0
        for below, right in self._runs:
            in_rows = not stride or whole or row < m_end - below
            in_columns = not problem.n % plan.tile_n or column < problem.n - right
            yield own + (below * stride + right) * ITEMSIZE[dtype], in_rows & in_columns

    def load(self, array: GlobalArray, ref: Ref) -> list[Register]:
        """From a (batch, m, n) or a (batch, n) array. A run outside gets its first values."""
        dtype, stride = ref.dtype.name, self.plan.problem.n if ref.ndim == 3 else 0
        address = array.matrix(self.work.batch)
        found: dict[tuple[int, int], list[Register]] = {}
        runs = [(below if stride else 0, right) for below, right in self._runs]
        for run, (place, inside) in zip(runs, self._places(address, stride, dtype), strict=True):
            if run not in found:
                safe = registers.select(inside, place, address)
                found[run] = instructions.load_floats(safe, dtype, self.width)
        return [value for run in runs for value in found[run]]

    def store(self, outs: Sequence[GlobalArray], results: Sequence[list[Register]]) -> None:
        plan, problem, width = self.plan, self.plan.problem, self.width
        batch = self.work.batch if outs[0].shape[0] > plan.split_k else 0
        for out, values in zip(outs, results, strict=True):
            first = out.matrix(batch * plan.split_k + self.work.part)
            for run, (place, inside) in enumerate(self._places(first, problem.n, plan.out_dtype)):
                part = values[run * width : (run + 1) * width]
                instructions.store_floats(place, plan.out_dtype, part, inside)


# One block's tile, from refs to refs. Any kernel can call this with a `Work` of its own.


def launch_options(plan: Plan) -> dict[str, Any]:
    """For `core.launch.launch`."""
    return {
        "card": plan.card,
        "warpgroups": plan.warps // 4,
        "approx_math": True,
        "unsafe_no_auto_barriers": True,
        "reduction_scratch_bytes": 0,
    }


def buffer_type(plan: Plan) -> Any:
    return plgpu.SMEM((plan.buffer_bytes // 4,), "int32")


def compute_tile(
    plan: Plan,
    work: Work,
    operands: Sequence[Ref],
    epilogue: Epilogue[Ref],
    outs: Sequence[Ref],
    buffer: Ref,
    column_sums: Ref | None = None,
    views: Views | None = None,
) -> None:
    """Every thread of a block calls this, at most once. Each array has a batch axis.

    `outs` are (batch × split_k, m, n).
    """

    def summed(
        work: Work, arrays: Sequence[GlobalArray], buffer: Register, out: GlobalArray | None
    ) -> list[list[Register]]:
        loop = MainLoop(plan, work, arrays, views)
        sums = loop.run(buffer)
        if out is not None and column_sums is not None:
            loop.store_columns(sums, out, column_sums.dtype.name)
        return [jax.tree.leaves(sums.tiles)]

    (sums,) = registers.per_thread(
        summed,
        *(work, list(operands), buffer, column_sums),
        results=[registers.Vector(plan.accumulator_registers)],
        writes=[buffer, column_sums],
    )
    run(plan, work, sums, buffer, epilogue, outs)


def launch(
    plan: Plan,
    operands: list[jax.Array],
    epilogue: Epilogue[jax.Array],
    name: str = "pallas_matmul",
    views: Views | None = None,
) -> Stored:
    """`operands` are a, b, any scales of the main loop, and any vectors of a prologue."""
    problem = plan.problem
    shape = problem.batch * plan.split_k, problem.m, problem.n
    own_rows = jax.ShapeDtypeStruct((plan.blocks, 1, problem.k), problem.dtype)
    matrices, column_sums, _ = pallas_launch.launch(
        functools.partial(_body, plan, views),
        operands,
        epilogue,
        name=name,
        out_type=[
            [jax.ShapeDtypeStruct(shape, plan.out_dtype)] * epilogue.results,
            plan.column_sums_type if plan.sums_columns else None,
            own_rows if problem.prologue else None,
        ],
        clusters=plan.blocks,
        scratch=[
            buffer_type(plan),
            plgpu.SMEM((4,), "float32") if problem.prologue else None,
        ],
        **launch_options(plan),
    )
    return Stored(matrices, column_sums)


execute = functools.partial(matmul_plan.execute, launch)


def _body(
    plan: Plan,
    views: Views | None,
    operands: Sequence[Ref],
    epilogue: Epilogue[Ref],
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
        operands, prologue_vectors = operands[: len(plan.sides)], operands[len(plan.sides) :]

        @pl.when(lax.axis_index(WARPGROUP) == 0)
        def _(x: Ref = operands[0]) -> None:
            assert warp_sums is not None
            row = own_rows.at[work.a_batch, 0]
            prologue.compute_row(problem, plan.card, x, prologue_vectors, row, warp_sums)

        registers.per_thread(instructions.block_barrier)
        operands = [own_rows, *operands[1:]]
    compute_tile(plan, work, operands, epilogue, outs, buffer, sums_out, views)
