"""Times one case's rows by every method, to check the harness's own on a card.

python -m on_card.both_clocks FILE [rehearse]
"""

import pathlib
import statistics
import sys
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler

from pallas_bench import suites
from pallas_bench.case import Case, impl_named
from pallas_bench.errors import Exit
from pallas_bench.measure import clocks, inputs
from pallas_bench.options import Options
from pallas_bench.results import numbers

# XLA runs this as two kernels, of which the second may start early.
CASE = "bf16_i8_packed_matmul_m=64,n=12160,k=6144"
CALLS = 50


def by_trace(fn: jax.stages.Compiled, sets: list[Any]) -> dict[str, float]:
    """Times a function from the harness's own trace, with and without counting overlap twice."""
    call = clocks.Rotating(fn, sets, 0)
    clocks.wall_ms(call, CALLS)  # To warm up.
    wall = clocks.wall_ms(call, CALLS)
    kernels = clocks.traced_kernels(lambda: clocks.wall_ms(call, CALLS))
    union = statistics.median(clocks.busy_ms(kernels, len(kernels) // CALLS))
    summed = sum(end - start for start, end in kernels) / CALLS / 1e6
    return {"overlap once": union, "summed": summed, "wall": wall}


def by_mosaic(fn: jax.stages.Compiled, sets: list[Any]) -> dict[str, float]:
    """Times a function with JAX's own timer, which sums durations and reuses one set of inputs."""
    _, times = profiler.Cupti().measure(fn, iterations=CALLS)(*sets[0])
    return {"Mosaic's sum, warm": statistics.median(times)}


def compiled(case: Case, name: str) -> tuple[jax.stages.Compiled, list[Any]]:
    impl, given = impl_named(case, name), inputs.make(case, 0)
    args = impl.prepare(*given) if impl.prepare else given
    return jax.jit(impl.fn).lower(*args).compile(), inputs.rotation(args, 2**26)[0]


def main(file: str, rehearse: bool) -> Exit:
    """Writes the times to `file` after each method, and returns whether any method failed."""
    case = suites.load(suites.Origin("matmul"), Options())[CASE]
    case, names = (case.stand_in or case, ["xla"]) if rehearse else (case, ["xla", "pallas"])
    rows = {name: compiled(case, name) for name in names}
    found: dict[str, list[str]] = {name: [] for name in rows}
    status = Exit.OK
    # Mosaic's timer goes last, since it detaches CUPTI from the process.
    for method in (by_trace, by_mosaic):
        for name, (fn, sets) in rows.items():
            try:
                times = method(fn, sets)
                found[name] += [f"{way} {numbers.duration(ms)}" for way, ms in times.items()]
            except Exception as error:  # The other method may still work.
                found[name].append(f"FAILED {method.__name__} ({error})")
                status = Exit.ROW_FAILED
            lines = (f"{name}: {', '.join(said)}" for name, said in found.items())
            pathlib.Path(file).write_text("; ".join(lines), "utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], rehearse=len(sys.argv) > 2))
