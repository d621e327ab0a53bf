"""Attention's backward kernels on Hopper.

The forward pass is `S = Q @ K.T`, `P = softmax(scale * S)` and `O = P @ V`. It saves each row's
log-sum-exp, `lse`. With `delta` as each row's sum of `O * dO`, every tile of scores needs:

    P = exp(scale * S - lse)     dP = dO @ V.T      dS = P * (dP - delta)
    dV += P.T @ dO               dK += dS.T @ Q     dQ += dS @ K

dK and dV are sums over the queries, but dQ is a sum over the keys. A block can keep only one kind
in registers, and there are two schedules for that. Both give the same bits on every run.

Two kernels, seven matmuls. Both recompute S and dP, and no two blocks add to the same sum.
1. `wgmma_dq.py` keeps rows of Q and dO in shared memory, and streams K and V past them. It also
   writes `delta`, and dS if a bias needs its gradient.
2. `wgmma_dkdv.py` keeps rows of K and V, and streams Q, dO, `lse` and `delta` past them.

One kernel, five matmuls (`fused_backward`). `wgmma_fused.py` is the second kernel with one more
matmul in each step, which gives its keys' part of dQ.

Each kernel has a persistent grid. In a block, one producer warpgroup issues TMA loads into
pipelines, which are rings of stages in shared memory with a "full" and an "empty" mbarrier each.
The consumer warpgroups each own 64 of the rows that the block keeps. They `wait` for a stage,
multiply, and `release` it. `wgmma_forward.py` explains the pipelines' counts and the accumulators,
and `wgmma_backward_plan.py` chooses the tiles and the stages.

The fused kernel waits for its turn to add to dQ, and needs more passes of XLA's around it. Unless
its tiles are long, that costs about as much as the two matmuls that it saves, so the cost model
chooses between the schedules.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import bias as biases
from pallas_kernels.attention import (
    gradients,
    reference,
    wgmma_dkdv,
    wgmma_dq,
    wgmma_fused,
)
from pallas_kernels.attention.gradients import Gradients
from pallas_kernels.attention.problem import Operands, Problem
from pallas_kernels.attention.softmax import LogSumExp
from pallas_kernels.attention.wgmma_backward_plan import (
    dq_plan,
    key_plan,
)
from pallas_kernels.attention.wgmma_plan import Plan
from pallas_kernels.launch import varying_alike


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def differentiate(
    plan: Plan,
    scale: float,
    wants_bias_grad: bool,
    operands: Operands,
    out: jax.Array,
    lse: LogSumExp,
    out_grad: jax.Array,
) -> Gradients:
    # TMA would load whatever lies past a cache's length.
    k, v = reference.zero_unused_cache(plan.problem, operands.masks, operands.k, operands.v)
    operands = operands._replace(k=k, v=v)
    # The fused kernel needs inline PTX, which JAX's interpreter cannot run.
    fused = plan.fused_backward and plan.card.arch.inline_ptx
    run: Callable[..., Gradients] = functools.partial(_in_two_kernels, plan, scale, wants_bias_grad)
    if fused:
        run = functools.partial(_in_one_kernel, plan, scale)
    if fused or plan.problem.packed:  # The items of a `vmap` could not share the refs they write.
        run = jax.custom_batching.sequential_vmap(run)
    # Pallas takes no ref that varies over a `shard_map` axis, so a packed result is cast only now.
    return varying_alike(run(operands, out, lse, out_grad), like=out)


def _in_two_kernels(
    plan: Plan,
    scale: float,
    wants_bias_grad: bool,
    operands: Operands,
    out: jax.Array,
    lse: LogSumExp,
    out_grad: jax.Array,
) -> Gradients:
    problem, card = plan.problem, plan.card
    bias = operands.bias if wants_bias_grad else None
    score_grad_dtype = None if bias is None else _score_grad_dtype(problem, bias)
    packed_grad = gradients.packed_gradient_ref(problem, operands.q)
    q_grad, delta, score_grads = wgmma_dq.launch(
        dq_plan(problem, card, score_grad_dtype), scale, operands, out, lse, out_grad, packed_grad
    )
    k_grad, v_grad = wgmma_dkdv.launch(
        key_plan(problem, card, fused=False), scale, operands, lse, delta, out_grad, packed_grad
    )
    grads = [q_grad, k_grad, v_grad] if packed_grad is None else [jax.freeze(packed_grad)]
    return Gradients(
        grads,
        bias=None if bias is None else biases.gradient(problem, bias, score_grads),
        sinks=gradients.sum_sink_gradients(problem, operands.sinks, lse, delta),
    )


def _score_grad_dtype(problem: Problem, bias: jax.Array) -> str:
    """dS has the bias's type. But terms that float16 would flush to 0 can add up to more."""
    is_shared = bias.shape != (problem.batch, problem.heads, problem.queries, problem.keys)
    return "float32" if is_shared and bias.dtype == jnp.float16 else bias.dtype.name


def _in_one_kernel(
    plan: Plan,
    scale: float,
    operands: Operands,
    out: jax.Array,
    lse: LogSumExp,
    out_grad: jax.Array,
) -> Gradients:
    problem = plan.problem
    packed_grad = gradients.packed_gradient_ref(problem, operands.q)
    delta = gradients.delta(out, out_grad)
    q_sums, k_grad, v_grad = wgmma_fused.launch(
        key_plan(problem, plan.card, fused=True), scale, operands, lse, delta, out_grad, packed_grad
    )
    q_grad = (q_sums[:, :, : problem.queries].swapaxes(1, 2) * scale).astype(problem.dtype)
    if packed_grad is not None:
        without_q_grad = varying_alike(jax.freeze(packed_grad), like=q_grad)
        return Gradients([lax.dynamic_update_slice_in_dim(without_q_grad, q_grad, 0, axis=2)])
    return Gradients([q_grad, k_grad, v_grad])
