"""An operand's tile in shared memory: the boxes that TMA fills, and the MMA's view of them.

A box is one swizzle line wide, so that an array of any size can be loaded.
"""

import math

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.ops.matmul.operand import Operand
from pallas_kernels.ops.matmul.sm100.plan import LINE
from pallas_kernels.sm80.compat import Register, constant, ptx

# A descriptor's upper half: 1,024 bytes between groups of 8 lines, its version, and the swizzle.
_DESCRIPTOR_HIGH = (8 * LINE >> 4) | 1 << 14 | 2 << 29


def box(operand: Operand) -> tuple[int, ...]:
    return (*operand.tile[:-1], operand.line if operand.swizzle else operand.tile[-1])


def box_bytes(operand: Operand) -> int:
    return math.prod(box(operand)) * ITEMSIZE[operand.dtype]


def corners(operand: Operand, outer: Register, k: Register) -> list[list[Register]]:
    """Of each box of the tile that is the `outer`th along m or n, and the `k`th along k."""
    index = {"outer": outer, "k": k, "fixed": constant(0)}
    *major, minor = (index[x] * size for x, size in zip(operand.axes, operand.tile, strict=True))
    return [[*major, minor + start] for start in range(0, operand.tile[-1], box(operand)[-1])]


def is_k_major(operand: Operand) -> bool:
    return operand.axes[-1] == "k"


def encoded(address: Register) -> Register:
    """An address in shared memory, as a descriptor holds it."""
    return (address & 0x3FFFF) >> 4


def descriptor(operand: Operand, stage: Register, outer: int, k: int) -> Register:
    """For the MMA whose part of the tile starts at (`outer`, `k`). `stage` is `encoded`."""
    row, column = (outer, k) if is_k_major(operand) else (k, outer)
    boxes, within = divmod(column, operand.line)
    offset = boxes * box_bytes(operand) + row * LINE + within * ITEMSIZE[operand.dtype]
    leading = 16 if is_k_major(operand) else box_bytes(operand)  # K-major, it is not used.
    low = stage + (offset >> 4 | (leading >> 4) << 16)
    text = f"mov.b64 $0, {{$1, {_DESCRIPTOR_HIGH}}};"
    return ptx(text, low, results=["b64"], ordered=False)[0]
