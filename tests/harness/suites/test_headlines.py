"""The first run on a card, and the page that it fills."""

import pathlib
import re
import shlex
import subprocess
import sys

from pallas_bench.cli import flags
from pallas_bench.execute import planning, selection
from pallas_bench.measure.device import Device
from pallas_bench.results import store
from pallas_bench.results.rows import Row
from pallas_bench.suites.headlines import HEADLINES
from pallas_kernels.hardware import H100
from support import ROOT

PAGE = (ROOT / "docs/performance.md").read_text("utf-8")


def test_the_documented_commands_time_every_headline_first():
    card = Device(platform="gpu", kind="H100", memory_bytes=2**36, cache_bytes=1, card=H100)
    planned = []
    for command in re.findall(r"pallas_bench\.main (.*--device=gpu.*)", PAGE):
        options = flags.parse(shlex.split(command, comments=True)).options
        # No headline is in the suite that would download a model.
        origins = [origin for origin in selection.origins(options) if origin.suite != "onnx"]
        planner = planning.Planner(card, options, pathlib.Path())
        tasks = planner.plan(selection.select(origins, options)).on_device
        planned.append([[row.key for row in task.rows] for task in tasks])
    everything, (seven_billion,) = planned
    keys = [(one.suite, one.case, one.impl) for one in HEADLINES]
    (own_run,) = (key for key in keys if key in seven_billion)
    keys.remove(own_run)
    assert [key in task for key, task in zip(keys, everything, strict=False)] == [True] * len(keys)


def update(tmp_path, rows, **context):
    (page := tmp_path / "page.md").write_text(PAGE, "utf-8")
    (readme := tmp_path / "readme.md").write_text((ROOT / "README.md").read_text("utf-8"), "utf-8")
    store.Recorder(tmp_path, {"mode": "bench", "device": "A|card", **context}, rows)
    command = [sys.executable, ROOT / "benchmarks/update_performance.py", tmp_path]
    done = subprocess.run(
        [*command, f"--page={page}", f"--readme={readme}"], capture_output=True, text=True
    )
    return done, page.read_text("utf-8")


def timed(title, **fields):
    (one,) = (headline for headline in HEADLINES if headline.title == title)
    return Row(suite=one.suite, case=one.case, impl=one.impl, time_ms=2, samples_ms=[2], **fields)


def test_a_card_fills_only_its_own_cells(tmp_path):
    rows = [
        timed("bf16, 8192³", tflops=123.0, speedup=0.5),
        timed("GPT-2 training", extra={"tokens_per_s": 4567}, warnings=["throttled"]),
        timed("bf16, 4096³", tflops=1.0, interpreted=True),
    ]
    done, page = update(tmp_path, rows, card={"name": "h100"}, commit="abcdef0123")
    assert done.returncode == 0, done.stderr
    changed = [
        new for old, new in zip(PAGE.split("\n"), page.split("\n"), strict=True) if old != new
    ]
    provenance, matmul, training = changed
    assert provenance.startswith("**Measured:** on A&#124;card") and "abcdef0," in provenance
    assert matmul.endswith("| 2.00 ms, 123 TFLOP/s | 0.50x |")
    assert training.endswith("| 2.00 ms, 4,567 tokens/s (flagged) | |")
    assert "| 2.00 ms, 123 TFLOP/s | 0.50x |\n" in (tmp_path / "readme.md").read_text("utf-8")


def test_a_cpu_run_is_refused_and_changes_nothing(tmp_path):
    done, page = update(tmp_path, [timed("bf16, 8192³", tflops=1.0)], card=None)
    assert (done.returncode, page) == (1, PAGE)
    assert "no benchmark run on a Hopper card" in done.stderr


def test_an_inspection_fills_the_predicted_cells_and_the_readme(tmp_path):
    def compiled(title, ms, impl=None, **more):
        (one,) = (headline for headline in HEADLINES if headline.title == title)
        row = Row(suite=one.suite, case=one.case, impl=impl or one.impl, code={"launches": 1})
        row.prediction = {"time_ms": ms, "low_ms": ms / 2, "high_ms": 2 * ms, "limit": "L2"} | more
        row.flops, row.floor_ms = 10**12, 4
        return row

    rows = [
        compiled("bf16, 8192³", 1),
        compiled("bf16, 8192³", 5, "xla"),
        compiled("tf32, 1024³", 1, refused="it uses atom.cas"),
        compiled("GPT-2 training", 1),
    ]
    done, page = update(tmp_path, rows, mode="inspect", commit="abcdef0123")
    assert done.returncode == 0, done.stderr
    changed = (line for line in page.split("\n") if line not in PAGE.split("\n"))
    provenance, refused, matmul, training = changed
    assert provenance.startswith("**Predicted:** for an H100") and "abcdef0," in provenance
    assert refused.startswith("| tf32, 1024³ | roofline only | | | | XLA")
    cells = "| bf16, 8192³ | 1000 TFLOP/s (500-2000) | 200 TFLOP/s (100-400) | predicted faster |"
    assert matmul.startswith(f"{cells} L2 |") and matmul.endswith("| | |")
    assert training.endswith("XLA | 4.00 ms | | |")
    assert f"{cells} fast.cu" in (tmp_path / "readme.md").read_text("utf-8")
