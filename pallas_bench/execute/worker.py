"""Worker processes, seen from the parent: each is reused, and replaced after any failure."""

import concurrent.futures
import contextlib
import dataclasses
import math
import multiprocessing
import os
import pathlib
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

from pallas_bench.execute.environment import Launch
from pallas_bench.execute.supervisor import SupervisedProcess
from pallas_bench.measure.device import Device
from pallas_bench.results import Row
from pallas_bench.worker import measuring
from pallas_bench.worker.tasks import Task

START_SECONDS = 180
TASKS_PER_PROCESS = 150  # JAX's caches only grow.
MAX_LOG_BYTES = 2**25
PROFILER_SECONDS = 60  # To start or stop a trace. Longer than this is a hang.
MOST_PROFILER_FAULTS = 2  # In a row. After that, the worker times on the wall clock.
STOPPING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SIGNAL_SECONDS = 5  # How long after a worker this process may get the same signal.
# The last words of LLVM, of a failed check in XLA or Mosaic, and of a C++ assertion.
COMPILER_ABORT = re.compile(r"LLVM ERROR: .*|(?<=\] )Check failed: .*|Assertion `.*' failed")


class WorkerFailure(Exception):
    def __init__(self, status: str, message: str, traceback: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.traceback = status, message, traceback


class WorkerDied(WorkerFailure):
    """The process ended without raising. `signal_number` is 0 unless a signal killed it."""

    def __init__(self, message: str, last_words: str | None, signal_number: int) -> None:
        super().__init__("error", message, last_words)
        self.signal_number = signal_number


class Limit(NamedTuple):
    deadline: float
    seconds: float

    @classmethod
    def from_now(cls, seconds: float) -> Self:
        return cls(time.monotonic() + seconds, seconds)


@dataclasses.dataclass
class Attempt:
    """How far a worker has got with a task, which decides what a failure costs."""

    running: str | None = None  # The name of the row that it is on.
    # Every row, checked and timed on the wall clock. The worker sends them before it traces.
    wall_rows: list[Row] = dataclasses.field(default_factory=list)
    tracing: bool = False  # The profiler is running now.
    after_a_trace: bool = False  # The process has run the profiler for an earlier task.


@dataclasses.dataclass
class Stop:
    """When a run must end: at its deadline, or once it is interrupted."""

    deadline: float = math.inf
    interrupted: threading.Event = dataclasses.field(default_factory=threading.Event)

    @property
    def reason(self) -> str | None:
        if self.interrupted.is_set():
            return "the run was interrupted"
        return "the budget ran out" if time.monotonic() >= self.deadline else None


class Worker:
    def __init__(self, launch: Launch, log: pathlib.Path, stop: Stop) -> None:
        self._launch, self.log, self.stop = launch, log, stop
        self._process: SupervisedProcess | None = None
        self._connection: Connection | None = None
        self._device: Device | None = None
        self._tasks_done = self._log_start = 0
        self._traced = False
        self._profiler_faults = 0
        self.expected: Device | None = None  # If set, a process on any other device is refused.

    def device(self) -> Device:
        """Starts the process if need be, and returns what it runs on."""
        if self._device is None:
            self._spawn()
            try:
                _, self._device = self._receive(Limit.from_now(START_SECONDS))
            except BaseException:
                self.close()
                raise
        return self._device

    def run(self, task: Task) -> list[Row]:
        """One row for each variant. One that fails costs only itself: the rest run again."""
        if self._profiler_faults < MOST_PROFILER_FAULTS or not self._traces(task):
            return self._run(task)
        rows = self._run(dataclasses.replace(task, on_wall_clock=True))
        return _on_wall_clock(rows, f"the profiler failed {MOST_PROFILER_FAULTS} times in a row")

    def _run(self, task: Task) -> list[Row]:
        rows: list[Row] = []
        while task.variants:
            attempt = Attempt()
            try:
                return rows + self._attempt(task, attempt)
            except WorkerFailure as failure:
                self.close()
                if stopped := self._reason_to_stop(failure):
                    kept = _on_wall_clock(attempt.wall_rows, stopped)
                    return rows + (kept or [v.row.stopped(stopped) for v in task.variants])
                died = isinstance(failure, WorkerDied)
                # CUPTI can crash a process after it has stopped, but a hang then is a kernel's.
                hung_while_tracing = failure.status == "timeout" and attempt.tracing
                if attempt.wall_rows and (died or hung_while_tracing):
                    self._profiler_faults += 1
                    cause = f"the profiler failed at the row {attempt.running} ({failure.message})"
                    return rows + _on_wall_clock(attempt.wall_rows, cause)
                if died and attempt.after_a_trace:  # Detaching CUPTI can crash a later launch.
                    retried = (
                        f"it ran again after a crash that followed a trace ({failure.message})"
                    )
                    return rows + _warned(self._run(task), retried)
                blamed = attempt.running
                spared = tuple(v for v in task.variants if blamed and v.row.impl != blamed)
                ending = failure.status, failure.message, failure.traceback
                rows += [v.row.ended(*ending) for v in task.variants if v not in spared]
                task = dataclasses.replace(task, variants=spared)
        return rows

    def _reason_to_stop(self, failure: WorkerFailure) -> str | None:
        """Slurm signals every process of a job, and may reach a worker, or its ptxas, first."""
        if failure.status == "skipped":
            return failure.message
        signalled = isinstance(failure, WorkerDied) and failure.signal_number in STOPPING_SIGNALS
        interrupted = self.stop.interrupted.wait(SIGNAL_SECONDS if signalled else 0.1)
        return self.stop.reason if interrupted else None

    def _traces(self, task: Task) -> bool:
        device = self.expected or self._device
        on_a_card = bool(device and device.capability)
        return on_a_card and task.action == "measure" and measuring.wants_device_clock(task)

    def close(self) -> None:
        if self._process:
            self._process.stop()
        if self._connection:
            self._connection.close()
        self._process = self._connection = self._device = None

    def _attempt(self, task: Task, attempt: Attempt) -> list[Row]:
        if reason := self.stop.reason:
            raise WorkerFailure("skipped", reason)
        if self._tasks_done >= TASKS_PER_PROCESS:
            self.close()
        if self._traced and task.on_wall_clock:  # CUPTI may stay attached, and slow launches.
            self.close()
        self._require_expected(self.device())
        assert self._connection
        attempt.after_a_trace = self._traced
        self._tasks_done += 1
        self._log_start = self.log.stat().st_size
        with contextlib.suppress(OSError):  # If it has died, the next read says how.
            self._connection.send(task)

        case_limit, phase_seconds = Limit.from_now(task.options.timeout), task.options.phase_timeout
        profiler_broken = False
        while True:
            phase_limit = Limit.from_now(phase_seconds or math.inf)
            kind, payload = self._receive(min(case_limit, phase_limit))
            if kind == "begin":
                attempt.running = payload
            elif kind == "wall_rows":  # The profiler is about to start.
                attempt.wall_rows, self._traced = payload, True
                attempt.tracing = True
                phase_seconds = min(phase_seconds or math.inf, _profiler_seconds(payload))
            elif kind == "traced":
                phase_seconds, attempt.tracing = task.options.phase_timeout, False
            elif kind == "profiler_broken":
                profiler_broken = True
            else:
                break
        if profiler_broken:  # Only a new process can trace again.
            self._profiler_faults += 1
            self.close()
        elif attempt.wall_rows:
            self._profiler_faults = 0
        return list(payload)

    def _require_expected(self, found: Device) -> None:
        """JAX falls back to the CPU when a card fails, and a time belongs to its own device."""
        if self.expected and _identity(found) != _identity(self.expected):
            raise WorkerFailure(
                "error",
                f"the run is on {_identity(self.expected)}, but a new worker came up on "
                f"{_identity(found)}",
            )

    def _spawn(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", "pallas_bench.worker.serve", str(theirs.fileno())]
        self.log.touch()
        self._log_start, self._tasks_done, self._traced = self.log.stat().st_size, 0, False
        with theirs:
            self._process = SupervisedProcess(
                [*command, *self._launch.jax_flags],
                self.log,
                self._launch.variables,
                pass_fds=[theirs.fileno()],
            )
        if self._launch.cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid, self._launch.cores)

    def _receive(self, limit: Limit) -> tuple[str, Any]:
        assert self._connection and self._process
        while True:
            if reason := self.stop.reason:
                raise WorkerFailure("skipped", reason)
            if time.monotonic() >= limit.deadline:
                message = f"no result in {limit.seconds:g} s"
                raise WorkerFailure("timeout", message, self._last_words())
            self._cap_log()
            died = self._process.poll() is not None
            if self._connection.poll(0.1):
                break
            if died:  # A child of its own holds the connection open.
                raise self._death()
        try:
            kind, payload = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        self._cap_log()
        if kind == "raised":
            raise WorkerFailure("error", *payload)
        return kind, payload

    def _cap_log(self) -> None:
        """Workers append, so they go on writing at the new end."""
        with contextlib.suppress(OSError):
            if self.log.stat().st_size > MAX_LOG_BYTES:
                os.truncate(self.log, MAX_LOG_BYTES // 2)
                self._log_start = min(self._log_start, MAX_LOG_BYTES // 2)
                with open(self.log, "ab") as log:
                    log.write(b"\n[output was dropped here, to keep this file under 32 MiB]\n")

    def _death(self) -> WorkerDied:
        assert self._process
        cause = self._cause_of_death()
        return WorkerDied(cause, self._last_words(), max(0, -(self._process.returncode or 0)))

    def _cause_of_death(self) -> str:
        assert self._process
        try:
            code = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "the worker closed its connection"
        if code and (said := COMPILER_ABORT.findall(self._last_words() or "")):
            return f"the compiler crashed on it: {said[-1][:300]}"
        if code >= 0:
            return f"the worker died with exit status {code}"
        hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
        return f"the worker died of signal {-code} ({signal.strsignal(-code)}){hint}"

    def _last_words(self) -> str | None:
        """What the worker logged. One that still lives is first made to log its stack."""
        assert self._process
        if self._process.poll() is None:
            self._process.send_signal(signal.SIGUSR1)
            time.sleep(0.2)
        with open(self.log, "rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - 8000))
            return log.read().decode(errors="replace") or None


def _identity(device: Device) -> str:
    assembler = f" with ptxas {device.ptxas}" if device.capability and device.ptxas else ""
    return device.kind + assembler


def _profiler_seconds(wall_rows: Sequence[Row]) -> int:
    """A phase under the profiler may also hold a few calls of the slowest row."""
    return PROFILER_SECONDS + round(10 * max(row.time_ms or 0 for row in wall_rows) / 1e3)


def _warned(rows: list[Row], warning: str) -> list[Row]:
    for row in rows:
        row.warn(warning)
    return rows


def _on_wall_clock(rows: list[Row], cause: str) -> list[Row]:
    for row in rows:
        if row.clock == "wall":
            row.warn(f"{cause}; {measuring.FALLBACK}")
    return rows


class Pool:
    """Each worker runs one task at a time, and starts only when it is first needed."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in reversed(workers):
            self._idle.put(worker)
        self._threads = concurrent.futures.ThreadPoolExecutor(len(workers))

    def map(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, list[Row]]]:
        """Yields each task with its rows, as it finishes."""
        futures = {self._threads.submit(self._run, task): task for task in tasks}
        for future in concurrent.futures.as_completed(futures):
            yield futures.pop(future), future.result()

    def join_run(self, log: pathlib.Path, stop: Stop) -> None:
        for worker in self._workers:
            worker.log, worker.stop = log, stop

    def restart(self) -> None:
        """Ends the processes, between two calls of `map`. New ones start when they are needed."""
        for worker in self._workers:
            worker.close()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.restart()

    def _run(self, task: Task) -> list[Row]:
        worker = self._idle.get()
        try:
            return worker.run(task)
        finally:
            self._idle.put(worker)
