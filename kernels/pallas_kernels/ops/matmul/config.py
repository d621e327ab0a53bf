"""The choices that decide how fast a matmul runs, but not what it computes."""

import dataclasses
from typing import Literal

from pallas_kernels.tuning.ranking import validate

type Family = Literal["sm80", "sm90", "sm100"]
FAMILIES = ("sm80", "sm90", "sm100")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulConfig:
    """A matmul schedule. The cost model fills in every field that is left as None.

    Each kernel has only some of the fields, and refuses the others. docs/generations.md lists them.

    Attributes:
      stages: Operand tiles that shared memory holds at once.
      tile_m: Output rows that one block computes at a time.
      tile_n: Output columns that one block computes at a time.
      tile_k: Contracted elements in one stage.
      pingpong: The two compute warpgroups take alternate tiles, so that one's epilogue hides
        behind the other's math. Otherwise each takes half of every tile.
      swap: Compute the transposed matmul, which lets `tile_m` go down to 8. int8 weights
        need it, since only `wgmma`'s left operand may come from registers.
      split_k: Parts that k is cut into. They are added in a fixed order.
      cluster_k: A cluster's blocks take the parts, if any, and add them. Or a second launch does.
      multicast: The operand whose tile two neighbouring blocks load once and share. Under
        `tcgen05`, "a" makes the two multiply as a pair (2-CTA).
      panel: Tile rows that the grid covers before it moves along n, to stay within L2.
      kernel: "sm80" is `mma.sync`, which every card has; "sm90" is `wgmma`; "sm100" is `tcgen05`.
        By default the card's own.
      warps_m: Under `mma.sync`, the warps that share a tile's rows.
      warps_n: Those that share its columns. A block has 4 or 8 warps.
      tma: Under `mma.sync`, load by TMA and not by `cp.async`. By default, wherever it can.
    """

    stages: int | None = None
    tile_m: int | None = None
    tile_n: int | None = None
    tile_k: int | None = None
    pingpong: bool | None = None
    swap: bool | None = None
    split_k: int | None = None
    multicast: Literal["none", "a", "b"] | None = None
    panel: int | None = None
    cluster_k: bool | None = None
    kernel: Family | None = None
    warps_m: int | None = None
    warps_n: int | None = None
    tma: bool | None = None

    def __post_init__(self) -> None:
        flags = dict.fromkeys(("pingpong", "swap", "cluster_k", "tma"), (True, False))
        validate(self, **flags, multicast=("none", "a", "b"), kernel=FAMILIES)


def label(config: MatmulConfig) -> str:
    parts = [
        config.kernel,
        f"{config.tile_m}x{config.tile_n}x{config.tile_k} s{config.stages}",
        f"w{config.warps_m}x{config.warps_n}" if config.warps_m else "",
        "tma" if config.tma else "",
        "pp" if config.pingpong else "",
        f"k/{config.split_k}" if config.split_k != 1 else "",
        "ck" if config.cluster_k else "",
        f"mc-{config.multicast}" if config.multicast in ("a", "b") else "",
    ]
    return " ".join(filter(None, parts))
