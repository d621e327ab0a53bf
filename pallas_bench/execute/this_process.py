"""A pool that runs its tasks in the caller's process, on the caller's own arrays."""

import dataclasses
import traceback
from collections.abc import Iterator, Sequence

from pallas_bench.case import Case
from pallas_bench.results import Row
from pallas_bench.worker import messages, serve
from pallas_bench.worker.tasks import Task


@dataclasses.dataclass(frozen=True)
class ThisProcess:
    case: Case

    def map(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, list[Row]]]:
        for task in tasks:
            yield task, self._run(task)

    def _run(self, task: Task) -> list[Row]:
        """Returns the task's rows. It raises any error but that of one config in a sweep."""
        told: list[messages.Message] = []
        try:
            return serve.perform(task, self.case, told.append)
        except Exception as error:
            begun = [message.impl for message in told if isinstance(message, messages.PhaseStarted)]
            row = next((row for row in task.rows if [row.impl] == begun[-1:]), None)
            if not (row and row.overrides):
                raise
            failed = row.ended("error", serve.one_line(error), traceback.format_exc())
        others = tuple(other for other in task.rows if other is not row)
        return [failed, *(self._run(dataclasses.replace(task, rows=others)) if others else ())]

    def restart(self) -> None:
        """Does nothing, since there is no worker process to replace."""

    close = restart
