"""How Hopper's kernels add a bias to their scores.

The producer loads each step's part of the bias by TMA, into a pipeline of its own. A matrix is read
where it lies, in its own type, and also by the kernels whose scores are transposed. TMA gives zeros
past its edges, so it needs no padding to whole tiles.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import bias as biases
from pallas_kernels.attention import masks, registers, wgmma_tiles
from pallas_kernels.attention.bias import Bias
from pallas_kernels.attention.masks import Mask, Tiling
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.wgmma_tiles import Consumer, SmemTile
from pallas_kernels.hardware import Arch
from pallas_kernels.hopper import smem
from pallas_kernels.hopper.warp_specialized import WGMMA_M, Pipeline
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.thread.registers import Accumulator, Fragments, Register, per_thread

TMA_ALIGNMENT = 16  # In bytes.
MOST_STAGES = 3


def smem_bytes(problem: Problem, tiles: int, columns: int) -> int:
    """Returns the shared memory for the bias of this many tiles of 64 rows of scores."""
    if not problem.biased:
        return 0
    matrix, vector = WGMMA_M * columns * problem.bias_bytes, max(WGMMA_M, columns) * 4
    return round_up(tiles * max(matrix, vector), wgmma_tiles.BUFFER_ALIGNMENT)


def batch_and_head(
    flat_head: jax.Array, batch: int, heads: int, bias: Bias[Ref] | None
) -> tuple[jax.Array, jax.Array]:
    """Splits the scheduler's index, so that neighbouring ones share a bias if any do."""
    if bias is not None and bias.vector_axis is None and bias.values.shape[0] == 1:
        head, sequence = divide(flat_head, batch)
        return sequence, head
    return divide(flat_head, heads)


def prepare(bias: jax.Array | None, tiling: Tiling) -> Bias[jax.Array] | None:
    """Returns a kernel's input. A matrix keeps the caller's order, queries by keys."""
    if bias is None:
        return None
    if not biases.is_matrix(bias):
        return biases.in_whole_tiles(tiling, bias)
    queries, keys = bias.shape[2:]
    padded = queries, round_up(keys, TMA_ALIGNMENT // bias.dtype.itemsize)
    if tiling.transposed and bias.dtype == jnp.float32:
        # A consumer's 64 keys take two swizzle lines, which it can transpose only from one buffer.
        padded = round_up(queries, 8), round_up(keys, smem.SWIZZLES[0] // bias.dtype.itemsize)
    return Bias(masks.pad_scores(bias, padded), vector_axis=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BiasPipeline:
    """A pipeline whose stage has one step's bias, in parts of 64 rows of scores.

    Its methods take an item, as those of `Pipeline` do.
    """

    barriers: Pipeline
    buffers: SmemTile  # The first axis runs over the slots, and within each over the parts.
    tiling: Tiling = dataclasses.field(metadata={"static": True})
    parts: int = dataclasses.field(metadata={"static": True})
    vector_axis: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        bias: Bias[jax.Array] | None,
        tiling: Tiling,
        arch: Arch,
        stages: int,
        consumers: int,
        parts: int | None = None,
    ) -> BiasPipeline | None:
        """Describes the pipeline for what `prepare` has returned.

        By default each consumer has a part of its own.
        """
        if bias is None:
            return None
        parts = parts or consumers
        count, scores = stages * parts, (WGMMA_M, tiling.tile_columns)
        if bias.vector_axis is None:
            dtype, (queries, keys) = bias.values.dtype, bias.values.shape[2:]
            in_tiles = queries % 8 == 0 and keys * dtype.itemsize % smem.SWIZZLES[0] == 0
            shape = tiling.as_rows_and_columns(*scores)
            buffers = smem.column_blocks(count, shape, dtype.name, not in_tiles, arch)
        else:
            buffers = [mosaic.as_ref(plgpu.SMEM((count, scores[bias.vector_axis]), jnp.float32))]
        barriers = Pipeline.barriers_only(
            stages=stages, copies=parts * len(buffers), readers=consumers, multicast=False
        )
        return cls(barriers, buffers, tiling, parts, bias.vector_axis)

    def produce(
        self, item: jax.Array, bias: Bias[Ref], mask: Mask, first_row: jax.Array, tile: jax.Array
    ) -> None:
        """Loads the bias of `mask`'s head, for the block's rows and this tile of columns."""
        gmem = masks.broadcast_at(bias.values, mask.batch, mask.head)
        columns = pl.ds(tile * self.tiling.tile_columns, self.tiling.tile_columns)
        slot = divide(item, self.barriers.stages)[1]
        self.barriers.acquire(slot)
        for part in range(self.parts):
            rows = pl.ds(first_row + part * WGMMA_M, WGMMA_M)
            if self.vector_axis is None:
                window = gmem.at[self.tiling.as_rows_and_columns(rows, columns)]
            else:
                window = gmem.at[(rows, columns)[self.vector_axis]]
            targets = self._part(item, part)
            for source, target in zip(smem.split_like(window, targets), targets, strict=True):
                plgpu.copy_gmem_to_smem(source, smem.as_rows(target), self.barriers.full.at[slot])

    def logits(
        self, item: jax.Array, consumer: Consumer, scores: jax.Array, scale: float
    ) -> jax.Array:
        """Waits for an item, and returns `scale * scores + bias`. `release` must follow."""
        self.barriers.wait(item)
        buffers = self._part(item, consumer.index)
        if self.vector_axis is not None:
            layout = registers.PER_COLUMN if self.vector_axis else registers.PER_ROW
            vector = plgpu.load(buffers[0], layout=layout)
            return scores * scale + lax.broadcast_in_dim(vector, scores.shape, [self.vector_axis])
        tile = [smem.as_tiles(buffer) for buffer in buffers]
        if not self.tiling.transposed:
            matrix = wgmma_tiles.load(tile)
        else:
            (buffer,) = tile
            matrix = plgpu.load(smem.transposed(buffer), layout=plgpu.Layout.WGMMA_TRANSPOSED)
            matrix = plgpu.layout_cast(matrix, registers.LAYOUT)
        return scores * scale + _as_float32(matrix, consumer.arch)

    def release(self, item: jax.Array) -> None:
        plgpu.commit_smem()  # This fence orders our loads before TMA's next write to the stage.
        self.barriers.release(item)

    def _part(self, item: jax.Array, part: jax.Array | int) -> list[Ref]:
        slot = divide(item, self.barriers.stages)[1]
        return [buffer.at[slot * self.parts + part] for buffer in self.buffers]


def _as_float32(tile: jax.Array, arch: Arch) -> jax.Array:
    """Converts bfloat16 with one instruction for each value, where `astype` takes nearly two."""
    if tile.dtype != jnp.bfloat16 or not arch.inline_ptx:
        return tile.astype(jnp.float32)

    def widen(fragments: Fragments) -> list[Fragments]:
        def values(pairs: list[Register]) -> list[Register]:
            return [half.as_float() for pair in pairs for half in (pair << 16, pair & -(1 << 16))]

        return [[[values(pairs) for pairs in strips] for strips in fragments]]

    (wide,) = per_thread(widen, tile, results=[Accumulator(*tile.shape)])
    return wide
