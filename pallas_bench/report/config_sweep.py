"""What a sweep of configs found: each case's configs, ranked by time or else by prediction."""

import dataclasses
import functools
import textwrap
from collections.abc import Iterator, Sequence

import pallas_kernels
from pallas_bench.results import Key, Row, Run, by_case, numbers, outlook, ranking
from pallas_bench.results.plain import without_controls

MAX_NAMED = 6


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The rows of one case's configs. Unless they were `measured`, predictions rank them."""

    rows: list[Row]
    measured: bool

    @functools.cached_property
    def ranked(self) -> list[Row]:
        """The rows that have a time to be ranked by, the fastest first."""
        if not self.measured:
            return ranking.by_prediction(self.rows)
        timed = [row for row in self.rows if row.status == "ok" and row.time_ms]
        return sorted(timed, key=lambda row: row.time_ms or 0)

    def ms(self, row: Row) -> float | None:
        if not any(row is other for other in self.ranked):
            return None
        return row.time_ms if self.measured else ranking.predicted_ms(row)

    @property
    def winner(self) -> Row | None:
        return next(iter(self.ranked), None)


def sweeps(run: Run) -> Iterator[Sweep]:
    """Yields a sweep for each case that was run under `--config`, or by `bench(configs=)`."""
    if run.context.get("mode") in ("verify", "tune"):
        return
    wrong = {row.full_size_key: row for row in run.rows if row.stands_in_for and row.failed}
    swept = [r for r in run.rows if r.kind == "pallas" and r.overrides and not r.stands_in_for]
    for rows in by_case(_with_failure(row, wrong) for row in swept).values():
        yield Sweep(rows, measured=any(row.time_ms and not row.interpreted for row in rows))


def _with_failure(row: Row, wrong: dict[Key, Row]) -> Row:
    """Gives a row the failure of its stand-in, if there is one, so that it cannot win."""
    failure = wrong.get(row.key)
    return row.ended(failure.status, failure.message or "") if failure else row


def winners_as_python(run: Run) -> str:
    """Returns the best config of each sweep or tuning search, as Python to paste."""
    # An earlier release's run may have a winner that was timed in the emulator.
    found = [_measured(row) for row in run.rows if row.trial == "winner" and not row.interpreted]
    for best in (row for row in run.rows if row.trial == "predicted_best"):
        search = best.suite, best.case, best.impl_name
        tried = [row for row in run.rows if row.trial == "candidate"]
        tried = [row for row in tried if (row.suite, row.case, row.impl_name) == search]
        found.append(_predicted(ranking.by_prediction(tried) or [best]))
    for sweep in sweeps(run):
        if sweep.winner:
            found.append(_measured(sweep.winner) if sweep.measured else _predicted(sweep.ranked))
    return "\n".join(found)


def _measured(row: Row) -> str:
    return _with_comments(row, [f"fastest, {numbers.duration(row.time_ms)}"])


def _predicted(ranked: Sequence[Row]) -> str:
    best = ranked[0]
    estimate = outlook.time_ms(best.prediction)
    assert estimate
    ms, low, high = map(numbers.duration, estimate)
    comments = [f"not measured; best by prediction, {ms} ({low} to {high})"]
    if close := ranking.too_close(ranked):
        comments.append("too close to call between this and:")
        comments += [f"  {_label(row)}" for row in close[:MAX_NAMED]]
        comments += [f"  and {len(close) - MAX_NAMED} more"] if len(close) > MAX_NAMED else []
    if best.why_unchecked and not best.checked_on:
        comments.append(f"not checked at this size: {best.why_unchecked}")
    return _with_comments(best, comments)


def _label(row: Row) -> str:
    return f"{row.config_label or row.impl}, {numbers.duration(ranking.predicted_ms(row))}"


def _with_comments(row: Row, comments: Sequence[str]) -> str:
    lines = "\n".join(map(without_controls, [row.case, *comments])).splitlines()
    return "\n".join([*(f"# {line}" for line in lines), _assignment(row)])


def _assignment(row: Row) -> str:
    name = row.config_type
    fields = ", ".join(f"{key}={value!r}" for key, value in (row.config or {}).items())
    body = textwrap.fill(fields + ",", 96, initial_indent="    ", subsequent_indent="    ")
    return f"config = {'pk.' if name in pallas_kernels.__all__ else ''}{name}(\n{body}\n)"
