"""`ragged_dot`'s work and machine code, beside JAX's and tokamax's. Run with `-s` for figures."""

import dataclasses
import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench import compat
from pallas_bench.codegen import compiler, launches
from pallas_bench.emulator import uninitialised
from pallas_bench.emulator.isa.common import mma
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.grouped.api import grouped_matmul
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.op import Call
from random_quantized import emulated, grouped, tiered
from support import assert_close, compile_clean, normal, spec

ROWS, GROUPS = 8192, 16
SIZES = np.random.default_rng(0).multinomial(ROWS, np.linspace(0.5, 1.5, GROUPS) / GROUPS)
FULL_SIZE = spec((ROWS, 2048)), spec((GROUPS, 2048, 2048)), spec((GROUPS,), "int32")


def problem(k, n, weights="dense", gradient=False):
    return GroupedProblem(Problem(ROWS, n, k, "bfloat16", "bfloat16", weights), GROUPS, gradient)


@pytest.fixture
def flops(monkeypatch):
    """Gains the FLOPs of each 16-bit tensor-core instruction that the emulator runs."""
    found, accumulate = [], mma.accumulate

    def counting(matrix, product, *rest):
        found.append(2 * 16 * product.size)
        accumulate(matrix, product, *rest)

    monkeypatch.setattr(mma, "accumulate", counting)
    # A launch that loads unset padding would be run, and so counted, again for each other fill.
    monkeypatch.setattr(uninitialised, "FILLS", uninitialised.FILLS[:1])
    return found


@pytest.mark.parametrize("weights", ["dense", "int4/128/bfloat16"])
def test_the_default_tiles_overhang_a_group_by_under_a_tenth(weights):
    for k, n in [(2048, 2048), (4096, 14336), (14336, 4096), (768, 2048), (2048, 768)]:
        assert 0 < RAGGED_DOT.plan(problem(k, n, weights), H100).tiles.overhang < 0.1


@pytest.mark.compiles
@pytest.mark.parametrize("gradient", tiered([False, True]))
def test_tensor_cores_do_within_a_tenth_of_the_useful_work(gradient, flops):
    """On one tile of the weights, under the config for 2048 by 2048."""
    config = RAGGED_DOT.plan(problem(2048, 2048, gradient=gradient), H100).config
    k, n = config.tile_m if gradient else config.tile_k, config.tile_n
    call = Call(
        problem(k, n, gradient=gradient), H100, dataclasses.replace(config, multicast="none")
    )
    x, w, grad = normal(0, (ROWS, k)), normal(1, (GROUPS, k, n)), normal(2, (ROWS, n))
    with emulated():
        got = grouped_matmul(call, x, grad if gradient else w, None, jnp.array(SIZES))
        assert_close(got, grouped(x, w, SIZES, grad)[1] if gradient else grouped(x, w, SIZES))
    print(f"tensor-core FLOPs over useful ones: {sum(flops) / call.problem.flops:.3f}")
    assert 1 <= sum(flops) / call.problem.flops < 1.1


def kernels_at(tile_m, tile_n, tile_k, peer, **fields):
    """Ours and the peer's, with these tiles. Four stages give the peers their shortest loops."""
    blocks = {"block_m": tile_m, "block_n": tile_n, "block_k": tile_k}
    if peer == "jax":
        module = importlib.import_module("jax.experimental.pallas.ops.gpu.ragged_dot_mgpu")
        theirs = functools.partial(
            module.ragged_dot, **blocks, max_concurrent_steps=4, grid_block_n=4
        )
    else:
        module = pytest.importorskip("tokamax._src.ops.ragged_dot.pallas_mosaic_gpu")
        theirs = module.PallasMosaicGpuRaggedDot(
            config=module.Config(**blocks, num_stages=4, split_k=1)
        )
    config = pk.MatmulConfig(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, stages=4, **fields)
    return (
        functools.partial(pk.ragged_dot, config=config),
        lambda x, w, sizes: theirs(x, w, group_sizes=sizes),
    )


@pytest.mark.compiles
@pytest.mark.parametrize("peer", ["jax", "tokamax"])
@pytest.mark.parametrize("tiles", tiered([(128, 128, 64), (64, 128, 64), (64, 64, 128)], slow=[0]))
def test_one_launch_and_a_loop_no_longer_than_a_peers_at_equal_tiles(tiles, peer):
    """As in theirs, one warpgroup takes a whole tile."""
    ours, theirs = kernels_at(*tiles, peer, pingpong=True)
    program = compile_clean(ours, *FULL_SIZE)
    with compat.core_count(H100.sms):
        other = compiler.compile_for(H100, theirs, *FULL_SIZE)
    loops = [one.kernels[0].instructions_per_mflop for one in (program, other)]
    started = [launches.count(one.hlo).launches for one in (program, other)]
    print(f"ours and {peer}'s: instructions per MFLOP {loops}, launches {started}")
    assert loops[0] <= loops[1] and started[0] == 1


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("peer", ["jax", "tokamax"])
def test_the_emulators_counts_are_no_more_than_a_peers_at_equal_tiles(peer, flops):
    """As in theirs, one warpgroup takes a whole tile. tokamax's XLA launches are not counted."""
    sizes = jnp.array([431, 0, 593])
    x, w, counts = normal(0, (1024, 2048)), normal(1, (3, 2048, 128)), []
    for fn in kernels_at(128, 128, 64, peer, pingpong=True):
        flops.clear()
        with emulated() as emulation, compat.core_count(H100.sms):
            emulation.waivers = type(emulation.waivers)(["race"] if counts else [])
            assert_close(jax.jit(fn)(x, w, sizes), grouped(x, w, sizes))
        counts.append(emulation.tally.totals | {"flops": sum(flops)})
    print(f"ours and {peer}'s: {counts}")
    for name in ("instructions", "global_bytes", "bank_conflicts", "flops"):
        assert counts[0][name] <= counts[1][name], name
