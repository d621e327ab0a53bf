"""Writing files that other processes read or write at the same time."""

import contextlib
import fcntl
import os
import pathlib
import uuid
from collections.abc import Iterator


def write_atomically(path: pathlib.Path, content: str | bytes) -> None:
    """Replaces a file in one step, so that a reader finds either the old content or the new."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    # TensorBoard finds event files by their names, so this one is not named after its target.
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextlib.contextmanager
def lock(path: pathlib.Path, *, wait: bool = True) -> Iterator[None]:
    """Holds an exclusive lock on a folder or a file. A missing file is created.

    With `wait=False`, raises `BlockingIOError` if another process or thread holds the lock.
    """
    flags = os.O_RDONLY if path.is_dir() else os.O_WRONLY | os.O_CREAT
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
