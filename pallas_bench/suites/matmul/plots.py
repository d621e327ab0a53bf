"""The roofline plot of the suites of matmuls."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pallas_bench.results import Row, numbers
from pallas_bench.results.figure import Heading, colours, log_axis, panel
from pallas_bench.suites import Drawing

LINE_STYLES = ("-", "--", ":", "-.")


def plots(
    heading: Heading, rows: Sequence[Row], card: Mapping[str, Any] | None
) -> dict[str, Drawing]:
    """Adds a roofline, if the run had a card."""
    return {".roofline": functools.partial(draw_roofline, heading, rows, card)} if card else {}


def draw_roofline(
    heading: Heading, rows: Sequence[Row], card: Mapping[str, Any] | None, figure: Figure
) -> None:
    """Plots each row's rate against its arithmetic intensity, under the card's peak rates."""
    rows = sorted(rows, key=lambda row: row.ours)  # Ours are drawn last, and so on top.
    legend = colours(rows)
    heading = heading.about("roofline", "TFLOP/s against FLOPs per byte of inputs and output")
    axes = panel(figure, heading, legend, left=26, right=6)
    intensities = np.array([(row.flops or 0) / (row.bytes or 1) for row in rows])
    rates = np.array([row.tflops for row in rows])
    fills = [legend[row.impl_name] for row in rows]
    sizes = [9 if row.ours else 24 for row in rows]
    axes.scatter(intensities, rates, sizes, fills, alpha=0.85, linewidths=0, zorder=3)
    span = np.geomspace(intensities.min() / 2, intensities.max() * 2, 200)
    for (name, (tflops, gbps)), style in zip(_roofs(rows, card).items(), LINE_STYLES, strict=False):
        roof = np.minimum(tflops, span * gbps / 1e3)
        label = f"{name}: {numbers.figure(tflops)} TFLOP/s"
        axes.plot(span, roof, style, color="black", linewidth=0.8, label=label)
    axes.set(xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        log_axis(axis)
    axes.grid()
    axes.legend(loc="lower right", borderaxespad=0, labelspacing=0.2)


def _roofs(rows: Sequence[Row], card: Mapping[str, Any] | None) -> dict[str, tuple[float, float]]:
    """Returns the TFLOP/s and the GB/s of each roof, by its name."""
    if not (card and card["known"]):
        best = max(row.tflops or 0 for row in rows), max(row.gbps or 0 for row in rows)
        return {"best in this run": best}
    peak, bandwidth = card["datasheet_tflops"], card["datasheet_gbps"]
    roofs = {"datasheet": (peak, bandwidth)}
    for name, rate in {"tf32": 0.5, "fp8": 2, "int8": card.get("int8_rate", 2)}.items():
        if any(row.precision == name for row in rows):
            roofs[name] = (peak * rate, bandwidth)
    return roofs
