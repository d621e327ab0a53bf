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
      split_k: Parts that k is cut into. Up to 16 are added in a fixed order.
      cluster_k: The blocks of a cluster take the parts of a split k, and add them up. Otherwise a
        second launch adds them.
      multicast: The operand whose tile two neighbouring blocks load once and share. Under
        `tcgen05`, "a" makes the two multiply as a pair (2-CTA).
      panel: Tile rows that the grid covers before it moves along n, to stay within L2.
      kernel: "sm80" is `mma.sync`, which every card has; "sm90" is `wgmma`; "sm100" is `tcgen05`.
        By default the card's own.
      warps_m: Under `mma.sync`, the warps that share a tile's rows.
      warps_n: Those that share its columns.
      warps_k: Those that share each stage along k. The product of the three is 4 or 8.
      persistent: Under `mma.sync`, a block takes tile after tile, and loads the next tile's first
        stages during its epilogue. Otherwise each tile has a block of its own.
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
