"""The machine code and the traffic of the memory-bound kernel, at full size."""

import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels as pk
from pallas_bench.case import impl_named, tree_bytes
from pallas_bench.codegen import compiler, launches
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels.hardware import CARDS, H100
from pallas_kernels.reduction import ops
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.search import REDUCTION
from random_rows import (
    OTHER_CARDS,
    weekly_except,
)
from support import compile_clean, compile_row, spec

REDUCTION_CASES = load(Origin("reduction"), Options())
CASES = {
    name: case
    for suite in ("reduction", "ops")
    for name, case in load(Origin(suite), Options()).items()
    if "pallas" in [impl.name for impl in case.impls]
}
# What must stay on chip for a bf16 row to be read once: its inputs, and float32 column sums.
BYTES_HELD_A_COLUMN = {
    "softmax": 2,
    "layer_norm": 2,
    "rms_norm": 2,
    "softmax_backward": 2 + 2,
    "rms_norm_backward": 2 + 2 + 4,
    "layer_norm_backward": 2 + 2 + 4 + 4,
}


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    "name", [name for name in CASES if "1024x1024" not in name or "norm_backward" in name]
)
def test_no_spill_no_padding_and_wide_loads(name):
    program = compile_row(CASES[name], "pallas")
    if "one_element" not in name:
        assert " pad(" not in program.hlo
        assert all(k.load_bits == 128 or k.count("UTMALDG") for k in program.kernels[:1])


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("card", "name"),
    weekly_except(
        [
            (card, name)
            for card in OTHER_CARDS
            for name in REDUCTION_CASES
            if "1024x1024" not in name
        ],
        every_push=[
            ("l4", "layer_norm_backward_bf16_131072x4096"),
            ("b200", "softmax_bf16_2048x262144"),
        ],
    ),
)
def test_no_spill_and_shared_memory_that_fits(card, name):
    card, case = CARDS[card], REDUCTION_CASES[name]
    impl = impl_named(case, "pallas")
    args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
    fn = functools.partial(impl.fn, config=impl.tunable.complete(card, impl.config))
    program = compiler.compile_for(card, fn, *args, sass=False)
    assert program.kernels and not any(kernel.spill_bytes for kernel in program.kernels)
    assert program.smem_bytes <= card.arch.dynamic_smem_bytes


@pytest.mark.parametrize("name", [name for name in CASES if "width" in CASES[name].extra])
def test_rows_that_fit_on_chip_move_the_least_bytes(name):
    case = CASES[name]
    tunable = impl_named(case, "pallas").tunable
    moved = tunable.predict(H100, tunable.complete(H100, {})).bytes_moved
    # Vectors and per-row statistics are left out on both sides.
    least = case.bytes - tree_bytes([x for x in case.inputs if x.ndim == 1])
    width, operation = case.extra["width"], case.extra["operation"].split()[0]
    blocks_per_row = 1 if operation.endswith("norm_backward") else H100.arch.max_cluster
    if width * BYTES_HELD_A_COLUMN.get(operation, 0) > blocks_per_row * H100.arch.smem_bytes:
        assert 1.5 <= moved / least <= 1.75
    else:
        assert 1 <= moved / least <= (1.05 if width % 128 == 0 else 1.06)


@pytest.mark.compiles
def test_the_longest_row_is_one_clean_launch():
    program = compile_clean(pk.softmax, spec((2048, 262_144)))
    assert launches.count(program.hlo) == (1, 0, 0)
    plan = REDUCTION.plan(Problem(ops.SOFTMAX, 2048, 262_144, "bfloat16"), H100)
    assert program.smem_bytes <= plan.resident_bytes


@pytest.mark.compiles
def test_writing_in_place_needs_no_copy():
    add = functools.partial(pk.elementwise, jnp.add, in_place=True)
    hlo = compiler.compile_for(H100, add, *[spec((1024, 1024))] * 2, donate=1).hlo
    assert "output_to_operand_aliasing" in hlo
    assert " copy(" not in hlo and " fusion(" not in hlo
