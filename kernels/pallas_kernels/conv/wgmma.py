"""The "lines" tiling: a tile is some neighbouring pixels of one line, in consecutive images.

A stage holds those pixels with one more on each side, so each is loaded once for three taps. As a
matmul, m counts images, n the pixels of a line times their channels, and the batch counts lines.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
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
from pallas_kernels.matmul import wgmma, wgmma_plan
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.operands import Operand
from pallas_kernels.matmul.plan import PlanOnMatmul, WorkTile, sum_parts
from pallas_kernels.matmul.wgmma import Dataflow, Mmas

# The "lines" tiling: a tile is some neighbouring pixels of one line, in consecutive images.
#
# A stage holds those pixels with one more on each side, so each is loaded once for three taps. As a
# matmul, m counts images, n the pixels of a line times their channels, and the batch counts lines.


TAPS = 3  # Along a line.
NEEDS = (
    "tiling='lines' is for 3x3 windows in 16 bits that make 32, 64, 96 or 128 channels with no "
    "bias, and not for the kernel's gradient"
)


def applies(problem: Problem) -> bool:
    produced = summed_and_produced(problem)[1]
    shaped = problem.size == TAPS and produced % LINE_TILE_K == 0 and produced <= 128
    simple = problem.computes != "kernel_grad" and not problem.bias
    return shaped and simple and problem.dtype != "float32"


def lines_as_matmul(problem: Problem) -> matmul_problem.Problem:
    summed, produced = summed_and_produced(problem)
    return matmul_problem.Problem(
        m=problem.batch,
        n=problem.width * produced,
        k=TAPS * round_up(summed, LINE_TILE_K),
        dtype=problem.dtype,
        out_dtype=problem.dtype,
        transpose_b=problem.computes == "input_grad",
        batch=problem.height,
        activation=problem.activation,
        residual=problem.residual,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles(wgmma_plan.Plan):
    channels: int  # That one pixel of the result has.

    @property
    def pixels(self) -> int:
        return self.tile_n // self.channels

    @property
    def mma_columns(self) -> list[int]:
        return [self.channels] * TAPS * self.pixels

    @property
    def loaded_bytes(self) -> int:
        images, weights = self.operands
        return (
            self.items * self.steps * (self.cluster_size * images.tile_bytes + weights.tile_bytes)
        )

    @functools.cached_property
    def operands(self) -> tuple[Operand, Operand]:
        """What a stage holds."""
        dtype, sides = self.problem.dtype, (self.channels, self.tile_k)
        tiles = (
            ((self.pixels + 2) * self.tile_m, self.tile_k),
            (TAPS, *sides[:: 1 if self.problem.transpose_b else -1]),
        )
        swizzle = self.tile_k * ITEMSIZE[dtype]
        images, weights = (Operand(tile, tile, (), dtype, swizzle, copied=False) for tile in tiles)
        return images, weights


def load_lines(
    layout: Layout, tiles: Tiles, gmems: Any, stage: Any, work: WorkTile, k: jax.Array, full: Ref
) -> None:
    (images, weights), (channel_tile, down) = gmems, divide(k, TAPS)
    summed, rows = pl.ds(channel_tile * tiles.tile_k, tiles.tile_k), smem.as_rows(stage[0])
    for index in range(tiles.pixels + 2):
        y, x = work.batch + down - 1, work.n * tiles.pixels + index - 1
        row, plane = layout.pixel(work.m * tiles.tile_m, y, x)
        target = rows.at[pl.ds(index * tiles.tile_m, tiles.tile_m)]
        plgpu.copy_gmem_to_smem(images.at[pl.ds(row, tiles.tile_m), plane, summed], target, full)
    cluster, produced = CLUSTER if tiles.multicast == "b" else None, pl.ds(0, tiles.channels)
    for right in range(TAPS):
        tap = down * TAPS + right
        # The input's gradient is a convolution with the flipped filter.
        at = (
            (TAPS**2 - 1 - tap, produced, summed)
            if tiles.problem.transpose_b
            else (tap, summed, produced)
        )
        plgpu.copy_gmem_to_smem(weights.at[at], stage[1].at[right], full, collective_axes=cluster)


def mmas(
    tiles: Tiles, images_smem: Ref, weights_smem: Ref, accs: Sequence[Ref], consumer: jax.Array
) -> Mmas:
    first = 0 if tiles.pingpong else consumer * len(accs)
    products = [
        (tap, pixel, i)
        for tap in range(TAPS)
        for pixel in range(tiles.pixels)
        for i in range(len(accs))
    ]

    def multiply(slot: jax.Array) -> Iterator[None]:
        stage = smem.as_tiles(images_smem.at[slot])
        for issued, (tap, pixel, index) in enumerate(products):
            left = stage.at[
                pl.ds((pixel + tap) * tiles.tile_m + (first + index) * WGMMA_M, WGMMA_M)
            ]
            right = weights_smem.at[slot, tap]
            sums = accs[index].at[:, pixel * tiles.channels : (pixel + 1) * tiles.channels]
            plgpu.wgmma(sums, left, smem.transposed(right) if tiles.problem.transpose_b else right)
            # They are too short to wait between. One pause frees the stage before, or a lone one.
            if issued == (0 if tiles.stages > 1 else len(products) - 1):
                yield

    return multiply


# A convolution's pass as a matmul whose left operand is never written out.
#
# | Pass | m | n | k | Batch |
# |---|---|---|---|---|
# | forward | rows | output channels | input channels × taps | planes |
# | input_grad | rows | input channels | output channels × taps | planes |
# | kernel_grad | taps × input channels | output channels | rows × planes | 1 |


MOST_TILE_M = 256  # One TMA load brings the whole tile.


type Plan = PlanOnMatmul[Problem, ConvConfig, wgmma_plan.Plan]


def plan_of(layout: Layout, tiles: wgmma_plan.Plan) -> Plan:
    fields = {name: getattr(tiles, name) for name in TILE_FIELDS}
    fields |= {"tiling": layout.tiling, "multicast": tiles.multicast == "b"}
    return PlanOnMatmul(layout.problem, tiles, ConvConfig(**fields))


def layout_of(plan: Plan) -> Layout:
    assert plan.config.tiling
    return Layout(plan.problem, plan.config.tiling)


def plan_as_matmul(layout: Layout) -> matmul_problem.Problem:
    problem = layout.problem
    if layout.tiling == "lines":
        return lines_as_matmul(problem)
    tf32 = problem.dtype == "float32"
    if problem.computes == "kernel_grad":
        batch, n = 1, problem.out_channels
        m = problem.taps * channel_blocks(problem) * WGMMA_M
        k = layout.planes * round_up(layout.rows, tile_k(problem))
    else:
        summed, n = summed_and_produced(problem)
        batch, m, k = layout.planes, layout.rows, problem.taps * round_up(summed, tile_k(problem))
    flip_a = problem.computes == "kernel_grad" and not tf32
    flip_b, dtype = problem.computes == "input_grad" or tf32, problem.dtype
    # XLA slices a result that has a border, and applies the epilogue in that same pass.
    fused = () if layout.border else ("bias", "activation", "residual")
    epilogue = {name: getattr(problem, name) for name in fused}
    return matmul_problem.Problem(
        m, n, k, dtype, dtype, "dense", flip_a, flip_b, batch=batch, **epilogue
    )


def channel_blocks(problem: Problem) -> int:
    """The kernel's gradient gives each tap this many `wgmma`s' rows."""
    return math.ceil(problem.in_channels / WGMMA_M)


# Feeds the matmul kernel with shifted windows of the images.


# One stage's windows in global memory: the left operand's, stacked in that order, and the right's.
type Windows = tuple[list[Ref], Ref]


def launch(
    plan: Plan,
    left: jax.Array,
    right: jax.Array,
    epilogue: Epilogue[jax.Array],
) -> jax.Array:
    """Returns the matmul's (split_k, m, batch, out_columns). A residual is (m, batch, n)."""
    tiles, problem = plan.tiles, plan.problem
    for_kernel = problem.computes == "kernel_grad"
    windows = _gradient_windows if for_kernel else _image_windows
    left_copies = tiles.tile_m // WGMMA_M if for_kernel else 1
    height = tiles.tile_m // left_copies

    def load(gmems: list[Ref], stage: list[Ref], work: WorkTile, k: jax.Array, full: Ref) -> None:
        lefts, right = windows(plan, gmems[0], gmems[1], work, k)
        rows = smem.as_rows(stage[0])
        for index, window in enumerate(lefts):
            plgpu.copy_gmem_to_smem(window, rows.at[pl.ds(index * height, height)], full)
        cluster = CLUSTER if tiles.multicast == "b" else None
        plgpu.copy_gmem_to_smem(right, stage[1], full, collective_axes=cluster)

    swizzle = tiles.tile_k * ITEMSIZE[problem.dtype]
    left_shape = (tiles.stages, tiles.operands[0].tile_bytes // swizzle, tiles.tile_k)
    out_shape = (tiles.split_k, tiles.problem.m, tiles.problem.batch, tiles.out_columns)
    flow = Dataflow(
        name=f"pallas_conv_{problem.computes}",
        buffers=[
            smem.line_stages(left_shape, problem.dtype, plan.card.arch),
            smem.tiles(tiles.stages, tiles.operands[1].tile, problem.dtype, swizzle),
        ],
        copies=left_copies + 1,
        out_type=jax.ShapeDtypeStruct(out_shape, tiles.out_dtype),
        load=load,
        mmas=functools.partial(_mmas, plan),
        out_matrix=lambda out_gmem, work: out_gmem.at[work.part, :, work.batch],
        input_matrix=lambda gmem, work: gmem.at[:, work.batch],
    )
    if isinstance(tiles, Tiles):
        flow = dataclasses.replace(
            flow,
            copies=tiles.pixels + 2 + TAPS,
            load=functools.partial(load_lines, layout_of(plan), tiles),
            mmas=functools.partial(mmas, tiles),
        )
    (out,), _ = wgmma.run(tiles, flow, tiles.scheduler, [left, right], epilogue)
    return out


def _image_windows(plan: Plan, images: Ref, weights: Ref, work: WorkTile, k: jax.Array) -> Windows:
    """Taps change fastest, so a last part that overruns k finds channels past the end: zeros."""
    tiles, taps = plan.tiles, plan.problem.taps
    channel_tile, tap = divide(k, taps)
    row, plane = layout_of(plan).source(work.m * tiles.tile_m, work.batch, tap)
    summed = pl.ds(channel_tile * tiles.tile_k, tiles.tile_k)
    produced = pl.ds(work.n * tiles.tile_n, tiles.tile_n)
    if plan.problem.computes == "input_grad":
        tap = taps - 1 - tap  # The input's gradient is a convolution with the flipped filter.
    sides = (produced, summed) if plan.tiles.problem.transpose_b else (summed, produced)
    return [images.at[pl.ds(row, tiles.tile_m), plane, summed]], weights.at[tap, *sides]


def _gradient_windows(plan: Plan, images: Ref, grads: Ref, work: WorkTile, k: jax.Array) -> Windows:
    """Each `wgmma` has a tap of its own, so that few channels still fill a tall tile."""
    tiles, layout = plan.tiles, layout_of(plan)
    row_tile, plane = divide(k, layout.planes)
    row = row_tile * tiles.tile_k

    def window(ref: Ref, row: jax.Array, plane: jax.Array | int, channels: pl.Slice) -> Ref:
        rows = pl.ds(row, tiles.tile_k)
        index = (plane, channels, rows) if layout.rows_contiguous else (rows, plane, channels)
        return ref.at[index]

    def left(index: int) -> Ref:
        tap, block = divide(work.m * count + index, channel_blocks(plan.problem))
        return window(images, *layout.source(row, plane, tap), pl.ds(block * WGMMA_M, WGMMA_M))

    count = tiles.tile_m // WGMMA_M
    right = window(grads, row, plane, pl.ds(work.n * tiles.tile_n, tiles.tile_n))
    return [left(index) for index in range(count)], right


def _mmas(
    plan: Plan, left_smem: Ref, right_smem: Ref, accs: Sequence[Ref], consumer: jax.Array
) -> Mmas:
    first = 0 if plan.tiles.pingpong else consumer * len(accs)

    def multiply(slot: jax.Array) -> Iterator[None]:
        right = (
            transposed(right_smem.at[slot])
            if plan.tiles.problem.transpose_b
            else right_smem.at[slot]
        )
        stage = smem.as_tiles(left_smem.at[slot])
        for index, acc in enumerate(accs):
            left = stage.at[pl.ds((first + index) * WGMMA_M, WGMMA_M)]
            plgpu.wgmma(acc, transposed(left) if plan.tiles.problem.transpose_a else left, right)
            yield

    return multiply


# Carries out a plan: the copies that the kernel needs before it, and the sum after it.


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=0)
def execute(
    plan: Plan,
    images: jax.Array,
    other: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Takes the pass's two arrays in the order of `problem.OPERANDS`, and the epilogue's."""
    problem, layout = plan.problem, layout_of(plan)
    left = layout.arrange(images, shifted=True)
    if problem.computes == "kernel_grad":
        right = layout.arrange(other, shifted=False)
    else:
        right = other.reshape(problem.taps, problem.in_channels, problem.out_channels)
        right = (
            right.mT if problem.computes == "forward" and plan.tiles.problem.transpose_b else right
        )
    if layout.rows_contiguous:
        left, right = left.transpose(1, 2, 0), right.transpose(1, 2, 0)

    # TMA needs 16-byte strides, and whole 8-row tiles in the right operand.
    by_rows = problem.computes == "kernel_grad" and not layout.rows_contiguous
    left = _pad_to_multiples(left, 1, 1, 16 // left.dtype.itemsize)
    right = _pad_to_multiples(right, *((8, 1) if by_rows else (1, 8)), plan.tiles.tile_k)
    tiles = plan.tiles
    in_kernel = tiles.finishes and not layout.border
    fused: Epilogue[jax.Array] = Epilogue()
    if in_kernel:
        shape = tiles.problem.m, tiles.problem.batch, tiles.problem.n
        fused = problem.epilogue(
            None if bias is None else bias[None],
            None if residual is None else residual.reshape(shape),
        )
    parts = launch(plan, left, right, fused)[..., : tiles.problem.n]
    out = sum_parts(parts, tiles.split_k)[0]
    if problem.computes != "kernel_grad":
        out = layout.restore(out)
        if not in_kernel:
            (out,) = problem.epilogue(bias, residual).apply(out)
        return out.astype(problem.dtype)
    out = out.astype(problem.dtype).reshape(problem.size, problem.size, -1, problem.out_channels)
    return out[:, :, : problem.in_channels]


def _pad_to_multiples(x: jax.Array, *multiples: int) -> jax.Array:
    sizes = zip(x.shape, multiples, strict=True)
    return jnp.pad(x, [(0, round_up(size, multiple) - size) for size, multiple in sizes])
