"""What one block of the matmul kernel does: its producer's loads and its consumers' tiles."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import Ref
from pallas_kernels.ops.matmul.scheduler import TileScheduler, WorkTile
from pallas_kernels.ops.matmul.sm90 import prologue
from pallas_kernels.ops.matmul.sm90.column_sums import ColumnSums
from pallas_kernels.ops.matmul.sm90.epilogue import Epilogue
from pallas_kernels.ops.matmul.sm90.loader import stage_tiles
from pallas_kernels.ops.matmul.sm90.mainloop import CONSUMERS, Mainloop, Mmas
from pallas_kernels.ops.matmul.sm90.plan import Plan
from pallas_kernels.ops.matmul.sm90.promotion import Scales
from pallas_kernels.ops.matmul.sm90.source import Source, StagedSource
from pallas_kernels.ops.matmul.sm90.split_k import Inbox
from pallas_kernels.sm90 import ROWS, OrderBarrier, Pipeline, Roles, wgmma


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dataflow:
    """Where a matmul's tiles come from and go to.

    Attributes:
      buffers: The operands' stages in shared memory.
      copies: TMA loads in one stage.
      load: `load(gmems, stage, work, k, barrier)` issues them, for the `k`th tile along k.
      mmas: `mmas(*smems, accumulators, consumer)` multiplies a stage.
      out_matrix: `out_matrix(out_gmem, work)` is the matrix that a tile lies in.
      source_matrix: The same for the epilogue's source.
      prefetch: As for `core.launch`.
      scratch: The type of `own_scratch`, for a subclass of `Block`.
    """

    name: str
    buffers: list[Any]
    copies: int
    out_type: jax.ShapeDtypeStruct
    load: Callable[..., None]
    mmas: Callable[..., Mmas]
    out_matrix: Callable[[Ref, WorkTile], Ref]
    source_matrix: Callable[[Ref, WorkTile], Ref]
    prefetch: Callable[..., None] | None = None
    scratch: Any = None


def in_batch(ref: Ref, work: WorkTile) -> Ref:
    return ref.at[work.batch if ref.shape[0] > 1 else 0]


def row_groups(plan: Plan, consumer: jax.Array) -> list[Any]:
    """Those of a tile that a consumer owns."""
    count = plan.consumer_rows // plan.row_group
    first = 0 if plan.pingpong else consumer * count
    return [first + nth for nth in range(count)]


@dataclasses.dataclass(frozen=True)
class Block:
    """After `warpgroup` come the kernel's refs. Those of a feature that the plan lacks are None."""

    plan: Plan
    flow: Dataflow
    scheduler: TileScheduler
    warpgroup: jax.Array
    gmems: list[Ref]  # a, b, any scales of the main loop, and any vectors of a prologue.
    vector_gmems: list[Ref | None]
    source_gmem: Ref | None
    out_gmems: list[Ref]
    sums_gmem: Ref | None
    rows_gmem: Ref | None
    buffers: Sequence[Any]  # The stages and the inbox's parts, which may share their bytes.
    pipeline: Pipeline
    out_smem: Ref
    source_scratch: list[Ref] | None
    inbox: Inbox | None
    order: OrderBarrier | None
    prologue_scratch: prologue.Scratch | None
    own_scratch: Any

    producer_warp: ClassVar[bool] = False  # As for `warp_specialized.run`.

    def roles(self) -> Roles:
        count = self.scheduler.count()
        return functools.partial(self._producer, count), functools.partial(self._consumer, count)

    def _mainloop(self, work: Any) -> Mainloop:
        plan = self.plan
        return Mainloop(self.pipeline, plan.steps, plan.pingpong, plan.problem.format.in_registers)

    def _producer(self, count: jax.Array) -> None:
        operands = self.gmems
        if self.prologue_scratch:
            plgpu.barrier_wait(self.prologue_scratch.written)
            operands = [prologue.own_row(self.plan, self.rows_gmem), *self.gmems[1:]]
        pl.loop(0, count)(lambda i: self._produce(i, self.scheduler.work_tile(i), operands))

    def _produce(self, index: jax.Array, work: Any, operands: Sequence[Ref]) -> None:
        def load(step: jax.Array, slot: jax.Array, barrier: Ref) -> None:
            stage = [buffer.at[slot] for buffer in self.buffers[0]]
            self.flow.load(operands, stage, work, work.part * self.plan.steps + step, barrier)

        self._mainloop(work).produce(index, load)

    def _consumer(self, count: jax.Array) -> None:
        if self.prologue_scratch:
            vectors = self.gmems[len(self.plan.staged) :]
            given = self.plan, self.gmems[0], vectors, self.rows_gmem, self.prologue_scratch
            pl.when(self.warpgroup == 0)(functools.partial(prologue.write_row, *given))
        first, stride = (self.warpgroup, CONSUMERS) if self.plan.pingpong else (0, 1)
        own = lax.div(count - first + stride - 1, jnp.int32(stride))

        @pl.loop(0, own)
        def _(nth: jax.Array) -> None:
            index = first + nth * stride
            self._consume(index, self.scheduler.work_tile(index))

        self._even_out_turns(own * CONSUMERS < count)

    def _even_out_turns(self, one_short: jax.Array) -> None:
        if self.order:

            @pl.when(one_short)
            def _empty_turn() -> None:  # Both consumers must take as many.
                with self._turn():
                    pass

    def _turn(self) -> Any:
        return self.order.turn(self.warpgroup) if self.order else contextlib.nullcontext()

    def _consume(self, index: jax.Array, work: Any) -> None:
        plan, (stages, parts) = self.plan, self.buffers
        epilogue, format = self._epilogue(work), plan.problem.format
        sums, scales = self._column_sums(work, epilogue), self._scales(work, epilogue)
        count = plan.consumer_rows // ROWS

        def accumulate(*accs: Ref) -> None:
            early = epilogue.prefetch(), self._start_source(work, epilogue)
            if scales and plan.promotion:
                values = self._promoted(index, work, scales)
            else:
                mmas = self.flow.mmas(*stages, accs, self.warpgroup)
                fold = (sums.add, sums.zeros()) if sums else ()
                total = self._mainloop(work).consume(
                    index, mmas, format.unroll(plan), self._turn(), *fold
                )
                values = [acc[...] for acc in accs] + ([total] if sums else [])
            values = scales.finish(values) if scales else values

            def finish(values: Sequence[jax.Array]) -> None:
                epilogue.store(*early, values[:count])
                if sums:
                    sums.store(values[-1])

            if self.inbox:
                dataclasses.replace(self.inbox, parts=parts).reduce(values, self.warpgroup, finish)
            else:
                finish(values)

        if plan.promotion:
            accumulate()
        else:
            wgmma.with_accumulators(accumulate, *[plan.columns] * count, dtype=format.accumulator)

    def _promoted(self, index: jax.Array, work: WorkTile, scales: Scales) -> list[jax.Array]:
        plan, groups = self.plan, row_groups(self.plan, self.warpgroup)

        def add(step: jax.Array, slot: jax.Array, totals: Any, release: Any) -> list[jax.Array]:
            stage = stage_tiles(plan, self.buffers[0], slot)
            return scales.promote(stage, groups, work.part * plan.steps + step, totals, release)

        with self._turn():
            return self._mainloop(work).consume_serially(index, add, scales.zeros())

    def _scales(self, work: WorkTile, epilogue: Epilogue) -> Scales | None:
        if not self.plan.problem.format.scales_both:
            return None
        gmems = [in_batch(gmem, work) for gmem in self.gmems[2:]]
        return Scales(self.plan, gmems, (epilogue.m_start, epilogue.n_start))

    def _epilogue(self, work: Any) -> Epilogue:
        plan = self.plan
        row = 0 if plan.pingpong else self.warpgroup * plan.consumer_rows
        return Epilogue(
            plan,
            [self.flow.out_matrix(gmem, work) for gmem in self.out_gmems],
            self.out_smem.at[self.warpgroup],
            [None if ref is None else in_batch(ref, work) for ref in self.vector_gmems],
            m_start=work.m * plan.tile_m + (0 if plan.swap else row),
            n_start=work.n * plan.tile_n + (row if plan.swap else 0),
        )

    def _column_sums(self, work: WorkTile, epilogue: Epilogue) -> ColumnSums | None:
        if self.sums_gmem is None:
            return None
        rank = lax.div(epilogue.m_start, jnp.int32(self.plan.consumer_rows))
        own = self.flow.out_matrix(self.sums_gmem, work)
        return ColumnSums(self.plan, self.buffers[0][1], own, rank, epilogue.n_start)

    def _start_source(self, work: WorkTile, epilogue: Epilogue) -> Source | StagedSource | None:
        if self.source_gmem is None:
            return None
        given = self.plan, self.flow.source_matrix(self.source_gmem, work), epilogue.corners()
        if self.source_scratch:
            return StagedSource(*given, self.warpgroup, *self.source_scratch)
        return Source(*given)
