"""Finishes and stores a warp's sums, 16 rows at a time.

`mma` leaves a thread two columns in each of many rows. The rows pass through shared memory, so
that neighbouring threads read the source and write the result in neighbouring words.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_kernels.core import ITEMSIZE, Ref
from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul import activations
from pallas_kernels.ops.matmul.sm80.plan import Plan
from pallas_kernels.ops.matmul.sm80.work import Work, warp_corner
from pallas_kernels.sm80 import compat, instructions
from pallas_kernels.sm80.compat import GlobalArray, Predicate, Register
from pallas_kernels.sm80.instructions import MMA_M


def run(
    plan: Plan,
    work: Work,
    sums: jax.Array,
    buffer: Ref,
    vectors: Sequence[Ref | None],
    source: Ref | None,
    outs: Sequence[Ref],
) -> None:
    """`vectors` are the scales and the bias. `outs` are (batch × split_k, m, n)."""
    values = [MMA_M * plan.warp_n // WARP]

    def in_band(band: Any, method: Any, *args: Any, **effects: Any) -> Any:
        def body(work: Work, band: Register, *registers: Any) -> Any:
            return method(_Band(plan, work, band), *registers)

        return compat.per_thread(body, work, band, *args, **effects)

    def loaded(band: Any, ref: Ref | None) -> jax.Array | None:
        if ref is None:
            return None
        return in_band(band, lambda at, x: [at.load(x, ref)], ref, results=values)[0]

    scales, bias = (loaded(jax.numpy.int32(0), vector) for vector in vectors)

    @pl.loop(0, math.ceil(min(plan.warp_m, plan.problem.m) / MMA_M))
    def _(band: jax.Array) -> None:
        added = loaded(band, source)  # First, so that it is on its way meanwhile.
        results = in_band(band, _Band.transposed, buffer, sums, results=values, writes=[buffer])
        if plan.finishes:
            results = activations.finish(plan.problem, results[0], scales, bias, added)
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
        place = compat.thread() % WARP * self.width
        return place // self.plan.warp_n, place % self.plan.warp_n

    @property
    def _runs(self) -> list[tuple[int, int]]:
        """How far each run is below the first, and to its right."""
        places = range(0, MMA_M * self.plan.warp_n, WARP * self.width)
        return [divmod(place, self.plan.warp_n) for place in places]

    def transposed(self, buffer: Register, sums: list[Register]) -> list[list[Register]]:
        plan, thread, stride = self.plan, compat.thread(), self.plan.staging_row_bytes
        staging, count = buffer + thread // WARP * (MMA_M * stride), MMA_M * plan.warp_n // WARP
        # Which values of one `mma`, or of a pair, are neighbours in the upper 8 rows.
        adjacent = (0, 4, 1, 5) if plan.weights.paired else (0, 1)
        target = staging + thread % WARP // 4 * stride + thread % 4 * (4 * len(adjacent))

        def stage(band: list[Register], _: None) -> None:
            for first in range(0, count, 2 * len(adjacent)):
                for lower in range(2):
                    words = [band[first + 2 * lower + place].bits() for place in adjacent]
                    offset = 8 * lower * stride + 8 * first
                    instructions.store_words("shared", target, offset, words)

        chosen = compat.opaque(1 << self.index)  # Or LLVM makes a jump table of the tests below.
        for index in range(len(sums) // count):
            band = sums[index * count : (index + 1) * count]
            compat.when((chosen & (1 << index)).differs(0), functools.partial(stage, band), None)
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
                safe = compat.select(inside, place, address)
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
