"""A worker's "measure" action: compile, check, then time the implementations of one case."""

import copy
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_bench.case import CacheState, Clock, footprint
from pallas_bench.measure import clocks, cuda, device, inputs, sampling
from pallas_bench.worker import binding, checking, messages, rates
from pallas_bench.worker.binding import Job

MEMORY_FACTOR = 4  # Inputs, a widened copy for the reference, and the outputs under comparison.
FALLBACK = "timed on the wall clock instead"

# The samples of each of an `Impl`'s `parts`, by its job and its name.
type Parts = dict[tuple[Job, str], sampling.Series]


def measure(jobs: list[Job]) -> None:
    case, here = jobs[0].case, device.probe()
    passed: dict[Job, sampling.Series] = {}
    for job in jobs:
        row, interpreted = job.row, job.row.interpreted
        if not interpreted:
            row.device, row.platform = here.kind, here.platform
        row.gpu_id = cuda.own_uuid() if here.capability else None
        with job.running():
            _require_fit(job, here)
            fn, ms = checking.check(job)
            if row.status == "ok" and (other := _other_device(fn)):
                row.status = "error"
                row.message = f"its arrays are on {other}, but the run's times are {here.kind}'s"
            if row.status == "ok" and (job.options.time_interpreted or not interpreted):
                passed[job] = sampling.Series(fn, job.begin, [ms], [ms])
    if case.once:  # A long job, whose one call was both checked and timed.
        _fill_times(passed, {}, "wall_sync")
    elif passed:
        _time(passed, jobs)


def _time(passed: dict[Job, sampling.Series], jobs: list[Job]) -> None:
    """Times the rows that passed their check, on the wall clock and then with the profiler.

    The profiler may crash the process, so the parent first gets the rows with their wall times.
    """
    tell = jobs[0].tell
    # Inputs that no row has seen, so that none can repeat an earlier answer.
    checker = checking.Checker(jobs[0].case, jobs[0].make_inputs())
    parts, schedule = _rotate(passed, checker.given), _schedule([*passed])
    every_series = [*passed.values(), *parts.values()]
    order = sampling.sample(every_series, schedule)
    _check_again(passed, checker)
    if schedule.clock != "cupti":
        _fill_times(passed, parts, schedule.clock)
        return

    unfilled = {job: copy.deepcopy(job.row) for job in passed}
    _fill_times(passed, parts, "wall")
    tell(messages.TraceStarting([job.row for job in jobs]))
    for job, row in unfilled.items():
        job.row = row

    try:
        sampling.sample_on_device(every_series, order)
        failure = None
    except clocks.ClockError as error:
        failure = str(error)
    if failure and not clocks.profiler_works():
        failure += ", and it has stopped working in this process (the log has XLA's messages)"
        tell(messages.ProfilerBroken())
    tell(messages.TraceEnded())
    _check_again(passed, checker)
    for job in passed if failure else ():
        job.row.warn(f"{failure}; {FALLBACK}")
    _fill_times(passed, parts, "wall" if failure else "cupti")


def _fill_times(passed: dict[Job, sampling.Series], parts: Parts, clock: Clock) -> None:
    card = device.probe().card
    for job, series in passed.items():
        if job.row.status == "ok":
            job.row.clock = clock
            rates.fill(job.row, series, card)
            rates.fill_counts(job.row, job.case, card)
    for (job, name), series in parts.items():
        if job.row.status == "ok":
            job.row.extra[f"{name}_ms"] = statistics.median(series.samples_ms)
    rates.fill_speedups([job.row for job in passed])


def _other_device(fn: Callable[..., Any]) -> str | None:
    """Returns the kind of device that `fn` runs on, if it is not the run's own.

    JAX runs a function where its arguments are, or on `jax.default_device`.
    """
    shardings = jax.tree.leaves(fn.output_shardings) if isinstance(fn, jax.stages.Compiled) else []
    kinds = {one.device_kind for sharding in shardings for one in sharding.device_set}
    return min(kinds - {device.largest().device_kind}, default=None)


def _require_fit(job: Job, here: device.Device) -> None:
    """Raises `Skipped` if a row lacks a package, or is too large or too slow for this device."""
    case, size = job.case, footprint(job.case)
    if job.impl.missing:
        raise binding.Skipped(job.impl.missing)
    if job.row.interpreted:
        return
    binding.require_memory(MEMORY_FACTOR * size, here.memory_bytes)
    surely_quick = case.flops < 2**28 and size < 2**24
    if here.card or surely_quick or job.row.impl in job.task.never_too_slow:
        return
    if device.estimate_seconds(case.flops, size) > case.slowest_call:
        raise binding.Skipped(f"a call would take over {case.slowest_call:g} s on this device")


def _check_again(passed: dict[Job, sampling.Series], checker: checking.Checker) -> None:
    """Judges each row again after timing. Carried arguments start again from the inputs."""
    for job, series in passed.items():
        if job.row.status != "ok":
            continue
        with job.running():
            call = series.call
            assert isinstance(call, clocks.Rotating)
            output = call.fn(*job.arguments(checker.given)) if job.impl.carry else call()
            result = checker.result(job, jax.block_until_ready(output))
            del output  # A model's may be too large to keep beside its reference's.
            checker.judge(job, result, when="after timing, ")
            del result


def _rotate(passed: dict[Job, sampling.Series], given: Sequence[Any]) -> Parts:
    """Makes each series call on rotating inputs. Returns a series for each part of an `Impl`."""
    rotations: dict[object, tuple[list[Sequence[Any]], CacheState]] = {}
    parts: Parts = {}
    for job, series in passed.items():
        job.begin()
        impl, cold = job.impl, job.options.cache == "cold"
        # Rows that prepare their inputs alike share buffers, unless they donate them.
        if (shared := job if impl.carry else impl.prepare) not in rotations:
            cache_bytes = device.probe().cache_bytes if cold else None
            rotations[shared] = inputs.rotation(job.arguments(given), cache_bytes)
        sets, job.row.cache = jax.block_until_ready(rotations[shared])
        series.call = clocks.Rotating(series.call, sets, impl.carry)
        for name, part in () if job.row.interpreted else impl.parts.items():
            fn = part if impl.kind == "host" else jax.jit(part).lower(*sets[0]).compile()
            call = clocks.Rotating(fn, sets, 0)
            parts[job, name] = sampling.Series(call, job.begin)
    return parts


def _schedule(jobs: Sequence[Job]) -> sampling.Schedule:
    here, case, task = device.probe(), jobs[0].case, jobs[0].task
    on_gpu, traced = here.platform != "cpu", here.capability and task.wants_device_clock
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
