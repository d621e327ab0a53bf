"""What `--config` found: each case's combinations, ranked by time or else by prediction."""

import dataclasses
import textwrap
from collections.abc import Iterator

import pallas_kernels
from pallas_bench.results import Key, Row, Run, by_case, numbers


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The rows of one case's `--config` combinations. Unless `measured`, predictions rank them."""

    rows: list[Row]
    measured: bool

    def ms(self, row: Row) -> float | None:
        if row.status not in ("ok", "compiled"):
            return None
        if self.measured:
            return row.time_ms
        # The model knows nothing of spills, so its time would be far too good.
        return None if row.code_fault else (row.prediction or {}).get("time_ms")

    @property
    def winner(self) -> Row | None:
        return min(filter(self.ms, self.rows), key=lambda row: self.ms(row) or 0, default=None)


def sweeps(run: Run) -> Iterator[Sweep]:
    if not run.flags.get("config"):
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
    """Returns the winner of each `--config` sweep or tuning search, as Python to paste."""
    found = [
        (r, f"fastest, {numbers.duration(r.time_ms)}") for r in run.rows if r.trial == "winner"
    ]
    found = [(row, how) for row, how in found if not row.interpreted]
    for sweep in sweeps(run):
        if winner := sweep.winner:
            how = "fastest" if sweep.measured else "not measured; best by prediction"
            found.append((winner, f"{how}, {numbers.duration(sweep.ms(winner))}"))
    return "\n".join(f"# {r.case}\n# {how}\n{_assignment(r)}" for r, how in found)


def _assignment(row: Row) -> str:
    name = row.config_type
    fields = ", ".join(f"{key}={value!r}" for key, value in (row.config or {}).items())
    body = textwrap.fill(fields + ",", 96, initial_indent="    ", subsequent_indent="    ")
    return f"config = {'pk.' if name in pallas_kernels.__all__ else ''}{name}(\n{body}\n)"
