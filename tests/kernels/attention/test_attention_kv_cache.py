"""RoPE with the cache write, and attention on packed heads."""

import re

import jax
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import CARDS, H100
from support import assert_close, normal, wide

SLOW = pytest.mark.slow


def expected(qkv, k_cache, v_cache, start, angles):
    """Three heads of q and one each of k and v, for two tokens, with RoPE as a complex product."""
    first, second = np.split(wide(qkv), 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angles)[..., None, :]
    turned = np.concatenate([turned.real, turned.imag], axis=-1)
    k_cache, v_cache = wide(k_cache), wide(v_cache)
    for row, at in enumerate(np.broadcast_to(np.clip(start, 0, 6), len(qkv))):
        k_cache[row, at : at + 2] = turned[row, :, 3:4]
        v_cache[row, at : at + 2] = wide(qkv)[row, :, 4:]
    return turned[:, :, :3], k_cache, v_cache


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "head_size", "dtype", "start", "angles_batch", "launches"),
    [
        ("h100", 64, "bfloat16", 3, (), 1),
        ("h100", 64, "bfloat16", 2**40, None, 1),
        ("a100", 16, "float32", [-2, 5], (2,), 1),
        ("h100", 24, "float16", [-2, 99], (2,), 0),
        ("h100", 24, "float16", -2, (), 0),
        pytest.param("b200", 80, "float16", [1, 0], (), 1, marks=SLOW),
    ],
)
def test_only_the_new_positions_change(card, head_size, dtype, start, angles_batch, launches):
    qkv = normal(0, (2, 2, 5, head_size), dtype)
    caches = [normal(seed, (2, 8, 1, head_size), dtype) for seed in (1, 2)]
    angles = wide(normal(3, (*(angles_batch or ()), 2, head_size // 2)))
    rotation = np.float32(np.cos(angles)), np.float32(np.sin(angles))
    if angles_batch is None:
        angles, rotation = 0 * angles, None
    with emulating(run := Emulation(CARDS[card], 0)):
        got = jax.block_until_ready(pk.append_kv_cache(qkv, *caches, start, rotation))
    assert run.launches == launches
    for ours, want in zip(got, expected(qkv, *caches, start, angles), strict=True):
        assert_close(ours, want)


@pytest.mark.compiles
@SLOW
def test_mapped_items_join_the_batch_and_may_share_a_cache():
    qkv, caches = normal(0, (3, 2, 2, 5, 16)), [normal(seed, (2, 8, 1, 16)) for seed in (1, 2)]
    starts, angles = np.int32([0, 4, 2]), wide(normal(3, (3, 2, 8)))
    rotation = np.float32(np.cos(angles)), np.float32(np.sin(angles))
    append = jax.jit(jax.vmap(pk.append_kv_cache, (0, None, None, 0, 0)))
    with emulating(run := Emulation(H100, 0)):
        got = jax.block_until_ready(append(qkv, *caches, starts, rotation))
    assert run.launches == 1
    for item in range(3):
        want = expected(qkv[item], *caches, starts[item], angles[item])
        for ours, one in zip(got, want, strict=True):
            assert_close(ours[item], one)


@pytest.mark.compiles
@SLOW
def test_packed_heads_without_a_mask_and_with_a_scale():
    qkv = normal(0, (1, 40, 4, 64))
    with pb.emulate():
        got = pk.packed_attention(qkv, 2, scale=0.05).block_until_ready()
    want = jax.nn.dot_product_attention(*np.split(np.float32(qkv), [2, 3], axis=2), scale=0.05)
    assert_close(got, wide(want))


QKV, CACHE = np.ones((2, 1, 4, 16), "float16"), np.ones((2, 8, 1, 16), "float16")
ANGLES = np.ones((1, 8), "float32")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((QKV, CACHE, np.float32(CACHE), 0), TypeError, "not in float16, float16 and float32"),
        ((QKV[:, :, :2], CACHE, CACHE, 0), ValueError, "qkv as (B, T, N + 2K, H)"),
        ((QKV.repeat(9, axis=1), CACHE, CACHE, 0), ValueError, "fewer positions"),
        ((QKV, CACHE, CACHE, 0.5), TypeError, "start must hold integers"),
        ((QKV, CACHE, CACHE, [0, 1, 2]), ValueError, "a scalar or have shape (2,)"),
        ((QKV, CACHE, CACHE, 0, ANGLES), TypeError, "rotation must be a pair"),
        ((QKV, CACHE, CACHE, 0, (ANGLES, ANGLES.T)), ValueError, "must both be (1, 8)"),
    ],
)
def test_a_bad_cache_write_is_named(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        pk.append_kv_cache(*arguments)


@pytest.mark.parametrize("heads", [0, 1, 4])
def test_heads_must_leave_as_many_for_k_as_for_v(heads):
    with pytest.raises(ValueError, match=f"with N = heads = {heads}"):
        pk.packed_attention(QKV, heads)
