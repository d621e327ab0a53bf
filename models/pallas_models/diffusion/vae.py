"""The decoder of Stable Diffusion 1.x's autoencoder, which turns latents into pixels."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from pallas_models.diffusion.layers import Attention, Conv, GroupNorm, Linear, Resnet, Upsample
from pallas_models.diffusion.unet import LATENT_CHANNELS
from pallas_models.ops import Ops

EPSILON = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    block_out_channels: tuple[int, ...]
    layers_per_block: int
    norm_num_groups: int = 32
    scaling_factor: float = 0.18215

    def __post_init__(self) -> None:
        if any(channels % self.norm_num_groups for channels in self.block_out_channels):
            raise ValueError(f"block_out_channels must be multiples of {self.norm_num_groups}")


class PixelAttention(Attention):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__(width, width, heads=1, bias=True)
        self.group_norm = GroupNorm(width, groups, EPSILON)

    def residual(self, x: jax.Array, ops: Ops) -> jax.Array:
        tokens = self.group_norm(x).reshape(len(x), -1, x.shape[-1])
        return x + self(tokens, tokens, ops).reshape(x.shape)


class Decoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        widths, groups = config.block_out_channels[::-1], config.norm_num_groups

        def resnets(inputs: list[int], width: int) -> nnx.List[Resnet]:
            return nnx.List([Resnet(n, width, groups, EPSILON) for n in inputs])

        self.conv_in = Conv(LATENT_CHANNELS, widths[0])
        self.mid_block: nnx.Dict[Any] = nnx.Dict(
            resnets=resnets([widths[0]] * 2, widths[0]),
            attentions=nnx.List([PixelAttention(widths[0], groups)]),
        )
        self.up_blocks: nnx.List[Any] = nnx.List(
            nnx.Dict(
                resnets=resnets([widths[max(i - 1, 0)]] + [width] * config.layers_per_block, width),
                upsamplers=nnx.List([Upsample(width)] if i < len(widths) - 1 else []),
            )
            for i, width in enumerate(widths)
        )
        self.conv_norm_out = GroupNorm(widths[-1], groups, EPSILON)
        self.conv_out = Conv(widths[-1], 3)

    def __call__(self, x: jax.Array, ops: Ops) -> jax.Array:
        first, second = self.mid_block["resnets"]
        x = first(self.conv_in(x, ops), None, ops)
        x = second(self.mid_block["attentions"][0].residual(x, ops), None, ops)
        for level in self.up_blocks:
            for resnet in level["resnets"]:
                x = resnet(x, None, ops)
            for upsample in level["upsamplers"]:
                x = upsample(x, ops)
        return self.conv_out(jax.nn.silu(self.conv_norm_out(x)), ops)


class VAE(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.post_quant_conv = Linear(LATENT_CHANNELS, LATENT_CHANNELS, pointwise=True)
        self.decoder = Decoder(config)

    def __call__(self, latents: jax.Array, ops: Ops) -> jax.Array:
        """Returns red, green and blue values, from about -1 to 1."""
        return self.decoder(self.post_quant_conv(latents, ops), ops)
