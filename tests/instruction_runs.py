"""Turns `instruction_cases` into PTX for one warp, and runs that in the emulator or on a card."""

import re

import jax
import ml_dtypes
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import instruction_cases
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.isa import GENERATIONS
from pallas_bench.emulator.isa.common.conversions import MICROSCALING
from pallas_bench.emulator.isa.decoder import FLOATS, PACKED, TYPES, bits_type
from pallas_bench.emulator.kernel import Kernel
from pallas_kernels import hardware
from pallas_kernels.thread import registers

SMEM_BYTES = 256
# Mosaic's host code for a launch of one warp, whose two parameters are its input and its output.
HOST = f"""define void @k(ptr %0, ptr %1) {{
  %2 = alloca ptr, i64 2
  store ptr %1, ptr %2
  %3 = getelementptr ptr, ptr %1, i64 1
  %4 = getelementptr ptr, ptr %2, i64 1
  store ptr %3, ptr %4
  call void @mosaic_gpu_build_kernel_spec(ptr %0, i32 1, i32 1, i32 1, i32 0, i32 0, i32 0, \
i32 32, i32 1, i32 1, i32 {SMEM_BYTES}, i32 0, i32 2, ptr %2, ptr null)
  ret void
}}"""
_REGISTERS = """.reg .pred p, q; .reg .b8 byte; .reg .b16 h, g; .reg .b32 d, t, a, u, lane, smem;
.reg .b64 w, v, in, out; .local .align 4 .b8 stack[8];"""
_RESULTS = {"pred": "p", "b8": "byte", "b16": "h", "b32": "d", "b64": "w"}
_ROW_BYTES = 32 * 8  # Inputs and results have 64 bits in each lane.
_PLACES = 4  # The most operands that an instruction has.
# The sets of values that operands draw from. A packed pair takes two of its half's.
_POOLS = ("b8", "b16", "b32", "b64", "count", "divisor", *FLOATS, "f16x2", "bf16x2")


def target_of(card):
    return next(target for target in GENERATIONS if target.removesuffix("a") == card.arch.name)


def card_for(target):
    return next(card for card in hardware.CARDS.values() if card.arch.name == target.rstrip("a"))


def module(code, target):
    """Returns a whole PTX module, for the emulator or for ptxas."""
    return f""".version 8.8
.target {target}
.address_size 64
.extern .shared .align 16 .b8 shared[];
.visible .entry k(.param .u64 first, .param .u64 second) {{
{_REGISTERS}
ld.param.u64 in, [first]; ld.param.u64 out, [second]; mov.u32 smem, shared;
{code}
ret;
}}"""


def in_emulator(code, inputs, rows, target):
    """Runs the code as it is written, with no compiler. Returns `rows` rows of 32 results."""
    out = jax.ShapeDtypeStruct((rows, 64), "uint32")
    kernel = Kernel(module(code, target), "Used 32 registers", HOST, 1, [out], {})
    return Emulation(card_for(target)).launch(kernel, [inputs.view(np.uint32)])[0].view(np.uint64)


def through_mosaic(code, inputs, rows):
    """Works as `in_emulator` does, but as inline assembly in the first warp of a Pallas kernel."""
    text = f"""{{
{_REGISTERS}
mov.u64 in, $0; mov.u64 out, $1; mov.u32 smem, $2;
mov.u32 t, %tid.x; setp.ge.u32 p, t, 32; @p bra DONE;
{code}
DONE: bar.warp.sync -1;
}}"""

    def thread(*addresses):
        registers.ptx(text, *addresses)

    kernel = plgpu.kernel(
        lambda *refs: registers.per_thread(thread, *refs, writes=refs[1:]) and None,
        out_type=jax.ShapeDtypeStruct((rows, 64), "uint32"),
        scratch_types=[plgpu.SMEM((SMEM_BYTES // 4,), "uint32")],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    return np.asarray(jax.jit(kernel)(inputs.view(np.uint32))).view(np.uint64)


_START = "mov.u32 lane, %laneid; mad.wide.u32 in, lane, 8, in; mad.wide.u32 out, lane, 8, out;"
NO_INPUTS = np.zeros(32, np.uint64)


def known_code(snippets):
    """Returns code that stores what each snippet leaves in `d`, in a row of its own."""
    lines = [_START]
    for row, snippet in enumerate(snippets):
        lines.append(f"{{ {snippet}; }} bar.warp.sync -1;")
        lines.append(f"cvt.u64.u32 w, d; st.global.b64 [out+{row * _ROW_BYTES}], w;")
    return "\n".join(lines)


def _register_type(kind):
    if kind in MICROSCALING:
        return MICROSCALING[kind][0]
    return "b32" if kind in ("count", "divisor") else bits_type(kind)


def _pool(kind):
    return kind if kind in _POOLS else "b32" if kind == "pred" else bits_type(kind)


def sweep_code(sweeps, rounds):
    """Returns code that runs each sweep on each round of `operands`. Results go round by round."""
    declarations, loads, lines = [], [], []
    used = {(kind, place) for sweep in sweeps for place, kind in enumerate(sweep.operands)}
    for kind, place in sorted(used):
        name, stored = f"{kind}_{place}", _register_type(kind)
        at = f"[in+{(_POOLS.index(_pool(kind)) * _PLACES + place) * _ROW_BYTES}]"
        declarations.append(f".reg .{stored} {name};")
        if kind == "pred":
            loads.append(f"ld.global.b32 t, {at}; setp.lt.s32 {name}, t, 0;")
        else:
            loads.append(f"ld.global.{stored} {name}, {at};")
    for row, sweep in enumerate(sweeps):
        stored = _register_type(sweep.result)
        names = [_RESULTS[stored], *(f"{kind}_{i}" for i, kind in enumerate(sweep.operands))]
        lines.append(f"{sweep.opcode} {sweep.text.format(*names) or ', '.join(names)};")
        if stored == "pred":
            lines.append("selp.b64 w, 1, 0, p;")
        elif stored != "b64":
            lines.append(f"cvt.u64.u{stored[1:]} w, {names[0]};")
        lines.append(f"st.global.b64 [out+{row * _ROW_BYTES}], w;")
    return "\n".join(
        [
            *declarations,
            f".reg .b32 round; {_START} mov.b32 round, 0; ROUND:",
            *loads,
            *lines,
            f"add.u64 in, in, {len(_POOLS) * _PLACES * _ROW_BYTES};",
            f"add.u64 out, out, {len(sweeps) * _ROW_BYTES};",
            f"add.u32 round, round, 1; setp.lt.u32 p, round, {rounds}; @p bra ROUND;",
        ]
    )


def _edges(pool):
    """Returns up to 32 values at which a rule is most likely to be wrong, as bits."""
    if pool == "count":
        return [0, 1, 2, 4, 7, 8, 15, 16, 17, 24, 30, 31, 32, 33, 63, 64, 65, 255]
    if pool == "divisor":
        return [1, 2, 3, 7, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 7, 2**32 - 2]
    if pool not in FLOATS:
        bits = 8 * TYPES[pool].itemsize
        near = [2**power + step for power in (1, 7, 15, 23, 31, 63) for step in (-1, 0, 1)]
        return sorted({x % 2**bits for x in (0, -1, -2, -128, -(2**15), 2**24 + 1, *near)})
    info = ml_dtypes.finfo(TYPES[pool])
    limits = [info.smallest_subnormal, info.smallest_normal, info.eps / 2, 1 + info.eps, info.max]
    # Among these are ties for integers, FP4, bf16 and tf32, and the ends of FP8, f16 and int32.
    others = [0, 0.75, 1, 2.5, 1 + 2**-8, 1 + 2**-11, 464, 65520, 2**31, np.inf, np.nan]
    with np.errstate(over="ignore"):
        values = np.array([*map(float, limits), *others]).astype(TYPES[pool])
    return np.concatenate([values, -values]).view(TYPES[bits_type(pool)]).tolist()


def _draw(pool, rounds, rng):
    """Returns a pool's bits as (rounds, places, lanes).

    Even rounds hold edge cases, and 64 rounds put each of them beside each other as the first two
    operands. Odd rounds hold seeded values: floats of ordinary size in half of the lanes.
    """
    if pool in PACKED:
        low, high = (_draw(pool.removesuffix("x2"), rounds, rng) for _ in range(2))
        return low | (high[..., ::-1] << 16)
    edges, shape = np.resize(np.array(_edges(pool), np.uint64), 32), (rounds, _PLACES, 32)
    bits = rng.integers(0, 2**64, shape, np.uint64) >> 64 - 8 * TYPES[_register_type(pool)].itemsize
    if pool in FLOATS:
        ordinary = (4 * rng.standard_normal(shape)).astype(TYPES[pool])
        bits[..., ::2] = ordinary.view(TYPES[bits_type(pool)])[..., ::2]
    elif pool in ("count", "divisor"):
        bits = bits % 70 + (pool == "divisor")
    bits[::2] = rng.choice(edges, bits[::2].shape)
    bits[::2, 0] = edges
    bits[::2, 1] = [np.roll(edges, 15 * turn + 16) for turn in range(len(bits[::2]))]
    return bits


def operands(rounds, seed=0):
    """Returns the input of `sweep_code`, as (rounds, pools, places, lanes)."""
    rng = np.random.default_rng(seed)
    return np.stack([_draw(pool, rounds, rng) for pool in _POOLS], axis=1)


def operands_of(sweep, inputs):
    """Returns the bits of each of a sweep's operands, as (rounds, lanes)."""
    return [inputs[:, _POOLS.index(_pool(kind)), at] for at, kind in enumerate(sweep.operands)]


def values(bits, kind):
    """Returns the floats that some results or operands hold, with a last axis for a pair."""
    stored = bits.astype(TYPES[bits_type(kind)])[..., None]
    with np.errstate(invalid="ignore"):
        return stored.view(TYPES[kind]).astype(np.float64)


def mismatch(sweep, inputs, got, expected):
    """Describes the first operands for which two sets of results differ, if there are any.

    Results must have the same bits, except that any two NaNs match, and `.approx` has a tolerance.
    """
    same = got == expected
    if re.fullmatch(r"(b?f\d+|e[45]m[23])(x2)?", sweep.result):
        a, b = values(got, sweep.result), values(expected, sweep.result)
        alike = (a == b) & (np.signbit(a) == np.signbit(b))
        if sweep.tolerance:
            alike = np.isclose(a, b, sweep.tolerance, sweep.floor)
        same = (alike | (np.isnan(a) & np.isnan(b))).all(axis=-1)
    if same.all():
        return None
    first = tuple(np.argwhere(~same)[0])
    given = ", ".join(f"{bits[first]:#x}" for bits in operands_of(sweep, inputs))
    return (
        f"{sweep.opcode} of {given} gives {got[first]:#x} and not {expected[first]:#x}; "
        f"{np.count_nonzero(~same)} of {same.size} results differ"
    )


def all_code(target):
    """Returns the code of the known answers and of the sweeps that claim to run on a target."""
    known = instruction_cases.for_target(instruction_cases.KNOWN, target)
    sweeps = instruction_cases.for_target(instruction_cases.SWEEPS, target)
    return known_code(case.code for case in known), sweep_code(sweeps, 2)
