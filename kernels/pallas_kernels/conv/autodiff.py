"""The three passes, with their `vmap` and gradient rules.

They are the partial derivatives of one trilinear form, so each one's gradients are the others.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.conv.problem import OPERANDS
from pallas_kernels.conv.search import CONV
from pallas_kernels.matmul import epilogue
from pallas_kernels.op import Call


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
