"""Reads a case's FLOPs and precision from its JAX code, where the user gave none."""

import jax

from pallas_bench.case import BASELINE, Case
from pallas_bench.predict import flops
from pallas_bench.results import Row


def infer(row: Row, case: Case) -> bool:
    """Fills in what a row lacks. Returns whether its FLOPs are then known, even if as none.

    The case itself is left alone, so a precision that was inferred never widens a tolerance.
    """
    if row.flops and row.precision:
        return True
    if not (counted := _count(case)):
        return bool(row.flops)
    if counted.flops and not row.flops:
        row.flops, row.inferred = counted.flops, [*row.inferred, "flops"]
    if counted.precision and not row.precision:
        row.precision, row.inferred = counted.precision, [*row.inferred, "precision"]
    return True


def _count(case: Case) -> flops.Flops | None:
    """Counts the baseline if there is one, since a reference may multiply in a wider type."""
    baseline = next((x for x in case.impls if (x.name, x.kind) == (BASELINE, "xla")), None)
    if not (fn := baseline.fn if baseline else case.reference):
        return None
    try:
        prepare = baseline.prepare if baseline else None
        args = jax.eval_shape(prepare, *case.inputs) if prepare else case.inputs
        return flops.count(jax.jit(fn).trace(*args).jaxpr)
    except Exception:  # Whichever row calls this function will report the error.
        return None
