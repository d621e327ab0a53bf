"""What may be said from two predictions, and from a prediction and a measurement."""

import random

import pytest

from pallas_bench.results import Row, outlook


def predicted(ms, spread=0.1, **more):
    return {"time_ms": ms, "low_ms": ms / (1 + spread), "high_ms": ms * (1 + spread), **more}


def test_a_call_is_made_exactly_when_the_ranges_are_apart():
    rng, seen = random.Random(0), set()
    for _ in range(500):
        one, other = (predicted(rng.uniform(1, 2), rng.uniform(0, 0.3)) for _ in range(2))
        calls = outlook.call(one, other), outlook.call(other, one)
        if one["high_ms"] < other["low_ms"]:
            assert calls == ("predicted faster", "predicted slower")
        elif other["high_ms"] < one["low_ms"]:
            assert calls == ("predicted slower", "predicted faster")
        else:
            assert calls == ("too close to call",) * 2
        seen.add(calls[0])
    assert len(seen) == 3


@pytest.mark.parametrize(
    "other", [None, {"time_ms": 9.0, "limit": "L2"}, predicted(9.0, refused="atom.cas")]
)
def test_the_roofline_alone_or_a_time_without_a_range_gets_no_call(other):
    assert outlook.call(predicted(1.0), other) is None
    assert outlook.call(other, predicted(1.0)) is None
    assert outlook.tflops(Row(suite="s", case="c", impl="i", flops=1, prediction=other)) is None


def test_the_longest_time_gives_the_lowest_rate():
    row = Row(suite="s", case="c", impl="i", flops=8 * 10**9, bytes=4 * 10**6)
    row.prediction = predicted(2.0, spread=1)
    assert outlook.tflops(row) == (4, 2, 8)
    assert outlook.gbps(row) == (2, 1, 4)
    assert outlook.speedup(row.prediction, predicted(6.0, spread=0.5)) == (3, 1, 9)


def test_a_prediction_is_compared_only_with_a_time_from_its_own_card():
    row = Row(suite="s", case="c", impl="xla", time_ms=2.0, platform="gpu")
    row.prediction = predicted(3.0, card="h100")
    assert outlook.miss(row, "h100") == (0.5, False)
    assert outlook.miss(row, "a100") is None and outlook.miss(row, None) is None
    row.time_ms = 3.2
    assert outlook.miss(row, "h100").in_range
    row.platform = "cpu"
    assert outlook.miss(row, "h100") is None
