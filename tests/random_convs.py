"""Seeded random convolutions, and their answers from `lax`."""

import contextlib
import dataclasses
import random

import jax
import numpy as np
from jax import lax

from pallas_kernels import hardware
from pallas_kernels.conv.problem import OPERANDS, TILINGS, ConvConfig, Problem
from pallas_kernels.conv.search import CONV
from pallas_kernels.tuning import ConfigError
from random_matmuls import mma_sync_fields
from support import normal, wide


def plain(x, kernel):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), precision="highest"
    )


def value_and_gradients(convolve, x, kernel, grad):
    out, pull_back = jax.vjp(convolve, x, kernel)
    return out, *pull_back(grad)


def arrays(problem, seed=0, shift=0):
    """The output's gradient, the input and the kernel; and the answer of each pass."""
    given = {
        name: normal([seed, index], shape, problem.dtype) + shift
        for index, (name, shape) in enumerate(problem.shapes.items())
    }
    grad, x, kernel = (np.asarray(array, np.float32) for array in given.values())
    answers = jax.jit(value_and_gradients, static_argnums=0)(plain, x, kernel, grad)
    return given, dict(zip(OPERANDS, map(wide, answers), strict=True))


def draw(seed, card=hardware.INTERPRETER):
    """Any twelve seeds in a row cover each pass with each tiling, in 16 bits and in 32."""
    rng = random.Random(seed)
    tiling = TILINGS[seed // 3 % 2]
    while True:
        height, width = rng.choice(
            [(1, 3), (2, 2), (3, 1)] if tiling == "images" else [(5, 7), (9, 4)]
        )
        problem = Problem(
            batch=rng.choice([1, 9, 70] if tiling == "images" else [1, 2, 5]),
            height=height,
            width=width,
            in_channels=rng.choice([1, 3, 24, 32, 64, 72]),
            out_channels=rng.choice([1, 4, 20, 64, 72]),
            size=rng.choice([1, 3, 3, 3, 3]),
            dtype="float32" if seed // 6 % 2 else rng.choice(["bfloat16", "float16"]),
            computes=list(OPERANDS)[seed % 3],
        )
        config = ConvConfig(
            tiling=tiling,
            stages=rng.choice([1, 2, 3, None]),
            tile_m=rng.choice([64, 128, 192, 256]),
            tile_n=rng.choice([8, 32, 64, 128]),
            pingpong=rng.choice([False, True]),
            split_k=rng.choice([1, 1, 2]),
            multicast=rng.choice([False, True]),
        )
        try:
            plan = CONV.plan(problem, hardware.INTERPRETER, config)
        except ConfigError:
            continue
        if plan.tiles.accumulator_registers <= 128 and plan.tiles.items * plan.tiles.steps <= 60:
            return dataclasses.replace(plan, tiles=dataclasses.replace(plan.tiles, card=card))


def draw_mma_sync(seed):
    """A plan of the sm80 kernel. Any 18 seeds in a row cover each pass on each generation."""
    rng = random.Random(seed)
    card = hardware.CARDS[["a100", "a10", "l4", "h100", "b200", "rtx5090"][seed // 3 % 6]]
    problem = Problem(
        batch=rng.choice([1, 2, 5]),
        height=rng.choice([1, 2, 5, 8]),
        width=rng.choice([1, 3, 7, 8]),
        in_channels=rng.choice([1, 3, 8, 24, 32, 72]),
        out_channels=rng.choice([1, 4, 20, 64, 72]),
        size=rng.choice([1, 3, 3, 3, 3]),
        dtype=rng.choice(["bfloat16", "float16", "float32"]),
        computes=list(OPERANDS)[seed % 3],
    )
    while True:
        with contextlib.suppress(ConfigError):
            return CONV.plan(problem, card, ConvConfig(**mma_sync_fields(rng)))
