"""Which scores count, and so which tiles a block skips, masks, or takes whole.

A block keeps a tile of rows and walks over tiles of columns. The rows are queries, except in the
kernels for the gradients of k and v, which work on transposed scores.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers
from pallas_kernels.attention.problem import Masks, Problem
from pallas_kernels.attention.registers import STRIP
from pallas_kernels.indexing import divide

# Which scores count, and so which tiles a block skips, masks, or takes whole.
#
# A block keeps a tile of rows and walks over tiles of columns. The rows are queries, except in the
# kernels for the gradients of k and v, which work on transposed scores.


WORD = 32  # The most columns of a dense mask in one integer.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts up one head's scores. When decoding, a query has a row for each head."""

    problem: Problem
    tile_rows: int
    tile_columns: int
    transposed: bool = False
    rows_per_query: int = 1

    def oriented[T](self, of_queries: T, of_keys: T) -> tuple[T, T]:
        """That of the rows, and that of the columns."""
        return (of_keys, of_queries) if self.transposed else (of_queries, of_keys)

    @property
    def shape(self) -> tuple[int, int]:
        return self.oriented(self.problem.queries * self.rows_per_query, self.problem.keys)

    @property
    def tiles(self) -> tuple[int, int]:
        rows, columns = self.shape
        return math.ceil(rows / self.tile_rows), math.ceil(columns / self.tile_columns)

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.tiles[0] * self.tile_rows, self.tiles[1] * self.tile_columns

    @property
    def reach(self) -> tuple[int | None, int | None]:
        left, right = self.problem.reach
        return self.oriented(left, right)

    @property
    def word(self) -> int:
        return math.gcd(WORD, self.tile_columns)

    @property
    def cuts_columns(self) -> bool:
        """Whether the columns that count can end inside a tile."""
        problem = self.problem
        _, padded = self.oriented(problem.padded_queries, problem.cached or problem.padded_keys)
        return padded or self.shape[1] % self.tile_columns > 0

    @property
    def has_edges(self) -> bool:
        """Whether any step needs a mask."""
        return self.cuts_columns or self.reach != (None, None) or self.problem.needs_tile_lists

    def first_row(self, rank: Any) -> Any:
        """Rank 0 is the tile that a causal mask leaves the most of."""
        return (rank if self.transposed else self.tiles[0] - 1 - rank) * self.tile_rows

    @functools.cached_property
    def steps_by_rank(self) -> tuple[int, ...]:
        """For the scheduler, which takes every length to be full and knows of no segments."""
        (rows, columns), (before, after) = self.shape, self.reach
        offset = (
            -self.problem.first_query_position
            if self.transposed
            else self.problem.first_query_position
        )

        def steps(first_row: int) -> int:
            last_row = min(first_row + self.tile_rows, rows) - 1
            first, last = (row // self.rows_per_query + offset for row in (first_row, last_row))
            start = 0 if before is None else max(first - before, 0)
            stop = columns if after is None else min(last + after + 1, columns)
            return max(1, math.ceil(stop / self.tile_columns) - start // self.tile_columns)

        return tuple(steps(self.first_row(rank)) for rank in range(self.tiles[0]))


class TileLoop(NamedTuple):
    """A block's tiles of columns. The first `masked` steps need the mask, and the rest do not."""

    steps: jax.Array
    masked: jax.Array
    tile: Callable[[Any], jax.Array]  # Of a step.

    def part(self, index: jax.Array, parts: int) -> "TileLoop":
        start, stop = (divide(self.steps * (index + i), parts)[0] for i in (0, 1))
        masked = clip(self.masked - start, 0, stop - start)
        return TileLoop(stop - start, masked, lambda step: self.tile(step + start))


@dataclasses.dataclass(frozen=True)
class Band:
    """What a causal mask, a window and lengths leave: for each row, one run of columns.

    `rows` and `columns` are how many count. The kernels deal with later rows as they store them.
    """

    tiling: Tiling
    rows: Any
    columns: Any
    offset: Any  # The column of the first row's own position.
    cuts_columns: bool

    @classmethod
    def of(cls, tiling: Tiling, key_length: Any, query_length: Any) -> "Band":
        problem = tiling.problem
        keys, queries = (
            jnp.int32(most) if given is None else clip(given, 0, most)
            for given, most in ((key_length, problem.keys), (query_length, problem.queries))
        )
        offset = keys - problem.queries if problem.cached else jnp.int32(0)
        rows, columns = tiling.oriented(queries * tiling.rows_per_query, keys)
        offset = 0 - offset if tiling.transposed else offset
        return cls(tiling, rows, columns, offset, tiling.cuts_columns)

    def start(self, row: jax.Array) -> jax.Array:
        before, _ = self.tiling.reach
        return jnp.int32(0) if before is None else jnp.maximum(self._position(row) - before, 0)

    def stop(self, row: jax.Array) -> jax.Array:
        _, after = self.tiling.reach
        if after is None:
            return self.columns
        return jnp.maximum(jnp.minimum(self._position(row) + after + 1, self.columns), 0)

    def _position(self, row: jax.Array) -> jax.Array:
        return divide(row, self.tiling.rows_per_query)[0] + self.offset

    def bounds(self, first_row: jax.Array) -> tuple[jax.Array, ...]:
        """In tiles: where the run starts, where its unmasked part starts and stops, and its end."""
        size = self.tiling.tile_columns
        last_row = jnp.maximum(jnp.minimum(first_row + self.tiling.tile_rows, self.rows) - 1, 0)
        start, stop = self.start(first_row), self.stop(last_row)
        begin = divide(start, size)[0]
        any_seen = (first_row < self.rows) & (start < stop)
        end = jnp.where(any_seen, divide(stop + size - 1, size)[0], begin)
        clear_begin = clip(divide(self.start(last_row) + size - 1, size)[0], begin, end)
        return (
            begin,
            clear_begin,
            clip(divide(self.stop(first_row), size)[0], clear_begin, end),
            end,
        )

    def walk(self, first_row: jax.Array) -> TileLoop:
        """The masked tiles at the end, those at the start, and then the rest from the last."""
        begin, clear_begin, clear_end, end = self.bounds(first_row)
        late, early = end - clear_end, clear_begin - begin

        def tile(step: Any) -> jax.Array:
            if self.tiling.reach[0] is None:
                return end - 1 - step
            rest = jnp.where(step < late + early, begin + step - late, end - 1 - step + early)
            return jnp.where(step < late, end - 1 - step, rest)

        return TileLoop(end - begin, late + early, tile)

    def apply(self, scores: jax.Array, first_row: jax.Array, first_column: jax.Array) -> jax.Array:
        (before, after), strip = self.tiling.reach, (len(scores), STRIP)
        row = first_row + registers.iota(strip, 0)
        column = first_column + registers.iota(strip, 1)
        if after is not None or self.cuts_columns:
            room = self.stop(row) - column
            scores = _keep(lambda start: room > start, scores)
        if before is not None:
            early = self._position(row) - before - column
            scores = _keep(lambda start: early <= start, scores)
        return scores


class MaskTables(NamedTuple):
    """What a kernel reads of the masks. An axis of batches or heads may be 1."""

    key_lengths: Any
    query_lengths: Any
    segments: Any = None  # Of the rows and of the columns, padded to whole tiles.
    words: Any = None  # A dense mask's bits: (B, N, words, padded rows).
    walks: Any = None  # (B, N, tiles of rows, 2 + tiles of columns): a `TileLoop`'s fields.


@dataclasses.dataclass(frozen=True)
class Mask:
    """Everything that hides scores of one head, inside a kernel."""

    band: Band
    tables: MaskTables
    batch: jax.Array
    head: jax.Array

    @classmethod
    def of(cls, tiling: Tiling, tables: MaskTables, batch: jax.Array, head: jax.Array) -> "Mask":
        lengths = (None if ref is None else ref[_index(ref, batch)] for ref in tables[:2])
        return cls(Band.of(tiling, *lengths), tables, batch, head)

    def with_band(self, **changes: Any) -> "Mask":
        return dataclasses.replace(self, band=dataclasses.replace(self.band, **changes))

    def without_padding(self, grad: jax.Array, first_key: jax.Array) -> jax.Array:
        """Zeroes a gradient's rows for the keys that do not count."""
        if self.tables.key_lengths is None:
            return grad
        real = registers.iota((len(grad), STRIP), 0) < self.band.rows - first_key
        return registers.map_strips(lambda x, _: jnp.where(real, x, 0), grad)

    def counted_queries(self, first_row: jax.Array) -> jax.Array | None:
        """How many rows from this one on are not padding, if any can be."""
        return self.band.rows - first_row if self.band.tiling.problem.padded_queries else None

    def walk(self, first_row: jax.Array) -> TileLoop:
        if (walks := self.tables.walks) is None:
            return self.band.walk(first_row)
        at = *_index(walks, self.batch, self.head), divide(first_row, self.band.tiling.tile_rows)[0]
        return TileLoop(walks[*at, 0], walks[*at, 1], lambda step: walks[*at, 2 + step])

    def skipped(self, first_row: jax.Array, step: jax.Array) -> jax.Array:
        """The steps after a walk's last, up to the number of tiles, name the tiles that it left."""
        if self.tables.walks is not None:
            return self.walk(first_row).tile(step)
        return divide(self.band.bounds(first_row)[0] + step, self.band.tiling.tiles[1])[1]

    def apply(self, scores: jax.Array, first_row: jax.Array, tile: jax.Array) -> jax.Array:
        """Hidden scores become -inf. They may be only some of the tile's rows."""
        tiling, strip = self.band.tiling, (len(scores), STRIP)
        first_row, first_column = (
            registers.prevent_hoisting(first_row, tile),
            tile * tiling.tile_columns,
        )
        scores = self.band.apply(scores, first_row, first_column)
        if self.tables.segments is not None:
            of_rows, of_columns = (part_of(ref, self.batch) for ref in self.tables.segments)
            own = registers.load_broadcast(0, of_rows, first_row, strip)
            scores = _keep(
                lambda start: (
                    own == registers.load_broadcast(1, of_columns, first_column + start, strip)
                ),
                scores,
            )
        if self.tables.words is not None:
            words, count = (
                part_of(self.tables.words, self.batch, self.head),
                tiling.tile_columns // tiling.word,
            )
            bits = [
                registers.load_broadcast(0, words.at[tile * count + index], first_row, strip)
                >> registers.iota(strip, 1)
                for index in range(count)
            ]
            scores = _keep(
                lambda start: (bits[start // tiling.word] & (1 << (start % tiling.word))) != 0,
                scores,
            )
        return scores


def clip(value: Any, least: Any, most: Any) -> jax.Array:
    return jnp.minimum(jnp.maximum(value, least), most)


def part_of(ref: Ref, *index: jax.Array) -> Ref:
    """Indexes leading axes, of which those of size 1 are broadcast."""
    return ref.at[_index(ref, *index)]


def _index(ref: Ref, *index: jax.Array) -> tuple[Any, ...]:
    return tuple(at if size > 1 else 0 for at, size in zip(index, ref.shape, strict=False))


def _keep(seen: Callable[[int], jax.Array], scores: jax.Array) -> jax.Array:
    """`seen` takes a strip's first column."""
    return registers.map_strips(lambda x, start: jnp.where(seen(start), x, -jnp.inf), scores)


# XLA's pass over segment ids and dense masks, which lists the tiles that each block must visit.


type Verdict = tuple[jax.Array, jax.Array]  # For each tile: some of its scores may count; all do.


def tables(tiling: Tiling, masks: Masks) -> MaskTables:
    if not tiling.problem.needs_tile_lists:
        return MaskTables(masks.key_lengths, masks.query_lengths)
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
    return MaskTables(masks.key_lengths, masks.query_lengths, segments, words, walks)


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
