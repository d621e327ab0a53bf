"""The PTX instructions of the `mma.sync` kernels. An `offset` is added to the address for free."""

from collections.abc import Sequence

from pallas_kernels.core import ITEMSIZE
from pallas_kernels.sm80.compat import Predicate, Register, constant, ptx

CHUNK = 16  # The bytes that one `cp.async` copies, and that one row of an `ldmatrix` has.
MMA_M, MMA_N, MMA_K_BYTES = 16, 8, 32
_MMA_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32"}


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def mma_k(dtype: str) -> int:
    return MMA_K_BYTES // ITEMSIZE[dtype]


def mma(
    dtype: str, a: Sequence[Register], b: Sequence[Register], acc: Sequence[Register]
) -> list[Register]:
    """A warp's (16, 8) `acc + a @ b`. float32 operands lose their low 13 bits."""
    kind = _MMA_TYPES[dtype]
    opcode = f"mma.sync.aligned.m16n8k{mma_k(dtype)}.row.col.f32.{kind}.{kind}.f32"
    operands = f"{_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(10, 4)}"
    return ptx(f"{opcode} {operands};", *a, *b, *acc, results=["f32"] * 4)


def load_matrices(address: Register, offset: int, transposed: bool) -> list[Register]:
    """Four 8 by 8 matrices of 16-bit words. Lanes 8i to 8i + 7 point to the rows of the i-th."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return ptx(f"{opcode} {_list(0, 4)}, [$4+{offset}];", address, results=["b32"] * 4)


def copy_async(target: Register, offset: int, source: Register, inside: Predicate) -> None:
    """Starts to copy a chunk to shared memory. One that is not `inside` is not read, and is 0."""
    text = f"cp.async.cg.shared.global.L2::128B [$0+{offset}], [$1], {CHUNK}"
    if isinstance(inside, bool):
        ptx(f"{text}, {CHUNK * inside};", target, source)
    else:
        ptx(f"{text}, $2;", target, source, inside ^ True)


def commit_copies() -> None:
    ptx("cp.async.commit_group;")


def await_copies(pending: int) -> None:
    """Returns when all but the last `pending` groups of every thread in the block have landed."""
    ptx(f"cp.async.wait_group {pending};")
    block_barrier()


def block_barrier() -> None:
    ptx("bar.sync 0;")


def warp_barrier() -> None:
    ptx("bar.warp.sync 0xffffffff;")


def _vector(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def load_words(space: str, address: Register, offset: int, count: int) -> list[Register]:
    text = f"ld.{space}{_vector(count)}.b32 {_list(0, count)}, [${count}+{offset}];"
    return ptx(text, address, results=["b32"] * count)


def store_words(
    space: str, address: Register, offset: int, words: Sequence[Register], inside: Predicate = True
) -> None:
    text = f"st.{space}{_vector(len(words))}.b32 [$0+{offset}], {_list(1, len(words))};"
    _guarded(inside, text, address, *words)


def _guarded(inside: Predicate, text: str, *operands: Register) -> None:
    if isinstance(inside, Register):
        ptx(f"@${len(operands)} {text}", *operands, inside)
    elif inside:
        ptx(text, *operands)


def load_floats(address: Register, dtype: str, count: int) -> list[Register]:
    """One, two or four values from global memory, as float32."""
    if dtype == "float32":
        return [word.as_float() for word in load_words("global", address, 0, count)]
    if count == 1:
        words = ptx("ld.global.u16 $0, [$1];", address, results=["b32"])
    else:
        words = load_words("global", address, 0, count // 2)
    return [value for word in words for value in _unpacked(word, dtype)][:count]


def _unpacked(word: Register, dtype: str) -> list[Register]:
    if dtype == "bfloat16":
        return [(word << 16).as_float(), (word & -(2**16)).as_float()]
    halves = ptx("mov.b32 {$0, $1}, $2;", word, results=["b16"] * 2, ordered=False)
    return [ptx("cvt.f32.f16 $0, $1;", x, results=["f32"], ordered=False)[0] for x in halves]


def packed(low: Register, high: Register, dtype: str) -> Register:
    """Two float32 values, rounded to a 16-bit type."""
    text = f"cvt.rn.{_MMA_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return ptx(text, low, high, results=["b32"], ordered=False)[0]


def store_floats(
    address: Register, dtype: str, values: Sequence[Register], inside: Predicate
) -> None:
    """Rounds one, two or four float32 values to `dtype`, and stores them in global memory."""
    if dtype == "float32":
        store_words("global", address, 0, [value.bits() for value in values], inside)
    elif len(values) == 1:
        _guarded(inside, "st.global.u16 [$0], $1;", address, packed(values[0], values[0], dtype))
    else:
        pairs = zip(values[::2], values[1::2], strict=True)
        store_words("global", address, 0, [packed(*pair, dtype) for pair in pairs], inside)


def low_bytes_as_floats(word: Register, dtype: str) -> Register:
    """The int8 values in bytes 0 and 2, exactly, as a pair of 16-bit floats.

    Each is spliced into the mantissa of a power of two, since conversions run at a lower rate.
    """

    def pair(opcode: str, *operands: Register, rest: str = "") -> Register:
        names = ", ".join(f"${index}" for index in range(1 + len(operands)))
        return ptx(f"{opcode} {names}{rest};", *operands, results=["b32"], ordered=False)[0]

    def twice(half: int) -> Register:
        return constant(half * 0x10001 - (half >> 15 << 32))

    def spliced(mask: int, base: int) -> Register:
        return pair("lop3.b32", word, twice(mask), twice(base), rest=", 0x6a")  # a & b ^ c

    if dtype == "float16":  # 0x6400 is 1024 with a unit last place; flipping the sign adds 128.
        return pair("sub.f16x2", spliced(0xFF, 0x6480), twice(0x6480))
    # 0x4300 is 128 with a unit last place. The sign bit lands in the exponent and makes 256.
    # Before Hopper, the only bfloat16 arithmetic is `fma`; 0xBF80 is -1.
    return pair("fma.rn.bf16x2", spliced(0x80, 0x4300), twice(0xBF80), spliced(0x7F, 0x4300))
