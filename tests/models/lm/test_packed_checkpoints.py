"""GPTQ and AWQ folders, whose own values must reach the int4 rows."""

import dataclasses
import re
import zlib

import jax
import numpy as np
import pytest

import pallas_bench as pb
from pallas_bench import suites
from pallas_bench.case import impl_named
from pallas_bench.cli import flags
from pallas_models.io.checkpoints import Checkpoint
from pallas_models.io.errors import InputError
from pallas_models.lm import layers, llama, weights
from pallas_models.ops import PALLAS, XLA
from random_quantized import awq_tensors, gptq_tensors
from small_checkpoints import TOKENS, VARIANTS, llama_tensors, write_llama

QWEN2 = VARIANTS["qwen2"]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "damp_percent": 0.01, "dataset": None}
LAYOUTS = {
    "symmetric": GPTQ | {"sym": True, "desc_act": False, "exllama_config": {"version": 1}},
    "act_order": GPTQ | {"sym": False, "desc_act": True},
    "v2_columns": GPTQ | {"sym": False, "checkpoint_format": "gptq_v2", "group_size": -1},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"},
}
QUERY = "model.layers.0.self_attn.q_proj"


def packed_tensors(layout):
    """Returns a checkpoint's tensors, and those of the float model that it stands for."""
    floats, stored = llama_tensors(**QWEN2), {}
    for name in [name for name in floats if name.endswith("_proj.weight")]:
        (n, k), layer = floats[name].shape, name.removesuffix(".weight")
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        groups = np.arange(k, dtype=np.int32) // (k if layout["group_size"] == -1 else 32)
        groups = np.random.default_rng(k).permutation(groups) if layout.get("desc_act") else groups
        values, shape = rng.integers(0, 16, (k, n)), (groups.max() + 1, n)
        zeros = np.full(shape, 8) if layout.get("sym") else rng.integers(6, 10, shape)
        scales = np.float16(rng.uniform(0.02, 0.05, shape))
        floats[name] = np.float32((values - zeros[groups]) * scales[groups]).T
        if layout["quant_method"] == "awq":
            parts = awq_tensors(values, scales, zeros)
        else:
            parts = gptq_tensors(values, scales, zeros, 4, layout.get("checkpoint_format", "gptq"))
            stored |= {f"{layer}.g_idx": groups, f"{layer}.bias": np.zeros(n, np.float16)}
        for part, tensor in zip(("qweight", "scales", "qzeros"), parts, strict=True):
            stored[f"{layer}.{part}"] = np.ascontiguousarray(tensor)
    stored |= {name: x for name, x in floats.items() if not name.endswith("_proj.weight")}
    return stored, {name: np.ascontiguousarray(x) for name, x in floats.items()}


def find(folder, tensors, layout=None):
    written = write_llama(folder, tensors, **QWEN2, quantization_config=layout)
    return weights.find(llama.FAMILY, str(written))


def logits(found, dtype, ops, weight_type=None, tokens=TOKENS):
    arrays, ops = found.load(dtype), dataclasses.replace(ops, weight_type=weight_type)
    outline = found.outline(dtype, ops if weight_type else None)

    @jax.jit
    def run(arrays):
        model = outline.merge(arrays)
        return model.vocabulary.logits(model(tokens, ops)[0], ops)

    return run(found.quantize(arrays, ops) if weight_type else arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [x if x == "act_order" else pytest.param(x, marks=pytest.mark.weekly) for x in LAYOUTS],
)
def test_a_folder_gives_the_logits_of_the_floats_that_it_stands_for(tmp_path, name):
    stored, floats = packed_tensors(LAYOUTS[name])
    found, plain = find(tmp_path / "a", stored, LAYOUTS[name]), find(tmp_path / "b", floats)
    jax.tree.map(np.testing.assert_array_equal, found.load("float32"), plain.load("float32"))
    want = logits(plain, "float32", XLA)
    np.testing.assert_allclose(logits(found, "float32", XLA, "int4"), want, atol=1e-3)


@pytest.mark.parametrize(
    "name", [x if x == "awq" else pytest.param(x, marks=pytest.mark.slow) for x in LAYOUTS]
)
def test_the_int4_row_has_the_stored_values_whatever_its_floats_are(tmp_path, name):
    stored, floats = packed_tensors(LAYOUTS[name])
    found = find(tmp_path, stored, LAYOUTS[name])
    options = flags.parse(["--suite=llama", f"--weights={tmp_path}"]).options
    case = next(iter(suites.load(suites.Origin("llama"), options).values()))
    blank = [np.zeros(spec.shape, spec.dtype) for spec in case.inputs[0]]
    arrays, _ = impl_named(case, "pallas_int4").prepare(blank, None)
    model = found.outline("bfloat16", dataclasses.replace(PALLAS, weight_type="int4")).merge(arrays)
    assert len(layers.linear_layers(model)) == 8
    for layer in layers.linear_layers(model):
        want = np.concatenate([floats[f"model.{name}.weight"] for name, _ in layer.projections])
        np.testing.assert_array_equal(layer.arrays[0].dequantize(), want.T)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize(
    ("card", "name", "length"),
    [("h100", "act_order", 1), ("h100", "symmetric", 9), ("a100", "awq", 1)],
)
def test_our_compiled_kernels_multiply_the_stored_values(tmp_path, card, name, length):
    stored, floats = packed_tensors(LAYOUTS[name])
    found, tokens = find(tmp_path / "a", stored, LAYOUTS[name]), TOKENS[:, :length]
    want = logits(find(tmp_path / "b", floats), "float32", XLA, tokens=tokens)
    with pb.emulate(card):
        got = np.asarray(logits(found, "float16", PALLAS, "int4", tokens))
    np.testing.assert_allclose(got, want, atol=0.05)


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("name", ["act_order", "awq"])
def test_random_weights_come_packed_as_their_config_says(tmp_path, name):
    folder = find(tmp_path, packed_tensors(LAYOUTS[name])[0], LAYOUTS[name])
    found, int4 = (
        weights.find(llama.FAMILY, f"random:{tmp_path}"),
        dataclasses.replace(XLA, weight_type="int4"),
    )
    assert found.outline("float32", int4).specs == folder.outline("float32", int4).specs
    want = logits(found, "float32", XLA)
    np.testing.assert_allclose(logits(found, "float32", XLA, "int4"), want, atol=1e-3)


def test_tracing_the_int4_model_reads_no_large_tensor(tmp_path, monkeypatch):
    read, names = Checkpoint.read, []
    monkeypatch.setattr(Checkpoint, "read", lambda *args: names.append(args[1]) or read(*args))
    find(tmp_path, packed_tensors(LAYOUTS["awq"])[0], LAYOUTS["awq"])
    assert {name.rpartition(".")[2] for name in names} == {"qzeros"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quant_method": "fp8"}, 'quant_method="fp8" is not implemented'),
        ({"bits": 3}, "bits=3 is not implemented"),
        ({"group_size": 16}, "group_size=16 must be -1 or a multiple of 32"),
        ({"group_size": 64}, "needs widths in multiples of 64, not 96"),
        ({"checkpoint_format": "marlin"}, 'checkpoint_format="marlin" is not implemented'),
        ({"quant_method": "awq", "version": "gemv"}, 'version="gemv" is not implemented'),
        ({"lm_head": True}, "lm_head=true is not implemented"),
        ({"dynamic": {"-:.*down.*": {}}}, "dynamic="),
        ({"format": "gptq_v2", "checkpoint_format": "gptq"}, "checkpoint_format disagree"),
        ({"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, "leaves out k_proj"),
        ({"rotation": "hadamard"}, 'rotation="hadamard" is not implemented'),
    ],
)
def test_a_layout_is_refused_by_name(tmp_path, changes, words):
    with pytest.raises(InputError, match=re.escape(words)):
        find(tmp_path, None, GPTQ | changes)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (f"{QUERY}.g_idx", lambda x: x[::-1].copy(), "share an input, but their g_idx differ"),
        (f"{QUERY}.qweight", np.float32, "is F32; only int32 values are read"),
        (f"{QUERY}.scales", lambda x: x[:1], "has shape (1, 64); its config says (2, 64)"),
        ("model.layers.0.mlp.down_proj.g_idx", lambda x: x + 5, "layers.0.mlp.down_proj: "),
        (
            "model.layers.0.mlp.up_proj.bias",
            lambda x: x + 1,
            "up_proj.bias, which its config lacks",
        ),
    ],
)
def test_a_bad_tensor_is_refused_before_anything_runs(tmp_path, name, change, words):
    stored, _ = packed_tensors(LAYOUTS["act_order"])
    with pytest.raises(InputError, match=re.escape(words)):
        find(tmp_path, stored | {name: change(stored[name])}, LAYOUTS["act_order"])


def test_packed_tensors_need_their_config(tmp_path):
    with pytest.raises(InputError, match="has no quantization_config"):
        find(tmp_path, packed_tensors(LAYOUTS["awq"])[0])
