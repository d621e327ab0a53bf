"""TensorBoard's charts of rates and speedups: for each suite, and then for each case.

A chart holds measurements or predictions, never both. Counts have no chart, because they seldom
change, and TensorBoard's smoothing would show 0.28 spills.
"""

import collections
import hashlib
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_bench import suites
from pallas_bench.case import BASELINE
from pallas_bench.report import extras, forecasts, kernels, tables
from pallas_bench.results import Row, Run, file_name, verdicts
from pallas_bench.results.rows import grouped

# TensorBoard sorts groups by name, and opens the first two.
LATEST, SUMMARY = "0 Latest run", "0 Summary"
INTERPRETER = "interpreter (not a GPU time)"
PREDICTED = "A prediction, not a measurement. The suite's plots and the Text page give its range."
UNCHARTED = ("calls_per_s", "devices")  # One repeats the time, and the other never changes.
DEFAULT_DTYPES = ["bfloat16"]
# A slash would split a tag, so these have a division sign.
UNITS = {"tflops": "TFLOP∕s", "gbps": "GB∕s"}


class Point(NamedTuple):
    line: str  # The folder of its events, which TensorBoard calls a run.
    tag: str
    value: float
    description: str | None = None


class Figures(NamedTuple):
    """A row's figures, measured or predicted, by the last part of their tags."""

    row: Row
    line: str
    values: dict[str, float | None]


def points(run: Run) -> Iterator[Point]:
    for suite, rows in run.by_suite().items():
        rows = [row for row in rows if not row.trial]
        measured, predicted = _measured(run, rows), _predicted(run, rows)
        yield from _measured_cases(measured)
        yield from _predicted_cases(predicted)
        yield from _prediction_errors(run, suite, rows)
        if any(row.failed or row.unfinished for row in rows):
            continue  # A mean over the other cases would look like a change in speed.
        title = _title(run, suite, rows)
        timed = [one for one in measured if verdicts.timed(one.row) and not one.row.same_as]
        if not any(one.row.timed_on_cpu for one in timed):
            yield from _means(f"{SUMMARY}/{title}", timed)
        elif not kernels.ours(rows):  # A CPU's times say nothing about a suite of GPU kernels.
            yield from _means(f"{SUMMARY}, on a CPU/{title}", timed)
        means = _means(f"{SUMMARY}, PREDICTED, not measured/{title}", predicted)
        yield from (point._replace(description=PREDICTED) for point in means)


def _title(run: Run, suite: str, rows: Sequence[Row]) -> str:
    """Names a suite's charts. A mean over other cases than usual gets a chart of its own."""
    notes = [run.flags.get("benchmark_filter")]
    declared = suites.declaration(suite, run.flags)
    shapes, dtypes = run.flags.get("shapes"), run.flags.get("dtypes", DEFAULT_DTYPES)
    if declared and declared.case_flags and (shapes or list(dtypes) != DEFAULT_DTYPES):
        names = " ".join(sorted({row.full_size_key.case for row in rows}))
        notes.append(f"shapes {hashlib.sha256(names.encode()).hexdigest()[:4]}")
    if refused := sum(row.ours and row.status == "unsupported" for row in rows):
        notes.append(f"{refused} unsupported")
    return " ".join([suite, *(f"({note})" for note in notes if note)]).replace("/", "∕")


def measured_line(run: Run, row: Row) -> str:
    return f"{INTERPRETER if row.interpreted else file_name(run.device)}/{file_name(row.impl)}"


def _measured(run: Run, rows: Sequence[Row]) -> list[Figures]:
    found = []
    for row in (row for row in rows if row.time_ms):
        values = {"speedup": row.speedup, "tflops": row.tflops, "time_ms": row.time_ms}
        if not row.precision:
            values["gbps"] = row.gbps
        values |= {name: row.extra[name] for name in extras.names([row]) if name not in UNCHARTED}
        found.append(Figures(row, measured_line(run, row), values))
    return found


def _predicted(run: Run, rows: Sequence[Row]) -> list[Figures]:
    """Returns the predictions for the cases in which no card timed a kernel."""
    on_card = {row.case for row in rows if row.kind == "pallas" and verdicts.timed(row)}
    card = file_name(f"compiled for {run.compiled_for(rows)}")
    found = []
    for one in forecasts.among(rows):
        if one.row.case in on_card or not (one.figure and one.time_ms):
            continue
        values = {"speedup": one.speedup.value if one.speedup else None}
        if one.unit == "µs":
            values["time_ms"] = one.time_ms.value
        else:
            values["tflops" if one.unit == "TFLOP/s" else "gbps"] = one.figure.value
        line = f"{card}/{file_name(one.row.impl)}" + (" (cost model)" if one.by_cost_model else "")
        found.append(Figures(one.row, line, values))
    for row in rows:
        if row.case not in on_card and (ms := forecasts.cost_model_ms(row)):
            line = f"{card}/{file_name(row.impl)} (cost model)"
            found.append(Figures(row, line, {"time_ms": ms}))
    return found


def _measured_cases(found: Sequence[Figures]) -> Iterator[Point]:
    """Scripts read these tags, so they have a case's name and not its shorter title."""
    for row, line, values in found:
        description = tables.INTERPRETED if row.interpreted else None
        for name, value in values.items():
            if value is not None and (row.impl, name) != (BASELINE, "speedup"):  # That is always 1.
                yield Point(line, f"{row.suite}/{row.case}/{name}", value, description)


def _predicted_cases(found: Sequence[Figures]) -> Iterator[Point]:
    """A tag ends with the case's title, since a narrow chart shows only that part of it."""
    titles = {one.row.case: one.row.title or one.row.case for one in found}
    uses = collections.Counter(titles.values())
    groups = UNITS | {"speedup": "speedup over XLA", "time_ms": "ms"}
    for row, line, values in found:
        title = (titles[row.case] if uses[titles[row.case]] == 1 else row.case).replace("/", "∕")
        for name, value in values.items():
            if value is not None:
                tag = f"2 {row.suite}, PREDICTED, not measured: {groups[name]}/{title}"
                yield Point(line, tag, value, PREDICTED)


def _means(title: str, found: Sequence[Figures]) -> Iterator[Point]:
    """Yields a suite's geometric means. A mean of one case would repeat that case's chart."""
    lines: dict[str, dict[str, Figures]] = collections.defaultdict(dict)
    for one in found:
        lines[one.line][one.row.case] = one
    if len({one.row.case for one in found}) < 2:
        return
    for line, cases in lines.items():
        ratios = (x.values.get("speedup") for x in cases.values() if x.row.impl != BASELINE)
        if mean := kernels.geometric_mean(ratios):
            yield Point(line, f"{title}: Speedup over XLA", mean)
    for name, unit in UNITS.items():
        rated = [one for one in found if _rate_name(one) == name]
        # Lines can be compared only if they average the same cases: those of our main kernel.
        ours = collections.Counter(one.line for one in rated if one.row.ours)
        main = (ours or collections.Counter(one.line for one in rated)).most_common(1)
        shared = [one.row.case for one in rated if one.line == main[0][0]]
        for line, cases in lines.items():
            rates = [cases[case].values.get(name) if case in cases else None for case in shared]
            if len(rates) > 1 and all(rates) and (mean := kernels.geometric_mean(rates)):
                yield Point(line, f"{title}: {unit}", mean)


def _rate_name(one: Figures) -> str | None:
    """Returns the one rate that stands for a row in its suite's means."""
    return next((name for name in ("gbps", "tflops") if one.values.get(name)), None)


def _prediction_errors(run: Run, suite: str, rows: Sequence[Row]) -> Iterator[Point]:
    for own in grouped(rows, lambda row: row.impl).values():
        if errors := [abs(miss.error) for _, miss in forecasts.misses(run, own)]:
            tag = f"{suite}, predictions against measurements/mean error"
            yield Point(measured_line(run, own[0]), tag, statistics.mean(errors))
