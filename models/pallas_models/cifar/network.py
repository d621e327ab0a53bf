"""A network for CIFAR-10 speed runs, after airbench and hlb-CIFAR10."""

import dataclasses
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

# NHWC by HWIO, with stride 1 and SAME padding.
type Convolution = Callable[[jax.Array, jax.Array], jax.Array]

CLASSES = 10
PATCH_VALUES = 2 * 2 * 3
WHITENED = 2 * PATCH_VALUES  # Each direction with both signs, since GELU drops one.
WHITENING_IMAGES = 5000
WHITENING_FLOOR = 5e-4  # Added to each variance, so that noise is not raised to the signal's level.
HEAD_SCALE = 1 / 16


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How to convolve, and the activations' type. The parameters are always float32."""

    convolve: Convolution
    dtype: str = "float32"


@dataclasses.dataclass(frozen=True)
class Layer:
    """A 3×3 convolution over square images."""

    side: int
    in_channels: int
    out_channels: int

    @property
    def flops(self) -> int:
        return 2 * self.side**2 * 9 * self.in_channels * self.out_channels


@dataclasses.dataclass(frozen=True)
class Config:
    """The network's size: the channels of each group, and the images' height and width."""

    widths: tuple[int, ...] = (64, 256, 256)
    side: int = 32

    @property
    def layers(self) -> list[Layer]:
        layers, side = [], self.side - 1
        for before, width in itertools.pairwise((WHITENED, *self.widths)):
            layers += [Layer(side, before, width), Layer(side // 2, width, width)]
            side //= 2
        return layers

    @property
    def forward_flops(self) -> int:
        """The FLOPs of one image's 3×3 convolutions, if they are computed directly."""
        return sum(layer.flops for layer in self.layers)

    @property
    def training_flops(self) -> int:
        """The FLOPs of training on one image. The first convolution needs no input gradient."""
        return 3 * self.forward_flops - self.layers[0].flops


class Frozen(nnx.Variable):
    """A value that is fitted to the data once, and never trained."""


class Block(nnx.Module):
    def __init__(self, layer: Layer, pools: bool, rngs: nnx.Rngs) -> None:
        self.pools = pools
        self.filters = nnx.Param(_identity_init(rngs.params(), layer))
        self.norm = nnx.BatchNorm(layer.out_channels, momentum=0.6, use_scale=False, rngs=rngs)

    def __call__(self, x: jax.Array, convolve: Convolution, training: bool) -> jax.Array:
        x = convolve(x, self.filters[...].astype(x.dtype))
        x = _max_pool(x) if self.pools else x
        return jax.nn.gelu(self.norm(x, use_running_average=not training).astype(x.dtype))


class Network(nnx.Module):
    """A whitening fitted to `images`, groups of two convolutions, and a linear head."""

    def __init__(self, config: Config, images: jax.Array, rngs: nnx.Rngs) -> None:
        pixels = images[:WHITENING_IMAGES].astype(jnp.float32)
        self.mean = Frozen(pixels.mean(axis=(0, 1, 2)))
        self.spread = Frozen(jnp.maximum(pixels.std(axis=(0, 1, 2)), 1))
        self.whitening = Frozen(_fit_whitening(self._patches(pixels)))
        self.blocks = nnx.List(
            Block(layer, index % 2 == 0, rngs) for index, layer in enumerate(config.layers)
        )
        self.head = nnx.Param(HEAD_SCALE * rngs.params.normal((config.widths[-1], CLASSES)))

    def __call__(self, images: jax.Array, arithmetic: Arithmetic, training: bool) -> jax.Array:
        """Maps (batch, side, side, 3) values from 0 to 255 to float32 logits."""
        whitening = self.whitening[...].astype(arithmetic.dtype)
        x = jax.nn.gelu(self._patches(images).astype(arithmetic.dtype) @ whitening)
        for block in self.blocks:
            x = block(x, arithmetic.convolve, training)
        return HEAD_SCALE * (x.max(axis=(1, 2)).astype(jnp.float32) @ self.head[...])

    def _patches(self, images: jax.Array) -> jax.Array:
        """Returns each 2×2 patch's normalised values, so that a 2×2 convolution is one matmul."""
        x = (images - self.mean[...]) / self.spread[...]
        return jnp.concatenate([x[:, :-1, :-1], x[:, :-1, 1:], x[:, 1:, :-1], x[:, 1:, 1:]], -1)


def _fit_whitening(patches: jax.Array) -> jax.Array:
    rows = patches.reshape(-1, PATCH_VALUES)
    covariance = jnp.matmul(rows.T, rows, precision=lax.Precision.HIGHEST) / len(rows)
    variances, directions = jnp.linalg.eigh(covariance)
    scaled = directions * lax.rsqrt(variances + WHITENING_FLOOR)
    return jnp.concatenate([scaled, -scaled], axis=1)


def _identity_init(key: jax.Array, layer: Layer) -> jax.Array:
    """Initialises filters so that the first ones copy their inputs, which speeds up training."""
    shape = (3, 3, layer.in_channels, layer.out_channels)
    identity = jnp.zeros(shape).at[1, 1].set(jnp.eye(*shape[2:]))
    if layer.out_channels <= layer.in_channels:
        return identity
    bound = 1 / math.sqrt(9 * layer.in_channels)
    random = jax.random.uniform(key, shape, minval=-bound, maxval=bound)
    return jnp.where(jnp.arange(layer.out_channels) < layer.in_channels, identity, random)


def _max_pool(x: jax.Array) -> jax.Array:
    batch, side = len(x), x.shape[1] // 2
    return x[:, : 2 * side, : 2 * side].reshape(batch, side, 2, side, 2, -1).max(axis=(2, 4))
