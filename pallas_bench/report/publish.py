"""Writes every report of a run."""

import pathlib

from pallas_bench.report import events, plots, summary
from pallas_bench.results.store import Run, write_atomically


def publish(run: Run, folder: pathlib.Path) -> None:
    """Fills the run folder, and adds the run to the TensorBoard of the logdir around it."""
    write_atomically(folder / "results.csv", summary.as_csv(run))
    text = f"{summary.markdown(run)}\n### Context\n\n{summary.context_markdown(run)}"
    write_atomically(folder / "summary.md", text)
    images = plots.plots(run)
    for name, png in images.items():
        (folder / name).write_bytes(png)
    events.write(folder.parent, run, images)
