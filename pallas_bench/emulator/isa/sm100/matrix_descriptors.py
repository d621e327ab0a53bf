"""Reads a matrix from shared memory by its descriptor, for `tcgen05.mma` and `tcgen05.cp`.

The descriptor is that of `wgmma` with two more modes. The ISA also fixes its bit 46 at 1. That is
not checked, since JAX's kernels run without it.

ISA: 9.7.16.4.1 "Shared memory descriptor", 9.7.16.3.3 "Canonical Layouts".
"""

import functools

import numpy as np

from pallas_bench.emulator.hazards import Hazard, NotEmulated
from pallas_bench.emulator.isa.sm90 import descriptors
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.tensor_map import CHUNK, swizzled

_ATOMS_OF_32, _SWIZZLE_128, _SWIZZLE_32 = 1, 2, 6  # Values of the descriptor's top three bits.
_ABSOLUTE = 1 << 52
_SPAN = 128  # Of both modes that `wgmma` lacks.


def k_major(shared: Memory, descriptor: int, rows: int, k_bytes: int, access: Access) -> np.ndarray:
    """Reads a matrix whose rows are contiguous along k, as (rows, k_bytes) bytes."""
    return shared.load(_k_major_offsets(descriptor, rows, k_bytes), CHUNK, access).reshape(rows, -1)


def mn_major(
    shared: Memory, descriptor: int, rows: int, depth: int, itemsize: int, access: Access
) -> np.ndarray:
    """Reads a transposed matrix with `depth` values along k, as (depth, rows * itemsize) bytes."""
    offsets = _mn_major_offsets(descriptor, rows, depth, itemsize)
    return shared.load(offsets, CHUNK, access).reshape(depth, -1)


def _fields(descriptor: int) -> list[int]:
    """Returns the start address, the leading dimension's offset and the stride dimension's."""
    return [(descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32)]


def _swizzle_mode(descriptor: int) -> int:
    if (mode := descriptor >> 61) in (3, 5, 7):
        raise Hazard("out of bounds", f"a matrix descriptor has no swizzling mode {mode}")
    if descriptor >> 49 & 7:
        raise NotEmulated("the emulator has no rule for a matrix descriptor with a base offset")
    return mode


@functools.lru_cache(maxsize=4096)
def _k_major_offsets(descriptor: int, rows: int, k_bytes: int) -> np.ndarray:
    """Returns the offsets of a K-major matrix's 16-byte chunks, in row order.

    In the absolute mode, a row that crosses the swizzle's span goes on at the leading address.

    ISA: 9.7.16.3.1.2 "Absolute address mode for K dimension being 48B".
    """
    mode = _swizzle_mode(descriptor)
    if mode == _ATOMS_OF_32:
        raise NotEmulated("the emulator has 32-byte swizzle atoms only for a transposed matrix")
    if mode == _SWIZZLE_32 and k_bytes > 32:
        raise NotEmulated(f"the emulator has no rule for {k_bytes} bytes of k in a 32-byte swizzle")
    if not descriptor & _ABSOLUTE:
        return descriptors.chunk_offsets(descriptor, rows, True, k_bytes, k_bytes)
    if mode != _SWIZZLE_128:
        raise Hazard("out of bounds", "an absolute leading address needs the 128-byte swizzle")
    start, leading, stride = _fields(descriptor)
    row, chunk = np.indices((rows, k_bytes // CHUNK))
    beyond = start % _SPAN + chunk * CHUNK - _SPAN
    first_row = np.where(beyond < 0, start + chunk * CHUNK, leading + beyond)
    return swizzled(first_row + row // 8 * stride + row % 8 * _SPAN, _SPAN).ravel()


@functools.lru_cache(maxsize=4096)
def _mn_major_offsets(descriptor: int, rows: int, depth: int, itemsize: int) -> np.ndarray:
    """Returns the offsets of a transposed matrix's 16-byte chunks, in k order.

    32-bit values come in atoms of 4 by 128 bytes, whose 32-byte pieces are swizzled.

    ISA: 9.7.16.10.3 "Valid Combinations of Type-Size, Major-ness and Swizzling", 9.7.16.10.6
    "Shared Memory Layout and Swizzling", 5.5.7 "Swizzling Modes".
    """
    if descriptor & _ABSOLUTE:
        raise Hazard("out of bounds", "a transposed matrix cannot have an absolute leading address")
    if (_swizzle_mode(descriptor) == _ATOMS_OF_32) != (itemsize == 4):
        detail = "a transposed matrix must have 32-byte swizzle atoms if it is tf32, and only then"
        raise Hazard("out of bounds", detail)
    if rows * itemsize % CHUNK:
        raise Hazard("out of bounds", f"a transposed 8-bit matrix cannot have {rows} columns")
    if itemsize < 4:
        return descriptors.chunk_offsets(descriptor, rows, False, depth, depth * itemsize)
    start, leading, stride = _fields(descriptor)
    k, chunk = np.indices((depth, rows * itemsize // CHUNK))
    spans, within = np.divmod(chunk * CHUNK, _SPAN)
    offsets = start + k // 4 * stride + k % 4 * _SPAN + spans * leading + within
    return (offsets ^ (offsets >> 7 & 3) << 5).ravel()
