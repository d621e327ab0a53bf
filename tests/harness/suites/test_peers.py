"""Peers compute the case's answer. A card checks that at full size; this does without one."""

import functools

import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_bench.case import impl_named
from pallas_bench.cli import flags
from pallas_bench.codegen import compiler, launches
from pallas_bench.measure import accuracy, inputs
from pallas_bench.options import Options
from pallas_bench.suites import Origin, load
from pallas_bench.suites.matmul.case import matmul_case
from pallas_kernels.hardware import CARDS, H100
from pallas_kernels.matmul.problem import Problem
from support import interprets_register_operands


def judged(case, name, **keywords):
    impl, given = impl_named(case, name), inputs.make(case, 0)
    output = functools.partial(impl.fn, **keywords)(
        *(impl.prepare(*given) if impl.prepare else given)
    )
    result = impl.finish(jax.block_until_ready(output), *given) if impl.finish else output
    return accuracy.judge(case, result, accuracy.reference_output(case, given))


@interprets_register_operands
@pytest.mark.parametrize("weights", ["dense", "int8", "packed"])
def test_jaxs_kernels_as_we_call_them(weights):
    out_dtype = "bfloat16" if weights == "dense" else "float32"
    problem = Problem(m=128, n=256, k=128, dtype="bfloat16", out_dtype=out_dtype, weights=weights)
    case = matmul_case("c", problem, Options())
    config = impl_named(case, "jax_pallas").tunable.complete(H100, {})
    # The interpreter reports a missing fence in JAX's mixed kernel as a race.
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=False)):
        assert judged(case, "jax_pallas", config=config).problem is None


def test_pytorch_rows():
    pytest.importorskip("torch")
    cases = [*load(Origin("ops"), Options()).values(), *load(Origin("matmul"), Options()).values()]
    small = [case.stand_in or case for case in cases if "torch" in [i.name for i in case.impls]]
    assert [judged(case, "torch").problem for case in small] == [None] * len(small)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("suite", "name"),
    [("attention", "forward_f16_4x4096x4096x16x16x64"), ("reduction", "rms_norm_bf16_1024x1024")],
)
def test_tokamax_rows_compile_to_its_mosaic_kernels(suite, name):
    pytest.importorskip("tokamax")
    case = load(Origin(suite), Options())[name]
    assert compiler.compile_for(H100, impl_named(case, "tokamax").fn, *case.inputs).kernels


@pytest.mark.compiles
def test_tokamaxs_gated_row_is_one_kernel_with_no_copy_of_the_weights():
    pytest.importorskip("tokamax")
    case = load(Origin("gated"), Options())["bf16_short_k_m=25600"]
    impl = impl_named(case, "tokamax")
    program = compiler.compile_for(H100, impl.fn, *jax.eval_shape(impl.prepare, *case.inputs))
    assert program.kernels and launches.count(program.hlo).launches == 1


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bf16", "bf16_i4", "bf16_input_gradient"])
def test_tokamaxs_grouped_row_is_not_charged_for_a_copy_of_the_weights(kind):
    pytest.importorskip("tokamax")
    case = load(Origin("moe"), Options())[f"{kind}_deepseek_v3_down_m=8192"]
    impl = impl_named(case, "tokamax")
    program = compiler.compile_for(H100, impl.fn, *jax.eval_shape(impl.prepare, *case.inputs))
    assert program.kernels and launches.count(program.hlo).xla_bytes < 2**20


@pytest.mark.parametrize(("card", "count"), [("h100", 11), ("b200", 3), ("a100", 0)])
def test_our_kernel_takes_jaxs_tiles_only_where_jax_has_a_kernel(card, count):
    cases = load(Origin("matmul"), Options(mode="inspect", card=card)).values()
    found = [impl for case in cases for impl in case.impls if impl.name == "pallas_as_jax"]
    assert len(found) == count
    assert all(impl.tunable.complete(CARDS[card], impl.config) for impl in found)


def test_jaxs_attention_kernel_is_left_out_over_a_cache_whose_length_it_cannot_take():
    options = flags.parse(["--suite=attention", "--shapes=1x1x128x2x2x64", "--dtypes=f16"]).options
    (decode,) = load(Origin("attention"), options).values()
    assert "jax_pallas" not in [impl.name for impl in decode.impls]
