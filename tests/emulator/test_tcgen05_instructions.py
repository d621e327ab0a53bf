"""Single `tcgen05` instructions in hand-written PTX, against NumPy, and with faults."""

import jax
import ml_dtypes
import numpy as np
import pytest

import pallas_bench as pb
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels.hardware import CARDS

SHARED_BYTES, COLUMNS = 16384, 64
B_START = 8192  # Where B lies in shared memory. A lies at its start.
A_COLUMN, A_SCALES, B_SCALES, METADATA = 32, 40, 48, 56  # The accumulator starts at column 0.
ROW = "{" + ", ".join(f"r{i}" for i in range(COLUMNS)) + "}"
EIGHT = "{" + ", ".join(f"r{i}" for i in range(8)) + "}"
SYNC = "tcgen05.fence::before_thread_sync; bar.sync 0; tcgen05.fence::after_thread_sync;"
STORE_ROW = f"tcgen05.st.sync.aligned.32x32b.x64.b32 [own], {ROW}; tcgen05.wait::st.sync.aligned;"
COMMIT = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [done];"
WAIT = "mbarrier.try_wait.parity.shared.b64 p, [done], 0;"
FENCE = "tcgen05.fence::after_thread_sync;"
FILL_SHARED = "".join(
    f"ld.global.v4.b32 {{r0, r1, r2, r3}}, [w+{i}]; st.shared.v4.b32 [at+{i}], {{r0, r1, r2, r3}};"
    for i in range(0, SHARED_BYTES, 2048)
)


def each_vector(text):
    return "".join(
        text.format(registers="{" + ", ".join(f"r{i + j}" for j in range(4)) + "}", offset=4 * i)
        for i in range(0, COLUMNS, 4)
    )


# One warpgroup fills shared and tensor memory from its inputs, runs the code, and writes tensor
# memory out. `first` and `second` are true in one thread of the first warp and of the second.
PTX = f""".target sm_103a
.entry k(.param .u64 shared_in, .param .u64 tensor_in, .param .u64 out) {{
.reg .pred p, first, second; .reg .b32 r<64>, tid, at, done, tmem, own; .reg .b64 w, base, a, b;
.shared .align 1024 .b8 smem;
mov.u32 tid, %tid.x; setp.eq.u32 first, tid, 0; setp.eq.u32 second, tid, 32;
mov.u32 at, smem; add.u32 done, at, {SHARED_BYTES}; shr.u32 r0, at, 4; cvt.u64.u32 base, r0;
@first mbarrier.init.shared.b64 [done], 1;
setp.lt.u32 p, tid, 32; @p tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [done+16], 64;
ld.param.u64 w, [shared_in]; mad.wide.u32 w, tid, 16, w; mad.lo.u32 at, tid, 16, at;
{FILL_SHARED}
fence.proxy.async; bar.sync 0;
ld.shared.b32 tmem, [done+16]; and.b32 own, tid, 96; mad.lo.u32 own, own, 65536, tmem;
ld.param.u64 w, [tensor_in]; mad.wide.u32 w, tid, 256, w;
{each_vector("ld.global.v4.b32 {registers}, [w+{offset}];")}
{STORE_ROW} {SYNC}
CODE
tcgen05.ld.sync.aligned.32x32b.x64.b32 {ROW}, [own]; tcgen05.wait::ld.sync.aligned;
ld.param.u64 w, [out]; mad.wide.u32 w, tid, 256, w;
{each_vector("st.global.v4.b32 [w+{offset}], {registers};")}
bar.sync 0; setp.lt.u32 p, tid, 32; @p tcgen05.dealloc.cta_group::1.sync.aligned.b32 tmem, 64;
ret;
}}"""
NUMBERED = np.arange(128 * COLUMNS, dtype=np.uint32).reshape(128, COLUMNS)


def run(code, shared=None, tensor=NUMBERED, seed=0):
    """Returns the words of tensor memory after the code."""
    shared = np.zeros(SHARED_BYTES, np.uint8) if shared is None else shared
    out = jax.ShapeDtypeStruct((128, COLUMNS), "uint32")
    geometry = (1, 1, 1), (128, 1, 1), SHARED_BYTES + 32
    kernel = Kernel(PTX.replace("CODE", code), "Used 96 registers", "", 2, [out], {}, geometry)
    return Emulation(CARDS["b300"], seed).launch(kernel, [shared, tensor])[0]


def awaited(code):
    return f"{code} @first {COMMIT} {WAIT} {FENCE}"


def descriptor(register, start, leading=128, stride=512, mode=0):
    bits = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | 1 << 46 | mode << 61
    return f"add.u64 {register}, base, {bits};"


def place(shared, start, rows):
    """Lays rows of up to 64 bytes out as the default `descriptor` has them, with no swizzle."""
    row, byte = np.indices(rows.shape)
    shared[start + row // 8 * 512 + byte // 16 * 128 + row % 8 * 16 + byte % 16] = rows


def shared_with(a, b=None):
    shared = np.zeros(SHARED_BYTES, np.uint8)
    place(shared, 0, a.view(np.uint8))
    if b is not None:
        place(shared, B_START, b.view(np.uint8))
    return shared


def copy(shape="128x256b", column=A_COLUMN, thread="first"):
    return f"{descriptor('a', 0)} @{thread} tcgen05.cp.cta_group::1.{shape} [tmem+{column}], a;"


def instruction(a_type, b_type, m=128, n=32, result=1, more=0):
    return result << 4 | a_type << 7 | b_type << 10 | n >> 3 << 17 | m >> 4 << 24 | more


def mma(kind, bits, a="a", lane=0, **b_layout):
    """An MMA that overwrites its accumulator. `kind` has all of its modifiers."""
    operands = [f"[tmem+{lane << 16}]", a, "b"]
    if "sp" in kind.split("."):
        operands.append(f"[tmem+{METADATA}]")
    operands.append(str(bits))
    if "block_scale" in kind:
        operands += [f"[tmem+{A_SCALES}]", f"[tmem+{B_SCALES}]"]
    text = f"@first tcgen05.mma.{kind}.cta_group::1 {', '.join(operands)}, 0;"
    return descriptor("a", 0) + descriptor("b", B_START, **b_layout) + text


def small_integers(seed, shape, dtype):
    """Values that every float type holds, and whose sums of products are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64).T


def accumulator(words):
    return words[:, :32].view(np.float32)


def packed(values, bits, padded_to=None):
    """Packs the codes of narrow floats end to end, with padding after each 16 if asked."""
    groups = values.view(np.uint8).reshape(-1, 16).tolist()
    numbers = (sum(code << bits * i for i, code in enumerate(group)) for group in groups)
    data = b"".join(x.to_bytes(2 * bits, "little").ljust(padded_to or 0, b"\xff") for x in numbers)
    return np.frombuffer(data, np.uint8).reshape(len(values), -1)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ("128x256b", np.r_[:128]),
        ("128x128b", np.r_[:128]),
        ("64x128b.warpx2::02_13", np.r_[:64, :64]),
        ("64x128b.warpx2::01_23", np.r_[:32, :32, 32:64, 32:64]),
        ("32x128b.warpx4", np.r_[:32, :32, :32, :32]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_copy_fills_its_columns_and_no_others(shape, rows):
    source = np.random.default_rng(0).integers(0, 2**32, (128, 8), np.uint32)
    width, want = 8 if "256b" in shape else 4, NUMBERED.copy()
    want[:, A_COLUMN : A_COLUMN + width] = source[rows, :width]
    np.testing.assert_array_equal(run(awaited(copy(shape)), shared_with(source), seed=1), want)


# The (lane, column) of the first two registers of threads 1, 2, 5 and 18.
FRAGMENTS = {
    "16x64b.x8": [[(8, 0), (8, 2)], [(0, 1), (0, 3)], [(9, 0), (9, 2)], [(4, 1), (4, 3)]],
    "16x32bx2.x8": [[(1, 0), (1, 1)], [(2, 0), (2, 1)], [(5, 0), (5, 1)], [(2, 24), (2, 25)]],
}


def load(shape, modifiers="b32", address="own", reduced=""):
    offset = ", 24" if "x2." in shape else ""
    opcode = f"tcgen05.ld{'.red' if reduced else ''}.sync.aligned.{shape}.{modifiers}"
    return f"{opcode} {EIGHT}, {reduced} [{address}]{offset}; tcgen05.wait::ld.sync.aligned;"


@pytest.mark.parametrize("shape", FRAGMENTS)
def test_a_load_gives_each_thread_its_fragment(shape):
    registers = run(load(shape, address="own+0x100000") + STORE_ROW)[64:96, :2]
    lanes, columns = np.moveaxis(FRAGMENTS[shape], 2, 0)
    np.testing.assert_array_equal(registers[[1, 2, 5, 18]], NUMBERED[80 + lanes, columns])


@pytest.mark.parametrize("pack", ["", "pack::16b."])
def test_both_halves_of_a_split_load_and_store_move_their_own_columns(pack):
    opcode = f"tcgen05.st.sync.aligned.16x32bx2.x8.{pack and 'un' + pack}b32"
    store = f"{opcode} [own+0x100004], 40, {EIGHT}; tcgen05.wait::st.sync.aligned;"
    width, want = 16 if pack else 8, NUMBERED.reshape(4, 2, 16, COLUMNS).copy()
    want[:, 1, :, 4 : 4 + width] = want[:, 0, :, :width]
    want[:, 1, :, 44 : 44 + width] = want[:, 0, :, 24 : 24 + width]
    got = run(load("16x32bx2.x8", f"{pack}b32") + store)
    np.testing.assert_array_equal(got, want.reshape(128, COLUMNS))


@pytest.mark.parametrize(
    ("modifiers", "dtype", "reduce"),
    [
        ("max.f32", np.float32, np.nanmax),
        ("min.NaN.f32", np.float32, np.min),
        ("min.abs.f32", np.float32, lambda x, axis: np.nanmin(abs(x), axis)),
        ("min.s32", np.int32, np.min),
        ("max.u32", np.uint32, np.max),
    ],
)
def test_a_load_reduces_each_threads_words(modifiers, dtype, reduce):
    values = np.random.default_rng(0).standard_normal((128, COLUMNS), np.float32)
    values[::3, 5] = np.nan
    code = load("32x32b.x8", modifiers, reduced="r8,") + STORE_ROW
    got, loaded = run(code, tensor=values).view(dtype), values.view(dtype)[:, :8]
    np.testing.assert_array_equal(got[:, :8], loaded)
    np.testing.assert_array_equal(got[:, 8], reduce(loaded, axis=1))


NARROW = {
    3: (ml_dtypes.float6_e2m3fn, 6, "b6x16_p32"),
    4: (ml_dtypes.float6_e3m2fn, 6, "b6x16_p32"),
    5: (ml_dtypes.float4_e2m1fn, 4, "b4x16_p64"),
}


@pytest.mark.parametrize("through_tensor_memory", [False, True])
@pytest.mark.parametrize(("a_type", "b_type"), [(3, 5), (4, 3), (5, 4)])
def test_an_mma_of_padded_narrow_floats(a_type, b_type, through_tensor_memory):
    (a_dtype, a_bits, source), (b_dtype, b_bits, _) = NARROW[a_type], NARROW[b_type]
    a, b = small_integers(0, (128, 32), a_dtype), small_integers(1, (32, 32), b_dtype)
    shared = shared_with(packed(a, a_bits, 16), packed(b, b_bits, 16))
    bits = instruction(a_type, b_type)
    code = mma("kind::f8f6f4", bits)
    if through_tensor_memory:
        code = copy(f"128x256b.b8x16.{source}") + mma("kind::f8f6f4", bits, f"[tmem+{A_COLUMN}]")
    np.testing.assert_array_equal(accumulator(run(awaited(code), shared)), product(a, b))


@pytest.mark.parametrize("lane", [0, 16])
def test_an_a_of_64_rows_lies_in_the_accumulators_lanes(lane):
    a, b = small_integers(0, (64, 16), np.float16), small_integers(1, (32, 16), np.float16)
    lanes, tensor = (np.arange(128) & 16) == lane, NUMBERED.copy()
    tensor[lanes, A_COLUMN : A_COLUMN + 8] = a.view(np.uint32)
    code = mma("kind::f16", instruction(0, 0, m=64), f"[tmem+{A_COLUMN + (lane << 16)}]", lane)
    got = run(awaited(code), shared_with(a, b), tensor)
    np.testing.assert_array_equal(accumulator(got[lanes]), product(a, b))
    np.testing.assert_array_equal(got[~lanes], tensor[~lanes])


def test_a_transposed_tf32_operand_has_swizzle_atoms_of_32_bytes():
    a, b = small_integers(0, (128, 8), np.float32), small_integers(1, (64, 8), np.float32)
    pattern = np.array([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]])  # ISA 5.5.7.
    shared, (n, k) = shared_with(a), np.indices(b.shape)
    atom = B_START + n // 32 * 2048 + k // 4 * 512
    shared.view(np.float32)[
        (atom + k % 4 * 128 + pattern[k % 4, n % 32 // 8] * 32) // 4 + n % 8
    ] = b
    bits = instruction(2, 2, n=64, more=1 << 16)
    code = mma("kind::tf32", bits, leading=2048, stride=512, mode=1)
    np.testing.assert_array_equal(run(awaited(code), shared).view(np.float32), product(a, b))


def with_scales(a_scales, b_scales, first_byte=0):
    """Tensor memory with each operand's scales in every quarter of its lanes."""
    tensor = NUMBERED.copy()
    data = tensor.view(np.uint8).reshape(4, 32, COLUMNS, 4)
    for column, scales in ((A_SCALES, a_scales), (B_SCALES, b_scales)):
        row, byte = np.indices(scales.shape)
        data[:, row % 32, column + row // 32, first_byte + byte] = scales.view(np.uint8)
    return tensor


MXF4 = "kind::mxf4.block_scale"
MXF4_BITS = instruction(1, 1, result=0, more=1 << 23)


def mxf4_operands():
    a = small_integers(0, (128, 64), ml_dtypes.float4_e2m1fn)
    b = small_integers(1, (32, 64), ml_dtypes.float4_e2m1fn)
    return a, b, shared_with(packed(a, 4), packed(b, 4))


def test_scales_may_undo_each_other_beyond_the_range_of_float32():
    a, b, shared = mxf4_operands()
    tensor = with_scales(np.full((128, 2), 254, np.uint8), np.zeros((32, 2), np.uint8), 2)
    got = run(awaited(mma(MXF4, MXF4_BITS | 2 << 4 | 2 << 29)), shared, tensor)
    np.testing.assert_array_equal(accumulator(got), product(a, b))


def test_each_quarter_of_the_lanes_uses_its_own_copy_of_the_scales():
    a, b, shared = mxf4_operands()
    tensor = with_scales(np.full((128, 2), 127, np.uint8), np.full((32, 2), 127, np.uint8))
    tensor[96:, B_SCALES] = 0x8080
    want = product(a, b) * np.repeat([1, 1, 1, 2], 32)[:, None]
    got = run(awaited(mma(MXF4, MXF4_BITS)), shared, tensor)
    np.testing.assert_array_equal(accumulator(got), want)


FROM_COPY = mma("kind::f16", instruction(0, 0), f"[tmem+{A_COLUMN}]")
HANDED_OVER = copy(thread="second") + SYNC + FROM_COPY


@pytest.mark.parametrize("code", [copy() + FROM_COPY, HANDED_OVER], ids=["own", "another warp's"])
def test_an_mma_needs_no_wait_for_a_copy(code):
    a, b = small_integers(0, (128, 16), np.float16), small_integers(1, (32, 16), np.float16)
    for seed in range(6):
        got = run(awaited(code), shared_with(a, b), seed=seed)
        np.testing.assert_array_equal(accumulator(got), product(a, b))


def overwrite(column):
    return f"tcgen05.st.sync.aligned.32x32b.x1.b32 [own+{column}], {{r0}};"


SCALED, SPARSE = mma(MXF4, MXF4_BITS), mma("sp.kind::f16", instruction(0, 0, more=4))
FAULTS = {
    "a load before the wait for a copy": (copy() + SYNC, "race.*`tcgen05.cp`"),
    "no fence after the wait for a copy": (awaited(copy()).removesuffix(FENCE), "fence.*05.cp`"),
    "a commit from another warp": (awaited(copy(thread="second") + SYNC), "race.*`tcgen05.cp`"),
    "a copy's source changed under it": (
        awaited(copy() + "bar.sync 0; st.shared.b32 [at], 1;"),
        "race.*shared memory.*`tcgen05.cp`",
    ),
    "no proxy fence before a copy": (
        awaited("st.shared.b32 [at], 1; bar.sync 0;" + copy()),
        "fence.*`tcgen05.cp`.*shared memory",
    ),
    "two copies to one place": (awaited(copy() + copy()), "race.*05.cp`.*05.cp`"),
    "a copy over a running MMA's operand": (awaited(FROM_COPY + copy()), "race.*05.cp`.*05.mma`"),
    "a copy handed over with no fence before": (
        awaited(HANDED_OVER.replace("tcgen05.fence::before_thread_sync;", "")),
        "race.*05.mma`.*05.cp`",
    ),
    "a copy handed over with no fence after": (
        awaited(HANDED_OVER.replace(FENCE, "")),
        "race.*05.mma`.*05.cp`",
    ),
    "a copy past the allocation": (awaited(copy(column=60)), "out of bounds.*not all allocated"),
    "A's scales changed under an MMA": (awaited(SCALED + SYNC + overwrite(A_SCALES + 3)), "race"),
    "B's scales changed under an MMA": (awaited(SCALED + SYNC + overwrite(B_SCALES)), "race"),
    "metadata changed under an MMA": (awaited(SPARSE + SYNC + overwrite(METADATA)), "race"),
    "the second half of a split load overwritten": (
        f"tcgen05.ld.sync.aligned.16x32bx2.x8.b32 {EIGHT}, [own], 24;" + overwrite(31),
        "race.*column 31",
    ),
    "a reducing load overwritten": (
        f"tcgen05.ld.red.sync.aligned.32x32b.x8.max.s32 {EIGHT}, r8, [own];" + overwrite(7),
        "race.*column 7",
    ),
    "undefined metadata": (
        awaited(mma("sp.kind::f16", instruction(0, 0, more=4 | 1))),
        "out of bounds.*metadata 0b0000",
    ),
    "a dense descriptor for a sparse MMA": (
        awaited(mma("sp.kind::f16", instruction(0, 0))),
        "out of bounds.*sparsity",
    ),
    "a misaligned scale ID": (awaited(mma(MXF4, MXF4_BITS | 1 << 4)), "out of bounds.*scale IDs"),
    "a transposed 4-bit operand": (awaited(mma(MXF4, MXF4_BITS | 1 << 16)), "out of bounds.*K-maj"),
    "transposed tf32 with the wrong atoms": (
        awaited(mma("kind::tf32", instruction(2, 2, more=1 << 16))),
        "out of bounds.*32-byte swizzle atoms",
    ),
    "A and D in different halves of the lanes": (
        awaited(mma("kind::f16", instruction(0, 0, m=64), f"[tmem+{A_COLUMN}]", lane=16)),
        "out of bounds.*accumulator starts at lane 16",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    code, report = FAULTS[fault]
    tensor = np.zeros_like(NUMBERED)
    tensor[:, METADATA] = 0x44444444
    for seed in (0, 4):
        with pytest.raises(pb.Hazard, match=f"(?s)^{report}"):
            run(code, tensor=tensor, seed=seed)
