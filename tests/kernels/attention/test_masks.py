"""Masks, biases and head sizes on each generation: compiled, and run in the emulator."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import CARDS, H100
from random_attention import (
    arrays_for,
    assert_all_close,
    call,
    check,
    draw_masked,
    expected,
    operands,
)
from support import OLD_JAX, interpret, spec

GENERATIONS = ("h100", "a100", "l4", "rtx5090", "b200")
SLOW, WEEKLY = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.weekly]


def tiered(cases, default=(), slow=()):
    """Those that are listed in neither are left to the weekly run."""
    return [
        pytest.param(*case, marks=[] if case in default else SLOW if case in slow else WEEKLY)
        for case in cases
    ]


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "seed"),
    tiered(
        [(GENERATIONS[seed % 5], seed) for seed in range(25)] + [("h100", 26), ("h100", 27)],
        default=[("a100", 1)],
        slow=[("h100", 0), ("l4", 2), ("rtx5090", 3), ("b200", 4)],
    ),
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


@pytest.mark.skipif(OLD_JAX, reason="JAX 0.11 cannot interpret these kernels")
@pytest.mark.slow
@pytest.mark.parametrize("head_size", [64, 20], ids=["wgmma", "mma"])
def test_the_interpreter_runs_masks_too(head_size):
    problem = Problem(1, 70, 90, 1, 1, head_size, window=(20, 5), segmented=True)
    interpret(check, problem)


LENGTH = 512
IDS = np.arange(LENGTH)[None] // 128
# Each leaves under half of the tiles, of 128 by 128 or smaller.
SPARSE = {
    "window": {"local_window_size": (1, 0)},
    "keys": {"key_value_seq_lengths": np.array([128])},
    "queries": {"query_seq_lengths": np.array([128])},
    "segments": {"segment_ids": (IDS, IDS)},
    "mask": {"mask": np.equal(IDS.T, IDS[:, ::-1])},
}


@dataclasses.dataclass
class Counting(Emulation):
    """Keeps each launch's instructions."""

    counts: list[int] = dataclasses.field(default_factory=list)

    def launch(self, kernel, inputs):
        results = super().launch(kernel, inputs)
        self.counts.append(self.tally.totals["instructions"] - sum(self.counts))
        return results


@functools.cache
def instructions(card, name, gradients):
    problem, masks = Problem(1, LENGTH, LENGTH, 1, 1, 64), SPARSE.get(name, {})
    arrays, config = operands(problem), pk.AttentionConfig(tile_q=128, tile_kv=64)
    with emulating(emulation := Counting(CARDS[card])):
        got = call(problem, gradients, config=config, **masks)(*arrays, None)
        assert_all_close(got, expected(*arrays, **masks))
    return np.array(emulation.counts)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "name", "gradients"),
    tiered(
        [("a100", name, True) for name in SPARSE]
        + [("h100", name, True) for name in SPARSE if name != "mask"]
    ),
)
def test_each_kernel_skips_the_tiles_that_a_mask_rules_out(card, name, gradients):
    """Masking a tile takes more instructions than not, so only skipping can save any."""
    sparse, dense = instructions(card, name, gradients), instructions(card, None, gradients)
    assert len(sparse) == (3 if gradients else 1)
    # A narrow window masks every tile that it leaves. The kernel for q's gradient then visits each
    # again for the keys' mean, with two matmuls after the first visit's three.
    visits = np.array([1, 5 / 3, 1]) if gradients and name == "window" else 1
    assert (sparse < 0.85 * visits * dense).all()


@pytest.mark.parametrize(
    ("fields", "kernel"),
    [
        ({"window": (9, 9), "padded_keys": True, "padded_queries": True}, "sm90"),
        ({"segmented": True, "causal": True}, "sm90"),
        ({"masked": True}, "sm80"),
        ({"biased": True}, "sm80"),
        ({"head_size": 96}, "sm80"),
    ],
)
def test_a_hopper_keeps_wgmma_where_it_can(fields, kernel):
    problem = dataclasses.replace(Problem(2, 1024, 1024, 4, 4, 128, gradients=True), **fields)
    assert ATTENTION.plan(problem, H100).config.kernel == kernel


def compiled(card, problem):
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


KINDS = {
    "causal": {"causal": True},
    "padded": {"window": (255, 0), "padded_keys": True, "padded_queries": True},
    "packed": {"causal": True, "segmented": True},
    "dense": {"masked": True, "biased": True},
    "decoding": {"queries": 1, "causal": True, "cached": True},
}
HEADS = (32, 64, 80, 96, 128, 256)
# In bytes, as docs/attention.md says. Narrower tiles would cost more than these do.
SMALL_SPILLS = {
    ("rtx5090", 128, "packed"): 16,
    ("rtx5090", 256, "dense"): 16,
    ("b200", 128, "causal"): 24,
}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "head_size", "kind"),
    tiered(
        # Each generation meets every head size and every kind.
        [
            (card, size, list(KINDS)[(i + j) % len(KINDS)])
            for i, card in enumerate(GENERATIONS)
            for j, size in enumerate(HEADS)
        ]
        + [("b200", 128, "causal")]
    ),
)
def test_default_configs_fit_and_do_not_spill(card, head_size, kind):
    problem = dataclasses.replace(Problem(4, 2048, 2048, 16, 4, head_size), **KINDS[kind])
    program = compiled(card, problem)
    assert program.smem_bytes <= CARDS[card].arch.dynamic_smem_bytes
    assert not any(kernel.serialized for kernel in program.kernels)
    spilled = max(kernel.spill_bytes for kernel in program.kernels)
    assert spilled <= SMALL_SPILLS.get((card, head_size, kind), 0)


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.parametrize("hidden", [-1e9, float(jnp.finfo("float32").min), -np.inf])
def test_a_bias_can_hide_keys(hidden):
    """As Flax's and Hugging Face's additive masks do. The first tile is hidden whole."""
    problem = Problem(1, 40, 200, 1, 1, 32)
    arrays, seen = operands(problem), np.arange(200) < 50
    bias = np.where(seen, 0, hidden).astype("float32")
    with pb.emulate("a100"):
        got = call(problem, True)(*arrays, None, bias=bias)
    assert_all_close(got[:4], expected(*arrays, mask=seen))
