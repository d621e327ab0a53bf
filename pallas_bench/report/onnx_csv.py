"""The onnx suite's times: a model a line, and a back end a column."""

import csv
import io

from pallas_bench.report.summary import csv_cell
from pallas_bench.results.rows import by_case
from pallas_bench.results.store import Run

FILE_NAME = "onnx_inference_speed.csv"


def as_csv(run: Run) -> str | None:
    """In milliseconds. A row with no time leaves its cell empty; a run with no model gives None."""
    rows = [row for row in run.rows if row.suite == "onnx" and "model" in row.extra]
    if not rows:
        return None
    backends = list(dict.fromkeys(row.impl for row in rows))
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["model", "shape", *(csv_cell(f"{name}_ms") for name in backends)])
    for group in by_case(rows).values():
        times = {row.impl: row.time_ms for row in group}
        cells = [group[0].extra["model"], group[0].shape, *map(times.get, backends)]
        writer.writerow(map(csv_cell, cells))
    return output.getvalue()
