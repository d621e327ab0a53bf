"""The one kernel behind every memory-bound op. It runs any `RowOp`, on every generation.

A block is one warpgroup of 128 threads. There is no TMA, no pipeline and no warp specialisation:
threads load straight into registers, 16 bytes at a time where alignment allows, and the other
blocks on the SM hide the latency. A row is cut into segments, each of which fits in a block's
registers. The length of a row decides among three schedules.

1. The row is one segment. A block loads it, reduces it to statistics, maps it and stores it. If the
   row is short, at most a warp shares it, so a block takes several rows at once and needs no
   barrier.
2. The row is resident. A block copies its segments to shared memory, and reads them from there for
   each reduction and for the output. If the row is too long for that, the blocks of a cluster each
   hold a share. For each reduction they then publish their own total, wait at a cluster barrier,
   and read each other's.
3. The row is streamed. Each segment gets a block of its own. One launch writes the segments'
   statistics, XLA merges those, and a second launch reads the row again to map it. If there are
   many rows, a block of the first launch takes the same segment of several.

Some ops also reduce down the columns. A block then loops over many rows, keeps a partial total for
each column, and writes one row of those for XLA to reduce. The totals stay in registers, unless the
rows are resident or a cluster first adds up its blocks' totals. Then they are in shared memory.

Pallas code is written for the whole warpgroup: an array is spread over the threads' registers as
its layout says, and a ref is memory. Pallas puts a block barrier around each store, which orders
the store after any load that it overlaps. Only the barriers between blocks are written out here.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref, RegisterLayout, store_with_conflicts
from pallas_kernels.hardware import Arch
from pallas_kernels.launch import CLUSTER, GRID, launch
from pallas_kernels.reduction.geometry import THREADS, VECTOR_BYTES, Geometry, Run, Window
from pallas_kernels.reduction.ops import (
    COMBINE,
    IDENTITY,
    REDUCE,
    Inputs,
    Kind,
    Outputs,
    RowOp,
    Stats,
    Values,
)

type Arrays = list[list[jax.Array]]  # Indexed by view, and then by matrix or by column term.
type WarpgroupSum = Callable[[jax.Array, RegisterLayout], jax.Array]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def execute(
    geometry: Geometry,
    run_op: Callable[..., Outputs[jax.Array]],
    stat_dtypes: tuple[str, ...],
    in_place: bool,
    inputs: Inputs[jax.Array],
) -> Outputs[jax.Array]:
    """Runs the geometry's op, in one launch or, if its rows are streamed, in two.

    Args:
      geometry: The plan.
      run_op: Runs another problem, under a config of its own.
      stat_dtypes: A type for each of the first statistics. The others are not returned.
      in_place: Write the output over the first matrix.
      inputs: The arrays.
    """
    if geometry.blocks_per_row > 1 and not geometry.card.arch.distributed_smem:
        # The interpreter is checking a card's config, and cannot share a row among blocks.
        geometry = dataclasses.replace(geometry, cluster=1)
    op, rows = geometry.problem.op, geometry.problem.rows

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, geometry.rows - rows), (0, 0)][: x.ndim], mode="edge")

    if geometry.rows > rows:
        inputs = Inputs([*map(pad, inputs.matrices)], inputs.vectors, [*map(pad, inputs.per_row)])
    if geometry.parts == 1 or not op.summarize:
        outputs = _launch(op, geometry, inputs, stat_dtypes, in_place)
        stats = [stat[0] for stat in outputs.stats]
    else:
        stats, outputs = _statistics_by_segment(geometry, run_op, inputs), Outputs()
        if op.emit:
            second_half = dataclasses.replace(op, summarize=None, finalize=None)
            with_stats = inputs._replace(per_row=[*stats, *inputs.per_row])
            outputs = _launch(second_half, geometry, with_stats, ())
    columns = zip(op.column_reductions, outputs.columns, strict=True)
    return Outputs(
        [matrix[:rows] for matrix in outputs.matrices],
        [stat[:rows].astype(dtype) for stat, dtype in zip(stats, stat_dtypes, strict=False)],
        [REDUCE[kind](partials, axis=0) for kind, partials in columns],
    )


def _statistics_by_segment(
    geometry: Geometry, run_op: Callable[..., Outputs[jax.Array]], inputs: Inputs[jax.Array]
) -> list[jax.Array]:
    """Launches a block for each segment, and merges their statistics into each row's."""
    op = geometry.problem.op
    assert op.merge
    first_half = dataclasses.replace(
        op, finalize=None, emit=None, writes_matrix=False, column_reductions=()
    )
    # This half keeps no column totals, so it has a geometry of its own.
    problem = dataclasses.replace(geometry.problem, op=first_half)
    own_geometry = dataclasses.replace(geometry, problem=problem)
    partials = _launch(first_half, own_geometry, inputs, ["float32"] * op.statistics).stats
    if op.merges_itself and geometry.rows == 1 and geometry.segments >= THREADS:
        # Running this kernel again gives a full reduction one fixed order throughout.
        stats = run_op(op, Inputs([partials[0].T]), ["float32"]).stats
    else:
        lengths = np.full((geometry.segments, 1), geometry.segment, np.float32)
        lengths[-1] = geometry.last_length
        stats = op.merge(lengths, *partials)
    if op.finalize:
        stats = op.finalize(geometry.problem.width, *stats, *inputs.per_row)
    return list(stats)


def _launch(
    op: RowOp,
    geometry: Geometry,
    inputs: Inputs[jax.Array],
    stat_dtypes: Sequence[str],
    in_place: bool = False,
) -> Outputs[jax.Array]:
    """Launches `op`, which is the geometry's own op or one half of it.

    Returns statistics of shape (parts, rows), and partial column totals of shape (groups, width).
    """
    rows, width, groups = geometry.rows, geometry.problem.width, geometry.groups

    def matrix_shape(rows: int) -> tuple[int, ...]:
        return (rows * width,) if geometry.windowed else (rows, width)

    inputs = inputs._replace(matrices=[x.reshape(matrix_shape(rows)) for x in inputs.matrices])
    matrix_type = jax.ShapeDtypeStruct(matrix_shape(rows), geometry.problem.dtype)
    partials_shape = matrix_shape(groups)
    if geometry.sums_in_smem:
        partials_shape = (groups * geometry.partials_stride,)
    output_types = Outputs(
        matrices=[matrix_type] if op.writes_matrix and not in_place else [],
        stats=[jax.ShapeDtypeStruct((geometry.parts * rows,), dtype) for dtype in stat_dtypes],
        columns=[jax.ShapeDtypeStruct(partials_shape, "float32") for _ in op.column_reductions],
    )
    operands, input_tree = jax.tree.flatten(inputs)
    out_type, output_tree = jax.tree.flatten((output_types, _global_sums_types(geometry)))

    def body(*refs: Ref) -> None:
        input_refs = jax.tree.unflatten(input_tree, refs[: len(operands)])
        output_refs, global_sums = jax.tree.unflatten(output_tree, refs[len(operands) :])
        if in_place:
            output_refs = output_refs._replace(matrices=input_refs.matrices[:1])
        run_block = functools.partial(_run_block, op, geometry, input_refs, output_refs)
        if geometry.sums_in_smem:
            _with_column_sums(geometry, output_refs.columns, global_sums, run_block)
        else:
            run_block(None)

    run = functools.partial(
        launch,
        body,
        card=geometry.card,
        name=f"pallas_{op.name}",
        out_type=out_type,
        clusters=groups * geometry.parts,
        cluster=geometry.blocks_per_group * geometry.blocks_per_row,
        approx_math=op.approximate,
        reduction_scratch_bytes=geometry.scratch_bytes,
    )

    def overwrite(first_matrix: Ref) -> None:
        run(first_matrix, *operands[1:])

    if in_place:
        return Outputs([pl.run_state(overwrite)(operands[0]).reshape(rows, width)])
    outputs, _ = jax.tree.unflatten(output_tree, run(*operands))
    return Outputs(
        matrices=[x.reshape(rows, width) for x in outputs.matrices],
        stats=[x.reshape(geometry.parts, rows) for x in outputs.stats],
        columns=[x.reshape(groups, geometry.partials_stride)[:, :width] for x in outputs.columns],
    )


def _run_block(
    op: RowOp,
    geometry: Geometry,
    inputs: Inputs[Ref],
    outputs: Outputs[Ref],
    sums: _ColumnSums | None,
) -> None:
    """The kernel's body. `sums` is given if the column sums pass through shared memory."""
    index, segments = _block_index(geometry), jnp.int32(geometry.segments)
    if geometry.resident:
        _run_resident(op, geometry, index, inputs, outputs, sums)
        return
    block = _SegmentBlock(
        op=op,
        geometry=geometry,
        inputs=inputs,
        outputs=outputs,
        first_tile=lax.div(index, segments),
        part=lax.rem(index, segments),
        sums=sums,
    )
    if geometry.segments == 1 or geometry.last_length == geometry.segment:
        block.run(geometry.last_length)
    else:  # Lengths are constants, so the last segment has code of its own.
        lax.cond(
            block.part == segments - 1,
            lambda: block.run(geometry.last_length),
            lambda: block.run(geometry.segment),
        )


def _block_index(geometry: Geometry) -> jax.Array:
    """Returns this block's index in the launch. Blocks that share a resident row have the same."""
    cluster = lax.axis_index(GRID)
    if geometry.blocks_per_group == 1:
        return cluster
    return cluster * geometry.blocks_per_group + lax.axis_index(CLUSTER)


# Schedules 1 and 3: a block holds its segment in registers.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SegmentBlock:
    """A block that takes segment number `part` of one tile of rows or, with column totals, of many.

    Attributes:
      sums: Where its column sums go, if they pass through shared memory.
      warpgroup_sum: Replaces Pallas's sum, in a kernel that has other warpgroups too.
    """

    op: RowOp
    geometry: Geometry
    inputs: Inputs[Ref]
    outputs: Outputs[Ref]
    first_tile: jax.Array
    part: jax.Array
    sums: _ColumnSums | None = None
    warpgroup_sum: WarpgroupSum | None = None

    def run(self, length: int) -> None:
        """Runs the op on this block's tiles, whose segments have `length` columns."""
        geometry, kinds = self.geometry, self.op.column_reductions
        whole_tiles, extra_rows = divmod(geometry.rows, geometry.tile_rows)
        # The partial totals have one row for each block, so `first_tile` is this block's row there.
        total_views = _views(geometry, self.first_tile, self._first_column(), length)
        totals = [[view.full(IDENTITY[kind]) for kind in kinds] for view in total_views]

        run_tile = functools.partial(self._run_tile, length)
        if geometry.blocks == whole_tiles and not extra_rows:
            totals = run_tile(0, totals)
        else:
            steps = lax.div(whole_tiles - 1 - self.first_tile, jnp.int32(geometry.blocks)) + 1
            if extra_rows:  # Their tile overlaps the last whole one, so the same block takes both.
                has_last_tile = self.first_tile == (whole_tiles - 1) % geometry.blocks
                steps += has_last_tile.astype(jnp.int32)
            totals = lax.fori_loop(0, steps, run_tile, totals)

        if self.sums and geometry.partials_stride > geometry.problem.width:
            self.sums.clear()  # The padding is added up and written out with the columns.
        for view, view_totals in zip(total_views, totals, strict=True):
            if self.sums:
                self.sums.set(view, view_totals)
                continue
            if view.tiled:
                view = dataclasses.replace(view, index=(self.first_tile, view.index[1]))
            for ref, kind, total in zip(self.outputs.columns, kinds, view_totals, strict=True):
                view.store_columns(ref, kind, total, geometry.card.arch)

    def _run_tile(self, length: int, step: jax.Array | int, totals: Arrays) -> Arrays:
        """Loads, reduces, maps and stores one tile of rows. Returns the new column totals."""
        op, geometry, inputs, outputs = self.op, self.geometry, self.inputs, self.outputs
        whole_tiles, extra_rows = divmod(geometry.rows, geometry.tile_rows)
        row = first_new_row = (self.first_tile + step * geometry.blocks) * geometry.tile_rows
        if extra_rows:  # The last tile moves up to end at the last row, and so repeats some rows.
            first_new_row = lax.min(row, whole_tiles * geometry.tile_rows)
            row = lax.min(row, geometry.rows - geometry.tile_rows)
        views = _views(geometry, row, self._first_column(), length)
        loaded = [view.values([*map(view.load, inputs.matrices)], inputs.vectors) for view in views]
        per_row = [views[0].load_per_row(ref, row) for ref in inputs.per_row]

        load_at = functools.partial(self._load_at, row, length) if geometry.windowed else None
        arch = geometry.card.arch
        segment = _LoadedSegment(arch, views, loaded, length, self.warpgroup_sum, load_at)
        stats = op.summarize(segment, *per_row) if op.summarize else ()
        if op.finalize:
            stats = op.finalize(length, *stats, *per_row)
        for ref, stat in zip(outputs.stats, stats, strict=False):
            views[0].store_per_row(ref, self.part * geometry.rows + row, stat)
        if not op.emit:
            return totals

        def without_repeats(view: _View, kind: Kind, term: jax.Array) -> jax.Array:
            """Keeps the rows that are repeated or are padding out of the column totals."""
            if not extra_rows and geometry.rows == geometry.problem.rows:
                return term
            rows = row + view.iota(0)
            is_new = (rows >= first_new_row) & (rows < geometry.problem.rows)
            return jnp.where(is_new, term, IDENTITY[kind])

        new_totals = []
        for view, values, view_totals in zip(views, loaded, totals, strict=True):
            terms = list(op.emit(values, *map(view.broadcast, (*stats, *per_row))))
            for ref in outputs.matrices:
                view.store(ref, terms.pop(0))
            columns = zip(op.column_reductions, view_totals, terms, strict=True)
            new_totals.append(
                [COMBINE[kind](x, without_repeats(view, kind, term)) for kind, x, term in columns]
            )
        return new_totals

    def _load_at(self, row: jax.Array, length: int, column: jax.Array) -> jax.Array:
        """Loads one value of the first matrix, or gives 0 if it lies outside this segment."""
        first = self._first_column()
        nearest = lax.clamp(first, column, first + (length - 1))
        value = self.inputs.matrices[0][row * self.geometry.problem.width + nearest]
        return jnp.where(nearest == column, value.astype("float32"), 0.0)

    def _first_column(self) -> jax.Array:
        return self.part * self.geometry.segment


@dataclasses.dataclass(frozen=True)
class _LoadedSegment:
    """A `Segment` that is in registers, as one `Values` for each of its views.

    Attributes:
      load_at: Does the work of `at` with one load, which is given if the segment has only one row.
    """

    arch: Arch
    views: Sequence[_View]
    values: Sequence[Values]
    length: int
    warpgroup_sum: WarpgroupSum | None = None
    load_at: Callable[[jax.Array], jax.Array] | None = None

    def at(self, column: jax.Array) -> jax.Array:
        return self.load_at(column) if self.load_at else self.reduce("sum", _only_at, column)

    def reduce(self, kind: Kind, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array:
        terms = []
        for view, values in zip(self.views, self.values, strict=True):
            term = fn(values, *map(view.broadcast, stats))
            if view.is_counted:
                term = jnp.where(view.is_counted(values.column), term, IDENTITY[kind])
            terms.append(term)

        term, layout = terms[0], self.views[0].layout
        if len(terms) > 1:  # A reduction across warps takes barriers, so the views share one.
            layouts = [view.layout for view in self.views]
            term = mosaic.reduce_in_threads(self.arch, kind, terms, layouts)
            layout = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
        if self.warpgroup_sum and kind == "sum":
            return self.warpgroup_sum(term, layout)
        return REDUCE[kind](term, axis=-1)


def _only_at(values: Values, column: jax.Array) -> jax.Array:
    return jnp.where(values.column == column, values.matrices[0], 0.0)


# Schedule 2: a block or a cluster holds its row in shared memory.


def _run_resident(
    op: RowOp,
    geometry: Geometry,
    first_row: jax.Array,
    inputs: Inputs[Ref],
    outputs: Outputs[Ref],
    sums: _ColumnSums | None,
) -> None:
    """Allocates shared memory, and runs the op on one row or, with column sums, on many."""

    def run(buffers: list[list[list[Ref]]], exchange_refs: _ExchangeRefs | None) -> None:
        exchange = _RowExchange(geometry, exchange_refs) if exchange_refs else None
        row = _ResidentRow(geometry, first_row, inputs, buffers, exchange)
        if sums:
            _run_many_resident_rows(op, row, outputs, sums)
        else:
            _run_one_resident_row(op, row, outputs)
        if exchange:
            exchange.close()

    # Each window has its own buffer, so that every access is aligned wherever the row starts.
    def buffer_types(run: Run, window: Window) -> list[object]:
        shape = (min(run.segments, geometry.segments_per_block), window.size)
        return [plgpu.SMEM(shape, matrix.dtype) for matrix in inputs.matrices]

    pl.run_scoped(
        run,
        [[buffer_types(x, window) for window in geometry.windows(x.length)] for x in geometry.runs],
        _ExchangeRefs.types(geometry) if geometry.blocks_per_row > 1 else None,
    )


def _run_one_resident_row(op: RowOp, row: _ResidentRow, outputs: Outputs[Ref]) -> None:
    assert op.summarize and op.emit
    row.for_each_segment(lambda segment, _: row.save(segment, row.load(segment)), None)
    emit, per_row = op.emit, row.per_row()
    stats = op.summarize(row, *per_row)
    if op.finalize:
        stats = op.finalize(row.length, *stats, *per_row)

    @pl.when(row.exchange.rank == 0 if row.exchange else True)
    def store_statistics() -> None:
        for ref, stat in zip(outputs.stats, stats, strict=False):
            ref[row.index] = stat.astype(ref.dtype)

    def store(segment: _LoadedSegment, _: None) -> None:
        for view, values in zip(segment.views, segment.values, strict=True):
            view.store(outputs.matrices[0], *emit(values, *stats, *per_row))

    row.fold(store, None)


def _run_many_resident_rows(
    op: RowOp, first: _ResidentRow, outputs: Outputs[Ref], sums: _ColumnSums
) -> None:
    """Runs a norm's gradient on all of a block's rows.

    An SM has room for too few such blocks to hide each other's loads. So a block loads each segment
    of its next row while it maps that segment of the current row, whose buffer it then reuses.
    """
    assert op.summarize and op.emit and not op.finalize
    geometry, summarize, emit = first.geometry, op.summarize, op.emit

    def row_at(step: jax.Array) -> _ResidentRow:
        return dataclasses.replace(first, index=first.index + step * geometry.blocks)

    def sweep(current: _ResidentRow | None, stats: Stats, upcoming: _ResidentRow | None) -> Stats:
        """Maps the current row under `stats`, and returns `emit`'s arguments for the upcoming."""
        per_row = upcoming.per_row() if upcoming else ()

        def one_segment(segment: _StoredSegment, means: Stats) -> Stats:
            # The vectors come from a cache, so they must not queue behind the upcoming row.
            vectors = first.load_vectors(segment)
            loaded = upcoming.load(segment) if upcoming else []
            if current and upcoming:  # Otherwise ptxas would move those loads after the work below.
                mosaic.warpgroup_barrier(geometry.card.arch)
            if current:
                views = current.views(segment)
                values = _with_matrices(vectors, current.reload(segment))
                emitted = [emit(view_values, *stats) for view_values in values]
                for view, (out, *_) in zip(views, emitted, strict=True):
                    view.store(outputs.matrices[0], out)
                sums.add(views, [terms for _, *terms in emitted])
            if not upcoming:
                return means
            upcoming.save(segment, loaded)
            # If this used `loaded`, ptxas would start on it at once, and wait for the loads there.
            values = _with_matrices(vectors, upcoming.reload(segment))
            # Given the whole row's length, `summarize` returns this segment's share of each mean.
            share = _LoadedSegment(
                geometry.card.arch, upcoming.views(segment), values, first.length
            )
            return tuple(map(jnp.add, means, summarize(share, *per_row)))

        return *first.for_each_segment(one_segment, (jnp.float32(0),) * op.statistics), *per_row

    sums.clear()
    last = lax.div(geometry.rows - 1 - first.index, jnp.int32(geometry.blocks))
    stats = sweep(None, (), first)
    stats = lax.fori_loop(0, last, lambda i, stats: sweep(row_at(i), stats, row_at(i + 1)), stats)
    sweep(row_at(last), stats, None)


class _StoredSegment(NamedTuple):
    """Where one segment of a resident row lies, in its row and in shared memory."""

    first_column: jax.Array
    length: int
    buffers: list[list[Ref]]  # Indexed by window, and then by matrix.
    slot: jax.Array  # The segment's index in each of those buffers.


@dataclasses.dataclass(frozen=True)
class _ResidentRow:
    """A `Segment` that is a whole row, which this block holds in shared memory.

    Attributes:
      index: The row's index in the matrix.
      buffers: Indexed by run, then by window, and then by matrix.
      exchange: Given if the block holds only a share of the row's segments.
    """

    geometry: Geometry
    index: jax.Array
    inputs: Inputs[Ref]
    buffers: list[list[list[Ref]]]
    exchange: _RowExchange | None

    @property
    def length(self) -> int:
        return self.geometry.problem.width

    def reduce(self, kind: Kind, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array:
        own_total = self.fold(
            lambda segment, total: COMBINE[kind](total, segment.reduce(kind, fn, *stats)),
            jnp.float32(IDENTITY[kind]),
        )
        return self.exchange.combine(kind, own_total) if self.exchange else own_total

    def at(self, column: jax.Array) -> jax.Array:
        return self.reduce("sum", _only_at, column)

    def fold[T](self, body: Callable[[_LoadedSegment, T], T], carry: T) -> T:
        """Reloads each of the block's segments in turn, and runs `carry = body(segment, carry)`."""

        def reloaded(segment: _StoredSegment, carry: T) -> T:
            values = _with_matrices(self.load_vectors(segment), self.reload(segment))
            arch, views = self.geometry.card.arch, self.views(segment)
            return body(_LoadedSegment(arch, views, values, segment.length), carry)

        return self.for_each_segment(reloaded, carry)

    def for_each_segment[T](self, body: Callable[[_StoredSegment, T], T], carry: T) -> T:
        """Runs `carry = body(segment, carry)` for each segment that this block holds."""
        geometry = self.geometry

        def loop(run: Run, buffers: list[list[Ref]], carry: T) -> T:
            first: jax.Array | int = run.first
            count: jax.Array | int = run.segments
            if self.exchange:  # Intersect the run with this block's share.
                own_first = self.exchange.rank * geometry.segments_per_block
                first = jnp.maximum(own_first, run.first)
                end = jnp.minimum(own_first + geometry.segments_per_block, run.first + run.segments)
                count = jnp.maximum(end - first, 0)

            def step(slot: jax.Array, carry: T) -> T:
                first_column = (first + slot) * geometry.segment
                return body(_StoredSegment(first_column, run.length, buffers, slot), carry)

            return lax.fori_loop(0, count, step, carry)

        for run, buffers in zip(geometry.runs, self.buffers, strict=True):
            carry = loop(run, buffers, carry)
        return carry

    def views(self, segment: _StoredSegment) -> list[_View]:
        return _views(self.geometry, self.index, segment.first_column, segment.length)

    def per_row(self) -> Stats:
        return tuple(ref[self.index] for ref in self.inputs.per_row)

    def load_vectors(self, segment: _StoredSegment) -> list[Values]:
        """Loads `Values` without their matrices. They are the same for all of a block's rows."""
        return [view.values([], self.inputs.vectors) for view in self.views(segment)]

    def load(self, segment: _StoredSegment) -> Arrays:
        """Loads a segment from global memory.

        A store waits at a barrier, so all loads come before `save`, and are in flight together.
        """
        return [[*map(view.load, self.inputs.matrices)] for view in self.views(segment)]

    def save(self, segment: _StoredSegment, loaded: Arrays) -> None:
        """Stores a segment in shared memory."""
        for view, refs, arrays in zip(self._slots(segment), segment.buffers, loaded, strict=True):
            for ref, array in zip(refs, arrays, strict=True):
                view.store(ref, array)

    def reload(self, segment: _StoredSegment) -> Arrays:
        """Loads a segment from shared memory."""
        windows = zip(self._slots(segment), segment.buffers, strict=True)
        return [[*map(view.load, refs)] for view, refs in windows]

    def _slots(self, segment: _StoredSegment) -> list[_View]:
        """Returns the segment's views, but into its buffers and not into the matrices."""
        return [dataclasses.replace(view, index=(segment.slot,)) for view in self.views(segment)]


def _with_matrices(vectors: list[Values], loaded: Arrays) -> list[Values]:
    return [
        values._replace(matrices=[array.astype("float32") for array in arrays])
        for values, arrays in zip(vectors, loaded, strict=True)
    ]


# Clusters: blocks that read each other's shared memory.


def cluster_barrier(arch: Arch, barrier: Ref) -> None:
    """Waits for every block of the cluster, and makes their writes to shared memory visible.

    Mosaic's cluster barriers order memory only within a block, so this adds fences. Unlike a full
    fence, these two do not wait for the block's stores to global memory.
    """
    mosaic.warpgroup_barrier(arch)  # One warp arrives for all four.
    mosaic.fence(arch, "fence.release.sync_restrict::shared::cta.cluster;")
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
    mosaic.fence(arch, "fence.acquire.sync_restrict::shared::cluster.cluster;")


def _in_block(buffer: Ref, rank: jax.Array) -> Ref:
    """Returns the same buffer in the shared memory of another block of the cluster."""
    return mosaic.as_ref(plgpu.cluster_ref(buffer, {CLUSTER: rank}))


class _ExchangeRefs(NamedTuple):
    """Each reduction has its own slot and barrier, since one block may run ahead of another."""

    slots: Ref
    barriers: Ref  # The last one is for `close`.

    @classmethod
    def types(cls, geometry: Geometry) -> _ExchangeRefs:
        count = geometry.problem.op.statistics
        slots = plgpu.SMEM((count,), jnp.float32)
        barriers = plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_barriers=count + 1)
        return cls(mosaic.as_ref(slots), mosaic.as_ref(barriers))


class _RowExchange:
    """Combines the totals of the blocks that share a row, in the order of their ranks."""

    def __init__(self, geometry: Geometry, refs: _ExchangeRefs) -> None:
        self._geometry, self._refs = geometry, refs
        self._unused = iter(range(geometry.problem.op.statistics + 1))
        self.rank = lax.axis_index(CLUSTER)

    def combine(self, kind: Kind, own_total: jax.Array) -> jax.Array:
        index = next(self._unused)
        self._refs.slots[index] = own_total
        cluster_barrier(self._geometry.card.arch, self._refs.barriers.at[index])
        ranks = map(jnp.int32, range(self._geometry.blocks_per_row))
        totals = [_in_block(self._refs.slots, rank)[index] for rank in ranks]
        return functools.reduce(COMBINE[kind], totals)

    def close(self) -> None:
        """Waits for the other blocks, since this one's shared memory is gone once it exits."""
        cluster_barrier(self._geometry.card.arch, self._refs.barriers.at[next(self._unused)])


# Column sums in shared memory. A group is the blocks of a cluster, which add up their sums.


def _with_column_sums(
    geometry: Geometry,
    partials: Sequence[Ref],
    global_sums: Sequence[Ref],
    fill: Callable[[_ColumnSums], None],
) -> None:
    """Lets `fill` compute this block's sums, and writes its group's as one row of `partials`."""

    def run(buffers: Sequence[Ref], filled: Ref | None, read: Ref | None) -> None:
        sums = _ColumnSums(geometry, _block_index(geometry), buffers)
        fill(sums)
        if filled is not None:
            cluster_barrier(geometry.card.arch, filled)
        sums.write(partials)
        if read is not None:  # A block's shared memory is gone once it exits, so none leaves early.
            cluster_barrier(geometry.card.arch, read)

    clustered = geometry.blocks_per_group > 1
    barrier = plgpu.ClusterBarrier(collective_axes=(CLUSTER,)) if clustered else None
    if global_sums:
        pl.run_scoped(functools.partial(run, global_sums), barrier, barrier)
    else:
        buffers = [plgpu.SMEM((geometry.sums_length,), jnp.float32) for _ in partials]
        pl.run_scoped(run, buffers, barrier, barrier)


def _sums_are_global(geometry: Geometry) -> bool:
    """JAX's interpreter cannot read another block's shared memory, so it uses global memory."""
    return geometry.blocks_per_group > 1 and not geometry.card.arch.distributed_smem


def _global_sums_types(geometry: Geometry) -> list[jax.ShapeDtypeStruct]:
    """Returns the extra outputs that take the place of shared memory in the interpreter."""
    if not _sums_are_global(geometry):
        return []
    sums = jax.ShapeDtypeStruct((geometry.blocks, geometry.sums_length), "float32")
    return [sums] * len(geometry.problem.op.column_reductions)


@dataclasses.dataclass(frozen=True)
class _ColumnSums:
    """One block's column sums, in one buffer for each of the op's column terms."""

    geometry: Geometry
    block: jax.Array
    buffers: Sequence[Ref]

    def clear(self) -> None:
        def clear_chunk(chunk: jax.Array, _: None) -> None:
            view = self._chunk(chunk, self._margin(self.block))
            for ref in self._own_buffers():
                view.store(ref, view.full(0.0))

        lax.fori_loop(0, self.geometry.partials_stride // self._chunk_size, clear_chunk, None)

    def set(self, view: _View, totals: Sequence[jax.Array]) -> None:
        """Stores totals that the block has kept in registers."""
        for ref, total in zip(self._own_buffers(), totals, strict=True):
            self._in_buffer(view).store_columns(ref, "sum", total, self.geometry.card.arch)

    def add(self, views: Sequence[_View], terms: Arrays) -> None:
        """Adds one segment's terms. Views may overlap, so all are loaded before any is stored."""
        views = [*map(self._in_buffer, views)]
        for ref, *addends in zip(self._own_buffers(), *terms, strict=True):
            totals = [view.load(ref) + x for view, x in zip(views, addends, strict=True)]
            for view, total in zip(views, totals, strict=True):
                view.store(ref, total)

    def write(self, partials: Sequence[Ref]) -> None:
        """Writes the group's sums. Its blocks take turns over the chunks of columns.

        Each chunk is added up in the order of the blocks' ranks, so the result is reproducible.
        """
        group_size = jnp.int32(self.geometry.blocks_per_group)
        stride = self.geometry.partials_stride
        group, own_rank = lax.div(self.block, group_size), lax.rem(self.block, group_size)
        blocks = [group * group_size + rank for rank in range(self.geometry.blocks_per_group)]

        def write_chunk(step: jax.Array, _: None) -> None:
            chunk = own_rank + step * group_size
            views = [self._chunk(chunk, self._margin(block)) for block in blocks]
            loaded = [
                [view.load(self._of_block(ref, blocks[i], rank=i)) for i, view in enumerate(views)]
                for ref in self.buffers
            ]
            for ref, addends in zip(partials, loaded, strict=True):
                self._chunk(chunk, group * stride).store(ref, functools.reduce(jnp.add, addends))

        chunks = stride // self._chunk_size
        lax.fori_loop(0, lax.div(chunks - own_rank + group_size - 1, group_size), write_chunk, None)

    def _own_buffers(self) -> Sequence[Ref]:
        if _sums_are_global(self.geometry):
            return [buffer.at[self.block] for buffer in self.buffers]
        return self.buffers

    def _of_block(self, buffer: Ref, block: jax.Array, rank: int) -> Ref:
        if self.geometry.blocks_per_group == 1:
            return buffer
        if _sums_are_global(self.geometry):
            return buffer.at[block]
        return _in_block(buffer, jnp.int32(rank))

    def _margin(self, block: jax.Array) -> jax.Array | int:
        """Returns where column 0 lies in a block's buffers.

        It is as far past a boundary as the block's rows start, so the same windows are aligned.
        """
        width, vector = self.geometry.problem.width, self.geometry.vector
        return (block * width) & (vector - 1) if self.geometry.misaligned else 0

    def _in_buffer(self, view: _View) -> _View:
        """Returns a view of the same columns, but into a buffer and not into a matrix."""
        start = view.first_column + self._margin(self.block)
        if view.shifted:  # It is aligned already, and this shows that to the compiler.
            start &= -self.geometry.vector
        return dataclasses.replace(view, index=(pl.ds(start, view.shape[-1]),))

    @property
    def _chunk_size(self) -> int:
        """The widest chunk that still gives every block of the group an equal share."""
        stride, group_size = self.geometry.partials_stride, self.geometry.blocks_per_group
        sizes = (8 * THREADS, 4 * THREADS, 2 * THREADS)
        return next((size for size in sizes if stride % (size * group_size) == 0), THREADS)

    def _chunk(self, chunk: jax.Array, offset: jax.Array | int) -> _View:
        size = self._chunk_size
        layout = plgpu.Layout.WG_STRIDED((size,), vec_size=1)
        return _View((size,), layout, (pl.ds(offset + chunk * size, size),), chunk * size)


# Views: how a segment's elements lie in memory and in registers. Every schedule uses them.


def _views(geometry: Geometry, row: jax.Array, column: jax.Array, length: int) -> list[_View]:
    """Covers the segment that starts at (`row`, `column`), with one tile or with some windows."""
    if not geometry.windowed:
        index = (pl.ds(row, geometry.tile_rows), pl.ds(column, length))
        layout = _tile_layout(geometry.threads, geometry.vector)
        return [_View((geometry.tile_rows, length), layout, index, column)]
    start = row * geometry.problem.width + column
    windows = geometry.windows(length)
    # The compiler must be able to see the alignment, or it silently falls back to narrow loads.
    aligned = (start + geometry.vector - 1) & -geometry.vector
    shift = aligned - start if any(window.shifted for window in windows) else 0

    def view(window: Window) -> _View:
        unshifted_column = column + window.start
        is_counted = {
            "all": None,
            "before": lambda columns: columns < column + shift,
            "from": lambda columns: columns >= column + shift + window.counted_from,
        }
        return _View(
            shape=(window.size,),
            layout=plgpu.Layout.WG_STRIDED((window.size,), vec_size=window.vector),
            index=(pl.ds((aligned if window.shifted else start) + window.start, window.size),),
            first_column=unshifted_column + shift if window.shifted else unshifted_column,
            is_counted=is_counted[window.counts],
            shifted=window.shifted,
        )

    return [view(window) for window in windows]


def _tile_layout(threads: int, vector: int) -> RegisterLayout:
    """Gives each row to `threads` neighbouring lanes, which take turns over its vectors."""
    rows, columns = THREADS // threads, threads * vector
    tiling = plgpu.Tiling(((rows, columns), (rows // 4, columns), (vector,)))
    return mosaic.canonical_layout(tiling, warp_dims=(-5,), lane_dims=(-3, -2))


@dataclasses.dataclass(frozen=True)
class _View:
    """One array's worth of elements: a tile of several rows, or a window into one row.

    Attributes:
      shape: The array's shape, which has two axes for a tile and one for a window.
      layout: How the array is spread over the threads.
      index: Selects the elements from a matrix's ref.
      first_column: The column of the first element.
      is_counted: Given column indices, says which elements a reduction counts. None means all.
      shifted: See `Window`.
    """

    shape: tuple[int, ...]
    layout: RegisterLayout
    index: tuple[pl.Slice | slice | jax.Array, ...]
    first_column: jax.Array
    is_counted: Callable[[jax.Array], jax.Array] | None = None
    shifted: bool = False

    @property
    def tiled(self) -> bool:
        return len(self.shape) == 2

    def iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def full(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, jnp.float32), self.layout)

    def broadcast(self, value: jax.Array, axis: int = 0) -> jax.Array:
        """Broadcasts a value that varies only along `axis` of a tile. A window needs nothing."""
        if not self.tiled:
            return value
        return plgpu.layout_cast(lax.broadcast_in_dim(value, self.shape, [axis]), self.layout)

    def load(self, ref: Ref) -> jax.Array:
        return _load(ref.at[self.index], self.layout)

    def store(self, ref: Ref, value: jax.Array) -> None:
        value = jnp.broadcast_to(value, self.shape).astype(ref.dtype)
        store_with_conflicts(ref.at[self.index], plgpu.layout_cast(value, self.layout))

    def values(self, matrices: Sequence[jax.Array], vectors: Sequence[Ref]) -> Values:
        """Loads this view's columns of the vectors, to go with matrices that are loaded."""
        first = self.first_column
        if self.tiled and self.shape[0] == THREADS:
            # Each thread reads whole vectors. If LLVM can see that they start aligned, it widens
            # the last load to 16 bytes, which reads past the end.
            ragged = any(ref.size * ref.dtype.itemsize % VECTOR_BYTES for ref in vectors)
            first = lax.optimization_barrier(first) if ragged else first
        columns = pl.ds(first, self.shape[-1])
        layout = self.layout.reduce(0) if self.tiled else self.layout
        return Values(
            matrices=[matrix.astype("float32") for matrix in matrices],
            vectors=[
                self.broadcast(_load(ref.at[columns], layout).astype("float32"), axis=1)
                for ref in vectors
            ],
            column=self.first_column + self.iota(len(self.shape) - 1),
        )

    def load_per_row(self, ref: Ref, row: jax.Array) -> jax.Array:
        if not self.tiled:
            return ref[row]
        return _load(ref.at[pl.ds(row, self.shape[0])], self.layout.reduce(1))

    def store_per_row(self, ref: Ref, row: jax.Array, value: jax.Array) -> None:
        if self.tiled:
            store_with_conflicts(ref.at[pl.ds(row, self.shape[0])], value.astype(ref.dtype))
        else:
            ref[row] = value.astype(ref.dtype)

    def store_columns(self, ref: Ref, kind: Kind, totals: jax.Array, arch: Arch) -> None:
        """Stores one row of column totals at `index`. A tile first reduces its own rows to one."""
        if self.shape[1:] == (1,):  # Mosaic stores a lone value only as a scalar.
            ref[*self.index[:-1], self.first_column] = REDUCE[kind](REDUCE[kind](totals, axis=0))
        elif self.tiled:
            totals = self._with_short_vectors(totals, arch)
            store_with_conflicts(ref.at[self.index], REDUCE[kind](totals, axis=0))
        else:
            self.store(ref, totals)

    def _with_short_vectors(self, value: jax.Array, arch: Arch) -> jax.Array:
        """Regroups vectors of eight floats into four, the most that Mosaic reduces across warps."""
        if self.layout.to_mgpu().vector_length <= 4:  # type: ignore[union-attr]
            return value

        def regroup(buffer: Ref) -> jax.Array:
            store_with_conflicts(buffer, value)
            regrouped = _load(buffer, _tile_layout(THREADS // self.shape[0], 4))
            # Leaving the scope orders nothing, and the next allocation gets these bytes.
            mosaic.warpgroup_barrier(arch)
            return regrouped

        return pl.run_scoped(regroup, plgpu.SMEM(self.shape, jnp.float32))


def _load(ref: Ref, layout: RegisterLayout) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


# Running a `RowOp` inside another kernel, as a matmul's prologue does.


def one_row(geometry: Geometry, inputs: Inputs[Ref], out: Ref, scratch: Ref) -> None:
    """Computes every segment of a problem's only row, with the warpgroup that calls it.

    `scratch` has one float32 of shared memory for each of the four warps.
    """
    for run in geometry.runs:
        for part in range(run.first, run.first + run.segments):
            block = _SegmentBlock(
                op=geometry.problem.op,
                geometry=geometry,
                inputs=inputs,
                outputs=Outputs([out]),
                first_tile=jnp.int32(0),
                part=jnp.int32(part),
                warpgroup_sum=functools.partial(mosaic.warpgroup_sum, geometry.card.arch, scratch),
            )
            block.run(run.length)
