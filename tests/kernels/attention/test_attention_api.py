"""`attention` beside `jax.nn.dot_product_attention`: the same results, and what it refuses."""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.measure import accuracy, inputs
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels.attention import wgmma_plan
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import H100
from random_attention import assert_all_close, call, expected, operands
from support import assert_close, normal, rounding_of, spec, wide

LENGTH, HEADS, SIZE = 128, 4, 32
SCORES = (HEADS, LENGTH, LENGTH)
CAUSAL, TRIANGLE = {"is_causal": True}, {"mask": np.tri(LENGTH, dtype=bool)[None, None]}
PADDED = {
    "query_seq_lengths": np.array([64, 32], "int32"),
    "key_value_seq_lengths": np.array([32, 64], "int32"),
}
EVERY_KEY = {"mask": np.ones((1, 1, LENGTH), bool)}
# The combinations of arguments that JAX's own tests of `dot_product_attention` use.
COMBINATIONS = {
    **{
        f"{dtype}-groups_of_{group}-{'vmap' if mapped else 'batch'}": {
            "dtype": dtype,
            "group": group,
            "mapped": mapped,
        }
        for dtype, group, mapped in itertools.product(
            ("bfloat16", "float16"), (1, 2, 4), (False, True)
        )
    },
    "bias": {"bias": (1, *SCORES)},
    "causal": CAUSAL,
    "padded": PADDED,
    "mask": TRIANGLE,
    "causal-padded": CAUSAL | PADDED,
    "mask-padded": TRIANGLE | PADDED,
    "causal-bias": CAUSAL | {"bias": (1, *SCORES)},
    "causal-window": CAUSAL | {"local_window_size": (3, 2)},
    "left_window": {"local_window_size": (3, 0)},
    "own_bias-batch": EVERY_KEY | {"bias": (2, *SCORES)},
    "own_bias-vmap": EVERY_KEY | {"bias": (2, *SCORES), "mapped": True},
    "one_bias-vmap": EVERY_KEY | {"bias": (1, *SCORES), "mapped": True, "batch": 1},
    "residual": {"return_residual": True, "group": 2},
    "residual-vmap": {"return_residual": True, "mapped": True},
    "residual-padded": PADDED | {"return_residual": True, "scale": 0.3},
}
# These run on every push. The others repeat paths that the tests of masks cover, and run weekly.
ON_EVERY_PUSH = ("own_bias-vmap", "residual-padded")


def compare(dtype="bfloat16", group=1, mapped=False, batch=2, bias=None, **options):
    """Compares our output and gradients with those of JAX's function in float32."""
    q, kv = (batch, LENGTH, HEADS, SIZE), (batch, LENGTH, HEADS // group, SIZE)
    shapes = [q, q, kv, kv, bias]
    arrays = [shape and normal(seed, shape, dtype) for seed, shape in enumerate(shapes)]

    @functools.partial(jax.jit, static_argnums=0)
    def results(attention, grad, *operands):
        def attend(q, k, v, bias):
            found = attention(q, k, v, bias=bias, **options)
            return found if options.get("return_residual") else (found, None)

        out, pull_back, lse = jax.vjp(
            jax.vmap(attend) if mapped else attend, *operands, has_aux=True
        )
        return jax.tree.leaves((out, pull_back(grad))), lse

    got, got_lse = results(pk.attention, *arrays)
    reference = functools.partial(results, jax.nn.dot_product_attention)
    exact = jax.tree.map(jnp.float32, arrays)
    want, lse = reference(*exact)
    # A score's gradient is `P * (dP - delta)`. If a query sees one or two keys, those terms cancel
    # and leave their rounding errors, which a row of the bias's gradient shows on their own.
    errors = [None] * 4 + [rounding_of(reference, *exact)(4)] * (bias is not None)
    for ours, theirs, error in zip(got, want, errors, strict=True):
        assert ours.dtype == dtype
        assert_close(ours, wide(theirs), 2 * float(jnp.finfo(dtype).eps), rounding_error=error)
    if lse is not None:
        np.testing.assert_allclose(wide(got_lse), lse, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", ["float16-groups_of_2-vmap", "causal-bias", "residual-padded"])
def test_under_the_xla_target(name):
    with pk.target("xla"):
        compare(**COMBINATIONS[name])


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ON_EVERY_PUSH else pytest.mark.weekly)
        for name in COMBINATIONS
    ],
)
def test_as_compiled_kernels(name):
    with pb.emulate("h100"):
        compare(**COMBINATIONS[name])


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_the_float64_answers_agree_with_jax(queries, keys):
    arrays = operands(Problem(2, queries, keys, 4, 2, 64, dtype="float32"))
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    out, pull_back = jax.vjp(theirs, *arrays[:3])
    for got, want in zip((out, *pull_back(arrays[3])), expected(*arrays, True), strict=True):
        assert_close(got, want)


def test_the_suite_tells_a_missing_mask_from_rounding():
    case = load(Origin("attention"), Options())[
        "forward_bf16_16x1024x1024x12x12x64_causal"
    ].stand_in
    given = inputs.make(case, 0)
    want = accuracy.reference_output(case, given)
    assert accuracy.judge(case, impl_named(case, "xla").fn(*given), want).problem is None
    assert accuracy.judge(case, jax.nn.dot_product_attention(*given), want).problem


def test_empty_operands_give_zeros():
    q, none = jnp.ones((2, 3, 4, 64), "bfloat16"), jnp.ones((2, 0, 4, 64), "bfloat16")
    np.testing.assert_array_equal(pk.attention(q, none, none), jnp.zeros_like(q))
    assert pk.attention(none, q, q).shape == none.shape


@pytest.mark.parametrize(
    ("fields", "kernel"),
    [
        ({"window": (9, 9), "padded_keys": True, "padded_queries": True}, "sm90"),
        ({"segmented": True, "causal": True}, "sm90"),
        ({"segmented": True, "cached": True}, "sm90"),
        ({"masked": True, "biased": True}, "sm90"),
        ({"head_size": 96}, "sm90"),
        ({"head_size": 256, "biased": True}, "sm90"),
        ({"head_size": 40}, "sm80"),
    ],
)
def test_a_hopper_keeps_wgmma_where_it_can(fields, kernel):
    problem = dataclasses.replace(Problem(2, 1024, 1024, 4, 4, 128, gradients=True), **fields)
    assert ATTENTION.plan(problem, H100).config.kernel == kernel


@pytest.mark.parametrize(
    ("card", "queries", "keys", "config", "kernel"),
    [
        ("h100", 4096, 4096, None, "pallas_attention"),
        ("h100", 4096, 4096, pk.AttentionConfig(tile_q=64), "pallas_attention_mma"),
        ("h100", 64, 64, None, "pallas_attention_mma"),
        ("h100", 1, 4096, None, "pallas_attention_mma_decode"),
        ("a100", 4096, 4096, None, "pallas_attention_mma"),
    ],
)
def test_heads_are_padded_for_wgmma_only_where_that_pays(card, queries, keys, config, kernel):
    q, kv = spec((2, queries, 8, 40)), spec((2, keys, 8, 40))
    with pk.target(card):
        traced = jax.make_jaxpr(functools.partial(pk.attention, config=config))(q, kv, kv)
    assert set(re.findall(r"name=(pallas_attention\w*)", str(traced))) == {kernel}
    assert traced.out_avals[0].shape == q.shape


X = spec((2, 64, 4, 40))


@pytest.mark.parametrize(
    ("attend", "error", "message"),
    [
        (lambda x: pk.attention(*[jnp.float32(x)] * 3), TypeError, "not in float32"),
        (lambda x: pk.attention(x, x, x, x[0, 0, 0, :1]), TypeError, "pass bias= and mask= by"),
        (lambda x: pk.attention(x, x, x, implementation="xla"), TypeError, "implementation"),
        (lambda x: pk.attention(query=x, key=x, value=x), TypeError, "query|'q'"),
        (lambda x: pk.attention(x, x, x, scale=x[0, 0, 0, 0]), TypeError, "known while tracing"),
        (lambda x: pk.attention(x, x, x, scale=-1), ValueError, "scale must be positive"),
        (lambda x: pk.attention(x, x, x, local_window_size=(4, -1)), ValueError, "negative"),
        (lambda x: pk.attention(x, x, x, local_window_size=1.5), TypeError, "two integers"),
        (lambda x: pk.attention(x, x, x, mask=np.ones(64)), TypeError, "additive mask is a bias"),
        (lambda x: pk.attention(x, x, x, bias=np.ones((3, 1, 1))), ValueError, "bias must broad"),
        (lambda x: pk.attention(x, x, x, segment_ids=np.arange(9)), ValueError, r"\(2, 64\)"),
        (lambda x: pk.attention(x[:, :9], x, x, segment_ids=np.arange(9)), ValueError, "tuple"),
        (
            lambda x: pk.attention(x, x, x, kv_length=3, key_value_seq_lengths=3),
            ValueError,
            "not both",
        ),
        (
            lambda x: pk.attention(x, x, x, config=pk.AttentionConfig(pingpong=True)),
            pk.ConfigError,
            "pingpong is for the sm90 kernel",
        ),
        (
            lambda x: pk.attention(x, x, x, config=pk.AttentionConfig(kernel="sm90")),
            pk.ConfigError,
            "does not take heads of 40",
        ),
    ],
)
def test_what_differs_is_refused_by_name(attend, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(attend, X)


Q = spec((2, 256, 4, 128))


@pytest.mark.parametrize(
    ("q", "kv", "options", "error", "message"),
    [
        (spec(Q.shape, "float32"), spec(Q.shape, "float32"), {}, TypeError, "not in float32"),
        (Q, spec(Q.shape, "float16"), {}, TypeError, "bfloat16, float16 and float16"),
        (Q, spec((256, 4, 128)), {}, ValueError, r"k is \(256, 4, 128\)"),
        (Q, spec((1, 256, 4, 128)), {}, ValueError, "agree in batch"),
        (Q, spec((2, 256, 3, 128)), {}, ValueError, "4 heads must be a multiple of k's 3"),
        (spec((8, 1, 264)), spec((8, 1, 264)), {}, ValueError, "sizes of 1 to 256, not 264"),
        (Q, spec((2, 2**20 + 1, 4, 128)), {}, ValueError, "at most 1,048,576 positions"),
        (Q, Q, {"is_causal": np.ones((256, 256))}, TypeError, "is_causal must be True or False"),
        (Q, Q, {"scale": 0}, ValueError, "positive"),
        (Q, Q, {"scale": "1"}, TypeError, "scale must be a number"),
        (Q, Q, {"kv_length": 1.5}, TypeError, "integers"),
        (Q, Q, {"kv_length": np.arange(3)}, ValueError, r"shape \(2,\)"),
        (Q, Q, {"config": pk.MatmulConfig()}, TypeError, "AttentionConfig"),
        (Q, Q, {"config": pk.AttentionConfig(splits=2)}, pk.ConfigError, "splits is for decoding"),
        (Q, Q, {"config": pk.AttentionConfig(stages=8)}, pk.ConfigError, "shared memory"),
        (
            Q,
            Q,
            {"config": pk.AttentionConfig(tile_q=192, tile_kv=128)},
            pk.ConfigError,
            "160 registers",
        ),
        (
            Q,
            Q,
            {"config": pk.AttentionConfig(tile_q=64, pingpong=True)},
            pk.ConfigError,
            "two warpgroups",
        ),
        (
            Q,
            Q,
            {"config": pk.AttentionConfig(multicast=True), "kv_length": 9},
            pk.ConfigError,
            "multicast",
        ),
    ],
)
def test_bad_arguments_are_named(q, kv, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(pk.attention, **options), q, kv, kv)


@pytest.mark.parametrize("fields", [{"tile_q": 100}, {"stages": 0}, {"pingpong": 1}, {"splits": 0}])
def test_bad_config_fields_are_named(fields):
    with pytest.raises(pk.ConfigError, match=f"{next(iter(fields))} must be"):
        pk.AttentionConfig(**fields)


@pytest.mark.slow
@pytest.mark.compiles
def test_heads_that_are_padded_for_wgmma_keep_their_scale_and_their_gradients(monkeypatch):
    monkeypatch.setattr(wgmma_plan, "LEAST_LENGTH_TO_PAD", 64)
    arrays = operands(problem := Problem(1, 72, 72, 2, 1, 40, causal=True))
    with pb.emulate("h100"):
        got = jax.block_until_ready(call(problem, True)(*arrays, None))
    assert_all_close(got, expected(*arrays, causal=True), problem.dtype)
