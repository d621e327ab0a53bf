"""Which run `LOGDIR/latest` stands for as a baseline, and accepting a change."""

import dataclasses
import json
import re

import pytest

from pallas_bench import accept, compare
from pallas_bench.errors import UsageError
from pallas_bench.results import store, verdicts
from pallas_bench.results.rows import Row
from support import PLANTED, bench


def row(case, ms=1.0):
    timing = {"time_ms": ms, "samples_ms": [ms, 1.001 * ms] * 5}
    return Row(suite="s", case=case, impl="pallas", kind="pallas", **timing)


def save(logdir, rows=None, flags=(), **context):
    logdir.mkdir(exist_ok=True)
    folder = store.create_folder(logdir, None)
    usual = {"run": folder.name, "mode": "bench", "flags": {"suite": ["s"], **dict(flags)}}
    store.Recorder(folder, usual | context, rows or [row("a"), row("b")])
    return folder


SLOW = [row("a", 2), row("b")]
HISTORIES = {
    "first": {},
    "plain": {"rows": SLOW},
    "failed": {"rows": SLOW, "gate": "failed"},
    "failed_in_an_earlier_release": {"rows": SLOW, "flags": {"baseline": "somewhere"}},
    "inconclusive": {"rows": SLOW, "gate": "undecided"},
    "killed": {"rows": SLOW, "finished": False},
    "out_of_budget": {"rows": [row("a", 2), row("b").stopped("the budget ran out")]},
    "wrong": {"rows": [row("a", 2), row("b").ended("wrong", "zeros")]},
    "unchecked": {
        "rows": [row("a", 2), dataclasses.replace(row("b"), status="compiled", must_check=True)]
    },
    "filtered": {"rows": [row("b")], "flags": {"benchmark_filter": "b"}},
    "filtered_and_passed": {
        "rows": [row("b")],
        "flags": {"benchmark_filter": "b"},
        "gate": "passed",
    },
    "other_shapes": {"rows": [row("b")], "flags": {"shapes": [[8, 8, 8]]}},
    "other_suite": {"rows": SLOW, "flags": {"suite": ["t"]}},
    "other_suite_failed": {"flags": {"suite": ["t"]}, "gate": "failed"},
    "other_mode": {"rows": SLOW, "mode": "verify"},
    "passed": {"rows": [row("a", 1.04), row("b")], "gate": "passed"},
    "improved": {"rows": [row("a", 0.5), row("b")], "gate": "improved"},
    "before_b_was_written": {"rows": [row("a")]},
}


@pytest.fixture
def baseline_in(tmp_path, capsys):
    """Judges a run that is twice as slow against `latest`. Gives the name of the run it chose."""

    def chosen(logdir):
        new = save(tmp_path / "new", [row("a", 2.001), row("b")])
        compare.main([str(logdir / "latest"), str(new)])
        return re.search(r"Times against (\S+),", capsys.readouterr().out)[1]

    return chosen


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        *((f"first {name}", 0) for name in list(HISTORIES)[2:-2]),
        ("first plain", 1),
        ("first improved", 1),
        ("first before_b_was_written", 1),
        ("first failed failed", 0),
        ("first failed plain", 0),
        ("first failed filtered_and_passed plain", 0),
        ("first failed plain passed", 0),
        ("first failed passed plain", 3),
        ("first improved failed plain", 1),
        ("first other_suite_failed plain", 2),
    ],
)
def test_the_run_that_latest_stands_for(tmp_path, baseline_in, history, expected):
    folders = [save(tmp_path / "runs", **HISTORIES[name]) for name in history.split()]
    assert baseline_in(tmp_path / "runs") == folders[expected].name
    assert (tmp_path / "runs/latest").resolve() == folders[-1]


def test_a_logdir_with_no_sound_run_is_refused(tmp_path, baseline_in):
    save(tmp_path / "runs", **HISTORIES["filtered"])
    with pytest.raises(UsageError, match=r"no run that can be the baseline .*left out a"):
        baseline_in(tmp_path / "runs")


def test_an_accepted_run_becomes_the_baseline(tmp_path, baseline_in):
    save(logdir := tmp_path / "runs")
    failed = save(logdir, **HISTORIES["failed"])
    assert accept.main([str(logdir / "latest")]) == 0
    assert baseline_in(logdir) == failed.name
    assert store.load(failed).rows == SLOW


@pytest.mark.parametrize("name", ["killed", "out_of_budget", "wrong", "unchecked"])
def test_only_times_and_counts_can_be_accepted(tmp_path, name):
    with pytest.raises(UsageError, match=r"unfinished run|b \(pallas\) failed"):
        accept.main([str(save(tmp_path, **HISTORIES[name]))])


def test_a_named_baseline_is_used_as_it_is_unless_it_was_filtered(tmp_path):
    failed, filtered, new = (
        str(save(tmp_path, **HISTORIES[name])) for name in ("failed", "filtered", "plain")
    )
    assert compare.main([failed, new]) == 0
    with pytest.raises(UsageError, match=r"left out a \(pallas\)"):
        compare.main([filtered, new])
    assert compare.main([filtered, new, "--force"]) == 0


def test_a_run_is_not_judged_against_itself(tmp_path):
    with pytest.raises(UsageError, match="are both the run"):
        compare.main([str(save(tmp_path)), str(tmp_path / "latest")])


def test_compare_fails_on_a_kernel_that_was_not_checked(tmp_path):
    rows = [row("a"), dataclasses.replace(HISTORIES["unchecked"]["rows"][1], time_ms=None)]
    assert compare.main([str(save(tmp_path, rows)) for _ in range(2)]) == 2


@pytest.mark.parametrize(
    ("rows", "standing"),
    [
        ([row("a", 1.04), row("b")], "passed"),
        ([row("a", 0.5), row("b")], "improved"),
        ([row("a"), row("b"), row("c")], "improved"),
        ([row("a", 0.5), row("b", 2)], "failed"),
        ([row("a", 0.5), dataclasses.replace(row("b", 1.3), samples_ms=[1.3])], "undecided"),
    ],
)
def test_only_a_run_that_is_better_and_nowhere_worse_moves_the_baseline(rows, standing):
    old = store.Run({}, [row("a"), row("b")])
    assert verdicts.compare(old, store.Run({}, rows), 0.05, bool).standing == standing


@pytest.mark.slow
def test_a_failed_gate_fails_again_until_it_is_accepted(tmp_path):
    flags = [f"--cases={PLANTED / 'sleepers.py'}", "--impls=mine", "--benchmark_repetitions=5"]
    pinned = bench(tmp_path, *flags).folder / "results.json"
    stored = json.loads(pinned.read_text())
    stored["rows"][0] |= {"time_ms": 1e-6, "samples_ms": [1e-6] * 5}  # No call can match it.
    pinned.write_text(json.dumps(stored))
    # The threshold is so wide that no clock decides this test.
    flags += [f"--baseline={tmp_path / 'latest'}", "--threshold=100000%"]
    assert bench(tmp_path, *flags).status == 3
    again = bench(tmp_path, *flags)
    assert again.status == 3 and f"pallas_bench.accept {again.folder}" in again.stdout
    assert accept.main([str(again.folder)]) == 0
    assert bench(tmp_path, *flags).status == 0
