"""Flags → cases → rows → reports."""

import dataclasses
import pathlib
from collections.abc import Sequence

from pallas_bench.errors import Exit
from pallas_bench.execute import session
from pallas_bench.execute.selection import Selected
from pallas_bench.options import Options
from pallas_bench.report.progress import Progress
from pallas_bench.report.publish import publish
from pallas_bench.results.store import Run
from pallas_bench.tune import search


@dataclasses.dataclass(frozen=True)
class Outcome:
    run: Run
    folder: pathlib.Path
    status: Exit


def execute(selected: Sequence[Selected], options: Options) -> Outcome:
    if options.mode == "tune":
        search.check_tunable(selected)
    with Progress() as progress, session.open_session(selected, options, progress) as opened:
        if options.mode == "tune":
            search.tune(opened, selected)
        else:
            opened.carry_out(opened.planner.agenda(selected))
        interrupted = opened.stop.interrupted.is_set()
    run, folder = opened.recorder.run, opened.recorder.folder
    publish(run, folder)
    return Outcome(run, folder, Exit.INTERRUPTED if interrupted else _status(run))


def _status(run: Run) -> Exit:
    # A tuning candidate that fails costs only itself, unless its result was wrong.
    failed = any(row.failed and (not row.trial or row.status == "wrong") for row in run.rows)
    return Exit.ROW_FAILED if failed else Exit.OK
