"""Whether a run with no failed row checked enough to exit 0."""

from collections.abc import Sequence
from typing import NamedTuple

from pallas_bench.results.rows import Row
from pallas_bench.results.store import Run


class Shortfall(NamedTuple):
    reason: str
    rows: Sequence[Row]


def shortfall(run: Run) -> Shortfall | None:
    """Returns what a run failed to check, or None if it checked enough.

    A budget may cut a suite's timings short, but not the checks that the run was asked for.
    """
    if any(row.failed and not row.trial for row in run.rows):
        return None  # The failed row already decides the exit status.
    # A baseline is compiled only to be read and predicted.
    if not any(r.status == "ok" or (r.status, r.kind) == ("compiled", "pallas") for r in run.rows):
        return Shortfall("no row was run, so nothing was checked", run.rows)
    mode = run.context.get("mode")
    kernels = [row for row in run.rows if row.ours]
    cut_short = [row for row in kernels if row.unfinished]
    if mode == "bench":
        # A kernel that ran was checked, although its machine code may not have been read yet.
        cut_short = [row for row in cut_short if row.status != "ok"]
        if any(row.status == "ok" for row in kernels):
            cut_short = [row for row in cut_short if row.must_check]
    if cut_short and mode != "tune":
        return Shortfall("the budget ran out with kernels unchecked; --resume goes on", cut_short)
    # Whether a user's own kernel may stay unchecked is for its `Impl` to say.
    of_suites = [row for row in kernels if row.suite in run.flags.get("suite", ())]
    if of_suites and not any(row.status in ("ok", "compiled") for row in kernels):
        return Shortfall("no Pallas kernel was run or compiled", kernels)
    return None
