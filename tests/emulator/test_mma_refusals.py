"""The forms of `mma` that docs/emulator.md lists are refused by name."""

import pytest

import pallas_bench as pb
from pallas_bench.emulator import isa, ptx

FOUR = "{a, a, a, a}"


@pytest.mark.parametrize(
    ("opcode", "more_operands"),
    [
        ("mma.sp.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32", ", a, 0"),
        ("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64", ""),
        ("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc", ""),
        (
            "mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e4m3.f32.ue8m0",
            ", a, {0, 0}, a, {0, 0}",
        ),
    ],
)
def test_a_form_with_no_rule_is_refused(opcode, more_operands):
    code = f"{opcode} {FOUR}, {FOUR}, {{a, a}}, {FOUR}{more_operands};"
    module = ptx.parse(f".target sm_120a\n.entry k() {{\n.reg .b32 a;\n{code}\nret;\n}}")
    with pytest.raises(pb.Unsupported, match=opcode):
        isa.decode(module)
