"""The matmul on `tcgen05`, the tensor core instructions of a B200.

These tensor cores keep their sums in tensor memory (TMEM), which has 128 lanes, and one thread
issues the MMAs for a whole block. The kernel computes the transposed matmul: b is the MMA's left
operand, so each lane holds one column of the result, and a row of the result is a column of TMEM.
Thus `tile_m` may be as small as 16, and a warp's stores are coalesced without any rearranging.

Blocks are persistent, and each takes many work tiles. Every warp has one role:

    Warpgroup 0, warp 0   The loader. One lane issues TMA loads into a ring of `stages` slots.
    Warpgroup 0, warp 1   One lane issues the MMAs.
    Warpgroups 1 and 2    The epilogue reads the sums from TMEM, finishes them and stores them.

With quantised weights, only warpgroup 1 does the epilogue. Warpgroups 2 and 3 are converters. They
turn each stage's weights into a's type and write them to TMEM, from which the MMAs then read them.

If TMEM has room for two accumulators, one tile's epilogue overlaps the next tile's MMAs. The roles
meet only at mbarriers, of which there is one for each slot or accumulator:

    Barrier          Who arrives                 Who waits    What it shows
    stage_full       TMA, and any converters     MMA warp     A stage is ready to be multiplied.
    stage_empty      The MMAs, as they finish    Loader       Its slot may be overwritten.
    weights_landed   TMA                         Converters   Quantised weights may be converted.
    sums_full        The MMAs, as they finish    Epilogue     An accumulator has a tile's sums.
    sums_empty       The epilogue's warps        MMA warp     The accumulator may be overwritten.

The converters also wait for `stage_empty`, before they overwrite the weights in TMEM.

With `multicast="a"`, the two blocks of a cluster multiply as a pair (2-CTA). Each has its own
columns of b and of the result, and loads half of the rows of a that they share. Only the first
block, the leader, issues MMAs, so both blocks arrive on the leader's `stage_full` and `sums_empty`.

The main loop is inline PTX inside a Pallas kernel. It is written for one thread, in the small
language of `thread/`: every function here that takes `Register`s runs in each thread, through
`per_thread`. Pallas itself does the launch, loops over the work tiles, and does the epilogue's
arithmetic. `tcgen05_plan.py` has the sizes.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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
from pallas_kernels.matmul.tcgen05_plan import CONVERTERS, LINE, MAX_STAGES, Plan
from pallas_kernels.thread import instructions, registers, tcgen05
from pallas_kernels.thread.instructions import MBARRIER_BYTES
from pallas_kernels.thread.pipelines import Cursor
from pallas_kernels.thread.registers import (
    GlobalArray,
    Predicate,
    Register,
    minimum,
    only_if,
    per_thread,
    ptx,
)
from pallas_kernels.thread.tcgen05 import LANES, MMA_K_BYTES

LOAD_WARP, MMA_WARP = 0, 1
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
    problem = plan.problem
    result = jax.ShapeDtypeStruct(
        (problem.batch * plan.split_k, problem.m, problem.n), plan.out_dtype
    )

    def set_up(inputs: Inputs[Ref], results: Sequence[Ref], smem: Ref) -> None:
        _in_block(plan, smem, Block.set_up)

    (results,) = pallas_launch.launch(
        functools.partial(_kernel, plan),
        Inputs(arrays, epilogue.with_row_axis()),
        card=plan.card,
        name="pallas_matmul",
        out_type=[[result] * epilogue.results],
        clusters=plan.clusters,
        cluster=plan.blocks,
        warpgroups=plan.warpgroups,
        scratch=[plgpu.SMEM((plan.smem_bytes // 4,), "int32")],
        # TMEM must be allocated before the next kernel is allowed to start. Otherwise that kernel
        # could take it first, and hold it while it waits for this one.
        prefetch=set_up,
        approx_math=True,
        unsafe_no_auto_barriers=True,  # The thread code has every barrier that it needs.
        reduction_scratch_bytes=0,
    )
    return Stored(results)


class Inputs[T](NamedTuple):
    """The kernel's inputs. Each array starts with a batch axis, which may have size 1.

    Attributes:
      operands: The arrays that TMA loads, which are a, b and any scales of b's groups.
      epilogue: Its arrays are (batch, m, n), with size 1 for an axis along which they are constant.
    """

    operands: Sequence[T]
    epilogue: Epilogue[T]


# The block.


def _kernel(plan: Plan, inputs: Inputs[Ref], results: Sequence[Ref], smem: Ref) -> None:
    """Gives each warpgroup its role. `Block.set_up` has run by now."""
    scheduler, warpgroup = plan.scheduler, lax.axis_index(WARPGROUP)

    def for_each_tile(in_role: jax.Array, body: Callable[[jax.Array], None]) -> None:
        pl.when(in_role)(lambda: pl.loop(0, scheduler.count())(body))

    def work_of(index: jax.Array) -> Work[jax.Array]:
        return Work(*scheduler.work_tile(index))

    def load_and_multiply(index: jax.Array) -> None:
        _in_block(plan, smem, _load_and_multiply, index, work_of(index), inputs.operands)

    def finish(index: jax.Array) -> None:
        _run_epilogue(plan, smem, index, work_of(index), warpgroup - 1, inputs.epilogue, results)

    def convert(index: jax.Array) -> None:
        _in_block(plan, smem, _convert_weights, index)

    for_each_tile(warpgroup == 0, load_and_multiply)
    round_loads_to_tf32(plan.card.arch, [inputs.operands[A], inputs.operands[B]])
    for_each_tile((warpgroup > 0) & (warpgroup <= plan.epilogue_warpgroups), finish)
    if plan.converts:
        for_each_tile(warpgroup > plan.epilogue_warpgroups, convert)
    _in_block(plan, smem, Block.tear_down)


class Work[T](NamedTuple):
    """A `WorkTile`, whose fields are registers in thread code. `m` and `n` count tiles."""

    batch: T
    part: T
    m: T
    n: T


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
    def weights_landed(self) -> Register:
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
        rings = [  # The first barrier, the number of barriers, and the arrivals on each.
            (self.stage_full, plan.stages, 1 + converter_warps),
            (self.stage_empty, plan.stages, 1),
            (self.weights_landed, plan.stages if plan.converts else 0, 1),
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

    def first_step(self, index: Register, slots: int, ahead: int = 0) -> Cursor:
        """Returns the position in a ring of `slots` at which the block's `index`th tile starts."""
        # The slot and its parity repeat every 2 × slots steps, so the product cannot overflow.
        period = 2 * slots
        return Cursor.at(index % period * (self.plan.steps % period) + ahead, slots)

    def accumulator(self, index: Register) -> Cursor:
        """Returns the position in the ring of accumulators of the block's `index`th tile."""
        return Cursor.at(index, self.plan.accumulators)

    def tile_address(self, stage: Cursor, operand: int) -> Register:
        """Returns the address in shared memory of an operand's tile in a stage."""
        plan = self.plan
        return stage.address(self.smem + plan.offsets[operand], plan.operands[operand].tile_bytes)


# The main loop.


def _load_and_multiply(
    block: Block, index: Register, work: Work[Register], arrays: Sequence[GlobalArray]
) -> None:
    """Runs warpgroup 0 on the block's `index`th tile. Its last two warps have nothing to do."""
    warp = tcgen05.warp_index()
    only_if(warp.equals(LOAD_WARP), lambda: _load(block, index, work, arrays))
    only_if(warp.equals(MMA_WARP), lambda: _multiply(block, index))


def _load(
    block: Block, index: Register, work: Work[Register], arrays: Sequence[GlobalArray]
) -> None:
    """The loader's loop over k: waits until a slot is empty, and starts its TMA loads."""
    plan = block.plan
    a_tile = work.m * plan.blocks + block.rank  # In a pair, each block loads half of a's rows.
    for_mma = [A] if plan.converts else [A, B]
    for_converters = range(B, len(plan.operands))
    leaders_stage_full = tcgen05.in_leader(block.stage_full, plan.blocks)

    def size_of(operands: Iterable[int]) -> int:
        return sum(plan.operands[i].tile_bytes for i in operands)

    def load_stage(step: Register, stage: Cursor) -> Cursor:
        def copy(operands: Iterable[int], barrier: Register, blocks: int) -> None:
            for i in operands:
                operand, array, target = plan.operands[i], arrays[i], block.tile_address(stage, i)
                outer_tile, k_tile = a_tile if i == A else work.n, work.part * plan.steps + step
                corners = _box_corners(operand, outer_tile, k_tile)
                descriptor = array.descriptor((1, *_box(operand)), operand.swizzle or None)
                batch = work.batch * int(array.shape[0] > 1)  # One matrix may serve the batch.
                for number, corner in enumerate(corners):
                    box_target = target + number * _box_bytes(operand)
                    tcgen05.load_box(box_target, descriptor, [batch, *corner], barrier, blocks)

        def expect_both_blocks() -> None:
            barrier = stage.address(block.stage_full)
            instructions.expect_bytes(barrier, plan.blocks * size_of(for_mma))

        stage.await_previous_phase(block.stage_empty)
        if plan.converts:
            instructions.expect_bytes(stage.address(block.weights_landed), size_of(for_converters))
            copy(for_converters, stage.address(block.weights_landed), blocks=1)
        only_if(block.is_leader(), expect_both_blocks)
        copy(for_mma, stage.address(leaders_stage_full), plan.blocks)
        return stage.advanced()

    first_stage = block.first_step(index, plan.stages)
    tcgen05.in_one_lane(lambda: registers.loop(plan.steps, load_stage, first_stage))


class _MmaPosition(NamedTuple):
    stage: Cursor
    weights: Cursor | None  # In TMEM's ring of converted weights.


def _multiply(block: Block, index: Register) -> None:
    """The MMA warp's loop over k: waits until a slot is full, and starts its MMAs."""
    plan = block.plan
    a, b = plan.operands[A], plan.operands[B]
    tmem, accumulator = block.load_tmem_address(), block.accumulator(index)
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
                    columns=plan.tile_m,
                    blocks=plan.blocks,
                    left_in_tmem=plan.converts,
                )
        tcgen05.commit(stage.address(block.stage_empty), plan.blocks)
        return _MmaPosition(stage.advanced(), weights.advanced() if weights else None)

    def multiply_tile() -> None:
        accumulator.await_previous_phase(block.sums_empty)
        first = _MmaPosition(
            stage=block.first_step(index, plan.stages),
            weights=block.first_step(index, plan.weight_slots) if plan.converts else None,
        )
        registers.loop(plan.steps, multiply_stage, first)
        tcgen05.commit(accumulator.address(block.sums_full), plan.blocks)

    only_if(block.is_leader(), lambda: tcgen05.in_one_lane(multiply_tile))


# TMA loads a tile as boxes that are one 128-byte swizzle line wide, so that any array will do.


def _box(operand: Operand) -> tuple[int, ...]:
    return (*operand.tile[:-1], operand.line if operand.swizzle else operand.tile[-1])


def _box_bytes(operand: Operand) -> int:
    return math.prod(_box(operand)) * ITEMSIZE[operand.dtype]


def _box_corners(operand: Operand, outer_tile: Register, k_tile: Register) -> list[list[Register]]:
    """Returns where each box of a tile starts in its array. The outer axis is m or n."""
    index = {"outer": outer_tile, "k": k_tile, "fixed": registers.constant(0)}
    *major, minor = (
        index[axis] * size for axis, size in zip(operand.axes, operand.tile, strict=True)
    )
    return [[*major, minor + start] for start in range(0, operand.tile[-1], _box(operand)[-1])]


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
    offset = box * _box_bytes(operand) + row * LINE + column_in_box * ITEMSIZE[operand.dtype]
    # The MMA ignores this field if k is the contiguous axis.
    leading_bytes = 16 if _is_k_major(operand) else _box_bytes(operand)
    low = tile + (offset >> 4 | (leading_bytes >> 4) << 16)
    text = f"mov.b64 $0, {{$1, {_DESCRIPTOR_HIGH}}};"
    return ptx(text, low, results=["b64"], ordered=False)[0]


# The epilogue.


def _run_epilogue(
    plan: Plan,
    smem: Ref,
    index: jax.Array,
    work: Work[jax.Array],
    warpgroup: jax.Array,
    epilogue: Epilogue[Ref],
    results: Sequence[Ref],
) -> None:
    """Takes the sums of the block's `index`th tile from TMEM, finishes them and stores them.

    A thread has one column in each strip of 128. It takes `subtile_m` rows of it at a time, and the
    epilogue's warpgroups, of which this is the `warpgroup`th, take alternate subtiles. Thread code
    moves the values, and Pallas does the arithmetic.
    """
    subtile_values = [registers.Vector(plan.subtile_m)]
    first_row = work.m * plan.tile_m

    def subtile_at(strip: int, row: jax.Array | int) -> Subtile[jax.Array]:
        return Subtile(plan, strip, work, first_row + row)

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

    def finish_subtile(strip: int, early: Epilogue[Ref | jax.Array], number: jax.Array) -> None:
        row = (number * plan.epilogue_warpgroups + warpgroup) * plan.subtile_m
        loaded = jax.tree.map(lambda x: load(strip, row, x) if x.ndim == 3 else x, early)
        read_sums = functools.partial(_read_sums, strip=strip)
        (sums,) = _in_block(plan, smem, read_sums, index, row, results=subtile_values)
        finished = loaded.apply(sums)
        per_thread(Subtile.store, subtile_at(strip, row), list(results), finished, writes=results)

    # These loads are on their way during the wait for the sums.
    early_by_strip = [load_early(strip) for strip in range(plan.strips)]
    rows = jnp.minimum(plan.tile_m, plan.problem.m - first_row)
    stride = plan.subtile_m * plan.epilogue_warpgroups
    subtiles = lax.div(rows - warpgroup * plan.subtile_m + stride - 1, jnp.int32(stride))
    _in_block(plan, smem, _await_sums, index)
    for strip, early in enumerate(early_by_strip):
        pl.loop(0, subtiles)(functools.partial(finish_subtile, strip, early))
    _in_block(plan, smem, _release_sums, index)


def _await_sums(block: Block, index: Register) -> None:
    block.accumulator(index).await_phase(block.sums_full)
    tcgen05.fence("after")


def _read_sums(block: Block, index: Register, row: Register, strip: int) -> list[list[Register]]:
    """Returns the float32 sums of this thread's column, in the subtile that starts at `row`."""
    plan = block.plan
    sums = block.accumulator(index).address(block.load_tmem_address(), plan.accumulator_columns)
    warps_first_lane = registers.thread() % LANES & -WARP
    address = sums + (warps_first_lane << 16) + strip * plan.tile_m + row
    words = tcgen05.load_lane(address, plan.subtile_m)
    if plan.problem.format.accumulator == "float32":
        return [[word.as_float() for word in words]]
    return [[instructions.to_float(word) for word in words]]


def _release_sums(block: Block, index: Register) -> None:
    sums_empty = tcgen05.in_leader(block.sums_empty, block.plan.blocks)
    tcgen05.arrive_as_warp(block.accumulator(index).address(sums_empty), block.plan.blocks)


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
        self: Subtile[Register], outs: Sequence[Register], finished: Sequence[list[Register]]
    ) -> None:
        """Stores these rows and this column of each result, which is (batch × split_k, m, n)."""
        plan, column = self.plan, self._column()
        m, n, itemsize = plan.problem.m, plan.problem.n, ITEMSIZE[plan.out_dtype]
        matrix = (self.work.batch * plan.split_k + self.work.part).wide()
        first = ((matrix * m + self.row.wide()) * n + column.wide()) * itemsize

        def store_rows(start: int, stop: int) -> None:
            for out, values in zip(outs, finished, strict=True):
                for row in range(start, stop):
                    address = out + first + row * n * itemsize
                    instructions.store_floats(address, plan.out_dtype, [values[row]], True)

        # Every subtile has as many rows as the matrix's last one, so two branches cover all cases.
        rows_of_last = m % plan.subtile_m or plan.subtile_m
        in_columns = n % (plan.tile_n * plan.blocks) == 0 or column < n
        only_if(in_columns, lambda: store_rows(0, rows_of_last))
        if rows_of_last < min(plan.subtile_m, m):
            not_last = self.row < m - rows_of_last
            only_if(in_columns & not_last, lambda: store_rows(rows_of_last, plan.subtile_m))

    def _column(self: Subtile[Register]) -> Register:
        """Returns the column of the result that this thread's lane of TMEM holds."""
        plan, lane = self.plan, registers.thread() % LANES
        if plan.problem.format.paired:
            # Of each 16 lanes, the first 8 have the even columns and the last 8 the odd ones.
            lane = (lane & -16) | ((lane & 7) << 1) | ((lane >> 3) & 1)
        return self.work.n * plan.tile_n + self.strip * LANES + lane

    def _top_of_column(self: Subtile[Register], array: GlobalArray) -> tuple[Register, int]:
        """Returns the address of this thread's column in row 0, and the bytes between rows.

        What lies past an edge is never stored, so loads clamp their column, and their row too.
        """
        columns = array.shape[2]
        matrix = array.matrix(self.work.batch)
        top = matrix + minimum(self._column(), columns - 1).wide() * array.itemsize
        return top, columns * array.itemsize


# Optional: the conversion of quantised weights.


COLUMNS_PER_CONVERTER_WARP = WARP // CONVERTERS


class _ConverterPosition(NamedTuple):
    stage: Cursor
    weights: Cursor  # In TMEM's ring of converted weights.
    last_reader: Cursor  # The stage whose MMAs last read that slot of TMEM.


def _convert_weights(block: Block, index: Register) -> None:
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

    def convert_stage(_: Register, position: _ConverterPosition) -> _ConverterPosition:
        stage, weights, last_reader = position
        stage.await_phase(block.weights_landed)
        tiles = [block.tile_address(stage, i) for i in range(B, len(plan.operands))]
        for strip in range(plan.strips):
            for k in range(0, plan.tile_k, GROUP):
                column = first_lane + strip * LANES
                words = format.tcgen05_fragments(dtype, tiles, column, k, plan.tile_n, plan.tile_k)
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
        last_reader=block.first_step(index, plan.stages, ahead=plan.stages - plan.weight_slots),
        stage=block.first_step(index, plan.stages),
        weights=block.first_step(index, plan.weight_slots),
    )
    registers.loop(plan.steps, convert_stage, first)


def _converted_address(plan: Plan, tmem: Register, slot: Cursor, strip: int, k: int) -> Register:
    """Returns where converted weights lie in TMEM. Each of its columns holds two values of k."""
    after_accumulators = plan.accumulators * plan.accumulator_columns
    first_column = after_accumulators + (strip * plan.tile_k + k) // 2
    return slot.address(tmem, plan.weight_columns) + first_column
