"""The figures in a row's `extra` that tables and TensorBoard show."""

import json
from collections.abc import Callable, Iterable

from pallas_bench.results import Row, numbers

MAX_TEXT = 600
NAMED: dict[str, tuple[str, Callable[[float], str]]] = {
    "accuracy": ("accuracy", lambda share: f"{share:.2%}"),
    "devices": ("devices", numbers.count),
    "scaling": ("scaling", numbers.percent),
    "mfu": ("MFU", numbers.percent),
    "peak_bytes": ("memory", numbers.memory),
    "pallas_share": ("ours", numbers.percent),
}


def names(rows: Iterable[Row]) -> list[str]:
    """Returns the keys of `extra` to show: first times, then rates, then those in `NAMED`."""
    found = dict.fromkeys(
        name for row in rows for name, value in row.extra.items() if type(value) in (int, float)
    )
    by_unit = [name for suffix in ("_ms", "_per_s") for name in found if name.endswith(suffix)]
    return by_unit + [name for name in NAMED if name in found]


def heading(name: str) -> str:
    if name in NAMED:
        return NAMED[name][0]
    return name.removesuffix("_ms").replace("_per_s", "/s").replace("_", " ")


def cell(row: Row, name: str) -> str:
    if type(row.extra.get(name)) not in (int, float):
        return ""
    by_unit = numbers.duration if name.endswith("_ms") else numbers.figure
    return (NAMED[name][1] if name in NAMED else by_unit)(row.extra[name])


def text(row: Row) -> str | None:
    """Returns a model's generated text in quotes, with its line breaks spelled out."""
    if not isinstance(said := row.extra.get("text"), str):
        return None
    quoted = json.dumps(said[:MAX_TEXT], ensure_ascii=False)
    quoted += "..." if len(said) > MAX_TEXT else ""
    return printable(quoted)


def printable(text: str) -> str:
    """Spells out the characters that cannot be printed, so that none moves the cursor."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
