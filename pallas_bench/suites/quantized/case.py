"""A matmul `Case` for each type that `--dtypes` names, including group and block scales."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_bench.case import Case, Impl
from pallas_bench.errors import UsageError
from pallas_bench.options import Options
from pallas_bench.suites.dtypes import PRECISION, SHORT_NAMES
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.matmul import tokamax_peer, weights
from pallas_bench.suites.matmul.case import matmul_case, matmul_tolerance
from pallas_bench.suites.matmul.weights import Weights
from pallas_bench.suites.peers import tokamax
from pallas_kernels.matmul import formats, reference
from pallas_kernels.matmul.formats import FORMATS
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.scale_shapes import InOperandOrder
from pallas_kernels.matmul.search import MATMUL
from pallas_models.quantized import XlaWeights

FP8 = "float8_e4m3fn"
# Maps a type's name in cases to the activations' type and the weights' format.
TYPES = {
    **{name: (dtype, "dense") for dtype, name in SHORT_NAMES.items()},
    "bf16_i8": ("bfloat16", "int8"),
    "bf16_i4": ("bfloat16", "int4/128/bfloat16"),
    "bf16_i4_zeros": ("bfloat16", "int4/128/bfloat16/zeros"),
    "bf16_f8": ("bfloat16", "fp8"),
    "f8_f8": (FP8, f"{FP8}/scaled"),
    "f8_f8_blocks": (FP8, f"{FP8}/blocks"),
    "i8_i8": ("int8", "int8/scaled"),
}
# By default, XLA never promotes cuBLAS's FP8 sums. DeepSeek-V3's report saw errors near 2%
# from that.
XLA_FP8_TOLERANCE = 2**-5


def problem_of(type_name: str, m: int, n: int, k: int, batch: int = 1) -> Problem:
    """Returns the matmul of these sizes for one of the `TYPES`."""
    if k % (size := k_multiple(type_name)):
        raise UsageError(f"{type_name} has groups of {size}, which do not divide k={k}")
    dtype, form = TYPES[type_name]
    narrow = dtype in formats.TYPES
    out_dtype = "bfloat16" if narrow else dtype
    return Problem(m, n, k, dtype, out_dtype, form, transpose_b=narrow, batch=batch)


def k_multiple(type_name: str) -> int:
    """Returns the number that must divide k: the type's group size, or 1."""
    return getattr(FORMATS[TYPES[type_name][1]], "group_size", None) or 1


def stand_in(problem: Problem) -> Problem:
    """Shrinks a problem so that the stages still wrap around and a block takes several tiles."""
    k = min(problem.k, 128 * (26 if problem.thin else 9))
    return dataclasses.replace(problem, m=min(problem.m, 256), n=min(problem.n, 384), k=k)


def quantized_case(name: str, problem: Problem, options: Options) -> Case:
    if not (problem.format.scales_both or weights.group_size(problem)):
        return matmul_case(name, problem, options)
    batch = (problem.batch,) if problem.batch > 1 else ()
    a = jax.ShapeDtypeStruct((*batch, problem.m, problem.k), problem.dtype)
    exact: Callable[..., jax.Array]
    if problem.format.scales_both:
        inputs = [a, weights.specs(problem, *batch).values, *scale_specs(problem, *batch)]
        impls, exact = _eight_bit_impls(problem), _scaled_operands
    else:
        inputs = [a, weights.specs(problem, *batch)]
        impls, exact = _group_impls(problem), _dequantized
    return Case(
        name,
        inputs,
        impls,
        reference=exact,
        flops=problem.flops,
        bytes=problem.bytes,
        tolerance=matmul_tolerance(problem),
        precision=PRECISION[problem.dtype],
        shape="x".join(map(str, (*batch, problem.m, problem.n, problem.k))),
    )


def scale_specs(problem: Problem, *leading: int) -> list[jax.ShapeDtypeStruct]:
    """Returns the shapes of the scales of two 8-bit operands.

    Block scales cover 1x128 values of a and 128x128 of b. Otherwise each row of a and each column
    of the result has one scale.
    """
    sides = [(problem.m, 1), (problem.n, 1)]
    if block := problem.format.scale_block:
        deep = math.ceil(problem.k / block)
        sides = [(problem.m, deep), (math.ceil(problem.n / block), deep)]
    return [jax.ShapeDtypeStruct((*leading, *side), "float32") for side in sides]


def _dequantized(a: jax.Array, w: Weights) -> jax.Array:
    return a @ w.dequantize(a.dtype)


def _group_impls(problem: Problem) -> list[Impl]:
    def by_xla(a: jax.Array, w: XlaWeights) -> jax.Array:
        return jax.vmap(by_xla)(a, w) if a.ndim > 2 else w.matmul(a)

    impls = [
        Impl(
            "xla",
            by_xla,
            prepare=lambda a, w: (a, w.for_xla()),
            note="it scales the weights, or with few rows each group's sums: whichever is smaller",
        ),
        _in_bfloat16(lambda a, w: (a, w.dequantize(a.dtype).mT), "weights"),
        Impl(
            "pallas",
            pk.matmul,
            prepare=lambda a, w: (a, w.for_pallas()),
            tunable=MATMUL.tunable(problem),
            interpret=INTERPRETS_REGISTER_OPERANDS,
            note="packing the weights is untimed",
        ),
    ]
    if tokamax.installed() and problem.batch == 1:
        impls.append(_tokamax())
    return impls


def _tokamax() -> Impl:
    """Returns a row for tokamax's grouped matmul with one group, since it has no dense matmul."""
    grouped = tokamax_peer.impl()

    def one_group(a: jax.Array, w: Weights) -> tuple[Any, ...]:
        assert grouped.prepare
        return grouped.prepare(a, jax.tree.map(lambda x: x[None], w), jnp.array([len(a)]))

    return dataclasses.replace(grouped, prepare=one_group)


def _in_bfloat16(
    prepare: Callable[..., tuple[jax.Array, ...]], what: str, tolerance: float | None = None
) -> Impl:
    """Returns the `xla_bf16` row, for which `prepare` converts the operands beforehand."""
    multiply = functools.partial(reference.matmul, transpose_b=True)
    note = f"{what} converted to bf16 beforehand, untimed"
    return Impl("xla_bf16", multiply, prepare=prepare, tolerance=tolerance, note=note)


def _scaled_operands(
    a: jax.Array, b: jax.Array, a_scales: jax.Array, b_scales: jax.Array
) -> jax.Array:
    return formats.scaled(a, a_scales) @ formats.scaled(b, b_scales).mT


def _eight_bit_impls(problem: Problem) -> list[Impl]:
    def convert(a: jax.Array, b: jax.Array, *scales: jax.Array) -> tuple[jax.Array, ...]:
        pairs = zip((a, b), scales, strict=True)
        return tuple(formats.scaled(*pair).astype(jnp.bfloat16) for pair in pairs)

    def by_xla(a: jax.Array, b: jax.Array, a_scales: jax.Array, b_scales: jax.Array) -> jax.Array:
        if problem.format.scale_block:
            a, b = convert(a, b, a_scales, b_scales)
            return reference.matmul(a, b, True)
        kind = problem.format.accumulator
        sums = jnp.einsum("...mk,...nk->...mn", a, b, preferred_element_type=kind)
        return (sums * a_scales * b_scales.mT).astype(problem.out_dtype)

    def ours(a: jax.Array, b: jax.Array, *scales: jax.Array, config: pk.MatmulConfig) -> jax.Array:
        pair: Any = scales[0], InOperandOrder(scales[1])  # Its shape may be (1, n).
        return pk.matmul(a, b, True, config=config, scales=pair)

    rounding = matmul_tolerance(problem) + float(jnp.finfo(jnp.bfloat16).eps)
    xla = Impl("xla", by_xla, tolerance=XLA_FP8_TOLERANCE if problem.dtype == FP8 else None)
    if problem.format.scale_block:
        note = "XLA has no matmul with scales for blocks of 128, so it converts to bf16, timed"
        xla = Impl("xla", by_xla, tolerance=rounding, note=note)
    return [
        xla,
        _in_bfloat16(convert, "both operands", rounding),
        Impl("pallas", ours, tunable=MATMUL.tunable(problem)),
    ]
