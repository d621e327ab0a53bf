"""`pk.matmul` as its users call it, in the interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from support import (
    assert_close,
    compile_clean,
    interpret,
    interprets_register_operands,
    normal,
    spec,
    wide,
)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((3, 7), (7,)),
        ((7,), (2, 7, 3)),
        ((2, 3, 9, 16), (16, 8)),
        ((9, 16), (2, 16, 8)),
        ((2, 1, 4, 16), (1, 2, 16, 8)),
        ((0, 4), (4, 3)),
        ((3, 0), (0, 2)),
        ((0, 3, 4), (4, 2)),
        ((3, 4), (4, 0)),
    ],
)
def test_shapes_behave_as_in_jnp_matmul(a_shape, b_shape):
    a, b = normal(0, a_shape, "float32"), normal(1, b_shape, "float32")
    assert_close(interpret(pk.matmul, a, b), np.asarray(wide(a) @ wide(b)))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((3, 4), (5, 6)), ((), (4, 4)), ((2, 3, 4), (3, 4, 5)), ((3,), (4,))]
)
def test_mismatched_shapes_raise_what_jnp_matmul_raises(a_shape, b_shape):
    a, b = jnp.ones(a_shape), jnp.ones(b_shape)
    with pytest.raises((TypeError, ValueError)) as theirs:
        jnp.matmul(a, b)
    with pytest.raises(theirs.type) as ours:
        pk.matmul(a, b)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(
    ("dtypes", "keywords", "error", "words"),
    [
        (("bfloat16", "float32"), {}, TypeError, "bfloat16 by float32"),
        (("float32", "int8"), {}, TypeError, "float32 by int8"),
        (("int32", "int32"), {}, TypeError, "int32 by int32"),
        (("float16",) * 2, {"out_dtype": "int8"}, TypeError, "out_dtype"),
        (("float16",) * 2, {"activation": "tanh"}, ValueError, "'tanh'"),
        (("float16",) * 2, {"bias": np.ones(3)}, ValueError, r"shape \(8,\)"),
        (("float16",) * 2, {"config": {"stages": 1}}, TypeError, "MatmulConfig"),
    ],
)
def test_bad_arguments_are_named(dtypes, keywords, error, words):
    with pytest.raises(error, match=words):
        pk.matmul(*(jnp.ones((8, 8), dtype) for dtype in dtypes), **keywords)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"stages": 5, "tile_m": 128, "tile_n": 256}, r"278,\d+ bytes of shared memory.*232,432"),
        ({"tile_m": 100}, "tile_m=100 must be a multiple of"),
        ({"tile_n": 512}, "tile_n=512 is over the limit of 256"),
        ({"split_k": 7, "tile_k": 64}, "split_k=7 leaves a part empty"),
        ({"split_k": 2, "cluster_k": True, "multicast": "a"}, "needs multicast='none', not 'a'"),
        ({"split_k": 16, "cluster_k": True, "tile_k": 32}, "split_k of at most 8, not 16"),
        ({"tile_m": 512, "tile_n": 256}, "512 accumulator registers"),
        ({"stages": 0}, "stages must be a positive integer, not 0"),
        ({"multicast": "both"}, "multicast must be"),
    ],
)
def test_a_config_that_cannot_work_is_refused_before_the_kernel_is_traced(
    fields, words, monkeypatch
):
    monkeypatch.setattr("pallas_kernels.op.Op.run", None)
    with pytest.raises(pk.ConfigError, match=words):
        pk.matmul(
            jnp.ones((512, 512), "f2"), jnp.ones((512, 512), "f2"), config=pk.MatmulConfig(**fields)
        )


def test_an_empty_k_still_gets_bias_and_activation():
    bias = jnp.array([-1.0, 2.0])
    out = pk.matmul(jnp.ones((3, 0)), jnp.ones((0, 2)), bias=bias, activation=jax.nn.relu)
    np.testing.assert_array_equal(out, [[0, 2]] * 3)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (1, 0, 0), (None, None, 0)])
def test_vmap(in_axes):
    shapes = [(8, 16), (16, 24), (24,)]
    args = [
        normal(seed, shape if axis is None else (*shape[:axis], 3, *shape[axis:]), "float32")
        for seed, (shape, axis) in enumerate(zip(shapes, in_axes, strict=True))
    ]
    got = interpret(jax.vmap(lambda a, b, bias: pk.matmul(a, b, bias=bias), in_axes), *args)
    assert_close(got, wide(jax.vmap(lambda a, b, bias: a @ b + bias, in_axes)(*args)))


def loss(multiply, weight):
    return lambda *args: (multiply(*args).astype("float32") * weight).sum()


@pytest.mark.parametrize(
    ("dtype", "a_shape", "b_shape", "transpose_b", "activation"),
    [
        ("float32", (24, 40), (40, 16), False, "gelu"),
        ("bfloat16", (2, 16, 64), (32, 64), True, "silu"),
        ("float16", (16, 32), (2, 32, 16), False, "relu"),
        ("bfloat16", (2, 9, 17), (2, 17, 5), False, None),
    ],
)
@pytest.mark.compiles
@pytest.mark.slow
def test_gradients(dtype, a_shape, b_shape, transpose_b, activation):
    n = b_shape[-2 if transpose_b else -1]
    args = normal(0, a_shape, dtype) / 4, normal(1, b_shape, dtype), normal(2, (n,), dtype)

    def ours(a, b, bias):
        return pk.matmul(a, b, transpose_b, bias=bias, activation=activation)

    def plain(a, b, bias):
        out = a @ (b.mT if transpose_b else b) + bias
        return getattr(jax.nn, activation)(out) if activation else out

    weight = normal(3, jax.eval_shape(plain, *args).shape, "float32")
    gradient = jax.value_and_grad(loss(ours, weight), (0, 1, 2))
    want = jax.grad(loss(plain, weight), (0, 1, 2))(*(x.astype("float32") for x in args))
    for got, expected in zip(interpret(gradient, *args)[1], want, strict=True):
        assert got.dtype == dtype
        assert_close(got, wide(expected), max(2 * float(jnp.finfo(dtype).eps), 1e-5))
    program = compile_clean(gradient, *args)
    assert program.hlo.count('custom_call_target="mosaic_gpu') == 3
    assert " dot(" not in program.hlo


@pytest.mark.slow
def test_second_derivatives_and_per_example_gradients():
    a, b = normal(0, (2, 8, 8), "float32"), normal(1, (8, 8), "float32")

    def curvature(multiply):
        first = jax.grad(lambda b, a: (multiply(a, b) ** 2).sum())
        return jax.grad(lambda b, a: (jax.vmap(first, (None, 0))(b, a) ** 2).sum())

    assert_close(interpret(curvature(pk.matmul), b, a), wide(curvature(jnp.matmul)(b, a)))


@interprets_register_operands
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_gradients_through_int8_weights(packed):
    a, values, scales = normal(0, (8, 40)), normal(1, (40, 24), "int8"), normal(2, (24,), "f4")
    weight = normal(3, (8, 24), "float32")

    def ours(a, scales):
        return pk.matmul(a, pk.quantize(values, scales) if packed else values, out_dtype="float32")

    def plain(a, scales):
        return a @ values.astype("float32") * (scales if packed else 1)

    got = interpret(jax.grad(loss(ours, weight), (0, 1)), a, scales)
    want = jax.grad(loss(plain, weight), (0, 1))(a.astype("float32"), scales)
    for one, expected in zip(got, want, strict=True):
        assert_close(one, wide(expected), 2**-6)


@interprets_register_operands
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("pack", [lambda w: w, pk.quantize])
def test_every_int8_value_converts_exactly_in_both_bytes_of_a_word(dtype, pack):
    values = jnp.asarray((np.arange(64)[:, None] * 37 + np.arange(512) // 2) % 256 - 128, "int8")
    out = interpret(pk.matmul, jnp.eye(64, dtype=dtype), pack(values))
    np.testing.assert_array_equal(wide(out), wide(values))


@settings(max_examples=15)
@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([(), (2,)]))
@pytest.mark.slow
def test_quantize_rounds_to_the_nearest_step(k, n, batch):
    w = normal(k + n, (*batch, k, n), "float32").at[..., 0].set(0)
    packed = pk.quantize(w)
    assert packed.shape == w.shape
    np.testing.assert_allclose(packed.scales, np.abs(w).max(axis=-2) / 127, rtol=1e-6)
    assert (np.abs(packed.dequantize() - w) <= 0.5001 * packed.scales[..., None, :]).all()


def test_quantize_keeps_a_bad_column_to_itself():
    w = jnp.ones((4, 3)).at[1, 1].set(jnp.inf)
    assert np.isnan(pk.quantize(w).dequantize()).all(axis=0).tolist() == [False, True, False]


@interprets_register_operands
def test_stacked_packed_weights_can_be_scanned():
    x, layers = normal(0, (8, 64)), pk.quantize(normal(1, (2, 64, 64), "float32") / 8)

    def run(multiply):
        return lambda x, ws: jax.lax.scan(lambda x, w: (multiply(x, w), None), x, ws)[0]

    want = run(lambda x, w: (x @ w.dequantize()).astype(x.dtype))(x, layers)
    assert_close(interpret(run(pk.matmul), x, layers), wide(want))


def test_the_target_is_part_of_the_jit_cache_key():
    multiply, x = jax.jit(pk.matmul), spec((4096, 4096))

    def grid(name):
        with pk.target(name):
            return str(multiply.trace(x, x).jaxpr)

    assert len({grid("h100"), grid("h100-pcie"), grid("interpreter")}) == 3
    with pytest.raises(ValueError, match="unknown target 'h1000'"):
        grid("h1000")
    assert "kernel_name=pallas_matmul" not in grid("xla")


@pytest.mark.compiles
def test_equal_calls_share_one_kernel():
    def project(x, weights):
        return [pk.matmul(x, w) for w in weights]

    square = spec((256, 256))
    assert len(compile_clean(project, square, [square] * 5).kernels) == 1
