"""The body for a row that is too long for registers, but fits in shared memory."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.smem import Ref
from pallas_kernels.rows import views
from pallas_kernels.rows.geometry import Geometry
from pallas_kernels.rows.operation import Inputs, Outputs, RowOp


def run(op: RowOp, geometry: Geometry, row: jax.Array, inputs: Inputs, outputs: Outputs) -> None:
    assert op.summarize and op.emit
    summarize, emit = op.summarize, op.emit

    def with_buffers(buffers: Any) -> None:
        held = _Row(geometry, row, inputs, buffers)
        held.fill()
        given = [ref[row] for ref in inputs.given]
        stats = summarize(held, *given)
        stats = op.settle(held.length, *stats, *given) if op.settle else stats
        for ref, stat in zip(outputs.stats, stats, strict=False):
            ref[row] = stat.astype(ref.dtype)

        def store(segment: views.Loaded, _: None) -> None:
            for view, values in zip(segment.views, segment.values, strict=True):
                view.store(outputs.matrices[0], *emit(values, *stats, *given))

        held.fold(store, None)

    # Each window has a buffer, so that every access is aligned however the row lies.
    types = [
        [
            [plgpu.SMEM((count, window.size), ref.dtype) for ref in inputs.matrices]
            for window in geometry.windows(length)
        ]
        for _, count, length in geometry.runs
    ]
    pl.run_scoped(with_buffers, types)


@dataclasses.dataclass(frozen=True)
class _Row:
    """A `Segment` that is the whole row. `buffers` go by run, then window, then matrix."""

    geometry: Geometry
    row: jax.Array
    inputs: Inputs
    buffers: list[list[list[Ref]]]

    @property
    def length(self) -> int:
        return self.geometry.problem.width

    def fill(self) -> None:
        def copy(sources: Any, slots: Any, buffers: Any, length: int, _: None) -> None:
            # A store waits at a barrier, so all the loads come first and are in flight together.
            loaded = [[view.read(ref) for ref in self.inputs.matrices] for view in sources]
            for slot, refs, values in zip(slots, buffers, loaded, strict=True):
                for ref, value in zip(refs, values, strict=True):
                    slot.store(ref, value)

        self._each_segment(copy, None)

    def fold(self, step: Callable[[views.Loaded, Any], Any], carry: Any) -> Any:
        def reload(sources: Any, slots: Any, buffers: Any, length: int, carry: Any) -> Any:
            values = [
                view.values([slot.read(ref) for ref in refs], self.inputs.vectors)
                for view, slot, refs in zip(sources, slots, buffers, strict=True)
            ]
            return step(views.Loaded(sources, values, length), carry)

        return self._each_segment(reload, carry)

    def reduce(self, kind: str, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array:
        return self.fold(
            lambda segment, total: views.COMBINE[kind](total, segment.reduce(kind, fn, *stats)),
            jnp.float32(views.IDENTITY[kind]),
        )

    def _each_segment(self, body: Callable[..., Any], carry: Any) -> Any:
        def step(first: int, length: int, buffers: Any, index: jax.Array, carry: Any) -> Any:
            column = (first + index) * self.geometry.segment
            sources = views.views(self.geometry, self.row, column, length)
            slots = [dataclasses.replace(view, index=(index,)) for view in sources]
            return body(sources, slots, buffers, length, carry)

        for (first, count, length), buffers in zip(self.geometry.runs, self.buffers, strict=True):
            carry = lax.fori_loop(0, count, functools.partial(step, first, length, buffers), carry)
        return carry
