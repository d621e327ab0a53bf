"""Rows for the grouped Hopper matmuls that JAX ships in `jax.experimental.pallas.ops.gpu`."""

import dataclasses
import functools
import itertools

import jax

from pallas_bench.case import JAX_PALLAS, Impl, Peer
from pallas_bench.errors import Unsupported
from pallas_bench.suites.matmul.weights import Weights
from pallas_bench.suites.peers.jax_kernels import require_hopper, shipped
from pallas_kernels.hardware import Card
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.tuning import Tunable

MAX_ACCUMULATORS = 192 * 128  # JAX's kernel keeps its whole tile in one warpgroup.


@dataclasses.dataclass(frozen=True)
class GroupedPeerConfig:
    block_m: int
    block_n: int
    block_k: int
    max_concurrent_steps: int
    grid_block_n: int = 4


def impl(problem: GroupedProblem) -> Impl:
    listed = functools.partial(_configs, problem)
    tunable = Tunable(
        f"{JAX_PALLAS}/ragged_dot",
        problem.key,
        lambda *_: jax.__version__,
        GroupedPeerConfig,
        listed,
        label=_label,
    )
    note = "JAX's grouped Hopper kernel, at a tile that suits the groups, unless it is tuned"
    multiply = functools.partial(_multiply, problem)
    return Peer(JAX_PALLAS, multiply, kind="pallas", tunable=tunable, interpret=False, note=note)


def _configs(problem: GroupedProblem, card: Card) -> list[GroupedPeerConfig]:
    """Returns the configs of JAX's kernel that fit, with the default first."""
    require_hopper(card)
    matmul, found = problem.matmul, []
    if matmul.dtype == "float32" or matmul.out_dtype != matmul.dtype:
        raise Unsupported("JAX's kernel takes and gives 16-bit floats")
    thin = matmul.m <= 64 * problem.groups and not problem.weight_gradient
    block_ms = (64, 128) if thin else (128, 64, 192)
    for m, n, k, steps in itertools.product(block_ms, (128, 64, 192), (64, 128), (4, 6, 2)):
        rows, depth = (matmul.k, k) if problem.weight_gradient else (m, matmul.k)
        fits = 2 * (steps * k * (m + n) + m * n) + 1024 <= card.arch.smem_bytes
        if fits and m * n <= MAX_ACCUMULATORS and rows % m == matmul.n % n == depth % k == 0:
            found.append(GroupedPeerConfig(m, n, k, steps))
    if not found or matmul.m % 8:
        raise Unsupported("JAX's kernel needs n and k in multiples of 64, and m of 8")
    return found


def _label(config: GroupedPeerConfig) -> str:
    return f"{config.block_m}x{config.block_n}x{config.block_k} s{config.max_concurrent_steps}"


def _multiply(
    problem: GroupedProblem, x: jax.Array, w: Weights, sizes: jax.Array, config: GroupedPeerConfig
) -> jax.Array:
    if problem.weight_gradient:
        kernel = shipped("transposed_ragged_dot_mgpu").transposed_ragged_dot
        return kernel(x, w.values, group_sizes=sizes, **vars(config))
    kernel = shipped("ragged_dot_mgpu").ragged_dot
    transposed = problem.matmul.transpose_b
    return kernel(x, w.values, group_sizes=sizes, transpose_rhs=transposed, **vars(config))
