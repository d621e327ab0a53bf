"""Each kind of mask, on both the `wgmma` and the `mma.sync` kernels, compiled and emulated."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.attention.problem import Problem
from pallas_kernels.hardware import CARDS
from random_attention import (
    arrays_for,
    assert_all_close,
    call,
    check,
    draw_masked,
    expected,
    operands,
)
from support import assert_close, interpret, interprets_register_operands, normal, spec, wide

GENERATIONS = ("h100", "a100", "l4", "rtx5090", "b200")


def weekly(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.weekly])


SEGMENT_IDS = (np.arange(264)[None] >= 140).astype(np.int32)
# Each gives a problem and its masks' arrays. The masks' edges lie inside tiles, and they leave
# other tiles whole.
MASK_KINDS = {
    "window": (Problem(1, 200, 264, 1, 1, 64, window=(100, 70)), {}),
    "lengths-grouped": (
        Problem(1, 136, 200, 2, 1, 64, padded_keys=True, padded_queries=True),
        {"key_value_seq_lengths": np.array([150]), "query_seq_lengths": np.array([100])},
    ),
    "segments-causal": (
        Problem(1, 264, 264, 1, 1, 64, causal=True, segmented=True),
        {"segment_ids": (SEGMENT_IDS, SEGMENT_IDS)},
    ),
    "cache-causal": (
        Problem(1, 40, 200, 1, 1, 64, causal=True, cached=True),
        {"kv_length": np.array([150])},
    ),
}


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("kind", MASK_KINDS)
@pytest.mark.parametrize("kernel", ["sm90", "sm80"])
def test_each_kind_of_mask_and_its_gradients(kernel, kind):
    problem, arrays = MASK_KINDS[kind]
    if kernel == "sm80":  # Masks do not depend on the head size, and a small one is quicker.
        problem = dataclasses.replace(problem, head_size=16)
    with pb.emulate("h100" if kernel == "sm90" else "a100"):
        check(problem, pk.AttentionConfig(kernel=kernel, tile_kv=64), **arrays)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "seed"),
    [
        ("a100", 1),
        *(weekly(GENERATIONS[seed % 5], seed) for seed in range(25) if seed != 1),
        weekly("h100", 26),
        weekly("h100", 27),
    ],
)
def test_random_problems_and_configs(card, seed):
    with pb.emulate(card, seed):
        check(*draw_masked(seed, CARDS[card]), seed)


@pytest.mark.parametrize("seed", range(6))
def test_the_xla_target_means_what_the_kernels_mean(seed):
    problem, _ = draw_masked(seed, longest=40)
    with pk.target("xla"):
        assert "pallas" not in str(jax.make_jaxpr(pk.attention)(*operands(problem)[:3]))
        check(problem, seed=seed)


@interprets_register_operands
@pytest.mark.slow
@pytest.mark.parametrize("head_size", [64, 20], ids=["wgmma", "mma"])
def test_the_interpreter_runs_masks_too(head_size):
    problem = Problem(1, 70, 90, 1, 1, head_size, window=(20, 5), segmented=True)
    interpret(check, problem)


LENGTH = 512
IDS = np.arange(LENGTH)[None] // 128
# Each of these masks leaves fewer than half of the tiles, if those are at most 128 by 128.
SPARSE = {
    "window": {"local_window_size": (1, 0)},
    "keys": {"key_value_seq_lengths": np.array([128])},
    "queries": {"query_seq_lengths": np.array([128])},
    "segments": {"segment_ids": (IDS, IDS)},
    "mask": {"mask": np.equal(IDS.T, IDS[:, ::-1])},
}


@dataclasses.dataclass
class Counting(Emulation):
    """Records how many instructions each launch runs."""

    counts: list[int] = dataclasses.field(default_factory=list)

    def launch(self, kernel, inputs):
        results = super().launch(kernel, inputs)
        self.counts.append(self.tally.totals["instructions"] - sum(self.counts))
        return results


@functools.cache
def instructions(card, name):
    """Counts the instructions of the forward kernel and of both backward kernels."""
    problem, masks = Problem(1, LENGTH, LENGTH, 1, 1, 64), SPARSE.get(name, {})
    arrays, config = operands(problem), pk.AttentionConfig(tile_q=128, tile_kv=64)
    with emulating(emulation := Counting(CARDS[card])):
        got = call(problem, gradients=True, config=config, **masks)(*arrays, None)
        assert_all_close(got, expected(*arrays, **masks))
    return np.array(emulation.counts)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "name"),
    [weekly("a100", name) for name in SPARSE]
    + [weekly("h100", name) for name in SPARSE if name != "mask"],
)
def test_each_kernel_skips_the_tiles_that_a_mask_rules_out(card, name):
    """Masking a tile takes more instructions than not, so only skipping can save any."""
    sparse, dense = instructions(card, name), instructions(card, None)
    assert len(sparse) == 3
    # A narrow window masks every tile that it leaves. The kernel for q's gradient then visits each
    # again for the keys' mean, with two matmuls after the first visit's three.
    visits = np.array([1, 5 / 3, 1]) if name == "window" else 1
    assert (sparse < 0.85 * visits * dense).all()


def compile_with_masks(card, problem):
    q = spec((problem.batch, problem.queries, problem.heads, problem.head_size))
    kv = spec((problem.batch, problem.keys, problem.kv_heads, problem.head_size))
    given = arrays_for(dataclasses.replace(problem, masked=False, biased=False))
    scores = (1, problem.heads, problem.queries, problem.keys)
    given |= {"mask": spec(scores, bool)} if problem.masked else {}
    given |= {"bias": spec(scores)} if problem.biased else {}
    lengths = given.pop("kv_length", None)
    fn = call(problem, not problem.decoding, local_window_size=problem.window)
    return compiler.compile_for(
        CARDS[card], lambda xs, kw: fn(*xs, **kw), (q, kv, kv, q, lengths), given
    )


FULL_SIZE_KINDS = {
    "causal": {"causal": True},
    "padded": {"window": (255, 0), "padded_keys": True, "padded_queries": True},
    "packed": {"causal": True, "segmented": True},
    "dense": {"masked": True, "biased": True},
    "decoding": {"queries": 1, "causal": True, "cached": True},
}
HEAD_SIZES = (32, 64, 80, 96, 128, 256)
# These spills are in bytes. Narrower tiles would cost more than these do.
SMALL_SPILLS = {
    ("rtx5090", 128, "packed"): 16,
    ("rtx5090", 256, "dense"): 16,
    ("b200", 128, "causal"): 24,
}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "head_size", "kind"),
    (
        # Each generation meets every head size and every kind.
        [
            weekly(card, size, list(FULL_SIZE_KINDS)[(i + j) % len(FULL_SIZE_KINDS)])
            for i, card in enumerate(GENERATIONS)
            for j, size in enumerate(HEAD_SIZES)
        ]
        + [weekly("b200", 128, "causal")]
    ),
)
def test_default_configs_fit_and_do_not_spill(card, head_size, kind):
    problem = dataclasses.replace(Problem(4, 2048, 2048, 16, 4, head_size), **FULL_SIZE_KINDS[kind])
    program = compile_with_masks(card, problem)
    assert program.smem_bytes <= CARDS[card].arch.dynamic_smem_bytes
    assert not any(kernel.serialized for kernel in program.kernels)
    spilled = max(kernel.spill_bytes for kernel in program.kernels)
    assert spilled <= SMALL_SPILLS.get((card, head_size, kind), 0)


def test_the_public_reference_obeys_a_mask_and_a_length_together():
    q, k, v = (normal(seed, (1, 8, 2, 16)) for seed in range(3))
    options = {"mask": (np.arange(8) % 2 == 0)[None, None, None], "kv_length": 6}
    with pk.target("xla"):
        want = pk.attention(q, k, v, **options)
    assert_close(pk.reference.attention(q, k, v, **options), wide(want), 2e-2)
