"""The tuning cache: a JSON file of winners, which several processes may write at once."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import jax

from pallas_kernels import files

FORMAT = 1
ENVIRONMENT_VARIABLE = "PALLAS_KERNELS_TUNING_CACHE"
OFF = "off"
MAX_BYTES = 64 * 2**20

_chosen = jax.make_user_context(None)


class CacheError(ValueError):
    """A file that cannot be read as a tuning cache."""


class NewerCacheError(CacheError):
    """A cache from a later release, which must be left as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    card: str
    kernel: str
    problem: str
    config: dict[str, Any]
    jax: str
    source: str
    time_ms: float | None = None

    @property
    def key(self) -> tuple[str, ...]:
        return self.card, self.kernel, self.problem, self.jax, self.source


@contextlib.contextmanager
def tuning_cache(path: str | os.PathLike[str] | None) -> Iterator[None]:
    """Takes tuned configs from this file, or from no file if it is None or "off".

    Outside this context the file is `$PALLAS_KERNELS_TUNING_CACHE`, or else
    `~/.cache/pallas_kernels/tuning.json`. It is read when a kernel is traced.
    """
    with _chosen(OFF if path is None else os.fspath(path)):
        yield


def current_path() -> pathlib.Path | None:
    folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    path = _chosen.value or os.environ.get(ENVIRONMENT_VARIABLE)
    path = path or f"{folder}/pallas_kernels/tuning.json"
    return None if path.lower() == OFF else pathlib.Path(os.path.expanduser(path))


def read(path: pathlib.Path) -> tuple[Entry, ...]:
    """The entries of a cache; none if the file is missing or empty."""
    try:
        stat = path.stat()
        return _parse(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))
    except FileNotFoundError:
        return ()
    except OSError as error:
        raise CacheError(f"cannot read the tuning cache {path}: {error.strerror}") from error


@functools.lru_cache(maxsize=8)
def _parse(path: pathlib.Path, version: tuple[int, ...]) -> tuple[Entry, ...]:
    del version  # Only a part of the cache key.
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)  # A device, such as /dev/zero, has no size and no end.
    if len(data) > MAX_BYTES:
        raise CacheError(f"{path} is larger than a tuning cache's limit of 64 MiB")
    if not data.strip():
        return ()
    try:
        document = json.loads(data)  # Given bytes, it detects a BOM and UTF-16.
        found = document["format"]
        if found == FORMAT:
            return tuple(_entry(**fields) for fields in document["entries"])
        newer = found > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CacheError(f"the tuning cache {path} is damaged ({error!r})") from error
    problem = f"the tuning cache {path} has format {found}; this release reads format {FORMAT}"
    raise NewerCacheError(problem) if newer else CacheError(problem)


def _entry(**fields: Any) -> Entry:
    known = {field.name for field in dataclasses.fields(Entry)}
    entry = Entry(**{name: value for name, value in fields.items() if name in known})
    if not isinstance(entry.config, dict) or not all(isinstance(p, str) for p in entry.key):
        raise TypeError("an entry has a field of the wrong type")
    return entry


def store(path: pathlib.Path, entry: Entry) -> pathlib.Path | None:
    """Adds or replaces an entry. If the file was damaged, returns where it was moved to."""
    path = path.resolve()  # Writers that reach one file by different links share a lock.
    path.parent.mkdir(parents=True, exist_ok=True)
    moved_to = None
    with files.lock(pathlib.Path(f"{path}.lock")):
        _parse.cache_clear()  # Timestamps can be too coarse to show another writer's change.
        try:
            entries = {old.key: old for old in read(path)}
        except NewerCacheError:
            raise
        except CacheError:
            if not path.is_file():
                raise
            entries, moved_to = {}, path.rename(f"{path}.damaged-{time.time_ns()}")
        entries[entry.key] = entry
        listed = [dataclasses.asdict(entries[key]) for key in sorted(entries)]
        document = {"format": FORMAT, "entries": listed}
        files.write_atomically(path, json.dumps(document, indent=1) + "\n")
    return moved_to
