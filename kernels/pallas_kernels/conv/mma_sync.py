"""A convolution's pass as a matmul, with the images' windows for its left operand.

| Pass | m | n | k |
|---|---|---|---|
| forward | pixels | output channels | taps × input channels |
| input_grad | pixels | input channels | taps × output channels |
| kernel_grad | taps × input channels | output channels | pixels |
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.conv.problem import ConvConfig, Problem, summed_and_produced
from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.indexing import round_up
from pallas_kernels.matmul import mma_sync, mma_sync_plan
from pallas_kernels.matmul import problem as matmul_problem
from pallas_kernels.matmul.operands import pad_to
from pallas_kernels.matmul.plan import PlanOnMatmul, launch_and_finish
from pallas_kernels.search import config_of
from pallas_kernels.thread import registers
from pallas_kernels.thread.instructions import CHUNK
from pallas_kernels.thread.registers import Predicate, Register
from pallas_kernels.thread.tiles import Matrix

# A convolution's pass as a matmul, with the images' windows for its left operand.
#
# | Pass | m | n | k |
# |---|---|---|---|
# | forward | pixels | output channels | taps × input channels |
# | input_grad | pixels | input channels | taps × output channels |
# | kernel_grad | taps × input channels | output channels | pixels |


type Plan = PlanOnMatmul[Problem, ConvConfig, mma_sync_plan.Plan]


def plan_of(problem: Problem, tiles: mma_sync_plan.Plan) -> Plan:
    return PlanOnMatmul(problem, tiles, config_of(tiles, ConvConfig))


def window_channels(problem: Problem) -> int:
    """Of the images that are read through windows, padded so that no chunk spans two taps."""
    channels = problem.out_channels if problem.computes == "input_grad" else problem.in_channels
    return round_up(channels, CHUNK // ITEMSIZE[problem.dtype])


def as_matmul(problem: Problem) -> matmul_problem.Problem:
    pixels = problem.batch * problem.height * problem.width
    window, dtype = problem.taps * window_channels(problem), problem.dtype
    if problem.computes == "kernel_grad":
        sizes = window, problem.out_channels, pixels
        return matmul_problem.Problem(*sizes, dtype, dtype, transpose_a=True)
    return matmul_problem.Problem(
        *(pixels, summed_and_produced(problem)[1], window, dtype, dtype),
        transpose_b=problem.computes == "input_grad",
        bias=problem.bias,
        activation=problem.activation,
        residual=problem.residual,
    )


# The matrices that a convolution multiplies, as views of its arrays.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Windows(Matrix):
    """A row for each pixel, with its window's (tap, channel) values. `stride` is the channels."""

    problem: Problem

    def position(self, column: Register) -> Register:
        """In NHWC, the taps of one line of the window lie side by side."""
        size, line = self.problem.size, self.problem.width * self.stride
        down = column // (size * self.stride)
        corner = size // 2 * (line + self.stride)
        return column.wide() + down.wide() * (line - size * self.stride) - corner

    def holds(self, row: Register, below: int, column: Register) -> Predicate:
        problem, pixel, tap = self.problem, row + below, column // self.stride
        y, x = pixel // problem.width % problem.height, pixel % problem.width
        if problem.computes == "kernel_grad":  # A thread keeps its tap, and the pixels change.
            down, right = tap // problem.size, tap % problem.size
            in_lines = (y + (down - problem.size // 2)).within(problem.height)
            in_image = in_lines & (x + (right - problem.size // 2)).within(problem.width)
            return in_image & super().holds(row, below, column)
        # A thread keeps its pixels, so a mask for each is made once, before the main loop.
        taps = registers.constant(0)
        for index in range(problem.taps):
            dy, dx = (at - problem.size // 2 for at in divmod(index, problem.size))
            inside = (y + dy).within(problem.height) & (x + dx).within(problem.width)
            taps |= registers.select(inside, registers.constant(1 << index), 0)
        taps = registers.select(self.rows is None or pixel < self.rows, taps, 0)
        bit = registers.select(self.columns is None or column < self.columns, 1 << tap % 32, 0)
        return (registers.opaque(taps) & bit).differs(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flipped(Matrix):
    """The kernel with a row for each input channel, and its taps from the last to the first."""

    problem: Problem

    def position(self, column: Register) -> Register:
        tap, plane = column // self.stride, self.problem.in_channels * self.stride
        return column.wide() - tap.wide() * (plane + self.stride) + (self.problem.taps - 1) * plane


def views(problem: Problem, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    if problem.size == 1:
        return a, b
    gathered: dict[str, Any] = {"stride": window_channels(problem), "problem": problem}
    flips = problem.computes == "input_grad"
    return _Windows(**vars(a) | gathered), _Flipped(**vars(b) | gathered) if flips else b


# Carries out a plan. Only channels that are no multiple of 16 bytes cost a copy.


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
    problem, tiles, channels = plan.problem, plan.tiles, window_channels(plan.problem)

    def by_pixel(x: jax.Array) -> jax.Array:
        return x.reshape(1, -1, x.shape[-1])

    def padded(x: jax.Array, axis: int) -> jax.Array:
        return jnp.pad(x, [(0, (channels - x.shape[axis]) * (i == axis)) for i in range(x.ndim)])

    if problem.computes == "input_grad":
        right = by_pixel(padded(other, 3))
    else:
        right = padded(other, 2) if problem.computes == "forward" else other
        right = pad_to(by_pixel(right), tiles.sides[1].shape)
    operands = [by_pixel(padded(images, 3)), right]
    epilogue = tiles.problem.epilogue(
        bias=None if bias is None else bias[None],
        epilogue_input=None if residual is None else by_pixel(residual),
    )
    launch = functools.partial(
        mma_sync.launch, name="pallas_conv2d", views=functools.partial(views, problem)
    )
    (out,), _ = launch_and_finish(launch, tiles, operands, epilogue)
    if problem.computes == "kernel_grad":
        return out.reshape(problem.size, problem.size, channels, -1)[:, :, : problem.in_channels]
    return out.reshape(problem.shapes[problem.computes])
