"""How figures and CSV cells are written. A missing one is an empty string."""

import csv
import io
import json
from collections.abc import Iterable


def figure(value: float | None) -> str:
    """Writes a number with three significant digits, or a large one in full."""
    if value is None:
        return ""
    if value >= 999.5:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value >= 0.001 else f"{value:.1e}"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    if ms >= 999.5:
        return f"{figure(ms / 1e3)} s"
    return f"{figure(ms)} ms" if ms >= 0.9995 else f"{figure(ms * 1e3)} µs"


def memory(count: float) -> str:
    power, unit = (30, "GiB") if count >= 2**30 else (20, "MiB") if count >= 2**20 else (10, "KiB")
    return f"{figure(count / 2**power)} {unit}"


def count(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}"


def counted(number: int, noun: str) -> str:
    """Writes a number with its noun, as in "1 row" or "2 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.0e}" if value else "0"


def ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"


def csv_cell(value: object) -> object:
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=str) if value else ""
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value


def as_csv(lines: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(csv_cell, line) for line in lines)
    return output.getvalue()
