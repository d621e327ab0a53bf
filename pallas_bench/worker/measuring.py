"""A worker's "measure" action: compile, check, then time the implementations of one case."""

import statistics
from collections.abc import Sequence
from typing import Any

import jax

from pallas_bench.case import footprint
from pallas_bench.measure import clocks, cuda, device, inputs, sampling
from pallas_bench.worker import binding, checking, rates
from pallas_bench.worker.binding import Job

MEMORY_FACTOR = 4  # Inputs, a widened copy for the reference, and the outputs under comparison.


def measure(jobs: list[Job]) -> None:
    case, here = jobs[0].case, device.probe()
    passed: dict[Job, sampling.Series] = {}
    for job in jobs:
        row, interpreted = job.row, job.variant.interpreted
        row.device = None if interpreted else here.kind
        row.gpu_id = cuda.own_uuid() if here.capability else None
        with job.running():
            _require_fit(job, here)
            fn, ms = checking.check(job)
            if row.status == "ok" and (job.options.time_interpreted or not interpreted):
                passed[job] = sampling.Series(fn, job.begin, [ms], [ms])
    clock = "wall_sync"  # Of a long job, whose one call was both checked and timed.
    if passed and not case.once:
        # Inputs that no row has seen, so that none can repeat an earlier answer.
        oracle = checking.Oracle(case, jobs[0].make_inputs())
        clock = _time(passed, oracle.given)
        for job, series in passed.items():
            with job.running():
                _check_again(job, series.call, oracle)
    for job, series in passed.items():
        if job.row.status == "ok":
            job.row.clock = clock
            rates.fill(job.row, series, here.card)
            rates.fill_counts(job.row, case, here.card)
    rates.fill_speedups([job.row for job in passed])


def _require_fit(job: Job, here: device.Device) -> None:
    case, size = job.case, footprint(job.case)
    if job.impl.missing:
        raise binding.Skipped(job.impl.missing)
    if job.variant.interpreted:
        return
    binding.require_memory(MEMORY_FACTOR * size, here.memory_bytes)
    if here.card or job.variant.however_slow or (case.flops < 2**28 and size < 2**24):
        return
    if device.estimate_seconds(case.flops, size) > case.slowest_call:
        raise binding.Skipped(f"a call would take over {case.slowest_call:g} s on this device")


def _check_again(job: Job, call: clocks.Rotating, oracle: checking.Oracle) -> None:
    """Carried arguments have moved on from the inputs, so they start afresh."""
    output = call.fn(*job.arguments(oracle.given)) if job.impl.carry else call()
    result = oracle.result(job, jax.block_until_ready(output))
    del output  # A model's may be too large to keep beside its reference's.
    oracle.judge(job, result, when="after timing, ")
    if job.row.failed:
        for name in job.impl.parts:
            job.row.extra.pop(f"{name}_ms", None)


def _time(passed: dict[Job, sampling.Series], given: Sequence[Any]) -> str:
    """Replaces each series' samples, and returns the clock that it used."""
    rotations: dict[Any, tuple[list[Sequence[Any]], str]] = {}
    parts: dict[tuple[Job, str], sampling.Series] = {}
    for job, series in passed.items():
        job.begin()
        impl, cold = job.impl, job.options.cache == "cold"
        if (shared := job if impl.carry else impl.prepare) not in rotations:
            cache_bytes = device.probe().cache_bytes if cold else None
            rotations[shared] = inputs.rotation(job.arguments(given), cache_bytes)
        sets, job.row.cache = jax.block_until_ready(rotations[shared])
        series.call = clocks.Rotating(series.call, sets, impl.carry)
        for name, part in () if job.row.interpreted else impl.parts.items():
            fn = part if impl.kind == "host" else jax.jit(part).lower(*sets[0]).compile()
            call = clocks.Rotating(fn, sets, 0)
            parts[job, name] = sampling.Series(call, job.begin)

    clock, fallback = sampling.sample([*passed.values(), *parts.values()], _schedule([*passed]))
    for job in passed if fallback else ():
        job.row.warnings.append(f"{fallback}; timed on the wall clock instead")
    for (job, name), series in parts.items():
        job.row.extra[f"{name}_ms"] = statistics.median(series.samples_ms)
    return clock


def _schedule(jobs: Sequence[Job]) -> sampling.Schedule:
    here, case, task = device.probe(), jobs[0].case, jobs[0].task
    on_gpu, traced = here.platform != "cpu", here.capability and not task.on_wall_clock
    max_seconds = task.options.max_time or (1.0 if on_gpu else 0.1)
    return sampling.Schedule(
        clock="cupti" if traced else "wall" if case.clock == "device" else case.clock,
        # A GPU needs time to reach the clocks that it holds under load.
        warmup_seconds=0.2 if on_gpu else 0.02,
        block_seconds=max(0.005, max_seconds / 50),
        max_seconds=max_seconds,
        rounds=task.options.benchmark_repetitions,
        on_gpu=on_gpu,
        seed=task.options.seed,
    )
