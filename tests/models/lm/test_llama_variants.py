"""Mistral, Qwen2 and Qwen3 against transformers, and random weights in a config's shape."""

import json

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
from pallas_bench.suites.language import models
from pallas_models.io.errors import InputError
from pallas_models.io.settings import Settings
from pallas_models.lm import generation, llama, weights
from pallas_models.ops import PALLAS, XLA
from small_checkpoints import LLAMA, TOKENS, VARIANTS, write_variant
from support import ROOT

# tests/write_transformers_logits.py writes it.
TRANSFORMERS = json.loads((ROOT / "tests/fixtures/llama_variants.json").read_text("utf-8"))


def last_two_logits(found, dtype, ops):
    """The first comes from a prefill, and the second from a decoding step."""

    @jax.jit
    def run(arrays):
        model = found.outline(dtype).merge(arrays)
        first, cache = generation.prefill(model, TOKENS[:, :-1], ops)
        cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 89), (0, 0), (0, 0)]), cache)
        hidden, _ = model(TOKENS[:, -1:], ops, cache, jnp.int32(39))
        return jnp.concatenate([first, model.vocabulary.logits(hidden[:, 0], ops)])[:, :16]

    return np.asarray(run(found.load(dtype)))


def config_of(**changes):
    return llama.read_config(Settings(LLAMA | changes, "config.json"))


@pytest.mark.parametrize(
    "name",
    [x if x in ("qwen2", "qwen3") else pytest.param(x, marks=pytest.mark.slow) for x in VARIANTS],
)
def test_prefill_and_decoding_give_the_logits_of_transformers(tmp_path, name):
    found = weights.find(llama.FAMILY, str(write_variant(tmp_path, name)))
    got = last_two_logits(found, "float32", XLA)
    np.testing.assert_allclose(got, TRANSFORMERS[name]["logits"], atol=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_config_that_transformers_5_saves_means_the_same(name):
    saved = TRANSFORMERS[name]["config"]
    assert "rope_parameters" in saved
    assert llama.read_config(Settings(saved, name)) == config_of(**VARIANTS[name])


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("h100", "qwen3_with_biases"),
        pytest.param("h100", "qwen2", marks=pytest.mark.weekly),
        pytest.param("h100", "mistral", marks=pytest.mark.weekly),
        pytest.param("a100", "qwen3", marks=pytest.mark.weekly),
        pytest.param("a100", "llama_with_biases", marks=pytest.mark.weekly),
        pytest.param("b200", "ministral", marks=pytest.mark.weekly),
    ],
)
def test_our_compiled_kernels_give_the_logits_of_transformers(tmp_path, card, name):
    found = weights.find(llama.FAMILY, str(write_variant(tmp_path, name)))
    with pb.emulate(card):
        got = last_two_logits(found, "float16", PALLAS)
    np.testing.assert_allclose(got, TRANSFORMERS[name]["logits"], atol=0.03)


def test_a_key_that_is_left_out_differs_from_one_that_is_null():
    assert config_of(model_type="mistral").windows == (4096, 4096)
    assert config_of(model_type="mistral", sliding_window=None).windows == ()
    without_head = {key: value for key, value in LLAMA.items() if key != "head_dim"}
    assert llama.read_config(Settings(without_head | {"model_type": "qwen3"}, "")).head_size == 128


@hypothesis.given(st.integers(1, 12), st.integers(0, 12), st.integers(1, 12))
def test_rates_count_only_the_keys_in_the_window(window, start, count):
    config = config_of(**VARIANTS["qwen2"] | {"sliding_window": window})
    queries = range(start, start + count)
    distances = [query - key for query in queries for key in range(query + 1)]
    want = len(distances) + sum(distance < window for distance in distances)
    assert models.keys_seen(config, start, start + count) == want


def test_random_weights_take_the_shape_of_a_config(tmp_path):
    folder = write_variant(tmp_path / "My Qwen", "qwen3_with_biases")
    trained = weights.find(llama.FAMILY, str(folder))
    other = folder / "other.json"
    other.write_bytes((folder / "config.json").read_bytes())
    for path, size in [(folder, "My Qwen"), (folder / "config.json", "My Qwen"), (other, "other")]:
        found = weights.find(llama.FAMILY, f"random:{path}")
        assert (found.config, found.folder, found.size) == (trained.config, None, size)
    stand_in = found.tiny.config
    assert stand_in.head_norms and stand_in.merge_bias and stand_in.window(0) == llama.TINY_WINDOW


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("missing.json", "names no config file, and no size of llama"),
        ("", "config.json: No such file"),
        ("list.json", "must hold a JSON object"),
    ],
)
def test_a_bad_config_for_random_weights_is_named(tmp_path, name, words):
    (tmp_path / "list.json").write_text("[]")
    with pytest.raises(InputError, match=words):
        weights.find(llama.FAMILY, f"random:{tmp_path / name}")
