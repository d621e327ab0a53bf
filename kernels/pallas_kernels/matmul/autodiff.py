"""The gradients of the matmul, and of two in a row, which are matmuls with fused epilogues."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.matmul import epilogue, formats
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Call

# Runs the matmul of operands that all have one batch axis, and gives it a `vmap` rule.


class Operands(NamedTuple):
    """Each array starts with a batch axis. One of size 1 is shared. `scales` may be a pair."""

    a: Any
    b: Any
    scales: Any = None
    bias: Any = None
    epilogue_input: Any = None


def run_batchable(call: Call[Problem], operands: Operands) -> Any:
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
            merged = as_one_matrix(run_batchable, call, jax.tree.map(merge, operands, *mapped))
            out = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), merged)
        else:
            types = jax.eval_shape(kernel, example)
            out = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), types)
        return out, jax.tree.map(lambda _: True, out)

    return kernel(operands)


def as_one_matrix(multiply: Callable[..., Any], call: Call[Problem], operands: Operands) -> Any:
    """A batch that shares its weights is just more rows."""
    a, b, scales, bias, epilogue_input = operands
    of_rows, of_columns = scales if call.problem.format.scales_both else (None, scales)
    shared = all(len(x) == 1 for x in (b, of_columns, bias) if x is not None)
    shared &= of_rows is None or of_rows.shape[:2] in (a.shape[:2], (1, 1))
    if (
        call.problem.transpose_a
        or not shared
        or (epilogue_input is not None and len(epilogue_input) != len(a))
    ):
        return multiply(call, operands)
    rows, epilogue_input, of_rows = jax.tree.map(
        lambda x: x.reshape(1, -1, x.shape[-1]), (a, epilogue_input, of_rows)
    )
    scales = scales if of_rows is None else (of_rows, of_columns)
    out = multiply(call, operands._replace(a=rows, scales=scales, epilogue_input=epilogue_input))
    return jax.tree.map(lambda x: x.reshape(len(a), -1, call.problem.n), out)


def _sized(problem: Problem, operands: Operands) -> Problem:
    """`vmap` and merged batches change the sizes after the call is made."""
    k, m = operands.a.shape[1:] if problem.transpose_a else operands.a.shape[:0:-1]
    batch = max(x.shape[0] for x in jax.tree.leaves(operands))
    return dataclasses.replace(problem, batch=batch, m=m, k=k)


class _Saved(NamedTuple):
    operands: Operands
    wanted: Operands  # () for a gradient that is needed, else None. A bool would be traced.
    linear: jax.Array | None  # The values before the activation.


def batched_matmul(call: Call[Problem], operands: Operands) -> jax.Array:
    return as_one_matrix(_matmul, call, operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(call: Call, operands: Operands) -> jax.Array:
    return run_batchable(call, operands)


def _matmul_forward(call: Call, primals: Operands) -> tuple[jax.Array, _Saved]:
    return _forward(call, *_unwrapped(primals))


def _matmul_backward(call: Call, saved: _Saved, grad: Any) -> tuple[Operands]:
    if isinstance(grad, SymbolicZero):
        return (Operands(None, None),)
    before = grad
    if call.problem.activation:
        # Without the barrier, XLA keeps the forward pass's intermediates in memory, in float32.
        linear = jax.lax.optimization_barrier(saved.linear)
        before = epilogue.pulled_back(call.problem.activation, linear, grad)
    return (_gradients(call, saved, before)._replace(epilogue_input=_of_residual(saved, grad)),)


_matmul.defvjp(_matmul_forward, _matmul_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def two_layers(up: Call, down: Call, first: Operands, second: Operands) -> jax.Array:
    """The first matmul's result is the second's `a`. Only the first has an activation.

    As one op, the activation's derivative can go in the epilogue of the second one's gradient.
    """
    return _matmul(down, second._replace(a=_matmul(up, first)))


def _two_forward(up: Call, down: Call, first: Operands, second: Operands) -> tuple[jax.Array, Any]:
    hidden, below = _forward(up, *_unwrapped(first))
    operands, wanted = _unwrapped(second)
    out, above = _forward(down, operands._replace(a=hidden), wanted._replace(a=()))
    return out, (below, above)


def _two_backward(up: Call, down: Call, saved: Any, grad: Any) -> tuple[Operands, Operands]:
    if isinstance(grad, SymbolicZero):
        return Operands(None, None), Operands(None, None)
    below, above = saved
    second = _gradients(down, above, grad, up.problem.activation, below.linear)
    return _gradients(up, below, second.a), second._replace(
        a=None, epilogue_input=_of_residual(above, grad)
    )


two_layers.defvjp(_two_forward, _two_backward, symbolic_zeros=True)


def _unwrapped(primals: Operands) -> tuple[Operands, Operands]:
    def needed(x: Any) -> bool:
        return x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating)

    wanted = (() if any(map(needed, jax.tree.leaves(part))) else None for part in primals)
    return jax.tree.map(lambda x: x.value, primals), Operands(*wanted)


def _forward(call: Call, operands: Operands, wanted: Operands) -> tuple[jax.Array, _Saved]:
    problem = call.problem
    if problem.activation is None:
        return _matmul(call, operands), _Saved(operands, wanted, None)
    # bfloat16 halves what is kept for the gradient. float16 could overflow before the activation.
    kept = "bfloat16" if problem.out_dtype == "bfloat16" else "float32"

    def unfused(operands: Operands) -> tuple[jax.Array, jax.Array]:
        plain = dataclasses.replace(problem, activation=None, residual=None, out_dtype=kept)
        linear = _matmul(Call(plain, call.card), operands._replace(epilogue_input=None))
        (out,) = problem.epilogue(epilogue_input=operands.epilogue_input).apply(linear)
        return out.astype(problem.out_dtype), jnp.broadcast_to(linear, out.shape)

    both = Call(dataclasses.replace(problem, saves_linear=True), call.card)
    out, linear = (
        _fused(both, unfused, operands) if kept == problem.out_dtype else unfused(operands)
    )
    return out, _Saved(operands, wanted, linear)


def _fused(call: Call, unfused: Callable[[Operands], Any], operands: Operands) -> Any:
    """A fusion that only gradients use. For a higher derivative, `unfused` takes its place."""
    run = jax.custom_vjp(lambda operands: run_batchable(call, operands))
    run.defvjp(lambda operands: jax.vjp(unfused, operands), lambda pull_back, grad: pull_back(grad))
    return run(operands)


def _of_residual(saved: _Saved, grad: jax.Array) -> jax.Array | None:
    return (
        None if saved.wanted.epilogue_input is None else _like(saved.operands.epilogue_input, grad)
    )


def _gradients(
    call: Call, saved: _Saved, grad: jax.Array, activation: str | None = None, linear: Any = None
) -> Operands:
    """Returns the gradients of a, b, the scales and the bias."""
    problem, (a, b, scales, bias, _), wanted = call.problem, saved.operands, saved.wanted
    if problem.format.dequantizes or problem.widens_gradient:
        return _through_floats(call, saved, grad, activation, linear)
    flip_a, flip_b = problem.transpose_a, problem.transpose_b
    b = problem.format.unpack(b, a.shape[2], problem.n)
    upstream = (grad if scales is None else grad * scales[:, None, : problem.n]).astype(a.dtype)

    def type_for(operand: jax.Array) -> str:
        return "float32" if len(operand) < len(grad) else operand.dtype.name  # It will be summed.

    def call_for(x: Any, y: Any, flip_x: bool, flip_y: bool, like: Any, **fused: Any) -> Call:
        (m, k), n = x.shape[:0:-1] if flip_x else x.shape[1:], y.shape[1 if flip_y else 2]
        layout = formats.of(y).name, flip_x, flip_y
        return Call(Problem(m, n, k, x.dtype.name, type_for(like), *layout, **fused), call.card)

    def multiply(x: Any, y: Any, *rest: Any) -> jax.Array:
        return batched_matmul(call_for(x, y, *rest), Operands(x, y))

    def for_a() -> jax.Array:
        if flip_a:
            return multiply(b, upstream, flip_b, True, a)
        if not activation:
            return multiply(upstream, b, False, not flip_b, a)

        def unfused(given: Operands) -> jax.Array:
            after = multiply(given.a, given.b, False, not flip_b, linear)
            return epilogue.pulled_back(activation, given.epilogue_input, after).astype(after.dtype)

        fused = call_for(upstream, b, False, not flip_b, linear, derivative=activation)
        return _fused(fused, unfused, Operands(upstream, b, epilogue_input=linear))

    def for_b() -> jax.Array:
        if flip_b:
            return multiply(upstream, a, True, flip_a, b)
        return multiply(a, upstream, not flip_a, False, b)

    def for_b_and_bias() -> tuple[jax.Array, jax.Array]:
        def unfused(given: Operands) -> tuple[jax.Array, jax.Array]:
            sums = given.b.sum(axis=1, dtype=jnp.float32).astype(type_for(bias))
            return multiply(given.a, given.b, True, False, b), sums

        fused = call_for(a, upstream, True, False, b, column_sums=type_for(bias))
        return _fused(fused, unfused, Operands(a, upstream))

    def for_scales() -> jax.Array:
        columns = (grad * multiply(a, b, False, False, scales)).sum(axis=1)
        return jnp.pad(columns, [(0, 0), (0, scales.shape[1] - problem.n)])

    rules = {"a": for_a, "b": for_b, "scales": for_scales}
    rules["bias"] = lambda: grad.sum(axis=1, dtype=jnp.float32)
    found = {}
    if None not in (wanted.b, wanted.bias) and grad.dtype == a.dtype and not (flip_a or flip_b):
        found["b"], found["bias"] = for_b_and_bias()
    for name, rule in rules.items():
        if getattr(wanted, name) is not None and name not in found:
            found[name] = rule()
    shaped = {name: _like(getattr(saved.operands, name), x) for name, x in found.items()}
    return Operands(None, None)._replace(**shaped)


def as_floats(problem: Problem, a: jax.Array, b: jax.Array, scales: Any) -> Any:
    """Both operands with their scales applied, in the type that their gradients multiply."""
    a = a.astype(jnp.float32) if problem.widens_gradient else a
    return problem.format.dequantized(problem, a, b, scales)


def _through_floats(call: Call, saved: _Saved, grad: jax.Array, *fused: Any) -> Operands:
    """The gradients of the dequantised operands' matmul, pulled back to values and scales."""
    problem, operands, wanted = call.problem, saved.operands, saved.wanted
    format = problem.format
    (a, b), pull_back = jax.vjp(functools.partial(as_floats, problem), *operands[:3])
    plain = dataclasses.replace(problem, weights="dense", dtype=a.dtype.name)
    if wanted.scales is not None:
        wanted = wanted._replace(a=() if format.scales_both else wanted.a, b=(), scales=None)
    floats = _Saved(operands._replace(a=a, b=b, scales=None), wanted, None)
    found = _gradients(Call(plain, call.card), floats, grad, *fused)
    given = (jnp.zeros_like(x) if dx is None else dx for x, dx in ((a, found.a), (b, found.b)))
    pulled = zip(pull_back(tuple(given)), saved.wanted, strict=False)
    return Operands(*(None if want is None else dx for dx, want in pulled))._replace(
        bias=found.bias
    )


def _like(operand: jax.Array, grad: jax.Array) -> jax.Array:
    """An operand that the batch shares gets the sum of its gradients."""
    if len(operand) < len(grad):
        grad = grad.sum(axis=0, keepdims=True)
    return grad.astype(operand.dtype)
