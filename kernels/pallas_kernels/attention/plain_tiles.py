"""`tiles` in plain array operations, for a target without inline PTX. Copies land at once."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels._jax.mosaic import Ref


def copy(gmem: Ref, target: Ref, first_row: jax.Array, rows: jax.Array) -> None:
    blocks, height, width = target.shape
    matrix = jnp.pad(gmem[...], [(0, height), (0, blocks * width - gmem.shape[1])])
    counted = first_row + lax.broadcasted_iota(jnp.int32, (height, 1), 0) < rows
    tile = jnp.where(counted, lax.dynamic_slice_in_dim(matrix, first_row, height), 0)
    target[...] = tile.reshape(height, blocks, width).swapaxes(0, 1)


def commit() -> None:
    pass


def wait(pending: int) -> None:
    pass


def scores(a: Ref, b: Ref, depth: int) -> jax.Array:
    return _matrix(a, depth) @ _matrix(b, depth).T


def accumulate(acc: jax.Array, a: jax.Array, b: Ref) -> jax.Array:
    return acc + a.astype(b.dtype).astype(jnp.float32) @ _matrix(b, acc.shape[1])


def store(gmem: Ref, value: jax.Array, first_row: jax.Array) -> None:
    (rows, columns), height = gmem.shape, len(value)
    value, whole = value[:, :columns].astype(gmem.dtype), rows - rows % height

    def write(start: jax.Array | int, count: int) -> None:
        gmem[pl.ds(start, count)] = value[:count]

    if whole:
        pl.when(first_row < whole)(lambda: write(first_row, height))
    if whole < rows:
        pl.when(first_row == whole)(lambda: write(whole, rows - whole))


def _matrix(tile: Ref, columns: int) -> jax.Array:
    return jnp.concatenate(tile[...], axis=1)[:, :columns].astype(jnp.float32)
