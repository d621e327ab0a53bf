"""Formulas for the times of XLA's own launches: library matmuls, attention and fusions.

`benchmarks/published/library_fit.py` fits their constants to published times. Each formula returns
the time that every resource would take alone, and the whole time. Sizes may be NumPy arrays.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from pallas_bench.codegen.products import Attention, Matmul
from pallas_kernels.hardware import Card

type Number = Any  # A float, or an array of them.

# A library has kernels for many tiles, and may split k among blocks. It is taken to pick the best.
_TILE_M, _TILE_N, _SPLITS = np.array(
    [
        (tile_m, tile_n, splits)
        for tile_m in (16, 32, 64, 96, 128, 192, 256)
        for tile_n in (16, 32, 64, 128, 256)
        for splits in (1, 2, 4, 8, 16, 32)
        if tile_m * tile_n <= 128 * 256
    ],
    float,
).T
_OPERAND_BYTES = {"fp8": 1, "int8": 1, "bf16": 2, "f16": 2, "tf32": 4, "f32": 4, "f64": 8}
ATTENTION_TILE = 128  # The queries of a block, and the keys of one step.
# A backward pass has 2.5 times the FLOPs, and is taken to run them a fifth more slowly.
BACKWARD_COST = 3.0
# An SM has 128 lanes, and a fusion spends about half of their time on indices and conversions.
OPERATIONS_PER_CYCLE = 64
EXPONENTIALS_PER_CYCLE = 16  # Of one SM.
# Too few published fusions are short to fit these two. cuBLAS's shortest calls take 2 to 3 µs.
LAUNCH_SECONDS = 2e-6
STREAMING_L2_SHARE = 0.5  # Of `Card.l2_gbps`, which only tiles that many SMs share can reach.


class Traffic(NamedTuple):
    """The bytes that a launch moves, by where they come from or go to."""

    hbm: Number
    l2: Number = 0


class Timing(NamedTuple):
    seconds: Number
    parts: dict[str, Number]  # What each resource would take if nothing else held it up.

    @property
    def limit(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)


class MatmulConstants(NamedTuple):
    """What a card's matmuls achieve.

    Attributes:
      launch_us: The time of a matmul that has almost no work.
      burst_share: The rate of one SM's tensor cores, over its part of the datasheet's peak.
      power_share: The rate that the power limit allows all SMs, over `Card.sustained_tflops`.
      hbm_share: The bandwidth of its memory, over the datasheet's.
      load_bytes: What one SM loads into its tiles in a cycle.
      step_ns: The least time of a main loop's step over 64 of k, however small its tile.
      store_bytes: What one SM stores of its results in a cycle.
      split_us: The cost of adding up partial sums, if k is split.
      overlap: The p of the p-norm that joins the times of the SMs and of the memory. At 1 they
        add up, and at infinity the shorter is free.
    """

    launch_us: float = 2.5
    burst_share: float = 0.9
    power_share: float = 0.95
    hbm_share: float = 0.9
    load_bytes: float = 60
    step_ns: float = 100
    store_bytes: float = 30
    split_us: float = 2
    overlap: float = 3


class AttentionConstants(NamedTuple):
    """What a card's fused attention achieves.

    Attributes:
      efficiency: The rate of its steps, over what the tensor cores and the exponentials allow.
      block_steps: The cost of starting and ending a block, in steps.
    """

    efficiency: float = 0.8
    block_steps: float = 1


class FusionConstants(NamedTuple):
    """What a card's memory-bound fusions achieve.

    Attributes:
      hbm_share: The bandwidth of its memory, over the datasheet's.
    """

    hbm_share: float = 0.85


def matmul(product: Matmul, traffic: Traffic, card: Card, constants: MatmulConstants) -> Timing:
    """Returns the time of a matmul, in waves of the tile that suits it best."""
    m, n, k, batch = (np.asarray(size, float)[..., None] for size in product[:4])
    m, n = np.minimum(m, n), np.maximum(m, n)
    peak = peak_flops(card, product.precision) / product.passes
    hertz = card.boost_ghz * 1e9

    tiles = batch * np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N)
    waves = np.ceil(tiles * _SPLITS / card.sms)
    depth = k / _SPLITS
    multiply = 2 * _TILE_M * _TILE_N * depth / (constants.burst_share * peak / card.sms)
    tile_bytes = (_TILE_M + _TILE_N) * depth * _OPERAND_BYTES[product.precision]
    latency = depth / 64 * constants.step_ns * 1e-9
    load = np.maximum(tile_bytes / (constants.load_bytes * hertz), latency)
    store = 2 * _TILE_M * _TILE_N / (constants.store_bytes * hertz)
    split = (_SPLITS > 1) * constants.split_us * 1e-6
    in_waves = (waves * (np.maximum(multiply, load) + store) + split).min(axis=-1)

    sustained = peak * constants.power_share * card.sustained_share
    arithmetic = 2 * (batch * m * n * k)[..., 0] / sustained
    in_sms = np.maximum(in_waves, arithmetic)
    memory = _memory_parts(traffic, card, constants.hbm_share)
    power = constants.overlap
    work = (in_sms**power + sum(memory.values()) ** power) ** (1 / power)
    launch = constants.launch_us * 1e-6
    unit = "arithmetic" if product.precision in ("f32", "f64") else "tensor cores"
    parts = {"launch": launch, unit: arithmetic, "tiles and waves": in_sms - arithmetic, **memory}
    return Timing(launch + work, parts)


def attention(
    product: Attention,
    traffic: Traffic,
    card: Card,
    constants: AttentionConstants,
    streaming: FusionConstants,
) -> Timing:
    """Returns the time of fused attention, whose blocks each step through the keys of one tile."""
    blocks = product.heads * -(-product.queries // ATTENTION_TILE)
    steps: float = -(-product.keys // ATTENTION_TILE)
    if product.causal:
        steps = (steps + 1) / 2
    # With few queries, as in decoding, a block has fewer rows.
    rows = min(ATTENTION_TILE, max(16, product.queries))
    scores = rows * ATTENTION_TILE
    multiply = 4 * scores * product.head_size / (peak_flops(card, "bf16") / card.sms)
    softmax = scores / (EXPONENTIALS_PER_CYCLE * card.boost_ghz * 1e9)
    step = math.hypot(multiply, softmax) / constants.efficiency  # The two overlap in part.
    arithmetic = max(1, blocks / card.sms) * (steps + constants.block_steps) * step
    if product.backward:
        arithmetic *= BACKWARD_COST
    memory = _memory_parts(traffic, card, streaming.hbm_share, STREAMING_L2_SHARE)
    seconds = LAUNCH_SECONDS + max(arithmetic, sum(memory.values()))
    return Timing(seconds, {"launch": LAUNCH_SECONDS, "tensor cores": arithmetic, **memory})


def fusion(operations: Number, traffic: Traffic, card: Card, constants: FusionConstants) -> Timing:
    """Returns the time of a kernel that streams its operands and uses no tensor core."""
    arithmetic = operations / (OPERATIONS_PER_CYCLE * card.sms * card.boost_ghz * 1e9)
    memory = _memory_parts(traffic, card, constants.hbm_share, STREAMING_L2_SHARE)
    seconds = LAUNCH_SECONDS + np.maximum(arithmetic, sum(memory.values()))
    return Timing(seconds, {"launch": LAUNCH_SECONDS, "arithmetic": arithmetic, **memory})


def peak_flops(card: Card, precision: str | None) -> float:
    """Returns the datasheet's FLOP/s for a type. With no type, it is that of plain float32."""
    if precision not in (None, "f32", "f64"):
        return card.datasheet_tflops * 1e12 * card.rate(precision)
    lanes = 64 if card.arch.capability == (8, 0) else 128
    if precision == "f64" and card.arch.capability not in ((8, 0), (9, 0), (10, 0)):
        lanes = 2
    return 2 * lanes * card.sms * card.boost_ghz * 1e9


def _memory_parts(
    traffic: Traffic, card: Card, hbm_share: float, l2_share: float = 1
) -> dict[str, Number]:
    return {
        "HBM": traffic.hbm / (hbm_share * card.datasheet_gbps * 1e9),
        "L2": traffic.l2 / (l2_share * card.l2_gbps * 1e9),
    }
