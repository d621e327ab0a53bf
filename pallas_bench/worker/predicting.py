"""Gives a full-size row its predicted time. A failure here costs only the prediction."""

import functools
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_bench.case import footprint, tree_bytes
from pallas_bench.codegen import compiler
from pallas_bench.emulator.counters import Tally
from pallas_bench.errors import cause_of
from pallas_bench.measure import device, inputs
from pallas_bench.predict.program import predict
from pallas_bench.predict.values import Operands
from pallas_bench.results.prediction import Prediction
from pallas_bench.results.rows import predicted_times
from pallas_bench.worker import counting, messages
from pallas_bench.worker.binding import Job

NOT_PREDICTED = "its compiled code has no predicted time"
MAX_CAUSE = 300
# A prediction that takes longer than this has hung. XLA may need a minute to compile a whole model,
# and the simulator needs a few seconds for each kernel.
BASE_SECONDS, SECONDS_PER_KERNEL = 180, 10
MEMORY_FACTOR = 3  # The inputs, what `prepare` makes of them, and a temporary.


def predict_row(job: Job, build: Callable[[], compiler.Program], kernels: int = 0) -> None:
    """Predicts the program that `build` returns, which has this many Pallas kernels.

    The parent first gets the row as it is, and keeps that if this process then dies or hangs.
    """
    job.tell(messages.PredictionStarting(job.row, BASE_SECONDS + SECONDS_PER_KERNEL * kernels))
    try:
        _fill(job, build())
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        cause = cause_of(error).partition("\n")[0]
        job.row.warn(f"{NOT_PREDICTED}: {cause[:MAX_CAUSE]}")
    job.tell(messages.PredictionEnded(job.row))


def _fill(job: Job, program: compiler.Program) -> None:
    row, card = job.row, job.card
    if not card.known:  # Its rates are a guess.
        return
    assert program.jaxpr
    cache_bytes = card.l2_bytes if job.options.cache == "cold" else None
    found = predict(
        program,
        card,
        warm=not inputs.sets_for_a_cold_cache(tree_bytes(job.argument_shapes), cache_bytes),
        values=Operands(program.jaxpr, functools.partial(_arguments, job)),
        flops=row.flops,
        precision=row.precision,
        copies=job.case.clock != "device" or bool(job.impl.carry),  # These are on the wall clock.
    )
    prediction: Prediction = found.prediction
    if not all(0 <= ms < math.inf for ms in predicted_times(prediction)):
        raise ValueError("a predicted time is negative or not finite")
    if by_model := row.prediction:
        prediction["slot_use"] = by_model["slot_use"]
        prediction["bytes_moved"] = by_model["bytes_moved"]
    row.prediction = prediction
    # A loop whose trips are unknown was counted only once.
    if found.counts and "refused" not in prediction:
        tally = Tally()
        tally.by_site.update(found.counts)
        counting.fill(row, tally, job.case, program.jaxpr.out_avals, "simulator")


def _arguments(job: Job) -> Sequence[Any]:
    """Returns the leaves of the row's arguments, or only their shapes if they would not fit."""
    share = device.host().memory_bytes // min(os.cpu_count() or 1, device.MAX_HOST_WORKERS)
    if MEMORY_FACTOR * footprint(job.case) > share:
        return jax.tree.leaves(job.argument_shapes)
    # These are the inputs that a card times by default. `--seed` must not move a gate's verdict.
    given = inputs.make(job.case, inputs.seed_for(0, job.case.name))
    return jax.tree.leaves(job.impl.prepare(*given) if job.impl.prepare else given)
