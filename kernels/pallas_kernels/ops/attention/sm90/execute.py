"""Carries out a plan: the copies that the kernels need before them, and the merge after."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import varying_alike
from pallas_kernels.ops.attention import decoding, gradients
from pallas_kernels.ops.attention.problem import Operands
from pallas_kernels.ops.attention.sm90 import forward, key_gradients, ordered_sums, query_gradient
from pallas_kernels.ops.attention.sm90.plan import Plan


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(plan: Plan, scale: float, with_lse: bool, operands: Operands) -> tuple[jax.Array, Any]:
    kernel = functools.partial(forward.launch, plan, scale)
    return decoding.attend(kernel, plan.problem, plan.splits, with_lse, operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def differentiate(
    plan: Plan, scale: float, _: bool, given: Any, out: Any, lse: Any, out_grad: Any
) -> Any:
    problem, (q, k, v, _, (lengths, *_)) = plan.problem, given

    def counted(x: jax.Array) -> jax.Array:
        if lengths is None:
            return x
        return jnp.where((jnp.arange(problem.keys) < lengths[:, None])[..., None, None], x, 0)

    if not plan.card.arch.inline_ptx:  # A card's config then still works, in two kernels.
        plan = dataclasses.replace(plan, fused_backward=False)
    run = functools.partial(_fused if plan.fused_backward else _in_two_kernels, plan, scale)
    if plan.fused_backward or problem.packed:  # A batch could not share the refs that they write.
        run = jax.custom_batching.sequential_vmap(run)
    first, *others = run([q, counted(k), counted(v), lengths], out, lse, out_grad)
    # Pallas takes no ref that varies over a `shard_map` axis, so a packed result is cast only now.
    return (varying_alike(first, like=out), *map(counted, others)), None


def _in_two_kernels(
    plan: Plan, scale: float, operands: Any, out: Any, lse: Any, out_grad: Any
) -> Any:
    call, packed = (plan.problem, plan.card, scale), gradients.packed_ref(plan.problem, operands[0])
    written = [packed] if plan.problem.packed else []
    *q_grad, delta = query_gradient.launch(*call, [*operands, out, lse, out_grad, *written])
    grads, _ = key_gradients.launch(*call, [*operands, lse, delta, out_grad], packed, None)
    return [jax.freeze(packed)] if plan.problem.packed else [*q_grad, *grads]


def _fused(plan: Plan, scale: float, operands: Any, out: Any, lse: Any, out_grad: Any) -> Any:
    problem, packed = plan.problem, gradients.packed_ref(plan.problem, operands[0])
    delta = gradients.delta(out, out_grad)
    _, counter_type = ordered_sums.array_types(problem, key_gradients.TILE_Q[problem.head_size])
    counters = jax.new_ref(jnp.zeros_like(counter_type))
    inputs = [*operands, lse, delta, out_grad]
    grads, sums = key_gradients.launch(problem, plan.card, scale, inputs, packed, counters)
    q_grad = (sums[:, :, : problem.queries].swapaxes(1, 2) * scale).astype(problem.dtype)
    if problem.packed:
        others = varying_alike(jax.freeze(packed), like=q_grad)
        return [jax.lax.dynamic_update_slice_in_dim(others, q_grad, 0, axis=2)]
    return [q_grad, *grads]
