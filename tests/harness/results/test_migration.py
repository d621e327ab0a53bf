"""Stored runs that lack some of today's keys open whole, and are reported as they were."""

import json

import pytest

from pallas_bench.errors import UsageError
from pallas_bench.report import answer, kernels, summary
from pallas_bench.results import store, verdicts
from support import ROOT

FORMATS = ROOT / "tests/formats"


def load(tmp_path, *rows, **context):
    rows = [{"suite": "s", "case": "c", "impl": "pallas", "kind": "pallas"} | row for row in rows]
    document = {"format": 1, "context": context, "rows": rows}
    (tmp_path / store.RESULTS).write_text(json.dumps(document))
    return store.load(tmp_path)


@pytest.mark.parametrize("path", sorted(FORMATS.glob("results_1*.json")), ids=lambda x: x.name)
def test_a_stored_run_opens_whole_and_survives_being_saved_again(path, tmp_path):
    run, stored = store.load(path), json.loads(path.read_text())
    assert stored["context"].items() <= run.context.items()
    for old, row in zip(stored["rows"], run.rows, strict=True):
        assert old.items() <= vars(row).items()
    assert "Not run on a GPU" in summary.markdown(run)
    assert all(row.timed_on_cpu for row in run.rows if verdicts.timed(row))
    store.Recorder(tmp_path, run.context, run.rows)
    assert store.load(tmp_path) == run


@pytest.mark.parametrize(
    ("name", "sampled"), [("results_1_emulated.json", 2), ("results_1_must_check.json", 1)]
)
def test_doubts_samples_and_titles_are_read_from_their_text(name, sampled):
    run = store.load(FORMATS / name)
    first = answer.lines(run)[0]
    assert first.startswith("3 of 4 Pallas kernels are right")
    assert f"{sampled} compiled for H100 and run in the PTX emulator on a sample of" in first
    labels = {row.impl: row.label for row in run.rows if row.case == "titled"}
    assert labels == {"xla": "double", "pallas": "double (one row a block)"}


def test_a_rows_state_is_read_from_its_message_and_name(tmp_path):
    stopped, left_out, unchecked = load(
        tmp_path,
        {"impl": "pallas[stages=2,multicast=b]", "message": "not run: the run was interrupted"},
        {"impl": "xla", "status": "skipped", "message": "left out: no network"},
        {"status": "compiled", "message": "not checked: too few tiles"},
    ).rows
    assert (stopped.unfinished, stopped.left_out, stopped.impl_name) == (True, False, "pallas")
    assert stopped.overrides == {"stages": "2", "multicast": "b"}
    assert (left_out.unfinished, left_out.left_out, left_out.overrides) == (False, True, None)
    assert kernels.ours([unchecked])[0].why_unchecked == "too few tiles"


def test_a_kernel_with_a_time_on_a_gpu_was_checked_there(tmp_path):
    run = load(tmp_path, {"time_ms": 1.0, "device": "H100"}, platform="gpu")
    assert answer.lines(run)[0] == "1 of 1 Pallas kernel is right: checked on H100."
    assert run.rows[0].platform == "gpu"


def test_a_stored_key_wins_over_the_text(tmp_path):
    assert load(tmp_path, {"impl": "jax_pallas"}).rows[0].peer
    texts = {"impl": "jax_pallas", "device": "CPU", "warnings": ["the check proves nothing"]}
    (row,) = load(tmp_path, texts | {"peer": False, "platform": "gpu", "doubts": []}).rows
    assert (row.peer, row.platform, row.doubts) == (False, "gpu", [])


def test_a_context_gains_its_target_and_the_standing_of_its_gate(tmp_path):
    ungated = load(tmp_path)
    assert (ungated.target, verdicts.standing(ungated)) == ("h100", None)
    gated = load(tmp_path, flags={"card": "a100", "baseline": "runs/latest"})
    assert (gated.target, verdicts.standing(gated)) == ("a100", verdicts.Standing.FAILED)


KERNEL = {"name": "k", "kind": "pallas", "launches": 1, "limit": "HBM", "by": "simulator"}
KERNEL |= {"time_ms": 1.0, "low_ms": 0.9, "high_ms": 1.1}


@pytest.mark.parametrize(
    "change",
    [
        {"time_ms": None},
        {"time_ms": float("nan")},
        {"low_ms": -1},
        {"by": "guess"},
        {"kernels": [{"name": "k"}]},
        {"kernels": [KERNEL | {"high_ms": float("inf")}]},
        {"kernels": [KERNEL | {"stalls": [{"role": "warp 0", "share": "most"}]}]},
    ],
)
def test_a_damaged_prediction_is_refused(tmp_path, change):
    whole = {"time_ms": 1.0, "limit": "HBM", "kernels": [KERNEL], "of_a_later_release": "text"}
    assert load(tmp_path, {"prediction": whole}).rows[0].prediction == whole
    with pytest.raises(UsageError, match="predict"):
        load(tmp_path, {"prediction": whole | change})


def test_a_stored_prediction_is_reported_and_gated():
    old, new = (store.load(FORMATS / "results_1_predicted.json") for _ in range(2))
    assert "too close to call" in summary.markdown(old)
    (row,) = (row for row in new.rows if row.ours and row.prediction)
    row.prediction["time_ms"] *= 2
    comparison = verdicts.compare(old, new, None, lambda _: True)
    assert [verdict.word for verdict in comparison.gated] == ["predicted slower"]


def test_what_an_earlier_release_checked_is_read_from_its_counters(tmp_path):
    counted = {"shape": "4096", "counters": {"instructions": 1}}
    sizes = "4096", "a sample of 4096", "64"
    rows = load(tmp_path, *(counted | {"impl": size, "counted_on": size} for size in sizes)).rows
    assert [row.checked_size for row in rows] == ["full", "sample", "stand_in"]
    assert {row.counted_by for row in rows} == {"emulator"}
