"""Our predicted times beside the published ones, and how a group of those pairs is summed up."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from published.our_times import Predicted


class Pair(NamedTuple):
    """One problem, with our predicted time and the time that `source` was measured to take."""

    problem: str
    flops: int
    ours: Predicted
    published_seconds: float
    source: str

    @property
    def ratio(self) -> float:
        """Our predicted time over the published one, so less than 1 is ahead."""
        return self.ours.seconds / self.published_seconds


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The pairs of one group. Its figures leave out those that the simulator refused."""

    card: str
    pairs: Sequence[Pair]

    @property
    def simulated(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.ours.refused]

    @property
    def ratio(self) -> float:
        return statistics.geometric_mean(pair.ratio for pair in self.simulated)

    @property
    def worst(self) -> Pair:
        return max(self.simulated, key=lambda pair: pair.ratio)
