"""Attention's rules for `grad` and `vmap`. They settle the problem, and then choose its plan."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import custom_derivatives
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from pallas_kernels.attention.bias import bytes_per_score
from pallas_kernels.attention.gradients import Gradients
from pallas_kernels.attention.problem import Masks, Operands, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.softmax import LogSumExp
from pallas_kernels.op import Call

type Results = tuple[jax.Array, LogSumExp | None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def attend(
    call: Call[Problem],
    scale: float,
    with_lse: bool,
    qkv: tuple[jax.Array, ...],
    bias: jax.Array | None,
    masks: Masks,
    sinks: jax.Array | None = None,
) -> Results:
    """Returns the output and, if `with_lse`, the log-sum-exp, which has no gradient.

    `qkv` holds q, k and v, or the one array in which they are packed.
    """
    return _run_forward(call, scale, with_lse, _operands(qkv, bias, masks, sinks), gradients=False)


def _operands(
    qkv: tuple[jax.Array, ...], bias: jax.Array | None, masks: Masks, sinks: jax.Array | None
) -> Operands:
    q, k, v = qkv * 3 if len(qkv) == 1 else qkv
    return Operands(q, k, v, bias, masks, sinks)


def _run_forward(
    call: Call[Problem], scale: float, with_lse: bool, operands: Operands, gradients: bool
) -> Results:
    def run(problem: Problem, operands: Operands) -> Results:
        plan = ATTENTION.plan(problem, call.card, call.config)
        return ATTENTION.run(plan, scale, with_lse, operands)

    problem = _with_bias_and_gradients(call.problem, operands, gradients)
    return _with_vmap_rule(run, problem, operands, wants_bias_grad=False)


def _with_bias_and_gradients(problem: Problem, operands: Operands, gradients: bool) -> Problem:
    if operands.bias is not None:
        problem = dataclasses.replace(problem, bias_bytes=bytes_per_score(problem, operands.bias))
    return dataclasses.replace(problem, gradients=gradients)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the forward pass keeps for the backward pass."""

    operands: Operands
    out: jax.Array
    lse: LogSumExp | None
    wants_bias_grad: bool = dataclasses.field(metadata={"static": True})


def _forward(
    call: Call[Problem],
    scale: float,
    with_lse: bool,
    qkv: tuple[CustomVJPPrimal, ...],
    bias: CustomVJPPrimal | None,
    masks: Masks,
    sinks: CustomVJPPrimal | None,
) -> tuple[Results, _Saved]:
    arrays = custom_derivatives.custom_vjp_primal_tree_values((qkv, bias, masks, sinks))
    operands = _operands(*arrays)
    out, lse = _run_forward(call, scale, with_lse=True, operands=operands, gradients=True)
    # A bias's gradient is as large as the scores, so a constant bias gets none. Nor does one
    # that is the same for every key, which the softmax ignores unless it has a sink.
    wants_bias_grad = (
        bias is not None and bool(bias.perturbed) and (bias.value.shape[3] > 1 or sinks is not None)
    )
    return (out, lse if with_lse else None), _Saved(operands, out, lse, wants_bias_grad)


def _backward(
    call: Call[Problem],
    scale: float,
    with_lse: bool,
    saved: _Saved,
    cotangents: tuple[jax.Array | SymbolicZero, object],
) -> tuple[tuple[jax.Array, ...] | None, jax.Array | None, None, jax.Array | None]:
    """Returns the gradients of `qkv`, of the bias and of the sinks. The masks have none."""
    out_grad, _ = cotangents
    if isinstance(out_grad, SymbolicZero):
        return None, None, None, None
    wants_bias_grad = saved.wants_bias_grad

    def run(
        problem: Problem, operands: Operands, out: jax.Array, lse: LogSumExp, out_grad: jax.Array
    ) -> Gradients:
        plan = ATTENTION.plan(problem, call.card, call.config)
        differentiate = ATTENTION.kernel_of(plan).backward
        assert differentiate
        return differentiate(plan, scale, wants_bias_grad, operands, out, lse, out_grad)

    problem = _with_bias_and_gradients(call.problem, saved.operands, gradients=True)
    grads = _with_vmap_rule(
        run,
        problem,
        saved.operands,
        saved.out,
        saved.lse,
        out_grad,
        wants_bias_grad=wants_bias_grad,
    )
    sinks, sinks_grad = saved.operands.sinks, None
    if sinks is not None and grads.sinks is not None:
        sinks_grad = grads.sinks.sum(axis=0, keepdims=True).astype(sinks.dtype)
    return tuple(grads.qkv), grads.bias, None, sinks_grad


attend.defvjp(_forward, _backward, symbolic_zeros=True)


def _with_vmap_rule[T](
    run: Callable[..., T], problem: Problem, operands: Operands, *others: Any, wants_bias_grad: bool
) -> T:
    """Calls `run(problem, operands, *others)`. Under `vmap`, the mapped axis joins the batch.

    All arrays and results start with the batch axis. If joining the axes would copy q, k, v, a bias
    or a dense mask, each item of the `vmap` gets blocks of its own instead. With `wants_bias_grad`
    the items cannot share a bias, since each needs its own gradient.
    """
    batch = problem.batch

    def run_one_item(*arrays: Any) -> T:
        return run(problem, *arrays)

    mappable = jax.custom_batching.custom_vmap(run_one_item)

    @mappable.def_vmap
    def _(items: int, mapped: list[Any], operands: Operands, *others: Any) -> tuple[T, Any]:
        def joins_without_copy(x: jax.Array | None, is_mapped: bool, may_be_shared: bool) -> bool:
            if x is None:
                return True
            if is_mapped:
                return x.shape[1] == batch
            return may_be_shared and len(x) == 1

        def join(x: jax.Array, is_mapped: bool) -> jax.Array:
            other_axes = x.shape[2:] if is_mapped else x.shape[1:]
            x = jnp.broadcast_to(x, (items, batch, *other_axes))
            return x.reshape(items * batch, *other_axes)

        def join_unless_shared(x: jax.Array, is_mapped: bool) -> jax.Array:
            return x if not is_mapped and len(x) == 1 else join(x, is_mapped)

        is_mapped, *others_mapped = mapped  # These have the form of the arrays, and hold booleans.
        if (
            items > 0
            and all((is_mapped.q, is_mapped.k, is_mapped.v))
            and joins_without_copy(operands.bias, is_mapped.bias, may_be_shared=not wants_bias_grad)
            and joins_without_copy(operands.masks.dense, is_mapped.masks.dense, may_be_shared=True)
        ):
            results = _with_vmap_rule(
                run,
                dataclasses.replace(problem, batch=items * batch),
                jax.tree.map(join_unless_shared, operands, is_mapped),
                *jax.tree.map(join, list(others), others_mapped),
                wants_bias_grad=wants_bias_grad,
            )
            results = jax.tree.map(lambda x: x.reshape(items, batch, *x.shape[1:]), results)
        else:
            in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            results = jax.vmap(run_one_item, in_axes, axis_size=items)(operands, *others)
        return results, jax.tree.map(lambda _: True, results)

    return mappable(operands, *others)
