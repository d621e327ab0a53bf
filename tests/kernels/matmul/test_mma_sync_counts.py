"""The `mma.sync` kernels beside tokamax's for sm_80. Run with `-s` for the figures."""

import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen.compiler import compile_for
from pallas_kernels.hardware import CARDS
from support import assert_close, normal, spec, wide

pytestmark = [pytest.mark.compiles, pytest.mark.slow]
A100 = CARDS["a100"]


def tokamax_matmul(tile_m, tile_n, tile_k, stages=3):
    """It has no dense matmul, so this is its grouped one, with one group."""
    module = pytest.importorskip("tokamax._src.ops.ragged_dot.pallas_mosaic_gpu")
    tiles = {"block_m": tile_m, "block_n": tile_n, "block_k": tile_k}
    config = module.Config(**tiles, num_stages=stages, split_k=1, persistent=False)
    op = module.PallasMosaicGpuRaggedDot(config=config)
    return lambda a, b: op(a, b[None], group_sizes=jnp.array([len(a)]))


def tokamax_attention(q, k, v):
    return pytest.importorskip("tokamax").dot_product_attention(q, k, v, implementation="mosaic")


@pytest.mark.parametrize("tiles", [(128, 128, 32), (128, 128, 64), (64, 128, 64), (64, 256, 32)])
@pytest.mark.parametrize("stages", [3, 4])
def test_our_main_loop_is_no_longer_at_equal_tiles(tiles, stages):
    sizes = dict(zip(("tile_m", "tile_n", "tile_k"), tiles, strict=True))
    # As in tokamax's kernel, a block has four warps and takes one tile.
    warps = {"warps_m": tiles[0] // 64, "warps_n": 256 // tiles[0]}
    config = pk.MatmulConfig(stages=stages, persistent=False, **sizes, **warps)
    (theirs,), (ours,) = (
        compile_for(A100, fn, *[spec((4096, 4096))] * 2).kernels
        for fn in (tokamax_matmul(*tiles, stages), functools.partial(pk.matmul, config=config))
    )
    print(tiles, stages, [(x.instructions_per_mflop, x.spill_bytes) for x in (ours, theirs)])
    assert 0 < ours.instructions_per_mflop <= theirs.instructions_per_mflop
    assert not ours.spill_bytes


def test_attentions_main_loop_is_no_longer_at_equal_tiles():
    ours = functools.partial(pk.attention, config=pk.AttentionConfig(tile_q=64, tile_kv=64))
    x = spec((4, 4096, 16, 64))
    (theirs,), (ours,) = (
        compile_for(A100, fn, x, x, x).kernels for fn in (tokamax_attention, ours)
    )
    print([one.instructions_per_mflop for one in (ours, theirs)])
    assert theirs.geometry.block == ours.geometry.block
    assert 0 < ours.instructions_per_mflop <= theirs.instructions_per_mflop


def test_the_emulator_runs_tokamaxs_matmul():
    a, b, theirs = normal(0, (200, 192)), normal(1, (192, 128)), tokamax_matmul(128, 128, 32)
    with pb.emulate("a100"):
        assert_close(jax.jit(theirs)(a, b), wide(a) @ wide(b))


def test_the_emulator_runs_tokamaxs_attention():
    q, k, v = (normal(seed, (1, 256, 1, 64)) for seed in range(3))
    want = jax.nn.dot_product_attention(*map(jnp.float32, (q, k, v)))
    with pb.emulate("a100"):
        assert_close(jax.jit(tokamax_attention)(q, k, v), wide(want), 2**-6)
