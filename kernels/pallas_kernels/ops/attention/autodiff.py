"""Attention's gradient rule."""

import dataclasses
import functools
from typing import Any

import jax
from jax import custom_derivatives

from pallas_kernels.core import Call, Plan
from pallas_kernels.ops.attention.dispatch import ATTENTION
from pallas_kernels.ops.attention.problem import Masks, Operands


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(
    call: Call, scale: float, with_lse: bool, qkv: tuple[jax.Array, ...], bias: Any, masks: Masks
) -> tuple[jax.Array, Any]:
    """Takes q, k and v, or the one packed array. The log-sum-exp has no gradient."""
    return ATTENTION.run(_plan(call, False), scale, with_lse, _operands(qkv, bias, masks))


def _plan(call: Call, gradients: bool) -> Plan:
    problem = dataclasses.replace(call.problem, gradients=gradients)
    return ATTENTION.plan(problem, call.card, call.config)


def _operands(qkv: tuple[jax.Array, ...], bias: Any, masks: Masks) -> Operands:
    q, k, v = qkv * 3 if len(qkv) == 1 else qkv
    return Operands(q, k, v, bias, masks)


def _forward(call: Call, scale: float, with_lse: bool, qkv: Any, bias: Any, masks: Any) -> Any:
    operands = _operands(*custom_derivatives.custom_vjp_primal_tree_values((qkv, bias, masks)))
    out, lse = ATTENTION.run(_plan(call, True), scale, True, operands)
    # A bias's gradient is as large as the scores, so a constant bias gets none. Nor does one
    # that is the same for every key, which the softmax ignores.
    learned = () if bias is not None and bias.perturbed and bias.value.shape[3] > 1 else None
    return (out, lse if with_lse else None), (operands, out, lse, learned)


def _backward(call: Call, scale: float, with_lse: bool, saved: Any, cotangents: Any) -> Any:
    (operands, out, lse, learned), (out_grad, _) = saved, cotangents
    if isinstance(out_grad, custom_derivatives.SymbolicZero):
        return None, None, None
    plan = _plan(call, True)
    gradients = ATTENTION.kernel(plan.problem, plan.card, plan.config).backward
    assert gradients
    grads, bias_grad = gradients(plan, scale, learned is not None, operands, out, lse, out_grad)
    return tuple(grads), bias_grad, None


attend.defvjp(_forward, _backward, symbolic_zeros=True)
