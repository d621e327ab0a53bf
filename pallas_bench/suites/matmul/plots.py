"""The roofline plot of the suites of matmuls."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pallas_bench.results import Row, by_case, numbers
from pallas_bench.results.figure import colour, finish, log_axis
from pallas_bench.suites import Drawing

MAX_NAMED_POINTS = 40
LINE_STYLES = ("-", "--", ":", "-.")


def plots(title: str, rows: Sequence[Row], card: Mapping[str, Any] | None) -> dict[str, Drawing]:
    """Adds a roofline, if the run had a card."""
    return {".roofline": functools.partial(draw_roofline, title, rows, card)} if card else {}


def draw_roofline(
    title: str, rows: Sequence[Row], card: Mapping[str, Any] | None, figure: Figure
) -> None:
    """Plots each row's rate against its arithmetic intensity, under the card's peak rates."""
    axes = figure.subplots()
    figure.set_size_inches(11.5, 6)
    intensities = np.array([(row.flops or 0) / (row.bytes or 1) for row in rows])
    rates = np.array([row.tflops for row in rows])
    axes.scatter(intensities, rates, 18, [colour(row.impl) for row in rows], alpha=0.75)
    if card and card["known"]:
        peak, bandwidth = card["datasheet_tflops"], card["datasheet_gbps"]
        roofs = {"datasheet": (peak, bandwidth)}
        rates_by_type = {"tf32": 0.5, "fp8": 2, "int8": card.get("int8_rate", 2)}
        for name in rates_by_type.keys() & {row.precision for row in rows}:
            roofs[f"datasheet, {name}"] = (peak * rates_by_type[name], bandwidth)
    else:
        roofs = {"best seen in this run": (rates.max(), max(row.gbps or 0 for row in rows))}
    span = np.geomspace(intensities.min() / 2, intensities.max() * 2, 200)
    for (name, (tflops, gbps)), style in zip(sorted(roofs.items()), LINE_STYLES, strict=False):
        label = f"{name}: {numbers.figure(tflops)} TFLOP/s, {numbers.figure(gbps)} GB/s"
        axes.plot(span, np.minimum(tflops, span * gbps / 1e3), style, color="black", label=label)
    axes.set(xscale="log", yscale="log", ylabel="Measured TFLOP/s")
    axes.set_xlabel("Arithmetic intensity: FLOPs per byte of inputs and output")
    _name_points(axes, rows)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        log_axis(axis)
    axes.grid()
    axes.legend(loc="lower right")
    finish(figure, f"{title}: roofline", rows)


def _name_points(axes: Axes, rows: Sequence[Row]) -> None:
    """Numbers each case above its fastest row, and lists the numbers beside the axes."""
    groups = sorted(by_case(rows).values(), key=lambda g: (g[0].flops or 0) / (g[0].bytes or 1))
    named = groups[:: math.ceil(len(groups) / MAX_NAMED_POINTS)]
    near: dict[int, list[tuple[int, Sequence[Row]]]] = {}  # Cases whose numbers would overlap.
    for number, group in enumerate(named, 1):
        intensity = (group[0].flops or 1) / (group[0].bytes or 1)
        near.setdefault(round(12 * math.log10(intensity)), []).append((number, group))
    for cases in near.values():
        top = max((row for _, group in cases for row in group), key=lambda row: row.tflops or 0)
        text = f"{cases[0][0]}" + (f"-{cases[-1][0]}" if len(cases) > 1 else "")
        place = (top.flops or 0) / (top.bytes or 1), top.tflops
        axes.annotate(text, place, (0, 9), textcoords="offset points", ha="center", fontsize=7)
    key = "\n".join(f"{number}  {group[0].label[:48]}" for number, group in enumerate(named, 1))
    axes.text(1.02, 1, key, transform=axes.transAxes, va="top", fontsize=7.5)
