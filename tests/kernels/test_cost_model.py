"""The one cost model: how it adds up work, and what it predicts for each op."""

import dataclasses
import random

import pytest

from pallas_kernels import hardware, search
from pallas_kernels.attention.problem import Problem as Attention
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.hardware import CARDS, H100
from pallas_kernels.matmul.problem import Problem as Matmul
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.reduction.geometry import Problem as Rows
from pallas_kernels.reduction.ops import SOFTMAX
from pallas_kernels.reduction.search import REDUCTION
from pallas_kernels.search import Costs, Work

# Amounts that are each large enough to matter beside the others.
AMOUNTS = {
    "idle_cycles": 2e4,
    "softmax_cycles": 6e4,
    "loads": 15,
    "idle_loads": 15,
    "load_bytes": 1e5,
    "sm_bytes": 1e6,
    "l2_bytes": 1e8,
    "hbm_bytes": 3e7,
}


def predict(card, *launches):
    return search.predict(Costs(launches=launches, slot_use=1), card)


def default_prediction(op, problem, card):
    tunable = op.tunable(problem)
    return tunable.predict(card, tunable.complete(card, {}))


def test_more_work_never_takes_less_time_and_launches_add_up():
    rng = random.Random(0)
    for card in [*CARDS.values(), hardware.INTERPRETER, hardware.XLA] * 10:
        amounts = {name: rng.choice([0, rng.uniform(0, x)]) for name, x in AMOUNTS.items()}
        work = Work(cycles={"tensor cores": rng.uniform(0, 4e4)}, **amounts)
        seconds = predict(card, work).seconds
        assert predict(card, work, work).seconds == pytest.approx(2 * seconds)
        for name, amount in AMOUNTS.items():
            more = dataclasses.replace(work, **{name: amounts[name] + rng.uniform(0, amount)})
            assert predict(card, more).seconds >= seconds, name


@pytest.mark.parametrize(
    ("work", "limit"),
    [
        (Work(), "launches"),
        (Work(cycles={"tensor cores": 1e5, "instructions": 9e4}, hbm_bytes=1e6), "tensor cores"),
        (Work(cycles={"tensor cores": 1e3}, loads=100), "load latency"),
        (Work(l2_bytes=1e9, hbm_bytes=1e8), "L2"),
        (Work(l2_bytes=1e9, hbm_bytes=1e9), "HBM"),
    ],
)
def test_the_limit_is_the_busiest_resource(work, limit):
    assert predict(H100, work).limit == limit


# cuBLAS's and cuDNN's published times, from aiconfigurator-core and tokamax.
@pytest.mark.parametrize(
    ("op", "problem", "published_us"),
    [
        (MATMUL, Matmul(4096, 4096, 4096, "bfloat16", "bfloat16"), 174),
        (MATMUL, Matmul(8192, 8192, 8192, "bfloat16", "bfloat16"), 1400),
        (ATTENTION, Attention(4, 4096, 4096, 16, 16, 128, causal=True), 462),
    ],
)
def test_an_h100s_predictions_are_near_the_best_published_times(op, problem, published_us):
    assert 0.9 < default_prediction(op, problem, H100).seconds * 1e6 / published_us < 1.15


@pytest.mark.parametrize("card", [CARDS["h100"], CARDS["a100"]], ids=lambda card: card.name)
def test_attention_is_charged_for_the_keys_that_it_sees_and_for_its_gradients(card):
    def seconds(**options):
        problem = Attention(4, 4096, 4096, 16, 16, 128, **options)
        return default_prediction(ATTENTION, problem, card).seconds

    assert 0.5 < seconds(causal=True) / seconds() < 0.6
    assert seconds(causal=True, window=(512, 0)) < 0.5 * seconds(causal=True)
    assert 3 < seconds(gradients=True) / seconds() < 5.5  # 7 or 9 matmuls in place of 2.
    decoding = default_prediction(ATTENTION, Attention(32, 1, 8192, 32, 8, 128, cached=True), card)
    assert decoding.limit == "HBM"


def test_a_memory_bound_kernel_is_charged_for_its_bytes():
    problem = Rows(SOFTMAX, 32768, 4096, "bfloat16")
    prediction = default_prediction(REDUCTION, problem, H100)
    assert prediction.limit == "HBM"
    assert 0.8 < problem.bytes / prediction.seconds / (H100.sustained_gbps * 1e9) < 1
