"""Starts a decoding step in one launch: rotates new queries and keys, and extends the cache."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import GRID, Ref, compat, divide, launch
from pallas_kernels.hardware import targets
from pallas_kernels.hardware.cards import Card

type Pair = tuple[jax.Array, jax.Array]

LAYOUT = plgpu.Layout.WGMMA.reduce(0)  # It takes any multiple of 8 values.
HEAD_MULTIPLE = 16  # RoPE takes a head in halves.


def append(
    qkv: jax.Array, cache: Pair, start: jax.Array | int, rotation: Pair | None = None
) -> tuple[jax.Array, Pair]:
    """Returns q, and the cache with the new keys and values written in place.

    Args:
      qkv: (B, T, N + 2K, H), the heads of q, k and v. H is a multiple of 16.
      cache: Keys and values, each (B, S, K, H).
      start: The first new position. It is clamped as in `lax.dynamic_update_slice`.
      rotation: RoPE's cosines and sines, each with T × H / 2 values. They turn q and k, pairing
        each feature of a head's first half with the one half a head later.
    """
    rotation = jax.tree.map(lambda x: x.reshape(qkv.shape[1], -1), rotation)
    return _append(targets.current(), qkv, cache, jnp.asarray(start, jnp.int32)[None], rotation)


@functools.partial(jax.jit, static_argnums=0)
def _append(
    card: Card, qkv: jax.Array, cache: Pair, start: jax.Array, rotation: Pair | None
) -> tuple[jax.Array, Pair]:
    batch, tokens, every, size = qkv.shape
    q_type = jax.ShapeDtypeStruct((batch, tokens, every - 2 * cache[0].shape[2], size), qkv.dtype)
    refs = [jax.new_ref(x) for x in cache]
    q = launch.launch(
        _one_head,
        qkv,
        start,
        rotation,
        *refs,
        card=card,
        name="pallas_cache_append",
        out_type=q_type,
        clusters=batch * tokens * every,
    )
    return q, (jax.freeze(refs[0]), jax.freeze(refs[1]))


def _one_head(qkv: Ref, start: Ref, rotation: Pair | None, keys: Ref, values: Ref, q: Ref) -> None:
    (_, tokens, every, size), heads, kv_heads = qkv.shape, q.shape[2], keys.shape[2]
    row, head = divide(lax.axis_index(GRID), every)
    batch, token = divide(row, tokens)
    halves = [pl.ds(0, size // 2), pl.ds(size // 2, size // 2)]

    def load(ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=LAYOUT, optimized=False).astype(jnp.float32)

    def store(ref: Ref, *index: jax.Array, parts: list[jax.Array]) -> None:
        for half, part in zip(halves, parts, strict=True):
            compat.store_with_conflicts(ref.at[batch, *index, half], part.astype(ref.dtype))

    plain = turned = [load(qkv.at[batch, token, head, half]) for half in halves]
    if rotation:
        (first, second), (cos, sin) = plain, (load(ref.at[token]) for ref in rotation)
        turned = [first * cos - second * sin, second * cos + first * sin]
    position = jnp.clip(start[0], 0, keys.shape[1] - tokens) + token
    key_head, value_head = head - heads, head - heads - kv_heads
    pl.when(key_head < 0)(lambda: store(q, token, head, parts=turned))
    pl.when((key_head >= 0) & (value_head < 0))(
        lambda: store(keys, position, key_head, parts=turned)
    )
    pl.when(value_head >= 0)(lambda: store(values, position, value_head, parts=plain))
