"""Faults planted in the PTX and host code of sound kernels. Each must be caught, as its kind."""

import dataclasses
import functools
import re

import pytest
from planting import FIRST, LAST, drop, edit, operand, outcome, record, skip_waits

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation
from pallas_kernels import hardware
from random_rows import GRADIENT_SCHEDULES, scheduled
from support import normal

pytestmark = pytest.mark.compiles
CARD = dataclasses.replace(hardware.H100, sms=2)  # Each block takes several tiles.


def matmul(b_dtype, **fields):
    config = pk.MatmulConfig(stages=2, tile_k=64, split_k=1, **fields)
    operands = normal(0, (256, 320)), normal(1, (320, 256), b_dtype)
    return functools.partial(pk.matmul, config=config), operands


CALLS = {
    "dense": lambda: matmul(
        "bfloat16", tile_m=128, tile_n=128, multicast="b", swap=False, pingpong=False
    ),
    "int8": lambda: matmul("int8", tile_m=64, tile_n=256, multicast="none", pingpong=False),
    "softmax": lambda: (pk.softmax, [normal(0, (4, 4096))]),
    "cluster": lambda: scheduled(*GRADIENT_SCHEDULES["two_clusters_and_a_ragged_tile"]),
}


@functools.cache
def last_launch(name):
    """A kernel, its inputs and its right outputs."""
    fn, args = CALLS[name]()
    return record(CARD, fn, *args)


SMEM = r"(i32 384, i32 1, i32 1, i32 )\d+"
FAULTS = {
    "no proxy fence before a TMA store": ("dense", drop("fence.proxy.async"), "fence"),
    "no proxy fence before a stage is freed": ("int8", drop("fence.proxy.async", FIRST), "fence"),
    "no wgmma.fence": ("dense", drop("wgmma.fence"), "fence"),
    "a stage freed under its wgmma": ("dense", edit(r"(wgmma.wait\S+) 1", r"\1 2"), "race"),
    "an accumulator read early": ("dense", edit(r"(wgmma.wait\S+) 0", r"\1 1"), "race"),
    "wgmma never committed": ("dense", drop("wgmma.commit_group"), "race"),
    "staging reused under a TMA store": ("int8", operand("bulk.wait_group", 9, slice(-1)), "race"),
    "exit under a TMA store": ("dense", drop("cp.async.bulk.wait_group", LAST), "race"),
    "stores never committed": ("dense", drop("cp.async.bulk.commit_group"), "race"),
    "no barrier around staging": ("dense", drop(r"bar.sync %r"), "race"),
    "consumers do not wait for loads": ("dense", skip_waits("wait(self.full_barrier"), "race"),
    "the producer does not wait for a free stage": (
        "dense",
        skip_waits("wait(self.empty", slice(-2)),
        "race",
    ),
    "exit under a neighbour's signals": (
        "dense",
        skip_waits("wait(self.empty", slice(-2, None)),
        "race",
    ),
    "no cluster barrier after init": ("dense", drop("barrier.cluster"), "race"),
    "an mbarrier never initialised": ("dense", drop(r"mbarrier\.init", LAST), "race"),
    "too few arrivals expected": ("dense", operand(r"mbarrier\.init", 2, LAST), "race"),
    "too many arrivals expected": ("dense", operand(r"mbarrier\.init", 5, LAST), "deadlock"),
    "too many bytes expected": ("dense", operand("arrive.expect_tx", 999, FIRST), "deadlock"),
    "too few bytes expected": ("dense", operand("arrive.expect_tx", 0, FIRST), "race|deadlock"),
    "a stage never freed": ("dense", drop("mbarrier.arrive.shared::cluster", LAST), "deadlock"),
    "a multicast to one block": ("dense", operand("multicast::cluster", 1), "deadlock|race"),
    "more registers than were freed": ("dense", operand("setmaxnreg.inc", 240), "deadlock"),
    "registers never freed": ("dense", drop("setmaxnreg.dec"), "deadlock"),
    "a multicast past the cluster": ("dense", operand("multicast::cluster", 7), "out of bounds"),
    "a misaligned stmatrix": ("dense", edit(r"(stmatrix\S+ \[%\w+)\]", r"\1+8]"), "out of bounds"),
    "too little shared memory": ("dense", edit(SMEM, r"\g<1>65536", text="host"), "out of bounds"),
    "too much shared memory": ("dense", edit(SMEM, r"\g<1>232448", text="host"), "launch"),
    "a TMA stride of 8 bytes": (
        "dense",
        edit("store i64 320,", "store i64 324,", text="host"),
        "launch",
    ),
    "a tile never stored": ("dense", drop(r"cp.async.bulk.tensor.\dd.global", LAST), "launch"),
    "the wrong swizzle": (
        "dense",
        edit(r"i64 128, (ptr %\d+\))", r"i64 16, \1", text="host"),
        "wrong",
    ),
    "an operand transposed": ("dense", edit(r"p, 1, 1, 0, 1;", "p, 1, 1, 0, 0;"), "wrong|race"),
    "no barrier in a reduction": ("softmax", drop(r"bar.sync %r"), "race"),
    "a load past the end": (
        "softmax",
        edit(r"(ld.global\S+\s+\{.*\[%\w+\+)\d+", r"\g<1>8192", LAST),
        "out of bounds",
    ),
    "a store onto the next row": (
        "softmax",
        edit(r"(st.global\S+\s+\[%\w+\+)\d+", r"\g<1>8192", LAST),
        "race|out of bounds",
    ),
    "exit under a neighbour's reads": (
        "cluster",
        edit(r"mbarrier.try_wait\S* P1,[^;]*;", "setp.eq.b32 P1, 0, 0;", LAST),
        "race",
    ),
    # A known gap: the emulator does not tell a block's scope from a cluster's.
    "no fence on a cluster's sums": ("cluster", drop("fence.release"), "missed"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_sound_kernels_give_the_same_bits_under_every_schedule(name):
    kernel, inputs, right = last_launch(name)
    for seed in range(1, 6):
        for got, want in zip(Emulation(CARD, seed).launch(kernel, inputs), right, strict=True):
            assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_under_every_schedule(fault):
    name, plant, expected = FAULTS[fault]
    kernel, inputs, right = last_launch(name)
    faulty = plant(kernel)
    for seed in range(6):
        assert re.fullmatch(expected, outcome(CARD, seed, faulty, inputs, right)), f"seed {seed}"


@pytest.mark.parametrize(
    ("plant", "named"),
    [
        (edit(r"ex2\.approx", "ex3.approx"), "`ex3.approx"),
        (edit(r"ex2\.approx", "ex2.approx.quick"), "`.quick` in the instruction `ex2"),
        (edit(r"%ctaid\.x", "%pm0"), "`%pm0`"),
        (edit(r"sm_90a", "sm_75"), "sm_75"),
        (edit(r"= load ptr", "= lode ptr", text="host"), "lode"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(plant, named):
    kernel, inputs, _ = last_launch("softmax")
    with pytest.raises(pb.Unsupported, match=named):
        Emulation(CARD).launch(plant(kernel), inputs)
