"""The run folder, and `results.json` within it."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import pathlib
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

from pallas_bench.errors import UsageError
from pallas_bench.results import migration
from pallas_bench.results import rows as rows_module
from pallas_bench.results.judgement import Judgement
from pallas_bench.results.plain import has_type, strict_json
from pallas_bench.results.rows import Key, Row
from pallas_kernels import files

FORMAT = 1
RESULTS = "results.json"
JOURNAL = "rows.jsonl"  # Rows newer than results.json; gone once a run has finished.
LATEST = "latest"
MAX_BYTES = 2**30
# The types of those keys of the context, and of its flags, that reports and gates read.
CONTEXT_TYPES: dict[str, Any] = {"device": str | None, "versions": dict, "fingerprints": dict}
CONTEXT_TYPES |= dict.fromkeys(("benchmark_filter", "target", "gate", "working_directory"), str)
CONTEXT_TYPES |= dict.fromkeys(("predictor_hash", "cache"), str)
CONTEXT_TYPES |= dict.fromkeys(("arguments", "suite", "cases", "impls"), list[str])
CONTEXT_TYPES["judgement"] = Judgement


@dataclasses.dataclass
class Run:
    """A run's rows, and its context: the device, the flags, the versions and the commit."""

    context: dict[str, Any]
    rows: list[Row]

    @property
    def flags(self) -> dict[str, Any]:
        return self.context.get("flags", {})

    @property
    def name(self) -> str:
        return str(self.context.get("run", "the baseline"))

    @property
    def unfinished(self) -> bool:
        return self.context.get("finished") is False or any(row.unfinished for row in self.rows)

    def is_same_run(self, other: "Run") -> bool:
        """Whether `other` is this run or a copy of it. Two runs may share a name, but not rows."""
        return "run" in self.context and (self.name, self.rows) == (other.name, other.rows)

    @property
    def device(self) -> str:
        return self.context.get("device") or "unknown device"

    @property
    def target(self) -> str:
        """The name of the card that the run's kernels were compiled for."""
        return self.context.get("target", "an unknown card")

    def by_suite(self) -> dict[str, list[Row]]:
        return rows_module.grouped(self.rows, lambda row: row.suite)

    def compiled_for(self, rows: Sequence[Row]) -> str:
        """Names the cards that these rows were compiled for, for use in a title."""
        cards = {row.code.get("card", self.target) for row in rows if row.code} or {self.target}
        return " and ".join(sorted(cards)).upper()


def start_log(logdir: pathlib.Path) -> pathlib.Path:
    """Makes a log for the time before a run has a folder. This proves the logdir writable."""
    try:
        logdir.mkdir(parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(dir=logdir, prefix=".starting-")
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write to --logdir {logdir}: {reason}") from error
    os.fchmod(handle, 0o644)
    os.close(handle)
    return pathlib.Path(name)


def create_folder(logdir: pathlib.Path, commit: str | None) -> pathlib.Path:
    """Makes a new run folder and points `latest` at it."""
    now = time.time()
    prefix = f"{time.strftime('%Y-%m-%d', time.gmtime(now))}.sha_{(commit or 'unknown')[:7]}"
    for seconds in itertools.count(int(now)):  # Runs that start together take later seconds.
        folder = logdir / f"{prefix}.timestamp_{seconds}"
        try:
            folder.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UsageError(f"cannot write to --logdir {logdir}: {error.strerror}") from None
    link = logdir / f".latest-{folder.name}"
    try:
        link.symlink_to(folder.name)
        link.replace(logdir / LATEST)
    except OSError:  # No links on this file system, or `latest` is the user's own folder.
        link.unlink(missing_ok=True)
    return folder


def latest_link(path: str) -> pathlib.Path | None:
    """Returns the link `LOGDIR/latest`, if the path names it or its results.json."""
    given = pathlib.Path(os.path.expanduser(path))
    link = given.parent if given.name == RESULTS else given
    return link if link.name == LATEST and os.path.islink(link) else None


def runs_up_to_latest(path: str) -> list[pathlib.Path] | None:
    """If the path is `LOGDIR/latest`, returns its run and all older ones, newest first."""
    if not (link := latest_link(path)):
        return None
    started = {
        folder: int(found[1])
        for folder in link.parent.resolve().iterdir()
        if (found := re.fullmatch(r".*\.sha_\w+\.timestamp_(\d+)", folder.name))
    }
    if (newest := link.resolve()) not in started:  # The user pointed it at a run of their choice.
        return None
    older = [folder for folder in started if started[folder] < started[newest]]
    return [newest, *sorted(older, key=started.__getitem__, reverse=True)]


def folder_of(path: str | os.PathLike[str]) -> pathlib.Path:
    """Returns the run folder that a path names, either directly or by its results.json."""
    given = pathlib.Path(os.path.expanduser(path))
    folder = given.parent if given.name == RESULTS else given
    if not os.path.isfile(folder / RESULTS):
        raise UsageError(f"{given} is no run folder: it has no {RESULTS}")
    return folder.resolve()


@contextlib.contextmanager
def in_use(folder: pathlib.Path) -> Iterator[None]:
    """Keeps a second process from resuming a run that is still going."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(files.lock(folder, wait=False))
        except BlockingIOError:
            raise UsageError(f"{folder} is still being written by another run") from None
        except OSError:  # Some network file systems cannot lock a folder.
            pass
        yield


def file_name(text: str) -> str:
    """Returns a name that is safe in a path. Different texts get different names."""
    safe = re.sub(r"[^\w=,@+. ()-]", "_", text).strip(". ")
    if safe and safe == text and len(text.encode()) <= 120:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    return f"{safe.encode()[:100].decode(errors='ignore')}-{digest}"


class Recorder:
    """Saves each row as it arrives, at a cost that stays linear in the number of rows.

    A write that fails does not stop the run. `failure` has the error, until one succeeds.
    """

    def __init__(
        self, folder: pathlib.Path, context: dict[str, Any], rows: Sequence[Row] = ()
    ) -> None:
        self.folder = folder
        self.context = context
        # A key that maps to None only holds the place of a row that has not arrived.
        self._rows: dict[Key, Row | None] = {r.key: Row(**strict_json(vars(r))) for r in rows}
        self._next_rewrite = 0.0
        self.failure: OSError | None = None
        self.save()

    @property
    def run(self) -> Run:
        return Run(self.context, [row for row in self._rows.values() if row])

    def reserve(self, keys: Sequence[Key]) -> None:
        """Fixes the order of rows, whichever arrives first."""
        self._rows = dict.fromkeys(keys) | self._rows

    def add(self, row: Row) -> None:
        self._rows[row.key] = row = Row(**strict_json(vars(row)))
        if time.monotonic() >= self._next_rewrite:
            self.save()
        elif not self.failure:
            try:
                with open(self.folder / JOURNAL, "a", encoding="utf-8") as journal:
                    journal.write(_to_json(vars(row)) + "\n")
            except OSError as error:
                self.failure = error

    def finish(self) -> None:
        """Records whether every row was run. A run that is killed stays marked as unfinished."""
        self.context["finished"] = not any(row.unfinished for row in self.run.rows)

    def save(self) -> None:
        start = time.monotonic()
        rows = ",\n".join(_to_json(vars(row)) for row in self.run.rows)
        context = _to_json(strict_json(self.context))
        text = f'{{"format": {FORMAT},\n"context": {context},\n"rows": [\n{rows}\n]}}\n'
        try:
            files.write_atomically(self.folder / RESULTS, text)
            (self.folder / JOURNAL).unlink(missing_ok=True)
            self.failure = None
        except OSError as error:
            self.failure = error
        # Rewriting takes at most a fiftieth of the run; the journal covers the time between.
        spent = time.monotonic() - start
        self._next_rewrite = 0.0 if len(self._rows) < 200 else time.monotonic() + 50 * spent


def _to_json(value: object) -> str:
    return json.dumps(value, allow_nan=False)


def load(path: str | os.PathLike[str]) -> Run:
    """Reads a run folder, or its results.json."""
    file = pathlib.Path(os.path.expanduser(path))
    file = file / RESULTS if os.path.isdir(file) else file
    try:
        data = _read(file)
        journal = _journal_lines(file.parent) if file.name == RESULTS else []
    except OSError as error:
        raise UsageError(f"cannot read the run {file}: {error.strerror}") from error
    try:
        document = json.loads(data)  # Given bytes, it detects a BOM and UTF-16.
        if (found := document["format"]) != FORMAT:
            raise UsageError(f"{file} has format {found!r}; this release reads format {FORMAT}")
        context = dict(document["context"])
        for name, value in (*context.items(), *context.get("flags", {}).items()):
            if not has_type(value, CONTEXT_TYPES.get(name, Any)):
                raise ValueError(f"its context has a value of the wrong type for {name!r}")
        rows: dict[Key, Row] = {}
        for stored in document["rows"] + [json.loads(line) for line in journal]:
            row = rows_module.from_json(stored)
            migration.upgrade_row(row, stored.keys(), context)
            rows[row.key] = row  # A line of the journal replaces an earlier form of its row.
        return Run(migration.upgrade_context(context), list(rows.values()))
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{file} is not a pallas_bench result file: {cause}") from error


def _read(path: pathlib.Path) -> bytes:
    """Reads a file of limited size. A pipe or a device has no size to ask for beforehand."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than a result file's limit of 1 GiB")
    return data


def _journal_lines(folder: pathlib.Path) -> list[bytes]:
    try:
        return _read(folder / JOURNAL).split(b"\n")[:-1]  # A killed run may leave half a last line.
    except FileNotFoundError:
        return []
