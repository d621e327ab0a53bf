"""The memory-bound kernels against XLA: at 1024x1024, and at a gigabyte across row widths."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import numpy as np

from pallas_bench.case import Case, Impl, tree_bytes
from pallas_bench.errors import UsageError
from pallas_bench.measure import inputs
from pallas_bench.options import Options
from pallas_bench.suites import flag, own_shapes
from pallas_bench.suites.dtypes import SHORT_NAMES
from pallas_bench.suites.peers import tokamax
from pallas_bench.suites.reduction.operations import (
    OPERATIONS,
    WITH_SKIP,
    Input,
    pallas_impl,
    sum_tolerance,
)
from pallas_kernels.reduction.geometry import MAX_ELEMENTS, Problem

WIDTHS = (1024, 4096, 16384, 50257, 262144)
# A full sum or maximum ignores the width, and a row maximum is a row sum with another operator.
FEWER_WIDTHS = {"sum": (16384,), "max": (16384,), "row_max": (1024, 50257)}
LARGE_BYTES = 2**30
STAND_IN_VALUES = 2**15


def cases(options: Options) -> Iterator[Case]:
    dtypes = [dtype for dtype in flag(options, "dtypes") if dtype in SHORT_NAMES]
    if not dtypes:
        raise UsageError("--suite=reduction needs bf16, f16 or f32 among --dtypes")
    shapes = own_shapes(options, "reduction")
    for rows, width in shapes:
        if rows * width > MAX_ELEMENTS:
            raise UsageError(f"--shapes={rows}x{width} has more than {MAX_ELEMENTS:,} values")
    for dtype in dtypes:
        values = LARGE_BYTES // jax.numpy.dtype(dtype).itemsize
        for name in OPERATIONS:
            large = [(values // width, width) for width in FEWER_WIDTHS.get(name, WIDTHS)]
            for rows, width in shapes or [(1024, 1024), *large]:
                yield _with_stand_in(
                    name, dtype, rows, width, bool(shapes) or (rows, width) in large
                )


def case_for(problem: Problem) -> Case | None:
    """Returns the case whose Pallas row solves this problem, if the suite has its operation."""
    for name, operation in (OPERATIONS | WITH_SKIP).items():
        same_op = operation.op.name == problem.op.name and operation.matrices == problem.matrices
        if same_op and not operation.flattens:
            return _with_stand_in(name, problem.dtype, problem.rows, problem.width, False)
    return None


def _with_stand_in(name: str, dtype: str, rows: int, width: int, large: bool) -> Case:
    case = _case(name, dtype, rows, width, large)
    # The widest case gets a narrower stand-in, whose rows still take many segments.
    small_width = width if width <= 50257 else 34816
    small_rows = max(2, STAND_IN_VALUES // small_width + 1)
    if rows * width <= small_rows * small_width:
        return case
    return dataclasses.replace(case, stand_in=_case(name, dtype, small_rows, small_width, large))


def _case(name: str, dtype: str, rows: int, width: int, large: bool) -> Case:
    operation = (OPERATIONS | WITH_SKIP)[name]
    kinds = {
        Input.MATRIX: ((rows, width), dtype),
        Input.VECTOR: ((width,), dtype),
        Input.LABELS: ((rows,), "int32"),
        Input.ROW_VALUES: ((rows,), "float32"),
    }
    specs = [jax.ShapeDtypeStruct(*kinds[kind]) for kind in operation.inputs]

    def make_inputs(seed: int) -> list[jax.typing.ArrayLike]:
        rng = np.random.default_rng(seed)
        labels = functools.partial(rng.integers, width, size=rows, dtype="int32")
        return [labels() if x.dtype == "int32" else inputs.normal(rng, x) for x in specs]

    shape = (1, rows * width) if operation.flattens else (rows, width)
    problem = Problem(operation.op, *shape, dtype, matrices=operation.matrices)
    note = "the backward pass alone, from the same residuals" if operation.prepare else None
    # float16 holds probabilities near 1 / width only as subnormals.
    subnormal = 2**-24 * width if dtype == "float16" and operation.has_probabilities else 0
    in_tokamax = operation.in_tokamax
    peers = [tokamax.impl(in_tokamax)] if in_tokamax and tokamax.installed() else []
    return Case(
        f"{name}_{SHORT_NAMES[dtype]}_{rows}x{width}",
        specs,
        [
            Impl("xla", operation.xla, prepare=operation.prepare),
            pallas_impl(operation.ours, problem, prepare=operation.prepare, note=note),
            *peers,
        ],
        reference=operation.reference,
        bytes=problem.bytes + tree_bytes([spec for spec in specs if spec.ndim == 1]),
        tolerance=sum_tolerance(dtype) + subnormal,
        scale=math.sqrt(problem.width) if operation.sums_rows else 0,
        make_inputs=make_inputs,
        shape=f"{rows}x{width}",
        extra={"operation": f"{name} {SHORT_NAMES[dtype]}", "width": width, "large": large},
    )
