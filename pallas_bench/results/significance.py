"""Whether two rows' times differ by more than chance. docs/ci.md says how well this works."""

import math
import statistics
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pallas_bench.results.rows import Row

ALPHA = 0.05  # For the whole run, not for each row.
FEWEST_ROUNDS = 3
GROUPS = 7
SURE_RATIO = 1.5  # With too few rounds for a test, a change this large needs none.


type TimeVerdict = Literal["faster", "slower", "same", "inconclusive"]


class Difference(NamedTuple):
    word: TimeVerdict
    old_ms: float
    new_ms: float
    p_value: float | None  # After correction. None with too few rounds.


def judge(pairs: Sequence[tuple[Row, Row]], threshold: float) -> list[Difference]:
    """Compares each old row with its new one. A change within `threshold` counts as none."""
    undisturbed = [_best_of_groups(old, new) for old, new in pairs]
    p_values = holm([_p_value(*times) for times in undisturbed])
    found = []
    for times, p_value in zip(undisturbed, p_values, strict=True):
        old_ms, new_ms = map(statistics.median, times)
        change = max(new_ms / old_ms, old_ms / new_ms)
        significant = change > SURE_RATIO if p_value is None else p_value < ALPHA
        word: TimeVerdict = "inconclusive"
        if change <= 1 + threshold:
            word = "same"
        elif significant:
            word = "slower" if new_ms > old_ms else "faster"
        found.append(Difference(word, old_ms, new_ms, p_value))
    return found


def _best_of_groups(*rows: Row) -> list[list[float]]:
    """Deals each row's rounds into groups of one size, and keeps each group's fastest.

    Other work on a machine only ever adds time, and can do so for most of a run. A group has
    rounds from all over the run, so its fastest is far steadier than the run's median.
    """
    rounds = [row.samples_ms or [row.time_ms or math.nan] for row in rows]
    size = max(1, min(map(len, rounds)) // GROUPS)
    counts = [len(samples) // size for samples in rounds]
    return [
        [min(samples[start::count][:size]) for start in range(count)]
        for samples, count in zip(rounds, counts, strict=True)
    ]


def _p_value(old: Sequence[float], new: Sequence[float]) -> float | None:
    """Applies Yuen's test to log times. It is Welch's t-test without a fifth at each end."""
    from scipy import stats  # Slow to import, and most runs judge nothing.

    if min(len(old), len(new)) < FEWEST_ROUNDS:
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # Samples may all be equal.
        p_value = stats.ttest_ind(np.log(old), np.log(new), equal_var=False, trim=0.2).pvalue
    return 1.0 if math.isnan(p_value) else float(p_value)


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Applies Holm's correction, so that more rows bring no more false alarms."""
    order = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    corrected, floor = list(p_values), 0.0
    for rank, (p_value, index) in enumerate(order):
        corrected[index] = floor = max(floor, min(1.0, p_value * (len(order) - rank)))
    return corrected
