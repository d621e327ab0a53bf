"""What an attention call computes, its arrays, and the config that decides only its speed.

In shapes, B is the batch, T the queries, S the keys, N the heads of q, K the heads of k and v, and
H the head size. The values may have a head size of their own.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.indexing import round_up
from pallas_kernels.search import validate

MOST_DECODING_QUERIES = 16
TILE_SIZES = (64, 128, 192)
MOST_STAGES = 8
MOST_SPLITS = 64
MOST_POSITIONS = 2**20  # Schedules are worked out tile by tile, while tracing.
WIDEST_WINDOW = MOST_POSITIONS, MOST_POSITIONS
# The fields that a problem's key names if they are true, in that order.
_KEY_FLAGS = (
    "causal",
    "cached",
    "padded_keys",
    "padded_queries",
    "segmented",
    "masked",
    "biased",
    "sinks",
    "gradients",
)


class Masks(NamedTuple):
    """The arrays that say which keys a query sees. Any axis B, N, T or S may have size 1."""

    key_lengths: jax.Array | None = None  # (B,), from `kv_length` or `key_value_seq_lengths`.
    query_lengths: jax.Array | None = None  # (B,).
    segments: tuple[jax.Array, jax.Array] | None = None  # The ids, as (B, T) and (B, S).
    dense: jax.Array | None = None  # Booleans, as (B, N, T, S).
    window: tuple[jax.Array, jax.Array] | None = None  # A traced window's two sides, each (B,).


class Operands(NamedTuple):
    """A call's arrays. If the problem is packed, q, k and v are the same array."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    bias: jax.Array | None
    masks: Masks
    sinks: jax.Array | None = None  # (B, N), where B may be 1.


@dataclasses.dataclass(frozen=True)
class Problem:
    """Everything about a call that its config may depend on.

    Attributes:
      own_value_size: The head size of v and of the output, if it is not that of q and k.
      window: How many keys before and after its own position a query sees.
      traced_window: The kernels read the window from the `Masks`. `window` is then the widest one,
        since the schedule must suit any.
      cached: The call has `kv_length`. Only that many keys count, and the queries come last.
      padded_keys: The call has `key_value_seq_lengths`.
      padded_queries: The call has `query_seq_lengths`.
      segmented: The call has `segment_ids`.
      masked: The call has a dense mask.
      bias_bytes: What a tile of any bias takes for each score: the size of its type, or 0 if it is
        a vector. It is no part of the key, and a config for the default fits every bias.
      soft_cap: The call's `logits_soft_cap`. The key says only whether there is one.
      sinks: The call has `sinks`.
      packed: The heads of q, k and v lie in that order in one array, as a projection makes them.
      gradients: The backward pass follows.
    """

    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    _: dataclasses.KW_ONLY
    dtype: str = "bfloat16"
    own_value_size: int | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    traced_window: bool = False
    cached: bool = False
    padded_keys: bool = False
    padded_queries: bool = False
    segmented: bool = False
    masked: bool = False
    biased: bool = False
    bias_bytes: int = 4
    soft_cap: float | None = None
    sinks: bool = False
    packed: bool = False
    gradients: bool = False

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        sizes = (self.batch, self.queries, self.keys, self.heads, self.kv_heads, self.head_size)
        flags = [name for name in _KEY_FLAGS if getattr(self, name)]
        if self.traced_window:
            flags.append("traced_window")
        elif self.window:
            flags.append("window{}+{}".format(*self.window))
        if self.soft_cap:
            flags.append("capped")
        if self.own_value_size:
            flags.append(f"values{self.own_value_size}")
        return ",".join(["x".join(map(str, sizes)), self.dtype, *flags])

    def with_head_sizes(self, head_size: int, value_size: int) -> Self:
        own = None if value_size == head_size else value_size
        return dataclasses.replace(self, head_size=head_size, own_value_size=own)

    @property
    def value_size(self) -> int:
        """The head size of v and of the output."""
        return self.own_value_size or self.head_size

    @property
    def larger_head_size(self) -> int:
        return max(self.head_size, self.value_size)

    @property
    def group(self) -> int:
        """The number of query heads that share one head of keys and values."""
        return self.heads // self.kv_heads

    @property
    def kv_head_offsets(self) -> tuple[int, int]:
        """Where the heads of k and of v start in their arrays."""
        return (self.heads, self.heads + self.kv_heads) if self.packed else (0, 0)

    @property
    def decoding(self) -> bool:
        """Whether there are so few queries that the kernels run as `decoding.py` describes."""
        return self.queries <= MOST_DECODING_QUERIES

    @property
    def rows_per_query(self) -> int:
        """When decoding, the query heads that share keys become the rows of one head."""
        return self.group if self.decoding else 1

    @property
    def folded_heads(self) -> int:
        """The number of heads that a forward kernel sees, after any have become rows."""
        return self.heads // self.rows_per_query

    @property
    def mma_head_size(self) -> int:
        """The head size, rounded up to the 16 values that one `mma.sync` sums over."""
        return round_up(self.head_size, 16)

    @property
    def mma_value_size(self) -> int:
        """The values' head size, rounded up likewise."""
        return round_up(self.value_size, 16)

    @property
    def has_bias_matrix(self) -> bool:
        return self.biased and self.bias_bytes > 0

    @property
    def needs_tile_lists(self) -> bool:
        """Whether XLA must read the masks before the launch, to list the tiles to visit."""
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
        """The first query's position among the keys, assuming that any cache is full."""
        return self.keys - self.queries if self.cached else 0

    @property
    def kv_bytes_per_head(self) -> int:
        """One query head's share of the bytes of a sequence's keys and values."""
        return math.ceil(self.pair_bytes(self.keys) / self.group)

    def tile_bytes(self, rows: int) -> int:
        """Returns the size of this many rows of one head of q or k."""
        return rows * self.head_size * ITEMSIZE[self.dtype]

    def value_bytes(self, rows: int) -> int:
        """Returns the size of this many rows of one head of v or of the output."""
        return rows * self.value_size * ITEMSIZE[self.dtype]

    def pair_bytes(self, rows: int) -> int:
        """Returns the size of this many rows of both k and v, or of both q and the output."""
        return self.tile_bytes(rows) + self.value_bytes(rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """The schedule of `attention`. The cost model fills in fields left as None.

    The tiles and stages are those of the forward pass. The backward kernels choose their own.

    Attributes:
      kernel: "sm90" uses `wgmma`, and is the default on Hopper for the head sizes that it takes.
        "sm80" uses `mma.sync`, and runs on every card.
      tile_q: The number of queries that a block takes at a time: 64 or 128, or for "sm90" also 192.
      tile_kv: The number of keys in one step of the main loop: 64 or 128, for "sm90" also 192, and
        for "sm80" also 32. Large heads and a large `tile_q` leave registers for fewer keys.
      stages: The number of key tiles, and of value tiles, that shared memory holds at once. It may
        be up to 8, and "sm90" needs at least 2.
      splits: The number of parts that the keys are cut into, each for its own block, up to 64. XLA
        merges the results. Only a call with at most 16 queries can be split.
      pingpong: For "sm90". If True, the warpgroups take turns on the tensor cores, so that one
        computes its softmax while another multiplies. It needs a `tile_q` of at least 128.
      multicast: For "sm90". If True, two neighbouring blocks load each key and value tile once and
        share it. It needs more than 16 queries, and no `kv_length`.
      fused_backward: For "sm90". If True, one kernel computes all three gradients in five matmuls.
        If False, two kernels take seven. True needs one head size of 64 or 128, and sequence
        lengths that are multiples of 8. It allows `is_causal`, but no other mask, and no bias, soft
        cap, sinks or `kv_length`.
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
    """Describes a config in a few characters, for tables."""
    parts = [
        "sm80" if config.kernel == "sm80" else "",
        f"{config.tile_q}x{config.tile_kv} s{config.stages}",
        "pp" if config.pingpong else "",
        "mc" if config.multicast else "",
        f"kv/{config.splits}" if config.splits != 1 else "",
        "fb" if config.fused_backward else "",
    ]
    return " ".join(filter(None, parts))
