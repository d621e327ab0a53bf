"""The gate for machines with no GPU, on kernels that the simulator runs."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_bench.errors import UsageError
from pallas_bench.execute import fingerprints
from pallas_bench.report import gates
from pallas_bench.results import store, verdicts
from pallas_bench.results.rows import Row
from pallas_kernels.hardware import H100
from support import ROOT

CODE = {"launches": 2, "xla_launches": 1, "xla_bytes": 1000, "spill_bytes": 0, "serialized": False}
COUNTERS = {"instructions": 1000, "barriers": 40}


def prediction(ms, simulated=1, refused=0):
    times = {"time_ms": ms, "low_ms": 0.9 * ms, "high_ms": 1.1 * ms, "limit": "load latency"}
    kernel = {"name": "k", "kind": "pallas", "launches": 1} | times
    refusal = {"by": "model", "refused": "it uses a new instruction"}
    kernels = [kernel | {"by": "simulator"}] * simulated + [kernel | refusal] * refused
    return times | {"kernels": kernels} | (refusal if refused else {"by": "simulator"})


def run(ms=1.0, predictor="first", program=None, fields=None, **counts):
    code, counters = ({k: counts.get(k, v) for k, v in part.items()} for part in (CODE, COUNTERS))
    row = Row(suite="s", case="c", impl="pallas", kind="pallas", status="compiled", code=code)
    row.prediction, row.counters, row.program_hash = prediction(ms), counters, program
    context = {"platform": "cpu", "device": "CPU", "predictor_hash": predictor}
    return store.Run(context, [dataclasses.replace(row, **fields or {})])


def compare(old, new, threshold=None, force=False):
    return verdicts.compare(old, new, threshold, lambda _: True, force)


def word(old, new, **options):
    (verdict,) = compare(old, new, **options).verdicts
    return verdict.word


def report(old, new):
    finding = gates.comparison_finding(compare(old, new), old, new)
    return finding.status, gates.markdown(finding)


def test_a_kernel_that_does_less_but_is_predicted_slower_fails_in_that_direction_only():
    deep, shallow = run(1.0, instructions=2000, barriers=80), run(1.5)
    status, text = report(deep, shallow)
    assert status == 3 and "(1 by predicted time): 1 predicted slower" in text
    assert "+50.0% | load latency" in text and "These are not measurements" in text
    assert not verdicts.suspects(compare(deep, shallow))  # There is nothing to measure again.
    status, text = report(shallow, deep)
    assert status == 0 and "1 predicted faster" in text and "not judged" in text
    assert compare(shallow, deep).standing == verdicts.Standing.IMPROVED


def test_the_default_threshold_is_wider_for_predictions_and_a_given_one_applies_to_them():
    assert [word(run(), run(ms)) for ms in (1.09, 1.11)] == ["same", "predicted slower"]
    assert word(run(), run(1.09), threshold=0.05) == "predicted slower"
    assert word(run(), run(1.11), threshold=0.2) == "same"
    assert word(run(launches=100), run(launches=107)) == "more"


@pytest.mark.parametrize("name", [*CODE, *COUNTERS])
def test_only_spills_and_launches_outvote_a_prediction(name):
    decides = name not in ("xla_bytes", *COUNTERS)
    assert word(run(), run(0.5, **{name: 10**6})) == ("more" if decides else "predicted faster")


def test_a_partly_simulated_row_is_judged_by_its_time_and_by_all_its_counts():
    def partly(ms, **counts):
        return run(fields={"prediction": prediction(ms, refused=1)}, **counts)

    assert word(partly(1), partly(2)) == "predicted slower"
    assert word(partly(1), partly(1, instructions=2000)) == "more"


UNLIKE = {
    "refused": {"fields": {"prediction": prediction(0.1, simulated=0, refused=1)}},
    "partly refused": {"fields": {"prediction": prediction(0.1, refused=1)}},
    "open loop": {"fields": {"prediction": prediction(0.1) | {"refused": "unknown trips"}}},
    "failed": {"fields": {"prediction": None}},
    "cost model": {"fields": {"prediction": {"time_ms": 0.1, "limit": "L2", "by": "model"}}},
    "another simulator": {"predictor": "second"},
}


@given(st.sampled_from(list(UNLIKE)), st.booleans(), st.sampled_from([None, "edited"]))
def test_predictions_that_were_not_made_alike_never_pass_a_changed_kernel(how, is_new, program):
    runs = [run(program=program and "original"), run(program=program, **UNLIKE[how])]
    old, new = runs if is_new else runs[::-1]
    status, text = report(old, new)
    assert status == 3 and "1 incomparable" in text and "accept this run" in text
    assert word(old, new, force=True) in verdicts.JUDGED


def test_unchanged_code_passes_under_a_new_simulator_and_becomes_the_baseline():
    old, new = run(program="same"), run(2.0, predictor="second", program="same")
    assert report(old, new)[1].startswith("**Passed, judged 1 of 1 rows (1 by unchanged machine")
    assert compare(old, new).standing == verdicts.Standing.IMPROVED
    lost = run(program="same", fields={"prediction": None})
    assert compare(old, lost).standing == verdicts.Standing.PASSED


def test_a_baseline_of_an_earlier_release_must_be_recorded_again():
    old, new = (store.load(ROOT / "tests/formats/results_1_emulated.json") for _ in range(2))
    new.context["predictor_hash"] = "first"
    for row in new.rows:
        row.prediction = prediction(1.0)
    status, text = report(old, new)
    assert status == 3 and "a release that had no simulator" in text


def test_predictions_for_another_card_or_cache_are_refused():
    for change, words in (({"target": "a100"}, "cards"), ({"flags": {"cache": "warm"}}, "caches")):
        other = run()
        other.context |= change
        with pytest.raises(UsageError, match=f"different {words}"):
            compare(run(), other)


def test_a_cards_rates_are_part_of_the_predictors_hash():
    slower = dataclasses.replace(H100, datasheet_gbps=2000)
    assert fingerprints.of_predictor(H100) != fingerprints.of_predictor(slower)


def test_flops_that_were_inferred_do_not_make_runs_incomparable():
    stated = run(fields={"flops": 100})
    assert word(stated, run(fields={"flops": 200, "inferred": ["flops"]})) == "same"
    with pytest.raises(UsageError, match="different work"):
        compare(stated, run(fields={"flops": 200}))
