"""A run as text for the console, as Markdown, and as CSV."""

import collections
import io
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import rich.console
import rich.text

from pallas_bench.report import answer, config_sweep, headline, table, tables
from pallas_bench.results import Row, Run, numbers, outlook
from pallas_bench.results.plain import without_controls
from pallas_bench.results.rows import FIELDS

MAX_REPEAT_COMMANDS = 10
MAX_LISTED_ROWS = 200
UNLISTED = ("arguments", "fingerprints", "judgement")  # Keys of the context that no table shows.
PREDICTED_COLUMNS = ("predicted_ms", "predicted_low_ms", "predicted_high_ms")


def print_lines(lines: Iterable[rich.text.Text | str], stderr: bool = False) -> None:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    console = rich.console.Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    console.print(rich.text.Text("\n").join(map(for_terminal, lines)), soft_wrap=True)


def for_terminal(line: rich.text.Text | str) -> rich.text.Text:
    """Spells out control characters, since a line may hold a user's title, note or path."""
    style = "" if isinstance(line, str) else line.style
    return rich.text.Text(without_controls(str(line)), style)


def console_lines(run: Run, whole: bool = False) -> Iterator[rich.text.Text | str]:
    """Yields the gates' conclusions, the answer, and the brief tables or the `whole` ones."""
    found = headline.of(run)
    conclusions = _conclusions(found) if found.conclusions else []
    for line in (*conclusions, *answer.first_few(found.gate_failures), *answer.lines(run)):
        yield from (rich.text.Text(part, "bold") for part in table.wrapped(line, hanging=2))
    yield from _table_lines(run, whole)


def _conclusions(found: headline.Headline) -> list[str]:
    """Returns the gates' conclusions. If the run failed, the first line says so."""
    if found.word != "FAILED":
        return list(found.conclusions)
    said = sorted(found.conclusions, key=lambda line: not line.startswith("FAILED"))
    if not (said and said[0].startswith("FAILED")):
        rows = f": {headline.count_rows(found)} failed" if found.failures else ""
        return [f"FAILED{rows}", *said]
    return said


def _table_lines(run: Run, whole: bool) -> Iterator[rich.text.Text | str]:
    for one in tables.tables(run) if whole else tables.brief(run):
        yield ""
        yield from table.as_text(one)
    if python := config_sweep.winners_as_python(run):
        yield from ("", python)
    if repeats := _repeat_commands(run):
        yield from ("", "To repeat a failure (results.json has its traceback):", repeats)
    yield from ("", tally(run))


def as_plain_text(run: Run) -> str:
    return without_controls("\n".join(map(str, console_lines(run, whole=True)))) + "\n"


def tables_as_plain_text(run: Run) -> str:
    return without_controls("\n".join(map(str, _table_lines(run, whole=True)))).strip("\n")


def tally(run: Run) -> str:
    counts = collections.Counter(row.status for row in run.rows)
    text = f"{len(run.rows)} rows: " + ", ".join(f"{n} {name}" for name, n in counts.most_common())
    left_out = [row.suite for row in run.rows if row.left_out]
    return f"{text}. Left out: {', '.join(left_out)}" if left_out else text


def _repeat_commands(run: Run) -> str:
    commands = dict.fromkeys(row.repeat for row in run.rows if row.failed and row.repeat)
    return "\n".join(list(commands)[:MAX_REPEAT_COMMANDS])


def answer_markdown(run: Run) -> str:
    """Returns the verdict, the failing rows, what moved and the answer, for the Text page."""
    found = headline.of(run)
    origin = f"{headline.commit(run)}, {headline.date(run)} UTC, on {run.device}"
    parts = [f"## {found.word}", table.escape(origin), *map(table.escape, found.conclusions)]
    moved = [note for note in found.changes if note not in found.failures]
    for title, notes in (("Failing rows", found.failures), ("Other rows that moved", moved)):
        if notes:
            parts += [f"**{title}**", bullets(answer.first_few(notes, MAX_LISTED_ROWS))]
    parts += ["**Results**", bullets(answer.lines(run, with_failures=False))]
    return "\n\n".join(parts)


def bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {table.escape(line)}" for line in lines)


def markdown(run: Run, verdicts: str = "") -> str:
    """Returns the verdict and the failing rows, the answer, the gates' tables and the run's."""
    found = headline.of(run)
    conclusions = [f"**{table.escape(line)}**" for line in _conclusions(found)]
    failures = bullets(answer.first_few(found.failures))
    lead = bullets(answer.lines(run, with_failures=False))
    parts = [*conclusions[:1], failures, *conclusions[1:]]
    # A heading keeps the two lists from running together.
    parts = [*filter(None, [*parts, "### Results" if failures else "", lead, verdicts])]
    parts += [*map(table.as_markdown, tables.brief_then_whole(run)), table.escape(tally(run))]
    if python := config_sweep.winners_as_python(run):
        parts += ["### Best configs", table.code_block(python)]
    if repeats := _repeat_commands(run):
        parts += ["### To repeat a failure", table.code_block(repeats)]
    return "\n\n".join(parts) + "\n"


def flat_context(context: dict[str, Any]) -> dict[str, str]:
    flat = {}
    for key, value in context.items():
        inner = value.items() if isinstance(value, dict) else [("", value)]
        for name, item in inner:
            if item not in (None, "", [], ()) and key not in UNLISTED:
                text = item if isinstance(item, str) else json.dumps(item)
                flat[f"{key}.{name}" if name else key] = text
    return flat


def context_as_plain_text(run: Run) -> str:
    flat = flat_context(run.context)
    return "\n".join(f"{key:32} {textwrap.shorten(value, 300)}" for key, value in flat.items())


def context_markdown(run: Run) -> str:
    lines = (
        f"| {table.escape(key)} | {table.escape(textwrap.shorten(value, 300))} |"
        for key, value in flat_context(run.context).items()
    )
    return "\n".join(["| context | |", "|---|---|", *lines]) + "\n"


def as_csv(run: Run) -> str:
    columns = [name for name in FIELDS if name not in ("traceback", "image")]

    def line(row: Row) -> list[object]:
        predicted = outlook.time_ms(row.prediction) or [None] * len(PREDICTED_COLUMNS)
        return [*(getattr(row, name) for name in columns), *predicted]

    return numbers.as_csv([[*columns, *PREDICTED_COLUMNS], *map(line, run.rows)])
