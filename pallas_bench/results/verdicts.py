"""Judges a run against an earlier one. docs/ci.md gives the rules and how well they work."""

import dataclasses
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pallas_bench.case import BASELINE
from pallas_bench.errors import Exit, UsageError
from pallas_bench.results.rows import Key, Row, by_case
from pallas_bench.results.store import Run

ALPHA = 0.05  # For the whole run, not for each row.
FEWEST_ROUNDS = 3
GROUPS = 7


@dataclasses.dataclass(frozen=True)
class Verdict:
    key: Key
    word: str  # faster, slower, same, inconclusive, new, missing or failed.
    old_ms: float | None = None
    new_ms: float | None = None
    p_value: float | None = None  # After correction. None where there was nothing to test.
    remark: str = ""

    @property
    def ratio(self) -> float | None:
        return self.new_ms / self.old_ms if self.new_ms and self.old_ms else None


@dataclasses.dataclass(frozen=True)
class Comparison:
    verdicts: Sequence[Verdict]
    threshold: float

    @property
    def judged(self) -> int:
        return sum(verdict.p_value is not None for verdict in self.verdicts)

    @property
    def status(self) -> Exit:
        words = {verdict.word for verdict in self.verdicts}
        if "failed" in words:
            return Exit.ROW_FAILED
        return Exit.GATE_FAILED if words & {"slower", "missing"} or not self.judged else Exit.OK


def timed(row: Row | None) -> bool:
    """Whether a row has a time that may be judged."""
    return bool(
        row and row.status == "ok" and row.time_ms and not row.interpreted and not row.trial
    )


def check_same_device(old: str | None, new: str | None) -> None:
    if old != new:
        raise UsageError(f"the runs have different devices ({old}; {new}); --force overrides")


def compare(
    old: Run, new: Run, threshold: float, selected: Callable[[Row], bool], force: bool = False
) -> Comparison:
    """`selected` says which of the old rows the new run was meant to have."""
    before, after = ({row.key: row for row in run.rows} for run in (old, new))
    both = [key for key, row in after.items() if timed(row) and timed(before.get(key))]
    pairs = [(before[key], after[key]) for key in both]
    if not force:
        check_same_device(old.context.get("device"), new.context.get("device"))
        for one, other in pairs:
            if (one.clock, one.cache) != (other.clock, other.cache):
                raise UsageError(
                    f"{one.case} ({one.impl}) was timed on different clocks or caches "
                    f"({one.clock}, {one.cache}; {other.clock}, {other.cache}); --force overrides"
                )
    tested = {verdict.key: verdict for verdict in judge(pairs, threshold)}
    verdicts = []
    for key in {**after, **before}:
        was, now = before.get(key), after.get(key)
        if key in tested:
            verdicts.append(tested[key])
        elif now and now.failed:
            remark = f"{now.status}: {now.message}"
            verdicts.append(Verdict(key, "failed", was.time_ms if was else None, remark=remark))
        elif now and timed(now):
            verdicts.append(Verdict(key, "new", new_ms=now.time_ms))
        elif was and timed(was) and (now or selected(was)):
            remark = f"{now.status}: {now.message or 'not timed'}" if now else ""
            verdicts.append(Verdict(key, "missing", was.time_ms, remark=remark))
    return Comparison(_with_shared_causes(verdicts, threshold), threshold)


def judge(pairs: Sequence[tuple[Row, Row]], threshold: float) -> list[Verdict]:
    undisturbed = [_best_of_groups(old, new) for old, new in pairs]
    p_values = holm([_p_value(*times) for times in undisturbed])
    verdicts = []
    for (_, new), times, p_value in zip(pairs, undisturbed, p_values, strict=True):
        old_ms, new_ms = map(statistics.median, times)
        verdict = Verdict(new.key, "inconclusive", old_ms, new_ms, p_value)
        ratio = verdict.ratio or 1
        if p_value is None:
            verdict = dataclasses.replace(verdict, remark=f"under {FEWEST_ROUNDS} rounds")
        elif max(ratio, 1 / ratio) <= 1 + threshold:
            verdict = dataclasses.replace(verdict, word="same")
        elif p_value < ALPHA:
            verdict = dataclasses.replace(verdict, word="slower" if ratio > 1 else "faster")
        verdicts.append(verdict)
    return verdicts


def _best_of_groups(*rows: Row) -> list[list[float]]:
    """Deals each row's rounds into groups of one size, and keeps each group's fastest.

    Other work on a machine only ever adds time, and can do so for most of a run. A group has
    rounds from all over the run, so its fastest is far steadier than the run's median.
    """
    rounds = [row.samples_ms or [row.time_ms or math.nan] for row in rows]
    size = max(1, min(map(len, rounds)) // GROUPS)
    counts = [len(samples) // size for samples in rounds]
    return [
        [min(samples[start::count][:size]) for start in range(count)]
        for samples, count in zip(rounds, counts, strict=True)
    ]


def _p_value(old: Sequence[float], new: Sequence[float]) -> float | None:
    """Yuen's test on log times: Welch's t-test, less the extreme fifth at each end."""
    from scipy import stats  # Slow to import, and most runs judge nothing.

    if min(len(old), len(new)) < FEWEST_ROUNDS:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Samples may all be equal.
        p_value = stats.ttest_ind(np.log(old), np.log(new), equal_var=False, trim=0.2).pvalue
    return 1.0 if math.isnan(p_value) else float(p_value)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrects for the number of rows, so that more rows bring no more false alarms."""
    order = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected, floor = list(p_values), 0.0
    for rank, (p_value, index) in enumerate(order):
        corrected[index] = floor = max(floor, min(1.0, p_value * (len(order) - rank)))
    return corrected


def _with_shared_causes(verdicts: Sequence[Verdict], threshold: float) -> list[Verdict]:
    baselines = {v.key[:2]: v.ratio for v in verdicts if v.key[2] == BASELINE}

    def explain(verdict: Verdict) -> Verdict:
        theirs = baselines.get(verdict.key[:2]) or 1
        if verdict.word != "slower" or verdict.key[2] == BASELINE or theirs <= 1 + threshold:
            return verdict
        if not 0.5 <= math.log(theirs) / math.log(verdict.ratio or 1) <= 2:
            return verdict
        remark = "XLA slowed alike, so the machine or JAX may be the cause"
        return dataclasses.replace(verdict, remark=remark)

    return list(map(explain, verdicts))


def confirm(comparison: Comparison, old: Run, again: Iterable[Row]) -> Comparison:
    """A slower row stays slower unless a second measurement of it says otherwise."""
    suspects = {verdict.key for verdict in comparison.verdicts if verdict.word == "slower"}
    before = {row.key: row for row in old.rows}
    pairs = [(before[row.key], row) for row in again if row.key in suspects and timed(row)]
    second = {verdict.key: verdict for verdict in judge(pairs, comparison.threshold)}

    def updated(verdict: Verdict) -> Verdict:
        if verdict.key not in suspects:
            return verdict
        if not (other := second.get(verdict.key)):
            word, remark = "slower", "it could not be measured again"
        else:
            word = "slower" if other.word == "slower" else "inconclusive"
            remark = f"{(other.ratio or 1) - 1:+.0%} in a fresh process"
        remarks = [remark, verdict.remark if word == "slower" else ""]
        return dataclasses.replace(verdict, word=word, remark="; ".join(filter(None, remarks)))

    return Comparison(list(map(updated, comparison.verdicts)), comparison.threshold)


@dataclasses.dataclass(frozen=True)
class SpeedupGate:
    """`--min_speedup`: `rows` are those that it covers, whether or not they have a speedup."""

    least: float
    rows: Sequence[Row]

    @property
    def judged(self) -> list[Row]:
        return [row for row in self.rows if timed(row) and row.speedup]

    @property
    def too_slow(self) -> list[Row]:
        return [row for row in self.judged if (row.speedup or 0) < self.least]

    @property
    def status(self) -> Exit:
        unrun = any(row.unfinished for row in self.rows)
        return Exit.GATE_FAILED if self.too_slow or unrun or not self.judged else Exit.OK


def speedup_gate(run: Run, least: float) -> SpeedupGate:
    """Covers a case's own Pallas rows; where it has none, whatever is not the baseline."""
    covered = []
    for rows in by_case(run.rows).values():
        others = [row for row in rows if row.impl != BASELINE]
        covered += [row for row in others if row.kind == "pallas" and not row.peer] or others
    return SpeedupGate(least, covered)
