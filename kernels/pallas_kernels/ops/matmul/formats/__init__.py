"""The forms that a matmul's operands can take. A new one is a file here, and a name below."""

from typing import Any

from pallas_kernels.ops.matmul.formats.dense import Dense
from pallas_kernels.ops.matmul.formats.eight_bit import EightBit
from pallas_kernels.ops.matmul.formats.fp8 import Fp8
from pallas_kernels.ops.matmul.formats.int4 import Int4
from pallas_kernels.ops.matmul.formats.int8 import Int8
from pallas_kernels.ops.matmul.formats.packed import Packed

PACKED = (Packed, Fp8, Int4)  # What `quantize` can make.
FORMATS: dict[str, Dense] = {
    one.name: one for kind in (*PACKED, EightBit, Int8, Dense) for one in kind.variants()
}


def of(weights: Any) -> Dense:
    """For activations in floats of 16 bits or more."""
    return next(one for one in FORMATS.values() if one.matches(weights))
