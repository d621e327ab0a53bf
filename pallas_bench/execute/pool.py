"""Workers that share out tasks."""

import concurrent.futures
import pathlib
import queue
from collections.abc import Iterator, Sequence

from pallas_bench.execute.tasks import Task
from pallas_bench.execute.worker import Stop, Worker
from pallas_bench.results.rows import Row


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
            worker.join_run(log, stop)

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
