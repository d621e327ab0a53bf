"""A `Case` for any matmul that a model runs, with all that it fuses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from pallas_kernels import hardware, reference
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL


class Prologue(NamedTuple):
    """What a matmul does to its row before the main loop."""

    reference: Callable[..., jax.Array]
    width_over_k: int  # The row that goes in is this many times as wide as k.
    vectors: int  # How many (k,) arrays it takes, such as a norm's scale and bias.


PROLOGUES = {
    None: Prologue(lambda x: x, 1, 0),
    "swiglu": Prologue(reference.gate, 2, 0),
    "layer_norm": Prologue(functools.partial(reference.layer_norm, epsilon=1e-6), 1, 2),
    "rms_norm": Prologue(functools.partial(reference.rms_norm, epsilon=1e-6), 1, 1),
}


def fused_matmul_case(name: str, problem: Problem) -> Case:
    spec = jax.ShapeDtypeStruct
    prologue = _prologue(problem)
    inputs = [
        spec(
            (problem.batch, problem.k, problem.m)
            if problem.transpose_a
            else (problem.batch, problem.m, prologue.width_over_k * problem.k),
            problem.dtype,
        ),
        weights.specs(problem, problem.batch),
        tuple(scale_specs(problem, problem.batch)) if problem.format.scales_both else None,
        spec(
            (problem.batch, problem.n),
            problem.out_dtype if problem.format.scales_both else problem.dtype,
        )
        if problem.bias
        else None,
        spec((problem.batch, problem.m, problem.n), problem.epilogue_input_dtype)
        if problem.epilogue_input_dtype
        else None,
        *[spec((problem.k,), problem.dtype)] * prologue.vectors,
    ]
    ours = Impl(
        "pallas",
        functools.partial(_ours, problem),
        prepare=_pack,
        tunable=MATMUL.tunable(problem),
        interpret=INTERPRETS_REGISTER_OPERANDS if problem.format.in_registers else True,
    )
    # A prologue's row is rounded before it is multiplied, and an activation shrinks the spread.
    rounding = float(jnp.finfo(problem.dtype).eps) if problem.prologue else 0
    return Case(
        name,
        inputs,
        [ours],
        reference=functools.partial(_reference, problem),
        flops=problem.flops,
        bytes=problem.bytes,
        tolerance=2 * (matmul_tolerance(problem) + rounding),
        precision=PRECISION[problem.dtype],
        shape=f"{problem.batch}x{problem.m}x{problem.n}x{problem.k}",
    )


def _prologue(problem: Problem) -> Prologue:
    return PROLOGUES[problem.prologue.name if problem.prologue else None]


def _pack(
    a: jax.Array, w: Weights, both_scales: tuple[jax.Array, jax.Array] | None, *rest: Any
) -> tuple[Any, ...]:
    if w.scales is None:
        return a, w.values, both_scales, *rest
    packed = w.for_pallas()
    return a, *formats.of(packed).arrays(packed), *rest


def _ours(problem: Problem, *operands: Any, config: pk.MatmulConfig) -> Any:
    return MATMUL.run(MATMUL.plan(problem, hardware.current_card(), config), *operands)


def _reference(
    problem: Problem,
    a: jax.Array,
    w: Weights,
    both_scales: tuple[jax.Array, jax.Array] | None,
    bias: jax.Array | None,
    epilogue_input: jax.Array | None,
    *vectors: jax.Array,
) -> jax.Array | tuple[jax.Array, ...]:
    a = _prologue(problem).reference(a.mT if problem.transpose_a else a, *vectors)
    if both_scales:
        a, b = formats.scaled(a, both_scales[0]), w.values if problem.transpose_b else w.values.mT
        linear = a @ formats.scaled(b, both_scales[1]).mT
    else:
        b = w.dequantize(a.dtype)
        linear = a @ (b.mT if problem.transpose_b else b)
    linear = linear if bias is None else linear + bias[:, None]
    if problem.gated:
        out = reference.gate(linear, problem.activation)
        return (out, *jnp.split(linear, 2, axis=-1)) if problem.saves_linear else out
    out = getattr(jax.nn, problem.activation)(linear) if problem.activation else linear
    if problem.derivative:
        (out,) = jax.vjp(getattr(jax.nn, problem.derivative), epilogue_input)[1](out)
    elif problem.residual:
        assert epilogue_input is not None
        out += epilogue_input
    if problem.column_sums:
        return out, b.sum(axis=1)
    return (out, linear) if problem.saves_linear else out
