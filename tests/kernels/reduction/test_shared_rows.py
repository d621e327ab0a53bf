"""Rows that the blocks of a cluster hold between them."""

import functools
import random

import pytest

import pallas_bench as pb
import pallas_kernels as pk
import random_rows
from pallas_bench.codegen import launches
from pallas_kernels.hardware import H100
from pallas_kernels.reduction import ops
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.search import REDUCTION
from support import compile_clean, interpret, spec

FORWARD = [ops.SOFTMAX, ops.norm(True, 1e-6), ops.norm(False, 1e-6)]


def check(name, width, cluster, **how):
    config = pk.RowConfig(threads=128, segment=512, resident=True, cluster=cluster)
    fn = functools.partial(random_rows.OPERATIONS[name][0], config=config)
    args = random_rows.operands(name, 2, width, "bfloat16", random.Random(0), 0)
    random_rows.check(name, random_rows.with_gradients(fn), args, gradients=True, **how)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "width", "cluster"),
    [("softmax", 2701, 4), ("layer_norm", 2048, 2)],  # In the first, the last block holds nothing.
)
def test_every_block_counts_its_share_once(name, width, cluster):
    with pb.emulate(seed=cluster):
        check(name, width, cluster, run=lambda fn, *args: fn(*args))


def test_the_interpreter_takes_a_cards_config():
    check("rms_norm", 1024, 2, run=interpret)


@pytest.mark.parametrize("op", FORWARD, ids=lambda op: op.name)
@pytest.mark.parametrize("width", [50_257, 114_688, 128_256, 262_144])
def test_long_rows_are_read_once_with_room_for_loads_to_overlap(op, width):
    plan = REDUCTION.plan(Problem(op, 2048, width, "bfloat16"), H100)
    assert not plan.streamed and plan.resident_blocks >= 3
    assert not REDUCTION.plan(Problem(op, 2048, width, "float32"), H100).streamed


@pytest.mark.compiles
def test_the_longest_row_is_one_clean_launch():
    program = compile_clean(pk.softmax, spec((2048, 262_144)))
    assert launches.count(program.hlo) == (1, 0, 0)
    plan = REDUCTION.plan(Problem(ops.SOFTMAX, 2048, 262_144, "bfloat16"), H100)
    assert program.smem_bytes <= plan.resident_bytes
