"""The run folder, and reports on hostile names."""

import csv
import html
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard import plugin_util

from pallas_bench.codegen import machine_code
from pallas_bench.errors import UsageError
from pallas_bench.report import publish, summary, table
from pallas_bench.results import store
from pallas_bench.results.rows import Row
from pallas_kernels.hardware import SM90

NAMES = [
    "=1+1",
    "a|b",
    "<b>x</b>",
    "../../up",
    "café/naïve",
    "$x^$",
    "*a* _b_ `c` [d](e)",
    "[red]:smile:",
]


def timed(case, impl="xla"):
    return Row(
        suite="s", case=case, impl=impl, time_ms=1.0, samples_ms=[1.0], tflops=2.0, clock="wall"
    )


def test_names_stay_text_in_every_output(tmp_path, capsys):
    run = store.Run({"device": "../cpu", "run": "r"}, [timed(name, name) for name in NAMES])
    (tmp_path / "runs").mkdir()
    folder = store.create_folder(tmp_path / "runs", None)
    publish.publish(run, folder)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(list(tmp_path.glob("runs/tensorboard/*/*/events*"))) == len(NAMES)
    page = plugin_util.markdown_to_safe_html((folder / "summary.md").read_text())
    cells = {html.unescape(cell) for cell in re.findall("<td[^>]*>([^<]*)</td>", page)}
    assert set(NAMES) <= cells
    stored = [row["case"] for row in csv.DictReader(io.StringIO(summary.as_csv(run)))]
    assert stored == ["'=1+1", *NAMES[1:]]
    summary.print_lines(summary.console_lines(run))
    assert set(NAMES) <= set(capsys.readouterr().out.splitlines())


@given(st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1))
def test_escaping_loses_nothing(text):
    assert re.sub(r"&#(\d+);", lambda m: chr(int(m[1])), table.escape(text)) == text


@given(st.text(), st.text())
def test_file_names_are_safe_and_distinct(first, second):
    name = store.file_name(first)
    assert "/" not in name and name not in ("", ".", "..") and len(name.encode()) < 128
    assert (name == store.file_name(second)) == (first == second)


def test_runs_that_start_together_get_their_own_folders(tmp_path):
    folders = [store.create_folder(tmp_path, "abc1234def") for _ in range(3)]
    assert len(set(folders)) == 3
    assert (tmp_path / "latest").resolve() == folders[-1]


def test_a_killed_run_keeps_every_row(tmp_path):
    recorder = store.Recorder(tmp_path, {})
    for index in range(300):
        recorder.add(timed(str(index)))
    with open(tmp_path / store.JOURNAL, "a") as journal:
        journal.write('{"suite": "half a li')
    assert store.load(tmp_path).rows == recorder.run.rows


@pytest.mark.parametrize(
    ("text", "words"),
    [("", "not a pallas_bench"), ("{}", "has no 'format'"), ('{"format": 2}', "has format 2")],
)
def test_a_damaged_run_is_named(tmp_path, text, words):
    (tmp_path / store.RESULTS).write_text(text)
    with pytest.raises(UsageError, match=words):
        store.load(tmp_path)


@pytest.mark.parametrize("figure", ["spill_bytes", "registers", "instructions", "assembled_for"])
def test_an_unreadable_dump_is_an_error_and_never_zero(figure):
    with pytest.raises(machine_code.DumpError):
        getattr(machine_code.MachineCode("k", "", "ptxas info : changed", "", "", SM90), figure)
