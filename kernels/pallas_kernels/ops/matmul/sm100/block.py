"""What the warps of one block do for a work tile, but for the epilogue, and how they meet.

One thread loads, one issues the MMAs, and with quantised weights two warpgroups convert. In a pair
of blocks only the first multiplies, so whatever it waits for is counted on its own barriers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul.formats.int8 import GROUP
from pallas_kernels.ops.matmul.sm100 import tiles, weights
from pallas_kernels.ops.matmul.sm100.plan import CONVERTERS, Plan
from pallas_kernels.sm80 import compat
from pallas_kernels.sm80.compat import GlobalArray, Register, ptx
from pallas_kernels.sm80.instructions import expect_bytes, fence_async_proxy, load_words, to_float
from pallas_kernels.sm100 import instructions
from pallas_kernels.sm100.instructions import LANES, MMA_K_BYTES, only_if
from pallas_kernels.sm100.pipeline import BARRIER_BYTES, Cursor

MAX_STAGES = 16
LOAD_WARP, MMA_WARP = 0, 1
WARPS = 4  # In a warpgroup. Each can reach its own quarter of tensor memory's lanes.


def _barriers(index: int) -> Any:
    return property(lambda self: self.smem + index * MAX_STAGES * BARRIER_BYTES)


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
        plan, warp = self.plan, instructions.warp_index()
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
                    instructions.init_barrier(first + slot * BARRIER_BYTES, arrivals)
            ptx("fence.mbarrier_init.release.cluster;")

        def allocate() -> None:
            instructions.allocate(self._tmem_address, plan.tmem_columns, plan.blocks)

        only_if(warp.equals(LOAD_WARP), lambda: instructions.in_one_lane(make_barriers))
        only_if(warp.equals(MMA_WARP), allocate)
        instructions.synchronize(plan.blocks)

    def close(self) -> None:
        """The barrier also keeps a block from exiting under its partner's arrivals."""
        plan = self.plan
        instructions.synchronize(plan.blocks)
        only_if(
            instructions.warp_index().equals(MMA_WARP),
            lambda: instructions.deallocate(self.tmem, plan.tmem_columns, plan.blocks),
        )

    def load(self, index: Register, work: Any, arrays: Sequence[GlobalArray]) -> None:
        """`index` counts the block's work tiles."""
        plan = self.plan
        outers = [work.m * plan.blocks + self.rank, work.n, work.n]
        for_mma = range(1 if plan.converts else 2)
        for_converters = range(len(for_mma), len(plan.operands))
        full = instructions.in_leader(self.full, plan.blocks)

        def expect(barrier: Register, which: range, blocks: int) -> None:
            expect_bytes(barrier, blocks * sum(plan.operands[i].tile_bytes for i in which))

        def step(k: Register, cursor: Cursor) -> Cursor:
            def copy(which: range, barrier: Register, blocks: int) -> None:
                for i in which:
                    operand, stage = plan.operands[i], self._stage(cursor, i)
                    corners = tiles.corners(operand, outers[i], work.part * plan.steps + k)
                    source = arrays[i].descriptor((1, *tiles.box(operand)), operand.swizzle or None)
                    batch = work.batch * int(arrays[i].shape[0] > 1)
                    for nth, corner in enumerate(corners):
                        target = stage + nth * tiles.box_bytes(operand)
                        instructions.load_box(target, source, [batch, *corner], barrier, blocks)

            cursor.await_last_lap(self.empty)
            if plan.converts:
                expect(cursor.place(self.landed), for_converters, 1)
                copy(for_converters, cursor.place(self.landed), 1)
            only_if(self._leads, lambda: expect(cursor.place(self.full), for_mma, plan.blocks))
            copy(for_mma, cursor.place(full), plan.blocks)
            return cursor.advanced()

        start = self._cursor(index, plan.stages)
        instructions.in_one_lane(lambda: compat.loop(plan.steps, step, start))

    def multiply(self, index: Register) -> None:
        plan, tmem, turn = self.plan, self.tmem, Cursor.at(index, self.plan.accumulators)
        (a, b, *_), acc = plan.operands, turn.place(tmem, plan.accumulator_columns)
        itemsize, smem = ITEMSIZE[a.dtype], tiles.encoded(self.smem)

        def step(k: Register, cursors: list[Cursor]) -> list[Cursor]:
            cursor = cursors[0]
            cursor.await_this_lap(self.full)
            instructions.fence("after")
            a_stage, b_stage = (
                cursor.place(smem + (plan.offsets[i] >> 4), plan.operands[i].tile_bytes >> 4)
                for i in range(2)
            )
            for start in range(0, plan.tile_k, MMA_K_BYTES // itemsize):
                for group in range(plan.groups):
                    instructions.mma(
                        acc + group * plan.tile_m,
                        self._converted(tmem, cursors[1], group, start)
                        if plan.converts
                        else tiles.descriptor(b, b_stage, group * LANES, start),
                        tiles.descriptor(a, a_stage, 0, start),
                        start > 0 or k.differs(0),
                        types=(a.dtype if plan.converts else b.dtype, a.dtype),
                        k_major=(plan.converts or tiles.is_k_major(b), tiles.is_k_major(a)),
                        columns=plan.tile_m,
                        blocks=plan.blocks,
                        left_in_tmem=plan.converts,
                    )
            instructions.commit(cursor.place(self.empty), plan.blocks)
            return [one.advanced() for one in cursors]

        def tile() -> None:
            turn.await_last_lap(self.drained)
            rings = filter(None, (plan.stages, plan.weight_slots))
            compat.loop(plan.steps, step, [self._cursor(index, size) for size in rings])
            instructions.commit(turn.place(self.summed), plan.blocks)

        only_if(self._leads, lambda: instructions.in_one_lane(tile))

    def convert(self, index: Register) -> None:
        plan, warp = self.plan, compat.thread() // WARP
        lane = warp % WARPS * WARP + warp // WARPS % CONVERTERS * weights.WARP_COLUMNS
        tmem, full = self.tmem + (lane << 16), instructions.in_leader(self.full, plan.blocks)
        parts = [(x, k) for x in range(plan.groups) for k in range(0, plan.tile_k, GROUP)]

        def step(_: Register, cursors: list[Cursor]) -> list[Cursor]:
            cursor, slot, last_reader = cursors
            cursor.await_this_lap(self.landed)
            stage = [self._stage(cursor, i) for i in range(1, len(plan.operands))]
            for group, k in parts:
                words = weights.fragments(plan, stage, lane + group * LANES, k)
                if (group, k) == parts[0]:
                    last_reader.await_last_lap(self.empty)
                    instructions.fence("after")
                instructions.store_fragments(self._converted(tmem, slot, group, k), words)
            fence_async_proxy()  # TMA will overwrite what was just read.
            instructions.await_stores()
            instructions.arrive_as_warp(cursor.place(full), plan.blocks)
            return [one.advanced() for one in cursors]

        # A slot of tensor memory is free when the stage that last used it is.
        last_reader = self._cursor(index, plan.stages, ahead=plan.stages - plan.weight_slots)
        start = [self._cursor(index, size) for size in (plan.stages, plan.weight_slots)]
        compat.loop(plan.steps, step, [*start, last_reader])

    def await_sums(self, index: Register) -> None:
        Cursor.at(index, self.plan.accumulators).await_this_lap(self.summed)
        instructions.fence("after")

    def sums(self, index: Register, group: int, row: Register) -> list[Register]:
        """The float32 sums of this thread's column, for a subtile that starts at `row`."""
        plan = self.plan
        acc = Cursor.at(index, plan.accumulators).place(self.tmem, plan.accumulator_columns)
        quarter = compat.thread() % LANES & -WARP
        address = acc + (quarter << 16) + group * plan.tile_m + row
        words = instructions.load_lane(address, plan.subtile_m)
        if plan.problem.format.accumulator == "float32":
            return [word.as_float() for word in words]
        return [to_float(word) for word in words]

    def release_sums(self, index: Register) -> None:
        plan = self.plan
        drained = instructions.in_leader(self.drained, plan.blocks)
        instructions.arrive_as_warp(Cursor.at(index, plan.accumulators).place(drained), plan.blocks)

    @property
    def _leads(self) -> compat.Predicate:
        return self.plan.blocks == 1 or self.rank.equals(0)

    def _cursor(self, index: Register, size: int, ahead: int = 0) -> Cursor:
        """At a work tile's first stage. Two laps bring a cursor back, so nothing overflows."""
        return Cursor.at(index % (2 * size) * (self.plan.steps % (2 * size)) + ahead, size)

    def _stage(self, cursor: Cursor, operand: int) -> Register:
        plan = self.plan
        return cursor.place(self.smem + plan.offsets[operand], plan.operands[operand].tile_bytes)

    def _converted(self, tmem: Register, slot: Cursor, group: int, k: int) -> Register:
        """Where converted weights lie in tensor memory. A column holds two values of k."""
        plan = self.plan
        first = plan.accumulators * plan.accumulator_columns + (group * plan.tile_k + k) // 2
        return slot.place(tmem, plan.weight_columns) + first
