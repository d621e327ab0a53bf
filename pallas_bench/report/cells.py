"""What the tables of a run share: a row's line, its machine code's cells, and the legend."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence

from pallas_bench.report import extras
from pallas_bench.report.config_legend import config_legend
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Row, by_case

MAX_REMARK = 2000
CODE_COLUMNS = (">regs", ">KiB", ">spill", "wgmma")
LEGEND = {
    "right": "the error against the reference, relative to its root mean square.",
    "regs": "registers per thread at launch.",
    "KiB": "shared memory.",
    "spill": "bytes.",
    "roofline time": "at the card's sustained rates. It is no measurement, and no bound.",
    "cost model": "an earlier release's estimate, which has no range. Not a measurement.",
    "roofline": "the time at sustained rates, over the time measured.",
    "speedup": "XLA's time over the row's; medians over alternating rounds.",
}


def table(
    title: str,
    columns: Sequence[str],
    rows: Sequence[Row],
    line: Callable[[Row], Line | Iterable[Line]],
    legend: Mapping[str, str] | None = None,
    footnotes: Iterable[str] = (),
    notes: bool = True,
    on_cpu: bool = True,
) -> Table:
    """Makes a table with `line(row)` for each row.

    Args:
      notes: Whether a row's `note` becomes a footnote.
      on_cpu: Whether the table shows the times of those rows that a CPU timed.
    """

    def lines(group: Sequence[Row]) -> list[Line]:
        made = map(line, group)
        return [one for some in made for one in ([some] if isinstance(some, Line) else some)]

    groups = [(_heading(group, on_cpu), lines(group)) for group in by_case(rows).values()]
    said = dict.fromkeys(f"{row.impl_name}: {row.note}." for row in rows if row.note and notes)
    meanings = {**LEGEND, "config": config_legend(rows), **(legend or {})}
    return Table(title, ["impl", *columns], groups, [*filter(None, footnotes), *said], meanings)


def _heading(group: Sequence[Row], on_cpu: bool) -> str:
    """Returns a case's name, which filters match. Above a CPU's times, it returns the title."""
    row = next((row for row in group if row.timed_on_cpu), group[0])
    if on_cpu and row.timed_on_cpu:
        return row.label
    return f"{row.case} (tf32)" if row.precision == "tf32" else row.case


def line(row: Row, *cells: str, remarks: Iterable[str | None] = ()) -> Line:
    """Returns a line of these cells. A row that failed or has none shows its status instead."""
    found = dict.fromkeys(filter(None, [row.message, *remarks, *row.warnings, row.code_fault]))
    notes = [extras.printable(" ".join(note[:MAX_REMARK].split("\n"))) for note in found]
    style = "red" if row.failed else "yellow" if row.warnings or row.code_fault else ""
    if row.failed or not any(cells):
        return Line([row.impl], f"{row.status}: {'; '.join(notes)}", style or "dim")
    return Line([row.impl, *cells], "; ".join(notes), style)


def config(row: Row) -> str:
    """Returns the config's label, unless the row's name spells out its fields already."""
    return "" if row.overrides else row.config_label or ""


def site(path_and_line: str) -> str:
    """Shortens a source line's place to its last folder, its file and its number."""
    return extras.printable("/".join(path_and_line.split("/")[-2:]))


def code(row: Row) -> list[str]:
    if not row.code:
        return [""] * len(CODE_COLUMNS)
    wgmma = "serial" if row.code["serialized"] else "async" if row.code.get("hgmma") else ""
    smem = f"{row.code['smem_bytes'] / 1024:.0f}"
    return [str(row.code["registers"]), smem, str(row.code["spill_bytes"]), wgmma]


def without_skipped(rows: Sequence[Row]) -> tuple[Sequence[Row], list[str]]:
    shown = [row for row in rows if row.status != "skipped"] or rows
    return shown, skipped(rows, shown)


def skipped(rows: Sequence[Row], shown: Sequence[Row]) -> list[str]:
    """Returns the footnotes for the rows that are not shown, one for each reason."""
    keys = {row.key for row in shown}
    counts = collections.Counter(row.message for row in rows if row.key not in keys)
    return [f"{count} of {len(rows)} rows skipped: {why}." for why, count in counts.items()]
