"""The plots of the `sweep` suite: a bar for each row, and the roofline."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from pallas_bench.results import Row, by_case
from pallas_bench.results.figure import fill, finish, series_name
from pallas_bench.suites import Drawing
from pallas_bench.suites.matmul.plots import draw_roofline

CASES_PER_PANEL, MAX_PANELS = 33, 8


def plots(title: str, rows: Sequence[Row], card: Mapping[str, Any] | None) -> dict[str, Drawing]:
    """Replaces the default chart with grouped bars, and adds a roofline."""
    roofline = functools.partial(draw_roofline, title, rows, card)
    return {"": functools.partial(_grouped_bars, title, rows), ".roofline": roofline}


def _grouped_bars(title: str, rows: Sequence[Row], figure: Figure) -> None:
    """Draws mmperf's bar chart, wrapped into panels so that the sizes stay readable."""
    groups = list(by_case(rows).values())
    if len(groups) > (most := CASES_PER_PANEL * MAX_PANELS):
        title, groups = f"{title} (the first {most} of {len(groups)} cases)", groups[:most]
    per_panel = math.ceil(len(groups) / math.ceil(len(groups) / CASES_PER_PANEL))
    panels = list(itertools.batched(groups, per_panel))
    names = list(dict.fromkeys(map(series_name, rows)))
    width = 0.8 / len(names)
    figure.set_size_inches(max(8, 2 + 0.36 * per_panel), 0.9 + 3.2 * len(panels))
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
        for x, group in enumerate(panel):
            for row in group:
                offset = (names.index(series_name(row)) + 0.5) * width - 0.4
                axes.bar(x + offset, row.tflops, width, **fill(row))
        cases = [group[0].label for group in panel]
        axes.set_xticks(range(len(panel)), cases, rotation=50, ha="right", rotation_mode="anchor")
        axes.set(xlim=(-0.6, per_panel - 0.4), ylabel="TFLOP/s")
        axes.grid(axis="y")
    finish(figure, title, rows)
