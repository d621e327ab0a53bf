"""The counts by which a Pallas row is judged where it has no time. None of them has noise."""

import dataclasses
from typing import NamedTuple

from pallas_bench.results.rows import Key
from pallas_bench.results.store import Run

CODE_COUNTS = ("launches", "xla_launches", "xla_bytes", "spill_bytes", "serialized")
COMPILERS = ("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "ptxas")


@dataclasses.dataclass(frozen=True)
class Counts:
    code: dict[str, int]  # At full size.
    counters: dict[str, int]  # From the emulator, at the size `counted_on`.
    counted_on: str | None


class Change(NamedTuple):
    name: str
    old: int
    new: int


def of_run(run: Run) -> dict[Key, Counts]:
    """Returns the counts of each of our full-size kernels, with the counters of its stand-in."""
    rows = [row for row in run.rows if row.ours and not row.trial]
    # A stand-in was run whole, so its counters replace those of a sample of the full size.
    counted = sorted((row for row in rows if row.counters), key=lambda row: bool(row.stands_in_for))
    emulated = {row.full_size_key: row for row in counted}
    found = {}
    for row in rows:
        if row.code and not (row.stands_in_for or row.failed or row.unfinished):
            code = {name: row.code[name] for name in CODE_COUNTS if row.code.get(name) is not None}
            ran = emulated.get(row.key, row)
            found[row.key] = Counts(code, ran.counters or {}, ran.counted_on)
    return found


def changes(old: Counts, new: Counts) -> tuple[list[Change], str]:
    """Returns the counts that both runs have, and why the emulator's are missing, if they are."""
    before, after, gap = old.code | old.counters, new.code, ""
    if not new.counters:
        gap = "the emulator did not run it, or a stand-in"
    elif not old.counters:
        gap = "the baseline has no counters, so record it again"
    elif old.counted_on != new.counted_on:
        gap = f"its stand-in changed from {old.counted_on} to {new.counted_on}"
    else:
        after = new.counters | after
    return [Change(name, before[name], after[name]) for name in after if name in before], gap


def compiler_changes(old: Run, new: Run) -> list[str]:
    """Lists the compilers whose versions differ, since that alone can move a kernel's counts."""
    before, after = (run.context.get("versions") or {} for run in (old, new))
    return [
        f"{name} {before.get(name, 'unknown')} -> {after.get(name, 'unknown')}"
        for name in COMPILERS
        if before.get(name) != after.get(name)
    ]
