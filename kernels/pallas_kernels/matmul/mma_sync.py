"""The matmul on `mma.sync`, which runs on every card from Ampere on.

The schedule is that of CUTLASS's Ampere kernels. A block computes a `tile_m` by `tile_n` tile of
the result. Its 4 or 8 warps lie in a `warps_m` by `warps_n` grid over the tile. No warp has a
special role: each one loads, multiplies and stores.

1. Shared memory holds a ring of `stages` slots. A slot has a's tile and b's tile for `tile_k`
   values of k. The loads run `stages - 1` steps ahead of the multiplication. Either every thread
   issues `cp.async`, or, if the plan has `tma`, one thread issues TMA loads.
2. A step is cut along k into slices, each as deep as one `mma`. A warp reads the next slice with
   `ldmatrix` while it multiplies the current one. Its sums stay in registers.
3. Each step has one `__syncthreads`, just after the wait for the next slot's loads. It shows both
   that the next slot is full, and that the slot which was just read may be overwritten.
4. The epilogue reuses the slots. A warp passes its sums through them, 16 rows at a time, so that
   its accesses to global memory are coalesced. Only `__syncwarp` orders that.

Three options change this.

- With `warps_k`, several warps have the same part of the tile, and each multiplies its own part of
  every stage ("sliced k"). They add up their sums as those pass through the slots.
- A `persistent` block takes tile after tile. It starts the next tile's first loads before its
  epilogue, which then uses only the last slot.
- In a gated matmul, a slot has two tiles of b, one from each half of its columns. A warp takes the
  same columns of both, so that its epilogue has both factors of each result.

The main loop is inline PTX inside a Pallas kernel. Pallas programs a whole warpgroup, and cannot
spread warps over two dimensions. So the loop is written for one thread, in the small language of
`thread/`: every function here that takes `Register`s runs in each thread, through `per_thread`.
The loop's skeleton is `thread.pipelines.Pipeline`, and this file gives it the loads and the `mma`s.
Pallas itself does the launch, finds the block's tile, and does the epilogue's arithmetic.

A convolution runs this kernel with its own `Views` of the operands, and the grouped matmul uses
`Block` from a kernel of its own. `mma_sync_plan.py` has the sizes.
"""

from __future__ import annotations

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
from pallas_kernels.matmul.formats import BLOCK, Scales, SliceScales
from pallas_kernels.matmul.mma_sync_plan import Plan
from pallas_kernels.matmul.operands import Side
from pallas_kernels.matmul.plan import Stored
from pallas_kernels.thread import instructions, registers
from pallas_kernels.thread.instructions import MMA_M, MMA_N, mma_k
from pallas_kernels.thread.pipelines import Loader, Pipeline, TileSource, TmaLoader
from pallas_kernels.thread.registers import (
    Fragments,
    GlobalArray,
    Integer,
    Predicate,
    Register,
    per_thread,
)
from pallas_kernels.thread.tiles import Corner, FragmentReader, Matrix

# Takes a and b as plain matrices, and returns what `cp.async` reads in their place.
type Views = Callable[[Matrix, Matrix], tuple[Matrix, Matrix]]


# The launch.


def execute(
    plan: Plan,
    a: jax.Array,
    b: jax.Array,
    scales: Scales,
    bias: jax.Array | None,
    *other_inputs: jax.Array | None,
) -> jax.Array | tuple[jax.Array, ...]:
    """Runs a matmul on this kernel. `execute` in plan.py describes the arrays and the result."""
    return matmul_plan.execute(launch, plan, a, b, scales, bias, *other_inputs)


def launch(
    plan: Plan,
    arrays: list[jax.Array],
    epilogue: Epilogue[jax.Array],
    name: str = "pallas_matmul",
    views: Views | None = None,
) -> Stored:
    """Launches the kernel. `arrays` are a, b, any main loop's scales and any prologue's vectors."""
    problem = plan.problem
    prologue_vectors: list[jax.Array] = []
    if problem.prologue:
        arrays, prologue_vectors = arrays[: len(plan.sides)], arrays[len(plan.sides) :]
    result = jax.ShapeDtypeStruct(
        (problem.batch * plan.split_k, problem.m, plan.stored_n), plan.out_dtype
    )
    row_per_block = jax.ShapeDtypeStruct((plan.blocks, 1, problem.k), problem.dtype)
    out_type = Outputs(
        results=[result] * epilogue.results,
        column_sums=plan.column_sums_type if plan.sums_columns else None,
        prologue_rows=row_per_block if problem.prologue else None,
    )
    scratch = Scratch(
        buffer=buffer_type(plan),
        prologue_sums=plgpu.SMEM((4,), "float32") if problem.prologue else None,
    )
    (outputs,) = pallas_launch.launch(
        functools.partial(_kernel, plan, views),
        Inputs(named_operands(plan, arrays), prologue_vectors, epilogue),
        name=name,
        out_type=[out_type],
        clusters=plan.blocks,
        scratch=[scratch],
        **launch_options(plan),
    )
    return Stored(outputs.results, outputs.column_sums)


def launch_options(plan: Plan) -> dict[str, Any]:
    """Returns the keywords of `launch.launch` for any kernel that uses `Block`."""
    return {
        "card": plan.card,
        "warpgroups": plan.warps // 4,
        "approx_math": True,
        "unsafe_no_auto_barriers": True,  # The thread code has every barrier that it needs.
        "reduction_scratch_bytes": 0,
    }


def buffer_type(plan: Plan) -> pl.MemoryRef:
    """Returns the block's shared memory, as untyped words that the thread code lays out."""
    return plgpu.SMEM((plan.buffer_bytes // 4,), "int32")


class Operands[T](NamedTuple):
    """The arrays that the main loop reads. Each starts with a batch axis, which may have size 1.

    Attributes:
      group_scales: With weights that are quantised in groups along k, the groups' scales.
      a_scales: With two 8-bit operands, a's scales, as (batch, along m, along k).
      b_scales: With two 8-bit operands, b's scales, as (batch, along n, along k).
    """

    a: T
    b: T
    group_scales: T | None = None
    a_scales: T | None = None
    b_scales: T | None = None

    @property
    def staged(self) -> list[T]:
        """The arrays that pass through shared memory, in the order of `Plan.sides`."""
        if self.group_scales is None:
            return [self.a, self.b]
        return [self.a, self.b, self.group_scales]


def named_operands(plan: Plan, arrays: Sequence[jax.Array]) -> Operands[jax.Array]:
    """Names the arrays that `Plan.kernel_inputs` returns."""
    if plan.problem.format.scales_both:
        a, b, a_scales, b_scales = arrays
        return Operands(a, b, a_scales=a_scales, b_scales=b_scales)
    return Operands(*arrays)


class Inputs[T](NamedTuple):
    operands: Operands[T]
    prologue_vectors: Sequence[T]
    epilogue: Epilogue[T]


class Outputs[T](NamedTuple):
    results: Sequence[T]  # Each is (batch × split_k, m, stored_n).
    column_sums: T | None
    prologue_rows: T | None  # Each block's own copy of the row of a that the prologue computes.


class Scratch[T](NamedTuple):
    buffer: T
    prologue_sums: T | None


# The block.


def _kernel(
    plan: Plan,
    views: Views | None,
    inputs: Inputs[Ref],
    outputs: Outputs[Ref],
    scratch: Scratch[Ref],
) -> None:
    operands, a_batch = inputs.operands, None
    if outputs.prologue_rows is not None:
        a_batch = lax.axis_index(GRID)
        _run_prologue(plan, inputs, outputs.prologue_rows, a_batch, scratch)
        operands = operands._replace(a=outputs.prologue_rows)
    block = Block(
        plan, operands, inputs.epilogue, outputs.results, scratch.buffer, outputs.column_sums, views
    )

    def work_tile(index: jax.Array) -> Work[jax.Array]:
        tile = plan.scheduler.work_tile(index)
        row, column = tile.m * plan.tile_m, tile.n * plan.stored_tile_n
        return Work(tile.batch, tile.part, row, column, a_batch=a_batch)

    first = work_tile(jnp.int32(0))
    if not plan.persistent:
        block.compute_tile(first)
        return

    def one_tile(index: jax.Array, work: Work[jax.Array]) -> Work[jax.Array]:
        sums = block.multiply(work)
        following = work_tile(index + 1)
        pl.when(index + 1 < count)(lambda: block.prefetch(following))
        block.finish(work, sums)
        return following

    count = plan.scheduler.count()
    block.prefetch(first)
    lax.fori_loop(0, count, one_tile, first)


class Work[T](NamedTuple):
    """The tile that a block computes. The fields are int32 scalars, or registers in thread code.

    Attributes:
      batch: The index of the matrix, in each array that has more than one.
      part: The index of the part of a split k.
      m: The tile's first row.
      n: The tile's first column. If the kernel gates, that is within each half of b.
      m_end: If given, rows from here on are neither read nor written, and `m` may be any row.
      k_range: If given, only these values of k are summed. That needs `cp.async`, no split of k,
        and operands whose rows run along m and n.
      a_batch: If given, the index of a's matrix, in place of `batch`.
    """

    batch: T
    part: T
    m: T
    n: T
    m_end: T | None = None
    k_range: tuple[T, T] | None = None
    a_batch: T | None = None


@dataclasses.dataclass(frozen=True)
class Block:
    """A block's refs, and the three phases of a tile. Every thread of the block runs each."""

    plan: Plan
    operands: Operands[Ref]
    epilogue: Epilogue[Ref]
    results: Sequence[Ref]
    buffer: Ref
    column_sums: Ref | None = None
    views: Views | None = None

    def compute_tile(self, work: Work[jax.Array]) -> None:
        """Computes and stores the only tile of this block."""
        self.prefetch(work)
        self.finish(work, self.multiply(work))

    def prefetch(self, work: Work[jax.Array]) -> None:
        """Starts the loads of a tile's first stages."""

        def in_thread(work: Work[Register], arrays: Operands[GlobalArray], smem: Register) -> None:
            MainLoop(self.plan, work, arrays, self.views).prefetch(smem)

        per_thread(in_thread, work, self.operands, self.buffer, writes=[self.buffer])

    def multiply(self, work: Work[jax.Array]) -> jax.Array:
        """Runs the main loop of a tile that has been prefetched, and returns each thread's sums."""
        plan, column_sums = self.plan, self.column_sums

        def in_thread(
            work: Work[Register],
            arrays: Operands[GlobalArray],
            smem: Register,
            column_sums_out: GlobalArray | None,
        ) -> list[list[Register]]:
            sums = MainLoop(plan, work, arrays, self.views).run(smem)
            if column_sums_out is not None and column_sums is not None:
                ColumnSums(plan, work).store(sums.columns, column_sums_out, column_sums.dtype.name)
            return [jax.tree.leaves(sums.totals)]

        (sums,) = per_thread(
            in_thread,
            work,
            self.operands,
            self.buffer,
            column_sums,
            results=[registers.Vector(plan.accumulator_registers)],
            writes=[self.buffer, column_sums],
        )
        return sums

    def finish(self, work: Work[jax.Array], sums: jax.Array) -> None:
        """Applies the epilogue to a tile's sums, and stores the results."""
        _run_epilogue(self.plan, work, sums, self.buffer, self.epilogue, self.results)


class WarpCorner(NamedTuple):
    """Where a warp's part starts: in the block's tile, or in each of its halves, and in a stage."""

    row: Register
    column: Register
    k: Register


def warp_corner(plan: Plan) -> WarpCorner:
    warp = registers.thread() // WARP
    return WarpCorner(
        row=warp % plan.warps_m * plan.warp_m,
        column=warp // plan.warps_m % plan.warps_n * plan.stored_warp_n,
        k=_place_along_k(plan) * plan.warp_k,
    )


def _place_along_k(plan: Plan) -> Register:
    """Returns which of the `warps_k` warps with the same part of the tile this one is."""
    return registers.thread() // (plan.threads // plan.warps_k) % plan.warps_k


# The main loop.


class Slice(NamedTuple):
    """A warp's operands for the depth of one `mma`, as they were loaded from shared memory."""

    a: list[list[Register]]  # Four registers for each 16 rows.
    b: list[Register]  # Quantised weights are still packed here.
    scales: SliceScales | None


class Sums(NamedTuple):
    """The registers that the main loop carries from one slice to the next.

    Attributes:
      totals: `totals[i][j]` has this thread's four sums in the `i`th 16 rows and `j`th 8 columns.
        The columns of a second half follow those of the first.
      columns: See `ColumnSums`.
      unscaled: See `ScaledSums`.
    """

    totals: Fragments
    columns: list[list[Register]]
    unscaled: Unscaled | None = None


@dataclasses.dataclass(frozen=True)
class MainLoop:
    """One thread's part in summing a block's tile over k."""

    plan: Plan
    work: Work[Register]
    operands: Operands[GlobalArray]
    views: Views | None = None

    def prefetch(self, smem: Register) -> None:
        """Starts the first loads. `smem` is the address of the block's buffer."""
        self._loader(smem).prefetch(self._steps())

    def run(self, smem: Register) -> Sums:
        """Returns the warp's float32 sums, after `prefetch`."""
        plan = self.plan
        column_sums, scaled = ColumnSums(plan, self.work), self._scaled_sums
        pipeline = Pipeline(
            loader=self._loader(smem),
            slices=plan.slices,
            fetch=self._fetch,
            multiply=self._multiply,
            inspect=column_sums.add,
        )
        columns = column_sums.start()
        totals = scaled.start() if scaled else _filled(plan, registers.constant(0.0, "f32"))
        sums = pipeline.run(self._steps(), Sums(totals, columns))
        return sums._replace(totals=scaled.finish(sums.totals)) if scaled else sums

    def _steps(self) -> Integer:
        if not self.work.k_range:
            return self.plan.steps
        first, end = self.work.k_range
        return (end - first + (self.plan.tile_k - 1)) // self.plan.tile_k

    def _loader(self, smem: Register) -> Loader:
        """Returns what copies the tiles from global memory to the slots."""
        plan, work = self.plan, self.work

        def corner(side: Side, outer: Register, step: Register) -> Corner:
            return side.words(outer, self._first_k(step))

        sources = []
        for index, matrix in enumerate(self._matrices()):
            array, outer = self.operands.staged[index], work.m if index == 0 else work.n
            for half, offset in enumerate(plan.tile_offsets[index]):
                first = outer + half * plan.stored_n
                source = TileSource(
                    tile=plan.tiles[index],
                    offset=offset,
                    matrix=matrix,
                    array=array,
                    batch=array.index(self._batch_of(array)),
                    corner=functools.partial(corner, plan.sides[index], first),
                )
                sources.append(source)
        barriers = smem + plan.slots_bytes
        loader = functools.partial(TmaLoader, barriers=barriers) if plan.tma else Loader
        return loader(
            start=smem,
            stages=plan.stages,
            stage_bytes=plan.stage_bytes,
            threads=plan.threads,
            sources=sources,
        )

    def _matrices(self) -> Sequence[Matrix]:
        """Returns the staged arrays as `cp.async` reads them. It reads zeros past their edges."""
        plan, work = self.plan, self.work
        m, n, k = plan.covered
        matrices = [
            side.matrix(array.matrix(self._batch_of(array)), outer, k)
            for side, array, outer in zip(plan.sides, self.operands.staged, (m, n, n), strict=False)
        ]
        if work.m_end is not None:
            assert plan.sides[0].k_major
            matrices[0] = dataclasses.replace(matrices[0], rows=work.m_end)
        if work.k_range:
            assert not (plan.tma or plan.split_k > 1 or any(side.k_major for side in plan.sides))
            _, k_end = work.k_range
            matrices = [dataclasses.replace(matrix, rows=k_end) for matrix in matrices]
        return self.views(*matrices) if self.views else matrices

    def _batch_of(self, array: GlobalArray) -> Register:
        if array is self.operands.a and self.work.a_batch is not None:
            return self.work.a_batch
        return self.work.batch

    def _first_k(self, step: Register) -> Register:
        if self.work.k_range:
            return self.work.k_range[0] + step * self.plan.tile_k
        return (self.work.part * self.plan.steps + step) * self.plan.tile_k

    def _fetch(self, slot: Register, index: int, previous: Slice | None) -> Slice:
        """Loads a slice into registers, from the slot at that address."""
        plan, format, dtype = self.plan, self.plan.problem.format, self.plan.problem.dtype
        (a_side, b_side), (a_tile, b_tile) = plan.sides[:2], plan.tiles[:2]
        warp = warp_corner(plan)
        a_k, b_k = format.mma_slice(dtype, index)

        a_reader = FragmentReader(a_tile, a_side.k_major, warp.row, left=True, first_k=warp.k)
        a = [a_reader.load(slot, row, a_k) for row in range(0, plan.warp_m, MMA_M)]

        read_scales = functools.partial(self._read_scales, slot)
        scales = format.mma_scales(dtype, index, read_scales, previous.scales if previous else None)

        if b_k is None:  # The packed words of the previous slice hold this one too.
            assert previous is not None
            return Slice(a, previous.b, scales)
        along_n, along_k = b_side.per_word
        b_reader = FragmentReader(
            b_tile, b_side.k_major, warp.column // along_n, left=False, first_k=warp.k // along_k
        )
        b: list[Register] = []
        for offset in plan.tile_offsets[1]:
            for column in range(0, plan.stored_warp_n // along_n, 2 * MMA_N):
                b += b_reader.load(slot + offset, column, b_k)
        return Slice(a, b, scales)

    def _read_scales(self, slot: Register, row: int) -> list[Register]:
        """Loads one row of group scales, for the one column in eight that this thread has of b."""
        plan, tile, warp = self.plan, self.plan.tiles[2], warp_corner(self.plan)
        own = plan.sides[2].words(warp.column + registers.thread() % WARP // 4, warp.k)
        address = slot + tile.offset(*own)
        return [
            instructions.load_shared_twice(
                address, offset + tile.offset(row, first), tile.dtype, plan.problem.dtype
            )
            for offset in plan.tile_offsets[2]
            for first in range(0, plan.stored_warp_n, MMA_N)
        ]

    def _multiply(self, step: Register, index: int, loaded: Slice, sums: Sums) -> Sums:
        """Converts a slice's operands to what the tensor cores take, and issues its `mma`s."""
        plan, dtype = self.plan, self.plan.problem.dtype
        a = loaded.a
        b = plan.problem.format.mma_fragments(dtype, index, loaded.b, loaded.scales)
        if dtype == "float32":
            a, b = jax.tree.map(instructions.to_tf32, (a, b))

        def add_products(before: Fragments) -> Fragments:
            after = [list(row) for row in before]
            for j in range(len(b) // 2):
                # Going back and forth lets each `mma` reuse an operand of the one before.
                for i in reversed(range(len(a))) if j % 2 else range(len(a)):
                    right = b[2 * j : 2 * j + 2]
                    after[i][j] = instructions.mma(dtype, a[i], right, after[i][j], plan.b_dtype)
            return after

        if plan.promotion and (scaled := self._scaled_sums):
            first_k = self._first_k(step) + warp_corner(plan).k
            return scaled.add(first_k, index, add_products, sums)
        return sums._replace(totals=add_products(sums.totals))

    @property
    def _scaled_sums(self) -> ScaledSums | None:
        a_scales, b_scales = self.operands.a_scales, self.operands.b_scales
        if a_scales is None or b_scales is None:
            return None
        return ScaledSums(self.plan, self.work, a_scales, b_scales)


def _filled(plan: Plan, value: Register) -> Fragments:
    """Returns a warp's sums, with the same value in all of them."""
    return [[[value] * 4] * (plan.warp_n // MMA_N)] * (plan.warp_m // MMA_M)


# The epilogue.


def _run_epilogue(
    plan: Plan,
    work: Work[jax.Array],
    sums: jax.Array,
    buffer: Ref,
    epilogue: Epilogue[Ref],
    results: Sequence[Ref],
) -> None:
    """Finishes and stores each warp's sums, one band of 16 rows at a time.

    Thread code moves the values. Pallas does the arithmetic, which is elementwise, so it does not
    need to know which row and column each register has.
    """
    band_values = registers.Vector(plan.band_rows * plan.stored_warp_n // WARP)

    def load(index: jax.Array, half: int, ref: Ref) -> jax.Array:
        def in_thread(band: Band[Register], array: GlobalArray) -> list[list[Register]]:
            return [band.load(array, ref.dtype.name, half)]

        return per_thread(in_thread, Band(plan, work, index), ref, results=[band_values])[0]

    # The scales and the bias are the same for every band.
    by_half = [
        epilogue.load_vectors(functools.partial(load, jnp.int32(0), half))
        for half in range(plan.halves)
    ]

    @pl.loop(0, math.ceil(min(plan.warp_m, plan.problem.m) / MMA_M))
    def _(index: jax.Array) -> None:
        band = Band(plan, work, index)
        # The input is loaded first, so that it is on its way while the sums are rearranged.
        band_input = None if epilogue.input is None else load(index, 0, epilogue.input)
        band_sums = per_thread(
            Band.rearrange, band, buffer, sums, results=[band_values] * plan.halves, writes=[buffer]
        )
        if plan.gates:
            gate, up = map(Epilogue.linear, by_half, band_sums)
            finished = epilogue.gate(gate, up)
        else:
            finished = by_half[0].with_input(band_input).apply(band_sums[0])
        per_thread(Band.store, band, list(results), finished, writes=results)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Band[T]:
    """The `index`th 16 rows of a warp's part of the tile.

    `mma` leaves a thread with two columns in each of many rows, which would store slowly. So the
    band is rearranged into runs of `width` neighbouring columns, which the lanes take in turn.
    Warps that differ only along k each take `band_rows` of the rows, from all of their sums.
    """

    plan: Plan = dataclasses.field(metadata={"static": True})
    work: Work[T]
    index: T

    @property
    def width(self) -> int:
        """The columns in a run. It divides n, so that no run is misaligned or cut by the edge."""
        plan = self.plan
        return math.gcd(4, plan.stored_n, plan.band_rows * plan.stored_warp_n // WARP)

    def rearrange(
        self: Band[Register], smem: Register, sums: list[Register]
    ) -> list[list[Register]]:
        """Picks this band out of all the thread's sums, and returns each half's runs."""
        plan, tile, lane = self.plan, self.plan.staging, registers.thread() % WARP
        staging = smem + plan.staging_offset + registers.thread() // WARP * tile.bytes
        per_band = MMA_M * plan.warp_n // WARP
        # These of a thread's sums are neighbours in one of the upper 8 rows. Under a paired format,
        # one `mma` has the even columns and the next has the odd ones.
        neighbours = (0, 4, 1, 5) if plan.problem.format.paired else (0, 1)
        own = tile.offset(lane // 4, lane % 4 * len(neighbours))

        def stage(band: list[Register]) -> None:
            for first in range(0, per_band, 2 * len(neighbours)):
                for lower in range(2):  # The upper 8 rows, and then the lower.
                    words = [band[first + 2 * lower + place].bits() for place in neighbours]
                    target, offset = tile.moved(own, 8 * lower, 2 * first)
                    instructions.store_words("shared", staging + target, offset, words)

        # Registers cannot be indexed at run time, so each band has a branch. If the branches
        # compared the index itself, LLVM would turn them into a jump table.
        index_bit = registers.opaque(1 << self.index)
        for index in range(len(sums) // per_band):
            band = sums[index * per_band : (index + 1) * per_band]
            registers.only_if((index_bit & (1 << index)).differs(0), functools.partial(stage, band))
        barrier = instructions.block_barrier if plan.warps_k > 1 else instructions.warp_barrier
        barrier()

        part_bytes = plan.warps_m * plan.warps_n * tile.bytes  # Between the warps along k.
        first_part = staging - _place_along_k(plan) * part_bytes
        first_run = tile.offset(*self._first_run())

        def summed_run(below: int, right: int) -> list[Register]:
            source, offset = tile.moved(first_run, below, right)
            parts = [
                instructions.load_words("shared", first_part + source, offset + part, self.width)
                for part in range(0, plan.warps_k * part_bytes, part_bytes)
            ]
            add = functools.partial(instructions.float_op, "add")
            by_column = zip(*parts, strict=True)
            return [functools.reduce(add, map(Register.as_float, words)) for words in by_column]

        halves: list[list[Register]] = [[] for _ in range(plan.halves)]
        for half, values in enumerate(halves):
            for below, right in self._run_offsets():
                values += summed_run(below, half * plan.stored_warp_n + right)
        barrier()
        return halves

    def load(self: Band[Register], array: GlobalArray, dtype: str, half: int) -> list[Register]:
        """Loads this thread's runs from a (batch, m, n) array, or a half of a (batch, n) vector."""
        stride = self.plan.problem.n if len(array.shape) == 3 else 0
        start = array.matrix(self.work.batch) + half * self.plan.stored_n * ITEMSIZE[dtype]
        # In a vector, the runs of all rows are the same, so each is loaded only once.
        runs = [(below if stride else 0, right) for below, right in self._run_offsets()]
        loaded: dict[tuple[int, int], list[Register]] = {}
        for run, (address, inside) in zip(runs, self._addresses(start, stride, dtype), strict=True):
            if run not in loaded:
                # A run past the edge is never stored, so it may read the array's first values.
                in_bounds = registers.select(inside, address, start)
                loaded[run] = instructions.load_floats(in_bounds, dtype, self.width)
        return [value for run in runs for value in loaded[run]]

    def store(
        self: Band[Register], outs: Sequence[GlobalArray], finished: Sequence[list[Register]]
    ) -> None:
        """Stores this thread's runs of each result."""
        plan, width = self.plan, self.width
        # A grouped matmul has one result, although `batch` picks among many matrices of b.
        batch = self.work.batch if outs[0].shape[0] > plan.split_k else 0
        for out, values in zip(outs, finished, strict=True):
            start = out.matrix(batch * plan.split_k + self.work.part)
            addresses = self._addresses(start, plan.stored_n, plan.out_dtype)
            for run, (address, inside) in enumerate(addresses):
                run_values = values[run * width : (run + 1) * width]
                instructions.store_floats(address, plan.out_dtype, run_values, inside)

    def _first_run(self) -> tuple[Register, Register]:
        """Returns the row and the column of this thread's first run, within the band."""
        plan, position = self.plan, registers.thread() % WARP * self.width
        first_row = _place_along_k(plan) * plan.band_rows
        return first_row + position // plan.stored_warp_n, position % plan.stored_warp_n

    def _run_offsets(self) -> list[tuple[int, int]]:
        """Returns how far each of a thread's runs lies below its first, and to the right of it."""
        plan = self.plan
        positions = range(0, plan.band_rows * plan.stored_warp_n, WARP * self.width)
        return [divmod(position, plan.stored_warp_n) for position in positions]

    def _addresses(
        self: Band[Register], start: Register, stride: int, dtype: str
    ) -> Iterator[tuple[Register, Predicate]]:
        """Yields each run's address in the matrix at `start`, and whether the run lies inside it.

        `stride` is the number of elements between rows, which is 0 for a vector.
        """
        plan, problem, work = self.plan, self.plan.problem, self.work
        warp = warp_corner(plan)
        row, column = self._first_run()
        row += work.m + warp.row + self.index * MMA_M
        column += work.n + warp.column
        first_run = start + (row.wide() * stride + column.wide()) * ITEMSIZE[dtype]
        m_end = problem.m if work.m_end is None else work.m_end
        all_rows_inside = stride == 0 or (work.m_end is None and problem.m % plan.tile_m == 0)
        all_columns_inside = plan.stored_n % plan.stored_tile_n == 0
        for below, right in self._run_offsets():
            in_rows = all_rows_inside or row < m_end - below
            in_columns = all_columns_inside or column < plan.stored_n - right
            yield first_run + (below * stride + right) * ITEMSIZE[dtype], in_rows & in_columns


# Optional: two 8-bit operands, each with its scales.


# This float has a last bit of value 1. So adding an integer of magnitude under 2**22 to its bits
# adds as much to its value, and subtracting the float again converts that integer.
_MAGIC_BITS, _MAGIC_VALUE = 0x4B400000, 1.5 * 2**23


class ThreadScales(NamedTuple):
    """A thread's scales. A list is empty if that operand's scales are applied at another time."""

    rows: list[Register]  # Two for each 16 of the warp's rows.
    columns: list[Register]  # Two for each 8 of the warp's columns.


class Unscaled(NamedTuple):
    """The sums of the block of k that is being multiplied, and the scales that they will get."""

    sums: Fragments
    scales: ThreadScales


@dataclasses.dataclass(frozen=True)
class ScaledSums:
    """Applies the scales of two 8-bit operands, which it reads straight from global memory.

    If the plan has a `promotion`, `mma` sums only that many values of k, into a second set of
    registers. Those sums are then scaled and added to the float32 totals. Scales that do not change
    along k are applied once, after the main loop.
    """

    plan: Plan
    work: Work[Register]
    a_scales: GlobalArray
    b_scales: GlobalArray

    @property
    def _integer_mma(self) -> bool:
        return self.plan.problem.format.accumulator == "int32"

    @property
    def _integer_totals(self) -> bool:
        return self._integer_mma and not self.plan.promotion

    def start(self) -> Fragments:
        zero = registers.constant(0) if self._integer_totals else registers.constant(0.0, "f32")
        return _filled(self.plan, zero)

    def add(
        self,
        first_k: Register,
        index: int,
        add_products: Callable[[Fragments], Fragments],
        sums: Sums,
    ) -> Sums:
        """Multiplies the `index`th of the slices that start at `first_k`, with promotion."""
        plan, slice_k = self.plan, mma_k(self.plan.problem.dtype)
        assert plan.promotion
        slices_per_promotion = plan.promotion // slice_k
        unscaled = sums.unscaled
        if unscaled is None:  # The scales are on their way while the block is multiplied.
            k_block = (first_k + index * slice_k) // BLOCK
            if self._integer_mma:
                zero = registers.constant(_MAGIC_BITS)
            else:
                zero = registers.constant(0.0, "f32")
            unscaled = Unscaled(_filled(plan, zero), self._load_scales(k_block))
        unscaled = unscaled._replace(sums=add_products(unscaled.sums))
        if (index + 1) % slices_per_promotion:
            return sums._replace(unscaled=unscaled)

        def promote(scale: Register, part: Register, total: Register) -> Register:
            if (
                self._integer_mma
            ):  # An A100 converts integers at a quarter of the rate that it adds.
                magic = registers.constant(_MAGIC_VALUE, "f32")
                part = instructions.float_op("sub", part.as_float(), magic)
            return instructions.float_op("fma", part, scale, total)

        totals = _map_with_scales(promote, unscaled.scales, unscaled.sums, sums.totals)
        return sums._replace(totals=totals, unscaled=None)

    def finish(self, totals: Fragments) -> Fragments:
        """Returns the totals in float32, times the scales that hold for all of k."""

        def scaled(scale: Register, total: Register) -> Register:
            if self._integer_totals:
                total = instructions.to_float(total)
            return instructions.float_op("mul", total, scale)

        return _map_with_scales(scaled, self._load_scales(None), totals)

    def _load_scales(self, k_block: Register | None) -> ThreadScales:
        """Loads the scales of one block of k, or, given None, those that hold for all of k."""
        plan, lane = self.plan, registers.thread() % WARP
        warp = warp_corner(plan)
        first_row, lane_row = self.work.m + warp.row, lane // 4
        first_column, lane_column = self.work.n + warp.column, lane % 4 * 2

        def load(
            array: GlobalArray, size: int, first: Register, in_lane: Register, offsets: list[int]
        ) -> list[Register]:
            _, along_outer, along_k = array.shape
            if (along_k == 1) != (k_block is None):
                return []
            # Indices are clamped. What lies past an edge is not stored, so any scale will do there.
            start = array.matrix(self.work.batch)
            if k_block is not None:
                start += 4 * registers.minimum(k_block, along_k - 1).wide()

            def scale_at(index: Register) -> Register:
                address = start + registers.minimum(index, along_outer - 1).wide() * (4 * along_k)
                return instructions.load_floats(address, "float32", 1)[0]

            if along_outer == size > 1:
                return [scale_at(first + in_lane + offset) for offset in offsets]
            # A part whose size is a power of two lies within one block. Any other may span two.
            if along_outer == 1 or len(offsets).bit_count() == 1:
                return [scale_at(first // BLOCK)] * len(offsets)
            return [scale_at((first + offset) // BLOCK) for offset in offsets]

        rows = list(range(0, plan.warp_m, 8))
        columns = [first + odd for first in range(0, plan.stored_warp_n, MMA_N) for odd in (0, 1)]
        column_scales = []
        for half in range(plan.halves):
            first = first_column + half * plan.stored_n
            column_scales += load(self.b_scales, plan.problem.n, first, lane_column, columns)
        row_scales = load(self.a_scales, plan.problem.m, first_row, lane_row, rows)
        return ThreadScales(row_scales, column_scales)


def _map_with_scales(
    function: Callable[..., Register], scales: ThreadScales, *arrays: Fragments
) -> Fragments:
    """Returns `function(scale, *values)` for each sum, with its row's and its column's scale."""
    # Many sums may share both their scales, and then one multiplication serves them all.
    product = functools.cache(functools.partial(instructions.float_op, "mul"))

    def scale_of(row: int, column: int) -> Register:
        if scales.rows and scales.columns:
            return product(scales.rows[row], scales.columns[column])
        if scales.rows:
            return scales.rows[row]
        if scales.columns:
            return scales.columns[column]
        return registers.constant(1.0, "f32")

    def mapped(i: int, j: int, register: int) -> Register:
        # An `mma`'s four registers are two neighbouring columns, in two rows that lie 8 apart.
        scale = scale_of(2 * i + register // 2, 2 * j + register % 2)
        return function(scale, *(array[i][j][register] for array in arrays))

    return [
        [[mapped(i, j, register) for register in range(4)] for j in range(len(row))]
        for i, row in enumerate(arrays[0])
    ]


# Optional: the sums of b's columns, which are the gradient of a layer's bias.


@dataclasses.dataclass(frozen=True)
class ColumnSums:
    """Sums b along k on the tensor cores, as the transpose of b times a matrix of ones.

    Every tile along m reads the same columns of b, so only the first one sums them. Its warps share
    out the columns in strips of 16. Without `plan.sums_columns` there are no strips.
    """

    plan: Plan
    work: Work[Register]

    def start(self) -> list[list[Register]]:
        return [[registers.constant(0.0, "f32")] * 4] * self._strips_per_warp

    def add(self, slot: Register, sums: Sums) -> Sums:
        """Adds the tile of b that lies in the slot at that address."""
        plan, dtype = self.plan, self.plan.problem.dtype
        if not plan.sums_columns:
            return sums
        a_tile, b_tile = plan.tiles
        reader = FragmentReader(b_tile, plan.sides[1].k_major, self._first_column(), left=True)
        ones = [instructions.constant_pair(1, dtype)] * 2

        def add_strips(before: list[list[Register]]) -> list[list[Register]]:
            after = []
            for strip, total in enumerate(before):
                for k in range(0, plan.tile_k, mma_k(dtype)):
                    columns = reader.load(slot + a_tile.bytes, strip * MMA_M, k)
                    total = instructions.mma(dtype, columns, ones, total)
                after.append(total)
            return after

        return sums._replace(columns=registers.when(self._takes_part(), add_strips, sums.columns))

    def store(self, strips: list[list[Register]], out: Register, dtype: str) -> None:
        """Stores the sums in `out`, which is (batch × split_k, n)."""
        plan, work, lane = self.plan, self.work, registers.thread() % WARP
        row_start = (work.batch * plan.split_k + work.part).wide() * plan.problem.n
        # Registers 0 and 2 have the sums of a strip's first and last 8 columns, in all of 4 lanes.
        totals = [total for strip in strips for total in strip[::2]]
        for index, total in enumerate(totals):
            column = work.n + self._first_column() + 8 * index + lane // 4
            stores = self._takes_part() & (lane % 4).equals(0) & (column < plan.problem.n)
            address = out + (row_start + column.wide()) * ITEMSIZE[dtype]
            instructions.store_floats(address, dtype, [total], stores)

    @property
    def _strips_per_warp(self) -> int:
        plan = self.plan
        return max(1, plan.tile_n // MMA_M // plan.warps) if plan.sums_columns else 0

    def _first_column(self) -> Register:
        """Returns where this warp's strips start in the tile."""
        return registers.thread() // WARP * (self._strips_per_warp * MMA_M)

    def _takes_part(self) -> Register:
        return self.work.m.equals(0) & (self._first_column() < self.plan.tile_n)


# Optional: a prologue, which computes a's single row (see `prologue.py`).


def _run_prologue(
    plan: Plan, inputs: Inputs[Ref], rows: Ref, block: jax.Array, scratch: Scratch[Ref]
) -> None:
    """Writes a's row to `rows[block]` in global memory, from which the main loop then loads it."""

    @pl.when(lax.axis_index(WARPGROUP) == 0)
    def _() -> None:
        assert scratch.prologue_sums is not None
        prologue.compute_row(
            plan.problem,
            plan.card,
            inputs.operands.a,
            inputs.prologue_vectors,
            rows.at[block, 0],
            scratch.prologue_sums,
        )

    per_thread(instructions.block_barrier)
