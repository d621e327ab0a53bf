"""What Gemma, gpt-oss and DeepSeek need: a soft cap, sinks, a traced window and a value size."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.attention.problem import WIDEST_WINDOW, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import H100
from pallas_kernels.op import recording_problems
from random_attention import (
    assert_all_close,
    call,
    check,
    compile_problem,
    draw_masked,
    expected,
    operands,
)
from support import assert_close, interpret, interprets_register_operands, spec, wide

TRACED = {"window": WIDEST_WINDOW, "traced_window": True}
EVERY_OPTION = {"soft_cap": 2.0, "sinks": True, "own_value_size": 16, **TRACED}
SINKS = jnp.float32([3, -1])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def weekly(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.weekly])


def on(target):
    return pk.target("xla") if target == "xla" else pb.emulate(target)


@pytest.mark.compiles
@pytest.mark.parametrize("card", ["h100", slow("a100")])
def test_every_option_and_its_gradients(card):
    """The seed gives the keys a large mean, and the window leaves one tile unmasked."""
    problem = Problem(1, 136, 200, 2, 1, 32, **EVERY_OPTION)
    window = jnp.int32(130), jnp.int32(70)
    with pb.emulate(card):
        check(problem, seed=1, sinks=SINKS, local_window_size=window)


@pytest.mark.compiles
@pytest.mark.parametrize("card", ["h100", weekly("a100")])
def test_every_option_when_decoding_with_split_keys(card):
    """The heads of a group share a tile's rows, and the second sequence leaves splits empty."""
    problem = Problem(2, 2, 200, 6, 2, 32, causal=True, cached=True, **EVERY_OPTION)
    given = {"kv_length": np.array([190, 1]), "local_window_size": (jnp.int32(150), 0)}
    with pb.emulate(card):
        check(problem, pk.AttentionConfig(splits=3, tile_kv=64), gradients=False, **given)


@pytest.mark.compiles
@pytest.mark.parametrize("fields", [{"window": (3, 0)}, slow(TRACED)], ids=["static", "traced"])
def test_a_narrow_window_keeps_out_the_nan_past_a_cache(fields):
    """The first query's window starts in the first tile, and the last one's in the second."""
    problem = Problem(1, 8, 128, 1, 1, 16, causal=True, cached=True, **fields)
    given = {"local_window_size": (jnp.int32(3), 0)} if problem.traced_window else {}
    with pb.emulate("h100"):
        check(problem, pk.AttentionConfig(tile_kv=64), gradients=False, kv_length=70, **given)


@pytest.mark.compiles
@pytest.mark.parametrize("card", [weekly("h100"), slow("a100")])
def test_beside_a_sink_a_bias_that_all_keys_share_has_a_gradient(card):
    bias = jnp.linspace(-2, 2, 24).reshape(1, 1, 24, 1)
    with pb.emulate(card):
        check(Problem(1, 24, 24, 2, 1, 16, biased=True, sinks=True), bias=bias, sinks=SINKS)


@pytest.mark.parametrize("seed", range(4))
def test_the_xla_target_means_what_the_kernels_mean(seed):
    problem, _ = draw_masked(seed, longest=40, model_options=0.7)
    with pk.target("xla"):
        check(problem, seed=seed)


@interprets_register_operands
@pytest.mark.parametrize("head_size", [weekly(32), weekly(24)], ids=["wgmma", "mma"])
def test_the_interpreter_runs_every_option(head_size):
    interpret(check, Problem(1, 8, 72, 2, 1, head_size, **EVERY_OPTION))


@pytest.mark.parametrize(
    "options",
    [{}, {"logits_soft_cap": 2.0, "sinks": SINKS, "bias": jnp.linspace(-9, 9, 24)}],
    ids=["window", "every_option"],
)
def test_the_public_reference_measures_a_window_from_the_end_of_a_cache(options):
    arrays = operands(Problem(1, 3, 24, 2, 1, 16, own_value_size=8 if options else None))
    options = options | {"local_window_size": (5, 0)}
    reference = functools.partial(pk.reference.attention, is_causal=True, kv_length=20, **options)
    assert_all_close([jax.jit(reference)(*arrays[:3])], expected(*arrays, True, 20, **options)[:1])


@pytest.mark.compiles
@pytest.mark.parametrize("cap", [slow(50.0), weekly(1e9)])
def test_large_capped_logits_are_as_exact_as_float16(cap):
    """With `tanh.approx`, logits near 40 under a cap of 50 would be off by 0.01."""
    problem = Problem(1, 24, 64, 1, 1, 16, dtype="float16")
    q, k, v, grad = operands(problem)
    arrays = q.at[..., 0].set(16), k.at[..., 0].set(14), v, grad
    with pb.emulate("h100"):
        got = call(problem, False, logits_soft_cap=cap)(*arrays, None)
        assert_close(got[0], expected(*arrays, logits_soft_cap=cap)[0], 2**-10)


@pytest.mark.parametrize(
    ("target", "biased"),
    [
        ("xla", False),
        pytest.param("h100", False, marks=[pytest.mark.compiles, pytest.mark.slow]),
        pytest.param(
            "a100", True, marks=[pytest.mark.compiles, pytest.mark.slow, pytest.mark.weekly]
        ),
    ],
)
def test_a_sink_joins_the_log_sum_exp_and_is_all_of_it_without_keys(target, biased):
    """The first 4 queries lie before the cache's start, and the last 4 are padding."""
    q, k, v, _ = operands(Problem(1, 24, 24, 2, 1, 16, dtype="float16"))
    options = {"kv_length": 20, "query_seq_lengths": 20, "return_residual": True}
    options["bias"] = jnp.zeros(24) if biased else None
    with pk.target("xla"):
        _, without = pk.attention(q, k, v, True, **options)
    with on(target):
        out, lse = jax.block_until_ready(pk.attention(q, k, v, True, sinks=SINKS, **options))
    np.testing.assert_allclose(wide(lse), np.logaddexp(wide(without), wide(SINKS)), atol=4e-3)
    empty = np.r_[:4, 20:24]
    assert (wide(lse)[0, empty] == wide(SINKS)).all() and not wide(out)[0, empty].any()


@pytest.mark.compiles
@pytest.mark.parametrize("card", [slow("h100"), weekly("a100")])
def test_local_and_global_layers_share_a_scan_and_the_local_one_skips_tiles(card):
    problem = Problem(1, 64, 1024, 1, 1, 16, causal=True, cached=True)
    q, k, v, grad = operands(problem)
    config = pk.AttentionConfig(tile_q=64, tile_kv=64)

    @jax.jit
    def layers(windows):
        def layer(_, left):
            options = {"kv_length": 1024, "local_window_size": (left, 0), "config": config}
            return None, pk.attention(q, k, v, True, **options)

        return jax.lax.scan(layer, None, windows)[1]

    counts = []
    with pb.emulate(card) as run:
        for windows in ([1024, 1024], [30, 1024]):
            outs = jax.block_until_ready(layers(jnp.int32(windows)))
            counts.append(run.counters["instructions"] - sum(counts))
    for out, left in zip(outs, windows, strict=True):
        assert_all_close([out], expected(q, k, v, grad, True, 1024, local_window_size=(left, 0)))
    assert counts[1] < 0.7 * counts[0]


@pytest.mark.compiles
@pytest.mark.parametrize("card", [weekly("h100"), weekly("a100")])
@pytest.mark.parametrize("qkv_axis", [0, None], ids=["joins_the_batch", "shared_operands"])
def test_each_item_of_a_vmap_has_its_own_sinks_and_window(card, qkv_axis):
    problem = Problem(2, 24, 40, 2, 1, 32, **EVERY_OPTION)
    arrays, fn = operands(problem), call(problem, True, logits_soft_cap=2.0)
    sinks, windows = jnp.stack([SINKS, -SINKS]), jnp.int32([3, 20])
    mapped = jax.vmap(
        lambda arrays, sinks, window: fn(*arrays, None, sinks=sinks, local_window_size=window),
        (qkv_axis, 0, 0),
    )
    given = arrays if qkv_axis is None else [jnp.stack([x, x]) for x in arrays]
    with pb.emulate(card):
        got = jax.block_until_ready(mapped(given, sinks, windows))
    for item, window in enumerate(windows):
        options = {"sinks": sinks[item], "local_window_size": (window, window)}
        assert_all_close(
            [x[item] for x in got], expected(*arrays, logits_soft_cap=2.0, **options), "bfloat16"
        )


@pytest.mark.compiles
@pytest.mark.parametrize("card", [weekly("h100"), weekly("a100")])
def test_packed_attention_takes_a_cap_sinks_and_a_window(card):
    q, k, v, grad = operands(Problem(1, 72, 72, 2, 1, 32))

    @jax.jit
    def output_and_gradients(qkv, sinks, left):
        def attend(qkv, sinks):
            options = {"logits_soft_cap": 2.0, "sinks": sinks, "local_window_size": (left, 0)}
            return pk.packed_attention(qkv, 2, True, **options)

        out, pull_back = jax.vjp(attend, qkv, sinks)
        qkv_grad, sinks_grad = pull_back(grad)
        return out, *jnp.split(qkv_grad, [2, 3], axis=2), sinks_grad

    with pb.emulate(card):
        got = jax.block_until_ready(output_and_gradients(jnp.concatenate([q, k, v], 2), SINKS, 20))
    options = {"logits_soft_cap": 2.0, "sinks": SINKS, "local_window_size": (20, 0)}
    assert_all_close(got, expected(q, k, v, grad, True, **options), "bfloat16")


def model(heads, kv_heads, head_size, **fields):
    return Problem(2, 8192, 8192, heads, kv_heads, head_size, causal=True, **fields)


LAYERS = {"global": {}, "local": {"window": (1023, 0)}, "scanned": TRACED}
MODELS = {
    "deepseek": model(128, 128, 192, own_value_size=128),
    "gemma3_27b-scanned": model(32, 16, 128, **TRACED),
    "gemma3_12b-scanned": model(16, 8, 256, **TRACED),
    **{f"gemma2_27b-{name}": model(32, 16, 128, soft_cap=50.0, **x) for name, x in LAYERS.items()},
    **{f"gemma2_9b-{name}": model(16, 8, 256, soft_cap=50.0, **x) for name, x in LAYERS.items()},
    **{f"gpt_oss-{name}": model(64, 8, 64, sinks=True, **x) for name, x in LAYERS.items()},
}
# This has the fewest registers to spare, so it is compiled on every push.
TIGHTEST = "gemma2_9b-scanned", "training"


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "use"),
    [
        (slow if (name, use) == TIGHTEST else weekly)(name, use)
        for name in MODELS
        for use in ("prefill", "training", "decoding")
    ],
)
def test_no_default_spills_or_serialises_on_a_hopper(name, use):
    problem = MODELS[name]
    if use == "decoding":
        problem = dataclasses.replace(problem, queries=1, cached=True)
    program = compile_problem(problem, gradients=use == "training")
    assert not any("mma" in kernel.name for kernel in program.kernels)


def test_values_keep_their_own_head_size_on_wgmma():
    q, v = spec((1, 4096, 8, 192)), spec((1, 4096, 8, 128))
    with pk.target("h100"):
        traced = jax.make_jaxpr(pk.attention)(q, q, v)
    assert traced.out_avals[0].shape == v.shape
    assert " pad[" not in str(traced) and "pallas_attention_mma" not in str(traced)


def test_each_option_has_its_own_tuning_key():
    plain = Problem(1, 64, 64, 2, 1, 32)
    key = dataclasses.replace(plain, **EVERY_OPTION).key
    assert key == plain.key + ",sinks,traced_window,capped,values16"


def test_a_bias_for_each_head_and_key_is_planned_as_the_matrix_that_decoding_makes_of_it():
    q, kv, bias = spec((1, 4, 2, 256)), spec((1, 109, 2, 256)), spec((2, 1, 109), "float32")
    with pk.target("h100"), recording_problems() as problems:
        jax.eval_shape(lambda q, kv, bias: pk.attention(q, kv, kv, bias=bias), q, kv, bias)
    assert {problem.bias_bytes for problem in problems} == {4}


@pytest.mark.parametrize("fields", [{"soft_cap": 50.0}, {"sinks": True}, {"own_value_size": 64}])
def test_the_fused_backward_refuses_what_it_cannot_do(fields):
    with pytest.raises(pk.ConfigError, match="fused_backward takes no logits_soft_cap"):
        ATTENTION.plan(model(8, 8, 128, **fields), H100, pk.AttentionConfig(fused_backward=True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda x: {"logits_soft_cap": 0}, ValueError, "cap must be positive and finite, or None"),
        (lambda x: {"logits_soft_cap": np.inf}, ValueError, "cap must be positive"),
        (lambda x: {"logits_soft_cap": True}, TypeError, "cap must be a number"),
        (lambda x: {"logits_soft_cap": x.sum()}, TypeError, "known while tracing"),
        (lambda x: {"sinks": np.ones(2)}, ValueError, r"sinks must have shape \(4,\)"),
        (lambda x: {"sinks": np.arange(4)}, TypeError, "sinks must hold floats"),
        (lambda x: {"local_window_size": x.sum()}, TypeError, "one or two integers"),
        (lambda x: {"local_window_size": jnp.arange(3)}, TypeError, "one or two integers"),
        (lambda x: {"local_window_size": (x.argmax(), -1)}, ValueError, "not be negative"),
        (lambda x: {"v": x[:, :9]}, ValueError, "v in k's shape except"),
        (lambda x: {"v": x.repeat(9, axis=3)}, ValueError, "1 to 256, not 288"),
    ],
)
def test_bad_values_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: pk.attention(x, x, **{"v": x} | options(x)), spec((2, 64, 4, 32)))


def test_a_negative_window_in_an_array_is_refused_outside_jit():
    x = jnp.ones((1, 8, 1, 16), "bfloat16")
    with pk.target("xla"), pytest.raises(ValueError, match="not be negative"):
        pk.attention(x, x, x, local_window_size=(jnp.array(-1), 0))
