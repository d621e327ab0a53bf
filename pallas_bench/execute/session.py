"""One run, from the choice of device to the saved rows."""

import collections
import contextlib
import dataclasses
import math
import os
import pathlib
import signal
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pallas_bench.case import footprint
from pallas_bench.errors import UsageError
from pallas_bench.execute import context, devices, environment, planning
from pallas_bench.execute.baselines import Baseline
from pallas_bench.execute.cluster import ClusterPool
from pallas_bench.execute.selection import Selected
from pallas_bench.execute.this_process import ThisProcess
from pallas_bench.execute.worker import Pool, Stop, Worker
from pallas_bench.measure.device import Device, probe
from pallas_bench.options import Options
from pallas_bench.report.progress import Progress
from pallas_bench.results import Key, Row, store, verdicts
from pallas_bench.worker.tasks import Task

H100_MEMORY_BYTES = 80 * 2**30
OWN_TO_A_COPY = ("case", "stands_in_for", "title", "cpu_title", "repeat")


@dataclasses.dataclass(frozen=True)
class Session:
    planner: planning.Planner
    recorder: store.Recorder
    device_pool: Pool | ClusterPool | ThisProcess
    host_pool: Pool | ThisProcess
    progress: Progress
    stop: Stop
    baseline: store.Run | None = None

    def record(self, row: Row) -> None:
        self.recorder.add(row if row.failed else dataclasses.replace(row, repeat=None))

    def carry_out(self, agenda: planning.Agenda) -> None:
        """Times first and compiles afterwards, so that nothing competes with the timing.

        Tasks whose rows the recorder has already, from an interrupted run, are not repeated.
        """
        todo: dict[Key, set[str]] = {}
        for task in (*agenda.on_device, *agenda.on_host):
            for variant in task.variants:
                todo.setdefault(variant.row.key, set()).add(task.action)
        for copy in (copy for copies in agenda.copies.values() for copy in copies):
            todo.setdefault(copy.key, set()).add("measure")
        found: dict[str, dict[Key, Row]] = collections.defaultdict(dict)
        for row in self.recorder.run.rows:
            for action in todo.get(row.key, set()) - set(row.pending):
                found[action][row.key] = row
                todo[row.key].remove(action)

        def arrive(action: str, row: Row) -> None:
            if row.unfinished and row.key in found[action]:
                return  # An earlier attempt got further.
            found[action][row.key] = row
            if not row.unfinished:
                todo.get(row.key, set()).discard(action)
            ran = found["measure"].get(row.key) or found["verify"].get(row.key)
            whole = planning.combine(ran, found["compile"].get(row.key))
            self.record(dataclasses.replace(whole, pending=sorted(todo.get(row.key, ()))))
            for copy in agenda.copies.get(row.key, ()) if action == "measure" else ():
                own: Any = {name: getattr(copy, name) for name in OWN_TO_A_COPY}
                arrive(action, dataclasses.replace(row, **own, same_as=row.case))

        def needed(tasks: Sequence[Task]) -> list[Task]:
            return [t for t in tasks if any(t.action in todo[v.row.key] for v in t.variants)]

        self.recorder.reserve(agenda.order)
        for row in agenda.settled:
            arrive("measure", row)
        stages = (
            (self.device_pool, needed(agenda.on_device)),
            (self.host_pool, needed(agenda.on_host)),
        )
        self.progress.expect(sum(len(tasks) for _, tasks in stages))
        for pool, tasks in stages:
            for task, rows in pool.map(tasks):
                for row in rows:
                    arrive(task.action, row)
                self.progress.advance(rows)

    def measure_again(self, agenda: planning.Agenda, keys: Collection[Key]) -> list[Row]:
        """The cases that have these rows, in processes that have run nothing else."""
        tasks = [t for t in agenda.on_device if any(v.row.key in keys for v in t.variants)]
        return self._afresh(tasks)

    def profile(self, agenda: planning.Agenda) -> None:
        rows = {row.key: row for row in self.recorder.run.rows}
        tasks = [
            dataclasses.replace(task, action="profile", variants=variants)
            for task in agenda.on_device
            if (variants := tuple(v for v in task.variants if verdicts.timed(rows.get(v.row.key))))
        ]
        for traced in self._afresh(tasks):
            row = rows[traced.key]
            failure = [] if traced.status == "ok" else [f"no profile: {traced.message}"]
            warnings = [*row.warnings, *traced.warnings, *failure]
            self.record(dataclasses.replace(row, warnings=warnings, profile=traced.profile))

    def _afresh(self, tasks: Sequence[Task]) -> list[Row]:
        self.device_pool.restart()
        self.progress.expect(len(tasks))
        found = []
        for _, rows in self.device_pool.map(tasks):
            found += rows
            self.progress.advance(rows)
        return found


@contextlib.contextmanager
def open_session(
    selected: Sequence[Selected], options: Options, progress: Progress
) -> Iterator[Session]:
    """Finds the device and makes the run folder. A run that is refused leaves no folder."""
    stop = Stop(time.monotonic() + (options.budget or math.inf))
    given = Baseline.at(options.baseline, options.resume) if options.baseline else None
    with contextlib.ExitStack() as stack:
        resumed = pathlib.Path(options.resume) if options.resume else None
        logdir = resumed.parent if resumed else pathlib.Path(os.path.expanduser(options.logdir))
        early_log = store.start_log(logdir)
        stack.callback(early_log.unlink, missing_ok=True)
        device_pool, device = devices.open_pool(options, early_log, progress)
        stack.callback(device_pool.close)
        _check_fit(selected, options, device)
        described = context.describe(device, options, [one.source for one in selected])
        baseline = None
        if given:
            planned = planning.Planner(device, options, logdir).agenda(selected).rows
            baseline = given.for_run(store.Run(described, planned), options.force)

        folder = resumed or store.create_folder(logdir, described["commit"])
        stack.enter_context(store.in_use(folder))
        fresh = store.Run(described | {"run": folder.name, "finished": False}, [])
        if baseline:
            fresh.context["gate"] = verdicts.Standing.UNDECIDED  # So it stays, if it is killed.
        earlier = store.load(folder) if resumed else fresh
        context.check_resumable(earlier.context, described)
        log = folder / "log.txt"
        if log.exists():
            device_pool.restart()  # An open file can be renamed, but not merged into another.
        else:
            early_log.rename(log)
        device_pool.join_run(log, stop)
        progress.log_to(log)
        timed_before = {row.key for row in baseline.rows if verdicts.timed(row)} if baseline else ()
        session = Session(
            planning.Planner(device, options, folder.resolve(), timed_before),
            # A suite that was left out may have its download by now.
            store.Recorder(folder, earlier.context, [r for r in earlier.rows if not r.left_out]),
            device_pool,
            Pool([Worker(launch, log, stop) for launch in environment.host_workers(options)]),
            progress,
            stop,
            baseline,
        )
        stack.callback(session.host_pool.close)
        stack.enter_context(_stopping_on_signals(stop))
        try:
            yield session
        except BaseException:
            stop.interrupted.set()
            raise


@contextlib.contextmanager
def local_session(one: Selected, options: Options, progress: Progress) -> Iterator[Session]:
    """For one case in this process. Its folder goes when it ends."""
    device, pool = probe(), ThisProcess(one.case)
    _check_fit([one], options, device)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        recorder = store.Recorder(folder, context.describe(device, options, []))
        planner = planning.Planner(device, options, folder)
        yield Session(planner, recorder, pool, pool, progress, Stop())


def _check_fit(selected: Sequence[Selected], options: Options, device: Device) -> None:
    if options.time_interpreted and device.platform != "cpu":
        raise UsageError("--time_interpreted is a rehearsal on the CPU; add --device=cpu")
    if options.card not in ("auto", (card := options.target(device.card)).name):
        raise UsageError(
            f"--card={options.card}, but this machine's is {card.name}; add --device=cpu to "
            f"compile and emulate for {options.card}"
        )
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
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
        numbers.append(signal.SIGHUP)
    before = [signal.signal(number, lambda *_: stop.interrupted.set()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
