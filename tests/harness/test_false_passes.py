"""A kernel is right only if its values were judged, and a user's unchecked kernel fails the run."""

import dataclasses
import functools
import pathlib

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench import runner, suites
from pallas_bench.case import impl_named
from pallas_bench.cli import flags
from pallas_bench.codegen import machine_code, wgmma_registers
from pallas_bench.emulator import grid
from pallas_bench.emulator.isa.common import floats
from pallas_bench.execute import planning, selection
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.report import answer, kernels
from pallas_bench.results import Row, Run, completeness
from pallas_bench.suites.matmul import stand_ins
from pallas_bench.suites.quantized.case import problem_of
from pallas_bench.worker import serve
from pallas_kernels.hardware import CARDS, H100
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from support import normal, spec

compiles = pytest.mark.compiles
MODES = ["bench", "verify", "inspect"]


def scaled(x, factor=2, wrong_from=None):
    """A block for each row. From row `wrong_from` on, the factor is off."""

    def body(x_ref, out_ref):
        at = tuple(map(lax.axis_index, names))
        off = 0 if wrong_from is None else (at[0] >= wrong_from).astype(x.dtype)
        out_ref[at] = x_ref[at] * (factor + off)

    names = tuple("ij"[: x.ndim - 1])
    return plgpu.kernel(body, out_type=spec(x.shape, x.dtype), grid=x.shape[:-1], grid_names=names)(
        x
    )


def case(fn, shape, xla=lambda x: 2 * x, small=None, name="pallas", **fields):
    impls = [pb.Impl("xla", xla), pb.Impl(name, fn, kind="pallas", **fields)]
    stand_in = small and pb.Case("small", [spec((*small, 128), "float32")], impls)
    return pb.Case("c", [spec((*shape, 128), "float32")], impls, stand_in=stand_in, slowest_call=0)


def selected(case, origin=None):
    return selection.variants_of(origin or suites.Origin("mine", pickled=b""), case)


def run(case, mode="bench"):
    """In this process. Returns the status, the kernel and the answer's text."""
    request = flags.parse([f"--mode={mode}", "--benchmark_repetitions=2"], needs_cases=False)
    outcome = runner.execute_here(selected(case), request)
    (kernel,) = kernels.ours(outcome.run.rows)
    return outcome.status, kernel, "\n".join(answer.lines(outcome.run))


@pytest.fixture
def tiny_samples(monkeypatch):
    """Any case is large, and any launch of more than three blocks is sampled."""
    monkeypatch.setattr("pallas_bench.case.SMALL_BYTES", 0)
    real = grid.Grid.work.fget
    monkeypatch.setattr(grid.Grid, "work", property(lambda self: real(self) + 10**8))


@compiles
@pytest.mark.parametrize("mode", MODES)
def test_counters_without_a_judged_value_are_no_pass(tiny_samples, mode):
    def with_total(fn):
        return lambda x: (fn(x), fn(x * x).sum())

    def wrong_total(x):
        return scaled(x), 5 * scaled(x * x).sum()

    status, kernel, said = run(case(wrong_total, (64,), with_total(lambda x: 2 * x)), mode)
    assert (status, kernel.right, kernel.failure) == (2, False, None)
    assert "No Pallas kernel was checked" in said and "give it a small stand_in" in said


@compiles
@pytest.mark.parametrize("mode", MODES)
def test_a_sound_kernel_is_right_in_every_mode(tiny_samples, mode):
    status, kernel, said = run(case(scaled, (64,), small=(2,)), mode)
    assert (status, kernel.right, kernel.error) == (0, True, 0)
    assert "1 of 1 Pallas kernel is right" in said


@compiles
@pytest.mark.parametrize("mode", ["bench", "inspect"])
def test_the_full_size_is_sampled_beside_a_stand_in(tiny_samples, mode):
    wrong_when_large = functools.partial(scaled, wrong_from=2)
    status, kernel, _ = run(case(wrong_when_large, (64,), small=(2,)), mode)
    assert (status, kernel.row.status) == (2, "wrong")


@compiles
@pytest.mark.parametrize("mode", MODES)
def test_a_case_with_counts_is_sampled_too(tiny_samples, mode):
    wrong_when_large = case(functools.partial(scaled, wrong_from=2), (64,), small=(2,))
    status, kernel, _ = run(dataclasses.replace(wrong_when_large, counts={"tokens": 64}), mode)
    assert (status, kernel.row.status) == (2, "wrong")


@compiles
@pytest.mark.parametrize(("small", "expected"), [(None, 2), ((2,), 0)])
def test_a_sample_of_zeros_proves_nothing(tiny_samples, small, expected):
    def only_row_1(seed):
        return [jnp.zeros((64, 128)).at[1].set(1)]

    sampled = dataclasses.replace(case(scaled, (64,), small=small), make_inputs=only_row_1)
    status, kernel, _ = run(sampled)
    assert (status, kernel.right, kernel.failure) == (expected, bool(small), None)
    assert "zeros would pass for the values that it settles" in kernel.row.why_unchecked


@compiles
def test_the_full_size_launch_is_held_to_the_cards_limits_even_if_nothing_is_emulated():
    # Pallas's last grid axis is CUDA's x, which alone may pass 65,535.
    status, _, said = run(case(scaled, (70000, 2), small=(2, 2), interpret=False))
    assert status == 2 and "would refuse a grid of (2, 70000, 1)" in said
    status, kernel, _ = run(case(scaled, (2, 70000), small=(2, 2), interpret=False))
    assert (status, kernel.right) == (0, False)


@compiles
def test_a_kernel_that_the_emulator_refuses_fails_the_run(tiny_samples, monkeypatch):
    monkeypatch.delitem(floats.RULES, "mul")
    status, _, said = run(case(functools.partial(scaled, factor=3), (64,), lambda x: 3 * x))
    assert status == 2 and "Not checked: pallas on c: the emulator does not know" in said


@compiles
@pytest.mark.parametrize(("interpret", "expected"), [(True, 2), (False, 0)])
def test_a_stand_in_does_not_vouch_for_a_size_that_is_unsupported(interpret, expected):
    def only_small(x):
        if len(x) > 2:
            raise pb.Unsupported("too many rows")
        return scaled(x)

    status, kernel, _ = run(case(only_small, (64,), small=(2,), interpret=interpret))
    assert (status, kernel.right) == (expected, False)


@compiles
def test_a_budget_that_stops_the_stand_in_of_a_users_shape_fails_the_run():
    options = flags.parse(["--suite=sweep", "--shapes=64x64x64,4096x4096x4096"]).options
    plan = planned(selection.select(selection.origins(options), options), options)
    ran = [row.stopped("the budget ran out") if row.stands_in_for else row for row in plan.rows]
    found = completeness.shortfall(Run({"mode": "bench", "flags": {"suite": ["sweep"]}}, ran))
    assert found.rows and all(row.stands_in_for for row in found.rows)


@compiles
def test_a_check_that_proves_nothing_fails_the_run():
    x = normal(0, (2, 128), "float32")
    for how in ({"baseline": lambda x: 2 * x, "scale": 1e9}, {}):
        results = pb.bench(scaled, x, benchmark_repetitions=2, **how)
        assert results.status == 2 and "Not checked: " in repr(results)


@compiles
def test_inputs_that_prove_nothing_by_chance_are_drawn_again():
    draws = iter([0.0, 1.0])
    impls = [pb.Impl("pallas", scaled)]
    fields = {"reference": lambda x: 2 * x, "scale": 1.0}
    fields["make_inputs"] = lambda seed: [jnp.full((2, 128), next(draws))]
    status, kernel, _ = run(pb.Case("c", [spec((2, 128), "float32")], impls, **fields))
    assert (status, kernel.right, kernel.warnings) == (0, True, [])


@compiles
@pytest.mark.parametrize("name", ["tokamax", "jax_pallas"])
def test_a_name_waives_nothing(name):
    def racy(x):
        def body(x_ref, out_ref):
            out_ref[...] = x_ref[lax.axis_index("i")]

        return plgpu.kernel(body, out_type=spec((128,), x.dtype), grid=(2,), grid_names=("i",))(x)

    status, kernel, _ = run(case(racy, (2,), lambda x: x[1], name=name))
    assert status == 2 and kernel.row.message.startswith("race")


def test_a_config_that_does_not_fit_is_excused_only_beside_one_that_was_checked():
    def swept(stages, status):
        fields = {"variant_of": "pallas", "overrides": {"stages": stages}, "must_check": True}
        return Row(suite="s", case="c", impl=f"p{stages}", kind="pallas", status=status, **fields)

    assert not kernels.unchecked([swept(2, "ok"), swept(99, "unsupported")])
    assert kernels.unchecked([swept(99, "unsupported")])


@dataclasses.dataclass(frozen=True)
class Terms:
    count: int


def planned(chosen, options=None):
    return planning.Planner(device.probe(), options or Options(), pathlib.Path()).plan(chosen)


@pytest.mark.parametrize(
    ("of_case", "of_impl", "shared"),
    [
        ({"title": "another"}, {}, True),
        ({"reference": jnp.sin}, {}, False),
        ({"tolerance": 1e-9}, {}, False),
        ({"scale": 5.0}, {}, False),
        ({"precision": "tf32"}, {}, False),
        ({}, {"tolerance": 1e-9}, False),
        ({}, {"configs": [Terms(2)]}, False),
        ({}, {"compiler_options": {"xla_cpu_enable_fast_math": True}}, False),
    ],
)
def test_a_result_is_copied_only_to_a_case_that_is_run_and_judged_alike(of_case, of_impl, shared):
    def one(name, of_case, of_impl):
        impls = [pb.Impl("xla", jnp.exp), pb.Impl("mine", jnp.expm1, **of_impl)]
        return selected(pb.Case(name, [spec((8,))], impls, **of_case))

    assert bool(planned(one("a", {}, {}) + one("b", of_case, of_impl)).copies) == shared


@compiles
@pytest.mark.parametrize(
    "arguments",
    [
        ["--suite=sweep", "--shapes=64x64x64,4000x4001x4002,2x1x8192x65536", "--dtypes=bf16,int8"],
        ["--suite=cifar"],
    ],
    ids=["sweep", "cifar"],
)
def test_every_kernel_that_a_run_selects_is_emulated(arguments):
    options = flags.parse([*arguments, "--device=cpu"]).options
    plan = planned(selection.select(selection.origins(options), options), options)
    emulated = {
        (row.stands_in_for or row.case, row.impl)
        for task in plan.on_host
        for row in task.rows
        if row.interpreted
        and not impl_named(suites.load(task.origin, options)[task.case], row.impl_name).missing
    }
    ours = [row for row in plan.rows if row.ours and not row.stands_in_for]
    assert emulated == {(row.case, row.impl) for row in ours}
    assert {row.must_check for row in ours} == {"--suite=sweep" in arguments}


@pytest.mark.parametrize("card", ["h100", "a100", "b200"])
@pytest.mark.parametrize("shape", [(64, 16, 65536), (768, 100, 2**20), (4001, 50257, 4002)])
def test_a_stand_in_takes_the_full_sizes_config_and_keeps_its_edges(card, shape):
    problem = problem_of("f16", *shape)
    small = stand_ins.matmul(problem, CARDS[card])
    config = MATMUL.tunable(problem).complete(CARDS[card], {})
    assert MATMUL.plan(small, CARDS[card], config).config.split_k == config.split_k
    assert [x % 128 for x in (small.m, small.n, small.k)] == [x % 128 for x in shape]
    assert small.flops < 2**30


@compiles
@pytest.mark.parametrize("wrong", [False, True])
def test_a_models_kernels_are_checked_under_the_full_sizes_configs(monkeypatch, wrong):
    def model(size):
        impls = [pb.Impl("xla", jnp.matmul), pb.Impl("pallas", pk.matmul)]
        return pb.Case("model", [spec((8, 128)), spec((128, size))], impls, counts={"tokens": 8})

    full = dataclasses.replace(model(50257), stand_in=model(64))
    tasks = planned(selected(full, suites.Origin("gpt2"))).on_host
    (task,) = (task for task in tasks if task.by_kernel)
    chosen = MATMUL.tunable(Problem(8, 50257, 128, "bfloat16", "bfloat16")).complete(H100, {})
    sound = type(MATMUL).run

    def faulty_under_that_config(table, plan, *operands):
        results = sound(table, plan, *operands)
        return jax.tree.map(jnp.negative, results) if wrong and plan.config == chosen else results

    monkeypatch.setattr(type(MATMUL), "run", faulty_under_that_config)
    (row,) = serve.perform(task, full)
    assert (row.status, row.coverage) == (("wrong", None) if wrong else ("ok", {"kernels": 1}))


def scan(*lines):
    sass = "\n".join(x if x.endswith(":") else f"/*{i:04x}*/ {x} ;" for i, x in enumerate(lines))
    code = machine_code.MachineCode("k", "", "", sass, "", H100.arch)
    return [one.opcode for one in wgmma_registers.overwrites(code.instructions, code.labels)]


def test_the_scan_follows_a_loop_back_to_a_register_that_a_wgmma_still_reads():
    def loop(load, left_running):
        wgmma = "HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0"
        wait = f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}"
        return scan(".L_x_0:", load, wgmma, wait, "@P0 BRA `(.L_x_0)", "EXIT")

    assert loop("LDSM.16.M88.4 R4, [R0]", 0) == loop("LDSM.16.M88.4 R8, [R0]", 1) == []
    assert loop("STS [R4], R5", 1) == loop("LDS R3, [R4]", 1) == []
    assert loop("LDSM.16.M88.4 R4, [R0]", 1) == ["LDSM.16.M88.4"]
    assert loop("LDS.64 R3, [R0]", 1) == ["LDS.64"]


@compiles
def test_an_overwritten_register_fails_the_row(monkeypatch):
    monkeypatch.setattr(machine_code.MachineCode, "overwritten_registers", property(lambda _: 3))
    status, kernel, _ = run(case(scaled, (2,)))
    assert status == 2 and "3 instructions overwrite registers" in kernel.row.message
    on_a_card = Row(suite="mine", case="c", impl="pallas", time_ms=1.0)
    assert planning.combine(on_a_card, kernel.row).failed
