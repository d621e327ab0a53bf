"""The memory-bound kernels as compiled for each other generation: their code and their values."""

import functools

import jax
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.codegen import compiler
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels.hardware import CARDS
from random_rows import OPERATIONS, check, draw
from support import normal

pytestmark = [pytest.mark.slow, pytest.mark.compiles]

OTHERS = ("a100", "l4", "rtx5090", "b200")
CASES = load(Origin("reduction"), Options())


def _weekly(cases, but):
    return [pytest.param(*x, marks=() if x in but else pytest.mark.weekly) for x in cases]


@pytest.mark.parametrize(
    ("card", "name"),
    _weekly(
        [(card, name) for card in OTHERS for name in CASES if "1024x1024" not in name],
        but=[("l4", "layer_norm_backward_bf16_131072x4096"), ("b200", "softmax_bf16_2048x262144")],
    ),
)
def test_no_spill_and_shared_memory_that_fits(card, name):
    card, case = CARDS[card], CASES[name]
    impl = impl_named(case, "pallas")
    args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
    fn = functools.partial(impl.fn, config=impl.tunable.complete(card, impl.config))
    program = compiler.compile_for(card, fn, *args, sass=False)
    assert program.kernels and not any(kernel.spill_bytes for kernel in program.kernels)
    assert program.smem_bytes <= card.arch.dynamic_smem_bytes


@pytest.mark.parametrize(
    ("card", "name", "seed"),
    # Each card meets every op twice, and each op meets all five ways to cover a row.
    _weekly(
        [
            (card, name, i + j + 2 * k)
            for i, card in enumerate(OTHERS)
            for j, name in enumerate(OPERATIONS)
            for k in range(2)
        ],
        but=[("a100", "layer_norm", 8), ("rtx5090", "cross_entropy", 8)],
    ),
)
def test_values_and_gradients_in_the_emulator(card, name, seed):
    def run(fn, *args):
        with pb.emulate(card, seed=seed):
            return jax.block_until_ready(jax.jit(fn)(*args))

    check(name, *draw(name, seed), run=run)


def test_blackwells_32_byte_stores_are_emulated():
    x = normal(0, (6, 19069))
    with pb.emulate("rtx5090"):
        assert (pk.max(x, axis=0) == x.max(axis=0)).all()
