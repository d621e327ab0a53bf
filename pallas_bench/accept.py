"""`python -m pallas_bench.accept RUN`: accepts a change that failed a gate but is meant."""

from collections.abc import Sequence

from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError, cause_of
from pallas_bench.execute import baselines
from pallas_bench.report import summary
from pallas_bench.results import store
from pallas_bench.results.verdicts import Standing

__all__: list[str] = []

USAGE = """
Accepts a run's times, predictions and counts, so that --baseline=LOGDIR/latest compares with them.

Usage: python -m pallas_bench.accept RUN

RUN is a run folder, such as runs/latest.
"""


def main(arguments: Sequence[str]) -> int:
    paths = command_line.parse(command_line.define({}), arguments, USAGE)
    if len(paths) != 1:
        raise UsageError(f"name one run, such as runs/latest, not {len(paths)}")
    folder = store.folder_of(paths[0])
    with store.in_use(folder):
        run = store.load(folder)
        if run.unfinished:
            raise UsageError(f"{folder} is an unfinished run, which --resume can finish")
        if failed := baselines.failed_rows(run):
            raise UsageError(
                f"{failed[0].case} ({failed[0].impl}) failed in {folder}; only a change in times "
                "or counts can be accepted"
            )
        recorder = store.Recorder(folder, run.context | {"gate": Standing.ACCEPTED}, run.rows)
    if recorder.failure:
        raise UsageError(f"could not write {store.RESULTS} ({cause_of(recorder.failure)})")
    summary.print_lines([f"Accepted {folder}"])
    return Exit.OK


if __name__ == "__main__":
    command_line.run(main)
