"""Seeded operands in every format, with their values in float64, and seeded grouped matmuls."""

import contextlib
import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_bench.emulator.context import Emulation, emulating
from pallas_kernels.hardware import CARDS
from pallas_kernels.op import recording_problems
from support import normal, wide

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
SLOW, WEEKLY = [pytest.mark.slow], [pytest.mark.slow, pytest.mark.weekly]


def tiered(cases, quick=(), slow=()):
    """Those at the indices in `quick` run by default, those in `slow` in CI, the rest weekly."""
    return [
        pytest.param(case, marks=[] if i in quick else SLOW if i in slow else WEEKLY, id=str(case))
        for i, case in enumerate(cases)
    ]


class _Clean(Emulation):
    def launch(self, kernel, inputs):
        log = kernel.ptxas
        assert " 0 bytes spill stores" in log and "are serialized" not in log, log
        return super().launch(kernel, inputs)


@contextlib.contextmanager
def emulated(card="h100", seed=0, sms=None, any_config=False):
    """With few `sms`, each block takes several tiles.

    A default config may not spill. `any_config` of the search space may: the tuner drops those.
    """
    card = dataclasses.replace(CARDS[card], sms=sms or CARDS[card].sms)
    with emulating(emulation := (Emulation if any_config else _Clean)(card, seed)):
        yield emulation


def problem_of(fn, *args):
    with pk.target("h100"), recording_problems() as problems:
        jax.eval_shape(lambda *xs: fn(*xs), *args)  # A new function, since traces are cached.
    return problems[-1]


def exact_scales(seed, shape, dtype="float32"):
    """Powers of two, so that applying them rounds nothing."""
    rng = np.random.default_rng(seed)
    return jnp.asarray(rng.choice([-1, 1], shape) * 2.0 ** rng.integers(-7, -2, shape), dtype)


def spread(scales, shape, block):
    """Each of a matrix's values' own scale."""
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, shape[axis]):
            scales = np.take(scales, np.arange(shape[axis]) // block, axis)
    return scales


@dataclasses.dataclass(frozen=True)
class Weights:
    dtype: str
    group_size: int | None = None
    zeros: bool = False
    scale_dtype: str = "float32"

    def __str__(self):
        parts = self.dtype, self.group_size, self.zeros and "zeros", self.scale_dtype
        return "-".join(str(part) for part in parts if part)

    def draw(self, seed, shape):
        """As a checkpoint has them, packed, and what they stand for."""
        rng, (*batch, k, n) = np.random.default_rng(seed), shape
        if self.dtype == "int4":
            values = rng.integers(0, 16, shape).astype("uint8")
            values = values if self.zeros else values.astype("int8") - 8
        else:
            values = normal(seed, shape, self.dtype)
        groups = (*batch, k // (self.group_size or k), n)
        scales = exact_scales(seed, groups, self.scale_dtype)
        zeros = rng.integers(0, 16, groups) if self.zeros else np.zeros(groups)
        offsets, factors = (spread(wide(x), shape, self.group_size) for x in (zeros, scales))
        given = {"group_size": self.group_size, "zeros": zeros if self.zeros else None}
        packed = pk.quantize(values, scales, dtype=self.dtype, **given)
        return packed, (wide(values) - offsets) * factors


@dataclasses.dataclass(frozen=True)
class EightBits:
    """Two types, and for each the blocks that share a scale: "tensor", "row", "1x128" or so."""

    a: str
    b: str
    a_scales: str
    b_scales: str

    def __str__(self):
        return "-".join(vars(self).values())

    def draw(self, seed, m, n, k):
        """(m, k) and (n, k) operands, their scales, and the product."""
        operands, scales, values = [], [], []
        sides = (m, self.a, self.a_scales), (n, self.b, self.b_scales)
        for side, (outer, dtype, form) in enumerate(sides):
            tall, deep = math.ceil(outer / 128), math.ceil(k / 128)
            shapes = {
                "tensor": (),
                "row": (outer,),
                "1x128": (outer, deep),
                "128x128": (tall, deep),
            }
            if side and shapes[form] == (1, outer):  # `matmul` refuses that shape as ambiguous.
                form = "1x128"
            operands.append(normal(seed + side, (outer, k), dtype))
            scales.append(exact_scales(seed + side, shapes[form]))
            matrix = wide(scales[-1]).reshape((*shapes[form], 1, 1)[:2])
            values.append(wide(operands[-1]) * spread(matrix, (outer, k), 128))
        return operands, tuple(scales), values[0] @ values[1].T


def draw_weights(rng):
    dtype = rng.choice(["int4", "int4", "int8", E4M3])
    if not (group_size := rng.choice([None, 32, 64, 128])):
        return Weights(dtype)
    zeros = dtype == "int4" and rng.random() < 0.5
    return Weights(dtype, group_size, zeros, rng.choice(["bfloat16", "float16", "float32"]))


def draw_size(rng):
    return rng.choice([1, 8, 16, 64]) * rng.randint(1, 4) + rng.choice([0, 0, 1, 72, 130])


def draw_config(rng, table, problem, card):
    """One of the search space, with any number of its stages."""
    config = rng.choice(table.tunable(problem).search_space(CARDS[card]))
    return dataclasses.replace(config, stages=rng.randint(min(2, config.stages), config.stages))


def draw_sizes(rng: random.Random, rows, groups):
    """Uneven, some empty, and now and then with rows left over or too few."""
    total = rng.choice([rows, rows, rows, rng.randint(0, rows), 2 * rows])
    shares = [rng.random() ** 2 * (rng.random() < 0.7) + 1e-9 for _ in range(groups)]
    return np.bincount(rng.choices(range(groups), shares, k=total), minlength=groups)


def grouped(x, w, sizes, grad=None):
    """The result in float64, or with `grad`, the gradients of `x` and of `w`."""
    x, w = wide(x), wide(w)
    out, dx, dw = np.zeros((len(x), w.shape[2])), np.zeros_like(x), np.zeros_like(w)
    ends = np.cumsum(np.maximum(sizes, 0), dtype=np.int64)
    for group, rows in enumerate(map(slice, [0, *ends[:-1]], ends)):
        out[rows] = x[rows] @ w[group]
        if grad is not None:
            dx[rows], dw[group] = wide(grad)[rows] @ w[group].T, x[rows].T @ wide(grad)[rows]
    return out if grad is None else (dx, dw)
