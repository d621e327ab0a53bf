"""Single instructions for the emulator and a card to run, so that a card checks the rules.

A known answer is a few instructions that leave, in `d`, a value worked out from the PTX ISA. Its
operands are mostly constants, which ptxas may fold. A sweep is one instruction on edge cases and
seeded operands, which it loads from memory. The emulator's results for it must be the card's.
"""

import itertools
from typing import NamedTuple

import numpy as np

from pallas_bench.emulator.isa import GENERATIONS

LANE = np.arange(32)
NAN, ONE = "0f7FC00000", "0f3F800000"
HALVES = "setp.lt.u32 p, lane, 16; selp.b32 a, 0xFFFF, 0xFFFF0000, p"  # Each half's member mask.

AMPERE = tuple(GENERATIONS)
ADA, HOPPER, BLACKWELL = (AMPERE[AMPERE.index(first) :] for first in ("sm_89", "sm_90a", "sm_100a"))
SM_10X = ("sm_100a", "sm_103a")


class Known(NamedTuple):
    code: str
    expected: np.ndarray  # In each lane.
    targets: tuple[str, ...]


_ON_AMPERE = {
    "div.s32 d, -7, 2": -3,
    "rem.s32 d, -7, 2": -1,
    "mul.hi.s32 d, -2, 0x40000000": -1,
    "mul.hi.u64 w, -1, 8; cvt.u32.u64 d, w": 7,
    "add.cc.u32 t, -1, 2; addc.u32 d, 5, 0": 6,
    "sub.cc.u32 t, 1, 2; subc.u32 d, 5, 0": 4,
    "mad.lo.cc.u32 t, -1, 1, 1; madc.hi.u32 d, -1, 4, 10": 14,
    "setp.lt.u32 p, lane, 5; bar.red.popc.u32 d, 1, 32, p": 5,
    "and.b32 t, lane, 1; mov.b32 d, 0; T: .branchtargets A, B; brx.idx t, T;"
    "A: add.u32 d, d, 2; B: add.u32 d, d, 1": 3 - 2 * (LANE % 2),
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
    "fma.rn.f32 d, 0f3F800001, 0f3F7FFFFE, 0fBF800000": 0xA8800000,  # -2^-46, if rounded once.
    "mul.ftz.f32 d, 0f80800000, 0.5": 0x80000000,
    f"max.f32 d, {NAN}, {ONE}": 0x3F800000,
    f"setp.ne.f32 p, {NAN}, {ONE}; selp.b32 d, 1, 0, p": 0,
    f"setp.ltu.f32 p|q, {NAN}, {ONE}; selp.b32 d, 1, 0, q": 0,
    "setp.lt.u32 q, lane, 9; setp.gt.and.u32 p, lane, 4, !q; selp.b32 d, 1, 0, p": LANE >= 9,
    "mov.b32 {h, g}, 0x10002; mov.b32 d, {g, h}": 0x20001,
    "shfl.sync.bfly.b32 d, lane, 5, 31, -1": LANE ^ 5,
    "shfl.sync.up.b32 d, lane, 2, 0, -1": np.where(LANE < 2, LANE, LANE - 2),
    "shfl.sync.down.b32 d, lane, 2, 0x181F, -1": np.where(LANE % 8 < 6, LANE + 2, LANE),
    "shfl.sync.idx.b32 d, lane, 1, 0x1C1F, -1": LANE // 4 * 4 + 1,
    "setp.lt.u32 p, lane, 3; vote.sync.ballot.b32 d, p, -1": 7,
    "redux.sync.add.u32 d, lane, -1": 496,
    "st.shared.b32 [smem], 0x80; ld.shared.s8 d, [smem]": -128,
    "st.local.b32 [stack+4], lane; ld.local.b32 d, [stack+4]": LANE,
    # Lanes leave a loop at different times, and meet again for the shuffle.
    "mov.b32 t, 0; L: add.u32 t, t, 2; setp.lt.u32 p, t, lane; @p bra L; "
    "shfl.sync.bfly.b32 d, t, 31, 31, -1": np.maximum(32 - LANE, 2) // 2 * 2,
    # The branch's code lies after the point where the lanes meet.
    "mov.b32 t, 1; setp.eq.u32 p, lane, 7; @p bra B; M: redux.sync.add.u32 d, t, -1; bra E; "
    "B: mov.b32 t, 100; bra M; E: mov.b32 a, 0": 131,
    f"max.NaN.f32 d, {NAN}, {ONE}; testp.notanumber.f32 p, d; selp.b32 d, 1, 0, p": 1,
    "min.f32 d, 0f80000000, 0f00000000": 0x80000000,
    "max.f32 d, 0f00000000, 0f80000000": 0,
    "min.f32 d, 0f00000000, 0f80000000": 0x80000000,
    "max.f32 d, 0f80000000, 0f00000000": 0,
    f"add.rm.f32 d, {ONE}, 0fB0000000": 0x3F7FFFFF,
    f"add.rp.f32 d, {ONE}, 0f00800000": 0x3F800001,
    f"sub.rm.f32 d, {ONE}, {ONE}": 0x80000000,
    # Rounding this sum to float64 first would make it a tie.
    "fma.rn.f32 d, 0f3F800800, 0f3F800800, 0f00800000": 0x3F801001,
    # The ISA does not say in which order the lanes of one atomic take their turns.
    "st.shared.b32 [smem], 0; bar.warp.sync -1; atom.shared.add.u32 t, [smem], 2;"
    "redux.sync.add.u32 d, t, -1": 992,
    "st.shared.b32 [smem], 0; bar.warp.sync -1; atom.shared.cas.b32 t, [smem], 0, 9;"
    "redux.sync.add.u32 d, t, -1": 9 * 31,
    # Word i of shared memory holds i, and lanes 0 to 7 name its rows from the last to the first.
    "mad.lo.u32 a, lane, 4, smem; st.shared.b32 [a], lane; bar.warp.sync -1; not.b32 t, lane;"
    "and.b32 t, t, 7; mad.lo.u32 a, t, 16, smem;"
    "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {d}, [a]": LANE ^ 28,
    "and.b32 t, lane, 7; xor.b32 t, t, 7; mad.lo.u32 a, t, 16, smem;"
    "mad.lo.u32 t, lane, 4, smem; st.shared.b32 [t], lane; bar.warp.sync -1;"
    "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {d}, [a]": np.where(
        LANE // 4 % 2, 0, (28 - LANE % 4 * 8 + LANE // 8) * 0x10001 - 0x40000
    ),
    "mul24.lo.s32 d, 0x01FFFFFF, 3": -3,
    "mad24.hi.u32 d, 0xFFFFFF, 0x10000, 1": 0x1000000,
    "sad.s32 d, -3, 4, 10": 17,
    "szext.wrap.s32 d, 0x18, 36": -8,
    "szext.clamp.u32 d, -1, 36": -1,
    "szext.clamp.s32 d, -1, 0": 0,
    "bmsk.clamp.b32 d, 28, 40": 0xF0000000,
    "bmsk.wrap.b32 d, 33, 34": 6,
    "dp4a.s32.u32 d, 0xFF010203, 0xFF010101, 7": -242,
    "dp2a.hi.s32.s32 d, 0xFFFF0002, 0x03040506, 0": 5,
    "cvt.pack.sat.s16.s32 d, 40000, -40000": 0x7FFF8000,
    "cvt.pack.sat.u4.s32.b32 d, 20, -1, 0xABC": 0xABCF0,
    f"cvt.rzi.s64.f32 w, {NAN}; mov.b64 {{t, d}}, w": 0x80000000,
    "cvt.rzi.u32.f64 d, 0d7FF8000000000000": 0x80000000,
    "cvt.rn.f32.u64 d, 0x8000008000000001": 0x5F000001,  # Just above a tie.
    "cvt.sat.f32.f32 d, 0fBF800000": 0,
    f"cvt.rn.relu.f16x2.f32 d, {NAN}, -1.0": 0x7FFF0000,
    "cvt.rna.satfinite.tf32.f32 d, 0fFF7FFFFF": 0xFF7FE000,
    "mov.u32 d, %lanemask_le": (2 << LANE) - 1,
    "mov.u32 d, %lanemask_gt": -(2 << LANE),
    "mov.u32 t, %smid; mov.u32 a, %nsmid; setp.lt.u32 p, t, a; selp.b32 d, 1, 0, p": 1,
    "mov.u64 w, %clock64; mov.u64 v, %clock64; setp.lt.u64 p, w, v; selp.b32 d, 1, 0, p": 1,
    "mov.u64 w, %globaltimer; L: mov.u64 v, %globaltimer; sub.u64 v, v, w;"
    "setp.lt.u64 p, v, 100; @p bra L; mov.b32 d, 1": 1,
    "prefetch.global.L2 [out]; prefetch.global.L2::evict_last [out]; mov.b32 d, 1": 1,
    # Warp instructions on part of a warp.
    "mov.b32 d, 0; setp.lt.u32 p, lane, 4; @p redux.sync.add.u32 d, lane, 15": 6 * (LANE < 4),
    f"{HALVES}; redux.sync.add.u32 d, lane, a": np.where(LANE < 16, 120, 376),
    f"{HALVES}; shfl.sync.bfly.b32 d, lane, 3, 31, a": LANE ^ 3,
    f"{HALVES}; setp.lt.u32 p, lane, 18; vote.sync.ballot.b32 d, p, a": np.where(
        LANE < 16, 0xFFFF, 0x30000
    ),
    "shr.u32 t, lane, 3; match.any.sync.b32 d, t, -1": 0xFF << LANE // 8 * 8,
    f"{HALVES}; min.u32 t, lane, 16; match.all.sync.b32 d|p, t, a": 0xFFFF0000 * (LANE >= 16),
    "mov.b32 d, 0; setp.eq.u32 p, lane, 5; @p activemask.b32 d": 32 * (LANE == 5),
    # Lanes 0 to 3 reduce among themselves, while the others already wait at the shuffle.
    "mov.b32 t, 0; setp.lt.u32 p, lane, 4; @p bra B; M: shfl.sync.idx.b32 d, t, 2, 31, -1; bra E;"
    "B: redux.sync.add.u32 t, lane, 15; bra M; E: mov.b32 a, 0": 6,
    # Lane 0 comes late to a reduction that only lanes 0 to 3 take part in.
    "mov.b32 d, 0; mov.b32 t, 1; setp.eq.u32 p, lane, 0; @p bra B; setp.gt.u32 p, lane, 3;"
    "@p bra E; M: redux.sync.add.u32 d, t, 15; bra E; B: mov.b32 t, 100; bra M;"
    "E: bar.warp.sync -1": 103 * (LANE < 4),
}
_WITH_FP8 = {
    "cvt.rn.satfinite.e4m3x2.f32 h, 1000.0, 1.0; cvt.u32.u16 d, h": 0x7E38,
    "cvt.rn.satfinite.relu.e5m2x2.f32 h, 0f7F800000, -1.0; cvt.u32.u16 d, h": 0x7B00,
}
_FROM_HOPPER = {
    "mov.b32 t, 0xFFFF0002; mov.b32 a, 0x00010001; max.s16x2 d, t, a": 0x00010002,
    "min.relu.s32 d, -4, 3": 0,
    "mov.b32 t, 0x40404000; mov.b32 a, 0x3F803F80; sub.bf16x2 d, t, a": 0x40003F80,
    "cvt.rn.bf16.s32 h, 0x01010001; cvt.u32.u16 d, h": 0x4B81,  # A tie, if it were a float32 first.
    "cvt.rn.relu.tf32.f32 d, -1.0": 0,
    "getctarank.shared::cluster.u32 d, smem": 0,
    "elect.sync d|p, -1": 0,  # The ISA allows any lane. This is the emulator's assumption.
    "and.b32 t, lane, 7; xor.b32 t, t, 7; mad.lo.u32 a, t, 16, smem;"
    "stmatrix.sync.aligned.m8n8.x1.shared.b16 [a], {lane}; bar.warp.sync -1;"
    "mad.lo.u32 a, lane, 4, smem; ld.shared.b32 d, [a]": LANE ^ 28,
}
_FROM_BLACKWELL = {
    "mov.b64 w, {0f40000000, 0f40400000}; fma.rn.f32x2 w, w, w, w; mov.b64 {t, d}, w": 0x41400000,
    f"max.f32 d, {NAN}, 0f00000000, {ONE}": 0x3F800000,
    f"mov.b16 h, 0x4040; sub.rn.f32.bf16 d, h, {ONE}": 0x40000000,
    f"mov.b16 h, 0x3C01; fma.rn.f32.f16 d, h, h, {ONE}": 0x40002004,
    "cvt.rn.satfinite.e2m1x2.f32 byte, -100.0, 2.5; cvt.u32.u8 d, byte": 0xF4,
    f"cvt.rn.satfinite.relu.e2m1x2.f32 byte, -1.0, {NAN}; cvt.u32.u8 d, byte": 0x07,
    "cvt.u8.u32 byte, 0x97; cvt.rn.f16x2.e2m1x2 d, byte": 0xB8004600,
    "cvt.rn.satfinite.e2m3x2.f32 h, -100.0, 0.125; cvt.u32.u16 d, h": 0x3F01,
    f"cvt.rn.satfinite.e3m2x2.f32 h, {NAN}, 1.0; cvt.u32.u16 d, h": 0x1F0C,
    "mov.b16 h, 0x3F01; cvt.rn.f16x2.e3m2x2 d, h": 0xCF002C00,
    "cvt.rp.ue8m0x2.f32 h, 3.0, 2.0; cvt.u32.u16 d, h": 0x8180,
    "cvt.rz.ue8m0x2.f32 h, 3.0, 0.0; cvt.u32.u16 d, h": 0x8000,
    f"cvt.rp.satfinite.ue8m0x2.f32 h, {NAN}, 0f7F7FFFFF; cvt.u32.u16 d, h": 0xFFFE,
    "mov.b16 h, 0x8000; cvt.rn.bf16x2.ue8m0x2 d, h": 0x40000040,
}
_WITH_FLOAT_REDUX = {
    f"cvt.rn.f32.u32 t, lane; redux.sync.max.f32 d, t, -1; add.f32 d, d, {ONE}": 0x42000000,
    f"setp.eq.u32 p, lane, 3; selp.f32 t, {NAN}, {ONE}, p; redux.sync.min.f32 d, t, -1": 0x3F800000,
    f"setp.eq.u32 p, lane, 3; selp.f32 t, {NAN}, {ONE}, p; redux.sync.max.NaN.f32 d, t, -1": (
        0x7FFFFFFF
    ),
    "setp.eq.u32 p, lane, 3; selp.f32 t, -2.0, 1.0, p; redux.sync.max.abs.f32 d, t, -1": 0x40000000,
    "shl.b32 t, lane, 31; redux.sync.min.f32 d, t, -1": 0x80000000,
}
KNOWN = [
    Known(code, np.full(32, value, np.int64) % 2**32, targets)
    for targets, answers in (
        (AMPERE, _ON_AMPERE),
        (ADA, _WITH_FP8),
        (HOPPER, _FROM_HOPPER),
        (BLACKWELL, _FROM_BLACKWELL),
        (SM_10X, _WITH_FLOAT_REDUX),
    )
    for code, value in answers.items()
]


class Sweep(NamedTuple):
    """An instruction, with the types of its result and its operands.

    An operand's type picks the values that it gets. Besides PTX's types, there are "count" for
    shifts and positions of bits, "divisor", which is never 0 or -1, and "pred".

    Attributes:
      tolerance: For an `.approx` function, a relative error that covers the ISA's bound.
      floor: The absolute error that is allowed besides.
      text: The operands as PTX, if they are not simply listed. `{0}` is the result.
    """

    opcode: str
    result: str
    operands: tuple[str, ...]
    targets: tuple[str, ...]
    tolerance: float = 0
    floor: float = 0
    text: str = ""


def _sweeps(opcodes, signature, targets=AMPERE, **options):
    """Returns a sweep for each opcode that a pattern such as "add|sub.rn|rz.f32" stands for.

    The signature lists the result's type and then the operands'. In it, T is the opcode's last
    word, and S is the one before. A word of "-" in the pattern is left out.
    """
    sweeps = []
    for choice in itertools.product(*(word.split("|") for word in opcodes.split("."))):
        words = [word for word in choice if word != "-"]
        named = {"T": words[-1], "S": words[-2]}
        result, *operands = (named.get(kind, kind) for kind in signature.split())
        sweeps.append(Sweep(".".join(words), result, tuple(operands), targets, **options))
    return sweeps


_MMA = "{{{0}, t, a, u}}, {{{1}, {2}, {3}, {1}}}, {{{2}, {3}}}, {{{3}, {1}, {2}, {3}}}"
SWEEPS = [
    *_sweeps("add|min.s16|u32|s64", "T T T"),
    *_sweeps("div|rem.s32|u32", "T T divisor"),
    *_sweeps("neg|abs.s32", "T T"),
    *_sweeps("mul.lo|hi.s32|u64", "T T T"),
    *_sweeps("mad.wide.s32|u32", "b64 T T b64"),
    *_sweeps("mul24.lo|hi.s32|u32", "T T T"),
    *_sweeps("sad.s32|u32", "T T T T"),
    *_sweeps("dp4a.s32|u32.s32", "b32 b32 b32 b32"),
    *_sweeps("dp2a.lo|hi.s32.u32", "b32 b32 b32 b32"),
    *_sweeps("shl.b16|b32|b64", "T T count"),
    *_sweeps("shr.s16|s32|u32|s64", "T T count"),
    *_sweeps("shf.l|r.clamp|wrap.b32", "T T T count"),
    *_sweeps("bfe.u32|s32", "T T count count"),
    *_sweeps("bfi.b32", "T T T count count"),
    *_sweeps("szext.clamp|wrap.s32", "T T count"),
    *_sweeps("bmsk.clamp|wrap.b32", "T count count"),
    *_sweeps("popc|clz.b32|b64", "b32 T"),
    *_sweeps("bfind.-|shiftamt.u32", "b32 T"),
    *_sweeps("brev.b32", "T T"),
    *_sweeps("prmt.b32", "T T T T"),
    *_sweeps("lop3.b32", "T T T T", text="{0}, {1}, {2}, {3}, 0xB4"),
    *_sweeps("setp.lt.s32|u32|f32|f16", "pred T T"),
    *_sweeps("setp.ne|equ|geu|nan.f32", "pred T T"),
    *_sweeps("add|mul|div.rn|rz|rm|rp.f32", "T T T"),
    *_sweeps("add|mul.rn.ftz|sat.f32", "T T T"),
    *_sweeps("fma.rn|rz|rm.f32", "T T T T"),
    *_sweeps("sqrt|rcp.rn|rp.f32", "T T"),
    *_sweeps("add|mul|div.rn.f64", "T T T"),
    *_sweeps("sub|mul.rn.f16|f16x2", "T T T"),
    *_sweeps("sub|mul.rn.bf16x2", "T T T", HOPPER),
    *_sweeps("fma.rn.f16x2|bf16x2", "T T T T"),
    *_sweeps("min|max.-|NaN.f32|bf16x2", "T T T"),
    *_sweeps("copysign.f32", "T T T"),
    *_sweeps("ex2|rcp|rsqrt|sqrt.approx.ftz.f32", "T T", tolerance=2**-21, floor=2**-125),
    *_sweeps("lg2.approx.ftz.f32", "T T", tolerance=2**-21, floor=2**-21),
    *_sweeps("div.full.f32", "T T T", tolerance=2**-21, floor=2**-125),
    *_sweeps("tanh.approx.f32", "T T", tolerance=2**-10, floor=2**-125),
    *_sweeps("cvt.rni|rzi|rmi.s32|u32|s64.f32", "S T"),
    *_sweeps("cvt.rni|rpi.f32.f32", "S T"),
    *_sweeps("cvt.rn|rz.f32.s32|u64|f64", "S T"),
    *_sweeps("cvt.sat.s16|u16.s32", "S T"),
    *_sweeps("cvt.pack.sat.s8|u4.s32.b32", "T s32 s32 T"),
    *_sweeps("cvt.f32.f16|bf16", "S T"),
    *_sweeps("cvt.rn|rz.f16|bf16.f32", "S T"),
    *_sweeps("cvt.rn.-|relu|satfinite.f16x2|bf16x2.f32", "S T T"),
    *_sweeps("cvt.rna.tf32.f32", "T T"),
    *_sweeps("cvt.rn.tf32.f32", "T T", HOPPER),
    *_sweeps("cvt.rn.bf16.s32|f64", "S T", HOPPER),
    *_sweeps("cvt.rn.satfinite.e4m3x2|e5m2x2.f32", "S T T", ADA),
    *_sweeps("cvt.rn.f16x2.e4m3x2|e5m2x2", "S b16", ADA),
    *_sweeps("cvt.rn.satfinite.-|relu.e2m1x2|e2m3x2|e3m2x2.f32", "S T T", BLACKWELL),
    *_sweeps("cvt.rz|rp.-|satfinite.ue8m0x2.f32", "S T T", BLACKWELL),
    *_sweeps("cvt.rn.f16x2.e2m1x2", "S b8", BLACKWELL),
    *_sweeps("cvt.rn.bf16x2.ue8m0x2", "S b16", BLACKWELL),
    *_sweeps("shfl.sync.up|down|bfly|idx.b32", "T T T T", text="{0}, {1}, {2}, {3}, -1"),
    *_sweeps("vote.sync.ballot.b32", "T pred", text="{0}, {1}, -1"),
    *_sweeps("match.any.sync.b32", "T count", text="{0}, {1}, -1"),
    *_sweeps("redux.sync.add|min.s32", "T T", text="{0}, {1}, -1"),
    *_sweeps("redux.sync.min|max.-|abs.f32", "T T", SM_10X, text="{0}, {1}, -1"),
    *_sweeps("movmatrix.sync.aligned.m8n8.trans.b16", "b32 b32"),
    # Integer sums are exact, so these check the layouts of the fragments bit for bit.
    *_sweeps("mma.sync.aligned.m16n8k32.row.col.s32.s8|u8.s8.s32", "T T T T", text=_MMA),
]


def for_target(cases, target):
    return [case for case in cases if target in case.targets]
