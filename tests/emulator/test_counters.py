"""The emulator's counts, against what can be worked out by hand."""

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.emulator import counters
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import H100
from support import normal

LANES = np.arange(32)


@pytest.mark.parametrize(
    ("stride", "size", "conflicts"),
    [
        (4, 4, 0),
        (0, 4, 0),  # A broadcast.
        (2, 2, 0),  # Two lanes to a word.
        (8, 4, 1),
        (128, 4, 31),
        (132, 4, 0),  # A padded column.
        (8, 8, 0),
        (16, 16, 0),
        (128, 16, 4 * 7),  # `ldmatrix` on rows of 128 bytes with no swizzle.
    ],
)
def test_bank_conflicts(stride, size, conflicts):
    assert counters.bank_conflicts(LANES * stride, LANES, size) == conflicts


@pytest.mark.parametrize(
    ("stride", "size", "excess"), [(4, 4, 0), (0, 4, 0), (16, 16, 0), (8, 4, 4), (128, 2, 30)]
)
def test_excess_sectors(stride, size, excess):
    assert counters.excess_sectors(LANES * stride, LANES, size) == excess


def counted(fn, *args, seed=0):
    with emulating(emulation := Emulation(H100, seed)):
        jax.block_until_ready(fn(*args))
    return emulation.tally.totals


@pytest.mark.compiles
def test_a_matmul_of_one_tile_moves_each_byte_once_under_every_schedule():
    config = pk.MatmulConfig(tile_m=128, tile_n=128, split_k=1, multicast="none", swap=False)
    fn = jax.jit(lambda a, b: pk.matmul(a, b, config=config))
    a, b = normal(0, (120, 256)), normal(1, (256, 128))
    first, *others = (counted(fn, a, b, seed=seed) for seed in range(6))
    assert first["global_bytes"] == 2 * (a.size + b.size + 120 * 128)
    assert first["bank_conflicts"] == 0 < first["barriers"] < first["instructions"]
    assert others == [first] * 5


@pytest.mark.compiles
def test_ordinary_loads_and_stores_count_too():
    x = normal(0, (8, 1024), "float32")
    assert counted(jax.jit(pk.softmax), x)["global_bytes"] == 2 * x.nbytes
