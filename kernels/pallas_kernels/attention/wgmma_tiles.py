"""What Hopper's forward and backward kernels share: the launch, and operations on tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers, soft_cap
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.scheduler import TileCounter, TileScheduler, WorkTile
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import Arch
from pallas_kernels.hopper import smem, warp_specialized
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Roles

# Some rows of one head in shared memory, as buffers side by side. There is usually one buffer.
# `smem_tiles` says when there are more.
type SmemTile = Sequence[Ref]
# Sets the hidden scores of one step to -inf.
type ApplyMask = Callable[[jax.Array], jax.Array]

BUFFER_ALIGNMENT = 1024  # Pallas starts each buffer in shared memory at a multiple of this.
BARRIER_BYTES = 512

# The registers of each thread in the producer and in a consumer, by the number of consumers. With
# one consumer, every thread can have the maximum from the start.
REGISTERS = {2: (24, 240), 3: (32, 160)}


class Block[Steps](Protocol):
    """A kernel's two roles. Each handles one work tile, and returns how many steps that took."""

    def produce(self, tile: WorkTile) -> Steps: ...

    def consume(self, tile: WorkTile) -> Steps: ...


def launch(
    name: str,
    make_block: Callable[..., Block[Any]],
    *,
    scheduler: TileScheduler,
    consumers: int,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    scratch: Mapping[str, Any],
    zero_steps: int | tuple[int, ...] = 0,
) -> dict[str, Any]:
    """Runs a persistent kernel over the scheduler's work tiles, and returns its outputs by name.

    Args:
      make_block: Takes `consumer` and the refs as keyword arguments.
      inputs: Arrays, or pytrees of them, by the names of their refs. `outputs` has array types and
        `scratch` has shared memory and barriers. An entry that is None arrives as None.
      zero_steps: A 0 for each count of steps that the block's roles return.
    """
    names = [*inputs, *outputs, *scratch]

    def roles(warpgroup: jax.Array, schedule_gmem: Ref, *refs: Any) -> Roles:
        *block_refs, counter_barriers = refs
        block = make_block(
            consumer=Consumer(warpgroup, scheduler.card.arch),
            **dict(zip(names, block_refs, strict=True)),
        )
        if scheduler.is_dynamic:
            counter = TileCounter(gmem=schedule_gmem, **counter_barriers)
            return (
                lambda: scheduler.for_each_claimed_tile(counter.claim_next, block.produce),
                lambda: scheduler.for_each_claimed_tile(counter.read_claimed, block.consume),
            )
        return (
            lambda: scheduler.for_each_tile(schedule_gmem, block.produce, zero_steps),
            lambda: scheduler.for_each_tile(schedule_gmem, block.consume, zero_steps),
        )

    results = warp_specialized.run(
        roles,
        TileCounter.new_ref(scheduler.clusters) if scheduler.is_dynamic else scheduler.successors(),
        *inputs.values(),
        card=scheduler.card,
        name=name,
        out_type=list(outputs.values()),
        clusters=scheduler.clusters,
        cluster=scheduler.cluster,
        consumers=consumers,
        registers=REGISTERS.get(consumers),
        scratch=[
            *scratch.values(),
            TileCounter.barriers(consumers) if scheduler.is_dynamic else None,
        ],
    )
    return dict(zip(outputs, results, strict=True))


def smem_tiles(
    problem: Problem,
    arch: Arch,
    q_rows: int,
    *,
    count: int,
    rows: int,
    columns: int | None = None,
    dtype: str | None = None,
) -> SmemTile:
    """Declares `count` tiles in shared memory, each with `rows` rows of one head.

    TMA can cut an array into `wgmma`'s 8-row tiles only if its length is a multiple of 8. If the
    keys or the `q_rows` rows of q are not, a tile is copied one swizzle line of columns at a time,
    and each such line has a buffer of its own. A line is the most of 128, 64 and 32 bytes that
    divides a row. A tile has `columns` columns, by default those of a head of q.
    """
    columns, dtype = columns or problem.head_size, dtype or problem.dtype
    swizzle = smem.widest_swizzle(columns * ITEMSIZE[dtype])
    assert swizzle
    if (smem.rows_tile(q_rows) and smem.rows_tile(problem.keys)) or not arch.ref_layouts:
        return [smem.tiles(count, (rows, columns), dtype, swizzle)]
    line = swizzle // ITEMSIZE[dtype]
    return [smem.line_stages((count, rows, line), dtype, arch)] * (columns // line)


def staging_widths(head_size: int) -> list[int]:
    """Returns the numbers of columns that `store` may take at a time, the largest first."""
    return [
        head_size,
        *(width for width in (128, 64, 32) if head_size > width and not head_size % width),
    ]


@dataclasses.dataclass(frozen=True)
class Consumer:
    """A consumer warpgroup. Its index is read once and kept, since each read costs a shuffle."""

    index: jax.Array
    arch: Arch

    def rows_of(self, tile: SmemTile, loop_counter: jax.Array | None = None) -> SmemTile:
        """Returns this consumer's 64 rows of a tile.

        Given a loop's counter, the `wgmma` descriptors of those rows are computed inside that loop,
        and so hold no registers between its steps.
        """
        index = self._index_in(loop_counter)
        # A buffer of one line that is not viewed `as_tiles` has groups of 8 rows on its first axis.
        size = WGMMA_M if tile[0].ndim == 2 else WGMMA_M // 8
        return [buffer.at[pl.ds(index * size, size)] for buffer in tile]

    def own_tile(self, tiles: SmemTile, loop_counter: jax.Array | None = None) -> SmemTile:
        """Returns this consumer's tile, where `smem_tiles` has declared one for each consumer."""
        index = self._index_in(loop_counter)
        return [buffer.at[index] for buffer in tiles]

    def _index_in(self, loop_counter: jax.Array | None) -> jax.Array:
        if loop_counter is None:
            return self.index
        return registers.prevent_hoisting(self.index, loop_counter)

    def issue_matmul_transposed(self, acc: Ref, a: SmemTile, b: SmemTile) -> None:
        """Issues `acc = a @ b.T` into a new accumulator, as one `wgmma` group for each buffer."""
        for index, (a_buffer, b_buffer) in enumerate(zip(a, b, strict=True)):
            plgpu.wgmma(acc, a_buffer, smem.transposed(b_buffer))
            if index == 0:
                mosaic.overwrite_accumulator(self.arch, depth=a_buffer.shape[1])

    def resume(self, acc: Ref, earlier: jax.Array) -> Callable[[], jax.Array]:
        """Starts a new accumulator from the sums `earlier`.

        Returns a function that waits for all `wgmma`s and gives the total.
        """
        if not self.arch.accumulator_stores:
            return lambda: earlier + warp_specialized.result(acc)
        acc[...] = earlier
        return lambda: warp_specialized.result(acc)


def issue_matmul_add(acc: Ref, a: jax.Array, b: SmemTile) -> None:
    """Issues `acc += a @ b` with `a` in registers, as one `wgmma` group for each buffer."""
    for acc_columns, buffer in zip(smem.split_like(acc, b), b, strict=True):
        plgpu.wgmma(acc_columns, a, buffer)


def probabilities_under_matmul(
    problem: Problem,
    scale: float,
    scores: jax.Array,
    apply_mask: ApplyMask | None,
    probabilities: Callable[[jax.Array, ApplyMask | None], jax.Array],
    prob_grads_acc: Ref,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Works on S while dP's matmul runs. Returns S after any soft cap, P and dP.

    The barriers keep that work ahead of the wait for dP. With a cap it is only the tanh, which dS
    needs too. The registers could hold neither P nor a masked copy beside it, so the mask goes into
    the tanh itself.
    """
    if problem.soft_cap is None:
        probs = lax.optimization_barrier(probabilities(scores, apply_mask))
        return scores, probs, warp_specialized.result(prob_grads_acc)
    tanh = soft_cap.apply(problem, scores, scale)
    tanh = lax.optimization_barrier(apply_mask(tanh) if apply_mask else tanh)
    prob_grads = warp_specialized.result(prob_grads_acc)
    return tanh, probabilities(tanh, None), prob_grads


def load(tile: SmemTile) -> jax.Array:
    parts = [part for buffer in tile for part in _in_narrow_parts(buffer)]
    return jnp.concatenate([plgpu.load(part, layout=registers.LAYOUT) for part in parts], axis=1)


def _in_narrow_parts(buffer: Ref) -> list[Ref]:
    """Cuts a wide buffer into parts whose accesses all share the registers of their offsets."""
    width = buffer.shape[1]
    if width <= 128:
        return [buffer]
    return [buffer.at[:, start : start + 64] for start in range(0, width, 64)]


def load_as_float32(tile: SmemTile) -> jax.Array:
    return load(tile).astype(jnp.float32)


def store(values: Sequence[jax.Array], via: Sequence[SmemTile], to: Sequence[Ref]) -> None:
    """Rounds each value into its tile of shared memory, and has TMA copy that to global memory.

    No other warpgroup may use those tiles. If they are narrower than the values, the columns pass
    through them in parts. TMA drops the rows past the end of an array.
    """
    width = via[0][0].shape[-1]  # That of one buffer.
    for part in range(0, values[0].shape[1], width * len(via[0])):
        columns = [slice(part + i * width, part + (i + 1) * width) for i in range(len(via[0]))]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # The last store may still read the tiles.
        for value, tile in zip(values, via, strict=True):
            for buffer, own in zip(tile, columns, strict=True):
                _write(smem.as_tiles(buffer), warp_specialized.rounded(value[:, own], buffer.dtype))
        plgpu.commit_smem()
        for tile, gmem in zip(via, to, strict=True):
            for buffer, own in zip(tile, columns, strict=True):
                plgpu.copy_smem_to_gmem(smem.as_rows(buffer), gmem.at[:, own])


def _write(buffer: Ref, value: jax.Array) -> None:
    parts = _in_narrow_parts(buffer)
    width = parts[0].shape[1]
    for index, part in enumerate(parts):
        mosaic.store(part, value[:, index * width : (index + 1) * width])


def store_per_row(gmem: Ref, first_row: jax.Array, vector: jax.Array) -> None:
    """Stores one value for each of a consumer's rows, such as their log-sum-exp.

    The length of `gmem` is a multiple of 64, so the rows lie wholly inside it or wholly outside.
    """

    @pl.when(first_row < gmem.shape[0])
    def _() -> None:
        gmem[pl.ds(first_row, WGMMA_M)] = vector
