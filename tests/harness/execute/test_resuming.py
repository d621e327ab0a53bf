"""What `--resume` refuses to mix in one run, and resuming from another folder."""

import subprocess
import sys

import pytest

from pallas_bench.cli import flags
from pallas_bench.errors import UsageError
from pallas_bench.execute import context, selection
from pallas_bench.measure.device import Device
from support import PLANTED, command, environment

CPU = Device(platform="cpu", kind="CPU", memory_bytes=1, cache_bytes=1)
PROJECT = {
    "mine.py": """
import os
from my_package.inner import kernel

def imported_only_in_a_worker():
    import json, my_lazy_module as lazy
    return open("table.csv"), os.environ.get("MY_BLOCK")
""",
    "my_package/__init__.py": "",
    "my_package/inner/kernel.py": "def call():\n    from my_namespace import deep\n",
    "my_namespace/deep.py": "",
    "my_lazy_module.py": "",
    "table.csv": "1,2\n",
    "sizes.txt": "8x8x8\n",
    "weights/unet/config.json": "{}",
    "model.onnx": "graph",
    "model.onnx_data": "weights",
    "tuned.json": "",
}
FLAGS = "--cases=mine.py --suite=sweep,diffusion,onnx --sizes_file=sizes.txt --weights=weights"
FLAGS += " --onnx_models=model.onnx --tuning_cache=tuned.json"


@pytest.fixture
def describe(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # Or the test runner's own modules would be searched as the user's.
    for name, module in [*sys.modules.items()]:
        if "tests/" in str(getattr(module, "__dict__", {}).get("__file__")):
            monkeypatch.delitem(sys.modules, name)

    def described():
        options = flags.parse(FLAGS.split()).options
        return context.describe(CPU, options, selection.origins(options))

    return described


@pytest.mark.parametrize("name", PROJECT)
def test_an_edit_to_any_code_or_input_is_refused(tmp_path, describe, name):
    before = describe()
    with open(tmp_path / name, "a") as file:
        file.write("16x16x16\n")
    with pytest.raises(UsageError, match="were edited"):
        context.check_resumable(before, describe())


@pytest.mark.parametrize("name", ["MY_BLOCK", "JAX_DEFAULT_MATMUL_PRECISION", "XLA_FLAGS"])
def test_a_changed_variable_is_refused(describe, monkeypatch, name):
    before = describe()
    monkeypatch.setenv(name, "changed")
    with pytest.raises(UsageError, match=r"MY_BLOCK|JAX_\* variable|xla_flags"):
        context.check_resumable(before, describe())


def test_logs_and_other_scripts_may_change(tmp_path, describe):
    before = describe()
    for name in ("nohup.out", "plot.py", "my_package/notes.md", "weights/download.log"):
        (tmp_path / name).write_text("anything")
    context.check_resumable(before, describe())


@pytest.mark.slow
def test_a_gated_run_is_resumed_from_another_folder(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "mine.py").write_text((PLANTED / "sleepers.py").read_text())
    (project / "sizes.txt").write_text("8x8x8\n")
    given = ["--cases=mine.py", "--suite=sweep", "--sizes_file=sizes.txt", "--impls=mine"]
    given += ["--device=cpu", "--max_time=0.1"]

    def status(folder, *arguments):
        return subprocess.run(command(*arguments), cwd=folder, env=environment()).returncode

    assert status(project, *given) == 0
    gate = ["--baseline=runs/latest", "--threshold=100000%"]
    assert status(project, *given, *gate, "--budget=0.001") == 3
    assert status(tmp_path, "--resume=project/runs/latest", "--benchmark_out=out.json") == 0
    assert (tmp_path / "out.json").exists()
    assert (project / "runs/latest/summary.md").read_text().startswith("**Passed")
