"""Stable Diffusion 1.x's UNet, which predicts the noise in a latent image."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pallas_models.diffusion.layers import (
    Attention,
    Conv,
    GroupNorm,
    LayerNorm,
    Linear,
    Resnet,
    Upsample,
    block,
)
from pallas_models.ops import Ops

LATENT_CHANNELS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """The UNet's sizes. Every level except the deepest has attention."""

    sample_size: int
    block_out_channels: tuple[int, ...]
    layers_per_block: int
    cross_attention_dim: int
    attention_head_dim: int = 8  # The number of heads, despite diffusers' name for it.
    norm_num_groups: int = 32
    norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        divisor = math.lcm(2, self.attention_head_dim, self.norm_num_groups)
        if any(channels % divisor for channels in self.block_out_channels):
            raise ValueError(f"block_out_channels must be multiples of {divisor}")
        if self.sample_size % (shrink := 2 ** (len(self.block_out_channels) - 1)):
            raise ValueError(f"sample_size must be a multiple of {shrink}")

    @property
    def time_width(self) -> int:
        return 4 * self.block_out_channels[0]


class FeedForward(nnx.Module):
    def __init__(self, width: int) -> None:
        # The keys are diffusers' indices, where 1 is the dropout.
        self.net: nnx.Dict[Any] = nnx.Dict(
            {"0": nnx.Dict(proj=Linear(width, 8 * width)), "2": Linear(4 * width, width)}
        )

    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        value, gate = jnp.split(self.net["0"]["proj"](x, ops), 2, axis=-1)
        return self.net["2"](value * jax.nn.gelu(gate, approximate=False), ops)


class TransformerBlock(nnx.Module):
    def __init__(self, width: int, config: Config) -> None:
        heads = config.attention_head_dim
        self.norm1, self.norm2, self.norm3 = (LayerNorm(width) for _ in range(3))
        self.attn1 = Attention(width, width, heads, bias=False)
        self.attn2 = Attention(width, config.cross_attention_dim, heads, bias=False)
        self.ff = FeedForward(width)

    def __call__(self, x: jax.Array, text: jax.Array, ops: Ops) -> jax.Array:
        normed = self.norm1(x, ops)
        x += self.attn1(normed, normed, ops)
        x += self.attn2(self.norm2(x, ops), text, ops)
        return x + self.ff(self.norm3(x, ops), ops)


class Transformer(nnx.Module):
    """Treats each pixel as a token."""

    def __init__(self, width: int, config: Config) -> None:
        self.norm = GroupNorm(width, config.norm_num_groups, 1e-6)
        self.proj_in = Linear(width, width, pointwise=True)
        self.transformer_blocks = nnx.List([TransformerBlock(width, config)])
        self.proj_out = Linear(width, width, pointwise=True)

    @block
    def __call__(self, x: jax.Array, text: jax.Array, ops: Ops) -> jax.Array:
        tokens = self.proj_in(self.norm(x), ops).reshape(len(x), -1, x.shape[-1])
        tokens = self.transformer_blocks[0](tokens, text, ops)
        return x + self.proj_out(tokens, ops).reshape(x.shape)


class Level(nnx.Module):
    """One resolution of the UNet, with a Resnet for each of the widths in `inputs`.

    A Transformer follows each of the first `attentions` Resnets.
    """

    def __init__(
        self,
        config: Config,
        inputs: list[int],
        width: int,
        attentions: int,
        *,
        down: bool = False,
        up: bool = False,
    ) -> None:
        norm = config.norm_num_groups, config.norm_eps
        self.resnets = nnx.List([Resnet(n, width, *norm, config.time_width) for n in inputs])
        self.attentions = nnx.List([Transformer(width, config) for _ in range(attentions)])
        self.downsamplers = nnx.List([nnx.Dict(conv=Conv(width, width, stride=2))] if down else [])
        self.upsamplers = nnx.List([Upsample(width)] if up else [])

    def layer(
        self, index: int, x: jax.Array, time: jax.Array, text: jax.Array, ops: Ops
    ) -> jax.Array:
        x = self.resnets[index](x, time, ops)
        return self.attentions[index](x, text, ops) if index < len(self.attentions) else x


class UNet(nnx.Module):
    def __init__(self, config: Config) -> None:
        widths, layers = config.block_out_channels, config.layers_per_block
        self.time_embedding = nnx.Dict(
            linear_1=Linear(widths[0], config.time_width),
            linear_2=Linear(config.time_width, config.time_width),
        )
        self.conv_in = Conv(LATENT_CHANNELS, widths[0])
        self.down_blocks: nnx.List[Level] = nnx.List()
        self.up_blocks: nnx.List[Level] = nnx.List()
        skips = [widths[0]]
        for level, width in enumerate(widths):
            shallow = level < len(widths) - 1
            inputs = [skips[-1]] + [width] * (layers - 1)
            attentions = layers if shallow else 0
            self.down_blocks.append(Level(config, inputs, width, attentions, down=shallow))
            skips += [width] * (layers + shallow)
        self.mid_block = Level(config, [widths[-1]] * 2, widths[-1], 1)
        below = widths[-1]
        for level, width in reversed(list(enumerate(widths))):
            inputs = [n + skips.pop() for n in [below] + [width] * layers]
            attentions = len(inputs) if level < len(widths) - 1 else 0
            self.up_blocks.append(Level(config, inputs, width, attentions, up=level > 0))
            below = width
        self.conv_norm_out = GroupNorm(widths[0], config.norm_num_groups, config.norm_eps)
        self.conv_out = Conv(widths[0], LATENT_CHANNELS)

    def __call__(
        self, latents: jax.Array, timestep: jax.Array, text: jax.Array, ops: Ops
    ) -> jax.Array:
        """Predicts the noise in a batch of latents, which are all at the same timestep."""
        x = self.conv_in(latents, ops)
        time = self.time_embedding["linear_1"](
            _timestep_embedding(timestep, x.shape[-1]).astype(x.dtype), ops
        )
        time = self.time_embedding["linear_2"](jax.nn.silu(time), ops)
        skips = [x]
        for level in self.down_blocks:
            for index in range(len(level.resnets)):
                skips.append(x := level.layer(index, x, time, text, ops))
            for downsample in level.downsamplers:
                skips.append(x := downsample["conv"](x, ops))
        for index in range(2):
            x = self.mid_block.layer(index, x, time, text, ops)
        for level in self.up_blocks:
            for index in range(len(level.resnets)):
                x = level.layer(index, jnp.concatenate([x, skips.pop()], -1), time, text, ops)
            for upsample in level.upsamplers:
                x = upsample(x, ops)
        return self.conv_out(jax.nn.silu(self.conv_norm_out(x)), ops)


def _timestep_embedding(timestep: jax.Array, width: int) -> jax.Array:
    angles = timestep * jnp.exp(-math.log(10_000) * jnp.arange(width // 2) / (width // 2))
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)])
