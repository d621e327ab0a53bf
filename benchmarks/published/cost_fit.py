"""Fits the cost model that chooses our default configs, and reports its held-out errors.

Each generation has a few constants, which `pallas_kernels.search.Constants` describes. Two sets of
times weigh equally in their fit. cuBLAS's and cuDNN's were measured, and the fit takes our best
plan for a shape to be as fast. The simulator's are predictions, but they are for our own plans.
The kernels' cycle counts are not fitted. They are rounded from the simulator's times.
"""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from pallas_kernels import search
from pallas_kernels.attention.problem import Problem as Attention
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import CARDS, Card
from pallas_kernels.matmul.problem import Problem
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Op
from pallas_kernels.search import Constants, Costs
from published import cublas_times, simulated_plans, xla_times
from published.library_fit import WARM_SOURCE
from published.simulated_plans import Trial

FITTED_CARDS = ("h100", "h200", "a100", "b200", "l40s")
SIMULATED_CARDS = ("h100", "a100", "b200")
SHAPES_PER_REGIME = 24  # For each card, both in the fit and held out of it.
PLANS_PER_SHAPE = 60  # Under any constants that the fit tries, the best plan is among these.

# For each constant: its lowest physical value, the estimate to start from, and its highest value.
RANGES = {
    "launch_us": (1, 2.5, 6),
    "sm_speed": (0.7, 1, 1.2),
    "hbm_share": (0.7, 0.95, 1),
    "hbm_ramp_us": (0.1, 1, 4),
    "unhidden_share": (0.005, 0.02, 0.2),
    "queueing_share": (0.02, 0.1, 0.5),
    "softmax_share": (0.05, 0.25, 1),
}
LOWEST, START, HIGHEST = (Constants(**{k: v[i] for k, v in RANGES.items()}) for i in range(3))
PULL = 0.2  # Holds a constant near its start, if the times say little about it.
OUTLIER = 0.1  # The fit gives less weight to a time that is off by more than this share.
GOOD_CHOICE = 1.05  # A choice is good if it is within this factor of the best plan.

LARGE, OTHER = "Every side at least 2,048", "All other matmuls"
REGIMES: dict[str, Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]] = {
    LARGE: lambda m, n, k: np.min([m, n, k], axis=0) >= 2048,
    "m up to 64, weights of 8 to 100 MB": lambda m, n, k: (
        (m <= 64) & (2 * n * k >= 8e6) & (2 * n * k <= 100e6)
    ),
    "Every side at most 1,024": lambda m, n, k: np.max([m, n, k], axis=0) <= 1024,
}


class Shape(NamedTuple):
    """A problem with a library's published time for it."""

    card: Card
    op: Op[Any, Any, Any]
    problem: Problem | Attention
    seconds: float
    held_out: bool


class Target(NamedTuple):
    """A time that the model should predict for the best of some plans."""

    card: Card
    plans: Sequence[Costs]
    seconds: float


def fit(folder: Path | None = None) -> str:
    """Fits and stores the constants, and returns a paragraph about their errors.

    Args:
      folder: Keeps the compiled kernels for the next fit.
    """
    shapes = [shape for name in FITTED_CARDS for shape in _matmul_shapes(CARDS[name])]
    shapes += _attention_shapes()
    measured: dict[str, list[Target]] = {name: [] for name in search.CONSTANTS}
    for shape in (shape for shape in shapes if not shape.held_out):
        measured[search.generation(shape.card)].append(_target(shape))
    # The published times alone choose the plans to simulate, so the stored constants play no part.
    _use({name: fit_constants(targets) for name, targets in measured.items()})
    good_choices = []
    for card in (CARDS[name] for name in SIMULATED_CARDS):
        with tempfile.TemporaryDirectory() as scratch:
            trials = list(simulated_plans.trials(card, folder or Path(scratch)))
        name = search.generation(card)
        for trial in trials:
            _use({name: fit_constants(measured[name], [x for x in trials if x is not trial])})
            good_choices.append(_good_choices(trial))
        _use({name: fit_constants(measured[name], trials)})

    stored = {name: values._asdict() for name, values in search.CONSTANTS.items()}
    search.CONSTANTS_FILE.write_text(json.dumps(stored, indent=1) + "\n")
    _print_sustained_rates()
    return _errors([_ratio(shape) for shape in shapes if shape.held_out], good_choices)


def _matmul_shapes(card: Card) -> list[Shape]:
    """Draws shapes from each regime. All shapes with the same weights are held out together."""
    times, rng = cublas_times.read(card.name), np.random.default_rng(0)
    times = times.where(times.source != WARM_SOURCE)  # The model takes L2 to be cold.
    every = np.stack([times.m, times.n, times.k], axis=1)
    sizes, size_index = np.unique(every, axis=0, return_inverse=True)
    weights, weights_index = np.unique(sizes[:, 1:], axis=0, return_inverse=True)
    is_held_out = (rng.random(len(weights)) < 0.5)[weights_index]
    regimes = {regime: holds(*sizes.T) for regime, holds in REGIMES.items()}
    regimes[OTHER] = ~np.any(list(regimes.values()), axis=0)
    shapes = []
    for in_regime in regimes.values():
        for held_out in (False, True):
            pool = np.flatnonzero(in_regime & (is_held_out == held_out))
            for index in rng.choice(pool, SHAPES_PER_REGIME, replace=False):
                m, n, k = map(int, sizes[index])
                problem = Problem(m, n, k, "bfloat16", "bfloat16", transpose_b=True)
                seconds = float(np.median(times.seconds[size_index == index]))
                shapes.append(Shape(card, MATMUL, problem, seconds, held_out))
    return shapes


def _attention_shapes() -> Iterator[Shape]:
    """Yields cuDNN's forward passes with the usual head sizes. Every other length is held out.

    On an A100 all are held out. cuDNN is far slower there than the simulator finds our plans to be,
    so fitting to it would only blur their ranking.
    """
    for name in xla_times.CARD_NAMES:
        for product, _, seconds in xla_times.cudnn_attention(name):
            heads, queries, keys, head_size, causal, _ = product
            if head_size in (64, 128):
                problem = Attention(1, queries, keys, heads, heads, head_size, causal=causal)
                held_out = name != "h100" or queries.bit_length() % 2 == 0
                yield Shape(CARDS[name], ATTENTION, problem, seconds, held_out)


def _target(shape: Shape) -> Target:
    plans = shape.op.plans(shape.problem, shape.card, {})
    costs = [*map(shape.op.kernel_of(plans[0]).costs, plans)]
    costs.sort(key=lambda plan: search.predict(plan, shape.card, START).seconds)
    return Target(shape.card, costs[:PLANS_PER_SHAPE], shape.seconds)


def fit_constants(measured: Sequence[Target], trials: Sequence[Trial] = ()) -> Constants:
    """Fits one generation. Which plan is the best depends on the constants, so it fits twice."""
    simulated = [
        Target(trial.card, [trial.op.kernel_of(plan).costs(plan)], seconds)
        for trial in trials
        for plan, seconds in trial.seconds.items()
    ]
    targets = [*measured, *simulated]
    weights = [1] * len(measured) + [round(len(measured) / len(simulated)) for _ in simulated]

    def best_plan(target: Target, constants: Constants) -> Costs:
        return min(target.plans, key=lambda x: search.predict(x, target.card, constants).seconds)

    def errors(values: np.ndarray, plans: Sequence[Costs]) -> np.ndarray:
        ratios = [
            search.predict(plan, target.card, Constants(*values)).seconds / target.seconds
            for plan, target in zip(plans, targets, strict=True)
        ]
        return np.concatenate([np.repeat(np.log(ratios), weights), PULL * np.log(values / START)])

    constants = START
    for _ in range(2):
        plans = [best_plan(target, constants) for target in targets]
        found = optimize.least_squares(
            errors,
            constants,
            args=[plans],
            bounds=(LOWEST, HIGHEST),
            loss="soft_l1",
            f_scale=OUTLIER,
            x_scale=START,
            ftol=1e-5,
        )
        constants = Constants(*(round(float(value), 3) for value in found.x))
    return constants


def _use(constants: Mapping[str, Constants]) -> None:
    """Makes the library search and predict with these constants, in this process."""
    search.CONSTANTS.update(constants)
    search.search.cache_clear()


def _good_choices(trial: Trial) -> list[bool]:
    """Says which simulated plans are nearly the fastest, in the order that the model ranks them."""
    ranked = [x for x in trial.op.plans(trial.problem, trial.card, {}) if x in trial.seconds]
    return [trial.seconds[x] <= GOOD_CHOICE * min(trial.seconds.values()) for x in ranked]


def _ratio(shape: Shape) -> float:
    """Returns the published time over the model's time for our default plan."""
    default = shape.op.plans(shape.problem, shape.card, {})[0]
    return shape.seconds / shape.op.kernel_of(default).prediction(default).seconds


def _errors(ratios: Sequence[float], good_choices: Sequence[Sequence[bool]]) -> str:
    low, high = np.percentile(ratios, [5, 95])
    choices = [plans for plans in good_choices if len(plans) > 1]
    first, random = sum(x[0] for x in choices), sum(sum(x) / len(x) for x in choices)
    return (
        f"Nine in ten held-out published times are {low:.2f} to {high:.2f} times the model's.\n"
        f"Among about three simulated configs, it picks one within {GOOD_CHOICE - 1:.0%} of the "
        f"best on {first} of {len(choices)} held-out problems.\n"
        f"A random pick would do so on {random:.0f}."
    )


def _print_sustained_rates() -> None:
    """Prints the rates from which each card's `sustained_share` in hardware.py is copied."""
    for name in cublas_times.SYSTEMS:
        times = cublas_times.read(name)
        large = times.where(REGIMES[LARGE](times.m, times.n, times.k))
        tflops = np.percentile(2e-12 * large.m * large.n * large.k / large.seconds, 90)
        print(f"{name}: cuBLAS reaches {tflops:,.0f} TFLOP/s on one large shape in ten")
