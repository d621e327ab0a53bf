"""What a matmul computes (`Problem`), and the choices that set its speed (`MatmulConfig`)."""

import dataclasses
from typing import Literal

import jax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.matmul.formats import FORMATS, Format
from pallas_kernels.reduction.ops import RowOp
from pallas_kernels.search import validate

MAX_SIZE = 2**31 - 2**16  # TMA coordinates are int32, and tiles overhang the edge.


@dataclasses.dataclass(frozen=True)
class Problem:
    """`batch` matmuls of (m, k) by (k, n). It holds everything that a config may depend on.

    Attributes:
      dtype: The type of a.
      weights: The name of b's format, which is a key of `formats.FORMATS`.
      transpose_a: Whether a is stored as (k, m).
      transpose_b: Whether b is stored as (n, k).
      bias: Whether the epilogue adds a bias.
      activation: As in `Epilogue`.
      residual: The type of the residual, if the epilogue adds one.
      derivative: As in `Epilogue`.
      saves_linear: As in `Epilogue`.
      column_sums: The type of a second result, which is b summed along k. When the matmul is the
        gradient of a layer's weights, that sum is the gradient of the layer's bias.
      prologue: An op that computes a, which has one row, from the array that is passed as a.
      gated: As in `Epilogue`. b still has n columns, but the result has only `out_n`.
    """

    m: int
    n: int
    k: int
    dtype: str
    out_dtype: str
    weights: str = "dense"
    transpose_a: bool = False
    transpose_b: bool = False
    bias: bool = False
    activation: str | None = None
    batch: int = 1
    residual: str | None = None
    derivative: str | None = None
    saves_linear: bool = False
    column_sums: str | None = None
    prologue: RowOp | None = None
    gated: bool = False

    def __post_init__(self) -> None:
        for name in ("batch", "m", "n", "k"):
            if (size := getattr(self, name)) > MAX_SIZE:
                raise ValueError(f"a matmul's {name} may be at most {MAX_SIZE:,}, not {size:,}")

    @property
    def format(self) -> Format:
        return FORMATS[self.weights]

    def epilogue(
        self,
        scales: tuple[jax.Array, ...] = (),
        bias: jax.Array | None = None,
        epilogue_input: jax.Array | None = None,
    ) -> Epilogue[jax.Array]:
        """Returns this problem's epilogue, on these arrays."""
        return Epilogue(
            scales=scales,
            bias=bias,
            input=epilogue_input,
            activation=self.activation,
            derivative=self.derivative,
            saves_linear=self.saves_linear,
            gated=self.gated,
        )

    @property
    def out_n(self) -> int:
        """The columns of the result."""
        return self.n // 2 if self.gated else self.n

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        flags = [name for name in ("transpose_a", "transpose_b", "bias") if getattr(self, name)]
        size = f"{self.batch}x{self.m}x{self.n}x{self.k}"
        parts = [size, self.dtype, self.weights, self.out_dtype, *flags, self.activation]
        fused = ("residual", "derivative", "saves_linear", "column_sums", "gated")
        parts += [f"{name}={getattr(self, name)}" for name in fused if getattr(self, name)]
        return ",".join(filter(None, [*parts, self.prologue.name if self.prologue else None]))

    @property
    def epilogue_input_dtype(self) -> str | None:
        """The type of the (m, n) array that the epilogue reads, if it reads one."""
        return self.out_dtype if self.derivative else self.residual

    @property
    def widens_gradient(self) -> bool:
        """Whether gradients use tf32, because float16 may not hold the weights or the cotangent."""
        wide_result = self.dtype == "float16" and self.out_dtype != "float16"
        return wide_result or self.format.may_exceed(self.dtype)

    @property
    def thin(self) -> bool:
        """Whether a has so few rows that reading b takes most of the time, as in decoding."""
        return self.m <= 64

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def a_bytes(self) -> int:
        return self.batch * self.m * self.k * ITEMSIZE[self.dtype]

    @property
    def b_bytes(self) -> int:
        return self.batch * self.n * self.k * self.format.bits(self.dtype) // 8

    @property
    def out_bytes(self) -> int:
        return self.batch * self.m * self.out_n * ITEMSIZE[self.out_dtype]

    @property
    def epilogue_input_bytes(self) -> int:
        itemsize = ITEMSIZE[self.epilogue_input_dtype] if self.epilogue_input_dtype else 0
        return self.batch * self.m * self.n * itemsize

    @property
    def bytes(self) -> int:
        """The least possible traffic, in which each input is read and each result written once."""
        scales = self.batch * self.format.scale_bytes(self)
        results = self.out_bytes * self.epilogue().results
        return self.a_bytes + self.b_bytes + self.epilogue_input_bytes + results + scales


type Family = Literal["sm80", "sm90", "sm100"]
FAMILIES = ("sm80", "sm90", "sm100")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MatmulConfig:
    """The schedule of a matmul or of `ragged_dot`. The cost model fills in fields left as None.

    A field marked "For" a kernel applies only to that kernel. Setting it for another kernel raises
    `ConfigError`. A tile that needs many registers is allowed but may spill, which `--mode=inspect`
    shows. Under `grad`, the backward matmuls choose their own configs, and so does a forward matmul
    that has an activation or a gate.

    Attributes:
      kernel: "sm80" uses `mma.sync` and runs on every card. "sm90" uses `wgmma` and runs on Hopper.
        "sm100" uses `tcgen05` and runs on a B200 or B300. The default is the card's own kernel, or
        "sm80" if that cannot run the call.
      tile_m: The rows of the result that a block computes at a time. 64, 128 and 256 are usual.
      tile_n: The columns of the result that a block computes at a time. "sm80" takes a power of two
        up to 256, and "sm100" takes 128 or 256.
      tile_k: The values along k that one step of the main loop multiplies.
      stages: The number of steps whose operands shared memory holds at once. More stages hide more
        of the loads' latency.
      split_k: The number of parts that k is cut into, each for its own block. This fills the card
        when the result has few tiles. `ragged_dot` cannot split k.
      panel: The number of tiles along m that the grid covers before it moves along n. It decides
        how well the operands stay in L2.
      multicast: For "sm90" and "sm100". With "a" or "b", two neighbouring blocks load that
        operand's tile once and share it, and with "none" they do not. "sm100" has no "b", and its
        "a" makes the two blocks multiply as a pair (2-CTA).
      pingpong: For "sm90". If True, the two warpgroups that multiply take alternate tiles, so that
        one stores its results while the other multiplies. If False, each takes half of every tile.
      swap: For "sm90". If True, the kernel computes the transposed product, which lets `tile_m` go
        down to 8. Quantised weights with 16-bit activations need True.
      cluster_k: For "sm90". If True, a cluster of blocks adds up the parts of a split k, which
        saves a second launch. It needs a `split_k` of at most 8, and no multicast.
      warps_m: For "sm80". The number of warps that divide a tile's rows among them.
      warps_n: For "sm80". The number of warps that divide a tile's columns among them.
      warps_k: For "sm80". The number of warps that divide each step along k, which suits small
        results. The product of `warps_m`, `warps_n` and `warps_k` must be 4 or 8.
      persistent: For "sm80". If True, a block takes tile after tile, and starts to load the next
        while it stores the last. This suits many tiles with a short k. It cannot be combined with
        `tma`, and `ragged_dot` does not have it.
      tma: For "sm80", on cards that have TMA. If True, the kernel loads by TMA and not by
        `cp.async`. The default is True wherever that is possible.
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
    warps_k: int | None = None
    persistent: bool | None = None

    def __post_init__(self) -> None:
        flags = dict.fromkeys(("pingpong", "swap", "cluster_k", "tma", "persistent"), (True, False))
        validate(self, **flags, multicast=("none", "a", "b"), kernel=FAMILIES)


def label(config: MatmulConfig) -> str:
    """Returns a short description of a config, for tables and logs."""
    along_k = f"x{config.warps_k}" if (config.warps_k or 1) > 1 else ""
    parts = [
        config.kernel,
        f"{config.tile_m}x{config.tile_n}x{config.tile_k} s{config.stages}",
        f"w{config.warps_m}x{config.warps_n}{along_k}" if config.warps_m else "",
        "persistent" if config.persistent else "",
        "tma" if config.tma else "",
        "pp" if config.pingpong else "",
        f"k/{config.split_k}" if config.split_k != 1 else "",
        "ck" if config.cluster_k else "",
        f"mc-{config.multicast}" if config.multicast in ("a", "b") else "",
    ]
    return " ".join(filter(None, parts))
