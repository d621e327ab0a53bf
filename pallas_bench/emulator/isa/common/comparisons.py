"""The comparisons of `setp`, which the integer and the float rules share.

ISA: 9.3.1.1 "Integer and Bit-Size Comparisons", 9.3.1.2 "Floating Point Comparisons".
"""

from collections.abc import Callable

import numpy as np

from pallas_bench.emulator.isa.decoder import PACKED, Decoder
from pallas_bench.emulator.program import Compute, Registers

type Comparison = Callable[[np.ndarray, np.ndarray], np.ndarray]

_ORDERED: dict[str, Comparison] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
INTEGER: dict[str, Comparison] = _ORDERED | {
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
# With a NaN operand, the plain forms are false and those that end in "u" are true.
FLOAT: dict[str, Comparison] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINE: dict[str, Callable[..., np.ndarray]] = {
    "and": np.logical_and,
    "or": np.logical_or,
    "xor": np.logical_xor,
}


def setp(op: Decoder, kind: str, compare: Comparison) -> Compute:
    """Builds a `setp` from its comparison.

    With two targets `p|q`, q gets the complement of p. For a packed type, p gets the result for the
    low halves and q that for the high halves.
    """
    combine = _COMBINE.get(op.take(*_COMBINE) or "")
    writers = [op.writer(name.strip(), "pred") for name in op.operands[0].split("|")]
    a, b = (op.reader(operand, kind) for operand in op.operands[1:3])
    if len(writers) == 1 and not combine:
        return op.lanewise(compare, "pred", kind, kind)
    other = op.reader(op.operands[3], "pred") if combine else None

    def run(registers: Registers) -> None:
        result = compare(a(registers), b(registers))
        pair = result.reshape(-1, 2).T.copy() if kind in PACKED else (result, ~result)
        values = [combine(x, other(registers)) for x in pair] if combine and other else pair
        for write, value in zip(writers, values, strict=False):
            write(registers, value)

    return Compute(run)
