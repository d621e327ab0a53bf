"""A norm or a gate that the matmul of one token applies to its row, which saves a launch.

Every block computes the whole row for itself. It is for decoding, and has no gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.epilogue import ACTIVATIONS
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.reduction import api, geometry, kernel
from pallas_kernels.reduction.geometry import THREADS
from pallas_kernels.reduction.operation import Inputs, RowOp

SEGMENT = 8192  # 64 values a thread.
SWIGLU = RowOp(
    name="swiglu",
    emit=lambda values: (ACTIVATIONS["silu"](values.matrices[0]) * values.matrices[1],),
    writes_matrix=True,
)


class Deferred(NamedTuple):
    """The (..., k) result of `op` on the `matrices` that lie side by side in `x`, not yet made."""

    op: RowOp
    x: jax.Array
    vectors: tuple[jax.Array, ...] = ()
    matrices: int = 1

    @property
    def width(self) -> int:
        return self.x.shape[-1] // self.matrices

    @property
    def fusible(self) -> bool:
        """One row that TMA takes as it is, and that a norm can hold in a warpgroup's registers."""
        held = not self.op.summarize or self.width <= THREADS * self.op.values_per_thread
        whole_lines = self.width >= THREADS and self.width % 64 == 0
        return self.x.size == self.x.shape[-1] and whole_lines and held


def norm(x: jax.Array, *vectors: jax.Array, epsilon: float) -> Deferred:
    """A layer norm, or with only a scale an RMS norm."""
    return Deferred(api.forward_op(len(vectors) == 2, float(epsilon)), x, vectors)


def swiglu(gate_and_up: jax.Array) -> Deferred:
    return Deferred(SWIGLU, gate_and_up, matrices=2)


def compute_row(
    problem: Problem, card: Card, x: Ref, vectors: Sequence[Ref], out: Ref, warp_sums: Ref
) -> None:
    """One warpgroup writes a's (k,) row. `warp_sums` are four float32 in shared memory."""
    assert problem.prologue
    matrices = [x.at[0, 0, pl.ds(start, problem.k)] for start in range(0, x.shape[-1], problem.k)]
    row = geometry.Geometry(
        problem=geometry.Problem(problem.prologue, 1, problem.k, problem.dtype, len(matrices)),
        card=card,
        threads=THREADS,
        segment=min(SEGMENT, problem.k),
        resident=False,
        blocks_per_sm=1,
        cluster=1,
    )
    kernel.one_row(row, Inputs(matrices, vectors), out, warp_sums)
