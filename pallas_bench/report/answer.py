"""The few lines that every report starts with: is it right, is it fast, and what is wrong."""

import collections
import textwrap
from collections.abc import Iterator, Sequence

from pallas_bench.case import BASELINE
from pallas_bench.report import extras, kernels
from pallas_bench.report.kernels import Kernel
from pallas_bench.results import Row, Run, numbers, verdicts

MAX_PROBLEMS, MAX_PROBLEM_TEXT = 5, 400


def lines(run: Run) -> list[str]:
    ours = kernels.ours(run.rows)
    if run.context.get("mode") == "tune":
        said = [*_tuned(run), *_problems(run, [])]
    else:
        rightness = _kernels_right(run, ours) if ours else _rows_right(run)
        said = [*rightness, *_speed(run, ours), *_problems(run, ours)]
    return list(map(extras.printable, said))


def _named(row: Row) -> str:
    return f"{row.impl} on {row.stands_in_for or row.case}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _right(right: int, total: int, noun: str) -> str:
    return f"{right:,} of {_count(total, noun)} {'is' if 1 in (right, total) else 'are'} right"


def _kernels_right(run: Run, ours: Sequence[Kernel]) -> Iterator[str]:
    right = [kernel for kernel in ours if kernel.right]
    ways = collections.Counter(_how(run, kernel) for kernel in right)
    how = "; ".join(f"{n} {way}" if len(ways) > 1 else way for way, n in ways.most_common())
    yield _right(len(right), len(ours), "Pallas kernel") + (f": {how}." if how else ".")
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
    size = " on a small stand-in" if check.stands_in_for else ""
    if check.counted_on and check.counted_on != kernel.row.shape:
        size = " on a sample of blocks" if check.sampled else " on a small stand-in"
    if "kernels" in (check.coverage or {}):
        size = " as a small stand-in, and kernel by kernel under the full size's configs"
    elif check is kernel.row and kernel.stand_in and kernel.stand_in.status == "ok":
        size = f" on a small stand-in and{size or ' at full size'}"
    if check.checked_on == "emulator" or check.counters:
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
        yield _why_untimed(run)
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


def _why_untimed(run: Run) -> str:
    if run.context.get("card"):
        return f"No kernel ran on {run.device}."
    others = any(map(verdicts.timed, run.rows))
    if run.context.get("platform", "cpu") != "cpu":
        needs = f"They need an NVIDIA card from Ampere on, so none ran on {run.device}"
        return needs + (", and only the other rows were timed." if others else ".")
    timed = f" The other rows were timed on {run.device}." if others else ""
    return f"Not run on a GPU, so no kernel has a time.{timed}"


def _tuned(run: Run) -> Iterator[str]:
    winners = [row for row in run.rows if row.trial == "winner"]
    tried = sum(row.trial in ("candidate", "finalist") for row in run.rows)
    done = f"{_count(tried, 'config')} for {_count(len(winners), 'problem')}"
    if any(row.interpreted for row in run.rows):
        yield f"Rehearsed {done}. With no card, no time here is a GPU's, and nothing is stored."
    else:
        yield f"Tried {done} on {run.device}."
        yield from dict.fromkeys(f"Winners: {row.message}." for row in winners)


def _problems(run: Run, ours: Sequence[Kernel]) -> Iterator[str]:
    own = {row.key for k in ours for row in (k.row, k.stand_in) if row}
    failed = [kernel.failure for kernel in ours]
    failed += [row for row in run.rows if row.failed and row.key not in own and not row.same_as]
    found = [f"{r.status.capitalize()}: {_named(r)}: {r.message}" for r in filter(None, failed)]
    found += [
        f"Not checked: {_named(k.row)}: {k.why_unchecked}" for k in kernels.unchecked(run.rows)
    ]
    found += [f"Slow code: {_named(k.row)}: {k.row.code_fault}" for k in ours if k.row.code_fault]
    yield from map(_short, found[:MAX_PROBLEMS])
    if len(found) > MAX_PROBLEMS:
        yield f"And {len(found) - MAX_PROBLEMS:,} more."
    warned = [row for row in run.rows if row.warnings and not row.same_as]
    if not found and ours and all(kernel.row.code and kernel.right for kernel in ours):
        yield "No machine code spills or serialises wgmma."
    if warned:
        first = max(warned, key=lambda row: row.ours)  # The brief table may not show it.
        others = f" ({len(warned):,} rows have one)" if len(warned) > 1 else ""
        yield _short(f"Warning{others}: {_named(first)}: {first.warnings[0]}")


def _short(text: str) -> str:
    return textwrap.shorten(text[: 2 * MAX_PROBLEM_TEXT], MAX_PROBLEM_TEXT, placeholder=" ...")
