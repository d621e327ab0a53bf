"""The prologue: a norm or a gate that a matmul of one token applies to its row before multiplying.

Fusing it saves a launch. Every block computes the whole row for itself. It is meant for decoding.
`fusions.py` runs the op by itself where a prologue does not fit, and for gradients.
"""

from collections.abc import Sequence

from jax.experimental import pallas as pl

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.epilogue import ACTIVATIONS
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.reduction import geometry, kernel
from pallas_kernels.reduction.geometry import THREADS
from pallas_kernels.reduction.ops import Inputs, RowOp

SEGMENT = 8192  # The values of the row that are computed at a time, which is 64 for each thread.
SWIGLU = RowOp(
    name="swiglu",
    emit=lambda values: (ACTIVATIONS["silu"](values.matrices[0]) * values.matrices[1],),
    writes_matrix=True,
)


def fits(op: RowOp, problem: Problem) -> bool:
    """Says whether `op` can be the prologue of this matmul.

    There must be one row, which TMA can load without padding. An op that summarises its row, as a
    norm does, must also be able to hold it in one warpgroup's registers.
    """
    one_row = problem.batch == problem.m == 1 and problem.n > 0
    whole_lines = problem.k >= THREADS and problem.k % 64 == 0
    in_registers = not op.summarize or problem.k <= THREADS * op.values_per_thread
    return one_row and whole_lines and in_registers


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
