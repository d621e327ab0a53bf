"""Seeded operands in every format, with their values in float64, and seeded grouped matmuls."""

import contextlib
import dataclasses
import functools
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
from random_rows import with_gradients
from support import assert_close, normal, rounding_of, wide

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


def _words(fields, bits, order=None):
    """Packs the last axis into int32 words. `order` lists a word's fields from the low bits up."""
    count = 32 // bits
    by_word = np.asarray(fields, "uint32").reshape(*fields.shape[:-1], -1, count)
    words = sum(by_word[..., field] << bits * i for i, field in enumerate(order or range(count)))
    return words.view("int32")


def gptq_tensors(values, scales, zeros, bits=4, checkpoint_format="gptq"):
    """`qweight`, `scales` and `qzeros`, from unsigned (k, n) values and (groups, n) zero points."""
    stored = (zeros - (checkpoint_format == "gptq")) % 2**bits
    return _words(values.swapaxes(-1, -2), bits).swapaxes(-1, -2), scales, _words(stored, bits)


def awq_tensors(values, scales, zeros):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return _words(values, 4, order), scales, _words(zeros, 4, order)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """How a layer was stored. The format is "gptq", "gptq_v2" or "awq"."""

    format: str = "gptq"
    group_size: int = 32
    bits: int = 4
    symmetric: bool = False
    act_order: bool = False

    def __str__(self):
        flags = [name for name in ("symmetric", "act_order") if getattr(self, name)]
        return "-".join([self.format, f"{self.bits}bit", f"g{self.group_size}", *flags])

    def tensors(self, seed, shape):
        """The stored tensors, and the matrix that they stand for."""
        rng, (*batch, k, n) = np.random.default_rng(seed), shape
        size = k if self.group_size == -1 else self.group_size
        groups, levels = (*batch, math.ceil(k / size), n), 2**self.bits
        values = rng.integers(0, levels, shape)
        scales = (2.0 ** rng.integers(-4, 1, groups) / levels).astype("float16")
        least = int(self.format == "gptq")  # A zero point of 0 brings a warning there.
        zeros = rng.integers(least, levels, groups)
        zeros = np.full(groups, levels // 2) if self.symmetric else zeros
        g_idx = np.broadcast_to(np.arange(k, dtype="int32") // size, (*batch, k))
        g_idx = rng.permuted(g_idx, axis=-1) if self.act_order else g_idx
        offsets, factors = (np.take_along_axis(x, g_idx[..., None], -2) for x in (zeros, scales))
        matrix = (values - offsets) * wide(factors)
        if self.format == "awq":
            return awq_tensors(values, scales, zeros), matrix
        return (*gptq_tensors(values, scales, zeros, self.bits, self.format), g_idx), matrix

    def read(self, *tensors):
        if self.format == "awq":
            return pk.from_awq(*tensors)
        return pk.from_gptq(*tensors, checkpoint_format=self.format, group_size=self.group_size)

    def draw(self, seed, shape):
        tensors, matrix = self.tensors(seed, shape)
        return self.read(*tensors), matrix


def _by_groups(x, w, sizes):
    group = np.searchsorted(np.cumsum(sizes), np.arange(len(x)), side="right")
    return jnp.einsum("mk,gkn,mg->mn", x, w, np.eye(len(w) + 1)[group, :-1])


def _normed(x):
    return x / jnp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6)


def _swiglu(x):
    gate, up = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * up


CONSUMERS = (
    "matmul",
    "norm_matmul",
    "ragged_dot",
    "mlp",
    "dot_general",
    "gated_matmul",
    "gated_mlp",
    "swiglu_matmul",
    "stacked_matmul",
)


def check_consumer(name, stored, seed, m, n, k, dtype, gradients=False, mapped=False):
    """Checks one of the `CONSUMERS` on a checkpoint's weights. An MLP's `n` must suit a k."""
    stack = (3,) if name in ("ragged_dot", "stacked_matmul") else ()
    w, matrix = stored.draw(seed, (*stack, k, 2 * n if name.startswith("gated") else n))
    down, down_matrix = stored.draw(seed + 1, (n, k)) if name.endswith("mlp") else (None, None)
    sizes, norm = draw_sizes(random.Random(seed), m, 3), pk.RMSNorm()
    ours, plain = {
        "matmul": (lambda x: pk.matmul(x, w), lambda x: x @ matrix),
        "stacked_matmul": (lambda x: pk.matmul(x, w), lambda x: x @ matrix),
        "dot_general": (
            lambda x: pk.dot_general(x.T, w, (((0,), (0,)), ((), ()))),
            lambda x: x @ matrix,
        ),
        "ragged_dot": (
            lambda x: pk.ragged_dot(x, w, sizes),
            lambda x: _by_groups(x, matrix, sizes),
        ),
        "norm_matmul": (lambda x: pk.norm_matmul(x, norm, w), lambda x: _normed(x) @ matrix),
        "gated_matmul": (lambda x: pk.gated_matmul(x, w), lambda x: _swiglu(x @ matrix)),
        "swiglu_matmul": (lambda x: pk.swiglu_matmul(x, w), lambda x: _swiglu(x) @ matrix),
        "mlp": (lambda x: pk.mlp(x, w, down), lambda x: jax.nn.gelu(x @ matrix) @ down_matrix),
        "gated_mlp": (
            lambda x: pk.mlp(x, w, down, activation="silu", residual=x, norm=norm, gated=True),
            lambda x: _swiglu(_normed(x) @ matrix) @ down_matrix + x,
        ),
    }[name]

    def results(fn, x):
        fn = jax.vmap(fn) if mapped else fn
        return with_gradients(fn)(x) if gradients else [fn(x)]

    x = normal(seed, (*[2] * mapped, m, 2 * k if name == "swiglu_matmul" else k), dtype) / 2
    with jax.enable_x64():
        want = [*map(np.asarray, jax.jit(functools.partial(results, plain))(wide(x)))]
    errors = rounding_of(functools.partial(results, plain), wide(x))
    tolerance = float(jnp.finfo(dtype).eps) * (4 if gradients else 2)
    for index, got in enumerate(jax.jit(functools.partial(results, ours))(x)):
        assert_close(got, want[index], tolerance, 1, errors(index))


def checkpoint_call(rng, seed):
    """A family of `random_calls`: an op that takes the weights of a GPTQ or AWQ checkpoint."""
    name, format = rng.choice(CONSUMERS), rng.choice(["gptq", "gptq_v2", "awq"])
    bits = 4 if format == "awq" else rng.choice([4, 4, 8])
    size = rng.choice([32, 64, 128, -1])
    symmetric, act_order = bits == 8 or rng.random() < 0.3, format != "awq" and rng.random() < 0.7
    stored = Checkpoint(format, size, bits, symmetric, act_order)
    step = max(size, 32) if format == "awq" else 32  # Only GPTQ has partial groups.
    k = step * rng.randint(1, 384 // step)
    n = step * rng.randint(1, 128 // step) if name.endswith("mlp") else 8 * rng.randint(1, 24)
    m, dtype = rng.choice([1, draw_size(rng)]), rng.choice(["bfloat16", "float16"])
    gradients, mapped = rng.random() < 0.25, rng.random() < 0.15
    yield f"{name} {stored} {m}x{n}x{k} {dtype} {gradients=} {mapped=}"
    check_consumer(name, stored, seed, m, n, k, dtype, gradients, mapped)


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
