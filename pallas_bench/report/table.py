"""A table of rows grouped by case, and its renderings: aligned text, Markdown and HTML."""

import dataclasses
import html
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import rich.cells
import rich.text

from pallas_bench.results.plain import without_controls

WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Line:
    """One line of a table. If it has fewer cells than columns, the remark follows them."""

    cells: Sequence[str]
    remark: str = ""
    style: str = ""


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]  # A leading ">" aligns a column right.
    groups: Sequence[tuple[str, Sequence[Line]]]
    footnotes: Sequence[str] = ()
    legend: Mapping[str, str] = dataclasses.field(default_factory=dict)  # By column.

    def without_empty_columns(self) -> "Table":
        lines = [line for _, group in self.groups for line in group]
        used = {i for line in lines for i, cell in enumerate(line.cells) if cell}

        def keep(cells: Sequence[str]) -> list[str]:
            return [cell for i, cell in enumerate(cells) if i in used]

        groups = [
            (heading, [dataclasses.replace(line, cells=keep(line.cells)) for line in group])
            for heading, group in self.groups
        ]
        names = [column.lstrip(">") for column in keep(self.columns)]
        legend = {name: self.legend[name] for name in names if self.legend.get(name)}
        return Table(self.title, keep(self.columns), groups, self.footnotes, legend)

    @property
    def notes(self) -> list[str]:
        """The legend as one paragraph, and then the footnotes."""
        legend = " ".join(f"{name}: {meaning}" for name, meaning in self.legend.items())
        return list(filter(None, [legend, *self.footnotes]))


def wrapped(text: str, indent: int = 0, hanging: int = 0) -> list[str]:
    first, later = " " * indent, " " * (indent + hanging)
    return textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )


def as_text(table: Table) -> Iterator[rich.text.Text]:
    names = [column.lstrip(">") for column in table.columns]
    every = [names, *(line.cells for _, group in table.groups for line in group)]
    widths = [
        max(rich.cells.cell_len(cells[i]) for cells in every if i < len(cells))
        for i in range(len(names))
    ]

    def aligned(cells: Sequence[str]) -> str:
        padded = []
        for cell, width, column in zip(cells, widths, table.columns, strict=False):
            gap = " " * (width - rich.cells.cell_len(cell))
            padded.append(gap + cell if column.startswith(">") else cell + gap)
        return "  " + "  ".join(padded)

    yield from (rich.text.Text(part, "bold") for part in wrapped(table.title))
    if names:
        yield rich.text.Text(aligned(names).rstrip(), "underline")
    for heading, group in table.groups:
        yield from (rich.text.Text(part, "cyan") for part in wrapped(heading, hanging=4))
        for line in group:
            text = aligned(line.cells)
            if len(line.cells) < max(len(names), 2) and len(text) + 2 + len(line.remark) <= WIDTH:
                parts = [f"{text}  {line.remark}"]
            else:
                parts = [*([text] if line.cells else []), *wrapped(line.remark, indent=6)]
            yield from (rich.text.Text(part.rstrip(), line.style) for part in parts)
    for note in table.notes:
        yield from (rich.text.Text(part, "dim") for part in wrapped(note, hanging=2))


def escape(text: str) -> str:
    """Keeps text as text in GitHub's Markdown and in TensorBoard's, which agree on entities."""
    markup = r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])"
    one_line = without_controls(" ".join(text.split()))
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", one_line)


def code_block(text: str) -> str:
    return textwrap.indent(without_controls(text), "    ", lambda _: True)


def _grid(table: Table) -> tuple[list[str], list[list[str]]]:
    """Returns the columns and the cells, with the headings and remarks in columns of their own."""
    columns, lines = ["case", *table.columns, "remark"], []
    for heading, group in table.groups:
        for index, line in enumerate(group):
            missing = [""] * (len(table.columns) - len(line.cells))
            lines.append(["" if index else heading, *line.cells, *missing, line.remark])
    end = None if any(line[-1] for line in lines) else -1
    return columns[:end], [line[:end] for line in lines]


def as_markdown(table: Table) -> str:
    columns, cells = _grid(table)
    lines = [
        "|".join(escape(column.lstrip(">")) for column in columns),
        "|".join("--:" if column.startswith(">") else "---" for column in columns),
        *("|".join(f" {escape(cell)} " for cell in line) for line in cells),
    ]
    body = "\n".join(f"|{line}|" for line in lines)
    notes = "\n".join(f"- {escape(note)}" for note in table.notes)
    return "\n\n".join(filter(None, [f"### {escape(table.title)}", body, notes]))


def as_html(table: Table) -> str:
    def tags(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    columns, cells = _grid(table)
    lines = [
        tags("th", [column.lstrip(">") for column in columns]),
        *(tags("td", c) for c in cells),
    ]
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"{tags('h4', [table.title])}<table>{body}</table><ul>{tags('li', table.notes)}</ul>"
