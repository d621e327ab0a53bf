"""One run, from the choice of device to the saved rows."""

import contextlib
import dataclasses
import math
import pathlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence

from pallas_bench.case import footprint
from pallas_bench.errors import UsageError
from pallas_bench.execute import environment, planning
from pallas_bench.execute.pool import Pool
from pallas_bench.execute.selection import Selected
from pallas_bench.execute.worker import Stop, Worker, WorkerFailure
from pallas_bench.measure import device as devices
from pallas_bench.options import Options
from pallas_bench.report.progress import Progress
from pallas_bench.results import context, store
from pallas_bench.results.rows import Key, Row

H100_MEMORY_BYTES = 80 * 2**30
INSTALL_CUDA = (
    'install its CUDA support: `uv run --extra cuda ...` or `pip install ".[cuda]"` '
    "(the extra is `cuda12` for drivers older than 580)"
)


@dataclasses.dataclass(frozen=True)
class Session:
    planner: planning.Planner
    recorder: store.Recorder
    device_pool: Pool
    host_pool: Pool
    progress: Progress
    stop: Stop

    def record(self, row: Row) -> None:
        self.recorder.add(row if row.failed else dataclasses.replace(row, repeat=None))

    def carry_out(self, agenda: planning.Agenda) -> None:
        """Times first and compiles afterwards, so that nothing competes with the timing."""
        found: dict[str, dict[Key, Row]] = {"measure": {}, "compile": {}}

        def arrive(action: str, row: Row) -> None:
            found[action][row.key] = row
            self.record(planning.combine(*(rows.get(row.key) for rows in found.values())))

        self.recorder.reserve(agenda.order)
        for row in agenda.settled:
            arrive("measure", row)
        self.progress.expect(len(agenda.on_device) + len(agenda.on_host))
        for pool, tasks in ((self.device_pool, agenda.on_device), (self.host_pool, agenda.on_host)):
            for task, rows in pool.map(tasks):
                for row in rows:
                    arrive(task.action, row)
                self.progress.advance(rows)


@contextlib.contextmanager
def open_session(
    selected: Sequence[Selected], options: Options, progress: Progress
) -> Iterator[Session]:
    """Finds the device and makes the run folder. A run that is refused leaves no folder."""
    stop = Stop(time.monotonic() + (options.budget or math.inf))
    with contextlib.ExitStack() as stack:
        logdir = pathlib.Path(options.logdir).expanduser()
        early_log = store.start_log(logdir)
        stack.callback(early_log.unlink, missing_ok=True)
        worker, device = _open_device(options, early_log, progress)
        stack.callback(worker.close)
        _check_fit(selected, options, device)

        described = context.describe(device, options)
        folder = store.create_folder(logdir, described["commit"])
        log = folder / "log.txt"
        worker.join_run(log, stop)
        progress.log_to(log)
        session = Session(
            planning.Planner(device, options, folder.resolve()),
            store.Recorder(folder, described | {"run": folder.name}),
            Pool([worker]),
            Pool([Worker(launch, log, stop) for launch in environment.host_workers(options)]),
            progress,
            stop,
        )
        stack.callback(session.recorder.save)
        stack.callback(session.device_pool.close)
        stack.callback(session.host_pool.close)
        stack.enter_context(_stopping_on_signals(stop))
        try:
            yield session
        except BaseException:
            stop.interrupted.set()
            raise


def _open_device(
    options: Options, log: pathlib.Path, progress: Progress
) -> tuple[Worker, devices.Device]:
    def attempt(on_cpu: bool) -> tuple[Worker, devices.Device]:
        worker = Worker(environment.device_worker(options, on_cpu), log, Stop())
        return worker, worker.device()

    if options.mode == "inspect" and options.device != "gpu":  # It runs nothing on a device.
        return Worker(environment.device_worker(options, True), log, Stop()), devices.host()
    cause = ""
    if options.device != "cpu":
        try:
            worker, device = attempt(on_cpu=False)
            if device.platform != "cpu" or not (
                options.time_interpreted or options.device == "gpu"
            ):
                if device.platform == "cpu":
                    _warn_of_unused_card(progress, cause)
                return worker, device
            worker.close()
        except WorkerFailure as failure:
            cause = f" ({failure.message})"
        if options.device == "gpu":
            advice = INSTALL_CUDA if devices.nvidia_present() else "it sees no NVIDIA card either"
            raise UsageError(f"--device=gpu, but JAX found no GPU{cause}; {advice}")
        _warn_of_unused_card(progress, cause)
    try:
        return attempt(on_cpu=True)
    except WorkerFailure as failure:
        raise UsageError(f"JAX could not start: {failure.message}") from None


def _warn_of_unused_card(progress: Progress, cause: str) -> None:
    if devices.nvidia_present():
        progress.warn(
            f"THIS MACHINE HAS AN NVIDIA CARD THAT JAX IS NOT USING{cause}. Everything below "
            f"runs on the CPU. Unless you meant that, {INSTALL_CUDA}."
        )


def _check_fit(selected: Sequence[Selected], options: Options, device: devices.Device) -> None:
    if options.time_interpreted and device.platform != "cpu":
        raise UsageError("--time_interpreted is a rehearsal on the CPU; add --device=cpu")
    most = max(device.memory_bytes, H100_MEMORY_BYTES)
    for one in selected:
        if (needed := footprint(one.case)) > most:
            raise UsageError(
                f"{one.case.name} needs {needed:,} bytes for its inputs and output; "
                f"neither this device nor an H100 has more than {most:,}"
            )


@contextlib.contextmanager
def _stopping_on_signals(stop: Stop) -> Iterator[None]:
    """Ctrl-C, or a CI job's cancellation, ends the run in order and keeps what was measured."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda *_: stop.interrupted.set()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
