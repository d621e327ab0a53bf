"""float32 operands are rounded to tf32, and a request for more precision is refused."""

import functools
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels as pk
from pallas_bench.codegen import assembler
from pallas_kernels._jax import mosaic
from random_quantized import emulated, tiered
from support import spec

SIZES = np.array([9, 0, 23])
# Each op, the same in XLA, and its operands' shapes.
OPS = {
    "matmul": (pk.matmul, jnp.matmul, (32, 64), (64, 32)),
    "ragged_dot": (
        functools.partial(pk.ragged_dot, group_sizes=SIZES),
        functools.partial(lax.ragged_dot, group_sizes=SIZES),
        (32, 64),
        (3, 64, 32),
    ),
    "conv2d": (pk.conv2d, pk.conv2d, (2, 4, 4, 32), (3, 3, 32, 32)),
}
RETYPE = """
.version 8.8
.target {arch}
.address_size 64
.visible .entry retype(.param .u64 descriptor) {{
  .reg .b64 address;
  ld.param.u64 address, [descriptor];
  tensormap.replace.tile.elemtype.global.b1024.b32 [address], {type_code};
  ret;
}}
"""


def between_tf32_values(seed, shape):
    """Positive floats that lie just above or just below small integers, and those integers.

    Rounding gives back the integers, whose products sum exactly. Truncating does not.
    """
    rng = np.random.default_rng(seed)
    whole = rng.integers(1, 8, shape).astype("float32")
    return jnp.asarray(whole * (1 + rng.choice([-1, 1], shape) * 2.0**-13), "float32"), whole


def with_gradients(op, a, b, grad):
    out, pull_back = jax.vjp(op, a, b)
    return out, *pull_back(grad)


@pytest.mark.compiles
@pytest.mark.parametrize("card", tiered(["h100", "a100", "b200", "rtx5090"], [0, 1], [2, 3]))
def test_operands_are_rounded_but_the_residual_is_not(card):
    (a, whole_a), (b, whole_b) = (between_tf32_values(seed, (32, 64)) for seed in (0, 1))
    product = whole_a @ whole_b.T
    residual = np.float32(0.25) - product  # Rounded to tf32, this would lose its fraction.
    with emulated(card):
        got = pk.matmul(a, b, transpose_b=True, residual=residual)
    np.testing.assert_array_equal(got, np.full((32, 32), 0.25))


@pytest.mark.compiles
@pytest.mark.slow
def test_a_row_that_the_kernel_makes_is_rounded():
    (x, whole_x), (w, whole_w) = (
        between_tf32_values(0, (1, 1, 512)),
        between_tf32_values(1, (512, 64)),
    )
    gates = jnp.full_like(x, 64)  # silu leaves these as they are.
    with emulated():
        got = pk.swiglu_matmul(jnp.dstack([gates, x]), w)
    np.testing.assert_array_equal(got, 64 * whole_x @ whole_w)


CASES = [(op, card) for card in ("h100", "a100", "b200") for op in OPS]


@pytest.mark.compiles
@pytest.mark.parametrize("case", tiered(CASES, slow=[1, 2]))
def test_every_pass_of_every_op_rounds(case):
    (ours, by_xla, *shapes), card = OPS[case[0]], case[1]
    shapes.append(jax.eval_shape(ours, *(spec(shape, "float32") for shape in shapes)).shape)
    given, whole = zip(*(between_tf32_values(*x) for x in enumerate(shapes)), strict=True)
    with pk.target("xla"):
        wanted = with_gradients(by_xla, *whole)
    with emulated(card):
        for got, want in zip(with_gradients(ours, *given), wanted, strict=True):
            np.testing.assert_array_equal(got, want)


@pytest.mark.compiles
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_103a"])
def test_the_descriptors_tf32_bit_is_the_one_that_ptxas_sets(arch, tmp_path):
    """The descriptor is opaque, but PTX can change its type: 7 is f32, and 11 is tf32."""
    if not (nvdisasm := assembler.tool("nvdisasm")):
        pytest.skip("needs nvdisasm")

    def word_after(type_code, before):
        """Runs the few instructions that ptxas emits, on a descriptor's word of this value."""
        source, cubin = tmp_path / "retype.ptx", tmp_path / "retype.cubin"
        source.write_text(RETYPE.format(arch=arch, type_code=type_code))
        subprocess.run([assembler.tool("ptxas"), f"-arch={arch}", source, "-o", cubin], check=True)
        sass = subprocess.check_output([nvdisasm, "-c", cubin], text=True)
        accesses = re.findall(r"(LDG|STG)\.E .*\.64\+(0x\w+)\]", sass)
        assert accesses == [("LDG", hex(mosaic.TYPE_WORD)), ("STG", hex(mosaic.TYPE_WORD))]
        moves = re.findall(r"IMAD\.MOV\.U32 (R\d+), RZ, RZ, (0x\w+)", sass)
        masks = {register: int(value, 16) for register, value in moves}
        for register, low in re.findall(r"HFMA2\S* (R\d+), -RZ, RZ, 0, (\S+)", sass):
            masks[register] = int(np.float16(low).view(np.uint16))
        # With the table 0xd8, LOP3 takes its second operand's bits where the third has ones.
        for bits, register in re.findall(r"LOP3\.LUT R\d+, R\d+, (0x\w+), (R\d+), 0xd8", sass):
            before = before & ~masks[register] | int(bits, 16) & masks[register]
        return before

    f32 = word_after(7, 0)
    assert f32 and word_after(11, f32) == f32 | mosaic.TF32_BIT != f32


@pytest.mark.parametrize("op", OPS)
def test_a_default_precision_above_tf32_is_refused_or_left_to_xla(op):
    ours, _, *shapes = OPS[op]
    floats, halves = ([spec(x, dtype) for x in shapes] for dtype in ("float32", "bfloat16"))

    def loss(a, b):
        return ours(a, b).sum()

    with jax.default_matmul_precision("highest"):
        for fn in (loss, jax.grad(loss)):
            with pk.target("h100"), pytest.raises(ValueError, match=f"{op} multiplies float32"):
                jax.eval_shape(fn, *floats)
        with pk.target("a100"):
            jax.eval_shape(loss, *halves)
        with pk.target("xla"):
            traced = str(jax.make_jaxpr(jax.value_and_grad(loss, (0, 1)))(*floats))
    assert traced.count("precision=(Precision.HIGHEST, Precision.HIGHEST)") == 3
