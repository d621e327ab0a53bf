"""The plot of kernels that no card ran: what is predicted for them, and what was counted."""

from collections.abc import Callable, Sequence

from matplotlib.figure import Figure

from pallas_bench.report.kernels import Kernel
from pallas_bench.results import Key, by_case, numbers
from pallas_bench.results.figure import colour, finish, log_axis

MAX_BARS = 150
LINEAR_RANGE = 100


def _predicted_share(kernel: Kernel) -> float | None:
    floor, ms = kernel.row.floor_ms, kernel.predicted_ms
    return 100 * floor / ms if floor and ms else None


def _occupancy(kernel: Kernel) -> float | None:
    share = (kernel.row.code or {}).get("occupancy")
    return None if share is None else 100 * share


def _instructions(kernel: Kernel) -> float | None:
    return kernel.counters.get("instructions")


PANELS: dict[str, Callable[[Kernel], float | None]] = {
    "PREDICTED by the cost model:\n% of the roofline": _predicted_share,
    "Compiled:\nregisters per thread": lambda kernel: (kernel.row.code or {}).get("registers"),
    "Compiled:\n% occupancy": _occupancy,
    "Counted in the emulator:\ninstructions on a stand-in": _instructions,
}


def draw(title: str, kernels: Sequence[Kernel], figure: Figure) -> None:
    if len(kernels) > MAX_BARS:
        title += f" (the first {MAX_BARS} of {len(kernels)})"
    by_key = {kernel.row.key: kernel for kernel in kernels[:MAX_BARS]}
    rows = [kernel.row for kernel in by_key.values()]
    places: dict[Key, float] = {}
    ticks, y = {}, 0.0
    for group in by_case(rows).values():
        ticks[y + (len(group) - 1) / 2] = group[0].label[:60]
        places |= {row.key: y + index for index, row in enumerate(group)}
        y += len(group) + 0.8
    panels = {name: read for name, read in PANELS.items() if any(map(read, by_key.values()))}
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    figure.set_size_inches(3.5 + 2.3 * len(panels), 1.7 + 0.17 * y)
    for axes, (name, read) in zip(grid, panels.items(), strict=True):
        values = {key: value for key, kernel in by_key.items() if (value := read(kernel))}
        for key, value in values.items():
            axes.barh(places[key], value, 0.9, color=colour(key.impl))
            axes.text(value, places[key], f" {numbers.count(value)}", va="center", fontsize=7)
        if max(values.values()) > max(LINEAR_RANGE * min(values.values()), 1e3):
            axes.set_xscale("log")
            log_axis(axes.xaxis)
        axes.set(ylim=(y - 0.8, -1), xmargin=0.3, xticks=[])
        axes.set_title(name, fontsize=9, loc="left")
    grid[0].set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    finish(figure, title, rows)
