"""What TensorBoard and summary.md say after four nights: good, slower, racy and fixed."""

import collections
import dataclasses
import io
import json
import pathlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.util.tensor_util import make_ndarray

from pallas_bench.cli import flags
from pallas_bench.errors import UsageError
from pallas_bench.report import __main__ as report
from pallas_bench.report import cards, charts, events, gates, headline, plots, publish, summary
from pallas_bench.results import Row, Run, store, verdicts

HAZARD = "fence in body at k.py:23"
CASES = {"small": 1.0, "large": 4.0}
CODE = {"card": "h100", "spill_bytes": 0, "serialized": False, "launches": 1}
CODE |= {"registers": 168, "smem_bytes": 2**17, "occupancy": 0.1875}


def row(case, impl, ms, on_card):
    one = Row(suite="s", case=case, impl=impl, kind=impl, flops=10**9, precision="bf16")
    if on_card:
        one.time_ms, one.samples_ms = ms, [ms * (1 + i / 1000) for i in range(10)]
        one.tflops, one.speedup, one.platform = 1 / ms, 2 * CASES[case] / ms, "gpu"
        one.checked_on = "card" if impl == "pallas" else None
    else:
        one.status, one.code = "compiled", CODE
    times = {"time_ms": ms, "low_ms": 0.9 * ms, "high_ms": 1.1 * ms, "limit": "HBM"}
    times["by"] = "simulator" if impl == "pallas" else "model"
    one.prediction = times | {"kernels": [times | {"name": "k", "kind": impl, "launches": 1}]}
    return one


def night(number, on_card, slowdown=1.0, racy=False):
    """Only the case `large` is ever slower or racy, and the race shows only on its stand-in."""
    rows = []
    for case, ms in CASES.items():
        ours = ms * slowdown if case == "large" else ms
        rows += [row(case, "xla", 2 * ms, on_card), row(case, "pallas", ours, on_card)]
        small = Row(suite="s", case=f"{case}@8", impl="pallas", kind="pallas", shape="8")
        small = dataclasses.replace(small, stands_in_for=case, interpreted=True, rel_error=0.0)
        rows.append(small.ended("error", HAZARD) if racy and case == "large" else small)
    flags = {"logdir": "runs", "cases": ["k.py"]}
    flags |= {"baseline": "runs/latest"} if number > 1 else {}
    context = {"run": f"2030-01-0{number}.sha_{number}.timestamp_{number}", "flags": flags}
    context |= {"date": f"2030-01-0{number}T03:00:00+00:00", "commit": str(number) * 40}
    context |= {"device": "d", "platform": "gpu" if on_card else "cpu", "mode": "bench"}
    return Run(context | {"predictor_hash": "p", "target": "h100", "finished": True}, rows)


def judged(old, new):
    comparison = verdicts.compare(old, new, None, lambda _: True)
    findings = [gates.comparison_finding(comparison, old, new)]
    new.context |= {"judgement": gates.judgement(findings), "gate": comparison.standing}
    return findings


def four_nights(on_card):
    good = night(1, on_card)
    good.context["judgement"] = gates.judgement([])
    later = night(2, on_card, slowdown=1.5), night(3, on_card, racy=True), night(4, on_card)
    return [(good, []), *((run, judged(good, run)) for run in later)]


def read(logdir):
    """Returns each tag's events, by line."""
    tags = collections.defaultdict(dict)
    root = logdir / "tensorboard"
    for folder in {file.parent for file in root.rglob("events.*")}:
        found = EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload()
        for tag in found.Tags()["tensors"]:
            tags[tag][str(folder.relative_to(root))] = found.Tensors(tag)
    return tags


def values(points):
    return {point.step: float(make_ndarray(point.tensor_proto)) for point in points}


def text(point):
    return make_ndarray(point.tensor_proto).item().decode()


def banner(point):
    png = make_ndarray(point.tensor_proto)[-1]
    return "#{:02x}{:02x}{:02x}".format(*Image.open(io.BytesIO(png)).getpixel((2, 2)))


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(plots, "plots", lambda run: {})


@pytest.mark.parametrize("on_card", [False, True])
def test_four_nights(tmp_path, on_card):
    for run, findings in four_nights(on_card):
        (folder := tmp_path / run.name).mkdir()
        assert publish.publish(run, folder, findings) == []
    tags = read(tmp_path)
    assert min(tags) == "0 Latest run/1 Verdict"
    colours = [banner(point) for point in tags[min(tags)]["answers"]]
    assert colours == [cards.GREEN, cards.RED, cards.RED, cards.GREEN]

    slower = "slower" if on_card else "predicted slower"
    reasons = f"pallas on large: {slower}: 4.0", f"pallas on large: error: on 8, {HAZARD}"
    answers = [text(point) for point in tags["answer"]["answers"]]
    assert [answer.split()[1] for answer in answers] == ["PASSED", "FAILED", "FAILED", "PASSED"]
    for number, reason in enumerate(reasons, 2):
        assert reason in answers[number - 1] and f"commit {str(number) * 7}," in answers[number - 1]
        (page,) = tmp_path.glob(f"*.timestamp_{number}/summary.md")
        first, _, second = page.read_text().splitlines()[:3]
        assert first.startswith("**FAILED") and second.startswith(f"- {reason}")
        assert "small" not in second and "(+50%)" in answers[1]

    line = "d" if on_card else "compiled for H100"
    suite = "0 Summary/s: " if on_card else "0 Summary, PREDICTED, not measured/s: "
    rates = tags["s/large/tflops" if on_card else "2 s, PREDICTED, not measured: TFLOP∕s/large"]
    assert set(rates) == set(tags[f"{suite}TFLOP∕s"]) == {f"{line}/pallas", f"{line}/xla"}
    assert values(rates[f"{line}/pallas"])[2] == pytest.approx(1 / 6)
    (speedups,) = tags[f"{suite}Speedup over XLA"].values()
    # The night on which a case failed has no mean.
    assert values(speedups) == pytest.approx({1: 2, 2: 2 / 1.5**0.5, 4: 2})
    assert any("PREDICTED" in tag for tag in tags) != on_card

    scalars = [tag for tag in tags if "answers" not in tags[tag] and "small" not in tag]
    series = [tuple(sorted(values(tags[tag][f"{line}/pallas"]).items())) for tag in scalars]
    assert len(set(series)) == len(series)
    assert all(len({value for _, value in one}) > 1 for one in series)


@pytest.mark.parametrize("on_card", [False, True])
def test_a_kernel_whose_stand_in_has_a_hazard_is_never_the_same(on_card):
    racy = night(2, on_card, racy=True)
    comparison = verdicts.compare(night(1, on_card), racy, None, lambda _: True)
    words = {one.key.case: one.word for one in comparison.verdicts if one.key.impl == "pallas"}
    assert words == {"small": "same", "large": "failed"}


def test_a_slower_peer_does_not_fail_the_gate():
    old, new = night(1, on_card=True), night(2, on_card=True, slowdown=1.5)
    old.rows[4].peer = new.rows[4].peer = True
    (finding,) = judged(old, new)
    assert finding.conclusion.startswith("Passed") and not finding.changes


def test_a_cpus_times_do_not_join_the_gate_when_every_kernel_fails():
    old, new = night(1, on_card=False), night(2, on_card=False, racy=True)
    for run, ms in ((old, 1.0), (new, 2.0)):
        run.rows = [row("large", "xla", ms, on_card=True), *run.rows[4:]]
    (finding,) = judged(old, new)
    assert [note.key.impl for note in finding.changes] == ["pallas"]


def test_a_summary_never_starts_with_passed_if_the_run_failed():
    run = night(2, on_card=False)
    judged(night(1, on_card=False), run)
    assert summary.markdown(run).startswith("**Passed")
    for one in run.rows[1:3]:
        one.must_check = True
        one.doubt("the check proves nothing")
    assert summary.markdown(run).startswith("**FAILED: 1 row failed**\n\n- pallas on small: not ch")
    assert str(next(summary.console_lines(run))) == "FAILED: 1 row failed"


@pytest.mark.parametrize(
    "context, word",
    [
        ({}, "PASSED"),
        ({"finished": False}, "UNFINISHED"),
        ({"gate": "failed"}, "FAILED"),
        ({"gate": "undecided"}, "UNKNOWN"),
        ({"gate": "failed", "gate_assumed": True}, "UNKNOWN"),
    ],
)
def test_a_run_without_a_judgement_is_not_called_passed_on_trust(context, word):
    run = night(1, on_card=True)
    run.context |= context
    assert headline.of(run).word == word


def test_an_interrupted_run_is_unfinished_whatever_its_gate_says():
    for run in (night(2, on_card=True), night(2, on_card=True, slowdown=1.5)):
        findings = judged(night(1, on_card=True), run)
        run.context["judgement"] = gates.judgement(findings, interrupted=True)
        assert headline.of(run).word == "UNFINISHED"
        assert summary.markdown(run).startswith("**Interrupted**")


def test_a_refused_comparison_gives_its_reason():
    run = night(2, on_card=True)
    run.context["judgement"] = gates.refusal(UsageError("the clocks differ"))
    assert headline.of(run).word == "FAILED"
    assert summary.markdown(run).startswith("**FAILED: the clocks differ**")


def test_a_step_is_written_again_if_its_verdict_changed_or_its_entry_is_damaged(tmp_path):
    run = night(1, on_card=True)
    events.write(tmp_path, Run(run.context | {"finished": False}, run.rows), {})
    events.write(tmp_path, run, {})
    (entry,) = tmp_path.glob("tensorboard/answers/*.json")
    assert "PASSED" in entry.read_text()
    entry.write_text("")
    assert events.write(tmp_path, night(2, on_card=True), {}) == 2
    assert events.write(tmp_path, run, {}) == 1 and "PASSED" in entry.read_text()


def test_a_suites_lines_average_the_same_cases():
    run = night(1, on_card=True)
    run.rows.append(dataclasses.replace(run.rows[0], case="only XLA's", tflops=1000.0))
    run.rows.append(dataclasses.replace(run.rows[1], impl="rival", peer=True))
    means = {p.line: p.value for p in charts.points(run) if p.tag == "0 Summary/s: TFLOP∕s"}
    assert means == pytest.approx({"d/pallas": 0.5, "d/xla": 0.25})
    run.flags["benchmark_filter"] = "l"
    run.rows.append(Row(suite="s", case="huge", impl="pallas", kind="pallas", status="unsupported"))
    assert "0 Summary/s (l) (1 unsupported): TFLOP∕s" in {point.tag for point in charts.points(run)}


def test_other_shapes_get_summary_charts_of_their_own():
    def summaries(*given):
        rows = [dataclasses.replace(one, suite="sweep") for one in night(1, on_card=True).rows]
        options = flags.parse(["--suite=sweep", *given]).options
        for one in rows:
            one.case += "".join(given)
        run = Run({"flags": {"suite": ["sweep"], **dict(options.suite_flags)}}, rows)
        return {point.tag for point in charts.points(run) if point.tag.endswith("TFLOP∕s")}

    assert summaries() == {"0 Summary/sweep: TFLOP∕s"}
    others = summaries("--shapes=8x8x8") | summaries("--shapes=9x9x9") | summaries("--dtypes=f16")
    assert len(others | summaries()) == 4


def test_report_rebuilds_the_history_of_earlier_releases(tmp_path, capsys):
    root, old = tmp_path / "tensorboard", scalar_pb("3 s, counted: spilled bytes/large", 0)
    names = ["events.out.tfevents.1700000000.host.1.0", "events.out.tfevents.step00000000{}"]
    nights = [run for run, _ in four_nights(on_card=True)]
    said = [headline.of(run) for run in nights]
    for step, run in enumerate(nights, 1):
        del run.context["judgement"]
        (tmp_path / run.name).mkdir()
        store.Recorder(tmp_path / run.name, run.context, run.rows)
        events._claim_step(root, run)
        file = root / "compiled for H100/pallas" / names[step > 1].format(step)
        events._save(file, events._wall_time(run), [(step, old)])
    # Neither a step whose run is gone, nor somebody else's file, is removed.
    kept = [root / "d/pallas" / names[1].format(9), root / "mine" / names[0]]
    for file in kept:
        events._save(file, 5.0, [(9 if "step" in file.name else 1, scalar_pb("loss", 1))])

    assert report.main([f"--logdir={tmp_path}"]) == 0
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == [
        f"{one.word}," for one in said
    ]
    tags = read(tmp_path)
    assert not any("counted" in tag for tag in tags) and all(map(pathlib.Path.exists, kept))
    for point, one in zip(tags["answer"]["answers"], said, strict=True):
        assert all(str(note) in text(point) for note in one.failures)
    entries = [json.loads(file.read_text()) for file in sorted(root.glob("answers/*.json"))]
    reasons = ["s", "1 row: slower: 4.02 ms to 6.03 ms (+50%)", f"1 row: error: {HAZARD}", "s"]
    assert [cards.Entry(*entry).reason for entry in entries] == reasons


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.text(min_size=1, max_size=150), min_size=1, max_size=12))
def test_a_card_holds_any_names_within_its_edges(names):
    rows = [Row(suite=x, case=x, impl="xla", status="wrong", message=5 * x) for x in names]
    run = Run({"device": names[0], "commit": names[0]}, rows)
    lines = cards._verdict(run, found := headline.of(run))
    assert len(lines) <= cards.LINES
    assert all(cards._font(x.bold).getlength(x.text) <= cards.WIDTH - cards.MARGIN for x in lines)
    assert any(line.colour == cards.RED for line in lines) and found.word == "FAILED"
