"""The plot of the `reduction` suite: bandwidth against row width."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from pallas_bench.results import Row
from pallas_bench.results.figure import colour, finish, log_axis
from pallas_bench.suites import Drawing

# The matplotlib format of each kind of row.
FULL_SIZE, STAND_IN, SMALL = "o-", "o:", "s"


def plots(title: str, rows: Sequence[Row], card: Mapping[str, Any] | None) -> dict[str, Drawing]:
    large = any(row.extra.get("large") for row in rows)
    return {"": functools.partial(_bandwidth_by_width, title, rows, card)} if large else {}


def _style(row: Row) -> str:
    if not row.extra["large"]:
        return SMALL
    return STAND_IN if row.stands_in_for else FULL_SIZE


def _bandwidth_by_width(
    title: str, rows: Sequence[Row], card: Mapping[str, Any] | None, figure: Figure
) -> None:
    """Draws a panel for each operation, with a line for each implementation."""
    panels: dict[str, dict[tuple[str, str], list[Row]]] = {}
    for row in rows:
        if row.extra["large"] or not row.stands_in_for:
            lines = panels.setdefault(row.extra["operation"], {})
            lines.setdefault((row.impl, _style(row)), []).append(row)
    across = min(5, len(panels))
    grid = figure.subplots(math.ceil(len(panels) / across), across, squeeze=False, sharey=True)
    figure.set_size_inches(max(9, 2.7 * across), 1.2 + 2.3 * len(grid))
    for axes, (operation, lines) in zip(grid.flat, panels.items(), strict=False):
        for (impl, style), line in lines.items():
            points = sorted((row.extra["width"], row.gbps) for row in line)
            axes.plot(*zip(*points, strict=True), style, color=colour(impl), markersize=4)
        if card and card["known"]:
            axes.axhline(card["datasheet_gbps"], color="black", linewidth=0.8)
        axes.set_xscale("log", base=2)
        log_axis(axes.xaxis)
        axes.set(title=operation, xlim=(512, 2**19), xticks=[2**10, 2**14, 2**18])
        axes.grid()
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    grid[0, 0].set_ylim(bottom=0)
    figure.supylabel("GB/s")
    styles = {style for lines in panels.values() for _, style in lines}
    meanings = {
        FULL_SIZE: "Lines: full size.",
        SMALL: "Squares: 1024x1024.",
        STAND_IN: "Dotted: stand-ins.",
    }
    key = [text for style, text in meanings.items() if style in styles]
    if card and card["known"]:
        key.append("Black: the datasheet's peak.")
    finish(figure, f"{title}\nGB/s against row width. {' '.join(key)}", rows)
