"""GPT-2, with the tensor names of Hugging Face's checkpoints."""

import dataclasses

import jax
from flax import nnx
from jax import lax

import pallas_kernels as pk
from pallas_models.io.settings import MAX_LAYERS, Settings
from pallas_models.lm import layers
from pallas_models.lm.layers import GetTensor, KeysAndValues, Linear
from pallas_models.lm.weights import Family
from pallas_models.ops import Ops


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(layers.Sizes):
    @property
    def block_weights(self) -> int:
        return self.width * (4 * self.width + 2 * self.hidden)


def read_config(settings: Settings) -> Config:
    settings.one_of("model_type", "gpt2")
    settings.one_of("activation_function", "gelu_new", "gelu_pytorch_tanh")
    settings.one_of("scale_attn_weights", True)
    settings.one_of("scale_attn_by_inverse_layer_idx", False)
    settings.one_of("add_cross_attention", False)
    width, heads = settings.size("n_embd", 768), settings.size("n_head", 12)
    if width % heads:
        raise settings.error("n_head", heads, f"must divide n_embd={width}")
    vocabulary = settings.size("vocab_size", 50257)
    config = Config(
        layers=settings.size("n_layer", 12, MAX_LAYERS),
        width=width,
        hidden=settings.size("n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        vocabulary=vocabulary,
        context=settings.size("n_positions", 1024),
        epsilon=settings.number("layer_norm_epsilon", 1e-5),
        tied=settings.one_of("tie_word_embeddings", True, False),
        first_token=settings.token("bos_token_id", vocabulary),
    )
    settings.refuse_the_rest()
    return config


class LayerNorm(nnx.Module):
    def __init__(
        self, config: Config, get_tensor: GetTensor, name: str, last: bool = False
    ) -> None:
        self.scale = nnx.Param(layers.norm_scale(get_tensor, f"{name}.weight", config.width, last))
        self.bias = nnx.Param(get_tensor(f"{name}.bias", (config.width,), 0.1 * config.width**-0.5))
        self.epsilon = config.epsilon

    @property
    def arguments(self) -> pk.LayerNorm:
        return pk.LayerNorm(self.scale[...], self.bias[...], epsilon=self.epsilon)


class Block(nnx.Module):
    def __init__(self, config: Config, get_tensor: GetTensor, name: str) -> None:
        def linear(part: str, inputs: int, outputs: int) -> Linear:
            weight = get_tensor(f"{name}.{part}.weight", (inputs, outputs), inputs**-0.5)
            return Linear(weight, get_tensor(f"{name}.{part}.bias", (outputs,), 0.02))

        self.config = config
        self.attention_norm = LayerNorm(config, get_tensor, f"{name}.ln_1")
        self.qkv = linear("attn.c_attn", config.width, 3 * config.width)
        self.merge = linear("attn.c_proj", config.width, config.width)
        self.mlp_norm = LayerNorm(config, get_tensor, f"{name}.ln_2")
        self.up = linear("mlp.c_fc", config.width, config.hidden)
        self.down = linear("mlp.c_proj", config.hidden, config.width)

    def __call__(
        self, x: jax.Array, ops: Ops, cached: KeysAndValues | None, start: jax.Array | int
    ) -> tuple[jax.Array, KeysAndValues]:
        qkv, x = self.qkv.after_norm(x, self.attention_norm.arguments, ops)
        attended, cached = layers.attend(qkv, self.config, ops, cached, start)
        x = self.merge(attended, ops, residual=x)
        return layers.add_mlp(x, self.mlp_norm.arguments, self.up, self.down, ops, "gelu"), cached


class GPT2(layers.LanguageModel):
    def __init__(self, config: Config, get_tensor: GetTensor) -> None:
        self.vocabulary = layers.Vocabulary(config, get_tensor, "wte.weight")
        self.positions = nnx.Param(get_tensor("wpe.weight", (config.context, config.width), 1.0))
        self.blocks = nnx.List([Block(config, get_tensor, f"h.{i}") for i in range(config.layers)])
        self.norm = LayerNorm(config, get_tensor, "ln_f", last=True)

    def embed(self, tokens: jax.Array, start: jax.Array | int) -> tuple[jax.Array]:
        positions = lax.dynamic_slice_in_dim(self.positions[...], start, tokens.shape[1])
        return (self.vocabulary.embed(tokens) + positions,)


def _size(layers: int, heads: int, **more: int) -> dict[str, int]:
    return {"n_layer": layers, "n_head": heads, "n_embd": 64 * heads, "bos_token_id": 50256} | more


FAMILY = Family(
    name="gpt2",
    model=GPT2,
    read_config=read_config,
    sizes={
        "gpt2": _size(12, 12),
        "gpt2-medium": _size(24, 16),
        "gpt2-large": _size(36, 20),
        "gpt2-xl": _size(48, 25),
        "tiny": _size(2, 2, vocab_size=300, bos_token_id=0),
    },
    hub_names={
        name: f"openai-community/{name}"
        for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
    },
    prefix="transformer.",
    buffers=r".*\.attn\.(masked_)?bias",
)
