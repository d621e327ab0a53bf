"""Tuned configs: what the tuner needs from a kernel, the cache of its winners, and the lookup."""

import contextlib
import dataclasses
import enum
import functools
import json
import os
import pathlib
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import jax

from pallas_kernels import files
from pallas_kernels.hardware import Card


class Config(Protocol):
    """An instance of a frozen dataclass whose fields are JSON scalars, enums or None."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __hash__(self) -> int: ...


class ConfigError(ValueError):
    """An op raises this if no config with the given fields can run its problem on the card."""


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a cost model expects of a config. It is never a measurement.

    Attributes:
      limit: The resource that takes the longest.
      slot_use: The share of the SMs' time that goes to useful work.
    """

    seconds: float
    limit: str
    slot_use: float
    bytes_moved: int | None = None  # Where the launch geometry gives an exact count.


@dataclasses.dataclass(frozen=True)
class Tunable:
    """One kernel on one problem, as the tuner sees it. The kernel may be ours or a user's.

    Attributes:
      kernel: With `problem`, the name under which a winner is stored.
      code_hash: Takes a card and a config's fields, and hashes the code that would run. When that
        changes, a stored winner is stale.
      config_type: The config's dataclass.
      search_space: Lists the configs that can work, the most promising first.
      heuristic: Gives the best config with the given fields. By default, the first that is listed.
      neighbours: Lists variants of a good config that the cost model cannot tell apart from it.
      label: Describes a config in a few characters, for tables.
    """

    kernel: str
    problem: str
    code_hash: Callable[[Card, Mapping[str, Any]], str]
    config_type: type
    search_space: Callable[[Card], Sequence[Config]]
    heuristic: Callable[[Card, Mapping[str, Any]], Config] | None = None
    predict: Callable[[Card, Any], Prediction] | None = None
    neighbours: Callable[[Card, Any], Sequence[Config]] | None = None
    label: Callable[[Any], str] = lambda config: " ".join(map(str, fields_of(config).values()))

    def complete(self, card: Card, given: Mapping[str, Any]) -> Config:
        """Returns the best config with the given fields, or raises `ConfigError` if none works."""
        if self.heuristic:
            return self.heuristic(card, given)
        options = self.search_space(card)
        exact = [config for config in options if given == identity_of(config)]
        partial = [config for config in options if given.items() <= fields_of(config).items()]
        try:
            return next(iter(exact + partial), None) or _with_fields(options, given)
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from error


def fields_of(config: Config) -> dict[str, Any]:
    """Returns the fields that a config sets, in types that JSON has. An enum gives its name."""
    values = ((field.name, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {name: _plain(value) for name, value in values if value is not None}


def identity_of(config: Config) -> dict[str, Any]:
    """Returns what `Tunable.complete` needs to give this config back, even if it sets no field."""
    return fields_of(config) or {"defaults": True}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    return value if isinstance(value, int | float | str) else str(value)


def _with_fields(listed: Sequence[Config], given: Mapping[str, Any]) -> Config:
    """Sets fields of the first listed config. They are in the form that `fields_of` gives."""

    def restored(name: str, plain: Any) -> Any:
        known = [getattr(config, name, None) for config in listed]
        known += [one for x in known if isinstance(x, enum.Enum) for one in type(x)]
        return next((x for x in known if x is not None and _plain(x) == plain), plain)

    return dataclasses.replace(listed[0], **{k: restored(k, x) for k, x in given.items()})


# The tuning cache: a JSON file of winners, which several processes may write at once.


FORMAT = 1
ENVIRONMENT_VARIABLE = "PALLAS_KERNELS_TUNING_CACHE"
OFF = "off"
MAX_BYTES = 64 * 2**20

_chosen = jax.make_user_context(None)
_entries_stored = 0  # By this process.


class CacheError(ValueError):
    """A file that cannot be read as a tuning cache."""


class NewerCacheError(CacheError):
    """A cache from a later release, which must be left as it is."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """A tuned config. `jax` is JAX's version, and `source` is the file's name for the code hash."""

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
    """Chooses the file that tuned configs are read from, inside a `with` block.

    Outside the block, the file is `$PALLAS_KERNELS_TUNING_CACHE`, or else
    `~/.cache/pallas_kernels/tuning.json`. `$XDG_CACHE_HOME`, if it is set, replaces `~/.cache`. The
    file is read when a kernel is traced, so a function that `jit` has already traced keeps its
    configs. A call outside `jit` sees any later change to the file.

    Args:
      path: The file, or None or "off" to use no cache.
    """
    with _chosen(OFF if path is None else os.fspath(path)):
        yield


def cache_path() -> pathlib.Path | None:
    return None if (name := _cache_name()) is None else pathlib.Path(name)


def _cache_name() -> str | None:
    name = _chosen.value or os.environ.get(ENVIRONMENT_VARIABLE)
    name = name or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/pallas_kernels/tuning.json"
    return None if name.lower() == OFF else os.path.expanduser(name)


def _file_version(path: str | pathlib.Path) -> tuple[int, ...]:
    stat = os.stat(path)
    return stat.st_ino, stat.st_mtime_ns, stat.st_size


def read_cache(path: pathlib.Path) -> tuple[Entry, ...]:
    """The entries of a cache; none if the file is missing or empty."""
    try:
        return _parse(path, _file_version(path))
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


def store_entry(path: pathlib.Path, entry: Entry) -> pathlib.Path | None:
    """Adds or replaces an entry. If the file was damaged, returns where it was moved to."""
    global _entries_stored
    path = path.resolve()  # Writers that reach one file by different links share a lock.
    path.parent.mkdir(parents=True, exist_ok=True)
    moved_to = None
    with files.lock(pathlib.Path(f"{path}.lock")):
        _parse.cache_clear()  # Timestamps can be too coarse to show another writer's change.
        try:
            entries = {old.key: old for old in read_cache(path)}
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
        _entries_stored += 1
    return moved_to


# The configs that ship with the library. It has the cache's format, and only real cards fill it.
TABLE = pathlib.Path(__file__).with_name("table.json")


class TuningWarning(UserWarning):
    """A stored config was passed over."""


def choose(tunable: Tunable, card: Card, given: Mapping[str, Any]) -> tuple[Config, str]:
    """Returns the caller's config, else the cache's, the shipped table's or the heuristic's.

    The second result says which of those it is.
    """
    if given:
        return tunable.complete(card, given), "given"
    for origin, path in (("cache", cache_path()), ("table", TABLE)):
        try:
            if path and (entry := _find(tunable, card, path, exact=origin == "cache")):
                return tunable.complete(card, entry.config), origin
        except CacheError as error:
            warnings.warn(f"{error}; ignoring it", TuningWarning, stacklevel=2)
        except ConfigError as error:
            message = f"{path} has a bad config for {tunable.kernel} {tunable.problem}: {error}"
            warnings.warn(message, TuningWarning, stacklevel=2)
    return tunable.complete(card, {}), "heuristic"


def stored_version() -> Hashable:
    """Returns a value that changes whenever the stored configs that `choose` reads may have."""
    # Timestamps can be too coarse to show that this process has just stored an entry.
    versions: list[Hashable] = [_entries_stored]
    for path in filter(None, (_cache_name(), os.fspath(TABLE))):
        try:
            versions.append(_file_version(path))
        except OSError as error:
            versions.append(error.errno)
    return tuple(versions)


def entry_for(tunable: Tunable, card: Card, config: Config, time_ms: float) -> Entry:
    return Entry(
        card=card.name,
        kernel=tunable.kernel,
        problem=tunable.problem,
        config=identity_of(config),
        jax=jax.__version__,
        source=tunable.code_hash(card, fields_of(config)),
        time_ms=time_ms,
    )


def _find(tunable: Tunable, card: Card, path: pathlib.Path, exact: bool) -> Entry | None:
    """Prefers an entry that is not stale. If `exact` is set, a stale one is an error."""
    wanted = (card.name, tunable.kernel, tunable.problem)
    matches = [e for e in read_cache(path) if (e.card, e.kernel, e.problem) == wanted]
    fresh = [
        entry
        for entry in matches
        if entry.jax == jax.__version__ and entry.source == tunable.code_hash(card, entry.config)
    ]
    if exact and matches and not fresh:
        raise CacheError(
            f"the entry in {path} for {tunable.kernel} {tunable.problem} is stale: it was tuned "
            "with another JAX or another version of the kernel (run --mode=tune again)"
        )
    return next(iter(fresh or matches), None)
