"""The built-in suites through the real command, and what they leave behind."""

import csv
import json
import os
import re
import subprocess

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from pallas_bench import main
from pallas_bench.errors import UsageError
from pallas_bench.measure import device
from support import bench, command

F32 = "f32_matmul_m=1024,n=1024,k=1024,stages=4,tile_m=128,tile_n=128"
F16 = "f16_matmul_m=4096,n=4096,k=4096"


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()


@pytest.mark.compiles
@pytest.mark.slow
def test_two_runs_of_a_matmul_case(tmp_path):
    flags = ["--suite=matmul", f"--benchmark_filter={F32}"]
    run = bench(tmp_path, *flags, device="cpu" if device.nvidia_present() else "auto")
    assert run.status == 0, run.stderr
    assert not re.search(
        "cuda|Traceback|\x1b", run.stderr + (run.folder / "log.txt").read_text(), re.I
    )
    assert max(map(len, run.stdout.split("Every row:")[0].splitlines())) <= 100
    assert re.fullmatch(r"\d{4}-\d\d-\d\d\.sha_\w+\.timestamp_\d+", run.folder.name)
    files = {"results.json", "results.csv", "medians.json", "summary.md", "log.txt", "matmul.png"}
    assert {path.name for path in run.folder.iterdir()} == files | {"matmul.measured.png"}
    with open(run.folder / "results.csv") as file:
        assert [row["impl"] for row in csv.DictReader(file)] == [row["impl"] for row in run.rows]

    small = f"{F32}@256x512x320"
    compiled, checked = run.row(F32, "pallas"), run.row(small, "pallas")
    assert (compiled["status"], compiled["code"]["spill_bytes"]) == ("compiled", 0)
    assert {"stages": 4, "tile_m": 128, "tile_n": 128}.items() <= compiled["config"].items()
    assert checked["config"] == compiled["config"]
    assert (checked["status"], checked["interpreted"]) == ("ok", True)
    assert (checked["checked_on"], compiled["checked_on"]) == ("emulator", None)
    assert checked["time_ms"] is checked["tflops"] is checked["speedup"] is None
    assert run.row(F32, "pallas_auto")["config_source"] == "heuristic"
    assert run.row(F32, "jax_pallas")["status"] == "unsupported"
    xla, numpy = run.row(F32, "xla"), run.row(F32, "numpy")
    assert "1 core" in xla["device"] or not hasattr(os, "sched_getaffinity")
    assert numpy["speedup"] == pytest.approx(xla["time_ms"] / numpy["time_ms"])
    assert numpy["tflops"] == pytest.approx(2 * 1024**3 / numpy["time_ms"] / 1e9)

    again = bench(
        tmp_path, *flags, "--impls=xla,pallas", "--time_interpreted", "--benchmark_repetitions=2"
    )
    assert again.status == 0
    assert again.row(small, "pallas")["speedup"] > 0
    assert re.search(r"pallas .* interpreted", again.stdout)
    (cpu,) = (tmp_path / "tensorboard").glob("CPU*")
    points = events(cpu / "xla").Tensors(f"matmul/{F32}/tflops")
    assert [point.step for point in points] == [1, 2]
    assert make_ndarray(points[0].tensor_proto) == pytest.approx(xla["tflops"])
    assert not (cpu / "pallas").exists()
    rehearsed = events(tmp_path / "tensorboard/interpreter (not a GPU time)/pallas")
    assert f"matmul/{small}/speedup" in rehearsed.Tags()["tensors"]
    assert "matmul, plots/matmul" in events(cpu).Tags()["tensors"]
    answers = events(tmp_path / "tensorboard/answers").Tags()["tensors"]
    assert {"0 Latest run/1 Verdict", "answer", "context", "table"} <= set(answers)


@pytest.mark.compiles
@pytest.mark.slow
def test_inspect_saves_the_code(tmp_path):
    run = bench(tmp_path, "--suite=matmul", "--mode=inspect", "--benchmark_filter=^f16")
    assert run.status == 0
    folder = run.folder / "code/matmul" / F16
    assert "HGMMA" in (folder / "pallas.sass").read_text()
    assert "wgmma" in (folder / "jax_pallas.ptx").read_text()
    assert "dot" in (folder / "xla.hlo").read_text()
    row = run.row(F16, "pallas")
    assert row["floor_ms"] == pytest.approx(2 * 4096**3 / 798e9)
    assert row["prediction"]["slot_use"] == pytest.approx(512 / 528)
    assert "tensor cores" in run.stdout
    assert not any(row["time_ms"] for row in run.rows)


@pytest.mark.compiles
@pytest.mark.slow
def test_config_runs_every_combination(tmp_path):
    sweep = ["--config=stages=2,17", "--config=tile_m=64,100"]
    run = bench(tmp_path, "--suite=sweep", "--shapes=64x64x128", "--impls=pallas", *sweep)
    assert run.status == 0
    assert [row["status"] for row in run.rows] == ["ok", *["unsupported"] * 3]
    assert "stages=17" in run.rows[2]["message"]
    assert (run.folder / "sweep.config.png").exists()
    assert "best by prediction" in run.stdout
    names = {}
    exec(
        "import pallas_kernels as pk\n" + re.search(r"config = .*?\n\)", run.stdout, re.S)[0], names
    )
    assert names["config"] == names["pk"].MatmulConfig(**run.rows[0]["config"])


@pytest.mark.compiles
@pytest.mark.slow
def test_tuning_without_a_card_ranks_by_prediction_and_stores_nothing(tmp_path):
    cache = tmp_path / "cache.json"
    flags = ["--mode=tune", "--tune_candidates=2", f"--tuning_cache={cache}"]
    run = bench(tmp_path, "--suite=sweep", "--shapes=64x128x128", "--impls=pallas", *flags)
    assert run.status == 0
    *tried, best = run.rows
    assert [row["trial"] for row in run.rows] == ["candidate", "candidate", "predicted_best"]
    assert best["prediction"]["time_ms"] == min(row["prediction"]["time_ms"] for row in tried)
    assert best["checked_on"] == "emulator" and not any(row["time_ms"] for row in run.rows)
    assert "not measured; best by prediction" in run.stdout and not cache.exists()


@pytest.mark.compiles
@pytest.mark.slow
def test_sweep_emulates_small_shapes_whole_and_large_ones_on_a_stand_in(tmp_path):
    sizes = tmp_path / "sizes.txt"
    sizes.write_text("18x32x96\n2x8x16x32\n8192x8192x8192\n")
    damaged = tmp_path / "cache.json"
    damaged.write_text("{")
    flags = [f"--sizes_file={sizes}", "--dtypes=bf16_i8", f"--tuning_cache={damaged}"]
    run = bench(tmp_path, "--suite=sweep", *flags, "--impls=pallas,xla", "--jax_enable_x64")
    assert run.status == 0, run.stdout
    assert [row["status"] for row in run.rows] == [*["ok"] * 4, "skipped", "compiled", "ok"]
    assert "3 of 3 Pallas kernels are right" in run.stdout
    assert "damaged" in run.stdout
    assert (run.folder / "sweep.png").exists() and (run.folder / "sweep.roofline.png").exists()
    context = json.loads((run.folder / "results.json").read_text())["context"]
    assert context["flags"]["jax_flags"] == ["--jax_enable_x64"]


def test_help_and_bad_flags_exit_as_documented():
    shown = subprocess.run(command("--help"), capture_output=True, text=True)
    assert shown.returncode == 0
    assert "--benchmark_filter" in shown.stdout and "Examples" in shown.stdout
    refused = subprocess.run(command("--suite=matmull"), capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert re.fullmatch("error: unknown suite 'matmull'; choose from matmul.*\n", refused.stderr)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--suite is missing"),
        ("matmul", "unexpected argument 'matmul'"),
        ("--suite=matmul --benchmark_filter=nothing", "matches none of the 14 cases"),
        ("--suite=matmul --benchmark_filter=(", "no regular expression"),
        ("--suite=matmul --log_dir=x", "did you mean --logdir"),
        ("--suite=matmul --logdir=/dev/null/runs", "cannot write to --logdir /dev/null/runs"),
        ("--suite=matmul --impls=palas", "no chosen case has 'palas'"),
        ("--suite=matmul --mode=fast", "--mode"),
        ("--suite=matmul --timeout=nan", "--timeout must be a positive number"),
        ("--suite=matmul --config=stage=2", "the fields are stages, tile_m"),
        ("--suite=matmul --config=stages=two", "stages must be a positive integer"),
        ("--suite=matmul --config=stages=2,tile_m=64", "one field a flag"),
        ("--suite=matmul --jax_nonsense=1", "has no flag --jax_nonsense"),
        ("--suite=matmul --jax_default_matmul_precision=best", "jax_default_matmul_precision"),
        ("--suite=matmul --flagfile=missing.txt", "cannot read --flagfile missing.txt"),
        ("--suite=matmul --shapes=1x1x1", "--shapes is for --suite=sweep"),
        ("--suite=matmul --mode=tune --impls=xla", "no chosen implementation offers"),
        ("--suite=sweep --shapes=4x4", "'4x4' is not MxNxK"),
        ("--suite=sweep --dtypes=f8", "unknown type 'f8'"),
        ("--suite=sweep --shapes=999999x999999x8", "needs 2,000,027,999,970 bytes"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_run(flags, words, tmp_path):
    with pytest.raises(UsageError, match=re.escape(words)) as raised:
        main.main([f"--logdir={tmp_path}", *flags.split()])
    assert "\n" not in str(raised.value)
    assert not list(tmp_path.iterdir())


def test_device_gpu_fails_without_one(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(UsageError, match="--device=gpu, but JAX found no GPU"):
        main.main(["--suite=matmul", "--device=gpu", f"--logdir={tmp_path}"])


@pytest.mark.slow
def test_a_card_that_jax_cannot_use_gets_the_install_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(device, "nvidia_present", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (
        main.main(["--suite=sweep", "--shapes=8x8x8", "--impls=xla", f"--logdir={tmp_path}"]) == 0
    )
    assert re.search("NVIDIA CARD THAT JAX IS NOT USING.*--extra cuda", capsys.readouterr().err)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_flagfile_lists_the_cases_of_jaxs_benchmark(tmp_path, capsys, encoding):
    file = tmp_path / "flags"
    text = "# ours\r\n\r\n  --suite=MatMul \r\n--benchmark_filter=stages\r\n--benchmark_list_tests"
    file.write_bytes(text.encode(encoding))
    assert main.main([f"--flagfile={file}"]) == 0
    names = capsys.readouterr().out.split()
    assert len(names) == 7
    assert {F32, "bf16_i8_matmul_m=64,n=5760,k=6144,stages=4,tile_m=64"} <= set(names)
