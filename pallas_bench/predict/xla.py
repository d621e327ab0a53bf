"""Predicts one of XLA's own launches, with the constants and ranges that were fitted for a card.

Without a card XLA cannot autotune, so the tiles in its HLO mean nothing. On a card it times its
Triton matmuls against cuBLAS and keeps the fastest. So every matmul is predicted as cuBLAS's.
"""

import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pallas_bench.codegen.launches import Launch
from pallas_bench.codegen.products import Attention, Matmul
from pallas_bench.predict import library
from pallas_bench.predict.library import Timing, Traffic
from pallas_kernels.hardware import CARDS, Card

# By model and then by card: the "constants", and for each regime a range of measured / predicted.
type Fits = dict[str, dict[str, dict[str, Any]]]

FITS_FILE = Path(__file__).with_name("library_fits.json")
SHORT_SECONDS = 12e-6  # Below this, a launch's fixed costs are a large part of its time.
LONG_SECONDS = 200e-6  # Above this, the choice of a tile matters little.
SMALLEST_GROUP = 8  # cuDNN runs groups with fewer channels than this off the tensor cores.

# Where no time is published, the ends of a range are multiplied by these. They are judgements.
_OTHER_CARD = (0.85, 1.25)
_OTHER_TYPE = (0.9, 1.5)
_TF32 = (0.9, 1.8)  # XLA's published 18.4 µs for 1024³ on an H100 is 1.8 times the prediction.
_CONVOLUTION = (0.8, 2.0)
_OTHER_ATTENTION = (0.8, 1.5)
_UNMODELLED = (0.8, 10.0)


class Estimate(NamedTuple):
    """The predicted time of one call of a launch, and its range, in seconds."""

    seconds: float
    low: float
    high: float
    limit: str
    checked: bool  # Whether such launches have published times on this card.

    def widened(self, factors: tuple[float, float]) -> "Estimate":
        return self._replace(low=self.low * factors[0], high=self.high * factors[1], checked=False)


@functools.cache
def stored_fits() -> Fits:
    return json.loads(FITS_FILE.read_text())


def estimate(launch: Launch, traffic: Traffic, card: Card, fits: Fits | None = None) -> Estimate:
    """Predicts a launch that is no Pallas kernel. `fits` replaces the stored constants."""
    fits = fits or stored_fits()
    product = launch.product
    if isinstance(product, Attention):
        return attention(product, traffic, card, fits)
    if product is None:
        streaming = _fusion(launch.operations, traffic, card, fits)
        return streaming.widened(_UNMODELLED) if launch.kind == "other" else streaming
    if launch.kind == "convolution":
        if product.batch > 1 and product.n < SMALLEST_GROUP:
            return _fusion(product.flops // 2, traffic, card, fits).widened(_CONVOLUTION)
        return _matmul(product, traffic, card, fits).widened(_CONVOLUTION)
    found = _matmul(product, traffic, card, fits)
    if product.precision == "tf32":
        return found.widened(_TF32)
    # A fusion that converts quantised weights is predicted as if the conversion were free.
    converts = max(launch.operands, key=lambda array: array.size).bits < 16
    if converts or product.precision not in ("bf16", "f16") or product.passes > 1:
        return found.widened(_OTHER_TYPE)
    return found


def attention(product: Attention, traffic: Traffic, card: Card, fits: Fits) -> Estimate:
    """Predicts a pass of cuDNN's fused attention."""
    constants = library.AttentionConstants(**_fit("attention", card, fits)["constants"])
    timing = library.attention(product, traffic, card, constants, fusion_constants(card, fits))
    found = _with_range(timing, "attention", card, fits)
    published = not product.backward and product.queries == product.keys >= 512
    return found if published else found.widened(_OTHER_ATTENTION)


def fusion_constants(card: Card, fits: Fits) -> library.FusionConstants:
    return library.FusionConstants(**_fit("fusion", card, fits)["constants"])


def regime(timing: Timing) -> Any:
    """Names the regime of a launch, or of each in an array. Each regime has a range of its own."""
    in_sms = sum(part for name, part in timing.parts.items() if name not in ("launch", "HBM", "L2"))
    return np.select(
        [
            timing.seconds < SHORT_SECONDS,
            timing.parts["HBM"] > in_sms,
            timing.seconds < LONG_SECONDS,
        ],
        ["short", "memory-bound", "mid-sized"],
        "large",
    )


def _matmul(product: Matmul, traffic: Traffic, card: Card, fits: Fits) -> Estimate:
    constants = library.MatmulConstants(**_fit("matmul", card, fits)["constants"])
    return _with_range(library.matmul(product, traffic, card, constants), "matmul", card, fits)


def _fusion(operations: int, traffic: Traffic, card: Card, fits: Fits) -> Estimate:
    timing = library.fusion(operations, traffic, card, fusion_constants(card, fits))
    return _with_range(timing, "fusion", card, fits)


def _with_range(timing: Timing, model: str, card: Card, fits: Fits) -> Estimate:
    ranges = _fit(model, card, fits)["ranges"]
    low, high = ranges.get(str(regime(timing))) or ranges["all"]
    seconds = float(timing.seconds)
    found = Estimate(seconds, seconds * min(low, 1), seconds * max(high, 1), timing.limit, True)
    return found if card.name in fits[model] else found.widened(_OTHER_CARD)


def _fit(model: str, card: Card, fits: Fits) -> dict[str, Any]:
    """Returns the card's own fit, or else that of the most similar card that has one."""

    def difference(name: str) -> tuple[bool, bool, int, float]:
        other = CARDS[name]
        ours, theirs = (10 * x.arch.capability[0] + x.arch.capability[1] for x in (card, other))
        bandwidths = abs(math.log(card.datasheet_gbps / other.datasheet_gbps))
        families_differ = card.arch.family != other.arch.family
        return name != card.name, families_differ, abs(ours - theirs), bandwidths

    return fits[model][min(fits[model], key=difference)]
