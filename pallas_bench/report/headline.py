"""Whether a run passed, and which rows failed it. Every report starts from this."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pallas_bench.errors import Exit
from pallas_bench.report import kernels
from pallas_bench.results import Key, Row, Run, failures, numbers, verdicts
from pallas_bench.results.judgement import Judgement, Remark
from pallas_bench.results.verdicts import Standing

type Word = Literal["PASSED", "FAILED", "UNFINISHED", "UNKNOWN"]


class Note(NamedTuple):
    """A row, and what is wrong with it or what changed in it."""

    key: Key
    text: str

    @property
    def row(self) -> str:
        return f"{self.key.impl} on {self.key.case}"

    def __str__(self) -> str:
        return f"{self.row}: {self.text}"


@dataclasses.dataclass(frozen=True)
class Headline:
    word: Word
    row_failures: Sequence[Note]  # Wrong, crashed or unchecked, whatever the gates say.
    gate_failures: Sequence[Note]  # Right, but slower or missing, for example.
    changes: Sequence[Note]
    conclusions: Sequence[str]
    baseline: str | None  # As in "commit 1a2b3c4".

    @property
    def failures(self) -> list[Note]:
        return [*self.row_failures, *self.gate_failures]


def of(run: Run) -> Headline:
    judgement: Judgement | None = run.context.get("judgement")
    rows, standing = failed_rows(run), verdicts.standing(run)
    word: Word = "UNFINISHED" if run.unfinished else "PASSED"
    if judgement:
        if rows or judgement["status"] not in (Exit.OK, Exit.INTERRUPTED):
            word = "FAILED"
        elif judgement["status"] == Exit.INTERRUPTED:
            word = "UNFINISHED"
        named = {note.key for note in rows}
        gates = [note for note in _notes(judgement["failures"]) if note.key not in named]
        commit = judgement.get("baseline_commit")
        baseline = f"commit {commit[:7]}" if commit else judgement.get("baseline")
        changes = _notes(judgement["changes"])
        return Headline(word, rows, gates, changes, judgement["conclusions"], baseline)
    # A killed run has no judgement. An earlier release stored at most whether its gates passed.
    if rows or (standing == Standing.FAILED and not run.context.get("gate_assumed")):
        word = "FAILED"
    elif word == "PASSED" and standing not in (None, Standing.PASSED, Standing.IMPROVED):
        word = "UNKNOWN"
    said = ["The findings of its gates were not stored"] if standing else []
    return Headline(word, rows, [], [], said, None)


def _notes(remarks: Sequence[Remark]) -> list[Note]:
    return [Note(Key(one["suite"], one["case"], one["impl"]), one["text"]) for one in remarks]


def failed_rows(run: Run) -> list[Note]:
    """Returns the rows that fail a run with or without a gate. A kernel is named once."""
    failed = filter(_fails_run, failures.among(run.rows))
    notes = [Note(row.full_size_key, f"{row.status}: {row.message}") for row in failed]
    for kernel in kernels.unchecked(run.rows):
        notes.append(Note(kernel.row.full_size_key, f"not checked: {kernel.why_unchecked}"))
    if run.context.get("mode") == "inspect":
        slow = (row for row in run.rows if row.code_fault and not row.peer)
        notes += [Note(row.full_size_key, f"slow code: {row.code_fault}") for row in slow]
    return list(dict.fromkeys(notes))


def _fails_run(row: Row) -> bool:
    """A tuning candidate that fails does not fail the run, unless its result was wrong."""
    return not row.trial or row.status == "wrong"


def commit(run: Run) -> str:
    if not (sha := run.context.get("commit")):
        return "no commit"
    return f"commit {str(sha)[:7]}" + (" with edits" if run.context.get("dirty") else "")


def date(run: Run) -> str:
    """Returns when the run began, to the minute, in UTC."""
    return str(run.context.get("date") or "no date")[:16].replace("T", " ")


def count_rows(headline: Headline) -> str:
    """Says how many rows failed."""
    return numbers.counted(len({note.key for note in headline.failures}), "row")
