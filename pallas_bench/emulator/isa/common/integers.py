"""Integer arithmetic, logic and bit fields."""

import functools
from collections.abc import Callable

import numpy as np

from pallas_bench.emulator.isa.common import comparisons
from pallas_bench.emulator.isa.decoder import (
    INTEGERS,
    SIGNED,
    TYPES,
    Decoder,
    Rules,
    bits_type,
    size_of,
)
from pallas_bench.emulator.program import Compute, Registers

RULES = Rules()


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divides and rounds towards zero, where NumPy's `//` would round down."""
    return (a - np.fmod(a, b)) // b


_UNARY: dict[str, Callable[..., np.ndarray]] = {"neg": np.negative, "abs": np.abs, "not": np.invert}
_BINARY: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@RULES.of(*_UNARY, *_BINARY)
def _simple(op: Decoder) -> Compute | None:
    """Applies the NumPy function of the same meaning.

    ISA: 9.7.1.1 "add", 9.7.1.2 "sub", 9.7.1.8 "div", 9.7.1.9 "rem", 9.7.1.10 "abs",
    9.7.1.11 "neg", 9.7.1.12 "min", 9.7.1.13 "max", 9.7.8.1 "and", 9.7.8.2 "or",
    9.7.8.3 "xor", 9.7.8.4 "not".
    """
    if not (kind := op.take(*INTEGERS, "pred", "s16x2", "u16x2")):
        return None
    if op.mnemonic in ("add", "sub") and kind in INTEGERS:
        kind = bits_type(kind)  # Signed sums have the same bits, and this saves a view.
    if op.mnemonic in _UNARY:
        return op.lanewise(_UNARY[op.mnemonic], kind, kind)
    fn = _BINARY[op.mnemonic]
    if op.take("relu"):
        return op.lanewise(lambda a, b: np.maximum(fn(a, b), 0), kind, kind, kind)
    return op.lanewise(fn, kind, kind, kind)


def _with_carry(op: Decoder, kind: str, term: Callable[..., np.ndarray], count: int) -> Compute:
    """Builds one step of extended-precision arithmetic, from `count` source operands.

    The last operand is added to, or subtracted from, `term` of the others. `addc`, `subc` and
    `madc` also take in the carry flag, and `.cc` sets it.
    """
    carry, bits = op.file.slot("carry", "pred", 0), 8 * size_of(kind)
    reads, writes = op.mnemonic.endswith("c"), ".cc" in op.instruction.opcode
    op.skip("cc")
    sign, raw = -1 if op.mnemonic.startswith("sub") else 1, TYPES[bits_type(kind)]
    write = op.writer(op.operands[0], bits_type(kind))
    readers = [op.reader(operand, kind) for operand in op.operands[1 : count + 1]]
    if reads:
        op.note_read(carry)
    if writes:
        op.note_written(carry)

    def run(registers: Registers) -> None:
        *first, last = (read(registers) for read in readers)
        second = last.view(raw).astype(object) + (registers[carry] if reads else 0)
        total = term(*first).view(raw).astype(object) + sign * second
        write(registers, (total % 2**bits).astype(raw))
        if writes:
            registers[carry] = (total >> bits != 0).astype(bool)

    return Compute(run)


@RULES.of("addc", "subc", "add.cc", "sub.cc")
def _add_with_carry(op: Decoder) -> Compute:
    """Adds or subtracts with the carry flag.

    ISA: 9.7.2.1 "add.cc", 9.7.2.2 "addc", 9.7.2.3 "sub.cc", 9.7.2.4 "subc".
    """
    return _with_carry(op, op.need(*INTEGERS), lambda a: a, 2)


@RULES.of("mul", "mad", "madc")
def _multiply(op: Decoder) -> Compute | None:
    """Computes the low half, the high half or the whole of a product, to which `mad` adds.

    ISA: 9.7.1.3 "mul", 9.7.1.4 "mad", 9.7.2.5 "mad.cc", 9.7.2.6 "madc".
    """
    if not (kind := op.take(*INTEGERS)):
        return None
    part, bits = op.need("lo", "hi", "wide"), 8 * size_of(kind)
    double = f"{kind[0]}{2 * bits}"
    wide = TYPES.get(double, object)  # Python's integers hold 128 bits.
    result = double if part == "wide" else kind
    products: dict[str, Callable[..., np.ndarray]] = {
        "lo": np.multiply,
        "wide": lambda a, b: a.astype(wide) * b.astype(wide),
        "hi": lambda a, b: ((a.astype(wide) * b.astype(wide)) >> bits).astype(a.dtype),
    }
    product = products[part]
    if op.mnemonic == "mul":
        return op.lanewise(product, result, kind, kind)
    if op.mnemonic == "madc" or ".cc" in op.instruction.opcode:
        return _with_carry(op, kind, product, 3)
    return op.lanewise(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@RULES.of("setp")
def _setp(op: Decoder) -> Compute | None:
    """Compares integers.

    ISA: 9.7.6.2 "setp".
    """
    if not (kind := op.take(*INTEGERS)):
        return None
    return comparisons.setp(op, kind, comparisons.INTEGER[op.need(*comparisons.INTEGER)])


@RULES.of("shl", "shr")
def _shift(op: Decoder) -> Compute:
    """Shifts. An amount past the width shifts every bit out, in PTX and in NumPy alike.

    ISA: 9.7.8.8 "shl", 9.7.8.9 "shr".
    """
    kind = op.need(*INTEGERS)
    shift: np.ufunc = np.left_shift if op.mnemonic == "shl" else np.right_shift
    if kind in ("b32", "u32", "b64", "u64"):
        return op.lanewise(shift, kind, kind, "u32")
    return op.lanewise(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), kind, kind, "u32")


@RULES.of("shf")
def _funnel_shift(op: Decoder) -> Compute:
    """Shifts two registers as one 64-bit value, and keeps 32 bits of it.

    ISA: 9.7.8.7 "shf".
    """
    left = op.need("l", "r") == "l"
    clamp = op.need("clamp", "wrap") == "clamp"
    kind = op.need("b32")

    def shift(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        n = np.minimum(amount, 32) if clamp else amount & 31
        return (high << n) | (low >> (32 - n)) if left else (high << (32 - n)) | (low >> n)

    return op.lanewise(shift, kind, kind, kind, "u32")


@RULES.of("bfe")
def _extract_field(op: Decoder) -> Compute:
    """Extracts a bit field.

    ISA: 9.7.1.19 "bfe".
    """
    kind = op.need("u32", "u64", "s32", "s64")
    bits = 8 * size_of(kind)

    def extract(a: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (np.minimum(x & 0xFF, bits).astype(a.dtype) for x in (start, length))
        spare = bits - length  # Shifting there and back extends the field's sign, if `a` has one.
        return ((a >> start) << spare) >> spare

    return op.lanewise(extract, kind, kind, "u32", "u32")


@RULES.of("bfi")
def _insert_field(op: Decoder) -> Compute:
    """Inserts a bit field.

    ISA: 9.7.1.20 "bfi".
    """
    kind = op.need("b32", "b64")

    def insert(a: np.ndarray, b: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = ((np.ones_like(a) << (length & 0xFF)) - 1) << (start & 0xFF)
        return (b & ~mask) | ((a << (start & 0xFF)) & mask)

    return op.lanewise(insert, kind, kind, kind, "u32", "u32")


@RULES.of("popc", "clz", "brev", "bfind")
def _bit_scan(op: Decoder) -> Compute:
    """Counts, reverses or searches a value's bits.

    ISA: 9.7.1.14 "popc", 9.7.1.15 "clz", 9.7.1.16 "bfind", 9.7.1.18 "brev".
    """
    kind = op.need(*(name for name in INTEGERS if name not in SIGNED))
    bits, from_top = 8 * size_of(kind), op.mnemonic == "bfind" and op.take("shiftamt")
    scans: dict[str, Callable[[int], int]] = {
        "popc": int.bit_count,
        "clz": lambda a: bits - a.bit_length(),
        "brev": lambda a: int(f"{a:0{bits}b}"[::-1], 2),
        "bfind": lambda a: (
            (bits - a.bit_length() if a and from_top else a.bit_length() - 1) % 2**32
        ),
    }
    scan, result = scans[op.mnemonic], kind if op.mnemonic == "brev" else "u32"
    return op.lanewise(lambda a: np.array([*map(scan, a.tolist())], TYPES[result]), result, kind)


@RULES.of("lop3")
def _lop3(op: Decoder) -> Compute:
    """Applies a truth table, whose bit 4a + 2b + c is the result for input bits a, b and c.

    ISA: 9.7.8.6 "lop3".
    """
    kind, table = op.need("b32"), op.integer(op.operands[4])
    rows = [row for row in range(8) if (table >> row) & 1]

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        a_is, b_is, c_is, result = (~a, a), (~b, b), (~c, c), np.zeros_like(a)
        for row in rows:
            result |= a_is[row >> 2] & b_is[(row >> 1) & 1] & c_is[row & 1]
        return result

    return op.lanewise(look_up, kind, kind, kind, kind, kind)


@RULES.of("prmt")
def _permute(op: Decoder) -> Compute:
    """Picks four bytes from two registers. Only the default mode has a rule.

    ISA: 9.7.9.7 "prmt".
    """

    def permute(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        index, shifts = _byte_choices(selector.tobytes())
        chosen = np.concatenate((a, b)).view(np.int8).take(index)
        return chosen if shifts is None else chosen >> shifts

    kind = op.need("b32")
    return op.lanewise(permute, kind, kind, kind, kind)


@functools.lru_cache(maxsize=1024)
def _byte_choices(selector: bytes) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the index of each result byte, and the shifts that replicate signs, if any do.

    Each nibble of the selector picks one of the 8 bytes of a and b. If the nibble's top bit is set,
    the result byte is filled with the sign of the picked one.
    """
    nibbles = (np.frombuffer(selector, np.uint32)[:, None] >> np.arange(0, 16, 4)) & 15
    lanes = len(nibbles)
    index = ((nibbles >> 2) & 1) * 4 * lanes + 4 * np.arange(lanes)[:, None] + (nibbles & 3)
    shifts = (7 * (nibbles >> 3)).astype(np.int8).ravel()
    return index.ravel(), shifts if shifts.any() else None
