"""Decoding: folded heads and split keys."""

import re

import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import H100
from random_attention import (
    assert_all_close,
    call,
    check,
    compile_problem,
    expected,
    operands,
    xla_launches,
)
from support import interpret, interprets_register_operands


@pytest.mark.compiles
def test_a_split_cache_whose_length_is_no_multiple_of_8():
    problem = Problem(1, 1, 141, 12, 1, 128, cached=True)
    with pb.emulate("h100"):
        check(problem, pk.AttentionConfig(splits=2), gradients=False, kv_length=np.array([133]))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(("card", "kernel"), [("h100", "sm90"), ("b200", "sm80")])
def test_several_queries_and_grouped_heads_over_a_split_cache(card, kernel):
    """The second sequence is so short that two of its three splits have no keys."""
    problem = Problem(2, 3, 200, 2, 1, 64, causal=True, cached=True)
    config = pk.AttentionConfig(kernel=kernel, splits=3, tile_kv=64)
    with pb.emulate(card):
        check(problem, config, kv_length=np.array([190, 20]))


@interprets_register_operands
@pytest.mark.slow
def test_one_compiled_decode_step_serves_every_length():
    problem = Problem(2, 1, 384, 3, 1, 64, causal=True, cached=True)
    step = call(problem, False, config=pk.AttentionConfig(splits=3, tile_kv=64, stages=2))
    for lengths in np.array([[0, 1], [64, 65], [383, 384], [-5, 1000]]):
        arrays = operands(problem, lengths)
        assert_all_close(interpret(step, *arrays, lengths), expected(*arrays, True, lengths))


@pytest.mark.compiles
@pytest.mark.parametrize("sizes", [(2048, 9, 3, 64), (4096, 32, 32, 128)])
def test_decoding_reads_the_cache_in_place(sizes):
    program = compile_problem(Problem(1, 1, *sizes, causal=True, cached=True))
    assert xla_launches(program) == ["fusion"]  # The merge of the splits.
    (touching,) = (line for line in program.hlo.splitlines() if re.search(r"\(.*%xs_1_", line))
    assert "mosaic_gpu" in touching


@pytest.mark.parametrize("sizes", [(1024, 12, 12, 64), (32768, 9, 3, 64), (4096, 32, 32, 128)])
def test_decoding_one_sequence_uses_most_of_the_card(sizes):
    plan = ATTENTION.plan(Problem(1, 1, *sizes, causal=True, cached=True), H100)
    assert 0.7 * H100.sms <= plan.scheduler.tiles <= H100.sms


def test_a_short_cache_takes_one_launch():
    assert ATTENTION.plan(Problem(1, 1, 256, 12, 12, 64, cached=True), H100).splits == 1
