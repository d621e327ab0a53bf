"""The public `conv2d`, and the `vmap` and gradient rules of the three passes behind it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hardware
from pallas_kernels.conv import problem as conv_problem
from pallas_kernels.conv.problem import OPERANDS, ConvConfig, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.dtypes import FLOATS, check_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import epilogue
from pallas_kernels.matmul.api import bias_as_row, residual_type, sum_over_devices
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Rule

SIZES = (1, 3)


def _sharding(**_: Any) -> Rule:
    """Images and both kinds of channel may be split over devices."""

    def summed(over: tuple[str, ...], x: Any, kernel: Any, config: Any, **epilogue: Any) -> Any:
        return sum_over_devices(over, on_one_device(conv2d)(x, kernel, config=config), **epilogue)

    result = ("batch", None, None, "outputs")
    operands = {
        "x": ("batch", None, None, "inputs"),
        "kernel": (None, None, "inputs", "outputs"),
        "bias": ("outputs",),
        "residual": result,
    }
    return Rule(operands, result, summed)


@public(_sharding, ["x", "kernel", "bias", "residual"])
def conv2d(
    x: jax.typing.ArrayLike,
    kernel: jax.typing.ArrayLike,
    *,
    config: ConvConfig | None = None,
    bias: jax.typing.ArrayLike | None = None,
    activation: str | epilogue.Activation | None = None,
    residual: jax.typing.ArrayLike | None = None,
) -> jax.Array:
    """A convolution with stride 1 and SAME padding on tensor cores, summed in float32.

    As in `lax.conv_general_dilated`, the kernel is not flipped. It works under `jit`, `vmap`
    and `grad`.

    Args:
      x: (batch, height, width, in_channels) in bfloat16, float16 or float32. float32 is
        rounded to tf32.
      kernel: (1, 1, in_channels, out_channels) or (3, 3, in_channels, out_channels), in x's type.
      config: Fields to fix for this pass; the gradients choose their own. By default a tuned
        config if there is one, else the cost model's.
      bias: (out_channels,). The result is `activation(convolution + bias) + residual`.
      activation: As for `matmul`.
      residual: Floats in the result's shape.

    Raises:
      ConfigError: No config with the given fields can work for these operands.
      ValueError: The operands are float32, and `jax.default_matmul_precision` asks more than tf32.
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
    if not problem.flops:
        (out,) = problem.epilogue(bias, residual).apply(jnp.zeros(shape, "float32"))
        return out.astype(x.dtype)
    if hardware.on_xla():
        return conv_problem.reference(
            x, kernel, bias=bias, activation=problem.activation, residual=residual
        )
    return run_pass(
        Call(problem, hardware.current_card(), config), *varying_alike((x, kernel, bias, residual))
    )


def problem_of(x: jax.Array, kernel: jax.Array, sizes: tuple[int, ...] = SIZES) -> Problem:
    """Raises where the operands are not those of a convolution that we compute."""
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


# The passes are the partial derivatives of one trilinear form, so each one's gradients are the
# other two.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def run_pass(
    call: Call, images: jax.Array, other: jax.Array, bias: Any = None, residual: Any = None
) -> jax.Array:
    """Takes the pass's two arrays in the order of `OPERANDS`, and the epilogue's."""
    return _batchable(call, images, other, bias, residual)


def _batchable(call: Call, *operands: Any) -> jax.Array:
    problem = call.problem

    @jax.custom_batching.custom_vmap
    def run(*operands: Any) -> jax.Array:
        return CONV.run(CONV.plan(problem, call.card, call.config), *operands)

    @run.def_vmap
    def _(size: int, mapped: list[Any], *operands: Any) -> tuple[jax.Array, bool]:
        shape, (images, other, bias, residual) = (size, *problem.shapes[problem.computes]), operands
        if size == 0:
            return jnp.zeros(shape, problem.dtype), True
        only_images = mapped[0] and not (mapped[1] or mapped[2]) and (residual is None or mapped[3])
        if problem.computes != "kernel_grad" and only_images:
            larger = dataclasses.replace(problem, batch=size * problem.batch)
            images, residual = jax.tree.map(
                lambda x: x.reshape(-1, *x.shape[2:]), (images, residual)
            )
            out = _batchable(
                dataclasses.replace(call, problem=larger), images, other, bias, residual
            )
            return out.reshape(shape), True

        def one(index: jax.Array) -> jax.Array:
            pairs = zip(operands, mapped, strict=True)
            return _batchable(call, *(x[index] if is_mapped else x for x, is_mapped in pairs))

        return lax.map(one, jnp.arange(size)), True

    return run(*operands)


def _forward(call: Call, *primals: Any) -> tuple[jax.Array, Any]:
    values: list[Any] = [None if x is None else x.value for x in primals]
    images, other, bias, residual = values
    wanted = [x is not None and x.perturbed for x in primals]
    # Each gradient needs only the other operand, and an unwanted one keeps nothing alive.
    partners = [other if wanted[0] else None, images if wanted[1] else None]
    # The epilogue's gradients need only their types, which empty arrays carry.
    types = [
        jnp.zeros(0, x.dtype) if want else None
        for x, want in zip((bias, residual), wanted[2:], strict=True)
    ]
    problem = call.problem
    if not problem.activation:
        return run_pass(call, images, other, bias, residual), (partners, types, None)
    plain = dataclasses.replace(problem, activation=None, residual=None)
    linear = run_pass(Call(plain, call.card), images, other, bias)
    (out,) = problem.epilogue(residual=residual).apply(linear)
    return out.astype(problem.dtype), (partners, types, linear)


def _backward(call: Call, saved: Any, grad: Any) -> tuple[jax.Array | None, ...]:
    if isinstance(grad, jax.custom_derivatives.SymbolicZero):
        return None, None, None, None
    (partners, (bias, residual), linear), problem = saved, call.problem
    before = grad if linear is None else epilogue.pulled_back(problem.activation, linear, grad)
    plain = dataclasses.replace(problem, bias=False, activation=None, residual=None)

    def gradient(wanted: Any, partner: jax.Array) -> jax.Array:
        backward, upstream = dataclasses.replace(plain, computes=wanted), before.astype(grad.dtype)
        arrays = (upstream if name == problem.computes else partner for name in OPERANDS[wanted])
        return run_pass(Call(backward, call.card), *arrays)

    pairs = zip(OPERANDS[problem.computes], partners, strict=True)
    return (
        *(None if partner is None else gradient(name, partner) for name, partner in pairs),
        None if bias is None else before.sum((0, 1, 2), jnp.float32).astype(bias.dtype),
        None if residual is None else grad.astype(residual.dtype),
    )


run_pass.defvjp(_forward, _backward, symbolic_zeros=True)
