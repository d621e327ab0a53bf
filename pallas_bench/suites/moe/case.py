"""A `Case` for `ragged_dot` or one of its gradients, with XLA's ways to do it and the peers."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_kernels as pk
from pallas_bench.case import Case, Impl
from pallas_bench.suites.dtypes import PRECISION
from pallas_bench.suites.interpreter import INTERPRETS_REGISTER_OPERANDS
from pallas_bench.suites.matmul import tokamax_peer, weights
from pallas_bench.suites.matmul.case import matmul_tolerance
from pallas_bench.suites.matmul.weights import Weights
from pallas_bench.suites.moe import jax_peer
from pallas_bench.suites.peers import tokamax
from pallas_kernels import hardware
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_models.quantized import XlaWeights

# The Dirichlet parameter of the experts' shares. They scatter by a quarter of their mean.
CONCENTRATION = 16
CUDNN_PATH = {"xla_gpu_experimental_use_ragged_dot_fusion": True}


def group_sizes(problem: GroupedProblem) -> np.ndarray:
    """Returns uneven sizes, as a router leaves them. They are the same in every run."""
    rng = np.random.default_rng(0)
    shares = rng.dirichlet([CONCENTRATION] * problem.groups)
    return rng.multinomial(problem.rows, shares).astype(np.int32)


def grouped_case(name: str, problem: GroupedProblem) -> Case:
    matmul, sizes, spec = problem.matmul, group_sizes(problem), jax.ShapeDtypeStruct
    right = weights.specs(matmul, problem.groups)
    if problem.weight_gradient:  # The gradient of the result takes the weights' place.
        right = Weights(spec((matmul.m, matmul.n), matmul.dtype))
    terms = int(sizes.max()) if problem.weight_gradient else matmul.k
    return Case(
        name,
        [spec((matmul.m, matmul.k), matmul.dtype), right, sizes],
        [*_xla(problem, int(sizes.max())), _ours(problem), *_peers(problem)],
        reference=functools.partial(_group_by_group, problem, sizes.tolist()),
        flops=problem.flops,
        bytes=problem.bytes(np.count_nonzero(sizes).item()),
        tolerance=matmul_tolerance(dataclasses.replace(matmul, k=terms)),
        precision=PRECISION[matmul.dtype],
        shape=f"{matmul.m}x{matmul.n}x{matmul.k}/{problem.groups}",
        extra={"largest_group": int(sizes.max()), "empty_groups": int((sizes == 0).sum())},
    )


def _group_by_group(
    problem: GroupedProblem, sizes: list[int], x: jax.Array, w: Weights, _: jax.Array
) -> jax.Array:
    """Computes the reference, with one plain matmul for each group."""
    spans = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    if problem.weight_gradient:
        return jnp.stack([x[span].T @ w.values[span] for span in spans])

    def matrix(group: int) -> jax.Array:
        own = jax.tree.map(lambda y: y[group], w).dequantize(x.dtype)
        return own.T if problem.matmul.transpose_b else own

    out = jnp.concatenate([x[span] @ matrix(i) for i, span in enumerate(spans) if sizes[i]])
    return jnp.pad(out, [(0, len(x) - len(out)), (0, 0)])


def _padded(x: jax.Array, sizes: jax.Array, capacity: int) -> jax.Array:
    """Gathers the rows into (groups, capacity, width), with zeros after each group's rows."""
    slots, starts = jnp.arange(capacity), jnp.cumsum(sizes) - sizes
    rows = jnp.where(slots < sizes[:, None], starts[:, None] + slots, len(x))
    return x.at[rows].get(mode="fill", fill_value=0)


def _batched(
    problem: GroupedProblem,
    capacity: int,
    x: jax.Array,
    w: jax.Array | XlaWeights,
    sizes: jax.Array,
) -> jax.Array:
    """Computes the baseline: one batched matmul over groups that are padded to `capacity` rows."""
    matmul, rows = problem.matmul, _padded(x, sizes, capacity)
    if problem.weight_gradient:
        assert isinstance(w, jax.Array)
        return (rows.mT @ _padded(w, sizes, capacity)).astype(matmul.out_dtype)
    if isinstance(w, jax.Array):
        w = (w.mT if matmul.transpose_b else w).astype(x.dtype)
        out = jnp.matmul(rows, w, preferred_element_type=matmul.out_dtype)
    else:
        out = jax.vmap(lambda a, b: b.matmul(a, matmul.out_dtype))(rows, w)
    ends, index = jnp.cumsum(sizes), jnp.arange(len(x))
    group = jnp.searchsorted(ends, index, side="right", method="compare_all")
    out = out[group, index - (ends - sizes)[group]]
    return jnp.where(index[:, None] < ends[-1], out, 0) if problem.all_groups else out


def _ragged_numbers(problem: GroupedProblem) -> lax.RaggedDotDimensionNumbers:
    if problem.weight_gradient:
        return lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    k_axis = 2 if problem.matmul.transpose_b else 1
    return lax.RaggedDotDimensionNumbers((([1], [k_axis]), ([], [])), [0], [0])


def _xla(problem: GroupedProblem, largest_group: int) -> list[Impl]:
    def arrange(x: jax.Array, w: Weights, sizes: jax.Array) -> tuple[Any, ...]:
        return x, w.values if w.scales is None else w.for_xla(), sizes

    def ragged(x: jax.Array, w: Weights, sizes: jax.Array) -> jax.Array:
        numbers, out_dtype = _ragged_numbers(problem), problem.matmul.out_dtype
        return lax.ragged_dot_general(x, w.dequantize(x.dtype), sizes, numbers, None, out_dtype)

    return [
        Impl(
            "xla",
            functools.partial(_batched, problem, round_up(largest_group, 8)),
            prepare=arrange,
            note="a batched matmul of groups padded to the largest, whose size only it is told",
        ),
        Impl("xla_ragged_dot", ragged, platform="gpu", note="lax.ragged_dot, as XLA compiles it"),
        Impl(
            "xla_cudnn",
            ragged,
            platform="cuda",
            compiler_options=CUDNN_PATH,
            note="the same with XLA's experimental cuDNN path, which needs cuDNN 9.22 to act",
        ),
    ]


def _ours(problem: GroupedProblem) -> Impl:
    matmul = problem.matmul

    def gradient(
        x: jax.Array, y: jax.Array, sizes: jax.Array, config: pk.MatmulConfig
    ) -> jax.Array:
        plan = RAGGED_DOT.plan(problem, hardware.current_card(), config)
        return RAGGED_DOT.run(plan, x, y, None, sizes)

    def forward(x: jax.Array, w: Any, sizes: jax.Array, config: pk.MatmulConfig) -> jax.Array:
        offset = None
        if problem.all_groups:  # The case's groups are the first of them.
            sizes, offset = jnp.pad(sizes, (0, problem.all_groups - problem.groups)), 0
        return pk.ragged_dot(x, w, sizes, None, matmul.out_dtype, offset, config=config)

    return Impl(
        "pallas",
        gradient if problem.weight_gradient or matmul.transpose_b else forward,
        prepare=lambda x, w, sizes: (x, w.for_pallas(), sizes),
        tunable=RAGGED_DOT.tunable(problem),
        interpret=INTERPRETS_REGISTER_OPERANDS if matmul.format.in_registers else True,
        note="packing the weights is untimed" if matmul.format.in_registers else None,
    )


def _peers(problem: GroupedProblem) -> list[Impl]:
    impls = [] if problem.matmul.format.in_registers else [jax_peer.impl(problem)]
    if tokamax.installed():
        impls.append(tokamax_peer.impl(_ragged_numbers(problem)))
    return impls
