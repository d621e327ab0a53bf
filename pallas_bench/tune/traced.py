"""Gives the tuner a case for each kernel of a model."""

from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from pallas_bench.case import Case, Impl, impl_named
from pallas_bench.errors import Unsupported, UsageError
from pallas_bench.execute.selection import Pick, Selected
from pallas_bench.suites import Origin
from pallas_bench.suites.model_kernels.cases import case_for, problems_of


def with_kernels_of_models(selected: Sequence[Selected]) -> list[Selected]:
    """A case whose Pallas rows have no configs of their own gives way to the kernels in them."""
    own = [one for one in selected if any(pick.impl.tunable for pick in one.picks)]
    found: dict[str, Selected] = {}
    for one in (one for one in selected if one not in own):
        for case in _kernel_cases(one):
            source = Origin(one.source.suite, pickled=cloudpickle.dumps([case]))
            pick = Pick("pallas", impl_named(case, "pallas"), {})
            found.setdefault(case.name, Selected(source, case, [pick]))
    return [*own, *found.values()]


def _kernel_cases(one: Selected) -> Iterator[Case]:
    impls = [
        pick.impl for pick in one.picks if pick.impl.kind == "pallas" and not pick.impl.missing
    ]
    for problem in dict.fromkeys(x for impl in impls for x in _problems(one.case, impl)):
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
