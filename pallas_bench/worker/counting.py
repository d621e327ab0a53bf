"""Gives a row the counts of its full size, and the lines of its kernels that cost the most."""

from typing import Any, Literal

from pallas_bench.case import Case, tree_bytes
from pallas_bench.emulator.counters import Tally
from pallas_bench.predict import sites
from pallas_bench.results import Row

MAX_LINES = 5
# Each takes a warp one issue slot, or one more pass through a cache or shared memory.
COSTS = ("instructions", "excess_sectors", "bank_conflicts")


def fill(
    row: Row,
    tally: Tally,
    case: Case,
    output: Any,
    by: Literal["simulator", "emulator"],
    sampled: bool = False,
) -> None:
    # A stand-in's counts would mislead: it may read once what the full size reads fifty times.
    if row.stands_in_for or not tally.totals:
        return
    row.counters, row.counted_by, row.sampled = tally.totals, by, sampled
    row.counted_on = f"a sample of {case.shape}" if sampled else case.shape
    row.least_bytes = row.bytes or tree_bytes((case.inputs, output))
    costs = {site: sum(map(counts.__getitem__, COSTS)) for site, counts in tally.by_site.items()}
    row.costliest = [
        {
            "site": sites.shortened(site),
            "source": sites.source_line(site),
            "share": costs[site] / sum(costs.values()),
            **{name: round(tally.by_site[site][name]) for name in COSTS},
        }
        for site in sorted(filter(costs.get, costs), key=lambda site: -costs[site])[:MAX_LINES]
    ]
