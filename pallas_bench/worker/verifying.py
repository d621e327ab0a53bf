"""A worker's "verify" action: the thorough check of Pallas rows, with no timing."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from pallas_bench.case import footprint
from pallas_bench.emulator.sampling import Sampling
from pallas_bench.measure import device
from pallas_bench.worker import binding, checking, counting, measuring, model_kernels

# A card repeats the call this often. In the emulator, this many seeds cover every kind of schedule.
RUNS = 6
LONG_RUN = 3e6  # After this much work in the emulator, no further schedule is tried.
WIDER_SAMPLE = 8
UNSETTLED = "a sample showed no hazard, but an output needs more blocks than the emulator can run"
BLIND = "a sample showed no hazard, but zeros would pass for the values that it settles"
ADVICE = "; give it a small stand_in, which a Case takes"
# Beside the inputs and the reference in float32, a sample keeps several forms of its output.
MEMORY_FACTOR = 2 * measuring.MEMORY_FACTOR


def verify(job: binding.Job) -> None:
    if job.task.by_kernel:
        model_kernels.check(job)
    else:
        _verify_whole(job)


def _verify_whole(job: binding.Job) -> None:
    """Runs and judges a row several times.

    The emulator runs only a sample of a large launch's blocks. Then only the "settled" values are
    judged: those that depend on no block outside the sample.
    """
    impl, row, fn = job.impl, job.row, binding.bind(job)
    if impl.missing:
        raise binding.Skipped(impl.missing)
    factor, memory = measuring.MEMORY_FACTOR, device.probe().memory_bytes
    if row.interpreted:
        factor, memory = MEMORY_FACTOR, memory // min(os.cpu_count() or 1, device.MAX_HOST_WORKERS)
    binding.require_memory(factor * footprint(job.case), memory)
    checker = checking.first_checker(job)
    shared = None if impl.carry else job.arguments(checker.given)
    sampling = Sampling(job.card) if row.interpreted else None
    row.checked_on = "emulator" if sampling else "card"
    row.device = "emulator" if sampling else device.probe().kind

    @functools.cache
    def compiled() -> jax.stages.Compiled:
        return checking.compiled(job, fn, shared or job.arguments(checker.given))

    def call() -> Any:
        return checker.result(job, compiled()(*(shared or job.arguments(checker.given))))

    # A stand-in's values are judged anyway, so only `--mode=verify` pays for a wider sample.
    thorough = job.options.mode == "verify"
    may_widen = thorough or not job.case.stand_in
    work = 0
    for run in range(RUNS if thorough else 1):
        with binding.emulating(sampling, job) if sampling else contextlib.nullcontext():
            result, settled = _sample(sampling, job.options.seed + run, call, may_widen)
        row.coverage = _coverage(run + 1, sampling, result, settled)
        if sampling:
            sampled = settled is not None
            row.checked_size = "sample" if sampled else "stand_in" if row.stands_in_for else "full"
            counting.fill(row, sampling.tally, job.case, result, "emulator", sampled)
        if row.coverage["values_judged"] or settled is None:
            when = f"on run {run + 1} with --seed={job.options.seed}, "
            if checker.judge(job, result, settled, when).blind_sample and not row.failed:
                _leave_unchecked(job, BLIND)
        if settled is not None and not row.failed and not _reaches_every_array(settled):
            _leave_unchecked(job, UNSETTLED)
        work += sum(grid.work for grid in sampling.grids) if sampling else 0
        if row.failed or work > LONG_RUN or settled is not None:
            return


def _leave_unchecked(job: binding.Job, reason: str) -> NoReturn:
    """Ends a sample that says nothing about the values. Only a stand-in can then prove them."""
    job.row.rel_error = None
    raise binding.Skipped(reason if job.case.stand_in else reason + ADVICE)


def _reaches_every_array(settled: Sequence[np.ndarray]) -> bool:
    return all(mask.any() for mask in settled if mask.size)


def _sample(
    sampling: Sampling | None, seed: int, call: Callable[[], Any], may_widen: bool
) -> tuple[Any, list[np.ndarray] | None]:
    """Returns the call's result, and the masks of its settled values unless it ran whole."""
    if not sampling:
        return jax.block_until_ready(call()), None
    sampling.seed = seed
    result, settled = sampling.call(call)
    if settled is not None and may_widen and not _reaches_every_array(settled):
        # Each value may need several clusters, as under split-K.
        sampling.budget *= WIDER_SAMPLE
        return sampling.call(call)
    return result, settled


def _coverage(
    runs: int, sampling: Sampling | None, result: Any, settled: Sequence[np.ndarray] | None
) -> dict[str, int]:
    values = sum(np.size(x) for x in jax.tree.leaves(result))
    judged = values if settled is None else sum(int(mask.sum()) for mask in settled)
    coverage = {"runs": runs, "values": values, "values_judged": judged}
    if sampling:
        coverage["clusters"] = sum(grid.clusters for grid in sampling.grids)
        coverage["clusters_run"] = sum(grid.clusters_run for grid in sampling.grids)
    return coverage
