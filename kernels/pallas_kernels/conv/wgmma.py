"""Hopper's convolution: a matmul whose left operand is never written out (an implicit GEMM).

It is the kernel of matmul/wgmma.py, with its producer, its two consumers, its pipeline and its
epilogue. What differs is where the producer loads each stage from. `Layout` views the images as
(rows, planes, channels), in such a way that one tap of the filter only shifts a tile. So a stage is
a plain TMA load of a shifted window, and for a pixel outside the image TMA fills in zeros.

| Pass | m | n | k | Batch |
|---|---|---|---|---|
| forward | rows | output channels | input channels × taps | planes |
| input_grad | rows | input channels | output channels × taps | planes |
| kernel_grad | taps × input channels | output channels | rows × planes | 1 |

In `ConvKernel`, which serves the first two passes, a stage holds some channels of one tap. In
`FilterGradientKernel` it holds some rows of one plane, and each 64 rows of m have their own tap.

`LinesKernel` is the "lines" tiling of the first two passes, for few channels. A tile is some
neighbouring pixels of one line, in consecutive images. A stage holds those pixels with one more on
each side, so each pixel is loaded once for three taps. As a matmul, m counts images, n counts the
pixels of a line times their channels, and the batch counts lines.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Index, Ref
from pallas_kernels.conv.problem import (
    LINE_TILE_K,
    TILE_FIELDS,
    ConvConfig,
    Layout,
    Problem,
    summed_and_produced,
    tile_k,
)
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hopper import smem
from pallas_kernels.hopper.smem import transposed
from pallas_kernels.hopper.warp_specialized import WGMMA_M
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.launch import CLUSTER
from pallas_kernels.matmul import problem as matmul_problem
from pallas_kernels.matmul import wgmma_plan
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.plan import PlanOnMatmul, WorkTile, sum_parts
from pallas_kernels.matmul.wgmma import Block, Inputs, MatmulKernel, Stage, Wgmmas

type Plan = PlanOnMatmul[Problem, ConvConfig, wgmma_plan.Plan]

MOST_TILE_M = 256  # One TMA copy brings the whole tile, and it takes no more rows than this.
LINE_TAPS = 3  # The taps along a line, in the "lines" tiling.


# With a `jit` of its own, the many equal calls in a model are traced and compiled only once.
@functools.partial(jax.jit, static_argnums=0)
def execute(
    plan: Plan,
    images: jax.Array,
    other: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Runs one pass. `images` and `other` are its two arrays, as `problem.OPERANDS` lists them."""
    problem, tiles, layout = plan.problem, plan.tiles, layout_of(plan)
    left, right = _arrange_operands(plan, images, other)
    fuses_epilogue = tiles.finishes and not layout.border
    epilogue: Epilogue[jax.Array] = Epilogue()
    if fuses_epilogue:
        shape = tiles.problem.m, tiles.problem.batch, tiles.problem.n
        epilogue = problem.epilogue(
            None if bias is None else bias[None],
            None if residual is None else residual.reshape(shape),
        )

    (parts,) = _kernel_of(plan).launch(Inputs(left, right, epilogue=epilogue)).matrices

    out = sum_parts(parts[..., : tiles.problem.n], tiles.split_k)[0]
    if problem.computes == "kernel_grad":
        padded_shape = problem.size, problem.size, -1, problem.out_channels
        return out.astype(problem.dtype).reshape(padded_shape)[:, :, : problem.in_channels]
    out = layout.restore(out)
    if not fuses_epilogue:
        (out,) = problem.epilogue(bias, residual).apply(out)
    return out.astype(problem.dtype)


def _arrange_operands(
    plan: Plan, images: jax.Array, other: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the matmul's left and right operands. Often these are the arrays as they stand."""
    problem, layout = plan.problem, layout_of(plan)
    left = layout.arrange(images, shifted=True)
    if problem.computes == "kernel_grad":
        right = layout.arrange(other, shifted=False)
    else:
        right = other.reshape(problem.taps, problem.in_channels, problem.out_channels)
        if problem.computes == "forward" and plan.tiles.problem.transpose_b:
            right = right.mT
    if layout.rows_contiguous:
        left, right = left.transpose(1, 2, 0), right.transpose(1, 2, 0)

    # TMA needs 16-byte strides, and whole tiles of 8 rows by one line in the right operand.
    line = plan.tiles.tile_k
    rows_come_first = problem.computes == "kernel_grad" and not layout.rows_contiguous
    left = _pad_to_multiples(left, (1, 1, 16 // left.dtype.itemsize))
    right = _pad_to_multiples(right, (8, 1, line) if rows_come_first else (1, 8, line))
    return left, right


def _pad_to_multiples(x: jax.Array, multiples: tuple[int, ...]) -> jax.Array:
    sizes = zip(x.shape, multiples, strict=True)
    return jnp.pad(x, [(0, round_up(size, multiple) - size) for size, multiple in sizes])


def _kernel_of(plan: Plan) -> ConvKernel:
    if isinstance(plan.tiles, LineTiles):
        return LinesKernel(plan.tiles, layout_of(plan))
    if plan.problem.computes == "kernel_grad":
        return FilterGradientKernel(plan.tiles, layout_of(plan))
    return ConvKernel(plan.tiles, layout_of(plan))


# The kernels.


@dataclasses.dataclass(frozen=True)
class ConvKernel(MatmulKernel[WorkTile]):
    """The forward pass, and the input's gradient, which is a convolution with the flipped filter.

    a is the images, b is the (taps, channels, channels) filter, and the output is (split_k, rows,
    planes, channels).
    """

    layout: Layout

    def load_stage(
        self, block: Block, work: WorkTile, step: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        plan, problem = self.plan, self.layout.problem
        # Taps change fastest, so a last part of k that runs over finds channels past the end, which
        # are zeros.
        channel_tile, tap = divide(self.k_tile(work, step), problem.taps)
        row, plane = self.layout.source(work.m * plan.tile_m, work.batch, tap)
        summed = pl.ds(channel_tile * plan.tile_k, plan.tile_k)
        produced = pl.ds(work.n * plan.tile_n, plan.tile_n)
        weights = self.filter_window(block, tap, summed, produced)
        images = block.inputs.a.at[pl.ds(row, plan.tile_m), plane, summed]
        plgpu.copy_gmem_to_smem(images, smem.as_rows(stage.a).at[pl.ds(0, plan.tile_m)], full)
        self.load_right(weights, stage.b, full)

    def filter_window(self, block: Block, tap: Index, summed: pl.Slice, produced: pl.Slice) -> Ref:
        """Returns a tap's weights, from the channels that are summed to those that are produced."""
        problem = self.layout.problem
        if problem.computes == "input_grad":
            tap = problem.taps - 1 - tap
        if self.plan.problem.transpose_b:
            return block.inputs.b.at[tap, produced, summed]
        return block.inputs.b.at[tap, summed, produced]

    def load_right(self, window: Ref, tile: Ref, full: Ref) -> None:
        """Loads the right operand, which is the only one that a cluster may share."""
        cluster = CLUSTER if self.plan.multicast == "b" else None
        plgpu.copy_gmem_to_smem(window, tile, full, collective_axes=cluster)

    def wgmmas(self, block: Block, accs: Sequence[Ref]) -> Wgmmas:
        matmul, first_group = self.plan.problem, self.first_row_group(block)

        def issue(slot: jax.Array) -> Iterator[None]:
            rows, right = smem.as_tiles(block.stages.a.at[slot]), block.stages.b.at[slot]
            if matmul.transpose_b:
                right = transposed(right)
            for index, acc in enumerate(accs):
                left = rows.at[pl.ds((first_group + index) * WGMMA_M, WGMMA_M)]
                plgpu.wgmma(acc, transposed(left) if matmul.transpose_a else left, right)
                yield

        return issue

    def first_row_group(self, block: Block) -> Index:
        """Returns the first of the tile's groups of 64 rows that this consumer computes."""
        return 0 if self.plan.pingpong else block.warpgroup * self.plan.accumulators

    def out_matrix(self, out: Ref, work: WorkTile) -> Ref:
        return out.at[work.part, :, work.batch]

    def input_matrix(self, epilogue_input: Ref, work: WorkTile) -> Ref:
        return epilogue_input.at[:, work.batch]

    @property
    def name(self) -> str:
        return f"pallas_conv_{self.layout.problem.computes}"

    @property
    def prefetches(self) -> bool:
        return False

    @property
    def copies_per_stage(self) -> int:
        return 2

    def stage_buffers(self) -> Stage[Ref]:
        """The left operand is one line wide, so that its window may start at any row."""
        plan, dtype, (left, right) = self.plan, self.plan.problem.dtype, self.plan.operands
        line_bytes = plan.tile_k * ITEMSIZE[dtype]
        left_shape = (plan.stages, left.tile_bytes // line_bytes, plan.tile_k)
        return Stage(
            a=smem.line_stages(left_shape, dtype, plan.card.arch),
            b=smem.tiles(plan.stages, right.tile, dtype, line_bytes),
        )

    def out_type(self) -> jax.ShapeDtypeStruct:
        plan = self.plan
        shape = (plan.split_k, plan.problem.m, plan.problem.batch, plan.out_columns)
        return jax.ShapeDtypeStruct(shape, plan.out_dtype)


class FilterGradientKernel(ConvKernel):
    """The filter's gradient. a is the images, and b is the gradient of the output.

    Each accumulator has a tap of its own, so that even few channels fill a tall tile.
    """

    def load_stage(
        self, block: Block, work: WorkTile, step: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        plan, layout, groups = self.plan, self.layout, self.plan.tile_m // WGMMA_M
        row_tile, plane = divide(self.k_tile(work, step), layout.planes)
        row = row_tile * plan.tile_k

        def window(array: Ref, row: jax.Array, plane: Index, channels: pl.Slice) -> Ref:
            rows = pl.ds(row, plan.tile_k)
            if layout.rows_contiguous:
                return array.at[plane, channels, rows]
            return array.at[rows, plane, channels]

        def image_window(group: int) -> Ref:
            tap, channel_block = divide(work.m * groups + group, _channel_blocks(layout.problem))
            shifted_row, shifted_plane = layout.source(row, plane, tap)
            channels = pl.ds(channel_block * WGMMA_M, WGMMA_M)
            return window(block.inputs.a, shifted_row, shifted_plane, channels)

        gradients = window(block.inputs.b, row, plane, pl.ds(work.n * plan.tile_n, plan.tile_n))
        image_windows = [image_window(group) for group in range(groups)]
        for group, images in enumerate(image_windows):
            rows = smem.as_rows(stage.a).at[pl.ds(group * WGMMA_M, WGMMA_M)]
            plgpu.copy_gmem_to_smem(images, rows, full)
        self.load_right(gradients, stage.b, full)

    @property
    def copies_per_stage(self) -> int:
        return self.plan.tile_m // WGMMA_M + 1


@dataclasses.dataclass(frozen=True)
class LinesKernel(ConvKernel):
    """The "lines" tiling. A stage has some channels of one line of the filter, which is 3 taps."""

    plan: LineTiles

    def load_stage(
        self, block: Block, work: WorkTile, step: jax.Array, stage: Stage[Ref], full: Ref
    ) -> None:
        plan = self.plan
        channel_tile, tap_y = divide(self.k_tile(work, step), LINE_TAPS)
        summed, produced = pl.ds(channel_tile * plan.tile_k, plan.tile_k), pl.ds(0, plan.channels)
        for pixel in range(plan.loaded_pixels):
            y, x = work.batch + tap_y - 1, work.n * plan.pixels + pixel - 1
            row, plane = self.layout.pixel(work.m * plan.tile_m, y, x)
            images = block.inputs.a.at[pl.ds(row, plan.tile_m), plane, summed]
            rows = smem.as_rows(stage.a).at[pl.ds(pixel * plan.tile_m, plan.tile_m)]
            plgpu.copy_gmem_to_smem(images, rows, full)
        for tap_x in range(LINE_TAPS):
            weights = self.filter_window(block, tap_y * LINE_TAPS + tap_x, summed, produced)
            self.load_right(weights, stage.b.at[tap_x], full)

    def wgmmas(self, block: Block, accs: Sequence[Ref]) -> Wgmmas:
        plan, first_group = self.plan, self.first_row_group(block)
        products = [
            (tap_x, pixel, index)
            for tap_x in range(LINE_TAPS)
            for pixel in range(plan.pixels)
            for index in range(len(accs))
        ]
        # These `wgmma`s are too short to wait between, so the main loop waits only once a stage:
        # after the first, to release the stage before, or after the last if there is only one slot.
        wait_after = 0 if plan.stages > 1 else len(products) - 1

        def issue(slot: jax.Array) -> Iterator[None]:
            rows = smem.as_tiles(block.stages.a.at[slot])
            for count, (tap_x, pixel, index) in enumerate(products):
                first_row = (pixel + tap_x) * plan.tile_m + (first_group + index) * WGMMA_M
                left, right = rows.at[pl.ds(first_row, WGMMA_M)], block.stages.b.at[slot, tap_x]
                sums = accs[index].at[:, pixel * plan.channels : (pixel + 1) * plan.channels]
                plgpu.wgmma(sums, left, transposed(right) if plan.problem.transpose_b else right)
                if count == wait_after:
                    yield

        return issue

    @property
    def copies_per_stage(self) -> int:
        return self.plan.loaded_pixels + LINE_TAPS


# The plans.


def plan_of(layout: Layout, tiles: wgmma_plan.Plan) -> Plan:
    fields = {name: getattr(tiles, name) for name in TILE_FIELDS}
    fields |= {"tiling": layout.tiling, "multicast": tiles.multicast == "b"}
    return PlanOnMatmul(layout.problem, tiles, ConvConfig(**fields))


def layout_of(plan: Plan) -> Layout:
    assert plan.config.tiling
    return Layout(plan.problem, plan.config.tiling)


def as_matmul(layout: Layout) -> matmul_problem.Problem:
    """Returns the matmul that a pass is, in this layout."""
    problem = layout.problem
    if layout.tiling == "lines":
        return _lines_as_matmul(problem)
    if problem.computes == "kernel_grad":
        batch, n = 1, problem.out_channels
        m = problem.taps * _channel_blocks(problem) * WGMMA_M
        k = layout.planes * round_up(layout.rows, tile_k(problem))
    else:
        summed, n = summed_and_produced(problem)
        batch, m = layout.planes, layout.rows
        k = problem.taps * round_up(summed, tile_k(problem))
    tf32 = problem.dtype == "float32"  # It needs k contiguous in both operands.
    matmul = matmul_problem.Problem(
        m=m,
        n=n,
        k=k,
        dtype=problem.dtype,
        out_dtype=problem.dtype,
        transpose_a=problem.computes == "kernel_grad" and not tf32,
        transpose_b=problem.computes == "input_grad" or tf32,
        batch=batch,
    )
    if layout.border:  # XLA cuts the border off the result, and applies the epilogue in that pass.
        return matmul
    return dataclasses.replace(
        matmul, bias=problem.bias, activation=problem.activation, residual=problem.residual
    )


def _channel_blocks(problem: Problem) -> int:
    """Returns how many groups of 64 rows each tap has in the filter's gradient."""
    return math.ceil(problem.in_channels / WGMMA_M)


LINES_REQUIREMENT = (
    "tiling='lines' is for 3x3 windows in 16 bits that make 32, 64, 96 or 128 channels with no "
    "bias, and not for the kernel's gradient"
)


def takes_lines(problem: Problem) -> bool:
    """Says whether a problem meets `LINES_REQUIREMENT`."""
    _, produced = summed_and_produced(problem)
    return (
        problem.size == LINE_TAPS
        and problem.dtype != "float32"
        and produced % LINE_TILE_K == 0
        and produced <= 128
        and not problem.bias
        and problem.computes != "kernel_grad"
    )


def _lines_as_matmul(problem: Problem) -> matmul_problem.Problem:
    summed, produced = summed_and_produced(problem)
    return matmul_problem.Problem(
        m=problem.batch,
        n=problem.width * produced,
        k=LINE_TAPS * round_up(summed, LINE_TILE_K),
        dtype=problem.dtype,
        out_dtype=problem.dtype,
        transpose_b=problem.computes == "input_grad",
        batch=problem.height,
        activation=problem.activation,
        residual=problem.residual,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LineTiles(wgmma_plan.Plan):
    """The plan of `LinesKernel`, in which each pixel of the result has `channels` values."""

    channels: int

    @property
    def pixels(self) -> int:
        """The neighbouring pixels in a tile."""
        return self.tile_n // self.channels

    @property
    def loaded_pixels(self) -> int:
        return self.pixels + LINE_TAPS - 1

    @property
    def mma_columns(self) -> list[int]:
        return [self.channels] * LINE_TAPS * self.pixels

    @property
    def loaded_bytes(self) -> int:
        images, weights = self.operands
        per_step = self.cluster_size * images.tile_bytes + weights.tile_bytes
        return self.items * self.steps * per_step

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """Describes only what a stage holds, since `LinesKernel` finds its own windows."""
        dtype = self.problem.dtype

        def staged(*tile: int) -> Operand:
            return Operand(tile, tile, (), dtype, self.tile_k * ITEMSIZE[dtype], copied=False)

        images = staged(self.loaded_pixels * self.tile_m, self.tile_k)
        if self.problem.transpose_b:
            return images, staged(LINE_TAPS, self.channels, self.tile_k)
        return images, staged(LINE_TAPS, self.tile_k, self.channels)
