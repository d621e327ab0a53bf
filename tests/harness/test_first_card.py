"""benchmarks/first_card.py: its limits with children that hang or crash, and its rehearsal."""

import dataclasses
import importlib
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time

import numpy as np
import pytest

import fake_card
import pallas_bench
from pallas_bench.cli import flags
from pallas_bench.errors import UsageError
from pallas_bench.execute import selection
from pallas_bench.results import store
from pallas_bench.results.rows import Row
from pallas_bench.suites.headlines import HEADLINES
from pallas_kernels import hardware, tuning
from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
first_card = importlib.import_module("first_card")
steps, runs, checks = first_card.steps, first_card.runs, first_card.sample_checks
rankings = first_card.rankings
HANG = "import time; time.sleep(600)"

# The two tools' output has the form of NVIDIA's, and each runs the program that it is given.
FAKE_SANITIZER = """#!/bin/sh
echo "========= COMPUTE-SANITIZER"
tool=$2
while [ "${1#--}" != "$1" ]; do shift 2; done
"$@" || exit
case $tool in
  racecheck) echo "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)";;
  memcheck) echo "========= ERROR SUMMARY: 0 errors";;
esac
"""
FAKE_NCU = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do
  case $1 in
    --csv) shift; continue;;
    --clock-control) clocks=$2;;
    --export | --log-file) file=$2;;
  esac
  shift 2
done
if [ $# -gt 0 ]; then [ "$clocks" = none ] && "$@" && echo report >"$file"; exit; fi
cat >"$file" <<END
"ID","Kernel Name","Section Name","Metric Name","Metric Unit","Metric Value"
"0","pallas_matmul","GPU Speed Of Light Throughput","DRAM Throughput","%","12.50"
"0","pallas_matmul","GPU Speed Of Light Throughput","Duration","us","9.10"
"1","pallas_sum","GPU Speed Of Light Throughput","DRAM Throughput","%","99.00"
END
"""


def python_job(name, code):
    def run(context):
        status = context.run([sys.executable, "-c", code], context.folder / "log.txt")
        return steps.Result(status == 0, f"status\n{status}")

    return steps.Job(name, 1, run)


def left_behind(out):
    """The summary's lines and the archive's files, of which there must be one each."""
    archive, summary = sorted(out.iterdir())
    with tarfile.open(archive) as tar:
        files = {m.name.partition("/")[2]: tar.extractfile(m).read() for m in tar if m.isfile()}
    assert files["summary.txt"] == summary.read_bytes()
    lines = summary.read_text().splitlines()
    assert len(lines) <= 10
    return lines, files


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def context(tmp_path):
    (tmp_path / "job").mkdir()
    return steps.JobContext(tmp_path / "job", time.monotonic() + 300, threading.Event())


def test_a_hang_a_crash_and_a_bug_each_cost_one_job(tmp_path):
    jobs = [
        python_job("hangs", HANG),
        python_job("crashes", "import os; print('last words'); os.kill(os.getpid(), 9)"),
        steps.Job("raises", 1, lambda context: 1 / 0),
        python_job("works", "pass")._replace(share=20),
    ]
    assert steps.run("1", jobs, tmp_path, seconds=20) == 2
    lines, files = left_behind(tmp_path)
    assert lines[1:] == [
        "FAIL hangs: status None",
        "FAIL crashes: status -9",
        "FAIL raises: ZeroDivisionError: division by zero",
        "ok   works: status 0",
        "Archive: step1.tar.gz",
    ]
    assert files["crashes/log.txt"].endswith(b"last words\n")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_stubborn_child_dies_with_a_worker_in_another_session(context, monkeypatch):
    monkeypatch.setattr(steps.processes, "GRACE_SECONDS", 0.1)
    code = (
        "import signal, subprocess, sys; signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        f"worker = subprocess.Popen([sys.executable, '-c', {HANG!r}], start_new_session=True)\n"
        "print('worker', worker.pid); worker.wait()"
    )
    log = context.folder / "log.txt"

    def started():
        return re.search(r"^worker (\d+)\n", log.read_text(), re.M)

    assert context.run([sys.executable, "-c", code], log, stalled=started) is None
    with pytest.raises((FileNotFoundError, ProcessLookupError)):
        while context.seconds_left:
            if ") Z " in pathlib.Path(f"/proc/{started()[1]}/stat").read_text():
                raise ProcessLookupError  # Dead, on a machine where nothing collects orphans.


def test_no_job_starts_after_the_deadline(tmp_path):
    overruns = steps.Job(
        "overruns", 1, lambda context: time.sleep(0.6) or steps.Result(True, "late")
    )
    assert steps.run("1", [overruns, python_job("next", "pass")], tmp_path, seconds=0.5) == 2
    assert left_behind(tmp_path)[0][1:3] == ["ok   overruns: late", "FAIL next: not run"]


def test_an_interrupted_step_leaves_its_archive(tmp_path):
    interrupts = f"import os; os.kill({os.getpid()}, {signal.SIGTERM:d}); {HANG}"
    jobs = [python_job("one", "pass"), python_job("two", interrupts), python_job("three", "pass")]
    assert steps.run("2", jobs, tmp_path, seconds=300) == 130
    lines, _ = left_behind(tmp_path)
    assert lines[0].endswith("interrupted")
    assert lines[1:4] == ["ok   one: status 0", "FAIL two: status None", "FAIL three: not run"]


def test_a_large_archive_keeps_the_results_and_an_earlier_archive_stays(tmp_path, monkeypatch):
    def writes(context):
        for name, size in (("results.json", 50_000), ("trace", 40_000), ("log.txt", 100)):
            (context.folder / name).write_bytes(np.random.default_rng(size).bytes(size))
        return steps.Result(True, "")

    monkeypatch.setattr(steps, "ARCHIVE_BYTES", 60_000)
    assert steps.run("1", [steps.Job("job", 1, writes)], tmp_path, seconds=60) == 0
    _, files = left_behind(tmp_path)
    assert {"job/results.json", "job/log.txt"} < set(files)
    assert files["left_out.txt"] == b"job/trace\n"
    steps.run("1", [steps.Job("job", 1, writes)], tmp_path, seconds=60)
    assert {path.name for path in tmp_path.glob("*.gz")} == {"step1.tar.gz", "step1-2.tar.gz"}


@pytest.mark.slow
@pytest.mark.weekly
def test_a_hung_or_crashed_test_costs_only_itself(context, tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "MAX_LANES", 1)
    (tmp_path / "test_planted.py").write_text(
        "import os, sys, time, pytest\n"
        "@pytest.mark.parametrize('case', range(4))\n"
        "def test_hangs(case): time.sleep(600)\n"
        "def test_crashes(): os._exit(1)\n"
        "def test_spoils_the_context(): sys.spoilt = True; raise OSError('CUDA_ERROR_UNKNOWN')\n"
        "def test_passes(): assert not hasattr(sys, 'spoilt')\n"
        "def test_needs_the_whole_card(request): assert request.config.option.lane == 'alone'\n"
    )
    chosen = [str(tmp_path / "test_planted.py"), f"--rootdir={tmp_path}"]
    ok, line = first_card.on_card_tests.run(context, chosen, limit=1.5)
    assert not ok
    tally = "2 timed out, 2 not run, 1 crashed, 1 failed, 1 passed, 1 passed only alone"
    assert set(line.split("; ")[0].split(", ")) == {"of 8 tests", *tally.split(", ")}
    assert "test_planted.py::test_crashes" in line


def test_a_test_file_that_cannot_be_imported_fails_the_job_and_the_rest_run(context, tmp_path):
    (tmp_path / "test_broken.py").write_text("import no_such_module\n")
    (tmp_path / "test_fine.py").write_text("def test_fine(): pass\n")
    result = first_card.on_card_tests.run(context, [str(tmp_path), f"--rootdir={tmp_path}"])
    assert result == (False, "of 1 tests, 1 passed; a test file could not be imported")


@pytest.mark.parametrize(
    ("status", "output", "word"),
    [
        (0, "ERROR SUMMARY: 0 errors", "clean"),
        (1, "ERROR SUMMARY: 32 errors", "faulty"),
        (0, "RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)", "faulty"),
        (1, "ERROR SUMMARY: 0 errors", "unchecked"),
        (None, "COMPUTE-SANITIZER", "unchecked"),
        (0, "COMPUTE-SANITIZER", "unchecked"),
        (1, "Error: Device not supported.\n========= ERROR SUMMARY: 2 errors", "unchecked"),
    ],
)
def test_only_a_finished_sanitizer_run_without_errors_is_clean(tmp_path, status, output, word):
    (log := tmp_path / "log.txt").write_text(f"========= {output}\n")
    assert checks.sanitizer_finding(status, log)[:2] == (word == "clean", word)


@pytest.mark.parametrize(
    ("value", "word"),
    [(1, "identical"), (1.004, "within rounding"), (2, "different"), (np.nan, "different")],
)
def test_the_card_is_compared_with_the_emulator_in_every_output(tmp_path, value, word):
    np.savez(tmp_path / "card", np.ones(4), np.array([1, value]), tolerances=[2**-7] * 2)
    np.savez(tmp_path / "emulator", np.ones(4), np.ones(2), tolerances=[2**-7] * 2)
    finding = checks.compare(tmp_path / "card.npz", tmp_path / "emulator.npz")
    assert finding[:2] == (word != "different", word)


def test_the_flags_for_a_card_choose_the_headline_cases():
    def chosen(arguments):
        options = flags.parse(arguments).options
        return selection.by_case(selection.select(selection.origins(options), options))

    found = chosen(runs.flags_for(list(runs.KERNELS.values()))) + chosen(
        runs.flags_for(runs.MODELS)
    )
    assert sorted(group[0].case.name for group in found) == sorted(one.case for one in HEADLINES)
    tuned = chosen(runs.TUNING)
    assert {group[0].case.name for group in tuned} == {one.case for one in runs.TUNED}
    assert {variant.name for group in tuned for variant in group} == {"pallas", "pallas_auto"}
    smoke = [group[0].origin.suite for group in chosen(runs.SMOKE)]
    assert smoke == ["sweep", "reduction", "attention"]


@pytest.mark.parametrize("card", [{"name": "h100"}, None])
def test_only_a_cards_run_gives_figures_a_worst_row_and_a_table(
    context, tmp_path, monkeypatch, card
):
    (shipped := tmp_path / "shipped.json").write_text("")
    monkeypatch.setattr(tuning, "TABLE", shipped)
    entry = tuning.Entry(card="h100", kernel="matmul", problem="p", config={}, jax="0", source="s")
    fast, slow = runs.TUNED[:2]

    def harness(command, *_):
        (context.folder / "latest").mkdir(exist_ok=True)
        rows = [
            Row(suite=one.suite, case=one.case, impl=one.impl, time_ms=ms, floor_ms=floor)
            for one, ms, floor in ((fast, 5.0, 4.0), (slow, 3.0, 1.0))
        ]
        store.Recorder(context.folder / "latest", {"card": card}, rows)
        if "--mode=tune" in command:
            tuning.store_entry(context.folder / "table.json", entry)
        return 0

    monkeypatch.setattr(steps.processes, "run", harness)
    assert ("3.00 ms" in runs.headlines_of("matmul")(context).line) == bool(card)
    assert runs.worst(context) == (card and (slow, 3.0))
    runs.tune(dataclasses.replace(context, rehearsal=True))
    assert not tuning.read_cache(shipped)
    assert runs.tune(context).ok == bool(card)
    assert tuning.read_cache(shipped) == (entry,) * bool(card)


@pytest.mark.parametrize("sweep", rankings.SWEEPS.values(), ids=rankings.SWEEPS)
def test_a_sweep_has_six_to_ten_configs_that_fit_an_h100(sweep):
    options = flags.parse(sweep.flags()).options
    variants = selection.select(selection.origins(options), options)
    configs = {tuning.choose(x.impl.tunable, hardware.H100, x.overrides)[0] for x in variants}
    assert 6 <= len(configs) == len(variants) <= 10


def swept(*pairs, card="h100"):
    """A run with a row for each pair of a measured and a predicted time, named a, b, c..."""
    rows = []
    for name, (measured, ms) in zip("abcdef", pairs, strict=False):
        prediction = {"limit": "HBM", "by": "simulator", "card": "h100"}
        prediction |= {"time_ms": ms, "low_ms": 0.85 * ms, "high_ms": 1.15 * ms} if ms else {}
        rows.append(Row(suite="s", case="c", impl=name, time_ms=measured, prediction=prediction))
    return store.Run({"card": card and {"name": card}}, rows)


def test_a_sweeps_line_has_the_correlation_the_loss_and_the_errors():
    # The predictions swap the two fastest of four, so Spearman's is 1 - 6 * 2 / (4 * 15).
    assert rankings.judge(swept((1.0, 1.1), (1.25, 1.0), (2.0, 2.0), (4.0, 6.0))) == (
        True,
        "rank correlation 0.80 over 4 configs, whose times span 4.00x; "
        "the predicted winner, b, was 25.0% slower than a; "
        "mean error 20%, worst +50%; 2 within their predicted ranges",
    )


@pytest.mark.parametrize(
    ("run", "ok", "said"),
    [
        (swept((1, 1), (2, 2), (3, 3)), True, "a, was the fastest"),
        (swept((1, 3), (2, 2), (3, 1)), True, "correlation -1.00"),
        (swept((1, 2), (2, 2), (3, 2)), True, "correlation undefined"),
        (swept((2, 2), (3, 3), (4, 4), (1, None)), True, "a, was 100.0% slower than d"),
        (swept((1, 1), (2, 2), (3, None), (None, 4)), False, "only 2 configs"),
        (swept((1, 1), (2, 2), (3, 3), card=None), False, "only 0 configs"),
        (swept((1, 1), (2, 2), (3, 3), card="h200"), False, "only 0 configs"),
    ],
)
def test_a_sweep_is_judged_on_the_rows_that_its_card_timed(run, ok, said):
    result = rankings.judge(run)
    assert result.ok == ok
    assert said in result.line


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.weekly
def test_a_sweep_on_the_fake_card_has_a_time_and_a_prediction_for_each_config(
    context, tmp_path, monkeypatch
):
    for name, value in fake_card.variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    bf16 = rankings.SWEEPS["bf16"]
    ok, line = rankings.job_for(bf16._replace(fields=bf16.fields | {"tile_n": (128,)}))(context)
    assert ok, line
    assert "over 3 configs" in line


def test_a_short_job_still_gives_each_phase_a_minute_and_caches_compiles(context, monkeypatch):
    started = []

    def harness(command, log, variables, overdue):
        started.append((flags.parse(command[3:]).options, variables))

    monkeypatch.setattr(steps.processes, "run", harness)
    runs.smoke(dataclasses.replace(context, deadline=time.monotonic() + 52))
    ((options, variables),) = started
    assert options.phase_timeout == 60 and options.timeout > options.budget
    assert variables["JAX_COMPILATION_CACHE_DIR"].startswith(os.environ["XDG_CACHE_HOME"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out=x", "name one step"),
        ("5 --out=x", "name one step"),
        ("1", "--out is missing"),
        ("1 --out=x --seconds=nan", "--seconds must be a positive number"),
        ("1 --out=x --only=tests", "the jobs of step 1 are smoke"),
        ("3 --out=x --worst=nothing", "--worst must be one of"),
        ("1 --out=x", "no NVIDIA card"),
        (f"1 --rehearse --out={os.devnull}", "it is not a folder"),
    ],
)
def test_bad_input_gets_one_message(monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UsageError, match=message):
        first_card.main(arguments.split())


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("name", checks.SAMPLES)
def test_each_sample_runs_in_the_emulator(name):
    with pallas_bench.emulate("h100"):
        outputs = checks.SAMPLES[name].run()
    assert outputs
    assert all(np.isfinite(x.astype("float32")).all() and x.any() for x in outputs)


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("step", "kept", "said"),
    [
        ("1", r"matmul/.*/results\.json", "worst: no headline kernel was timed on a card"),
        ("2", r"tests/tests\.jsonl", "memcheck: of 1 samples, 1 clean"),
        ("3", r"tuning/table\.json", "(predicted to be the worst): DRAM Throughput 12.50%"),
        ("4", r"int8/.*/results\.csv", "bf16: 2 configs were predicted"),
    ],
    ids="1234",
)
@pytest.mark.weekly
def test_the_rehearsal(tmp_path, step, kept, said):
    for name, text in (("compute-sanitizer", FAKE_SANITIZER), ("ncu", FAKE_NCU)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    table = tuning.TABLE.read_bytes()
    done = subprocess.run(
        [sys.executable, first_card.__file__, step, "--rehearse", "--out=out"],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines, files = left_behind(tmp_path / "out")
    assert lines == done.stdout.splitlines()
    assert lines[0].startswith(f"REHEARSAL of step {step}")
    assert said in done.stdout
    assert not re.search(r"\d (µs|us|ms)\b", done.stdout)
    assert any(re.fullmatch(kept, name) for name in files)
    assert tuning.TABLE.read_bytes() == table


@pytest.mark.slow
def test_an_on_card_test_that_skips_without_a_card_fails(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "gpu").mkdir()
    (tmp_path / "gpu/test_whole_file.py").write_text("import pytest; pytest.importorskip('absent')")
    (tmp_path / "gpu/test_planted.py").write_text(
        "import pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_runs(): pass\n"
        "def test_skips(): pytest.skip('it reads a clock')\n"
    )
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--emulate=13"]
    done = subprocess.run(
        [*command, "--continue-on-collection-errors"], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.search(r"1 failed, 1 passed, .*1 error", done.stdout), done.stdout
    assert "must run under --emulate" in done.stdout
