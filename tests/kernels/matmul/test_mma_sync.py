"""The matmul on `mma.sync`, which every generation can run."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
import random_calls
from pallas_bench.codegen.compiler import compile_for
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import CARDS
from pallas_kernels.matmul import epilogue
from pallas_kernels.matmul.problem import Problem, label
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.reduction import ops, reference
from random_matmuls import assert_seeds_cover, draw_mma_sync, operands, tiered
from support import assert_close, normal, spec, wide

A100 = CARDS["a100"]
BF16 = functools.partial(Problem, dtype="bfloat16", out_dtype="bfloat16")
WEEKLY = (pytest.mark.slow, pytest.mark.weekly)
SEEDS = 48
# Every push runs these seeds, which together take every path in `paths_of`.
QUICK_SEEDS = (0, 9, 22)
SLOW_SEEDS = (6, 16, 19, 20, 23, 25, 31, 32, 41, 43, 47)


def check(plan, seed):
    """Returns the emulation, for its counters."""
    problem = plan.problem
    args, linear = operands(dataclasses.replace(problem, activation=None), seed)
    epilogue_input = (
        normal(9, linear.shape, problem.epilogue_input_dtype)
        if problem.epilogue_input_dtype
        else None
    )
    want = wide(getattr(jax.nn, problem.activation)(linear)) if problem.activation else linear
    if problem.derivative:
        want = wide(epilogue.pulled_back(problem.derivative, epilogue_input, jnp.asarray(linear)))
    wanted = [want + wide(epilogue_input) if problem.residual else want]
    wanted += [linear] * problem.saves_linear
    wanted += [wide(args[1]).sum(axis=1)] if problem.column_sums else []
    with emulating(emulation := Emulation(plan.card, seed)):
        got = jax.block_until_ready(MATMUL.run(plan, *args, epilogue_input))
    for result, want in zip(jax.tree.leaves(got), wanted, strict=True):
        rounding = 2**-10 if problem.dtype == "float32" else 2e-5
        assert_close(result, want, rounding + float(jnp.finfo(result.dtype).eps), least_scale=1)
    return emulation


@pytest.mark.compiles
@pytest.mark.parametrize("seed", tiered(SEEDS, QUICK_SEEDS, SLOW_SEEDS))
def test_random_problems_and_configs(seed):
    check(draw_mma_sync(seed), seed)


def paths_of(seed):
    plan = draw_mma_sync(seed)
    problem = plan.problem
    paths = {
        "loads": (problem.weights, plan.tma),
        "type": (problem.weights, problem.dtype),
        "warps": plan.warps,
        "split of k": (plan.split_k > 1, plan.tma),
        "ragged m": problem.m % plan.tile_m > 0,
        "ragged k": (problem.k % plan.tile_k > 0, plan.tma),
        "width of stores": math.gcd(4, problem.n),
        "batch": problem.batch,
        "column sums": (plan.sums_columns, plan.split_k > 1),
    }
    if problem.weights == "dense":
        paths["transposes"] = problem.dtype == "float32", problem.transpose_a, problem.transpose_b
    if plan.finishes:  # Otherwise XLA applies the epilogue.
        paths |= {name: getattr(problem, name) for name in ("bias", "activation", "out_dtype")}
        fused = ("residual", "derivative", "saves_linear")
        paths |= {name: bool(getattr(problem, name)) for name in fused}
    return paths


def test_every_push_checks_every_path():
    assert_seeds_cover(paths_of, QUICK_SEEDS + SLOW_SEEDS, SEEDS)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("card", random_calls.OTHER_CARDS)
@pytest.mark.parametrize("family", random_calls.FAMILIES)
def test_random_calls_on_every_generation(family, card):
    assert random_calls.check(family, random_calls.OTHER_CARDS.index(card), card=CARDS[card]) >= 1


@pytest.mark.compiles
@pytest.mark.parametrize(
    "problem",
    [
        BF16(128, 128, 128),
        pytest.param(
            Problem(128, 128, 64, "float32", "float32", transpose_a=True), marks=pytest.mark.slow
        ),
        *(
            pytest.param(problem, marks=WEEKLY)
            for problem in (
                BF16(128, 128, 128, transpose_a=True, transpose_b=True),
                BF16(128, 128, 128, weights="int8"),
                BF16(128, 128, 128, weights="packed"),
            )
        ),
    ],
)
def test_no_bank_has_a_conflict(problem):
    least_k = 64 if problem.weights == "packed" else 32
    config = pk.MatmulConfig(tile_m=128, tile_n=128, tile_k=least_k, split_k=1)
    assert check(MATMUL.plan(problem, A100, config), 0).tally.totals["bank_conflicts"] == 0


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "k", "warps_n"), [("a100", 576, 4), pytest.param("rtx5090", 2048, 8, marks=WEEKLY)]
)
def test_a_norm_is_made_first(card, k, warps_n):
    x, scale, shift = normal(0, (1, k)) + 1, normal(1, (k,)), normal(2, (k,))
    weights = pk.quantize(normal(3, (k, 200)))
    want = wide(reference.layer_norm(x, scale, shift, epsilon=1e-5)) @ wide(weights.dequantize())
    problem = BF16(1, 200, k, weights="packed", prologue=ops.norm(True, 1e-5))
    plan = MATMUL.plan(problem, CARDS[card], pk.MatmulConfig(warps_n=warps_n, split_k=2))
    args = x[None], weights._words[None], weights._scales[None], None, None, scale, shift
    with pb.emulate(card):
        assert_close(MATMUL.run(plan, *args)[0], want)


@pytest.mark.compiles
@pytest.mark.slow
def test_a_gate_is_made_first():
    x, w = normal(0, (1, 512)), normal(1, (256, 72))
    row = (jax.nn.silu(x[:, :256].astype("float32")) * x[:, 256:]).astype(x.dtype)
    with pb.emulate("l4"):
        assert_close(pk.swiglu_matmul(x, w), wide(row) @ wide(w))


@pytest.mark.compiles
def test_int8_is_converted_exactly():
    values = jnp.arange(-128, 128, dtype="int8").reshape(8, 32)
    with pb.emulate("a100"):
        for dtype in ("bfloat16", "float16"):
            np.testing.assert_array_equal(wide(pk.matmul(jnp.eye(8, dtype=dtype), values)), values)


@pytest.mark.compiles
@pytest.mark.parametrize("card", ["a100", pytest.param("rtx5090", marks=pytest.mark.slow)])
def test_the_main_loop_is_mostly_mma(card):
    plan = MATMUL.plan(BF16(4096, 4096, 4096), CARDS[card])
    program = compile_for(plan.card, pk.matmul, *[spec((4096, 4096))] * 2)
    (kernel,) = program.kernels
    assert (kernel.spill_bytes, program.smem_bytes) == (0, plan.smem_bytes)
    # On a GeForce, ptxas spaces the MMAs out with additions that write no register.
    loop = [one for one in kernel.main_loop() if not one.operands.startswith("URZ")]
    opcodes = [instruction.opcode.partition(".")[0] for instruction in loop]
    assert opcodes.count("HMMA") > 0.4 * len(opcodes)
    assert opcodes.count("LDSM") == (plan.warp_m + plan.warp_n) // 16 * plan.slices
    assert opcodes.count("BAR") == 1
    if not plan.tma:
        assert opcodes.count("HMMA") > 0.45 * len(kernel.main_loop())
        assert opcodes.count("HMMA") == 4 * opcodes.count("LDSM")
        assert opcodes.count("DEPBAR") == 1


@pytest.mark.parametrize("card", ["a100", "a10", "l4", "rtx5090"])
def test_every_offered_config_fits_and_names_its_kernel(card):
    for problem in (BF16(1, 768, 3072, weights="packed"), BF16(7040, 5760, 6144)):
        for config in MATMUL.tunable(problem).search_space(CARDS[card]):
            assert label(config).startswith("sm80 ")
            plan = MATMUL.plan(problem, CARDS[card], config)
            assert plan.config == config and plan.blocks_per_sm >= 1


@pytest.mark.parametrize(
    ("card", "fields", "message"),
    [
        ("a100", {"pingpong": False}, "the sm80 kernel, .* on a100, has no pingpong"),
        ("h100", {"kernel": "sm80", "multicast": "a"}, "sm80 kernel, .* has no multicast"),
        ("h100", {"warps_m": 2}, "the sm90 kernel, .* has no warps_m"),
        ("a100", {"kernel": "sm90"}, "no sm90 kernel for a100"),
        ("interpreter", {"kernel": "sm80"}, "interpreter cannot run the sm80 kernel"),
        ("a100", {"tile_n": 96}, "tile_n=96 must be a power of two"),
        ("a100", {"tile_m": 8}, "tile_m=8 over warps_m=1 must be from 16"),
        ("a100", {"tile_m": 80, "warps_m": 2}, "tile_m=80 over warps_m=2 must be a multiple of 16"),
        ("a100", {"tile_k": 64, "warps_k": 4}, "tile_k=64 must be at least 128 .* warps_k=4"),
        ("rtx5090", {"tma": True, "persistent": True}, "persistent=True needs tma=False"),
        ("a100", {"tile_k": 16}, "tile_k=16 must be at least 32"),
        ("a100", {"warps_m": 3}, "warps_m=3, .* must make 4 or 8 warps"),
        ("a100", {"tile_m": 256, "tile_n": 256}, "256 accumulator registers"),
        ("a100", {"stages": 1}, "stages=1 must be at least 2"),
        ("l4", {"stages": 5, "tile_m": 128, "tile_n": 256}, "122,880 bytes of shared memory"),
    ],
)
def test_refusals_name_their_cause(card, fields, message):
    multiply = functools.partial(pk.matmul, config=pk.MatmulConfig(**fields))
    with pk.target(card), pytest.raises(pk.ConfigError, match=message):
        jax.eval_shape(multiply, *[spec((512, 512))] * 2)


def test_a_field_that_the_kernel_does_not_know_is_refused():
    later = dataclasses.make_dataclass(
        "Later", [("sparse", bool, False)], bases=(Problem,), frozen=True
    )
    with pytest.raises(pk.ConfigError, match="has no sparse"):
        MATMUL.plan(later(64, 64, 64, "bfloat16", "bfloat16", sparse=True), A100)


def test_many_warps_along_k_get_a_stage_that_is_deep_enough():
    problem = Problem(256, 256, 512, "bfloat16", "bfloat16")
    assert MATMUL.plan(problem, CARDS["a100"], pk.MatmulConfig(warps_k=8)).warps_k == 8
