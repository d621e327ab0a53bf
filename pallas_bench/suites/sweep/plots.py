"""The roofline plot of the `sweep` suite, which is drawn for a CPU too."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from pallas_bench.results import Row
from pallas_bench.results.figure import Heading
from pallas_bench.suites import Drawing
from pallas_bench.suites.matmul.plots import draw_roofline


def plots(
    heading: Heading, rows: Sequence[Row], card: Mapping[str, Any] | None
) -> dict[str, Drawing]:
    return {".roofline": functools.partial(draw_roofline, heading, rows, card)}
