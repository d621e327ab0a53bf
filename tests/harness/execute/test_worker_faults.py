"""What a fault in the profiler, a lost card or a signal costs, with real worker processes."""

import dataclasses
import os
import tempfile
import threading

import pytest

import fake_card
from pallas_bench.execute import devices, planning, selection, worker
from pallas_bench.options import Options
from pallas_bench.worker import messages
from support import bench

pytestmark = pytest.mark.slow

CASES = """
import os, signal, tempfile, time
import jax, jax.numpy as jnp
import pallas_bench as pb

def case(name, *impls):
    impls = [pb.Impl("xla", jnp.negative), *impls]
    return pb.Case(name, [jax.ShapeDtypeStruct((64, 64), "float32")], impls)

def on_host(name, first):
    def call(x, done=[]):
        if not done:
            done.append(first())
        return -x
    return pb.Impl(name, call, kind="host")

def end_of_file():
    tempfile.mkdtemp()
    raise EOFError("a short file")

CASES = [
    *(case(name, pb.Impl("mine", lambda x: 0 - x)) for name in "abc"),
    case("reads", on_host("mine", end_of_file)),
    case("killed", on_host("mine", lambda: signal.raise_signal(signal.SIGTERM))),
    case("stuck", on_host("mine", lambda: time.sleep(3600))),
]
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens a pool on the fake card. Returns a function that measures a case, and the worker."""
    (file := tmp_path / "cases.py").write_text(CASES)
    pools = []

    def start(*processes):
        variables = fake_card.variables(tmp_path, *processes, emulate=False)
        for folder in variables["PYTHONPATH"].split(os.pathsep):
            monkeypatch.syspath_prepend(folder)  # A worker gets its parent's path.
        options = Options(cases=(str(file),), device="gpu", benchmark_repetitions=4, max_time=0.01)
        pool, device = devices.open_pool(options, tmp_path / "log", None)
        pools.append(pool)
        selected = selection.select(selection.origins(options), options)
        tasks = planning.Planner(device, options, tmp_path).plan(selected).on_device

        def measure(name, **flags):
            (task,) = (task for task in tasks if task.case == name)
            task = dataclasses.replace(task, options=dataclasses.replace(task.options, **flags))
            ((_, rows),) = pool.map([task])
            return sorted(rows, key=lambda row: row.impl)

        return measure, pool._workers[0]

    yield start
    for pool in pools:
        pool.close()


def assert_timed(rows, clock, warning=None):
    assert [(row.status, row.clock, len(row.samples_ms)) for row in rows] == [("ok", clock, 4)] * 2
    assert all(row.speedup for row in rows)
    fallbacks = [[x for x in row.warnings if "wall clock instead" in x] for row in rows]
    assert all(warning in said[0] for said in fallbacks) if warning else not any(fallbacks)


def test_a_crash_in_the_profiler_costs_no_row_and_is_not_repeated_for_ever(tmp_path):
    (file := tmp_path / "cases.py").write_text(CASES)
    variables = fake_card.variables(tmp_path, "crash", emulate=False)
    flags = f"--cases={file}", "--benchmark_filter=^[abc]$", "--benchmark_repetitions=4"
    run = bench(tmp_path, *flags, device="gpu", **variables)
    assert run.status == 0, run.stdout + run.stderr
    assert [(row["status"], row["clock"]) for row in run.rows] == [("ok", "wall")] * 6
    assert "signal 11" in str(run.row("b", "mine")["warnings"])
    assert "failed 2 times in a row" in str(run.row("c", "mine")["warnings"])


def test_a_hang_in_the_profiler_costs_no_row_and_the_wall_clock_never_starts_it(start, monkeypatch):
    monkeypatch.setattr(worker, "PROFILER_SECONDS", 1)
    measure, _ = start("hang")
    assert_timed(measure("a", clock="wall"), "wall")
    assert_timed(measure("b"), "wall", "no result in 1 s")


def test_a_process_whose_profiler_has_stopped_is_replaced(start, tmp_path):
    measure, _ = start("cut short", "late crash", "sound")
    assert_timed(measure("a"), "wall", "it has stopped working in this process")
    assert_timed(measure("b"), "cupti")
    assert_timed(retried := measure("c"), "cupti")  # The first attempt dies of the trace of "b".
    assert all("it ran again after a crash" in row.warnings[-1] for row in retried)
    assert fake_card.workers_started(tmp_path) == 3


def test_a_hang_after_the_profiler_has_stopped_is_the_rows_own(start, monkeypatch):
    measure, running = start("sound")
    receive, kinds = running._receive, []

    def silent_in_the_last_check(limit):
        if kinds[-2:] == [messages.TraceEnded, messages.PhaseStarted] and "hung" not in kinds:
            kinds.append("hung")
            raise worker.WorkerFailure("timeout", "no result")
        message = receive(limit)
        kinds.append(type(message))
        return message

    monkeypatch.setattr(running, "_receive", silent_in_the_last_check)
    assert sorted(row.status for row in measure("a")) == ["ok", "timeout"]


def test_a_worker_that_comes_up_without_the_card_times_nothing(start):
    measure, process = start("sound", "no card")
    process.close()
    rows = measure("a")
    assert [(row.status, row.time_ms) for row in rows] == [("error", None)] * 2
    assert "the run is on fake H100" in rows[0].message and "came up on CPU" in rows[0].message


def test_a_row_that_raises_eof_says_so_and_leaves_no_temporary_file(start, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    measure, process = start()
    mine, xla = measure("reads", clock="wall")
    assert xla.status == "ok" and mine.message.startswith("EOFError: a short file")
    process.close()
    assert not list(scratch.iterdir())


def test_a_signal_that_reaches_the_worker_first_blames_no_row(start, monkeypatch):
    measure, process = start()
    close = process.close

    def close_and_then_get_the_signal():
        close()
        threading.Timer(0.5, process.stop.interrupted.set).start()

    monkeypatch.setattr(process, "close", close_and_then_get_the_signal)
    assert all(row.unfinished and not row.failed for row in measure("killed"))


def test_the_phase_timeout_starts_again_with_each_phase(start, monkeypatch):
    measure, process = start()
    receive, limits = process._receive, []
    monkeypatch.setattr(process, "_receive", lambda limit: limits.append(limit) or receive(limit))
    assert_timed(measure("a", phase_timeout=100, clock="wall"), "wall")
    assert {limit.seconds for limit in limits} == {100}
    assert len({limit.deadline for limit in limits}) == len(limits) > 2 * 4  # Rows times rounds.
    mine, _ = measure("stuck", phase_timeout=1)
    assert (mine.status, mine.message) == ("timeout", "no result in 1 s")
