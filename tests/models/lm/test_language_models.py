"""GPT-2 and Llama against transformers, and our ops against XLA's."""

import dataclasses
import functools
import json
import os

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
from pallas_models.io.errors import DownloadError
from pallas_models.lm import generation, gpt2, llama, text, training, weights
from pallas_models.ops import PALLAS, XLA
from small_checkpoints import LLAMA3_SCALING, write_llama
from support import ROOT, interpret, interprets_register_operands, wide

FAMILIES = pytest.mark.parametrize("family", [gpt2.FAMILY, llama.FAMILY], ids=lambda f: f.name)
REFERENCE = json.loads((ROOT / "tests/fixtures/language_models.json").read_text("utf-8"))["models"]


def error(got, want):
    return np.linalg.norm(wide(got) - wide(want)) / np.linalg.norm(wide(want))


@functools.cache
def tiny(family, layers=2):
    found = weights.random(family, "tiny")
    found = dataclasses.replace(found, config=dataclasses.replace(found.config, layers=layers))
    return found, found.load("float32")


def tokens(seed, *shape):
    return np.random.default_rng(seed).integers(300, size=shape, dtype="int32")


def all_logits(found, arrays, ids):
    model = found.outline("float32").merge(arrays)
    return model.vocabulary.logits(model(ids, XLA)[0], XLA)


@pytest.mark.slow
@FAMILIES
def test_trained_weights_give_the_tokens_and_logits_of_transformers(family):
    try:
        found = weights.find(family, None)
    except DownloadError as failure:
        if os.environ.get("PALLAS_BENCH_REQUIRE_DOWNLOADS"):
            raise
        pytest.skip(str(failure))
    assert found.config == weights.find(family, "random").config
    arrays, codec, outline = found.load("float32"), text.codec(found), found.outline("float32")
    generate = jax.jit(lambda arrays, ids: generation.generate(outline.merge(arrays), ids, XLA, 10))
    for want in REFERENCE[found.name]:
        assert codec.encode(want["prompt"]) == want["prompt_ids"]
        assert codec.decode(want["prompt_ids"]) == want["prompt"]
        chosen, logits = map(np.asarray, generate(arrays, np.int32([want["prompt_ids"]])))
        assert chosen[:, 0].tolist() == want["greedy_ids"]
        np.testing.assert_allclose(logits[0, 0, want["top_ids"]], want["top_logits"], rtol=1e-4)


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {
            "rope_theta": None,
            "rope_scaling": None,
            "rope_parameters": LLAMA3_SCALING | {"rope_theta": 500},
        },
    ],
)
def test_a_sharded_untied_llama_3_matches_transformers(tmp_path, spelling):
    found = weights.find(llama.FAMILY, str(write_llama(tmp_path, **spelling)))
    forward = jax.jit(functools.partial(all_logits, found))
    got = forward(found.load("float32"), np.arange(200)[None] * 7 % 260)[0, -1, :6]
    from_transformers_5_27 = [-1.85918, 1.24323, 0.15755, 1.033, -0.32987, -1.79088]
    np.testing.assert_allclose(got, from_transformers_5_27, atol=1e-4)


@FAMILIES
@hypothesis.settings(max_examples=3)
@hypothesis.given(st.integers(0, 99), st.sampled_from([(1, 1, 4), (2, 126, 5), (1, 9, 1)]))
@pytest.mark.slow
def test_the_cache_changes_no_logit(family, seed, sizes):
    (found, arrays), (batch, length, count) = tiny(family), sizes

    @jax.jit
    def both_ways(arrays, prompt):
        model = found.outline("float32").merge(arrays)
        chosen, logits = generation.generate(model, prompt, XLA, count)
        whole = jnp.concatenate([prompt, chosen[:-1].T], axis=1)
        return chosen, logits, all_logits(found, arrays, whole)[:, -count:].swapaxes(0, 1)

    chosen, cached, plain = both_ways(arrays, tokens(seed, batch, length))
    assert error(cached, plain) < 1e-5
    np.testing.assert_array_equal(chosen, cached.argmax(-1))


@pytest.mark.slow
def test_sampling_follows_the_temperature_and_the_seed():
    found, arrays = tiny(llama.FAMILY, 1)
    model = found.outline("float32").merge(arrays)

    def sample(temperature, seed, batch=1, count=8):
        prompt = np.full((batch, 1), 5, "int32")
        return jax.jit(lambda: generation.generate(model, prompt, XLA, count, temperature, seed))()

    greedy = sample(0, 0)[0].ravel().tolist()
    assert len(set(greedy)) > 4  # Random weights must not be stuck on a token.
    assert sample(1e-40, 0)[0].ravel().tolist() == greedy
    assert sample(1, 1)[0].tolist() != sample(1, 2**40)[0].tolist()
    chosen, logits = sample(0.5, 0, batch=4000, count=1)
    shares = np.bincount(chosen[0], minlength=300) / 4000
    np.testing.assert_allclose(shares, jax.nn.softmax(logits[0, 0] / 0.5), atol=0.03)


@pytest.mark.slow
@interprets_register_operands
@FAMILIES
def test_pallas_and_xla_agree_on_the_loss_and_every_gradient(family):
    found, arrays = tiny(family, 1)

    def gradients(dtype, ops):
        loss = functools.partial(training.loss, outline=found.outline(dtype), ops=ops)
        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(arrays, tokens(0, 2, 41)))

    ours, plain = interpret(gradients, "bfloat16", PALLAS), gradients("float32", XLA)
    assert len(ours) == 1 + len(arrays)
    assert max(map(error, ours, plain)) < 0.03


@pytest.mark.slow
@interprets_register_operands
@pytest.mark.parametrize(
    ("family", "weight_type"), [(gpt2.FAMILY, "int8"), (llama.FAMILY, None), (llama.FAMILY, "int4")]
)
def test_pallas_and_xla_agree_on_decoded_logits(family, weight_type):
    found, arrays = tiny(family, 1)
    arrays, prompt = [array.astype("bfloat16") for array in arrays], tokens(1, 1, 11)

    def two_steps(ops):
        ops = dataclasses.replace(ops, weight_type=weight_type)

        def run(held):
            model = found.outline("bfloat16", ops if weight_type else None).merge(held)
            first, cache = generation.prefill(model, prompt[:, :-1], ops)
            cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 118), (0, 0), (0, 0)]), cache)
            hidden, _ = model(prompt[:, -1:], ops, cache, jnp.int32(10))
            return jnp.stack([first, model.vocabulary.logits(hidden[:, 0], ops)])

        return jax.jit(run)(found.quantize(arrays, ops) if weight_type else arrays)

    assert error(interpret(two_steps, PALLAS), two_steps(XLA)) < 0.03


@pytest.mark.parametrize("ops", [XLA, pytest.param(PALLAS, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_twenty_training_steps_lower_the_loss(ops):
    found, arrays = tiny(gpt2.FAMILY)
    step = jax.jit(functools.partial(training.step, outline=found.outline("bfloat16"), ops=ops))
    state, losses = training.initial_state(arrays), []
    for _ in range(20):
        state, loss = step(state, tokens(2, 2, 65))
        losses.append(float(loss))
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] / 2


def test_padding_takes_no_share_of_the_loss():
    (found, arrays), ids = tiny(gpt2.FAMILY, 1), tokens(3, 1, 9)
    want = XLA.cross_entropy(
        jax.jit(all_logits, static_argnums=0)(found, arrays, ids[:, :-1]), ids[:, 1:]
    )
    got = jax.jit(lambda: training.loss(arrays, ids, found.outline("float32"), XLA))()
    np.testing.assert_allclose(got, want.mean(), rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "size", "parameters"),
    [
        (gpt2.FAMILY, "gpt2-xl", 1_557_611_200 + 47 * 1600),  # Its vocabulary is padded by 47.
        (llama.FAMILY, "llama-7b", 6_738_415_616),
    ],
)
def test_a_named_size_has_the_published_number_of_parameters(family, size, parameters):
    specs = weights.find(family, f"random:{size}").outline("bfloat16").specs
    assert sum(spec.size for spec in specs) == parameters


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("card", ["h100", "a100"])
def test_a_checkpoint_with_heads_of_16_decodes_on_our_kernels(tmp_path, card):
    found = weights.find(llama.FAMILY, str(write_llama(tmp_path)))
    prompt = tokens(1, 1, 21) % 260

    def next_logits(ops, arrays):
        model = found.outline("bfloat16").merge(arrays)
        _, cache = generation.prefill(model, prompt[:, :-1], ops)
        cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 108), (0, 0), (0, 0)]), cache)
        hidden, _ = model(prompt[:, -1:], ops, cache, 20)
        return model.vocabulary.logits(hidden[:, 0], ops)[:, :260]

    run, arrays = jax.jit(next_logits, static_argnums=0), found.load("bfloat16")
    with pb.emulate(card):
        assert error(run(PALLAS, arrays), run(XLA, arrays)) < 0.05
