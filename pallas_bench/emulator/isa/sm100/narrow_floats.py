"""The 4-bit and 6-bit floats of `tcgen05`, and the three ways in which they are packed.

ISA: 9.7.16.10.4 "Packing formats of elements in Tensor and Shared memory", 5.2.3 "Alternate
Floating-Point Data Formats".
"""

import ml_dtypes
import numpy as np

from pallas_bench.emulator.tensor_map import CHUNK

BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}
_DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
}
# The value of every bit pattern of each type.
_VALUES = {
    kind: np.arange(2 ** BITS[kind], dtype=np.uint8).view(dtype).astype(np.float32)
    for kind, dtype in _DTYPES.items()
}
_CONTAINER_SHIFT = {4: 2, 6: 0}  # In a byte of its own, a value ends at bit 5.


def from_pairs(data: np.ndarray) -> np.ndarray:
    """Decodes rows of bytes that each hold two e2m1 values, the first in the low bits."""
    return _VALUES["e2m1"].take(np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), -1))


def from_containers(data: np.ndarray, kind: str) -> np.ndarray:
    """Decodes bytes that each hold one value."""
    return _VALUES[kind].take((data & 63) >> _CONTAINER_SHIFT[BITS[kind]])


def decompress(data: np.ndarray, bits: int) -> np.ndarray:
    """Gives each value a byte, where each 16 bytes of `data` hold 16 values and then padding.

    ISA: 9.7.16.9.1 "Optional Decompression".
    """
    fields = np.unpackbits(data.reshape(-1, CHUNK), axis=1, count=CHUNK * bits, bitorder="little")
    codes = np.packbits(fields.reshape(-1, bits), axis=1, bitorder="little")
    return codes.reshape(data.shape) << _CONTAINER_SHIFT[bits]
