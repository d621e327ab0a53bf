"""What all plots share: colours, style, and saving."""

import io
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from pallas_bench.results.rows import Row

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {"xla": "#0072B2", "pallas": "#D55E00", "jax_pallas": "#CC79A7"}
COLOURS |= dict.fromkeys(("xla_bf16", "xla_int8", "xla_winograd"), "#56B4E9")
COLOURS |= dict.fromkeys(("pallas_int8", "pallas_winograd", "pallas_auto"), "#E69F00")
COLOURS |= dict.fromkeys(("cudnn", "xla_cudnn", "numpy"), "#009E73")
COLOURS |= {"xla_int4": "#332288", "xla_ragged_dot": "#56B4E9", "pallas_int4": "#882255"}
COLOURS |= {"unjitted": "#999999", "torch": "#555555"}
STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E5E5E5",
    "legend.frameon": False,
}


def colour(impl: str) -> ColorType:
    return COLOURS.get(impl) or matplotlib.colormaps["tab20b"](zlib.crc32(impl.encode()) % 20)


def _has_emulated_time(row: Row) -> bool:
    return row.interpreted and bool(row.time_ms)


def series_name(row: Row) -> str:
    return f"{row.impl} (interpreted, not a GPU time)" if _has_emulated_time(row) else row.impl


def log_axis(axis: Axis) -> None:
    """Labels a log axis with plain numbers. Its default labels need the math parser."""
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter("")


def render(draw: Callable[[Figure], None]) -> bytes:
    """Returns the PNG of what `draw` puts on a new figure."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(layout="constrained")
        draw(figure)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def fill(row: Row) -> dict[str, Any]:
    """Returns matplotlib's keyword arguments for the colour and hatching of a row's bar."""
    return {"facecolor": colour(row.impl), "hatch": "////" if _has_emulated_time(row) else None}


def finish(figure: Figure, title: str, rows: Sequence[Row]) -> None:
    """Adds the title, and a legend of the rows' implementations."""
    examples = {series_name(row): row for row in rows}
    handles = [Patch(label=name, **fill(row)) for name, row in examples.items()]
    figure.legend(handles, list(examples), loc="outside lower center", ncols=min(len(handles), 4))
    figure.suptitle(title)
