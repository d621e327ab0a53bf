"""The choices that decide how fast a convolution runs, but not what it computes."""

import dataclasses
from typing import Any, Literal

from pallas_kernels.ops.conv.problem import Problem, tile_k
from pallas_kernels.ops.matmul import config as matmul
from pallas_kernels.tuning.ranking import validate

TILINGS = ("images", "pixels", "lines")
TILE_FIELDS = ("stages", "tile_m", "tile_n", "pingpong", "split_k")  # As the matmul has them.
SM80_FIELDS = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "warps_m", "warps_n")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    """A convolution's schedule. The cost model fills in every field that is left as None.

    Attributes:
      tiling: What a tile's rows are. "images": one pixel of consecutive images, which needs no
        copy and a large batch. "pixels": consecutive pixels of a copy with a border of zeros.
        "lines": as "images", but with neighbouring pixels side by side, which share their loads.
      stages: Operand tiles that shared memory holds at once.
      tile_m: Images or pixels that one block computes at a time.
      tile_n: Output channels that one block computes at a time; with "lines", of all its pixels.
      pingpong: The two compute warpgroups take alternate tiles, and not half of each.
      split_k: Parts that the sum is cut into. A second launch adds them.
      multicast: Two neighbouring blocks load their tile of the weights once and share it.
      kernel: "sm90" is `wgmma`, and alone has `tiling`, `pingpong` and `multicast`. "sm80" is
        `mma.sync`, which every card has, and alone has the fields below.
      tile_k: Summed values in one stage.
      warps_m: The warps that share a tile's rows.
      warps_n: Those that share its columns. A block has 4 or 8 warps.
    """

    tiling: Literal["images", "pixels", "lines"] | None = None
    stages: int | None = None
    tile_m: int | None = None
    tile_n: int | None = None
    pingpong: bool | None = None
    split_k: int | None = None
    multicast: bool | None = None
    kernel: matmul.Family | None = None
    tile_k: int | None = None
    warps_m: int | None = None
    warps_n: int | None = None

    def __post_init__(self) -> None:
        flag = (True, False)
        validate(self, tiling=TILINGS, pingpong=flag, multicast=flag, kernel=matmul.FAMILIES)


def as_matmul_config(config: ConvConfig) -> matmul.MatmulConfig:
    """Of the `mma.sync` kernel, whose `cp.async` gathers the windows."""
    fields = {name: getattr(config, name) for name in SM80_FIELDS}
    return matmul.MatmulConfig(kernel="sm80", tma=False, **fields)


def label(problem: Problem, config: ConvConfig) -> str:
    if config.kernel == "sm80":
        return matmul.label(as_matmul_config(config))
    fields = {name: getattr(config, name) for name in TILE_FIELDS}
    shared: Any = "b" if config.multicast else "none"
    tiles = matmul.MatmulConfig(tile_k=tile_k(problem, config.tiling), multicast=shared, **fields)
    return f"{matmul.label(tiles)} {config.tiling}"
