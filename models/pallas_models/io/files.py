"""Reads a config or a vocabulary into memory, up to a limit."""

import pathlib

from pallas_models.io.errors import InputError

MAX_MIB = 64


def read_bytes(path: pathlib.Path) -> bytes:
    """Limits the read itself, since a pipe or a device has no size to check beforehand."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_MIB * 2**20 + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_MIB * 2**20:
        raise InputError(f"{path} is larger than the limit of {MAX_MIB} MiB")
    return data


def read_text(path: pathlib.Path) -> str:
    """Returns the text of a UTF-8 file, which may start with a BOM."""
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
