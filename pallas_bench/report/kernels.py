"""A run's Pallas kernels: each full-size row, together with its check and its baseline."""

import dataclasses
import statistics
from collections.abc import Iterable, Sequence

from pallas_bench.case import BASELINE
from pallas_bench.results import Row, by_case, failures, verdicts


@dataclasses.dataclass(frozen=True)
class Kernel:
    row: Row
    stand_in: Row | None
    rivals: Sequence[Row]  # The other full-size rows of its case.

    @property
    def _rows(self) -> list[Row]:
        return [self.row, self.stand_in] if self.stand_in else [self.row]

    @property
    def check(self) -> Row | None:
        """The row that ran and was judged."""
        # Under `--mode=inspect` a row stays "compiled", and has a `rel_error` if it was judged.
        return next((r for r in self._rows if r.status == "ok" or r.rel_error is not None), None)

    @property
    def error(self) -> float | None:
        """The largest relative error that the check of either row found."""
        errors = (row.rel_error for row in self._rows)
        return max((error for error in errors if error is not None), default=None)

    @property
    def failure(self) -> Row | None:
        return failures.of(self.row, self.stand_in)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for row in self._rows for text in row.warnings))

    @property
    def doubts(self) -> list[str]:
        return [text for row in self._rows for text in row.doubts]

    @property
    def right(self) -> bool:
        """Whether the kernel passed a check that could have failed, and can run at full size."""
        if self.row.status == "unsupported":
            return False
        return bool(self.check and not self.failure and not self.doubts)

    @property
    def why_unchecked(self) -> str:
        reasons = [*self.doubts, *(row.why_unchecked or row.message for row in self._rows)]
        return next(filter(None, reasons), "it was only compiled")

    @property
    def baseline(self) -> Row | None:
        return next((row for row in self.rivals if row.impl == BASELINE), None)

    @property
    def timed(self) -> bool:
        return verdicts.timed(self.row)

    @property
    def roofline_share(self) -> float | None:
        """The roofline's time over the measured time."""
        floor, ms = self.row.floor_ms, self.row.time_ms
        return floor / ms if floor and ms and self.timed else None


def among(rows: Iterable[Row]) -> list[Kernel]:
    """Returns every kernel, with peers. A stand-in without its full-size row counts as one."""
    rows = [row for row in rows if row.trial in (None, "winner")]
    pallas = [row for row in rows if row.kind == "pallas"]
    stand_ins = {row.full_size_key: row for row in pallas if row.stands_in_for}
    cases, arrived = by_case(rows), {row.key for row in rows}
    found = []
    for row in pallas:
        if not (row.stands_in_for and row.full_size_key in arrived):
            rivals = [other for other in cases[row.suite, row.case] if other is not row]
            found.append(Kernel(row, stand_ins.get(row.key), rivals))
    return found


def ours(rows: Iterable[Row]) -> list[Kernel]:
    return [kernel for kernel in among(rows) if kernel.row.ours]


def unchecked(rows: Iterable[Row]) -> list[Kernel]:
    """Returns the user's kernels that neither passed a check nor failed one. They fail the run."""
    required = [kernel for kernel in among(rows) if kernel.row.must_check]
    passed = {(k.row.suite, k.row.case, k.row.impl_name) for k in required if k.right}

    def excused(kernel: Kernel) -> bool:
        row = kernel.row
        if row.unfinished or (kernel.stand_in and kernel.stand_in.unfinished):
            return True  # `--resume` will check it.
        # A sweep may hold configs that do not fit, for which there is no kernel to check.
        refused = bool(row.overrides) and row.status == "unsupported"
        return refused and (row.suite, row.case, row.impl_name) in passed

    return [k for k in required if not (k.right or k.failure or excused(k))]


def geometric_mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value]
    return statistics.geometric_mean(present) if present else None
