"""Writes figures into docs/performance.md, and the README's table of headlines.

Usage: python benchmarks/update_performance.py [--predict] [--jobs=N] [RUN...]

`--predict` predicts the headline kernels and the groups of against_published.py, which needs no
card. A RUN with `--mode=inspect` fills the predictions and rooflines of whichever headlines it has.
Both read the published times, from packages that the page names. A benchmark RUN on a card fills
the measured cells.
"""

import dataclasses
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import against_published
from absl import flags
from published import headline_times
from published.comparison import Comparison
from published.groups import GROUPS

import pallas_bench
from pallas_bench.case import BASELINE
from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError
from pallas_bench.report import extras, forecasts, table
from pallas_bench.results import numbers, store, verdicts
from pallas_bench.results.outlook import Estimate
from pallas_bench.suites.headlines import HEADLINES, KERNEL_HEADLINES, Headline
from pallas_kernels.files import write_atomically

ROOT = pathlib.Path(__file__).parents[1]
UNITS: dict[str, forecasts.Unit] = {"tflops": "TFLOP/s", "gbps": "GB/s"}
OURS, PUBLISHED, LIMIT, MEASURED = "Ours, predicted", "Best published", "Bound by", "Ours, measured"
OVER_PUBLISHED, OVER_XLA = "Predicted speedup over that", "Predicted speedup over XLA"
WRITTEN_BY_PREDICTIONS = (OURS, PUBLISHED, OVER_PUBLISHED, OVER_XLA, LIMIT)
README_COLUMNS = ("Case", OURS, PUBLISHED, OVER_PUBLISHED, OVER_XLA, MEASURED)
README_TITLES = (
    "bf16×int8 packed, 7040×12160×6144",
    "bf16×int8 packed, 64×12160×6144",
    "bf16, 8192³",
    "tf32, 1024³",
    "Causal attention, forward",
    "Softmax, 1 GiB, 4,096 wide",
)
README_NOTE = (
    "Each prediction has its range in brackets, and is too close to call if that includes 1x. The "
    "published figures are other people's measurements of their own kernels, and those with a † "
    "may be for another shape. [Performance](docs/performance.md) has the whole table."
)
README_TABLE = re.compile(r"(?<=<!-- headlines -->\n).*?(?=<!-- /headlines -->)", re.DOTALL)


def predict(logdir: str) -> Iterator[store.Run]:
    """Compiles, checks and predicts only the headline kernels and their baselines."""
    for impl in dict.fromkeys(headline.impl for headline in KERNEL_HEADLINES):
        chosen = [headline for headline in KERNEL_HEADLINES if headline.impl == impl]
        rows = pallas_bench.run(
            suite=list(dict.fromkeys(headline.suite for headline in chosen)),
            benchmark_filter="|".join(f"^{re.escape(headline.case)}$" for headline in chosen),
            impls=[BASELINE, impl],
            mode="inspect",
            device="cpu",
            card="h100",
            tuning_cache="off",
            logdir=logdir,
        )
        if failed := [row for row in rows if row.failed]:
            raise UsageError(f"{failed[0].impl} on {failed[0].case}: {failed[0].message}")
        assert rows.folder
        yield store.load(rows.folder)


def with_predictions(page: str, runs: Sequence[store.Run]) -> str:
    rows = {row.key: row for run in runs for row in run.rows if row.code}
    if not (compiled := [headline for headline in HEADLINES if headline.key in rows]):
        raise UsageError("no row of the page was compiled")
    found = {one.row.key: one for run in runs for one in forecasts.among(run.rows)}
    for headline in compiled:
        if headline in KERNEL_HEADLINES:
            cells = _headline_cells(headline, found.get(headline.key))
        else:
            cells = {"Roofline": numbers.duration(rows[headline.key].floor_ms)}
        page = _filled(page, headline.title, cells)
    if any(headline in KERNEL_HEADLINES for headline in compiled):
        page = _with_provenance(page, "Predicted", [_when(runs[0])])
    return page


def _headline_cells(headline: Headline, forecast: forecasts.Forecast | None) -> dict[str, str]:
    unit, figures = UNITS[headline.rate], headline_times.figures(headline.title)
    cells = dict.fromkeys(WRITTEN_BY_PREDICTIONS, "")
    cells[PUBLISHED] = "; ".join(_published_rate(figure, unit) for figure in figures)
    if headline_times.repeats_the_line_above(headline.title):
        cells[PUBLISHED] = "As above"
    if not forecast:
        return cells
    if not (rate := dataclasses.replace(forecast, unit=unit).figure):
        return cells | {OURS: forecast.shortfall}
    if figures:
        speedup = Estimate(*(ours / figures[0].rate for ours in rate))
        same_shape = figures[0].same_shape
        cells[OVER_PUBLISHED] = (
            _judged(speedup) if same_shape else f"{forecasts.ratio_with_range(speedup)} †"
        )
    return cells | {
        OURS: forecasts.with_range(rate, unit),
        OVER_XLA: _judged(forecast.speedup) if forecast.speedup else "",
        LIMIT: table.escape(forecast.prediction["limit"]),
    }


def _published_rate(figure: headline_times.Figure, unit: str) -> str:
    mark = "" if figure.same_shape else " †"
    return f"{figure.source}: {figure.rate:.0f} {unit}{mark}"


def _judged(speedup: Estimate) -> str:
    """Writes a speedup with its range, and says whether the whole range is on one side of 1."""
    verdict = "**Ahead**" if speedup.low > 1 else "**Behind**" if speedup.high < 1 else "Too close"
    return f"{verdict}: {forecasts.ratio_with_range(speedup)}"


def with_groups(page: str, comparisons: Mapping[str, Comparison]) -> str:
    for name, group in comparisons.items():
        page = _filled(page, GROUPS[name].title, _group_cells(group))
    return page


def _group_cells(group: Comparison) -> dict[str, str]:
    cells = dict.fromkeys(WRITTEN_BY_PREDICTIONS, "")
    if not group.simulated:
        return cells | {OURS: "not simulated"}
    ours, theirs = group.our_seconds, group.published_seconds
    speedup = Estimate(theirs / ours.value, theirs / ours.high, theirs / ours.low)
    microseconds = Estimate(*(1e6 * seconds for seconds in ours))
    mark = "" if all(pair.ours.is_default for pair in group.simulated) else " ‡"
    published = f"{' or '.join(group.sources)}: {_microseconds(theirs)}"
    if group.fastest_seconds:
        published += f" ({_microseconds(group.fastest_seconds)} in its fastest runs)"
    published += f", in a sample of {len(group.simulated)}"
    if refused := len(group.pairs) - len(group.simulated):
        published += f", without {refused} that cannot be simulated"
    limit = table.escape(group.usual_limit)
    if spilling := sum(pair.ours.spill_bytes > 0 for pair in group.pairs):
        limit += f"; spills in {spilling}"
    return cells | {
        OURS: forecasts.with_range(microseconds, "µs") + mark,
        PUBLISHED: published,
        OVER_PUBLISHED: f"{_judged(speedup)}, at worst {numbers.ratio(1 / group.worst.ratio)}",
        LIMIT: limit,
    }


def _microseconds(seconds: float) -> str:
    return f"{numbers.figure(1e6 * seconds).replace(',', '')} µs"


def with_measurements(page: str, runs: Sequence[store.Run]) -> str:
    """Replaces every measured cell, so that none outlives the line that names its run."""
    rows = {row.key: row for run in runs for row in run.rows if verdicts.timed(row)}
    if not any(headline.key in rows for headline in HEADLINES):
        raise UsageError("no row of the page was timed")
    for headline in HEADLINES:
        cell = ""
        if row := rows.get(headline.key):
            rate = numbers.figure((vars(row) | row.extra)[headline.rate])
            unit = UNITS.get(headline.rate) or extras.heading(headline.rate)
            cell = f"{numbers.duration(row.time_ms)}, {rate} {unit}"
            cell += f", {numbers.ratio(row.speedup)} XLA" if row.speedup else ""
            cell += " (flagged)" if row.warnings else ""
        page = _filled(page, headline.title, {MEASURED: cell})
    return _with_provenance(page, "Measured", [f"on {run.device}, {_when(run)}" for run in runs])


def with_headlines(readme: str, page: str) -> str:
    """Copies a few of the page's lines into the README, without the columns that are empty."""
    if not README_TABLE.search(readme):
        raise UsageError("the README needs the lines <!-- headlines --> and <!-- /headlines -->")
    lines = [_find(page, title)[1] for title in README_TITLES]
    columns = [name for name in README_COLUMNS if any(line[name] for line in lines)]
    body = [_joined([line[name] for name in columns]) for line in lines]
    written = "\n".join([_joined(columns), "|---" * len(columns) + "|", *body, "", README_NOTE, ""])
    return README_TABLE.sub(lambda _: written, readme)


def _find(page: str, title: str) -> tuple[str, dict[str, str]]:
    """Returns the page's line with this title, and its cells by the names of their columns."""
    found = [
        (line, dict(zip(_split(block[0]), _split(line), strict=True)))
        for block in map(str.splitlines, re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE))
        for line in block
        if line.startswith(f"| {title} |")
    ]
    if len(found) != 1:
        raise UsageError(f"the page needs one table line for {title!r}")
    return found[0]


def _filled(page: str, title: str, cells: Mapping[str, str]) -> str:
    """Writes those of the cells for which the line's table has a column."""
    line, old = _find(page, title)
    return page.replace(line, _joined([cells.get(name, cell) for name, cell in old.items()]))


def _split(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("|")[1:-1]]


def _joined(cells: Sequence[str]) -> str:
    return "".join(f"| {cell} " if cell else "| " for cell in cells) + "|"


def _with_provenance(page: str, word: str, sources: Sequence[str]) -> str:
    line = f"**{word}:** {table.escape('; '.join(dict.fromkeys(sources)))}."
    return re.sub(rf"^\*\*{word}:\*\* .*$", lambda _: line, page, flags=re.MULTILINE)


def _when(run: store.Run) -> str:
    date, commit = str(run.context.get("date"))[:10], run.context.get("commit") or "unknown"
    return f"{date}, at commit {commit[:7]}, with JAX {run.context.get('versions', {}).get('jax')}"


def _load(path: str) -> store.Run:
    run = store.load(path)
    if run.context.get("mode") == "inspect":
        if run.compiled_for(run.rows) != "H100":
            raise UsageError(f"{path} was not compiled for an H100, as the page's figures are")
    elif not run.context.get("card") or run.context.get("mode") != "bench":
        raise UsageError(f"{path} is no benchmark run on a Hopper card")
    return run


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_bool("predict", False, "Predict every kernel on the page.", flag_values=values)
    against_published.define_sample_flags(values)
    for name, path in (("page", "docs/performance.md"), ("readme", "README.md")):
        flags.DEFINE_string(name, str(ROOT / path), "A file to rewrite.", flag_values=values)
    runs = [_load(path) for path in command_line.parse(values, arguments, __doc__)]
    if not (runs or values.predict):
        raise UsageError("give --predict, or name at least one run folder or results.json")
    comparisons = {}
    if values.predict:
        samples = {name: group.sample()[: values.first] for name, group in GROUPS.items()}
        comparisons = against_published.compare(samples, values)
        with tempfile.TemporaryDirectory() as logdir:
            runs += predict(logdir)
    page, readme = pathlib.Path(values.page), pathlib.Path(values.readme)
    text = with_groups(page.read_text(encoding="utf-8"), comparisons)
    if compiled := [run for run in runs if run.context.get("mode") == "inspect"]:
        text = with_predictions(text, compiled)
    if timed := [run for run in runs if run.context.get("mode") != "inspect"]:
        text = with_measurements(text, timed)
    write_atomically(readme, with_headlines(readme.read_text(encoding="utf-8"), text))
    write_atomically(page, text)
    print(f"Updated {page} and {readme}")
    return Exit.OK


if __name__ == "__main__":
    command_line.run(main)
