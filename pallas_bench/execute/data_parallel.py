"""The pool for a machine with several devices, where a data-parallel case needs them all."""

import pathlib
from collections.abc import Iterator, Sequence

from pallas_bench.execute.worker import Pool, Stop, Worker
from pallas_bench.results import Row
from pallas_bench.worker.tasks import Task


class SharedPool(Pool):
    """Runs data-parallel tasks last and alone, in the worker that sees every device.

    Their rows gain `scaling`: their rate per device, as a share of the rate on one device.
    """

    def __init__(self, workers: Sequence[Worker], all_devices: Worker) -> None:
        super().__init__(workers)
        self._all_devices = all_devices
        self._times: dict[tuple[str, str, str | None], float] = {}

    def map(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, list[Row]]]:
        for task, rows in super().map([task for task in tasks if not task.data_parallel]):
            self._times |= {(task.case, r.impl, r.shape): ms for r in rows if (ms := _time(r))}
            yield task, rows
        for task in (task for task in tasks if task.data_parallel):
            self.restart()  # Idle workers hold their cards' memory.
            for row in (rows := self._all_devices.run(task)):
                alone = self._times.get((task.data_parallel, row.impl, row.shape))
                if alone and (ms := _time(row)):
                    row.extra["scaling"] = alone / ms
            self._all_devices.close()
            yield task, rows

    def join_run(self, log: pathlib.Path, stop: Stop) -> None:
        super().join_run(log, stop)
        self._all_devices.log, self._all_devices.stop = log, stop

    def restart(self) -> None:
        super().restart()
        self._all_devices.close()


def _time(row: Row) -> float | None:
    return row.time_ms if row.status == "ok" else None
