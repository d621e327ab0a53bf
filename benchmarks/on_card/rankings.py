"""The jobs that time good and bad configs of one kernel, to test how predictions rank them.

The published times that predictions are fitted to are all of winning configs, so they cannot.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from on_card import runs
from on_card.steps import JobContext, Result
from pallas_bench.report import forecasts
from pallas_bench.results import ranking, store
from pallas_bench.results.rows import Row

MIN_CONFIGS = 3  # Two configs always have a rank correlation of 1 or -1.


class Sweep(NamedTuple):
    """A headline case, and values for some fields of its config. Every combination is timed."""

    case: str
    fields: Mapping[str, Sequence[int | bool]]

    def flags(self) -> list[str]:
        headline = runs.KERNELS[self.case]
        configs = (
            f"--config={name}={','.join(map(str, values))}" for name, values in self.fields.items()
        )
        return [*runs.flags_for([headline]), f"--impls={headline.impl}", *configs]

    def shortened(self) -> "Sweep":
        """Returns the sweep in which only the first field varies, over two values."""
        first = next(iter(self.fields))
        fields = {name: values[-1:] for name, values in self.fields.items()}
        return Sweep(self.case, fields | {first: self.fields[first][-2:]})


SWEEPS = {
    "bf16": Sweep(
        "bf16_matmul_m=4096,n=4096,k=4096",
        {"stages": (1, 2, 4), "tile_n": (64, 128, 256), "tile_m": (128,), "tile_k": (64,)},
    ),
    "int8": Sweep(
        "bf16_i8_packed_matmul_m=64,n=12160,k=6144",
        {"stages": (1, 2, 4), "tile_n": (64, 128, 256), "tile_m": (64,), "tile_k": (128,)},
    ),
    "attention": Sweep(
        "forward_bf16_4x4096x4096x16x16x128_causal",
        {"tile_kv": (64, 128), "tile_q": (64, 128), "multicast": (True, False)},
    ),
    "softmax": Sweep(
        "softmax_bf16_131072x4096",
        {"segment": (256, 1024, 4096), "threads": (32, 128), "resident": (False,)},
    ),
}


def job_for(sweep: Sweep) -> Callable[[JobContext], Result]:
    def job(context: JobContext) -> Result:
        flags = sweep.shortened().flags() if context.rehearsal else sweep.flags()
        run, ran = runs.harness(context, [*flags, "--max_time=0.2"])
        judged = _count_predictions(run) if context.rehearsal else judge(run)
        return Result(ran.ok and judged.ok, f"{judged.line}; {ran.line}")

    return job


def judge(run: store.Run) -> Result:
    """Compares a sweep's predictions with its times. It fails only if too few can be compared."""
    timed = {row.impl: row.time_ms for row in run.rows if row.status == "ok" and row.time_ms}
    misses = {row.impl: miss for row, miss in forecasts.misses(run, run.rows)}
    ranked = ranking.by_prediction(row for row in run.rows if row.impl in misses)
    if len(ranked) < MIN_CONFIGS:
        return Result(False, f"only {len(ranked)} configs have both a time and a prediction")
    measured = [timed[row.impl] for row in ranked]
    errors = [misses[row.impl].error for row in ranked]
    # A config that could not be predicted may still be the fastest.
    fastest = min(timed, key=lambda impl: timed[impl])
    loss = measured[0] / timed[fastest] - 1
    verdict = f"was {loss:.1%} slower than {fastest}" if loss else "was the fastest"
    parts = [
        f"rank correlation {_rank_correlation(ranked, measured)} over {len(ranked)} configs, "
        f"whose times span {max(measured) / min(measured):.2f}x",
        f"the predicted winner, {ranked[0].impl}, {verdict}",
        f"mean error {statistics.mean(map(abs, errors)):.0%}, worst {max(errors, key=abs):+.0%}",
        f"{sum(misses[row.impl].in_range for row in ranked)} within their predicted ranges",
    ]
    return Result(True, "; ".join(parts))


def _rank_correlation(rows: Sequence[Row], measured: Sequence[float]) -> str:
    """Returns Spearman's coefficient, which is undefined if either side is one long tie."""
    predicted = [ranking.predicted_ms(row) or 0 for row in rows]
    if len(set(predicted)) == 1 or len(set(measured)) == 1:
        return "undefined"
    return f"{statistics.correlation(predicted, measured, method='ranked'):.2f}"


def _count_predictions(run: store.Run) -> Result:
    count = len(ranking.by_prediction(row for row in run.rows if not row.stands_in_for))
    return Result(count > 0, f"{count} configs were predicted, and none was timed on a card")
