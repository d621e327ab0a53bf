"""Attention's gradient rule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import custom_derivatives

from pallas_kernels.attention.problem import Masks, Operands, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.op import Call

# Attention's `vmap` rule: a mapped axis is just a longer batch.


def as_batch(
    run: Callable[..., Any],
    problem: Problem,
    wants_bias_grad: bool,
    operands: Operands,
    *others: Any,
) -> Any:
    """`run(problem, operands, *others)`, whose arrays and results all start with the batch axis.

    Where joining the items' batches would copy k, v, a bias or a mask, the launch maps over the
    items instead. If `wants_bias_grad`, the results include the bias's gradient, one for each item.
    """
    batch = problem.batch

    def of_one_item(*arrays: Any) -> Any:
        return run(problem, *arrays)

    mappable = jax.custom_batching.custom_vmap(of_one_item)

    @mappable.def_vmap
    def _(size: int, mapped: list[Any], operands: Operands, *others: Any) -> tuple[Any, Any]:
        def is_shared(x: jax.Array, is_mapped: bool) -> bool:
            return not is_mapped and len(x) == 1

        def needs_no_copy(x: jax.Array | None, is_mapped: bool, may_be_shared: bool) -> bool:
            if x is None:
                return True
            return x.shape[1] == batch if is_mapped else may_be_shared and len(x) == 1

        def joined(x: jax.Array, is_mapped: bool) -> jax.Array:
            rest = x.shape[1 + is_mapped :]
            return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)

        def joined_unless_shared(x: jax.Array, is_mapped: bool) -> jax.Array:
            return x if is_shared(x, is_mapped) else joined(x, is_mapped)

        which, *which_others = mapped
        if (
            size
            and all(which[:3])
            and needs_no_copy(operands.bias, which.bias, not wants_bias_grad)
            and needs_no_copy(operands.masks.dense, which.masks.dense, True)
        ):
            results = as_batch(
                run,
                dataclasses.replace(problem, batch=size * batch),
                wants_bias_grad,
                jax.tree.map(joined_unless_shared, operands, which),
                *jax.tree.map(joined, list(others), which_others),
            )
            results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)
        else:
            in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            results = jax.vmap(of_one_item, in_axes, axis_size=size)(operands, *others)
        return results, jax.tree.map(lambda _: True, results)

    return mappable(operands, *others)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(
    call: Call, scale: float, with_lse: bool, qkv: tuple[jax.Array, ...], bias: Any, masks: Masks
) -> tuple[jax.Array, Any]:
    """Takes q, k and v, or the one packed array. The log-sum-exp has no gradient."""
    return _run(call, False, scale, with_lse, _operands(qkv, bias, masks))


def _run(call: Call, gradients: bool, scale: float, with_lse: bool, operands: Operands) -> Any:
    def run(problem: Problem, operands: Operands) -> Any:
        plan = ATTENTION.plan(problem, call.card, call.config)
        return ATTENTION.run(plan, scale, with_lse, operands)

    return as_batch(run, dataclasses.replace(call.problem, gradients=gradients), False, operands)


def _operands(qkv: tuple[jax.Array, ...], bias: Any, masks: Masks) -> Operands:
    q, k, v = qkv * 3 if len(qkv) == 1 else qkv
    return Operands(q, k, v, bias, masks)


def _forward(call: Call, scale: float, with_lse: bool, qkv: Any, bias: Any, masks: Any) -> Any:
    operands = _operands(*custom_derivatives.custom_vjp_primal_tree_values((qkv, bias, masks)))
    out, lse = _run(call, True, scale, True, operands)
    # A bias's gradient is as large as the scores, so a constant bias gets none. Nor does one
    # that is the same for every key, which the softmax ignores.
    learned = () if bias is not None and bias.perturbed and bias.value.shape[3] > 1 else None
    return (out, lse if with_lse else None), (operands, out, lse, learned)


def _backward(call: Call, scale: float, with_lse: bool, saved: Any, cotangents: Any) -> Any:
    (operands, out, lse, learned), (out_grad, _) = saved, cotangents
    if isinstance(out_grad, custom_derivatives.SymbolicZero):
        return None, None, None
    wants_bias_grad = learned is not None

    def run(problem: Problem, *arrays: Any) -> Any:
        plan = ATTENTION.plan(problem, call.card, call.config)
        gradients = ATTENTION.kernel_of(plan).backward
        assert gradients
        return gradients(plan, scale, wants_bias_grad, *arrays)

    problem = dataclasses.replace(call.problem, gradients=True)
    grads, bias_grad = as_batch(run, problem, wants_bias_grad, operands, out, lse, out_grad)
    return tuple(grads), bias_grad, None


attend.defvjp(_forward, _backward, symbolic_zeros=True)
