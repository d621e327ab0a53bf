"""Hopper's forward kernel: its values, and the order of its machine code."""

import dataclasses

import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.attention.problem import Problem
from pallas_kernels.hardware import H100
from random_attention import check, check_interpreted, compile_problem, draw
from support import interprets_register_operands


@pytest.mark.compiles
@pytest.mark.slow
def test_three_consumers_with_pingpong_and_multicast_over_several_work_tiles():
    """The card's one cluster takes both work tiles, so its pipelines run on between them."""
    config = pk.AttentionConfig(tile_q=192, tile_kv=128, stages=2, pingpong=True, multicast=True)
    with emulating(Emulation(dataclasses.replace(H100, sms=2))):
        check(Problem(1, 400, 392, 1, 1, 64, causal=True), config, gradients=False)


@interprets_register_operands
@pytest.mark.parametrize("seed", range(4))
def test_random_problems_and_configs_in_the_interpreter(seed):
    problem, config, lengths = draw(seed)
    check_interpreted(problem, lengths, config=config)


@pytest.mark.compiles
@pytest.mark.parametrize("seed", range(4))
def test_the_interpreted_random_problems_compile(seed):
    problem, config, _ = draw(seed)
    assert len(compile_problem(problem, config=config).kernels) == 1


@interprets_register_operands
@pytest.mark.slow
@pytest.mark.weekly
def test_three_warpgroups_with_multicast_in_the_interpreter():
    config = pk.AttentionConfig(tile_q=192, tile_kv=128, stages=2, pingpong=True, multicast=True)
    check_interpreted(Problem(1, 400, 392, 1, 1, 64, causal=True), config=config)


@pytest.mark.compiles
@pytest.mark.parametrize(("head_size", "tile_q"), [(64, 192), (128, 128)])
def test_the_softmax_runs_under_the_second_matmul(head_size, tile_q):
    config = pk.AttentionConfig(tile_q=tile_q, tile_kv=128)
    (kernel,) = compile_problem(Problem(4, 4096, 4096, 16, 16, head_size), config=config).kernels
    opcodes = [instruction.opcode for instruction in kernel.main_loop()]
    first, second = (i for i, opcode in enumerate(opcodes) if opcode.startswith("WARPGROUP.DEPBAR"))
    assert opcodes[first:second].count("MUFU.EX2") == opcodes.count("MUFU.EX2") >= 64
    assert "FSEL" not in opcodes  # No mask.
