"""The machine code of the suites' matmuls, and the defaults that the cost model picks."""

import functools

import pytest

import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.codegen import compiler, launches
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import compile_row, spec

CASES = load(Origin("matmul"), Options(mode="inspect"))


@pytest.mark.compiles
@pytest.mark.parametrize("name", CASES)
def test_every_case_is_one_clean_kernel_with_no_copy_of_its_operands(name):
    program = compile_row(CASES[name], "pallas")
    (kernel,) = program.kernels
    assert kernel.count("HGMMA") and kernel.count("UTMALDG") and kernel.count("UTMASTG")
    assert not any(op in program.hlo for op in (" copy(", " pad(", " transpose(", " dot("))
    assert launches.count(program.hlo).launches == 1


@pytest.mark.compiles
@pytest.mark.parametrize(
    "name",
    [
        "bf16_matmul_m=4096,n=4096,k=4096",
        "bf16_i8_matmul_m=7040,n=5760,k=6144,stages=4,tile_m=128",
        "bf16_i8_packed_matmul_m=7040,n=5760,k=6144",
        "bf16_i8_packed_matmul_m=64,n=5760,k=6144",
    ],
)
def test_our_loops_are_no_longer_than_jaxs_at_equal_tiles(name):
    (ours,), (theirs,) = (
        compile_row(CASES[name], impl).kernels for impl in ("pallas_as_jax", "jax_pallas")
    )
    assert ours.instructions_per_mflop <= theirs.instructions_per_mflop
    assert ours.loader_instructions <= theirs.loader_instructions


@pytest.mark.compiles
def test_a_spilling_config_is_seen_and_is_not_in_the_search_space():
    config = pk.MatmulConfig(tile_m=128, tile_n=256, pingpong=True, stages=2)
    program = compiler.compile_for(
        H100, functools.partial(pk.matmul, config=config), *[spec((256, 256))] * 2
    )
    assert program.kernels[0].spill_bytes > 0
    offered = impl_named(CASES["bf16_matmul_m=4096,n=4096,k=4096"], "pallas").tunable.search_space(
        H100
    )
    assert not [c for c in offered if c.pingpong and c.tile_m * c.tile_n >= 128 * 256]


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].flops > 1e11])
def test_large_cases_fill_the_card_by_default(name):
    tunable = impl_named(CASES[name], "pallas").tunable
    assert tunable.predict(H100, tunable.complete(H100, {})).slot_use >= 0.93


@pytest.mark.parametrize("name", [name for name in CASES if "m=64,n" in name])
def test_few_rows_can_keep_the_card_busy(name):
    tunable = impl_named(CASES[name], "pallas").tunable
    predictions = [tunable.predict(H100, config) for config in tunable.search_space(H100)]
    assert max(prediction.slot_use for prediction in predictions) >= 0.9
    assert predictions[0].seconds <= 1.05 * min(prediction.seconds for prediction in predictions)
    assert predictions[0].limit == "HBM"


@pytest.mark.parametrize("m", [1, 16, 64])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (12288, 4096), (4096, 11008), (8192, 8192)])
def test_few_rows_fill_the_card_by_default(m, n, k):
    plan = MATMUL.plan(Problem(m, n, k, "bfloat16", "bfloat16"), H100)
    assert plan.busy_sms >= 0.9 and plan.stored_parts == 1


def test_a_lone_stage_never_beats_a_pipeline():
    tunable = MATMUL.tunable(Problem(2048, 2048, 8192, "bfloat16", "bfloat16"))
    config = functools.partial(pk.MatmulConfig, tile_m=128, tile_n=256, tile_k=128, pingpong=False)
    one, two = (tunable.predict(H100, config(stages=stages)).seconds for stages in (1, 2))
    assert one > 1.3 * two
