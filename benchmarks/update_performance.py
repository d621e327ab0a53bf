"""Writes figures into docs/performance.md, and the README's table of headlines.

Usage: python benchmarks/update_performance.py [--predict] [--jobs=N] [RUN...]

`--predict` predicts the headline kernels and the groups of against_published.py, which needs no
card. A RUN with `--mode=inspect` fills the predictions and rooflines of whichever headlines it has.
Both read the published times, from packages that the page names. A benchmark RUN on a card adds
a column of measurements.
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
from pallas_bench.results.rows import Row
from pallas_bench.suites.headlines import HEADLINES, KERNEL_HEADLINES, Headline
from pallas_kernels.files import write_atomically

ROOT = pathlib.Path(__file__).parents[1]
UNITS: dict[str, forecasts.Unit] = {"tflops": "TFLOP/s", "gbps": "GB/s"}
OURS, OVER_XLA, PUBLISHED = "Ours, predicted", "Predicted speedup over XLA", "Best published"
MEASURED = "Ours, measured"
SAMPLE_COLUMNS = ("Problems", "Rival", "Predicted speedup", "At worst")
# The page's lines that the README repeats, each with a name that needs no explanation.
README_NAMES = {
    "bf16, 8192³": "bf16 matmul, 8192³",
    "bf16×int8 packed, 7040×12160×6144": "int8 weights, 7,040 rows",
    "bf16×int8 packed, 64×12160×6144": "int8 weights, 64 rows",
    "Causal attention, forward": "Causal attention",
    "Softmax, 1 GiB, 4,096 wide": "Softmax",
}
README_NOTE = (
    "The published rates are other people's measurements, some of them on other shapes.\n"
    "[Performance](docs/performance.md) has more kernels, and the range of each prediction."
)
README_TABLE = re.compile(r"(?<=<!-- headlines -->\n).*?(?=<!-- /headlines -->)", re.DOTALL)
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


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
        line = f"**Predicted** on {table.escape(_when(runs[0]))}."
        page = re.sub(r"^\*\*Predicted\*\* .*$", lambda _: line, page, flags=re.MULTILINE)
    return page


def _headline_cells(headline: Headline, forecast: forecasts.Forecast | None) -> dict[str, str]:
    unit = UNITS[headline.rate]
    published = _published_rates(headline_times.figures(headline.title))
    cells = {OURS: "", OVER_XLA: "", PUBLISHED: published}
    if not forecast:
        return cells
    if not (rate := dataclasses.replace(forecast, unit=unit).figure):
        return cells | {OURS: forecast.shortfall}
    return cells | {OURS: forecasts.with_range(rate, unit), OVER_XLA: _speedup(forecast.speedup)}


def _published_rates(figures: Sequence[headline_times.Figure]) -> str:
    return ", ".join(f"{x.rate:.0f}{'' if x.same_shape else '†'} ({x.source})" for x in figures)


def _speedup(speedup: Estimate | None) -> str:
    """Writes a speedup with its range, in bold if the whole range is on one side of 1."""
    text = forecasts.ratio_with_range(speedup)
    return f"**{text}**" if speedup and (speedup.low > 1 or speedup.high < 1) else text


def with_groups(page: str, comparisons: Mapping[str, Comparison]) -> str:
    for name, group in comparisons.items():
        cells = dict(zip(SAMPLE_COLUMNS, _sample_cells(group), strict=True))
        page = _filled(page, GROUPS[name].title, cells)
    return page


def _sample_cells(group: Comparison) -> list[str]:
    simulated, drawn = len(group.simulated), len(group.pairs)
    problems = str(drawn) if simulated == drawn else f"{simulated} of {drawn}"
    if not simulated:
        return [problems, "", "not simulated", ""]
    ours, theirs = group.our_seconds, group.published_seconds
    speedup = Estimate(theirs / ours.value, theirs / ours.high, theirs / ours.low)
    mark = "" if all(pair.ours.is_default for pair in group.simulated) else "‡"
    worst = numbers.ratio(1 / group.worst.ratio)
    return [problems, " or ".join(group.projects), _speedup(speedup) + mark, worst]


def with_measurements(page: str, runs: Sequence[store.Run]) -> str:
    """Replaces every measured cell, so that none outlives the line that names its run."""
    rows = {row.key: row for run in runs for row in run.rows if verdicts.timed(row)}
    cells = {one.title: _measured(one, rows[one.key]) for one in HEADLINES if one.key in rows}
    if not cells:
        raise UsageError("no row of the page was timed")
    page = TABLE.sub(lambda found: _with_measured_column(found[0], cells), page)
    sources = dict.fromkeys(f"on {run.device} on {_when(run)}" for run in runs)
    line = f"**Measured** {table.escape('; '.join(sources))}.\n"
    provenance = r"^(\*\*Predicted\*\* .*\n)(\*\*Measured\*\* .*\n)?"
    return re.sub(provenance, lambda found: found[1] + line, page, flags=re.MULTILINE)


def _measured(headline: Headline, row: Row) -> str:
    rate = numbers.figure((vars(row) | row.extra)[headline.rate])
    unit = UNITS.get(headline.rate) or extras.heading(headline.rate)
    cell = f"{numbers.duration(row.time_ms)}, {rate} {unit}"
    cell += f", {numbers.ratio(row.speedup)} XLA" if row.speedup else ""
    return cell + (" (flagged)" if row.warnings else "")


def _with_measured_column(text: str, cells: Mapping[str, str]) -> str:
    """Returns a table with these cells, by title. If it has none of them, it has no such column."""
    header, _, *body = map(_split, text.splitlines())
    lines = [dict(zip(header, line, strict=True)) for line in body]
    return _table([line | {MEASURED: cells.get(line[header[0]], "")} for line in lines])


def with_headlines(readme: str, page: str) -> str:
    """Copies a few of the page's lines into the README, with words in place of its ranges."""
    if not README_TABLE.search(readme):
        raise UsageError("the README needs the lines <!-- headlines --> and <!-- /headlines -->")
    lines = [_readme_line(name, _find(page, title)[1]) for title, name in README_NAMES.items()]
    return README_TABLE.sub(lambda _: f"{_table(lines)}\n{README_NOTE}\n", readme)


def _readme_line(name: str, cells: Mapping[str, str]) -> dict[str, str]:
    ours, speedup = (cells[column].partition(" (")[0] for column in (OURS, OVER_XLA))
    if speedup:
        speedup = speedup.removeprefix("**") if speedup.startswith("**") else "Too close to call"
    published = cells[PUBLISHED].replace("†", "")
    if unit := next((unit for unit in UNITS.values() if ours.endswith(unit)), None):
        published = published.replace(" (", f" {unit} (")
    return {
        "Kernel": name,
        OURS: ours,
        OVER_XLA: speedup,
        PUBLISHED: re.split(r"(?<=\)), ", published)[0],
        MEASURED: cells.get(MEASURED, ""),
    }


def _find(page: str, title: str) -> tuple[str, dict[str, str]]:
    """Returns the page's line with this title, and its cells by the names of their columns."""
    found = [
        (line, dict(zip(_split(block[0]), _split(line), strict=True)))
        for block in map(str.splitlines, TABLE.findall(page))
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


def _table(lines: Sequence[Mapping[str, str]]) -> str:
    """Writes lines of cells as a table, with a column of measurements only if it has any."""
    is_measured = any(line[MEASURED] for line in lines)
    columns = [name for name in lines[0] if name != MEASURED or is_measured]
    body = (_joined([line[name] for name in columns]) for line in lines)
    return "\n".join([_joined(columns), "|---" * len(columns) + "|", *body, ""])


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
