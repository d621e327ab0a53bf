"""Fits the models of XLA's launches to published times, and reports their held-out errors.

| Model     | Fitted to                        | Held out                                     |
|-----------|----------------------------------|----------------------------------------------|
| matmul    | cuBLAS, from aiconfigurator-core | Half of the weight shapes (n, k), at every m |
| fusion    | Whole XLA programs, from tokamax | Each family of programs in turn              |
| attention | cuDNN, from tokamax              | Each head size in turn                       |
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from pallas_bench.codegen.products import Matmul
from pallas_bench.predict import library, traffic, xla
from pallas_bench.predict.library import (
    AttentionConstants,
    FusionConstants,
    MatmulConstants,
    Timing,
    Traffic,
)
from pallas_kernels.hardware import CARDS, Card
from published import cublas_times, xla_times

SEED = 0
FITTED_MATMULS = 3000  # On each card.
# The collectors rotate over about this many copies of the weights, with one x and one result.
WEIGHT_COPIES = 5
# This run's weights stayed in L2: it reads 34 MB of them faster than an H100's HBM can.
WARM_SOURCE = "sglang 0.5.6.post2"
# No constant may leave what the hardware allows. A card can boost a tenth past its rated clock.
UPPER_BOUNDS = {"burst_share": 1.1, "power_share": 1.1, "hbm_share": 1, "load_bytes": 128}
# A program says how far off its fusions are only if they take this share of its time.
LEAST_FUSION_SHARE = 1 / 3
HEADER = "| Work | H100 times | Mean error | On the worst card |\n|---|--:|--:|--:|"


class Errors(NamedTuple):
    """The seconds of some points that were held out of a fit."""

    work: str
    card: str
    measured: np.ndarray
    predicted: np.ndarray

    @property
    def relative(self) -> np.ndarray:
        return abs(self.predicted / self.measured - 1)

    @property
    def range(self) -> list[float]:
        """The 5th and 95th percentiles of measured / predicted."""
        return np.percentile(self.measured / self.predicted, [5, 95]).round(3).tolist()

    def where(self, work: str, mask: np.ndarray) -> "Errors":
        return Errors(work, self.card, self.measured[mask], self.predicted[mask])


def fit() -> str:
    """Rewrites the stored constants and ranges. Returns the held-out errors in Markdown."""
    fits: xla.Fits = {"matmul": {}, "fusion": {}, "attention": {}}
    errors = []
    for name in cublas_times.SYSTEMS:
        errors.append(_fit_matmul(CARDS[name], fits))
    errors.append(_check_fp8(CARDS["h100"], fits))
    for name in xla_times.CARD_NAMES:
        errors += _fit_fusion(CARDS[name], xla_times.programs(name), fits)
    for name in xla_times.CARD_NAMES:
        errors.append(_fit_attention(CARDS[name], fits))
    xla.FITS_FILE.write_text(json.dumps(fits, indent=2) + "\n")
    xla.stored_fits.cache_clear()
    return _table(errors)


def _fit_matmul(card: Card, fits: xla.Fits) -> Errors:
    times = cublas_times.read(card.name)
    times = times.where(times.source != WARM_SOURCE)
    rng = np.random.default_rng(SEED)
    shapes, shape_of = np.unique(times.n * 2**32 + times.k, return_inverse=True)
    is_held = (rng.permutation(len(shapes)) % 2 == 1)[shape_of]
    fitted = times.where(rng.choice(np.flatnonzero(~is_held), FITTED_MATMULS, replace=False))
    constants = _solve(
        MatmulConstants(), lambda x: _matmuls(fitted, card, x).seconds, fitted.seconds
    )

    held = times.where(is_held)
    timing = _matmuls(held, card, constants)
    errors = Errors("cuBLAS bf16", card.name, held.seconds, timing.seconds)
    regimes = xla.regime(timing)
    ranges = {str(x): errors.where(x, regimes == x).range for x in sorted(set(regimes))}
    _store(fits, "matmul", card, constants, ranges)
    return errors


def _check_fp8(card: Card, fits: xla.Fits) -> Errors:
    """Tests the bf16 constants on FP8 shapes so large that converting x is a small part of them."""
    times = cublas_times.read(card.name, "fp8")
    times = times.where((times.n >= 16384) & (times.k >= 16384))
    constants = MatmulConstants(**fits["matmul"][card.name]["constants"])
    moved = times.m * times.k + times.n * times.k + 2 * times.m * times.n
    product = Matmul(times.m, times.n, times.k, precision="fp8")  # type: ignore[arg-type]
    predicted = library.matmul(product, Traffic(moved), card, constants).seconds
    return Errors("cuBLAS FP8, large shapes", card.name, times.seconds, predicted)


def _matmuls(times: cublas_times.Times, card: Card, constants: MatmulConstants) -> Timing:
    """Predicts published matmuls, with L2 holding what it did when they were timed."""
    weights, others = 2 * times.n * times.k, 2 * times.m * (times.n + times.k)
    capacity = traffic.USABLE_L2_SHARE * card.l2_bytes
    from_hbm = weights * (WEIGHT_COPIES * weights + others > capacity)
    from_hbm += others * (weights + others > capacity)
    product = Matmul(times.m, times.n, times.k)  # type: ignore[arg-type]
    return library.matmul(product, Traffic(from_hbm, weights + others - from_hbm), card, constants)


def _fit_fusion(card: Card, programs: list[xla_times.Measured], fits: xla.Fits) -> list[Errors]:
    """Fits the fusions within whole programs, whose matmuls keep their fit to cuBLAS."""
    # Each program's matmuls as a time, its low end and its high end; and the fusions.
    matmuls, fusions = np.zeros((len(programs), 3)), []
    for index, program in enumerate(programs):
        kernels = [launch for launch in program.launches if launch.kind != "copy"]
        for launch, route in zip(kernels, traffic.of(kernels, card, warm=True), strict=True):
            if launch.product:
                estimate = xla.estimate(launch, route, card, fits)
                matmuls[index] += launch.calls * np.array(estimate[:3])
            else:
                fusions.append((index, launch.calls, launch.operations, *route))
    owner, calls, operations, from_hbm, from_l2 = np.array(fusions).T
    matmul_seconds, matmul_low, matmul_high = matmuls.T

    def predict(constants: FusionConstants) -> np.ndarray:
        seconds = library.fusion(operations, Traffic(from_hbm, from_l2), card, constants).seconds
        return matmul_seconds + np.bincount(owner, calls * seconds, len(programs))

    measured = np.array([program.seconds for program in programs])
    families = np.array([program.family for program in programs])
    constants, predicted = _cross_validate(FusionConstants(), predict, measured, families)
    errors = Errors("", card.name, measured, predicted)

    # The fusions' range must cover whatever error the matmuls' range leaves unexplained.
    fusion_seconds = predicted - matmul_seconds
    telling = fusion_seconds >= LEAST_FUSION_SHARE * predicted
    low = np.percentile(((measured - matmul_low) / fusion_seconds)[telling], 5)
    high = np.percentile(((measured - matmul_high) / fusion_seconds)[telling], 95)
    _store(fits, "fusion", card, constants, {"all": np.round([low, high], 3).tolist()})
    return [errors.where(f"XLA's {x}", families == x) for x in xla_times.FAMILIES]


def _fit_attention(card: Card, fits: xla.Fits) -> Errors:
    points = xla_times.cudnn_attention(card.name)
    streaming = xla.fusion_constants(card, fits)

    def predict(constants: AttentionConstants) -> np.ndarray:
        timings = (
            library.attention(point.product, Traffic(point.bytes), card, constants, streaming)
            for point in points
        )
        return np.array([timing.seconds for timing in timings])

    measured, head_sizes = np.array([(x.seconds, x.product.head_size) for x in points]).T
    constants, predicted = _cross_validate(AttentionConstants(), predict, measured, head_sizes)
    errors = Errors("cuDNN's attention, forward", card.name, measured, predicted)
    _store(fits, "attention", card, constants, {"all": errors.range})
    return errors


def _cross_validate[C: NamedTuple](
    start: C, predict: Callable[[C], np.ndarray], measured: np.ndarray, groups: np.ndarray
) -> tuple[C, np.ndarray]:
    """Returns the fit to all points, and each point's prediction by a fit without its group."""

    def fitted_to(mask: np.ndarray) -> C:
        return _solve(start, lambda constants: predict(constants)[mask], measured[mask])

    predicted = np.empty_like(measured)
    for group in np.unique(groups):
        held = groups == group
        predicted[held] = predict(fitted_to(~held))[held]
    return fitted_to(np.ones(len(measured), bool)), predicted


def _solve[C: NamedTuple](start: C, predict: Callable[[C], np.ndarray], measured: np.ndarray) -> C:
    """Minimises the relative error, with a loss that a few wild points cannot dominate."""
    # A constant that the points say little about stays within a factor of ten of its start.
    first = np.array(start, float)
    upper = np.minimum(10 * first, [UPPER_BOUNDS.get(name, np.inf) for name in start._fields])
    solution = optimize.least_squares(
        lambda logs: np.log(predict(start._make(np.exp(logs))) / measured),
        np.log(first),
        bounds=(np.log(first / 10), np.log(upper)),
        loss="soft_l1",
        f_scale=0.1,
        ftol=1e-4,
    )
    return start._make(float(f"{value:.3g}") for value in np.exp(solution.x))


def _store(fits: xla.Fits, model: str, card: Card, constants: Any, ranges: dict[str, Any]) -> None:
    fits[model][card.name] = {"constants": constants._asdict(), "ranges": ranges}


def _table(errors: Sequence[Errors]) -> str:
    """Gives each kind of work a line, with its errors on an H100 and on its worst card."""
    lines = [HEADER]
    for h100 in (row for row in errors if row.card == "h100"):
        worst = max((x for x in errors if x.work == h100.work), key=lambda x: x.relative.mean())
        cells = [h100.work, f"{len(h100.measured):,}", f"{h100.relative.mean():.1%}"]
        cells.append(f"{worst.relative.mean():.1%} ({worst.card.upper()})")
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
