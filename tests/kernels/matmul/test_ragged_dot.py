"""`ragged_dot` against float64, as compiled for each generation."""

import dataclasses
import functools
import inspect
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.suites.moe.case import group_sizes, grouped_case
from pallas_kernels import hardware
from pallas_kernels.matmul.grouped import api
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_kernels.op import Call
from random_quantized import (
    Weights,
    draw_config,
    draw_size,
    draw_sizes,
    draw_weights,
    emulated,
    grouped,
    problem_of,
    tiered,
)
from support import OLD_JAX, assert_close, interpret, normal, spec, wide

X, W, GRAD = normal(0, (200, 72)), normal(1, (5, 72, 136)), normal(2, (200, 136))
MOST = 2**31 - 1
SIZES = [
    [131, 0, 1, 7, 61],
    [0, 0, 0, 0, 0],
    [0, 0, 0, 0, 200],
    [3, 0, 70, 0, 0],  # Rows are left over.
    [150, 0, 150, 9, 1],  # They sum past the rows,
    [9, MOST, MOST, MOST, 5],  # and past int32.
]
ELSEWHERE = ["a100", "a10", "rtx4090", "rtx5090", "b200"]


def with_gradients(x, w, sizes, grad):
    out, pull_back = jax.vjp(lambda x, w: pk.ragged_dot(x, w, sizes), x, w)
    return out, *pull_back(grad)


def check_with_gradients(fn, sizes, x=X, w=W, grad=GRAD):
    wanted = grouped(x, w, sizes), *grouped(x, w, sizes, grad)
    for got, want in zip(fn(x, w, jnp.array(sizes), grad), wanted, strict=True):
        assert_close(got, want)


def check_negative_sizes(fn):
    """They are refused unless they are traced. In the second, the first group takes every row."""
    for sizes in ([-4, 60, -MOST, 100, 3], [205, 0, 0, 0, -5]):
        for result in fn(X, W, jnp.array(sizes), GRAD):
            assert jnp.isnan(result).all()


@pytest.mark.compiles
@pytest.mark.parametrize("card", tiered(["h100", "a100", "b200"], [0], [1, 2]))
def test_one_program_takes_any_sizes_and_keeps_a_nan_in_its_group(card):
    fn = jax.jit(with_gradients)
    with emulated(card, sms=2) as emulation:
        for emulation.seed, sizes in enumerate(SIZES):
            check_with_gradients(fn, sizes)
        x, grad = (y.at[131].set(jnp.nan) for y in (X, GRAD))
        check_with_gradients(fn, SIZES[0], x, W.at[1].set(jnp.nan), grad)
        x, grad = (y.at[73:].set(jnp.nan) for y in (X, GRAD))
        check_with_gradients(fn, SIZES[3], x, W.at[3:].set(jnp.nan), grad)
        check_negative_sizes(fn)
    assert emulation.launches == 3 * (len(SIZES) + 4)


def check_offsets(emulation=None):
    """Five matrices among eight groups. NaN in other groups' rows must reach nothing."""

    @jax.jit
    def fn(x, sizes, offset, grad):
        out, pull_back = jax.vjp(lambda x, w: pk.ragged_dot(x, w, sizes, None, None, offset), x, W)
        return out, *pull_back(grad)

    usual = [67, 3, 0, 70, 9, 0, 21, 11]
    for offset, sizes in [(0, usual), (1, usual), (3, usual), (2, [150, 0, 90, *[MOST] * 5])]:
        own = np.zeros((200, 1), bool)
        own[sum(sizes[:offset]) : sum(sizes[: offset + 5])] = True
        x, grad = (jnp.where(own, y, jnp.nan) for y in (X, GRAD))
        got = fn(x, jnp.array(sizes), jnp.array([offset]), grad)
        every_w = np.zeros((8, *W.shape[1:]))
        every_w[offset : offset + 5] = wide(W)
        dx, dw = grouped(X, every_w, sizes, GRAD)
        wanted = grouped(X, every_w, sizes), dx, dw[offset : offset + 5]
        for result, want in zip(got, wanted, strict=True):
            assert_close(result, want)
        if emulation:
            emulation.seed += 1
    for offset, sizes in [(-1, usual), (4, usual), (1, [*usual[:7], -1])]:
        for result in fn(X, jnp.array(sizes), jnp.array([offset]), GRAD):
            assert jnp.isnan(result).all()


@pytest.mark.compiles
@pytest.mark.parametrize("card", tiered(["h100", "a100", "b200"], [0], [1, 2]))
def test_a_group_offset_computes_only_the_groups_that_have_a_matrix(card):
    with emulated(card, sms=2) as emulation:
        check_offsets(emulation)
    assert emulation.launches == 3 * 7


@pytest.mark.compiles
@pytest.mark.slow
def test_a_group_offset_spills_nothing_on_a_hopper():
    def step(x, w, sizes, offset):
        out, pull_back = jax.vjp(lambda x, w: pk.ragged_dot(x, w, sizes, group_offset=offset), x, w)
        return out, pull_back(out)

    operands = spec((32768, 4096)), spec((8, 4096, 2048)), spec((64,), "int32"), spec((), "int32")
    kernels = pb.compile(step, *operands).kernels
    assert [(kernel.spill_bytes, kernel.serialized) for kernel in kernels] == [(0, False)] * 3


def test_the_tuner_times_a_call_with_an_offset_under_that_calls_key():
    fn = functools.partial(pk.ragged_dot, group_offset=2)
    problem = problem_of(fn, X, W, np.ones(20, "int32"))
    assert problem.key.endswith("groups=5/20") and problem.rows == 50
    case = grouped_case("tuned", problem)
    (xla, ours), sizes = (impl_named(case, x) for x in ("xla", "pallas")), group_sizes(problem)
    assert problem_of(functools.partial(ours.fn, config=None), X, W, sizes) == problem
    assert_close(xla.fn(X, W, sizes), grouped(X, W, sizes))


def test_the_arguments_are_jaxs_in_jaxs_order():
    theirs = [*inspect.signature(jax.lax.ragged_dot).parameters][:7]
    assert [*inspect.signature(pk.ragged_dot).parameters][:7] == theirs


def test_a_precision_replaces_the_default_one():
    x, w = X.astype("float32"), W.astype("float32")

    def traced(precision):
        return jax.jit(lambda: pk.ragged_dot(x, w, SIZES[0], precision)).trace()

    with pk.target("h100"), jax.default_matmul_precision("highest"):
        for precision in ("default", jax.lax.DotAlgorithmPreset.TF32_TF32_F32):
            assert "pallas_ragged_dot" in str(traced(precision).jaxpr)
    with pk.target("h100"), pytest.raises(ValueError, match="multiplies float32 as tf32"):
        traced(jax.lax.Precision.HIGHEST)
    with pk.target("xla"):
        assert "HIGHEST" in str(traced("highest").jaxpr)


def test_xla_gives_the_same():
    with pk.target("xla"):
        fn = jax.jit(with_gradients)
        for sizes in SIZES:
            check_with_gradients(fn, sizes)
        check_negative_sizes(fn)
        check_offsets()
        w, values = Weights("int4", 32, True).draw(0, (5, 64, 8))
        assert_close(pk.ragged_dot(X[:, :64], w, SIZES[0]), grouped(X[:, :64], values, SIZES[0]))


@pytest.mark.slow
def test_the_interpreter_gives_the_same():
    check_with_gradients(functools.partial(interpret, with_gradients), [131, 0, 1, 7, 30])


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(range(72), [2, 3], [0, 1, 4, 5]))
def test_random_sizes_formats_and_configs(seed):
    """Seeds take turns: Hopper or another card; floats, quantised weights or their gradient."""
    rng, kind = random.Random(seed), seed // 2 % 3
    card = rng.choice(ELSEWHERE) if seed % 2 else "h100"
    m, n, k = draw_size(rng), draw_size(rng), draw_size(rng)
    sizes = draw_sizes(rng, m, groups := rng.choice([1, 2, 3, 5, 32, 70][: 4 if kind == 2 else 6]))
    dtype = rng.choice(["bfloat16", "float16", "float32"][: 2 if kind == 1 else 3])
    if kind == 1:
        weights = draw_weights(rng)
        w, values = weights.draw(seed, (groups, k := k + -k % (weights.group_size or 1), n))
    else:
        w = values = normal(seed, (groups, k, n), dtype)
    x, out = normal(seed + 1, (m, k), dtype), rng.choice(["bfloat16", "float16", "float32"])
    fn = functools.partial(pk.ragged_dot, preferred_element_type=out)
    problem = dataclasses.replace(problem_of(fn, x, w, sizes), weight_gradient=kind == 2)
    config = draw_config(rng, RAGGED_DOT, problem, card)
    with emulated(card, seed, sms=rng.choice([None, 4]), any_config=True):
        if kind == 2:
            grad, call = (
                normal(seed + 2, (m, n), dtype),
                Call(problem, hardware.current_card(), config),
            )
            got = api.grouped_matmul(call, x, grad, None, jnp.array(sizes))
            want = grouped(x, values, sizes, grad)[1]
        else:
            got, want = fn(x, w, sizes, config=config), grouped(x, values, sizes)
        assert_close(got, want, 2**-10 * (dtype == "float32") + 2e-5 + float(jnp.finfo(out).eps))


@pytest.mark.compiles
@pytest.mark.parametrize("card", tiered(["h100", "a100", "b200"], slow=[0]))
def test_decoding_reads_only_the_experts_that_have_a_token(card):
    sizes = np.bincount([0, 31, 32, 32, 100, 127], minlength=128)
    x, (w, values) = normal(0, (6, 512)), Weights("int4", 128).draw(1, (128, 512, 128))
    with emulated(card) as emulation:
        assert_close(pk.ragged_dot(x, w, sizes), grouped(x, values, sizes))
    one = sum(leaf.nbytes for leaf in jax.tree.leaves(w)) / 128
    assert 5 * one < emulation.tally.totals["global_bytes"] < 16 * one


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
def test_vmap_second_derivatives_and_the_gradient_through_quantised_weights():
    x, w, sizes = X[:40, :64], W[:3, :64, :64], jnp.array([[9, 0, 31], [1, 20, 4]])
    packed = pk.quantize(w, dtype="int4", group_size=32)

    def dense(x, w, sizes):
        """`lax.ragged_dot` has no second derivative."""
        w = w.dequantize() if isinstance(w, pk.QuantizedWeights) else w
        group = jnp.searchsorted(sizes.cumsum(), jnp.arange(len(x)), side="right")
        return jnp.einsum("mk,mg,gkn->mn", x, jax.nn.one_hot(group, len(w)), w)

    def results(dot):
        def loss(x, w):
            return jnp.square(dot(x, w, sizes[0]).astype("float32") / 8).sum()

        penalty = jax.grad(lambda x: jnp.square(jax.grad(loss, 1)(x, w).astype("float32")).sum())
        mapped = jax.vmap(lambda sizes: dot(x, w, sizes))
        return mapped(sizes), penalty(x), jax.grad(loss)(x, packed)

    with emulated():
        for got, want in zip(results(pk.ragged_dot), results(dense), strict=True):
            assert_close(got, wide(want), 2**-5)


@pytest.mark.parametrize("shape", [(0, 3, 8, 8), (4, 0, 8, 8), (4, 3, 0, 8), (4, 3, 8, 0)], ids=str)
def test_an_empty_axis_gives_zeros(shape):
    m, groups, k, n = shape
    got = pk.ragged_dot(
        np.ones((m, k), "float16"), np.ones((groups, k, n), "float16"), [1] * groups
    )
    np.testing.assert_array_equal(got, np.zeros((m, n), "float16"), strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_sizes": [5, 0, -2, 0, 0]}, "must not be negative, but group 2 has -2"),
        ({"group_sizes": jnp.array([-1, 0, 0, 0, 0])}, "must not be negative, but group 0 has -1"),
        ({"group_sizes": [200]}, r"group_sizes must have shape \(5,\).* not \(1,\)"),
        ({"group_sizes": np.ones(5)}, "group_sizes must be integers"),
        ({"group_offset": 1}, "from 0 to 0, for 5 matrices and 5 sizes, not 1"),
        ({"group_offset": 0, "group_sizes": [200]}, "a size for each of the 5 matrices"),
        ({"group_offset": [0, 1]}, r"must be one integer, not int64\[2\]"),
        ({"rhs": W[0]}, r"rhs as \(groups, k, n\), not \(200, 72\) and \(72, 136\)"),
        ({"rhs": W.astype("float16")}, "ragged_dot cannot multiply bfloat16 by float16"),
        ({"lhs": X.astype("int8"), "rhs": W.astype("int8")}, "cannot multiply int8 by int8"),
        ({"preferred_element_type": "int32"}, "preferred_element_type must be one of"),
        ({"config": pk.MatmulConfig(split_k=2)}, "ragged_dot does not split k"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(changes, message):
    given = {"lhs": X, "rhs": W, "group_sizes": SIZES[0]} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        jax.jit(lambda: pk.ragged_dot(**given))()


@pytest.mark.compiles
@pytest.mark.slow
def test_a_consumer_that_sits_out_a_tile_misses_no_phase_under_any_schedule():
    config = pk.MatmulConfig(tile_m=128, tile_n=64, tile_k=64, stages=2, multicast="a")
    fn = jax.jit(
        functools.partial(
            pk.ragged_dot, config=dataclasses.replace(config, pingpong=False, swap=False)
        )
    )
    x, w, sizes = normal(0, (90, 384)), normal(1, (3, 384, 128)), jnp.array([9, 11, 70])
    # As JAX 0.11 lowers this config, ptxas serialises its wgmma.
    with emulated(sms=2, any_config=OLD_JAX) as emulation:
        for emulation.seed in range(6):
            assert_close(fn(x, w, sizes), grouped(x, w, sizes))
