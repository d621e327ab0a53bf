"""How often gates are wrong on CPU timings: `python benchmarks/gate_accuracy.py [TRIALS]`.

Each trial judges unchanged code, and then code with 20% more work, against a baseline of its own.
"""

import functools
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp

import pallas_bench as pb


def chain(x: jax.Array, products: int) -> jax.Array:
    """The products are of different matrices, so that none can be merged or dropped."""
    return jax.lax.fori_loop(0, products, lambda i, _: (x + (products - 1 - i)) @ x + 0 * _, x)


def case(products: int) -> pb.Case:
    impls = [
        pb.Impl(name, functools.partial(chain, products=count))
        for name, count in (("xla", 10), ("mine", products))
    ]
    return pb.Case("chain", [jax.ShapeDtypeStruct((192, 192), jnp.float32)], impls)


def main(trials: int) -> None:
    wrong = {"false alarms": 0, "misses": 0, "false alarms of compare": 0, "misses of compare": 0}
    with tempfile.TemporaryDirectory() as logdir:
        baseline = pb.run(case(10), logdir=logdir, device="cpu").folder
        for trial in range(1, trials + 1):
            same, slow = (
                pb.run(case(n), logdir=logdir, device="cpu", baseline=baseline) for n in (10, 12)
            )
            for name, rows, expected in (("false alarms", same, 0), ("misses", slow, 3)):
                runs = [str(baseline), str(rows.folder)]
                command = [sys.executable, "-m", "pallas_bench.compare", *runs]
                saved = subprocess.run(command, capture_output=True).returncode
                wrong[name] += rows.status != expected
                wrong[f"{name} of compare"] += saved != expected
            change = (slow[1].time_ms or 0) / (slow[0].time_ms or 1) - 1
            print(f"{trial} of {trials}, planted change {change:+.0%}: {wrong}", flush=True)
            baseline = same.folder


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
