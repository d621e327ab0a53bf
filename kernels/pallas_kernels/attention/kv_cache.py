"""`append_kv_cache`, which starts a decoding step: it applies RoPE and extends the cache.

The kernel gives each head of each new token a block. That block reads the head from the packed
projection, rotates it if it belongs to q or k, and writes it to q or to one of the two caches.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels import hardware, launch
from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import reference, registers
from pallas_kernels.dtypes import FLOATS
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID
from pallas_kernels.op import as_array, public
from pallas_kernels.sharding import Axes, Rule

HEAD_MULTIPLE = 16  # The kernel takes a head in two halves, each a multiple of 8 values.

type Results = tuple[jax.Array, jax.Array, jax.Array]  # q and the two caches.


class _Operands(NamedTuple):
    qkv: jax.Array
    k_cache: jax.Array
    v_cache: jax.Array
    start: jax.Array  # () or (B,).
    rotation: tuple[jax.Array, jax.Array] | None  # Each is (T, H / 2) or (B, T, H / 2).


def _sharding(rotation: Sequence[jax.Array] | None, **_: object) -> Rule:
    """Only sequences may be split over devices, since a part of the heads would be all q or v."""
    batch = ("batch",)
    operands: dict[str, Axes | list[Axes]] = {
        **dict.fromkeys(("qkv", "k_cache", "v_cache", "start"), batch),
        "rotation": [batch if x.ndim == 3 else () for x in rotation or ()],
    }
    return Rule(operands, batch)


@public(_sharding, ["qkv", "k_cache", "v_cache", "start"], sequences=["rotation"])
def append_kv_cache(
    qkv: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    start: ArrayLike,
    rotation: tuple[ArrayLike, ArrayLike] | None = None,
) -> Results:
    """Applies RoPE to new tokens' q and k, and writes their k and v into a cache, in one launch.

    The caches are written in place if they are donated to the enclosing `jit`, or carried by a
    loop. XLA computes the gradient, and any call whose H is not a multiple of 16.

    Args:
      qkv: (B, T, N + 2K, H) floats: the N heads of q, then the K heads of k, then those of v.
      k_cache: (B, S, K, H), in the type of `qkv`.
      v_cache: As `k_cache`.
      start: The first new position, as an integer or (B,) integers. It is clamped to between 0 and
        S - T.
      rotation: RoPE's cosines and sines at the new positions, each (T, H / 2) or (B, T, H / 2).
        Feature i of a head is paired with feature i + H / 2. With None, nothing is rotated.

    Returns:
      q as (B, T, N, H), and the two updated caches.
    """
    qkv, k_cache, v_cache = map(jnp.asarray, (qkv, k_cache, v_cache))
    _check_arrays(qkv, k_cache, v_cache)
    operands = _Operands(
        qkv, k_cache, v_cache, _checked_start(start, k_cache), _checked_rotation(rotation, qkv)
    )
    operands = launch.varying_alike(operands)
    if hardware.on_xla() or qkv.shape[3] % HEAD_MULTIPLE or not qkv.size:
        return _by_xla(operands)
    return _append(hardware.current_card(), operands)


# These functions check the arguments.


def _check_arrays(qkv: jax.Array, k_cache: jax.Array, v_cache: jax.Array) -> None:
    if not (qkv.dtype.name in FLOATS and qkv.dtype == k_cache.dtype == v_cache.dtype):
        raise TypeError(
            f"append_kv_cache takes qkv and both caches in one of {', '.join(FLOATS)}, "
            f"not in {qkv.dtype}, {k_cache.dtype} and {v_cache.dtype}"
        )
    shapes = f"qkv is {qkv.shape}, k_cache is {k_cache.shape} and v_cache is {v_cache.shape}"
    if not (
        qkv.ndim == k_cache.ndim == 4
        and k_cache.shape == v_cache.shape
        and (len(qkv), qkv.shape[3]) == (len(k_cache), k_cache.shape[3])
        and 0 < 2 * k_cache.shape[2] < qkv.shape[2]
    ):
        raise ValueError(
            f"append_kv_cache takes qkv as (B, T, N + 2K, H) and caches as (B, S, K, H): {shapes}"
        )
    if qkv.shape[1] > k_cache.shape[1]:
        raise ValueError(f"the cache has fewer positions than there are new tokens: {shapes}")


def _checked_start(given: ArrayLike, cache: jax.Array) -> jax.Array:
    start, (batch, positions, *_) = as_array(given), cache.shape
    if not jnp.issubdtype(start.dtype, jnp.integer):
        raise TypeError(f"start must hold integers, not {start.dtype}")
    if start.shape not in ((), (batch,)):
        raise ValueError(f"start must be a scalar or have shape ({batch},), not {start.shape}")
    if jnp.iinfo(start.dtype).max > jnp.iinfo(jnp.int32).max:  # Narrowing must not wrap it.
        start = start.clip(0, positions)
    return start.astype(jnp.int32)


def _checked_rotation(given: object, qkv: jax.Array) -> tuple[jax.Array, jax.Array] | None:
    if given is None:
        return None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError("rotation must be a pair: the cosines and the sines")
    (cos, sin), (batch, tokens, _, head_size) = map(jnp.asarray, given), qkv.shape
    if head_size % 2:
        raise ValueError(f"RoPE needs an even head size, not {head_size}")
    if not {cos.dtype.name, sin.dtype.name} <= set(FLOATS):
        raise TypeError(
            f"rotation must be in {', '.join(FLOATS)}, not in {cos.dtype} and {sin.dtype}"
        )
    shared = tokens, head_size // 2
    if cos.shape != sin.shape or cos.shape not in (shared, (batch, *shared)):
        raise ValueError(
            f"the cosines and the sines must both be {shared} or both be {(batch, *shared)}, "
            f"not {cos.shape} and {sin.shape}"
        )
    return cos, sin


# The rules for `grad` and `vmap`.


def _by_xla(operands: _Operands) -> Results:
    return reference.append_kv_cache(*operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _append(card: Card, operands: _Operands) -> Results:
    return _batchable(card, operands)


_append.defvjp(
    lambda card, operands: (_append(card, operands), operands),
    lambda card, operands, grads: jax.vjp(_by_xla, operands)[1](grads),
)


def _batchable(card: Card, operands: _Operands) -> Results:
    """Runs the kernel. Under `vmap`, the mapped axis joins the batch."""
    (batch, tokens), head_size = operands.qkv.shape[:2], operands.qkv.shape[3]
    run = jax.custom_batching.custom_vmap(lambda operands: _launch(card, operands))

    @run.def_vmap
    def _(items: int, mapped: list[Any], operands: _Operands) -> tuple[Results, Any]:
        def joined(x: jax.Array, is_mapped: bool, shape: Sequence[int]) -> jax.Array:
            """Gives x the shape (items × batch, *shape). It may lack either of those two axes."""
            if is_mapped and x.ndim == 1 + len(shape):
                x = x[:, None]
            return jnp.broadcast_to(x, (items, batch, *shape)).reshape(items * batch, *shape)

        (is_mapped,) = mapped
        qkv, k_cache, v_cache = (
            joined(x, x_is_mapped, x.shape[-3:])
            for x, x_is_mapped in zip(operands[:3], is_mapped[:3], strict=True)
        )
        start = joined(operands.start, is_mapped.start, ())
        join_angles = functools.partial(joined, shape=(tokens, head_size // 2))
        rotation = jax.tree.map(join_angles, operands.rotation, is_mapped.rotation)
        merged = _Operands(qkv, k_cache, v_cache, start, rotation)
        results = _batchable(card, merged) if items else _by_xla(merged)
        results = jax.tree.map(lambda x: x.reshape(items, batch, *x.shape[1:]), results)
        return results, (True, True, True)

    return run(operands)


# The kernel.


@functools.partial(jax.jit, static_argnums=0)
def _launch(card: Card, operands: _Operands) -> Results:
    batch, tokens, packed_heads, head_size = operands.qkv.shape
    heads = packed_heads - 2 * operands.k_cache.shape[2]
    k_cache, v_cache = jax.new_ref(operands.k_cache), jax.new_ref(operands.v_cache)
    q = launch.launch(
        _kernel,
        operands.qkv,
        operands.start.reshape(-1),
        jax.tree.map(lambda x: x.reshape(-1, head_size // 2), operands.rotation),
        k_cache,
        v_cache,
        card=card,
        name="pallas_cache_append",
        out_type=jax.ShapeDtypeStruct((batch, tokens, heads, head_size), operands.qkv.dtype),
        clusters=batch * tokens * packed_heads,
    )
    return q, jax.freeze(k_cache), jax.freeze(v_cache)


def _kernel(
    qkv: Ref, start: Ref, rotation: tuple[Ref, Ref] | None, k_cache: Ref, v_cache: Ref, q: Ref
) -> None:
    """Moves one head. `start` and the rows of `rotation` may be shared by all the sequences."""
    _, tokens, packed_heads, head_size = qkv.shape
    heads, kv_heads = q.shape[2], k_cache.shape[2]
    row, head = divide(lax.axis_index(GRID), packed_heads)
    batch, token = divide(row, tokens)
    half_slices = [pl.ds(0, head_size // 2), pl.ds(head_size // 2, head_size // 2)]

    def load(gmem: Ref) -> jax.Array:
        # This layout takes any multiple of 8 values.
        return plgpu.load(gmem, layout=registers.PER_COLUMN, optimized=False).astype(jnp.float32)

    def store(gmem: Ref, position: jax.Array, head: jax.Array, halves: Sequence[jax.Array]) -> None:
        for columns, half in zip(half_slices, halves, strict=True):
            target = gmem.at[batch, position, head, columns]
            mosaic.store_with_conflicts(target, half.astype(gmem.dtype))

    halves = rotated = [load(qkv.at[batch, token, head, columns]) for columns in half_slices]
    if rotation:
        first, second = halves
        cos, sin = (load(gmem.at[token if gmem.shape[0] == tokens else row]) for gmem in rotation)
        rotated = [first * cos - second * sin, second * cos + first * sin]
    own_start = start[0 if start.shape[0] == 1 else batch]
    position = jnp.clip(own_start, 0, k_cache.shape[1] - tokens) + token
    k_head, v_head = head - heads, head - heads - kv_heads
    pl.when(k_head < 0)(lambda: store(q, token, head, rotated))
    pl.when((k_head >= 0) & (v_head < 0))(lambda: store(k_cache, position, k_head, rotated))
    pl.when(v_head >= 0)(lambda: store(v_cache, position, v_head, halves))
