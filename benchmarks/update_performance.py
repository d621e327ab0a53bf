"""Writes runs' figures into docs/performance.md: `python benchmarks/update_performance.py RUN`.

A benchmark run fills the last two cells of each headline, and says which run they are from. A run
with `--mode=inspect` fills the floor, the predictions and the counts of instructions.
"""

import pathlib
import re
from collections.abc import Sequence

from absl import flags

from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError
from pallas_bench.report import extras, table
from pallas_bench.results import numbers, store, verdicts
from pallas_bench.suites.headlines import HEADLINES
from pallas_kernels.files import write_atomically

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "performance.md"
UNITS = {"tflops": "TFLOP/s", "gbps": "GB/s"}
PROVENANCE = re.compile(r"^\*\*Measured:\*\* .*$", re.MULTILINE)


def updated(page: str, runs: Sequence[store.Run]) -> str:
    """Returns the page with new times.

    Every measured cell is replaced, so that none outlives the line that names its run.
    """
    rows = {row.key: row for run in runs for row in run.rows if verdicts.timed(row)}
    if not any(headline.key in rows for headline in HEADLINES):
        raise UsageError("no row of the page was timed")
    lines = page.split("\n")
    for headline in HEADLINES:
        cells = ["", ""]
        if row := rows.get(headline.key):
            rate = numbers.figure((vars(row) | row.extra)[headline.rate])
            unit = UNITS.get(headline.rate) or extras.heading(headline.rate)
            flagged = " (flagged)" if row.warnings else ""
            cells[0] = f"{numbers.duration(row.time_ms)}, {rate} {unit}{flagged}"
            cells[1] = numbers.ratio(row.speedup)
        _fill(lines, headline.title, -2, cells)
    provenance = "; ".join(dict.fromkeys(map(_provenance, runs)))
    return PROVENANCE.sub(lambda _: f"**Measured:** {provenance}.", "\n".join(lines))


def inspected(page: str, runs: Sequence[store.Run]) -> str:
    """Returns the page with new floors, predictions and counts of instructions."""
    rows = {row.key: row for run in runs for row in run.rows if row.code}
    if not (found := [headline for headline in HEADLINES if headline.key in rows]):
        raise UsageError("no row of the page was compiled")
    lines = page.split("\n")
    for headline in found:
        row = rows[headline.key]
        prediction = row.prediction or {}
        cells = [numbers.duration(row.floor_ms), numbers.duration(prediction.get("time_ms"))]
        cells.append(numbers.percent(prediction.get("slot_use")))
        pair = [
            rows.get(headline.key._replace(impl=impl)) for impl in ("pallas_as_jax", "jax_pallas")
        ]
        for key in ("instructions_per_mflop", "loader_instructions"):
            counts = [f"{x.code[key]:.0f}" for x in pair if x and x.code and x.code[key]]
            cells.append(" / ".join(counts) if len(counts) == 2 else "")
        _fill(lines, headline.title, 2, cells, spare=2)
    return "\n".join(lines)


def _fill(lines: list[str], title: str, start: int, cells: Sequence[str], spare: int = 0) -> None:
    """Writes as many cells from column `start` on as fit before the last `spare` columns."""
    found = [i for i, line in enumerate(lines) if line.startswith(f"| {title} |")]
    if len(found) != 1:
        raise UsageError(f"the page needs one table line for {title!r}")
    old = [cell.strip() for cell in lines[found[0]].split("|")[1:-1]]
    for column, cell in zip(range(start % len(old), len(old) - spare), cells, strict=False):
        old[column] = cell
    lines[found[0]] = "".join(f"| {cell} " if cell else "| " for cell in old) + "|"


def _provenance(run: store.Run) -> str:
    context = run.context
    return table.escape(
        f"on {context['device']}, {str(context.get('date'))[:10]}, "
        f"at commit {(context.get('commit') or 'unknown')[:7]}, "
        f"with JAX {context.get('versions', {}).get('jax')}"
    )


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    flags.DEFINE_string("page", str(PAGE), "The file to rewrite.", flag_values=values)
    if not (paths := command_line.parse(values, arguments, __doc__)):
        raise UsageError("name at least one run folder or results.json")
    runs = [store.load(path) for path in paths]
    compiled = [run for run in runs if run.context.get("mode") == "inspect"]
    timed = [run for run in runs if run.context.get("mode") != "inspect"]
    for path, run in zip(paths, runs, strict=True):
        if run.context.get("mode") == "inspect":
            if run.compiled_for(run.rows) != "H100":
                raise UsageError(f"{path} was not compiled for an H100, as the page's figures are")
        elif not run.context.get("card") or run.context.get("mode") != "bench":
            raise UsageError(f"{path} is no benchmark run on a Hopper card")
    page = pathlib.Path(values.page)
    text = page.read_text(encoding="utf-8")
    text = inspected(text, compiled) if compiled else text
    write_atomically(page, updated(text, timed) if timed else text)
    print(f"Updated {page}")
    return Exit.OK


if __name__ == "__main__":
    command_line.run(main)
