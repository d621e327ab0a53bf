"""The models of XLA's launches agree with published times, and keep to what a card can do."""

import numpy as np
import pytest

from pallas_bench.codegen.hlo import Array
from pallas_bench.codegen.launches import Launch, Read
from pallas_bench.codegen.products import Matmul
from pallas_bench.predict import program, traffic, xla
from pallas_bench.predict.library import Traffic
from pallas_kernels.attention.problem import Problem
from pallas_kernels.hardware import CARDS, H100, scaled


def matmul(m, n, k, card=H100, weight_bits=16, **fields):
    operands = Array("bf16", 16, (m, k)), Array("", weight_bits, (k, n))
    reads = tuple(Read(array.bytes, None) for array in operands)
    launch = Launch("dot", "matmul", operands, (), reads, 2 * m * n, Matmul(m, n, k, **fields))
    return xla.estimate(launch, Traffic(launch.bytes), card)


def spread(estimate):
    return estimate.high / estimate.low


# From aiconfigurator-core 0.12.0, as TensorRT-LLM ran cuBLAS.
@pytest.mark.parametrize(
    ("card", "shape", "published_us", "limit"),
    [
        ("h100", (4096, 4096, 4096), 174.3, "tensor cores"),
        ("h100", (16, 8192, 8192), 49.8, "HBM"),
        ("h100", (256, 256, 256), 3.2, "launch"),
        ("a100", (8192, 8192, 8192), 4188.5, "tensor cores"),
        ("b200", (16, 16384, 16384), 93.3, "HBM"),
    ],
)
def test_published_cublas_times_are_in_range(card, shape, published_us, limit):
    estimate = matmul(*shape, CARDS[card])
    assert estimate.low < published_us * 1e-6 < estimate.high and spread(estimate) < 1.5
    assert (estimate.limit, estimate.checked) == (limit, True)


def test_a_published_cudnn_time_is_in_range():
    problem = Problem(4, 4096, 4096, 16, 16, 128, causal=True)  # tokamax has 462 µs for it.
    prediction = program.predict_cudnn_attention(problem, H100)
    assert prediction["low_ms"] < 0.462 < prediction["high_ms"] < 0.6 and prediction["checked"]
    windowed = Problem(4, 4096, 4096, 16, 16, 128, window=(127, 0))
    assert program.predict_cudnn_attention(windowed, H100) is None


@pytest.mark.parametrize("card", [*CARDS.values(), scaled("unlisted", 40)], ids=lambda x: x.name)
def test_no_matmul_is_predicted_to_beat_the_datasheet(card):
    for m, n, k in (2 ** np.random.default_rng(0).uniform(0, 15, (30, 3))).astype(int).tolist():
        estimate = matmul(m, n, k, card)
        assert estimate.low <= estimate.seconds <= estimate.high
        assert 2 * m * n * k / estimate.seconds < card.datasheet_tflops * 1e12
        assert 2 * (m * k + k * n + m * n) / estimate.seconds < card.datasheet_gbps * 1e9


@pytest.mark.parametrize(
    "change", [{"card": CARDS["h100-pcie"]}, {"precision": "tf32"}, {"weight_bits": 8}]
)
def test_what_has_no_published_times_says_so_and_has_a_wider_range(change):
    known, unknown = matmul(4096, 8192, 8192), matmul(4096, 8192, 8192, **change)
    assert not unknown.checked and spread(unknown) > 1.3 * spread(known)


def test_l2_serves_what_was_touched_a_short_while_ago():
    def of(size, warm):
        first = Launch("first", "fusion", (), (), (Read(size, None),), size)
        second = Launch("second", "fusion", (), (), (Read(size, size),), size)
        return traffic.of([first, second], H100, warm)

    small, large = 2**20, 2**27
    assert of(small, warm=False) == [(2 * small, 0), (small, small)]
    assert of(small, warm=True) == [(0, 2 * small)] * 2
    assert of(large, warm=True) == [(2 * large, 0)] * 2
