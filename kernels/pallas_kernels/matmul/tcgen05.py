"""Launches the kernel, with the copies that it needs before it and the sum after it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import launch as pallas_launch
from pallas_kernels._jax.mosaic import Ref, round_loads_to_tf32
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.launch import CLUSTER, WARPGROUP
from pallas_kernels.matmul import plan as matmul_plan
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import GROUP, Converted
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.plan import Stored
from pallas_kernels.matmul.tcgen05_plan import CONVERTERS, LINE, MAX_STAGES, Plan
from pallas_kernels.thread import instructions, registers, tcgen05
from pallas_kernels.thread.instructions import (
    MBARRIER_BYTES,
    expect_bytes,
    fence_async_proxy,
    load_floats,
    load_words,
    store_floats,
    to_float,
)
from pallas_kernels.thread.pipelines import Cursor
from pallas_kernels.thread.registers import (
    GlobalArray,
    Register,
    constant,
    minimum,
    only_if,
    per_thread,
    ptx,
)
from pallas_kernels.thread.tcgen05 import LANES, MMA_K_BYTES, warp_index

# An operand's tile in shared memory: the boxes that TMA fills, and the MMA's view of them.
#
# A box is one swizzle line wide, so that an array of any size can be loaded.


# A descriptor's upper half: 1,024 bytes between groups of 8 lines, its version, and the swizzle.
_DESCRIPTOR_HIGH = (8 * LINE >> 4) | 1 << 14 | 2 << 29


def box(operand: Operand) -> tuple[int, ...]:
    return (*operand.tile[:-1], operand.line if operand.swizzle else operand.tile[-1])


def box_bytes(operand: Operand) -> int:
    return math.prod(box(operand)) * ITEMSIZE[operand.dtype]


def box_corners(operand: Operand, outer: Register, k: Register) -> list[list[Register]]:
    """Of each box of the tile that is the `outer`th along m or n, and the `k`th along k."""
    index = {"outer": outer, "k": k, "fixed": constant(0)}
    *major, minor = (index[x] * size for x, size in zip(operand.axes, operand.tile, strict=True))
    return [[*major, minor + start] for start in range(0, operand.tile[-1], box(operand)[-1])]


def is_k_major(operand: Operand) -> bool:
    return operand.axes[-1] == "k"


def encoded(address: Register) -> Register:
    """An address in shared memory, as a descriptor holds it."""
    return (address & 0x3FFFF) >> 4


def descriptor(operand: Operand, stage: Register, outer: int, k: int) -> Register:
    """For the MMA whose part of the tile starts at (`outer`, `k`). `stage` is `encoded`."""
    row, column = (outer, k) if is_k_major(operand) else (k, outer)
    boxes, within = divmod(column, operand.line)
    offset = boxes * box_bytes(operand) + row * LINE + within * ITEMSIZE[operand.dtype]
    leading = 16 if is_k_major(operand) else box_bytes(operand)  # K-major, it is not used.
    low = stage + (offset >> 4 | (leading >> 4) << 16)
    text = f"mov.b64 $0, {{$1, {_DESCRIPTOR_HIGH}}};"
    return ptx(text, low, results=["b64"], ordered=False)[0]


# Converts quantised weights to a's type, as the fragments that go to tensor memory.
#
# A warp converts 16 columns of b. `ldmatrix` transposes their 16-bit words, so that a register
# holds two neighbours along k, and registers alternate between the upper and the lower 8 lanes.


WARP_COLUMNS = 16


def column_of(plan: Plan, lane: Register) -> Register:
    """The column that a lane holds. A word of a plain (k, n) array has an even and an odd one."""
    return lane & -16 | (lane & 7) << 1 | lane >> 3 & 1 if plan.problem.format.paired else lane


# What the warps of one block do for a work tile, but for the epilogue, and how they meet.
#
# One thread loads, one issues the MMAs, and with quantised weights two warpgroups convert. In a
# pair of blocks only the first multiplies, so whatever it waits for is counted on its own barriers.

LOAD_WARP, MMA_WARP = 0, 1
WARPS = 4  # In a warpgroup. Each can reach its own quarter of tensor memory's lanes.


def _barriers(index: int) -> Any:
    return property(lambda self: self.smem + index * MAX_STAGES * MBARRIER_BYTES)


@dataclasses.dataclass(frozen=True)
class Block:
    """`smem` is the address of the block's buffer, and `rank` its place in a pair."""

    plan: Plan
    smem: Register
    rank: Register

    full = _barriers(0)  # A stage is ready for its MMAs.
    empty = _barriers(1)  # Those have finished.
    landed = _barriers(2)  # A stage's quantised weights are ready to be converted.
    summed = _barriers(3)  # An accumulator is ready for the epilogue.
    drained = _barriers(4)  # The epilogue has read it.
    _tmem_address = _barriers(5)

    @property
    def tmem(self) -> Register:
        return load_words("shared", self._tmem_address, 0, 1)[0]

    def open(self) -> None:
        plan, warp = self.plan, tcgen05.warp_index()
        converting = plan.converts * CONVERTERS * WARPS * plan.blocks
        rings = [
            (self.full, plan.stages, 1 + converting),
            (self.empty, plan.stages, 1),
            (self.landed, plan.stages * plan.converts, 1),
            (self.summed, plan.accumulators, 1),
            (self.drained, plan.accumulators, plan.epilogue_warpgroups * WARPS * plan.blocks),
        ]

        def make_barriers() -> None:
            for first, count, arrivals in rings:
                for slot in range(count):
                    instructions.init_mbarrier(first + slot * MBARRIER_BYTES, arrivals)
            ptx("fence.mbarrier_init.release.cluster;")

        def allocate() -> None:
            tcgen05.allocate(self._tmem_address, plan.tmem_columns, plan.blocks)

        only_if(warp.equals(LOAD_WARP), lambda: tcgen05.in_one_lane(make_barriers))
        only_if(warp.equals(MMA_WARP), allocate)
        tcgen05.synchronize(plan.blocks)

    def close(self) -> None:
        """The barrier also keeps a block from exiting under its partner's arrivals."""
        plan = self.plan
        tcgen05.synchronize(plan.blocks)
        only_if(
            tcgen05.warp_index().equals(MMA_WARP),
            lambda: tcgen05.deallocate(self.tmem, plan.tmem_columns, plan.blocks),
        )

    def load(self, index: Register, work: Any, arrays: Sequence[GlobalArray]) -> None:
        """`index` counts the block's work tiles."""
        plan = self.plan
        outers = [work.m * plan.blocks + self.rank, work.n, work.n]
        for_mma = range(1 if plan.converts else 2)
        for_converters = range(len(for_mma), len(plan.operands))
        full = tcgen05.in_leader(self.full, plan.blocks)

        def expect(barrier: Register, which: range, blocks: int) -> None:
            expect_bytes(barrier, blocks * sum(plan.operands[i].tile_bytes for i in which))

        def step(k: Register, cursor: Cursor) -> Cursor:
            def copy(which: range, barrier: Register, blocks: int) -> None:
                for i in which:
                    operand, stage = plan.operands[i], self._stage(cursor, i)
                    corners = box_corners(operand, outers[i], work.part * plan.steps + k)
                    source = arrays[i].descriptor((1, *box(operand)), operand.swizzle or None)
                    batch = work.batch * int(arrays[i].shape[0] > 1)
                    for nth, corner in enumerate(corners):
                        target = stage + nth * box_bytes(operand)
                        tcgen05.load_box(target, source, [batch, *corner], barrier, blocks)

            cursor.await_previous_phase(self.empty)
            if plan.converts:
                expect(cursor.address(self.landed), for_converters, 1)
                copy(for_converters, cursor.address(self.landed), 1)
            only_if(self._leads, lambda: expect(cursor.address(self.full), for_mma, plan.blocks))
            copy(for_mma, cursor.address(full), plan.blocks)
            return cursor.advanced()

        start = self._cursor(index, plan.stages)
        tcgen05.in_one_lane(lambda: registers.loop(plan.steps, step, start))

    def multiply(self, index: Register) -> None:
        plan, tmem, turn = self.plan, self.tmem, Cursor.at(index, self.plan.accumulators)
        (a, b, *_), acc = plan.operands, turn.address(tmem, plan.accumulator_columns)
        itemsize, smem = ITEMSIZE[a.dtype], encoded(self.smem)

        def step(k: Register, cursors: list[Cursor]) -> list[Cursor]:
            cursor = cursors[0]
            cursor.await_phase(self.full)
            tcgen05.fence("after")
            a_stage, b_stage = (
                cursor.address(smem + (plan.offsets[i] >> 4), plan.operands[i].tile_bytes >> 4)
                for i in range(2)
            )
            for start in range(0, plan.tile_k, MMA_K_BYTES // itemsize):
                for group in range(plan.groups):
                    tcgen05.mma(
                        acc + group * plan.tile_m,
                        self._converted(tmem, cursors[1], group, start)
                        if plan.converts
                        else descriptor(b, b_stage, group * LANES, start),
                        descriptor(a, a_stage, 0, start),
                        start > 0 or k.differs(0),
                        types=(a.dtype if plan.converts else b.dtype, a.dtype),
                        k_major=(plan.converts or is_k_major(b), is_k_major(a)),
                        columns=plan.tile_m,
                        blocks=plan.blocks,
                        left_in_tmem=plan.converts,
                    )
            tcgen05.commit(cursor.address(self.empty), plan.blocks)
            return [one.advanced() for one in cursors]

        def tile() -> None:
            turn.await_previous_phase(self.drained)
            rings = filter(None, (plan.stages, plan.weight_slots))
            registers.loop(plan.steps, step, [self._cursor(index, size) for size in rings])
            tcgen05.commit(turn.address(self.summed), plan.blocks)

        only_if(self._leads, lambda: tcgen05.in_one_lane(tile))

    def convert(self, index: Register) -> None:
        plan, warp = self.plan, registers.thread() // WARP
        format, dtype = plan.problem.format, plan.problem.dtype
        assert isinstance(format, Converted)
        lane = warp % WARPS * WARP + warp // WARPS % CONVERTERS * WARP_COLUMNS
        tmem, full = self.tmem + (lane << 16), tcgen05.in_leader(self.full, plan.blocks)
        parts = [(x, k) for x in range(plan.groups) for k in range(0, plan.tile_k, GROUP)]

        def step(_: Register, cursors: list[Cursor]) -> list[Cursor]:
            cursor, slot, last_reader = cursors
            cursor.await_phase(self.landed)
            stage = [self._stage(cursor, i) for i in range(1, len(plan.operands))]
            for group, k in parts:
                column = lane + group * LANES
                words = format.tcgen05_fragments(dtype, stage, column, k, plan.tile_n, plan.tile_k)
                if (group, k) == parts[0]:
                    last_reader.await_previous_phase(self.empty)
                    tcgen05.fence("after")
                tcgen05.store_fragments(self._converted(tmem, slot, group, k), words)
            fence_async_proxy()  # TMA will overwrite what was just read.
            tcgen05.await_stores()
            tcgen05.arrive_as_warp(cursor.address(full), plan.blocks)
            return [one.advanced() for one in cursors]

        # A slot of tensor memory is free when the stage that last used it is.
        last_reader = self._cursor(index, plan.stages, ahead=plan.stages - plan.weight_slots)
        start = [self._cursor(index, size) for size in (plan.stages, plan.weight_slots)]
        registers.loop(plan.steps, step, [*start, last_reader])

    def await_sums(self, index: Register) -> None:
        Cursor.at(index, self.plan.accumulators).await_phase(self.summed)
        tcgen05.fence("after")

    def sums(self, index: Register, group: int, row: Register) -> list[Register]:
        """The float32 sums of this thread's column, for a subtile that starts at `row`."""
        plan = self.plan
        acc = Cursor.at(index, plan.accumulators).address(self.tmem, plan.accumulator_columns)
        quarter = registers.thread() % LANES & -WARP
        address = acc + (quarter << 16) + group * plan.tile_m + row
        words = tcgen05.load_lane(address, plan.subtile_m)
        if plan.problem.format.accumulator == "float32":
            return [word.as_float() for word in words]
        return [to_float(word) for word in words]

    def release_sums(self, index: Register) -> None:
        plan = self.plan
        drained = tcgen05.in_leader(self.drained, plan.blocks)
        tcgen05.arrive_as_warp(Cursor.at(index, plan.accumulators).address(drained), plan.blocks)

    @property
    def _leads(self) -> registers.Predicate:
        return self.plan.blocks == 1 or self.rank.equals(0)

    def _cursor(self, index: Register, size: int, ahead: int = 0) -> Cursor:
        """At a work tile's first stage. Two laps bring a cursor back, so nothing overflows."""
        return Cursor.at(index % (2 * size) * (self.plan.steps % (2 * size)) + ahead, size)

    def _stage(self, cursor: Cursor, operand: int) -> Register:
        plan = self.plan
        return cursor.address(self.smem + plan.offsets[operand], plan.operands[operand].tile_bytes)

    def _converted(self, tmem: Register, slot: Cursor, group: int, k: int) -> Register:
        """Where converted weights lie in tensor memory. A column holds two values of k."""
        plan = self.plan
        first = plan.accumulators * plan.accumulator_columns + (group * plan.tile_k + k) // 2
        return slot.address(tmem, plan.weight_columns) + first


# Takes a tile's sums from tensor memory to global memory, while the next tile's MMAs run.
#
# A thread has one column. So its scale and its bias are one register each, and a warp reads the
# epilogue's input and writes the result in runs of 32 neighbours.


def run(
    plan: Plan,
    in_block: Callable[..., Any],
    index: jax.Array,
    work: Any,
    warpgroup: jax.Array,
    epilogue: Epilogue[Ref],
    outs: Sequence[Ref],
) -> None:
    """The warpgroups take alternate subtiles. `outs` are (batch × split_k, m, n).

    Each of the epilogue's arrays is (batch, m, n), with 1 for any axis along which it is constant.
    """
    values, first_row = [registers.Vector(plan.subtile_m)], work.m * plan.tile_m

    def in_subtile(method: Any, group: int, row: Any, *args: Any, **effects: Any) -> Any:
        def body(work: Any, row: Register, *registers: Any) -> Any:
            return method(_Subtile(plan, work, group, row), *registers)

        return registers.per_thread(body, work, first_row + row, *args, **effects)

    def loaded(ref: Ref, group: int, row: Any) -> jax.Array:
        return in_subtile(lambda at, x: [at.load(x, ref)], group, row, ref, results=values)[0]

    def start(group: int) -> Callable[[jax.Array], None]:
        """Loads what it can before the wait for the sums, and gives the rest of the work."""
        early = jax.tree.map(lambda x: loaded(x, group, 0) if x.shape[1] == 1 else x, epilogue)
        if epilogue.input is not None:
            in_subtile(lambda at, x: at.prefetch(x, epilogue.input), group, 0, epilogue.input)

        def subtile(nth: jax.Array) -> None:
            row = (nth * plan.epilogue_warpgroups + warpgroup) * plan.subtile_m
            given = jax.tree.map(lambda x: loaded(x, group, row) if x.ndim == 3 else x, early)
            sums = in_block(lambda x, i, r: [x.sums(i, group, r)], index, row, results=values)
            results = given.apply(sums[0])
            in_subtile(_Subtile.store, group, row, list(outs), results, writes=outs)

        return subtile

    subtiles = [start(group) for group in range(plan.groups)]
    rows = jnp.minimum(plan.tile_m, plan.problem.m - first_row)
    stride = plan.subtile_m * plan.epilogue_warpgroups
    count = lax.div(rows - warpgroup * plan.subtile_m + stride - 1, jnp.int32(stride))
    in_block(Block.await_sums, index)
    for subtile in subtiles:
        pl.loop(0, count)(subtile)
    in_block(Block.release_sums, index)


@dataclasses.dataclass(frozen=True)
class _Subtile:
    """One thread's part of a subtile: a run down its column, from `row` of the matrix on."""

    plan: Plan
    work: Any
    group: int
    row: Register

    @property
    def _column(self) -> Register:
        plan = self.plan
        own = column_of(plan, registers.thread() % LANES)
        return self.work.n * plan.tile_n + self.group * LANES + own

    def _top(self, address: Register, ref: Ref) -> tuple[Register, int]:
        """Where the column starts in an input, and the bytes between its rows.

        What lies past an edge is never stored, so the last column or row can stand in for it.
        """
        (batch, rows, columns), itemsize = ref.shape, ITEMSIZE[ref.dtype.name]
        if batch > 1:
            address += self.work.batch.wide() * (rows * columns * itemsize)
        address += minimum(self._column, columns - 1).wide() * itemsize
        return address, columns * itemsize

    def load(self, address: Register, ref: Ref) -> list[Register]:
        (top, stride), plan, dtype = self._top(address, ref), self.plan, ref.dtype.name
        if ref.shape[1] == 1:
            return load_floats(top, dtype, 1) * plan.subtile_m
        first, last = top + self.row.wide() * stride, plan.problem.m - 1
        places: Iterator[Register] = (first + i * stride for i in range(plan.subtile_m))
        if plan.problem.m % plan.subtile_m:
            rows = (minimum(self.row + i, last) for i in range(plan.subtile_m))
            places = (top + row.wide() * stride for row in rows)
        return [load_floats(place, dtype, 1)[0] for place in places]

    def prefetch(self, address: Register, ref: Ref) -> None:
        """Starts the whole tile's input on its way to L2. Each lane takes other rows."""
        (top, stride), plan = self._top(address, ref), self.plan
        for start in range(0, min(plan.tile_m, plan.problem.m), WARP):
            row = minimum(self.row + start + registers.thread() % WARP, plan.problem.m - 1)
            ptx("prefetch.global.L2 [$0];", top + row.wide() * stride)

    def store(self, outs: Sequence[Register], results: Sequence[list[Register]]) -> None:
        plan, (m, n), column = self.plan, (self.plan.problem.m, self.plan.problem.n), self._column
        matrix = (self.work.batch * plan.split_k + self.work.part).wide()
        first = ((matrix * m + self.row.wide()) * n + column.wide()) * ITEMSIZE[plan.out_dtype]
        # The rows of a subtile that is cut by the edge, if any is.
        sure = m % plan.subtile_m or plan.subtile_m

        def store_rows(start: int, stop: int) -> None:
            for out, values in zip(outs, results, strict=True):
                for row in range(start, stop):
                    place = out + first + row * n * ITEMSIZE[plan.out_dtype]
                    store_floats(place, plan.out_dtype, [values[row]], True)

        inside = n % (plan.tile_n * plan.blocks) == 0 or column < n
        only_if(inside, lambda: store_rows(0, sure))
        if sure < min(plan.subtile_m, m):
            whole = self.row < m - sure
            only_if(inside & whole, lambda: store_rows(sure, plan.subtile_m))


def launch(plan: Plan, operands: list[jax.Array], epilogue: Epilogue[jax.Array]) -> Stored:
    problem = plan.problem
    shape = problem.batch * plan.split_k, problem.m, problem.n
    (matrices,) = pallas_launch.launch(
        functools.partial(_body, plan),
        operands,
        epilogue.with_row_axis(),
        card=plan.card,
        name="pallas_matmul",
        out_type=[[jax.ShapeDtypeStruct(shape, plan.out_dtype)] * epilogue.results],
        clusters=plan.clusters,
        cluster=plan.blocks,
        warpgroups=plan.warpgroups,
        scratch=[plgpu.SMEM((plan.smem_bytes // 4,), "int32")],
        # Tensor memory must be taken before the next kernel may start. That one could take it
        # first, and hold it while it waits for this one.
        prefetch=lambda *refs: _in_block(plan, refs[-1], Block.open),
        approx_math=True,
        unsafe_no_auto_barriers=True,
        reduction_scratch_bytes=0,
    )
    return Stored(matrices)


execute = functools.partial(matmul_plan.execute, launch)


def _in_block(plan: Plan, smem: Ref, method: Callable[..., Any], *args: Any, **types: Any) -> Any:
    def body(smem: Register, rank: Register, *registers: Any) -> Any:
        return method(Block(plan, smem, rank), *registers)

    rank = lax.axis_index(CLUSTER) if plan.blocks > 1 else jnp.int32(0)
    return per_thread(body, smem, rank, *args, writes=[smem], **types)


def _body(
    plan: Plan, operands: Sequence[Ref], epilogue: Epilogue[Ref], outs: Sequence[Ref], smem: Ref
) -> None:
    """The first warpgroup loads and multiplies. Then come the epilogue's, and any converters."""
    in_block, scheduler = functools.partial(_in_block, plan, smem), plan.scheduler
    warpgroup = lax.axis_index(WARPGROUP)

    def issue(block: Block, index: Register, *given: Any) -> None:
        warp = warp_index()
        only_if(warp.equals(LOAD_WARP), lambda: block.load(index, *given))
        only_if(warp.equals(MMA_WARP), lambda: block.multiply(index))

    def load_and_multiply(index: jax.Array) -> None:
        in_block(issue, index, scheduler.work_tile(index), operands)

    def finish(index: jax.Array) -> None:
        run(plan, in_block, index, scheduler.work_tile(index), warpgroup - 1, epilogue, outs)

    def role(chosen: jax.Array, work: Callable[[jax.Array], Any]) -> None:
        pl.when(chosen)(lambda: pl.loop(0, scheduler.count())(work))

    def convert(index: jax.Array) -> None:
        in_block(Block.convert, index)

    role(warpgroup == 0, load_and_multiply)
    round_loads_to_tf32(plan.card.arch, operands[:2])
    role((warpgroup > 0) & (warpgroup <= plan.epilogue_warpgroups), finish)
    if plan.converts:
        role(warpgroup > plan.epilogue_warpgroups, convert)
    in_block(Block.close)
