"""Gated matmuls with dense or packed weights, beside XLA and tokamax."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import pallas_kernels as pk
from pallas_bench.case import Case, Impl
from pallas_bench.options import Options
from pallas_bench.suites.dtypes import PRECISION
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.matmul import weights
from pallas_bench.suites.matmul.case import matmul_tolerance
from pallas_bench.suites.matmul.weights import Weights
from pallas_bench.suites.peers import tokamax
from pallas_bench.suites.quantized.case import problem_of, stand_in
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL

# For each case, its type and then the m and n of its result and its k.
LAYERS = {
    "short_k": ("bf16", 25600, 1536, 384),  # tokamax publishes a time for this one.
    "llama3_8b": ("bf16_i4", 16, 14336, 4096),
}


def cases(options: Options) -> Iterator[Case]:
    for layer, (type_name, *sizes) in LAYERS.items():
        half = problem_of(type_name, *sizes)
        name = f"{type_name}_{layer}_m={half.m}"
        small = gated_case(name, type_name, stand_in(half))
        yield dataclasses.replace(gated_case(name, type_name, half), stand_in=small, on_cpu=small)


def gated_case(name: str, title: str, half: Problem) -> Case:
    """Returns the case with a silu gate. `half` is the plain matmul with half of its weights."""
    problem = dataclasses.replace(half, n=2 * half.n, activation="silu", gated=True)
    shape = f"{problem.m}x{problem.out_n}x{problem.k}"
    return Case(
        name,
        [jax.ShapeDtypeStruct((problem.m, problem.k), problem.dtype), weights.specs(problem)],
        _packed_impls(problem) if problem.format.dtype else _dense_impls(problem),
        reference=lambda x, w: _gate(x @ w.dequantize(x.dtype)),
        flops=problem.flops,
        bytes=problem.bytes,
        tolerance=2 * matmul_tolerance(problem),  # The errors of both halves reach the result.
        precision=PRECISION[problem.dtype],
        shape=shape,
        title=f"{title} {shape}",
    )


def _gate(linear: jax.Array) -> jax.Array:
    gate, up = jnp.split(linear, 2, axis=-1)
    return jax.nn.silu(gate) * up


def _ours(problem: Problem) -> Impl:
    return Impl(
        "pallas",
        functools.partial(pk.gated_matmul, activation=problem.activation),
        prepare=lambda x, w: (x, w.for_pallas()),
        tunable=MATMUL.tunable(problem),
        interpret=INTERPRETS_REGISTER_OPERANDS if problem.format.in_registers else True,
    )


def _dense_impls(problem: Problem) -> list[Impl]:
    def with_an_axis_for_the_halves(x: jax.Array, w: Weights) -> tuple[jax.Array, jax.Array]:
        return x, w.values.reshape(problem.k, 2, problem.out_n)

    impls = [Impl("xla", lambda x, w: _gate(x @ w.values)), _ours(problem)]
    if tokamax.installed():
        peer = tokamax.impl(tokamax.gated_linear_unit)
        impls.append(dataclasses.replace(peer, prepare=with_an_axis_for_the_halves))
    return impls


def _packed_impls(problem: Problem) -> list[Impl]:
    """Has no peer, since tokamax's gated linear unit takes no quantised weights."""
    return [
        Impl("xla", lambda x, w: _gate(w.matmul(x)), prepare=lambda x, w: (x, w.for_xla())),
        Impl(
            "xla_bf16",
            lambda x, w: _gate(x @ w.mT),
            prepare=lambda x, w: (x, w.dequantize(x.dtype).mT),
            note="weights converted to bf16 beforehand, untimed",
        ),
        _ours(problem),
    ]
