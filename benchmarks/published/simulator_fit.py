"""Fits the simulator's few free constants to tokamax's times, and reports its held-out errors.

A simulation is too slow to sit inside an optimiser. So each point is simulated once for each
constant, with that constant changed a little, and the optimiser works on those slopes. The errors
that are reported come from real simulations, with the constants of a fit that never saw the
point's kernel.

Only Triton's `ragged_dot`, whose grids are mostly empty blocks, shows what starting a block costs.
The fit without it must guess `warp_launch`, so that kernel's error changes much from one fit to the
next. Some of the A100's times are slower than the model can explain, and they push its `launch_us`
and `throttle_exponent` to their limits.
"""

import concurrent.futures
import dataclasses
import functools
import gc
import json
import multiprocessing
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from pallas_bench.codegen import launches
from pallas_bench.predict import pallas, traffic, xla
from pallas_bench.simulator import constants, timing, workload
from pallas_bench.simulator.result import Buffer
from pallas_kernels.hardware import CARDS
from published import tokamax_times
from published.tokamax_times import Point


class Free(NamedTuple):
    """A fitted constant: what is expected of it beforehand, and what the hardware allows."""

    prior: float
    low: float
    high: float
    step: float  # The change that measures its slope. Four steps from the prior are plausible.


FREE = {
    "issue_cycles": Free(1.1, 1, 1.5, 0.05),
    "load_latency": Free(700, 450, 1500, 100),
    "hbm_share": Free(0.9, 0.8, 0.95, 0.01),
    "warp_launch": Free(150, 20, 500, 20),
    "drain_cycles": Free(600, 100, 3000, 200),
    "tmem_interval": Free(1500, 100, 3000, 150),
    "launch_us": Free(1.5, 0.5, 2.5, 0.3),
    "throttle_exponent": Free(4, 1, 10, 0.6),
}
TYPICAL_ERROR = 0.05  # Larger errors count by their size, and not by its square.
PRIOR_POINTS = 2  # A constant that is four steps from its prior costs as much as this many errors.
HEADER = (
    "| Card | Kernels | Times | Mean error | 95th percentile "
    "| Roofline's mean error | Roofline's 95th percentile |\n|---|---|--:|--:|--:|--:|--:|"
)

type Values = Mapping[str, Any]  # Constants, by name.


class Prepared(NamedTuple):
    """A point's Pallas launches, each with its number of calls, and the time of XLA's."""

    workloads: list[tuple[int, workload.Workload]]
    xla_seconds: float


class Errors(NamedTuple):
    """Each point's measured seconds, and what was predicted without its kernel."""

    card: str
    kernels: np.ndarray
    measured: np.ndarray
    predicted: np.ndarray
    roofline: np.ndarray


def fit(folder: Path) -> str:
    """Moves the stored constants one round closer to the best. Returns the errors in Markdown.

    Args:
      folder: Has the points of `tokamax_times.collect`. Their traces are kept there too.
    """
    points = tokamax_times.load(folder)
    table = json.loads(constants.TABLE.read_text(encoding="utf-8"))
    errors = []
    for name in ("h100", "a100-40gb", "b200"):
        generation = table[CARDS[name].arch.family]
        own = [point for point in points if point.card == name]
        fitted, held_out = _fit_card(own, generation["constants"], folder)
        ratios = np.percentile(held_out.measured / held_out.predicted, [5, 95])
        generation["constants"] |= {key: float(f"{x:.3g}") for key, x in fitted.items()}
        generation["spreads"] = {name: ratios.round(3).tolist()}
        errors.append(held_out)
    constants.TABLE.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")
    constants.stored_table.cache_clear()
    return _error_table(errors)


def _fit_card(points: Sequence[Point], stored: Values, folder: Path) -> tuple[Values, Errors]:
    start = {name: stored[name] for name in FREE}
    # A constant that is stored as zero is for a feature that this generation lacks.
    moved = [start | {name: start[name] + x.step * bool(start[name])} for name, x in FREE.items()]
    trials = [start, *moved]
    logs = np.log(_simulate(points, [trials] * len(points), folder))
    measured = np.array([point.time_ms / 1e3 for point in points])
    residuals, slopes = logs[:, 0] - np.log(measured), logs[:, 1:] - logs[:, :1]
    kernels = np.array([point.kernel for point in points])
    without = {
        kernel: solve(residuals[kernels != kernel], slopes[kernels != kernel], start)
        for kernel in set(kernels)
    }
    predicted = _simulate(points, [[without[point.kernel]] for point in points], folder)[:, 0]
    roofline = _scaled_roofline(points, kernels, measured)
    return solve(residuals, slopes, start), Errors(
        points[0].card, kernels, measured, predicted, roofline
    )


def solve(residuals: np.ndarray, slopes: np.ndarray, start: Values) -> Values:
    """Returns the best constants, if each step from `start` adds its slope to the log errors."""
    prior, low, high, step = np.array(list(FREE.values())).T
    origin = np.array([start[name] for name in FREE])

    def errors(values: np.ndarray) -> np.ndarray:
        pull = (values - prior) / (4 * step) * TYPICAL_ERROR * np.sqrt(PRIOR_POINTS)
        return np.concatenate([residuals + slopes @ ((values - origin) / step), pull])

    found = optimize.least_squares(
        errors, prior, bounds=(low, high), x_scale=step, loss="soft_l1", f_scale=TYPICAL_ERROR
    )
    return {
        name: value if start[name] else 0
        for name, value in zip(FREE, found.x.tolist(), strict=True)
    }


def _simulate(
    points: Sequence[Point], trials: Sequence[Sequence[Values]], folder: Path
) -> np.ndarray:
    """Returns the seconds of each point under each of its own trials."""
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=spawn, initializer=gc.disable) as pool:
        return np.array(list(pool.map(functools.partial(_seconds, folder), points, trials)))


def _seconds(folder: Path, point: Point, trials: Sequence[Values]) -> list[float]:
    gc.collect(0)  # Only between points, since it would walk a trace again and again.
    prepared, stored = _prepared(point, folder), constants.for_card(CARDS[point.card])

    @functools.cache
    def seconds(table: constants.Constants) -> float:
        launched = (calls * timing.time(work, table).seconds for calls, work in prepared.workloads)
        return prepared.xla_seconds + sum(launched)

    return [seconds(dataclasses.replace(stored, **values)) for values in trials]


def _prepared(point: Point, folder: Path) -> Prepared:
    path = folder / "traces" / f"{point.card} {point.kernel} {point.times_ms}"
    if path.exists():
        return pickle.loads(path.read_bytes())
    card, codes = CARDS[point.card], pallas.codes_by_launch(point.program)
    listed = [x for x in launches.listed(point.program.hlo) if x.kind != "copy"]
    workloads, xla_seconds = [], 0.0
    for launch, moved in zip(listed, traffic.of(listed, card, True), strict=True):
        if not launch.is_pallas:
            xla_seconds += launch.calls * xla.estimate(launch, moved, card).seconds
            continue
        known = point.operands.get(tuple(array.shape for array in launch.operands), {})
        arrays = enumerate((*launch.operands, *launch.results))
        buffers = [Buffer(x.bytes, functools.partial(known.get, index)) for index, x in arrays]
        workloads.append((launch.calls, workload.prepare(codes[launch.name], buffers, card, True)))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps(prepared := Prepared(workloads, xla_seconds)))
    return prepared


def _scaled_roofline(
    points: Sequence[Point], kernels: np.ndarray, measured: np.ndarray
) -> np.ndarray:
    """Returns the roofline, times one factor that is fitted without the point's kernel."""
    card = CARDS[points[0].card]
    math = [x.flops / (card.sustained_tflops * 1e12 * card.rate(x.precision)) for x in points]
    roofline = np.maximum(math, [x.least_bytes / (card.sustained_gbps * 1e9) for x in points])
    return roofline * [np.median((measured / roofline)[kernels != kernel]) for kernel in kernels]


def _error_table(errors: Sequence[Errors]) -> str:
    """Gives each card a line for all of its points, and one for its worst predicted kernel."""
    lines = []
    for card, kernels, measured, *predictions in errors:
        simulator, roofline = (np.abs(x / measured - 1) for x in predictions)
        _, worst = max((simulator[kernels == x].mean(), x) for x in set(kernels))
        for name, mask in {"**All**": kernels == kernels, worst: kernels == worst}.items():
            cells = [card.upper(), name, str(mask.sum())]
            for error in (simulator[mask], roofline[mask]):
                cells += [f"{error.mean():.1%}", f"{np.percentile(error, 95):.0%}"]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([HEADER, *lines])
