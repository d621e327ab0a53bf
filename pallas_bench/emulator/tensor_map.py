"""A TMA descriptor: which elements a box covers, and where they go.

ISA: 5.5.3.1 "Bounding Box", 5.5.3.3 "Out of Boundary Access", 5.5.4 "im2col mode",
5.5.7 "Swizzling Modes", 5.5.8 "Tensor-map".
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from pallas_bench.emulator import tf32
from pallas_bench.emulator.hazards import Hazard, NotEmulated

CHUNK = 16  # Bytes that a swizzle moves together. As a swizzle span, it means none.
# Where a descriptor has its element type, and the bit there that makes f32 into tf32. Both are
# read from the code that ptxas emits for `tensormap.replace.tile.elemtype`.
TYPE_WORD, TF32_BIT = 8, 0x10000


def swizzled(addresses: np.ndarray, span: int) -> np.ndarray:
    """XORs the 1, 2 or 3 address bits from bit 7 into those from bit 4."""
    return addresses ^ (((addresses >> 7) & (span // CHUNK - 1)) << 4)


def as_loaded(data: np.ndarray, element: str | None) -> np.ndarray:
    """Returns the bytes that a load delivers.

    A tf32 load rounds to nearest even. That comes from Triton's tests, and not from the ISA.
    """
    return tf32.rounded(data.view(np.float32), "rn").view(np.uint8) if element == "tf32" else data


@dataclasses.dataclass(frozen=True)
class TensorMap:
    """A decoded descriptor. Axes run from major to minor, and strides count elements.

    In im2col mode, `box` is (pixels, channels), and `windows` holds for each spatial axis the
    positions at which a filter's window may start.
    """

    base: int
    element: str  # A PTX type.
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    windows: tuple[range, ...] = ()

    def with_bits(self, bits: int) -> "TensorMap":
        """Returns the descriptor after the host has set these bits of its `TYPE_WORD`."""
        if not bits:
            return self
        if (self.element, bits) != ("f32", TF32_BIT):
            raise NotEmulated(
                f"the emulator has no rule for bits {bits:#x} in a TMA descriptor of {self.element}"
            )
        return dataclasses.replace(self, element="tf32")

    def check(self) -> None:
        """Checks the limits that the CUDA driver API gives for `cuTensorMapEncodeTiled`.

        Those of `cuTensorMapEncodeIm2col` differ in allowing more rows.
        """
        sides = self.box[1:] if self.windows else self.box
        row = self.box[-1] * self.itemsize
        strides = [stride * self.itemsize for stride in self.strides[:-1]]
        rules = {
            "1 to 5 axes": 1 <= len(self.sizes) <= 5,
            "a base that is a multiple of 16 bytes": self.base % 16 == 0,
            "sizes from 1 to 2³²": all(1 <= size <= 2**32 for size in self.sizes),
            "a minor stride of 1": self.strides[-1] == 1,
            "strides in multiples of 16 bytes": all(s % 16 == 0 and s < 2**40 for s in strides),
            "box sides from 1 to 256": all(1 <= side <= 256 for side in sides),
            "1 to 1,024 pixels": not self.windows or 1 <= self.box[0] <= 1024,
            "an im2col bounding box that is not empty": all(self.windows),
            "box rows in multiples of 16 bytes": row % 16 == 0,
            "box rows within the swizzle span": self.swizzle == CHUNK or row <= self.swizzle,
        }
        for rule, holds in rules.items():
            if not holds:
                raise Hazard(
                    "launch",
                    f"a TMA descriptor needs {rule}; this one has sizes {self.sizes}, strides "
                    f"{self.strides} and box {self.box} of {self.element}",
                )
        if row < self.swizzle:
            raise NotEmulated("the emulator has no rule for a TMA box narrower than its swizzle")

    def in_chunks(self, corner: Sequence[int]) -> tuple["TensorMap", list[int]]:
        """Restates a copy in 16-byte items, which is quicker, if the tensor's rows allow it."""
        wide = self._chunked
        return wide, [*corner[:-1], corner[-1] * self.itemsize // wide.itemsize]

    def clip(self, corner: Sequence[int]) -> tuple[tuple[slice, ...], np.ndarray]:
        """Returns the part of the box inside the tensor, and its byte offsets from `base`."""
        inside = tuple(
            slice(max(-start, 0), max(size - start, 0))
            for start, size in zip(corner, self.sizes, strict=True)
        )
        first = sum(start * stride for start, stride in zip(corner, self.strides, strict=True))
        return inside, self._box_offsets[inside] + first * self.itemsize

    def clip_rows(self, rows: np.ndarray, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Works as `clip` does, but for a box whose rows lie anywhere, and returns a mask.

        `rows` has each row's coordinates on all axes but the last. They all start at `column`.
        """
        columns = np.arange(column, column + self.box[-1])
        rows_inside = ((rows >= 0) & (rows < self.sizes[:-1])).all(axis=1)
        inside = rows_inside[:, None] & (columns >= 0) & (columns < self.sizes[-1])
        offsets = (rows @ self.strides[:-1])[:, None] + columns
        return inside, offsets[inside] * self.itemsize

    def window_starts(self, corner: Sequence[int]) -> np.ndarray:
        """Returns the image and the position of each window that an im2col copy reads.

        The first is at `corner`. The others follow in row-major order, and on into the next images.
        """
        position = list(corner[:-1])
        for start, window in zip(position[1:], self.windows, strict=True):
            if not window.start <= start < window.stop:
                detail = f"an im2col copy starts at {position}, outside its bounding box"
                raise Hazard("out of bounds", detail)
        starts = []
        for _ in range(self.box[0]):
            starts.append(position.copy())
            for axis, window in reversed([*enumerate(self.windows, 1)]):
                position[axis] += window.step
                if position[axis] < window.stop:
                    break
                position[axis] = window.start
            else:
                position[0] += 1
        return np.array(starts)

    @functools.cached_property
    def _chunked(self) -> "TensorMap":
        each = CHUNK // self.itemsize
        if self.sizes[-1] % each:
            return self
        return dataclasses.replace(
            self,
            itemsize=CHUNK,
            sizes=(*self.sizes[:-1], self.sizes[-1] // each),
            strides=(*(stride // each for stride in self.strides[:-1]), 1),
            box=(*self.box[:-1], self.box[-1] // each),
        )

    @functools.cached_property
    def _box_offsets(self) -> np.ndarray:
        return np.tensordot(self.strides, np.indices(self.box), 1) * self.itemsize
