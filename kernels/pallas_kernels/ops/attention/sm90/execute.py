"""Carries out a plan: the copies that the kernels need before them, and the merge after."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import Ref, varying_alike
from pallas_kernels.ops.attention.sm90 import forward, key_gradients, ordered_sums, query_gradient
from pallas_kernels.ops.attention.sm90.plan import Plan
from pallas_kernels.sm90 import ROWS


# Under a `jit` of its own, a model's many equal calls are traced and compiled once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def attend(plan: Plan, scale: float, with_lse: bool, given: Any) -> tuple[jax.Array, Any]:
    """The output and, if asked, the (batch, heads, queries rounded up to 64) base-2 log-sum-exp."""
    operands = (*given[:3], given.masks.key_lengths)
    problem, (q, *rest) = plan.problem, operands
    if not problem.decoding:
        out, lse = forward.launch(plan, scale, operands, with_lse)
        return out, lse

    batch, queries, kv_heads, group = problem.batch, problem.queries, plan.heads, problem.group
    grouped = q.reshape(batch, queries, kv_heads, group, -1).swapaxes(1, 2)
    inputs = [grouped.reshape(batch, kv_heads, plan.rows, -1), *rest]
    out, lse = forward.launch(plan, scale, inputs, with_lse or plan.splits > 1)
    out, lse = jax.tree.map(lambda x: x[:, :, : plan.rows], (out, lse))
    if plan.splits > 1:
        out, lse = _merge(plan.splits, out, lse)
    out = out.reshape(batch, kv_heads, queries, group, -1).swapaxes(1, 2).reshape(q.shape)
    if not with_lse:
        return out.astype(q.dtype), None
    lse = lse.reshape(batch, kv_heads, queries, group).mT.reshape(batch, -1, queries)
    return out.astype(q.dtype), jnp.pad(lse, [(0, 0), (0, 0), (0, -queries % ROWS)])


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def gradients(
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
    call, packed = (plan.problem, plan.card, scale), _packed_gradient(plan, operands[0])
    written = [packed] if plan.problem.packed else []
    *q_grad, delta = query_gradient.launch(*call, [*operands, out, lse, out_grad, *written])
    grads, _ = key_gradients.launch(*call, [*operands, lse, delta, out_grad], packed, None)
    return [jax.freeze(packed)] if plan.problem.packed else [*q_grad, *grads]


def _fused(plan: Plan, scale: float, operands: Any, out: Any, lse: Any, out_grad: Any) -> Any:
    problem, packed = plan.problem, _packed_gradient(plan, operands[0])
    delta = (out.astype(jnp.float32) * out_grad).sum(axis=-1).mT
    delta = jnp.pad(delta, [(0, 0), (0, 0), (0, -problem.queries % ROWS)])
    _, counter_type = ordered_sums.array_types(problem, key_gradients.TILE_Q[problem.head_size])
    counters = jax.new_ref(jnp.zeros_like(counter_type))
    inputs = [*operands, lse, delta, out_grad]
    grads, sums = key_gradients.launch(problem, plan.card, scale, inputs, packed, counters)
    q_grad = (sums[:, :, : problem.queries].swapaxes(1, 2) * scale).astype(problem.dtype)
    if problem.packed:
        others = varying_alike(jax.freeze(packed), like=q_grad)
        return [jax.lax.dynamic_update_slice_in_dim(others, q_grad, 0, axis=2)]
    return [q_grad, *grads]


def _packed_gradient(plan: Plan, qkv: jax.Array) -> Ref:
    """The one array that takes all three gradients, if the problem is packed."""
    if not plan.problem.packed:
        return None
    return jax.new_ref(jax.lax.empty(qkv.shape, qkv.dtype))


def _merge(splits: int, outs: jax.Array, lse: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A chain fixes the order of the additions, and takes fewer launches than a reduction."""

    def parts(x: jax.Array) -> tuple[jax.Array, ...]:
        return jnp.unstack(x.reshape(-1, splits, *x.shape[1:]), axis=1)

    logs = parts(jnp.broadcast_to(lse[..., None], outs.shape))
    (peak, out), *rest = zip(logs, parts(outs), strict=True)
    total = jnp.ones_like(peak)
    for log, part in rest:
        higher = jnp.maximum(peak, log)
        shrink, weight = jnp.exp2(peak - higher), jnp.exp2(log - higher)
        peak, total, out = higher, total * shrink + weight, out * shrink + part * weight
    return out / total, (peak + jnp.log2(total))[..., 0]
