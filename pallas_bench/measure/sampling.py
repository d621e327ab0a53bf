"""Times the implementations of a case against each other, in alternating rounds."""

import dataclasses
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_bench.case import Clock
from pallas_bench.measure import clocks, nvml

NOISE_TARGET = 0.005
# A disturbance can last long enough to look steady, so a few quiet rounds prove little.
MIN_ROUNDS, MIN_SLOW_ROUNDS, MAX_ROUNDS = 40, 5, 100
MAX_CALLS = 2000
WARMUP_CALLS = 64  # Autotuners and tiered compilers count calls, not seconds.
TRACED_LAUNCHES = 100  # In one block, unless a single call has more.
MAX_DRIFT = 1.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    clock: Clock
    warmup_seconds: float
    block_seconds: float
    max_seconds: float
    rounds: int | None  # Exactly this many, if set.
    on_gpu: bool
    seed: int


@dataclasses.dataclass(eq=False)
class Series:
    """One implementation's samples, one a round, and how to take more."""

    call: Callable[..., Any]
    begin: Callable[[], None]  # Called before each block, so that a crash can be pinned on it.
    samples_ms: list[float] = dataclasses.field(default_factory=list)
    wall_ms: list[float] = dataclasses.field(default_factory=list)
    launches: int | None = None
    gpu_states: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    calls: int = 1  # The calls in one block, which gives one sample.


def sample(series: Sequence[Series], schedule: Schedule) -> list[Series]:
    """Fills each series with wall times. Returns the series in the order that their blocks ran."""
    for one in series:
        _warm_up(one, schedule)
    return _wall_rounds(series, schedule)


def _warm_up(series: Series, schedule: Schedule) -> None:
    series.begin()
    start, made, fastest = time.perf_counter(), 0, math.inf
    while True:
        ms = clocks.wall_ms(series.call, series.calls, schedule.clock == "wall_sync")
        made, fastest = made + series.calls, min(fastest, ms)
        series.calls = max(1, min(round(schedule.block_seconds * 1e3 / ms), MAX_CALLS))
        spent = time.perf_counter() - start
        affordable = spent + (WARMUP_CALLS - made) * fastest / 1e3 <= 5 * schedule.max_seconds
        if spent >= schedule.warmup_seconds and (made >= WARMUP_CALLS or not affordable):
            return


def _wall_rounds(series: Sequence[Series], schedule: Schedule) -> list[Series]:
    for one in series:
        one.samples_ms, one.wall_ms = [], []
    rng, start, order = np.random.default_rng(schedule.seed), time.perf_counter(), []
    # The device's clock runs every round a second time.
    seconds = schedule.max_seconds * len(series) / (2 if schedule.clock == "cupti" else 1)
    for done in range(1, (schedule.rounds or MAX_ROUNDS) + 1):
        for one in (series[index] for index in rng.permutation(len(series)).tolist()):
            order.append(one)
            one.begin()
            one.wall_ms.append(clocks.wall_ms(one.call, one.calls, schedule.clock == "wall_sync"))
            one.samples_ms.append(one.wall_ms[-1])
            if schedule.on_gpu and (state := nvml.gpu_state()):
                one.gpu_states.append(state)
        if schedule.rounds:
            continue
        out_of_time = time.perf_counter() - start >= seconds
        quiet = all(noise(one.samples_ms) <= NOISE_TARGET for one in series)
        if (out_of_time and done >= MIN_SLOW_ROUNDS) or (quiet and done >= MIN_ROUNDS):
            break
    return order


def sample_on_device(series: Sequence[Series], order: Sequence[Series]) -> None:
    """Runs the same rounds again under one trace, which is slow to start and slows launches.

    Kernel times replace the samples of every series. After a `ClockError`, all keep their wall
    times, since a speedup needs one clock.
    """

    def block(one: Series, calls: int) -> None:
        one.begin()
        clocks.wall_ms(one.call, calls)

    launches = {one: len(clocks.traced_kernels(functools.partial(block, one, 1))) for one in series}
    calls = {one: max(1, min(one.calls, TRACED_LAUNCHES // launches[one])) for one in series}

    def run() -> None:
        for one in order:
            block(one, calls[one])

    kernels = clocks.traced_kernels(run)
    if len(kernels) != (expected := sum(calls[one] * launches[one] for one in order)):
        raise clocks.ClockError(f"CUPTI saw {len(kernels):,} kernels, not {expected:,}")
    samples: dict[Series, list[float]] = {one: [] for one in series}
    waiting = iter(kernels)
    for one in order:
        own = list(itertools.islice(waiting, calls[one] * launches[one]))
        samples[one].append(statistics.median(clocks.busy_ms(own, launches[one])))
    if not min(map(min, samples.values())) > 0:
        raise clocks.ClockError("CUPTI gave a time of 0")
    for one in series:
        one.samples_ms, one.launches = samples[one], launches[one]


def drift(samples: Sequence[float]) -> tuple[float, float] | None:
    """Returns the fastest sample of the first third and of the last, if they differ too much."""
    if (third := len(samples) // 3) < 2:
        return None
    ends = min(samples[:third]), min(samples[-third:])
    return ends if max(ends) > MAX_DRIFT * min(ends) else None


def noise(samples: Sequence[float]) -> float:
    """Estimates the median's relative standard error, from the median absolute deviation."""
    median = np.median(samples)
    sigma = 1.4826 * np.median(np.abs(np.asarray(samples) - median))
    return float(1.2533 * sigma / math.sqrt(len(samples)) / median)


def speedup(baseline_ms: Sequence[float], ms: Sequence[float]) -> tuple[float, list[float]]:
    """Returns the ratio of the medians, and its 95% interval from resampling whole rounds."""
    from scipy import stats  # Slow to import, and only the device's worker needs it.

    def ratio(old: Any, new: Any, axis: int = -1) -> Any:
        return np.median(old, axis=axis) / np.median(new, axis=axis)

    point = float(ratio(baseline_ms, ms))
    if len(ms) < 2:
        return point, []
    interval = stats.bootstrap(
        (baseline_ms, ms), ratio, paired=True, n_resamples=2000, method="percentile", rng=0
    ).confidence_interval
    return point, [float(interval.low), float(interval.high)]
