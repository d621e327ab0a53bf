"""Exit statuses, and the errors that are reported to the user without a traceback."""

import enum


class Exit(enum.IntEnum):
    OK = 0
    USAGE = 1
    ROW_FAILED = 2
    GATE_FAILED = 3
    INTERRUPTED = 130


class UsageError(ValueError):
    """The flags or the input are bad."""


def cause_of(error: Exception) -> str:
    """Describes why a write failed, in a few words for a message."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"


class Unavailable(UsageError):
    """A suite lacks a download or an extra. `--suite=all` goes on without it."""


class Unsupported(Exception):
    """A function cannot take its inputs, or a kernel needs a feature that is not available.

    Raise it from an `Impl` to mark the row "unsupported", with your message as the reason.
    """
