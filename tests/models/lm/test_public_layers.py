"""The layers in docs/fusions.md, which use only public names, are right and take few launches."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.codegen.launches import count
from pallas_kernels.hardware import H100
from pallas_models.lm import gpt2, llama, weights
from pallas_models.ops import XLA
from support import ROOT, assert_close, normal, spec, wide


@pytest.fixture(scope="module")
def page():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/fusions.md").read_text(), re.S)[1]
    exec(code, names := {})
    return names


def documented_launches(title):
    return int(re.search(rf"\| {title} \| (\d+) ", (ROOT / "docs/performance.md").read_text())[1])


def first_block(found, arrays):
    return found.outline("bfloat16").merge(arrays).blocks[0]


def llama_weights(found, arrays):
    block = first_block(found, arrays)
    layers = {"qkv": block.qkv, "out": block.merge, "gate_and_up": block.gate_and_up}
    w = {name: layer.weight[...].T for name, layer in (layers | {"down": block.down}).items()}
    scales = block.attention_norm.scale[...], block.mlp_norm.scale[...]
    return w | dict(zip(("attention_scale", "mlp_scale"), scales, strict=True))


def gpt2_weights(found, arrays):
    block, w = first_block(found, arrays), {}
    layers = {"qkv": block.qkv, "out": block.merge, "up": block.up, "down": block.down}
    for name, layer in layers.items():
        w[name], w[f"{name}_bias"] = layer.arrays
    for name, norm in {"attention": block.attention_norm, "mlp": block.mlp_norm}.items():
        w[f"{name}_scale"], w[f"{name}_shift"] = norm.scale[...], norm.bias[...]
    return w


def shapes_of(weights_of, found):
    return jax.eval_shape(functools.partial(weights_of, found), found.outline("bfloat16").specs)


@pytest.mark.slow
def test_the_layers_compute_what_the_models_do(page):
    def both(found, arrays, x, cache, rotation):
        block = first_block(found, arrays)
        if found.family is gpt2.FAMILY:
            ours = page["gpt2_block"](x, gpt2_weights(found, arrays), found.config.heads)
            return ours, block(x, XLA, None, 0)[0]
        _, ours = page["llama_decode"](x, llama_weights(found, arrays), cache, 5, rotation)
        return ours, block(x, XLA, rotation, cache, 5)[0]

    cache, angles = [normal(seed, (1, 8, 1, 64)) for seed in (1, 2)], normal(3, (1, 32), "float32")
    for family, length in ((gpt2.FAMILY, 20), (llama.FAMILY, 1)):
        found = weights.random(family, "tiny")
        inputs = normal(0, (1, length, 128)), cache, (jnp.cos(angles), jnp.sin(angles))
        with pk.target("xla"):
            ours, models = jax.jit(both, static_argnums=0)(found, found.load("bfloat16"), *inputs)
        assert_close(ours, wide(models), 2**-5)


@pytest.mark.compiles
@pytest.mark.slow
def test_a_decoded_llama_layer_takes_the_documented_launches(page):
    def step(cache, w, x, rotation):
        return page["llama_decode"](x, w, cache, 126, rotation)

    w = shapes_of(llama_weights, weights.random(llama.FAMILY, "llama-7b"))
    cache, rotation = [spec((1, 128, 32, 128))] * 2, (spec((1, 64), "float32"),) * 2
    program = compiler.compile_for(H100, step, cache, w, spec((1, 1, 4096)), rotation, donate=1)
    counts = count(program.hlo)
    assert counts.launches == documented_launches("Llama 7B layer, decoding, 128 keys")
    assert counts.xla_bytes == 0


@pytest.mark.compiles
@pytest.mark.slow
def test_a_gpt2_block_with_gradients_takes_the_documented_launches(page):
    def passes(x, w, grad):
        out, pull_back = jax.vjp(functools.partial(page["gpt2_block"], heads=12), x, w)
        return out, pull_back(grad)

    x, w = spec((16, 1024, 768)), shapes_of(gpt2_weights, weights.random(gpt2.FAMILY, "gpt2"))
    counts = count(compiler.compile_for(H100, passes, x, w, x).hlo)
    assert counts.launches == documented_launches("GPT-2 layer, with gradients")
    assert counts.xla_bytes < 0.01e9
