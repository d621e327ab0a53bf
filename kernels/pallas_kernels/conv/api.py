"""The public `conv2d`, and the `vmap` and gradient rules of the three passes behind it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike

from pallas_kernels import hardware
from pallas_kernels.conv import problem as conv_problem
from pallas_kernels.conv.problem import OPERANDS, ConvConfig, Pass, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.dtypes import FLOATS, check_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import epilogue
from pallas_kernels.matmul.api import bias_as_row, residual_type, sum_over_devices
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Rule

SIZES = (1, 3)  # The sides of the windows that the kernels take.


@public(lambda **_: _sharding_rule(), ["x", "kernel", "bias", "residual"])
def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    config: ConvConfig | None = None,
    bias: ArrayLike | None = None,
    activation: str | epilogue.Activation | None = None,
    residual: ArrayLike | None = None,
) -> jax.Array:
    """Computes `activation(convolution + bias) + residual`, with stride 1 and SAME padding.

    As in `lax.conv_general_dilated`, the weights in `kernel` are not flipped.

    Args:
      x: (batch, height, width, in_channels) in bfloat16, float16 or float32. float32 is rounded to
        tf32.
      kernel: (1, 1, in_channels, out_channels) or (3, 3, in_channels, out_channels), in the type of
        `x`.
      config: The config fields to fix for the forward pass.
      bias: (out_channels,) floats.
      activation: As in `matmul`.
      residual: Floats in the result's shape.

    Returns:
      An array of shape (batch, height, width, out_channels), in the type of `x`.
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    problem = problem_of(x, kernel)
    check_precision("conv2d", x.dtype)
    config, shape = CONV.checked(config), problem.shapes["forward"]
    bias = None if bias is None else bias_as_row(jnp.asarray(bias), shape[-1])[0]
    residual = None if residual is None else jnp.asarray(residual)
    problem = dataclasses.replace(
        problem,
        bias=bias is not None,
        activation=epilogue.name_of(activation),
        residual=None if residual is None else residual_type(residual, shape),
    )
    if not problem.flops:  # There is nothing to sum, but the epilogue still applies.
        (out,) = problem.epilogue(bias, residual).apply(jnp.zeros(shape, "float32"))
        return out.astype(x.dtype)
    if hardware.on_xla():
        return conv_problem.reference(
            x, kernel, bias=bias, activation=problem.activation, residual=residual
        )
    call = Call(problem, hardware.current_card(), config)
    return run_pass(call, *varying_alike((x, kernel, bias, residual)))


def problem_of(x: jax.Array, kernel: jax.Array, sizes: tuple[int, ...] = SIZES) -> Problem:
    """Checks the types and the shapes of the operands, and returns their forward pass."""
    if x.dtype.name not in FLOATS or kernel.dtype != x.dtype:
        raise TypeError(
            f"cannot convolve {x.dtype} with {kernel.dtype}: the operands must share one of "
            f"{', '.join(FLOATS)}"
        )
    if x.ndim != 4:
        raise ValueError(f"x must be (batch, height, width, channels), not {x.shape}")
    batch, height, width, channels = x.shape
    if kernel.shape[:-1] not in [(size, size, channels) for size in sizes]:
        shapes = " or ".join(f"({size}, {size}, {channels}, out_channels)" for size in sizes)
        raise ValueError(f"for x of shape {x.shape}, kernel must be {shapes}, not {kernel.shape}")
    return Problem(batch, height, width, channels, kernel.shape[3], len(kernel), x.dtype.name)


# The rules of `vmap` and `grad`. The three passes are the partial derivatives of one trilinear
# form, so the gradients of each are the other two.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_pass(
    call: Call[Problem],
    images: jax.Array,
    other: jax.Array,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Runs one pass. `images` and `other` are its two arrays, in the order of `OPERANDS`."""
    return _batchable(call, _Arrays(images, other, bias, residual))


class _Arrays[T](NamedTuple):
    """The arrays of a pass, or something about each of them."""

    images: T
    other: T
    bias: T | None
    residual: T | None


def _batchable(call: Call[Problem], arrays: _Arrays[jax.Array]) -> jax.Array:
    problem = call.problem

    @jax.custom_batching.custom_vmap
    def run(arrays: _Arrays[jax.Array]) -> jax.Array:
        return CONV.run(CONV.plan(problem, call.card, call.config), *arrays)

    @run.def_vmap
    def _(
        size: int, in_batched: Sequence[_Arrays[bool]], arrays: _Arrays[jax.Array]
    ) -> tuple[jax.Array, bool]:
        (mapped,), shape = in_batched, (size, *problem.shapes[problem.computes])
        if size == 0:
            return jnp.zeros(shape, problem.dtype), True

        all_images_mapped = mapped.images and (arrays.residual is None or mapped.residual)
        weights_shared = not (mapped.other or mapped.bias)
        if problem.computes != "kernel_grad" and all_images_mapped and weights_shared:
            # One launch takes all the images, as a larger batch.
            larger = dataclasses.replace(problem, batch=size * problem.batch)
            images, residual = jax.tree.map(
                lambda x: x.reshape(-1, *x.shape[2:]), (arrays.images, arrays.residual)
            )
            merged = arrays._replace(images=images, residual=residual)
            out = _batchable(dataclasses.replace(call, problem=larger), merged)
            return out.reshape(shape), True

        def run_item(index: jax.Array) -> jax.Array:
            item = jax.tree.map(lambda x, is_mapped: x[index] if is_mapped else x, arrays, mapped)
            return _batchable(call, item)

        return lax.map(run_item, jnp.arange(size)), True

    return run(arrays)


class _Saved(NamedTuple):
    """What the forward rule keeps. A field is None if no wanted gradient needs it.

    Attributes:
      images: For the gradient of `other`.
      other: For the gradient of `images`.
      like_bias: An empty array of the bias's type, which is all that its gradient needs.
      like_residual: An empty array of the residual's type.
      linear: The values before the activation.
    """

    images: jax.Array | None
    other: jax.Array | None
    like_bias: jax.Array | None
    like_residual: jax.Array | None
    linear: jax.Array | None = None


def _forward(
    call: Call[Problem],
    images: CustomVJPPrimal,
    other: CustomVJPPrimal,
    bias: CustomVJPPrimal | None,
    residual: CustomVJPPrimal | None,
) -> tuple[jax.Array, _Saved]:
    def empty_if_wanted(x: CustomVJPPrimal | None) -> jax.Array | None:
        return jnp.zeros(0, x.value.dtype) if x is not None and x.perturbed else None

    saved = _Saved(
        images=images.value if other.perturbed else None,
        other=other.value if images.perturbed else None,
        like_bias=empty_if_wanted(bias),
        like_residual=empty_if_wanted(residual),
    )
    problem = call.problem
    arrays = jax.tree.map(lambda x: x.value, _Arrays(images, other, bias, residual))
    if not problem.activation:
        return run_pass(call, *arrays), saved
    # The gradient needs the values before the activation, so XLA applies it and the residual.
    up_to_bias = dataclasses.replace(problem, activation=None, residual=None)
    linear = run_pass(Call(up_to_bias, call.card), arrays.images, arrays.other, arrays.bias)
    (out,) = problem.epilogue(residual=arrays.residual).apply(linear)
    return out.astype(problem.dtype), saved._replace(linear=linear)


def _backward(
    call: Call[Problem], saved: _Saved, grad: jax.Array | SymbolicZero
) -> tuple[jax.Array | None, ...]:
    """Returns the gradients of the pass's two arrays, of the bias and of the residual."""
    if isinstance(grad, SymbolicZero):
        return None, None, None, None
    problem, dtype, linear_grad = call.problem, grad.dtype, grad
    if problem.activation:
        assert saved.linear is not None
        linear_grad = epilogue.pulled_back(problem.activation, saved.linear, grad)
    plain = dataclasses.replace(problem, bias=False, activation=None, residual=None)

    def gradient(backward_pass: Pass, other_operand: jax.Array) -> jax.Array:
        """Runs another pass, in which the gradient takes the place of this pass's result."""
        upstream = linear_grad.astype(dtype)
        arrays = [
            upstream if name == problem.computes else other_operand
            for name in OPERANDS[backward_pass]
        ]
        backward = dataclasses.replace(plain, computes=backward_pass)
        return run_pass(Call(backward, call.card), *arrays)

    images_pass, other_pass = OPERANDS[problem.computes]
    images_grad = None if saved.other is None else gradient(images_pass, saved.other)
    other_grad = None if saved.images is None else gradient(other_pass, saved.images)
    bias_grad = residual_grad = None
    if saved.like_bias is not None:
        bias_grad = linear_grad.sum((0, 1, 2), jnp.float32).astype(saved.like_bias.dtype)
    if saved.like_residual is not None:
        residual_grad = grad.astype(saved.like_residual.dtype)
    return images_grad, other_grad, bias_grad, residual_grad


run_pass.defvjp(_forward, _backward, symbolic_zeros=True)


# Under a mesh.


def _sharding_rule() -> Rule:
    """The batch, the input channels and the output channels may each be split over devices."""
    result = ("batch", None, None, "outputs")
    operands = {
        "x": ("batch", None, None, "inputs"),
        "kernel": (None, None, "inputs", "outputs"),
        "bias": ("outputs",),
        "residual": result,
    }
    return Rule(operands, result, combined=_with_inputs_split)


def _with_inputs_split(
    mesh_axes: tuple[str, ...],
    x: jax.Array,
    kernel: jax.Array,
    config: ConvConfig | None,
    bias: jax.Array | None,
    activation: str | epilogue.Activation | None,
    residual: jax.Array | None,
) -> jax.Array:
    """Runs on each device in `conv2d`'s place, if these axes split the input channels."""
    part = on_one_device(conv2d)(x, kernel, config=config)
    return sum_over_devices(mesh_axes, part, bias, activation, residual)
