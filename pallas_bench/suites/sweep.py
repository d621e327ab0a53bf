"""Matmuls over a list of shapes, in place of mmperf."""

import dataclasses
from collections.abc import Iterator

from pallas_bench.case import Case
from pallas_bench.options import Options
from pallas_bench.suites import flag, own_shapes
from pallas_bench.suites.common import quantized_case
from pallas_bench.suites.common.matmul_case import SHORT_NAMES
from pallas_bench.suites.common.shape_lists import SHAPE_LISTS


def cases(options: Options) -> Iterator[Case]:
    given = own_shapes(options, "sweep")
    lists = options.as_dict().get("shape_lists") or (() if given else tuple(SHAPE_LISTS))
    listed = [shape for name in lists for shape in SHAPE_LISTS[name]]
    for dtype in flag(options, "dtypes"):
        prefix = {**SHORT_NAMES, "int8": "bf16_i8"}.get(dtype, dtype)
        # A built-in list leaves out what the type cannot take; a user's own shape is refused.
        fitting = (shape for shape in listed if shape[-1] % quantized_case.k_multiple(prefix) == 0)
        for batch, m, n, k in dict.fromkeys([*given, *fitting]):
            problem = quantized_case.problem_of(prefix, m, n, k, batch)
            case = quantized_case.case(prefix, problem, options)
            yield dataclasses.replace(case, name=f"{prefix}_{case.shape}")
