"""The first run on a card, and the page that it fills."""

import functools
import pathlib
import re
import sys

import pytest

from pallas_bench.cli import flags
from pallas_bench.errors import UsageError
from pallas_bench.execute import planning, selection
from pallas_bench.measure.device import Device
from pallas_bench.results import store
from pallas_bench.results.rows import Row
from pallas_bench.suites.headlines import HEADLINES
from pallas_kernels.hardware import H100
from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import update_performance
from published import headline_times
from published.best_times import Times
from published.comparison import Comparison, Pair
from published.groups import GROUPS
from published.our_times import Predicted
from published.problems import Matmul, Published

PAGE = (ROOT / "docs/performance.md").read_text("utf-8")


@pytest.mark.slow
def test_a_budget_times_every_headline_first():
    card = Device(platform="gpu", kind="H100", memory_bytes=2**36, cache_bytes=1, card=H100)
    planned = []
    for command in (
        "--suite=all --device=gpu --weights=random --budget=600",
        "--suite=llama --device=gpu --weights=random:llama-7b --benchmark_filter=decode",
    ):
        options = flags.parse(command.split()).options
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


@pytest.fixture
def update(tmp_path, monkeypatch):
    """Runs the script on copies of the pages, with made-up published times, and returns both."""
    page, readme = tmp_path / "page.md", tmp_path / "readme.md"
    page.write_text(PAGE, "utf-8")
    readme.write_text((ROOT / "README.md").read_text("utf-8"), "utf-8")
    for title, (_, problem) in headline_times.IN_THE_DATA.items():
        at_400_tflops = Published("h100", problem, problem.flops / 400e12, "cuBLAS", warm=False)
        times = functools.partial(Times, [at_400_tflops])
        monkeypatch.setitem(headline_times.IN_THE_DATA, title, (times, problem))

    def run(rows, **context):
        store.Recorder(tmp_path, {"mode": "bench", "device": "A|card", **context}, rows)
        update_performance.main([str(tmp_path), f"--page={page}", f"--readme={readme}"])
        return page.read_text("utf-8"), readme.read_text("utf-8")

    return run


def cells(page, title):
    (line,) = (line for line in page.splitlines() if line.startswith(f"| {title} |"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def timed(title, **fields):
    (one,) = (headline for headline in HEADLINES if headline.title == title)
    return Row(suite=one.suite, case=one.case, impl=one.impl, time_ms=2, samples_ms=[2], **fields)


def compiled(title, ms, impl=None, **more):
    (one,) = (headline for headline in HEADLINES if headline.title == title)
    row = Row(suite=one.suite, case=one.case, impl=impl or one.impl, code={"launches": 1})
    row.prediction = {"time_ms": ms, "low_ms": ms / 2, "high_ms": 2 * ms, "limit": "L2"} | more
    row.flops, row.floor_ms = 10**12, 4
    return row


def test_a_card_fills_only_its_own_cells(update):
    rows = [
        timed("bf16, 8192³", tflops=123.0, speedup=0.5),
        timed("GPT-2 training", extra={"tokens_per_s": 4567}, warnings=["throttled"]),
        timed("bf16, 4096³", tflops=1.0, interpreted=True),
    ]
    page, readme = update(rows, card={"name": "h100"}, commit="abcdef0123")
    (provenance,) = re.findall(r"^\*\*Measured\*\* .*", page, re.MULTILINE)
    assert "on A&#124;card" in provenance and "abcdef0," in provenance
    measured = "2.00 ms, 123 TFLOP/s, 0.50x XLA"
    assert cells(page, "bf16, 8192³") == [*cells(PAGE, "bf16, 8192³"), measured]
    assert cells(page, "bf16, 4096³") == [*cells(PAGE, "bf16, 4096³"), ""]
    assert cells(page, "GPT-2 training")[-1] == "2.00 ms, 4,567 tokens/s (flagged)"
    assert cells(page, "Gated bf16") == cells(PAGE, "Gated bf16")
    assert cells(readme, "bf16 matmul, 8192³")[-1] == measured


def test_a_column_of_measurements_lasts_only_while_a_run_fills_it(update):
    update([timed("bf16, 8192³", tflops=123.0)], card={"name": "h100"})
    training = timed("GPT-2 training", extra={"tokens_per_s": 4567})
    page, readme = update([training], card={"name": "h100"})
    assert page.count("Ours, measured") == page.count("**Measured**") == 1
    assert cells(page, "bf16, 8192³") == cells(PAGE, "bf16, 8192³")
    assert "Ours, measured" not in readme


def test_the_readme_repeats_the_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert update_performance.with_headlines(readme, PAGE) == readme


def test_a_cpu_run_is_refused_and_changes_nothing(update, tmp_path):
    with pytest.raises(UsageError, match="no benchmark run on a Hopper card"):
        update([timed("bf16, 8192³", tflops=1.0)], card=None)
    assert (tmp_path / "page.md").read_text("utf-8") == PAGE


def test_an_inspection_fills_the_predicted_cells_and_the_readme(update):
    rows = [
        compiled("bf16, 8192³", 1),
        compiled("bf16, 8192³", 5, "xla"),
        compiled("bf16, 4096³", 10),
        compiled("bf16, 4096³", 1, "xla"),
        compiled("bf16×int8 packed, 7040×12160×6144", 1),
        compiled("bf16×int8 packed, 7040×12160×6144", 2, "xla"),
        compiled("tf32, 1024³", 1, refused="it uses atom.cas"),
        compiled("GPT-2 training", 1),
    ]
    page, readme = update(rows, mode="inspect", commit="abcdef0123")
    assert re.search(r"^\*\*Predicted\*\* .* at commit abcdef0,", page, re.MULTILINE)
    assert cells(page, "bf16, 8192³") == [
        "1000 TFLOP/s (500-2000)",
        "**5.00x (1.25-20.00)**",
        "808 (fast.cu), 400 (cuBLAS)",
        "1.03x cuBLAS",
    ]
    assert cells(readme, "bf16 matmul, 8192³") == ["1000 TFLOP/s", "5.00x", "808 TFLOP/s (fast.cu)"]
    assert cells(page, "bf16, 4096³")[1].startswith("**0.10x")
    too_close = cells(page, "bf16×int8 packed, 7040×12160×6144")[1:3]
    assert too_close == ["2.00x (0.50-8.00)", "685† (JAX)"]
    assert cells(readme, "int8 weights, 7,040 rows")[1] == "Too close to call"
    assert cells(page, "tf32, 1024³")[:3] == ["roofline only", "", "117 (XLA)"]
    assert cells(page, "GPT-2 training")[0] == "4.00 ms"
    assert "Ours, measured" not in page + readme


def test_a_groups_line_leaves_out_what_was_not_simulated():
    def pair(ours_us, published_us, source, is_default=True, refused=None):
        times = (factor * ours_us / 1e6 for factor in (1, 0.8, 1.25))
        ours = Predicted("config", is_default, *times, "HBM", 1, 0, refused)
        theirs = Published("h100", Matmul(1, 1, 1), published_us / 1e6, source, False)
        return Pair(theirs, ours)

    refused = pair(1, 1000, "XLA", refused="it uses atom.cas")
    comparisons = {
        "bf16-h100": Comparison(
            [pair(10, 80, "tokamax (Mosaic)"), pair(40, 20, "tokamax (Triton)", False), refused]
        ),
        "ragged-b200": Comparison([refused]),
    }
    page = update_performance.with_groups(PAGE, comparisons)
    assert cells(page, "bf16") == ["2 of 3", "tokamax", "**2.00x (1.60-2.50)**‡", "0.50x"]
    assert cells(page, "Grouped bf16, on a B200") == ["0 of 1", "", "not simulated", ""]


def test_the_page_has_one_line_for_each_headline_and_group():
    titles = [one.title for one in (*HEADLINES, *GROUPS.values())]
    lines = re.findall(r"^\| ([^|]*) \|", PAGE, re.MULTILINE)
    assert [title for title in titles if lines.count(title) != 1] == []
    assert set(headline_times.IN_THE_DATA) <= set(titles)
    assert {title for some in headline_times.REPORTED.values() for title in some} <= set(titles)
