"""The matmul's kernel for each generation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_kernels.core import Kernel, Plan, Table
from pallas_kernels.hardware.cards import Card
from pallas_kernels.ops.matmul.config import MatmulConfig, label
from pallas_kernels.ops.matmul.sm80 import heuristics as sm80
from pallas_kernels.ops.matmul.sm90 import heuristics as sm90
from pallas_kernels.ops.matmul.sm100 import heuristics as sm100
from pallas_kernels.tuning.tunable import Config, ConfigError, fields_of


def with_fields(family: str, kernel: Kernel, *fields: str) -> Kernel:
    """The kernel, which now refuses a config that sets any field but these."""

    def ranked(problem: Any, card: Card, config: Config) -> Sequence[Plan]:
        if foreign := [name for name in fields_of(config) if name not in ("kernel", *fields)]:
            raise ConfigError(
                f"the {family} kernel, which runs this on {card.name}, has no {foreign[0]}; "
                f"it has {', '.join(fields)}"
            )
        return kernel.ranked(problem, card, config)

    return dataclasses.replace(kernel, ranked=ranked)


_TILES = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "panel")
MATMUL = Table(
    name=lambda problem: "matmul",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels={
        "sm80": with_fields("sm80", sm80.KERNEL, *_TILES, "warps_m", "warps_n", "tma"),
        "sm90": with_fields(
            "sm90", sm90.KERNEL, *_TILES, "pingpong", "swap", "multicast", "cluster_k"
        ),
        "sm100": with_fields("sm100", sm100.KERNEL, *_TILES, "multicast"),
    },
)
