"""Decoding with a cache of keys and values. Every token after the first runs the same code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_models.lm.layers import KeysAndValues, LanguageModel
from pallas_models.ops import Ops

CACHE_MULTIPLE = 128

type Carry = tuple[jax.Array, list[KeysAndValues]]  # The last token, and each layer's cache.


def prefill(
    model: LanguageModel, tokens: jax.Array, ops: Ops
) -> tuple[jax.Array, list[KeysAndValues]]:
    """Returns the (batch, vocabulary) logits of the next token, and each layer's cache."""
    hidden, cache = model(tokens, ops)
    return model.vocabulary.logits(hidden[:, -1], ops), cache


def generate(
    model: LanguageModel,
    prompt: jax.Array,
    ops: Ops,
    count: int,
    temperature: float = 0.0,
    seed: int = 0,
    scan: Callable[..., Any] = lax.scan,
) -> tuple[jax.Array, jax.Array]:
    """Returns `count` new tokens as (count, batch), and the logits that each was chosen from."""

    def choose(logits: jax.Array, position: jax.Array | int) -> jax.Array:
        if not temperature:
            return logits.argmax(axis=-1)
        key = jax.random.fold_in(jax.random.key(seed % 2**31), position)
        # With the maximum at 0, even the lowest temperature cannot overflow.
        shifted = logits - logits.max(axis=-1, keepdims=True)
        return jax.random.categorical(key, shifted / max(temperature, 1e-30))

    def step(carry: Carry, position: jax.Array) -> tuple[Carry, tuple[jax.Array, jax.Array]]:
        token, cache = carry
        hidden, cache = model(token[:, None], ops, cache, position)
        # Otherwise JAX 0.11 runs the head a second time, to write straight into the stacked logits.
        logits = lax.optimization_barrier(model.vocabulary.logits(hidden[:, 0], ops))
        token = choose(logits, position + 1)
        return (token, cache), (token, logits)

    length = prompt.shape[1]
    logits, cache = prefill(model, prompt, ops)
    token = choose(logits, length)
    if count == 1:
        return token[None], logits[None]
    room = count - 1 + -(length + count - 1) % CACHE_MULTIPLE
    cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, room), (0, 0), (0, 0)]), cache)
    _, (tokens, later) = scan(step, (token, cache), length + jnp.arange(count - 1))
    return jnp.concatenate([token[None], tokens]), jnp.concatenate([logits[None], later])


def python_scan(step: Callable[..., Any], carry: Any, inputs: jax.Array) -> Any:
    """Does what `lax.scan` does, in a Python loop that compiles nothing."""
    outputs = []
    for one in inputs:
        carry, output = step(carry, one)
        outputs.append(output)
    return carry, jax.tree.map(lambda *xs: jnp.stack(xs), *outputs)
