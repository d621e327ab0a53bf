"""What an attention call computes: everything that its config may depend on."""

import dataclasses
from typing import Any, NamedTuple

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.indexing import round_up
from pallas_kernels.search import validate

# What an attention call computes: everything that its config may depend on.


LONGEST_DECODE = 16
FLAGS = (
    *("causal", "cached", "padded_keys", "padded_queries"),
    *("segmented", "masked", "biased", "gradients"),
)


class Masks(NamedTuple):
    """The arrays, or refs, that say which keys a query sees. Any axis B, N, T or S may be 1."""

    key_lengths: Any = None  # (B,), from `kv_length` or `key_value_seq_lengths`.
    query_lengths: Any = None
    segments: Any = None  # (B, T) and (B, S).
    dense: Any = None  # (B, N, T, S).


class Operands(NamedTuple):
    """If the problem is packed, q, k and v are one array."""

    q: Any
    k: Any
    v: Any
    bias: Any
    masks: Masks


@dataclasses.dataclass(frozen=True)
class Problem:
    """`cached` means that only a run-time number of the `keys` count, and the queries come last.

    If `packed`, the heads of q, k and v lie in that order in one array, as a projection makes them.
    """

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    _: dataclasses.KW_ONLY
    dtype: str = "bfloat16"
    causal: bool = False
    window: tuple[int, int] | None = None
    cached: bool = False
    padded_keys: bool = False
    padded_queries: bool = False
    segmented: bool = False
    masked: bool = False  # By a dense mask.
    biased: bool = False
    packed: bool = False
    gradients: bool = False  # Whether the backward pass follows.

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        sizes = (self.batch, self.queries, self.keys, self.heads, self.kv_heads, self.head_size)
        flags = [name for name in FLAGS if getattr(self, name)]
        if self.window:
            flags.append("window{}+{}".format(*self.window))
        return ",".join(["x".join(map(str, sizes)), self.dtype, *flags])

    @property
    def group(self) -> int:
        """Query heads that share one head of keys and values."""
        return self.heads // self.kv_heads

    @property
    def kv_head_offsets(self) -> tuple[int, int]:
        """Where the heads of k and of v start in their arrays."""
        return (self.heads, self.heads + self.kv_heads) if self.packed else (0, 0)

    @property
    def decoding(self) -> bool:
        return self.queries <= LONGEST_DECODE

    @property
    def rows_per_query(self) -> int:
        """When decoding, the query heads that share keys become the rows of one head."""
        return self.group if self.decoding else 1

    @property
    def folded_heads(self) -> int:
        return self.heads // self.rows_per_query

    @property
    def mma_head_size(self) -> int:
        """The head size, in whole steps of `mma`."""
        return round_up(self.head_size, 16)

    @property
    def needs_tile_lists(self) -> bool:
        """Whether only a pass over arrays can tell which tiles to skip."""
        return self.segmented or self.masked

    @property
    def has_extra_masks(self) -> bool:
        """Whether anything other than `is_causal` hides keys."""
        lengths = self.cached or self.padded_keys or self.padded_queries
        return bool(self.window or lengths or self.needs_tile_lists)

    @property
    def reach(self) -> tuple[int | None, int | None]:
        """How far before and after its own position a query sees. None is no limit."""
        left, right = self.window or (None, None)
        return left, 0 if self.causal else right

    @property
    def first_query_position(self) -> int:
        """The first query's position among the keys, if any cache is full."""
        return self.keys - self.queries if self.cached else 0

    @property
    def kv_bytes_per_head(self) -> int:
        """One query head's share of a sequence's keys and values."""
        return -(-2 * self.tile_bytes(self.keys) // self.group)

    def tile_bytes(self, rows: int) -> int:
        return rows * self.head_size * ITEMSIZE[self.dtype]


# The choices that decide how fast attention runs, but not what it computes.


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
