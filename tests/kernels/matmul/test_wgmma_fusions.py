"""What the matmul fuses: a residual, and the parts of a layer's gradient."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import H100
from pallas_kernels.matmul import epilogue, reference
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import operands
from support import assert_close, compile_clean, interpret, normal, spec, wide

BF16 = functools.partial(Problem, dtype="bfloat16", out_dtype="bfloat16")
TWO_SMS = dataclasses.replace(H100, sms=2)  # So that a block takes several tiles.


def emulated(plan, *args):
    with emulating(Emulation(plan.card, seed=1)):
        return jax.block_until_ready(execute(plan, *args))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("problem", "fields", "staged"),
    [
        (BF16(384, 256, 64, residual="bfloat16"), {"tile_m": 128, "tile_n": 256}, True),
        (BF16(312, 128, 128, residual="bfloat16"), {"tile_m": 64, "pingpong": True}, True),
        (BF16(192, 64, 64, weights="packed", residual="bfloat16"), {"tile_m": 192}, True),
        (BF16(13, 75, 64, residual="float32", bias=True, activation="gelu", batch=2), {}, False),
        (BF16(3, 256, 256, weights="int8", residual="float16"), {"split_k": 2}, False),
    ],
)
def test_the_residual_is_added_last(problem, fields, staged):
    plan = MATMUL.plan(problem, TWO_SMS, pk.MatmulConfig(**{"split_k": 1} | fields))
    assert plan.finishes and plan.input_by_tma == staged
    args, want = operands(problem, 0)
    residual = normal(9, want.shape, problem.residual)
    assert_close(emulated(plan, *args, residual), want + wide(residual))


@pytest.mark.parametrize(
    "in_axes",
    [
        pytest.param((0, None, 0), marks=pytest.mark.slow),
        (None, None, 0),
        pytest.param((0, None, None), marks=pytest.mark.slow),
    ],
)
def test_the_residual_under_vmap_and_grad(in_axes):
    shapes = (8, 64), (64, 16), (8, 16)
    args = [
        normal(i, (2, *s) if axis == 0 else s)
        for i, (s, axis) in enumerate(zip(shapes, in_axes, strict=True))
    ]

    def results(matmul, *args):
        fn = jax.vmap(lambda a, b, r: matmul(a, b, residual=r), in_axes)
        out, pull_back = jax.vjp(fn, *args)
        return out, *pull_back(normal(7, out.shape).astype(out.dtype))

    got = interpret(jax.jit(functools.partial(results, pk.matmul)), *args)
    want = results(reference.matmul, *(x.astype("float32") for x in args))
    for ours, expected in zip(got, want, strict=True):
        assert_close(ours, wide(expected))


def test_a_bad_residual_is_named_and_an_empty_k_still_adds_one():
    a, b = jnp.zeros((4, 0)), jnp.zeros((0, 8))
    with pytest.raises(ValueError, match=r"residual must have the result's shape, \(4, 8\), not"):
        pk.matmul(a, b, residual=jnp.ones(8))
    with pytest.raises(TypeError, match=r"residual must be one of .*, not int32"):
        pk.matmul(a, b, residual=jnp.ones((4, 8), "int32"))
    np.testing.assert_array_equal(pk.matmul(a, b, residual=jnp.ones((4, 8))), np.ones((4, 8)))


@pytest.mark.parametrize("name", epilogue.ACTIVATIONS)
def test_each_derivative_is_jaxs(name):
    x = jnp.concatenate([jnp.linspace(-12, 12, 97), jnp.array([-6e4, 6e4])])
    problem = BF16(1, 1, 1, derivative=name)
    (got,) = problem.epilogue(epilogue_input=x).apply(jnp.full_like(x, 2))
    np.testing.assert_allclose(got, 2 * jax.vmap(jax.grad(getattr(jax.nn, name)))(x), atol=2e-5)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("m", "fields", "in_kernel"),
    [
        (256, {"tile_m": 128, "tile_n": 128, "pingpong": False, "split_k": 1}, True),
        (
            128,
            {"tile_m": 64, "tile_n": 128, "pingpong": True, "split_k": 2, "cluster_k": False},
            True,
        ),
        (
            128,
            {"tile_m": 128, "tile_n": 128, "pingpong": False, "split_k": 2, "cluster_k": True},
            True,
        ),
        (64, {"tile_m": 64, "tile_n": 128, "swap": False, "split_k": 1}, False),
    ],
)
def test_column_sums_count_every_row_once(m, fields, in_kernel):
    problem = BF16(m, 192, 248, transpose_a=True, column_sums="float32")
    plan = MATMUL.plan(problem, TWO_SMS, pk.MatmulConfig(**fields))
    assert plan.sums_columns == in_kernel
    args, want = operands(problem, 0)
    out, sums = emulated(plan, *args)
    assert_close(out, want)
    assert_close(sums, wide(args[1]).sum(axis=1))


def our_mlp(x, up, down, activation, residual):
    return pk.mlp(x, up[0], down[0], up[1], down[1], activation, residual)


def plain_mlp(x, up, down, activation, residual):
    hidden = reference.matmul(x, up[0], bias=up[1], activation=activation)
    return reference.matmul(hidden, down[0], bias=down[1], residual=residual)


def with_gradients(mlp, x, up, down, grad):
    out, pull_back = jax.vjp(lambda x, up, down: mlp(x, up, down, "gelu", x), x, up, down)
    return jax.tree.leaves((out, pull_back(grad)))


@pytest.mark.compiles
@pytest.mark.slow
def test_two_layers_and_all_their_gradients():
    x, grad = normal(0, (2, 64, 128)), normal(1, (2, 64, 128))
    args = (
        x,
        (normal(2, (128, 256)) / 8, normal(3, (256,))),
        (normal(4, (256, 128)) / 8, normal(5, (128,))),
        grad,
    )
    with pb.emulate():
        got = jax.jit(functools.partial(with_gradients, our_mlp))(*args)
    want = with_gradients(plain_mlp, *jax.tree.map(lambda x: x.astype("float32"), args))
    for ours, expected in zip(got, want, strict=True):
        assert_close(ours, wide(expected), 2**-6)


def test_a_fused_gradient_can_be_differentiated_again():
    args = normal(0, (8, 64)) / 8, normal(1, (64, 16)), normal(2, (16,))

    def second(matmul, a, b, bias):
        def loss(*args):
            out = matmul(args[0], args[1], bias=args[2])
            return jnp.square(out.astype("float32")).sum()

        def size(a):
            return sum(
                jnp.square(g.astype("float32")).sum() for g in jax.grad(loss, (1, 2))(a, b, bias)
            )

        return jax.grad(size)(a)

    got = interpret(jax.jit(functools.partial(second, pk.matmul)), *args)
    assert_close(got, wide(second(reference.matmul, *(x.astype("float32") for x in args))), 2**-5)


@pytest.mark.compiles
def test_a_large_layer_is_one_launch_whose_epilogue_overlaps_a_main_loop():
    problem = BF16(16384, 3072, 768, bias=True, activation="gelu", residual="bfloat16")
    plan = MATMUL.plan(problem, H100)
    assert plan.takes_turns and plan.input_by_tma
    shapes = [(1, 16384, 768), (1, 768, 3072), None, (1, 3072), (1, 16384, 3072)]
    program = compile_clean(functools.partial(execute, plan), *(s and spec(s) for s in shapes))
    assert launches.count(program.hlo) == (1, 0, 0)
    assert program.smem_bytes == plan.smem_bytes


def test_the_cost_model_charges_for_an_exposed_activation():
    def seconds(pingpong, **fused):
        config = pk.MatmulConfig(tile_m=128, tile_n=128 if pingpong else 256, pingpong=pingpong)
        tunable = MATMUL.tunable(BF16(16384, 3072, 768, **fused))
        return tunable.predict(H100, config).seconds

    assert seconds(False, activation="gelu") > 1.1 * seconds(False)
    assert seconds(True, activation="gelu") < 1.02 * seconds(True)
