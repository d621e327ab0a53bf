"""A `Case` for any matmul that a model runs, with all that it fuses."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_bench.case import Case, Impl
from pallas_bench.suites.dtypes import PRECISION
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.matmul import weights
from pallas_bench.suites.matmul.case import matmul_tolerance
from pallas_bench.suites.matmul.weights import Weights
from pallas_bench.suites.quantized.case import scale_specs
from pallas_kernels import hardware
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.reduction import reference


def _swiglu(x: jax.Array) -> jax.Array:
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


# Each one's reference, how many times k its input is wide, and how many vectors it takes.
PROLOGUES: dict[str | None, tuple[Any, int, int]] = {
    None: (lambda x: x, 1, 0),
    "swiglu": (_swiglu, 2, 0),
    "layer_norm": (functools.partial(reference.layer_norm, epsilon=1e-6), 1, 2),
    "rms_norm": (functools.partial(reference.rms_norm, epsilon=1e-6), 1, 1),
}


def fused_matmul_case(name: str, problem: Problem) -> Case:
    p, spec = problem, jax.ShapeDtypeStruct
    _, widths, vectors = _prologue(p)
    inputs = [
        spec((p.batch, p.k, p.m) if p.transpose_a else (p.batch, p.m, widths * p.k), p.dtype),
        weights.specs(p, p.batch),
        tuple(scale_specs(p, p.batch)) if p.format.scales_both else None,
        spec((p.batch, p.n), p.out_dtype if p.format.scales_both else p.dtype) if p.bias else None,
        spec((p.batch, p.m, p.n), p.source_dtype) if p.source_dtype else None,
        *[spec((p.k,), p.dtype)] * vectors,
    ]
    ours = Impl(
        "pallas",
        functools.partial(_ours, p),
        prepare=_pack,
        tunable=MATMUL.tunable(p),
        interpret=INTERPRETS_REGISTER_OPERANDS if p.format.in_registers else True,
    )
    # A prologue's row is rounded before it is multiplied, and an activation shrinks the spread.
    rounding = float(jnp.finfo(p.dtype).eps) if p.prologue else 0
    return Case(
        name,
        inputs,
        [ours],
        reference=functools.partial(_reference, p),
        flops=p.flops,
        bytes=p.bytes,
        tolerance=2 * (matmul_tolerance(p) + rounding),
        precision=PRECISION[p.dtype],
        shape=p.key.partition(",")[0],
    )


def _prologue(problem: Problem) -> tuple[Any, int, int]:
    return PROLOGUES[problem.prologue.name if problem.prologue else None]


def _pack(a: jax.Array, w: Weights, both_scales: Any, *rest: Any) -> tuple[Any, ...]:
    if w.scales is None:
        return a, w.values, both_scales, *rest
    packed = w.for_pallas()
    return a, *formats.of(packed).arrays(packed), *rest


def _ours(problem: Problem, *operands: Any, config: pk.MatmulConfig) -> Any:
    return MATMUL.run(MATMUL.plan(problem, hardware.current_card(), config), *operands)


def _reference(
    p: Problem, a: Any, w: Weights, both_scales: Any, bias: Any, source: Any, *vectors: Any
) -> Any:
    a = _prologue(p)[0](a.mT if p.transpose_a else a, *vectors)
    if both_scales:
        a, b = formats.scaled(a, both_scales[0]), w.values if p.transpose_b else w.values.mT
        linear = a @ formats.scaled(b, both_scales[1]).mT
    else:
        b = w.dequantize(a.dtype)
        linear = a @ (b.mT if p.transpose_b else b)
    linear = linear if bias is None else linear + bias[:, None]
    out = getattr(jax.nn, p.activation)(linear) if p.activation else linear
    if p.derivative:
        (out,) = jax.vjp(getattr(jax.nn, p.derivative), source)[1](out)
    elif p.residual:
        out += source
    if p.column_sums:
        return out, b.sum(axis=1)
    return (out, linear) if p.saves_linear else out
