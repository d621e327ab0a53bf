"""The plots of a run, as functions that give PNG bytes, by file name.

Each suite has an overview of its speedups over XLA, and pages of bars with one unit on each page.
A plot holds either measured or predicted figures, and its title says which.
"""

import base64
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from pallas_bench import suites
from pallas_bench.report import (
    config_plot,
    config_sweep,
    forecasts,
    plot_labels,
    plot_marks,
    plot_panels,
)
from pallas_bench.report.plot_marks import TIME, Mark
from pallas_bench.report.plot_panels import Line
from pallas_bench.results import Row, Run, figure, file_name
from pallas_bench.results.figure import Heading
from pallas_bench.suites import Drawing

MAX_LINES, MAX_LABEL = 16, 36  # Of an overview, and the characters in the name of one line.
MAX_BARS = 15  # On one page.
MAX_PAGES = 16  # Of one suite.
MAX_CPU_PAGES = 2  # Of a suite whose kernels were predicted, where a CPU's times matter little.
MAX_HEATMAPS = 16
LOW_INTENSITY = 140  # In FLOPs per byte. About half of what an H100 needs to reach its peak.
# These units suit any case. Another one is a model's own, and its cases differ too much to share.
COMMON_UNITS = {"TFLOP/s": "tflops", "GB/s": "gbps", "calls/s": "calls", TIME: "time"}

type Page = list[Mark]


def plots(run: Run) -> dict[str, Callable[[], bytes]]:
    """Returns a function for each of the run's charts, and for each image that a row made.

    The charts come suite by suite, and each suite's most telling one comes first.
    """
    made: dict[str, Callable[[], bytes]] = {
        f"{file_name('.'.join(row.key))}.png": functools.partial(base64.b64decode, row.image)
        for row in run.rows
        if row.image
    }
    drawn = {
        f"{name}.png": functools.partial(figure.render, draw)
        for name, draw in drawings(run).items()
    }
    return {**drawn, **made}


def drawings(run: Run) -> dict[str, Drawing]:
    """Returns each chart's drawing, by the name of its file without `.png`."""
    found: dict[str, Drawing] = {}
    sweeps = [sweep for sweep in config_sweep.sweeps(run) if sweep.winner]
    for suite, rows in run.by_suite().items():
        own = [sweep for sweep in sweeps if sweep.rows[0].suite == suite]
        both = itertools.chain(_of_rows(run, suite, rows), _of_sweeps(run, suite, own))
        found |= {file_name(suite) + suffix: drawing for suffix, drawing in both}
    return found


def _of_rows(run: Run, suite: str, rows: Sequence[Row]) -> Iterator[tuple[str, Drawing]]:
    """Yields the suffix and the drawing of each chart. The first has no suffix."""
    measured, predicted = plot_marks.measured(rows), plot_marks.predicted(rows)
    timed, failures = plot_marks.timed(rows), len(plot_marks.failed_rows(rows))
    colours, card = figure.colours(rows), run.context.get("card")
    heading = _measured_heading(run, suite, failures)
    kernels = [mark.row for mark in predicted if mark.row.kind == "pallas" and not mark.failed]
    kernel_timed = any(row.kind == "pallas" and not row.interpreted for row in timed)
    if (kernels and not kernel_timed) or (not timed and any(mark.figure for mark in predicted)):
        target = forecasts.card_name(run, forecasts.among(rows))
        yield from _charts(_predicted_heading(suite, target, failures), predicted, colours)
        pages = _pages(measured) if timed else []
        for number, drawing in enumerate(_bars(heading, pages, colours, MAX_CPU_PAGES), 1):
            yield _numbered(".measured", number), drawing
    elif timed:
        peak = card["datasheet_gbps"] if card and card["known"] else None
        yield from _charts(heading, measured, colours, peak)
    else:
        nothing = Heading(suite, "no row was timed", failures=failures)
        yield "", functools.partial(plot_panels.draw_nothing, nothing, measured)
    real = [row for row in timed if not row.interpreted]
    if real and (declared := suites.declaration(suite, run.flags)):
        yield from declared.plots(heading, real, card).items()


def _of_sweeps(
    run: Run, suite: str, sweeps: Sequence[config_sweep.Sweep]
) -> Iterator[tuple[str, Drawing]]:
    sweeps = [sweep for index, sweep in enumerate(sweeps) if len(sweep.rows) > 1 or not index]
    for number, sweep in enumerate(sweeps[:MAX_HEATMAPS], 1):
        failures = sum(row.failed for row in sweep.rows)
        if sweep.measured:
            heading = _measured_heading(run, suite, failures)
        else:
            heading = _predicted_heading(suite, run.compiled_for(sweep.rows), failures)
        if len(sweeps) > MAX_HEATMAPS:
            heading = heading.about("", f"Only {MAX_HEATMAPS} of {len(sweeps)} cases are drawn")
        yield _numbered(".config", number), functools.partial(config_plot.draw, heading, sweep)


def _measured_heading(run: Run, suite: str, failures: int) -> Heading:
    return Heading(suite, "measured", (f"On {run.device}",), failures)


def _predicted_heading(suite: str, card: str, failures: int) -> Heading:
    return Heading(suite, "predicted", (f"For {card}, not run on a GPU",), failures)


def _numbered(suffix: str, number: int) -> str:
    return f"{suffix}-{number}" if number > 1 else suffix


def _charts(
    heading: Heading, marks: Sequence[Mark], colours: Mapping[str, str], peak: float | None = None
) -> Iterator[tuple[str, Drawing]]:
    """Yields the overview and then the pages. Where there is no overview, a page has its name."""
    pages, overview = _pages(marks), _overview(heading, marks, colours)
    if overview:
        yield "", overview
    counts: collections.Counter[str] = collections.Counter()
    drawn = _bars(heading, pages, colours, MAX_PAGES, peak, leads=not overview)
    for page, drawing in zip(pages, drawn, strict=False):
        unit = COMMON_UNITS.get(page[0].unit, "rate")
        counts[unit] += 1
        suffix = _numbered(f".{heading.subject}-{unit}", counts[unit])
        yield suffix if overview or page is not pages[0] else "", drawing


def _overview(
    heading: Heading, marks: Sequence[Mark], colours: Mapping[str, str]
) -> Drawing | None:
    """Returns the plot of our speedups, or of the other rows' if we have none.

    A suite with only one case to compare has no overview, since its bars say more.
    """
    ours = any(mark.speedup and mark.row.ours for mark in marks)
    marks = [m for m in marks if m.failed or (m.row.ours if ours else m.speedup)]
    cases = plot_marks.cases(marks)
    if len(cases) < 2 or not any(mark.speedup for mark in marks):
        return None
    lines, note = [Line(case[0].label, case) for case in cases], ""
    families = plot_marks.grouped(marks, lambda mark: plot_labels.family(mark.label))
    crowded = len(lines) > MAX_LINES or any(len(x.label) > MAX_LABEL for x in _short(lines)[1])
    if crowded and 2 < len(families) <= min(MAX_LINES, len(lines) - 1) and all(families):
        lines = [Line(*family) for family in families.items()]
        note = f"{len(cases)} cases, by family"
    elif len(lines) > MAX_LINES:
        lines, note = _extremes(lines), f"The worst and best {MAX_LINES} of {len(cases)} cases"
    shared, lines = _short(lines)
    ranges = any(mark.speedup and mark.speedup.low < mark.speedup.high for mark in marks)
    bands = "Bands are ranges" if ranges and heading.subject == "predicted" else ""
    heading = heading.about("speedup over XLA", note, bands, lead=shared)
    return functools.partial(plot_panels.draw_speedups, heading, lines, colours)


def _extremes(lines: Sequence[Line]) -> list[Line]:
    """Keeps the lines that failed, the slowest and the fastest, in that order."""

    def rank(line: Line) -> tuple[bool, float]:
        speedups = (mark.speedup.value for mark in line.marks if mark.speedup)
        return not any(mark.failed for mark in line.marks), min(speedups, default=0)

    ranked = sorted(lines, key=rank)
    failed = sum(any(mark.failed for mark in line.marks) for line in lines)
    best = max((MAX_LINES - failed) // 2, 1)
    if not any(mark.speedup for mark in ranked[-1].marks):  # Every case has a failure.
        ranked.sort(key=lambda line: rank(line)[1])
    return ranked[: MAX_LINES - best] + ranked[-best:]


def _short(lines: Sequence[Line]) -> tuple[str, list[Line]]:
    """Returns a note of the words that the lines' labels share, and the lines without them."""
    shared, labels = plot_labels.shorten([line.label for line in lines])
    short = [Line(label, line.marks) for label, line in zip(labels, lines, strict=True)]
    return shared and f"All are {shared}", short


def _pages(marks: Sequence[Mark]) -> list[Page]:
    """Splits the marks into pages that each have one unit, and keeps a family on one page."""

    def section(mark: Mark) -> str:
        alone = mark.unit not in COMMON_UNITS or mark.row.case in swept
        return f"{mark.unit} {mark.row.case}" if alone else mark.unit

    swept = {case[0].row.case for case in plot_marks.cases(marks) if _has_variants(case)}
    sections = plot_marks.grouped(marks, section)
    if len(lonely := [own[0] for own in sections.values() if len(own) == 1]) > 1:
        # Bars that would each be alone on a page share one, as times.
        sections = {name: own for name, own in sections.items() if len(own) > 1}
        sections.setdefault(TIME, []).extend(mark.as_time() for mark in lonely)
    return [page for own in sections.values() for part in _by_scale(own) for page in _pack(part)]


def _by_scale(marks: list[Mark]) -> list[list[Mark]]:
    """Sets apart the cases that memory limits, whose TFLOP/s would vanish beside the others'."""
    if marks[0].unit != "TFLOP/s" or len(marks) <= MAX_BARS:
        return [marks]
    high: list[Mark] = []
    low: list[Mark] = []
    for case in plot_marks.cases(marks):
        row = case[0].row
        (low if (row.flops or 0) < LOW_INTENSITY * (row.bytes or 0) else high).extend(case)
    return [high, low] if min(len(high), len(low)) > MAX_BARS / 3 else [marks]


def _pack(marks: Sequence[Mark]) -> list[Page]:
    """Fills pages family by family. A bar that would be left alone joins its neighbour's page."""
    pages: list[Page] = [[]]
    for family in plot_marks.grouped(marks, lambda mark: plot_labels.family(mark.label)).values():
        for part in _split(family):
            if len(pages[-1]) > 1 and len(pages[-1]) + len(part) > MAX_BARS:
                pages.append([])
            pages[-1] += part
    if len(pages) > 1 and len(pages[-1]) == 1:
        pages[-2:] = [pages[-2] + pages[-1]]
    return pages


def _has_variants(case: Sequence[Mark]) -> bool:
    """Whether the case has several configs of one implementation, which share a colour."""
    return len({mark.row.impl_name for mark in case}) < len(case)


def _split(marks: Sequence[Mark]) -> Iterator[Page]:
    """Yields parts of about equal size that fit a page. Only a case too large for one is cut."""
    cases = plot_marks.cases(marks)
    per_page = max(MAX_BARS // max(map(len, cases)), 1)
    for part in _evenly(cases, per_page):
        yield from _evenly([mark for case in part for mark in case], MAX_BARS)


def _evenly[T](items: list[T], most: int) -> list[list[T]]:
    count = math.ceil(len(items) / most)
    ends = [math.ceil(index * len(items) / count) for index in range(count + 1)]
    return [items[start:end] for start, end in itertools.pairwise(ends)]


def _bars(
    heading: Heading,
    pages: Sequence[Page],
    colours: Mapping[str, str],
    most: int,
    peak_gbps: float | None = None,
    leads: bool = False,
) -> Iterator[Drawing]:
    """Yields the drawing of each page, up to `most` of them.

    Args:
      leads: The first page is the suite's main plot, and so counts the failures of all the pages.
    """
    for number, page in enumerate(pages[:most], 1):
        cases, unit = plot_marks.cases(page), page[0].unit
        if len(cases) == 1:
            shared, lines = page[0].label, [Line(_name(mark.row), [mark]) for mark in page]
        else:
            shared, lines = _short([Line(case[0].label, case) for case in cases])
        peak = peak_gbps if unit == "GB/s" else None
        own = heading.about(
            f"{unit} ({number} of {len(pages)})" if len(pages) > 1 else unit,
            f"Only the first {most} pages are drawn" if len(pages) > most else "",
            "Shorter is faster" if unit == TIME else "",
            "Lines are ranges" if heading.subject == "predicted" else "",
            "Dashed: the datasheet's peak" if peak else "",
            lead=shared,
        )
        if number > 1 or not leads:
            own = dataclasses.replace(own, failures=sum(mark.failed for mark in page))
        yield functools.partial(plot_panels.draw_bars, own, lines, colours, peak)


def _name(row: Row) -> str:
    """Names a row within its case. A swept config is named by the fields that were set."""
    if row.trial == "candidate" and row.config_label:
        return row.config_label
    return " ".join(f"{name}={value}" for name, value in (row.overrides or {}).items()) or row.impl
