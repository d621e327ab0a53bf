"""Runs the matmul of operands that all have one batch axis, and gives it a `vmap` rule."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.core import Call
from pallas_kernels.ops.matmul.dispatch import MATMUL
from pallas_kernels.ops.matmul.problem import Problem


class Operands(NamedTuple):
    """Each array starts with a batch axis. One of size 1 is shared. `scales` may be a pair."""

    a: Any
    b: Any
    scales: Any = None
    bias: Any = None
    source: Any = None


def run(call: Call[Problem], operands: Operands) -> Any:
    """Returns (batch, m, n), or a pair if the problem has a second result."""

    @jax.custom_batching.custom_vmap
    def kernel(operands: Operands) -> Any:
        plan = MATMUL.plan(_sized(call.problem, operands), call.card, call.config)
        return MATMUL.run(plan, *operands)

    @kernel.def_vmap
    def _(size: int, mapped: list[Operands], operands: Operands) -> tuple[Any, Any]:
        def one(x: jax.Array, is_mapped: bool) -> Any:
            return jax.ShapeDtypeStruct(x.shape[is_mapped:], x.dtype)

        def merge(x: jax.Array, is_mapped: bool) -> jax.Array:
            if not is_mapped and len(x) == 1:
                return x
            matrix = x.shape[1 + is_mapped :]
            return jnp.broadcast_to(x, (size, batch, *matrix)).reshape(size * batch, *matrix)

        example = jax.tree.map(one, operands, *mapped)
        batch = _sized(call.problem, example).batch
        if size:
            merged = as_one_matrix(run, call, jax.tree.map(merge, operands, *mapped))
            out = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), merged)
        else:
            types = jax.eval_shape(kernel, example)
            out = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), types)
        return out, jax.tree.map(lambda _: True, out)

    return kernel(operands)


def as_one_matrix(multiply: Callable[..., Any], call: Call[Problem], operands: Operands) -> Any:
    """A batch that shares its weights is just more rows."""
    a, b, scales, bias, source = operands
    of_rows, of_columns = scales if call.problem.format.scales_both else (None, scales)
    shared = all(len(x) == 1 for x in (b, of_columns, bias) if x is not None)
    shared &= of_rows is None or of_rows.shape[:2] in (a.shape[:2], (1, 1))
    if call.problem.transpose_a or not shared or (source is not None and len(source) != len(a)):
        return multiply(call, operands)
    rows, source, of_rows = jax.tree.map(
        lambda x: x.reshape(1, -1, x.shape[-1]), (a, source, of_rows)
    )
    scales = scales if of_rows is None else (of_rows, of_columns)
    out = multiply(call, operands._replace(a=rows, scales=scales, source=source))
    return jax.tree.map(lambda x: x.reshape(len(a), -1, call.problem.n), out)


def _sized(problem: Problem, operands: Operands) -> Problem:
    """`vmap` and merged batches change the sizes after the call is made."""
    k, m = operands.a.shape[1:] if problem.transpose_a else operands.a.shape[:0:-1]
    batch = max(x.shape[0] for x in jax.tree.leaves(operands))
    return dataclasses.replace(problem, batch=batch, m=m, k=k)
