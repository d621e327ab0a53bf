"""The forms in which the kernels read a bias, and the sum that gives its gradient.

A bias broadcasts to (B, N, T, S). One that is the same for every query, or for every key, stays a
vector, so that no kernel loads a value for each score.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.attention import masks
from pallas_kernels.attention.masks import Tiling
from pallas_kernels.attention.problem import Problem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bias[Array]:
    """A matrix, or a float32 vector, for each sequence and head. B and N may be 1."""

    values: Array
    # The axis of a kernel's scores along which the vector runs, or None if the bias is a matrix.
    vector_axis: int | None = dataclasses.field(metadata={"static": True})


def in_whole_tiles(tiling: Tiling, bias: jax.Array) -> Bias[jax.Array]:
    """Puts a bias in the order of a kernel's scores, and pads it to whole tiles."""
    rows, columns = tiling.padded_shape
    if tiling.transposed:
        bias = bias.mT
    if is_matrix(bias):
        return Bias(masks.pad_scores(bias, (rows, columns)), vector_axis=None)
    bias = bias.astype(jnp.float32)
    if bias.shape[2] > 1:
        return Bias(masks.pad_scores(bias, (rows, 1))[..., 0], vector_axis=0)
    bias = jnp.broadcast_to(bias, (*bias.shape[:3], tiling.shape[1]))
    return Bias(masks.pad_scores(bias, (1, columns))[:, :, 0], vector_axis=1)


def is_matrix(bias: jax.Array) -> bool:
    return 1 not in bias.shape[2:]


def bytes_per_score(problem: Problem, bias: jax.Array) -> int:
    """Returns `Problem.bias_bytes`. When decoding, a vector for each head can become a matrix."""
    folds_rows = problem.decoding and problem.queries * problem.group > 1
    heads_become_rows = folds_rows and bias.shape[1] > 1 and bias.shape[3] > 1
    return bias.dtype.itemsize if is_matrix(bias) or heads_become_rows else 0


def gradient(problem: Problem, bias: jax.Array, score_grads: jax.Array) -> jax.Array:
    """Has XLA sum the scores' padded gradients over the axes along which the bias is shared."""
    score_grads = score_grads[:, :, : problem.queries, : problem.keys]
    shared_axes = [axis for axis, size in enumerate(bias.shape) if size == 1]
    return score_grads.sum(axis=shared_axes, keepdims=True, dtype=jnp.float32).astype(bias.dtype)
