import csv
import io

import pytest

from pallas_bench.report import google_benchmark
from pallas_bench.results.rows import Row
from pallas_bench.results.store import Run


def timed(case, impl, *samples, **fields):
    kind = "pallas" if "pallas" in impl else "xla"
    return Row(
        suite="s",
        case=case,
        impl=impl,
        kind=kind,
        flops=10**9,
        time_ms=sorted(samples)[1],
        samples_ms=list(samples),
        **fields,
    )


ROWS = [
    timed("good", "xla", 4, 4, 4),
    timed("good", "jax_pallas", 3, 3, 3),
    timed("good", "pallas", 1, 2, 6),
    timed("bad", "xla", 4, 4, 4),
    Row(suite="s", case="bad", impl="pallas", kind="pallas", status="wrong", message="zeros"),
    timed("rehearsed", "xla", 4, 4, 4),
    timed("rehearsed", "pallas", 900, 900, 900, interpreted=True),
    Row(suite="s", case="untimed", impl="pallas", kind="pallas", status="compiled"),
]
REPEATED = Run({"flags": {"benchmark_repetitions": 3}}, ROWS)


def test_one_entry_a_case():
    good, bad, rehearsed = google_benchmark.entries(Run({}, ROWS))
    assert good["name"] == "good/iterations:1/manual_time"
    assert [good[key] for key in ("real_time", "TFlops", "jax_TFlops", "speedup")] == [
        2,
        0.5,
        0.25,
        2,
    ]
    assert bad["error_occurred"] and "zeros" in bad["error_message"]
    assert "interpreted" in rehearsed["label"]


def test_repetitions_and_aggregates():
    listed = [e for e in google_benchmark.entries(REPEATED) if e["name"].startswith("good")]
    assert [e["real_time"] for e in listed] == pytest.approx([1, 2, 6, 3, 2, 7**0.5, 7**0.5 / 3])
    assert [e["name"].rpartition("_")[2] for e in listed[3:]] == ["mean", "median", "stddev", "cv"]
    assert google_benchmark.entries(REPEATED, aggregates_only=True)[:4] == listed[3:]


def test_the_file_for_charts_has_only_real_medians():
    listed = google_benchmark.medians(REPEATED)
    assert [(e["name"].split("/")[0], e["real_time"]) for e in listed] == [
        ("good", 2),
        ("rehearsed", 4),
    ]


@pytest.mark.parametrize("status", ["unsupported", "skipped"])
def test_on_a_card_xlas_time_never_stands_for_a_kernel_that_did_not_run(status):
    refused = Row(suite="s", case="c", impl="pallas", kind="pallas", status=status)
    run = Run({"card": {"name": "h100"}}, [timed("c", "xla", 4, 4, 4), refused])
    assert [entry.get("error_occurred") for entry in google_benchmark.entries(run)] == [True]
    assert google_benchmark.medians(run) == []


def test_any_kernel_that_is_wrong_makes_its_case_an_error():
    wrong = Row(suite="s", case="good", impl="pallas_auto", kind="pallas", status="wrong")
    assert google_benchmark.entries(Run({}, [*ROWS, wrong]))[0]["error_occurred"]


def test_csv():
    lines = list(csv.DictReader(io.StringIO(google_benchmark.render(Run({}, ROWS), "csv", False))))
    assert (lines[0]["speedup"], lines[1]["error_occurred"]) == ("2.0", "true")
