"""The three pictures at the top of TensorBoard: the verdict, what moved, and the recent runs.

They are pictures because TensorBoard's first page shows no text.
"""

import functools
import io
import pathlib
import re
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from PIL import Image, ImageDraw, ImageFont

from pallas_bench.report import answer, extras, headline
from pallas_bench.report.headline import Headline, Note
from pallas_bench.results import Run

# TensorBoard shows a picture 215 pixels high. Twice that is sharp on a dense screen too.
WIDTH, HEIGHT, MARGIN = 620, 430, 8
TEXT_SIZE, LINE_HEIGHT, BANNER_HEIGHT = 25, 30, 56
LINES = (HEIGHT - BANNER_HEIGHT - MARGIN) // LINE_HEIGHT
RECENT_RUNS = LINES // 2
INK, GREY, RED, GREEN, AMBER = "#202124", "#5f6368", "#c5221f", "#137333", "#a05a00"
COLOURS = {"PASSED": GREEN, "FAILED": RED}


class Entry(NamedTuple):
    """One run in the list of recent runs."""

    step: int
    word: str
    origin: str
    reason: str


class Line(NamedTuple):
    text: str
    colour: str = INK
    bold: bool = False


def entry(step: int, run: Run) -> Entry:
    found = headline.of(run)
    reason = ", ".join(run.by_suite())
    if found.failures:
        reason = f"{headline.count_rows(found)}: {_brief(found.failures[0])}"
    commit = headline.commit(run).removeprefix("commit ")
    return Entry(step, found.word, f"{headline.date(run)[5:]}  {commit}", reason)


def draw(run: Run, recent: Sequence[Entry]) -> dict[str, bytes]:
    """Returns each picture by its title. `recent` starts with this run's own entry."""
    found = headline.of(run)
    colour = COLOURS.get(found.word, AMBER)
    return {
        "1 Verdict": _picture(found.word, colour, _verdict(run, found)),
        "2 What moved": _picture("What moved", GREY, _changes(found)),
        "3 Recent runs": _picture("Recent runs", GREY, _recent(recent)),
    }


def _verdict(run: Run, found: Headline) -> list[Line]:
    lines = _wrap(Line(f"{headline.commit(run)}, {headline.date(run)} UTC", bold=True), 1)
    lines += _wrap(Line(f"{', '.join(run.by_suite())} on {run.device}", GREY), 1)
    if found.failures:
        lines.append(Line(f"{headline.count_rows(found)} failed:"))
        return lines + _listed(found.failures, LINES - len(lines), RED)
    # A gate that passed needs no line here, since the next picture says what it found.
    conclusions = found.conclusions if found.word != "PASSED" else ()
    for text in (*conclusions, *answer.lines(run)):
        if len(lines) + len(paragraph := _wrap(Line(text), 5)) > LINES:
            break
        lines += paragraph
    return lines


def _changes(found: Headline) -> list[Line]:
    since = f"Since the baseline, {found.baseline}:" if found.baseline else "No baseline is known."
    lines = _wrap(Line(since, GREY), 2)
    if found.changes:
        return lines + _listed(found.changes, LINES - len(lines), INK)
    said = ["No row moved past the threshold."] if found.baseline else []
    return lines + [line for text in (*said, *found.conclusions) for line in _wrap(Line(text), 4)]


def _recent(recent: Sequence[Entry]) -> list[Line]:
    lines = []
    for one in recent[:RECENT_RUNS]:
        colour = COLOURS.get(one.word, AMBER)
        lines += _wrap(Line(f"{one.step}  {one.word}  {one.origin}", colour, bold=True), 1)
        lines += _wrap(Line(one.reason), 1)
    return lines


def _listed(notes: Sequence[Note], room: int, colour: str) -> list[Line]:
    """Lists as many notes as fit in `room` lines. The fewer they are, the more of each is shown."""
    lines: list[Line] = []
    for shown, note in enumerate(notes):
        name = _wrap(Line(note.row, colour, bold=True), 3)
        text = _wrap(Line(_brief(note)), max(2, room // len(notes) - len(name)))
        others = len(notes) - shown - 1
        if len(lines) + len(name) + len(text) + bool(others) > room:
            return [*lines, Line(f"And {others + 1:,} more, on the Text page.", GREY)]
        lines += name + text
    return lines


def _brief(note: Note) -> str:
    """Leaves out the stand-in's shape and the source file's folders, so that the cause fits."""
    return re.sub(r"(?<=: )on \S+, |(?:/[^/\s]+)+/(?=\w+\.py:)", "", note.text)


def _wrap(line: Line, most: int) -> list[Line]:
    """Breaks a line to the picture's width, and ends it with an ellipsis after `most` lines."""
    font, rest = _font(line.bold), extras.printable(line.text)
    parts: list[str] = []
    while rest and len(parts) < most:
        end, width = 0, font.getlength("…")
        while end < len(rest) and (width := width + font.getlength(rest[end])) < WIDTH - 2 * MARGIN:
            end += 1
        if end < len(rest) and len(parts) + 1 == most:
            parts.append(f"{rest[:end]}…")
            break
        # A case's name has no spaces, so it may also break after a comma.
        if end < len(rest) and (gap := max(rest.rfind(c, 0, end) for c in " ,")) > end // 2:
            end = gap + 1
        parts.append(rest[:end])
        rest = rest[end:].lstrip()
    return [line._replace(text=part) for part in parts]


@functools.cache
def _font(bold: bool, size: int = TEXT_SIZE) -> ImageFont.FreeTypeFont:
    name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    path = pathlib.Path(matplotlib.get_data_path(), "fonts/ttf", name)
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def _picture(title: str, colour: str, lines: Sequence[Line]) -> bytes:
    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 0, WIDTH, BANNER_HEIGHT), colour)
    pen.text((MARGIN, BANNER_HEIGHT // 2), title, "white", _font(True, 40), anchor="lm")
    for number, line in enumerate(lines):
        top = BANNER_HEIGHT + MARGIN // 2 + number * LINE_HEIGHT
        pen.text((MARGIN, top), line.text, line.colour, _font(line.bold))
    image.save(data := io.BytesIO(), "png", compress_level=3)
    return data.getvalue()
