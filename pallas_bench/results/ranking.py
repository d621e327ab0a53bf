"""Ranks the configs of one kernel by their predicted times, where no card has measured them."""

from collections.abc import Iterable, Sequence

from pallas_bench.results import outlook
from pallas_bench.results.rows import Row


def predicted_ms(row: Row) -> float | None:
    """Returns the predicted time of a config that may be ranked by it."""
    if row.failed or row.unfinished or row.status == "unsupported" or row.grave_code_fault:
        return None
    estimate = outlook.time_ms(row.prediction)
    return estimate.value if estimate else None


def by_prediction(rows: Iterable[Row]) -> list[Row]:
    """Returns the rows that can be ranked, the fastest first.

    The simulator's times and a cost model's err in different ways, so they are never mixed.
    """
    usable = list(filter(predicted_ms, rows))
    simulated = [r for r in usable if r.prediction and r.prediction.get("by") == "simulator"]
    return sorted(simulated or usable, key=lambda row: predicted_ms(row) or 0)


def too_close(ranked: Sequence[Row]) -> list[Row]:
    """Returns the rows after the first whose ranges overlap its range."""
    return [
        row
        for row in ranked[1:]
        if outlook.call(row.prediction, ranked[0].prediction) == outlook.TOO_CLOSE
    ]
