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

from pallas_bench.case import footprint
from pallas_bench.errors import UsageError
from pallas_bench.execute import context, devices, environment, planning, selection
from pallas_bench.execute.baselines import Baseline
from pallas_bench.execute.cluster import ClusterPool
from pallas_bench.execute.selection import Variant
from pallas_bench.execute.this_process import ThisProcess
from pallas_bench.execute.worker import Pool, Stop, Worker
from pallas_bench.measure.device import Device, probe
from pallas_bench.options import Options
from pallas_bench.report.progress import Progress
from pallas_bench.results import Key, Row, store, verdicts
from pallas_bench.results.rows import Action
from pallas_bench.worker.tasks import Task

H100_MEMORY_BYTES = 80 * 2**30


@dataclasses.dataclass(frozen=True)
class Session:
    """A run in progress: its workers, and the recorder of its rows."""

    planner: planning.Planner
    recorder: store.Recorder
    device_pool: Pool | ClusterPool | ThisProcess
    host_pool: Pool | ThisProcess
    progress: Progress
    stop: Stop
    baseline: store.Run | None = None

    def record(self, row: Row) -> None:
        self.recorder.add(row if row.failed else dataclasses.replace(row, repeat=None))

    def carry_out(self, plan: planning.RunPlan) -> None:
        """Times first and compiles afterwards, so that nothing competes with the timing.

        A resumed run does not repeat the tasks whose rows the recorder has already.
        """
        # A row may need several actions. `todo` has those that are left, and `found` has the form
        # in which each finished action returned the row.
        todo: dict[Key, set[Action]] = {}
        for task in (*plan.on_device, *plan.on_host):
            for row in task.rows:
                todo.setdefault(row.key, set()).add(task.action)
        for copy in (copy for copies in plan.copies.values() for copy in copies):
            todo.setdefault(copy.key, set()).add("measure")
        found: dict[Action, dict[Key, Row]] = collections.defaultdict(dict)
        for row in self.recorder.run.rows:
            for action in todo.get(row.key, set()) - set(row.pending):
                found[action][row.key] = row
                todo[row.key].remove(action)

        def arrive(action: Action, row: Row) -> None:
            if row.unfinished and row.key in found[action]:
                return  # An earlier attempt got further.
            found[action][row.key] = row
            if not row.unfinished:
                todo.get(row.key, set()).discard(action)
            ran = found["measure"].get(row.key) or found["verify"].get(row.key)
            whole = planning.combine(ran, found["compile"].get(row.key))
            self.record(dataclasses.replace(whole, pending=sorted(todo.get(row.key, ()))))
            if action == "measure":
                for copy in plan.copies.get(row.key, ()):
                    arrive(action, _with_result_of(copy, row))

        def needed(tasks: Sequence[Task]) -> list[Task]:
            return [t for t in tasks if any(t.action in todo[row.key] for row in t.rows)]

        self.recorder.reserve(plan.order)
        for row in plan.settled:
            arrive("measure", row)
        stages = (
            (self.device_pool, needed(plan.on_device)),
            (self.host_pool, needed(plan.on_host)),
        )
        self.progress.expect(sum(len(tasks) for _, tasks in stages))
        for pool, tasks in stages:
            for task, rows in pool.map(tasks):
                for row in rows:
                    arrive(task.action, row)
                self.progress.advance(rows)

    def measure_again(self, plan: planning.RunPlan, keys: Collection[Key]) -> list[Row]:
        """Times the cases that have these rows again, in processes that have run nothing else."""
        tasks = [task for task in plan.on_device if any(row.key in keys for row in task.rows)]
        return self._in_new_processes(tasks)

    def profile(self, plan: planning.RunPlan) -> None:
        """Adds a trace to each row that was timed."""
        rows = {row.key: row for row in self.recorder.run.rows}
        tasks = [
            dataclasses.replace(task, action="profile", rows=timed)
            for task in plan.on_device
            if (timed := tuple(row for row in task.rows if verdicts.timed(rows.get(row.key))))
        ]
        for traced in self._in_new_processes(tasks):
            row = rows[traced.key]
            failure = [] if traced.status == "ok" else [f"no profile: {traced.message}"]
            warnings = [*row.warnings, *traced.warnings, *failure]
            self.record(dataclasses.replace(row, warnings=warnings, profile=traced.profile))

    def _in_new_processes(self, tasks: Sequence[Task]) -> list[Row]:
        self.device_pool.restart()
        self.progress.expect(len(tasks))
        found = []
        for _, rows in self.device_pool.map(tasks):
            found += rows
            self.progress.advance(rows)
        return found


def _with_result_of(copy: Row, measured: Row) -> Row:
    """Returns the measured row, under the names of another case that does the same work."""
    return dataclasses.replace(
        measured,
        case=copy.case,
        stands_in_for=copy.stands_in_for,
        title=copy.title,
        cpu_title=copy.cpu_title,
        repeat=copy.repeat,
        same_as=measured.case,
    )


@contextlib.contextmanager
def open_session(
    variants: Sequence[Variant], options: Options, progress: Progress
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
        _check_fit(variants, options, device)
        origins = [of_case[0].origin for of_case in selection.by_case(variants)]
        described = context.describe(device, options, origins)
        baseline = None
        if given:
            planned = planning.Planner(device, options, logdir).plan(variants).rows
            baseline = given.for_run(store.Run(described, planned), options.force)

        folder = resumed or store.create_folder(logdir, described["commit"])
        stack.enter_context(store.in_use(folder))
        fresh = store.Run(described | {"run": folder.name, "finished": False}, [])
        if baseline:
            fresh.context["gate"] = verdicts.Standing.UNDECIDED  # A killed run keeps this.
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
def local_session(
    variants: Sequence[Variant], options: Options, progress: Progress
) -> Iterator[Session]:
    """Opens a session for one case in this process. Its folder is removed when it ends."""
    device, pool = probe(), ThisProcess(variants[0].case)
    _check_fit(variants, options, device)
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        recorder = store.Recorder(folder, context.describe(device, options, []))
        planner = planning.Planner(device, options, folder)
        yield Session(planner, recorder, pool, pool, progress, Stop())


def _check_fit(variants: Sequence[Variant], options: Options, device: Device) -> None:
    if options.time_interpreted and device.platform != "cpu":
        raise UsageError("--time_interpreted is a rehearsal on the CPU; add --device=cpu")
    if options.card not in ("auto", (card := options.target(device.card)).name):
        raise UsageError(
            f"--card={options.card}, but this machine's is {card.name}; add --device=cpu to "
            f"compile and emulate for {options.card}"
        )
    most = max(device.memory_bytes, H100_MEMORY_BYTES)
    for variant in variants:
        if (needed := footprint(variant.case)) > most:
            raise UsageError(
                f"{variant.case.name} needs {needed:,} bytes for its inputs and output; "
                f"neither this device nor an H100 has more than {most:,}"
            )


@contextlib.contextmanager
def _stopping_on_signals(stop: Stop) -> Iterator[None]:
    """Makes Ctrl-C, or the cancelling of a CI job, end the run cleanly with what it has."""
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
