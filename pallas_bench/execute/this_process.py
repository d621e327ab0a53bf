"""A pool that runs its tasks in the caller's process, on the caller's own arrays."""

import dataclasses
from collections.abc import Iterator, Sequence

from pallas_bench.case import Case
from pallas_bench.results import Row
from pallas_bench.worker import serve
from pallas_bench.worker.tasks import Task


@dataclasses.dataclass(frozen=True)
class ThisProcess:
    case: Case

    def map(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, list[Row]]]:
        for task in tasks:
            yield task, serve.perform(task, self.case)

    def restart(self) -> None:
        """Does nothing, since there is no worker process to replace."""

    close = restart
