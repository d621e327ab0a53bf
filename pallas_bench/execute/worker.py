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
from typing import NamedTuple, Self

from pallas_bench.execute.environment import Launch
from pallas_bench.execute.supervisor import SupervisedProcess
from pallas_bench.measure.device import Device
from pallas_bench.results import Row
from pallas_bench.results.rows import Status
from pallas_bench.worker import measuring, messages, predicting
from pallas_bench.worker.tasks import Task

START_SECONDS = 180
TASKS_PER_PROCESS = 150  # JAX's caches only grow.
MAX_LOG_BYTES = 2**25
PROFILER_SECONDS = 60  # To start or stop a trace. Longer than this is a hang.
MAX_PROFILER_FAULTS = 2  # After this many in a row, the worker times on the wall clock.
STOPPING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
SIGNAL_SECONDS = 5  # How long after a worker this process may get the same signal.
# What LLVM, a failed check in XLA or Mosaic, and a C++ assertion each log before they abort.
COMPILER_ABORT = re.compile(r"LLVM ERROR: .*|(?<=\] )Check failed: .*|Assertion `.*' failed")


class WorkerFailure(Exception):
    """A task did not finish. The row that is to blame gets this status and message."""

    def __init__(self, status: Status, message: str, traceback: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.traceback = status, message, traceback


class RunStopped(WorkerFailure):
    """The run was interrupted, or its budget ran out. No row is to blame."""

    def __init__(self, reason: str) -> None:
        super().__init__("skipped", reason)


class WorkerDied(WorkerFailure):
    """The process ended without raising. `signal_number` is 0 unless a signal killed it."""

    def __init__(self, message: str, log_tail: str | None, signal_number: int) -> None:
        super().__init__("error", message, log_tail)
        self.signal_number = signal_number


class Limit(NamedTuple):
    """A time limit. Limits compare by their deadlines."""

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
    # The rows that it has compiled, by name. The one that it is `predicting` lacks only that.
    compiled: dict[str, Row] = dataclasses.field(default_factory=dict)
    predicting: Row | None = None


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
    """One worker process at a time. After a failure, the next task starts a new one."""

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
                ready = self._receive(Limit.from_now(START_SECONDS))
                assert isinstance(ready, messages.Ready)
                self._device = ready.device
            except BaseException:
                self.close()
                raise
        return self._device

    def run(self, task: Task) -> list[Row]:
        """Returns the task's rows. If one fails, the others run again in a new process."""
        if self._profiler_faults < MAX_PROFILER_FAULTS or not self._traces(task):
            return self._run(task)
        rows = self._run(dataclasses.replace(task, on_wall_clock=True))
        return _on_wall_clock(rows, f"the profiler failed {MAX_PROFILER_FAULTS} times in a row")

    def _run(self, task: Task) -> list[Row]:
        rows: list[Row] = []
        while task.rows:
            attempt = Attempt()
            try:
                return rows + self._attempt(task, attempt)
            except WorkerFailure as failure:
                self.close()
                stopped = self._reason_to_stop(failure)
                if attempt.predicting and stopped:
                    attempt.predicting.pending = [task.action]
                elif attempt.predicting:
                    attempt.predicting.warn(f"{predicting.NOT_PREDICTED}: {failure.message}")
                rows += attempt.compiled.values()
                others = tuple(row for row in task.rows if row.impl not in attempt.compiled)
                task = dataclasses.replace(task, rows=others)
                if stopped:
                    kept = _on_wall_clock(attempt.wall_rows, stopped)
                    return rows + (kept or [row.stopped(stopped) for row in task.rows])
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
                # If the worker had not begun any row, every row takes the blame.
                spared = tuple(r for r in task.rows if attempt.running not in (None, r.impl))
                rows += [
                    row.ended(failure.status, failure.message, failure.traceback)
                    for row in task.rows
                    if attempt.running in (None, row.impl)
                ]
                task = dataclasses.replace(task, rows=spared)
        return rows

    def _reason_to_stop(self, failure: WorkerFailure) -> str | None:
        """Returns why the whole run is ending, if that is what caused this failure.

        Slurm signals every process of a job, and may reach a worker or its ptxas before it reaches
        us. So this waits briefly for our own signal.
        """
        if isinstance(failure, RunStopped):
            return failure.message
        signalled = isinstance(failure, WorkerDied) and failure.signal_number in STOPPING_SIGNALS
        interrupted = self.stop.interrupted.wait(SIGNAL_SECONDS if signalled else 0.1)
        return self.stop.reason if interrupted else None

    def _traces(self, task: Task) -> bool:
        device = self.expected or self._device
        on_a_card = bool(device and device.capability)
        return on_a_card and task.action == "measure" and task.wants_device_clock

    def close(self) -> None:
        if self._process:
            self._process.stop()
        if self._connection:
            self._connection.close()
        self._process = self._connection = self._device = None

    def _attempt(self, task: Task, attempt: Attempt) -> list[Row]:
        if reason := self.stop.reason:
            raise RunStopped(reason)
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
        profiler_broken, left = False, task.options.timeout
        while True:
            phase_limit = Limit.from_now(phase_seconds or math.inf)
            match self._receive(min(case_limit, phase_limit)):
                case messages.PhaseStarted(impl):
                    attempt.running = impl
                case messages.TraceStarting(wall_rows):
                    attempt.wall_rows = wall_rows
                    attempt.tracing = self._traced = True
                    phase_seconds = min(phase_seconds or math.inf, _profiler_seconds(wall_rows))
                case messages.TraceEnded():
                    phase_seconds, attempt.tracing = task.options.phase_timeout, False
                case messages.ProfilerBroken():
                    profiler_broken = True
                case messages.PredictionStarting(row, seconds):
                    attempt.predicting = attempt.compiled[row.impl] = row
                    # A prediction has a limit of its own, so that it costs no row its time.
                    left = case_limit.deadline - time.monotonic()
                    case_limit = Limit.from_now(min(seconds, task.options.timeout))
                case messages.PredictionEnded(row):
                    attempt.predicting, attempt.compiled[row.impl] = None, row
                    case_limit = Limit(time.monotonic() + left, task.options.timeout)
                case messages.Finished(rows):
                    break
        if profiler_broken:  # Only a new process can trace again.
            self._profiler_faults += 1
            self.close()
        elif attempt.wall_rows:
            self._profiler_faults = 0
        return rows

    def _require_expected(self, found: Device) -> None:
        """Refuses a process on another device. JAX falls back to the CPU when a card fails."""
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

    def _receive(self, limit: Limit) -> messages.Message:
        """Waits for the worker's next message. Raises `WorkerFailure` if none will come."""
        assert self._connection and self._process
        while True:
            if reason := self.stop.reason:
                raise RunStopped(reason)
            if time.monotonic() >= limit.deadline:
                cause = f"no result in {limit.seconds:g} s"
                raise WorkerFailure("timeout", cause, self._log_tail())
            self._cap_log()
            died = self._process.poll() is not None
            if self._connection.poll(0.1):
                break
            if died:  # One of its own children still holds the connection open.
                raise self._death()
        try:
            message: messages.Message = self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        self._cap_log()
        if isinstance(message, messages.Raised):
            raise WorkerFailure("error", message.message, message.traceback)
        return message

    def _cap_log(self) -> None:
        """Truncates a log that has grown too large. Workers append, so they follow its new end."""
        with contextlib.suppress(OSError):
            if self.log.stat().st_size > MAX_LOG_BYTES:
                os.truncate(self.log, MAX_LOG_BYTES // 2)
                self._log_start = min(self._log_start, MAX_LOG_BYTES // 2)
                with open(self.log, "ab") as log:
                    log.write(b"\n[output was dropped here, to keep this file under 32 MiB]\n")

    def _death(self) -> WorkerDied:
        assert self._process
        cause = self._cause_of_death()
        return WorkerDied(cause, self._log_tail(), max(0, -(self._process.returncode or 0)))

    def _cause_of_death(self) -> str:
        assert self._process
        try:
            code = self._process.wait(10)
        except subprocess.TimeoutExpired:
            return "the worker closed its connection"
        if code and (said := COMPILER_ABORT.findall(self._log_tail() or "")):
            return f"the compiler crashed on it: {said[-1][:300]}"
        if code >= 0:
            return f"the worker died with exit status {code}"
        hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
        return f"the worker died of signal {-code} ({signal.strsignal(-code)}){hint}"

    def _log_tail(self) -> str | None:
        """Returns the end of the worker's log. A living worker is first made to log its stack."""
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
    """Returns the limit for a phase under the profiler, with room for the slowest row's calls."""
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
    """Workers that each run one task at a time. A process starts when it is first needed."""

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
