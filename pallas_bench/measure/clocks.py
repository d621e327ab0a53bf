"""The two clocks: the host's, and the start and end of each kernel on the device."""

import itertools
import math
import pathlib
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

type Interval = tuple[float, float]  # A start and an end, in nanoseconds.


class Launch(NamedTuple):
    start_ns: float
    end_ns: float
    name: str
    details: str  # Such as "regs:168 static_shared:0 ... grid:132,1,1 block:384,1,1 occ_pct:18.75".


class ClockError(RuntimeError):
    """CUPTI gave no usable time."""


class Rotating:
    """Calls `fn` on each set of arguments in turn, feeding carried state back in."""

    def __init__(self, fn: Callable[..., Any], sets: Sequence[Sequence[Any]], carry: int) -> None:
        self.fn, self._sets, self._carry = fn, list(sets), carry
        self._next = 0

    def __call__(self) -> Any:
        index = self._next
        self._next = (index + 1) % len(self._sets)
        output = self.fn(*self._sets[index])
        if self._carry:
            self._sets[index] = (*output[: self._carry], *self._sets[index][self._carry :])
        return output


def wall_ms(call: Callable[[], Any], calls: int, wait_each: bool = False) -> float:
    """Returns the wall time of one call, with its dispatch, copies and gaps between launches."""
    start = time.perf_counter()
    output = None
    for _ in range(calls):
        output = call()
        if wait_each:
            _wait(output)
    _wait(output)
    return (time.perf_counter() - start) * 1e3 / calls


def _wait(output: Any) -> None:
    # The method is microseconds quicker than the function, which dispatch rates would show.
    if hasattr(output, "block_until_ready"):
        output.block_until_ready()
    else:
        jax.block_until_ready(output)


def traced_kernels(run: Callable[[], Any]) -> list[Interval]:
    """Returns the start and the end of each kernel that `run` launches. It must wait for them.

    Mosaic's own CUPTI timer gives only durations, which cannot show an overlap.
    """
    return [(launch.start_ns, launch.end_ns) for launch in traced_launches(run)]


def traced_launches(run: Callable[[], Any]) -> list[Launch]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    try:
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder, profiler_options=options):
                run()
            (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
            kernels = _launches_in(jax.profiler.ProfileData.from_file(str(file)))
    except Exception as error:
        # If a kernel is at fault, the check after timing meets the same error and reports it.
        raise ClockError(f"CUPTI failed: {error}") from error
    if not kernels:
        raise ClockError("CUPTI saw no kernel")
    return kernels


def profiler_works() -> bool:
    """Whether a trace of a call that is known to launch a kernel shows that kernel.

    XLA only logs an error from CUPTI, and then ignores CUPTI for the rest of the process. Every
    later trace is empty.
    """
    x = jax.device_put(np.ones(8, np.float32))
    call = Rotating(jax.jit(jnp.negative).lower(x).compile(), [[x]], carry=0)
    try:
        return bool(traced_kernels(lambda: wall_ms(call, 1)))
    except ClockError:
        return False


def _launches_in(profile: jax.profiler.ProfileData) -> list[Launch]:
    """Returns the kernels on every stream of a trace. Copies have no `kernel_details`."""
    planes = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    lines = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    events = (event for line in lines for event in line.events)
    details = ((event, dict(event.stats).get("kernel_details")) for event in events)
    return sorted(Launch(e.start_ns, e.end_ns, e.name, text) for e, text in details if text)


def busy_ms(kernels: Sequence[Interval], launches: int) -> list[float]:
    """Returns, for each call of `launches` kernels, the time in which any of them ran.

    With programmatic dependent launch, a kernel starts before the last has ended, even across
    calls. That time counts once, for the earlier kernel.
    """
    own, covered = [], -math.inf
    for start, end in kernels:
        own.append(max(0, end - max(start, covered)))
        covered = max(covered, end)
    return [sum(call) / 1e6 for call in itertools.batched(own, launches)]
