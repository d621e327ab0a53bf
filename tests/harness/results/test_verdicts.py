"""The gates' rules, on made-up samples."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_bench import compare
from pallas_bench.errors import UsageError
from pallas_bench.options import parse_threshold
from pallas_bench.report import gates
from pallas_bench.results import completeness, significance, speedup_gate, store, verdicts
from pallas_bench.results.rows import Row


def row(case="c", impl="pallas", ms=1.0, noise=0.01, rounds=12, seed=0, **fields):
    samples = (ms * np.random.default_rng(seed).lognormal(0, noise, rounds)).tolist()
    timing = {"time_ms": float(np.median(samples)), "samples_ms": samples, "clock": "cupti"}
    return Row(suite="s", case=case, impl=impl, kind=impl, **timing | fields)


def untimed(status, case="c", **fields):
    return Row(
        suite="s", case=case, impl="pallas", kind="pallas", status=status, message="why", **fields
    )


@pytest.fixture
def judge(tmp_path, capsys):
    def run(old, new, *flags, device="card", before=(), **new_flags):
        for name, rows, context in (
            ("old", old, {"device": "card", **dict(before)}),
            ("new", new, {"device": device, "flags": new_flags}),
        ):
            (tmp_path / name).mkdir(exist_ok=True)
            store.Recorder(tmp_path / name, context, rows)
        status = compare.main([str(tmp_path / "old"), str(tmp_path / "new/results.json"), *flags])
        return status, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("new", "word", "status"),
    [
        (row(ms=1.2, seed=1), "slower", 3),
        (row(ms=0.8, seed=1), "faster", 0),
        (row(ms=1.04, noise=0.001), "same", 0),
        (row(ms=1.1, noise=0.6, seed=3), "inconclusive", 0),
        (row(ms=1.2, rounds=1), "inconclusive", 0),
        (row(ms=90, rounds=1), "slower", 3),
        (untimed("wrong"), "failed", 2),
        (untimed("skipped"), "missing", 3),
        (row(interpreted=True), "missing", 3),
        (row("other"), "new", 3),
    ],
)
def test_each_verdict(judge, new, word, status):
    got, text = judge([row(), row("steady")], [new, row("steady")])
    assert got == status
    assert f"1 {word}" in text or (word == "same" and "2 same" in text)


@pytest.mark.parametrize("rows", [[], [untimed("compiled")], [row(interpreted=True)]])
def test_a_gate_never_passes_on_nothing(judge, rows):
    status, text = judge(rows, rows)
    assert status == 3 and "judged 0 of" in text


def test_rows_that_were_not_selected_are_not_missing(judge):
    old = [row(), row("other"), row(impl="xla")]
    status, text = judge(old, [row()], benchmark_filter="-other", impls=["pallas"])
    assert status == 0 and "judged 1 of 1" in text
    assert "flags.benchmark_filter" in text


def test_a_slower_machine_is_named_and_still_fails(judge):
    old = [row(), row(impl="xla")]
    status, text = judge(old, [row(ms=1.3), row(impl="xla", ms=1.25)])
    assert status == 3 and "the machine or JAX may be the cause" in text
    assert "machine" not in judge(old, [row(ms=3), row(impl="xla", ms=1.07)])[1]


@pytest.mark.parametrize(
    ("mine", "xla", "words"),
    [
        (1.16, 1.15, ["inconclusive"] * 2),
        (1.4, 1.15, ["slower", "inconclusive"]),
        (1.2, 1, ["slower", "same"]),
        (2, 2, ["slower"] * 2),
    ],
)
def test_on_a_cpu_what_a_whole_case_shares_may_be_drift(mine, xla, words):
    old, new = (
        store.Run({"platform": "cpu"}, [row(impl="mine", ms=a), row(impl="xla", ms=b)])
        for a, b in ((1, 1), (mine, xla))
    )
    assert [one.word for one in verdicts.compare(old, new, 0.05, bool).verdicts] == words


def test_other_devices_and_clocks_are_refused_unless_forced(judge):
    with pytest.raises(UsageError, match="different devices"):
        judge([row()], [row()], device="cpu")
    with pytest.raises(UsageError, match="different clocks"):
        judge([row()], [row(clock="wall")])
    assert judge([row()], [row(clock="wall")], "--force", device="cpu")[0] == 0


def test_the_threshold_and_the_job_summary(judge, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("earlier step\n")
    assert judge([row()], [row(ms=1.2)], "--threshold=25%", f"--markdown={summary}")[0] == 0
    assert summary.read_text().startswith("earlier step\n**Passed, judged 1 of 1")
    assert parse_threshold("0.25") == 0.25
    for text in ("5", "-1%", "nan", "big"):
        with pytest.raises(UsageError, match="like 5%"):
            parse_threshold(text)


def test_a_time_of_zero_in_a_file_is_refused(tmp_path):
    rows = [vars(row(time_ms=0))]
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "context": {}, "rows": rows}))
    with pytest.raises(UsageError, match="not a positive number"):
        compare.main([str(tmp_path)] * 2)


def test_a_disturbance_through_most_of_a_run_neither_raises_nor_hides_an_alarm():
    disturbed = row(rounds=45)
    disturbed.samples_ms[:30] = [1.33 * ms for ms in disturbed.samples_ms[:30]]
    pairs = [(row(rounds=40, seed=1), disturbed), (disturbed, row(ms=1.2, rounds=50, seed=2))]
    assert [verdict.word for verdict in significance.judge(pairs, 0.05)] == ["same", "slower"]


def test_many_noisy_rows_bring_no_more_false_alarms():
    def alarms(seed):
        pairs = [
            (row(noise=0.1, seed=[seed, i]), row(noise=0.1, seed=[seed, i, 1])) for i in range(40)
        ]
        return any(verdict.word == "slower" for verdict in significance.judge(pairs, 0.05))

    assert sum(map(alarms, range(30))) <= 3


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_holm_lies_between_no_correction_and_bonferroni(p_values):
    for raw, corrected in zip(p_values, significance.holm(p_values), strict=True):
        assert raw <= corrected <= min(1, raw * len(p_values))


def test_only_a_second_measurement_can_clear_a_slower_row():
    old = store.Run({}, [row(name) for name in "abc"])
    new = store.Run({}, [row(name, ms=1.3) for name in "abc"])
    first = verdicts.compare(old, new, 0.05, lambda _: True)
    second = verdicts.confirm(first, old, [row("a"), row("b", ms=1.3), untimed("skipped", "c")])
    assert [verdict.word for verdict in second.verdicts] == ["inconclusive", "slower", "slower"]


@pytest.mark.parametrize(
    ("rows", "status"),
    [
        (
            [row(speedup=1.2), dataclasses.replace(row(speedup=0.5), impl="jax_pallas", peer=True)],
            0,
        ),
        ([row(speedup=1.2), row("d", speedup=1.05)], 3),
        ([untimed("compiled"), row(impl="numpy", speedup=2)], 3),
        ([row(speedup=9, interpreted=True)], 3),
        ([row(speedup=1.2), untimed("unsupported", "d")], 3),
        ([row(speedup=1.2), row("without xla")], 3),
        ([row(speedup=1.2), untimed("skipped", "d", pending=["measure"])], 3),
    ],
)
def test_min_speedup(rows, status):
    assert speedup_gate.judge(store.Run({}, rows), 1.1).status == status


def test_min_speedup_names_the_rows_that_it_could_not_judge():
    rows = [row(speedup=1.2), untimed("unsupported", "d"), row("e")]
    text = gates.markdown(gates.speedup_finding(speedup_gate.judge(store.Run({}, rows), 1.1)))
    assert text.startswith("**FAILED, judged 1 of 3 rows")
    assert "| d | pallas | unsupported: why |" in text and "no timed xla row" in text


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ([], [row("d")], "the baseline has no time for it"),
        ([untimed("unsupported", "d")], [untimed("unsupported", "d")], "unsupported: why"),
        ([row("d", rounds=1)], [row("d", ms=1.2, rounds=1)], "under 3 rounds"),
    ],
)
def test_passed_means_that_every_row_was_judged(judge, old, new, why):
    status, text = judge([row(), *old], [row(), *new])
    assert status == 0 and "Passed" not in text and "Incomplete, judged" in text
    assert f"\nd\n  pallas  {why}" in text.partition("Not judged")[2]


def test_a_gate_that_judged_none_of_its_kernels_fails(judge):
    rows = [row(impl="xla"), untimed("skipped")]
    status, text = judge(rows, rows)
    assert status == 3 and "FAILED, judged 1 of 2" in text


def test_xlas_rows_do_not_pass_a_gate_whose_kernels_are_all_new(judge):
    status, text = judge([row(impl="xla"), untimed("wrong")], [row(impl="xla"), row()])
    assert status == 3 and "FAILED, judged 1 of 2" in text


def test_a_slowdown_that_could_not_be_tested_does_not_pass_a_gate_alone(judge):
    assert judge([row(rounds=1)], [row(ms=1.4, rounds=1)])[0] == 3
    assert judge([row(rounds=1)], [row(ms=0.8, rounds=1)])[0] == 0


def test_min_speedup_names_a_suite_that_was_left_out():
    absent = Row(suite="gpt2", case="gpt2", impl="xla", status="skipped", absence="left_out")
    gate = speedup_gate.judge(store.Run({}, [row(speedup=2), absent]), 1.1)
    assert gates.speedup_finding(gate).conclusion.startswith("Incomplete")


STOPPED = untimed("ok", "d").stopped("the budget ran out")


@pytest.mark.parametrize(
    ("mode", "rows", "reason"),
    [
        ("bench", [STOPPED], "no row was run"),
        ("tune", [STOPPED], "no row was run"),
        ("verify", [untimed("unsupported")], "no row was run"),
        ("bench", [row(impl="xla"), untimed("unsupported")], "no Pallas kernel was run"),
        ("bench", [row(impl="xla"), untimed("compiled"), STOPPED], "the budget ran out"),
        ("bench", [row(), dataclasses.replace(STOPPED, must_check=True)], "the budget ran out"),
        ("verify", [row(), STOPPED], "the budget ran out"),
        ("inspect", [untimed("compiled"), STOPPED], "the budget ran out"),
        ("bench", [row(), STOPPED], None),
        ("tune", [row(trial="winner"), STOPPED], None),
        ("bench", [row(must_check=True, pending=["compile"])], None),
        ("bench", [row(impl="xla")], None),
    ],
)
def test_a_run_that_checked_too_little(mode, rows, reason):
    found = completeness.shortfall(store.Run({"mode": mode, "flags": {"suite": ["s"]}}, rows))
    assert found.reason.startswith(reason) if reason else found is None


@pytest.mark.parametrize(
    ("old", "before", "words"),
    [
        ([row(), row("d").stopped("the budget ran out")], {}, "unfinished run"),
        ([row()], {"finished": False}, "unfinished run"),
        ([row(shape="64")], {}, r"different work.*shape: 64; 128"),
        ([row(inputs_hash="a")], {}, "different work.*input types"),
    ],
)
def test_an_unfinished_baseline_or_other_work_is_refused_unless_forced(judge, old, before, words):
    new = [row(shape="128", inputs_hash="b")]
    with pytest.raises(UsageError, match=words):
        judge(old, new, before=before)
    assert judge(old, new, "--force", before=before)[0] == 0


def test_the_rows_of_a_renamed_cases_file_are_missing(judge):
    def of(suite):
        return dataclasses.replace(row(), suite=suite)

    old, before = [of("kept"), of("first")], {"flags": {"cases": ["kept.py", "first.py"]}}
    status, text = judge(old, [of("kept"), of("next")], before=before, cases=["kept.py", "next.py"])
    assert status == 3 and "1 missing" in text
    assert judge(old, [of("kept")], before=before, cases=["kept.py"])[0] == 0
