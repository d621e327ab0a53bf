"""The matmul's gradient and `vmap` rules.

Each gradient is another matmul, and the work around it goes into that matmul's epilogue where it
can. A call passes through `batched_matmul`, then the gradient rule in `_matmul`, then the `vmap`
rule in `_run_batchable`, which settles the `Problem` and runs the kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.matmul import epilogue, formats, reference
from pallas_kernels.matmul.formats import Scales, weight_scales
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Call


class Operands(NamedTuple):
    """A matmul's arrays. Each starts with a batch axis, and is shared if that has size 1.

    JAX gives the rules below this same tuple with other leaves, and takes their gradients in it.
    """

    a: Any = None
    b: Any = None
    scales: Scales = None
    bias: Any = None
    epilogue_input: Any = None


def batched_matmul(call: Call[Problem], operands: Operands) -> jax.Array:
    """Returns the (batch, m, n) result. It works under `grad` and `vmap`."""
    return _as_one_matrix(_matmul, call, operands)


def _as_one_matrix[Result](
    multiply: Callable[[Call[Problem], Operands], Result], call: Call[Problem], operands: Operands
) -> Result:
    """Calls `multiply`. A batch that shares its weights is first merged into the rows of a."""
    a, b, scales, bias, epilogue_input = operands
    a_scales, b_scales = scales if isinstance(scales, tuple) else (None, scales)
    shares_weights = all(len(x) == 1 for x in (b, b_scales, bias) if x is not None)
    scales_follow_rows = a_scales is None or a_scales.shape[:2] in (a.shape[:2], (1, 1))
    input_follows_rows = epilogue_input is None or len(epilogue_input) == len(a)
    if call.problem.transpose_a or not (
        shares_weights and scales_follow_rows and input_follows_rows
    ):
        return multiply(call, operands)
    rows, epilogue_input, a_scales = jax.tree.map(
        lambda x: x.reshape(1, -1, x.shape[-1]), (a, epilogue_input, a_scales)
    )
    if a_scales is not None:
        scales = a_scales, weight_scales(b_scales)
    out = multiply(call, Operands(rows, b, scales, bias, epilogue_input))
    return jax.tree.map(lambda x: x.reshape(len(a), -1, call.problem.out_n), out)


# The `vmap` rule.


def _run_batchable(call: Call[Problem], operands: Operands) -> Any:
    """Runs the kernel. Returns (batch, m, n), or a tuple if the problem has more results."""

    @jax.custom_batching.custom_vmap
    def kernel(operands: Operands) -> Any:
        plan = MATMUL.plan(_resized(call.problem, operands), call.card, call.config)
        return MATMUL.run(plan, *operands)

    @kernel.def_vmap
    def _(size: int, mapped: list[Operands], operands: Operands) -> tuple[Any, Any]:
        def type_of_one_item(x: jax.Array, is_mapped: bool) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape[1:] if is_mapped else x.shape, x.dtype)

        def merge_into_batch(x: jax.Array, is_mapped: bool) -> jax.Array:
            if not is_mapped and len(x) == 1:
                return x
            matrix = x.shape[2:] if is_mapped else x.shape[1:]
            return jnp.broadcast_to(x, (size, batch, *matrix)).reshape(size * batch, *matrix)

        one_item = jax.tree.map(type_of_one_item, operands, *mapped)
        batch = _resized(call.problem, one_item).batch
        if size:
            merged = jax.tree.map(merge_into_batch, operands, *mapped)
            out = _as_one_matrix(_run_batchable, call, merged)
            out = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), out)
        else:
            types = jax.eval_shape(kernel, one_item)
            out = jax.tree.map(lambda x: jnp.zeros((0, *x.shape), x.dtype), types)
        return out, jax.tree.map(lambda _: True, out)

    return kernel(operands)


def _resized(problem: Problem, operands: Operands) -> Problem:
    """Returns the problem with the operands' sizes, which `vmap` and merged batches change."""
    m, k = _matrix_shape(operands.a, problem.transpose_a)
    batch = max(x.shape[0] for x in jax.tree.leaves(operands))
    return dataclasses.replace(problem, batch=batch, m=m, k=k)


def _matrix_shape(x: jax.Array, transposed: bool) -> tuple[int, int]:
    _, rows, columns = x.shape
    return (columns, rows) if transposed else (rows, columns)


# The gradient rule of one matmul.


@jax.tree_util.register_static
class Wanted(frozenset[str]):
    """The names of the operands whose gradients are needed. A rule can save it untraced."""


def wanted_gradients(primals: Mapping[str, Any]) -> Wanted:
    """Takes a forward rule's arguments by name, as JAX passes them with `symbolic_zeros`."""
    return Wanted(
        name
        for name, primal in primals.items()
        for leaf in jax.tree.leaves(primal)
        if leaf.perturbed and jnp.issubdtype(leaf.value.dtype, jnp.floating)
    )


class _Saved(NamedTuple):
    """What the forward pass keeps for the backward pass."""

    operands: Operands
    wanted: Wanted
    # The values before the activation, if there is one. A gated matmul has two: its gate and up.
    linear: tuple[jax.Array, ...] = ()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(call: Call[Problem], operands: Operands) -> jax.Array:
    return _run_batchable(call, operands)


def _matmul_forward(call: Call[Problem], primals: Operands) -> tuple[jax.Array, _Saved]:
    return _forward(call, _values(primals), wanted_gradients(primals._asdict()))


def _matmul_backward(
    call: Call[Problem], saved: _Saved, grad: jax.Array | SymbolicZero
) -> tuple[Operands]:
    if isinstance(grad, SymbolicZero):
        return (Operands(),)
    linear_grad = _linear_gradient(call.problem, saved.linear, grad) if saved.linear else grad
    gradients = _gradients(call, saved, linear_grad)
    return (gradients._replace(epilogue_input=_residual_gradient(saved, grad)),)


_matmul.defvjp(_matmul_forward, _matmul_backward, symbolic_zeros=True)


def _linear_gradient(problem: Problem, linear: tuple[jax.Array, ...], grad: jax.Array) -> jax.Array:
    """Returns the float32 gradient of the values before the activation or the gate, using XLA."""
    # Without the barrier, XLA keeps the forward pass's intermediates in memory, in float32.
    linear = jax.lax.optimization_barrier(linear)
    if not problem.gated:
        assert problem.activation
        return epilogue.pulled_back(problem.activation, linear[0], grad)
    gate, up = (half.astype(jnp.float32) for half in linear)
    _, pull_back = jax.vjp(functools.partial(reference.gate_halves, problem.activation), gate, up)
    return jnp.concatenate(pull_back(grad.astype(jnp.float32)), axis=-1)


def _values(primals: Operands) -> Operands:
    return jax.tree.map(lambda primal: primal.value, primals)


def _forward(call: Call[Problem], operands: Operands, wanted: Wanted) -> tuple[jax.Array, _Saved]:
    problem = call.problem
    if not (problem.activation or problem.gated):
        return _matmul(call, operands), _Saved(operands, wanted)
    # bfloat16 halves what is kept for the gradient. float16 could overflow before the activation.
    linear_dtype = "bfloat16" if problem.out_dtype == "bfloat16" else "float32"

    def unfused(operands: Operands) -> tuple[jax.Array, ...]:
        plain = dataclasses.replace(
            problem, activation=None, residual=None, gated=False, out_dtype=linear_dtype
        )
        linear = _matmul(Call(plain, call.card), operands._replace(epilogue_input=None))
        (out,) = problem.epilogue(epilogue_input=operands.epilogue_input).apply(linear)
        parts = jnp.split(linear, 2, axis=-1) if problem.gated else [linear]
        return out.astype(problem.out_dtype), *(jnp.broadcast_to(x, out.shape) for x in parts)

    if linear_dtype == problem.out_dtype:  # The kernel stores all of its results in one type.
        saving = Call(dataclasses.replace(problem, saves_linear=True), call.card)
        out, *linear = _run_fused(saving, unfused, operands)
    else:
        out, *linear = unfused(operands)
    return out, _Saved(operands, wanted, tuple(linear))


def _run_fused[Result](
    call: Call[Problem], unfused: Callable[[Operands], Result], operands: Operands
) -> Result:
    """Runs a fusion that only gradients use. A higher derivative differentiates `unfused`."""
    run = jax.custom_vjp(lambda operands: _run_batchable(call, operands))
    run.defvjp(lambda operands: jax.vjp(unfused, operands), lambda pull_back, grad: pull_back(grad))
    return run(operands)


def _residual_gradient(saved: _Saved, grad: jax.Array) -> jax.Array | None:
    if "epilogue_input" not in saved.wanted:
        return None
    return _fitted_to(saved.operands.epilogue_input, grad)


def _fitted_to(operand: jax.Array, grad: jax.Array) -> jax.Array:
    """Gives a gradient its operand's type, and sums it over a batch that shares the operand."""
    if len(operand) < len(grad):
        grad = grad.sum(axis=0, keepdims=True)
    return grad.astype(operand.dtype)


class _Activated(NamedTuple):
    """Says that a matmul's a is `activation(linear)`, so that its gradient goes on to `linear`."""

    activation: str
    linear: jax.Array


def _gradients(
    call: Call[Problem], saved: _Saved, grad: jax.Array, a_is: _Activated | None = None
) -> Operands:
    """Returns the gradients of a, b, the scales and the bias.

    `grad` is the gradient of the values before this matmul's own activation. With `a_is`, the
    gradient of its `linear` takes the place of that of a.
    """
    problem, wanted = call.problem, saved.wanted
    if problem.format.dequantizes or problem.widens_gradient:
        return _gradients_through_floats(call, saved, grad, a_is)
    a, b, given_scales, bias, _ = saved.operands
    scales = None if given_scales is None else weight_scales(given_scales)
    transpose_a, transpose_b = problem.transpose_a, problem.transpose_b
    b = problem.format.unpack(b, a.shape[2], problem.n)
    # The gradient of `a @ b`, before the scales of its columns.
    product_grad = (grad if scales is None else grad * scales[:, None, : problem.n]).astype(a.dtype)

    def type_for(operand: jax.Array) -> str:
        """The gradients of an operand that the batch shares are summed, so they are float32."""
        return "float32" if len(operand) < len(grad) else operand.dtype.name

    def call_for(
        operand: jax.Array, x: jax.Array, y: jax.Array, flip_x: bool, flip_y: bool, **fused: Any
    ) -> Call[Problem]:
        """Describes `x @ y` for `operand`'s gradient. `flip_x` and `flip_y` transpose x and y."""
        (m, k), (_, n) = _matrix_shape(x, flip_x), _matrix_shape(y, flip_y)
        types = x.dtype.name, type_for(operand), formats.of(y).name
        return Call(
            Problem(m, n, k, *types, transpose_a=flip_x, transpose_b=flip_y, **fused), call.card
        )

    def multiply(
        operand: jax.Array, x: jax.Array, y: jax.Array, flip_x: bool, flip_y: bool
    ) -> jax.Array:
        return batched_matmul(call_for(operand, x, y, flip_x, flip_y), Operands(x, y))

    def a_gradient() -> jax.Array:
        if transpose_a:
            return multiply(a, b, product_grad, flip_x=transpose_b, flip_y=True)
        if a_is is None:
            return multiply(a, product_grad, b, flip_x=False, flip_y=not transpose_b)
        activation, linear = a_is

        def unfused(given: Operands) -> jax.Array:
            a_grad = multiply(linear, given.a, given.b, flip_x=False, flip_y=not transpose_b)
            linear_grad = epilogue.pulled_back(activation, given.epilogue_input, a_grad)
            return linear_grad.astype(a_grad.dtype)

        fused = call_for(linear, product_grad, b, False, not transpose_b, derivative=activation)
        return _run_fused(fused, unfused, Operands(product_grad, b, epilogue_input=linear))

    def b_gradient() -> jax.Array:
        if transpose_b:
            return multiply(b, product_grad, a, flip_x=True, flip_y=transpose_a)
        return multiply(b, a, product_grad, flip_x=not transpose_a, flip_y=False)

    def b_and_bias_gradients() -> tuple[jax.Array, jax.Array]:
        def unfused(given: Operands) -> tuple[jax.Array, jax.Array]:
            sums = given.b.sum(axis=1, dtype=jnp.float32).astype(type_for(bias))
            return multiply(b, given.a, given.b, flip_x=True, flip_y=False), sums

        fused = call_for(b, a, product_grad, True, False, column_sums=type_for(bias))
        return _run_fused(fused, unfused, Operands(a, product_grad))

    def scales_gradient() -> jax.Array:
        assert scales is not None
        columns = (grad * multiply(scales, a, b, flip_x=False, flip_y=False)).sum(axis=1)
        return jnp.pad(columns, [(0, 0), (0, scales.shape[1] - problem.n)])

    def bias_gradient() -> jax.Array:
        return grad.sum(axis=1, dtype=jnp.float32)

    found = {}
    if {"b", "bias"} <= wanted and grad.dtype == a.dtype and not (transpose_a or transpose_b):
        found["b"], found["bias"] = b_and_bias_gradients()
    rules = {"a": a_gradient, "b": b_gradient, "scales": scales_gradient, "bias": bias_gradient}
    for name, rule in rules.items():
        if name in wanted and name not in found:
            found[name] = rule()
    operands = saved.operands._asdict()
    return Operands(**{name: _fitted_to(operands[name], x) for name, x in found.items()})


def _gradients_through_floats(
    call: Call[Problem], saved: _Saved, grad: jax.Array, a_is: _Activated | None
) -> Operands:
    """Differentiates the dequantised operands' matmul, and pulls back to the values and scales."""
    problem, operands = call.problem, saved.operands
    (a, b), pull_back = jax.vjp(
        functools.partial(as_floats, problem), operands.a, operands.b, operands.scales
    )
    wanted = set(saved.wanted)
    if "scales" in wanted:  # Their gradient comes from that of each operand which they multiply.
        wanted.remove("scales")
        wanted |= {"a", "b"} if problem.format.scales_both else {"b"}
    dense = Call(dataclasses.replace(problem, weights="dense", dtype=a.dtype.name), call.card)
    floats = _Saved(operands._replace(a=a, b=b, scales=None), Wanted(wanted))
    found = _gradients(dense, floats, grad, a_is)
    a_grad = jnp.zeros_like(a) if found.a is None else found.a
    b_grad = jnp.zeros_like(b) if found.b is None else found.b
    pulled = zip(("a", "b", "scales"), pull_back((a_grad, b_grad)), strict=True)
    return Operands(**{name: x for name, x in pulled if name in saved.wanted}, bias=found.bias)


def as_floats(
    problem: Problem, a: jax.Array, b: jax.Array, scales: Scales
) -> tuple[jax.Array, jax.Array]:
    """Returns both operands with their scales applied, in the type that their gradients use."""
    a = a.astype(jnp.float32) if problem.widens_gradient else a
    return problem.format.dequantized(problem, a, b, scales)


# The gradient rule of two matmuls in a row.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def two_layers(
    up: Call[Problem], down: Call[Problem], up_operands: Operands, down_operands: Operands
) -> jax.Array:
    """Runs `up`, which has an activation, and makes its result the a of `down`, which has none.

    Since they are one op, the activation's derivative can go into the epilogue of the matmul that
    computes the gradient of that a.
    """
    return _matmul(down, down_operands._replace(a=_matmul(up, up_operands)))


def _two_layers_forward(
    up: Call[Problem], down: Call[Problem], up_primals: Operands, down_primals: Operands
) -> tuple[jax.Array, tuple[_Saved, _Saved]]:
    hidden, up_saved = _matmul_forward(up, up_primals)
    wanted = Wanted({"a", *wanted_gradients(down_primals._asdict())})
    out, down_saved = _forward(down, _values(down_primals)._replace(a=hidden), wanted)
    return out, (up_saved, down_saved)


def _two_layers_backward(
    up: Call[Problem],
    down: Call[Problem],
    saved: tuple[_Saved, _Saved],
    grad: jax.Array | SymbolicZero,
) -> tuple[Operands, Operands]:
    if isinstance(grad, SymbolicZero):
        return Operands(), Operands()
    up_saved, down_saved = saved
    hidden = None
    if up.problem.activation:
        hidden = _Activated(up.problem.activation, *up_saved.linear)
    down_gradients = _gradients(down, down_saved, grad, a_is=hidden)
    up_gradients = _gradients(up, up_saved, down_gradients.a)
    residual_gradient = _residual_gradient(down_saved, grad)
    return up_gradients, down_gradients._replace(a=None, epilogue_input=residual_gradient)


two_layers.defvjp(_two_layers_forward, _two_layers_backward, symbolic_zeros=True)
