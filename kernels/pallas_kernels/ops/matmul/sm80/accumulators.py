"""Where a warp's sums are kept: plain float32, or for 8-bit operands with both their scales."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul.formats.eight_bit import BLOCK
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.ops.matmul.sm80.work import Work, warp_corner
from pallas_kernels.sm80 import compat, instructions
from pallas_kernels.sm80.compat import GlobalArray, Register
from pallas_kernels.sm80.instructions import MMA_M, MMA_N, mma_k

type Tiles = list[list[list[Register]]]  # By 16 rows and 8 columns, an `mma`'s four values.
type Factors = list[list[Register]]  # For each of a thread's rows, and of its columns, if any.

# An integer under 2**22 that is added to this float's bits adds as much to its value.
_UNIT_BITS, _UNIT_VALUE = 0x4B400000, 1.5 * 2**23


@dataclasses.dataclass(frozen=True)
class Accumulator:
    plan: Plan

    def start(self) -> Any:
        return self._filled(compat.constant(0.0, "f32"))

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
            return self._filled(compat.constant(0))
        return super().start()

    def add(self, k: Register, index: int, mmas: Callable[[Tiles], Tiles], state: Any) -> Any:
        plan = self.plan
        if not plan.promotion:
            return mmas(state)
        slices = plan.promotion // mma_k(plan.problem.dtype)
        if index % slices == 0:  # The scales are on their way while the block is multiplied.
            block = (k + index * mma_k(plan.problem.dtype)) // BLOCK
            empty = self._filled(compat.constant(_UNIT_BITS)) if self._integers else super().start()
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
            unit = compat.constant(_UNIT_VALUE, "f32")
            part = instructions.float_op("sub", part.as_float(), unit)
        return instructions.float_op("fma", part, factor, total)

    def _factors(self, block: Register | None) -> Factors:
        """Those of this block of k, or with None those that hold for all of k."""
        plan, lane, (row, column) = self.plan, compat.thread() % WARP, warp_corner(self.plan)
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
            first += 4 * compat.minimum(block, blocks - 1).wide()

        def load(at: Register) -> Register:
            address = first + compat.minimum(at, outer - 1).wide() * (4 * blocks)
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
        factor = functools.reduce(product, own) if own else compat.constant(1.0, "f32")
        return function(factor, *(array[i][j][nth] for array in arrays))

    return [
        [[value(i, j, nth) for nth in range(4)] for j in range(len(first[0]))]
        for i in range(len(first))
    ]
