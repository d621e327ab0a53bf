"""Matmuls over a list of shapes, as the mmperf benchmark runs them."""

import dataclasses
from collections.abc import Iterator

import pallas_kernels as pk
from pallas_bench.case import Case, is_small
from pallas_bench.options import Options
from pallas_bench.suites import flag, own_shapes
from pallas_bench.suites.dtypes import SHORT_NAMES
from pallas_bench.suites.matmul import stand_ins
from pallas_bench.suites.quantized.case import k_multiple, problem_of, quantized_case
from pallas_bench.suites.sweep.shape_lists import SHAPE_LISTS


def cases(options: Options) -> Iterator[Case]:
    given = own_shapes(options, "sweep")
    lists = options.as_dict().get("shape_lists") or (() if given else tuple(SHAPE_LISTS))
    listed = [shape for name in lists for shape in SHAPE_LISTS[name]]
    for dtype in flag(options, "dtypes"):
        prefix = {**SHORT_NAMES, "int8": "bf16_i8"}.get(dtype, dtype)
        # A built-in list leaves out what the type cannot take; a user's own shape is refused.
        fitting = (shape for shape in listed if shape[-1] % k_multiple(prefix) == 0)
        for batch, m, n, k in dict.fromkeys([*given, *fitting]):
            problem = problem_of(prefix, m, n, k, batch)
            case = quantized_case(prefix, problem, options)
            if not (is_small(case) or options.benchmark_list_tests or options.mode == "tune"):
                overrides = options.overrides_for(pk.MatmulConfig) or [{}]
                small = stand_ins.matmul(problem, options.target(None), overrides)
                stand_in = _kernels_only(quantized_case(prefix, small, options), case)
                case = dataclasses.replace(case, stand_in=stand_in)
            yield dataclasses.replace(case, name=f"{prefix}_{case.shape}")


def _kernels_only(small: Case, full: Case) -> Case:
    """Keeps only the Pallas rows of a stand-in.

    A CPU would time the other rows, and the plots would then show a shape that nobody asked for.
    """
    own = {impl.name: impl for impl in small.impls}
    # A variant of our kernel differs only in its config, which comes from the full size.
    names = (impl.name for impl in full.impls if impl.kind == "pallas")
    impls = [own.get(name) or dataclasses.replace(own["pallas"], name=name) for name in names]
    return dataclasses.replace(small, impls=impls)
