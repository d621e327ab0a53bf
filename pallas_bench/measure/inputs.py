"""Seeded inputs on the device, and the copies that keep a cache cold."""

import copy
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.case import CacheState, Case, tree_bytes

# Larger arrays repeat this many draws. It is prime, so that no two rows or tiles line up.
DRAWS = 1_048_573
SPREADS = {"int8": 32, "int4": 3}  # The standard deviations of integers.
MAX_SETS = 256
MAX_SET_BYTES = 2**31


def seed_for(base: int, *names: str) -> int:
    return zlib.crc32("\0".join([str(base), *names]).encode())


def make(case: Case, seed: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(seed)

    def filled(x: Any) -> Any:
        return normal(rng, x) if isinstance(x, jax.ShapeDtypeStruct) else jax.device_put(x)

    return jax.tree.map(filled, tuple(case.make_inputs(seed) if case.make_inputs else case.inputs))


def spoil_free_memory(outputs: Any) -> None:
    """Fills and frees buffers of these shapes, so that no recycled one holds a right answer."""
    numeric = [x for x in jax.tree.leaves(outputs) if jnp.issubdtype(x.dtype, jnp.number)]
    fills = (np.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 7 for x in numeric)
    jax.block_until_ready([jnp.full(x.shape, next(fills), x.dtype) for x in numeric])


def normal(rng: np.random.Generator, spec: jax.ShapeDtypeStruct) -> jax.Array:
    size = math.prod(spec.shape)
    draws = rng.standard_normal(min(size, DRAWS), np.float32)
    if spread := SPREADS.get(spec.dtype.name):
        limits = jnp.iinfo(spec.dtype)
        draws = np.clip(np.rint(draws * spread), limits.min, limits.max)
    elif not jnp.issubdtype(spec.dtype, jnp.floating):
        raise TypeError(f"an input of type {spec.dtype} needs the Case's make_inputs")
    return jax.device_put(np.resize(draws.astype(spec.dtype), spec.shape))


def duplicate(tree: Any) -> Any:
    """Returns the same values in new buffers."""

    def leaf(x: Any) -> Any:
        return jax.device_put(x, may_alias=False) if isinstance(x, jax.Array) else copy.deepcopy(x)

    return jax.tree.map(leaf, tree)


def sets_for_a_cold_cache(set_bytes: int, cache_bytes: int | None) -> int | None:
    """Returns how many sets of arguments total three times the cache, unless that is too many."""
    if not (cache_bytes and set_bytes):
        return None
    count = math.ceil(3 * cache_bytes / set_bytes)
    return count if count <= MAX_SETS and (count - 1) * set_bytes <= MAX_SET_BYTES else None


def rotation(
    args: Sequence[Any], cache_bytes: int | None
) -> tuple[list[Sequence[Any]], CacheState]:
    """Returns sets of arguments to call with in turn, and the state that they keep the cache in.

    If a cold cache would take too many sets, there is only one, and the cache is warm.
    """
    if not (count := sets_for_a_cold_cache(tree_bytes(args), cache_bytes)):
        return [args], "warm"
    return [args, *(duplicate(args) for _ in range(count - 1))], "cold"
