"""Llama 1 to 3, Mistral, Qwen2 and Qwen3, with the tensor names of Hugging Face's checkpoints.

The four are one model. Mistral adds a sliding window, Qwen2 adds biases to q, k and v, and Qwen3
normalises each head of q and k.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from pallas_models.io.settings import MAX_LAYERS, Settings
from pallas_models.lm import layers, packing, rope
from pallas_models.lm.layers import GetTensor, KeysAndValues, Linear
from pallas_models.lm.weights import Family
from pallas_models.ops import Ops

type Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, each (positions, head / 2).

# For each model type, what transformers takes where a config leaves a key out. `ministral` is
# Mistral with a choice of window for each layer.
MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": MISTRAL,
    "ministral": MISTRAL,
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 128},
}
TINY_WINDOW = 3  # Even a stand-in's few tokens slide out of it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(layers.Sizes):
    rope: rope.Rope
    qkv_bias: bool
    merge_bias: bool
    mlp_bias: bool
    head_norms: bool

    @property
    def block_weights(self) -> int:
        return self.width * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.hidden)

    def with_layers_like(self, other: Self) -> Self:
        return dataclasses.replace(
            self,
            qkv_bias=other.qkv_bias,
            merge_bias=other.merge_bias,
            mlp_bias=other.mlp_bias,
            head_norms=other.head_norms,
            windows=(TINY_WINDOW,) if other.windows else (),
            packing=other.packing and other.packing.within(self.width),
        )


def read_config(settings: Settings) -> Config:
    kind = settings.one_of("model_type", *DEFAULTS)
    settings.set_defaults(DEFAULTS[kind])
    settings.one_of("hidden_act", "silu", "swish")
    for name in ("rope_interleaved", "use_mrope"):
        settings.one_of(name, False)
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", kv_heads, f"must divide the {heads} heads")
    if (head_size := settings.size("head_dim", width // heads)) % 2:
        raise settings.error("head_dim", head_size, "must be even")
    count = settings.size("num_hidden_layers", maximum=MAX_LAYERS)
    hidden, vocabulary = settings.size("intermediate_size"), settings.size("vocab_size")
    context = settings.size("max_position_embeddings", 2048)
    # Qwen2 has its biases whatever this key says, and Mistral never has any.
    choices = (False,) if kind in ("mistral", "ministral") else (False, True)
    attention_bias = settings.one_of("attention_bias", *choices)
    config = Config(
        layers=count,
        width=width,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        context=context,
        epsilon=settings.number("rms_norm_eps", 1e-6),
        tied=settings.one_of("tie_word_embeddings", False, True),
        first_token=settings.token("bos_token_id", vocabulary),
        windows=() if kind == "llama" else _read_windows(settings, kind, count),
        packing=packing.read(settings, inputs=(width, hidden, heads * head_size)),
        rope=rope.read(settings, context),
        qkv_bias=attention_bias or kind == "qwen2",
        merge_bias=attention_bias and kind != "qwen2",
        mlp_bias=settings.one_of("mlp_bias", *((False, True) if kind == "llama" else (False,))),
        head_norms=kind == "qwen3",
    )
    settings.refuse_the_rest()
    return config


def _read_windows(settings: Settings, kind: str, count: int) -> tuple[int | None, ...]:
    """Returns the window of each of `count` layers, or nothing if no layer has one."""
    first_sliding = 0
    if kind in ("qwen2", "qwen3"):
        first_sliding = settings.size("max_window_layers", 28, minimum=0)
        if not settings.one_of("use_sliding_window", False, True):
            settings.skip("sliding_window")
    window = settings.optional_size("sliding_window")
    if types := settings.list_of("layer_types", count, "full_attention", "sliding_attention"):
        slides = [name == "sliding_attention" for name in types]
        if any(slides) and not window:
            raise settings.complaint("layer_types has sliding_attention, but no window is in use")
    else:
        slides = [layer >= first_sliding for layer in range(count)]
    windows = tuple(window if sliding else None for sliding in slides)
    return windows if any(windows) else ()


class RMSNorm(nnx.Module):
    def __init__(
        self, config: Config, get_tensor: GetTensor, name: str, last: bool = False
    ) -> None:
        self.scale = nnx.Param(layers.norm_scale(get_tensor, f"{name}.weight", config.width, last))
        self.epsilon = config.epsilon

    @property
    def arguments(self) -> pk.RMSNorm:
        return pk.RMSNorm(self.scale[...], epsilon=self.epsilon)


class HeadNorms(nnx.Module):
    """Qwen3's RMS norm of each head of q and k. It is left to XLA, which makes it one kernel."""

    def __init__(self, config: Config, get_tensor: GetTensor, name: str) -> None:
        def scale(which: str) -> nnx.Param[jax.Array]:
            tensor = f"{name}.{which}_norm.weight"
            return nnx.Param(layers.norm_scale(get_tensor, tensor, config.head_size, last=False))

        self.config, self.q_scale, self.k_scale = config, scale("q"), scale("k")

    def __call__(self, qkv: jax.Array) -> jax.Array:
        config = self.config
        x = qkv.reshape(*qkv.shape[:2], -1, config.head_size).astype(jnp.float32)
        head = jnp.arange(x.shape[2])[:, None]
        scale = jnp.where(head < config.heads, self.q_scale[...], self.k_scale[...])
        normed = x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + config.epsilon) * scale
        is_v = head >= config.heads + config.kv_heads
        return jnp.where(is_v, x, normed).astype(qkv.dtype).reshape(qkv.shape)


class Block(nnx.Module):
    def __init__(self, config: Config, get_tensor: GetTensor, layer: int) -> None:
        def linear(part: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
            """Joins the projections of one input, so that a token pays for only one launch."""
            sizes = {f"{name}.{part}.{which}_proj": size for which, size in outputs.items()}
            weights = [
                get_tensor(f"{x}.weight", (n, inputs), inputs**-0.5) for x, n in sizes.items()
            ]
            biases = [get_tensor(f"{x}.bias", (n,), 0.1) for x, n in sizes.items() if has_bias]
            bias = jnp.concatenate(biases) if has_bias else None
            return Linear(jnp.concatenate(weights), bias, True, projections=tuple(sizes.items()))

        name, width, hidden = f"layers.{layer}", config.width, config.hidden
        queries, keys = (count * config.head_size for count in (config.heads, config.kv_heads))
        self.config, self.window = config, config.window(layer)
        self.attention_norm = RMSNorm(config, get_tensor, f"{name}.input_layernorm")
        self.qkv = linear("self_attn", width, config.qkv_bias, q=queries, k=keys, v=keys)
        self.head_norms = nnx.data(
            HeadNorms(config, get_tensor, f"{name}.self_attn") if config.head_norms else None
        )
        self.merge = linear("self_attn", queries, config.merge_bias, o=width)
        self.mlp_norm = RMSNorm(config, get_tensor, f"{name}.post_attention_layernorm")
        self.gate_and_up = linear("mlp", width, config.mlp_bias, gate=hidden, up=hidden)
        self.down = linear("mlp", hidden, config.mlp_bias, down=width)

    def __call__(
        self,
        x: jax.Array,
        ops: Ops,
        rotation: Rotation,
        cached: KeysAndValues | None,
        start: jax.Array | int,
    ) -> tuple[jax.Array, KeysAndValues]:
        qkv, x = self.qkv.after_norm(x, self.attention_norm.arguments, ops)
        if self.head_norms is not None:
            qkv = self.head_norms(qkv)
        merged, cached = layers.attend(qkv, self.config, ops, cached, start, rotation, self.window)
        x, norm = self.merge(merged, ops, residual=x), self.mlp_norm.arguments
        return layers.add_mlp(x, norm, self.gate_and_up, self.down, ops, "silu", gated=True), cached


class Llama(layers.LanguageModel):
    def __init__(self, config: Config, get_tensor: GetTensor) -> None:
        self.config = config
        self.vocabulary = layers.Vocabulary(config, get_tensor, "embed_tokens.weight")
        self.blocks = nnx.List([Block(config, get_tensor, i) for i in range(config.layers)])
        self.norm = RMSNorm(config, get_tensor, "norm", last=True)

    def embed(self, tokens: jax.Array, start: jax.Array | int) -> tuple[jax.Array, Rotation]:
        positions = start + jnp.arange(tokens.shape[1])
        frequencies = self.config.rope.frequencies(self.config.head_size)
        angles = positions[:, None] * frequencies.astype(np.float32)
        amplitude = self.config.rope.amplitude
        rotation = amplitude * jnp.cos(angles), amplitude * jnp.sin(angles)
        return self.vocabulary.embed(tokens), rotation


def _size(
    *,
    layers: int,
    width: int,
    hidden: int,
    heads: int,
    kv_heads: int,
    vocabulary: int,
    context: int,
    **more: float,
) -> dict[str, float]:
    """Returns the contents of a config.json for a model of these sizes."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 1,
        **more,
    }


FAMILY = Family(
    name="llama",
    model=Llama,
    read_config=read_config,
    sizes={
        "smollm2-135m": _size(
            layers=30,
            width=576,
            hidden=1536,
            heads=9,
            kv_heads=3,
            vocabulary=49152,
            context=8192,
            rope_theta=100_000,
            tie_word_embeddings=True,
        ),
        "llama-7b": _size(
            layers=32,
            width=4096,
            hidden=11008,
            heads=32,
            kv_heads=32,
            vocabulary=32000,
            context=4096,
        ),
        "tiny": _size(
            layers=2, width=128, hidden=256, heads=2, kv_heads=1, vocabulary=300, context=1024
        ),
    },
    hub_names={"smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    prefix="model.",
    buffers=r".*\.rotary_emb\.inv_freq",
)
