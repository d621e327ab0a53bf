"""What `from_gptq` and `from_awq` read and refuse, and act-order in each op that takes weights."""

import jax
import numpy as np
import pytest

import pallas_kernels as pk
from random_quantized import (
    CONSUMERS,
    Checkpoint,
    check_consumer,
    emulated,
    gptq_tensors,
    grouped,
    tiered,
)
from support import assert_close, normal, wide

ACT_ORDER = Checkpoint(act_order=True)
ONES = np.ones((1, 8), "float16")
STORED = [
    Checkpoint("gptq", 64, act_order=True),  # Its last group is partial.
    Checkpoint("awq", 32),
    Checkpoint("gptq_v2", 32, bits=8, symmetric=True, act_order=True),
    Checkpoint("gptq", -1),
    Checkpoint("gptq", -1, bits=8, symmetric=True),
    Checkpoint("gptq_v2", 32),
    Checkpoint("gptq", 32, symmetric=True),
    Checkpoint("awq", -1),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("stored", tiered(STORED, quick=[0, 1], slow=[2, 3]))
def test_the_tensors_are_read_exactly_whether_or_not_they_are_traced(stored):
    tensors, matrix = stored.tensors(0, (2, 96, 24))
    for weights in stored.read(*tensors), jax.jit(stored.read)(*tensors):
        np.testing.assert_array_equal(jax.jit(pk.QuantizedWeights.dequantize)(weights), matrix)


def test_the_order_of_the_nibbles_in_a_word():
    word, zeros = 0x76543210, np.zeros((1, 1), "int32")
    gptq = pk.from_gptq(np.full((4, 8), word, "int32"), ONES, zeros, checkpoint_format="gptq_v2")
    assert gptq.dequantize()[:8, 0].tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    awq = pk.from_awq(np.full((32, 1), word, "int32"), ONES, zeros)
    assert awq.dequantize()[0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_a_stored_15_is_a_zero_point_of_0_in_the_first_format():
    with pytest.warns(UserWarning, match="stored as 15, which is read as 0"):
        weights = pk.from_gptq(np.zeros((4, 8), "int32"), ONES, np.int32([[0x7654F210]]))
    assert (-weights.dequantize()[0]).tolist() == [1, 2, 3, 0, 5, 6, 7, 8]


@pytest.mark.parametrize(("written", "read"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_weights_in_the_other_format_bring_a_warning(written, read):
    tensors, _ = Checkpoint(written, symmetric=True).tensors(0, (32, 8))
    with pytest.warns(UserWarning, match=f'with checkpoint_format="{written}"'):
        pk.from_gptq(*tensors, checkpoint_format=read)


def test_symmetric_weights_in_order_need_no_zero_points_and_no_gather():
    weights = pk.from_gptq(*Checkpoint(symmetric=True).tensors(0, (64, 8))[0])
    assert weights.zeros is None and weights.row_order is None


@pytest.mark.parametrize("size", tiered([96, 128], quick=[1], slow=[0]))
def test_g_idx_tells_group_sizes_apart_that_the_shapes_cannot(size):
    tensors, matrix = Checkpoint(group_size=size, act_order=True).tensors(0, (192, 8))
    np.testing.assert_array_equal(pk.from_gptq(*tensors).dequantize(), matrix)
    with pytest.raises(ValueError, match="pass group_size"):
        pk.from_gptq(*tensors[:3])


def test_uneven_groups_are_refused_or_if_traced_are_nan():
    (*tensors, g_idx), _ = ACT_ORDER.tensors(0, (64, 8))
    g_idx[0] = 1 - g_idx[0]
    with pytest.raises(ValueError, match="g_idx must put 32 rows in each group from 0 to 1"):
        pk.from_gptq(*tensors, g_idx)
    assert np.isnan(jax.jit(lambda g: pk.from_gptq(*tensors, g).dequantize())(g_idx)).all()


def test_8_bits_with_zero_points_are_refused_or_if_traced_are_nan():
    tensors, _ = Checkpoint(bits=8).tensors(0, (64, 8))
    with pytest.raises(ValueError, match="8 bits only if they are symmetric"):
        pk.from_gptq(*tensors)
    assert np.isnan(jax.jit(lambda *xs: pk.from_gptq(*xs).dequantize())(*tensors)).all()


@pytest.mark.parametrize(
    ("read", "qweight", "scales", "qzeros", "message"),
    [
        (pk.from_gptq, (256, 32), (2, 256), (2, 32), "AWQ's layout; use from_awq"),
        (pk.from_awq, (32, 256), (2, 256), (2, 32), "GPTQ's layout; use from_gptq"),
        (pk.from_gptq, (16, 256), (2, 256), (2, 16), "have 2 bits"),
        (pk.from_gptq, (24, 256), (2, 256), (2, 24), "have 3 bits"),
        (pk.from_awq, (256, 64), (2, 256), (2, 64), "have 8 bits"),
        (pk.from_awq, (256, 32), (256, 8), (256, 1), "GEMV layout"),
        (pk.from_gptq, (256, 16), (256, 16), (256, 2), "GEMV layout"),
        (pk.from_gptq, (16, 512), (2, 256), (2, 32), "Marlin's layout"),
        (pk.from_awq, (16, 512), (2, 256), None, "Marlin's layout has none"),
        (pk.from_gptq, (32, 256), (16, 256), (16, 32), "groups of 16, but"),
        (pk.from_gptq, (32, 256), (2, 256), (4, 32), "do not fit"),
        (pk.from_awq, (256, 32), (3, 256), (3, 32), "do not divide k=256"),
        (pk.from_awq, (2, 256, 32), (3, 2, 256), (3, 2, 32), "same leading axes"),
    ],
)
def test_other_layouts_are_refused_by_name(read, qweight, scales, qzeros, message):
    qzeros = qzeros and np.zeros(qzeros, "int32")
    with pytest.raises(ValueError, match=message):
        read(np.zeros(qweight, "int32"), np.ones(scales, "float16"), qzeros)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"checkpoint_format": "marlin"}, "not 'marlin'"),
        ({"group_size": 64}, "group_size=64 does not fit 2 rows of scales"),
        ({"g_idx": np.zeros(8, "int32")}, r"g_idx must have shape \(64,\)"),
        ({"g_idx": np.zeros(64)}, "g_idx must be integers"),
        ({"qweight": np.zeros((8, 8), "int64")}, "qweight must be packed in int32 words"),
        ({"scales": np.zeros((2, 1), "int32")}, "the order of the arguments"),
        ({"qweight": np.zeros((2, 64), "int16"), "qzeros": ONES}, "GEMVFast"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    tensors = gptq_tensors(np.ones((64, 8), int), np.ones((2, 8)), np.ones((2, 8), int))
    given = dict(zip(("qweight", "scales", "qzeros"), tensors, strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        pk.from_gptq(**given | change)


@pytest.mark.parametrize("name", tiered(CONSUMERS, quick=[2], slow=range(len(CONSUMERS))))
def test_act_order_is_right_in_each_op_and_its_gradient(name):
    with pk.target("xla"):
        check_consumer(name, ACT_ORDER, 0, 9, 64, 96, "bfloat16", gradients=True, mapped=True)


@pytest.mark.slow
def test_act_order_follows_a_group_offset():
    x, (w, matrices) = normal(0, (12, 64)), ACT_ORDER.draw(0, (2, 64, 8))
    with pk.target("xla"):
        got = pk.ragged_dot(x, w, np.int32([3, 4, 2, 3]), group_offset=np.int32([1]))
    assert_close(got, grouped(x, np.stack([0 * matrices[0], *matrices]), [3, 4, 2]))


@pytest.mark.slow
def test_stacked_layers_keep_their_own_orders_under_scan_and_give_the_scales_a_gradient():
    (qweight, scales, *others), matrices = ACT_ORDER.tensors(0, (2, 64, 8))
    x, g_idx = normal(0, (4, 64)), others[-1]

    def total(scales):
        layers = pk.from_gptq(qweight, scales, *others)
        return jax.lax.map(lambda w: pk.matmul(x, w, out_dtype="float32"), layers).sum()

    with pk.target("xla"):
        got = jax.jit(jax.grad(total))(scales.astype("float32"))
    by_group = np.einsum("mk,lkn,lkg->lgn", wide(x), matrices, np.eye(2)[g_idx])
    assert_close(got, by_group / wide(scales), 0.01)


@pytest.mark.compiles
@pytest.mark.parametrize("name", tiered(CONSUMERS, slow=[1, 3]))
def test_act_order_is_right_as_compiled_for_the_one_row_that_a_prologue_would_take(name):
    with emulated():
        check_consumer(name, ACT_ORDER, 0, 1, 128, 128, "bfloat16")
