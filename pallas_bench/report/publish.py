"""Writes every report of a run. If one cannot be written, the others still are."""

import contextlib
import pathlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_bench import suites
from pallas_bench.errors import cause_of
from pallas_bench.report import events, gates, google_benchmark, plots, summary
from pallas_bench.results.store import Run
from pallas_kernels.files import write_atomically


class Unwritten(NamedTuple):
    """A report that could not be written."""

    name: str
    cause: str


def publish(
    run: Run, folder: pathlib.Path, findings: Sequence[gates.Finding] = ()
) -> list[Unwritten]:
    """Fills the run folder, and adds the run to the TensorBoard of the logdir around it."""
    failures: list[Unwritten] = []

    @contextlib.contextmanager
    def writing(name: str) -> Iterator[pathlib.Path]:
        try:
            yield folder / name
        except Exception as error:
            failures.append(Unwritten(name, cause_of(error)))

    with writing("summary.md") as path:
        context = f"### Context\n\n{summary.context_markdown(run)}"
        page = summary.markdown(run, gates.tables_markdown(findings))
        write_atomically(path, f"{page}\n{context}")
    with writing("results.csv") as path:
        write_atomically(path, summary.as_csv(run))
    with writing("medians.json") as path:
        write_atomically(path, google_benchmark.as_json(run, google_benchmark.medians(run)))
    for suite, rows in run.by_suite().items():
        if declared := suites.declaration(suite, run.flags):
            with writing(f"the files of {suite}"):
                for name, text in declared.files(rows).items():
                    write_atomically(folder / name, text)
    images = {}
    for name, draw in plots.plots(run).items():
        with writing(name) as path:
            images[name] = draw()
            write_atomically(path, images[name])
    with writing("TensorBoard's events"):
        events.write(folder.parent, run, images, again=True)
    return failures
