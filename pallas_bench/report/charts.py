"""The main charts in TensorBoard. Their groups start with a digit, so that they sort first.

A chart holds only one kind of figure, and its group says which: measured, predicted or counted.
"""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_bench.report import forecasts, kernels
from pallas_bench.report.forecasts import Forecast
from pallas_bench.report.kernels import Kernel
from pallas_bench.results import Row, Run, file_name, verdicts
from pallas_bench.results.outlook import Estimate
from pallas_bench.results.rows import grouped

SUMMARY = "0 Summary"
CODE_CHARTS = {"registers": "registers", "spill_bytes": "spilled bytes", "launches": "launches"}
COUNTER_CHARTS = {
    "instructions": "instructions",
    "global_bytes": "global bytes",
    "excess_sectors": "uncoalesced sectors",
    "bank_conflicts": "bank conflicts",
}


class Point(NamedTuple):
    run: str  # TensorBoard's word for a line. It is a folder.
    tag: str
    value: float | None


def points(run: Run) -> Iterator[Point]:
    for suite, rows in run.by_suite().items():
        rows = [row for row in rows if not row.trial]
        compiled = f"compiled for {run.compiled_for(rows)}"
        yield from _measured(file_name(run.device), suite, rows)
        yield from _summary(file_name(compiled), suite, kernels.ours(rows))
        yield from _predicted(file_name(compiled), suite, rows)
        yield from _counted(file_name(compiled), suite, rows)
        yield from _prediction_errors(run, suite, rows)


def _title(row: Row) -> str:
    """Returns a row's label with no real slash, since a slash separates the parts of a tag."""
    return row.label.replace("/", "∕")


def _card_title(row: Row) -> str:
    """Returns the title of a row's case as it is on a card, even if a CPU timed the row."""
    return (row.title or row.case).replace("/", "∕")


def _measured(device: str, suite: str, rows: Sequence[Row]) -> Iterator[Point]:
    timed = [row for row in rows if verdicts.timed(row) and not row.same_as]
    on_cpu = " on a CPU" if any(row.timed_on_cpu for row in timed) else ""
    # In a suite of kernels, a CPU's times come last and are left out of the summary.
    secondary = bool(on_cpu and kernels.ours(rows))
    group = f"{4 if secondary else 1} {suite}, measured{on_cpu}"
    for impl, own in grouped(timed, lambda row: row.impl).items():
        line = f"{device}/{file_name(impl)}"
        if not secondary:
            mean = kernels.geometric_mean(row.speedup for row in own)
            yield Point(line, f"{SUMMARY}/{suite}: Speedup over XLA{on_cpu}", mean)
            shares = (row.floor_ms / row.time_ms for row in own if row.floor_ms and row.time_ms)
            yield Point(
                line, f"{SUMMARY}/{suite}: fraction of roofline", kernels.geometric_mean(shares)
            )
        for row in own:
            if row.tflops and (row.precision or not row.gbps):
                yield Point(line, f"{group}: TFLOP∕s/{_title(row)}", row.tflops)
            else:
                yield Point(line, f"{group}: ms/{_title(row)}", row.time_ms)


def _summary(card: str, suite: str, ours: Sequence[Kernel]) -> Iterator[Point]:
    for impl in dict.fromkeys(kernel.row.impl for kernel in ours):
        own = [kernel for kernel in ours if kernel.row.impl == impl]
        line, codes = f"{card}/{file_name(impl)}", [k.row.code for k in own if k.row.code]
        figures: dict[str, float | None] = {
            "kernels right": sum(kernel.right for kernel in own),
            "wrong kernels": sum(bool(kernel.failure) for kernel in own),
            "spilled bytes": sum(code["spill_bytes"] for code in codes) if codes else None,
        }
        yield from (Point(line, f"{SUMMARY}/{suite}: {name}", x) for name, x in figures.items())


def _predicted(card: str, suite: str, rows: Sequence[Row]) -> Iterator[Point]:
    group, found = f"2 {suite}, PREDICTED, not measured", forecasts.among(rows)
    by_impl: dict[str, list[Forecast]] = {}
    for one in found:
        line, title = f"{card}/{file_name(one.row.impl)}", _card_title(one.row)
        line += " (cost model)" if one.by_cost_model else ""
        yield from _with_range(line, f"{group}: ms/{title}", one.time_ms)
        yield from _with_range(line, f"{group}: speedup over XLA/{title}", one.speedup)
        if one.unit != "µs":
            yield from _with_range(
                line, f"{group}: {one.unit.replace('/', '∕')}/{title}", one.figure
            )
        if one.row.ours:
            by_impl.setdefault(line, []).append(one)
    for line, own in by_impl.items():
        mean = forecasts.mean_speedup(own)
        yield from _with_range(line, f"{SUMMARY}/{suite}: PREDICTED speedup over XLA", mean)
        share = kernels.geometric_mean(one.roofline_share for one in own)
        yield Point(line, f"{SUMMARY}/{suite}: predicted, of roofline", share)
    floors: dict[str, float | None] = {}
    for row in (kernel.row for kernel in kernels.among(rows)):
        tag = f"{group}: ms/{_card_title(row)}"
        floors[tag] = floors.get(tag) or row.floor_ms
        line = f"{card}/{file_name(row.impl)} (cost model)"
        yield Point(line, tag, forecasts.cost_model_ms(row))
    yield from (Point(f"{card}/roofline", tag, ms) for tag, ms in floors.items())


def _with_range(line: str, tag: str, estimate: Estimate | None) -> Iterator[Point]:
    """Yields a predicted figure, and each end of its range as a line of the same chart."""
    if estimate:
        yield Point(line, tag, estimate.value)
        yield Point(f"{line} (low)", tag, estimate.low)
        yield Point(f"{line} (high)", tag, estimate.high)


def _prediction_errors(run: Run, suite: str, rows: Sequence[Row]) -> Iterator[Point]:
    for impl, own in grouped(rows, lambda row: row.impl).items():
        if errors := [abs(miss.error) for _, miss in forecasts.misses(run, own)]:
            line = f"{file_name(run.device)}/{file_name(impl)}"
            tag = f"{SUMMARY}/{suite}: mean error of predictions"
            yield Point(line, tag, statistics.mean(errors))


def _counted(card: str, suite: str, rows: Sequence[Row]) -> Iterator[Point]:
    for row in (kernel.row for kernel in kernels.among(rows)):
        figures = {name: (row.code or {}).get(key) for key, name in CODE_CHARTS.items()}
        # An earlier release may have stored a stand-in's counters on the full-size row.
        if row.counters and (row.sampled or row.counted_on == row.shape):
            figures |= {name: row.counters.get(key) for key, name in COUNTER_CHARTS.items()}
        for name, value in figures.items():
            tag = f"3 {suite}, counted: {name}/{_card_title(row)}"
            yield Point(f"{card}/{file_name(row.impl)}", tag, value)
    for row in (row for row in rows if row.kind != "pallas" and row.code):
        tag = f"3 {suite}, counted: launches/{_card_title(row)}"
        yield Point(f"{card}/{file_name(row.impl)}", tag, (row.code or {}).get("launches"))
