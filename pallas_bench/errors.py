"""Exit statuses, and the errors that are no bug of ours."""

import enum


class Exit(enum.IntEnum):
    OK = 0
    USAGE = 1
    ROW_FAILED = 2
    GATE_FAILED = 3
    INTERRUPTED = 130


class UsageError(ValueError):
    """Bad flags or input. Shown as one message, without a traceback."""


class Unavailable(UsageError):
    """A suite lacks a download or an extra. `--suite=all` goes on without it."""


class Unsupported(Exception):
    """Raised by an implementation that cannot take its inputs. Its row says so, and why."""
