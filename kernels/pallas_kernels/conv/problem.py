"""What one pass of a convolution computes (`Problem`), and what sets its speed (`ConvConfig`).

A convolution and its two gradients are three passes, each of which computes one of the three arrays
(output, input and kernel) from the other two. A tap is one position in the kernel's window.
"""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hopper import smem
from pallas_kernels.indexing import divide, round_up
from pallas_kernels.matmul import problem as matmul_problem
from pallas_kernels.matmul.epilogue import Epilogue
from pallas_kernels.search import validate

type Pass = Literal["forward", "input_grad", "kernel_grad"]
# The two arrays that each pass reads. An array is named after the pass whose result has its shape:
# "forward" is the output, "input_grad" the input, and "kernel_grad" the kernel.
OPERANDS: dict[Pass, tuple[Pass, Pass]] = {
    "forward": ("input_grad", "kernel_grad"),
    "input_grad": ("forward", "kernel_grad"),
    "kernel_grad": ("input_grad", "forward"),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """A pass over (batch, height, width) pixels with a `size` by `size` window.

    It holds everything that a config may depend on. Only a forward pass has an epilogue, which
    `bias`, `activation` and `residual` describe as they do for a matmul.
    """

    batch: int
    height: int
    width: int
    in_channels: int
    out_channels: int
    size: int
    dtype: str
    computes: Pass = "forward"
    bias: bool = False
    activation: str | None = None
    residual: str | None = None

    @property
    def key(self) -> str:
        """The problem's name in tuning caches. Stored files depend on this spelling."""
        image = f"{self.batch}x{self.height}x{self.width}x{self.in_channels}"
        parts = [image, f"{self.size}x{self.size}x{self.out_channels}", self.dtype, self.computes]
        fused = [
            "bias" if self.bias else None,
            self.activation,
            self.residual and f"residual={self.residual}",
        ]
        return ",".join(filter(None, [*parts, *fused]))

    def epilogue(
        self, bias: jax.Array | None = None, residual: jax.Array | None = None
    ) -> Epilogue[jax.Array]:
        """Returns this pass's epilogue, on these arrays."""
        return Epilogue(bias=bias, activation=self.activation, input=residual)

    @property
    def taps(self) -> int:
        return self.size**2

    @property
    def shapes(self) -> dict[Pass, tuple[int, ...]]:
        """The shape of each pass's result, which are those of the output, input and kernel."""
        pixels = (self.batch, self.height, self.width)
        return {
            "forward": (*pixels, self.out_channels),
            "input_grad": (*pixels, self.in_channels),
            "kernel_grad": (self.size, self.size, self.in_channels, self.out_channels),
        }

    @property
    def flops(self) -> int:
        """The pass's FLOPs. As is usual, they include the taps that fall outside the image."""
        return 2 * math.prod(self.shapes["forward"]) * self.taps * self.in_channels

    @property
    def bytes(self) -> int:
        """The least possible traffic, in which each array is read or written once."""
        total = sum(map(math.prod, self.shapes.values())) * ITEMSIZE[self.dtype]
        if self.residual:
            total += math.prod(self.shapes["forward"]) * ITEMSIZE[self.residual]
        return total


def summed_and_produced(problem: Problem) -> tuple[int, int]:
    """Returns how many channels a pass over images sums, and how many it produces."""
    channels = problem.in_channels, problem.out_channels
    return channels if problem.computes == "forward" else channels[::-1]


def reference(
    x: jax.Array,
    kernel: jax.Array,
    *,
    bias: jax.Array | None = None,
    activation: str | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """Computes `conv2d` with XLA's own operations."""
    layout = ("NHWC", "HWIO", "NHWC")
    out = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
    return Epilogue(bias=bias, activation=activation, input=residual).reference(out).astype(x.dtype)


# The choices that decide how fast a convolution runs, but not what it computes.


TILINGS = ("images", "pixels", "lines")
TILE_FIELDS = ("stages", "tile_m", "tile_n", "pingpong", "split_k")  # Shared with the matmul.
SM80_FIELDS = ("stages", "tile_m", "tile_n", "tile_k", "split_k", "warps_m", "warps_n")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvConfig:
    """The schedule of `conv2d`. The cost model fills in fields left as None.

    A field marked "For" a kernel applies only to that kernel. Setting it for the other kernel
    raises `ConfigError`. Under `grad`, the backward passes choose their own configs, and so does a
    forward pass that has an activation.

    Attributes:
      kernel: "sm90" uses `wgmma`, and is the default on Hopper. "sm80" uses `mma.sync`, and runs on
        every card.
      tiling: For "sm90". It says what the rows of a tile are. With "images", they are the same
        pixel of consecutive images, which suits large batches. With "pixels", they are consecutive
        pixels, which suits small batches, but for a 3×3 kernel XLA must first pad the images.
        "lines" is like "images", but a tile holds several neighbouring pixels that share their
        loads. It needs 16-bit operands, a 3×3 kernel, no bias, and 32, 64, 96 or 128 output
        channels.
      tile_m: The images or pixels that a block computes at a time, up to 256.
      tile_n: The output channels that a block computes at a time. With "lines", it is the number of
        channels times the number of neighbouring pixels.
      stages: The number of steps of the main loop whose operands shared memory holds at once.
      split_k: The number of parts that the sum is cut into, each for its own block. A second launch
        adds the parts.
      pingpong: For "sm90". If True, the two warpgroups that multiply take alternate tiles. If
        False, each takes half of every tile.
      multicast: For "sm90". If True, two neighbouring blocks load their tile of the weights once
        and share it.
      tile_k: For "sm80". The number of terms of the sum that one step of the main loop takes.
      warps_m: For "sm80". The number of warps that divide a tile's rows among them.
      warps_n: For "sm80". The number of warps that divide a tile's columns among them. The product
        of `warps_m` and `warps_n` must be 4 or 8.
    """

    tiling: Literal["images", "pixels", "lines"] | None = None
    stages: int | None = None
    tile_m: int | None = None
    tile_n: int | None = None
    pingpong: bool | None = None
    split_k: int | None = None
    multicast: bool | None = None
    kernel: matmul_problem.Family | None = None
    tile_k: int | None = None
    warps_m: int | None = None
    warps_n: int | None = None

    def __post_init__(self) -> None:
        flag = (True, False)
        validate(
            self, tiling=TILINGS, pingpong=flag, multicast=flag, kernel=matmul_problem.FAMILIES
        )


def as_matmul_config(config: ConvConfig) -> matmul_problem.MatmulConfig:
    """Returns the config of the `mma.sync` matmul. Only `cp.async` can gather the windows."""
    fields = {name: getattr(config, name) for name in SM80_FIELDS}
    return matmul_problem.MatmulConfig(kernel="sm80", tma=False, **fields)


def label(problem: Problem, config: ConvConfig) -> str:
    """Returns a short description of a config, for tables and logs."""
    if config.kernel == "sm80":
        return matmul_problem.label(as_matmul_config(config))
    fields = {name: getattr(config, name) for name in TILE_FIELDS}
    tiles = matmul_problem.MatmulConfig(
        tile_k=tile_k(problem, config.tiling),
        multicast="b" if config.multicast else "none",
        **fields,
    )
    return f"{matmul_problem.label(tiles)} {config.tiling}"


# How the `wgmma` kernel sees the images.


LINE_TILE_K = 32  # With the "lines" tiling, deeper stages would leave room for only two.
TF32_ALIGNMENT = 4  # A window along the contiguous axis starts at a multiple of 16 bytes.


def tile_k(problem: Problem, tiling: str | None = None) -> int:
    """Returns a stage's depth: the narrowest swizzle that holds the channels, or the widest."""
    if tiling == "lines":
        return LINE_TILE_K
    itemsize = ITEMSIZE[problem.dtype]
    if problem.computes == "kernel_grad":
        return smem.SWIZZLES[0] // itemsize
    summed, _ = summed_and_produced(problem)
    fitting = [line for line in smem.SWIZZLES if line >= summed * itemsize]
    return min(fitting, default=smem.SWIZZLES[0]) // itemsize


@dataclasses.dataclass(frozen=True)
class Layout:
    """Images as (rows, planes, channels), arranged so that TMA can load any tap's tile as a box.

    With the "images" or "lines" tiling, a row is an image and a plane is a pixel, which is NHWC as
    it stands. With "pixels" there is one plane, and a row is a pixel. Each image then has a border
    of zeros above it and to its left, which is also the border below and to the right of others.
    """

    problem: Problem
    tiling: str

    @property
    def rows_contiguous(self) -> bool:
        """Whether the images must be transposed so that their rows are the contiguous axis.

        The kernel's gradient sums over rows, and `wgmma` sums tf32 only along the contiguous axis.
        """
        return self.problem.computes == "kernel_grad" and self.problem.dtype == "float32"

    @property
    def border(self) -> int:
        """The width of the border of zeros that the images are copied to get."""
        return self.problem.size // 2 if self.tiling == "pixels" else 0

    @property
    def planes(self) -> int:
        return self.problem.height * self.problem.width if self.tiling != "pixels" else 1

    @property
    def rows(self) -> int:
        problem = self.problem
        if self.tiling != "pixels":
            return problem.batch
        images = self._pixel_stride if self._interleaved else problem.batch
        return images * (problem.height + self.border) * (problem.width + self.border)

    @property
    def _interleaved(self) -> bool:
        """Whether the images alternate pixel by pixel, to keep every tap's shift aligned."""
        return self.rows_contiguous and self.border > 0

    @property
    def _pixel_stride(self) -> int:
        """With the "pixels" tiling, the rows between two neighbouring pixels of one image."""
        return round_up(self.problem.batch, TF32_ALIGNMENT) if self._interleaved else 1

    def arrange(self, images: jax.Array, shifted: bool) -> jax.Array:
        """Returns NHWC images in this layout.

        `shifted` says that they are read tap by tap. Otherwise they line up with the output.
        """
        edge = (self.border, 0) if shifted else (0, self.border)
        more_images = self._pixel_stride - len(images) if self._interleaved else 0
        images = jnp.pad(images, [(0, more_images), edge, edge, (0, 0)])
        if self._interleaved:
            images = images.transpose(1, 2, 0, 3)
        return images.reshape(self.rows, self.planes, -1)

    def restore(self, out: jax.Array) -> jax.Array:
        """Returns a result in this layout as NHWC, without its border."""
        batch, height, width = self.problem.batch, self.problem.height, self.problem.width
        return out.reshape(batch, height + self.border, width + self.border, -1)[:, :height, :width]

    def source(
        self, row: jax.Array, plane: jax.Array, tap: jax.Array
    ) -> tuple[jax.Array, jax.Array | int]:
        """Returns the (row, plane) that `tap` reads for the output at (`row`, `plane`)."""
        problem = self.problem
        if problem.size == 1:
            # A tile may overhang into taps that do not exist. Their shift would be misaligned.
            return row, plane
        down, right = divide(tap, problem.size)
        if self.tiling == "pixels":
            return row + (down * (problem.width + self.border) + right) * self._pixel_stride, 0
        y, x = divide(plane, problem.width)
        return self.pixel(row, y + down - problem.size // 2, x + right - problem.size // 2)

    def pixel(self, row: jax.Array, y: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the (row, plane) of a pixel of the image in `row`, or of zeros if outside it."""
        problem = self.problem
        inside = (y >= 0) & (y < problem.height) & (x >= 0) & (x < problem.width)
        # TMA fills rows past the end with zeros, and reads nothing for them.
        past_the_end = jnp.int32(round_up(self.rows, TF32_ALIGNMENT))
        return (
            lax.select(inside, row, past_the_end),
            lax.select(inside, y * problem.width + x, jnp.int32(0)),
        )
