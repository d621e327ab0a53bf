"""Which saved run a gate compares with.

`LOGDIR/latest` points at the newest run, whatever became of it. If that were the baseline, a gate
that failed would pass when run again. So as a baseline it means the newest run fit to be one.
"""

import dataclasses
import os
import pathlib
from collections.abc import Iterator

from pallas_bench import suites
from pallas_bench.errors import UsageError
from pallas_bench.execute import selection
from pallas_bench.report import kernels
from pallas_bench.results import Row, Run, store, verdicts
from pallas_bench.results.plain import strict_json
from pallas_bench.results.verdicts import Standing


@dataclasses.dataclass(frozen=True)
class Baseline:
    """A path that the user gave, and the run that was there before this one began."""

    path: str
    named: Run
    earlier: list[pathlib.Path] | None  # If the path is `latest`, its logdir's runs, newest first.

    @classmethod
    def at(cls, path: str, resumed: str | None = None) -> "Baseline":
        earlier = store.runs_up_to_latest(path)
        if earlier:
            earlier = [folder for folder in earlier if str(folder) != resumed]
        return cls(path, store.load(path), earlier)

    def for_run(self, new: Run, force: bool) -> Run:
        """Returns the run to compare with. `new` needs only its context and its blank rows."""
        if self.earlier is not None:
            return self._newest_that_serves(new, force)
        if not force:
            _check_fits(self.named, new)
        return self.named

    def _newest_that_serves(self, new: Run, force: bool) -> Run:
        """Searches the history from the newest run back.

        A run that had no gate is passed over if the last gate before it failed, since it most
        likely has the same regression.
        """
        ungated = None  # The newest run with no gate that could serve, unless a failure is older.
        reasons = []
        for run in self._history(new):
            standing = verdicts.standing(run)
            if standing == Standing.FAILED:
                ungated = None
                reasons.append(f"{run.name} failed its gate")
            elif objection := _objection(run, new, force):
                reasons.append(f"{run.name}: {objection}")
            elif standing is None:
                ungated = ungated or run
            elif standing == Standing.UNDECIDED:
                reasons.append(f"the gate of {run.name} was inconclusive")
            elif ungated or standing != Standing.PASSED:
                return ungated or run
        if ungated:
            return ungated
        why = reasons[0] if reasons else "none there recorded these suites"
        raise UsageError(
            f"{self.path} leads to no run that can be the baseline ({why}). To start again, run "
            f"these cases with no gate, and then `python -m pallas_bench.accept {self.path}`"
        )

    def _history(self, new: Run) -> Iterator[Run]:
        """Yields the other runs that share a suite with `new`, newest first."""
        chosen = selection.suite_names(new)
        for folder in self.earlier or ():
            if os.path.exists(folder / store.RESULTS):  # It is absent if a run was killed at once.
                run = store.load(folder)
                others = selection.suite_names(run)
                # A notebook's cases are chosen by no flag, so its runs name no suite.
                related = chosen & others or not (chosen and others)
                if related and not run.is_same_run(new):
                    yield run


def failed_rows(run: Run) -> list[Row]:
    """Returns the rows that failed, and the user's kernels that were never checked."""
    unchecked = [kernel.row for kernel in kernels.unchecked(run.rows)]
    return [*(row for row in run.rows if row.failed), *unchecked]


def _check_fits(old: Run, new: Run) -> None:
    verdicts.check_comparable(old, new)
    selected, in_both = selection.selected_by(old, old), set(old.by_suite())
    for row in _absent(old, new):
        if row.suite in in_both and not selected(row):
            raise UsageError(
                f"the baseline's --benchmark_filter or --impls left out {row.case} ({row.impl}); "
                "--force compares them anyway"
            )


def _objection(old: Run, new: Run, force: bool) -> str | None:
    """Returns why a run from the history cannot be the baseline of `new`, if it cannot."""
    if old.context.get("mode") != new.context.get("mode"):
        return f"it had --mode={old.context.get('mode')}"
    if force:
        return None
    try:
        verdicts.check_comparable(old, new)
    except UsageError as error:
        return str(error)
    wanted = {row.key for row in new.rows}
    if failed := [row for row in failed_rows(old) if row.key in wanted]:
        return f"{failed[0].case} ({failed[0].impl}) failed in it"
    # If the same flags did not give a row then, it has been added since, which is no objection.
    selected = selection.selected_by(old, old)
    same_flags = all(
        old.flags.get(name) == strict_json(new.flags.get(name))
        for name in ("config", *suites.FLAGS)
    )
    if left_out := [row for row in _absent(old, new) if not (same_flags and selected(row))]:
        return f"its flags left out {left_out[0].case} ({left_out[0].impl})"
    return None


def _absent(old: Run, new: Run) -> list[Row]:
    keys = {row.key for row in old.rows}
    return [row for row in new.rows if row.key not in keys]
