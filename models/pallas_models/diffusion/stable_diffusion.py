"""Stable Diffusion 1.x from text to image: DDIM, with classifier-free guidance."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_models.diffusion import clip, unet, vae
from pallas_models.diffusion.layers import bind, shapes
from pallas_models.ops import Ops

GUIDANCE = 7.5
PARTS: dict[str, Any] = {"text_encoder": clip.TextEncoder, "unet": unet.UNet, "vae": vae.VAE}

type Weights = Mapping[str, Mapping[str, jax.Array]]  # By part, and then by parameter name.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    beta_start: float
    beta_end: float
    num_train_timesteps: int = 1000
    set_alpha_to_one: bool = True

    def __post_init__(self) -> None:
        if not self.beta_start <= self.beta_end < 1:
            raise ValueError("beta_end must lie between beta_start and 1")

    def steps(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each step's timestep, and the signal's share of the variance before and after."""
        roots = np.linspace(self.beta_start**0.5, self.beta_end**0.5, self.num_train_timesteps)
        signal = np.cumprod(1 - roots**2).astype(np.float32)
        timesteps = 1 + np.arange(count, dtype=np.int32)[::-1] * (len(signal) // count)
        last = np.float32(1) if self.set_alpha_to_one else signal[0]
        return timesteps, signal[timesteps], np.append(signal[timesteps[1:]], last)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The configs of a model's parts, named after their folders. The methods take the weights."""

    text_encoder: clip.Config
    unet: unet.Config
    vae: vae.Config
    scheduler: Schedule

    @functools.cached_property
    def _models(self) -> dict[str, Any]:
        return {part: model(getattr(self, part)) for part, model in PARTS.items()}

    @functools.cached_property
    def shapes(self) -> dict[str, dict[str, jax.ShapeDtypeStruct]]:
        return {part: shapes(model) for part, model in self._models.items()}

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return 1, self.unet.sample_size, self.unet.sample_size, unet.LATENT_CHANNELS

    @property
    def image_size(self) -> int:
        return self.unet.sample_size * 2 ** (len(self.vae.block_out_channels) - 1)

    def encode(self, ops: Ops, weights: Weights, ids: jax.Array) -> jax.Array:
        return bind(self._models["text_encoder"], weights["text_encoder"])(ids, ops)

    def predict_noise(
        self, ops: Ops, weights: Weights, latents: jax.Array, timestep: jax.Array, text: jax.Array
    ) -> jax.Array:
        """Runs the UNet once, to predict the noise in one latent image under each text."""
        batch = latents.astype(text.dtype).repeat(len(text), axis=0)
        return bind(self._models["unet"], weights["unet"])(batch, timestep, text, ops)

    def decode(self, ops: Ops, weights: Weights, latents: jax.Array) -> jax.Array:
        """Returns an image of shape (height, width, 3), with values from 0 to 1."""
        dtype = weights["vae"]["post_quant_conv.bias"].dtype
        scaled = (latents / self.vae.scaling_factor).astype(dtype)
        pixels = bind(self._models["vae"], weights["vae"])(scaled, ops)[0]
        return jnp.clip(pixels.astype(jnp.float32) / 2 + 0.5, 0, 1)

    def generate(
        self, ops: Ops, steps: int, weights: Weights, latents: jax.Array, ids: jax.Array
    ) -> jax.Array:
        """Draws an image from `latents`, which are float32 noise.

        `ids` has one row for the empty text and one for the prompt.
        """
        text = self.encode(ops, weights, ids)

        def step(latents: jax.Array, at: Any) -> tuple[jax.Array, None]:
            timestep, before, after = at
            noise = self.predict_noise(ops, weights, latents, timestep, text)
            return ddim_step(latents, noise, before, after), None

        latents, _ = lax.scan(step, latents, self.scheduler.steps(steps))
        return self.decode(ops, weights, latents)


def ddim_step(
    latents: jax.Array, predictions: jax.Array, before: jax.Array, after: jax.Array
) -> jax.Array:
    """Takes one guided step. `before` and `after` are as `Schedule.steps` gives them."""
    unprompted, prompted = predictions.astype(latents.dtype)
    noise = unprompted + GUIDANCE * (prompted - unprompted)
    clean = (latents - jnp.sqrt(1 - before) * noise) / jnp.sqrt(before)
    return jnp.sqrt(after) * clean + jnp.sqrt(1 - after) * noise


SD_1_4 = Pipeline(
    clip.Config(
        vocab_size=49408,
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
    ),
    unet.Config(
        sample_size=64,
        block_out_channels=(320, 640, 1280, 1280),
        layers_per_block=2,
        cross_attention_dim=768,
    ),
    vae.Config(block_out_channels=(128, 256, 512, 512), layers_per_block=2),
    Schedule(beta_start=0.00085, beta_end=0.012, set_alpha_to_one=False),
)
# This has every kind of layer, at a size that a CPU can time.
TINY = Pipeline(
    clip.Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=1,
    ),
    unet.Config(
        sample_size=16,
        block_out_channels=(64, 64),
        layers_per_block=1,
        cross_attention_dim=64,
        attention_head_dim=2,
    ),
    vae.Config(block_out_channels=(64, 64), layers_per_block=1),
    SD_1_4.scheduler,
)
# This has few enough launches to be checked without a card.
ONE_LEVEL = dataclasses.replace(
    TINY, unet=dataclasses.replace(TINY.unet, sample_size=8, block_out_channels=(64,))
)
