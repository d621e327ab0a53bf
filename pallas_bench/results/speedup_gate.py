"""`--min_speedup`: a gate that needs no history."""

import dataclasses
from collections.abc import Sequence

from pallas_bench.case import BASELINE
from pallas_bench.errors import Exit
from pallas_bench.results.rows import Row, by_case
from pallas_bench.results.store import Run
from pallas_bench.results.verdicts import timed, why_untimed


@dataclasses.dataclass(frozen=True)
class SpeedupGate:
    least: float
    judged: Sequence[Row]
    unjudged: Sequence[tuple[Row, str]]  # With the reason.

    @property
    def too_slow(self) -> list[Row]:
        return [row for row in self.judged if (row.speedup or 0) < self.least]

    @property
    def status(self) -> Exit:
        # Only a row that is not a kernel may be skipped, as when PyTorch is not installed.
        unproved = any(
            row.kind == "pallas" or row.status != "skipped" or row.unfinished
            for row, _ in self.unjudged
        )
        return Exit.GATE_FAILED if self.too_slow or unproved or not self.judged else Exit.OK


def judge(run: Run, least: float) -> SpeedupGate:
    """Judges each case's own kernels. In a case with none, it judges all but the baseline."""
    covered: list[Row] = []
    kernels = {(row.suite, row.case) for row in run.rows if row.kind == "pallas"}
    for rows in by_case(run.rows).values():
        if (rows[0].suite, rows[0].stands_in_for) not in kernels:  # A kernel counts at full size.
            others = [row for row in rows if row.impl != BASELINE or row.left_out]
            covered += [row for row in others if row.ours] or others
    unjudged = [
        (row, f"its case has no timed {BASELINE} row" if timed(row) else why_untimed(row))
        for row in covered
        if not (timed(row) and row.speedup)
    ]
    return SpeedupGate(least, [row for row in covered if timed(row) and row.speedup], unjudged)
