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
from typing import Any

from pallas_bench.execute.environment import Launch
from pallas_bench.measure.device import Device
from pallas_bench.results import Row
from pallas_bench.worker.tasks import Task

START_SECONDS = 180
TASKS_PER_PROCESS = 150  # JAX's caches only grow.
MAX_LOG_BYTES = 2**25
# Waits for the end of its input, which comes however this process dies, and then kills its own
# process group. A worker could not do that itself from inside a C call.
WATCHDOG = ["/bin/sh", "-c", "read line; kill -KILL 0"]
# The last words of LLVM, of a failed check in XLA or Mosaic, and of a C++ assertion.
COMPILER_ABORT = re.compile(r"LLVM ERROR: .*|(?<=\] )Check failed: .*|Assertion `.*' failed")


class WorkerFailure(Exception):
    def __init__(self, status: str, message: str, traceback: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.traceback = status, message, traceback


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
        self._process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._connection: Connection | None = None
        self._device: Device | None = None
        self._tasks_done = self._log_start = 0
        self._traced = False

    def device(self) -> Device:
        """Starts the process if need be, and returns what it runs on."""
        if self._device is None:
            self._spawn()
            try:
                _, self._device = self._receive(time.monotonic() + START_SECONDS, START_SECONDS)
            except BaseException:
                self.close()
                raise
        return self._device

    def run(self, task: Task) -> list[Row]:
        """One row for each variant. One that fails costs only itself: the rest run again."""
        rows: list[Row] = []
        while task.variants:
            running: list[str] = []
            try:
                return rows + self._attempt(task, running)
            except WorkerFailure as failure:
                self.close()
                if failure.status == "skipped":
                    return rows + [v.row.stopped(failure.message) for v in task.variants]
                spared = tuple(v for v in task.variants if running and v.row.impl not in running)
                ending = failure.status, failure.message, failure.traceback
                rows += [v.row.ended(*ending) for v in task.variants if v not in spared]
                task = dataclasses.replace(task, variants=spared)
        return rows

    def close(self) -> None:
        if self._process and self._watchdog and self._connection:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
            with contextlib.suppress(subprocess.TimeoutExpired):  # A hung driver call outlives it.
                self._process.wait(30)
            self._connection.close()
        self._process = self._connection = self._device = None

    def _attempt(self, task: Task, running: list[str]) -> list[Row]:
        if reason := self.stop.reason:
            raise WorkerFailure("skipped", reason)
        if self._tasks_done >= TASKS_PER_PROCESS:
            self.close()
        if self._traced and task.on_wall_clock:  # CUPTI may stay attached, and slow launches.
            self.close()
        if self.device().capability and not task.on_wall_clock:
            self._traced = True
        assert self._connection
        self._tasks_done += 1
        self._log_start = self.log.stat().st_size
        with contextlib.suppress(OSError):  # If it has died, the next read says how.
            self._connection.send(task)
        deadline = time.monotonic() + task.options.timeout
        while True:
            kind, payload = self._receive(deadline, task.options.timeout)
            if kind == "rows":
                return list(payload)
            running[:] = [payload]

    def _spawn(self) -> None:
        # A group of their own also keeps Ctrl-C from them, which is for the parent to handle.
        self._watchdog = subprocess.Popen(WATCHDOG, stdin=subprocess.PIPE, process_group=0)
        self._connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-m", "pallas_bench.worker.serve", str(theirs.fileno())]
        with theirs, open(self.log, "ab") as log:
            self._log_start, self._tasks_done, self._traced = log.tell(), 0, False
            self._process = subprocess.Popen(
                [*command, *self._launch.jax_flags],
                env=os.environ | self._launch.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=self._watchdog.pid,
            )
        if self._launch.cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._process.pid, self._launch.cores)

    def _receive(self, deadline: float, limit: float) -> tuple[str, Any]:
        assert self._connection and self._process
        while True:
            if reason := self.stop.reason:
                raise WorkerFailure("skipped", reason)
            if time.monotonic() >= deadline:
                raise WorkerFailure("timeout", f"no result in {limit:g} s", self._last_words())
            self._cap_log()
            died = self._process.poll() is not None
            if self._connection.poll(0.1):
                break
            if died:  # A child of its own holds the connection open.
                raise WorkerFailure("error", self._cause_of_death(), self._last_words())
        try:
            kind, payload = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerFailure("error", self._cause_of_death(), self._last_words()) from None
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
