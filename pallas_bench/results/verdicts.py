"""Judges a run against an earlier one: timed rows by time, and other kernels by prediction."""

import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from pallas_bench.case import BASELINE
from pallas_bench.errors import Exit, UsageError
from pallas_bench.results import compiled, failures, significance
from pallas_bench.results.compiled import Compiled
from pallas_bench.results.rows import Key, Row, by_case
from pallas_bench.results.store import Run

# What became of a row. "less" and "more" are about counts. The last five mean no comparison.
type Word = (
    significance.TimeVerdict
    | Literal["predicted faster", "predicted slower", "less", "more"]
    | Literal["new", "missing", "failed", "incomparable", "unjudged"]
)

BETTER: tuple[Word, ...] = ("faster", "predicted faster", "less")
WORSE: tuple[Word, ...] = ("slower", "predicted slower", "more")
FAILING: tuple[Word, ...] = (*WORSE, "failed", "missing", "incomparable")
JUDGED: tuple[Word, ...] = ("same", "inconclusive", *BETTER, *WORSE)
# A CPU's own speed can slow all the rows of a case by this share between two runs. The smaller
# allowance applies when a slower row can be measured again to confirm it.
CONFIRMED_DRIFT, UNCONFIRMED_DRIFT = 0.1, 1 / 3
# Two rows do the same work if these fields agree.
WORK = ("shape", "precision", "flops", "bytes", "inputs_hash")


class Thresholds(NamedTuple):
    """The least changes that count, as shares. The defaults apply without `--threshold`."""

    measured: float = 0.05  # Also for counts.
    predicted: float = 0.1


class Standing(enum.StrEnum):
    """What became of a run's gates. It is stored as the context's `gate`."""

    FAILED = "failed"
    UNDECIDED = "undecided"  # It was interrupted, or a row was inconclusive.
    PASSED = "passed"  # Its own baseline stays, so that changes under the threshold cannot add up.
    IMPROVED = "improved"  # It passed, with a row that is better or new, or a new simulator.
    ACCEPTED = "accepted"


def standing(run: Run) -> str | None:
    """Returns the stored `Standing` of a run, or None if it had no gate to pass."""
    return run.context.get("gate")


@dataclasses.dataclass(frozen=True)
class Verdict:
    """How one row compares with the same row of the baseline run."""

    key: Key
    word: Word
    old_ms: float | None = None
    new_ms: float | None = None
    p_value: float | None = None
    remark: str = ""
    predicted_ms: tuple[float, float] | None = None  # The old and the new, if they judged it.
    changes: Sequence[compiled.Change] | None = None  # If counts were compared, those that moved.
    only_shown: Collection[str] = ()  # The names of the counts that had no say in the verdict.
    same_program: bool = False  # Its predictions cannot be compared, but its code is unchanged.
    renewed: bool = False  # It is the same program, and its new prediction should replace the old.
    gap: str = ""  # What kept it from being judged in full.
    kernel: bool = False
    gated: bool = True  # False if the row is only shown, and cannot fail the gate.
    retried: bool = False  # It was measured again in a fresh process.

    @property
    def ratio(self) -> float | None:
        return self.new_ms / self.old_ms if self.new_ms and self.old_ms else None

    @property
    def judged_ms(self) -> tuple[float, float] | None:
        """The old and the new time that were compared, whether measured or predicted."""
        old, new = self.predicted_ms or (self.old_ms, self.new_ms)
        return (old, new) if old and new else None

    @property
    def is_evidence(self) -> bool:
        """Whether this verdict can pass a gate. One that looks slower but is untested cannot."""
        untested = self.word == "inconclusive" and self.p_value is None and not self.retried
        return self.word in JUDGED and not (untested and (self.ratio or 1) > 1)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The verdicts on all the rows of a run, and what they add up to."""

    verdicts: Sequence[Verdict]
    thresholds: Thresholds
    drift: float = 0

    @property
    def gated(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.gated]

    @property
    def status(self) -> Exit:
        words = {verdict.word for verdict in self.gated}
        if "failed" in words:
            return Exit.ROW_FAILED
        # Where there are kernels, the gate is about them, and XLA's rows alone do not pass it.
        subjects = [verdict for verdict in self.gated if verdict.kernel] or self.gated
        blind = not any(verdict.is_evidence for verdict in subjects)
        return Exit.GATE_FAILED if blind or words & set(FAILING) else Exit.OK

    @property
    def standing(self) -> Standing:
        words = {verdict.word for verdict in self.gated}
        if self.status:
            return Standing.FAILED
        if "inconclusive" in words:
            return Standing.UNDECIDED
        # A baseline with fewer counts than the last one would hide a change in the others.
        whole = not any(verdict.gap for verdict in self.gated if verdict.word in JUDGED)
        advances = words & {*BETTER, "new"} or any(verdict.renewed for verdict in self.gated)
        return Standing.IMPROVED if whole and advances else Standing.PASSED


def timed(row: Row | None) -> bool:
    """Whether a row has a time that may be judged."""
    return bool(
        row and row.status == "ok" and row.time_ms and not row.interpreted and not row.trial
    )


def why_untimed(row: Row) -> str:
    if row.status in ("ok", "compiled"):
        return "it did not run on a card"
    return f"{row.status}: {row.message}"


def check_comparable(old: Run, new: Run) -> None:
    """Raises `UsageError` if two runs cannot be compared.

    It needs only the context of `new` and its blank rows, so it can be called before any timing.
    """

    def refuse(reason: str) -> None:
        raise UsageError(f"{reason}; --force compares them anyway")

    if old.unfinished:
        refuse("the baseline is an unfinished run, which --resume can finish")
    counted = [row for row in old.rows if row.kind == "pallas" and row.code and not timed(row)]
    on_cpus = all(run.context.get("platform") == "cpu" for run in (old, new))
    if old.device != new.device and not (on_cpus and counted):  # Any CPU gives the same counts.
        refuse(f"the runs have different devices ({old.device}; {new.device})")
    if counted and old.target != new.target:
        refuse(f"the runs were compiled for different cards ({old.target}; {new.target})")
    caches = [run.flags.get("cache", "cold") for run in (old, new)]
    if counted and caches[0] != caches[1]:
        refuse(f"the runs were predicted for different caches ({caches[0]}; {caches[1]})")
    before = {row.key: row for row in old.rows}
    for row in (row for row in new.rows if row.key in before):
        for name in WORK:
            was, now = getattr(before[row.key], name), getattr(row, name)
            given = name not in (*before[row.key].inferred, *row.inferred)
            if given and None not in (was, now) and was != now:
                what = "input types" if name == "inputs_hash" else f"{name}: {was}; {now}"
                refuse(f"{row.case} ({row.impl}) does different work in the two runs ({what})")


def compare(
    old: Run,
    new: Run,
    threshold: float | None,
    selected: Callable[[Row], bool],
    force: bool = False,
    cpu_drift: float = UNCONFIRMED_DRIFT,
) -> Comparison:
    """Judges `new` against `old`. `selected` says which old rows `new` was meant to have."""
    thresholds = Thresholds() if threshold is None else Thresholds(threshold, threshold)
    if not force:
        check_comparable(old, new)
    before, after = ({row.key: row for row in run.rows if not row.trial} for run in (old, new))
    for key in [key for key, row in after.items() if row.same_as]:  # Judged where it was measured.
        del after[key]
        before.pop(key, None)
    # A failed stand-in and its full-size row get one verdict, under the full size's name.
    for small in [row for row in after.values() if row.failed and row.kind == "pallas"]:
        if small.stands_in_for and (full := after.get(small.full_size_key)):
            failure = failures.of(full, small) or small
            after[full.key] = full.ended(failure.status, failure.message or "")
            del after[small.key]
            before.pop(small.key, None)
    kernels = compiled.of_run(old), compiled.of_run(new)
    gated = _gating(new, kernels)
    both = [key for key, row in after.items() if timed(row) and timed(before.get(key))]
    pairs = [(before[key], after[key]) for key in both if force or old.device == new.device]
    for one, other in pairs:
        if not force and gated(other) and (one.clock, one.cache) != (other.clock, other.cache):
            raise UsageError(
                f"{one.case} ({one.impl}) was timed on different clocks or caches ({one.clock}, "
                f"{one.cache}; {other.clock}, {other.cache}); --force compares them anyway"
            )
    drift = cpu_drift if new.context.get("platform") == "cpu" else 0
    tested = _by_time(pairs, thresholds.measured, drift)
    verdicts = []
    for key, row in (before | after).items():
        if key in after or selected(row):
            was, now = before.get(key), after.get(key)
            verdict = tested.get(key) or _untested(was, now, kernels, thresholds, force)
            decides = gated(row) or bool(now and now.failed)
            if verdict and (decides or key in tested):
                verdicts.append(dataclasses.replace(verdict, kernel=row.ours, gated=decides))
    return Comparison(_with_shared_causes(verdicts, thresholds.measured), thresholds, drift)


def _gating(new: Run, kernels: Sequence[dict[Key, Compiled]]) -> Callable[[Row], bool]:
    """Returns a test of whether a row's verdict can fail the gate.

    A peer's times are only shown. So are a CPU's times for the rows beside kernels that are judged
    by their code.
    """
    was, now = ({key for key, one in run.items() if "launches" in one.code} for run in kernels)
    failed = {row.key for row in new.rows if row.failed}  # They would have been judged by code.
    by_code = new.context.get("platform") == "cpu" and bool(was & (now | failed))
    with_kernel = {(row.suite, row.case) for row in new.rows if row.kind == "pallas"}

    def gated(row: Row) -> bool:
        beside = row.impl == BASELINE or (row.suite, row.stands_in_for or row.case) in with_kernel
        return not row.peer and (row.kind == "pallas" or not (by_code and beside))

    return gated


def _by_time(
    pairs: Sequence[tuple[Row, Row]], threshold: float, drift: float
) -> dict[Key, Verdict]:
    verdicts = {}
    for (_, row), found in zip(pairs, significance.judge(pairs, threshold), strict=True):
        few = f"under {significance.FEWEST_ROUNDS} rounds" if found.p_value is None else ""
        gap = (few or "its change may be noise") if found.word == "inconclusive" else ""
        verdicts[row.key] = Verdict(row.key, *found, remark=few, gap=gap)
    # A slowdown that every row of a case shares may be the CPU's own.
    for rows in by_case(row for _, row in pairs).values():
        ratios = {row.key: verdicts[row.key].ratio or 1 for row in rows}
        if len(rows) > 1 and 1 < (shared := min(ratios.values())) <= 1 + drift:
            gap = f"its whole case slowed by {shared - 1:.0%}, as a busy CPU can make it"
            for key, ratio in ratios.items():
                if verdicts[key].word == "slower" and ratio / shared <= 1 + threshold:
                    verdicts[key] = dataclasses.replace(verdicts[key], word="inconclusive", gap=gap)
    return verdicts


def _untested(
    was: Row | None,
    now: Row | None,
    kernels: Sequence[dict[Key, Compiled]],
    thresholds: Thresholds,
    force: bool,
) -> Verdict | None:
    """Judges a row that lacks a time in either run. Returns None if it needs no verdict."""
    row = now or was
    assert row
    key, old_ms = row.key, was.time_ms if was and timed(was) else None
    old, new = (run.get(key) for run in kernels)
    if now and now.failed:
        return Verdict(key, "failed", old_ms, gap=why_untimed(now))
    if now and timed(now):
        if old_ms:
            return Verdict(key, "unjudged", old_ms, now.time_ms, gap="it was timed on another CPU")
        return Verdict(key, "new", new_ms=now.time_ms, gap="the baseline has no time for it")
    if old_ms or (old and not new):
        return Verdict(key, "missing", old_ms, gap=why_untimed(now) if now else "it was not run")
    if old and new:
        return _by_code(old, new, thresholds, force)
    if new:
        return Verdict(key, "new", gap="the baseline did not compile it")
    # A stand-in is run only to be checked, and a baseline is compiled only to be read.
    auxiliary = row.stands_in_for if row.kind == "pallas" else row.status == "compiled"
    if not now or auxiliary or row.peer:
        return None
    return Verdict(key, "unjudged", gap=why_untimed(now))


def _by_code(old: Compiled, new: Compiled, thresholds: Thresholds, force: bool) -> Verdict:
    """Judges a kernel that no card ran.

    A kernel can get slower while its counts fall, as when it loses pipeline stages. So if either
    run simulated it, the counts alone never pass it, unless the user forces that.
    """
    was, now = old.simulated, new.simulated
    if (was or now) and (obstacle := compiled.why_incomparable(old, new)):
        if old.is_same_program(new):
            return Verdict(new.row.key, "same", changes=[], same_program=True, renewed=bool(now))
        if not force:
            return Verdict(new.row.key, "incomparable", gap=obstacle)

    counts, gap = compiled.counts(old, new)
    if not counts:
        return Verdict(new.row.key, "unjudged", gap="the two runs have no count in common")
    times = (was["time_ms"], now["time_ms"]) if was and now else None
    judged = counts
    if old.wholly_predicted and new.wholly_predicted:
        judged, gap = [one for one in counts if one.name in compiled.ALWAYS_JUDGED], ""
    names = [one.name for one in judged]

    word: Word = "same"
    if times and times[1] > times[0] * (1 + thresholds.predicted):
        word = "predicted slower"
    elif any(one.new > one.old * (1 + thresholds.measured) for one in judged):
        word = "more"
    elif times and times[0] > times[1] * (1 + thresholds.predicted):
        word = "predicted faster"
    elif any(one.old > one.new * (1 + thresholds.measured) for one in judged):
        word = "less"
    return Verdict(
        new.row.key,
        word,
        predicted_ms=times,
        changes=[one for one in counts if one.old != one.new],
        only_shown=[one.name for one in counts if one.name not in names],
        gap=gap and f"of its counts, only {', '.join(names)} were judged: {gap}",
    )


def _with_shared_causes(verdicts: Sequence[Verdict], threshold: float) -> list[Verdict]:
    """Adds a remark to each slower row whose XLA baseline slowed by about as much."""
    ratios = {verdict.key: verdict.ratio for verdict in verdicts}

    def explain(verdict: Verdict) -> Verdict:
        theirs = ratios.get(verdict.key._replace(impl=BASELINE)) or 1
        if verdict.word != "slower" or verdict.key.impl == BASELINE or theirs <= 1 + threshold:
            return verdict
        if not 0.5 <= math.log(theirs) / math.log(verdict.ratio or 1) <= 2:
            return verdict
        remark = "XLA slowed alike, so the machine or JAX may be the cause"
        return dataclasses.replace(verdict, remark=remark)

    return list(map(explain, verdicts))


def suspects(comparison: Comparison) -> set[Key]:
    """Returns the rows that look slower, and so are worth measuring again."""
    return {verdict.key for verdict in comparison.gated if verdict.word == "slower"}


def confirm(comparison: Comparison, old: Run, again: Iterable[Row]) -> Comparison:
    """Updates the verdicts with a second measurement.

    A slower row that is not slower the second time becomes inconclusive.
    """
    slower, before = suspects(comparison), {row.key: row for row in old.rows}
    pairs = [(before[row.key], row) for row in again if timed(row) and timed(before.get(row.key))]
    second = _by_time(pairs, comparison.thresholds.measured, comparison.drift)

    def updated(verdict: Verdict) -> Verdict:
        if verdict.key not in slower:
            return verdict
        other = second.get(verdict.key)
        remark = "it could not be measured again"
        if other:
            remark = f"{(other.ratio or 1) - 1:+.0%} in a fresh process"
            if other.word != "slower":
                gap = f"it was slower at first, then {remark}"
                return dataclasses.replace(
                    verdict, word="inconclusive", remark="", gap=gap, retried=True
                )
        remarks = filter(None, [remark, verdict.remark])
        return dataclasses.replace(verdict, remark="; ".join(remarks))

    return dataclasses.replace(comparison, verdicts=list(map(updated, comparison.verdicts)))
