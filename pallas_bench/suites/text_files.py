"""Reads the small text files that flags name."""

import os
from typing import Literal

from pallas_bench.errors import UsageError

MAX_BYTES = 2**20


def read_text(path: str, flag: str, errors: Literal["strict", "replace"] = "strict") -> str:
    """Returns the text of a UTF-8 file, which may start with a BOM. Messages name `flag`."""
    not_utf8 = UsageError(f"{flag} {path} is not UTF-8 text; save it as UTF-8")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)  # A pipe or a device may have no end.
    except OSError as error:
        raise UsageError(f"cannot read {flag} {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of 1 MiB for {flag}")
    if b"\0" in data:  # A NUL is valid UTF-8, but no flag, shape or program holds one.
        raise not_utf8
    try:
        return data.decode("utf-8-sig", errors)
    except UnicodeDecodeError:
        raise not_utf8 from None
