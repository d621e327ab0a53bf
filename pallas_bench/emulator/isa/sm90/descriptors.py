"""Reads an operand from shared memory by its descriptor, for `wgmma` and for `tcgen05.mma`."""

import functools

import numpy as np

from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.isa.common import mma
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.tensor_map import CHUNK, swizzled

K_BYTES = 32  # A `wgmma` contracts this much of a row.
_SWIZZLES = (CHUNK, 128, 64, 32)


def operands(
    shared: Memory,
    descriptors: tuple[int, ...],
    rows: int,
    kind: str,
    k_major: bool,
    access: Access,
) -> np.ndarray:
    """Reads what matrix descriptors point to, as (operands, rows, k) float32 values."""
    depth = K_BYTES // mma.OPERAND_TYPES[kind].itemsize
    offsets = np.concatenate([chunk_offsets(each, rows, k_major, depth) for each in descriptors])
    data = shared.load(offsets, CHUNK, access)
    values = mma.values(data.reshape(len(descriptors), rows if k_major else depth, -1), kind)
    return values if k_major else values.mT


@functools.lru_cache(maxsize=4096)
def chunk_offsets(
    descriptor: int, rows: int, k_major: bool, depth: int, k_bytes: int = K_BYTES
) -> np.ndarray:
    """Returns the shared-memory offsets of an operand's 16-byte chunks.

    For a K-major operand they are in row order. Otherwise they are in k order, with all the rows'
    chunks for one k together. A row has `depth` values along k, which take `k_bytes`.

    ISA: 9.7.15.5.1.2.2 "Matrix Descriptor Format", 9.7.15.5.1.2.1.3 "Canonical Layouts".
    """
    start, leading, stride = (((descriptor >> bit) & 0x3FFF) << 4 for bit in (0, 16, 32))
    span = _SWIZZLES[descriptor >> 62]
    if (descriptor >> 49) & 7:
        raise NotEmulated("the emulator has no rule for a matrix descriptor with a base offset")
    if k_major:
        row, part = np.indices((rows, k_bytes // CHUNK))
        offsets = row // 8 * stride + row % 8 * span + part * (leading if span == CHUNK else CHUNK)
    else:
        if span == CHUNK:
            leading, stride = stride, leading
        k, chunk = np.indices((depth, rows * k_bytes // depth // CHUNK))
        spans, within = np.divmod(chunk * CHUNK, span)
        offsets = k // 8 * stride + k % 8 * span + spans * leading + within
    return swizzled(start + offsets, span).ravel()
