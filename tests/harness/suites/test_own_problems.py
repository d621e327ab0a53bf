"""Cases for a user's own problems: those that a model traces, and those from `--shapes`."""

import functools
import pickle
import shlex

import jax
import pytest

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.case import impl_named
from pallas_bench.cli import flags
from pallas_bench.errors import UsageError
from pallas_bench.execute import planning, selection
from pallas_bench.measure import accuracy, inputs
from pallas_bench.suites import Origin
from pallas_bench.suites.model_kernels.cases import case_for
from pallas_bench.suites.model_kernels.fused_matmul import fused_matmul_case
from pallas_bench.suites.reduction import suite as reduction
from pallas_bench.tune import traced
from pallas_kernels import tuning
from pallas_kernels.hardware import H100
from pallas_kernels.matmul import prologue
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.reduction import geometry, ops
from support import spec

BF16 = functools.partial(Problem, dtype="bfloat16", out_dtype="bfloat16")


def selected(*arguments):
    options = flags.parse(arguments).options
    return selection.select(selection.origins(options), options), options


def names(*arguments):
    return [group[0].case.name for group in selection.by_case(selected(*arguments)[0])]


def kernels_of(fn, *specs):
    case = pb.Case("model", specs, [pb.Impl("pallas", fn)], reference=fn)
    return traced.with_kernels_of_models(selection.variants_of(Origin("mine"), case))


def test_a_problem_of_an_op_that_no_suite_has_gets_no_case():
    assert case_for(object()) is None


def test_a_winner_for_a_traced_problem_is_what_the_model_then_runs(tmp_path):
    def model(x, w):
        return pk.matmul(pk.softmax(x), w, activation="relu", residual=x)

    args = spec((256, 256)), spec((256, 256))
    found = kernels_of(model, *args)
    assert [one.case.name for one in found] == [
        "softmax_1x256x256,bfloat16",
        "matmul_1x256x256x256,bfloat16,dense,bfloat16,relu,residual=bfloat16",
    ]
    (case,) = pickle.loads(found[1].origin.pickled)  # As a worker gets it.
    tunable = impl_named(case, "pallas").tunable
    tuning.store_entry(
        tmp_path / "c", tuning.entry_for(tunable, H100, tunable.search_space(H100)[-1], 1)
    )
    programs = []
    for path in ("off", tmp_path / "c"):
        with pk.target("h100"), pk.tuning_cache(path):
            programs.append(str(jax.make_jaxpr(lambda *xs: model(*xs))(*args)))
    assert programs[0] != programs[1]


def test_a_model_that_cannot_be_traced_is_named():
    with pytest.raises(UsageError, match="tracing pallas of model raised TypeError"):
        kernels_of(pk.softmax, spec((4, 4), "int32"))


@pytest.mark.slow
def test_a_training_step_gives_each_of_its_kernels_once():
    chosen, _ = selected("--suite=gpt2", "--weights=random", "--benchmark_filter=train")
    found = [one.case.name for one in traced.with_kernels_of_models(chosen)]
    for part in ("saves_linear", "derivative=gelu", "column_sums", "gradients", "backward_3x"):
        assert any(part in name for name in found), part
    assert len(found) == len(set(found)) < 25


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize(
    "problem",
    [
        BF16(64, 128, 128, bias=True, activation="gelu", saves_linear=True),
        BF16(64, 128, 128, transpose_b=True, derivative="gelu"),
        BF16(128, 64, 128, transpose_a=True, column_sums="bfloat16"),
        BF16(1, 128, 256, weights="packed", residual="bfloat16", prologue=prologue.SWIGLU),
        BF16(64, 256, 128, bias=True, activation="silu", gated=True, saves_linear=True),
        geometry.Problem(ops.norm_backward(True), 16, 256, "bfloat16", matrices=3),
    ],
    ids=lambda problem: problem.key,
)
def test_a_fused_kernel_passes_its_cases_check(problem):
    is_matmul = isinstance(problem, Problem)
    case = fused_matmul_case("c", problem) if is_matmul else reduction.case_for(problem)
    impl, given = impl_named(case, "pallas"), inputs.make(case, 0)
    with pb.emulate():
        args = impl.prepare(*given) if impl.prepare else given
        got = jax.block_until_ready(impl.fn(*args, config=impl.tunable.complete(H100, {})))
    assert accuracy.judge(case, got, accuracy.reference_output(case, given)).problem is None


def test_each_suite_takes_the_shapes_in_its_own_form():
    shapes = "--shapes=64x128x256, 8X300,1×96×96×4×2×64,2x1x512x4x4x128"
    found = names("--suite=sweep,reduction,attention", shapes, "--dtypes=f16")
    assert found[0] == "f16_64x128x256" and "softmax_f16_8x300" in found
    assert all(name.endswith("_f16_8x300") for name in found[1:-5])
    assert found[-5:] == [
        "forward_f16_1x96x96x4x2x64",
        "forward_f16_1x96x96x4x2x64_causal",
        "backward_f16_1x96x96x4x2x64",
        "backward_f16_1x96x96x4x2x64_causal",
        "decode_f16_2x1x512x4x4x128",
    ]


@pytest.mark.parametrize("shapes", ["8x300", "1x96x96x4x2x64"])
def test_a_rows_command_selects_it_again(shapes):
    chosen, options = selected("--suite=reduction,attention", f"--shapes={shapes}", "--dtypes=f16")
    for one in (chosen[0], chosen[-1]):
        command = planning._repeat_command(one, options)
        assert names(*shlex.split(command)[3:]) == [one.case.name]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--suite=reduction --shapes=8x8x8", "'8x8x8' is not ROWSxWIDTH$"),
        ("--suite=attention --shapes=squares", "is not BxTxSxNxKxH$"),
        ("--suite=attention --shapes=1x8x8x4x4x264", "head sizes of 1 to 256, not 264"),
        ("--suite=attention --shapes=1x8x8x4x3x64", "4 heads must be a multiple of k's 3"),
        ("--suite=attention --shapes=1x8x8x4x4x64 --dtypes=f32", "needs bf16 or f16"),
        ("--suite=attention --dtypes=f16", "only with --shapes"),
        ("--suite=reduction --shapes=65536x65536", "more than 2,147,418,112 values"),
    ],
)
def test_a_bad_shape_is_named(arguments, words):
    with pytest.raises(UsageError, match=words):
        names(*arguments.split())
