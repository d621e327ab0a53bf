"""Seeded problems for the memory-bound kernels, for the interpreter, the compiler and the card."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.reduction import api, ops, reference
from pallas_kernels.reduction.ops import Inputs
from support import assert_close, normal, rounding_of, wide

OTHER_CARDS = ("a100", "l4", "rtx5090", "b200")


def weekly_except(cases, every_push):
    """Marks the cases of a test as weekly, except those that are to run on every push."""
    assert set(every_push) <= set(cases)
    return [pytest.param(*x, marks=() if x in every_push else pytest.mark.weekly) for x in cases]


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)[:, 0]


def _rms_norm(x, scale):
    return x / jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6) * scale


def _chain(x, y):
    return jnp.tanh(x * 0.5 + y) * y


def _pair(name, **keywords):
    return tuple(functools.partial(getattr(module, name), **keywords) for module in (pk, jnp))


# By name: ours, the reference, and the inputs after x (v: a vector, l: labels, m: a matrix).
OPERATIONS = {
    "row_sum": (*_pair("sum", axis=-1), ""),
    "row_max": (*_pair("max", axis=-1), ""),
    "column_sum": (*_pair("sum", axis=0), ""),
    "column_max": (*_pair("max", axis=0), ""),
    "sum": (*_pair("sum"), ""),
    "softmax": (pk.softmax, jax.nn.softmax, ""),
    "cross_entropy": (pk.cross_entropy, _cross_entropy, "l"),
    "rms_norm": (pk.rms_norm, _rms_norm, "v"),
    "layer_norm": (
        pk.layer_norm,
        lambda x, scale, bias: _rms_norm(x - x.mean(axis=-1, keepdims=True), scale) + bias,
        "vv",
    ),
    "elementwise": (functools.partial(pk.elementwise, _chain, in_place=True), _chain, "m"),
}


def _weights(out):
    """Returns cotangents that are exact in every float type, since XLA might skip a rounding."""
    weights = np.cos(np.arange(out.size)).reshape(out.shape)
    return jnp.asarray(np.round(weights * 128) / 128, out.dtype)


def with_gradients(fn):
    """Makes `fn` also return, for each float input, the gradient of its output's weighted sum."""

    def run(*args):
        out, pull_back = jax.vjp(fn, *args)
        grads = pull_back(_weights(out))
        return out, *(grad for grad in grads if grad.dtype != jax.dtypes.float0)

    return run


def draw(name, seed):
    """Returns a function that computes an op and its gradients, and arguments for it.

    `seed % 5` chooses the rows: 0 has tiny ones, 1 tiles, 2 misaligned windows, 3 aligned windows,
    and 4 rows of several segments, which are resident for seed 4 and streamed for seed 9.
    """
    rng = random.Random(f"{name}{seed}")
    rows, width = [
        (rng.choice([1, 130, 259]), rng.choice([1, 3, 10, 77])),
        (rng.choice([17, 35, 64]), rng.choice([64, 256, 768])),
        (rng.randint(6, 19), rng.choice([129, 391, 1001, 2049])),
        (rng.randint(6, 9), rng.choice([1000, 2560, 4096])),
        (rng.randint(1, 6), rng.choice([16385, 16512, 17000])),
    ][seed % 5]
    dtype = rng.choice(["float32", "bfloat16", "float16"])
    ours = OPERATIONS[name][0]
    if seed % 5 == 4 and name.endswith(("softmax", "norm")):  # Else the card's size decides.
        ours = functools.partial(ours, config=pk.RowConfig(resident=seed % 10 == 4))
    elif seed % 3 == 2 and name in ("row_sum", "row_max", "softmax", "cross_entropy"):
        ours = jax.vmap(ours)
    return with_gradients(ours), operands(name, rows, width, dtype, rng, seed)


def operands(name, rows, width, dtype, rng, seed):
    """Returns an op's arguments. Some rows are negative, far from 0, or hold -inf or NaN."""
    x = wide(normal(seed, (rows, width), "float32"))
    for row, kind in zip(
        rng.sample(range(rows), min(rows, 4)), rng.sample(range(4), 4), strict=False
    ):
        if kind == 0:
            x[row] = -np.abs(x[row]) - 1
        elif kind == 1 and not (dtype == "float16" and "sum" in name):
            x[row] += 1e4
        elif kind == 2 and name in ("softmax", "cross_entropy", "row_max", "column_max"):
            x[row, : width * 2 // 3] = -np.inf
        elif kind == 3 and rows > 3 and name in ("row_sum", "softmax", "cross_entropy"):
            x[row, rng.randrange(width)] = np.nan
    others = {
        "v": lambda index: normal(seed + index, (width,), rng.choice([dtype, "float32"])),
        "m": lambda index: normal(seed + index, (rows, width), dtype),
        "l": lambda _: jnp.asarray([rng.randrange(width * 2 // 3, width) for _ in range(rows)]),
    }
    kinds = OPERATIONS[name][2]
    return [jnp.asarray(x, dtype), *(others[kind](i + 1) for i, kind in enumerate(kinds))]


def check(name, fn, args, run, gradients=True):
    """Compares the results of `run(fn, *args)` with the named op's reference, in float64."""
    plain = OPERATIONS[name][1]
    reference = with_gradients(plain) if gradients else lambda *xs: [plain(*xs)]
    widened = [wide(x) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in args]
    with jax.enable_x64():
        want = [np.asarray(x) for x in jax.jit(reference)(*widened)]
    errors = rounding_of(reference, *widened)
    for index, (got, expected) in enumerate(zip(run(jax.jit(fn), *args), want, strict=True)):
        if np.abs(expected).max(initial=0) > float(jnp.finfo(got.dtype).max):
            expected = wide(jnp.asarray(expected, got.dtype))  # A long float16 sum overflows.
        # The softmax gradient comes from a rounded output.
        tolerance = max(3 * float(jnp.finfo(args[0].dtype).eps), 2e-5)
        if args[0].shape[1] > 1:
            assert_close(got, expected, tolerance, rounding_error=errors(index))
        else:
            # A norm's gradient is then 0, less float32's rounding of terms near 1 / sqrt(epsilon).
            # One floor serves all rows, since perturbing a row gives it a variance that it lacks.
            rounding = np.nan_to_num(errors(index)(2.0**-22), posinf=0).max()
            floor = max(1, rounding / tolerance) if index else 1e-30
            assert_close(got, expected, tolerance, floor)


def _schedule(threads, segment=None, resident=False, cluster=1):
    return pk.RowConfig(threads=threads, segment=segment, resident=resident, cluster=cluster)


# A norm's gradient under a config of its own: name, rows, width, type and config.
GRADIENT_SCHEDULES = {
    "two_clusters_and_a_ragged_tile": ("layer_norm", 70, 256, "bfloat16", _schedule(8, cluster=2)),
    "more_peers_than_chunks": ("rms_norm", 35, 512, "float32", _schedule(32, cluster=8)),
    "peers_aligned_differently": ("rms_norm", 5, 391, "float32", _schedule(128, cluster=4)),
    "too_few_rows_for_the_cluster": ("rms_norm", 6, 256, "float16", _schedule(128, cluster=8)),
    "resident": ("layer_norm", 3, 4608, "bfloat16", _schedule(128, 2048, True)),
    "resident_misaligned": ("rms_norm", 5, 901, "float32", _schedule(128, 512, True)),
    "resident_cluster": ("layer_norm", 5, 440, "bfloat16", _schedule(128, 256, True, 2)),
    "streamed": ("layer_norm", 2, 384, "float32", _schedule(128, 256)),
}


def scheduled(name, rows, width, dtype, config):
    """Works as `draw` does, but gives the config to the gradient, which a public call cannot."""

    def run(x, *vectors):
        runner = api.Runner.current(config)
        op = ops.norm(name == "layer_norm", reference.EPSILON)
        forward = runner.without_config()(op, Inputs([x], vectors), ["float32"] * op.statistics)
        (out,) = forward.matrices
        grad, totals = api.norm_backward(runner, (x, vectors, forward.stats), _weights(out))
        return out, grad, *totals

    vectors = [normal(seed, (width,), "float32") for seed in range(len(OPERATIONS[name][2]))]
    return run, [normal(rows, (rows, width), dtype) + 3, *vectors]
