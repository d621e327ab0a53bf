"""`vmap` over any number of items gives a launch that a card accepts, and the right values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels import launch
from pallas_kernels.attention.problem import Problem
from random_attention import assert_all_close, call, expected, operands
from support import assert_close, normal, spec, wide

ITEMS = 2**16 + 1
ROW, HEADS, MATRIX = spec((256,)), spec((24, 1, 64)), spec((16, 64))


def grids(card, fn, *args):
    """Of each launch, as (z, y, x) or less."""

    def found(jaxpr):
        for equation in jaxpr.eqns:
            meshes = equation.params.get("meshes") or [equation.params.get("mesh")]
            yield from (mesh.grid for mesh in meshes if hasattr(mesh, "grid"))
            for inner in jaxprs_in_params(equation.params):
                yield from found(inner)

    with pk.target(card):
        every = list(found(jax.make_jaxpr(fn)(*args).jaxpr))
    assert every
    return every


def gradient(fn):
    return jax.grad(lambda *xs: fn(*xs).sum(), argnums=(0, 1))


def conv(x, w):
    return pk.conv2d(x[None], w)


# A function, its operands, and which of them are mapped.
CALLS = {
    "softmax": (pk.softmax, [ROW], [0]),
    "sum": (pk.sum, [ROW], [0]),
    "column_max": (functools.partial(pk.max, axis=0), [MATRIX], [0]),
    "cross_entropy": (pk.cross_entropy, [ROW, spec((), "int32")], [0, 0]),
    "mapped_scale": (pk.rms_norm, [ROW, ROW], [0, 0]),
    "norm_gradient": (gradient(pk.layer_norm), [ROW, ROW], [0, None]),
    "elementwise": (functools.partial(pk.elementwise, jnp.add), [ROW, ROW], [0, None]),
    "attention": (lambda q, k: pk.attention(q, k, k), [HEADS, HEADS], [0, 0]),
    "shared_keys": (lambda q, k: pk.attention(q[:1], k, k), [HEADS, HEADS], [0, None]),
    "attention_gradient": (gradient(lambda q, k: pk.attention(q, k, k)), [HEADS] * 2, [0, None]),
    "matmul": (lambda a, b: pk.matmul(a, b, True), [MATRIX, MATRIX], [0, 0]),
    "conv2d": (conv, [spec((4, 4, 16)), spec((3, 3, 16, 16))], [0, None]),
    "ragged_dot": (pk.ragged_dot, [MATRIX, spec((2, 64, 64)), spec((2,), "int32")], [0, None, 0]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("card", ["a100", pytest.param("h100", marks=pytest.mark.slow)])
def test_no_grid_has_a_y_or_z_over_65535(card, name):
    fn, args, axes = CALLS[name]
    pairs = zip(args, axes, strict=True)
    args = [x if axis is None else spec((ITEMS, *x.shape), x.dtype) for x, axis in pairs]
    for grid in grids(card, jax.vmap(fn, tuple(axes)), *args):
        assert len(grid) <= 3 and max(grid[:-1], default=0) <= 65535


def test_nor_do_nested_vmaps_or_a_sum_over_a_middle_axis():
    x = spec((300, 300, 2, 256))
    nested = jax.vmap(jax.vmap(jax.vmap(pk.rms_norm)))
    middle = functools.partial(pk.sum, axis=1)
    for grid in grids("a100", nested, x, x) + grids("a100", middle, spec((ITEMS, 4, 64))):
        assert len(grid) <= 3 and max(grid[:-1], default=0) <= 65535


@pytest.mark.parametrize(
    ("fn", "shape"),
    [(pk.layer_norm, (48, 8, 256)), (lambda q: pk.attention(q, q, q, True), (48, 24, 1, 64))],
    ids=["layer_norm", "attention"],
)
def test_a_mapped_axis_launches_as_a_batch_does(fn, shape):
    assert grids("a100", jax.vmap(fn), spec(shape)) == grids("a100", fn, spec(shape))


@pytest.mark.compiles
def test_items_that_spill_into_z_are_each_computed_once(monkeypatch):
    """Fifteen items on a grid of 4 by 4, where each operand is mapped by another set of `vmap`s."""
    monkeypatch.setattr(launch, "MOST_BLOCKS_Y_Z", 4)
    x, scale, bias = normal(0, (3, 5, 136)), normal(1, (3, 136)), normal(2, (5, 136))
    fn = jax.vmap(jax.vmap(pk.layer_norm, (0, None, 0)), (0, 0, None))
    assert [grid[:2] for grid in grids("a100", fn, x, scale, bias)] == [(4, 4)]
    with pb.emulate("a100"):
        got = jax.block_until_ready(fn(x, scale, bias))
    centred = wide(x) - wide(x).mean(axis=2, keepdims=True)
    normalized = centred / centred.std(axis=2, keepdims=True)
    assert_close(got, normalized * wide(scale)[:, None] + wide(bias))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("bias_axis", [0, None])
def test_each_item_of_attention_has_its_own_lengths_and_bias_gradient(bias_axis):
    problem = Problem(4, 20, 24, 1, 1, 16)
    arrays, lengths = operands(problem), np.int32([24, 9])
    biases = normal(5, (2, 2, 1, 20, 24), "float32")
    items = [x.reshape(2, 2, *x.shape[1:]) for x in arrays]
    fn = jax.vmap(call(problem, gradients=True), (0, 0, 0, 0, 0, bias_axis))
    with pb.emulate("a100"):
        got = jax.block_until_ready(fn(*items, lengths, biases if bias_axis == 0 else biases[0]))
    for item in range(2):
        bias = biases[item if bias_axis == 0 else 0]
        want = expected(*(x[item] for x in items), lengths=lengths[item], bias=bias)
        assert_all_close([x[item] for x in got], want, problem.dtype)
