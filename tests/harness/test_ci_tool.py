"""Users' cases, gates, resuming, history, uploads and profiles, through the real commands."""

import json
import re
import subprocess

import jax
import jax.numpy as jnp
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import pallas_bench as pb
from pallas_bench import main
from pallas_bench.errors import UsageError
from pallas_bench.execute import devices
from pallas_bench.execute.worker import Worker
from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_bench.report import __main__ as report
from pallas_bench.results import store
from support import PLANTED, ROOT, bench, command, environment

SLEEPERS = f"--cases={PLANTED / 'sleepers.py'}"
EXAMPLE = f"--cases={ROOT / 'examples/custom_kernel.py'}"


@pytest.mark.compiles
@pytest.mark.slow
def test_the_example_gets_all_that_our_kernels_get(tmp_path):
    run = bench(tmp_path, EXAMPLE, "--profile")
    assert run.status == 0
    assert run.row("axpy_4194304", "pallas")["code"]["registers"] > 0
    small = run.row("axpy_4194304@16384", "pallas")
    assert (small["status"], small["interpreted"], small["config"]) == ("ok", True, {"block": 2048})
    assert len(list(run.folder.glob("profile/custom_kernel/*/plugins/profile/*/*.xplane.pb"))) == 2
    tuned = bench(tmp_path, EXAMPLE, "--mode=tune")
    assert (tuned.status, tuned.rows[-1]["trial"]) == (0, "predicted_best")


@pytest.mark.compiles
@pytest.mark.slow
def test_inspect_fails_on_a_spill(tmp_path):
    flags = [f"--cases={PLANTED / 'faults.py'}", "--mode=inspect"]
    assert bench(tmp_path, *flags, "--benchmark_filter=spills").status == 2
    assert bench(tmp_path, *flags, "--benchmark_filter=sound").status == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("x = 1\ny = (\n", r"mine.py, line 2: SyntaxError"),
        ("import json\n\njson.loads('{')\n", r"mine.py, line 3: JSONDecodeError.*\n    json.loads"),
        (
            "import pallas_bench as pb\npb.Case('c', ['x'], [])",
            "line 2: ValueError: Case 'c': inputs",
        ),
        ("raise SystemExit(0)", "line 1: SystemExit"),
        ("", "defines no Case"),
        ("CASES = [1]", "holds a int"),
    ],
)
def test_an_error_in_the_file_shows_the_users_line(tmp_path, text, words):
    (tmp_path / "mine.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.raises(UsageError, match=words):
        main.main([f"--cases={tmp_path / 'mine.py'}"])


@pytest.mark.slow
def test_one_call_from_a_notebook(tmp_path):
    factor = 3  # A closure, which no worker could import.
    impls = [pb.Impl("xla", lambda x: factor * x), pb.Impl("<sum>", lambda x: x + x + x)]
    case = pb.Case("a|b", [jax.ShapeDtypeStruct((64,), jnp.float32)], impls, flops=64)
    rows = pb.run([case], logdir=tmp_path, device="cpu", min_speedup=1000)
    assert [(row.impl, row.status) for row in rows] == [("xla", "ok"), ("<sum>", "ok")]
    assert rows.status == 3 and (rows.folder / "notebook.png").exists()
    assert "<td>&lt;sum&gt;</td>" in rows._repr_html_()
    assert "judged 1 of 1" in repr(rows)
    with pytest.raises(ValueError, match="two cases are named"):
        pb.run([case, case])


@pytest.mark.slow
def test_a_regression_is_confirmed_and_json_is_alone_on_stdout(tmp_path):
    first = bench(tmp_path, SLEEPERS, "--benchmark_repetitions=5")
    pinned = first.folder / "results.json"
    stored = json.loads(pinned.read_text())
    for row in stored["rows"]:  # A baseline that no call can match, so no clock decides this test.
        row["time_ms"], row["samples_ms"] = 1e-6, [1e-6] * 5
    pinned.write_text(json.dumps(stored))
    out = tmp_path / "out.csv"
    formats = ["--benchmark_format=json", f"--benchmark_out={out}", "--benchmark_out_format=csv"]
    aggregates = ["--benchmark_repetitions=5", "--benchmark_display_aggregates_only"]
    run = bench(tmp_path, SLEEPERS, f"--baseline={tmp_path / 'latest'}", *formats, *aggregates)
    assert run.status == 3
    assert "in a fresh process" in run.stderr
    assert "FAILED, judged 2 of 2 rows: 2 slower" in (run.folder / "summary.md").read_text()
    assert [entry["run_type"] for entry in json.loads(run.stdout)["benchmarks"]] == [
        "aggregate"
    ] * 4
    assert len(out.read_text().splitlines()) == 1 + 5 + 4

    stored["context"]["device"] = "another"
    pinned.write_text(json.dumps(stored))
    refused = bench(tmp_path, SLEEPERS, f"--baseline={pinned}")
    assert refused.status == 1 and "different devices" in refused.stderr
    assert refused.folder == run.folder


@pytest.mark.slow
def test_a_killed_run_resumes_and_history_is_rebuilt(tmp_path, capsys):
    logdir = tmp_path / "runs"
    argv = command(
        SLEEPERS,
        f"--logdir={logdir}",
        "--device=cpu",
        "--max_time=0.1",
        "--benchmark_repetitions=40",
    )
    pipes = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, env=environment(CASE_COUNT="6"), **pipes) as process:
        next(line for line in process.stderr if "case 0" in line)
        with (
            pytest.raises(UsageError, match="still being written"),
            store.in_use(logdir / "latest"),
        ):
            pass
        process.kill()
    before = store.load(logdir / "latest").rows
    assert 0 < len(before) < 12
    with pytest.raises(UsageError, match="keeps the run's own --seed"):
        main.main(["--resume", f"--logdir={logdir}", "--seed=1"])
    with pytest.raises(UsageError, match="is the run that is being resumed"):
        main.main(["--resume", f"--logdir={logdir}", f"--baseline={(logdir / 'latest').resolve()}"])

    run = bench(logdir, "--resume", CASE_COUNT="6")
    assert run.status == 0, run.stderr
    assert [row["status"] for row in run.rows] == ["ok"] * 12
    assert store.load(run.folder).rows[: len(before)] == before
    assert len(list(logdir.glob("*.sha_*"))) == 1

    history, old = tmp_path / "history", ROOT / "tests/formats/results_1.json"
    for _ in range(2):
        assert report.main([str(run.folder), str(old), f"--logdir={history}"]) == 0
    assert re.findall(r"step (\d): \w+, commit \w+", capsys.readouterr().out) == ["1", "2"] * 2
    for root in (history, logdir):
        (mine,) = root.glob("tensorboard/*/mine")
        events = EventAccumulator(str(mine), size_guidance={"tensors": 0}).Reload()
        assert [len(events.Tensors(f"sleepers/case {i}/speedup")) for i in range(6)] == [1] * 6


@pytest.mark.slow
def test_upload_and_a_failed_one(tmp_path):
    pytest.importorskip("fsspec")
    (tmp_path / "blocked").touch()
    flags = ["--suite=sweep", "--shapes=8x8x8", "--impls=xla"]
    run = bench(tmp_path / "runs", *flags, f"--upload=file://{tmp_path}/blocked/secret")
    assert run.status == 1 and "The run is kept in" in run.stderr
    assert "secret" not in (run.folder / "results.json").read_text()
    bucket = tmp_path / "bucket"
    assert (
        report.main([str(run.folder), f"--logdir={tmp_path}/runs", f"--upload=file://{bucket}"])
        == 0
    )
    assert {p.name for p in (bucket / run.folder.name).iterdir()} == {
        p.name for p in run.folder.iterdir()
    }
    (stable,) = bucket.glob("CPU*/matmul.png")
    assert stable.read_bytes() == (run.folder / "sweep.png").read_bytes()
    with pytest.raises(UsageError, match="Protocol not known"):
        main.main([*flags, "--upload=nowhere://x"])


@pytest.mark.slow
def test_runs_that_share_a_logdir_do_not_collide(tmp_path):
    argv = command(SLEEPERS, f"--logdir={tmp_path}", "--device=cpu", "--max_time=0.1")
    runs = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert [len(store.load(folder).rows) for folder in tmp_path.glob("*.sha_*")] == [2, 2]
    assert len((tmp_path / "tensorboard/steps.txt").read_text().splitlines()) == 2


def test_each_local_card_of_the_first_kind_gets_a_worker(tmp_path, monkeypatch):
    card = device.Device(
        platform="gpu", kind="k", memory_bytes=1, cache_bytes=1, capability=9.0, indices=(0, 2)
    )
    monkeypatch.setattr(Worker, "device", lambda _: card)
    monkeypatch.setattr(device, "nvidia_present", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,GPU-6")
    pool, _ = devices.open_pool(Options(), tmp_path / "log", None)
    assert [w._launch.variables["CUDA_VISIBLE_DEVICES"] for w in pool._workers] == ["4", "GPU-6"]
