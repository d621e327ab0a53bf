"""A worker's "profile" action: a `jax.profiler` trace of each implementation of a case.

It runs in a process that has timed nothing, since CUPTI serves one profiler at a time.
"""

import functools
import re
from typing import Any

import jax

from pallas_bench.measure import clocks, device, inputs
from pallas_bench.results import file_name
from pallas_bench.worker import binding, messages

CALLS = 3
MAX_KERNELS = 10


def profile(jobs: list[binding.Job]) -> None:
    first, calls = jobs[0], []
    given = inputs.make(first.case, first.options.seed)
    for job in jobs:
        job.begin()
        impl, fn = job.impl, binding.bind(job)
        fn = fn if impl.kind == "host" else jax.jit(fn, donate_argnums=range(impl.carry))
        calls.append(clocks.Rotating(fn, [job.arguments(given)], impl.carry))
        jax.block_until_ready(calls[-1]())  # Compiling stays out of the trace.
    folder = first.task.folder / "profile" / file_name(first.row.suite) / file_name(first.row.case)
    with jax.profiler.trace(folder):
        for job, call in zip(jobs, calls, strict=True):
            job.begin()
            for step in range(CALLS):
                with jax.profiler.StepTraceAnnotation(job.row.impl, step_num=step):
                    jax.block_until_ready(call())
    for job, call in zip(jobs, calls, strict=True):
        job.begin()
        job.row.profile = {"folder": str(folder.relative_to(first.task.folder))}
        if device.probe().capability and job.impl.kind != "host":
            try:
                launches = clocks.traced_launches(functools.partial(clocks.wall_ms, call, CALLS))
                job.row.profile["kernels"] = by_kernel(launches)
            except clocks.ClockError as error:
                job.row.warn(f"no table of kernels: {error}")
                if not clocks.profiler_works():
                    job.tell(messages.ProfilerBroken())


def by_kernel(launches: list[clocks.Launch]) -> list[dict[str, Any]]:
    """Returns the costliest kernels of one call. Time that two share counts for the earlier."""
    times = clocks.busy_ms([launch[:2] for launch in launches], 1)
    kernels: dict[str, dict[str, Any]] = {}
    for launch, ms in zip(launches, times, strict=True):
        details = dict(re.findall(r"\b(regs|grid|block):(\S+)", launch.details))
        blank = {"name": launch.name, "launches": 0, "time_ms": 0, "share": 0, **details}
        kernel = kernels.setdefault(launch.name, blank)
        kernel["launches"] += 1 / CALLS
        kernel["time_ms"] += ms / CALLS
        kernel["share"] += ms / (sum(times) or 1)
    return sorted(kernels.values(), key=lambda kernel: -kernel["time_ms"])[:MAX_KERNELS]
