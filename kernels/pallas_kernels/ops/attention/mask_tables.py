"""XLA's pass over segment ids and dense masks, which lists the tiles that each block must visit."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.ops.attention.masks import Band, Tables, Tiling
from pallas_kernels.ops.attention.problem import Masks

type Verdict = tuple[jax.Array, jax.Array]  # For each tile: some of its scores may count; all do.


def tables(tiling: Tiling, masks: Masks) -> Tables:
    if not tiling.problem.listed:
        return Tables(masks.key_lengths, masks.query_lengths)
    segments = words = None
    verdicts = [_by_band(tiling, masks)]
    if masks.segments is not None:
        segments = [
            jnp.pad(ids, [(0, 0), (0, size - ids.shape[1])], mode="edge")
            for ids, size in zip(tiling.oriented(*masks.segments), tiling.padded_shape, strict=True)
        ]
        verdicts.append(_by_segments(tiling, *segments))
    if masks.dense is not None:
        words = _words(tiling, masks.dense)
        verdicts.append(_by_words(tiling, words))
    some, every = verdicts[0]
    for more_some, more_every in verdicts[1:]:
        some, every = some & more_some, every & more_every
    # Masked tiles, then whole ones, then those to skip.
    turn = jnp.where(some, every.astype(jnp.int32), 2)
    order = lax.sort((turn, lax.broadcasted_iota(jnp.int32, turn.shape, 3)), num_keys=1)[1]
    counts = [(turn < n).sum(axis=3, keepdims=True, dtype=jnp.int32) for n in (2, 1)]
    walks = jnp.concatenate([*counts, order], axis=3)
    return Tables(masks.key_lengths, masks.query_lengths, segments, words, walks)


def _by_band(tiling: Tiling, masks: Masks) -> Verdict:
    lengths = (None if x is None else x.reshape(-1, 1, 1, 1) for x in masks[:2])
    row, column = (lax.broadcasted_iota(jnp.int32, (1, 1, *tiling.tiles), axis) for axis in (2, 3))
    begin, clear_begin, clear_end, end = Band.of(tiling, *lengths).bounds(row * tiling.tile_rows)
    return (begin <= column) & (column < end), (clear_begin <= column) & (column < clear_end)


def _by_segments(tiling: Tiling, of_rows: jax.Array, of_columns: jax.Array) -> Verdict:
    """Exact for ids in rising order, also if a lower id pads the end, and safe for any others."""
    rows = of_rows.reshape(-1, 1, tiling.tiles[0], 1, tiling.tile_rows)
    columns = of_columns.reshape(-1, 1, 1, tiling.tiles[1], tiling.tile_columns)

    def within(ids: jax.Array, others: jax.Array) -> jax.Array:
        least, most = others.min(axis=4, keepdims=True), others.max(axis=4, keepdims=True)
        return ((least <= ids) & (ids <= most)).any(axis=4)

    one_id = (rows.min(axis=4) == columns.max(axis=4)) & (rows.max(axis=4) == columns.min(axis=4))
    return within(rows, columns) & within(columns, rows), one_id


def _words(tiling: Tiling, dense: jax.Array) -> jax.Array:
    dense = dense.mT if tiling.transposed else dense
    dense = padded(jnp.broadcast_to(dense, (*dense.shape[:2], *tiling.shape)), tiling.padded_shape)
    bits = dense.reshape(*dense.shape[:3], -1, tiling.word).astype(jnp.int32)
    return (bits << lax.broadcasted_iota(jnp.int32, bits.shape, 4)).sum(axis=4, dtype=jnp.int32).mT


def _by_words(tiling: Tiling, words: jax.Array) -> Verdict:
    rows, columns = tiling.tiles
    tiles = words.reshape(*words.shape[:2], columns, -1, rows, tiling.tile_rows)
    full = lax.population_count(tiles) == tiling.word
    return (tiles != 0).any(axis=(3, 5)).mT, full.all(axis=(3, 5)).mT


def padded(scores: jax.Array, shape: tuple[int, int]) -> Any:
    """Adds zeros to the last two axes."""
    more = [(0, size - now) for size, now in zip(shape, scores.shape[2:], strict=True)]
    return jnp.pad(scores, [(0, 0), (0, 0), *more])
