"""How rows get their predictions, and what a failure to predict costs."""

import dataclasses
import functools
import pathlib

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
import pallas_kernels as pk
from pallas_bench.codegen import compiler
from pallas_bench.execute import planning, selection
from pallas_bench.execute.worker import RunStopped, Stop, Worker
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.predict import pallas
from pallas_bench.results.rows import Row
from pallas_bench.simulator import launch
from pallas_bench.simulator.result import NotSimulated, Simulation
from pallas_bench.suites import Origin
from pallas_bench.worker import predicting, serve, work
from support import PLANTED, bench, normal, spec

X = normal(0, (1024,), "float32")
quick = functools.partial(pb.bench, benchmark_repetitions=1, max_time=0.01)
COUNTS = {"instructions": 7, "global_bytes": 9, "excess_sectors": 0}
COUNTS |= {"bank_conflicts": 0, "barriers": 0}


@dataclasses.dataclass(frozen=True)
class Config:
    block: int = 512


def negate(x, config=Config()):
    if config.block > x.size:
        raise ValueError("the block is too large")

    def body(x_gmem, out_gmem):
        part = pl.ds(jax.lax.axis_index("block") * config.block, config.block)
        out_gmem[part] = -x_gmem[part]

    return plgpu.kernel(body, out_type=x, grid=(x.size // config.block,), grid_names=("block",))(x)


@pytest.fixture
def simulator(monkeypatch):
    """A simulator that takes a microsecond for each block, or raises what the test adds."""
    state = {"warm": [], "raises": None}

    def simulate(code, buffers, card, warm):
        state["warm"].append(warm)
        if state["raises"]:
            raise state["raises"]
        s = code.geometry.grid[0] * 1e-6
        return Simulation(s, 0.9 * s, 1.1 * s, True, "HBM", {}, [], {"a.py:1": COUNTS})

    monkeypatch.setattr(launch, "simulate", simulate)
    monkeypatch.setattr(pallas, "_outcomes", {})
    return state


@pytest.mark.compiles
def test_a_prediction_fills_no_measured_field_and_xla_keeps_its_time_on_the_cpu(simulator):
    ours, xla = quick(negate, X, baseline=jnp.negative)
    assert (ours.prediction["by"], ours.prediction["time_ms"]) == ("simulator", 0.002)
    assert ours.time_ms is ours.tflops is ours.speedup is None
    assert (ours.counted_by, ours.counters, ours.checked_size) == ("simulator", COUNTS, "full")
    assert xla.timed_on_cpu and xla.prediction["card"] == "h100"
    assert simulator["warm"] == [True]  # A card cannot rotate enough copies of so small an input.


@pytest.mark.compiles
@pytest.mark.parametrize("error", [NotSimulated("a new instruction"), KeyError("a fault")])
def test_without_a_simulation_the_row_passes_with_the_emulators_counts(simulator, error):
    simulator["raises"] = error
    ours, _ = rows = quick(negate, X, baseline=jnp.negative)
    assert (rows.status, ours.counted_by) == (0, "emulator")
    assert ours.counters["global_bytes"] == 2 * X.nbytes
    if isinstance(error, NotSimulated):
        assert (ours.prediction["refused"], ours.warnings) == ("a new instruction", [])
    else:
        assert ours.prediction is None and predicting.NOT_PREDICTED in ours.warnings[0]


@pytest.mark.compiles
def test_a_baseline_that_only_a_cpu_can_compile_keeps_its_time():
    def on_a_cpu(x):
        return jax.lax.platform_dependent(x, cpu=jnp.negative)

    rows = quick(negate, X, baseline=on_a_cpu)
    assert (rows.status, rows[1].status, rows[1].prediction) == (0, "ok", None)
    assert rows[1].time_ms and predicting.NOT_PREDICTED in rows[1].warnings[0]


@pytest.mark.compiles
@pytest.mark.parametrize(("cache", "warm"), [("cold", False), ("warm", True)])
def test_a_large_case_is_predicted_in_the_chosen_cache_state(simulator, cache, warm):
    case = pb.Case("c", [spec((2**20,), "float32")], [pb.Impl("pallas", negate)], reference=abs)
    planner = planning.Planner(device.host(), Options(cache=cache), pathlib.Path())
    serve.perform(planner.plan(selection.variants_of(Origin("s"), case)).on_host[0], case)
    assert simulator["warm"] == [warm]


@pytest.mark.compiles
def test_bench_ranks_configs_and_one_that_raises_costs_only_its_row(simulator):
    configs = [Config(2048), Config(512), Config(1024), Config(512)]
    rows = quick(negate, X, baseline=jnp.negative, configs=configs)
    assert [row.status for row in rows] == ["error", "ok", "ok", "ok"]
    assert "the block is too large" in rows[0].message
    assert "best by prediction" in repr(rows) and "block=1024," in repr(rows)


def test_without_a_compiler_our_kernel_has_its_cost_models_prediction(monkeypatch):
    monkeypatch.setattr(compiler, "available", lambda: False)
    options = Options(benchmark_filter="^f16", impls=("pallas",))
    variants = selection.select([Origin("matmul")], options)
    task = planning.Planner(device.host(), options, pathlib.Path()).plan(variants).on_host[0]
    (row,) = serve.perform(task, variants[0].case)
    said = row.prediction
    assert said["by"] == "model" and said["low_ms"] < said["time_ms"] < said["high_ms"]


@pytest.mark.parametrize(
    ("baseline", "given", "known", "expected"),
    [
        (jnp.matmul, {}, True, (2 * 64**3, "bf16", ["flops", "precision"])),
        (jnp.matmul, {"flops": 5}, True, (5, "bf16", ["precision"])),
        (jnp.add, {}, True, (None, None, [])),
        (pk.matmul, {}, False, (None, None, [])),  # A kernel hides its products.
    ],
)
def test_flops_and_precision_are_counted_unless_they_are_given(baseline, given, known, expected):
    case = pb.Case("c", [spec((64, 64))] * 2, [pb.Impl("xla", baseline)])
    row = Row(suite="s", case="c", impl="xla", **given)
    with pk.target("h100"):
        assert work.infer(row, case) == known
    assert (row.flops, row.precision, row.inferred) == expected


def test_a_budget_that_ends_in_a_prediction_keeps_what_was_compiled(monkeypatch, tmp_path):
    def stop_in_the_second_row(worker, task, attempt):
        done, predicting = (row.ended("compiled", "") for row in task.rows[:2])
        attempt.compiled = {done.impl: done, predicting.impl: predicting}
        attempt.predicting = predicting
        raise RunStopped("the budget ran out")

    monkeypatch.setattr(Worker, "_attempt", stop_in_the_second_row)
    case = pb.Case("c", [X], [pb.Impl(f"pallas_{i}", negate) for i in range(3)], reference=abs)
    planner = planning.Planner(device.host(), Options(), tmp_path)
    task = planner.plan(selection.variants_of(Origin("s"), case)).on_host[0]
    rows = Worker(None, tmp_path / "log", Stop()).run(task)
    expected = [("compiled", False), ("compiled", True), ("skipped", True)]
    assert [(row.status, row.unfinished) for row in rows] == expected


@pytest.mark.compiles
@pytest.mark.slow
def test_a_prediction_that_crashes_or_hangs_costs_only_itself(tmp_path):
    run = bench(tmp_path, f"--cases={PLANTED / 'predictions.py'}")
    assert run.status == 0, run.stdout
    crashes, hangs, sound = (run.row("c", f"pallas_{x}") for x in ("crashes", "hangs", "sound"))
    assert "died of signal" in crashes["warnings"][0] and "no result in" in hangs["warnings"][0]
    assert all(row["status"] == "ok" and row["code"] for row in (crashes, hangs, sound))
    assert sound["prediction"] and run.row("c", "xla")["prediction"]
