"""Runs a matmul's prologue: a block writes its own copy of a's row, and TMA loads it as usual."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import CLUSTER, GRID, Ref, compat
from pallas_kernels.ops.matmul import prologue
from pallas_kernels.ops.matmul.sm90.plan import Plan

# TMA reads through L2, so the stores must have reached it, and in the other proxy.
_PUBLISH = "fence.acq_rel.gpu; fence.proxy.async.global;"


class Scratch(NamedTuple):
    warp_sums: Ref
    written: Ref  # The barrier that the producer waits on.

    @classmethod
    def types(cls) -> "Scratch":
        return cls(plgpu.SMEM((4,), "float32"), plgpu.Barrier())


def rows_type(plan: Plan) -> jax.ShapeDtypeStruct:
    blocks = plan.clusters * plan.cluster_size
    return jax.ShapeDtypeStruct((blocks, 1, plan.problem.k), plan.problem.dtype)


def own_row(plan: Plan, rows: Ref) -> Ref:
    rank = lax.axis_index(CLUSTER) if plan.cluster_size > 1 else 0
    return rows.at[lax.axis_index(GRID) * plan.cluster_size + rank]


def write_row(plan: Plan, x: Ref, vectors: Sequence[Ref], rows: Ref, scratch: Scratch) -> None:
    """One warpgroup calls this."""
    row = own_row(plan, rows).at[0]
    prologue.compute_row(plan.problem, plan.card, x, vectors, row, scratch.warp_sums)
    compat.fence(plan.card.arch, _PUBLISH)
    plgpu.barrier_arrive(scratch.written)
