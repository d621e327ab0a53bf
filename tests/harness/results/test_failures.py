"""Every report blames the same row when a kernel or its stand-in fails."""

import pytest

from pallas_bench.report import answer, headline, plot_marks
from pallas_bench.results import Row, Run, verdicts


def kernel(full_size, stand_in, interpreted=False):
    common = {"suite": "s", "impl": "pallas", "kind": "pallas"}
    return [
        Row(case="c", status=full_size, message="large", interpreted=interpreted, **common),
        Row(case="c@2", status=stand_in, message="small", shape="2", stands_in_for="c", **common),
    ]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("rows", "status", "message"),
    [
        (kernel("compiled", "wrong"), "wrong", "on 2, small"),
        (kernel("error", "ok"), "error", "large"),
        (kernel("error", "wrong"), "error", "large"),
        (kernel("error", "wrong", interpreted=True), "wrong", "on 2, small"),
    ],
)
def test_the_reports_and_the_gate_give_one_cause(rows, status, message, order):
    run = Run({}, rows[::order])
    cause = f"{status}: {message}"
    assert list(map(str, headline.failed_rows(run))) == [f"pallas on c: {cause}"]
    assert answer.lines(run)[1] == f"{status.capitalize()}: pallas on c: {message}"
    plotted = plot_marks.failed_rows(run.rows)
    assert [(row.case, row.status, row.message) for row in plotted] == [("c", status, message)]
    judged = verdicts.compare(Run({}, []), run, None, lambda row: True).verdicts
    assert [(one.key.case, one.word, one.gap) for one in judged] == [("c", "failed", cause)]
