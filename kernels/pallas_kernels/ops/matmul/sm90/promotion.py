"""For operands that both have scales: applies those, and promotes partial sums to float32.

Consumers read the scales straight from global memory, so any shape will do with no copy. A block's
loads are issued before its `wgmma`s and used after them, and neighbours along k share a sector.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import ITEMSIZE, Ref, compat, divide
from pallas_kernels.ops.matmul.formats.dense import Groups
from pallas_kernels.ops.matmul.operand import pad_to
from pallas_kernels.ops.matmul.sm90.plan import Plan
from pallas_kernels.sm90 import ROWS, wgmma

LAYOUT = plgpu.Layout.WGMMA


def readable(plan: Plan, scales: Sequence[jax.Array]) -> list[jax.Array]:
    """Only inline code can stop at the end of a vector of scales."""
    sides = zip(scales, (plan.problem.m, plan.problem.n), plan.covered, strict=True)
    return [
        x if plan.card.arch.inline_ptx or x.shape[1] < size else pad_to(x, (covered, x.shape[2]))
        for x, size, covered in sides
    ]


@dataclasses.dataclass(frozen=True)
class Scales:
    """Those of one consumer's part of a tile. `gmems` and `starts` are a's, then b's."""

    plan: Plan
    gmems: Sequence[Ref]  # Each (outer, k).
    starts: Sequence[jax.Array]

    def zeros(self) -> list[jax.Array]:
        zero = jnp.zeros((ROWS, self.plan.columns), jnp.float32)
        return [plgpu.layout_cast(zero, LAYOUT)] * (self.plan.consumer_rows // ROWS)

    def promote(
        self,
        stage: Sequence[Ref],
        groups: Groups,
        k: jax.Array,
        totals: Sequence[jax.Array],
        release: Callable[[], None],
    ) -> list[jax.Array]:
        """Adds the products of the `k`th tile along k, and releases its stage when they are in."""
        plan, totals = self.plan, list(totals)
        assert plan.promotion
        blocks = plan.tile_k // plan.promotion
        for block in range(blocks):
            factors = self._factors(k * blocks + block)
            ks = pl.ds(block * plan.promotion, plan.promotion)
            for index, group in enumerate(groups):
                part = self._product(stage, group, ks)
                if (block, index) == (blocks - 1, len(groups) - 1):
                    release()
                totals[index] += _times(part, factors[index])
        return totals

    def finish(self, totals: Sequence[jax.Array]) -> list[jax.Array]:
        """Applies the scales that are the same all along k."""
        return list(map(_times, totals, self._factors(None)))

    def _product(self, stage: Sequence[Ref], group: Any, ks: pl.Slice) -> jax.Array:
        plan, format = self.plan, self.plan.problem.format

        def multiply(acc: Ref) -> jax.Array:
            for nth, (left, right) in enumerate(format.windows(plan, stage, group, ks)):
                plgpu.wgmma(acc, left, right)
                if nth == 0:  # It counts the depth in 16-bit values.
                    depth = left.shape[1] * ITEMSIZE[plan.problem.dtype] // 2
                    compat.overwrite_accumulator(plan.card.arch, depth)
            return wgmma.result(acc)

        return wgmma.with_accumulators(multiply, plan.columns, dtype=format.accumulator)

    def _factors(self, block: jax.Array | None) -> list[list[tuple[jax.Array, int]]]:
        """For each accumulator, its scales at this block of k, and the axes that they run along."""
        plan, count = self.plan, self.plan.consumer_rows // ROWS
        factors: list[list[tuple[jax.Array, int]]] = [[] for _ in range(count)]
        for side, ref in enumerate(self.gmems):
            if (ref.shape[1] == 1) != (block is None):
                continue
            axis = side ^ plan.swap
            shared: Any = self._load(side, 0, plan.columns, block) if axis else None
            for index in range(count):
                own = shared if axis else self._load(side, index * ROWS, ROWS, block)
                factors[index].append((own, axis))
        return factors

    def _load(self, side: int, offset: int, size: int, block: jax.Array | None) -> Any:
        """A vector, or a scalar if they are all one. Past an edge, any value in bounds will do."""
        plan, ref, start = self.plan, self.gmems[side], self.starts[side] + offset
        k = 0 if block is None else lax.min(block, jnp.int32(ref.shape[1] - 1))
        extent = (plan.problem.m, plan.problem.n)[side]
        if ref.shape[0] == 1 or extent == 1:
            return ref[0, k]
        if ref.shape[0] < extent:
            outer, _ = divide(start, plan.problem.format.scale_block or 1)
            return ref[lax.min(outer, jnp.int32(ref.shape[0] - 1)), k]
        layout = LAYOUT.reduce(1 - (side ^ plan.swap))
        if plan.card.arch.inline_ptx:
            return compat.load_clamped(ref, [(start, 0, 1), (k, 0, 0)], (size,), layout)
        return plgpu.load(ref.at[pl.ds(start, size), k], layout=layout, optimized=False)


def _times(x: jax.Array, factors: Sequence[tuple[jax.Array, int]]) -> jax.Array:
    """Scalars go into a vector first, which leaves one multiplication for each value of x."""
    x = x.astype(jnp.float32)
    scalars = [factor for factor, _ in factors if not factor.ndim]
    vectors = [(factor, axis) for factor, axis in factors if factor.ndim]
    if not vectors:
        return x * functools.reduce(operator.mul, scalars) if scalars else x
    for vector, axis in vectors:
        wide = lax.broadcast_in_dim(vector * scalars.pop() if scalars else vector, x.shape, [axis])
        x *= plgpu.layout_cast(wide, LAYOUT)
    return x
