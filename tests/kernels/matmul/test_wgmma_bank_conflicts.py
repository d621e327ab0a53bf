"""The matmul's shared-memory accesses, as the emulator counts them."""

import functools

import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.matmul.wgmma import execute
from random_matmuls import operands
from support import assert_close

pytestmark = pytest.mark.compiles
SIZED = functools.partial(Problem, 64, 256, 64, "bfloat16", bias=True)


@pytest.mark.parametrize(
    "problem", [SIZED("float32", "int8"), SIZED("bfloat16", "int8")], ids=lambda p: p.key
)
def test_int8_columns_are_interleaved_with_no_conflict(problem):
    plan = MATMUL.plan(problem, H100, pk.MatmulConfig(tile_m=64))
    args, want = operands(problem, 0)
    with emulating(emulation := Emulation(H100)):
        assert_close(execute(plan, *args), want)
    assert emulation.tally.totals["bank_conflicts"] == 0
