"""Shapes: the built-in lists of matmuls, and those from a flag or from a file as mmperf's."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from pallas_bench.errors import UsageError
from pallas_bench.suites.sweep.shape_lists import SHAPE_LISTS, Shape
from pallas_bench.suites.text_files import read_text


class Form(NamedTuple):
    spelling: str
    length: int  # It tells the suites' shapes apart. A matmul's always has its batch.


FORMS = {
    "sweep": Form("MxNxK or BxMxNxK", 4),
    "reduction": Form("ROWSxWIDTH", 2),
    "attention": Form("BxTxSxNxKxH", 6),
}

MAX_SHAPES = 10_000
MAX_SIZE = 2**31 - 1  # Kernels index with int32.
_SEPARATOR = re.compile(r"\s*[xX×✕*]\s*")


def resolve(given: dict[str, Any], chosen: Sequence[str]) -> None:
    """Sorts `--shapes` into shapes and the names of lists, and adds `--sizes_file`'s."""
    texts, file = given["shapes"], given["sizes_file"]
    suites, lists = (
        [suite for suite in FORMS if suite in chosen],
        SHAPE_LISTS if "sweep" in chosen else {},
    )
    try:
        shapes = [parse_shape(text, suites) for text in texts if text.lower() not in lists]
    except ValueError as error:
        hint = f"; the lists are {', '.join(lists)}" if lists else ""
        raise UsageError(f"--shapes: {error}{hint}") from None
    given["shapes"] = (*shapes, *(() if file is None else read_sizes_file(file)))
    given["shape_lists"] = tuple(text.lower() for text in texts if text.lower() in SHAPE_LISTS)


def parse_shape(text: str, suites: Sequence[str] = ("sweep",)) -> Shape:
    """In the form of any of these suites. Raises `ValueError` with the reason."""
    parts, forms = _SEPARATOR.split(text.strip()), [FORMS[suite] for suite in suites]
    parts = ["1", *parts] if len(parts) == 3 else parts
    known = any(len(parts) == form.length for form in forms)
    if not known or not all(re.fullmatch(r"[0-9]{1,30}", part) for part in parts):
        raise ValueError(f"{text[:60]!r} is not {' or '.join(form.spelling for form in forms)}")
    if not all(1 <= int(size) <= MAX_SIZE for size in parts):
        raise ValueError(f"{text[:60]!r} has a size outside 1 to {MAX_SIZE:,}")
    return tuple(map(int, parts))


def read_sizes_file(path: str) -> list[Shape]:
    """One shape a line; `#` starts a comment. Duplicates count once."""
    shapes: dict[Shape, None] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, "--sizes_file")), 1):
        # Drops marks that editors hide, and the quotes and empty cells that spreadsheets add.
        visible = "".join(c for c in line if unicodedata.category(c) != "Cf")
        text = unicodedata.normalize("NFKC", visible).partition("#")[0].strip(" \t\x1a\"',;")
        try:
            if text:
                shapes[parse_shape(text)] = None
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
    if not shapes:
        raise UsageError(f"{path} lists no shapes")
    if len(shapes) > MAX_SHAPES:
        raise UsageError(f"{path} lists {len(shapes):,} shapes; the limit is {MAX_SHAPES:,}")
    return list(shapes)
