"""Finds the kernel problems that a model traces, and makes a case of each."""

import dataclasses
from typing import Any

import jax

import pallas_kernels as pk
from pallas_bench.case import Case, Impl, impl_named
from pallas_bench.suites import attention
from pallas_bench.suites.cifar.convolution import conv_case
from pallas_bench.suites.matmul import stand_ins
from pallas_bench.suites.model_kernels.fused_matmul import fused_matmul_case
from pallas_bench.suites.moe.case import grouped_case
from pallas_bench.suites.reduction import suite as reduction
from pallas_kernels.attention.problem import Problem as Attention
from pallas_kernels.conv.problem import Problem as Convolution
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.op import recording_problems
from pallas_kernels.reduction.geometry import Problem as Rows


def problems_of(case: Case, impl: Impl) -> list[Any]:
    """Traces a row, and returns the distinct problems that it gives to our kernels.

    No problem depends on the card, so it is traced for an H100, which has every kernel.
    """
    with pk.target("h100"), recording_problems() as problems:
        args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
        jax.eval_shape(lambda *xs: impl.fn(*xs), *args)  # A new function is never cached.
    return list(dict.fromkeys(problems))


def case_for(problem: Any, card: Card | None = None) -> Case | None:
    """Returns a case whose `pallas` row solves this problem, or None if no suite has one.

    The case is named after the problem. A matmul's stand-in depends on its config, so a matmul gets
    one only if `card` is given.
    """
    if not (case := _unnamed_case(problem, card)):
        return None
    tunable = impl_named(case, "pallas").tunable
    assert tunable
    return dataclasses.replace(case, name=f"{tunable.kernel}_{tunable.problem}")


def _unnamed_case(problem: Any, card: Card | None) -> Case | None:
    match problem:
        case Problem():
            small = fused_matmul_case("matmul", stand_ins.matmul(problem, card)) if card else None
            return dataclasses.replace(fused_matmul_case("matmul", problem), stand_in=small)
        case GroupedProblem():
            return grouped_case("ragged_dot", problem)
        case Convolution():
            return conv_case(problem)
        case Attention():
            kind = "backward" if problem.gradients else "forward"
            return attention.attention_case(kind, dataclasses.replace(problem, packed=False))
        case Rows():
            return reduction.case_for(problem)
    return None
