"""The plot of kernels that no card ran: their predicted rates beside XLA's, and their speedups."""

import dataclasses
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pallas_bench.report import forecasts
from pallas_bench.report.forecasts import Forecast
from pallas_bench.results import numbers
from pallas_bench.results.figure import colour, finish, log_axis
from pallas_bench.results.outlook import Estimate

MAX_BARS = 150
GAP = 0.9  # Between two cases, in bars.
LINEAR_RANGE = 100
SPEEDUP_TICKS = (0.01, 0.1, 0.25, 0.5, 0.7, 1, 1.4, 2, 4, 10, 100)


def draw(title: str, found: Sequence[Forecast], figure: Figure) -> None:
    """Draws a pair of panels for each unit, since TFLOP/s and GB/s cannot share an axis."""
    if len(found) > MAX_BARS:
        title, found = f"{title} (the first {MAX_BARS} of {len(found)} rows)", found[:MAX_BARS]
    sections: dict[str, dict[str, list[Forecast]]] = {}
    for one in found:
        sections.setdefault(one.unit, {}).setdefault(one.row.case, []).append(one)
    heights = [sum(len(case) + GAP for case in cases.values()) for cases in sections.values()]
    across = 2 if any(one.speedup for one in found) else 1
    grid = figure.subplots(
        len(sections), across, sharey="row", squeeze=False, height_ratios=heights
    )
    figure.set_size_inches(12, 1 + 0.6 * len(sections) + 0.16 * sum(heights))
    for panels, (unit, cases) in zip(grid, sections.items(), strict=True):
        placed = _place(panels[0], list(cases.values()))
        _draw_rates(panels[0], placed, unit)
        if across == 2:
            _draw_speedups(panels[1], placed, found)
    # The configs of one implementation share a colour, and are named beside their bars.
    finish(figure, title, [dataclasses.replace(x.row, impl=x.row.impl_name) for x in found])


def _place(axes: Axes, cases: Sequence[Sequence[Forecast]]) -> dict[float, Forecast]:
    """Gives each row its height on the axes, and names the cases there."""
    placed: dict[float, Forecast] = {}
    ticks, y = {}, 0.0
    for case in cases:
        ticks[y + (len(case) - 1) / 2] = (case[0].row.title or case[0].row.case)[:60]
        placed |= {y + index: one for index, one in enumerate(case)}
        y += len(case) + GAP
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    axes.set_ylim(y - GAP, -1)
    return placed


def _draw_rates(axes: Axes, placed: dict[float, Forecast], unit: str) -> None:
    for y, one in placed.items():
        if rate := one.figure:
            axes.barh(y, rate.value, 0.9, color=colour(one.row.impl_name))
            axes.errorbar(rate.value, y, xerr=_arms(rate), color="black", linewidth=0.8, capsize=2)
            text = f"  {numbers.figure(rate.value)}"
            text += " (cost model)" if one.by_cost_model else ""
            text += f"  {one.row.config_label or one.row.impl}" if one.row.variant_of else ""
            axes.text(rate.high, y, text, va="center", fontsize=7)
        else:
            beside_axis = axes.get_yaxis_transform()
            text = f"{one.row.impl}: {one.shortfall}"
            axes.text(0.01, y, text, transform=beside_axis, va="center", fontsize=7)
    values = [one.figure.value for one in placed.values() if one.figure]
    if not values:
        axes.set_xticks([])
    elif unit == "µs" and max(values) > LINEAR_RANGE * min(values):
        axes.set_xscale("log")
        log_axis(axes.xaxis)
    margin = 0.45 if any(one.row.variant_of for one in placed.values()) else 0.12
    axes.set(xlabel=f"PREDICTED {unit}, with its range", xmargin=margin)
    axes.grid(axis="x")


def _draw_speedups(axes: Axes, placed: dict[float, Forecast], found: Sequence[Forecast]) -> None:
    """Draws on a log axis, which spans the speedups of all the panels."""
    ends = [end for one in found if one.speedup for end in one.speedup]
    low, high = min([*ends, 0.7]) / 1.05, max([*ends, 1.4]) * 1.05
    for y, one in placed.items():
        if ratio := one.speedup:
            color = colour(one.row.impl_name)
            axes.errorbar(ratio.value, y, xerr=_arms(ratio), fmt="o", color=color, ms=4, capsize=2)
            text = f"{forecasts.ratio_with_range(ratio)}  {one.call}"
            axes.text(1.01, y, text, transform=axes.get_yaxis_transform(), va="center", fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(low, high), xlabel="PREDICTED speedup over XLA, with its range")
    axes.set_xticks([tick for tick in SPEEDUP_TICKS if low <= tick <= high])
    log_axis(axes.xaxis)
    axes.tick_params(axis="x", which="minor", length=0)
    axes.grid(axis="x")


def _arms(estimate: Estimate) -> list[list[float]]:
    """Returns the lengths of an error bar's two arms, in the form that matplotlib takes."""
    return [[max(estimate.value - estimate.low, 0)], [max(estimate.high - estimate.value, 0)]]
