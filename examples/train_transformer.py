"""Trains a small Flax transformer on padded batches, with remat, over every visible device.

python examples/train_transformer.py           # on NVIDIA cards
python examples/train_transformer.py xla       # anywhere: XLA runs each op's reference
python examples/train_transformer.py flax      # plain Flax, to compare with
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import pallas_kernels as pk

VOCABULARY, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 128, 128, 2, 2, 8, 32
PAD = 0

# The whole difference between the two models.
type Arguments = Mapping[str, Mapping[str, Any]]
FLAX: Arguments = {"linear": {}, "attention": {}}
PALLAS: Arguments = {
    "linear": {"dot_general": pk.dot_general},
    "attention": {
        "attention_fn": pk.flax_attention,
        "qkv_dot_general": pk.dot_general,
        "out_dot_general": pk.dot_general,
    },
}


class Block(nnx.Module):
    def __init__(self, arguments: Arguments, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.first_norm, self.second_norm = (nnx.LayerNorm(WIDTH, **common) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, **common, **arguments["attention"]
        )
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, **common, **arguments["linear"])
        self.down = nnx.Linear(2 * WIDTH, WIDTH, **common, **arguments["linear"])

    @nnx.remat
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.first_norm(x), mask=mask, is_causal=True)
        return x + self.down(jax.nn.gelu(self.up(self.second_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, arguments: Arguments, rngs: nnx.Rngs) -> None:
        common: dict[str, Any] = {"dtype": jnp.bfloat16, "rngs": rngs}
        self.embed = nnx.Embed(VOCABULARY, WIDTH, **common)
        self.blocks = nnx.List([Block(arguments, rngs) for _ in range(LAYERS)])
        self.norm = nnx.LayerNorm(WIDTH, **common)
        self.head = nnx.Linear(WIDTH, VOCABULARY, **common, **arguments["linear"])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = self.embed(tokens), (tokens != PAD)[:, None, None, :]
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def loss(model: Transformer, tokens: jax.Array) -> jax.Array:
    logits, labels = model(tokens[:, :-1]).astype(jnp.float32), tokens[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(where=labels != PAD)


@nnx.jit
def step(model: Transformer, optimizer: nnx.Optimizer[Any], tokens: jax.Array) -> jax.Array:
    value, gradients = nnx.value_and_grad(loss)(model, tokens)
    optimizer.update(model, gradients)
    return value


def batch(rng: np.random.Generator) -> np.ndarray:
    """Sequences that count upwards, each padded after a random length."""
    starts, lengths = (rng.integers(2, top, (BATCH, 1)) for top in (VOCABULARY, LENGTH + 2))
    positions = np.arange(LENGTH + 1)
    tokens = (starts + positions) % (VOCABULARY - 1) + 1
    return np.where(positions < lengths, tokens, PAD).astype(np.int32)


def train(arguments: Arguments, steps: int) -> Iterator[float]:
    """Gives each step's loss. The batch is split over the devices, and the model is copied."""
    mesh, rng = jax.sharding.Mesh(jax.devices(), ("data",)), np.random.default_rng(0)
    with jax.set_mesh(mesh):
        model = Transformer(arguments, nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)
    for _ in range(steps):
        with jax.set_mesh(mesh):
            value = step(model, optimizer, jax.device_put(batch(rng), jax.P("data")))
        yield float(value)


if __name__ == "__main__":
    choice = sys.argv[1] if len(sys.argv) > 1 else None
    with pk.target(choice) if choice and choice != "flax" else contextlib.nullcontext():
        for number, value in enumerate(train(FLAX if choice == "flax" else PALLAS, 10), 1):
            print(f"step {number}: loss {value:.4f}")
