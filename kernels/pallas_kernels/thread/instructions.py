"""The PTX instructions of the `mma.sync` kernels. An `offset` is added to the address for free."""

from collections.abc import Callable, Sequence

from pallas_kernels.dtypes import ITEMSIZE
from pallas_kernels.hardware import WARP
from pallas_kernels.thread.registers import Predicate, Register, ptx, thread, when

CHUNK = 16  # The bytes that one `cp.async` copies, and that one row of an `ldmatrix` has.
MMA_M, MMA_N, MMA_K_BYTES = 16, 8, 32
PTX_TYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "tf32", "int8": "s8"}
PTX_TYPES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def braced(first: int, count: int) -> str:
    """Consecutive operands, as a vector."""
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def mma_k(dtype: str) -> int:
    return MMA_K_BYTES // ITEMSIZE[dtype]


def mma(
    dtype: str,
    a: Sequence[Register],
    b: Sequence[Register],
    acc: Sequence[Register],
    b_dtype: str | None = None,
) -> list[Register]:
    """A warp's (16, 8) `acc + a @ b`. It truncates float32 operands, so use `to_tf32` first."""
    total, types = "s32" if dtype == "int8" else "f32", (dtype, b_dtype or dtype)
    kinds = ".".join([total, *(PTX_TYPES[x] for x in types), total])
    operands = f"{braced(0, 4)}, {braced(4, 4)}, {braced(8, 2)}, {braced(10, 4)}"
    text = f"mma.sync.aligned.m16n8k{mma_k(dtype)}.row.col.{kinds} {operands};"
    return ptx(text, *a, *b, *acc, results=["b32" if dtype == "int8" else "f32"] * 4)


def to_tf32(word: Register) -> Register:
    """Rounds a float32's bits to the nearest tf32. Only Hopper can send ties to even."""
    return ptx("cvt.rna.tf32.f32 $0, $1;", word.as_float(), results=["b32"], ordered=False)[0]


def load_matrices(address: Register, offset: int, transposed: bool) -> list[Register]:
    """Four 8 by 8 matrices of 16-bit words. Lanes 8i to 8i + 7 point to the rows of the i-th."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return ptx(f"{opcode} {braced(0, 4)}, [$4+{offset}];", address, results=["b32"] * 4)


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
    text = f"ld.{space}{_vector(count)}.b32 {braced(0, count)}, [${count}+{offset}];"
    return ptx(text, address, results=["b32"] * count)


def store_words(
    space: str, address: Register, offset: int, words: Sequence[Register], inside: Predicate = True
) -> None:
    text = f"st.{space}{_vector(len(words))}.b32 [$0+{offset}], {braced(1, len(words))};"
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
    text = f"cvt.rn.{PTX_TYPES[dtype]}x2.f32 $0, $2, $1;"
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


def load_shared_twice(address: Register, offset: int, stored: str, dtype: str) -> Register:
    """One value of the type `stored`, in both halves of a pair of `dtype`."""
    if stored == "float32":
        value = load_words("shared", address, offset, 1)[0].as_float()
        return packed(value, value, dtype)
    (word,) = ptx(f"ld.shared.u16 $0, [$1+{offset}];", address, results=["b32"])
    if stored == dtype:
        return word * 0x10001
    value = _unpacked(word, stored)[0]
    return packed(value, value, dtype)


def float_op(name: str, *operands: Register) -> Register:
    names = ", ".join(f"${index}" for index in range(1 + len(operands)))
    return ptx(f"{name}.rn.f32 {names};", *operands, results=["f32"], ordered=False)[0]


def to_float(integer: Register) -> Register:
    return ptx("cvt.rn.f32.s32 $0, $1;", integer, results=["f32"], ordered=False)[0]


def in_one_thread(condition: Predicate, body: Callable[[], None]) -> None:
    """Of the block. ptxas then knows that the operands of a TMA copy are uniform."""

    def elect(_: None) -> None:
        (elected,) = ptx("elect.sync _|$0, 0xffffffff;", results=["b1"])
        when(elected, lambda _: body(), None)

    shuffle = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
    (warp,) = ptx(shuffle, thread() // WARP, results=["b32"], ordered=False)
    when(warp.equals(0) & condition, elect, None)


def init_mbarrier(address: Register) -> None:
    ptx("mbarrier.init.shared::cta.b64 [$0], 1;", address)


def expect_bytes(barrier: Register, count: int) -> None:
    ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count};", barrier)


def await_mbarrier(barrier: Register, parity: Register) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    ptx(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", barrier, parity)


def fence_async_proxy() -> None:
    ptx("fence.proxy.async.shared::cta;")


def copy_box(
    target: Register, descriptor: Register, place: Sequence[Register], barrier: Register
) -> None:
    """Starts a TMA load. `place` has the outermost axis first."""
    opcode = f"cp.async.bulk.tensor.{len(place)}d.shared::cta.global.mbarrier::complete_tx::bytes"
    text = f"{opcode} [$0], [$1, {braced(3, len(place))}], [$2];"
    ptx(text, target, descriptor, barrier, *reversed(place))
