"""Hands tiles out in order at run time, for a kernel whose tiles wait for earlier ones.

A fixed assignment would give some of those earlier tiles to a block that is not resident yet, if
the kernel gets fewer SMs than it has blocks. A ticket is only ever held by a block that is running.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.registers import PER_ROW, prevent_hoisting
from pallas_kernels.attention.scheduler import TileScheduler
from pallas_kernels.hardware import Arch
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M, OrderBarrier, Roles
from pallas_kernels.launch import GRID

# Hands tiles out in order at run time, for a kernel whose tiles wait for earlier ones.
#
# A fixed assignment would give some of those earlier tiles to a block that is not resident yet, if
# the kernel gets fewer SMs than it has blocks. A ticket is only ever held by a block that is running.


@dataclasses.dataclass(frozen=True)
class Tickets:
    """The producer draws a ticket, and every warpgroup of its block reads it.

    The ticket is passed on in global memory, since the fused kernel has no shared memory to spare.
    """

    gmem: Ref  # Each block's current ticket, and then the count of those that have been drawn.
    drawn: Ref
    read: Ref

    @staticmethod
    def new_ref(blocks: int) -> Ref:
        return jax.new_ref(jnp.zeros(blocks + 1, jnp.int32))

    @staticmethod
    def barriers(consumers: int) -> list[plgpu.Barrier]:
        return [plgpu.Barrier(), plgpu.Barrier(num_arrivals=consumers + 1)]

    def draw(self, earlier: jax.Array) -> jax.Array:
        """For the producer, which has drawn `earlier` tickets before this one."""
        pl.when(earlier > 0)(lambda: plgpu.barrier_wait(self.read))
        mosaic.fetch_and_increment(self.gmem.at[pl.ds(self.gmem.shape[0] - 1, 1)], self._own)
        plgpu.barrier_arrive(self.drawn)
        return self.receive(earlier)

    def receive(self, _: jax.Array) -> jax.Array:
        """For a consumer."""
        plgpu.barrier_wait(self.drawn)
        # ptxas serialises `wgmma`s in a loop that it thinks some lanes could leave early.
        ticket = mosaic.warp_uniform(mosaic.load_acquire(self._own))
        plgpu.barrier_arrive(self.read)
        return ticket

    @property
    def _own(self) -> Ref:
        return self.gmem.at[pl.ds(lax.axis_index(GRID), 1)]


# What the three attention kernels share: the launch, a consumer's steps and helpers for tiles.


type Tile = Sequence[Ref]  # In shared memory, as blocks of columns.

# Registers per thread in the producer and in a consumer, by the number of consumers. With only
# one, every thread can have the most from the start.
REGISTERS = {2: (24, 240), 3: (32, 160)}


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A compute warpgroup. Its index is read once, since each read is a shuffle."""

    index: jax.Array
    arch: Arch

    def rows_of(self, tile: Tile, item: jax.Array | None = None) -> Tile:
        """With a loop's `item`, the `wgmma` descriptors of these rows stay inside that loop."""
        index = self.index if item is None else prevent_hoisting(self.index, item)
        return [block.at[pl.ds(index * WGMMA_M, WGMMA_M)] for block in tile]

    def slot_of(self, stages: Tile) -> Tile:
        """Of a buffer with a stage for each consumer."""
        return [block.at[self.index] for block in stages]

    def start(self, acc: Ref, a: Tile, b: Tile) -> None:
        """Issues `a @ b.T` into a new accumulator, as one `wgmma` group for each block."""
        for index, (left, right) in enumerate(zip(a, b, strict=True)):
            plgpu.wgmma(acc, left, smem.transposed(right))
            if index == 0:
                mosaic.overwrite_accumulator(self.arch, depth=left.shape[1])

    def resume(self, acc: Ref, earlier: jax.Array) -> Callable[[], jax.Array]:
        """Starts a new accumulator from `earlier`. The function returned awaits the total."""
        if not self.arch.accumulator_stores:
            return lambda: earlier + warp_specialized.result(acc)
        acc[...] = earlier
        return lambda: warp_specialized.result(acc)

    def in_turn(self, order: OrderBarrier | None) -> Any:
        return order.turn(self.index) if order else contextlib.nullcontext()

    def store(
        self, values: Sequence[jax.Array], stages: Sequence[Tile], windows: Sequence[Ref]
    ) -> None:
        """`stages` are this consumer's own. TMA drops the rows past the end of the array."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for value, blocks in zip(values, stages, strict=True):
            value, width = warp_specialized.rounded(value, blocks[0].dtype), blocks[0].shape[-1]
            for index, block in enumerate(blocks):
                part = value[:, index * width : (index + 1) * width]
                smem.as_tiles(block)[...] = part
        plgpu.commit_smem()
        for blocks, window in zip(stages, windows, strict=True):
            for block, part in zip(blocks, smem.split_like(window, blocks), strict=True):
                plgpu.copy_smem_to_gmem(smem.as_rows(block), part)


def buffers(problem: Problem, arch: Arch, rows: int) -> Callable[..., Tile]:
    """A function from a count, a height and perhaps a type to the stages of such tiles of a head.

    TMA can cut only a multiple of 8 `rows`, or keys, into `wgmma`'s tiles. Other lengths are copied
    one swizzle line at a time.
    """
    by_lines = not (smem.rows_tile(rows) and smem.rows_tile(problem.keys))

    def stages(count: int, height: int, dtype: str = problem.dtype) -> Tile:
        return smem.column_blocks(count, (height, problem.head_size), dtype, by_lines, arch)

    return stages


def accumulate(acc: Ref, a: Any, b: Tile) -> None:
    """Issues `acc += a @ b`, as one `wgmma` group for each block."""
    for columns, block in zip(smem.split_like(acc, b), b, strict=True):
        plgpu.wgmma(columns, a, block)


def load(tile: Tile) -> jax.Array:
    blocks = [plgpu.load(block, layout=plgpu.Layout.WGMMA) for block in tile]
    return jnp.concatenate(blocks, axis=1).astype(jnp.float32)


def launch(
    name: str,
    make_block: Callable[..., Any],
    *,
    scheduler: TileScheduler,
    consumers: int,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    scratch: Sequence[Any],
    no_steps: Any = 0,
) -> Sequence[Any]:
    """Runs `make_block(consumer, *inputs, *outputs, *scratch)`, with refs, on every tile.

    The block's `produce` and `consume` take a `WorkTile`, and return how many steps it took.
    If they return several counts, `no_steps` has a 0 for each.
    """
    card, by_ticket = scheduler.card, scheduler.lag > 0

    def roles(warpgroup: jax.Array, order: Ref | None, *refs: Any) -> Roles:
        *own, barriers = refs
        block = make_block(Consumer(warpgroup, card.arch), *own)
        if by_ticket:
            tickets = Tickets(order, *barriers)
            return (
                lambda: scheduler.for_each_ticket(tickets.draw, block.produce),
                lambda: scheduler.for_each_ticket(tickets.receive, block.consume),
            )
        each_tile = functools.partial(scheduler.for_each_tile, order, no_steps=no_steps)
        return lambda: each_tile(block.produce), lambda: each_tile(block.consume)

    return warp_specialized.run(
        roles,
        Tickets.new_ref(scheduler.clusters) if by_ticket else scheduler.successors(),
        *inputs,
        card=card,
        name=name,
        out_type=list(outputs),
        clusters=scheduler.clusters,
        cluster=scheduler.cluster,
        consumers=consumers,
        registers=REGISTERS.get(consumers),
        scratch=[*scratch, Tickets.barriers(consumers) if by_ticket else None],
    )


def load_per_row(row_gmem: Ref, start: jax.Array) -> jax.Array:
    """Rows past the end are never stored, so any values in bounds will do for them."""
    window = pl.ds(jnp.minimum(start, row_gmem.shape[0] - WGMMA_M), WGMMA_M)
    return plgpu.load(row_gmem.at[window], layout=PER_ROW, optimized=False)


def store_per_row(row_gmem: Ref, start: jax.Array, vector: jax.Array) -> None:
    """`row_gmem` is a multiple of 64 long, so a warpgroup is inside it or outside."""

    @pl.when(start < row_gmem.shape[0])
    def _() -> None:
        row_gmem[pl.ds(start, WGMMA_M)] = vector
