"""The predicted figures that every report shows: each row's rate, and its call against XLA."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal

from pallas_bench.case import BASELINE
from pallas_bench.report import kernels
from pallas_bench.results import Row, Run, by_case, numbers, outlook
from pallas_bench.results.outlook import Estimate
from pallas_bench.results.prediction import Prediction
from pallas_kernels.hardware import CARDS, H100

type Unit = Literal["TFLOP/s", "GB/s", "µs"]

ROOFLINE_ONLY, INCOMPLETE = "roofline only", "incomplete"


@dataclasses.dataclass(frozen=True)
class Forecast:
    """A full-size row's prediction, with the unit and the baseline of its case."""

    row: Row
    prediction: Prediction
    unit: Unit
    baseline: "Forecast | None" = None

    @property
    def time_ms(self) -> Estimate | None:
        return outlook.time_ms(self.prediction)

    @property
    def figure(self) -> Estimate | None:
        """The prediction in the case's unit, or None if it is only the roofline."""
        if self.unit == "TFLOP/s":
            return outlook.tflops(self.row)
        if self.unit == "GB/s":
            return outlook.gbps(self.row)
        return Estimate(*(1e3 * ms for ms in self.time_ms)) if self.time_ms else None

    @property
    def speedup(self) -> Estimate | None:
        return outlook.speedup(self.prediction, self.baseline.prediction) if self.baseline else None

    @property
    def call(self) -> outlook.Call | None:
        return outlook.call(self.prediction, self.baseline.prediction) if self.baseline else None

    @property
    def roofline_share(self) -> float | None:
        """The roofline's time over the predicted time."""
        floor = self.row.floor_ms
        return floor / self.time_ms.value if floor and self.time_ms else None

    @property
    def is_library(self) -> bool:
        """Whether this is a rival such as cuDNN, which XLA does not choose by default."""
        return self.row.kind != "pallas" and self.row.impl != BASELINE

    @property
    def by_cost_model(self) -> bool:
        """Whether this is a kernel's time from the model that chooses configs, and not its code."""
        simulated = self.prediction.get("by") == "simulator"
        return self.row.kind == "pallas" and not (simulated or self.prediction.get("refused"))

    @property
    def shortfall(self) -> str:
        """What stands in place of a figure, if the prediction has none."""
        if not self.prediction.get("refused"):
            return ""
        # With every kernel predicted, it is the number of launches that is unknown.
        launched = self.prediction.get("kernels")
        whole = launched and not any(kernel.get("refused") for kernel in launched)
        return INCOMPLETE if whole else ROOFLINE_ONLY

    @property
    def refusal(self) -> str | None:
        """A sentence that names what the simulator does not model, if it refused."""
        if not (refused := self.prediction.get("refused")):
            return None
        time = numbers.duration(self.prediction["time_ms"])
        return f"{self.shortfall}, {time}: {refused.rstrip('.')}"


def among(rows: Iterable[Row]) -> list[Forecast]:
    """Returns the forecast of each full-size row that has one. A row that failed has none."""
    rows = list(rows)
    failed = {row.full_size_key for row in rows if row.failed}
    kept = [r for r in rows if _is_forecast(r) and not r.stands_in_for and r.key not in failed]
    found = []
    for group in by_case(kept).values():
        group.sort(key=lambda row: row.impl != BASELINE)
        unit = _unit(group)
        plain = [Forecast(row, row.prediction, unit) for row in group if row.prediction]
        baseline = next((one for one in plain if one.row.impl == BASELINE), None)
        found += [
            one if one is baseline else dataclasses.replace(one, baseline=baseline) for one in plain
        ]
    return found


def ours(rows: Iterable[Row]) -> list[Forecast]:
    return [one for one in among(rows) if one.row.ours]


def _is_forecast(row: Row) -> bool:
    if row.status == "unsupported" or not row.prediction:
        return False
    return bool(outlook.time_ms(row.prediction) or row.prediction.get("refused"))


def cost_model_ms(row: Row) -> float | None:
    """Returns the time that an earlier release's cost model gave a row. It has no range."""
    return row.prediction["time_ms"] if row.prediction and not _is_forecast(row) else None


def _unit(group: Sequence[Row]) -> Unit:
    """Chooses one unit for a case, in which its rows do the same work and so can be compared."""
    row = group[0]
    has_flops = all(other.flops for other in group) and len({r.flops for r in group}) == 1
    has_bytes = all(other.bytes for other in group) and len({r.bytes for r in group}) == 1
    if has_bytes and not (has_flops and _is_compute_bound(row)):
        return "GB/s"
    return "TFLOP/s" if has_flops else "µs"


def _is_compute_bound(row: Row) -> bool:
    card = CARDS.get(row.prediction.get("card", "") if row.prediction else "", H100)
    flops_per_byte = 1e3 * card.sustained_tflops * card.rate(row.precision) / card.sustained_gbps
    return (row.flops or 0) >= flops_per_byte * (row.bytes or 0)


def mean_speedup(found: Iterable[Forecast]) -> Estimate | None:
    """Returns the geometric mean of the speedups, and of each end of their ranges.

    The range does not narrow with more rows, since similar kernels are mispredicted alike.
    """
    speedups = [one.speedup for one in found if one.speedup]
    means = [kernels.geometric_mean(column) or 0 for column in zip(*speedups, strict=True)]
    return Estimate(*means) if means else None


def misses(run: Run, rows: Iterable[Row]) -> list[tuple[Row, outlook.Miss]]:
    """Returns the rows that the run's card timed, each with how far its prediction was off."""
    card = (run.context.get("card") or {}).get("name")
    found = ((row, outlook.miss(row, card)) for row in rows if not row.trial and not row.failed)
    return [(row, miss) for row, miss in found if miss]


def card_name(run: Run, found: Iterable[Forecast]) -> str:
    cards = {one.prediction.get("card", run.target) for one in found} or {run.target}
    return " and ".join(sorted(cards)).upper()


def with_range(estimate: Estimate | None, unit: str = "") -> str:
    """Writes a figure as "745 TFLOP/s (680-810)", with no commas so that it stays narrow."""
    if not estimate:
        return ""
    value, low, high = (numbers.figure(one).replace(",", "") for one in estimate)
    return f"{value} {unit} ({low}-{high})" if unit else f"{value} ({low}-{high})"


def ratio_with_range(estimate: Estimate | None) -> str:
    if not estimate:
        return ""
    value, low, high = map(numbers.ratio, estimate)
    return f"{value} ({low.removesuffix('x')}-{high.removesuffix('x')})"
