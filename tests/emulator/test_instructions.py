"""Single instructions at their edges, against values worked out from the PTX ISA's definitions."""

import functools
import math
import re
import subprocess
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import instruction_runs as runs
import pallas_bench as pb
from instruction_cases import KNOWN, SWEEPS, for_target
from pallas_bench.emulator import isa
from pallas_bench.emulator.isa.common.conversions import MICROSCALING
from pallas_bench.emulator.isa.decoder import TYPES
from pallas_kernels import hardware, ptxas


def run(code, target="sm_90a"):
    """What each lane leaves in `d`."""
    return runs.in_emulator(runs.known_code([code]), runs.NO_INPUTS, 1, target)[0]


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case.code)
def test_an_instruction(case):
    np.testing.assert_array_equal(run(case.code, case.targets[0]), case.expected)


def test_fixed_point_bytes_are_scaled():
    """This is not among the known answers because it needs PTX 9.1, which a card may lack."""
    code = "mov.b16 h, 0xF803; mov.b16 g, 0x8586; cvt.rn.scaled::n2::ue8m0.bf16x2.s2f6x2 d, h, g"
    assert (run(code, "sm_100a") == 0xC10040C0).all()  # -8 / 64 * 2^6, and 3 / 64 * 2^7.


@pytest.mark.compiles
@pytest.mark.parametrize("target", isa.GENERATIONS)
def test_every_case_assembles_for_the_cards_that_it_claims(target, tmp_path):
    for code in runs.all_code(target):
        (tmp_path / "k.ptx").write_text(runs.module(code, target))
        command = [ptxas.choose(), f"-arch={target}", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.compiles
@pytest.mark.parametrize("card", ["a100", "l4", "b200", "rtx5090"])
def test_the_on_card_kernels_compile_and_run_for_other_cards(card):
    target = runs.target_of(hardware.CARDS[card])
    known, sweeps = runs.all_code(target)
    launches = [
        (known, runs.NO_INPUTS, len(for_target(KNOWN, target))),
        (sweeps, runs.operands(2), 2 * len(for_target(SWEEPS, target))),
    ]
    for launch in launches:
        with pb.emulate(card):
            compiled = runs.through_mosaic(*launch)
        np.testing.assert_array_equal(compiled, runs.in_emulator(*launch, target))


def rounded_exactly(x, dtype, mode):
    """Rounds a nonzero fraction to a float type, by the definition of each mode."""
    info = ml_dtypes.finfo(dtype)
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    size = abs(whole(x / unit) * unit)
    if size > float(info.max):
        size = math.inf if mode in ("rn", "rp" if x > 0 else "rm") else float(info.max)
    return -float(size) if x < 0 else float(size)


EXACTLY = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b if b else 0,
    "fma": lambda a, b, c: a * b + c,
    "cvt": lambda a: a,
}
ROUNDS = 6
ROUNDED = [
    sweep
    for sweep in SWEEPS
    if re.fullmatch(rf"({'|'.join(EXACTLY)})\.r[nzmp](\.satfinite)?(\.(b?f|e)\d\w+)+", sweep.opcode)
    and all(re.match("b?f", kind) for kind in sweep.operands)
]


@functools.cache
def swept():
    inputs, code = runs.operands(ROUNDS, seed=1), runs.sweep_code(ROUNDED, ROUNDS)
    results = runs.in_emulator(code, inputs, ROUNDS * len(ROUNDED), "sm_100a")
    return inputs, results.reshape(ROUNDS, -1, 32)


def decoded(bits, kind):
    """Returns a result's values, and their type. FP4 and FP6 are looked up by their codes."""
    if kind not in MICROSCALING:
        return runs.values(bits, kind), TYPES[kind]
    dtype = MICROSCALING[kind][1]
    codes = np.stack(divmod(bits, 16 if kind == "e2m1x2" else 256)[::-1], axis=-1)
    return codes.astype(np.uint8).view(dtype).astype(np.float64), dtype


@pytest.mark.parametrize("sweep", ROUNDED, ids=lambda sweep: sweep.opcode)
def test_a_result_is_the_exact_one_rounded_once(sweep):
    (inputs, results), (name, mode, *_) = swept(), sweep.opcode.split(".")
    got, dtype = decoded(results[:, ROUNDED.index(sweep)], sweep.result)
    given = [*map(runs.values, runs.operands_of(sweep, inputs), sweep.operands)]
    if name == "cvt":
        given = [np.concatenate(given[::-1], axis=-1)]  # The first operand is the high half.
    limit = float(ml_dtypes.finfo(dtype).max) if "satfinite" in sweep.opcode else math.inf
    judged = 0
    for result, *operands in zip(*(x.ravel().tolist() for x in (got, *given)), strict=True):
        if all(map(math.isfinite, operands)) and (x := EXACTLY[name](*map(Fraction, operands))):
            expected = max(-limit, min(rounded_exactly(x, dtype, mode), limit))
            assert result == expected, [*map(float.hex, operands)]
            judged += 1
    assert judged > got.size / 3


def test_a_sweep_tells_results_apart():
    sweep, inputs = next(x for x in SWEEPS if x.opcode == "add.rn.f32"), runs.operands(1)
    zero, minus_zero, nan, other_nan = (
        np.full((1, 32), bits, np.uint64) for bits in (0, 2**31, 0x7FC00000, 0x7FFFFFFF)
    )
    assert "gives 0x80000000 and not 0x0" in runs.mismatch(sweep, inputs, minus_zero, zero)
    assert runs.mismatch(sweep, inputs, nan, zero)
    assert not runs.mismatch(sweep, inputs, nan, other_nan)


def test_a_refusal_lists_each_missing_thing_once():
    code = "ex3.f32 d, t; ex3.f32 d, a; add.quick.u32 d, 1, 2; add.quick.s32 d, 1, 2; mov.b32 d, %x"
    with pytest.raises(pb.Unsupported) as caught:
        run(code)
    items = str(caught.value).split("; nor ")
    assert len(items) == 3
    assert all(map(re.search, ("`ex3.f32`", "`.quick` in .*`add", "the operand `%x`"), items))


def test_a_refusal_has_a_bounded_length():
    with pytest.raises(pb.Unsupported, match=r"`new11` .*; nor 88 more$"):
        run("; ".join(f"new{number} d" for number in range(100)))


def test_a_clock_repeats_and_is_said_not_to_be_a_time(caplog):
    code = "mov.u32 t, %clock; st.shared.v2.u32 [smem], {t, %clock}; ld.shared.u32 d, [smem+4]"
    first = run(code)
    assert 0 < first[0] < 100 and (run(code) == first).all()
    assert "are not times" in caplog.text


@pytest.mark.parametrize(
    ("code", "report"),
    [
        ("ld.shared.b32 d, [smem+256]", "out of bounds.*byte 259 of the shared memory"),
        ("ld.shared.b32 d, [smem+2]", "out of bounds.*misaligned"),
        ("ld.local.b32 d, [stack+16]", "out of bounds.*local memory"),
        ("mov.b64 w, 0; ld.global.b32 d, [w]", "out of bounds.*no buffer"),
        ("st.param.b32 [first], 0", "out of bounds.*read-only"),
        ("bar.sync 1, 64", "deadlock.*1 of 2 warps"),
        ("L: ld.volatile.shared.b32 d, [smem]; setp.ne.b32 p, d, 0; @p bra L", "deadlock"),
        ("setp.lt.u32 p, lane, 3; @p bra A; bar.sync 0; A: bar.sync 1", "deadlock.*wait apart"),
        ("redux.sync.add.u32 d, lane, 15", "out of bounds.*lane 4 is not in its own member mask"),
        (
            "setp.eq.u32 p, lane, 0; selp.b32 a, 3, -2, p; bar.warp.sync a",
            "deadlock.*lanes 0 and 1 wait for each other",
        ),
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
