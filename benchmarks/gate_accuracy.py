"""How often gates are wrong: `python benchmarks/gate_accuracy.py [TRIALS] [times|predictions]`.

Each trial judges unchanged code, and then code with more work, against a baseline of its own:
20% more for the gate on a CPU's times, and 30% more trips of a loop for the one on predictions.
"""

import collections
import contextlib
import functools
import io
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_bench as pb
from pallas_bench import compare
from pallas_bench.errors import Exit

TRIALS = 50
BLOCK = 1024


def chain(x: jax.Array, products: int) -> jax.Array:
    """Runs a chain of matmuls of different matrices, so that none can be merged or dropped."""
    return jax.lax.fori_loop(0, products, lambda i, _: (x + (products - 1 - i)) @ x + 0 * _, x)


def timed_case(more_work: bool) -> pb.Case:
    counts = {"xla": 10, "mine": 12 if more_work else 10}
    impls = [pb.Impl(name, functools.partial(chain, products=n)) for name, n in counts.items()]
    return pb.Case("chain", [jax.ShapeDtypeStruct((192, 192), jnp.float32)], impls)


def halving(x: jax.Array, steps: int) -> jax.Array:
    """Converges on 2x, so that more steps are more work for the same answer."""

    def body(x_gmem: Any, out_gmem: Any) -> None:
        part = pl.ds(jax.lax.axis_index("block") * BLOCK, BLOCK)
        values = x_gmem[part]
        out_gmem[part] = jax.lax.fori_loop(0, steps, lambda _, y: y / 2 + values, values)

    out = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plgpu.kernel(body, out_type=out, grid=(x.size // BLOCK,), grid_names=("block",))(x)


def predicted_case(more_work: bool) -> pb.Case:
    kernel = pb.Impl("pallas", functools.partial(halving, steps=520 if more_work else 400))
    x = jax.ShapeDtypeStruct((4 * BLOCK,), jnp.float32)
    return pb.Case("halving", [x], [pb.Impl("xla", lambda x: 2 * x), kernel])


def trials(name: str, case: Callable[[bool], pb.Case], count: int) -> None:
    failed: collections.Counter[tuple[str, bool]] = collections.Counter()
    with tempfile.TemporaryDirectory() as logdir:
        baseline = pb.run(case(False), logdir=logdir).folder
        for trial in range(1, count + 1):
            runs = {}
            for more_work in (False, True):
                run = runs[more_work] = pb.run(case(more_work), logdir=logdir, baseline=baseline)
                with contextlib.redirect_stdout(io.StringIO()):
                    statuses = run.status, compare.main([str(baseline), str(run.folder)])
                if not set(statuses) <= {Exit.OK, Exit.GATE_FAILED}:
                    sys.exit(f"a row failed:\n{run}")
                failed["--baseline", more_work] += bool(statuses[0])
                failed["compare", more_work] += bool(statuses[1])
            tallies = (
                f"{gate} {failed[gate, False]} false alarms, {failed[gate, True]} caught"
                for gate in ("--baseline", "compare")
            )
            print(f"{name}, after {trial} of {count}: {'; '.join(tallies)}", flush=True)
            baseline = runs[False].folder


if __name__ == "__main__":
    gates = {"times": timed_case, "predictions": predicted_case}
    numbers = [word for word in sys.argv[1:] if word not in gates]
    if len(numbers) > 1 or not all(map(str.isdecimal, numbers)):
        sys.exit(__doc__)
    for gate in [name for name in gates if name in sys.argv] or gates:
        trials(gate, gates[gate], int(numbers[0]) if numbers else TRIALS)
