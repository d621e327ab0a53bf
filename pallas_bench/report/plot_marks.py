"""What the plots show of each row: its measured or its predicted figures, or that it failed."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence

from pallas_bench.case import BASELINE
from pallas_bench.report import extras, forecasts
from pallas_bench.results import Row, by_case, failures
from pallas_bench.results.outlook import Estimate

TIME = "time"  # The unit of the cases that have no rate. Its figures are in milliseconds.
INTERPRETED = "(not a GPU time)"  # An earlier release timed kernels in the emulator.


@dataclasses.dataclass(frozen=True)
class Mark:
    """One row in a plot. A figure with no range has `low` and `high` equal to its value."""

    row: Row
    label: str  # The name of its case.
    unit: str
    figure: Estimate | None = None
    time_ms: Estimate | None = None
    speedup: Estimate | None = None
    remark: str = ""  # It follows the figure, or stands in its place.

    @property
    def failed(self) -> bool:
        return self.row.failed

    def as_time(self) -> "Mark":
        return dataclasses.replace(self, unit=TIME, figure=self.time_ms)


def grouped(marks: Iterable[Mark], key: Callable[[Mark], str]) -> dict[str, list[Mark]]:
    groups: dict[str, list[Mark]] = {}
    for mark in marks:
        groups.setdefault(key(mark), []).append(mark)
    return groups


def cases(marks: Iterable[Mark]) -> list[list[Mark]]:
    return list(grouped(marks, lambda mark: mark.row.case).values())


def failed_rows(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows that failed. A stand-in's failure is given to its full-size row."""
    by_key = {row.key: row for row in rows}
    found = {
        row.full_size_key: by_key.get(row.full_size_key, row).ended(row.status, row.message or "")
        for row in failures.among(rows)
    }
    return list(found.values())


def timed(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows whose times are worth showing, and each measurement only once."""
    failed = {row.full_size_key for row in failed_rows(rows)}
    kept = (row for row in rows if row.time_ms and row.trial in (None, "winner"))
    return [row for row in kept if not row.same_as and row.full_size_key not in failed]


def measured(rows: Sequence[Row]) -> list[Mark]:
    marks = []
    for case in by_case(timed(rows)).values():
        unit, value = _measured_unit(case)
        for row in case:
            speedup = None
            if row.speedup and row.impl != BASELINE and not row.interpreted:
                speedup = Estimate(row.speedup, *(row.speedup_ci or [row.speedup] * 2))
            figures = _exact(value(row)), _exact(row.time_ms), speedup
            remark = INTERPRETED if row.interpreted else ""
            marks.append(Mark(row, case[0].label, unit, *figures, remark))
    return _with_failures(marks, rows)


def predicted(rows: Sequence[Row]) -> list[Mark]:
    marks = []
    for one in forecasts.among(row for row in rows if row.trial != "predicted_best"):
        why = one.shortfall or ("cost model" if one.by_cost_model else "")
        remark = why and f"({why})"
        figures = one.figure, one.time_ms, one.speedup
        mark = Mark(one.row, one.row.title or one.row.case, one.unit, *figures, remark)
        marks.append(mark.as_time() if one.unit == "µs" else mark)
    return _with_failures(marks, rows)


def _exact(value: float | None) -> Estimate | None:
    return Estimate(value, value, value) if value and 0 < value < math.inf else None


def _measured_unit(case: Sequence[Row]) -> tuple[str, Callable[[Row], float | None]]:
    """Chooses a unit that all the rows of a case have. A model's own, such as tokens/s, is best."""
    rates = (name for name in extras.names(case) if name.endswith("_per_s"))
    if own := [name for name in rates if all(name in extras.names([row]) for row in case)]:
        return extras.heading(own[0]), lambda row: row.extra[own[0]]
    if all(row.tflops and (row.precision or not row.gbps) for row in case):
        return "TFLOP/s", lambda row: row.tflops
    if all(row.gbps for row in case):
        return "GB/s", lambda row: row.gbps
    return TIME, lambda row: row.time_ms


def _with_failures(marks: list[Mark], rows: Sequence[Row]) -> list[Mark]:
    """Adds a mark for each failed row, and puts all in the run's order with XLA first in a case."""
    by_name = {mark.row.full_size_key.case: mark for mark in marks}
    for row in failed_rows(rows):
        remark = f"FAILED ({row.status})"
        if beside := by_name.get(row.full_size_key.case):
            row = dataclasses.replace(row, case=beside.row.case)
            marks.append(Mark(row, beside.label, beside.unit, remark=remark))
        else:
            unit = marks[0].unit if marks else TIME
            marks.append(Mark(row, row.title or row.case, unit, remark=remark))
    case_order = {case: index for index, (_, case) in enumerate(by_case(rows))}
    row_order = {row.key: index for index, row in enumerate(rows)}
    marks.sort(key=lambda mark: row_order.get(mark.row.key, len(rows)))
    return sorted(marks, key=lambda mark: (case_order[mark.row.case], mark.row.impl != BASELINE))
