"""A fake H100: real JAX on the CPU, with the profiler's output and NVML faked.

Fixtures install the parts in a test's own process. `variables` gives a whole command the card: its
device workers then run Pallas kernels in the emulator, and every case has its stand-in's size.
"""

import contextlib
import dataclasses
import os
import pathlib
import signal
import sys
import time
import types

import jax

from pallas_bench import suites
from pallas_bench.case import tree_bytes
from pallas_bench.emulator import context
from pallas_bench.measure import clocks, cuda, device
from pallas_kernels import hardware

H100 = device.Device(
    platform="gpu",
    kind="fake H100",
    memory_bytes=80 * 2**30,
    cache_bytes=2**16,
    card=hardware.H100,
    capability=9.0,
)


class Cupti:
    """Writes a trace in the form of XLA's `cupti_collector.cc`, for JAX's own reader to parse.

    It fails as XLA's `cupti_error_manager.cc` does. An error is logged and never raised, and every
    later call in the process is ignored, so that each later trace has no GPU in it.

    Attributes:
      fault: "refused" is an error as a trace starts, and "cut short" one after some kernels.
        "crash" and "hang" come as a trace stops, where XLA calls `cuptiFinalize`. "late crash"
        comes from the first launch of a function that was not traced.
    """

    def __init__(self, fault=None):
        self.fault, self.disabled, self.tracing = fault, False, False
        self.events, self.now, self.traces, self.traced_functions = [], 0, 0, []

    def install(self, patch):
        """Each call of a compiled function is then one kernel, at the card's bandwidth."""
        call_next = clocks.Rotating.__call__

        def call(rotating):
            output = call_next(rotating)
            if isinstance(rotating.fn, jax.stages.Compiled):
                self._called(rotating.fn, tree_bytes((rotating._sets[0], output)))
            return output

        patch(jax.profiler, "trace", self.trace)
        patch(clocks.Rotating, "__call__", call)
        return self

    def _called(self, fn, byte_count):
        if self.tracing:
            self.traced_functions.append(fn)
        elif self.fault == "late crash" and self.traces and fn not in self.traced_functions:
            signal.raise_signal(signal.SIGSEGV)
        self.launch(0.002 + byte_count / (hardware.H100.sustained_gbps * 1e6))

    def launch(self, ms, early_ms=0):
        if self.tracing and self.fault == "cut short" and len(self.events) == 3:
            self._fail("cuptiActivityGetNextRecord: error 8: CUPTI_ERROR_OUT_OF_MEMORY")
        if self.tracing and not self.disabled:
            start = self.now - round(early_ms * 1e9)
            self.now = start + round(ms * 1e9)
            self.events.append((start, self.now - start))

    def _fail(self, message):
        said = "cuptiSubscribe: ignored due to a previous error." if self.disabled else message
        print(said, file=sys.stderr)
        self.disabled = True

    @contextlib.contextmanager
    def trace(self, folder, profiler_options=None):
        if self.fault == "refused":
            self._fail("cuptiSubscribe: error 39: CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED")
        self.events, self.now, self.tracing = [], 10**10, True
        self.traces += 1
        try:
            yield
        finally:
            self.tracing = False
        if self.fault == "crash":
            signal.raise_signal(signal.SIGSEGV)
        if self.fault == "hang":
            time.sleep(3600)
        text = self._gpu_plane() if self.events else 'planes { name: "Task Environment" }'
        data = jax.profiler.ProfileData.text_proto_to_serialized_xspace(text)
        pathlib.Path(folder).mkdir(parents=True, exist_ok=True)
        pathlib.Path(folder, "host.xplane.pb").write_bytes(data)

    def _gpu_plane(self):
        def line(number, name, events, stat):
            stats = f'stats {{ metadata_id: {stat} str_value: "details" }}'
            listed = (
                f"events {{ metadata_id: 1 offset_ps: {start} duration_ps: {length} {stats} }}"
                for start, length in events
            )
            return f'lines {{ id: {number} name: "{name}" {" ".join(listed)} }}'

        return f"""planes {{
            name: "/device:GPU:0"
            {line(1, "Stream #13(Compute)", self.events, stat=1)}
            {line(2, "Stream #14(MemcpyH2D)", [(0, 10**12)], stat=2)}
            {line(3, "XLA Ops", self.events, stat=1)}
            event_metadata {{ key: 1 value {{ id: 1 name: "kernel" }} }}
            stat_metadata {{ key: 1 value {{ id: 1 name: "kernel_details" }} }}
            stat_metadata {{ key: 2 value {{ id: 2 name: "memcpy_details" }} }}
        }}"""


def pynvml():
    """Without `nvmlDeviceGetCurrentClocksThrottleReasons`, which NVIDIA has deprecated."""
    return types.SimpleNamespace(
        NVMLError=type("NVMLError", (Exception,), {}),
        NVML_CLOCK_SM=1,
        NVML_CLOCK_MEM=2,
        nvmlInit=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.1",
        nvmlDeviceGetHandleByUUID={"GPU-a": 0, "GPU-b": 7}.get,
        nvmlDeviceGetClockInfo=lambda handle, kind: {1: 1700 + handle, 2: 2619}[kind],
        nvmlDeviceGetCurrentClocksEventReasons=lambda handle: 0x4,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [object()],
    )


def variables(folder, *processes, emulate=True):
    """The environment in which a command finds the card. It keeps its own files in `folder`.

    Args:
      processes: What each device worker finds, in the order that they start: "sound", one of
        `Cupti`'s faults, or "no card". The last holds for all later ones.
      emulate: False saves a second in each worker, where no row is a Pallas kernel.
    """
    site = pathlib.Path(folder, "fake_card_site")
    site.mkdir()
    arguments = str(site), processes or ("sound",), emulate
    (site / "sitecustomize.py").write_text(f"import fake_card\nfake_card.install{arguments!r}\n")
    path = [str(site), os.path.dirname(__file__), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path)), "JAX_PLATFORMS": "cpu"}


def workers_started(folder):
    return len(list(pathlib.Path(folder, "fake_card_site").glob("*.started")))


_held = contextlib.ExitStack()  # For the life of the process.


def install(site, processes, emulate):
    """Runs as each Python process of the command starts."""
    load = suites.load
    suites.load = lambda *given: {name: _shrunk(case) for name, case in load(*given).items()}
    if "pallas_bench.worker.serve" not in sys.orig_argv or "--jax_platforms=cpu" in sys.orig_argv:
        return  # The parent, or a host worker.
    number = workers_started(os.path.dirname(site))
    pathlib.Path(site, f"{number}.started").touch()
    if (state := processes[min(number, len(processes) - 1)]) == "no card":
        return  # JAX comes up on the CPU, as it does when `cuInit` fails.
    card = dataclasses.replace(H100, ptxas=device.host().ptxas)
    device.probe, cuda.uuids = lambda: card, lambda: ("GPU-a",)
    sys.modules["pynvml"] = pynvml()
    Cupti(state).install(setattr)
    if emulate:
        _held.enter_context(context.emulate("h100"))


def _shrunk(case):
    """A stand-in's kernels take their configs from the full size."""
    if not case.stand_in:
        return case
    configs = {impl.name: {"tunable": impl.tunable, "config": impl.config} for impl in case.impls}
    impls = [dataclasses.replace(x, **configs.get(x.name, {})) for x in case.stand_in.impls]
    return dataclasses.replace(case.stand_in, name=case.name, impls=impls)
