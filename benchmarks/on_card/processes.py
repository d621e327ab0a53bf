"""Runs one command of a job from this checkout, until it ends or is overdue."""

import os
import pathlib
import shlex
import time
from collections.abc import Callable, Mapping, Sequence

from pallas_bench.execute.supervisor import SupervisedProcess

ROOT = pathlib.Path(__file__).resolve().parents[2]
GRACE_SECONDS = 3  # A child that is asked to end has this long to save its results.
WAIT_SECONDS = 2  # Time on the card is too short to wait longer for a killed child.


def run(
    command: Sequence[str],
    log: pathlib.Path,
    variables: Mapping[str, str],
    overdue: Callable[[], bool],
) -> int | None:
    """Returns the exit status, or None if the child was stopped because it was `overdue`."""
    folders = [str(ROOT / name) for name in ("", "kernels", "models", "benchmarks")]
    path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **variables}
    with open(log, "a", encoding="utf-8") as file:
        print(f"$ {shlex.join(command)}", file=file)
    child = SupervisedProcess(command, log, variables, cwd=ROOT)
    try:
        while (status := child.poll()) is None and not overdue():
            time.sleep(0.05)
        return status
    finally:
        child.stop(grace_seconds=GRACE_SECONDS, wait_seconds=WAIT_SECONDS)


def why_it_ended(status: int | None, log: pathlib.Path) -> str:
    """Says in a few words why a child left no result, quoting its last error if it logged one."""
    if status is None:
        return "stopped before it finished"
    if status < 0:
        return f"died of signal {-status}"
    lines = [line.strip() for line in log.read_text("utf-8", "replace").splitlines()]
    lines = [line for line in lines if line]
    errors = [line for line in lines if "error" in line.lower() and not line.startswith("$ ")]
    return f"exit status {status}: {(errors or lines)[-1]}"
