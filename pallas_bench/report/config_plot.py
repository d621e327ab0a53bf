"""The heat map of a sweep of configs."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure

from pallas_bench.report import plot_labels
from pallas_bench.report.config_sweep import Sweep
from pallas_bench.results import Row, numbers
from pallas_bench.results import figure as canvas
from pallas_bench.results.figure import Heading

MAX_DOWN, MAX_ACROSS, LABEL_ROOM = 10, 5, 80


def draw(heading: Heading, sweep: Sweep, figure: Figure) -> None:
    """Draws the time of each config. The last field that varies runs across, the others down."""
    settings = [row.overrides or {} for row in sweep.rows]
    names = list(dict.fromkeys(name for fields in settings for name in fields))
    varied = [name for name in names if len({str(s.get(name)) for s in settings}) > 1] or names
    down, across = (varied[:-1], varied[-1:]) if len(varied) > 1 else (varied, [])

    def values(row: Row, fields: Sequence[str]) -> str:
        return ", ".join(str((row.overrides or {}).get(name, "default")) for name in fields)

    times = {id(row): sweep.ms(row) for row in sweep.rows}
    best = min(filter(None, times.values()))
    # If not all fit, the winner is kept first, then those that failed, then the fastest.
    wanted = sorted(
        sweep.rows,
        key=lambda row: (row is not sweep.winner, not row.failed, times[id(row)] or math.inf),
    )
    ys = _kept(sweep.rows, wanted, lambda row: values(row, down), MAX_DOWN)
    xs = _kept(sweep.rows, wanted, lambda row: values(row, across), MAX_ACROSS)
    shown = [row for row in sweep.rows if values(row, down) in ys and values(row, across) in xs]

    heading = heading.about(
        "time of each config",
        f"Down: {', '.join(down)}",
        f"Across: {across[0]}" if across else "",
        f"{len(shown)} of {len(sweep.rows)} configs" if len(shown) < len(sweep.rows) else "",
        "Greener is faster",
        lead=sweep.rows[0].title or sweep.rows[0].case,
    )
    labels = plot_labels.distinct([canvas.elide(y, LABEL_ROOM) for y in ys])
    axes = canvas.panel(figure, heading, {}, max(map(canvas.text_width, labels)) + 5)
    room = axes.get_position().width * canvas.WIDTH / len(xs) - 2
    shares = np.full((len(ys), len(xs)), np.nan)
    for row in shown:
        y, x, ms = ys.index(values(row, down)), xs.index(values(row, across)), times[id(row)]
        shares[y, x] = best / ms if ms else np.nan
        text = canvas.elide(numbers.duration(ms) or _why_no_time(row), room)
        weight = "bold" if row is sweep.winner or row.failed else None
        colour = canvas.RED if row.failed else "black"
        axes.text(x, y, text, ha="center", va="center_baseline", weight=weight, color=colour)
    axes.imshow(shares, cmap="YlGn", vmin=0.3, vmax=1.5, aspect="auto", interpolation="nearest")
    axes.set_xticks(range(len(xs)), [canvas.elide(x, room) for x in xs])
    axes.set_yticks(range(len(ys)), labels)


def _kept(
    rows: Sequence[Row], wanted: Sequence[Row], place: Callable[[Row], str], most: int
) -> list[str]:
    """Returns the places of the first rows in `wanted`, in the order in which they were swept."""
    kept = list(dict.fromkeys(map(place, wanted)))[:most]
    return [one for one in dict.fromkeys(map(place, rows)) if one in kept]


def _why_no_time(row: Row) -> str:
    if row.failed:
        return "FAILED"
    if row.code_fault:
        return "spills" if (row.code or {}).get("spill_bytes") else "serialised"
    return "refused" if row.status == "unsupported" else row.status
