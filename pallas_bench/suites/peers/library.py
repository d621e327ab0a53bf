"""A row that calls one of NVIDIA's libraries, which cannot be compiled without a card."""

import dataclasses
from collections.abc import Callable

from pallas_bench.case import Impl
from pallas_bench.results.prediction import Prediction
from pallas_kernels.hardware import Card


@dataclasses.dataclass(frozen=True, kw_only=True)
class Library(Impl):
    """An `Impl` whose time is predicted from its case's sizes, by a fit to published times."""

    predict: Callable[[Card], Prediction | None]
