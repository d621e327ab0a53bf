"""Draws the two main kinds of plot: bars of one unit, and speedups against a line at 1x."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from pallas_bench.report import plot_labels
from pallas_bench.report.plot_marks import INTERPRETED, TIME, Mark
from pallas_bench.results import figure as canvas
from pallas_bench.results import numbers
from pallas_bench.results.figure import Heading

GAP = 0.6  # Between two cases, in bars.
MIN_SLOTS = 7  # With fewer bars or lines than this, they stay thin and leave room empty.
LINEAR_RANGE = 100
NARROW_LABEL_ROOM, BAR_LABEL_ROOM, SPEEDUP_LABEL_ROOM, NAME_ROOM = 96, 130, 146, 60
TICK_ROOM, FINE_TICKS = 24, (0.4, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5)
FAILED_STYLE: dict[str, Any] = {"color": canvas.RED, "weight": "bold"}


class Line(NamedTuple):
    """A label at the left of a plot, and the marks beside it."""

    label: str
    marks: Sequence[Mark]


def draw_bars(
    heading: Heading,
    lines: Sequence[Line],
    colours: Mapping[str, str],
    peak: float | None,
    figure: Figure,
) -> None:
    """Draws a bar for each mark, and a dashed line at `peak`. All the marks have one unit."""
    marks = [mark for line in lines for mark in line.marks]
    named = all(line.label == mark.row.impl for line in lines for mark in line.marks)
    labels = _fit(lines, NARROW_LABEL_ROOM, wrap=True)
    if any(text.split() != line.label.split() for text, line in zip(labels, lines, strict=True)):
        labels = _fit(lines, BAR_LABEL_ROOM, wrap=True)  # A word was cut.
    one_case = len({mark.row.case for mark in marks}) == 1
    texts = [_bar_text(mark, with_speedup=one_case) for mark in marks]
    figures = [mark.figure for mark in marks if mark.figure]
    low = min((one.low for one in figures), default=1)
    high = max([one.high for one in figures] + [peak or 0]) or 1
    logarithmic = marks[0].unit == TIME and high > LINEAR_RANGE * low
    heading = heading.about("", "The scale is logarithmic" if logarithmic else "")
    legend = {} if named else _legend(marks, colours)
    right = _widest([text for text, mark in zip(texts, marks, strict=True) if mark.figure])
    axes = canvas.panel(figure, heading, legend, _widest(labels), right)

    places: list[float] = []
    for line, label in zip(lines, labels, strict=True):
        start = places[-1] + 1 + GAP if places else 0
        places += [start + index for index in range(len(line.marks))]
        _beside(axes, 0, (start + places[-1]) / 2, label, ha="right")
    _set_height(axes, places[-1] + 1)
    for y, mark, text in zip(places, marks, texts, strict=True):
        if not (one := mark.figure):
            _beside(axes, 0, y, text, **(FAILED_STYLE if mark.failed else {"color": canvas.GREY}))
            continue
        hatch = "////" if mark.remark == INTERPRETED else None
        axes.barh(y, one.value, 0.88, facecolor=colours[mark.row.impl_name], hatch=hatch)
        if one.low < one.high:
            axes.plot([one.low, one.high], [y, y], "|-", color="black", lw=0.6, ms=3, mew=0.6)
        _beside(axes, 1, y, text)
    if peak:
        axes.axvline(peak, color="black", linewidth=0.8, linestyle="--", clip_on=False)
    if logarithmic:
        axes.set(xscale="log", xlim=(low / 3, high * 1.05))
        axes.xaxis.set_major_locator(LogLocator(numticks=4))
        canvas.log_axis(axes.xaxis)
    else:
        axes.set_xlim(0, high * 1.02)
        axes.xaxis.set_major_locator(MaxNLocator(3 if marks[0].unit == TIME else 4))
    axes.xaxis.set_major_formatter(_time_tick if marks[0].unit == TIME else _tick)
    if not figures:
        axes.set_xticks([])


def _bar_text(mark: Mark, with_speedup: bool) -> str:
    if not mark.figure:  # With no bar, no colour says which implementation this is.
        return f"{canvas.elide(mark.row.impl_name, NAME_ROOM)} {mark.remark}"
    value = (numbers.duration if mark.unit == TIME else numbers.figure)(mark.figure.value)
    if with_speedup and mark.speedup:
        value += f" ({numbers.ratio(mark.speedup.value)})"
    return f"{value} {mark.remark}".strip()


def _tick(value: float, _: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _time_tick(ms: float, _: float) -> str:
    size, unit = (1e3, " s") if ms >= 1e3 else (1, " ms") if ms >= 1 else (1e-3, " µs")
    return f"{ms / size:g}{unit}" if ms else "0"


def draw_speedups(
    heading: Heading, lines: Sequence[Line], colours: Mapping[str, str], figure: Figure
) -> None:
    """Draws a dot for each speedup and a pale band for its range, on a log axis."""
    marks = [mark for line in lines for mark in line.marks]
    labels = _fit(lines, SPEEDUP_LABEL_ROOM, wrap=False)
    texts = [_speedup_text(line.marks) for line in lines]
    legend = _legend([mark for mark in marks if mark.speedup], colours)
    legend["xla, at 1x"] = canvas.COLOURS["xla"]
    axes = canvas.panel(figure, heading, legend, _widest(labels), _widest(texts) + 3)
    _set_height(axes, len(lines))
    dots = []
    for y, (line, label, text) in enumerate(zip(lines, labels, texts, strict=True)):
        style = FAILED_STYLE if any(mark.failed for mark in line.marks) else {}
        _beside(axes, 0, y, label, ha="right", color=style.get("color", "black"))
        _beside(axes, 1, y, text, **style)
        names = list(dict.fromkeys(mark.row.impl_name for mark in line.marks if mark.speedup))
        for mark in line.marks:
            if mark.speedup:
                shift = 0.55 * ((names.index(mark.row.impl_name) + 0.5) / len(names) - 0.5)
                dots.append((*mark.speedup, y + shift, colours[mark.row.impl_name]))
    values, lows, highs, ys, fills = zip(*dots, strict=True)
    across = axes.get_yaxis_transform()
    axes.hlines(range(len(lines)), 0, 1, "#EEEEEE", linewidth=0.6, transform=across, zorder=0)
    axes.hlines(ys, lows, highs, fills, linewidth=2.5, alpha=0.3)
    axes.scatter(values, ys, 15, fills, linewidths=0, zorder=3)
    axes.axvline(1, color=canvas.COLOURS["xla"], linewidth=1.2)
    low, high = min(*lows, *values, 0.8) / 1.08, max(*highs, *values, 1.25) * 1.08
    axes.set(xscale="log", xlim=(low, high))
    canvas.log_axis(axes.xaxis)
    ticks = _speedup_ticks(low, high, axes.get_position().width * canvas.WIDTH)
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])


def _speedup_ticks(low: float, high: float, room: float) -> list[float]:
    """Returns round ratios that leave room for their labels."""
    least = (high / low) ** (TICK_ROOM / room)
    if least <= 1.4:
        ticks = FINE_TICKS if least <= 1.2 else (0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4)
        return [tick for tick in ticks if low <= tick <= high]
    ratio = next((r for r in (2, 4) if r >= least), 10 ** math.ceil(math.log10(least)))
    powers = range(math.ceil(math.log(low, ratio)), math.floor(math.log(high, ratio)) + 1)
    return [float(f"{ratio**power:.2g}") for power in powers]


def _speedup_text(marks: Sequence[Mark]) -> str:
    if any(mark.failed for mark in marks):
        return "FAILED"
    values = [mark.speedup.value for mark in marks if mark.speedup]
    if not values:
        return "no figure"
    low, high = numbers.ratio(min(values)), numbers.ratio(max(values))
    return low if low == high else f"{low.removesuffix('x')}-{high}"


def draw_nothing(heading: Heading, marks: Sequence[Mark], figure: Figure) -> None:
    """Stands in for the plot of a suite with no figures, and names the rows that failed."""
    y = canvas.write_heading(figure, heading) - canvas.LINE
    room, most = (canvas.WIDTH - 2 * canvas.MARGIN), int(y / (1.3 * canvas.LINE))
    texts = [f"{mark.label}, {mark.row.impl}: {mark.row.status}" for mark in marks if mark.failed]
    if len(texts) > most:
        texts[most - 1 :] = [f"and {len(texts) - most + 1} more"]
    for index, text in enumerate(texts):
        place = canvas.MARGIN, y - 1.3 * canvas.LINE * index
        canvas.write(figure, *place, canvas.elide(text, room), color=canvas.RED)


def _fit(lines: Sequence[Line], room: float, wrap: bool) -> list[str]:
    """Fits each label into the room. With `wrap`, it may take a line of text for each mark."""
    spare = len(lines) <= MIN_SLOTS - 2  # So few bars are thick enough for two lines of text.
    labels = []
    for line in lines:
        most = max(min(len(line.marks), 3), 1 + spare) if wrap else 1
        labels.append("\n".join(canvas.wrap(line.label, room, most)))
    return plot_labels.distinct(labels)


def _widest(texts: Sequence[str]) -> float:
    widths = (canvas.text_width(line) for text in texts for line in text.splitlines())
    return max(widths, default=0) + 4


def _legend(marks: Sequence[Mark], colours: Mapping[str, str]) -> dict[str, str]:
    return {mark.row.impl_name: colours[mark.row.impl_name] for mark in marks}


def _set_height(axes: Axes, slots: float) -> None:
    spare = max(MIN_SLOTS - slots, 0) / 2
    axes.set(ylim=(slots - 0.3 + spare, -0.7 - spare), yticks=[])
    axes.grid(axis="x")


def _beside(axes: Axes, edge: int, y: float, text: str, ha: str = "left", **style: Any) -> None:
    """Writes next to the left edge of the axes (0) or their right edge (1)."""
    shift = 3 / (axes.get_position().width * canvas.WIDTH)
    x = edge + (shift if ha == "left" else -shift)
    style |= {"ha": ha, "va": "center" if "\n" in text else "center_baseline", "linespacing": 1.05}
    axes.text(x, y, text, transform=axes.get_yaxis_transform(), **style)
