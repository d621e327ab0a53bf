"""A convolution on the `mma.sync` matmul's kernel, as an implicit GEMM.

The schedule is that of `matmul/mma_sync.py`. Each pass is a matmul whose left operand has, for each
pixel, the values of the window around it. A tap is one position in that window.

    Pass          m                        n                  k
    forward       pixels                   output channels    taps × input channels
    input_grad    pixels                   input channels     taps × output channels
    kernel_grad   taps × input channels    output channels    pixels

The matrix of windows is never stored. Each `cp.async` computes the address of its 16 bytes in the
NHWC images, and reads zeros for a tap outside the image. XLA pads only channels that are no
multiple of 16 bytes.
"""

from __future__ import annotations

import dataclasses
import functools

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
from pallas_kernels.thread.registers import Predicate, Register, select
from pallas_kernels.thread.tiles import Matrix

type Plan = PlanOnMatmul[Problem, ConvConfig, mma_sync_plan.Plan]


# With a `jit` of its own, the many equal calls in a model are traced and compiled only once.
@functools.partial(jax.jit, static_argnums=0)
def execute(
    plan: Plan,
    images: jax.Array,
    other: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Runs one pass. `images` and `other` are its two arrays, in the order of `OPERANDS`."""
    problem, tiles, channels = plan.problem, plan.tiles, _window_channels(plan.problem)

    def pad_channels(x: jax.Array, axis: int) -> jax.Array:
        padding = [(0, 0)] * x.ndim
        padding[axis] = (0, channels - x.shape[axis])
        return jnp.pad(x, padding)

    def as_matrix(x: jax.Array) -> jax.Array:
        return x.reshape(1, -1, x.shape[-1])

    if problem.computes == "forward":
        b = pad_to(as_matrix(pad_channels(other, axis=2)), tiles.sides[1].shape)
    elif problem.computes == "input_grad":
        b = as_matrix(pad_channels(other, axis=3))
    else:
        b = pad_to(as_matrix(other), tiles.sides[1].shape)
    a = as_matrix(pad_channels(images, axis=3))
    epilogue = tiles.problem.epilogue(
        bias=None if bias is None else bias[None],
        epilogue_input=None if residual is None else as_matrix(residual),
    )
    launch = functools.partial(
        mma_sync.launch, name="pallas_conv2d", views=functools.partial(_views, problem)
    )
    (out,), _ = launch_and_finish(launch, tiles, [a, b], epilogue)
    if problem.computes == "kernel_grad":
        return out.reshape(problem.size, problem.size, channels, -1)[:, :, : problem.in_channels]
    return out.reshape(problem.shapes[problem.computes])


def as_matmul(problem: Problem) -> matmul_problem.Problem:
    """Returns the matmul that computes a pass, as in the table above."""
    pixels = problem.batch * problem.height * problem.width
    window, dtype = problem.taps * _window_channels(problem), problem.dtype
    if problem.computes == "kernel_grad":
        return matmul_problem.Problem(
            m=window,
            n=problem.out_channels,
            k=pixels,
            dtype=dtype,
            out_dtype=dtype,
            transpose_a=True,
        )
    _, produced_channels = summed_and_produced(problem)
    return matmul_problem.Problem(
        m=pixels,
        n=produced_channels,
        k=window,
        dtype=dtype,
        out_dtype=dtype,
        transpose_b=problem.computes == "input_grad",
        bias=problem.bias,
        activation=problem.activation,
        residual=problem.residual,
    )


def plan_of(problem: Problem, tiles: mma_sync_plan.Plan) -> Plan:
    return PlanOnMatmul(problem, tiles, config_of(tiles, ConvConfig))


def _window_channels(problem: Problem) -> int:
    """Returns the channels of one tap, padded so that no 16-byte copy spans two taps."""
    channels = problem.out_channels if problem.computes == "input_grad" else problem.in_channels
    return round_up(channels, CHUNK // ITEMSIZE[problem.dtype])


# What `cp.async` reads. All of this is thread code.


def _views(problem: Problem, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    """Returns the pass's two matrices, given the plain ones of the same shapes and addresses."""
    if problem.size == 1:
        return a, b

    def view(kind: type[_Windows | _FlippedKernel], plain: Matrix) -> Matrix:
        return kind(
            address=plain.address,
            stride=_window_channels(problem),
            rows=plain.rows,
            columns=plain.columns,
            problem=problem,
        )

    return view(_Windows, a), view(_FlippedKernel, b) if problem.computes == "input_grad" else b


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Windows(Matrix):
    """NHWC images as a matrix with a row for each pixel, and a column for each (tap, channel).

    `stride` is the number of channels, since the next pixel's window lies that much further on.
    """

    problem: Problem

    def position(self, column: Register) -> Register:
        # The taps in one line of the window lie side by side, so only a new line needs a jump.
        size, channels = self.problem.size, self.stride
        image_line, window_line = self.problem.width * channels, size * channels
        line = column // window_line
        to_centre = size // 2 * (image_line + channels)
        return column.wide() + line.wide() * (image_line - window_line) - to_centre

    def holds(self, row: Register, below: int, column: Register) -> Predicate:
        problem, radius = self.problem, self.problem.size // 2
        pixel, tap = row + below, column // self.stride
        y, x = pixel // problem.width % problem.height, pixel % problem.width
        if problem.computes == "kernel_grad":  # Along k, a thread keeps its tap and changes pixels.
            down, right = tap // problem.size, tap % problem.size
            in_height = (y + (down - radius)).within(problem.height)
            in_width = (x + (right - radius)).within(problem.width)
            return in_height & in_width & super().holds(row, below, column)

        # Along k, a thread keeps its pixels and changes taps. So each pixel gets a mask of the taps
        # inside the image, which the compiler computes once, before the main loop.
        mask = registers.constant(0)
        for index in range(problem.taps):
            dy, dx = index // problem.size - radius, index % problem.size - radius
            inside = (y + dy).within(problem.height) & (x + dx).within(problem.width)
            mask |= select(inside, registers.constant(1 << index), 0)
        mask = select(self.rows is None or pixel < self.rows, mask, 0)
        tap_bit = select(self.columns is None or column < self.columns, 1 << (tap % 32), 0)
        return (registers.opaque(mask) & tap_bit).differs(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _FlippedKernel(Matrix):
    """An HWIO kernel as a matrix with a row for each input channel, for the input's gradient.

    The columns are (tap, output channel), with the taps in reverse order.
    """

    problem: Problem

    def position(self, column: Register) -> Register:
        tap, per_tap = column // self.stride, self.problem.in_channels * self.stride
        last_tap = (self.problem.taps - 1) * per_tap
        return column.wide() - tap.wide() * (per_tap + self.stride) + last_tap
