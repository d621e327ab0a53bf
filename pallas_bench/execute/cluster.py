"""Runs device tasks on a Dask cluster. A task is a whole case, so it stays on one card."""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import os
import pathlib
import queue
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pallas_bench.errors import UsageError
from pallas_bench.execute import environment
from pallas_bench.execute.worker import Stop, Worker, WorkerFailure
from pallas_bench.measure import cuda
from pallas_bench.measure.device import Device
from pallas_bench.options import Options
from pallas_bench.results import Row
from pallas_bench.worker.tasks import Task
from pallas_kernels import files

if TYPE_CHECKING:
    import distributed

CONNECT_SECONDS = 10
WAIT_FOR_WORKERS_SECONDS = 120


class ClusterPool:
    """A `Pool` whose workers are on a cluster. If one dies, Dask gives its task to another."""

    def __init__(self, options: Options) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError('--scheduler needs the extra: pip install ".[cluster]"') from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        self._options, self._run = options, os.urandom(8).hex()
        self._log: pathlib.Path | None = None
        self._stop = Stop()
        try:
            self._client = distributed.Client(
                options.scheduler, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach --scheduler={options.scheduler}: {error}") from None
        try:
            self.device = self._shared_device()
        except BaseException:
            self.close()
            raise

    def _shared_device(self) -> Device:
        """Returns the workers' device. It refuses a mixed cluster, whose times would differ."""
        try:
            self._client.wait_for_workers(1, timeout=WAIT_FOR_WORKERS_SECONDS)
            probe = functools.partial(self._client.submit, _probe, self._run, self._options)
            probes = [
                probe(workers=[address], pure=False, allow_other_workers=True)
                for address in self._client.nthreads()
            ]
            devices = self._client.gather(probes)
        except Exception as error:
            raise UsageError(f"the cluster's workers could not start: {error}") from None
        if len(kinds := {device.kind for device in devices}) > 1:
            raise UsageError(f"the cluster's workers have different devices: {sorted(kinds)}")
        if len(versions := {str(device.ptxas) for device in devices}) > 1:
            raise UsageError(f"the cluster's workers have different ptxas: {sorted(versions)}")
        if self._options.device == "gpu" and devices[0].platform != "gpu":
            raise UsageError("--device=gpu, but JAX found no GPU on the cluster's workers")
        return devices[0]

    def join_run(self, log: pathlib.Path, stop: Stop) -> None:
        self._log, self._stop = log, stop

    def map(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, list[Row]]]:
        finished: queue.SimpleQueue[distributed.Future] = queue.SimpleQueue()
        waiting = {}
        for task in tasks:
            future = self._client.submit(_perform, self._run, task, self.device, pure=False)
            waiting[future] = task
            future.add_done_callback(finished.put)
        last_seen = time.monotonic()
        while waiting and not (reason := self._stop.reason):
            try:
                future = finished.get(timeout=0.5)
            except queue.Empty:
                last_seen = time.monotonic() if self._has_workers() else last_seen
                if time.monotonic() - last_seen > WAIT_FOR_WORKERS_SECONDS:
                    break
            else:
                yield self._collect(future, waiting.pop(future))
        for future, task in waiting.items():
            with contextlib.suppress(Exception):
                future.cancel()
            stopped = reason and [row.stopped(reason) for row in task.rows]
            yield task, stopped or _failed(task, "the cluster has no workers")

    def restart(self) -> None:
        """Ends this run's processes on every worker. New ones start when they are needed."""
        with contextlib.suppress(Exception):  # The cluster may be gone, and they with it.
            self._client.run(_close, self._run, on_error="ignore")

    def close(self) -> None:
        self.restart()
        with contextlib.suppress(Exception):
            self._client.close()

    def _has_workers(self) -> bool:
        with contextlib.suppress(Exception):
            return self._client.status == "running" and bool(self._client.nthreads())
        return False

    def _collect(self, future: "distributed.Future", task: Task) -> tuple[Task, list[Row]]:
        try:
            rows, log = future.result()
        except (Exception, concurrent.futures.CancelledError) as error:
            return task, _failed(task, f"the cluster lost this case: {error!r}"[:400])
        if self._log:
            with contextlib.suppress(OSError), open(self._log, "ab") as file:
                file.write(log)
        return task, rows


def _failed(task: Task, message: str) -> list[Row]:
    return [row.ended("error", message) for row in task.rows]


# The rest runs on the cluster's workers.


# For each run and card: its worker, and a lock that is held while that worker is busy.
_card_workers: dict[tuple[str, str | None], tuple[Worker, threading.Lock]] = {}


@contextlib.contextmanager
def _worker_on_a_free_card(run: str, options: Options) -> Iterator[Worker]:
    """Waits for a card that no other task on this host is using, and yields its worker."""
    uuids = () if options.device == "cpu" else cuda.uuids()
    # Under Slurm every job calls its own card 0, so a lock takes the card's UUID.
    cards: dict[str, str | None] = {
        uuid: environment.card_name(index)
        for index, uuid in enumerate(uuids)
        if environment.allows_card(options, index)
    }
    for uuid, card in itertools.cycle((cards or {"cpu": None}).items()):
        path = pathlib.Path(tempfile.gettempdir(), f"pallas_bench-{os.getuid()}-{uuid}.lock")
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(files.lock(path, wait=False))
            except BlockingIOError:
                time.sleep(0.05)
                continue
            if (run, card) not in _card_workers:
                handle, log = tempfile.mkstemp(prefix="pallas_bench-", suffix=".log")
                os.close(handle)
                launch = environment.device_worker(options, options.device == "cpu", card)
                _card_workers[run, card] = (
                    Worker(launch, pathlib.Path(log), Stop()),
                    threading.Lock(),
                )
            worker, busy = _card_workers[run, card]
            with busy:
                yield worker
            return


def _probe(run: str, options: Options) -> Device:
    with _worker_on_a_free_card(run, options) as worker:
        try:
            return worker.device()
        except WorkerFailure as failure:
            raise RuntimeError(failure.message) from None


def _perform(run: str, task: Task, expected: Device) -> tuple[list[Row], bytes]:
    with _worker_on_a_free_card(run, task.options) as worker:
        worker.expected = expected  # This host may have joined after the run began.
        start = worker.log.stat().st_size
        rows = worker.run(task)
        with open(worker.log, "rb") as log:
            log.seek(start)
            return rows, log.read()


def _close(run: str) -> None:
    for key in [key for key in _card_workers if key[0] == run]:
        worker, busy = _card_workers.pop(key)
        worker.stop.interrupted.set()
        with busy:
            worker.close()
            worker.log.unlink(missing_ok=True)
