"""How the memory-bound kernel covers a row, and which geometry the search chooses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pallas_kernels as pk
from pallas_kernels.hardware import H100, Arch, scaled
from pallas_kernels.reduction import ops
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.search import REDUCTION

AMPERE = scaled("ampere", 108, Arch(capability=(8, 6)))
FORWARD = [ops.SOFTMAX, ops.norm(True, 1e-6), ops.norm(False, 1e-6)]


def default_geometry(problem):
    return REDUCTION.plan(problem, H100, REDUCTION.tunable(problem).complete(H100, {}))


@settings(max_examples=300)
@given(st.integers(128, 300_000), st.sampled_from(["float32", "bfloat16"]), st.integers(0, 7))
def test_windows_stay_in_their_segment_and_count_each_column_once(width, dtype, shift):
    geometry = default_geometry(Problem(op=ops.SOFTMAX, rows=9, width=width, dtype=dtype))
    if not geometry.windowed:
        return
    assert sum(count * length for _, count, length in geometry.runs) == width
    for _, _, length in geometry.runs:
        windows = geometry.windows(length)
        late = shift % geometry.vector * any(window.shifted for window in windows)
        counts = np.zeros(length, int)
        for window in windows:
            columns = window.start + late * window.shifted + np.arange(window.size)
            assert columns[0] >= 0 and columns[-1] < length
            keep = {"before": columns < late, "from": columns >= late + window.counted_from}
            counts[columns[keep.get(window.counts, ...)]] += 1
        assert (counts == 1).all()


@pytest.mark.parametrize(("rows", "width"), [(1, 2**28), (4, 262_144)])
def test_a_few_long_rows_fill_the_card(rows, width):
    for op in (ops.SOFTMAX, ops.ALONG_ROWS["sum"]):
        geometry = default_geometry(Problem(op=op, rows=rows, width=width, dtype="float32"))
        assert geometry.blocks * geometry.parts >= H100.sms


@pytest.mark.parametrize("op", FORWARD, ids=lambda op: op.name)
@pytest.mark.parametrize("width", [50_257, 114_688, 128_256, 262_144])
def test_long_rows_are_read_once_with_room_for_loads_to_overlap(op, width):
    plan = REDUCTION.plan(Problem(op, 2048, width, "bfloat16"), H100)
    assert not plan.streamed and plan.resident_blocks >= 3
    assert not REDUCTION.plan(Problem(op, 2048, width, "float32"), H100).streamed


# The gradients of the norms.


def geometries(centred, rows, width, dtype="bfloat16", card=H100):
    """Returns the search space of a norm's gradient. The first geometry is the default."""
    problem = Problem(
        op=ops.norm_backward(centred), rows=rows, width=width, dtype=dtype, matrices=2
    )
    tunable = REDUCTION.tunable(problem)
    configs = tunable.search_space(card)
    assert configs[0] == tunable.complete(card, {})
    return [REDUCTION.plan(problem, card, config) for config in configs]


@settings(max_examples=200)
@given(
    st.booleans(),
    (st.integers(5, 200) | st.integers(200, 6000)).map(lambda tiles: 16 * tiles),
    st.integers(1, 16) | st.integers(17, 146),
    st.sampled_from(["bfloat16", "float32"]),
)
@pytest.mark.slow
def test_the_default_moves_the_least_bytes_with_a_block_for_every_eight_rows(
    centred, rows, windows, dtype
):
    width = 128 * (windows if dtype == "bfloat16" else min(windows, 110))
    default = geometries(centred, rows, width, dtype)[0]
    assert default.bytes_moved <= 1.05 * default.problem.bytes
    assert default.blocks >= min(rows // max(8, default.tile_rows) - 7, 112)


@pytest.mark.parametrize("shape", [(1024, 1024), (1024, 768), (2048, 4096), (8192, 768)])
@pytest.mark.parametrize("centred", [False, True])
def test_common_shapes_fill_the_card_and_may_be_tuned_to_no_cluster(centred, shape):
    default, *others = geometries(centred, *shape)
    assert default.bytes_moved <= 1.05 * default.problem.bytes
    assert default.blocks >= 128
    assert any(other.blocks_per_group == 1 and other.blocks >= default.blocks for other in others)


def test_a_few_rows_are_spread_over_one_cluster():
    default = geometries(True, 8, 4096)[0]
    assert (default.blocks, default.groups) == (8, 1)


def test_other_cards_get_no_cluster():
    choices = geometries(True, 1024, 7680, card=AMPERE)
    assert choices[0].resident
    assert {geometry.blocks_per_group for geometry in choices} == {1}


@pytest.mark.parametrize(
    ("card", "fields", "words"),
    [
        (H100, {"cluster": 3}, "must be 1, 2, 4 or 8"),
        (H100, {"cluster": 2, "resident": False}, "only to resident rows"),
        (AMPERE, {"cluster": 2}, "needs a Hopper card, not ampere"),
        (AMPERE, {"resident": True}, "bytes of shared memory"),
    ],
)
def test_impossible_schedules_are_named(card, fields, words):
    tunable = REDUCTION.tunable(geometries(True, 1024, 16384)[0].problem)
    with pytest.raises(pk.ConfigError, match=words):
        tunable.complete(card, fields)
