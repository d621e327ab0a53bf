"""Parses the shapes in `--shapes` and in `--sizes_file`."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from pallas_bench.errors import UsageError
from pallas_bench.suites.sweep.shape_lists import SHAPE_LISTS, Shape
from pallas_bench.suites.text_files import read_text

MAX_SHAPES = 10_000
MAX_SIZE = 2**31 - 1  # Kernels index with int32.
# Any one character that is not a digit separates two sizes. Spaces around it are ignored.
SEPARATOR = re.compile(r"\s*[^0-9]\s*")
# These separators all count as "x". U+FFFD is what a multiplication sign that was saved in a
# Windows code page decodes to.
TIMES_SIGNS = str.maketrans(dict.fromkeys("X×✕*\ufffd", "x"))


class Form(NamedTuple):
    """How one suite's shapes are written. Their number of sizes tells the suites' shapes apart."""

    spelling: str
    length: int


# The suites that take `--shapes`. A matmul's shape gets a batch of 1 if it is written without one.
FORMS = {
    "sweep": Form("MxNxK or BxMxNxK", 4),
    "reduction": Form("ROWSxWIDTH", 2),
    "attention": Form("BxTxSxNxKxH", 6),
}


def parse_flags(
    items: Sequence[str], sizes_file: str | None, chosen_suites: Sequence[str]
) -> tuple[tuple[Shape, ...], tuple[str, ...]]:
    """Returns the shapes in `--shapes` and `--sizes_file`, and the lists that `--shapes` names."""
    suites = [suite for suite in FORMS if suite in chosen_suites]
    known_lists = SHAPE_LISTS if "sweep" in chosen_suites else {}
    try:
        shapes = [parse_shape(item, suites) for item in items if item.lower() not in known_lists]
    except ValueError as error:
        hint = f"; the lists are {', '.join(known_lists)}" if known_lists else ""
        raise UsageError(f"--shapes: {error}{hint}") from None
    if sizes_file is not None:
        shapes += read_sizes_file(sizes_file)
    list_names = [item.lower() for item in items if item.lower() in known_lists]
    return tuple(shapes), tuple(list_names)


def parse_shape(text: str, suites: Sequence[str] = ("sweep",)) -> Shape:
    """Parses a shape in the form of any of these suites, or raises `ValueError` with the reason."""
    forms = [FORMS[suite] for suite in suites]
    plain = text.strip().translate(TIMES_SIGNS)
    sizes = SEPARATOR.split(plain)
    if len(sizes) == 3:
        sizes = ["1", *sizes]
    has_a_form = any(len(sizes) == form.length for form in forms)
    if not has_a_form or not all(re.fullmatch(r"[0-9]{1,30}", size) for size in sizes):
        raise ValueError(f"{text[:60]!r} is not {' or '.join(form.spelling for form in forms)}")
    # Without this check, 8x1,024x8 would pass for a shape with four sizes.
    if len({separator.strip() for separator in SEPARATOR.findall(plain)}) > 1:
        raise ValueError(f"{text[:60]!r} mixes separators; write whole numbers, as 8x1024x8")
    if not all(1 <= int(size) <= MAX_SIZE for size in sizes):
        raise ValueError(f"{text[:60]!r} has a size outside 1 to {MAX_SIZE:,}")
    return tuple(map(int, sizes))


def read_sizes_file(path: str) -> list[Shape]:
    """Returns the distinct shapes in a file with one on each line, where `#` starts a comment."""
    # Only the digits matter, so a comment or a separator may be in another encoding.
    text = read_text(path, "--sizes_file", errors="replace")
    shapes: dict[Shape, None] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if content := _content_of(line):
            try:
                shapes[parse_shape(content)] = None
            except ValueError as error:
                raise UsageError(f"{path}, line {number}: {error}") from None
    if not shapes:
        raise UsageError(f"{path} lists no shapes")
    if len(shapes) > MAX_SHAPES:
        raise UsageError(f"{path} lists {len(shapes):,} shapes; the limit is {MAX_SHAPES:,}")
    return list(shapes)


def _content_of(line: str) -> str:
    """Drops a line's comment, its invisible marks, and a spreadsheet's quotes and empty cells."""
    visible = "".join(char for char in line if unicodedata.category(char) != "Cf")
    uncommented = unicodedata.normalize("NFKC", visible).partition("#")[0]
    return uncommented.replace('"', "").strip(" \t\x1a',;")
