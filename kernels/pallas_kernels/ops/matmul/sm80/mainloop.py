"""One thread's part in summing a block's tile. Its warps lie side by side in two dimensions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.sm80 import compat, instructions
from pallas_kernels.sm80.compat import Predicate, Register
from pallas_kernels.sm80.instructions import MMA_M, MMA_N
from pallas_kernels.sm80.pipeline import Pipeline
from pallas_kernels.sm80.tiles import Fragments, Matrix

_TWO_ONES = {"bfloat16": 0x3F803F80, "float16": 0x3C003C00}


class Work(NamedTuple):
    """A block's matrix, its part of k, and its tile's first row and column."""

    batch: Register
    part: Register
    m: Register
    n: Register


class Sums(NamedTuple):
    tiles: list[list[list[Register]]]  # By 16 rows and 8 columns, an `mma`'s four values.
    columns: list[list[Register]]  # Of b, for each 16 columns that the warp sums.


def warp_corner(plan: Plan) -> tuple[Register, Register]:
    """Where this warp's part lies in the block's tile."""
    warp = compat.thread() // WARP
    return warp % plan.warps_m * plan.warp_m, warp // plan.warps_m % plan.warps_n * plan.warp_n


@dataclasses.dataclass(frozen=True)
class MainLoop:
    plan: Plan
    work: Work
    matrices: tuple[Matrix, Matrix]

    def run(self, buffer: Register) -> Sums:
        plan, zeros = self.plan, [compat.constant(0.0, "f32")] * 4
        tiles = [[zeros] * (plan.warp_n // MMA_N)] * (plan.warp_m // MMA_M)
        pipeline = Pipeline(
            start=buffer,
            stages=plan.stages,
            stage_bytes=plan.stage_bytes,
            slices=plan.slices,
            copies=self._copies,
            fetch=self._fetch,
            multiply=self._multiply,
            inspect=self._add_columns,
        )
        return pipeline.run(plan.steps, Sums(tiles, [zeros] * self._strips))

    def _copies(self, slot: Register, step: Register, live: Predicate) -> list[Callable[[], None]]:
        plan, work, copies = self.plan, self.work, []
        k = (work.part * plan.steps + step) * plan.tile_k
        operands = zip(plan.sides, plan.tiles, self.matrices, (work.m, work.n), strict=True)
        for side, tile, matrix, outer in operands:
            copies += tile.copies(plan.threads, slot, matrix, side.words(outer, k), live)
            slot += tile.bytes
        return copies

    def _fetch(self, slot: Register, index: int, last: Any) -> tuple[Any, Any]:
        plan, (first_m, first_n) = self.plan, warp_corner(self.plan)
        (a_side, b_side), (a_tile, b_tile) = plan.sides, plan.tiles
        a_k, b_k = plan.weights.place(index, plan.problem.dtype)
        a = Fragments(a_tile, a_side.k_major, first_m, left=True)
        rows = [a.load(slot, row, a_k) for row in range(0, plan.warp_m, MMA_M)]
        if b_k is None:
            return rows, last[1]
        b = Fragments(b_tile, b_side.k_major, first_n // b_side.per_word[0], left=False)
        columns = range(0, plan.warp_n // b_side.per_word[0], 2 * MMA_N)
        return rows, [x for column in columns for x in b.load(slot + a_tile.bytes, column, b_k)]

    def _multiply(self, index: int, fragments: Any, sums: Sums) -> Sums:
        (a, loaded), dtype = fragments, self.plan.problem.dtype
        b, tiles = self.plan.weights.operands(index, loaded, dtype), [[*x] for x in sums.tiles]
        for column in range(len(b) // 2):
            # Back and forth, so that each `mma` reuses an operand of the one before.
            for row in range(len(a))[:: -1 if column % 2 else 1]:
                pair = b[2 * column : 2 * column + 2]
                tiles[row][column] = instructions.mma(dtype, a[row], pair, tiles[row][column])
        return sums._replace(tiles=tiles)

    @property
    def _strips(self) -> int:
        return max(1, self.plan.tile_n // MMA_M // self.plan.warps) * self.plan.sums_columns

    @property
    def _first_strip(self) -> Register:
        return compat.thread() // WARP * (self._strips * MMA_M)

    @property
    def _sums_columns(self) -> Register:
        """Every tile along m reads the same columns of b. The first one's warps sum them."""
        return self.work.m.equals(0) & (self._first_strip < self.plan.tile_n)

    def _add_columns(self, slot: Register, sums: Sums) -> Sums:
        """The transpose of b, times ones."""
        plan, dtype = self.plan, self.plan.problem.dtype
        if not plan.sums_columns:
            return sums
        b = Fragments(plan.tiles[1], plan.sides[1].k_major, self._first_strip, left=True)
        ones = [compat.constant(_TWO_ONES[dtype])] * 2

        def added(strip: int, total: list[Register]) -> list[Register]:
            for k in range(0, plan.tile_k, instructions.mma_k(dtype)):
                columns = b.load(slot + plan.tiles[0].bytes, strip * MMA_M, k)
                total = instructions.mma(dtype, columns, ones, total)
            return total

        totals = compat.when(
            self._sums_columns, lambda old: [added(*x) for x in enumerate(old)], sums.columns
        )
        return sums._replace(columns=totals)

    def store_columns(self, sums: Sums, out: Register, dtype: str) -> None:
        """`out` is (batch × split_k, n)."""
        plan, work, lane = self.plan, self.work, compat.thread() % WARP
        row = (work.batch * plan.split_k + work.part).wide() * plan.problem.n
        for half, total in enumerate(x for strip in sums.columns for x in strip[::2]):
            column = work.n + self._first_strip + 8 * half + lane // 4
            inside = self._sums_columns & (lane % 4).equals(0) & (column < plan.problem.n)
            address = out + (row + column.wide()) * ITEMSIZE[dtype]
            instructions.store_floats(address, dtype, [total], inside)
