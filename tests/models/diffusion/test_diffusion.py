"""Stable Diffusion against what diffusers gave for tests/fixtures/make_diffusion.py."""

import gzip
import json
import math
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from pallas_bench.suites import diffusion
from pallas_models.diffusion import clip, stable_diffusion
from pallas_models.diffusion import weights as diffusion_weights
from pallas_models.io.errors import InputError
from support import ROOT, options_with

FIXTURE = ROOT / "tests" / "fixtures" / "diffusion"
FOLDER = FIXTURE / "pipeline"
FACTS = json.loads((FIXTURE / "facts.json").read_text())
WANT = dict(np.load(FIXTURE / "outputs.npz"))
IDS = np.array([FACTS["ids"][""], FACTS["ids"][FACTS["prompt"]]])
UNET = "unet/diffusion_pytorch_model.safetensors"
VAE = "vae/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def pipeline():
    return diffusion_weights.read_pipeline(FOLDER)


@pytest.fixture(scope="module")
def weights(pipeline):
    return diffusion_weights.read_weights(FOLDER, pipeline, np.float32)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "copy")


def assert_matches(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4)


def test_text_embeddings(pipeline, weights):
    assert_matches(diffusion.in_float32(pipeline.encode, weights, IDS), WANT["context"])


@pytest.mark.slow
def test_unet_step(pipeline, weights):
    args = {"unet": weights["unet"]}, WANT["latents"], np.int32(FACTS["timestep"]), WANT["context"]
    assert_matches(diffusion.in_float32(pipeline.predict_noise, *args), WANT["noise"])


def test_vae(pipeline, weights):
    latents = WANT["latents"] * pipeline.vae.scaling_factor
    want = np.clip(WANT["decoded"][0] / 2 + 0.5, 0, 1)
    assert_matches(diffusion.in_float32(pipeline.decode, weights, latents), want)


@pytest.mark.slow
def test_final_image_of_the_suite_and_of_its_reference(pipeline, weights, monkeypatch):
    monkeypatch.setattr(diffusion_weights, "read_pipeline", lambda _: pipeline)  # Compiled above.
    source = (("diffusion", str(FOLDER)),)
    _, case = diffusion.cases(
        options_with(weights=source, prompt=FACTS["prompt"], steps=FACTS["steps"])
    )
    xla, ids = case.impls[0], case.make_inputs(0)[2]
    want = WANT["image"][0]
    assert ((want > 0) & (want < 1)).mean() > 0.8  # Clipping hides little.
    image = jax.jit(xla.fn)(weights, WANT["latents"], ids)
    assert_matches(image, want)
    assert_matches(case.expected(image, weights, WANT["latents"], ids), want)
    np.testing.assert_allclose(xla.describe(image)["image"], 255 * want, atol=0.51)


def test_full_size_names_and_shapes_are_diffusers():
    theirs = json.loads(gzip.decompress((FIXTURE / "sd14_shapes.json.gz").read_bytes()))
    assert sum(map(math.prod, theirs["unet"].values())) == 859_520_964
    for part, specs in stable_diffusion.SD_1_4.shapes.items():
        unused = ("encoder.", "quant_conv.") if part == "vae" else ()
        ours = {name: list(diffusion_weights.stored_shape(x.shape)) for name, x in specs.items()}
        assert ours == {n: shape for n, shape in theirs[part].items() if not n.startswith(unused)}


@settings(max_examples=30)
@given(st.integers(1, 999))
def test_every_step_count_descends_from_noise_to_signal(count):
    timesteps, before, after = stable_diffusion.SD_1_4.scheduler.steps(count)
    assert len(timesteps) == count
    assert timesteps[-1] == 1
    assert (before < after).all()
    assert (before[1:] == after[:-1]).all()


def ids_in(folder, pipeline):
    tokenize = clip.tokenizer(folder / "tokenizer", pipeline.text_encoder)
    return {text: tokenize(text) for text in FACTS["ids"]}


def test_tokenizer(pipeline):
    assert ids_in(FOLDER, pipeline) == FACTS["ids"]


def test_a_prompt_that_would_be_cut_is_refused(pipeline):
    with pytest.raises(InputError, match="76 tokens; the text encoder takes 75"):
        clip.tokenizer(FOLDER / "tokenizer", pipeline.text_encoder)("cat " * 76)


def test_files_saved_on_windows_read_the_same(folder, pipeline):
    for path in [*folder.glob("*/*.json"), *folder.glob("*/*.txt")]:
        path.write_bytes(f"{path.read_text()}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert diffusion_weights.read_pipeline(folder) == pipeline
    assert ids_in(folder, pipeline) == FACTS["ids"]


@pytest.mark.parametrize(
    ("name", "document"),
    [
        ("added_tokens.json", {"<cat-toy>": 600}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"600": {"content": "<cat-toy>"}}}),
    ],
)
def test_a_prompt_with_an_added_token_is_refused(folder, pipeline, name, document):
    (folder / "tokenizer" / name).write_text(json.dumps(document))
    assert ids_in(folder, pipeline) == FACTS["ids"]
    with pytest.raises(InputError, match="the prompt has <cat-toy>"):
        clip.tokenizer(folder / "tokenizer", pipeline.text_encoder)("a <cat-toy> in snow")


def test_merges_are_read_whole_or_refused(folder, pipeline):
    lines = (path := folder / "tokenizer/merges.txt").read_text().splitlines()
    path.write_text("\r".join(lines))
    assert ids_in(folder, pipeline) == FACTS["ids"]
    path.write_text("\n".join(lines[:-1]))
    with pytest.raises(InputError, match="are truncated"):
        ids_in(folder, pipeline)


def test_a_tokenizer_in_one_file(folder, pipeline):
    vocabulary, merges = folder / "tokenizer/vocab.json", folder / "tokenizer/merges.txt"
    pairs = [line.split() for line in merges.read_text().splitlines()[1:]]
    model = {"vocab": json.loads(vocabulary.read_text()), "merges": pairs}
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps({"model": model}))
    merges.unlink()
    assert ids_in(folder, pipeline) == FACTS["ids"]


def test_older_names_and_half_precision_files_load(folder, pipeline, weights):
    tensors = load_file(folder / VAE)
    older = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for new, old in older.items():
        tensors = {name.replace(new, old): values for name, values in tensors.items()}
    assert "decoder.mid_block.attentions.0.proj_attn.bias" in tensors
    save_file(tensors, folder / VAE)
    text = folder / "text_encoder/model.safetensors"
    tensors = {f"text_model.{name}": values for name, values in load_file(text).items()}
    save_file(tensors | {"text_model.embeddings.position_ids": np.arange(77)[None]}, text)
    (folder / UNET).rename(folder / UNET.replace(".safe", ".fp16.safe"))
    again = diffusion_weights.read_weights(folder, pipeline, np.float32)
    jax.tree.map(np.testing.assert_array_equal, again, weights)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("unet", {"use_linear_projection": True}, "use_linear_projection=true is not implemented"),
        ("unet", {"attention_head_dim": [5, 10, 20]}, "attention_head_dim=.* a whole number"),
        ("unet", {"attention_head_dim": 3}, "must be multiples of 12"),
        ("unet", {"sample_size": 10}, "sample_size must be a multiple of 4"),
        ("unet", {"layers_per_block": 10**6}, "from 1 to 8"),
        ("unet", {"layers_per_block": 2}, "no tensor down_blocks.0.attentions.1"),
        ("unet", {"cross_attention_dim": 64}, "not the text encoder's hidden_size"),
        ("vae", {"shift_factor": 0.1}, "shift_factor=0.1 is not implemented"),
        ("vae", {"latents_mean": [1, 2, 3, 4]}, "latents_mean"),
        ("vae", {"block_out_channels": None}, "must be a list"),
        ("vae", {"block_out_channels": [8, 16, 32]}, "has shape"),
        ("text_encoder", {"hidden_act": "gelu"}, "hidden_act"),
        ("text_encoder", {"hidden_size": None}, "hidden_size is missing"),
        ("scheduler", {"prediction_type": "v_prediction"}, "v_prediction"),
        ("scheduler", {"beta_end": 2}, "beta_end must lie"),
    ],
)
def test_another_model_is_refused_by_name(folder, part, change, message):
    path = folder / diffusion_weights.CONFIGS[part]
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        diffusion_weights.read_pipeline(folder)


def test_a_unet_with_more_parameters_is_refused(folder):
    save_file(load_file(folder / UNET) | {"add_embedding.bias": np.ones(2)}, folder / UNET)
    with pytest.raises(InputError, match=r"has add_embedding\.bias"):
        diffusion_weights.read_pipeline(folder)


def test_damaged_folders_are_named(folder, pipeline):
    with pytest.raises(InputError, match="not in diffusers' layout"):
        diffusion_weights.read_pipeline(folder / "unet")
    (folder / VAE).write_bytes((folder / VAE).read_bytes()[:-1])
    with pytest.raises(InputError, match="truncated or damaged"):
        diffusion_weights.read_pipeline(folder)
    (folder / "tokenizer/merges.txt").write_text("no such\n")
    with pytest.raises(InputError, match="do not fit its vocabulary"):
        ids_in(folder, pipeline)
