"""Hopper's backward pass, in two kernels and fused into one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import launches
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.attention.autodiff import attend
from pallas_kernels.attention.problem import Masks, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.wgmma_tiles import REGISTERS
from pallas_kernels.hardware import H100
from pallas_kernels.op import Call
from random_attention import (
    assert_all_close,
    call,
    check,
    check_interpreted,
    compile_problem,
    expected,
    operands,
    xla_launches,
)
from support import compile_clean, interprets_register_operands, spec

FUSED = pk.AttentionConfig(fused_backward=True)


@interprets_register_operands
@pytest.mark.parametrize(
    ("problem", "lengths", "options"),
    [
        (Problem(1, 264, 264, 2, 1, 64, causal=True), None, {}),
        (Problem(1, 131, 77, 2, 2, 128, dtype="float16"), None, {"scale": 0.05}),
        # The first 20 queries of the second sequence see nothing.
        pytest.param(
            Problem(2, 90, 256, 1, 1, 128, causal=True, cached=True),
            np.array([200, 70]),
            {},
            marks=pytest.mark.weekly,
        ),
        pytest.param(
            Problem(1, 3, 200, 3, 1, 64, causal=True),
            None,
            {"config": pk.AttentionConfig(splits=2)},
            marks=pytest.mark.weekly,
        ),
    ],
    ids=["grouped", "cross", "cached", "short"],
)
@pytest.mark.slow
def test_values_and_gradients_in_the_interpreter(problem, lengths, options):
    check_interpreted(problem, lengths, gradients=True, **options)


@pytest.mark.compiles
def test_lengths_that_are_no_multiple_of_8():
    problem = Problem(2, 67, 131, 1, 1, 128, causal=True)
    with pb.emulate("h100"):
        check(problem)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("head_size", [64, 128])
def test_such_lengths_need_no_launch_by_xla(head_size):
    problem, x = Problem(2, 3001, 3001, 8, 8, head_size, causal=True), spec((2, 3001, 8, head_size))
    program = compile_clean(call(problem, gradients=True), x, x, x, x, None)
    assert launches.count(program.hlo) == (3, 0, 0)


@pytest.mark.compiles
@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_packed_heads_and_their_gradient(fused):
    problem = Problem(2, 72, 72, 2, 1, 64, causal=True, packed=True)
    q, k, v, grad = operands(problem)
    packed = Call(problem, H100, pk.AttentionConfig(fused_backward=fused))

    @jax.jit
    def both(qkv, grad):
        out, pull_back = jax.vjp(
            lambda x: attend(packed, 64**-0.5, False, (x,), None, Masks())[0], qkv
        )
        return out, *jnp.split(*pull_back(grad), [2, 3], axis=2)

    with pb.emulate():
        got = both(jnp.concatenate([q, k, v], axis=2), grad)
    assert_all_close(got, expected(q, k, v, grad, causal=True))


# The interpreter's `wgmma` is synchronous, so only the code shows that a stage is freed after the
# wait for its last reader. The forward loop's first arrival passes on the ping-pong turn.
EVENTS = {
    "pallas_attention": "matmul matmul arrive wait1 arrive wait0 arrive",
    "pallas_attention_dq": "matmul matmul wait1 wait0 arrive matmul wait0 arrive",
    "pallas_attention_dkv": "matmul matmul wait1 wait0 matmul matmul wait0 arrive",
}


def events(kernel):
    """Lists the matmuls, their waits and the barrier arrivals of a kernel's main loop."""

    def name(instruction):
        if instruction.opcode.startswith("HGMMA") and "gsb0" in instruction.operands:
            return "matmul"
        if instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            return f"wait{instruction.operands[-1]}"
        return "arrive" if instruction.opcode.startswith("SYNCS.ARRIVE") else None

    return " ".join(filter(None, map(name, kernel.main_loop())))


@pytest.mark.compiles
@pytest.mark.parametrize(
    "problem",
    [
        Problem(16, 1024, 1024, 12, 12, 64, causal=True),
        Problem(4, 4096, 4096, 16, 4, 128, causal=True),
        Problem(3, 1000, 2000, 9, 3, 128, dtype="float16"),
    ],
    ids=lambda problem: problem.key,
)
@pytest.mark.slow
def test_training_is_three_clean_kernels_and_nothing_else(problem):
    program = compile_problem(problem, gradients=True)
    assert len(program.kernels) == 3 and not xla_launches(program)
    for kernel in program.kernels:
        producer, consumer = REGISTERS[2]
        assert 3 * kernel.registers >= producer + 2 * consumer  # Or `setmaxnreg` never returns.
        # Only the matmuls that make scores, or their gradients, ignore the old accumulator.
        matmuls = [i.operands for i in kernel.main_loop() if i.opcode.startswith("HGMMA")]
        overwriting = [index for index, text in enumerate(matmuls) if "!UPT" in text]
        forward = kernel.name == "pallas_attention"
        assert overwriting == ([0] if forward else [0, problem.head_size // 16])
        assert events(kernel) == EVENTS[kernel.name]


def emulated(fn, *args, sms, seed):
    with emulating(Emulation(dataclasses.replace(H100, sms=sms), seed)):
        return jax.block_until_ready(fn(*args))


@pytest.mark.compiles
def test_the_fused_sum_repeats_whichever_block_runs_first():
    """The scores are so low that a key past the end, unmasked, would get an infinite weight."""
    problem = Problem(1, 64, 264, 1, 1, 128)
    q, k, v, grad = operands(problem)
    arrays = q.at[..., 0].set(-40), k.at[..., 0].set(40), v, grad
    fn = call(problem, gradients=True, config=FUSED)
    first, second = (emulated(fn, *arrays, None, sms=132, seed=seed) for seed in (0, 5))
    np.testing.assert_array_equal(first[1], second[1])
    want = expected(*arrays)
    assert_all_close([x[..., 1:] for x in first], [x[..., 1:] for x in want])


@pytest.mark.compiles
def test_the_fused_kernel_finishes_on_fewer_sms_than_its_target_has():
    problem = Problem(1, 64, 384, 1, 1, 64)
    arrays, fn = operands(problem), call(problem, gradients=True, config=FUSED)

    def for_a_larger_card(*arrays):
        with pk.target(dataclasses.replace(H100, sms=2)):
            return fn(*arrays, None)

    assert_all_close(emulated(for_a_larger_card, *arrays, sms=1, seed=0), expected(*arrays))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [Problem(1, 264, 264, 2, 1, 64, causal=True), Problem(2, 136, 384, 1, 1, 128, causal=True)],
    ids=lambda problem: problem.key,
)
def test_fused_causal_tiles_on_fewer_blocks_under_vmap(problem):
    arrays, fn = operands(problem), jax.vmap(call(problem, gradients=True, config=FUSED))
    got = emulated(fn, *(x[None] for x in arrays), None, sms=2, seed=1)
    assert_all_close([x[0] for x in got], expected(*arrays, causal=True))


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("head_size", [64, 128])
def test_a_fused_step_is_five_matmuls(head_size):
    problem = Problem(4, 4096, 4096, 16, 16, head_size, causal=True)
    x = spec((4, 4096, 16, head_size))
    program = compile_clean(call(problem, gradients=True, config=FUSED), x, x, x, x, None)
    assert [kernel.name for kernel in program.kernels] == [
        "pallas_attention",
        "pallas_attention_backward",
    ]
    code = program.kernels[1].instructions  # A masked loop, and one with no mask.
    assert sum(i.opcode.startswith("HGMMA") and "gsb0" in i.operands for i in code) == 2 * 5
    assert program.smem_bytes <= H100.arch.dynamic_smem_bytes


def test_the_tuner_tries_both_schedules_first():
    problem = Problem(4, 4096, 4096, 16, 16, 128, gradients=True)
    first, second, *_ = ATTENTION.tunable(problem).search_space(H100)
    assert first.fused_backward and second == dataclasses.replace(first, fused_backward=False)


@pytest.mark.parametrize(
    "problem", [Problem(1, 67, 64, 1, 1, 64), Problem(1, 64, 64, 1, 1, 64, cached=True)]
)
def test_what_the_fused_kernel_cannot_take_is_refused_by_name(problem):
    with pytest.raises(pk.ConfigError, match="fused_backward needs lengths"):
        ATTENTION.plan(problem, H100, FUSED)
