"""The cases of `quantized`, `moe` and `gated`, and the new types of `sweep`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.errors import UsageError
from pallas_bench.measure import accuracy, inputs
from pallas_bench.options import Options
from pallas_bench.results import Row
from pallas_bench.suites import flags
from pallas_bench.suites.gated import gated_case
from pallas_bench.suites.model_kernels.fused_matmul import fused_matmul_case
from pallas_bench.suites.moe import suite as moe
from pallas_bench.suites.moe.case import grouped_case
from pallas_bench.suites.quantized import suite as quantized
from pallas_bench.suites.quantized.case import TYPES, problem_of, quantized_case
from pallas_bench.suites.sweep import suite as sweep
from pallas_bench.worker import rates
from pallas_kernels.hardware import H100
from pallas_kernels.matmul.grouped.problem import GroupedProblem

NEW_TYPES = list(quantized.LAYERS)


def problem_of_row(case, name):
    """What the harness finds wrong with a row's result, if anything."""
    impl, given = impl_named(case, name), inputs.make(case, seed=1)
    config = {"config": pk.MatmulConfig()} if impl.tunable else {}
    args = impl.prepare(*given) if impl.prepare else given
    result = jax.jit(lambda *xs: impl.fn(*xs, **config))(*args)
    expected = accuracy.reference_output(case, given)
    verdict = accuracy.judge(accuracy.held_to(case, impl), result, expected)
    return verdict.problem or verdict.doubt


def dense(type_name, m, batch=1):
    problem = problem_of(type_name, m, 192, 256, batch)
    return quantized_case(type_name, problem, Options())


def grouped(type_name, gradient=None):
    matmul = problem_of(type_name, 40, 64, 256)
    matmul = dataclasses.replace(matmul, transpose_b=gradient == "input")
    return grouped_case("moe", GroupedProblem(matmul, 24, gradient == "weight"))


@pytest.mark.parametrize("type_name", NEW_TYPES)
def test_each_types_rows_agree_with_its_reference(type_name):
    thin, batched = dense(type_name, m=3), dense(type_name, m=80, batch=2)
    with pk.target("xla"):
        for case, name in (
            (thin, "xla"),
            (thin, "xla_bf16"),
            (batched, "xla"),
            (batched, "pallas"),
        ):
            assert problem_of_row(case, name) is None, (case.shape, name)


@pytest.mark.parametrize(
    ("type_name", "gradient"),
    [("bf16", None), ("bf16_i4", None), ("bf16_f8", None), ("bf16", "input"), ("bf16", "weight")],
)
def test_xlas_two_ways_agree_with_the_reference_where_groups_are_empty(type_name, gradient):
    case = grouped(type_name, gradient)
    assert case.extra["empty_groups"] > 0
    assert problem_of_row(case, "xla") is problem_of_row(case, "xla_ragged_dot") is None


@pytest.mark.parametrize("type_name", ["bf16", "bf16_i4"])
def test_a_gated_cases_rows_are_right_and_one_that_swaps_the_halves_is_wrong(type_name):
    def swapped(x, w):
        up, gate = jnp.split(x @ w.dequantize(x.dtype), 2, axis=-1)
        return jax.nn.silu(gate) * up

    case = gated_case("gated", type_name, problem_of(type_name, 16, 128, 256))
    names = [impl.name for impl in case.impls if impl.name != "tokamax"]
    case = dataclasses.replace(case, impls=[*case.impls, pb.Impl("swapped", swapped)])
    with pk.target("xla"):
        assert [problem_of_row(case, name) for name in names] == [None] * len(names)
    assert "relative error" in problem_of_row(case, "swapped")


@pytest.mark.compiles
@pytest.mark.slow
def test_the_gated_suites_kernels_are_right_at_their_full_size_configs(tmp_path):
    rows = pb.run(suite=["gated"], impls=["pallas"], device="cpu", logdir=tmp_path)
    checked = [(row.status, row.checked_on) for row in rows if row.stands_in_for]
    assert checked == [("ok", "emulator")] * 2 and not any(row.failed for row in rows)


def test_a_kernel_that_ignores_zero_points_is_wrong():
    case = dense("bf16_i4_zeros", m=3)
    careless = pb.Impl("careless", lambda a, w: a @ w._replace(zeros=None).dequantize(a.dtype))
    case = dataclasses.replace(case, impls=[*case.impls, careless])
    assert "relative error" in problem_of_row(case, "careless")


@pytest.mark.parametrize(
    ("type_name", "m", "floor_us"),
    [
        ("bf16_i4", 1, (8192**2 * (1 / 2 + 2 / 128) + 4 * 8192) / 3000e3),
        ("bf16_f8", 8192, 2 * 8192**3 / 798e6),
        ("f8_f8", 8192, 2 * 8192**3 / (2 * 798e6)),
        ("i8_i8", 8192, 2 * 8192**3 / (2 * 798e6)),
    ],
)
def test_a_floor_is_that_of_the_type(type_name, m, floor_us):
    case = quantized_case("x", problem_of(type_name, m, 8192, 8192), Options())
    row = Row(suite="s", case="c", impl="pallas", flops=case.flops, bytes=case.bytes)
    row.precision = case.precision
    assert rates.floor_ms(row, H100) * 1e3 == pytest.approx(floor_us)


def swept(**given):
    return list(sweep.cases(Options(suite_flags=tuple(given.items()))))


def test_sweep_takes_every_type_and_refuses_a_k_that_groups_do_not_divide():
    assert set(TYPES) == set(flags.DTYPES) - {"tf32"}
    names = [case.name for case in swept(shapes=((1, 8, 64, 128),), dtypes=NEW_TYPES)]
    assert names == [f"{name}_8x64x128" for name in NEW_TYPES]
    with pytest.raises(UsageError, match="groups of 128, which do not divide k=100"):
        swept(shapes=((1, 8, 64, 100),), dtypes=("bf16_i4",))
    assert 0 < len(swept(dtypes=("bf16_i4",))) < len(swept(dtypes=("bf16",)))


def test_the_experts_groups_are_uneven_and_fill_the_rows():
    (case,) = (c for c in moe.cases(Options()) if c.name == "bf16_deepseek_v3_down_m=8192")
    sizes = case.make_inputs(0)[2]
    assert sizes.sum() == 8192 and len(sizes) == 16 and 0.15 < np.std(sizes) / 512 < 0.35


def test_options_that_xla_refuses_make_a_row_unsupported(tmp_path):
    odd = pb.Impl("xla_odd", jnp.sin, compiler_options={"xla_no_such_flag": True})
    case = pb.Case("sine", [np.ones(8, np.float32)], [pb.Impl("xla", jnp.sin), odd])
    rows = {row.impl: row for row in pb.run([case], logdir=tmp_path, max_time=0.01)}
    assert (rows["xla"].status, rows["xla_odd"].status) == ("ok", "unsupported")
    assert "xla_no_such_flag" in rows["xla_odd"].message


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["bf16_i4_zeros", "f8_f8_blocks"])
def test_the_tuner_has_a_case_for_a_models_quantised_matmul(type_name):
    problem = dataclasses.replace(problem_of(type_name, 8, 128, 256), bias=True)
    with pb.emulate("h100"):
        assert problem_of_row(fused_matmul_case("matmul", problem), "pallas") is None
