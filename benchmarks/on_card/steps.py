"""Shares a step's time among its jobs, and leaves an archive and a summary whatever they do."""

import contextlib
import dataclasses
import io
import itertools
import math
import os
import pathlib
import signal
import sys
import tarfile
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from on_card import processes
from pallas_bench.errors import Exit, UsageError
from pallas_bench.measure import device
from pallas_bench.results import store
from pallas_kernels import tuning
from pallas_kernels.files import write_atomically

LINE_LENGTH = 700
ARCHIVE_BYTES = 15 * 2**20  # Rented machines often limit what may be copied off them.
ESSENTIAL = (store.RESULTS, "table.json")
MAX_LANES = 8
ON_CPU = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
# Without XLA's memory pool, processes that share the card give memory back, and memcheck sees each
# array's bounds.
UNPOOLED = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


class Result(NamedTuple):
    """Whether a job passed, and its line in the summary."""

    ok: bool
    line: str


@dataclasses.dataclass(frozen=True)
class JobContext:
    """A job's folder, deadline and settings. Whatever it writes in `folder` is archived."""

    folder: pathlib.Path
    deadline: float
    interrupted: threading.Event
    rehearsal: bool = False
    worst: str | None = None

    @property
    def seconds_left(self) -> float:
        return 0 if self.interrupted.is_set() else max(0, self.deadline - time.monotonic())

    @property
    def lanes(self) -> int:
        """The number of children that may run at once, if none of them is being timed."""
        return max(1, min(MAX_LANES, device.cores() // 2))

    def run(
        self,
        command: Sequence[str],
        log: pathlib.Path,
        variables: Mapping[str, str] | None = None,
        *,
        seconds: float = math.inf,
        stalled: Callable[[], bool] = lambda: False,
    ) -> int | None:
        """Runs a child, and returns its exit status, or None if it was stopped.

        It is stopped at the job's deadline, after `seconds`, or once `stalled()` is true.
        """
        common = {
            "HF_HUB_OFFLINE": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            tuning.ENVIRONMENT_VARIABLE: tuning.OFF,  # Measure what ships.
            **(ON_CPU if self.rehearsal else compilation_cache()),
        }
        limit = time.monotonic() + seconds
        return processes.run(
            command,
            log,
            {**common, **(variables or {})},
            lambda: not self.seconds_left or time.monotonic() > limit or stalled(),
        )


def compilation_cache() -> dict[str, str]:
    """Returns the variables that turn on JAX's compilation cache.

    A replaced worker, a later job or a second run then skips XLA's compiling and autotuning. JAX's
    key leaves out the version of ptxas, so each version has a folder of its own.
    """
    root = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return {
        "JAX_COMPILATION_CACHE_DIR": f"{root}/pallas_bench/first_card/ptxas-{device.host().ptxas}",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


class Job(NamedTuple):
    name: str
    share: float  # The time that is left is divided in proportion to the remaining jobs' shares.
    run: Callable[[JobContext], Result]


def run(
    step: str,
    jobs: Sequence[Job],
    out: pathlib.Path,
    seconds: float,
    rehearsal: bool = False,
    worst: str | None = None,
) -> Exit:
    """Runs a step's jobs in order within `seconds`, and writes its archive and summary to `out`."""
    start = time.monotonic()
    stem = _free_name(out, f"{'rehearsal' if rehearsal else 'step'}{step}")
    results = {job.name: Result(False, "not run") for job in jobs}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        _catching_signals() as interrupted,
    ):

        def save() -> str:
            title = f"REHEARSAL of step {step}, with no GPU" if rehearsal else f"Step {step}"
            tally = f"{sum(result.ok for result in results.values())} of {len(jobs)} jobs ok"
            ended = ", interrupted" if interrupted.is_set() else ""
            heading = f"{title}: {tally} after {time.monotonic() - start:.0f} s{ended}"
            return _save(pathlib.Path(scratch), out, stem, heading, results)

        for index, job in enumerate(jobs):
            now, shares = time.monotonic(), sum(later.share for later in jobs[index:])
            left = start + seconds - now
            if interrupted.is_set() or (job.share and left <= 0):
                continue
            save()  # In case this process is killed outright.
            allowed = left * job.share / shares if job.share else 0
            with contextlib.suppress(OSError):  # The terminal may have gone.
                print(f"{job.name}: up to {allowed:.0f} s", file=sys.stderr, flush=True)
            context = JobContext(
                pathlib.Path(scratch, job.name), now + allowed, interrupted, rehearsal, worst
            )
            results[job.name] = _attempt(job, context)
        print(save(), end="")
    if interrupted.is_set():
        return Exit.INTERRUPTED
    return Exit.OK if all(result.ok for result in results.values()) else Exit.ROW_FAILED


def _attempt(job: Job, context: JobContext) -> Result:
    context.folder.mkdir()
    try:
        return job.run(context)
    except Exception as error:  # A fault in one job must not cost the others.
        (context.folder / "traceback.txt").write_text(traceback.format_exc(), "utf-8")
        return Result(False, f"{type(error).__name__}: {error}")


def _free_name(out: pathlib.Path, stem: str) -> str:
    """Returns a name that is not yet in `out`, so that no earlier run's results are lost."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(f"cannot write to --out {out}: {reason}") from None
    names = itertools.chain([stem], (f"{stem}-{count}" for count in itertools.count(2)))
    return next(name for name in names if not any(out.glob(f"{name}.*")))


@contextlib.contextmanager
def _catching_signals() -> Iterator[threading.Event]:
    caught = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    before = [signal.signal(number, lambda *_: caught.set()) for number in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def _save(
    folder: pathlib.Path, out: pathlib.Path, stem: str, heading: str, results: Mapping[str, Result]
) -> str:
    """Writes the archive and the summary, and returns the summary."""
    lines = [heading, *(_line(name, result) for name, result in results.items())]
    archive = out / f"{stem}.tar.gz"
    record = folder / "left_out.txt"
    while True:
        note = f"; {record.name} lists what was too large for it" if record.exists() else ""
        summary = "\n".join([*lines, f"Archive: {archive.name}{note}", ""])
        (folder / "summary.txt").write_text(summary, "utf-8")
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=3) as tar:
            tar.add(folder, stem)
        excess = packed.tell() - ARCHIVE_BYTES
        if excess <= 0 or not _drop_largest(folder, excess, record):
            break
    write_atomically(archive, packed.getvalue())
    write_atomically(out / f"{stem}.txt", summary)
    return summary


def _line(name: str, result: Result) -> str:
    text = " ".join(result.line.split())
    text = text if len(text) <= LINE_LENGTH else f"{text[: LINE_LENGTH - 3]}..."
    return f"{'ok' if result.ok else 'FAIL':4} {name}: {text}"


def _drop_largest(folder: pathlib.Path, excess: int, record: pathlib.Path) -> bool:
    """Deletes the largest files until `excess` bytes are gone. Returns False if it had none."""
    files = [p for p in folder.glob("*/**/*") if p.is_file() and p.name not in ESSENTIAL]
    for path in sorted(files, key=lambda path: -path.stat().st_size):
        if excess > 0:
            excess -= path.stat().st_size
            path.unlink()
            with open(record, "a", encoding="utf-8") as file:
                print(path.relative_to(folder), file=file)
    return bool(files)
