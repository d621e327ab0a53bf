"""The plots of a run, as functions that give PNG bytes, by file name."""

import base64
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pallas_bench import suites
from pallas_bench.case import BASELINE
from pallas_bench.report import config_sweep, extras, forecast_plot, forecasts
from pallas_bench.results import Row, Run, by_case, file_name, numbers, outlook
from pallas_bench.results.figure import fill, finish, log_axis, render

MAX_BARS = 240
MAX_HEATMAPS = 16
MAX_CASE_PANELS = 60
LINEAR_RANGE = 100

type Draw = Callable[[Figure], None]


def plots(run: Run) -> dict[str, Callable[[], bytes]]:
    """Returns a function for each of the run's charts, and for each image that a row made."""
    made: dict[str, Callable[[], bytes]] = {
        f"{file_name('.'.join(row.key))}.png": functools.partial(base64.b64decode, row.image)
        for row in run.rows
        if row.image
    }
    drawn = {f"{name}.png": functools.partial(render, draw) for name, draw in _drawings(run)}
    return {**drawn, **made}


def _drawings(run: Run) -> Iterator[tuple[str, Draw]]:
    """Yields each chart's name and its drawing.

    The chart that shows a suite's kernels gets the suite's plain name, even if no card ran them.
    """
    device, sweeps = run.context.get("device"), list(config_sweep.sweeps(run))
    for suite, rows in run.by_suite().items():
        name, title = file_name(suite), f"{suite}, measured on {device}"
        timed = [r for r in rows if r.time_ms and r.trial in (None, "winner") and not r.same_as]
        found = forecasts.among(row for row in rows if row.trial != "predicted_best")
        kernels = [one.row for one in found if one.row.kind == "pallas"]
        drawings: dict[str, Draw] = {"": functools.partial(_nothing, suite)}
        if timed:
            declared = suites.declaration(suite, run.flags)
            plain = _panel_for_each_case if any(map(_own_rate, timed)) else _rates
            drawings = {"": functools.partial(plain, title, timed)}
            if declared:
                drawings |= declared.plots(title, timed, run.context.get("card"))
        if kernels and not any(row.time_ms and not row.interpreted for row in kernels):
            if timed:
                drawings[".measured"] = drawings[""]
            card = forecasts.card_name(run, found)
            heading = f"{suite}: PREDICTED for {card}. Not run on a GPU"
            drawings[""] = functools.partial(forecast_plot.draw, heading, found)
        yield from ((name + suffix, drawing) for suffix, drawing in drawings.items())
        if own := [sweep for sweep in sweeps if sweep.rows[0].suite == suite and sweep.winner]:
            yield f"{name}.config", functools.partial(_heatmaps, run, own[:MAX_HEATMAPS])


def _rates(title: str, rows: Sequence[Row], figure: Figure) -> None:
    dispatch = any("calls_per_s" in row.extra for row in rows)
    if all(row.tflops for row in rows) and not dispatch:
        _bars(figure, title, rows, "TFLOP/s", lambda row: row.tflops)
    elif all(row.gbps for row in rows) and not dispatch:
        _bars(figure, title, rows, "GB/s", lambda row: row.gbps)
    else:  # Unlike cases share no other unit, and may span orders of magnitude.
        _bars(figure, title, rows, "calls/s", lambda row: 1e3 / row.time_ms)
        times = [row.time_ms for row in rows if row.time_ms]
        if max(times) > LINEAR_RANGE * min(times):
            figure.axes[0].set_xscale("log")
            log_axis(figure.axes[0].xaxis)


def _own_rate(row: Row) -> str | None:
    """Returns the name of a model's own rate, such as tokens_per_s, if the row has one."""
    rates = (name for name in extras.names([row]) if name.endswith("_per_s"))
    return next((name for name in rates if name != "calls_per_s"), None)


def _panel_for_each_case(title: str, rows: Sequence[Row], figure: Figure) -> None:
    """Gives each case its own axes, since a model's cases differ in their units and sizes."""
    groups = list(by_case(rows).values())
    if len(groups) > MAX_CASE_PANELS:
        title = f"{title} (the first {MAX_CASE_PANELS} of {len(groups)} cases)"
        groups = groups[:MAX_CASE_PANELS]
    across = 1 + (len(groups) > 1) + (len(groups) > 8)
    grid = figure.subplots(math.ceil(len(groups) / across), across, squeeze=False)
    figure.set_size_inches(2 + 4.5 * across, 0.5 + len(grid) * (0.9 + 0.2 * max(map(len, groups))))
    for axes, group in zip(grid.flat, groups, strict=False):
        rate = _own_rate(group[0])
        unit = extras.heading(rate) if rate else "TFLOP/s" if group[0].tflops else "calls/s"
        for y, row in enumerate(group):
            value = row.tflops or 1e3 / (row.time_ms or math.inf)
            if rate and rate not in extras.names([row]):
                continue
            value = row.extra[rate] if rate else value
            axes.barh(y, value, 0.8, **fill(row))
            axes.text(value, y, _bar_label(row, value), va="center", fontsize=7)
        axes.set_yticks(range(len(group)), [row.impl for row in group], fontsize=8)
        axes.set(ylim=(max(map(len, groups)) - 0.4, -0.6), xmargin=0.3, xlabel=unit)
        axes.set_title(group[0].label[:70], fontsize=9)
        axes.grid(axis="x")
    for axes in grid.flat[len(groups) :]:
        axes.set_visible(False)
    figure.suptitle(f"{title}. In brackets: speedup over XLA")


def _bar_label(row: Row, value: float) -> str:
    speedup = f"  ({numbers.ratio(row.speedup)})" if row.speedup and row.impl != BASELINE else ""
    return f" {numbers.figure(value)}{speedup}{' interpreted' if row.interpreted else ''}"


def _nothing(suite: str, figure: Figure) -> None:
    figure.set_size_inches(6, 1)
    figure.text(0.5, 0.5, f"{suite}: no row was timed", ha="center", va="center")


def _bars(
    figure: Figure, title: str, rows: Sequence[Row], unit: str, value: Callable[[Any], Any]
) -> None:
    """Draws a bar for each row. The bars are horizontal, since the cases' names are long."""
    if len(rows) > MAX_BARS:
        title, rows = f"{title} (the first {MAX_BARS} of {len(rows)} rows)", rows[:MAX_BARS]
    axes = figure.subplots()
    ticks, labels, y = [], [], 0.0
    for group in by_case(rows).values():
        ticks.append(y + (len(group) - 1) / 2)
        labels.append(group[0].label[:110].replace("@", "\n@").replace(", for ", "\nfor "))
        for row in group:
            axes.barh(y, value(row), 0.9, **fill(row))
            axes.text(value(row), y, _bar_label(row, value(row)), va="center", fontsize=7)
            y += 1
        y += 1.2
    figure.set_size_inches(11, 1.6 + 0.135 * y)
    axes.set_yticks(ticks, labels, fontsize=8)
    axes.set(ylim=(y - 1, -1), xlabel=f"{unit} (in brackets: speedup over XLA)", xmargin=0.16)
    if not any(row.speedup_ci for row in rows):
        axes.set_xlabel(unit)
    axes.grid(axis="x")
    finish(figure, title, rows)


def _heatmaps(run: Run, sweeps: Sequence[config_sweep.Sweep], figure: Figure) -> None:
    """Draws a heat map of each sweep. The last field that varies runs across, the others down."""
    settings = [row.overrides or {} for row in sweeps[0].rows]
    *down, across = sorted(settings[0], key=lambda name: len({s[name] for s in settings}) > 1)

    def place(row: Row) -> tuple[str, str]:
        fields = row.overrides or {}
        return ", ".join(f"{name}={fields[name]}" for name in down), str(fields[across])

    ys, xs = (list(dict.fromkeys(side)) for side in zip(*map(place, sweeps[0].rows), strict=True))
    figure.set_size_inches(max(7.5, 3 + 1.5 * len(xs)), len(sweeps) * min(1.3 + 0.45 * len(ys), 30))
    for axes, sweep in zip(figure.subplots(len(sweeps), squeeze=False).flat, sweeps, strict=True):
        best = sweep.winner and sweep.ms(sweep.winner)
        shares = np.full((len(ys), len(xs)), np.nan)
        for row in sweep.rows:
            y, x = place(row)
            if y in ys and x in xs:
                cell, ms = (ys.index(y), xs.index(x)), sweep.ms(row)
                shares[cell] = best / ms if best and ms else np.nan
                status = "refused" if row.status == "unsupported" else row.status
                text = numbers.duration(ms) or row.code_fault or status
                if ms and not sweep.measured and (estimate := outlook.time_ms(row.prediction)):
                    text += (
                        f"\n{numbers.duration(estimate.low)} to {numbers.duration(estimate.high)}"
                    )
                weight = "bold" if row is sweep.winner else None
                axes.text(cell[1], cell[0], text, ha="center", va="center", weight=weight)
        axes.imshow(shares, cmap="YlGn", vmin=0.3, vmax=1.35, aspect="auto")
        axes.set_xticks(range(len(xs)), [f"{across}={x}" for x in xs])
        axes.set_yticks(range(len(ys)), ys)
        predicted = f"PREDICTED for {run.compiled_for(sweep.rows)}, not measured"
        how = f"measured on {run.device}" if sweep.measured else predicted
        axes.set_title(f"{sweep.rows[0].case}\n{how}; greener is faster", fontsize=9)
