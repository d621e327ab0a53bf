"""The prologue: a norm or a gate that a matmul of one token applies to its row before multiplying.

Fusing it saves a launch. Every block computes the whole row for itself. It is meant for decoding,
and has no gradient.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import pallas as pl

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.epilogue import ACTIVATIONS
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.reduction import geometry, kernel, ops
from pallas_kernels.reduction.geometry import THREADS
from pallas_kernels.reduction.ops import Inputs, RowOp

SEGMENT = 8192  # The values of the row that are computed at a time, which is 64 for each thread.
SWIGLU = RowOp(
    name="swiglu",
    emit=lambda values: (ACTIVATIONS["silu"](values.matrices[0]) * values.matrices[1],),
    writes_matrix=True,
)


class Deferred(NamedTuple):
    """A row-wise op that has not run yet, so that `matmul_after` can make it its prologue.

    Attributes:
      op: The op. Its result is (..., k).
      x: Its (..., k) inputs, side by side along the last axis.
      vectors: Its (k,) inputs, such as a norm's scale.
      matrices: The number of inputs in `x`.
    """

    op: RowOp
    x: jax.Array
    vectors: tuple[jax.Array, ...] = ()
    matrices: int = 1

    @property
    def width(self) -> int:
        """The length of the result's rows, which is the matmul's k."""
        return self.x.shape[-1] // self.matrices

    @property
    def fusible(self) -> bool:
        """Whether the op can be a prologue.

        There must be one row, which TMA can load without padding. An op that summarises its row,
        as a norm does, must also be able to hold it in one warpgroup's registers.
        """
        one_row = self.x.size == self.x.shape[-1]
        whole_lines = self.width >= THREADS and self.width % 64 == 0
        fits = not self.op.summarize or self.width <= THREADS * self.op.values_per_thread
        return one_row and whole_lines and fits


def norm(x: jax.Array, *vectors: jax.Array, epsilon: float) -> Deferred:
    """Defers a layer norm if `vectors` are a scale and a bias, or an RMS norm if only a scale."""
    return Deferred(ops.norm(len(vectors) == 2, float(epsilon)), x, vectors)


def swiglu(gate_and_up: jax.Array) -> Deferred:
    """Defers `silu(gate) * up`, where those are the two halves of the last axis."""
    return Deferred(SWIGLU, gate_and_up, matrices=2)


def compute_row(
    problem: Problem, card: Card, x: Ref, vectors: Sequence[Ref], out: Ref, warp_sums: Ref
) -> None:
    """Writes the (k,) row of a to `out`. One warpgroup of each block calls this.

    `warp_sums` is room in shared memory for four float32, through which the warps add up a row.
    """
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
