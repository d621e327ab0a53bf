"""Takes a tile's sums from tensor memory to global memory, while the next tile's MMAs run.

A thread has one column. So its scale and its bias are one register each, and a warp reads the
source and writes the result in runs of 32 neighbours.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.core import ITEMSIZE, Ref
from pallas_kernels.hardware.arch import WARP
from pallas_kernels.ops.matmul import activations
from pallas_kernels.ops.matmul.sm100 import weights
from pallas_kernels.ops.matmul.sm100.block import Block
from pallas_kernels.ops.matmul.sm100.plan import Plan
from pallas_kernels.sm80 import compat
from pallas_kernels.sm80.compat import Register, minimum, ptx
from pallas_kernels.sm80.instructions import load_floats, store_floats
from pallas_kernels.sm100.instructions import LANES, only_if


class Inputs(NamedTuple):
    """Each array is (batch, m, n), with 1 for any axis along which it does not change."""

    scales: Sequence[Any] = ()
    bias: Any = None
    source: Any = None

    def finish(self, plan: Plan, sums: jax.Array) -> list[jax.Array]:
        scales = functools.reduce(operator.mul, self.scales) if self.scales else None
        return activations.finish(plan.problem, sums, scales, self.bias, self.source)


def run(
    plan: Plan,
    in_block: Callable[..., Any],
    index: jax.Array,
    work: Any,
    warpgroup: jax.Array,
    inputs: Inputs,
    outs: Sequence[Ref],
) -> None:
    """`outs` are (batch × split_k, m, n). The warpgroups take alternate subtiles."""
    values, first_row = [plan.subtile_m], work.m * plan.tile_m

    def in_subtile(method: Any, group: int, row: Any, *args: Any, **effects: Any) -> Any:
        def body(work: Any, row: Register, *registers: Any) -> Any:
            return method(_Subtile(plan, work, group, row), *registers)

        return compat.per_thread(body, work, first_row + row, *args, **effects)

    def loaded(ref: Ref, group: int, row: Any) -> jax.Array:
        return in_subtile(lambda at, x: [at.load(x, ref)], group, row, ref, results=values)[0]

    def start(group: int) -> Callable[[jax.Array], None]:
        """Loads what it can before the wait for the sums, and gives the rest of the work."""
        early = jax.tree.map(lambda x: loaded(x, group, 0) if x.shape[1] == 1 else x, inputs)
        if (source := inputs.source) is not None:
            in_subtile(lambda at, x: at.prefetch(x, source), group, 0, source)

        def subtile(nth: jax.Array) -> None:
            row = (nth * plan.epilogue_warpgroups + warpgroup) * plan.subtile_m
            given = jax.tree.map(lambda x: loaded(x, group, row) if x.ndim == 3 else x, early)
            sums = in_block(lambda x, i, r: [x.sums(i, group, r)], index, row, results=values)
            results = given.finish(plan, sums[0]) if plan.finishes else sums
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
        own = weights.column_of(plan, compat.thread() % LANES)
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
        """Starts the whole tile's source on its way to L2. Each lane takes other rows."""
        (top, stride), plan = self._top(address, ref), self.plan
        for start in range(0, min(plan.tile_m, plan.problem.m), WARP):
            row = minimum(self.row + start + compat.thread() % WARP, plan.problem.m - 1)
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
