"""Verdicts as tables, for the console and for a job summary."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import rich.text

from pallas_bench.errors import Exit
from pallas_bench.report import summary, table
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Key, Run, counts, numbers
from pallas_bench.results.completeness import Shortfall
from pallas_bench.results.speedup_gate import SpeedupGate
from pallas_bench.results.verdicts import JUDGED, Comparison, Verdict, why_untimed

STYLES = dict.fromkeys(("slower", "more", "missing", "failed"), "red")
STYLES |= dict.fromkeys(("faster", "less"), "green")
# These differ between any two runs, or say only how a run was judged.
INCIDENTAL = ("date", "run", "finished", "gate", "code_hash", "working_directory")
INCIDENTAL_FLAGS = ("flags.logdir", "flags.baseline", "flags.threshold", "flags.force")
MAX_UNCHECKED = 20


@dataclasses.dataclass(frozen=True)
class Finding:
    """A gate's tables, the rows that it could not judge, and the line that sums it up."""

    details: Sequence[Table]
    unjudged: Sequence[tuple[Key, str]]  # With the reason.
    tally: str
    status: Exit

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


def markdown(findings: Sequence[Finding]) -> tuple[str, str]:
    """Returns the conclusions, and the tables. Those of the unjudged rows come first."""
    tables = [one.unjudged_table for one in findings] + [t for one in findings for t in one.details]
    return (
        "\n\n".join(f"**{table.escape(one.conclusion)}**" for one in findings),
        "\n\n".join(table.as_markdown(one) for one in tables if one.groups),
    )


def _by_case(lines: Iterable[tuple[Key, Line]]) -> list[tuple[str, list[Line]]]:
    lines = list(lines)
    several = len({suite for (suite, _, _), _ in lines}) > 1
    groups: dict[str, list[Line]] = {}
    for (suite, case, _), line in lines:
        groups.setdefault(f"{suite}/{case}" if several else case, []).append(line)
    return list(groups.items())


def comparison_finding(comparison: Comparison, old: Run, new: Run) -> Finding:
    against = f"against {old.name}, with a threshold of {comparison.threshold * 100:g}%"
    timed = [verdict for verdict in comparison.verdicts if verdict.old_ms or verdict.new_ms]
    times = Table(
        f"Times {against}",
        ["impl", "verdict", ">before", ">after", ">change", ">p"],
        _by_case((verdict.key, _line(verdict)) for verdict in timed),
        [
            "before, after: the median of the fastest rounds, which disturbances move least. "
            "p: corrected for the number of rows."
        ],
    )
    counted = [verdict for verdict in comparison.verdicts if verdict.changes is not None]
    moved = Table(
        f"Counts {against}. These are not times",
        ["impl", "verdict", "count", ">before", ">after", ">change"],
        _by_case((verdict.key, line) for verdict in counted for line in _count_lines(verdict)),
        ["Only counts that changed are listed. The emulator's are of a stand-in, if there is one."],
    ).without_empty_columns()

    gated = comparison.gated
    words = collections.Counter(verdict.word for verdict in gated)
    tally = f"judged {sum(words[word] for word in JUDGED)} of {len(gated)} rows"
    tally += f" ({len(counted)} by counts)" if counted else ""
    if partly := sum(bool(verdict.gap) for verdict in gated if verdict.word in JUDGED):
        tally += f", {partly} not in full"
    tally += ": " + ", ".join(f"{n} {word}" for word, n in words.most_common()) if words else ""
    if shown := len(comparison.verdicts) - len(gated):
        tally += f". {shown} CPU times are shown, but not gated"
    if counted and (compilers := counts.compiler_changes(old, new)):
        tally += f". The compiler changed, which moves counts too: {', '.join(compilers)}"
    gaps = [(verdict.key, verdict.gap) for verdict in gated if verdict.gap]
    return Finding([_differences(old, new), times, moved], gaps, tally, comparison.status)


def _count_lines(verdict: Verdict) -> Iterator[Line]:
    start, style = [verdict.key.impl, verdict.word], STYLES.get(verdict.word, "")
    if not verdict.changes:
        yield Line(start)
    for name, old, new in verdict.changes or ():
        change = f"{new / old - 1:+,.1%}" if old else ""
        yield Line([*start, name, f"{old:,}", f"{new:,}", change], style=style)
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
    return Finding([], unchecked, shortfall.reason, Exit.ROW_FAILED)


def speedup_finding(gate: SpeedupGate) -> Finding:
    slow = [(r.key, Line([r.impl, numbers.ratio(r.speedup)], style="red")) for r in gate.too_slow]
    below = Table(f"Below --min_speedup={gate.least:g}", ["impl", ">speedup"], _by_case(slow))
    judged, unjudged = len(gate.judged), [(row.key, why) for row, why in gate.unjudged]
    tally = f"judged {judged} of {judged + len(unjudged)} rows: {len(slow)} below {gate.least:g}x"
    return Finding([below], unjudged, tally, gate.status)
