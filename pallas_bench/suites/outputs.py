"""The plots and files that suites have of their own. `SUITES` names each function."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from pallas_bench.results import Row, by_case, numbers
from pallas_bench.results.figure import colour, fill, finish, log_axis, series_name

CASES_PER_PANEL, MAX_PANELS = 33, 8
MAX_NAMED_POINTS = 40
LINE_STYLES = ("-", "--", ":", "-.")


def onnx_files(rows: Sequence[Row]) -> dict[str, str]:
    """Milliseconds, with a line for each model and a column for each back end."""
    rows = [row for row in rows if "model" in row.extra]
    backends = list(dict.fromkeys(row.impl for row in rows))
    lines: list[list[Any]] = [["model", "shape", *(f"{name}_ms" for name in backends)]]
    for group in by_case(rows).values():
        times = {row.impl: row.time_ms for row in group}
        lines.append([group[0].extra["model"], group[0].shape, *map(times.get, backends)])
    return {"onnx_inference_speed.csv": numbers.as_csv(lines)} if rows else {}


def sweep_plots(title: str, rows: Sequence[Row], card: Any) -> dict[str, Any]:
    """Functions that draw a figure, by the suffix of its file's name."""
    roofline = functools.partial(_roofline, title, rows, card)
    return {"": functools.partial(_grouped_bars, title, rows), ".roofline": roofline}


def matmul_plots(title: str, rows: Sequence[Row], card: Any) -> dict[str, Any]:
    return {".roofline": functools.partial(_roofline, title, rows, card)} if card else {}


def reduction_plots(title: str, rows: Sequence[Row], card: Any) -> dict[str, Any]:
    large = any(row.extra.get("large") for row in rows)
    return {"": functools.partial(_bandwidth_by_width, title, rows, card)} if large else {}


def _grouped_bars(title: str, rows: Sequence[Row], figure: Figure) -> None:
    """mmperf's chart, wrapped into panels so that the sizes stay readable."""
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


def _roofline(title: str, rows: Sequence[Row], card: Any, figure: Figure) -> None:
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


def _name_points(axes: Any, rows: Sequence[Row]) -> None:
    """Numbers each case above its fastest row, and lists them beside the axes."""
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


def _bandwidth_by_width(title: str, rows: Sequence[Row], card: Any, figure: Figure) -> None:
    """A panel for each operation."""
    panels: dict[str, dict[tuple[str, str], list[Row]]] = {}
    for row in rows:
        if row.extra["large"] or not row.stands_in_for:
            style = "s" if not row.extra["large"] else "o:" if row.stands_in_for else "o-"
            lines = panels.setdefault(row.extra["operation"], {})
            lines.setdefault((row.impl, style), []).append(row)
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
        "o-": "Lines: full size.",
        "s": "Squares: 1024x1024.",
        "o:": "Dotted: stand-ins.",
    }
    key = [text for style, text in meanings.items() if style in styles]
    if card and card["known"]:
        key.append("Black: the datasheet's peak.")
    finish(figure, f"{title}\nGB/s against row width. {' '.join(key)}", rows)
