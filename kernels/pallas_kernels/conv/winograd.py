"""A 3×3 convolution by Winograd's algorithm, F(m×m, 3×3), where m is called `tile`.

It needs (m + 2)² products for each tile of m×m outputs, where a direct convolution needs 9m². XLA
transforms the overlapping patches of the images and the kernel, in float32. Their products are one
batched matmul in the operands' type, whose result XLA transforms back.

The transforms amplify rounding. This table has the root-mean-square error over that of the answer,
for the worst of the three passes. `errors` in tests/kernels/conv/test_conv_winograd.py measured it
on a CPU, with normal values of shape 4×15×15×64 and 64 output channels.

    Type       Direct    F(2×2)    F(4×4)
    tf32       2.9e-4    4.9e-4    1.4e-3
    float16    2.1e-4    6.7e-4    1.7e-3
    bfloat16   1.7e-3    5.4e-3    1.4e-2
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
# For each tile, the points at which the polynomials are evaluated, besides infinity. The powers of
# ±2/3 and ±3/2 stay nearer to 1 than those of the usual ±1 and ±2, so they amplify rounding less.
POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}


def tile_for(dtype: jax.typing.DTypeLike) -> int:
    """Returns the default tile. bfloat16 has too few bits for 4, as the table above shows."""
    return 2 if jnp.dtype(dtype) == jnp.bfloat16 else 4


@functools.partial(jax.jit, static_argnames=("matmul", "tile"))
def winograd(
    x: jax.Array,
    kernel: jax.Array,
    matmul: Callable[[jax.Array, jax.Array], jax.Array] = jnp.matmul,
    tile: int | None = None,
) -> jax.Array:
    """Computes what `conv2d` does for a 3×3 kernel, with `matmul` for the batched products."""
    problem = problem_of(x, kernel, sizes=(SIZE,))
    tile = tile_for(x.dtype) if tile is None else tile
    if tile not in POINTS:
        raise ValueError(f"tile must be 2 or 4, not {tile!r}")
    if not problem.flops:
        return jnp.zeros(problem.shapes["forward"], x.dtype)
    for_input, for_kernel, for_output = _transforms(tile)
    span = tile + SIZE - 1  # The side of a patch.

    # The first call cuts the width. It adds an axis in front, so the second cuts the height.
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
    """Returns the matrices that transform the input, the kernel and the output: Bᵀ, G and Aᵀ.

    They are those of the Toom-Cook multiplication of polynomials, transposed.
    """

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])

    def norms(matrix: np.ndarray) -> np.ndarray:
        return np.linalg.norm(matrix, axis=1, keepdims=True)

    for_input, for_kernel = np.linalg.inv(evaluation(tile + SIZE - 1)).T, evaluation(SIZE)
    # With rows of norm 1, the transformed operands keep their scale, and so fit in float16.
    for_output = (evaluation(tile) * norms(for_input) * norms(for_kernel)).T
    return for_input / norms(for_input), for_kernel / norms(for_kernel), for_output


def _windows(x: jax.Array, axis: int, tile: int) -> jax.Array:
    """Cuts `axis` into one overlapping window for each tile. A new first axis runs within them."""
    count = math.ceil(x.shape[axis] / tile)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (1, (count + 1) * tile - x.shape[axis] - 1)
    blocks = jnp.pad(x, padding).reshape(*x.shape[:axis], count + 1, tile, *x.shape[axis + 1 :])
    blocks = jnp.moveaxis(blocks, axis + 1, 0)
    own = lax.slice_in_dim(blocks, 0, count, axis=axis + 1)
    overlap = lax.slice_in_dim(blocks[: SIZE - 1], 1, count + 1, axis=axis + 1)
    return jnp.concatenate([own, overlap])


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """Returns `matrix @ x @ matrix.T`, taken over the first two axes of `x`.

    It is written as multiply-adds, because XLA fuses those with the padding and the transposes
    around them, and would not fuse a dot. It has a gradient rule of its own for the same reason:
    JAX would turn the multiply-adds into reductions.
    """

    @jax.custom_vjp
    def apply(x: jax.Array) -> jax.Array:
        columns = matrix.T.astype(np.float32).reshape(len(x), -1, *[1] * (x.ndim - 2))
        rows = sum(column[:, None] * row for column, row in zip(columns, x, strict=True))
        parts = zip(columns, jnp.unstack(rows, axis=1), strict=True)
        return jnp.asarray(sum(column * part[:, None] for column, part in parts), x.dtype)

    apply.defvjp(lambda x: (apply(x), None), lambda _, grad: (_transform(matrix.T, grad),))
    return apply(x)
