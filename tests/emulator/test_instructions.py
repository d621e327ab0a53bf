"""Single instructions at their edges, against values worked out from the PTX ISA's definitions."""

import jax
import numpy as np
import pytest

import pallas_bench as pb
from pallas_bench.emulator import isa
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels.hardware import H100

HOST = """define void @k(ptr %0, ptr %1) {
  %2 = alloca ptr, i64 1
  store ptr %1, ptr %2
  call void @mosaic_gpu_build_kernel_spec(ptr %0, i32 1, i32 1, i32 1, i32 0, i32 0, i32 0, \
i32 32, i32 1, i32 1, i32 256, i32 0, i32 1, ptr %2, ptr null)
  ret void
}"""
PTX = """.target sm_90a
.entry k(.param .u64 out) {{
.reg .pred p, q; .reg .b16 h, g; .reg .b32 d, t, a, lane; .reg .b64 w, at;
.shared .align 16 .b8 smem;
.local .align 4 .b8 stack[8];
mov.u32 lane, %laneid;
{code};
ld.param.u64 at, [out]; mad.wide.u32 at, lane, 4, at; st.global.b32 [at], d; ret;
}}"""
LANE = np.arange(32)
NAN, ONE = "0f7FC00000", "0f3F800000"


def run(code):
    """What each lane leaves in `d`."""
    out = jax.ShapeDtypeStruct((32,), "uint32")
    kernel = Kernel(PTX.format(code=code), "Used 32 registers", HOST, 0, [out], {})
    return Emulation(H100).launch(kernel, [])[0]


CASES = {
    "div.s32 d, -7, 2": -3,
    "rem.s32 d, -7, 2": -1,
    "mul.hi.s32 d, -2, 0x40000000": -1,
    "mul.hi.u64 w, -1, 8; cvt.u32.u64 d, w": 7,
    "add.cc.u32 t, -1, 2; addc.u32 d, 5, 0": 6,
    "sub.cc.u32 t, 1, 2; subc.u32 d, 5, 0": 4,
    "mad.lo.cc.u32 t, -1, 1, 1; madc.hi.u32 d, -1, 4, 10": 14,
    "max.s16x2 d, 0xFFFF0002, 0x00010001": 0x00010002,
    "setp.lt.u32 p, lane, 5; bar.red.popc.u32 d, 1, 32, p": 5,
    "mov.b64 w, {0f40000000, 0f40400000}; fma.rn.f32x2 w, w, w, w; mov.b64 {t, d}, w": 0x41400000,
    f"max.f32 d, {NAN}, 0f00000000, {ONE}": 0x3F800000,
    "and.b32 t, lane, 1; mov.b32 d, 0; T: .branchtargets A, B; brx.idx t, T;"
    "A: add.u32 d, d, 2; B: add.u32 d, d, 1": 3 - 2 * (LANE % 2),
    f"mov.b16 h, 0x4040; sub.rn.f32.bf16 d, h, {ONE}": 0x40000000,
    f"mov.b16 h, 0x3C01; fma.rn.f32.f16 d, h, h, {ONE}": 0x40002004,
    f"cvt.rn.f32.u32 t, lane; redux.sync.max.f32 d, t, -1; add.f32 d, d, {ONE}": 0x42000000,
    f"setp.eq.u32 p, lane, 3; selp.f32 t, {NAN}, {ONE}, p; redux.sync.min.f32 d, t, -1": 0x3F800000,
    f"setp.eq.u32 p, lane, 3; selp.f32 t, {NAN}, {ONE}, p; redux.sync.max.NaN.f32 t, t, -1;"
    "testp.notanumber.f32 q, t; selp.b32 d, 1, 0, q": 1,
    "min.relu.s32 d, -4, 3": 0,
    "shl.b32 d, 1, 32": 0,
    "shr.s32 d, -8, 40": -1,
    "shr.u32 d, -8, 29": 7,
    "shf.l.wrap.b32 d, 0x80000000, 1, 33": 3,
    "shf.r.clamp.b32 d, 5, 9, 40": 9,
    "bfe.s32 d, 0xF0, 4, 4": -1,
    "bfe.u32 d, 0xF0, 4, 4": 15,
    "bfe.s32 d, 0x80000000, 30, 8": -2,
    "bfe.s32 d, -1, 3, 0": 0,
    "bfi.b32 d, 0xFF, 0x1000, 4, 4": 0x10F0,
    "clz.b32 d, 1": 31,
    "brev.b32 d, 1": 0x80000000,
    "bfind.u32 d, 0": -1,
    "lop3.b32 d, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
    "prmt.b32 d, 0x83020100, 0x07060504, 0xB740": 0xFF070400,
    "cvt.s32.s8 d, 0x80": -128,
    "cvt.sat.u8.s32 d, 300": 255,
    "cvt.rzi.s32.f32 d, 0f4F800000": 0x7FFFFFFF,
    f"cvt.rzi.s32.f32 d, {NAN}": 0,
    "cvt.rni.s32.f32 d, 2.5": 2,
    "cvt.rz.f32.u32 d, 0x1FFFFFF": 0x4BFFFFFF,
    "cvt.rn.bf16x2.f32 d, 0f3F818000, 0f3F808000": 0x3F823F80,  # Ties go to even.
    "cvt.rna.tf32.f32 d, 0f3F801000": 0x3F802000,
    "cvt.rn.satfinite.e4m3x2.f32 h, 1000.0, 1.0; cvt.u32.u16 d, h": 0x7E38,
    "fma.rn.f32 d, 0f3F800001, 0f3F7FFFFE, 0fBF800000": 0xA8800000,  # -2^-46, if rounded once.
    f"add.rp.f32 d, {ONE}, 0f00800000; add.rm.f32 d, {ONE}, 0fB0000000": 0x3F7FFFFF,
    "mul.ftz.f32 d, 0f80800000, 0.5": 0x80000000,
    f"max.f32 d, {NAN}, {ONE}": 0x3F800000,
    f"max.NaN.f32 d, {NAN}, {ONE}; testp.notanumber.f32 p, d; selp.b32 d, 1, 0, p": 1,
    f"setp.ne.f32 p, {NAN}, {ONE}; selp.b32 d, 1, 0, p": 0,
    f"setp.ltu.f32 p|q, {NAN}, {ONE}; selp.b32 d, 1, 0, q": 0,
    "setp.lt.u32 q, lane, 9; setp.gt.and.u32 p, lane, 4, !q; selp.b32 d, 1, 0, p": LANE >= 9,
    "sub.bf16x2 d, 0x40404000, 0x3F803F80": 0x40003F80,
    "mov.b32 {h, g}, 0x10002; mov.b32 d, {g, h}": 0x20001,
    "shfl.sync.bfly.b32 d, lane, 5, 31, -1": LANE ^ 5,
    "shfl.sync.up.b32 d, lane, 2, 0, -1": np.where(LANE < 2, LANE, LANE - 2),
    "shfl.sync.down.b32 d, lane, 2, 0x181F, -1": np.where(LANE % 8 < 6, LANE + 2, LANE),
    "shfl.sync.idx.b32 d, lane, 1, 0x1C1F, -1": LANE // 4 * 4 + 1,
    "setp.lt.u32 p, lane, 3; vote.sync.ballot.b32 d, p, -1": 7,
    "redux.sync.add.u32 d, lane, -1": 496,
    "st.shared.b32 [smem], 0; atom.shared.add.u32 d, [smem], 2": 2 * LANE,
    "st.shared.b32 [smem], 0; atom.shared.cas.b32 d, [smem], 0, 9": 9 * (LANE > 0),
    "st.shared.b32 [smem], 0x80; ld.shared.s8 d, [smem]": -128,
    "st.local.b32 [stack+4], lane; ld.local.b32 d, [stack+4]": LANE,
    # Lanes leave a loop at different times, and meet again for the shuffle.
    "mov.b32 t, 0; L: add.u32 t, t, 2; setp.lt.u32 p, t, lane; @p bra L; "
    "shfl.sync.bfly.b32 d, t, 31, 31, -1": np.maximum(32 - LANE, 2) // 2 * 2,
    # The branch's code lies after the point where the lanes meet.
    "mov.b32 t, 1; setp.eq.u32 p, lane, 7; @p bra B; M: redux.sync.add.u32 d, t, -1; bra E; "
    "B: mov.b32 t, 100; bra M; E: mov.b32 a, 0": 131,
}


@pytest.mark.parametrize("code", CASES)
def test_an_instruction(code):
    np.testing.assert_array_equal(run(code), np.full(32, CASES[code], np.int64) % 2**32)


@pytest.mark.parametrize(
    ("code", "report"),
    [
        ("ld.shared.b32 d, [smem+256]", "out of bounds.*byte 259 of the shared memory"),
        ("ld.shared.b32 d, [smem+2]", "out of bounds.*misaligned"),
        ("ld.local.b32 d, [stack+16]", "out of bounds.*local memory"),
        ("mov.b64 w, 0; ld.global.b32 d, [w]", "out of bounds.*no buffer"),
        ("st.param.b32 [out], 0", "out of bounds.*read-only"),
        ("bar.sync 1, 64", "deadlock.*1 of 2 warps"),
        ("L: ld.volatile.shared.b32 d, [smem]; setp.ne.b32 p, d, 0; @p bra L", "deadlock"),
        ("setp.lt.u32 p, lane, 3; @p bra A; bar.sync 0; A: bar.sync 1", "deadlock.*wait apart"),
        ("trap", "launch.*trap"),
    ],
)
def test_a_hazard(code, report):
    with pytest.raises(pb.Hazard, match=report):
        run(code)


def test_every_rule_gives_its_section_of_the_isa():
    families = {family for listed in isa.GENERATIONS.values() for family in listed}
    rules = [item for family in families for item in family.RULES.items()]
    assert [name for name, rule in rules if "ISA: " not in (rule.__doc__ or "")] == []
