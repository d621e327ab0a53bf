"""Winograd's F(m×m, 3×3): (m + 2)² products for each m×m outputs, where a direct one has 9m².

XLA does the transforms, in float32, and the products are one batched matmul in the operands' type.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.conv.api import problem_of
from pallas_kernels.op import on_one_device

SIZE = 3
# Where the polynomials are evaluated, besides at infinity. Powers of these stay nearer to 1 than
# those of the usual 0, ±1, ±2, so that less of the rounding error is amplified.
POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}


def tile_for(dtype: jax.typing.DTypeLike) -> int:
    """bfloat16 has too few bits for the larger tile; docs/conv.md has the errors."""
    return 2 if jnp.dtype(dtype) == jnp.bfloat16 else 4


@functools.partial(jax.jit, static_argnames=("matmul", "tile"))
def winograd(
    x: jax.Array,
    kernel: jax.Array,
    matmul: Callable[[jax.Array, jax.Array], jax.Array] = jnp.matmul,
    tile: int | None = None,
) -> jax.Array:
    """What `conv2d` computes for a 3×3 kernel. Its gradients are the transposed algorithm."""
    problem = problem_of(x, kernel, sizes=(SIZE,))
    tile = tile_for(x.dtype) if tile is None else tile
    if tile not in POINTS:
        raise ValueError(f"tile must be 2 or 4, not {tile!r}")
    if not problem.flops:
        return jnp.zeros(problem.shapes["forward"], x.dtype)
    for_input, for_kernel, for_output = _transforms(tile)
    span = tile + SIZE - 1

    patches = _windows(_windows(x, 2, tile), 2, tile)  # (span, span, batch, down, across, channels)
    batch, down, across = patches.shape[2:5]
    products = on_one_device(matmul)(
        _transform(for_input, patches).reshape(span * span, -1, problem.in_channels),
        _transform(for_kernel, kernel).reshape(span * span, problem.in_channels, -1),
    )
    out = _transform(for_output, products.reshape(span, span, batch, down, across, -1))
    out = out.transpose(2, 3, 0, 4, 1, 5).reshape(batch, down * tile, across * tile, -1)
    return out[:, : problem.height, : problem.width]


@functools.cache
def _transforms(tile: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook multiplication of polynomials, transposed: Bᵀ, G and Aᵀ."""

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    def norms(matrix: np.ndarray) -> np.ndarray:
        return np.linalg.norm(matrix, axis=1, keepdims=True)

    for_input, for_kernel = np.linalg.inv(evaluation(tile + SIZE - 1)).T, evaluation(SIZE)
    # Rows of length 1 keep what is rounded at the operands' scale, within float16's range.
    for_output = (evaluation(tile) * norms(for_input) * norms(for_kernel)).T
    return for_input / norms(for_input), for_kernel / norms(for_kernel), for_output


def _windows(x: jax.Array, axis: int, tile: int) -> jax.Array:
    """Overlapping windows along `axis`, one for each tile. The new first axis runs within one."""
    count = math.ceil(x.shape[axis] / tile)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (1, (count + 1) * tile - x.shape[axis] - 1)
    blocks = jnp.pad(x, padding).reshape(*x.shape[:axis], count + 1, tile, *x.shape[axis + 1 :])
    blocks = jnp.moveaxis(blocks, axis + 1, 0)
    own = lax.slice_in_dim(blocks, 0, count, axis=axis + 1)
    overlap = lax.slice_in_dim(blocks[: SIZE - 1], 1, count + 1, axis=axis + 1)
    return jnp.concatenate([own, overlap])


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix @ x @ matrix.T` over the first two axes.

    XLA fuses these multiply-adds with the padding and transposes around them, as it would not a
    dot, nor the reductions that differentiating them would give.
    """

    @jax.custom_vjp
    def apply(x: jax.Array) -> jax.Array:
        columns = matrix.T.astype(np.float32).reshape(len(x), -1, *[1] * (x.ndim - 2))
        rows = sum(column[:, None] * row for column, row in zip(columns, x, strict=True))
        parts = zip(columns, jnp.unstack(rows, axis=1), strict=True)
        return jnp.asarray(sum(column * part[:, None] for column, part in parts), x.dtype)

    apply.defvjp(lambda x: (apply(x), None), lambda _, grad: (_transform(matrix.T, grad),))
    return apply(x)
