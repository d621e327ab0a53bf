"""Helpers that several test files use."""

import dataclasses
import functools
import json
import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_bench import suites
from pallas_bench.case import impl_named
from pallas_bench.codegen import compiler
from pallas_bench.measure import lines, rounding
from pallas_bench.options import Options
from pallas_bench.worker.binding import interpreting
from pallas_kernels.hardware import H100

ROOT = pathlib.Path(__file__).parents[1]
PLANTED = ROOT / "tests" / "planted"
OLD_JAX = jax.__version_info__ < (0, 12)
interprets_register_operands = pytest.mark.skipif(
    OLD_JAX, reason="JAX 0.11 cannot interpret this wgmma"
)


def spec(shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(seed, shape, dtype="bfloat16"):
    rng = np.random.default_rng(seed)
    if dtype == "int8":
        return jnp.asarray(rng.integers(-128, 128, shape), dtype)
    return jnp.asarray(rng.standard_normal(shape), dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def interpret(fn, *args):
    """Runs with race detection, on both JAX versions."""
    with interpreting():
        return jax.block_until_ready(fn(*args))


def compile_clean(fn, *args):
    """Compiles for H100, and requires kernels with no spill and no serialised wgmma."""
    program = compiler.compile_for(H100, fn, *args)
    assert program.kernels
    assert [(k.spill_bytes, k.serialized) for k in program.kernels] == [(0, False)] * len(
        program.kernels
    )
    return program


def compile_row(case, impl_name):
    """A suite's row at full size, with its default config."""
    impl = impl_named(case, impl_name)
    args = jax.eval_shape(impl.prepare, *case.inputs) if impl.prepare else case.inputs
    config = impl.tunable.complete(H100, impl.config)
    return compile_clean(functools.partial(impl.fn, config=config), *args)


def assert_close(got, want, tolerance=None, least_scale=1e-30, rounding_error=None):
    """Judges every value on the whole array's scale, and every row and column on its own.

    NaN and infinities must match. Where terms can cancel, `rounding_error(tolerance)` returns how
    far rounding could move each value of `want`, as `rounding_of` does.
    """
    tolerance = tolerance or max(float(jnp.finfo(got.dtype).eps), 2e-5)
    assert got.shape == np.shape(want)
    want = np.asarray(want)
    scale = np.abs(want, where=np.isfinite(want), out=np.zeros_like(want)).max(initial=least_scale)
    np.testing.assert_allclose(wide(got), want, rtol=0, atol=tolerance * scale)
    if want.size and jnp.issubdtype(got.dtype, jnp.inexact):
        floor = functools.partial(rounding_error or (lambda _: np.zeros(want.shape)), tolerance)
        least = 0 if rounding_error else least_scale
        line = lines.worst(got, want, tolerance, least, rounding_error=floor)
        assert not line, f"{line} is over {lines.ALLOWANCE} times the tolerance of {tolerance:.2g}"


def rounding_of(reference, *args):
    """`rounding_of(...)(i)` is the `rounding_error` of array `i` of `reference(*args)`."""

    @functools.cache
    def errors(tolerance):
        with jax.enable_x64():
            return rounding.errors(reference, args, tolerance)

    return lambda index=0: lambda tolerance: errors(tolerance)[index]


@dataclasses.dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    logdir: pathlib.Path

    @property
    def folder(self):
        return (self.logdir / "latest").resolve()

    @property
    def rows(self):
        return json.loads((self.folder / "results.json").read_text())["rows"]

    def row(self, case, impl):
        (found,) = (row for row in self.rows if (row["case"], row["impl"]) == (case, impl))
        return found


def command(*flags, module="main"):
    return [sys.executable, "-m", f"pallas_bench.{module}", *map(str, flags)]


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if name != "PJRT_NPROC"}
    return inherited | variables


def bench(logdir, *flags, device="cpu", **variables):
    """Runs the command as a user would."""
    argv = command(f"--logdir={logdir}", f"--device={device}", "--max_time=0.1", *flags)
    done = subprocess.run(argv, capture_output=True, text=True, env=environment(**variables))
    return Finished(done.returncode, done.stdout, done.stderr, pathlib.Path(logdir))


def options_with(**given):
    """`Options`, with any flags of suites among the keywords."""
    own = {name: given.pop(name) for name in list(given) if name in suites.FLAGS}
    return Options(suite_flags=tuple(own.items()), **given)
