"""The PTX instructions of Ampere and Hopper, as functions of thread code.

Where a function takes an `offset`, that is a constant number of bytes which the instruction adds to
its address for free. Where it takes `inside`, threads for which that is false touch no memory.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.thread.registers import Predicate, Register, constant, only_if, ptx, thread

CHUNK = 16  # The bytes that one `cp.async` copies, and that one row of an `ldmatrix` has.
MBARRIER_BYTES = 8
MMA_M, MMA_N, MMA_K_BYTES = 16, 8, 32  # The shape of one `mma.sync`.
PTX_TYPES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "tf32",
    "int8": "s8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}

type Space = Literal["global", "shared"]


def braced(first: int, count: int) -> str:
    """Returns consecutive operands as a PTX vector, such as `{$2, $3}`."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


# The tensor cores.


def mma_k(dtype: str) -> int:
    """Returns how many values of k one `mma.sync` sums over."""
    return MMA_K_BYTES // ITEMSIZE[dtype]


def mma(
    dtype: str,
    a: Sequence[Register],
    b: Sequence[Register],
    acc: Sequence[Register],
    b_dtype: str | None = None,
) -> list[Register]:
    """Returns this thread's four values of a warp's 16 by 8 `acc + a @ b`.

    The instruction truncates float32 operands, so round them with `to_tf32` first.
    """
    sum_type = "s32" if dtype == "int8" else "f32"
    types = f"{sum_type}.{PTX_TYPES[dtype]}.{PTX_TYPES[b_dtype or dtype]}.{sum_type}"
    operands = f"{braced(0, 4)}, {braced(4, 4)}, {braced(8, 2)}, {braced(10, 4)}"
    text = f"mma.sync.aligned.m16n8k{mma_k(dtype)}.row.col.{types} {operands};"
    return ptx(text, *a, *b, *acc, results=["b32" if dtype == "int8" else "f32"] * 4)


def to_tf32(word: Register) -> Register:
    """Rounds a float32's bits to the nearest tf32. Ties go away from zero, as Ampere requires."""
    return ptx("cvt.rna.tf32.f32 $0, $1;", word.as_float(), results=["b32"], ordered=False)[0]


def load_matrices(address: Register, offset: int, transposed: bool) -> list[Register]:
    """Loads four 8 by 8 matrices of 16-bit values. Lanes 8i to 8i + 7 address matrix i's rows."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return ptx(f"{opcode} {braced(0, 4)}, [$4+{offset}];", address, results=["b32"] * 4)


# Barriers, and choosing one thread.


def block_barrier() -> None:
    ptx("bar.sync 0;")


def warp_barrier() -> None:
    ptx("bar.warp.sync 0xffffffff;")


def elect_one_lane() -> Register:
    """Returns a predicate that is true in one lane of the warp."""
    return ptx("elect.sync _|$0, 0xffffffff;", results=["b1"])[0]


def in_one_thread(condition: Predicate, body: Callable[[], None]) -> None:
    """Runs `body` in one thread of the block, if the condition holds.

    The shuffle and the election show ptxas that the operands of a TMA copy in `body` are uniform.
    """
    shuffle = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
    (warp,) = ptx(shuffle, thread() // WARP, results=["b32"], ordered=False)
    only_if(warp.equals(0) & condition, lambda: only_if(elect_one_lane(), body))


# Asynchronous copies by every thread (`cp.async`).


def copy_async(
    target: Register, offset: int, source: Register, inside: Predicate, enabled: Predicate = True
) -> None:
    """Starts to copy a chunk to shared memory. A chunk that is not `inside` is filled with 0.

    Threads that are not `enabled` do nothing.
    """
    text = f"cp.async.cg.shared.global.L2::128B [$0+{offset}], [$1], {CHUNK}"
    if isinstance(inside, bool):  # The last operand is the number of bytes to read.
        _predicated(enabled, f"{text}, {CHUNK * inside};", target, source)
    else:  # The last operand says whether to ignore the source.
        _predicated(enabled, f"{text}, $2;", target, source, inside ^ True)


def commit_copies() -> None:
    """Closes a group of copies."""
    ptx("cp.async.commit_group;")


def await_copies(pending: int) -> None:
    """Waits until all but the last `pending` groups of every thread in the block have arrived."""
    ptx(f"cp.async.wait_group {pending};")
    block_barrier()


# Asynchronous copies by one thread (TMA), and the mbarriers that count their bytes.


def init_mbarrier(barrier: Register, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def expect_bytes(barrier: Register, count: Register | int) -> None:
    """Arrives on the barrier, and makes its current phase wait for `count` more bytes."""
    count = constant(count) if isinstance(count, int) else count
    ptx("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", barrier, count)


def await_mbarrier(barrier: Register, parity: Register) -> None:
    """Waits until the barrier has completed a phase of this parity."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    ptx(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", barrier, parity)


def fence_async_proxy() -> None:
    """Orders this thread's accesses to shared memory with those of TMA and the tensor cores."""
    ptx("fence.proxy.async.shared::cta;")


def copy_box(
    target: Register, descriptor: Register, corner: Sequence[Register], barrier: Register
) -> None:
    """Starts a TMA load. `corner` has the box's first coordinates, the outermost axis first."""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cta.global.mbarrier::complete_tx::bytes"
    text = f"{opcode} [$0], [$1, {braced(3, len(corner))}], [$2];"
    ptx(text, target, descriptor, barrier, *reversed(corner))


# Ordinary loads and stores.


def load_words(space: Space, address: Register, offset: int, count: int) -> list[Register]:
    """Loads one, two or four 32-bit words with one instruction."""
    text = f"ld.{space}{_vector_suffix(count)}.b32 {braced(0, count)}, [${count}+{offset}];"
    return ptx(text, address, results=["b32"] * count)


def store_words(
    space: Space,
    address: Register,
    offset: int,
    words: Sequence[Register],
    inside: Predicate = True,
) -> None:
    """Stores one, two or four 32-bit words with one instruction."""
    text = f"st.{space}{_vector_suffix(len(words))}.b32 [$0+{offset}], {braced(1, len(words))};"
    _predicated(inside, text, address, *words)


def load_floats(address: Register, dtype: str, count: int) -> list[Register]:
    """Loads one, two or four values of `dtype` from global memory, and widens them to float32."""
    if dtype == "float32":
        return [word.as_float() for word in load_words("global", address, 0, count)]
    if count == 1:
        words = ptx("ld.global.u16 $0, [$1];", address, results=["b32"])
    else:
        words = load_words("global", address, 0, count // 2)
    return [value for word in words for value in _unpack_pair(word, dtype)][:count]


def store_floats(
    address: Register, dtype: str, values: Sequence[Register], inside: Predicate
) -> None:
    """Rounds one, two or four float32 values to `dtype`, and stores them in global memory."""
    if dtype == "float32":
        store_words("global", address, 0, [value.bits() for value in values], inside)
    elif len(values) == 1:
        pair = _pack_pair(values[0], values[0], dtype)
        _predicated(inside, "st.global.u16 [$0], $1;", address, pair)
    else:
        pairs = zip(values[::2], values[1::2], strict=True)
        store_words("global", address, 0, [_pack_pair(*pair, dtype) for pair in pairs], inside)


def load_shared_twice(address: Register, offset: int, stored_dtype: str, dtype: str) -> Register:
    """Loads one value from shared memory into both halves of a pair of the 16-bit `dtype`."""
    if stored_dtype == "float32":
        value = load_words("shared", address, offset, 1)[0].as_float()
        return _pack_pair(value, value, dtype)
    (word,) = ptx(f"ld.shared.u16 $0, [$1+{offset}];", address, results=["b32"])
    if stored_dtype == dtype:
        return word * 0x10001
    value = _unpack_pair(word, stored_dtype)[0]
    return _pack_pair(value, value, dtype)


def _vector_suffix(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def _predicated(condition: Predicate, text: str, *operands: Register) -> None:
    if isinstance(condition, Register):
        ptx(f"@${len(operands)} {text}", *operands, condition)
    elif condition:
        ptx(text, *operands)


# Arithmetic in float32.


def float_op(name: str, *operands: Register) -> Register:
    """Applies a float32 instruction that rounds to nearest, such as "add", "mul" or "fma"."""
    names = ", ".join(f"${index}" for index in range(1 + len(operands)))
    return ptx(f"{name}.rn.f32 {names};", *operands, results=["f32"], ordered=False)[0]


def to_float(integer: Register) -> Register:
    return ptx("cvt.rn.f32.s32 $0, $1;", integer, results=["f32"], ordered=False)[0]


# Arithmetic on pairs. A pair is two 16-bit floats in one register.


def constant_pair(value: float, dtype: str) -> Register:
    return _in_both_halves(int(np.array(value, jnp.dtype(dtype)).view(np.uint16)))


def fma_pairs(x: Register, y: Register, z: Register, dtype: str) -> Register:
    """Returns `x * y + z`. Before Hopper, this is the only arithmetic on bfloat16."""
    return _word_op(f"fma.rn.{PTX_TYPES[dtype]}x2", x, y, z)


def add_pairs(x: Register, y: Register, dtype: str) -> Register:
    return fma_pairs(x, constant_pair(1, dtype), y, dtype)


def multiply_pairs(x: Register, y: Register, dtype: str) -> Register:
    return fma_pairs(x, y, constant_pair(-0.0, dtype), dtype)


def _pack_pair(low: Register, high: Register, dtype: str) -> Register:
    text = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
    return ptx(text, low, high, results=["b32"], ordered=False)[0]


def _unpack_pair(word: Register, dtype: str) -> list[Register]:
    if dtype == "bfloat16":
        return [(word << 16).as_float(), (word & -(2**16)).as_float()]
    halves = ptx("mov.b32 {$0, $1}, $2;", word, results=["b16"] * 2, ordered=False)
    return [ptx("cvt.f32.f16 $0, $1;", x, results=["f32"], ordered=False)[0] for x in halves]


def _word_op(opcode: str, *operands: Register, immediate: str = "") -> Register:
    names = ", ".join(f"${index}" for index in range(1 + len(operands)))
    return ptx(f"{opcode} {names}{immediate};", *operands, results=["b32"], ordered=False)[0]


def _in_both_halves(bits: int) -> Register:
    word = bits * 0x10001
    return constant(word - 2**32 if word >= 2**31 else word)  # Constants are signed.


# Exact conversions of quantised weights to pairs. They splice bits into a float, since `cvt` runs
# at a fraction of the rate of the logic instructions.


def splice_bits(words: Register, mask: int, base: int) -> Register:
    """Returns `(words & mask) ^ base` in each half of the register, with one instruction."""
    truth_table = ", 0x6a"
    return _word_op(
        "lop3.b32", words, _in_both_halves(mask), _in_both_halves(base), immediate=truth_table
    )


def pair_from_int8(words: Register, dtype: str) -> Register:
    """Converts the int8 value in the low byte of each half."""
    if dtype == "float16":
        # 0x6400 is 1024, whose last place is worth 1. Flipping an int8's sign bit adds 128 to it.
        return _word_op("sub.f16x2", splice_bits(words, 0xFF, 0x6480), _in_both_halves(0x6480))
    # 0x4300 is 128, whose last place is worth 1. The sign bit lands in the exponent and makes 256.
    offset = splice_bits(words, 0x80, 0x4300)
    return fma_pairs(offset, constant_pair(-1, dtype), splice_bits(words, 0x7F, 0x4300), dtype)


def pair_from_e4m3(words: Register, dtype: str) -> Register:
    """Converts the float8_e4m3fn value in the high byte of each half. NaN becomes 480."""
    narrow, wide = jnp.finfo(jnp.float8_e4m3fn), jnp.finfo(dtype)
    shift = wide.nexp - narrow.nexp  # Lines up the low ends of the two exponents.
    rebias = 2.0 ** (narrow.minexp - wide.minexp)
    sign = words & _in_both_halves(0x8000)
    magnitude = (words >> shift) & _in_both_halves(0x7F00 >> shift)
    return multiply_pairs(sign | magnitude, constant_pair(rebias, dtype), dtype)
