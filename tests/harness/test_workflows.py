"""Runs every command of the workflows, narrowed to one small case on the CPU."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, environment

yaml = pytest.importorskip("yaml")
WORKFLOWS = ROOT / ".github/workflows"
# Stands in for uv: `run` uses this environment, and installing is only resolved, in CI.
FAKE_UV = f"""#!{sys.executable}
import os, sys
action, *rest = sys.argv[1:]
if action != "run":
    real = os.environ.get("REAL_UV")
    os.chdir({str(ROOT)!r})
    sys.exit(real and os.execv(real, [real, action, *rest, "--dry-run", "--quiet"]) or 0)
while rest[0].startswith("--"):
    del rest[: 1 if rest[0] == "--no-sync" else 2]
program = rest[1:] if rest[0] == "python" else ["-m", *rest]
os.execv(sys.executable, [sys.executable, *program])
"""
NARROW = "--device=cpu --benchmark_filter=^(dispatch_negate_one_element|bf16_128x128x128)$"


def jobs(name):
    return yaml.safe_load((WORKFLOWS / name).read_text())["jobs"]


@pytest.fixture
def run_job(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/uv").write_text(FAKE_UV)
    (tmp_path / "bin/uv").chmod(0o755)
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")

    def run(job, flags=f"{NARROW} --impls=xla --max_time=0.1", **variables):
        fixed = {name: value for name, value in job.get("env", {}).items() if "${{" not in value}
        env = environment(
            PATH=f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
            GITHUB_STEP_SUMMARY=str(tmp_path / "summary.md"),
            REAL_UV=os.environ.get("UV", "") if os.environ.get("CI") else "",
            BENCH_FLAGS=flags,
            HF_HUB_OFFLINE="1",
            **fixed | variables,
        )
        scripts = [step["run"] for step in job["steps"] if "run" in step]
        return [
            subprocess.run(["bash", "-e", "-c", s], cwd=tmp_path, env=env).returncode
            for s in scripts
        ]

    return run


def test_every_job_is_covered_here():
    names = {path.name: list(jobs(path.name)) for path in WORKFLOWS.iterdir()}
    assert names == {
        "ci.yml": ["test"],  # It runs .ci/run, which runs these tests.
        "benchmark.yml": ["nvidia", "amd", "macos"],
        "nightly.yml": ["compile", "cpu", "gpu", "publish"],
        "weekly.yml": ["test", "all"],
    }


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint():
    subprocess.run(["actionlint"], cwd=ROOT, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nvidia", "amd", "macos"])
@pytest.mark.weekly
def test_a_first_run_says_that_it_judged_nothing(run_job, tmp_path, name):
    assert run_job(jobs("benchmark.yml")[name]) == [3]
    summary = (tmp_path / "summary.md").read_text()
    assert f"NOT JUDGED: there is no baselines/{name}.json" in summary
    assert "dispatch_negate_one_element" in summary


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.weekly
def test_the_nightly_chain(run_job, tmp_path):
    nightly = jobs("nightly.yml")
    assert run_job(nightly["compile"], NARROW) == [0]
    assert run_job(nightly["cpu"]) == [3]  # It has no baseline yet.
    # A promoted baseline that nothing can match.
    promoted = json.loads((tmp_path / "runs/latest/results.json").read_text())
    promoted["rows"][0] |= {"time_ms": 1e-6, "samples_ms": [1e-6] * 5}
    (tmp_path / "baselines").mkdir()
    (tmp_path / "baselines/nightly-nvidia.json").write_text(json.dumps(promoted))
    assert run_job(nightly["gpu"]) == [3]
    assert "1 slower" in (tmp_path / "summary.md").read_text()

    folder = (tmp_path / "runs/latest").resolve()
    shutil.copytree(folder, tmp_path / "saved/run-nightly-nvidia" / folder.name)
    assert run_job(nightly["publish"], UPLOAD_URL=f"file://{tmp_path}/a bucket") == [0]
    assert (tmp_path / "a bucket" / folder.name / "results.json").exists()
    assert list(tmp_path.glob("history/tensorboard/*/xla/events*"))


@pytest.mark.parametrize(("pinned", "status"), [(True, 0), (False, 3)])
def test_a_job_passes_only_if_it_was_judged(run_job, tmp_path, pinned, status):
    (tmp_path / "bin/uv").write_text("#!/bin/sh\n")  # A run that succeeds and makes no folder.
    (tmp_path / "runs/earlier").mkdir(parents=True)
    (tmp_path / "runs/earlier/summary.md").write_text("Passed")
    (tmp_path / "runs/latest").symlink_to("earlier")
    (tmp_path / "summary.md").touch()
    (tmp_path / "baselines").mkdir()
    (tmp_path / "baselines" / ("nvidia.json" if pinned else "other.json")).touch()
    assert run_job(jobs("benchmark.yml")["nvidia"]) == [status]
    assert "Passed" not in (tmp_path / "summary.md").read_text()


@pytest.mark.slow
def test_the_weekly_job(run_job):
    one_test = f"-n0 {ROOT / 'tests/harness/report/test_google_benchmark.py'}"
    assert run_job(jobs("weekly.yml")["test"], PYTEST_ADDOPTS=one_test) == [0, 0, 0]
