"""Which rows failed. A kernel has failed if its stand-in has, however its full size fared."""

from collections.abc import Sequence

from pallas_bench.results.rows import Row


def of(row: Row, stand_in: Row | None) -> Row | None:
    """Returns whichever of a kernel's two rows to report as its failure, if either failed.

    If both failed, a full size that ran without a card gives way to the stand-in, which is easier
    to debug. Otherwise the full size is reported.
    """
    if stand_in and stand_in.failed and (row.interpreted or not row.failed):
        return stand_in.ended(stand_in.status, f"on {stand_in.shape}, {stand_in.message}")
    return row if row.failed else None


def among(rows: Sequence[Row]) -> list[Row]:
    """Returns the rows that failed, with one for each kernel. Peers and XLA's rows come last."""
    full_sizes = {row.key for row in rows}
    stand_ins = {
        row.full_size_key: row
        for row in rows
        if row.kind == "pallas" and row.stands_in_for and row.full_size_key in full_sizes
    }
    paired = {row.key for row in stand_ins.values()}
    found = (of(row, stand_ins.get(row.key)) for row in rows if row.key not in paired)
    return sorted(filter(None, found), key=lambda row: not row.ours)
