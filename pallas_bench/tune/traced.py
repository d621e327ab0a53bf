"""Gives the tuner a case for each kernel of a model."""

from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from pallas_bench.case import Case, Impl, impl_named
from pallas_bench.errors import Unsupported, UsageError
from pallas_bench.execute.selection import Variant, by_case
from pallas_bench.suites import Origin
from pallas_bench.suites.model_kernels.cases import case_for, problems_of


def with_kernels_of_models(variants: Sequence[Variant]) -> list[Variant]:
    """Replaces each case that offers no configs with cases for the kernels that it calls."""
    kept: list[Variant] = []
    kernels: dict[str, Variant] = {}
    for of_case in by_case(variants):
        if any(variant.impl.tunable for variant in of_case):
            kept += of_case
            continue
        for case in _kernel_cases(of_case):
            origin = Origin(of_case[0].origin.suite, pickled=cloudpickle.dumps([case]))
            variant = Variant(origin, case, impl_named(case, "pallas"), "pallas")
            kernels.setdefault(case.name, variant)
    return [*kept, *kernels.values()]


def _kernel_cases(variants: Sequence[Variant]) -> Iterator[Case]:
    traced = [v for v in variants if v.impl.kind == "pallas" and not v.impl.missing]
    problems = (problem for v in traced for problem in _problems(v.case, v.impl))
    for problem in dict.fromkeys(problems):
        if case := case_for(problem):
            yield case


def _problems(case: Case, impl: Impl) -> list[Any]:
    try:
        return problems_of(case, impl)
    except Unsupported:
        return []
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        message = f"--mode=tune: tracing {impl.name} of {case.name} raised {cause}"
        raise UsageError(message) from None
