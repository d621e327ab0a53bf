"""The tables of `--mode=inspect`. Nothing in them is measured."""

from collections.abc import Iterator, Sequence

from pallas_bench.report import breakdown, cells, extras, forecast_tables, forecasts
from pallas_bench.report.table import Line, Table
from pallas_bench.results import Row, Run, numbers

MAX_SOURCE = 88


def tables(run: Run, rows: Sequence[Row]) -> list[Table]:
    card, found = run.compiled_for(rows), forecasts.among(rows)
    predicted = [forecast_tables.every_row(run, found), *breakdown.in_full(found)]
    why, *counted = (make(card, rows) for make in (_why, _costliest, _machine_code, _counts))
    if any(row.failed for row in rows):  # Only this table shows a failure.
        return [why, *predicted, *counted]
    return [*predicted, why, *counted]


def _why(card: str, rows: Sequence[Row]) -> Table:
    def line(row: Row) -> Line:
        if not (code := row.code):
            return cells.line(row)
        counters, blocks = row.counters or {}, code.get("blocks_per_sm")
        moved = counters.get("global_bytes")
        return cells.line(
            row,
            numbers.percent(code.get("occupancy")),
            f"{blocks:.3g} x {code['threads']}" if blocks is not None else "",
            code.get("occupancy_limit", ""),
            numbers.ratio(moved / row.least_bytes if moved and row.least_bytes else None),
            *(numbers.count(counters.get(name)) for name in ("excess_sectors", "bank_conflicts")),
            "" if row.counted_on == row.shape else row.counted_on or "",
        )

    legend = {
        "occupancy": "the share of an SM's threads that the full-size launch can fill. A "
        "warp-specialised kernel is meant to have one block on each.",
        "per SM": "blocks x threads.",
        "bytes": "what the kernels ask of global memory, over the inputs and outputs once. The L2 "
        "cache serves some of the rest.",
        "uncoalesced": "32-byte sectors that warps touch beyond those that their bytes would fill.",
        "conflicts": "extra passes over shared memory's banks.",
        "counted on": "what the three columns before are for, if not the full size.",
    }
    columns = [">occupancy", ">per SM", "limited by", ">bytes", ">uncoalesced", ">conflicts"]
    shown = [row for row in rows if row.kind == "pallas" or row.failed]
    title = f"what may slow it on {card}. Not run on a GPU."
    return cells.table(title, [*columns, "counted on"], shown, line, legend, notes=False)


def _costliest(card: str, rows: Sequence[Row]) -> Table:
    def lines(row: Row) -> Iterator[Line]:
        for index, one in enumerate(row.costliest or ()):
            counts = (one[name] for name in ("instructions", "excess_sectors", "bank_conflicts"))
            shown = [numbers.percent(one["share"]), *map(numbers.count, counts)]
            source = extras.printable(one["source"][:MAX_SOURCE])
            yield Line(["" if index else row.impl, cells.site(one["site"]), *shown], source)

    legend = {"share": "of the instructions, uncoalesced sectors and conflicts, taken together."}
    return cells.table(
        "the costliest lines, by their counts. These are not times.",
        ["line", ">share", ">instructions", ">uncoalesced", ">conflicts"],
        [row for row in rows if row.costliest],
        lines,
        legend,
        notes=False,
    )


def _machine_code(card: str, rows: Sequence[Row]) -> Table:
    def line(row: Row) -> Line:
        code = row.code or {}
        loops = (numbers.figure(code[k]) for k in ("instructions_per_mflop", "loader_instructions"))
        bits = f"{code['load_bits']}-bit" if code.get("load_bits") else ""
        loads = "TMA" if code["tma_loads"] else bits
        return Line([row.impl, cells.config(row), *cells.code(row), loads, *loops])

    legend = {
        "loads": "the widest from global memory.",
        "per MFLOP": "instructions in a compute warp's main loop. Compare only at equal tiles.",
        "per load": "instructions in a producer warp's loop, per TMA load.",
    }
    return cells.table(
        f"machine code for {card}",
        ["config", *cells.CODE_COLUMNS, "loads", ">per MFLOP", ">per load"],
        [row for row in rows if row.kind == "pallas" and row.code],
        line,
        legend,
        ["code/ in the run folder has the PTX, SASS and ptxas log, and the baseline's HLO."],
    )


def _counts(card: str, rows: Sequence[Row]) -> Table:
    def line(row: Row) -> Line:
        code, counters = row.code or {}, row.counters or {}
        shown = [f"{code['launches']:,}", f"{code['xla_launches']:,}"]
        shown += [numbers.memory(code["xla_bytes"]) if code["xla_bytes"] else "0"]
        if counters:
            shown += [f"{counters['instructions']:,}", numbers.memory(counters["global_bytes"])]
            shown += [f"{counters['barriers']:,}"]
        return Line([row.impl, *shown])

    legend = {
        "launches": "in one call at full size; then XLA's among them, and the bytes they move.",
        "instructions": "what all warps issue; then their bytes and their waits.",
    }
    return cells.table(
        f"counts for {card}. These are not times.",
        [">launches", ">XLA's", ">they move", ">instructions", ">global", ">barriers"],
        [row for row in rows if "launches" in (row.code or {})],
        line,
        legend,
        notes=False,
    )
