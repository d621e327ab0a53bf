"""Running like instructions together must change nothing but the emulator's speed."""

import random

import numpy as np
import pytest
from handwritten import inputs_of, kernel_of, launch

import instruction_runs as runs
import pallas_bench as pb
from pallas_bench.emulator import isa, ptx
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.program import Compute
from pallas_bench.emulator.warp import Warp
from pallas_kernels.hardware import H100

REGISTERS = 24
TEMPLATES = [
    "add.u32 {r}, {r}, {r}",
    "mov.b32 {r}, {r}",
    "mad.lo.u32 {r}, {r}, {n}, {r}",
    "lop3.b32 {r}, {r}, {r}, {r}, {table}",
    "prmt.b32 {r}, {r}, {r}, {r}",
    "cvt.rn.f32.s32 {r}, {r}",
    "setp.lt.u32 {p}, {r}, {r}",
    "selp.b32 {r}, {r}, {r}, {p}",
    "@{p} max.s32 {r}, {r}, {r}",
    "@!{p} ld.shared.b32 {r}, [own+{word}]",
    "@{p} st.shared.b32 [own+{word}], {r}",
    "ld.shared.v2.b32 {{{two}}}, [own+{pair}]",
    "st.global.b32 [at+{word}], {r}",
    "ld.global.b32 {r}, [at+{word}]",
    "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{{two}}}, [own]",
    "stmatrix.sync.aligned.m8n8.x2.shared.b16 [own], {{{r}, {r}}}",
    "shfl.sync.bfly.b32 {r}, {r}, {n}, 31, -1",
    "mma.sync.aligned.m16n8k16.row.col.s32.s8.u8.s32 {{{four}}}, {{{r}, {r}}}, {{{r}}}, "
    "{{{r}, {r}, {r}, {r}}}",
]


class Draws(dict):
    """Fills each field of a template with a new draw."""

    def __init__(self, rng):
        self.rng = rng

    def __missing__(self, field):
        if count := {"r": 1, "two": 2, "four": 4}.get(field):
            return ", ".join(f"r{i}" for i in self.rng.sample(range(REGISTERS), count))
        choices = {"p": "pq", "word": (0, 4, 8, 12), "pair": (0, 8), "table": (0x6A, 0x96)}
        return self.rng.choice(choices.get(field, range(1, 32)))


def random_kernel(seed):
    """Runs of like instructions on a few registers, which so depend on each other, in a loop."""
    rng = random.Random(seed)
    templates = [x for x in rng.choices(TEMPLATES, k=25) for _ in range(rng.randint(1, 9))]
    lines = [
        f".reg .b32 r<{REGISTERS}>, own; mad.lo.u32 own, tid, 16, tile; mov.b32 e, 0",
        f"mad.lo.u32 a, block, 64, tid; mad.wide.u32 at, a, {4 * (4 + REGISTERS)}, data",
        *(f"mad.lo.u32 r{i}, tid, {rng.getrandbits(32)}, {i}" for i in range(REGISTERS)),
        "st.shared.v4.b32 [own], {r0, r1, r2, r3}; setp.lt.u32 p, r4, r5; setp.lt.u32 q, r6, r7",
        "LOOP: add.u32 e, e, 1",
        *(template.format_map(Draws(rng)) for template in templates),
        "setp.lt.u32 first, e, 2; @first bra LOOP",
        *(f"st.global.b32 [at+{16 + 4 * i}], r{i}" for i in range(REGISTERS)),
    ]
    return kernel_of(";\n".join(lines), blocks=2, warps=2, words=128 * (4 + REGISTERS))


def values_and_counters(kernel):
    emulation = Emulation(H100)
    return emulation.launch(kernel, inputs_of(kernel))[0].tolist(), emulation.tally.by_site


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_gives_what_it_gives_one_instruction_at_a_time(seed, monkeypatch):
    batched = values_and_counters(kernel := random_kernel(seed))
    stretches = kernel.stretches.values()
    assert sum(len(x.steps) for x in stretches) < 0.7 * sum(x.length for x in stretches)
    monkeypatch.setattr(Warp, "batching", False)
    assert values_and_counters(kernel) == batched


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_every_compute_takes_the_registers_of_several_instructions(target):
    rng, tested = np.random.default_rng(0), 0
    for code in runs.all_code(target):
        program = isa.decode(ptx.parse(runs.module(code, target)))
        by_form = {x.form: x for x in program.steps if isinstance(x.action, Compute) and x.writes}
        for step in by_form.values():
            wide = {}
            for slot in step.reads:
                dtype = program.registers[slot].dtype
                bits = rng.integers(
                    0, 2 if dtype.kind == "b" else 256, 64 * dtype.itemsize, np.uint8
                )
                wide[slot] = bits.view(dtype)
            halves = [{slot: x[at : at + 32] for slot, x in wide.items()} for at in (0, 32)]
            with np.errstate(all="ignore"):
                for registers in (wide, *halves):
                    step.action.run(registers)
            for slot in step.writes:
                assert wide[slot].tobytes() == b"".join(x[slot].tobytes() for x in halves), (
                    step.site
                )
            tested += 1
    assert tested > 100


COPY = "cp.async.ca.shared.global [a+{}], [at+{}], 4"
COPIES = "mad.lo.u32 a, lane, 4, tile; mad.wide.u32 at, lane, 4, data; st.global.b32 [at], 7; "


def test_two_copies_of_one_batch_race_if_they_have_a_target_in_common():
    def copying(second_target):
        copies = f"{COPY.format(0, 0)}; {COPY.format(second_target, 128)}"
        return kernel_of(f"{COPIES}{copies}; cp.async.wait_all")

    launch(copying(128))
    with pytest.raises(pb.Hazard, match="race"):
        launch(copying(124 - 4))


def test_a_load_keeps_its_place_between_two_copies():
    def loading(offset):
        load = f"ld.shared.b32 d, [a+{offset}]; st.global.b32 [at+512], d"
        zeros = "st.shared.b32 [a], 0; st.shared.b32 [a+128], 0"
        copies = f"{COPY.format(0, 0)}; {load}; {COPY.format(128, 0)}"
        return kernel_of(f"{COPIES}{zeros}; {copies}; cp.async.wait_all")

    launch(loading(128))
    with pytest.raises(pb.Hazard, match="race"):
        launch(loading(0))


@pytest.mark.parametrize(("k", "a_type", "b_type"), [(64, "s4", "u4"), (32, "u4", "s4")])
def test_a_batch_of_int4_mmas(k, a_type, b_type):
    """The fragments' layouts are spelt out as in the ISA's 9.7.14.5.10 and 9.7.14.5.11."""
    rng, lane = np.random.default_rng(k), np.arange(32)
    a, b = (
        rng.integers(0, 16, (2, rows, k)) - 8 * (kind == "s4")
        for rows, kind in ((16, a_type), (8, b_type))
    )

    def word(matrix, row, column):
        nibbles = matrix[lane[:, None] // 4 + row, 8 * (lane[:, None] % 4) + np.arange(8) + column]
        return ((nibbles & 15) << 4 * np.arange(8)).sum(axis=1)

    words, code, mmas = [], [".reg .b32 r<32>, s<8>; mad.wide.u32 at, lane, 4, input"], []
    for tile in range(2):
        first = len(words)
        words += [word(a[tile], row, column) for column in range(0, k, 32) for row in (0, 8)]
        middle = len(words)
        words += [word(b[tile], 0, column) for column in range(0, k, 32)]
        d, left, right = (
            "{" + ", ".join(f"{name}{i}" for i in range(*span)) + "}"
            for name, *span in (
                ("s", 4 * tile, 4 * tile + 4),
                ("r", first, middle),
                ("r", middle, len(words)),
            )
        )
        opcode = f"mma.sync.aligned.m16n8k{k}.row.col.s32.{a_type}.{b_type}.s32"
        mmas.append(f"{opcode} {d}, {left}, {right}, {{0, 0, 0, 0}}")
    code += [f"ld.global.b32 r{i}, [at+{128 * i}]" for i in range(len(words))]
    code += [*mmas, "mad.wide.u32 at, lane, 4, data"]
    code += [f"st.global.b32 [at+{128 * i}], s{i}" for i in range(8)]
    given = np.resize(np.array(words, np.uint32), 512)
    got = Emulation(H100).launch(kernel_of("; ".join(code), words=512), [given, 0 * given])[0]
    want = [
        (a @ b.mT)[tile, lane // 4 + 8 * (i // 2), 2 * (lane % 4) + i % 2]
        for tile in range(2)
        for i in range(4)
    ]
    np.testing.assert_array_equal(got.view(np.int32)[:256], np.ravel(want))
