"""Llama 1 to 3, with the tensor names of Hugging Face's checkpoints."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as pk
from pallas_models.io.settings import MAX_LAYERS, Settings
from pallas_models.lm import layers
from pallas_models.lm.layers import GetTensor, KeysAndValues, Linear
from pallas_models.lm.weights import Family
from pallas_models.ops import Ops

type Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, each (positions, head / 2).


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's scaling of RoPE, which divides the low frequencies by `factor`.

    A frequency is low if it makes fewer than `low` turns over the original `context`, and it stays
    as it is above `high` turns. Between the two, the scale is interpolated.
    """

    factor: float
    low: float
    high: float
    context: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(layers.Sizes):
    theta: float
    rope_scaling: RopeScaling | None

    @property
    def block_weights(self) -> int:
        return self.width * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.hidden)


def read_config(settings: Settings) -> Config:
    settings.one_of("model_type", "llama")
    settings.one_of("hidden_act", "silu")
    for name in ("attention_bias", "mlp_bias", "rope_interleaved"):
        settings.one_of(name, False)
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    kv_heads = settings.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise settings.error("num_key_value_heads", kv_heads, f"must divide the {heads} heads")
    if (head_size := settings.size("head_dim", width // heads)) % 2:
        raise settings.error("head_dim", head_size, "must be even")
    vocabulary = settings.size("vocab_size")
    theta, rope_scaling = _read_rope(settings)
    config = Config(
        layers=settings.size("num_hidden_layers", maximum=MAX_LAYERS),
        width=width,
        hidden=settings.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        context=settings.size("max_position_embeddings", 2048),
        epsilon=settings.number("rms_norm_eps", 1e-6),
        tied=settings.one_of("tie_word_embeddings", False, True),
        first_token=settings.token("bos_token_id", vocabulary),
        theta=theta,
        rope_scaling=rope_scaling,
    )
    settings.refuse_the_rest()
    return config


def _read_rope(settings: Settings) -> tuple[float, RopeScaling | None]:
    """Reads RoPE's settings, from where transformers 4 or transformers 5 stores them."""
    theta, rope_scaling = settings.number("rope_theta", 10_000), None
    settings.one_of("partial_rotary_factor", 1)
    for rope in map(settings.section, ("rope_scaling", "rope_parameters")):
        theta = rope.number("rope_theta", theta)
        rope.one_of("partial_rotary_factor", 1)
        if "llama3" in [rope.one_of(key, "default", "llama3") for key in ("rope_type", "type")]:
            rope_scaling = RopeScaling(
                factor=rope.number("factor"),
                low=rope.number("low_freq_factor"),
                high=rope.number("high_freq_factor"),
                context=rope.size("original_max_position_embeddings"),
            )
            if rope_scaling.high <= rope_scaling.low:
                raise rope.error(
                    "high_freq_factor", rope_scaling.high, "must exceed low_freq_factor"
                )
        rope.refuse_the_rest()
    return theta, rope_scaling


def frequencies(config: Config) -> np.ndarray:
    """Returns RoPE's angle per position, in radians, for each pair of a head's features."""
    plain = config.theta ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if not (rope_scaling := config.rope_scaling):
        return plain
    turns = plain * rope_scaling.context / (2 * math.pi)
    return plain * np.interp(
        turns, [rope_scaling.low, rope_scaling.high], [1 / rope_scaling.factor, 1]
    )


class RMSNorm(nnx.Module):
    def __init__(
        self, config: Config, get_tensor: GetTensor, name: str, last: bool = False
    ) -> None:
        self.scale = nnx.Param(layers.norm_scale(get_tensor, f"{name}.weight", config.width, last))
        self.epsilon = config.epsilon

    @property
    def arguments(self) -> pk.RMSNorm:
        return pk.RMSNorm(self.scale[...], epsilon=self.epsilon)


class Block(nnx.Module):
    def __init__(self, config: Config, get_tensor: GetTensor, name: str) -> None:
        def linear(part: str, inputs: int, **outputs: int) -> Linear:
            """Joins the projections of one input, so that a token pays for only one launch."""
            matrices = [
                get_tensor(f"{name}.{part}.{which}_proj.weight", (size, inputs), inputs**-0.5)
                for which, size in outputs.items()
            ]
            return Linear(jnp.concatenate(matrices), transposed=True)

        queries, keys = (count * config.head_size for count in (config.heads, config.kv_heads))
        self.config = config
        self.attention_norm = RMSNorm(config, get_tensor, f"{name}.input_layernorm")
        self.qkv = linear("self_attn", config.width, q=queries, k=keys, v=keys)
        self.merge = linear("self_attn", queries, o=config.width)
        self.mlp_norm = RMSNorm(config, get_tensor, f"{name}.post_attention_layernorm")
        self.gate_and_up = linear("mlp", config.width, gate=config.hidden, up=config.hidden)
        self.down = linear("mlp", config.hidden, down=config.width)

    def __call__(
        self,
        x: jax.Array,
        ops: Ops,
        rotation: Rotation,
        cached: KeysAndValues | None,
        start: jax.Array | int,
    ) -> tuple[jax.Array, KeysAndValues]:
        qkv, x = self.qkv.after_norm(x, self.attention_norm.arguments, ops)
        attended, cached = layers.attend(qkv, self.config, ops, cached, start, rotation)
        x, norm = self.merge(attended, ops, residual=x), self.mlp_norm.arguments
        return layers.add_mlp(x, norm, self.gate_and_up, self.down, ops, "silu", gated=True), cached


class Llama(layers.LanguageModel):
    def __init__(self, config: Config, get_tensor: GetTensor) -> None:
        self.config = config
        self.vocabulary = layers.Vocabulary(config, get_tensor, "embed_tokens.weight")
        self.blocks = nnx.List(
            [Block(config, get_tensor, f"layers.{i}") for i in range(config.layers)]
        )
        self.norm = RMSNorm(config, get_tensor, "norm", last=True)

    def embed(self, tokens: jax.Array, start: jax.Array | int) -> tuple[jax.Array, Rotation]:
        positions = start + jnp.arange(tokens.shape[1])
        angles = positions[:, None] * frequencies(self.config).astype(np.float32)
        return self.vocabulary.embed(tokens), (jnp.cos(angles), jnp.sin(angles))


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
