"""Which scores count, and so which tiles a block skips, masks, or takes whole.

A block keeps a tile of rows and loops over tiles of columns. The rows are queries and the columns
are keys, except in the kernels for the gradients of k and v, which work on transposed scores.

There are two kinds of mask. `is_causal`, a window and sequence lengths leave each row one run of
columns, a `Band`, so a kernel finds its tiles by arithmetic. Segment ids and dense masks can leave
any pattern. For those, XLA lists each block's tiles before the launch, in `make_tables`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers
from pallas_kernels.attention.problem import MOST_POSITIONS, Masks, Problem
from pallas_kernels.attention.registers import STRIP_COLUMNS
from pallas_kernels.indexing import divide

WORD_BITS = 32  # A dense mask is packed into integers, each with at most this many columns.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a kernel cuts one head's scores into tiles.

    Attributes:
      transposed: The rows are keys and the columns are queries.
      rows_per_query: When decoding, a query has one row for each head that shares its keys.
      heads_per_list: How many neighbouring heads must visit the same tiles, whatever their masks.
    """

    problem: Problem
    tile_rows: int
    tile_columns: int
    transposed: bool = False
    rows_per_query: int = 1
    heads_per_list: int = 1

    def as_rows_and_columns[T](self, of_queries: T, of_keys: T) -> tuple[T, T]:
        """Puts something about the queries and the same about the keys in the scores' order."""
        return (of_keys, of_queries) if self.transposed else (of_queries, of_keys)

    @property
    def shape(self) -> tuple[int, int]:
        problem = self.problem
        return self.as_rows_and_columns(problem.queries * self.rows_per_query, problem.keys)

    @property
    def row_tiles(self) -> int:
        return math.ceil(self.shape[0] / self.tile_rows)

    @property
    def column_tiles(self) -> int:
        return math.ceil(self.shape[1] / self.tile_columns)

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.row_tiles * self.tile_rows, self.column_tiles * self.tile_columns

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How many columns before and after its own position a row sees. None is no limit."""
        before, after = self.problem.reach
        return (after, before) if self.transposed else (before, after)

    @property
    def columns_per_word(self) -> int:
        return math.gcd(WORD_BITS, self.tile_columns)

    @property
    def has_partial_tile(self) -> bool:
        """Whether the columns that count can end inside a tile."""
        problem = self.problem
        _, has_lengths = self.as_rows_and_columns(
            problem.padded_queries, problem.cached or problem.padded_keys
        )
        return has_lengths or self.shape[1] % self.tile_columns > 0

    @property
    def needs_mask(self) -> bool:
        """Whether any tile can be partly hidden."""
        return self.has_partial_tile or self.reach != (None, None) or self.problem.needs_tile_lists

    def first_row[T: (int, jax.Array)](self, rank: T) -> T:
        """Returns where a tile of rows starts. A causal mask leaves rank 0 the most columns."""
        return (rank if self.transposed else self.row_tiles - 1 - rank) * self.tile_rows

    @functools.cached_property
    def steps_by_rank(self) -> tuple[int, ...]:
        """The scheduler's estimate of each tile's steps: for full lengths, and with no segments."""
        rows, columns = self.shape
        before, after = self.reach
        offset = self.problem.first_query_position * (-1 if self.transposed else 1)

        def steps(first_row: int) -> int:
            last_row = min(first_row + self.tile_rows, rows) - 1
            first, last = (row // self.rows_per_query + offset for row in (first_row, last_row))
            start = 0 if before is None else max(first - before, 0)
            stop = columns if after is None else min(last + after + 1, columns)
            return max(1, math.ceil(stop / self.tile_columns) - start // self.tile_columns)

        return tuple(steps(self.first_row(rank)) for rank in range(self.row_tiles))


class TileLoop(NamedTuple):
    """The tiles of columns that a block visits, one in each step.

    The first `masked_steps` steps need the mask, and the rest do not.
    """

    steps: jax.Array
    masked_steps: jax.Array
    tile_at: Callable[[jax.Array | int], jax.Array]  # Gives a step's tile of columns.

    def split(self, index: jax.Array, parts: int) -> TileLoop:
        """Returns one of `parts` runs of these steps, which are as equal in length as can be."""
        start, stop = (divide(self.steps * (index + i), parts)[0] for i in (0, 1))
        masked_steps = clip(self.masked_steps - start, 0, stop - start)
        return TileLoop(stop - start, masked_steps, lambda step: self.tile_at(step + start))

    def tile_after(self, step: jax.Array | int) -> jax.Array:
        """Returns the next step's tile. On the last step, it returns the current tile.

        A tile from a list is a load from global memory. Asking a step early hides its latency.
        """
        return self.tile_at(jnp.minimum(step + 1, self.steps - 1))

    def for_each(self, body: Callable[[jax.Array, jax.Array], None]) -> None:
        """Calls `body(step, tile)` for each step."""

        def one_step(step: jax.Array, tile: jax.Array) -> jax.Array:
            following = self.tile_after(step)
            body(step, tile)
            return following

        # This is the first step's tile, but is also safe to ask for if there is no step.
        first = self.tile_after(-1)
        lax.fori_loop(jnp.int32(0), self.steps, one_step, first)

    def run[T](self, tiling: Tiling, body: Callable[[bool, jax.Array, T], T], carry: T) -> T:
        """Runs `body(masked, step, carry)` in two loops: the masked steps, and then the rest."""
        start = jnp.int32(0)
        if tiling.needs_mask:
            carry = lax.fori_loop(start, self.masked_steps, functools.partial(body, True), carry)
            start = self.masked_steps
        return lax.fori_loop(start, self.steps, functools.partial(body, False), carry)


@dataclasses.dataclass(frozen=True)
class Mask:
    """Everything that hides scores of one head, inside a kernel."""

    band: Band
    tables: MaskTables[Ref]
    batch: jax.Array
    head: jax.Array

    @classmethod
    def of(cls, tiling: Tiling, tables: MaskTables[Ref], batch: jax.Array, head: jax.Array) -> Mask:
        limits = jax.tree.map(
            lambda gmem: gmem[_broadcast_index(gmem, batch)],
            (tables.key_lengths, tables.query_lengths, tables.window),
        )
        return cls(Band.of(tiling, *limits), tables, batch, head)

    def with_band(self, **changes: Any) -> Mask:
        return dataclasses.replace(self, band=dataclasses.replace(self.band, **changes))

    def tile_loop(self, first_row: jax.Array, last_tile_first: bool = False) -> TileLoop:
        """Returns the tiles of columns that the tile of rows from `first_row` on must visit.

        A tile in which the columns end comes first. Under a window narrower than a tile, that holds
        only with `last_tile_first`.
        """
        lists = self.tables.tile_lists
        if lists is None:
            return self.band.tile_loop(first_row, last_tile_first)
        row_tile = divide(first_row, self.band.tiling.tile_rows)[0]
        list_head = divide(self.head, self.band.tiling.heads_per_list)[0]
        own = *_broadcast_index(lists, self.batch, list_head), row_tile
        return TileLoop(lists[*own, 0], lists[*own, 1], lambda step: lists[*own, 2 + step])

    def skipped_tile(self, first_row: jax.Array, step: jax.Array) -> jax.Array:
        """Continues `tile_loop` past its last step, through the tiles that it leaves out."""
        if self.tables.tile_lists is not None:
            return self.tile_loop(first_row).tile_at(step)
        return divide(self.band.bounds(first_row).begin + step, self.band.tiling.column_tiles)[1]

    def apply(
        self,
        scores: jax.Array,
        first_row: jax.Array,
        tile: jax.Array,
        words: Sequence[jax.Array] | None = None,
    ) -> jax.Array:
        """Sets the hidden scores to -inf. They start at `first_row`, in this tile of columns.

        A kernel that has called `load_words` earlier, to hide its latency, passes the `words`.
        """
        first_row = registers.prevent_hoisting(first_row, tile)
        first_column = tile * self.band.tiling.tile_columns
        if words := words or self.load_words(len(scores), first_row, tile):
            scores = self._apply_words_and_band(scores, words, first_row, first_column)
        else:
            scores = self.band.apply(scores, first_row, first_column)
        return self._apply_segments(scores, first_row, first_column)

    def load_words(self, rows: int, first_row: jax.Array, tile: jax.Array) -> list[jax.Array]:
        """Loads a dense mask's bits for one tile. Without such a mask, the list is empty."""
        if self.tables.dense_bits is None:
            return []
        gmem = broadcast_at(self.tables.dense_bits, self.batch, self.head)
        count = self.band.tiling.tile_columns // self.band.tiling.columns_per_word
        indices = [_broadcast_index(gmem, tile * count + i)[0] for i in range(count)]
        if gmem.shape[1] == 1:  # All rows have the same bits, so each word is a scalar.
            return [gmem[index, 0] for index in indices]
        strip = rows, STRIP_COLUMNS
        return [registers.load_broadcast(0, gmem.at[index], first_row, strip) for index in indices]

    def _apply_segments(
        self, scores: jax.Array, first_row: jax.Array, first_column: jax.Array
    ) -> jax.Array:
        if self.tables.segment_ids is None:
            return scores
        strip = len(scores), STRIP_COLUMNS
        row_gmem, column_gmem = (broadcast_at(ids, self.batch) for ids in self.tables.segment_ids)
        row_ids = registers.load_broadcast(0, row_gmem, first_row, strip)

        def same_segment(start: int) -> jax.Array:
            return row_ids == registers.load_broadcast(1, column_gmem, first_column + start, strip)

        return _keep_where(same_segment, scores)

    def _apply_words_and_band(
        self,
        scores: jax.Array,
        words: Sequence[jax.Array],
        first_row: jax.Array,
        first_column: jax.Array,
    ) -> jax.Array:
        """The band clears bits of the dense mask's words, so each score is tested only once."""
        strip, width = (len(scores), STRIP_COLUMNS), self.band.tiling.columns_per_word
        row = first_row + registers.iota(strip, 0)
        # Each thread shifts by its own column in a strip, so the bit to test is a constant.
        visible = [
            (word & self.band.bits(row, first_column + i * width)) >> registers.iota(strip, 1)
            for i, word in enumerate(words)
        ]

        def bit_is_set(start: int) -> jax.Array:
            word, bit = divmod(start, width)
            return (visible[word] & (1 << bit)) != 0

        return _keep_where(bit_is_set, scores)

    def real_queries(self, first_row: jax.Array) -> jax.Array | None:
        """Counts the queries from `first_row` on that are not padding. None means all of them."""
        return self.band.rows - first_row if self.band.tiling.problem.padded_queries else None

    def zero_padded_keys(self, grad: jax.Array, first_key: jax.Array) -> jax.Array:
        """Zeroes the rows of dK or dV that belong to keys past the sequence's length."""
        if self.tables.key_lengths is None:
            return grad
        is_real = registers.iota((len(grad), STRIP_COLUMNS), 0) < self.band.rows - first_key
        return registers.map_strips(lambda strip, _: jnp.where(is_real, strip, 0), grad)


class TileBounds(NamedTuple):
    """The tiles of columns that any of some rows sees, and those that all of them see whole."""

    begin: jax.Array
    unmasked_begin: jax.Array
    unmasked_end: jax.Array
    end: jax.Array


@dataclasses.dataclass(frozen=True)
class Band:
    """What `is_causal`, a window and sequence lengths leave: for each row, one run of columns.

    Attributes:
      rows: How many rows count. The kernels deal with the later ones when they store them.
      columns: How many columns count.
      offset: The column at the first row's own position.
      reach: As `Tiling.reach`, but with the values of a traced window.
      has_partial_tile: Whether `apply` must hide the columns from `columns` on.
    """

    tiling: Tiling
    rows: jax.Array
    columns: jax.Array
    offset: jax.Array
    reach: tuple[jax.Array | int | None, jax.Array | int | None]
    has_partial_tile: bool

    @classmethod
    def of(
        cls,
        tiling: Tiling,
        key_length: jax.Array | None,
        query_length: jax.Array | None,
        window: tuple[jax.Array, jax.Array] | None,
    ) -> Band:
        problem = tiling.problem
        keys, queries = (
            jnp.int32(full) if given is None else clip(given, 0, full)
            for given, full in ((key_length, problem.keys), (query_length, problem.queries))
        )
        offset = keys - problem.queries if problem.cached else jnp.int32(0)
        rows, columns = tiling.as_rows_and_columns(queries * tiling.rows_per_query, keys)
        offset = 0 - offset if tiling.transposed else offset
        if window is None:
            return cls(tiling, rows, columns, offset, tiling.reach, tiling.has_partial_tile)
        left, right = traced_reach(problem, window)
        reach = (right, left) if tiling.transposed else (left, right)
        return cls(tiling, rows, columns, offset, reach, tiling.has_partial_tile)

    def start(self, row: jax.Array) -> jax.Array:
        """Returns the first column that a row sees."""
        before, _ = self.reach
        return jnp.int32(0) if before is None else jnp.maximum(self._position(row) - before, 0)

    def stop(self, row: jax.Array) -> jax.Array:
        """Returns the column after the last that a row sees."""
        _, after = self.reach
        if after is None:
            return self.columns
        return jnp.maximum(jnp.minimum(self._position(row) + after + 1, self.columns), 0)

    def _position(self, row: jax.Array) -> jax.Array:
        return divide(row, self.tiling.rows_per_query)[0] + self.offset

    def bounds(self, first_row: jax.Array) -> TileBounds:
        size = self.tiling.tile_columns
        last_row = jnp.maximum(jnp.minimum(first_row + self.tiling.tile_rows, self.rows) - 1, 0)
        start, stop = self.start(first_row), self.stop(last_row)
        begin = divide(start, size)[0]
        any_visible = (first_row < self.rows) & (start < stop)
        end = jnp.where(any_visible, divide(stop + size - 1, size)[0], begin)
        unmasked_begin = clip(divide(self.start(last_row) + size - 1, size)[0], begin, end)
        unmasked_end = clip(divide(self.stop(first_row), size)[0], unmasked_begin, end)
        return TileBounds(begin, unmasked_begin, unmasked_end, end)

    def tile_loop(self, first_row: jax.Array, last_tile_first: bool) -> TileLoop:
        """Visits the masked tiles at the end, those at the start, and then the rest, backwards."""
        begin, unmasked_begin, unmasked_end, end = self.bounds(first_row)
        if last_tile_first:  # If the start's tiles reach the end, count them all as the end's.
            unmasked_begin, unmasked_end = (
                jnp.where(unmasked_begin == end, begin, x) for x in (unmasked_begin, unmasked_end)
            )
        masked_at_end = end - unmasked_end
        masked_at_start = unmasked_begin - begin

        def tile_at(step: jax.Array | int) -> jax.Array:
            if self.reach[0] is None:  # No tile at the start is masked.
                return end - 1 - step
            later_tile = jnp.where(
                step < masked_at_end + masked_at_start,
                begin + step - masked_at_end,
                end - 1 - step + masked_at_start,
            )
            return jnp.where(step < masked_at_end, end - 1 - step, later_tile)

        return TileLoop(end - begin, masked_at_end + masked_at_start, tile_at)

    def bits(self, row: jax.Array, first_column: jax.Array) -> jax.Array:
        """Returns a word with a bit set for each column from `first_column` on that a row sees."""

        def bits_before(column: jax.Array) -> jax.Array:
            count = column - first_column
            return jnp.where(count >= WORD_BITS, -1, (1 << clip(count, 0, WORD_BITS - 1)) - 1)

        before, after = self.reach
        bits = jnp.int32(-1)
        if after is not None or self.has_partial_tile:
            bits &= bits_before(self.stop(row))
        if before is not None:
            bits &= ~bits_before(self.start(row))
        return bits

    def apply(self, scores: jax.Array, first_row: jax.Array, first_column: jax.Array) -> jax.Array:
        """Sets the scores outside the band to -inf."""
        before, after = self.reach
        strip = len(scores), STRIP_COLUMNS
        row = first_row + registers.iota(strip, 0)
        column = first_column + registers.iota(strip, 1)  # In the tile's first strip.
        if after is not None or self.has_partial_tile:
            to_stop = self.stop(row) - column
            scores = _keep_where(lambda start: to_stop > start, scores)
        if before is not None:
            to_start = self._position(row) - before - column
            scores = _keep_where(lambda start: to_start <= start, scores)
        return scores


def traced_reach(
    problem: Problem, window: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Returns `Problem.reach` for a traced window, clipped so that no position can overflow."""
    left, right = window
    most_right = 0 if problem.causal else MOST_POSITIONS
    return clip(left, -MOST_POSITIONS, MOST_POSITIONS), clip(right, -MOST_POSITIONS, most_right)


def _keep_where(is_visible: Callable[[int], jax.Array], scores: jax.Array) -> jax.Array:
    """Sets the other scores to -inf. `is_visible` takes the first column of each strip."""
    return registers.map_strips(
        lambda strip, start: jnp.where(is_visible(start), strip, -jnp.inf), scores
    )


def clip(value: jax.Array, least: ArrayLike, most: ArrayLike) -> jax.Array:
    return jnp.minimum(jnp.maximum(value, least), most)


def broadcast_at(ref: Ref, *index: jax.Array) -> Ref:
    """Returns `ref.at[index]`, where an axis of size 1 serves every index."""
    return ref.at[_broadcast_index(ref, *index)]


def _broadcast_index(ref: Ref, *index: jax.Array) -> tuple[jax.Array | int, ...]:
    return tuple(at if size > 1 else 0 for at, size in zip(index, ref.shape, strict=False))


# XLA's pass before the launch.


class MaskTables[Array](NamedTuple):
    """What a kernel reads of the masks: arrays outside it, and refs inside.

    Attributes:
      key_lengths: (B,), as are `query_lengths` and each side of a traced `window`. Here and
        below, B and N may be 1.
      segment_ids: The ids of the rows and those of the columns, padded to whole tiles.
      dense_bits: A dense mask as bits, (B, N, words in a row, padded rows). If all rows or all
        columns are alike, that axis has size 1.
      tile_lists: (B, N, tiles of rows, 2 + tiles of columns). Each list holds a `TileLoop`: its
        steps, its masked steps, and the tile of each step. The skipped tiles follow those.
    """

    key_lengths: Array | None
    query_lengths: Array | None
    window: tuple[Array, Array] | None
    segment_ids: Sequence[Array] | None = None
    dense_bits: Array | None = None
    tile_lists: Array | None = None


class _Visibility(NamedTuple):
    """What one mask leaves of each tile, as (B, N, tiles of rows, tiles of columns) booleans."""

    partly: jax.Array  # False only if every score of the tile is hidden.
    wholly: jax.Array  # True only if none is.


def make_tables(tiling: Tiling, masks: Masks) -> MaskTables[jax.Array]:
    """Puts a call's masks in the form that a kernel with this tiling reads."""
    limits = masks.key_lengths, masks.query_lengths, masks.window
    if not tiling.problem.needs_tile_lists:
        return MaskTables(*limits)
    segment_ids = dense_bits = None
    visibilities = [_band_visibility(tiling, masks)]
    if masks.segments is not None:
        unpadded = tiling.as_rows_and_columns(*masks.segments)
        segment_ids = [
            jnp.pad(ids, [(0, 0), (0, size - ids.shape[1])], mode="edge")
            for ids, size in zip(unpadded, tiling.padded_shape, strict=True)
        ]
        visibilities.append(_segment_visibility(tiling, *segment_ids))
    if masks.dense is not None:
        dense_bits = _pack_bits(tiling, masks.dense)
        visibilities.append(_dense_visibility(tiling, dense_bits))
    tile_lists = _list_tiles(visibilities)
    return MaskTables(*limits, segment_ids, dense_bits, tile_lists)


def _list_tiles(visibilities: Sequence[_Visibility]) -> jax.Array:
    """Sorts the tiles of columns: the masked ones, then the unmasked, then those to skip.

    Each kind goes backwards, so a tile in which the columns end comes first, as in a `Band`.
    """
    partly, wholly = visibilities[0]
    for other in visibilities[1:]:
        partly, wholly = partly & other.partly, wholly & other.wholly
    kind = jnp.where(partly, wholly.astype(jnp.int32), 2)  # 0 is masked, and 1 is unmasked.
    tiles = kind.shape[3]
    from_last = tiles - 1 - lax.broadcasted_iota(jnp.int32, kind.shape, 3)
    order = tiles - 1 - lax.sort(kind * tiles + from_last, is_stable=False) % tiles
    steps = (kind < 2).sum(axis=3, keepdims=True, dtype=jnp.int32)
    masked_steps = (kind < 1).sum(axis=3, keepdims=True, dtype=jnp.int32)
    return jnp.concatenate([steps, masked_steps, order], axis=3)


def _band_visibility(tiling: Tiling, masks: Masks) -> _Visibility:
    limits = jax.tree.map(
        lambda x: x.reshape(-1, 1, 1, 1), (masks.key_lengths, masks.query_lengths, masks.window)
    )
    shape = 1, 1, tiling.row_tiles, tiling.column_tiles
    row_tile, column_tile = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (2, 3))
    bounds = Band.of(tiling, *limits).bounds(row_tile * tiling.tile_rows)
    return _Visibility(
        partly=(bounds.begin <= column_tile) & (column_tile < bounds.end),
        wholly=(bounds.unmasked_begin <= column_tile) & (column_tile < bounds.unmasked_end),
    )


def _segment_visibility(tiling: Tiling, row_ids: jax.Array, column_ids: jax.Array) -> _Visibility:
    """Compares the ranges of the ids in each tile of rows and in each tile of columns.

    This finds every hidden tile if the ids rise, also where a lower id pads the end. With other
    ids, it may keep a tile that could have been skipped.
    """
    rows = row_ids.reshape(-1, 1, tiling.row_tiles, 1, tiling.tile_rows)
    columns = column_ids.reshape(-1, 1, 1, tiling.column_tiles, tiling.tile_columns)

    def any_in_range(ids: jax.Array, others: jax.Array) -> jax.Array:
        least, most = others.min(axis=4, keepdims=True), others.max(axis=4, keepdims=True)
        return ((least <= ids) & (ids <= most)).any(axis=4)

    one_id = (rows.min(axis=4) == columns.max(axis=4)) & (rows.max(axis=4) == columns.min(axis=4))
    return _Visibility(any_in_range(rows, columns) & any_in_range(columns, rows), one_id)


def _pack_bits(tiling: Tiling, dense: jax.Array) -> jax.Array:
    dense = dense.mT if tiling.transposed else dense
    (rows, columns), word = tiling.padded_shape, tiling.columns_per_word
    if dense.shape[2] == 1:
        rows = 1
    if dense.shape[3] == 1:  # One word serves for all columns.
        dense, columns = dense.repeat(word, axis=3), word
    dense = pad_scores(dense, (rows, columns))
    bits = dense.reshape(*dense.shape[:3], -1, word).astype(jnp.int32)
    return (bits << lax.broadcasted_iota(jnp.int32, bits.shape, 4)).sum(axis=4, dtype=jnp.int32).mT


def _dense_visibility(tiling: Tiling, words: jax.Array) -> _Visibility:
    """An axis along which the words are shared keeps its size of 1."""
    batch, heads, words_in_row, rows = words.shape
    heads_per_list = min(heads, tiling.heads_per_list)
    tiles = words.reshape(
        *(batch, heads // heads_per_list, heads_per_list),
        *(min(words_in_row, tiling.column_tiles), -1),
        *(min(rows, tiling.row_tiles), min(rows, tiling.tile_rows)),
    )
    all_set = lax.population_count(tiles) == tiling.columns_per_word
    return _Visibility((tiles != 0).any(axis=(2, 4, 6)).mT, all_set.all(axis=(2, 4, 6)).mT)


def pad_scores(array: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Pads the last two axes of a (B, N, rows, columns) array with zeros, to this shape."""
    padding = [(0, size - now) for size, now in zip(shape, array.shape[2:], strict=True)]
    return jnp.pad(array, [(0, 0), (0, 0), *padding])
