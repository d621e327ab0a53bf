"""What predictions allow one to say: rates, speedups, and which of two rows is faster.

A prediction that the simulator refused is only the roofline, and one from an earlier release has
no range. Neither is compared with anything.
"""

from typing import Literal, NamedTuple

from pallas_bench.results.prediction import Prediction
from pallas_bench.results.rows import Row

type Call = Literal["predicted faster", "predicted slower", "too close to call"]

FASTER: Call = "predicted faster"
SLOWER: Call = "predicted slower"
TOO_CLOSE: Call = "too close to call"


class Estimate(NamedTuple):
    """A predicted figure, and the range in which the real one is expected to lie."""

    value: float
    low: float
    high: float


class Miss(NamedTuple):
    """How a prediction compares with the time that a card measured."""

    error: float  # The predicted time over the measured time, less 1.
    in_range: bool


def time_ms(prediction: Prediction | None) -> Estimate | None:
    """Returns the predicted time, or None if it was refused or has no range."""
    if not prediction or prediction.get("refused"):
        return None
    ms, low, high = prediction.get("time_ms"), prediction.get("low_ms"), prediction.get("high_ms")
    return Estimate(ms, low, high) if ms and low and high else None


def speedup(prediction: Prediction | None, rival: Prediction | None) -> Estimate | None:
    """Returns the rival's time over this one. Its range spans the ends of both their ranges."""
    own, other = time_ms(prediction), time_ms(rival)
    if not (own and other):
        return None
    return Estimate(other.value / own.value, other.low / own.high, other.high / own.low)


def call(prediction: Prediction | None, rival: Prediction | None) -> Call | None:
    """Says how a prediction compares with a rival's. It is too close if their ranges overlap."""
    if not (ratio := speedup(prediction, rival)):
        return None
    if ratio.low > 1:
        return FASTER
    return SLOWER if ratio.high < 1 else TOO_CLOSE


def tflops(row: Row) -> Estimate | None:
    return _rate((row.flops or 0) / 1e9, row)


def gbps(row: Row) -> Estimate | None:
    return _rate((row.bytes or 0) / 1e6, row)


def _rate(work: float, row: Row) -> Estimate | None:
    if not (work and (ms := time_ms(row.prediction))):
        return None
    return Estimate(work / ms.value, work / ms.high, work / ms.low)


def miss(row: Row, card: str | None) -> Miss | None:
    """Compares a row's prediction with its measured time, if both are for the same card.

    Args:
      card: The name of the card that the run had. It is None for a CPU, or for a GPU that runs no
        kernel, whose times say nothing about a prediction for another card.
    """
    if not (row.prediction and row.time_ms) or row.interpreted or row.timed_on_cpu:
        return None
    if not (ms := time_ms(row.prediction)) or not card or row.prediction.get("card") != card:
        return None
    return Miss(ms.value / row.time_ms - 1, ms.low <= row.time_ms <= ms.high)
