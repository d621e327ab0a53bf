"""The main program of a worker process: `python -m pallas_bench.worker.serve FD JAX_FLAGS...`."""

import contextlib
import dataclasses
import faulthandler
import os
import signal
import sys
import traceback
import warnings
from multiprocessing.connection import Connection

import jax

from pallas_bench import compat, suites
from pallas_bench.case import Case
from pallas_bench.measure import device
from pallas_bench.results import Row
from pallas_bench.suites import user_cases
from pallas_bench.worker import compiling, measuring, messages, profiling, verifying
from pallas_bench.worker.binding import Job
from pallas_bench.worker.tasks import Task
from pallas_kernels.tuning import TuningWarning

MAX_TRACEBACK = 2**15


def perform(task: Task, case: Case, tell: messages.Tell = messages.tell_nobody) -> list[Row]:
    """Carries out a task on its full-size case, and returns its rows."""
    jobs = [Job(task, case, row, tell) for row in task.rows]
    if task.action == "measure":
        measuring.measure(jobs)
    elif task.action == "profile":
        profiling.profile(jobs)
    else:
        act = verifying.verify if task.action == "verify" else compiling.compile_row
        for job in jobs:
            with job.running():
                act(job)
    return [job.row for job in jobs]


def serve(connection: Connection) -> None:
    """Answers tasks until one raises. The process may then be damaged, so it ends."""
    task = None
    try:
        jax.config.parse_flags_with_absl()
        connection.send(messages.Ready(device.probe()))
        while True:
            try:
                task = connection.recv()
            except EOFError:  # The parent has gone.
                return
            _answer(task, connection)
    except BaseException as error:
        trace = traceback.format_exc()
        with contextlib.suppress(OSError):  # The log's disk may be full.
            print(trace, file=sys.stderr, flush=True)
        place = task and task.origin.file and user_cases.place_of(error, task.origin.file)
        message = one_line(error) + (f" ({place})" if place else "")
        connection.send(messages.Raised(message, trace[-MAX_TRACEBACK:]))


def _answer(task: Task, connection: Connection) -> None:
    case = suites.load(task.origin, task.options)[task.case]

    def tell(message: messages.Message) -> None:
        if isinstance(message, messages.TraceStarting | messages.Finished):
            rows = [_with_tuning_warnings(row, caught) for row in message.rows]
            message = dataclasses.replace(message, rows=rows)
        elif isinstance(message, messages.PredictionStarting | messages.PredictionEnded):
            message = dataclasses.replace(message, row=_with_tuning_warnings(message.row, caught))
        connection.send(message)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TuningWarning)
        rows = perform(task, case, tell)
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)
    tell(messages.Finished(rows))


def _with_tuning_warnings(row: Row, caught: list[warnings.WarningMessage]) -> Row:
    if row.kind != "pallas":
        return row
    tuning = {str(w.message) for w in caught if issubclass(w.category, TuningWarning)}
    return dataclasses.replace(row, warnings=[*row.warnings, *sorted(tuning)])


def one_line(error: BaseException) -> str:
    """Sums up an error. One from the interpreter holds a traceback, with its cause at the end."""
    if compat.is_race(error):
        return "the interpreter found a data race"
    text = str(error)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:  # As from a bare `assert`. The code that raised is all that there is to say.
        frame = traceback.extract_tb(error.__traceback__)[-1]
        file = frame.filename.rpartition("site-packages/")[2]
        return f"{type(error).__name__} with no message, at {file}:{frame.lineno}: {frame.line}"
    line = lines[-1] if "Traceback (most recent call last)" in text else lines[0]
    return f"{type(error).__name__}: {line}"[:400]


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    serve(Connection(int(sys.argv.pop(1))))
    os._exit(0)  # Interpreter threads may be stuck.
