"""The parts of an array that a block loads and stores, for both ways of covering a row."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import launch as launch_module
from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref, store_with_conflicts
from pallas_kernels.hardware import Arch
from pallas_kernels.launch import CLUSTER, GRID
from pallas_kernels.reduction.geometry import THREADS, VECTOR_BYTES, Geometry, Window
from pallas_kernels.reduction.operation import Inputs, Outputs, RowOp, Stats, Values

# The parts of an array that a block loads and stores, for both ways of covering a row.


IDENTITY = {"sum": 0.0, "max": -jnp.inf}
COMBINE: dict[str, Callable[..., jax.Array]] = {"sum": jnp.add, "max": jnp.maximum}
REDUCE: dict[str, Callable[..., jax.Array]] = {"sum": jnp.sum, "max": jnp.max}


@dataclasses.dataclass(frozen=True)
class View:
    """An array's worth of registers, and where it lies in a matrix and in a vector."""

    shape: tuple[int, ...]
    layout: Any
    index: tuple[Any, ...]
    first_column: jax.Array
    counted: Callable[[jax.Array], jax.Array] | None = None  # Given column indices.
    shifted: bool = False  # As in `Window`.

    @property
    def tiled(self) -> bool:
        return len(self.shape) == 2

    def iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def full(self, value: float) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, jnp.float32), self.layout)

    def read(self, ref: Ref) -> jax.Array:
        return _load(ref.at[self.index], self.layout)

    def values(self, matrices: Sequence[jax.Array], vectors: Sequence[Ref]) -> Values:
        first = self.first_column
        if self.tiled and self.shape[0] == THREADS:
            # Each thread reads whole vectors. If LLVM can see that they start aligned, it widens
            # the last load to 16 bytes, past the end.
            ragged = any(ref.size * ref.dtype.itemsize % VECTOR_BYTES for ref in vectors)
            first = lax.optimization_barrier(first) if ragged else first
        columns = pl.ds(first, self.shape[-1])
        layout = self.layout.reduce(0) if self.tiled else self.layout
        return Values(
            [matrix.astype("float32") for matrix in matrices],
            [self.spread(_load(ref.at[columns], layout).astype("float32"), 1) for ref in vectors],
            self.first_column + self.iota(len(self.shape) - 1),
        )

    def spread(self, value: jax.Array, axis: int = 0) -> jax.Array:
        """Broadcasts a value that varies along `axis` only. In a window, it broadcasts itself."""
        if not self.tiled:
            return value
        return plgpu.layout_cast(lax.broadcast_in_dim(value, self.shape, [axis]), self.layout)

    def store(self, ref: Ref, value: jax.Array) -> None:
        value = jnp.broadcast_to(value, self.shape).astype(ref.dtype)
        store_with_conflicts(ref.at[self.index], plgpu.layout_cast(value, self.layout))

    def store_columns(self, ref: Ref, kind: str, value: jax.Array, arch: Arch) -> None:
        """Stores column totals in the place of this view's row; a tile adds up its own first."""
        if self.shape[1:] == (1,):  # Mosaic stores a lone value only as a scalar.
            ref[*self.index[:-1], self.first_column] = REDUCE[kind](REDUCE[kind](value, axis=0))
        elif self.tiled:
            narrowed = self._narrowed(value, arch)
            store_with_conflicts(ref.at[self.index], REDUCE[kind](narrowed, axis=0))
        else:
            self.store(ref, value)

    def _narrowed(self, value: jax.Array, arch: Arch) -> jax.Array:
        """Mosaic reduces at most four floats a register across warps; this regroups eight."""
        if self.layout.to_mgpu().vector_length <= 4:
            return value

        def regroup(buffer: Ref) -> jax.Array:
            store_with_conflicts(buffer, value)
            regrouped = _load(buffer, _tile_layout(THREADS // self.shape[0], 4))
            # Leaving the scope orders nothing, and the next allocation gets these bytes.
            mosaic.warpgroup_barrier(arch)
            return regrouped

        return pl.run_scoped(regroup, plgpu.SMEM(self.shape, jnp.float32))

    def load_per_row(self, ref: Ref, row: jax.Array) -> jax.Array:
        if not self.tiled:
            return ref[row]
        return _load(ref.at[pl.ds(row, self.shape[0])], self.layout.reduce(1))

    def store_per_row(self, ref: Ref, row: jax.Array, value: jax.Array) -> None:
        if self.tiled:
            store_with_conflicts(ref.at[pl.ds(row, self.shape[0])], value.astype(ref.dtype))
        else:
            ref[row] = value.astype(ref.dtype)


def _load(ref: Ref, layout: Any) -> jax.Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def views(geometry: Geometry, row: jax.Array, column: jax.Array, length: int) -> list[View]:
    """The views of the segment that starts at (`row`, `column`)."""
    if not geometry.windowed:
        index = (pl.ds(row, geometry.tile_rows), pl.ds(column, length))
        layout = _tile_layout(geometry.threads, geometry.vector)
        return [View((geometry.tile_rows, length), layout, index, column)]
    start = row * geometry.problem.width + column
    windows = geometry.windows(length)
    # Written so that the compiler can see the alignment; it falls back to narrow loads silently.
    aligned = (start + geometry.vector - 1) & -geometry.vector
    shift = aligned - start if any(window.shifted for window in windows) else 0

    def view(window: Window) -> View:
        first = column + window.start
        counted = {
            "all": None,
            "before": lambda columns: columns < column + shift,
            "from": lambda columns: columns >= column + shift + window.counted_from,
        }
        return View(
            (window.size,),
            plgpu.Layout.WG_STRIDED((window.size,), vec_size=window.vector),
            (pl.ds((aligned if window.shifted else start) + window.start, window.size),),
            first + shift if window.shifted else first,
            counted[window.counts],
            window.shifted,
        )

    return [view(window) for window in windows]


def _tile_layout(threads: int, vector: int) -> Any:
    """Warps take rows; a warp's lanes take rows too, and then vectors along each row."""
    rows, columns = THREADS // threads, threads * vector
    tiling = plgpu.Tiling(((rows, columns), (rows // 4, columns), (vector,)))
    return mosaic.canonical_layout(tiling, warp_dims=(-5,), lane_dims=(-3, -2))


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A `Segment`."""

    views: Sequence[View]
    values: Sequence[Values]
    length: int
    total: Callable[[jax.Array, Any], jax.Array] | None = None  # Sums a value in a given layout.

    def reduce(self, kind: str, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array:
        # Crossing warps takes a barrier, so views of one shape are combined before that.
        by_shape: dict[tuple[int, ...], list[jax.Array]] = {}
        for view, values in zip(self.views, self.values, strict=True):
            term = fn(values, *map(view.spread, stats))
            if view.counted:
                term = jnp.where(view.counted(values.column), term, IDENTITY[kind])
            by_shape.setdefault(view.shape, []).append(term)
        combine = functools.partial(functools.reduce, COMBINE[kind])
        if self.total and kind == "sum":
            layouts = {view.shape: view.layout for view in self.views}
            return combine(self.total(combine(x), layouts[shape]) for shape, x in by_shape.items())
        return combine(REDUCE[kind](combine(terms), axis=-1) for terms in by_shape.values())


# Blocks of a cluster that read each other's shared memory.


# Mosaic's cluster barriers order memory only within a block. Unlike a full fence, these two do
# not wait for the block's stores to global memory.
_RELEASE = "fence.release.sync_restrict::shared::cta.cluster;"
_ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster;"


def meet(arch: Arch, barrier: Ref) -> None:
    mosaic.warpgroup_barrier(arch)  # One warp arrives for all four.
    mosaic.fence(arch, _RELEASE)
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
    mosaic.fence(arch, _ACQUIRE)


class RowTotals:
    """Combines what the blocks that share a row have each reduced, in the order of their ranks.

    Every reduction has a slot and a barrier of its own, since one block may run ahead of another.
    """

    def __init__(self, geometry: Geometry, slots: Ref, barriers: Ref) -> None:
        self._geometry, self._slots, self._barriers = geometry, slots, barriers
        self._unused: Iterator[int] = iter(range(geometry.problem.op.statistics + 1))
        self.rank = lax.axis_index(CLUSTER)

    @staticmethod
    def types(geometry: Geometry) -> list[Any]:
        count = geometry.problem.op.statistics
        barriers = plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_barriers=count + 1)
        return [plgpu.SMEM((count,), jnp.float32), barriers]

    def combine(self, kind: str, own: jax.Array) -> jax.Array:
        index = next(self._unused)
        self._slots[index] = own
        meet(self._geometry.card.arch, self._barriers.at[index])
        ranks = map(jnp.int32, range(self._geometry.sharers))
        parts = [plgpu.cluster_ref(self._slots, {CLUSTER: rank})[index] for rank in ranks]
        return functools.reduce(COMBINE[kind], parts)

    def close(self) -> None:
        """A block's shared memory goes when it exits, so none may leave early."""
        meet(self._geometry.card.arch, self._barriers.at[next(self._unused)])


# Column sums in shared memory, which the blocks of a cluster add up before they write them.


def block_index(geometry: Geometry) -> jax.Array:
    index = lax.axis_index(GRID)
    return index * geometry.peers + lax.axis_index(CLUSTER) if geometry.peers > 1 else index


def _in_global(geometry: Geometry) -> bool:
    """A cluster's sums lie in global memory where blocks cannot read each other's shared memory."""
    return geometry.peers > 1 and not geometry.card.arch.distributed_smem


def stand_in_types(geometry: Geometry) -> list[jax.ShapeDtypeStruct]:
    sums = jax.ShapeDtypeStruct((geometry.blocks, geometry.sums_length), "float32")
    return [sums for _ in geometry.problem.op.column_reductions if _in_global(geometry)]


def with_sums(
    geometry: Geometry,
    partials: Sequence[Ref],
    stand_ins: Sequence[Ref],
    fill: Callable[["Sums"], None],
) -> None:
    """Lets `fill` set this block's sums, then writes the cluster's as one row of `partials`."""

    def run(buffers: Sequence[Ref], barriers: Sequence[Ref]) -> None:
        sums = Sums(geometry, block_index(geometry), buffers)
        fill(sums)
        if barriers:
            meet(geometry.card.arch, barriers[0])
        sums.write(partials)
        if barriers:  # A block's shared memory goes when it exits, so none may leave early.
            meet(geometry.card.arch, barriers[1])

    barriers = [plgpu.ClusterBarrier(collective_axes=(CLUSTER,))] * 2 if geometry.peers > 1 else []
    if stand_ins:
        pl.run_scoped(functools.partial(run, stand_ins), barriers)
    else:
        buffers = [plgpu.SMEM((geometry.sums_length,), jnp.float32) for _ in partials]
        pl.run_scoped(run, buffers, barriers)


@dataclasses.dataclass(frozen=True)
class Sums:
    """One buffer for each of the op's column terms."""

    geometry: Geometry
    block: jax.Array
    buffers: Sequence[Ref]

    def clear(self) -> None:
        def step(chunk: jax.Array, _: None) -> None:
            view = self._chunk(chunk, self._margin(self.block))
            for ref in self._own:
                view.store(ref, view.full(0.0))

        lax.fori_loop(0, self.geometry.pitch // self._chunk_size, step, None)

    def set(self, view: View, totals: Sequence[jax.Array]) -> None:
        for ref, total in zip(self._own, totals, strict=True):
            self._place(view).store_columns(ref, "sum", total, self.geometry.card.arch)

    def add(self, windows: Sequence[View], terms: Sequence[Sequence[jax.Array]]) -> None:
        """`terms` go by window. All are read before any is stored, since windows may overlap."""
        places = [*map(self._place, windows)]
        for ref, *addends in zip(self._own, *terms, strict=True):
            totals = [place.read(ref) + x for place, x in zip(places, addends, strict=True)]
            for place, total in zip(places, totals, strict=True):
                place.store(ref, total)

    def write(self, partials: Sequence[Ref]) -> None:
        """The peers take turns over the chunks, and add each up in the order of their ranks."""
        peers, pitch = jnp.int32(self.geometry.peers), self.geometry.pitch
        group, rank = lax.div(self.block, peers), lax.rem(self.block, peers)
        blocks = [group * peers + peer for peer in range(self.geometry.peers)]

        def step(turn: jax.Array, _: None) -> None:
            chunk = rank + turn * peers
            sources = [self._chunk(chunk, self._margin(block)) for block in blocks]
            loaded = [
                [view.read(self._of(ref, blocks[peer], peer)) for peer, view in enumerate(sources)]
                for ref in self.buffers
            ]
            for ref, parts in zip(partials, loaded, strict=True):
                self._chunk(chunk, group * pitch).store(ref, functools.reduce(jnp.add, parts))

        lax.fori_loop(0, lax.div(pitch // self._chunk_size - rank + peers - 1, peers), step, None)

    @property
    def _own(self) -> list[Ref]:
        return [ref.at[self.block] if _in_global(self.geometry) else ref for ref in self.buffers]

    def _of(self, buffer: Ref, block: jax.Array, rank: int) -> Ref:
        if self.geometry.peers == 1:
            return buffer
        if _in_global(self.geometry):
            return buffer.at[block]
        return mosaic.as_ref(plgpu.cluster_ref(buffer, {CLUSTER: jnp.int32(rank)}))

    def _margin(self, block: jax.Array) -> jax.Array | int:
        """Sums start as far off a boundary as the block's rows, so the same windows are aligned."""
        width, vector = self.geometry.problem.width, self.geometry.vector
        return (block * width) & (vector - 1) if self.geometry.misaligned else 0

    def _place(self, view: View) -> View:
        start = view.first_column + self._margin(self.block)
        if view.shifted:  # It is aligned already; this shows the compiler.
            start &= -self.geometry.vector
        return dataclasses.replace(view, index=(pl.ds(start, view.shape[-1]),))

    @property
    def _chunk_size(self) -> int:
        """Several values a thread, as long as every peer still gets an equal share."""
        pitch, peers = self.geometry.pitch, self.geometry.peers
        sizes = (8 * THREADS, 4 * THREADS, 2 * THREADS)
        return next((size for size in sizes if pitch % (size * peers) == 0), THREADS)

    def _chunk(self, chunk: jax.Array, offset: jax.Array | int) -> View:
        size = self._chunk_size
        layout = plgpu.Layout.WG_STRIDED((size,), vec_size=1)
        return View((size,), layout, (pl.ds(offset + chunk * size, size),), chunk * size)


# The body for a row that is too long for registers, but fits in a cluster's shared memory.


def run(
    op: RowOp,
    geometry: Geometry,
    row: jax.Array,
    inputs: Inputs,
    outputs: Outputs,
    sums: Sums | None,
) -> None:
    """With column sums, `row` is only the first of the block's rows."""

    def with_buffers(buffers: Any, exchange: list[Ref]) -> None:
        totals = RowTotals(geometry, *exchange) if exchange else None
        held = _Row(geometry, row, inputs, buffers, totals)
        if sums:
            _many_rows(op, held, outputs, sums)
        else:
            _one_row(op, held, outputs)
        if totals:
            totals.close()

    # Each window has a buffer, so that every access is aligned however the row lies.
    types = [
        [
            [
                plgpu.SMEM((min(count, geometry.share), window.size), ref.dtype)
                for ref in inputs.matrices
            ]
            for window in geometry.windows(length)
        ]
        for _, count, length in geometry.runs
    ]
    pl.run_scoped(with_buffers, types, RowTotals.types(geometry) if geometry.sharers > 1 else [])


def _one_row(op: RowOp, held: "_Row", outputs: Outputs) -> None:
    assert op.summarize and op.emit
    held.fill()
    emit, given = op.emit, held.given()
    stats = op.summarize(held, *given)
    stats = op.settle(held.length, *stats, *given) if op.settle else stats

    @pl.when(held.totals.rank == 0 if held.totals else True)
    def _store_statistics() -> None:
        for ref, stat in zip(outputs.stats, stats, strict=False):
            ref[held.row] = stat.astype(ref.dtype)

    def store(segment: Loaded, _: None) -> None:
        for view, values in zip(segment.views, segment.values, strict=True):
            view.store(outputs.matrices[0], *emit(values, *stats, *given))

    held.fold(store, None)


def _many_rows(op: RowOp, first: "_Row", outputs: Outputs, sums: Sums) -> None:
    """An SM has room for few such blocks, so each loads its next row while it emits this one."""
    assert op.summarize and op.emit and not op.settle
    geometry, summarize, emit = first.geometry, op.summarize, op.emit

    def nth(turn: jax.Array) -> _Row:
        return dataclasses.replace(first, row=first.row + turn * geometry.blocks)

    def sweep(leaving: _Row | None, stats: Stats, coming: _Row | None) -> Stats:
        """Passes the buffers from one row to the next. Gives what `emit` needs for that one."""
        given = coming.given() if coming else ()

        def step(segment: _Segment, means: Stats) -> Stats:
            # The vectors come from a cache, so they must not queue behind the next row.
            parameters = first.parameters(segment)
            loaded = coming.load(segment) if coming else []
            if leaving and coming:  # Or ptxas would put those loads after the work below.
                mosaic.warpgroup_barrier(geometry.card.arch)
            if leaving:
                windows = leaving.windows(segment)
                terms = [emit(v, *stats) for v in _values(parameters, leaving.reload(segment))]
                for view, (out, *_) in zip(windows, terms, strict=True):
                    view.store(outputs.matrices[0], out)
                sums.add(windows, [rest for _, *rest in terms])
            if not coming:
                return means
            coming.keep(segment, loaded)
            # Read back, because ptxas would start on `loaded` at once, and wait for it there.
            values = _values(parameters, coming.reload(segment))
            # Told the whole row's length, `summarize` gives this segment's share of each mean.
            part = Loaded(coming.windows(segment), values, first.length)
            return tuple(map(jnp.add, means, summarize(part, *given)))

        return *first.each_segment(step, (jnp.float32(0),) * op.statistics), *given

    sums.clear()
    last = lax.div(geometry.rows - 1 - first.row, jnp.int32(geometry.blocks))
    stats = sweep(None, (), first)
    stats = lax.fori_loop(0, last, lambda i, stats: sweep(nth(i), stats, nth(i + 1)), stats)
    sweep(nth(last), stats, None)


def _values(parameters: list[Values], loaded: list[list[jax.Array]]) -> list[Values]:
    return [
        values._replace(matrices=[array.astype("float32") for array in arrays])
        for values, arrays in zip(parameters, loaded, strict=True)
    ]


class _Segment(NamedTuple):
    column: jax.Array
    length: int
    buffers: list[list[Ref]]  # By window, then matrix.
    slot: jax.Array  # Its place in each of those.


@dataclasses.dataclass(frozen=True)
class _Row:
    """A `Segment` that is the whole row. `buffers` go by run, then window, then matrix."""

    geometry: Geometry
    row: jax.Array
    inputs: Inputs
    buffers: list[list[list[Ref]]]
    totals: RowTotals | None  # If this block holds only a share of the segments.

    @property
    def length(self) -> int:
        return self.geometry.problem.width

    def given(self) -> Stats:
        return tuple(ref[self.row] for ref in self.inputs.given)

    def windows(self, segment: _Segment) -> list[View]:
        return views(self.geometry, self.row, segment.column, segment.length)

    def load(self, segment: _Segment) -> list[list[jax.Array]]:
        """A store waits at a barrier, so all the loads come first and are in flight together."""
        return [[*map(view.read, self.inputs.matrices)] for view in self.windows(segment)]

    def keep(self, segment: _Segment, loaded: list[list[jax.Array]]) -> None:
        for (slot, refs), arrays in zip(self._slots(segment), loaded, strict=True):
            for ref, array in zip(refs, arrays, strict=True):
                slot.store(ref, array)

    def reload(self, segment: _Segment) -> list[list[jax.Array]]:
        return [[*map(slot.read, refs)] for slot, refs in self._slots(segment)]

    def parameters(self, segment: _Segment) -> list[Values]:
        """Values without their matrices, which are the same for all the rows of a block."""
        return [view.values([], self.inputs.vectors) for view in self.windows(segment)]

    def fill(self) -> None:
        self.each_segment(lambda segment, _: self.keep(segment, self.load(segment)), None)

    def fold(self, step: Callable[[Loaded, Any], Any], carry: Any) -> Any:
        def reloaded(segment: _Segment, carry: Any) -> Any:
            values = _values(self.parameters(segment), self.reload(segment))
            return step(Loaded(self.windows(segment), values, segment.length), carry)

        return self.each_segment(reloaded, carry)

    def reduce(self, kind: str, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array:
        own = self.fold(
            lambda segment, total: COMBINE[kind](total, segment.reduce(kind, fn, *stats)),
            jnp.float32(IDENTITY[kind]),
        )
        return self.totals.combine(kind, own) if self.totals else own

    def each_segment(self, body: Callable[[_Segment, Any], Any], carry: Any) -> Any:
        def step(first: Any, length: int, buffers: Any, index: jax.Array, carry: Any) -> Any:
            column = (first + index) * self.geometry.segment
            return body(_Segment(column, length, buffers, index), carry)

        for (first, count, length), buffers in zip(self.geometry.runs, self.buffers, strict=True):
            start: Any = first
            held: Any = count
            if self.totals:
                own = self.totals.rank * self.geometry.share
                start = jnp.maximum(own, first)
                held = jnp.maximum(jnp.minimum(own + self.geometry.share, first + count) - start, 0)
            carry = lax.fori_loop(0, held, functools.partial(step, start, length, buffers), carry)
        return carry

    def _slots(self, segment: _Segment) -> list[tuple[View, list[Ref]]]:
        slots = [dataclasses.replace(view, index=(segment.slot,)) for view in self.windows(segment)]
        return list(zip(slots, segment.buffers, strict=True))


# One launch of a `RowOp`: load a segment, reduce it, map it, store it.


def launch(
    op: RowOp,
    geometry: Geometry,
    inputs: Inputs,
    stat_dtypes: Sequence[str],
    in_place: bool = False,
) -> Outputs:
    """Gives statistics as (parts, rows), and column totals as (groups, width)."""
    rows, width = geometry.rows, geometry.problem.width

    def stored(count: int) -> tuple[int, ...]:
        return (count * width,) if geometry.windowed else (count, width)

    matrices = [x.reshape(stored(rows)) for x in inputs.matrices]
    spec, groups = jax.ShapeDtypeStruct, geometry.groups
    partials = (groups * geometry.pitch,) if geometry.sums_in_smem else stored(groups)
    out_type = Outputs(
        [spec(stored(rows), geometry.problem.dtype)] if op.writes_matrix and not in_place else [],
        [spec((geometry.parts * rows,), dtype) for dtype in stat_dtypes],
        [spec(partials, "float32") for _ in op.column_reductions],
    )
    flat_types, out_tree = jax.tree.flatten((out_type, stand_in_types(geometry)))
    flat_inputs, in_tree = jax.tree.flatten(inputs._replace(matrices=matrices))

    def body(*refs: Ref) -> None:
        ins = jax.tree.unflatten(in_tree, refs[: len(flat_inputs)])
        outs, stand_ins = jax.tree.unflatten(out_tree, refs[len(flat_inputs) :])
        outs = outs._replace(matrices=ins.matrices[:1]) if in_place else outs
        fill = functools.partial(_body, op, geometry, ins, outs)
        if geometry.sums_in_smem:
            with_sums(geometry, outs.columns, stand_ins, fill)
        else:
            fill(None)

    run = functools.partial(
        launch_module.launch,
        body,
        card=geometry.card,
        name=f"pallas_{op.name}",
        out_type=flat_types,
        clusters=groups * geometry.parts,
        cluster=geometry.peers * geometry.sharers,
        # Automatic barriers stay on: they put each store after the loads that it may overlap.
        approx_math=op.approximate,
        reduction_scratch_bytes=geometry.scratch_bytes,
    )

    def overwrite(first: Ref) -> None:
        run(first, *flat_inputs[1:])

    if in_place:
        return Outputs([pl.run_state(overwrite)(flat_inputs[0]).reshape(rows, width)])
    outs, _ = jax.tree.unflatten(out_tree, run(*flat_inputs))
    return Outputs(
        [x.reshape(rows, width) for x in outs.matrices],
        [x.reshape(geometry.parts, rows) for x in outs.stats],
        [x.reshape(groups, geometry.pitch)[:, :width] for x in outs.columns],
    )


def one_row(geometry: Geometry, inputs: Inputs, out: Ref, scratch: Ref) -> None:
    """Inside another kernel, one warpgroup computes every segment of a problem's only row.

    `scratch` has a float32 in shared memory for each of its warps.
    """
    op, total = (
        geometry.problem.op,
        functools.partial(mosaic.warpgroup_sum, geometry.card.arch, scratch),
    )
    for first, count, length in geometry.runs:
        for part in range(first, first + count):
            place = jnp.int32(0), jnp.int32(part)
            _Block(op, geometry, inputs, Outputs([out]), None, *place, total).run(length)


def _body(
    op: RowOp, geometry: Geometry, inputs: Inputs, outputs: Outputs, sums: Sums | None
) -> None:
    block, segments = block_index(geometry), jnp.int32(geometry.segments)
    if geometry.resident:
        run(op, geometry, block, inputs, outputs, sums)
        return
    place = lax.div(block, segments), lax.rem(block, segments)
    work = _Block(op, geometry, inputs, outputs, sums, *place)
    if geometry.segments == 1 or geometry.last_length == geometry.segment:
        work.run(geometry.last_length)
    else:
        lax.cond(
            work.part == segments - 1,
            lambda: work.run(geometry.last_length),
            lambda: work.run(geometry.segment),
        )


@dataclasses.dataclass(frozen=True)
class _Block:
    op: RowOp
    geometry: Geometry
    inputs: Inputs
    outputs: Outputs
    sums: Sums | None
    first_tile: jax.Array
    part: jax.Array
    total: Any = None  # As in `views.Loaded`.

    @property
    def column(self) -> jax.Array:
        return self.part * self.geometry.segment

    def run(self, length: int) -> None:
        geometry, kinds = self.geometry, self.op.column_reductions
        tiles, ragged = divmod(geometry.rows, geometry.tile_rows)
        own = views(geometry, self.first_tile, self.column, length)
        totals = [[view.full(IDENTITY[kind]) for kind in kinds] for view in own]
        step = functools.partial(self._tile, length)
        if geometry.blocks == tiles and not ragged:
            totals = step(0, totals)
        else:
            count = lax.div(tiles - 1 - self.first_tile, jnp.int32(geometry.blocks)) + 1
            if ragged:  # The last rows overlap the last whole tile, so its block takes them too.
                count += (self.first_tile == (tiles - 1) % geometry.blocks).astype(jnp.int32)
            totals = lax.fori_loop(0, count, step, totals)
        for view, sums in zip(own, totals, strict=True):
            if self.sums:
                self.sums.set(view, sums)
                continue
            if view.tiled:
                view = dataclasses.replace(view, index=(self.first_tile, view.index[1]))
            for ref, kind, total in zip(self.outputs.columns, kinds, sums, strict=True):
                view.store_columns(ref, kind, total, geometry.card.arch)

    def _tile(self, length: int, turn: Any, totals: list[list[jax.Array]]) -> list[list[jax.Array]]:
        op, geometry = self.op, self.geometry
        tiles, ragged = divmod(geometry.rows, geometry.tile_rows)
        row = first_new_row = (self.first_tile + turn * geometry.blocks) * geometry.tile_rows
        if ragged:
            first_new_row = lax.min(row, tiles * geometry.tile_rows)
            row = lax.min(row, geometry.rows - geometry.tile_rows)
        parts = views(geometry, row, self.column, length)
        matrices, vectors, _ = self.inputs
        values = [view.values([*map(view.read, matrices)], vectors) for view in parts]
        given = [parts[0].load_per_row(ref, row) for ref in self.inputs.given]

        segment = Loaded(parts, values, length, self.total)
        stats = op.summarize(segment, *given) if op.summarize else ()
        stats = op.settle(length, *stats, *given) if op.settle else stats
        for ref, stat in zip(self.outputs.stats, stats, strict=False):
            parts[0].store_per_row(ref, self.part * geometry.rows + row, stat)
        if not op.emit:
            return totals

        updated = []
        for view, loaded, sums in zip(parts, values, totals, strict=True):
            terms = list(op.emit(loaded, *map(view.spread, (*stats, *given))))
            for ref in self.outputs.matrices:
                view.store(ref, terms.pop(0))
            new_sums = []
            for kind, total, term in zip(op.column_reductions, sums, terms, strict=True):
                if ragged or geometry.rows > geometry.problem.rows:
                    rows = row + view.iota(0)
                    new = (rows >= first_new_row) & (rows < geometry.problem.rows)
                    term = jnp.where(new, term, IDENTITY[kind])
                new_sums.append(COMBINE[kind](total, term))
            updated.append(new_sums)
        return updated


# Runs a `RowOp`: in one launch if rows fit in registers, and otherwise in two.


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def execute(
    geometry: Geometry,
    run_op: Callable[..., Outputs],
    stat_dtypes: tuple[str, ...],
    in_place: bool,
    inputs: Inputs,
) -> Outputs:
    """`run_op` runs another problem, under a config of its own."""
    if geometry.sharers > 1 and not geometry.card.arch.distributed_smem:  # A card's config.
        geometry = dataclasses.replace(geometry, cluster=1)
    op, rows = geometry.problem.op, geometry.problem.rows

    def pad(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, geometry.rows - rows), (0, 0)][: x.ndim], mode="edge")

    if geometry.rows > rows:
        inputs = Inputs([*map(pad, inputs.matrices)], inputs.vectors, [*map(pad, inputs.given)])
    if geometry.parts == 1 or not op.summarize:
        outputs = launch(op, geometry, inputs, stat_dtypes, in_place)
        stats = [stat[0] for stat in outputs.stats]
    else:
        stats, outputs = _row_statistics(geometry, run_op, inputs), Outputs()
        if op.emit:
            second = dataclasses.replace(op, summarize=None, settle=None)
            with_stats = inputs._replace(given=[*stats, *inputs.given])
            outputs = launch(second, geometry, with_stats, ())
    columns = zip(op.column_reductions, outputs.columns, strict=True)
    return Outputs(
        [matrix[:rows] for matrix in outputs.matrices],
        [stat[:rows].astype(dtype) for stat, dtype in zip(stats, stat_dtypes, strict=False)],
        [REDUCE[kind](partials, axis=0) for kind, partials in columns],
    )


def _row_statistics(
    geometry: Geometry, run_op: Callable[..., Outputs], inputs: Inputs
) -> list[jax.Array]:
    op = geometry.problem.op
    assert op.merge
    first = dataclasses.replace(
        op, settle=None, emit=None, writes_matrix=False, column_reductions=()
    )
    # Without column totals to keep, every tile gets a block.
    spread = dataclasses.replace(geometry, problem=dataclasses.replace(geometry.problem, op=first))
    partials = launch(first, spread, inputs, ["float32"] * op.statistics).stats
    if geometry.rows == 1 and geometry.segments >= THREADS and op.name in REDUCE:
        # The same kernel again, so that a full reduction has one fixed order throughout.
        stats = run_op(op, Inputs([partials[0].T]), ["float32"]).stats
    else:
        lengths = np.full((geometry.segments, 1), geometry.segment, np.float32)
        lengths[-1] = geometry.last_length
        stats = op.merge(lengths, *partials)
    return list(op.settle(geometry.problem.width, *stats, *inputs.given) if op.settle else stats)
