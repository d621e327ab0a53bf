"""The file of times that the `onnx` suite adds to a run folder."""

from collections.abc import Sequence

from pallas_bench.results import Row, by_case, numbers


def files(rows: Sequence[Row]) -> dict[str, str]:
    """Returns a CSV of milliseconds, with a line for each model and a column for each back end."""
    rows = [row for row in rows if "model" in row.extra]
    backends = list(dict.fromkeys(row.impl for row in rows))
    lines: list[list[str | float | None]] = [
        ["model", "shape", *(f"{name}_ms" for name in backends)]
    ]
    for group in by_case(rows).values():
        times = {row.impl: row.time_ms for row in group}
        lines.append([group[0].extra["model"], group[0].shape, *map(times.get, backends)])
    return {"onnx_inference_speed.csv": numbers.as_csv(lines)} if rows else {}
