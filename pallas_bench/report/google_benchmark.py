"""A run in Google Benchmark's formats, which have one entry for each case."""

import collections
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pallas_bench.case import BASELINE
from pallas_bench.report import summary
from pallas_bench.results import Run, numbers
from pallas_bench.results.plain import without_controls
from pallas_bench.results.rows import GOOGLE_SUFFIX, Row, by_case

COUNTERS = ("TFlops", "jax_TFlops", "speedup")
CSV_COLUMNS = (
    *("name", "iterations", "real_time", "cpu_time", "time_unit", "bytes_per_second"),
    *("items_per_second", "label", "error_occurred", "error_message", *COUNTERS),
)

type Entry = dict[str, Any]


def entries(run: Run, aggregates_only: bool = False) -> list[Entry]:
    """Returns an entry for each case, or with repetitions one for each round and aggregate."""
    repeated = (run.flags.get("benchmark_repetitions") or 1) > 1
    listed = []
    for family, (name, row, baseline) in enumerate(_subjects(run, run.rows)):
        common = _common(name, family, row)
        if row.failed or not row.time_ms:
            failure = {"error_occurred": True, "error_message": f"{row.status}: {row.message}"}
            listed.append(common | failure | {"real_time": 0.0, "cpu_time": 0.0})
        elif not repeated:
            listed.append(
                common | _figures(row, row.time_ms, baseline.time_ms if baseline else None)
            )
        else:
            samples = row.samples_ms or []
            theirs: Sequence[float | None] = (baseline and baseline.samples_ms) or [None] * len(
                samples
            )
            rounds = [_figures(row, *pair) for pair in zip(samples, theirs, strict=True)]
            common["repetitions"] = len(rounds)
            if not aggregates_only:
                listed += [common | {"repetition_index": i} | one for i, one in enumerate(rounds)]
            listed += _aggregates(common, rounds)
    return listed


def medians(run: Run) -> list[Entry]:
    """Returns one entry for each successful case, for github-action-benchmark.

    That tool would read an error as 0 ms, and each aggregate as a benchmark of its own.
    """
    subjects = _subjects(run, [row for row in run.rows if row.failed or not row.interpreted])
    return [
        _common(name, family, row)
        | _figures(row, row.time_ms, baseline.time_ms if baseline else None)
        for family, (name, row, baseline) in enumerate(subjects)
        if row.time_ms and not row.failed
    ]


def _subjects(run: Run, rows: Sequence[Row]) -> Iterator[tuple[str, Row, Row | None]]:
    """Yields each case's name, the row that represents it, and its baseline."""

    def is_reported(row: Row) -> bool:
        # On a card, XLA's time must not pass for that of a kernel which no longer runs.
        refused = row.ours and row.status in ("unsupported", "skipped") and not row.stands_in_for
        return bool(row.time_ms or row.failed or (refused and run.context.get("card")))

    cases = by_case(row for row in rows if not row.trial and is_reported(row))
    uses = collections.Counter(case for _, case in cases)
    for (suite, case), group in cases.items():
        name = case if uses[case] == 1 else f"{suite}/{case}"
        baseline = next((row for row in group if row.impl == BASELINE and row.time_ms), None)
        if swept := [row for row in group if row.kind == "pallas" and row.overrides]:
            yield from ((f"{name}/{row.impl}", row, baseline) for row in swept)
        else:
            yield name, min(group, key=_precedence), baseline


def _precedence(row: Row) -> tuple[bool, ...]:
    """Sorts a case's rows, so that the first is the one to represent it."""
    return (
        not (row.ours and row.failed),  # A failed kernel must not be hidden by a sound one.
        row.impl != "pallas",
        not row.ours,
        row.ours and not row.time_ms,
        row.impl.startswith(BASELINE),  # Rows such as xla_int8 say least when set against XLA.
        row.impl == BASELINE,
    )


def _common(name: str, family: int, row: Row) -> Entry:
    where = "interpreted, not a GPU time" if row.interpreted else row.device
    return {
        "name": name + GOOGLE_SUFFIX,
        "family_index": family,
        "per_family_instance_index": 0,
        "run_name": name + GOOGLE_SUFFIX,
        "run_type": "iteration",
        "repetitions": 1,
        "repetition_index": 0,
        "threads": 1,
        "iterations": 1,
        "time_unit": "ms",
        "label": f"{row.impl}: {where}" if where else row.impl,
    }


def _figures(row: Row, ms: float, baseline_ms: float | None) -> Entry:
    # Tools require `cpu_time`, which means nothing for a kernel; it repeats the time.
    figures = {"real_time": ms, "cpu_time": ms, "speedup": baseline_ms and baseline_ms / ms}
    if row.flops:
        figures["TFlops"] = row.flops / ms / 1e9
        figures["jax_TFlops"] = baseline_ms and row.flops / baseline_ms / 1e9
    if row.bytes:
        figures["bytes_per_second"] = row.bytes / ms * 1e3
    return {name: value for name, value in figures.items() if value is not None}


def _aggregates(common: Entry, rounds: Sequence[Entry]) -> Iterator[Entry]:
    functions: dict[str, Callable[[list[float]], float]] = {
        "mean": statistics.fmean,
        "median": statistics.median,
        "stddev": statistics.stdev,
        "cv": lambda values: statistics.stdev(values) / statistics.fmean(values),
    }
    for name, function in functions.items():
        yield {key: value for key, value in common.items() if key != "repetition_index"} | {
            "name": f"{common['name']}_{name}",
            "run_type": "aggregate",
            "aggregate_name": name,
            "aggregate_unit": "percentage" if name == "cv" else "time",
            "iterations": len(rounds),
            **{key: function([one[key] for one in rounds]) for key in rounds[0]},
        }


def as_json(run: Run, listed: Sequence[Entry]) -> str:
    context = summary.flat_context(run.context) | {"executable": "pallas_bench"}
    document = {"context": context | {"json_schema_version": 1}, "benchmarks": listed}
    return json.dumps(document, indent=1) + "\n"


def _in_nanoseconds(entry: Entry) -> Entry:
    """Converts an entry's times. Google's compare.py rounds, so most kernels would take 0 ms."""
    scale = 1 if entry.get("aggregate_unit") == "percentage" else 1e6
    times = {name: entry[name] * scale for name in ("real_time", "cpu_time")}
    return entry | times | {"time_unit": "ns"}


def render(run: Run, form: str, aggregates_only: bool) -> str:
    if form == "console":
        return summary.as_plain_text(run)
    listed = list(map(_in_nanoseconds, entries(run, aggregates_only)))
    if form == "json":
        return as_json(run, listed)
    lines = ([entry.get(column) for column in CSV_COLUMNS] for entry in listed)
    spelled = (["true" if cell is True else cell for cell in line] for line in lines)
    return without_controls(numbers.as_csv([CSV_COLUMNS, *spelled]))
