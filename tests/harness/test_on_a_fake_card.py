"""The code that only a card runs: clocks, rotation, NVML, planning and the tuner."""

import dataclasses
import functools
import itertools
import pathlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pallas_bench as pb
from pallas_bench.execute import planning, selection
from pallas_bench.execute.session import Session
from pallas_bench.execute.worker import Stop
from pallas_bench.measure import clocks, cuda, device, inputs, nvml, sampling
from pallas_bench.options import Options
from pallas_bench.report import summary
from pallas_bench.report.progress import Progress
from pallas_bench.results import store
from pallas_bench.results.rows import Row
from pallas_bench.suites import Origin
from pallas_bench.tune import search
from pallas_bench.worker import messages, rates, serve
from pallas_kernels import hardware, tuning
from pallas_kernels.tuning import tuning_cache
from support import spec

X = spec((64, 64), "float32")
OPTIONS = Options(benchmark_repetitions=4)


def launching(cupti, name, *kernel_ms, early_ms=0, seen=None):
    """An implementation that tells the fake CUPTI of its launches."""

    def call(x):
        for ms in kernel_ms:
            cupti.launch(ms, early_ms)
        if seen is not None:
            seen.append((name, x.unsafe_buffer_pointer(), float(np.asarray(x)[0, 0])))
        return x

    return pb.Impl(name, call, kind="host")


def chosen(case):
    return selection.variants_of(Origin("test"), case)


def measure(card, *impls, options=OPTIONS, tell=messages.tell_nobody, **fields):
    case = pb.Case("c", [X], impls, **{"reference": lambda x: x, "flops": 10**9} | fields)
    (task,) = planning.Planner(card, options, pathlib.Path()).plan(chosen(case)).on_device
    return serve.perform(task, case, tell)


def test_device_time_comes_through_jaxs_trace_reader_on_rotating_buffers(h100, cupti):
    seen = []
    xla, ours = measure(
        h100,
        launching(cupti, "xla", 0.01, 0.02, seen=seen),
        launching(cupti, "ours", 0.015, seen=seen),
    )
    assert (xla.clock, xla.cache, xla.launches, ours.launches) == ("cupti", "cold", 2, 1)
    assert xla.samples_ms == pytest.approx([0.03] * 4)
    assert (ours.speedup, ours.tflops) == pytest.approx((2, 1 / 0.015))
    assert xla.gpu_state["sm_mhz"] == 1700
    assert seen[0][2] != seen[1][2]  # Checked on different seeds, then timed on the same values.
    assert len({value for _, _, value in seen[2:]}) == 1
    pointers = [pointer for name, pointer, _ in seen[2:] if name == "ours"]
    sets = 3 * h100.cache_bytes // (4 * X.size)
    assert len(pointers) > sets
    assert all(len(set(pointers[i : i + sets])) == sets for i in range(len(pointers) - sets))


def test_kernels_that_overlap_count_once_even_across_calls(h100, cupti):
    xla, ours = measure(
        h100,
        launching(cupti, "xla", 0.020, 0.012, early_ms=0.004),
        launching(cupti, "ours", 0.024),
    )
    assert (xla.time_ms, ours.speedup) == pytest.approx((0.024, 1))


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), min_size=1, max_size=12))
def test_busy_time_is_the_union_of_the_kernels(kernels):
    intervals = sorted((start, start + length) for start, length in kernels)
    union = {tick for start, end in intervals for tick in range(start, end)}
    assert sum(clocks.busy_ms(intervals, 2)) == pytest.approx(len(union) / 1e6)


def test_a_trace_that_lost_kernels_gives_no_time(h100, cupti):
    def call(x):
        if len(cupti.events) < 50:
            cupti.launch(0.01)
        return x

    (row,) = measure(h100, pb.Impl("xla", call, kind="host"))
    assert row.clock == "wall" and any("CUPTI saw 50 kernels" in w for w in row.warnings)


def test_jaxs_real_profiler_runs_and_a_cpu_has_no_kernel():
    with pytest.raises(clocks.ClockError, match="saw no kernel"):
        clocks.traced_kernels(lambda: jnp.ones(4).block_until_ready())


def test_locked_clocks_are_recorded_and_not_flagged(h100, cupti, fake_nvml):
    fake_nvml.nvmlDeviceGetCurrentClocksEventReasons = lambda handle: 0x2
    (row,) = measure(h100, launching(cupti, "xla", 0.01))
    assert (row.gpu_state["throttled"], row.gpu_id) == (["application clocks"], "GPU-a")
    assert not any("throttled" in warning for warning in row.warnings)


def test_the_memory_guard_counts_what_xla_sets_aside(h100, monkeypatch):
    def hungry(x):
        return x + 0 * jnp.sort(jnp.tile(x, (64, 1)), axis=0)[:64]

    small = dataclasses.replace(h100, memory_bytes=20 * 4 * X.size)
    monkeypatch.setattr(device, "probe", lambda: small)
    fits, too_large = measure(small, pb.Impl("xla", lambda x: x), pb.Impl("hungry", hungry))
    assert (fits.status, too_large.status) == ("ok", "skipped")
    assert "bytes of memory" in too_large.message


@pytest.mark.parametrize("fault", ["refused", "cut short", None])
def test_every_row_falls_back_to_the_wall_clock_together(h100, cupti, fault):
    """Without a fault, a row that launches no kernel is the cause, and the process is sound."""
    cupti.fault, told = fault, []
    impls = launching(cupti, "xla", 1.0), launching(cupti, "other", *[1.0] * bool(fault))
    rows = measure(h100, *impls, tell=told.append)
    assert (messages.ProfilerBroken in map(type, told)) == bool(fault)
    assert [(row.clock, len(row.samples_ms)) for row in rows] == [("wall", 4)] * 2
    assert all("wall clock instead" in " ".join(row.warnings) for row in rows)


def test_rows_are_checked_and_timed_before_the_profiler_starts(h100, cupti):
    calls, told = itertools.count(), []
    tires = pb.Impl("tires", lambda x: x + (next(calls) > 2), kind="host")

    def tell(message):
        if isinstance(message, messages.TraceStarting):
            told.append((cupti.traces, [(row.status, row.clock) for row in message.rows]))

    measure(h100, pb.Impl("xla", lambda x: x), tires, tell=tell)
    assert told == [(0, [("ok", "wall"), ("wrong", None)])]


def test_a_function_that_runs_on_another_device_gets_no_time(h100, monkeypatch):
    """As in `pb.bench` on a machine with a card, given arrays that are on the CPU."""
    monkeypatch.setattr(device, "largest", lambda: types.SimpleNamespace(device_kind=h100.kind))
    (row,) = measure(h100, pb.Impl("xla", lambda x: x))
    assert (row.status, row.time_ms) == ("error", None) and "arrays are on cpu" in row.message


def test_the_wall_clock_never_starts_the_profiler(h100, cupti):
    options = dataclasses.replace(OPTIONS, clock="wall")
    (row,) = measure(h100, launching(cupti, "xla", 1.0), options=options)
    assert (row.status, row.clock, cupti.traces) == ("ok", "wall", 0)


@pytest.mark.parametrize(("tflops", "flagged"), [(240, False), (280, True)])
def test_a_geforce_may_beat_its_rating_by_as_much_as_it_boosts(tflops, flagged):
    row = Row(suite="s", case="c", impl="xla", flops=tflops * 10**9, precision="bf16")
    rates.fill(row, sampling.Series(None, print, [1.0], [1.0]), hardware.CARDS["rtx5090"])
    assert any("measuring fault" in warning for warning in row.warnings) == flagged


def test_nvml_reads_the_card_that_jax_was_told_to_use(fake_nvml, monkeypatch):
    second = types.SimpleNamespace(local_hardware_id=1)  # As under --jax_cuda_visible_devices=1.
    monkeypatch.setattr(jax, "local_devices", lambda: [second])
    assert nvml.gpu_state()["sm_mhz"] == 1707


def test_impossible_rates_and_disagreeing_clocks_are_flagged(h100, cupti):
    impls = launching(cupti, "xla", 1e4), launching(cupti, "ours", 0.0015)
    slow, fast = measure(h100, *impls, precision="tf32", bytes=10**6)
    assert any("pipelined wall time" in warning for warning in slow.warnings)
    assert not any("measuring fault" in warning for warning in slow.warnings)
    assert any("measuring fault" in warning for warning in fast.warnings)


def test_a_shared_or_throttled_card_is_flagged(h100, cupti, fake_nvml, monkeypatch):
    monkeypatch.setattr(cuda, "uuids", lambda: ("GPU-b", "GPU-a"))  # NVML counts otherwise.
    fake_nvml.nvmlDeviceGetCurrentClocksEventReasons = lambda handle: 0x44
    fake_nvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: [object()] * 3
    (row,) = measure(h100, launching(cupti, "xla", 0.01))
    assert row.gpu_state["sm_mhz"] == 1707
    assert "the card had 2 other processes on it" in row.warnings
    assert "the card was throttled: thermal (hardware)" in row.warnings


def test_nvml_errors_cost_nothing(fake_nvml):
    def refuse(*_):
        raise fake_nvml.NVMLError

    fake_nvml.nvmlDeviceGetClockInfo = refuse
    assert (nvml.gpu_state(), nvml.driver_version()) == (None, "580.1")


def test_carried_state_is_donated_and_timed_on_the_wall_clock(h100):
    (row,) = measure(h100, pb.Impl("xla", lambda x: (-x,), carry=1), reference=None)
    assert (row.status, row.clock) == ("ok", "wall")


def test_a_cap_on_sets_makes_a_row_warm():
    args = [jnp.ones(256)]
    assert inputs.rotation(args, 2**20) == inputs.rotation(args, None) == ([args], "warm")
    assert len(inputs.rotation(args, 2**12)[0]) == 12


def test_rounds_change_order_and_stop_at_the_noise_target(monkeypatch):
    monkeypatch.setattr(clocks, "wall_ms", lambda *_: 1.0)
    schedule = sampling.Schedule(
        clock="wall",
        warmup_seconds=0,
        block_seconds=0.01,
        max_seconds=1e9,
        rounds=None,
        on_gpu=False,
        seed=0,
    )
    order = []
    series = [sampling.Series(None, functools.partial(order.append, name)) for name in "ab"]
    sampling.sample(series, schedule)
    assert (series[0].calls, len(series[0].samples_ms)) == (10, sampling.MIN_ROUNDS)
    assert {"".join(order[i : i + 2]) for i in range(2, len(order), 2)} == {"ab", "ba"}


def test_the_speedup_interval_covers_the_truth_about_as_often_as_it_says():
    rng = np.random.default_rng(0)
    draws = rng.lognormal(0, 0.05, (100, 2, 15))
    intervals = [sampling.speedup(2 * old, new)[1] for old, new in draws]
    assert 88 <= sum(low <= 2 <= high for low, high in intervals) < 100


@pytest.mark.compiles
def test_a_card_times_pallas_at_full_size_and_another_gpu_interprets_it(h100):
    options = Options(benchmark_filter="^f16")
    selected = selection.select([Origin("matmul")], options)

    def plan(device):
        planned = planning.Planner(device, options, pathlib.Path()).plan(selected)
        return [
            [
                (t.action, t.on_stand_in, [r.impl for r in t.rows if r.impl != "torch"])
                for t in tasks
            ]
            for tasks in (planned.on_device, planned.on_host)
        ]

    compiled = ("compile", False, ["pallas", "jax_pallas", "xla"])
    assert plan(h100) == [[("measure", False, ["xla", "pallas", "jax_pallas"])], [compiled]]
    assert plan(dataclasses.replace(h100, card=None, capability=8.0)) == [
        [("measure", False, ["xla"]), ("measure", True, ["xla"])],
        [compiled, ("measure", True, ["pallas"])],
    ]


def test_an_ampere_card_times_the_portable_kernels(h100):
    a100 = hardware.CARDS["a100"]
    device = dataclasses.replace(h100, card=a100, capability=8.0)
    options = Options(benchmark_filter="^softmax_bf16_1024x1024$")
    selected = selection.select([Origin("reduction")], options)
    (task,) = planning.Planner(device, options, pathlib.Path()).plan(selected).on_device
    assert [(r.impl, r.interpreted) for r in task.rows] == [("xla", False), ("pallas", False)]
    assert task.card == a100


def test_a_failed_inspection_keeps_the_timing():
    timed = Row(suite="s", case="c", impl="pallas", time_ms=1.0)
    row = planning.combine(timed, timed.ended("error", "no nvdisasm"))
    assert (row.status, row.time_ms, row.code) == ("ok", 1.0, None)
    assert "no nvdisasm" in row.warnings[0]


@dataclasses.dataclass(frozen=True)
class Knob:
    setting: str


# By setting: device and wall milliseconds, or how it fails.
TRIALS = {
    "default": (1.0, 1.0),
    "spills": (0.1, 0.1),
    "crashes": "error",
    "hangs": "timeout",
    "wrong": "wrong",
    "gaps": (0.7, 0.95),
    "best": (0.8, 0.81),  # It spills a little.
}


class ScriptedPool:
    def map(self, tasks):
        return [(task, [self.row(task.action, row) for row in task.rows]) for task in tasks]

    def row(self, action, blank):
        setting = blank.config["setting"]
        row = dataclasses.replace(blank, config_type="Knob", warnings=[])
        if action == "compile":
            row.code = {
                "spill_bytes": {"spills": 4096, "best": 8}.get(setting, 0),
                "serialized": False,
            }
        elif isinstance(TRIALS[setting], str):
            return row.ended(TRIALS[setting], "planted")
        else:
            row.time_ms, row.wall_ms = TRIALS[setting]
        return row


def test_the_tuner_survives_bad_candidates_and_stores_the_wall_clock_winner(h100, tmp_path):
    impl = pb.Impl("pallas", functools.partial(jnp.negative), configs=[*map(Knob, TRIALS)])
    case = pb.Case("c", [X], [impl], reference=jnp.negative)
    path = tmp_path / "cache.json"
    options = Options(mode="tune", tuning_cache=str(path))
    recorder = store.Recorder(tmp_path, {"mode": "tune"})
    planner = planning.Planner(h100, options, tmp_path)
    session = Session(
        planner, recorder, ScriptedPool(), ScriptedPool(), Progress(quiet=True), Stop()
    )
    search.tune(session, chosen(case))

    statuses = [row.status for row in recorder.run.rows]
    assert statuses == ["ok", "unsupported", "error", "timeout", "wrong", "ok", "ok", "ok"]
    assert [(entry.card, entry.config) for entry in tuning.read_cache(path)] == [
        ("h100", {"setting": "best"})
    ]
    with tuning_cache(path):
        assert tuning.choose(case.impls[0].tunable, h100.card, {}) == (Knob("best"), "cache")
    assert "setting='best'" in summary.markdown(recorder.run)


def test_trials_on_different_clocks_are_ranked_by_the_wall_clock():
    row = functools.partial(Row, suite="s", case="c", impl="i")
    traced = row(clock="cupti", time_ms=0.02, wall_ms=0.05)
    untraced = row(clock="wall", time_ms=0.03, wall_ms=0.03)
    trials = {"a": (Knob("a"), traced), "b": (Knob("b"), untraced)}
    assert search.TimedSearch(None, None, None, trials)._ranked() == [Knob("b"), Knob("a")]


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ([(12, 30), (9, 33)], 9),
        ([(6.2, 20), (4.1, 23), (16, 22)], 4.1),
        ([(4.1, 23), (16, 19)], 4.1),
        ([(400, 950), (800, 810)], 800),  # No dispatch takes this long; these are gaps.
    ],
)
def test_device_time_decides_where_dispatch_hides_the_difference(times, winner):
    rows = [Row(suite="s", case="c", impl="i", time_ms=d / 1e3, wall_ms=w / 1e3) for d, w in times]
    assert search.pick_winner(rows).time_ms == winner / 1e3
