"""The tables of a run. What was measured, checked or predicted never shares a column."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from pallas_bench.case import BASELINE
from pallas_bench.report import (
    breakdown,
    cells,
    extras,
    forecast_tables,
    forecasts,
    inspection,
    kernels,
)
from pallas_bench.report.kernels import Kernel
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Row, Run, by_case, numbers, verdicts

INTERPRETED = "interpreted: the time of a simulation, which says nothing about a GPU"
STAND_IN = "case@shape: a smaller stand-in for that case."
MAX_DETAILED = 8  # With more kernels of the user's own than this, the console shows them briefly.


def tables(run: Run) -> list[Table]:
    """Returns the tables that show every row."""
    return _finished(run, _in_full)


def brief(run: Run) -> list[Table]:
    """Returns tables with a line for each kernel. Outside `--mode=bench`, they show every row."""
    return _finished(run, _in_brief if run.context.get("mode", "bench") == "bench" else _in_full)


def brief_then_whole(run: Run) -> list[Table]:
    """Returns the brief table that sets timed kernels beside XLA, and then the whole tables."""

    def make(run: Run, rows: Sequence[Row]) -> list[Table]:
        timed = [k for k in kernels.ours(rows) if k.timed and not extras.names([k.row])]
        lead = _against_xla(run, timed)
        return [dataclasses.replace(lead, title="kernels beside XLA"), *_in_full(run, rows)]

    return _finished(run, make)


def _finished(run: Run, make: Callable[[Run, Sequence[Row]], list[Table]]) -> list[Table]:
    """Makes each suite's tables, without empty tables or columns, or repeated footnotes."""
    finished, said = [], set[object]()
    for suite, rows in run.by_suite().items():
        made = [Table("not run.", [], [("", [Line([], str(rows[0].message), "yellow")])])]
        if not all(row.left_out or (row.unfinished and row.status == "skipped") for row in rows):
            made = make(run, rows)
        for table in (table.without_empty_columns() for table in made if table.groups):
            notes = [note for note in table.footnotes if note not in said]
            legend = dict(item for item in table.legend.items() if item not in said)
            said.update(notes, legend.items())
            title = f"{suite}: {table.title}"
            finished.append(dataclasses.replace(table, title=title, footnotes=notes, legend=legend))
    return finished


def _in_full(run: Run, rows: Sequence[Row]) -> list[Table]:
    if (mode := run.context.get("mode")) == "inspect":
        return inspection.tables(run, rows)
    if mode in ("verify", "tune"):
        return [_verification(run, rows) if mode == "verify" else _trials(run, rows)]
    unrun = [kernel for kernel in kernels.among(rows) if not _ran(run, kernel.row)]
    found = forecasts.among(rows)
    checks, timings = _checks(run, unrun, notes=True), _timings(run, _measured(run, rows))
    if run.context.get("card"):
        errors = forecast_tables.errors(run, rows)
        return [checks, timings, _profiles(rows), errors, *breakdown.in_full(found)]
    predicted = [forecast_tables.every_row(run, found), *breakdown.in_full(found)]
    return [*_failures_first(unrun, checks, predicted), timings, _profiles(rows)]


def _failures_first(unrun: Sequence[Kernel], checks: Table, predicted: list[Table]) -> list[Table]:
    """Leads with the predictions, unless one of our kernels is not known to be right."""
    if all(kernel.right for kernel in unrun if kernel.row.ours):
        return [*predicted, checks]
    return [checks, *predicted]


def _in_brief(run: Run, rows: Sequence[Row]) -> list[Table]:
    """Shows only the kernels, except in a case that has none or has more to show than times."""
    # On a GPU or TPU that runs no kernel, the times are what was asked for.
    other_device = run.context.get("platform", "cpu") != "cpu" and not run.context.get("card")
    ours = [] if other_device else kernels.ours(rows)
    with_kernel = {kernel.row.case for kernel in ours}
    whole = {
        case
        for (_, case), group in by_case(_measured(run, rows)).items()
        if (group[0].stands_in_for or case) not in with_kernel
        or extras.names(group)
        or any(row.interpreted or (row.failed and not row.ours) for row in group)
    }
    ran = [kernel for kernel in ours if _ran(run, kernel.row) and kernel.row.case not in whole]
    unrun = [kernel for kernel in ours if not _ran(run, kernel.row)]
    shown_whole = [row for row in _measured(run, rows) if row.case in whole]
    return [
        *_unrun_in_brief(run, rows, unrun),
        _against_xla(run, ran),
        _timings(run, shown_whole),
        forecast_tables.errors(run, shown_whole),
        _profiles(rows),
    ]


def _unrun_in_brief(run: Run, rows: Sequence[Row], unrun: Sequence[Kernel]) -> list[Table]:
    """Shows a few kernels of the user's own in full, and any others with a line each."""
    cases = {kernel.row.case for kernel in unrun}
    found = [one for one in forecasts.among(rows) if one.row.case in cases]
    if len(unrun) <= MAX_DETAILED and any(kernel.row.must_check for kernel in unrun):
        predicted = [forecast_tables.every_row(run, found), *breakdown.in_full(found)]
        return _failures_first(unrun, _checks(run, unrun, notes=False), predicted)
    # The answer has said that the others are right, and summary.md has their lines.
    keys = {one.row.key for one in found}
    notable = [k for k in unrun if not k.right or k.warnings or k.row.key not in keys]
    predicted = [forecast_tables.beside_xla(run, found), breakdown.of_several_kernels(found)]
    return _failures_first(unrun, _checks(run, notable, notes=False), predicted)


def _ran(run: Run, row: Row) -> bool:
    """Whether a Pallas row belongs among the measured ones."""
    return not row.interpreted and bool(run.context.get("card") or row.time_ms or row.device)


def _measured(run: Run, rows: Iterable[Row]) -> list[Row]:
    def belongs(row: Row) -> bool:
        if row.kind == "pallas":
            return bool(row.time_ms or _ran(run, row))
        return row.status != "compiled"  # It was compiled only to be predicted.

    return [row for row in rows if not row.same_as and belongs(row)]


def _checks(run: Run, unrun: Sequence[Kernel], notes: bool) -> Table:
    """Tabulates the kernels that no card ran, each with what was found on its stand-in."""
    by_key = {kernel.row.key: kernel for kernel in unrun}
    # One that was not compiled still gets a line if its stand-in ran.
    alone = {k.row.key for k in unrun if not k.stand_in or k.stand_in.status == "skipped"}
    kept = [k.row for k in unrun if k.row.key not in alone or k.row.status != "skipped"]
    shown = kept or [k.row for k in unrun]
    skips = cells.skipped([k.row for k in unrun], shown)

    def line(row: Row) -> Line:
        kernel = by_key[row.key]
        if kernel.failure or row.status == "unsupported" or not (row.code or kernel.check):
            return cells.line(kernel.failure or row)
        error = numbers.error(kernel.error)
        why = None if kernel.check or row.peer else kernel.why_unchecked
        if kernel.check and row.why_unchecked:
            why = f"the full size was {row.message}"
        return cells.line(
            dataclasses.replace(row, message=None),
            cells.config(row),
            f"yes, {error}".removesuffix(", ") if kernel.right else "unchecked",
            *cells.code(row)[: None if notes else -1],
            numbers.duration(row.floor_ms),
            numbers.duration(forecasts.cost_model_ms(row)),
            remarks=[why, *kernel.warnings],
        )

    compiled = f", compiled for {run.compiled_for(shown)}" if any(r.code for r in shown) else ""
    code = cells.CODE_COLUMNS[: None if notes else -1]
    columns = ["config", "right", *code, ">roofline time", ">cost model"]
    title = f"Pallas kernels{compiled}. Not run on a GPU."
    return cells.table(title, columns, shown, line, footnotes=skips, notes=notes)


def _against_xla(run: Run, ran: Sequence[Kernel]) -> Table:
    by_key = {kernel.row.key: kernel for kernel in ran}
    shown, skips = cells.without_skipped([kernel.row for kernel in ran])
    off_by = {
        row.key: f"{miss.error:+.0%}{' ' if miss.in_range else '!'}"
        for row, miss in forecasts.misses(run, shown)
    }

    def line(row: Row) -> Line:
        if row.time_ms is None:
            return cells.line(row)
        kernel = by_key[row.key]
        others = [r for r in kernel.rivals if verdicts.timed(r) and not r.ours]
        peers = (other for other in others if other.impl != BASELINE)
        peer = min(peers, key=lambda other: other.time_ms or 0, default=None)
        return cells.line(
            row,
            numbers.duration(row.time_ms),
            numbers.figure(row.tflops if row.precision or not row.gbps else None),
            numbers.figure(None if row.precision else row.gbps),
            numbers.percent(kernel.roofline_share),
            numbers.duration(kernel.baseline.time_ms if kernel.baseline else None),
            *_speedup(row),
            f"{numbers.duration(peer.time_ms)} {peer.impl}" if peer else "",
            off_by.get(row.key, ""),
        )

    columns = [">time", ">TFLOP/s", ">GB/s", ">roofline", ">XLA", ">speedup", "95% CI", "best peer"]
    columns += [">off by"]
    legend = {"off by": "the prediction's error; ! is out of its range."}
    return cells.table(_measured_on(run, shown), columns, shown, line, legend, skips, notes=False)


def _measured_on(run: Run, rows: Sequence[Row]) -> str:
    clocks = sorted({row.clock for row in rows if row.clock})
    return f"measured on {run.device}" + (f", {' and '.join(clocks)} clock" if clocks else "")


def _speedup(row: Row) -> list[str]:
    low, high = row.speedup_ci or (0, 0)
    interval = f"{low:.2f}-{high:.2f}" if low >= 0.1 else ""
    return [numbers.ratio(row.speedup), interval]


def _timings(run: Run, rows: Sequence[Row]) -> Table:
    shown, skips = cells.without_skipped(rows)
    several_clocks = len({row.clock for row in shown if row.clock}) > 1
    figures = extras.names(shown)

    def line(row: Row) -> Line:
        if row.time_ms is None:
            return cells.line(row)
        how = [row.clock if several_clocks else "", "warm" if row.cache == "warm" else ""]
        return cells.line(
            row,
            numbers.duration(row.time_ms),
            *(extras.cell(row, name) for name in figures),
            numbers.figure(row.tflops),
            numbers.figure(row.gbps),
            numbers.percent(row.bandwidth_share if not row.precision else None),
            *_speedup(row),
            numbers.error(row.rel_error),
            " ".join(filter(None, ["interpreted" if row.interpreted else "", *how])),
            remarks=[extras.text(row)],
        )

    columns = [">time", *(f">{extras.heading(name)}" for name in figures)]
    columns += [">TFLOP/s", ">GB/s", ">of peak", ">speedup", "95% CI", ">error", "how"]
    legend = {"of peak": "of the datasheet's bandwidth.", "how": "caches are cold unless warm."}
    footnotes = [f"{INTERPRETED}." if any(row.interpreted for row in shown) else "", *skips]
    return cells.table(_measured_on(run, shown), columns, shown, line, legend, footnotes)


def _profiles(rows: Sequence[Row]) -> Table:
    def lines(row: Row) -> Iterable[Line]:
        for index, kernel in enumerate((row.profile or {})["kernels"]):
            times = numbers.duration(kernel["time_ms"]), numbers.percent(kernel["share"])
            launch = (kernel.get(name, "") for name in ("regs", "grid", "block"))
            name = extras.printable(kernel["name"][:36])
            yield Line(
                ["" if index else row.impl, name, f"{kernel['launches']:g}", *times, *launch]
            )

    return cells.table(
        "the kernels in one call, from the profiler",
        ["kernel", ">launches", ">time", ">share", ">regs", "grid", "block"],
        [row for row in rows if (row.profile or {}).get("kernels")],
        lines,
        notes=False,
    )


def _verification(run: Run, rows: Sequence[Row]) -> Table:
    def line(row: Row) -> Line:
        if row.status != "ok" or not (seen := row.coverage):
            return cells.line(row)
        return cells.line(
            row,
            cells.config(row),
            row.checked_on or "",
            str(seen["runs"]),
            _share(seen["clusters_run"], seen["clusters"]) if "clusters" in seen else "all",
            _share(seen["values_judged"], seen["values"]),
            f"yes, {numbers.error(row.rel_error)}",
        )

    on_card = any(row.checked_on == "card" for row in rows)
    emulated = f"as compiled for {run.compiled_for(rows)}, in the emulator. Not run on a GPU"
    where = f"on {run.device}" if on_card else emulated
    legend = {
        "runs": "schedules in the emulator, or repeats on a card.",
        "clusters": "how many were run.",
        "values": "how many were judged.",
    }
    return cells.table(
        f"Pallas kernels verified {where}.",
        ["config", "on", ">runs", ">clusters", ">values", "right"],
        rows,
        line,
        legend,
        [STAND_IN if any(r.stands_in_for for r in rows) else ""],
    )


def _share(part: int, whole: int) -> str:
    return "all" if part == whole else f"{part:,} of {whole:,}"


def _trials(run: Run, rows: Sequence[Row]) -> Table:
    if not any(row.time_ms for row in rows):
        return forecast_tables.ranked_configs(run, rows)

    def line(row: Row) -> Line:
        short = dataclasses.replace(row, impl=row.impl_name)
        if row.time_ms is None:
            return cells.line(short, remarks=[row.config_label])
        return cells.line(
            short,
            row.config_label or "",
            str((row.config or {}).get("panel", "")),
            row.trial or "",
            numbers.duration(row.time_ms),
            numbers.duration(row.wall_ms),
            numbers.duration(row.prediction["time_ms"] if row.prediction else None),
        )

    return cells.table(
        f"tuning on {run.device}.",
        ["config", ">panel", "stage", ">time", ">wall time", ">predicted"],
        rows,
        line,
        {"predicted": f"for {run.compiled_for(rows)}. Not a measurement."},
    )
