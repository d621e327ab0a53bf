"""What a gate knows of a Pallas row that has no time: its predicted time and its counts.

Neither has noise, and neither is a measurement.
"""

import dataclasses
from typing import NamedTuple

from pallas_bench.results.prediction import Prediction
from pallas_bench.results.rows import Key, Row
from pallas_bench.results.store import Run

# These judge every kernel. The other counts judge only a kernel that was not simulated.
ALWAYS_JUDGED = ("launches", "xla_launches", "spill_bytes", "serialized")
CODE_COUNTS = (*ALWAYS_JUDGED, "xla_bytes")
COMPILERS = ("jax", "jaxlib", "jax-cuda13-plugin", "jax-cuda12-plugin", "ptxas")


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One full-size row, with the `predictor_hash` of its run."""

    row: Row
    predictor: str | None

    @property
    def code(self) -> dict[str, int]:
        code = self.row.code or {}
        return {name: code[name] for name in CODE_COUNTS if code.get(name) is not None}

    @property
    def simulated(self) -> Prediction | None:
        """The prediction, if the simulator ran any of the row's kernels.

        A cost model never reads the code, so its prediction could not show a change in it.
        """
        prediction = self.row.prediction
        kernels = prediction.get("kernels", ()) if prediction else ()
        return prediction if any(kernel["by"] == "simulator" for kernel in kernels) else None

    @property
    def wholly_predicted(self) -> bool:
        return bool(self.simulated and "refused" not in self.simulated)

    @property
    def refused_launches(self) -> int:
        """How many of the launches have only their roofline for a predicted time."""
        kernels = self.row.prediction.get("kernels", ()) if self.row.prediction else ()
        return sum(kernel["launches"] for kernel in kernels if "refused" in kernel)

    @property
    def refusal(self) -> str:
        """Why a kernel of the row was not simulated."""
        refused = self.row.prediction.get("refused") if self.row.prediction else None
        return refused or "the simulator gave no result"

    def is_same_program(self, other: "Compiled") -> bool:
        return bool(self.row.program_hash) and self.row.program_hash == other.row.program_hash


class Change(NamedTuple):
    name: str
    old: int
    new: int


def of_run(run: Run) -> dict[Key, Compiled]:
    """Returns each of our kernels that was compiled at full size."""
    return {
        row.key: Compiled(row, run.context.get("predictor_hash"))
        for row in run.rows
        if row.ours and row.code
        if not (row.trial or row.stands_in_for or row.failed or row.unfinished)
    }


def counts(old: Compiled, new: Compiled) -> tuple[list[Change], str]:
    """Returns the counts that both runs have, and why the counters are left out, if they are."""
    was, now = old.row, new.row
    before, after, gap = old.code | (was.counters or {}), new.code, ""
    if not now.counters:
        gap = "neither the simulator nor the emulator ran its full size"
    elif not was.counters:
        gap = "the baseline has no counters of the full size, so record it again"
    elif (was.counted_by, was.counted_on) != (now.counted_by, now.counted_on):
        gap = f"it was counted by the {was.counted_by} on {was.counted_on}, and now by the "
        gap += f"{now.counted_by} on {now.counted_on}"
    else:
        after = after | now.counters
    return [Change(name, before[name], after[name]) for name in after if name in before], gap


def why_incomparable(old: Compiled, new: Compiled) -> str | None:
    """Returns why two predicted times could differ, or agree, whatever the change in the code."""
    if not old.predictor:
        return "the baseline is from a release that had no simulator"
    if not old.simulated or new.refused_launches < old.refused_launches:
        return f"it was not simulated in full in the baseline ({old.refusal})"
    if not new.simulated or new.refused_launches > old.refused_launches:
        return f"it is no longer simulated in full ({new.refusal})"
    if old.wholly_predicted != new.wholly_predicted:
        return (
            f"only one run predicted it in full ({(new if old.wholly_predicted else old).refusal})"
        )
    if old.predictor != new.predictor:
        return "its code has changed, and so have the simulator or the card's rates"
    return None


def compiler_changes(old: Run, new: Run) -> list[str]:
    """Lists the compilers whose versions differ, since that alone can change a kernel's code."""
    before, after = (run.context.get("versions") or {} for run in (old, new))
    return [
        f"{name} {before.get(name, 'unknown')} -> {after.get(name, 'unknown')}"
        for name in COMPILERS
        if before.get(name) != after.get(name)
    ]
