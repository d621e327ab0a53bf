"""A `Case` for a matmul of dense, int8 or FP8 weights, with our kernel, XLA and the peers."""

import dataclasses
import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_bench.case import Case, Impl
from pallas_bench.options import Options
from pallas_bench.suites.dtypes import PRECISION
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.matmul import jax_peer, weights
from pallas_bench.suites.peers import pytorch
from pallas_kernels.matmul import formats, reference
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL


def matmul_case(
    name: str,
    problem: Problem,
    options: Options,
    *,
    named_config: Mapping[str, Any] | None = None,
    stand_in: Problem | None = None,
) -> Case:
    """Returns the case for a problem.

    `named_config` has the config fields that the case's name spells out. The `pallas` row then
    keeps to them, and a second row, `pallas_auto`, chooses its own config.
    """
    batch = (problem.batch,) if problem.batch > 1 else ()
    m, n, k = problem.m, problem.n, problem.k
    a = jax.ShapeDtypeStruct((*batch, m, k), problem.dtype)
    inputs = [a, *jax.tree.leaves(weights.specs(problem, *batch))]
    small = matmul_case(name, stand_in, options, named_config=named_config) if stand_in else None
    return Case(
        name,
        inputs,
        [*_xla(problem), *_ours(problem, options, named_config), *_peers(problem)],
        reference=functools.partial(_multiply, problem.transpose_b, None),
        flops=problem.flops,
        bytes=problem.bytes,
        tolerance=matmul_tolerance(problem),
        scale=weights.result_scale(problem),
        precision=PRECISION[problem.dtype],
        stand_in=small,
        shape="x".join(map(str, (*batch, m, n, k))),
    )


def matmul_tolerance(problem: Problem) -> float:
    """Returns the largest relative error that a correct kernel's rounding can cause.

    Tensor cores truncate the running sum at each step. float32 operands are rounded to tf32. A
    weight is rounded to the activations' type when its group's scale is applied.
    """
    summing = 2**-23 * (16 + problem.k / 8)
    multiplying = 2**-10 if problem.dtype == "float32" else 0
    if problem.dtype in formats.FP8:  # Hopper keeps about 14 bits until the sums are promoted.
        multiplying = 2**-9
    rounded = [problem.out_dtype, *([problem.dtype] if weights.group_size(problem) else [])]
    return summing + multiplying + sum(float(jnp.finfo(dtype).eps) / 2 for dtype in rounded)


def _multiply(
    transpose_b: bool,
    out_dtype: str | None,
    a: jax.Array,
    b: jax.Array,
    scales: jax.Array | None = None,
) -> jax.Array:
    by_column = None if scales is None else scales[..., None, :]
    return reference.matmul(a, b, transpose_b, out_dtype, scales=by_column)


@functools.cache  # Cases that share these functions share a CPU's measurement of them.
def _xla(problem: Problem) -> list[Impl]:
    packed = problem.format.scaled
    multiply = functools.partial(_multiply, problem.transpose_b or packed, problem.out_dtype)

    def arrange(a: jax.Array, b: jax.Array, *scales: jax.Array) -> tuple[jax.Array, ...]:
        return a, b.mT if packed else b, *scales

    def convert(a: jax.Array, b: jax.Array, *scales: jax.Array) -> tuple[jax.Array, ...]:
        return arrange(a, b.astype(a.dtype), *scales)

    if not problem.format.dtype:
        note = "float32 runs as tf32 on a GPU, and in full on a CPU"
        return [Impl("xla", multiply, note=note if problem.dtype == "float32" else None)]
    note = "packed cases give it the same values, as (n, k), and scales"
    xla = Impl("xla", multiply, prepare=arrange, note=note) if packed else Impl("xla", multiply)
    note = "weights converted to bf16 beforehand, untimed"
    return [xla, Impl("xla_bf16", multiply, prepare=convert, note=note)]


def _pack(a: jax.Array, b: jax.Array, scales: jax.Array) -> tuple[jax.Array, pk.QuantizedWeights]:
    return a, pk.quantize(b, scales)


def _ours(problem: Problem, options: Options, named_config: Mapping[str, Any] | None) -> list[Impl]:
    packed = problem.format.scaled
    ours = Impl(
        "pallas",
        functools.partial(pk.matmul, transpose_b=problem.transpose_b, out_dtype=problem.out_dtype),
        prepare=_pack if packed else None,
        tunable=MATMUL.tunable(problem),
        interpret=INTERPRETS_REGISTER_OPERANDS if problem.format.in_registers else True,
        note="packing the weights is untimed" if packed else None,
    )
    impls = [ours]
    if named_config:
        auto = dataclasses.replace(ours, name="pallas_auto", note="our own choice of config")
        impls = [dataclasses.replace(ours, config=named_config), auto]
    compares = options.mode == "inspect" and _has_jax_peer(problem)
    if compares and (equal := jax_peer.equal_config(problem, options.target(None))):
        note = "our kernel at the tile and stages of jax_pallas, to compare their code"
        impls.append(dataclasses.replace(ours, name="pallas_as_jax", config=equal, note=note))
    return impls


def _has_jax_peer(problem: Problem) -> bool:
    """Returns whether JAX ships a kernel for these types. Its mixed-type kernel takes no FP8."""
    return problem.format.dtype not in formats.FP8


@functools.cache
def _peers(problem: Problem) -> list[Impl]:
    def to_float32(*inputs: jax.Array) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(x).astype(np.float32) for x in inputs)

    def with_numpy(a: np.ndarray, b: np.ndarray, *scales: np.ndarray) -> np.ndarray:
        out = a @ (b.mT if problem.transpose_b else b)
        return out * scales[0][..., None, :] if scales else out

    def with_torch(torch: ModuleType, a: Any, b: Any, *scales: Any) -> Any:
        b = b.mT if problem.transpose_b else b
        if not a.is_cuda:  # Widen, as XLA does. On a CPU, 16 bits can be 100 times slower.
            out = (a.float() @ b.float()).to(getattr(torch, problem.out_dtype))
        elif problem.out_dtype == problem.dtype:
            out = a @ b.to(a.dtype)
        else:
            out = torch.mm(a, b.to(a.dtype), out_dtype=torch.float32)
        return out.mul_(scales[0][..., None, :]) if scales else out

    note = "float32 throughout; converting the operands is untimed"
    return [
        *([jax_peer.impl(problem)] if _has_jax_peer(problem) else []),
        Impl("numpy", with_numpy, kind="host", prepare=to_float32, platform="cpu", note=note),
        *([pytorch.impl(with_torch)] if pytorch.installed() else []),
    ]
