"""Our predicted times beside the published ones, and how a group of those pairs is summed up."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pallas_bench.results.outlook import Estimate
from published import our_times
from published.our_times import Predicted
from published.problems import Published


class Pair(NamedTuple):
    """One problem's published time, and the time that is predicted for us."""

    published: Published
    ours: Predicted

    @property
    def ratio(self) -> float:
        """Our predicted time over the published one, so less than 1 is ahead."""
        return self.ours.seconds / self.published.seconds


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The pairs of one group. Its figures leave out those that the simulator refused.

    Every mean is geometric. A range does not narrow with more problems, since similar kernels are
    mispredicted alike.
    """

    pairs: Sequence[Pair]

    @property
    def simulated(self) -> list[Pair]:
        return [pair for pair in self.pairs if not pair.ours.refused]

    @property
    def our_seconds(self) -> Estimate:
        ranges = ((ours.seconds, ours.low, ours.high) for _, ours in self.simulated)
        return Estimate(*map(statistics.geometric_mean, zip(*ranges, strict=True)))

    @property
    def published_seconds(self) -> float:
        return statistics.geometric_mean(published.seconds for published, _ in self.simulated)

    @property
    def fastest_seconds(self) -> float | None:
        """The mean of each problem's fastest published run, if that differs from the median's."""
        mean = statistics.geometric_mean(published.best_seconds for published, _ in self.simulated)
        return mean if mean < self.published_seconds else None

    @property
    def ratio(self) -> float:
        return self.our_seconds.value / self.published_seconds

    @property
    def worst(self) -> Pair:
        return max(self.simulated, key=lambda pair: pair.ratio)

    @property
    def projects(self) -> list[str]:
        """Whose times were the best, with the most frequent first."""
        counts = collections.Counter(published.project for published, _ in self.simulated)
        return [name for name, _ in counts.most_common()]


@contextlib.contextmanager
def pairing(cache: Path, jobs: int) -> Iterator[Callable[[Sequence[Published]], Iterator[Pair]]]:
    """Gives a function that predicts a sample's problems in order, in this many processes."""
    pair = functools.partial(_pair, cache)
    if jobs == 1:
        yield lambda sample: map(pair, sample)
        return
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(jobs, mp_context=spawn) as pool:
        yield lambda sample: pool.map(pair, sample)


def _pair(cache: Path, published: Published) -> Pair:
    return Pair(published, our_times.predicted(published, cache))
