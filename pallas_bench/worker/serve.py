"""The main program of a worker process: `python -m pallas_bench.worker.serve FD JAX_FLAGS...`."""

import contextlib
import dataclasses
import faulthandler
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import jax

from pallas_bench import compat, suites
from pallas_bench.case import Case
from pallas_bench.measure import device
from pallas_bench.results import Row
from pallas_bench.suites import user_cases
from pallas_bench.worker import compiling, measuring, profiling, verifying
from pallas_bench.worker.binding import Job
from pallas_bench.worker.tasks import Task
from pallas_kernels.tuning import TuningWarning

MAX_TRACE = 2**15
ONE_BY_ONE = {"verify": verifying.verify, "compile": compiling.compile_row}


def perform(
    task: Task,
    case: Case,
    announce: Callable[[str], None],
    tell: measuring.Tell = measuring.tell_nobody,
) -> list[Row]:
    jobs = [Job(task, case, variant, announce) for variant in task.variants]
    if task.action == "measure":
        measuring.measure(jobs, tell)
    elif task.action == "profile":
        profiling.profile(jobs, tell)
    else:
        for job in jobs:
            with job.running():
                ONE_BY_ONE[task.action](job)
    return [job.row for job in jobs]


def serve(connection: Connection) -> None:
    """Answers tasks until one raises; the process may be damaged then, so it is replaced."""
    task = None
    try:
        jax.config.parse_flags_with_absl()
        connection.send(("ready", device.probe()))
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
        place = task and task.source.file and user_cases.place_of(error, task.source.file)
        message = _one_line(error) + (f" ({place})" if place else "")
        connection.send(("raised", (message, trace[-MAX_TRACE:])))


def _answer(task: Task, connection: Connection) -> None:
    case = suites.load(task.source, task.options)[task.case]

    def tell(kind: str, payload: Any) -> None:
        if kind in ("rows", "wall_rows"):
            payload = [_with_tuning_warnings(row, caught) for row in payload]
        connection.send((kind, payload))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TuningWarning)
        rows = perform(task, case, lambda name: tell("begin", name), tell)
    for warning in caught:
        print(f"{warning.category.__name__}: {warning.message}", file=sys.stderr)
    tell("rows", rows)


def _with_tuning_warnings(row: Row, caught: list[warnings.WarningMessage]) -> Row:
    if row.kind != "pallas":
        return row
    tuning = {str(w.message) for w in caught if issubclass(w.category, TuningWarning)}
    return dataclasses.replace(row, warnings=[*row.warnings, *sorted(tuning)])


def _one_line(error: BaseException) -> str:
    """Errors from the interpreter arrive wrapped in tracebacks, with the cause at the end."""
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
