"""What all plots share: their size, colours, heading and legend.

TensorBoard shows an image 310 pixels wide and 215 high, so a plot is one panel of that many points.
All lengths here are in points. The parts are placed by arithmetic, since matplotlib's own layout
would draw each plot twice.
"""

import dataclasses
import functools
import io
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from pallas_bench.results.rows import Row

WIDTH, HEIGHT, MARGIN = 310, 215, 5
DPI = 144  # Two pixels a point. TensorBoard drops pixels, so any other ratio loses thin strokes.
FONT, LINE = 8.5, 10.0  # The size of all text but the title, and the height of a line of it.
TITLE_FONT = 10.0
BOLD_WIDTH = 1.16  # How much wider bold text is.
MAX_NOTE_LINES, MAX_LEGEND_LINES = 3, 3
RED, GREY = "#B00020", "#444444"

# Okabe and Ito's palette, which colour-blind readers can tell apart. Ours are warm, XLA's blue.
COLOURS = {"xla": "#0072B2", "pallas": "#D55E00", "jax_pallas": "#CC79A7"}
COLOURS |= dict.fromkeys(("xla_bf16", "xla_int8", "xla_winograd"), "#56B4E9")
COLOURS |= dict.fromkeys(("pallas_int8", "pallas_winograd", "pallas_auto"), "#E69F00")
COLOURS |= dict.fromkeys(("cudnn", "xla_cudnn", "numpy"), "#009E73")
COLOURS |= {"xla_int4": "#332288", "xla_ragged_dot": "#56B4E9", "pallas_int4": "#882255"}
COLOURS |= {"unjitted": "#999999", "torch": "#555555"}
OUR_COLOURS = ("#D55E00", "#E69F00", "#882255", "#8C510A", "#DDCC77")
OTHER_COLOURS = ("#009E73", "#56B4E9", "#999999", "#332288", "#CC79A7", "#555555", "#999933")
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "text.hinting": "no_hinting",  # Hinting would change the widths that `text_width` gives.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": "standard",
    "font.family": "DejaVu Sans",
    "font.size": FONT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "xtick.major.size": 2,
    "xtick.major.pad": 2,
    "ytick.major.size": 2,
    "ytick.major.pad": 2,
    "grid.color": "#E5E5E5",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
}


@dataclasses.dataclass(frozen=True)
class Heading:
    """The text above a plot.

    Attributes:
      suite: The title starts with it.
      subject: What the plot shows, such as "measured TFLOP/s".
      notes: Sentences in smaller type, without their full stops.
      failures: How many rows failed, which is said in red.
    """

    suite: str
    subject: str = ""
    notes: tuple[str, ...] = ()
    failures: int = 0

    def about(self, subject: str, *notes: str, lead: str = "") -> "Heading":
        """Returns a copy with more words in its subject, more notes, and a first note."""
        subject = f"{self.subject} {subject}".strip()
        notes = tuple(filter(None, (lead, *self.notes, *notes)))
        return dataclasses.replace(self, subject=subject, notes=notes)


def colours(rows: Iterable[Row]) -> dict[str, str]:
    """Gives each implementation a colour. A user's first kernel gets the colour of ours."""
    ours = {row.impl_name: row.ours for row in rows}
    chosen = {name: COLOURS[name] for name in ours if name in COLOURS}
    for name in (name for name in ours if name not in COLOURS):
        used = list(chosen.values())
        chosen[name] = min(OUR_COLOURS if ours[name] else OTHER_COLOURS, key=used.count)
    return chosen


def render(draw: Callable[[Figure], None]) -> bytes:
    """Returns the PNG of what `draw` puts on a new figure."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((WIDTH / 72, HEIGHT / 72), DPI)
        draw(figure)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=DPI)
    return png.getvalue()


def panel(
    figure: Figure, heading: Heading, legend: Mapping[str, str], left: float, right: float = 0
) -> Axes:
    """Writes the heading and the legend, and returns axes that fill the space between them.

    Args:
      legend: The colour of each name.
      left: The room to leave for labels on that side of the axes, as `right` is on the other.
    """
    top, bottom = write_heading(figure, heading), _write_legend(figure, legend) + LINE + 4
    width = WIDTH - 2 * MARGIN - left - right
    box = (MARGIN + left) / WIDTH, bottom / HEIGHT, width / WIDTH, (top - bottom) / HEIGHT
    return figure.add_axes(box)


def write_heading(figure: Figure, heading: Heading) -> float:
    """Returns the height at which the heading ends."""
    room = WIDTH - 2 * MARGIN
    title_room = room * FONT / TITLE_FONT / BOLD_WIDTH
    subject = elide(f": {heading.subject}", 0.85 * title_room)
    title = elide(heading.suite, title_room - text_width(subject)) + subject
    y: float = HEIGHT - MARGIN - TITLE_FONT + 1
    write(figure, MARGIN, y, title, size=TITLE_FONT, weight="bold")
    notes = " ".join(f"{note}." for note in heading.notes)
    lines = wrap(notes, room, MAX_NOTE_LINES)
    for line in lines:
        y -= LINE + 0.5
        write(figure, MARGIN, y, line, color=GREY)
    if heading.failures:
        failed = f"{heading.failures} {'row' if heading.failures == 1 else 'rows'} FAILED"
        if not lines or text_width(lines[-1]) + BOLD_WIDTH * text_width(failed) + 6 > room:
            y -= LINE + 0.5
        write(figure, WIDTH - MARGIN, y, failed, color=RED, weight="bold", ha="right")
    return y - 6


def _write_legend(figure: Figure, legend: Mapping[str, str]) -> float:
    """Returns the height at which the legend starts."""
    room, swatch, gap = WIDTH - 2 * MARGIN, 9, 8
    lines: list[list[tuple[float, str, str]]] = []
    x: float = room
    for name, colour in legend.items():
        text = elide(name, room - swatch)
        if x + swatch + text_width(text) > room:
            lines.append([])
            x = 0
        lines[-1].append((MARGIN + x, text, colour))
        x += swatch + text_width(text) + gap
    lines = lines[:MAX_LEGEND_LINES]
    for index, line in enumerate(reversed(lines)):
        for x, text, colour in line:
            write(figure, x, MARGIN + index * LINE, "■", color=colour)
            write(figure, x + swatch, MARGIN + index * LINE, text)
    return MARGIN + len(lines) * LINE - 1


def write(figure: Figure, x: float, y: float, text: str, **style: Any) -> None:
    figure.text(x / WIDTH, y / HEIGHT, text, **style)


def log_axis(axis: Axis) -> None:
    """Labels a log axis with plain numbers. Its default labels need the math parser."""
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_ticks([], minor=True)


@functools.cache
def _character_width(character: str) -> float:
    font = FontProperties(family="DejaVu Sans", size=FONT)
    with_it, without = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]
        for text in (f"|{character}|", "||")
    )
    return with_it - without


def text_width(text: str) -> float:
    return sum(map(_character_width, text))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _fitting(text: str, room: float) -> int:
    """Returns how many of the text's first characters fit."""
    ends = itertools.accumulate(map(_character_width, text))
    return sum(1 for _ in itertools.takewhile(lambda end: end <= room + 1e-6, ends))


def elide(text: str, room: float) -> str:
    """Makes the text fit on one line. It loses its middle, since names differ at their ends."""
    text = _printable(text)
    if _fitting(text, room) == len(text):
        return text
    half = (room - text_width("…")) / 2
    return f"{text[: _fitting(text, half)]}…{text[len(text) - _fitting(text[::-1], half) :]}"


def wrap(text: str, room: float, most: int) -> list[str]:
    """Breaks the text into at most this many lines, at spaces where it has any."""
    text = _printable(text).strip()
    lines: list[str] = []
    while len(lines) < most - 1 and (end := _fitting(text, room)) < len(text):
        end = space if (space := text.rfind(" ", 0, end + 1)) > 0 else end
        lines.append(text[:end])
        text = text[end:].lstrip()
    return [*lines, elide(text, room)] if text else lines
