"""The tables of predicted speed, and of how far a card showed the predictions to be off."""

import dataclasses
import math
from collections.abc import Sequence

from pallas_bench.report import breakdown, cells, extras, forecasts
from pallas_bench.report.forecasts import Forecast
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Row, Run, by_case, numbers, outlook

INFERRED = "Where a case gives no flops, they were counted from its JAX code."
LEGEND = {
    "predicted": "with its range in brackets.",
    "against XLA": "too close to call if the ranges overlap.",
}


def beside_xla(run: Run, found: Sequence[Forecast]) -> Table:
    """Gives a line to each of our kernels and to each library, with XLA's figure in a column."""
    by_key = {one.row.key: one for one in found if one.row.ours or one.is_library}

    def line(row: Row) -> Line:
        one = by_key[row.key]
        theirs = _figure(one.baseline) if one.baseline else ""
        shown = [_figure(one), theirs, one.unit, one.call or "", _limit(one)]
        refused = one.baseline.refusal if one.baseline else None
        return _line(one, shown, f"XLA's is {refused}" if refused else None)

    columns = [">predicted", ">XLA, predicted", "unit", "against XLA", "bound by"]
    rows = [one.row for one in by_key.values()]
    title, worst = _title(run, found), breakdown.of_the_worst_row(found)
    return cells.table(title, columns, rows, line, LEGEND, [worst], notes=False, on_cpu=False)


def every_row(run: Run, found: Sequence[Forecast]) -> Table:
    """Gives every predicted row a line, with its time and its speedup."""
    by_key = {one.row.key: one for one in found}

    def line(row: Row) -> Line:
        one = by_key[row.key]
        time = numbers.duration(one.time_ms.value if one.time_ms else None)
        speedup = forecasts.ratio_with_range(one.speedup)
        return _line(one, [_figure(one, one.unit), time, speedup, one.call or "", _limit(one)])

    legend = LEGEND | {"speedup": "XLA's predicted time over the row's."}
    columns = [">predicted", ">time", ">speedup", "against XLA", "bound by"]
    rows = [one.row for one in found]
    inferred = [INFERRED] if any("flops" in row.inferred for row in rows) else []
    title = _title(run, found)
    return cells.table(title, columns, rows, line, legend, inferred, notes=False, on_cpu=False)


def ranked_configs(run: Run, rows: Sequence[Row]) -> Table:
    """Lists the configs that `--mode=tune` predicted with no card, with each case's best first."""
    best = {(row.case, row.impl_name): row for row in rows if row.trial == "predicted_best"}
    tried = [row for row in rows if row.trial != "predicted_best"]
    by_key = {one.row.key: one for one in forecasts.among(tried)}

    def place(row: Row) -> tuple[str, bool, float]:
        ms = by_key[row.key].time_ms if row.key in by_key else None
        return row.impl_name, not row.failed, ms.value if ms else math.inf

    def line(row: Row) -> Line:
        short = dataclasses.replace(row, impl=row.impl_name)
        if not (one := by_key.get(row.key)):
            return cells.line(short, remarks=[row.config_label])
        first = best.get((row.case, row.impl_name))
        call: str | None = outlook.call(row.prediction, first.prediction) if first else None
        if first and first.config == row.config:
            call = "the best"
        elif row.grave_code_fault:
            call = "not ranked"
        shown = [row.config_label or "", str((row.config or {}).get("panel", ""))]
        shown += [_figure(one, one.unit), call or "", _limit(one)]
        return _line(dataclasses.replace(one, row=short), shown)

    ordered = [row for group in by_case(tried).values() for row in sorted(group, key=place)]
    return cells.table(
        f"configs {_title(run, list(by_key.values()))}",
        ["config", ">panel", ">predicted", "against the best", "bound by"],
        ordered,
        line,
        LEGEND | {"against the best": LEGEND["against XLA"]},
    )


def _title(run: Run, found: Sequence[Forecast]) -> str:
    return f"predicted for {forecasts.card_name(run, found)}. Not measurements."


def _figure(one: Forecast, unit: str = "") -> str:
    return forecasts.with_range(one.figure, unit) or one.shortfall


def _limit(one: Forecast) -> str:
    limit = "" if one.refusal else extras.printable(one.prediction["limit"])
    return f"{limit} (cost model)" if one.by_cost_model else limit


def _line(one: Forecast, shown: Sequence[str], remark: str | None = None) -> Line:
    # The row's message and warnings are about its check or its time on a CPU, so they stay out.
    remarks = filter(None, [one.refusal, remark, one.row.code_fault])
    style = "yellow" if one.refusal or one.row.code_fault else ""
    text = "; ".join(remarks)[: cells.MAX_REMARK]
    return Line([one.row.impl, *shown], extras.printable(text), style)


def errors(run: Run, rows: Sequence[Row]) -> Table:
    """Sets each prediction beside the time that the card measured."""
    missed = forecasts.misses(run, rows)
    by_key = {row.key: miss for row, miss in missed}

    def line(row: Row) -> Line:
        miss, ms = by_key[row.key], outlook.time_ms(row.prediction)
        assert ms
        measured = [numbers.duration(row.time_ms), row.clock or ""]
        value, low, high = map(numbers.duration, ms)
        verdict = [f"{miss.error:+.0%}", "yes" if miss.in_range else "no"]
        return Line([row.impl, *measured, value, f"{low} to {high}", *verdict])

    legend = {
        "clock": "a wall clock also counts the host's time, which no prediction does.",
        "off by": "the predicted time over the measured one, less 1.",
    }
    return cells.table(
        f"predictions beside the times measured on {run.device}",
        [">measured", "clock", ">predicted", ">range", ">off by", "in range"],
        [row for row, _ in missed],
        line,
        legend,
        notes=False,
    )
