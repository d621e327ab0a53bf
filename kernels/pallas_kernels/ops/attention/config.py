"""The choices that decide how fast attention runs, but not what it computes."""

import dataclasses

from pallas_kernels.tuning.ranking import validate

TILE_SIZES = (64, 128, 192)
MOST_STAGES = 8
MOST_SPLITS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """A schedule for attention. A heuristic fills in every field that is left as None.

    Attributes:
      tile_q: Queries that one block takes at a time.
      tile_kv: Keys in one step.
      stages: Key tiles, and value tiles, that shared memory holds at once.
      pingpong: The warpgroups take turns on the tensor cores, so that one's softmax hides
        behind another's matmuls.
      multicast: Two neighbouring blocks load each key and value tile once and share it.
      splits: Parts that the keys are cut into when decoding. XLA merges their results.
      fused_backward: One kernel makes all three gradients, in five matmuls. Otherwise two take
        seven. The other fields apply to the forward pass alone.
      kernel: "sm90" is Hopper's `wgmma` kernel, and "sm80" the `mma.sync` one that any card runs.
        Only the first has `pingpong`, `multicast` and `fused_backward`.
    """

    tile_q: int | None = None
    tile_kv: int | None = None
    stages: int | None = None
    pingpong: bool | None = None
    multicast: bool | None = None
    splits: int | None = None
    fused_backward: bool | None = None
    kernel: str | None = None

    def __post_init__(self) -> None:
        validate(
            self,
            tile_q=TILE_SIZES,
            tile_kv=(32, *TILE_SIZES),
            stages=range(1, MOST_STAGES + 1),
            pingpong=(True, False),
            multicast=(True, False),
            fused_backward=(True, False),
            splits=range(1, MOST_SPLITS + 1),
            kernel=("sm80", "sm90"),
        )


def label(config: AttentionConfig) -> str:
    parts = [
        "sm80" if config.kernel == "sm80" else "",
        f"{config.tile_q}x{config.tile_kv} s{config.stages}",
        "pp" if config.pingpong else "",
        "mc" if config.multicast else "",
        f"kv/{config.splits}" if config.splits != 1 else "",
        "fb" if config.fused_backward else "",
    ]
    return " ".join(filter(None, parts))
