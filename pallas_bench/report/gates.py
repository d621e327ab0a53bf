"""Verdicts as tables, for the console and for a job summary."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import rich.text

from pallas_bench.errors import Exit, UsageError
from pallas_bench.report import answer, summary, table
from pallas_bench.report.headline import Note
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Key, Row, Run, compiled, numbers
from pallas_bench.results.completeness import Shortfall
from pallas_bench.results.judgement import Judgement, Remark
from pallas_bench.results.speedup_gate import SpeedupGate
from pallas_bench.results.verdicts import (
    BETTER,
    FAILING,
    JUDGED,
    WORSE,
    Comparison,
    Verdict,
    why_untimed,
)

STYLES: dict[str, str] = dict.fromkeys((*WORSE, "missing", "failed"), "red")
STYLES |= dict.fromkeys(BETTER, "green")
# These differ between any two runs, or say only how a run was judged.
INCIDENTAL = ("date", "run", "finished", "gate", "gate_assumed", "code_hash", "working_directory")
INCIDENTAL_FLAGS = ("flags.logdir", "flags.baseline", "flags.threshold", "flags.force")
MAX_UNCHECKED = 20
INCOMPARABLE = (
    "An incomparable row fails the gate. Record the baseline again with this release, or accept "
    "this run"
)


@dataclasses.dataclass(frozen=True)
class Finding:
    """A gate's tables, the rows that it could not judge, and the line that sums it up."""

    details: Sequence[Table]
    unjudged: Sequence[tuple[Key, str]]  # With the reason.
    tally: str
    status: Exit
    failures: Sequence[Note] = ()
    changes: Sequence[Note] = ()  # Since the baseline.
    baseline: Run | None = None

    @property
    def conclusion(self) -> str:
        word = "FAILED" if self.status else "Incomplete" if self.unjudged else "Passed"
        return f"{word}, {self.tally}"

    @property
    def tables(self) -> list[Table]:
        return [one for one in (*self.details, self.unjudged_table) if one.groups]

    @property
    def unjudged_table(self) -> Table:
        lines = ((key, Line([key.impl], why, "yellow")) for key, why in self.unjudged)
        return Table("Not judged, or not in full", ["impl"], _by_case(lines))

    def console_lines(self) -> Iterator[rich.text.Text | str]:
        for one in self.tables:
            yield ""
            yield from table.as_text(one)
        yield from ("", rich.text.Text(self.conclusion, "bold"))


def markdown(finding: Finding) -> str:
    """Returns one gate's conclusion, the rows that fail it, and its tables."""
    failures = summary.bullets(answer.first_few(finding.failures))
    parts = [f"**{table.escape(finding.conclusion)}**", failures, tables_markdown([finding])]
    return "".join(f"{part}\n\n" for part in parts if part)


def tables_markdown(findings: Sequence[Finding]) -> str:
    """Returns the gates' tables. Those of the unjudged rows come first."""
    tables = [one.unjudged_table for one in findings] + [t for one in findings for t in one.details]
    return "\n\n".join(table.as_markdown(one) for one in tables if one.groups)


def status(findings: Sequence[Finding]) -> Exit:
    """Returns the exit status that the gates ask for. A failed row outranks a failed gate."""
    return min(filter(None, (one.status for one in findings)), default=Exit.OK)


def judgement(findings: Sequence[Finding], interrupted: bool = False) -> Judgement:
    """Returns what the gates found, in the form that is stored."""

    def stored(note: Note) -> Remark:
        suite, case, impl = note.key
        return Remark(suite=suite, case=case, impl=impl, text=note.text)

    found = Judgement(
        status=int(status(findings)),
        conclusions=[one.conclusion for one in findings],
        failures=[stored(note) for one in findings for note in one.failures],
        changes=[stored(note) for one in findings for note in one.changes],
    )
    if interrupted:  # The rows that it did not reach are missing, but have not failed.
        found["status"], found["failures"] = int(Exit.INTERRUPTED), []
        found["conclusions"].insert(0, "Interrupted")
    for baseline in filter(None, (one.baseline for one in findings)):
        found["baseline"] = baseline.name
        if commit := baseline.context.get("commit"):
            found["baseline_commit"] = str(commit)
    return found


def refusal(error: UsageError) -> Judgement:
    """Returns the judgement of a run that stopped with an error, as when it cannot be compared."""
    said = [f"FAILED: {error}"]
    return Judgement(status=int(Exit.USAGE), conclusions=said, failures=[], changes=[])


def _by_case(lines: Iterable[tuple[Key, Line]]) -> list[tuple[str, list[Line]]]:
    lines = list(lines)
    several = len({suite for (suite, _, _), _ in lines}) > 1
    groups: dict[str, list[Line]] = {}
    for (suite, case, _), line in lines:
        groups.setdefault(f"{suite}/{case}" if several else case, []).append(line)
    return list(groups.items())


def comparison_finding(comparison: Comparison, old: Run, new: Run) -> Finding:
    def against(threshold: float) -> str:
        return f"against {old.name}, with a threshold of {threshold * 100:g}%"

    verdicts, thresholds = comparison.verdicts, comparison.thresholds
    times = Table(
        f"Times {against(thresholds.measured)}",
        ["impl", "verdict", ">before", ">after", ">change", ">p"],
        _by_case((one.key, _line(one)) for one in verdicts if one.old_ms or one.new_ms),
        [
            "before, after: the median of the fastest rounds, which disturbances move least. "
            "p: corrected for the number of rows."
        ],
    )
    rows = {row.key: row for row in new.rows}
    predictions = Table(
        f"Predicted times {against(thresholds.predicted)}. These are not measurements",
        ["impl", "verdict", ">before", ">after", ">change", "now bound by"],
        _by_case(
            (one.key, _predicted_line(one, rows[one.key])) for one in verdicts if one.predicted_ms
        ),
    )
    # A row that was predicted has a line above, so it needs one here only if a count moved.
    counted = [
        one for one in verdicts if one.changes or (one.changes == [] and not one.predicted_ms)
    ]
    moved = Table(
        f"Counts {against(thresholds.measured)}. These are not times",
        ["impl", "verdict", "count", ">before", ">after", ">change"],
        _by_case((verdict.key, line) for verdict in counted for line in _count_lines(verdict)),
        ["Only counts that changed are listed."],
    ).without_empty_columns()

    gaps = [(verdict.key, verdict.gap) for verdict in comparison.gated if verdict.gap]
    details = [_differences(old, new), times, predictions, moved]
    moving = [one for one in comparison.gated if one.word not in ("same", "unjudged")]
    moving.sort(key=lambda one: (one.word not in FAILING, -abs(math.log(_ratio(one)))))
    failing = [one for one in moving if one.word in FAILING]
    if comparison.status and not failing:  # It failed because nothing could be judged.
        failing = [one for one in comparison.gated if one.gap]
    failures, changes = list(map(_note, failing)), list(map(_note, moving))
    tally = _tally(comparison, old, new)
    return Finding(details, gaps, tally, comparison.status, failures, changes, old)


def _ratio(verdict: Verdict) -> float:
    """Returns the new time over the old one, measured or predicted, or else 1."""
    before, after = verdict.judged_ms or (1, 1)
    return after / before


def _note(verdict: Verdict) -> Note:
    """Says in a phrase how a row differs from the baseline's."""
    facts = []
    if verdict.judged_ms and verdict.word not in ("more", "less"):
        before, after = verdict.judged_ms
        times = f"{numbers.duration(before)} to {numbers.duration(after)}"
        facts.append(f"{times} ({after / before - 1:+.0%})")
    for name, old, new in verdict.changes or ():
        if name not in verdict.only_shown:
            facts.append(f"{name} {old:,} to {new:,}")
    if verdict.word == "failed":
        return Note(verdict.key, verdict.gap)  # It starts with the row's status.
    return Note(verdict.key, f"{verdict.word}: {', '.join(facts) or verdict.gap}")


def _tally(comparison: Comparison, old: Run, new: Run) -> str:
    gated = comparison.gated
    words = collections.Counter(verdict.word for verdict in gated)
    tally = f"judged {sum(words[word] for word in JUDGED)} of {len(gated)} rows"
    by_code = [verdict for verdict in gated if verdict.changes is not None]
    if ways := collections.Counter(map(_judged_by, by_code)):
        tally += f" ({', '.join(f'{number} by {way}' for way, number in ways.items())})"
    if partly := sum(bool(verdict.gap) for verdict in gated if verdict.word in JUDGED):
        tally += f", {partly} not in full"
    tally += ": " + ", ".join(f"{n} {word}" for word, n in words.most_common()) if words else ""
    if shown := len(comparison.verdicts) - len(gated):
        whose = "CPU times" if new.context.get("platform") == "cpu" else "peers' times"
        tally += f". {shown} {whose} are shown, but not gated"
    if by_code and (compilers := compiled.compiler_changes(old, new)):
        tally += f". The compiler changed, which changes machine code too: {', '.join(compilers)}"
    return f"{tally}. {INCOMPARABLE}" if words["incomparable"] else tally


def _judged_by(verdict: Verdict) -> str:
    if verdict.predicted_ms:
        return "predicted time"
    return "unchanged machine code" if verdict.same_program else "counts"


def _predicted_line(verdict: Verdict, row: Row) -> Line:
    assert verdict.predicted_ms and row.prediction
    before, after = verdict.predicted_ms
    change = f"{after / before - 1:+.1%}" if before else ""
    cells = [verdict.key.impl, verdict.word, numbers.duration(before), numbers.duration(after)]
    return Line([*cells, change, row.prediction["limit"]], style=STYLES.get(verdict.word, ""))


def _count_lines(verdict: Verdict) -> Iterator[Line]:
    start, style = [verdict.key.impl, verdict.word], STYLES.get(verdict.word, "")
    if not verdict.changes:
        yield Line(start)
    for name, old, new in verdict.changes or ():
        cells = [*start, name, f"{old:,}", f"{new:,}", f"{new / old - 1:+,.1%}" if old else ""]
        if name in verdict.only_shown:
            yield Line(cells, "not judged", "dim")
        else:
            yield Line(cells, style=style)
        start = ["", ""]


def _line(verdict: Verdict) -> Line:
    cells = [
        verdict.key.impl,
        verdict.word,
        numbers.duration(verdict.old_ms),
        numbers.duration(verdict.new_ms),
        f"{verdict.ratio - 1:+.1%}" if verdict.ratio else "",
        "" if verdict.p_value is None else f"{verdict.p_value:.1g}",
    ]
    if not verdict.gated:
        return Line([cells[0], "not gated", *cells[2:]], style="dim")
    return Line(cells, verdict.remark, STYLES.get(verdict.word, ""))


def _differences(old: Run, new: Run) -> Table:
    before, after = (summary.flat_context(run.context) for run in (old, new))
    lines = [
        Line([key], f"{before.get(key, 'unset')[:200]} -> {after.get(key, 'unset')[:200]}")
        for key in {**before, **after}
        if before.get(key) != after.get(key) and key not in (*INCIDENTAL, *INCIDENTAL_FLAGS)
    ]
    groups = [("context", lines)] if lines else []
    return Table("What differs between the two runs", ["key", ""], groups)


def shortfall_finding(shortfall: Shortfall) -> Finding:
    unchecked = [(row.key, why_untimed(row)) for row in shortfall.rows[:MAX_UNCHECKED]]
    failures = [Note(key, f"not checked: {why}") for key, why in unchecked]
    return Finding([], unchecked, shortfall.reason, Exit.ROW_FAILED, failures)


def speedup_finding(gate: SpeedupGate) -> Finding:
    slow = [(r.key, Line([r.impl, numbers.ratio(r.speedup)], style="red")) for r in gate.too_slow]
    below = Table(f"Below --min_speedup={gate.least:g}", ["impl", ">speedup"], _by_case(slow))
    judged, unjudged = len(gate.judged), [(row.key, why) for row, why in gate.unjudged]
    tally = f"judged {judged} of {judged + len(unjudged)} rows: {len(slow)} below {gate.least:g}x"
    failures = [
        Note(row.key, f"below --min_speedup={gate.least:g}: {numbers.ratio(row.speedup)} over XLA")
        for row in gate.too_slow
    ]
    if gate.status and not failures:
        failures = [Note(key, f"no speedup to judge: {why}") for key, why in unjudged]
    return Finding([below], unjudged, tally, gate.status, failures)
