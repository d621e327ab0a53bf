"""A program's launches are listed with their sizes, types and bytes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from pallas_bench.codegen import compiler, launches
from pallas_bench.codegen.products import Attention, Matmul
from pallas_kernels.hardware import H100
from support import spec


def listed(fn, *args, **options):
    return launches.listed(compiler.compile_for(H100, fn, *args, **options).hlo)


def only_launch(operands, instruction):
    """Lists a module of one instruction, for the library calls that need a card to be chosen."""
    lines = [f"  %p{i} = {kind} parameter({i})" for i, kind in enumerate(operands)]
    text = "\n".join(["ENTRY %main () -> () {", *lines, f"  ROOT %call = {instruction}", "}"])
    (launch,) = launches.listed(text)
    return launch


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("types", "asked", "precision"),
    [
        (("bfloat16", "int8"), None, "bf16"),
        (("float32", "float32"), None, "tf32"),
        (("float32", "float32"), "highest", "f32"),
        (("float8_e4m3fn", "float8_e4m3fn"), None, "fp8"),
    ],
)
def test_a_matmul_keeps_its_flops_however_xla_splits_it(types, asked, precision):
    def fn(x, w):
        return jnp.dot(x, w.astype(x.dtype).T, precision=asked, preferred_element_type="float32")

    x, w = spec((64, 8192), types[0]), spec((256, 8192), types[1])
    (launch,) = (launch for launch in listed(fn, x, w) if launch.kind == "matmul")
    assert (launch.product.flops, launch.product.precision) == (2 * 64 * 256 * 8192, precision)
    read = sum(read.bytes for read in launch.reads)
    assert read == sum(array.size * array.dtype.itemsize for array in (x, w))


@pytest.mark.compiles
def test_a_convolution_and_its_gradients_are_matmuls():
    numbers = ("NHWC", "HWIO", "NHWC")
    conv = functools.partial(lax.conv_general_dilated, dimension_numbers=numbers)
    fn = jax.grad(lambda x, w: jnp.sin(conv(x, w, (1, 1), "SAME")).sum(), (0, 1))
    found = listed(fn, spec((2, 8, 8, 16)), spec((3, 3, 16, 32)))
    products = {launch.product for launch in found if launch.kind == "convolution"}
    assert products == {Matmul(128, 32, 144), Matmul(128, 16, 288), Matmul(144, 32, 128)}


@pytest.mark.compiles
def test_a_scatter_in_place_moves_only_its_updates():
    table, rows, updates = spec((50_000, 128)), spec((4,), "int32"), spec((4, 128))
    found = listed(lambda x, i, y: x.at[i].set(y), table, rows, updates, donate=1)
    assert 0 < sum(launch.bytes for launch in found) < 10_000


def test_a_call_of_cublas_is_read_from_its_config():
    launch = only_launch(
        ["f32[3,64,32]{2,1,0}", "f32[3,16,64]{2,1,0}"],
        "(f32[3,32,16]{2,1,0}, s8[4096]{0}) custom-call(%p0, %p1), "
        'custom_call_target="__cublas$lt$matmul", backend_config={"dot_dimension_numbers":'
        '{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["2"],'
        '"lhs_batch_dimensions":["0"],"rhs_batch_dimensions":["0"]},"precision_config":'
        '{"operand_precision":["DEFAULT","DEFAULT"],"algorithm":"ALG_DOT_BF16_BF16_F32_X3"}}',
    )
    assert launch.product == Matmul(32, 16, 64, batch=3, precision="bf16", passes=3)
    assert launch.written_bytes == 4 * 3 * 32 * 16


def test_a_call_of_cudnns_attention_is_read_from_its_config():
    launch = only_launch(
        ["bf16[2,512,8,64]{3,2,1,0}", *["bf16[2,1024,8,64]{3,2,1,0}"] * 2],
        "(bf16[2,8,512,64]{3,1,2,0}, u8[0]{0}) custom-call(%p0, %p1, %p2), "
        'custom_call_target="__cudnn$fmhaSoftmax", backend_config={"intermediate_tensor_shape":'
        '{"element_type":"BF16","dimensions":["2","8","512","1024"]},"mask_type":"CAUSAL"}',
    )
    assert launch.product == Attention(16, 512, 1024, 64, causal=True)
