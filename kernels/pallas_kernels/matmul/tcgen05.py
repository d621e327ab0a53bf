"""The matmul on `tcgen05`, the tensor core instructions of a B200.

These tensor cores keep their sums in tensor memory (TMEM), which has 128 lanes, and one thread
issues the MMAs for a whole block. The kernel computes the transposed matmul: b is the MMA's left
operand, so each lane holds one column of the result, and a row of the result is a column of TMEM.
Thus `tile_m` may be as small as 16, and a warp's stores are coalesced without any rearranging.

Blocks are persistent, and each takes many work tiles. Every warp has one role:

    Warpgroup 0, warp 0   The loader. One lane issues TMA loads into a ring of `stages` slots.
    Warpgroup 0, warp 1   One lane issues the MMAs.
    Warpgroup 0, warp 2   The spare. It prefetches, or clears what TMA loaded past a `Span`.
    Warpgroups 1 and 2    The epilogue reads the sums from TMEM, finishes them and stores them.

With quantised weights, only warpgroup 1 does the epilogue. Warpgroups 2 and 3 are converters. They
turn each stage's weights into a's type and write them to TMEM, from which the MMAs then read them.

If TMEM has room for two accumulators, one tile's epilogue overlaps the next tile's MMAs. The roles
meet only at mbarriers, of which there is one for each slot or accumulator:

    Barrier          Who arrives                 Who waits    What it shows
    stage_full       TMA, and any converters     MMA warp     A stage is ready to be multiplied.
    stage_empty      The MMAs, as they finish    Loader       Its slot may be overwritten.
    landed           TMA                         Converters   Quantised weights may be converted.
    sums_full        The MMAs, as they finish    Epilogue     An accumulator has a tile's sums.
    sums_empty       The epilogue's warps        MMA warp     The accumulator may be overwritten.

The converters also wait for `stage_empty`, before they overwrite the weights in TMEM. The last
stage of a `Span` takes the same way as quantised weights: the spare warp waits for it on `landed`,
edits it, and arrives on `stage_full`.

With `multicast="a"`, the two blocks of a cluster multiply as a pair (2-CTA). Each has its own
columns of b and of the result, and loads half of the rows of a that they share. Only the first
block, the leader, issues MMAs, so both blocks arrive on the leader's `stage_full` and `sums_empty`.

In a gated matmul, the first half of a tile's columns are gates, and the second half are the columns
that they gate. If the tile has two strips of 128 columns, a thread thus has both values in its own
lane. With one strip, threads that are 64 lanes apart exchange values through shared memory.

`grouped/tcgen05.py` runs this kernel too, with another way to find a block's tiles.

The main loop is inline PTX inside a Pallas kernel. It is written for one thread, in the small
language of `thread/`: every function here that takes `Register`s runs in each thread, through
`per_thread`. Pallas itself does the launch, loops over the work tiles, and does the epilogue's
arithmetic. `tcgen05_plan.py` has the sizes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import launch as pallas_launch
from pallas_kernels._jax.emit import Layout
from pallas_kernels._jax.mosaic import Ref, round_loads_to_tf32
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.launch import CLUSTER, WARPGROUP
from pallas_kernels.matmul import plan as matmul_plan
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import GROUP, Converted, Scales
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.plan import Stored
from pallas_kernels.matmul.tcgen05_plan import (
    BARRIERS_BYTES,
    CONVERTERS,
    LINE,
    MAX_STAGES,
    ROWS_MULTIPLE,
    Plan,
)
from pallas_kernels.thread import instructions, registers, tcgen05
from pallas_kernels.thread.instructions import CHUNK, MBARRIER_BYTES
from pallas_kernels.thread.pipelines import Cursor
from pallas_kernels.thread.registers import (
    GlobalArray,
    Integer,
    Predicate,
    Register,
    minimum,
    only_if,
    per_thread,
    ptx,
    select,
)
from pallas_kernels.thread.tcgen05 import LANES, MMA_K_BYTES

LOAD_WARP, MMA_WARP, SPARE_WARP = 0, 1, 2
WARPS_PER_WARPGROUP = 4  # Each of them can reach only its own quarter of TMEM's lanes.
A, B = 0, 1  # Indices into `Plan.operands`. Any scales of b's groups come third.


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


def launch(plan: Plan, arrays: list[jax.Array], epilogue: Epilogue[jax.Array]) -> Stored:
    """Launches the kernel on the arrays that `plan.operands` describes."""
    return Stored(MatmulKernel(plan).launch(Inputs(arrays, epilogue.with_row_axis())))


class Inputs[T](NamedTuple):
    """The kernel's inputs. Each array starts with a batch axis, which may have size 1.

    Attributes:
      operands: The arrays that TMA loads, which are a, b and any scales of b's groups.
      epilogue: Its arrays are (batch, m, n), with size 1 for an axis along which they are constant.
      group_sizes: Only a grouped matmul has them. They have no batch axis.
    """

    operands: Sequence[T]
    epilogue: Epilogue[T]
    group_sizes: T | None = None


class Span[T](NamedTuple):
    """The part of k that a tile sums over, where that is known only on the card.

    Attributes:
      start: The first value of k.
      stop: The end. The last stage reaches past it, and that part is overwritten with `filler`.
      steps: The stages, of which there is at least one.
      steps_before: The stages of the block's earlier tiles.
      filler: Two 16-bit values, as a word.
    """

    start: T
    stop: T
    steps: T
    steps_before: T
    filler: T


class Work[T](NamedTuple):
    """A block's work tile. Its fields are registers in thread code.

    Attributes:
      number: How many tiles the block has taken before this one.
      batch: The index of the matrices.
      part: The part of a split k.
      row: The tile's first row.
      n: The tile's index along n.
      row_stop: Where the rows end, if that is known only on the card. Later rows are not stored.
      span: The same for k.
    """

    number: T
    batch: T
    part: T
    row: T
    n: T
    row_stop: T | None = None
    span: Span[T] | None = None


type Visit = Callable[[Work[jax.Array]], None]


@dataclasses.dataclass(frozen=True)
class MatmulKernel:
    """The launch and the roles. A subclass may change how a block finds its tiles."""

    plan: Plan
    name: str = "pallas_matmul"

    def launch(self, inputs: Inputs[jax.Array]) -> list[jax.Array]:
        """Returns the epilogue's results, each of which is (batch × split_k, m, `stored_n`)."""
        plan, problem = self.plan, self.plan.problem
        shape = problem.batch * plan.split_k, problem.m, plan.stored_n

        def set_up(inputs: Inputs[Ref], results: Sequence[Ref], smem: Ref) -> None:
            if self.prefetches:
                first = self._work(jnp.int32(0))
                per_thread(functools.partial(_prefetch_weights, plan), first, inputs.operands)
            _in_block(plan, smem, Block.set_up)

        (results,) = pallas_launch.launch(
            self._run_block,
            inputs,
            card=plan.card,
            name=self.name,
            out_type=[[jax.ShapeDtypeStruct(shape, plan.out_dtype)] * inputs.epilogue.results],
            clusters=plan.clusters,
            cluster=plan.blocks,
            warpgroups=plan.warpgroups,
            scratch=[plgpu.SMEM((plan.smem_bytes // 4,), "int32")],
            # TMEM must be allocated before the next kernel is allowed to start. Otherwise that
            # kernel could take it first, and hold it while it waits for this one.
            prefetch=set_up,
            approx_math=True,
            unsafe_no_auto_barriers=True,  # The thread code has every barrier that it needs.
            reduction_scratch_bytes=0,
        )
        return results

    def _run_block(self, inputs: Inputs[Ref], results: Sequence[Ref], smem: Ref) -> None:
        """Gives each warpgroup its role. `Block.set_up` has run by now."""
        plan, warpgroup = self.plan, lax.axis_index(WARPGROUP)

        def load_and_multiply(work: Work[jax.Array]) -> None:
            _in_block(plan, smem, _load_and_multiply, work, inputs.operands)

        def finish(work: Work[jax.Array]) -> None:
            _run_epilogue(plan, smem, work, warpgroup - 1, inputs.epilogue, results)

        def convert(work: Work[jax.Array]) -> None:
            _in_block(plan, smem, _convert_weights, work)

        pl.when(warpgroup == 0)(lambda: self.for_each_tile(inputs, load_and_multiply))
        round_loads_to_tf32(plan.card.arch, [inputs.operands[A], inputs.operands[B]])
        in_epilogue = (warpgroup > 0) & (warpgroup <= plan.epilogue_warpgroups)
        pl.when(in_epilogue)(lambda: self.store_results(inputs, results, finish))
        if plan.converts:
            is_converter = warpgroup > plan.epilogue_warpgroups
            pl.when(is_converter)(lambda: self.for_each_tile(inputs, convert))
        _in_block(plan, smem, Block.tear_down)

    def for_each_tile(self, inputs: Inputs[Ref], visit: Visit) -> None:
        """Visits the block's tiles. Each role calls this, and gets the same tiles."""
        pl.loop(0, self.plan.scheduler.count())(lambda number: visit(self._work(number)))

    def _work(self, number: jax.Array) -> Work[jax.Array]:
        tile = self.plan.scheduler.work_tile(number)
        return Work(number, tile.batch, tile.part, tile.m * self.plan.tile_m, tile.n)

    @property
    def prefetches(self) -> bool:
        """Whether a block prefetches its first weights while the kernel before it still runs."""
        return self.plan.problem.thin

    def store_results(self, inputs: Inputs[Ref], results: Sequence[Ref], finish: Visit) -> None:
        """Does all the work of one of the epilogue's warpgroups."""
        self.for_each_tile(inputs, finish)


# The block.


def _in_block(
    plan: Plan,
    smem: Ref,
    function: Callable[..., list[list[Register]] | None],
    *args: object,
    results: Sequence[Layout] = (),
) -> list[jax.Array]:
    """Runs `function(block, *args)` as thread code, in every thread of the warpgroup."""

    def in_thread(address: Register, rank: Register, *args: object) -> list[list[Register]] | None:
        return function(Block(plan, address, rank), *args)

    rank = lax.axis_index(CLUSTER) if plan.blocks > 1 else jnp.int32(0)
    return per_thread(in_thread, smem, rank, *args, results=results, writes=[smem])


@dataclasses.dataclass(frozen=True)
class Block:
    """What the roles share: the barriers and the slots in shared memory, and TMEM.

    Attributes:
      smem: The address of the block's shared memory. The barriers come first, then the slots.
      rank: The block's index in its pair, or 0.
    """

    plan: Plan
    smem: Register
    rank: Register

    # Each of these is the address of the first barrier of a ring. See the table above.

    @property
    def stage_full(self) -> Register:
        return self._ring(0)

    @property
    def stage_empty(self) -> Register:
        return self._ring(1)

    @property
    def landed(self) -> Register:
        return self._ring(2)

    @property
    def sums_full(self) -> Register:
        return self._ring(3)

    @property
    def sums_empty(self) -> Register:
        return self._ring(4)

    @property
    def _tmem_pointer(self) -> Register:
        """The word in shared memory to which the allocation writes its address in TMEM."""
        return self._ring(5)

    def _ring(self, index: int) -> Register:
        return self.smem + index * MAX_STAGES * MBARRIER_BYTES

    def set_up(self) -> None:
        """Initialises the barriers and allocates TMEM."""
        plan, warp = self.plan, tcgen05.warp_index()
        warps_per_role = WARPS_PER_WARPGROUP * plan.blocks  # Both blocks arrive on the leader's.
        converter_warps = CONVERTERS * warps_per_role if plan.converts else 0
        # Each block's spare warp arrives for a span's last stage, in place of the loader.
        loaders = plan.blocks if plan.has_spans else 1
        rings = [  # The first barrier, the number of barriers, and the arrivals on each.
            (self.stage_full, plan.stages, loaders + converter_warps),
            (self.stage_empty, plan.stages, 1),
            (self.landed, plan.stages if plan.converts or plan.has_spans else 0, 1),
            (self.sums_full, plan.accumulators, 1),
            (self.sums_empty, plan.accumulators, plan.epilogue_warpgroups * warps_per_role),
        ]

        def initialise_barriers() -> None:
            for first, count, arrivals in rings:
                for slot in range(count):
                    instructions.init_mbarrier(first + slot * MBARRIER_BYTES, arrivals)
            ptx("fence.mbarrier_init.release.cluster;")

        def allocate() -> None:
            tcgen05.allocate(self._tmem_pointer, plan.tmem_columns, plan.blocks)

        only_if(warp.equals(LOAD_WARP), lambda: tcgen05.in_one_lane(initialise_barriers))
        only_if(warp.equals(MMA_WARP), allocate)
        tcgen05.synchronize(plan.blocks)

    def tear_down(self) -> None:
        """Frees TMEM, once every role has finished."""
        plan = self.plan
        # In a pair, this also keeps a block from exiting while the other arrives on its barriers.
        tcgen05.synchronize(plan.blocks)
        only_if(
            tcgen05.warp_index().equals(MMA_WARP),
            lambda: tcgen05.deallocate(self.load_tmem_address(), plan.tmem_columns, plan.blocks),
        )

    def load_tmem_address(self) -> Register:
        """Returns where the block's TMEM starts. The accumulators come first, then any weights."""
        return instructions.load_words("shared", self._tmem_pointer, 0, 1)[0]

    def is_leader(self) -> Predicate:
        return self.plan.blocks == 1 or self.rank.equals(0)

    def steps(self, work: Work[Register]) -> Integer:
        return work.span.steps if work.span else self.plan.steps

    def first_step(self, work: Work[Register], slots: int, ahead: int = 0) -> Cursor:
        """Returns the position in a ring of `slots` at which a tile starts."""
        if work.span:
            return Cursor.at(work.span.steps_before + ahead, slots)
        # The slot and its parity repeat every 2 × slots steps, so the product cannot overflow.
        period = 2 * slots
        return Cursor.at(work.number % period * (self.plan.steps % period) + ahead, slots)

    def accumulator(self, work: Work[Register]) -> Cursor:
        """Returns a tile's position in the ring of accumulators."""
        return Cursor.at(work.number, self.plan.accumulators)

    def span_landed(self, work: Work[Register]) -> Cursor:
        """Returns the position in the ring `landed` of a span's last stage.

        Each tile has at least one stage, so no more tiles than stages are on their way at once.
        """
        return Cursor.at(work.number, self.plan.stages)

    def multiplied_rows(self, work: Work[Register]) -> Integer:
        """Returns the rows that a tile's MMAs cover. They stop soon after any `row_stop`."""
        if work.row_stop is None:
            return self.plan.tile_m
        multiple = ROWS_MULTIPLE * self.plan.blocks
        return (minimum(work.row_stop - work.row, self.plan.tile_m) + (multiple - 1)) & -multiple

    def tile_address(self, stage: Cursor, operand: int) -> Register:
        """Returns the address in shared memory of an operand's tile in a stage."""
        plan = self.plan
        return stage.address(self.smem + plan.offsets[operand], plan.operands[operand].tile_bytes)


# The main loop.


def _load_and_multiply(block: Block, work: Work[Register], arrays: Sequence[GlobalArray]) -> None:
    """Runs warpgroup 0 on a tile."""
    warp = tcgen05.warp_index()
    only_if(warp.equals(LOAD_WARP), lambda: _load(block, work, arrays))
    only_if(warp.equals(MMA_WARP), lambda: _multiply(block, work))
    if work.span:
        # Three comparisons of one value would compile to an indirect jump.
        only_if(tcgen05.warp_index().equals(SPARE_WARP), lambda: _clear_past_span(block, work))


def _load(block: Block, work: Work[Register], arrays: Sequence[GlobalArray]) -> None:
    """The loader's loop over k: waits until a slot is empty, and starts its TMA loads."""
    plan = block.plan
    own_rows = block.multiplied_rows(work) // plan.blocks  # In a pair, each loads half of a's.
    first_row = work.row + block.rank * own_rows
    for_mma = [A] if plan.converts else [A, B]
    for_converters = range(B, len(plan.operands))
    leaders_stage_full = tcgen05.in_leader(block.stage_full, plan.blocks)
    sources = [_Source.of(plan, index, array) for index, array in enumerate(arrays)]
    if work.row_stop is not None:
        sources[A] = _shortened(plan, sources[A], own_rows)

    def size_of(operands: Iterable[int]) -> Integer:
        return sum(sources[index].bytes for index in operands)

    def copy(index: int, step: Register, stage: Cursor, barrier: Register, blocks: int) -> None:
        operand, source = plan.operands[index], sources[index]
        outer_starts = [first_row] if index == A else _first_columns(plan, operand, work.n)
        corners = source.corners(plan, work, outer_starts, step)
        for number, corner in enumerate(corners):
            target = block.tile_address(stage, index) + number * operand.tile_bytes // len(corners)
            tcgen05.load_box(target, source.descriptor, corner, barrier, blocks)

    def copy_to_edit(operands: Sequence[int], step: Register, stage: Cursor, at: Cursor) -> None:
        """Loads operands for this block's own warps, which then pass the stage on to the MMAs."""
        instructions.expect_bytes(at.address(block.landed), size_of(operands))
        for index in operands:
            copy(index, step, stage, at.address(block.landed), blocks=1)

    def load_stage(step: Register, stage: Cursor) -> Cursor:
        def expect_both_blocks() -> None:
            arrivals = plan.blocks if plan.has_spans else 1
            for _ in range(arrivals):
                size = size_of(for_mma) * (plan.blocks // arrivals)
                instructions.expect_bytes(stage.address(block.stage_full), size)

        stage.await_previous_phase(block.stage_empty)
        if plan.converts:
            copy_to_edit(for_converters, step, stage, at=stage)
        only_if(block.is_leader(), expect_both_blocks)
        for index in for_mma:
            copy(index, step, stage, stage.address(leaders_stage_full), plan.blocks)
        return stage.advanced()

    def load_tile() -> None:
        first_stage = block.first_step(work, plan.stages)
        if not work.span:
            registers.loop(plan.steps, load_stage, first_stage)
            return
        last_step = work.span.steps - 1
        last_stage = registers.loop(last_step, load_stage, first_stage)
        last_stage.await_previous_phase(block.stage_empty)
        copy_to_edit(for_mma, last_step, last_stage, at=block.span_landed(work))

    tcgen05.in_one_lane(load_tile)


class _MmaPosition(NamedTuple):
    stage: Cursor
    weights: Cursor | None  # In TMEM's ring of converted weights.


def _multiply(block: Block, work: Work[Register]) -> None:
    """The MMA warp's loop over k: waits until a slot is full, and starts its MMAs."""
    plan = block.plan
    a, b = plan.operands[A], plan.operands[B]
    tmem, accumulator = block.load_tmem_address(), block.accumulator(work)
    rows = block.multiplied_rows(work)
    sums = accumulator.address(tmem, plan.accumulator_columns)
    smem = (block.smem & 0x3FFFF) >> 4  # A matrix descriptor holds 14 bits, in units of 16 bytes.

    def multiply_stage(step: Register, position: _MmaPosition) -> _MmaPosition:
        stage, weights = position
        stage.await_phase(block.stage_full)
        tcgen05.fence("after")
        a_tile = stage.address(smem + (plan.offsets[A] >> 4), a.tile_bytes >> 4)
        b_tile = stage.address(smem + (plan.offsets[B] >> 4), b.tile_bytes >> 4)
        for k in range(0, plan.tile_k, MMA_K_BYTES // ITEMSIZE[a.dtype]):
            for strip in range(plan.strips):
                strip_sums = sums + strip * plan.tile_m
                if weights:
                    left = _converted_address(plan, tmem, weights, strip, k)
                else:
                    left = _matrix_descriptor(b, b_tile, strip * LANES, k)
                tcgen05.mma(
                    strip_sums,
                    left,
                    _matrix_descriptor(a, a_tile, 0, k),
                    add=k > 0 or step.differs(0),  # A tile's first MMA overwrites the old sums.
                    types=(a.dtype if plan.converts else b.dtype, a.dtype),
                    k_major=(plan.converts or _is_k_major(b), _is_k_major(a)),
                    columns=rows,
                    blocks=plan.blocks,
                    left_in_tmem=plan.converts,
                )
        tcgen05.commit(stage.address(block.stage_empty), plan.blocks)
        return _MmaPosition(stage.advanced(), weights.advanced() if weights else None)

    def multiply_tile() -> None:
        accumulator.await_previous_phase(block.sums_empty)
        first = _MmaPosition(
            stage=block.first_step(work, plan.stages),
            weights=block.first_step(work, plan.weight_slots) if plan.converts else None,
        )
        registers.loop(block.steps(work), multiply_stage, first)
        tcgen05.commit(accumulator.address(block.sums_full), plan.blocks)

    only_if(block.is_leader(), lambda: tcgen05.in_one_lane(multiply_tile))


# How TMA finds a tile.


class _Source(NamedTuple):
    """An operand's array, as TMA loads it.

    A tile is loaded as boxes that are one 128-byte swizzle line wide, so that any array will do.

    Attributes:
      box: The shape of a box.
      bytes: The size of all of a tile's boxes.
    """

    operand: Operand
    array: GlobalArray
    box: tuple[int, ...]
    descriptor: Register
    bytes: Integer

    @classmethod
    def of(cls, plan: Plan, index: int, array: GlobalArray) -> _Source:
        operand = plan.operands[index]
        box = list(operand.tile)
        if plan.gates and index != A:
            box[operand.axes.index("outer")] //= 2
        if operand.swizzle:
            box[-1] = operand.line
        descriptor = array.descriptor((1, *box), operand.swizzle or None)
        return cls(operand, array, tuple(box), descriptor, operand.tile_bytes)

    def corners(
        self, plan: Plan, work: Work[Register], outer_starts: Sequence[Register], step: Register
    ) -> list[list[Register]]:
        """Returns where the boxes of a step's tile start, in the order of shared memory.

        Along its outer axis, the tile has an equal part from each of `outer_starts`.
        """
        operand = self.operand
        batch = work.batch * int(self.array.shape[0] > 1)  # One matrix may serve the batch.
        k = (work.part * plan.steps + step) * _extent(operand, "k")
        k = k + work.span.start if work.span else k

        def corner(outer: Register, offset: int) -> list[Register]:
            starts = {"outer": outer, "k": k, "fixed": registers.constant(0)}
            *major, minor = (starts[axis] for axis in operand.axes)
            return [batch, *major, minor + offset]

        width = operand.tile[-1] // (len(outer_starts) if operand.axes[-1] == "outer" else 1)
        offsets = range(0, width, self.box[-1])
        if _is_k_major(operand):
            return [corner(outer, offset) for offset in offsets for outer in outer_starts]
        return [corner(outer, offset) for outer in outer_starts for offset in offsets]


def _shortened(plan: Plan, source: _Source, rows: Integer) -> _Source:
    """Makes the boxes of a as short as they can be, and still hold this many rows.

    A descriptor fixes its box, so there is one for each of `plan.box_heights`.
    """
    assert isinstance(rows, Register)
    *shorter, tallest = plan.box_heights
    descriptor, height = source.descriptor, registers.constant(tallest)
    for other in reversed(shorter):
        others_descriptor = source.array.descriptor((1, other, source.box[-1]), LINE)
        descriptor = select(rows > other, descriptor, others_descriptor)
        height = select(rows > other, height, other)
    return source._replace(descriptor=descriptor, bytes=height * (source.bytes // tallest))


def _extent(operand: Operand, axis: Literal["outer", "k"]) -> int:
    """Returns a tile's size along an axis, in the array's own elements. The outer is m or n."""
    return operand.tile[operand.axes.index(axis)]


def _first_columns(plan: Plan, operand: Operand, tile: Register) -> list[Register]:
    """Returns where a tile of b or of its scales starts along n. A gated tile has two halves."""
    extent = _extent(operand, "outer")
    if not plan.gates:
        return [tile * extent]
    gates = tile * (extent // 2)
    return [gates, gates + plan.problem.out_n * extent // plan.tile_n]


def _is_k_major(operand: Operand) -> bool:
    return operand.axes[-1] == "k"


# The upper half of a matrix descriptor says that groups of 8 lines lie 1,024 bytes apart, that the
# descriptor is Blackwell's, and that the swizzle spans 128 bytes.
_DESCRIPTOR_HIGH = (8 * LINE >> 4) | 1 << 14 | 2 << 29


def _matrix_descriptor(operand: Operand, tile: Register, outer: int, k: int) -> Register:
    """Describes to an MMA the part of a tile that starts at (`outer`, `k`).

    `tile` is the tile's address in shared memory, in units of 16 bytes.
    """
    row, column = (outer, k) if _is_k_major(operand) else (k, outer)
    box, column_in_box = divmod(column, operand.line)
    box_bytes = operand.tile[0] * LINE
    offset = box * box_bytes + row * LINE + column_in_box * ITEMSIZE[operand.dtype]
    # The MMA ignores this field if k is the contiguous axis.
    leading_bytes = 16 if _is_k_major(operand) else box_bytes
    low = tile + (offset >> 4 | (leading_bytes >> 4) << 16)
    text = f"mov.b64 $0, {{$1, {_DESCRIPTOR_HIGH}}};"
    return ptx(text, low, results=["b64"], ordered=False)[0]


# The epilogue.


def _run_epilogue(
    plan: Plan,
    smem: Ref,
    work: Work[jax.Array],
    warpgroup: jax.Array,
    epilogue: Epilogue[Ref],
    results: Sequence[Ref],
) -> None:
    """Takes a tile's sums from TMEM, finishes them and stores them.

    A thread has one column in each strip of 128. It takes `subtile_m` rows of it at a time, and the
    epilogue's warpgroups, of which this is the `warpgroup`th, take alternate subtiles. Thread code
    moves the values, and Pallas does the arithmetic.
    """
    subtile_values = [registers.Vector(plan.subtile_m)]

    def subtile_at(strip: int, row: jax.Array | int) -> Subtile[jax.Array]:
        return Subtile(plan, strip, work, work.row + row)

    def load(strip: int, row: jax.Array | int, ref: Ref) -> jax.Array:
        def in_thread(subtile: Subtile[Register], array: GlobalArray) -> list[list[Register]]:
            return [subtile.load(array, ref.dtype.name)]

        return per_thread(in_thread, subtile_at(strip, row), ref, results=subtile_values)[0]

    def load_early(strip: int) -> Epilogue[Ref | jax.Array]:
        """Loads the arrays that have one row, such as the bias, and leaves the others as refs."""
        early = jax.tree.map(lambda x: load(strip, 0, x) if x.shape[1] == 1 else x, epilogue)
        if epilogue.input is not None:
            per_thread(Subtile.prefetch_tile, subtile_at(strip, 0), epilogue.input)
        return early

    def read(strip: int, row: jax.Array) -> tuple[Epilogue[jax.Array], jax.Array]:
        """Returns the epilogue with a subtile of each of its arrays, and the subtile's sums."""
        early = early_by_strip[strip]
        loaded = jax.tree.map(lambda x: load(strip, row, x) if x.ndim == 3 else x, early)
        read_sums = functools.partial(_read_sums, strip=strip)
        return loaded, _in_block(plan, smem, read_sums, work, row, results=subtile_values)[0]

    def store(subtile: Subtile[jax.Array], finished: list[jax.Array]) -> None:
        per_thread(Subtile.store, subtile, list(results), finished, writes=results)

    def row_of(number: jax.Array) -> jax.Array:
        return (number * plan.epilogue_warpgroups + warpgroup) * plan.subtile_m

    def finish_subtile(strip: int, number: jax.Array) -> None:
        row = row_of(number)
        store(subtile_at(strip, row), Epilogue.apply(*read(strip, row)))

    def gate_subtile(number: jax.Array) -> None:
        row = row_of(number)
        linear = [Epilogue.linear(*read(strip, row)) for strip in range(plan.strips)]
        if plan.exchanges:
            halves = [registers.Vector(plan.subtile_m // 2)] * 2
            linear = _in_block(plan, smem, _exchange, warpgroup, *linear, results=halves)
        store(subtile_at(0, row), epilogue.gate(*linear))

    # These loads are on their way during the wait for the sums.
    early_by_strip = [load_early(strip) for strip in range(plan.strips)]
    row_stop = plan.problem.m if work.row_stop is None else work.row_stop
    rows = jnp.minimum(plan.tile_m, row_stop - work.row)
    stride = plan.subtile_m * plan.epilogue_warpgroups
    subtiles = lax.div(rows - warpgroup * plan.subtile_m + stride - 1, jnp.int32(stride))
    _in_block(plan, smem, _await_sums, work)
    if plan.gates:
        pl.loop(0, subtiles)(gate_subtile)
    else:
        for strip in range(plan.strips):
            pl.loop(0, subtiles)(functools.partial(finish_subtile, strip))
    _in_block(plan, smem, _release_sums, work)


def _await_sums(block: Block, work: Work[Register]) -> None:
    block.accumulator(work).await_phase(block.sums_full)
    tcgen05.fence("after")


def _read_sums(
    block: Block, work: Work[Register], row: Register, strip: int
) -> list[list[Register]]:
    """Returns the float32 sums of this thread's column, in the subtile that starts at `row`."""
    plan = block.plan
    sums = block.accumulator(work).address(block.load_tmem_address(), plan.accumulator_columns)
    warps_first_lane = registers.thread() % LANES & -WARP
    address = sums + (warps_first_lane << 16) + strip * plan.tile_m + row
    words = tcgen05.load_lane(address, plan.subtile_m)
    if plan.problem.format.accumulator == "float32":
        return [[word.as_float() for word in words]]
    return [[instructions.to_float(word) for word in words]]


def _release_sums(block: Block, work: Work[Register]) -> None:
    sums_empty = tcgen05.in_leader(block.sums_empty, block.plan.blocks)
    tcgen05.arrive_as_warp(block.accumulator(work).address(sums_empty), block.plan.blocks)


def _exchange(block: Block, warpgroup: Register, values: list[Register]) -> list[list[Register]]:
    """Trades half of a subtile's rows with the thread that is 64 lanes away, in a gated matmul.

    Returns the gates and the values that they gate. The thread that had the gates now has both for
    the first half of the rows, and the other thread for the second half.
    """
    plan, lane, half = block.plan, registers.thread() % LANES, len(values) // 2
    buffer = block.smem + BARRIERS_BYTES + warpgroup * plan.exchange_bytes
    has_gates, per_chunk = lane < LANES // 2, CHUNK // 4
    first_rows, last_rows = values[:half], values[half:]

    def pick(if_gates: list[Register], otherwise: list[Register]) -> list[Register]:
        return [select(has_gates, *pair) for pair in zip(if_gates, otherwise, strict=True)]

    def offset(row: int) -> int:
        return row // per_chunk * LANES * CHUNK

    sent, received = [x.bits() for x in pick(last_rows, first_rows)], []
    tcgen05.warpgroup_barrier()  # The subtile before has been read.
    for row in range(0, half, per_chunk):
        words = sent[row : row + per_chunk]
        instructions.store_words("shared", buffer + lane * CHUNK, offset(row), words)
    tcgen05.warpgroup_barrier()
    partners = buffer + (lane ^ LANES // 2) * CHUNK
    for row in range(0, half, per_chunk):
        words = instructions.load_words("shared", partners, offset(row), per_chunk)
        received += [word.as_float() for word in words]
    return [pick(first_rows, received), pick(received, last_rows)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Subtile[T]:
    """One thread's part of a subtile: `subtile_m` values of its column, from the matrix's `row`."""

    plan: Plan = dataclasses.field(metadata={"static": True})
    strip: int = dataclasses.field(metadata={"static": True})
    work: Work[T]
    row: T

    def load(self: Subtile[Register], array: GlobalArray, dtype: str) -> list[Register]:
        """Loads these rows and this column of one of the epilogue's arrays."""
        plan = self.plan
        top, stride = self._top_of_column(array)
        if array.shape[1] == 1:
            return instructions.load_floats(top, dtype, 1) * plan.subtile_m
        first = top + self.row.wide() * stride

        def address(below: int) -> Register:
            if plan.problem.m % plan.subtile_m == 0:
                return first + below * stride
            return top + minimum(self.row + below, plan.problem.m - 1).wide() * stride

        return [instructions.load_floats(address(i), dtype, 1)[0] for i in range(plan.subtile_m)]

    def prefetch_tile(self: Subtile[Register], array: GlobalArray) -> None:
        """Starts to bring the whole tile's part of an array into L2. Each lane takes other rows."""
        plan = self.plan
        top, stride = self._top_of_column(array)
        for start in range(0, min(plan.tile_m, plan.problem.m), WARP):
            row = minimum(self.row + start + registers.thread() % WARP, plan.problem.m - 1)
            ptx("prefetch.global.L2 [$0];", top + row.wide() * stride)

    def store(
        self: Subtile[Register], outs: Sequence[GlobalArray], finished: Sequence[list[Register]]
    ) -> None:
        """Stores these rows and this column of each result, which is (batch × split_k, m, n)."""
        plan, work, column = self.plan, self.work, self._result_column()
        m, n, itemsize = plan.problem.m, plan.stored_n, ITEMSIZE[plan.out_dtype]
        count, first_row = len(finished[0]), self.row
        if plan.exchanges:
            first_row += self._tile_column() // plan.stored_tile_n * count
        first = (first_row.wide() * n + column.wide()) * itemsize

        def store_rows(rows: range, limit: Register | None = None) -> None:
            for out, values in zip(outs, finished, strict=True):
                top = out.matrix(work.batch * plan.split_k + work.part) + first
                for row in rows:
                    address, inside = top + row * n * itemsize, limit is None or limit > row
                    instructions.store_floats(address, plan.out_dtype, [values[row]], inside)

        in_columns = n % (plan.stored_tile_n * plan.blocks) == 0 or column < n
        if work.row_stop is not None or (plan.exchanges and m % plan.subtile_m):
            rows_left = (m if work.row_stop is None else work.row_stop) - first_row
            only_if(in_columns, lambda: store_rows(range(count), rows_left))
            return
        # Every subtile has as many rows as the matrix's last one, so two branches cover all cases.
        rows_of_last = m % count or count
        only_if(in_columns, lambda: store_rows(range(rows_of_last)))
        if rows_of_last < min(count, m):
            not_last = self.row < m - rows_of_last
            only_if(in_columns & not_last, lambda: store_rows(range(rows_of_last, count)))

    def _tile_column(self: Subtile[Register]) -> Register:
        """Returns the column of the tile of b that this thread's lane of TMEM holds."""
        lane = registers.thread() % LANES
        if self.plan.problem.format.paired:
            # Of each 16 lanes, the first 8 have the even columns and the last 8 the odd ones.
            lane = (lane & -16) | ((lane & 7) << 1) | ((lane >> 3) & 1)
        return self.strip * LANES + lane

    def _result_column(self: Subtile[Register]) -> Register:
        width = self.plan.stored_tile_n
        return self.work.n * width + self._tile_column() % width

    def _column_of_b(self: Subtile[Register]) -> Register:
        """Returns this thread's column of b, which is also that of the epilogue's arrays."""
        plan = self.plan
        half = self._tile_column() // plan.stored_tile_n if plan.gates else 0
        return self._result_column() + half * plan.problem.out_n

    def _top_of_column(self: Subtile[Register], array: GlobalArray) -> tuple[Register, int]:
        """Returns the address of this thread's column in row 0, and the bytes between rows.

        What lies past an edge is never stored, so loads clamp their column, and their row too.
        """
        columns = array.shape[2]
        matrix = array.matrix(self.work.batch)
        top = matrix + minimum(self._column_of_b(), columns - 1).wide() * array.itemsize
        return top, columns * array.itemsize


# Optional: a prefetch into L2, while the kernel before this one still runs. See launch.py.


def _prefetch_weights(plan: Plan, work: Work[Register], arrays: Sequence[GlobalArray]) -> None:
    """Prefetches b for a block's first stages. With few rows in a, b is nearly all that is read."""
    sources = [_Source.of(plan, index, arrays[index]) for index in range(B, len(arrays))]

    def prefetch_stage(step: Register, _: None) -> None:
        for source in sources:
            columns = _first_columns(plan, source.operand, work.n)
            for corner in source.corners(plan, work, columns, step):
                tcgen05.prefetch_box(source.descriptor, corner)

    def prefetch() -> None:
        registers.loop(min(plan.stages, plan.steps), prefetch_stage, None)

    only_if(tcgen05.warp_index().equals(SPARE_WARP), lambda: tcgen05.in_one_lane(prefetch))


# Optional: the end of a span.


def _clear_past_span(block: Block, work: Work[Register]) -> None:
    """Overwrites what a tile's last stage holds past its span, and passes the stage to the MMAs.

    It does so in both operands, since 0 times a NaN would be NaN. Each value of k has one line in
    each box, and the swizzle moves bytes only within a line.
    """
    plan, span = block.plan, work.span
    assert span
    stage = Cursor.at(span.steps_before + span.steps - 1, plan.stages)
    kept_lines = span.stop - span.start - (span.steps - 1) * plan.tile_k
    box_bytes, warp_bytes = plan.tile_k * LINE, WARP * CHUNK

    def clear_chunks(step: Register, _: None) -> None:
        offset = kept_lines * LINE + step * warp_bytes + registers.thread() % WARP * CHUNK
        for index, operand in enumerate(plan.operands):
            address = block.tile_address(stage, index) + offset
            for box in range(0, operand.tile_bytes, box_bytes):
                words = [span.filler] * (CHUNK // 4)
                instructions.store_words("shared", address, box, words, offset < box_bytes)

    block.span_landed(work).await_phase(block.landed)
    steps = (box_bytes - kept_lines * LINE + (warp_bytes - 1)) // warp_bytes
    registers.loop(steps, clear_chunks, None)
    instructions.fence_async_proxy()
    leaders_stage_full = tcgen05.in_leader(block.stage_full, plan.blocks)
    tcgen05.arrive_as_warp(stage.address(leaders_stage_full), plan.blocks)


# Optional: the conversion of quantised weights.


COLUMNS_PER_CONVERTER_WARP = WARP // CONVERTERS


class _ConverterPosition(NamedTuple):
    stage: Cursor
    weights: Cursor  # In TMEM's ring of converted weights.
    last_reader: Cursor  # The stage whose MMAs last read that slot of TMEM.


def _convert_weights(block: Block, work: Work[Register]) -> None:
    """The converters' loop over k: converts a stage's weights to a's type, and writes them to TMEM.

    Two warps, one from each warpgroup, can reach each quarter of the lanes. Each takes half of it.
    """
    plan, warp = block.plan, registers.thread() // WARP
    format, dtype = plan.problem.format, plan.problem.dtype
    assert isinstance(format, Converted)
    quarter = warp % WARPS_PER_WARPGROUP * WARP
    first_lane = quarter + warp // WARPS_PER_WARPGROUP % CONVERTERS * COLUMNS_PER_CONVERTER_WARP
    tmem = block.load_tmem_address() + (first_lane << 16)
    leaders_stage_full = tcgen05.in_leader(block.stage_full, plan.blocks)

    def convert(stage: Cursor, column: Register, k: int) -> list[Register]:
        tiles = [block.tile_address(stage, i) for i in range(B, len(plan.operands))]
        width = plan.stored_tile_n
        if plan.gates:  # Each half lies in shared memory as a tile of its own.
            half, column = column // width, column % width
            sizes = (operand.tile_bytes // 2 for operand in plan.operands[B:])
            tiles = [tile + half * size for tile, size in zip(tiles, sizes, strict=True)]
        return format.tcgen05_fragments(dtype, tiles, column, k, width, plan.tile_k)

    def convert_stage(_: Register, position: _ConverterPosition) -> _ConverterPosition:
        stage, weights, last_reader = position
        stage.await_phase(block.landed)
        for strip in range(plan.strips):
            for k in range(0, plan.tile_k, GROUP):
                words = convert(stage, first_lane + strip * LANES, k)
                if strip == 0 and k == 0:  # The first conversion overlaps this wait.
                    last_reader.await_previous_phase(block.stage_empty)
                    tcgen05.fence("after")
                tcgen05.store_fragments(_converted_address(plan, tmem, weights, strip, k), words)
        instructions.fence_async_proxy()  # TMA will overwrite what was just read.
        tcgen05.await_stores()
        tcgen05.arrive_as_warp(stage.address(leaders_stage_full), plan.blocks)
        return _ConverterPosition(stage.advanced(), weights.advanced(), last_reader.advanced())

    # TMEM's ring has no barriers of its own. A slot is free when the MMAs of the stage
    # `weight_slots` steps back have finished, which that stage's `stage_empty` shows.
    first = _ConverterPosition(
        last_reader=block.first_step(work, plan.stages, ahead=plan.stages - plan.weight_slots),
        stage=block.first_step(work, plan.stages),
        weights=block.first_step(work, plan.weight_slots),
    )
    registers.loop(plan.steps, convert_stage, first)


def _converted_address(plan: Plan, tmem: Register, slot: Cursor, strip: int, k: int) -> Register:
    """Returns where converted weights lie in TMEM. Each of its columns holds two values of k."""
    after_accumulators = plan.accumulators * plan.accumulator_columns
    first_column = after_accumulators + (strip * plan.tile_k + k) // 2
    return slot.address(tmem, plan.weight_columns) + first_column
