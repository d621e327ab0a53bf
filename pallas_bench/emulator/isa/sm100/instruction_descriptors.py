"""Decodes the instruction descriptor of a `tcgen05.mma`, which gives its shape and its types."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from pallas_bench.emulator.hazards import Hazard, NotEmulated
from pallas_bench.emulator.isa.sm100 import narrow_floats
from pallas_bench.emulator.isa.sm100.tensor_memory import LANES

_F8F6F4 = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_RESULTS = {0: np.float16, 1: np.float32, 2: np.int32}


class Kind(NamedTuple):
    types: dict[int, str]  # What the type fields of the descriptor mean.
    bits: int  # The room that a value takes, with its padding.
    scaled: bool = False


KINDS = {
    "kind::f16": Kind({0: "f16", 1: "bf16"}, 16),
    "kind::tf32": Kind({2: "tf32"}, 32),
    "kind::f8f6f4": Kind(_F8F6F4, 8),
    "kind::i8": Kind({0: "u8", 1: "s8"}, 8),
    "kind::mxf8f6f4": Kind(_F8F6F4, 8, scaled=True),
    "kind::mxf4": Kind({1: "e2m1"}, 4, scaled=True),
    "kind::mxf4nvf4": Kind({1: "e2m1"}, 4, scaled=True),
}


class Qualifiers(NamedTuple):
    """What the opcode of an MMA says."""

    kind: str
    blocks: int
    sparse: bool
    scale_block: int  # How many of A's stored values share a scale, or 0 if there are no scales.


class Operand(NamedTuple):
    """One block's part of A or of B. A row of B is a column of the product."""

    rows: int
    depth: int  # The values that are stored along k.
    type: str
    bits: int
    k_major: bool
    scale_id: int  # The byte of a word in tensor memory at which its scales start.


@dataclasses.dataclass(frozen=True)
class Form:
    a: Operand
    b: Operand
    result: type
    negated: bool
    saturate: bool
    sparsity_selector: int
    scale_type: str


@functools.cache
def decode(descriptor: int, qualifiers: Qualifiers) -> Form:
    """Decodes a descriptor, and checks that the hardware has such an MMA.

    ISA: 9.7.16.4.2 "Instruction descriptor", 9.7.16.2.1 "Matrix Shape".
    """

    def field(start: int, width: int = 1) -> int:
        return descriptor >> start & (1 << width) - 1

    kind, blocks, sparse = KINDS[qualifiers.kind], qualifiers.blocks, qualifiers.sparse
    a_type, b_type = kind.types.get(field(7, 3)), kind.types.get(field(10, 3))
    result = np.float32 if kind.scaled else _RESULTS.get(field(4, 2))
    if not (a_type and b_type and result):
        raise NotEmulated(
            f"the emulator has no `tcgen05.mma.{qualifiers.kind}` as in {descriptor:#x}"
        )
    if field(2) != sparse:
        raise Hazard("out of bounds", "a `tcgen05.mma` and its descriptor disagree on sparsity")
    m, n = 128 * field(27, 2) if kind.scaled else 16 * field(24, 5), 8 * field(17, 6)
    if m not in (64 * blocks, 128 * blocks) or n % (8 * blocks) or not 0 < n <= 256:
        raise Hazard("out of bounds", f"no `tcgen05.mma` of {blocks} blocks is {m} by {n}")
    if sparse and (m // blocks < LANES or a_type == "tf32"):
        raise NotEmulated("the emulator has no sparse `tcgen05.mma` of tf32, or of 64 rows a block")
    depth = 96 if kind.bits == 4 and field(31) else 256 // kind.bits
    b_depth = 2 * depth if sparse else depth
    form = Form(
        a=Operand(m // blocks, depth, a_type, kind.bits, not field(15), field(29, 2)),
        b=Operand(n // blocks, b_depth, b_type, kind.bits, not field(16), field(4, 2)),
        result=result,
        negated=field(13) != field(14),
        saturate=bool(field(3)),
        sparsity_selector=0 if kind.scaled else field(0, 2),
        scale_type="ue8m0" if field(23) else "ue4m3",
    )
    _check(form, qualifiers)
    return form


def _check(form: Form, qualifiers: Qualifiers) -> None:
    """Checks the rules for narrow types, for scales and for sparsity.

    ISA: 9.7.16.10.3 "Valid Combinations of Type-Size, Major-ness and Swizzling", 9.7.16.10.7 "Block
    Scaling for tcgen05.mma.sync", 9.7.16.10.8.4 "Sparsity selector".
    """
    a, b, block = form.a, form.b, qualifiers.scale_block
    rules = {
        "K-major operands of 4 or 6 bits": all(
            operand.k_major or operand.type not in narrow_floats.BITS for operand in (a, b)
        )
    }
    if block:
        alignment = math.gcd(a.depth // block, 4)
        rules |= {
            "ue8m0 scales for blocks of 32": form.scale_type == "ue8m0" or block == 16,
            f"scale IDs that are multiples of {alignment}": (
                a.scale_id % alignment == b.scale_id % alignment == 0
            ),
        }
    if qualifiers.sparse:
        rules |= {
            "a dense A for a k of 96": a.depth != 96,
            "a sparsity selector of 0, or for 16-bit types of 1": (
                form.sparsity_selector <= (1 if a.bits == 16 else 0)
            ),
        }
    for rule, holds in rules.items():
        if not holds:
            raise Hazard("out of bounds", f"a `tcgen05.mma.{qualifiers.kind}` needs {rule}")
