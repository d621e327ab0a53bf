"""Attention's values and gradients in the interpreter, its errors, and its schedules."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.measure import accuracy, inputs
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.scheduler import TILE_OVERHEAD, TileScheduler
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import H100, scaled
from random_attention import assert_all_close, call, draw, expected, operands
from support import OLD_JAX, assert_close, interpret, spec

interprets = pytest.mark.skipif(OLD_JAX, reason="JAX 0.11 cannot interpret this wgmma")
Config = pk.AttentionConfig


def check(problem, lengths=None, gradients=False, **options):
    arrays = operands(problem, lengths)
    results = interpret(call(problem, gradients, **options), *arrays, lengths)
    assert_all_close(results, expected(*arrays, problem.causal, lengths, options.get("scale")))


@interprets
@pytest.mark.parametrize(
    ("problem", "lengths", "options"),
    [
        (Problem(1, 264, 264, 2, 1, 64, causal=True), None, {}),
        (Problem(1, 131, 77, 2, 2, 128, dtype="float16"), None, {"scale": 0.05}),
        # The first 20 queries of the second sequence see nothing.
        (Problem(2, 90, 256, 1, 1, 128, causal=True, cached=True), np.array([200, 70]), {}),
        (Problem(1, 3, 200, 3, 1, 64, causal=True), None, {"config": Config(splits=2)}),
    ],
    ids=["grouped", "cross", "cached", "short"],
)
@pytest.mark.slow
def test_values_and_gradients(problem, lengths, options):
    check(problem, lengths, gradients=True, **options)


@interprets
@pytest.mark.parametrize("seed", range(4))
def test_random_problems_and_configs(seed):
    problem, config, lengths = draw(seed)
    check(problem, lengths, config=config)


@interprets
@pytest.mark.slow
def test_three_warpgroups_with_multicast_cross_the_diagonal():
    config = Config(tile_q=192, tile_kv=128, stages=2, pingpong=True, multicast=True)
    check(Problem(1, 400, 392, 1, 1, 64, causal=True), config=config)


@interprets
@pytest.mark.slow
def test_one_compiled_decode_step_serves_every_length():
    problem = Problem(2, 1, 384, 3, 1, 64, causal=True, cached=True)
    step = call(problem, False, config=Config(splits=3, tile_kv=64, stages=2))
    for lengths in np.array([[0, 1], [64, 65], [383, 384], [-5, 1000]]):
        arrays = operands(problem, lengths)
        assert_all_close(interpret(step, *arrays, lengths), expected(*arrays, True, lengths))


@interprets
def test_large_logits_neither_overflow_nor_vanish():
    problem = Problem(1, 24, 200, 1, 1, 64, dtype="float16")
    q, k, v, grad = operands(problem)
    # Every logit of the even rows is near 8,000, and of the odd rows near -8,000.
    q = q.at[..., 0].set(jnp.array([256, -256] * 12, q.dtype)[:, None]).at[:, :4].multiply(30)
    k = k.at[..., 0].set(256)
    (out,) = interpret(call(problem, False), q, k, v, grad, None)
    assert_close(out, expected(q, k, v, grad)[0], 0.01)


@interprets
@pytest.mark.slow
def test_vmap_inside_scan_with_no_batch_axis():
    lengths = np.array([[5, 128], [77, 2]])
    q, k, v, grad = operands(Problem(2, 2, 128, 2, 1, 64))
    attend = jax.vmap(lambda q, k, v, length: pk.attention(q, k, v, True, kv_length=length))
    _, outs = interpret(lambda: lax.scan(lambda _, n: (None, attend(q, k, v, n)), None, lengths))
    for out, length in zip(outs, lengths, strict=True):
        assert_all_close([out], expected(q, k, v, grad, True, length))


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_the_oracle_means_what_jax_nn_means(queries, keys):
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
        (Q, Q, {"config": Config(splits=2)}, pk.ConfigError, "splits is for decoding"),
        (Q, Q, {"config": Config(stages=8)}, pk.ConfigError, "shared memory"),
        (Q, Q, {"config": Config(tile_q=192, tile_kv=128)}, pk.ConfigError, "160 registers"),
        (Q, Q, {"config": Config(tile_q=64, pingpong=True)}, pk.ConfigError, "two warpgroups"),
        (Q, Q, {"config": Config(multicast=True), "kv_length": 9}, pk.ConfigError, "multicast"),
    ],
)
def test_bad_arguments_are_named(q, kv, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(pk.attention, **options), q, kv, kv)


@pytest.mark.parametrize("fields", [{"tile_q": 100}, {"stages": 0}, {"pingpong": 1}, {"splits": 0}])
def test_bad_config_fields_are_named(fields):
    with pytest.raises(pk.ConfigError, match=f"{next(iter(fields))} must be"):
        Config(**fields)


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 7), st.integers(1, 7))
def test_a_schedule_hands_out_every_tile_once(sms, streams, ranks, section):
    card = scaled("small", sms)
    steps = tuple(range(ranks, 0, -1))
    schedule = TileScheduler(
        card=card, heads=streams, steps_by_rank=steps, head_bytes=card.l2_bytes // 2 // section
    )
    visited = [position for run in runs_of(schedule) for position in run]
    assert sorted(visited) == list(range(schedule.tiles))
    stream, rank = (x[: schedule.tiles].tolist() for x in schedule.locate(jnp.arange(49)))
    assert sorted(zip(stream, rank, strict=True)) == list(np.ndindex(streams, ranks))
    assert [(s, steps[r]) for s, r in zip(stream, rank, strict=True)] == schedule.in_order()


def runs_of(schedule):
    successors = schedule.successors()
    for position in range(schedule.clusters):
        run = []
        while position < schedule.tiles:
            run.append(position)
            position = position + schedule.clusters if successors is None else successors[position]
        yield run


def default_plan(problem):
    return ATTENTION.plan(problem, H100, ATTENTION.tunable(problem).complete(H100, {}))


@pytest.mark.parametrize(
    "sizes",
    [(4, 4096, 4096, 16, 16, 128), (16, 1024, 1024, 12, 12, 64), (1, 8192, 8192, 32, 8, 128)],
)
def test_causal_work_is_spread_evenly(sizes):
    schedule = default_plan(Problem(*sizes, causal=True)).scheduler
    costs = np.array(schedule.in_order())[:, 1] + TILE_OVERHEAD
    loads = [costs[run].sum() for run in runs_of(schedule)]
    assert np.mean(loads) >= 0.97 * max(loads)


@pytest.mark.parametrize("sizes", [(1024, 12, 12, 64), (32768, 9, 3, 64), (4096, 32, 32, 128)])
def test_decoding_one_sequence_uses_most_of_the_card(sizes):
    plan = default_plan(Problem(1, 1, *sizes, causal=True, cached=True))
    assert 0.7 * H100.sms <= plan.scheduler.tiles <= H100.sms


def test_a_short_cache_takes_one_launch():
    assert default_plan(Problem(1, 1, 256, 12, 12, 64, cached=True)).splits == 1
