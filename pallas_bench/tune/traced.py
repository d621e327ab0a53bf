"""Finds the kernel problems that a model traces, and makes a case of each for the tuner."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle
import jax

import pallas_kernels as pk
from pallas_bench.case import Case, Impl, impl_named
from pallas_bench.errors import Unsupported, UsageError
from pallas_bench.execute.selection import Pick, Selected
from pallas_bench.suites import Source, attention, reduction
from pallas_bench.suites.common import conv_case, fused_matmul_case, grouped_case
from pallas_kernels.core.dispatch import recording_problems
from pallas_kernels.ops.attention.problem import Problem as Attention
from pallas_kernels.ops.conv.problem import Problem as Convolution
from pallas_kernels.ops.matmul.grouped.problem import GroupedProblem
from pallas_kernels.ops.matmul.problem import Problem as Matmul


def with_kernels_of_models(selected: Sequence[Selected]) -> list[Selected]:
    """A case whose Pallas rows have no configs of their own gives way to the kernels in them."""
    own = [one for one in selected if any(pick.impl.tunable for pick in one.picks)]
    found: dict[str, Selected] = {}
    for one in (one for one in selected if one not in own):
        for case in _kernel_cases(one):
            source = Source(one.source.suite, pickled=cloudpickle.dumps([case]))
            pick = Pick("pallas", impl_named(case, "pallas"), {})
            found.setdefault(case.name, Selected(source, case, [pick]))
    return [*own, *found.values()]


def _kernel_cases(one: Selected) -> Iterator[Case]:
    impls = [
        pick.impl for pick in one.picks if pick.impl.kind == "pallas" and not pick.impl.missing
    ]
    for problem in dict.fromkeys(x for impl in impls for x in _problems(one.case, impl)):
        if case := _case_for(problem):
            tunable = impl_named(case, "pallas").tunable
            assert tunable
            yield dataclasses.replace(case, name=f"{tunable.kernel}_{tunable.problem}")


def _problems(case: Case, impl: Impl) -> list[Any]:
    """No problem depends on the card, so any that has every kernel will do."""
    with pk.target("h100"), recording_problems() as problems:
        try:
            args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
            jax.eval_shape(lambda *xs: impl.fn(*xs), *args)  # A new function is never cached.
        except Unsupported:
            return []
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            raise UsageError(
                f"--mode=tune: tracing {impl.name} of {case.name} raised {cause}"
            ) from None
    return problems


def _case_for(problem: Any) -> Case | None:
    match problem:
        case Matmul():
            return fused_matmul_case.case("matmul", problem)
        case GroupedProblem():
            return grouped_case.case("ragged_dot", problem)
        case Convolution():
            return conv_case.conv_case(problem)
        case Attention():
            return attention.case(
                "backward" if problem.gradients else "forward",
                dataclasses.replace(problem, packed=False),
            )
    return reduction.case_for(problem)
