"""The values of the memory-bound kernel, against float64, in every schedule."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels import hardware
from pallas_kernels.reduction import kernel, ops
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.search import REDUCTION
from random_rows import (
    GRADIENT_SCHEDULES,
    OPERATIONS,
    OTHER_CARDS,
    check,
    draw,
    operands,
    scheduled,
    weekly_except,
    with_gradients,
)
from support import assert_close, compile_clean, interpret, normal, wide

CHECKS = [(name, seed) for name in OPERATIONS for seed in (0, 1, 2, 3, 4, 6, 9)]
# These are emulated on every push. Between them they run every op, and every way to cover a row
# (see `draw`) for a reduction along rows, for one down columns and for a map.
SEEDS_ON_EVERY_PUSH = {
    "row_sum": (1, 4),
    "row_max": (2,),
    "column_sum": (1, 2),
    "column_max": (0, 3),
    "sum": (4,),
    "softmax": (1, 2, 4, 9),
    "cross_entropy": (0, 2, 4),
    "rms_norm": (1, 2),
    "layer_norm": (0, 3, 4, 9),
    "elementwise": (0, 2),
}


def emulated(card="h100", seed=0):
    """Returns a function that runs `fn(*args)` as it is compiled for the card."""

    def run(fn, *args):
        with pb.emulate(card, seed=seed):
            return jax.block_until_ready(jax.jit(fn)(*args))

    return run


@pytest.mark.parametrize(
    ("name", "seed"),
    [pytest.param(name, seed, marks=pytest.mark.slow if seed > 1 else ()) for name, seed in CHECKS],
)
def test_values_and_gradients_in_the_interpreter(name, seed):
    check(name, *draw(name, seed), run=interpret)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "seed"),
    weekly_except(
        CHECKS, every_push=[(name, x) for name, seeds in SEEDS_ON_EVERY_PUSH.items() for x in seeds]
    ),
)
def test_values_and_gradients_as_compiled(name, seed):
    fn, args = draw(name, seed)
    program = compile_clean(fn, *args)
    assert not any(kernel.count("UTMA") or kernel.count("HGMMA") for kernel in program.kernels)
    check(name, fn, args, run=emulated(seed=seed))


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "name", "seed"),
    # Each card runs every op twice, and each op is run in all five ways to cover a row.
    weekly_except(
        [
            (card, name, i + j + 2 * k)
            for i, card in enumerate(OTHER_CARDS)
            for j, name in enumerate(OPERATIONS)
            for k in range(2)
        ],
        every_push=[
            ("a100", "layer_norm", 8),
            ("rtx5090", "cross_entropy", 8),
            ("b200", "softmax", 8),
        ],
    ),
)
def test_values_and_gradients_on_other_cards(card, name, seed):
    check(name, *draw(name, seed), run=emulated(card, seed))


@pytest.mark.slow
@pytest.mark.compiles
def test_blackwells_32_byte_stores_are_emulated():
    x = normal(0, (6, 19069))
    with pb.emulate("rtx5090"):
        assert (pk.max(x, axis=0) == x.max(axis=0)).all()


@pytest.mark.parametrize(
    "run",
    [interpret, pytest.param(emulated(), marks=pytest.mark.compiles)],
    ids=["interpreted", "compiled"],
)
def test_a_full_reduction_of_many_segments_takes_two_of_our_launches(run):
    x = normal(0, (129 * 128 + 5,), "float32")
    total = functools.partial(pk.sum, config=pk.RowConfig(segment=128))
    assert_close(run(total, x), np.asarray(wide(x).sum()))
    assert str(jax.make_jaxpr(total)(x)).count("name=pallas_sum") == 2


# Rows that the blocks of a cluster hold between them.


def check_shared_row(name, width, cluster, **how):
    config = pk.RowConfig(threads=128, segment=512, resident=True, cluster=cluster)
    fn = functools.partial(OPERATIONS[name][0], config=config)
    args = operands(name, 2, width, "bfloat16", random.Random(0), 0)
    check(name, with_gradients(fn), args, gradients=True, **how)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "width", "cluster"),
    [("softmax", 2701, 4), ("layer_norm", 2048, 2)],  # In the first, the last block holds nothing.
)
def test_every_block_counts_its_share_once(name, width, cluster):
    with pb.emulate(seed=cluster):
        check_shared_row(name, width, cluster, run=lambda fn, *args: fn(*args))


def test_the_interpreter_takes_a_cards_config():
    check_shared_row("rms_norm", 1024, 2, run=interpret)


# The norms' gradients, whose column sums go through shared memory.

SCHEDULES = pytest.mark.parametrize("schedule", GRADIENT_SCHEDULES.values(), ids=GRADIENT_SCHEDULES)


@SCHEDULES
@pytest.mark.slow
def test_gradient_schedules_in_the_interpreter(schedule):
    check(schedule[0], *scheduled(*schedule), run=interpret)


@pytest.mark.slow
@pytest.mark.compiles
@SCHEDULES
def test_gradient_schedules_as_compiled(schedule):
    check(schedule[0], *scheduled(*schedule), run=emulated())


@pytest.mark.compiles
@SCHEDULES
def test_gradient_schedules_compile_cleanly(schedule):
    fn, args = scheduled(*schedule)
    program = compile_clean(fn, *args)
    clustered = any("fence.acquire" in kernel.ptx for kernel in program.kernels)
    assert clustered == (schedule[-1].cluster > 1)


def test_the_interpreter_sees_a_missing_cluster_barrier(monkeypatch):
    monkeypatch.setattr(kernel, "cluster_barrier", lambda *_: None)
    fn, args = scheduled("rms_norm", 2, 128, "float32", pk.RowConfig(cluster=2))
    with pytest.raises(Exception, match=r"(?i)\brace"):
        interpret(fn, *args)


def test_vmap_over_clusters():
    fn, (x, scale) = scheduled("rms_norm", 2, 128, "float32", pk.RowConfig(cluster=2))

    def second_of_two(x, scale):
        return [both[1] for both in jax.vmap(fn, (0, None))(jnp.stack([x * x, x]), scale)]

    check("rms_norm", second_of_two, [x, scale], run=interpret)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("threads", "width", "segment"),
    [(128, 901, 512), pytest.param(16, 1024, 128, marks=pytest.mark.slow)],
)
def test_a_block_summarises_a_segment_of_several_rows(threads, width, segment):
    rows, card = 131, dataclasses.replace(hardware.H100, sms=1)
    config = pk.RowConfig(threads=threads, segment=segment)
    plan = REDUCTION.plan(Problem(ops.CROSS_ENTROPY, rows, width, "bfloat16"), card, config)
    assert plan.blocks < rows // plan.tile_rows
    # The labels include the first and the last column of each segment.
    edges = [0, segment - 1, segment, width - 1]
    labels = jnp.array([*edges, *np.random.default_rng(0).integers(0, width, rows - len(edges))])
    logits = normal(0, (rows, width))
    want = np.log(np.exp(wide(logits)).sum(axis=1)) - wide(logits)[np.arange(rows), labels]
    with emulating(Emulation(card, 0)):
        assert_close(pk.cross_entropy(logits, labels, config=config), want, 2e-5)
