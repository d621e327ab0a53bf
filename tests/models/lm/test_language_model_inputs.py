"""Prompts, configs and weight files, good and bad."""

import codecs
import json
import re

import jax
import numpy as np
import pytest

from pallas_bench import suites
from pallas_bench.case import impl_named
from pallas_bench.cli import flags
from pallas_bench.errors import Unsupported, UsageError
from pallas_models.lm import llama, weights
from small_checkpoints import LLAMA3_SCALING, YARN, llama_tensors, write_llama
from support import bench

SHARD = "model-00002-of-00002.safetensors"


def cases(folder, *arguments):
    options = flags.parse(["--suite=llama", f"--weights={folder}", *arguments]).options
    found = suites.load(suites.Origin("llama"), options)
    return {name.partition("_")[0]: case for name, case in found.items()}


@pytest.mark.parametrize(
    ("prompt", "length"), [("", 1), ("Zoë 🍮", 9), ("two\nlines", 9), ("x" * 247, 247)]
)
def test_prompts_that_work(tmp_path, prompt, length):
    assert cases(write_llama(tmp_path), f"--prompt={prompt}")["decode"].inputs[1].shape == (
        1,
        length,
    )


def test_a_tied_checkpoint_may_repeat_its_embedding_but_not_hold_another_head(tmp_path):
    tensors = llama_tensors()
    with pytest.raises(UsageError, match=r"ties lm_head\.weight .* but the two differ"):
        cases(write_llama(tmp_path / "other", tensors, tie_word_embeddings=True))
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    assert "decode" in cases(write_llama(tmp_path / "same", tensors, tie_word_embeddings=True))


def test_a_prompt_past_the_context_is_refused_with_the_numbers(tmp_path):
    with pytest.raises(UsageError, match=r"248 tokens.* 10 more.* holds 256"):
        cases(write_llama(tmp_path), "--prompt=" + "x" * 248)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mistral", "attention_bias": True}, "attention_bias=true is not impl"),
        ({"attention_bias": True}, "have no tensor layers.0.self_attn.q_proj.bias"),
        ({"hidden_act": "gelu"}, 'hidden_act="gelu" is not implemented'),
        ({"model_type": "qwen3_moe"}, 'model_type="qwen3_moe"'),
        ({"model_type": "qwen2", "use_mrope": True}, "use_mrope=true is not implemented"),
        ({"model_type": "qwen2", "layer_types": ["full_attention"]}, "must be a list of 2"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2}, "no window is in use"),
        ({"model_type": "mistral", "layer_types": ["chunked"] * 2}, 'layer_types="chunked"'),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0 must be a whole"),
        ({"rope_parameters": {"rope_theta": 500}}, "rope_scaling and rope_parameters disagree"),
        ({"sliding_window": 64}, "sliding_window=64 is not implemented"),
        ({"quantization_config": {"bits": 4}}, "in quantization_config: quant_method is missing"),
        ({"rope_scaling": {"type": "longrope"}}, 'in rope_scaling: type="longrope"'),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "in rope_scaling: mscale=0.7"),
        ({"rope_scaling": LLAMA3_SCALING | {"beta": 1}}, "in rope_scaling: beta=1"),
        ({"hidden_size": "48"}, "must be a whole number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**6}, "from 1 to 256"),
        ({"num_hidden_layers": 3}, "have no tensor layers.2."),
        ({"num_hidden_layers": 1}, "which its config lacks"),
        ({"intermediate_size": 96}, "has shape (80, 48); its config says (96, 48)"),
    ],
)
def test_a_config_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(UsageError, match=re.escape(words)):
        cases(write_llama(tmp_path, **changes))


@pytest.mark.parametrize(
    ("name", "keep", "words"),
    [
        (SHARD, 5000, "is truncated"),
        (SHARD, 0, "is truncated"),
        (SHARD, None, "is missing"),
        ("config.json", 20, "is not JSON"),
        ("tokenizer.json", None, ": No such file"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, keep, words):
    file = write_llama(tmp_path) / name
    file.unlink() if keep is None else file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(UsageError, match=f"{name} ?{words}"):
        cases(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    tensors = llama_tensors() | {"model.norm.weight": np.ones(48, np.int8)}
    with pytest.raises(UsageError, match="is I8; only float"):
        cases(write_llama(tmp_path, tensors))


def test_files_saved_by_other_tools_read_the_same(tmp_path):
    before = weights.find(llama.FAMILY, str(write_llama(tmp_path)))
    write_llama(tmp_path, hidden_act="SiLU ", hidden_size=48.0, bos_token_id=257.0)
    for file in tmp_path.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert cases(tmp_path)["decode"].inputs[1].shape == (1, 6)
    assert weights.find(llama.FAMILY, str(tmp_path)) == before


def test_a_shard_outside_the_folder_is_not_opened(tmp_path):
    index = write_llama(tmp_path) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(UsageError, match="not in its own folder"):
        cases(tmp_path)


@pytest.mark.parametrize(
    ("given", "sources"),
    [
        ("RANDOM", ("random", "random")),
        ("gpt2=a/b,LLAMA=random:llama-7b", ("a/b", "random:llama-7b")),
        ("llama=dir,random", ("random", "dir")),
        ("gpt2=x", ("x", None)),
        ("gpt2=Random:Tiny,llama=Random:My/Config.json", ("random:tiny", "random:My/Config.json")),
    ],
)
def test_weights_for_each_suite(given, sources):
    options = flags.parse(["--suite=gpt2,llama", f"--weights={given}"]).options
    assert (suites.weights_for(options, "gpt2"), suites.weights_for(options, "llama")) == sources


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--suite=gpt2,llama", "--weights=dir"], "cannot serve several suites"),
        (["--suite=gpt2", "--weights=gtp2=dir"], "gtp2=dir is not SUITE=SOURCE"),
        (["--suite=gpt2", "--weights="], "--weights is empty"),
        (["--suite=matmul", "--prompt=Hi"], "--prompt is for --suite=gpt2"),
        (["--suite=gpt2", "--temperature=nan"], "--temperature must be 0 or more"),
        (["--suite=gpt2", "--prompt=\udcff"], "not valid UTF-8"),
    ],
)
def test_bad_model_flags(arguments, words):
    with pytest.raises(UsageError, match=words):
        flags.parse(arguments)


def test_a_prompt_survives_being_stored():
    options = flags.parse(["--suite=gpt2", "--prompt=two\nlines, 'quoted'"]).options
    assert (
        suites.flag(flags.parse(options.arguments).options, "prompt") == options.as_dict()["prompt"]
    )


@pytest.mark.slow
def test_offline_a_named_suite_says_how_to_go_on_and_all_leaves_it_out(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    named = bench(tmp_path / "runs", "--suite=gpt2", **offline)
    assert (named.status, named.stderr.count("\n")) == (1, 1)
    assert "--weights=random" in named.stderr
    every = bench(tmp_path / "runs", "--suite=all", "--benchmark_filter=^(gpt2|llama)$", **offline)
    assert (every.status, [row["status"] for row in every.rows]) == (2, ["skipped"] * 2)
    assert "left out: openai-community/gpt2" in " ".join(every.stdout.split())
    assert "Left out: gpt2, llama" in every.stdout
    asked = bench(tmp_path / "runs", "--suite=all", "--weights=gpt2=gpt2-medium", **offline)
    assert asked.status == 1 and "openai-community/gpt2-medium" in asked.stderr


@pytest.mark.slow
def test_a_decode_row_has_its_text_and_rates(tmp_path):
    model = write_llama(tmp_path / "my model")
    chosen = "--benchmark_filter=^decode", "--impls=xla,unjitted", "--count=3"
    run = bench(tmp_path, "--suite=llama", f"--weights={model}", "--prompt=<b>é|", *chosen)
    assert run.status == 0, run.stdout
    jitted, eager = (
        run.row("decode_my model,prompt=6,count=3@f32,6+3", impl) for impl in ("xla", "unjitted")
    )
    assert jitted["extra"]["text"] == eager["extra"]["text"] != ""
    assert jitted["extra"]["tokens_per_s"] == pytest.approx(3e3 / jitted["time_ms"])
    assert min(jitted["extra"]["first_token_ms"], jitted["extra"]["peak_bytes"], jitted["gbps"]) > 0


def test_a_head_size_that_our_attention_lacks_costs_only_the_pallas_rows(tmp_path):
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}
    case = cases(write_llama(tmp_path, **heads))["prefill"]
    with pytest.raises(Unsupported, match="a multiple of 16 up to 256, not 8"):
        jax.eval_shape(impl_named(case, "pallas").fn, *case.inputs)
