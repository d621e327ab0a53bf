"""The few lines that every report starts with: is it right, what is wrong, and is it fast."""

import collections
import statistics
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from pallas_bench.case import BASELINE
from pallas_bench.report import extras, forecasts, kernels
from pallas_bench.report.forecasts import Forecast
from pallas_bench.report.kernels import Kernel
from pallas_bench.results import Row, Run, failures, numbers, outlook, verdicts

MAX_PROBLEMS, MAX_PROBLEM_TEXT = 5, 400


def lines(run: Run, with_failures: bool = True) -> list[str]:
    """Returns the answer. A report that has listed the failing rows asks for it without them."""
    ours = kernels.ours(run.rows)
    failed = _failures(run) if with_failures else ()
    if run.context.get("mode") == "tune":
        said = [*_tuned(run), *failed, *_cautions(run, [])]
    else:
        right = _kernels_right(run, ours) if ours else _rows_right(run)
        said = [*right, *failed, *_speed(run, ours), *_cautions(run, ours)]
    return list(map(extras.printable, said))


def _named(row: Row) -> str:
    return f"{row.impl} on {row.stands_in_for or row.case}"


def _right(right: int, total: int, noun: str) -> str:
    verb = "is" if 1 in (right, total) else "are"
    return f"{right:,} of {numbers.counted(total, noun)} {verb} right"


def _kernels_right(run: Run, ours: Sequence[Kernel]) -> Iterator[str]:
    right = [kernel for kernel in ours if kernel.right]
    ways = collections.Counter(_how(run, kernel) for kernel in right)
    how = "; ".join(f"{n} {way}" if len(ways) > 1 else way for way, n in ways.most_common())
    if right or any(kernel.failure for kernel in ours):
        yield _right(len(right), len(ours), "Pallas kernel") + (f": {how}." if how else ".")
    else:
        yield "No Pallas kernel was checked."
    required = {kernel.row.key for kernel in kernels.unchecked(run.rows)}
    unchecked = (
        k.why_unchecked for k in ours if not (k.right or k.failure or k.row.key in required)
    )
    for why, number in collections.Counter(unchecked).most_common(2):
        yield f"{number:,} not checked: {_short(why)}."
    if required:
        accept = "In a Case, Impl(interpret=False) accepts a kernel unchecked."
        yield f"{len(required):,} not checked, so the run fails. {accept}"


def _how(run: Run, kernel: Kernel) -> str:
    """Says where, and at what size, a kernel that is right was checked."""
    check = kernel.check
    assert check
    if check.checked_on == "card":
        return f"checked on {check.device or run.device}"
    size = {"sample": " on a sample of blocks", "stand_in": " on a small stand-in"}.get(
        "stand_in" if check.stands_in_for else check.checked_size or "full", ""
    )
    if "kernels" in (check.coverage or {}):
        size = " as a small stand-in, and kernel by kernel under the full size's configs"
    elif check is kernel.row and kernel.stand_in and kernel.stand_in.status == "ok":
        size = f" on a small stand-in and{size or ' at full size'}"
    if check.checked_on == "emulator" or check.counted_by == "emulator":
        return f"compiled for {run.compiled_for([kernel.row])} and run in the PTX emulator{size}"
    return f"run in JAX's interpreter{size}"


def _rows_right(run: Run) -> Iterator[str]:
    ran = [row for row in run.rows if (row.status == "ok" or row.failed) and not row.same_as]
    doubted = [row for row in ran if row.doubts]
    right = sum(not row.failed for row in ran) - len(doubted)
    yield f"{_right(right, len(ran), 'row')}, on {run.device}." if ran else "No row was run."


def _speed(run: Run, ours: Sequence[Kernel]) -> Iterator[str]:
    timed = [kernel.row for kernel in ours if kernel.timed]
    if not ours:
        timed = [r for r in run.rows if verdicts.timed(r) and r.impl != BASELINE and not r.same_as]
    elif not any(kernel.check and kernel.check.checked_on == "card" for kernel in ours):
        yield from _untimed(run)
    if rated := sorted((row for row in timed if row.speedup), key=lambda row: row.speedup or 0):
        mean = numbers.ratio(kernels.geometric_mean(row.speedup for row in rated))
        over = f", the geometric mean of {len(rated):,} rows" if len(rated) > 1 else ""
        yield f"Speedup over XLA: {mean}{over}."
        for word, row in (("Best", rated[-1]), ("Worst", rated[0])) if over else ():
            yield f"{word}: {numbers.ratio(row.speedup)}, {_named(row)}."
    elif len(timed) == 1:
        yield f"It takes {numbers.duration(timed[0].time_ms)}."
    if shares := [share for kernel in ours if (share := kernel.roofline_share)]:
        mean = numbers.percent(kernels.geometric_mean(shares))
        low, high = numbers.percent(min(shares)), numbers.percent(max(shares))
        yield f"Share of the roofline: {mean}" + (
            f", from {low} to {high}." if low != high else "."
        )
    yield from _prediction_errors(run)


def _untimed(run: Run) -> Iterator[str]:
    """Says why no kernel has a time, and what is predicted in its place."""
    others = any(map(verdicts.timed, run.rows))
    card, found = run.context.get("card"), forecasts.ours(run.rows)
    if not card and run.context.get("platform", "cpu") != "cpu":
        needs = f"They need an NVIDIA card from Ampere on, so none ran on {run.device}"
        yield needs + (", and only the other rows were timed." if others else ".")
    elif found:
        why = f"No kernel ran on {run.device}" if card else "Not run on a GPU"
        said = _one_forecast(found[0]) if len(found) == 1 else _calls(found)
        yield _short(f"{why}. For {forecasts.card_name(run, found)}{said}.")
        if len(found) > 1 and (mean := forecasts.mean_speedup(found)):
            rated = numbers.counted(sum(bool(one.speedup) for one in found), "row")
            speedup = forecasts.ratio_with_range(mean)
            yield f"Predicted speedup over XLA: {speedup}, the geometric mean of {rated}."
        yield from _against_libraries(run, found)
        yield from _caveats(run, found)
    elif card:
        yield f"No kernel ran on {run.device}."
    else:
        timed = f" The other rows were timed on {run.device}." if others else ""
        yield f"Not run on a GPU, so no kernel has a time.{timed}"


def _one_forecast(one: Forecast) -> str:
    if one.refusal:
        return f", {one.refusal}"
    said = f", it is predicted at {forecasts.with_range(one.figure, one.unit)}"
    said += f", bound by {one.prediction['limit']}"
    if not one.baseline:
        return f"{said}. XLA has no prediction"
    if one.baseline.refusal:
        return f"{said}. XLA's is {one.baseline.refusal}"
    return f"{said}, and XLA at {forecasts.with_range(one.baseline.figure)}: {one.call}"


def _calls(found: Sequence[Forecast]) -> str:
    if not any(one.baseline for one in found):
        return f", {numbers.counted(len(found), 'row')} are predicted below. XLA has no prediction"
    words = (one.call or one.shortfall or "with no range for XLA" for one in found)
    return f", against XLA: {_tally(words)}"


def _tally(words: Iterable[str]) -> str:
    counts = collections.Counter(words)
    order = dict.fromkeys([outlook.FASTER, outlook.TOO_CLOSE, outlook.SLOWER, *counts])
    return ", ".join(f"{counts[word]:,} {word}" for word in order if counts[word])


def _against_libraries(run: Run, found: Sequence[Forecast]) -> Iterator[str]:
    """Calls our kernels against each library too, since XLA's default may be a weak rival."""
    libraries = {one.row.key: one for one in forecasts.among(run.rows) if one.is_library}
    for name in dict.fromkeys(key.impl for key in libraries):
        pairs = ((one, libraries.get(one.row.key._replace(impl=name))) for one in found)
        calls = (outlook.call(one.prediction, rival.prediction) for one, rival in pairs if rival)
        if tally := _tally(filter(None, calls)):
            yield f"Against {name}: {tally}."


def _caveats(run: Run, found: Sequence[Forecast]) -> Iterator[str]:
    if rough := sum(one.by_cost_model for one in found):
        model = "the cost model that chooses configs, which is less exact"
        rows = numbers.counted(rough, "row")
        yield f"{rows} could not be simulated, and took the time of {model}."
    ranged = [one for one in found if one.time_ms and not one.by_cost_model]
    unchecked = [one for one in ranged if not one.prediction.get("checked")]
    card = forecasts.card_name(run, unchecked)
    if len(unchecked) < len(ranged):
        which = f"{len(unchecked):,} of these predictions"
    else:
        which = "these predictions" if len(ranged) > 1 else "this prediction"
    if unchecked:
        yield f"No published times exist for {card} to check {which}, so the range is wider."


def _prediction_errors(run: Run) -> Iterator[str]:
    if not (missed := forecasts.misses(run, run.rows)):
        return
    mean = statistics.mean(abs(miss.error) for _, miss in missed)
    inside = sum(miss.in_range for _, miss in missed)
    row, worst = max(missed, key=lambda pair: abs(pair[1].error))
    times = numbers.counted(len(missed), "measured time")
    yield (
        f"Predictions were off by {mean:.0%} on average, and the range held {inside:,} of "
        f"{times}. Furthest off: {worst.error:+.0%}, {_named(row)}"
        + ("." if row.clock == "cupti" else ", on the wall clock.")
    )


def _tuned(run: Run) -> Iterator[str]:
    winners = [row for row in run.rows if row.trial == "winner"]
    tried = numbers.counted(
        sum(row.trial in ("candidate", "finalist") for row in run.rows), "config"
    )
    if any(row.time_ms for row in run.rows):
        yield f"Tried {tried} for {numbers.counted(len(winners), 'problem')} on {run.device}."
        yield from dict.fromkeys(f"Winners: {row.message}." for row in winners)
    else:
        found = forecasts.among(run.rows)
        card = forecasts.card_name(run, found)
        yield f"Not run on a GPU. Predicted {tried} for {card}, and stored nothing."
        yield from _caveats(run, found)


def _failures(run: Run) -> Iterator[str]:
    failed = (row for row in failures.among(run.rows) if row.ours or not row.same_as)
    found = [f"{row.status.capitalize()}: {_named(row)}: {row.message}" for row in failed]
    found += [
        f"Not checked: {_named(k.row)}: {k.why_unchecked}" for k in kernels.unchecked(run.rows)
    ]
    yield from first_few(found)


def first_few(problems: Sequence[object], most: int = MAX_PROBLEMS) -> Iterator[str]:
    yield from (_short(str(problem)) for problem in problems[:most])
    if len(problems) > most:
        yield f"And {len(problems) - most:,} more."


def _cautions(run: Run, ours: Sequence[Kernel]) -> Iterator[str]:
    slow = [f"Slow code: {_named(k.row)}: {k.row.code_fault}" for k in ours if k.row.code_fault]
    yield from first_few(slow)
    warned = [row for row in run.rows if row.warnings and not row.same_as]
    if forecasts.ours(run.rows):  # The answer is then not about the CPU's times.
        warned = [row for row in warned if row.doubts or not row.timed_on_cpu]
    if not slow and ours and all(kernel.row.code and kernel.right for kernel in ours):
        yield "No machine code spills or serialises wgmma."
    if warned:
        first = max(warned, key=lambda row: row.ours)  # The brief table may not show it.
        others = f" ({len(warned):,} rows have one)" if len(warned) > 1 else ""
        yield _short(f"Warning{others}: {_named(first)}: {first.warnings[0]}")


def _short(text: str) -> str:
    return textwrap.shorten(text[: 2 * MAX_PROBLEM_TEXT], MAX_PROBLEM_TEXT, placeholder=" ...")
