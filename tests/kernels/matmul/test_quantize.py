"""What `quantize` keeps and rounds, and how it and `matmul` refuse bad scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from random_quantized import E4M3, EightBits, Weights, exact_scales, spread
from support import assert_close, interpret, interprets_register_operands, normal, wide

FLOATS, NIBBLES = np.ones((128, 8), "float32"), np.ones((128, 8), "uint8")


@pytest.mark.parametrize(
    "weights", [Weights("int4", 32, True, "float16"), Weights("int4"), Weights(E4M3, 32)], ids=str
)
def test_quantised_values_are_kept_exactly(weights):
    packed, values = weights.draw(0, (2, 96, 70))
    assert packed.shape == values.shape and packed.group_size == weights.group_size
    np.testing.assert_array_equal(jax.jit(lambda w: w.dequantize())(packed), values)


def test_the_group_size_follows_from_a_checkpoints_scales():
    values, scales = np.full((256, 8), 15, "uint8"), exact_scales(0, (4, 8))
    packed = pk.quantize(values, scales, dtype="int4", zeros=8)
    assert packed.group_size == 64
    np.testing.assert_array_equal(packed.dequantize(), 7 * spread(wide(scales), (256, 8), 64))


@pytest.mark.parametrize("size", [96, 128])
def test_scales_that_fit_two_group_sizes_need_to_be_told_which(size):
    values, scales = normal(0, (192, 8), "int8"), exact_scales(1, (2, 8))
    with pytest.raises(ValueError, match="groups of 96, or of 128 with a partial last group"):
        pk.quantize(values, scales)
    want = wide(values) * spread(wide(scales), (192, 8), size)
    np.testing.assert_array_equal(pk.quantize(values, scales, group_size=size).dequantize(), want)


def test_a_vector_of_scales_is_not_taken_for_the_batchs_when_it_fits_the_columns():
    with pytest.raises(ValueError, match="one for each matrix or one for each column"):
        pk.quantize(np.ones((8, 64, 8), "int8"), np.ones(8))


@pytest.mark.parametrize(
    ("batch", "shape"), [((), (1,)), ((), (1, 1)), ((2, 3), (1,)), ((3,), (3, 1))]
)
def test_a_scale_for_a_whole_tensor_may_have_axes_of_one(batch, shape):
    values, scales = normal(0, (*batch, 256, 8), "int8"), exact_scales(1, shape)
    want = wide(values) * wide(scales).reshape(-1, 1, 1).squeeze(() if batch else 0)
    np.testing.assert_array_equal(pk.quantize(values, scales).dequantize(), want)


@pytest.mark.parametrize("transpose_b", [False, True])
def test_so_may_the_scales_of_two_8_bit_operands(transpose_b):
    a, b = normal(0, (2, 4, 256), "int8"), normal(1, (256, 8), "int8")
    scales = np.float32([0.5]), np.float32([0.125])
    with pk.target("xla"):
        got = pk.matmul(a, b.T if transpose_b else b, transpose_b, "float32", scales=scales)
    assert_close(got, wide(a) @ wide(b) / 16)


@pytest.mark.parametrize("n", [8, 16])
def test_a_row_of_scales_for_a_transposed_b_is_refused_whether_or_not_it_fits_k(n):
    a, b, scales = normal(0, (4, 1024), "int8"), normal(1, (n, 1024), "int8"), exact_scales(2, n)
    with pytest.raises(ValueError, match=rf"give columns as \({n},\), .* to \({n}, 8\)"):
        pk.matmul(a, b, True, scales=(1.0, scales[None]))
    with pk.target("xla"):
        got = pk.matmul(a, b, True, "float32", scales=(1.0, scales))
    assert_close(got, wide(a) @ wide(b).T * wide(scales))


def test_scales_with_some_of_the_batch_axes_are_not_taken_for_blocks():
    a, b = np.ones((3, 2, 2, 256), "int8"), np.ones((256, 8), "int8")
    with pytest.raises(ValueError, match=r"\(3, 2, 2\) for each row.* not \(2, 2\)"):
        pk.matmul(a, b, scales=(np.ones((2, 2)), 1.0))


@pytest.mark.parametrize(
    ("value", "zero"), [(8, None), (-9, None), (16, 8), (-1, 8), (1, 17), (1, -17)]
)
def test_int4_that_is_out_of_range_is_refused_or_under_jit_is_nan(value, zero):
    def quantize(values, zeros):
        return pk.quantize(values, dtype="int4", zeros=zeros).dequantize()

    values = np.full((32, 8), 7 if zero is None else 15, "int8")
    assert np.isfinite(jax.jit(quantize)(values, zero and 8)).all()
    values[3, 5] = value
    with pytest.raises(ValueError, match="must be"):
        quantize(values, zero)
    assert np.isnan(jax.jit(quantize)(values, zero)).all()


def test_traced_zero_points_must_have_an_integer_type():
    with pytest.raises(TypeError, match="traced ones cannot be float32"):
        jax.jit(lambda zeros: pk.quantize(NIBBLES, dtype="int4", zeros=zeros))(7.5)
    with pytest.raises(ValueError, match="zeros must be whole numbers"):
        jax.jit(lambda values: pk.quantize(values, dtype="int4", zeros=7.5))(NIBBLES)


def test_small_float16_weights_get_scales_that_span_them():
    w = (normal(0, (128, 8), "float32") * 1e-6).astype("float16")
    np.testing.assert_array_equal(pk.quantize(w, group_size=32).dequantize(), w)


def test_fp8_weights_take_blocks_of_128_by_128():
    values, scales = normal(0, (256, 200), E4M3), exact_scales(1, (2, 2))
    want = wide(values) * spread(wide(scales), (256, 200), 128)
    np.testing.assert_array_equal(pk.quantize(values, scales).dequantize(), want)


@pytest.mark.parametrize(("size", "zeros"), [(32, True), (128, None)])
def test_int4_rounds_to_within_half_a_step(size, zeros):
    w = normal(0, (256, 40), "float32") + 3 * bool(zeros)
    packed = pk.quantize(w, dtype="int4", group_size=size, zeros=zeros)
    steps, groups = wide(packed.scales), wide(w).reshape(-1, size, 40)
    assert (abs(packed.dequantize() - w) <= 0.501 * spread(steps, w.shape, size)).all()
    span = groups.max(1) - groups.min(1).clip(max=0) if zeros else 2 * abs(groups).max(1)
    np.testing.assert_allclose(steps, span / 15, rtol=0.01)


def test_a_group_of_zeros_stays_zero_and_one_with_a_nan_is_nan():
    w = jnp.zeros((64, 2)).at[40, 1].set(jnp.nan)
    want = jnp.zeros((64, 2)).at[32:, 1].set(jnp.nan)
    for dtype in ("int4", E4M3):
        np.testing.assert_array_equal(pk.quantize(w, dtype=dtype, group_size=32).dequantize(), want)


@pytest.mark.parametrize(
    ("w", "options", "message"),
    [
        (FLOATS[:96], {}, "group_size=128 does not divide k=96"),
        (FLOATS, {"group_size": 48}, "group_size must be 32, 64 or 128, not 48"),
        (FLOATS, {"dtype": "int2"}, "dtype must be one of int8, float8_e4m3fn, int4, not int2"),
        (FLOATS, {"dtype": "int8", "zeros": True}, 'zeros go with dtype="int4"'),
        (FLOATS, {"scales": FLOATS[0]}, "scales go with weights that are int4 already"),
        (NIBBLES, {"scales": FLOATS[0]}, "unsigned int4 values need zeros"),
        (NIBBLES * 16, {"zeros": 8}, "must be unpacked.* these span 16 to 16"),
        (NIBBLES, {"zeros": 0.5}, "zeros must be whole numbers"),
        (NIBBLES, {"scales": FLOATS[:2], "zeros": NIBBLES[:4]}, "zeros must have the scales' sh"),
        (NIBBLES, {"scales": FLOATS[:3], "zeros": 8}, r"scales must have shape \(8,\).*\(3, 8\)"),
        (NIBBLES, {"scales": FLOATS[:2], "zeros": 8, "group_size": 32}, r"shape \(4, 8\), one"),
    ],
)
def test_bad_weights_are_refused(w, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.quantize(w, **{"dtype": "int4"} | options)


@pytest.mark.parametrize(
    ("types", "scales", "message"),
    [
        (
            (E4M3, E4M3),
            (np.ones(5), 1.0),
            r"scales of a must have shape \(\).*\(4, 2\).*not \(5,\)",
        ),
        ((E4M3, E4M3), (1.0, np.ones((3, 8))), r"scales of b must have shape .*\(2, 8\).*\(2, 1\)"),
        ((E4M3, E4M3), 1.0, "scales must be a pair"),
        ((E4M3, E4M3), (np.ones(4, "int32"), 1.0), "scales of a must be floats"),
        ((E4M3, "int8"), None, "cannot multiply float8_e4m3fn by int8"),
        (("bfloat16", E4M3), None, "cannot multiply bfloat16 by float8_e4m3fn"),
        (("bfloat16", "bfloat16"), (1.0, 1.0), "scales are for two 8-bit operands"),
    ],
)
def test_bad_scales_and_types_are_refused(types, scales, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pk.matmul(np.ones((4, 256), types[0]), np.ones((256, 8), types[1]), scales=scales)


@pytest.mark.slow
@interprets_register_operands
def test_the_interpreter_runs_these_formats_too():
    x = normal(0, (5, 128))
    for weights in (Weights("int4", 32, True, "bfloat16"), Weights(E4M3)):
        w, values = weights.draw(1, (128, 72))
        assert_close(interpret(pk.matmul, x, w), wide(x) @ values)
    operands, scales, want = EightBits(E4M3, E4M3, "1x128", "128x128").draw(0, 5, 136, 256)
    got = interpret(lambda *xs: pk.matmul(*xs, transpose_b=True, scales=scales), *operands)
    assert_close(got, want)
