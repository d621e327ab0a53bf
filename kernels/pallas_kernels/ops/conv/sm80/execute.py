"""Carries out a plan. Only channels that are no multiple of 16 bytes cost a copy."""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels.ops.conv.sm80 import windows
from pallas_kernels.ops.conv.sm80.plan import Plan, window_channels
from pallas_kernels.ops.matmul.operand import pad_to
from pallas_kernels.ops.matmul.sm80 import kernel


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
    (out,), _ = kernel.multiply(
        tiles,
        "pallas_conv2d",
        [by_pixel(padded(images, 3)), right],
        [None, None if bias is None else bias[None]],
        None if residual is None else by_pixel(residual),
        functools.partial(windows.views, problem),
    )
    if problem.computes == "kernel_grad":
        return out.reshape(problem.size, problem.size, channels, -1)[:, :, : problem.in_channels]
    return out.reshape(problem.shapes[problem.computes])
