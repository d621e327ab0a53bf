"""Turns the chosen variants into tasks, according to what this machine can run.

A card from Ampere on checks and times every row. On any other machine, a Pallas row is compiled
at full size and emulated at a small one, and only the other rows are timed. Either way, kernels and
their baselines are compiled afterwards, for their predicted times.
"""

import dataclasses
import functools
import itertools
import pathlib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax

from pallas_bench.case import (
    BASELINE,
    Case,
    Impl,
    Peer,
    impl_named,
    inputs_hash,
    is_small,
    named_after,
    sized,
    stand_in_of,
)
from pallas_bench.codegen import compiler
from pallas_bench.emulator import context
from pallas_bench.execute import selection
from pallas_bench.execute.selection import Variant
from pallas_bench.measure.device import Device
from pallas_bench.options import Options, as_list_flag
from pallas_bench.results import Key, Row
from pallas_bench.results.plain import strict_json
from pallas_bench.results.prediction import Prediction
from pallas_bench.results.rows import Action
from pallas_bench.suites import FLAGS, SUITES, LeftOut, headlines, own_shapes
from pallas_bench.suites.peers.library import Library
from pallas_bench.suites.shapes import FORMS
from pallas_bench.worker.tasks import Task
from pallas_kernels import hardware
from pallas_kernels.tuning import identity_of

ROWS_PER_HOST_TASK = 4
CPU_SECONDS = 6  # The timing that a run's rows share on a CPU, unless `--max_time` is given.
# The fields of a `Case` or an `Impl` that affect neither the times of its rows nor their checks.
NO_BEARING_ON_A_ROW = ("name", "title", "cpu_title", "impls", "stand_in", "on_cpu")


@dataclasses.dataclass
class RunPlan:
    """All the work of one run.

    Attributes:
      on_device: The tasks for the workers that have the device. They run first.
      on_host: The tasks that only compile, emulate or interpret.
      settled: The rows that need no work, such as those that are skipped.
      order: The order of the rows in the results.
      copies: Without a card, identical work is timed once. For the key of a row that is timed,
        these are the rows of other cases that take its result.
    """

    on_device: list[Task] = dataclasses.field(default_factory=list)
    on_host: list[Task] = dataclasses.field(default_factory=list)
    settled: list[Row] = dataclasses.field(default_factory=list)
    order: list[Key] = dataclasses.field(default_factory=list)
    copies: dict[Key, list[Row]] = dataclasses.field(default_factory=dict)
    _rows_by_work: dict[object, Sequence[Row]] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        """The run's rows, as they are before any work is done."""
        tasks = (*self.on_device, *self.on_host)
        return [*self.settled, *(row for task in tasks for row in task.rows)]

    def reserve(self, *rows: Row) -> None:
        """Gives these rows the next places in the results."""
        self.order += [row.key for row in rows]

    def time_once(self, case: Case, task: Task) -> None:
        """Adds a task, unless an earlier one does the same work. Its rows then become copies."""
        impls = [impl_named(case, row.impl_name) for row in task.rows]
        configs = {row.impl: row.config for row in task.rows}
        work = task.origin.suite, inputs_hash(case), _identity([case, impls, configs])
        if originals := self._rows_by_work.get(work):
            for original, copy in zip(originals, task.rows, strict=True):
                self.copies.setdefault(original.key, []).append(copy)
        else:
            self._rows_by_work[work] = task.rows
            self.on_device.append(task)


def _identity(x: object) -> object:
    """Returns a key that is equal for cases, or `Impl`s, that must give the same rows.

    An object of an unknown type, such as a function, equals only itself.
    """
    if isinstance(x, Case | Impl):
        return _identity({k: v for k, v in vars(x).items() if k not in NO_BEARING_ON_A_ROW})
    if isinstance(x, functools.partial):
        return _identity(["partial", x.func, x.args, x.keywords])
    if isinstance(x, Mapping):
        return _identity(list(x.items()))
    if isinstance(x, list | tuple):
        return tuple(map(_identity, x))
    by_value = isinstance(x, str | int | float | jax.ShapeDtypeStruct)
    return (type(x), x) if by_value else id(x)


@dataclasses.dataclass(frozen=True)
class Planner:
    """Makes the rows and the tasks of a run on one device."""

    device: Device
    options: Options
    folder: pathlib.Path
    timed_before: Collection[Key] = ()  # The rows that have a time in the gate's baseline.

    @property
    def card(self) -> hardware.Card:
        """The card that rows are compiled for, and that their configs are chosen for."""
        return self.options.target(self.device.card)

    def runs(self, impl: Impl) -> bool:
        """Whether the device itself can run this implementation."""
        return impl.kind != "pallas" or self.device.card is not None

    def row(self, variant: Variant, small: Case | None = None, interpreted: bool = False) -> Row:
        """Returns the blank row of a variant, at full size or on the smaller case `small`."""
        case = small or variant.case
        impl = impl_named(case, variant.impl.name)
        spells_overrides = variant.name != impl.name
        peer = variant.origin.built_in and isinstance(variant.impl, Peer)
        return Row(
            suite=variant.origin.suite,
            case=case.name,
            impl=variant.name,
            variant_of=impl.name if spells_overrides else None,
            overrides=variant.overrides if spells_overrides else None,
            config=variant.overrides or None,
            absence="left_out" if isinstance(case, LeftOut) else None,
            kind=impl.kind,
            peer=peer,
            must_check=not peer and self._must_check(variant, impl),
            stands_in_for=variant.case.name if small else None,
            interpreted=interpreted,
            shape=case.shape,
            title=case.title or None,
            cpu_title=case.cpu_title or None,
            inputs_hash=inputs_hash(case),
            precision=case.precision,
            flops=case.flops or None,
            bytes=impl.bytes or case.bytes or None,
            prediction=None if small else self._prediction_from_sizes(impl),
            note=impl.note,
            repeat=_repeat_command(variant, self.options),
            extra=strict_json(case.extra),
        )

    def _prediction_from_sizes(self, impl: Impl) -> Prediction | None:
        return impl.predict(self.card) if isinstance(impl, Library) and self.card.known else None

    def _must_check(self, variant: Variant, impl: Impl) -> bool:
        """Whether this is a user's own kernel, or one of ours at a user's own shape."""
        if impl.kind != "pallas" or not impl.interpret or impl.missing:
            return False
        if self.options.mode == "tune":  # A search fails only if a candidate is wrong.
            return False
        if not variant.origin.built_in:
            return True
        suite = variant.origin.suite
        return suite in FORMS and bool(own_shapes(self.options, suite))

    def task(self, action: Action, variant: Variant, rows: Sequence[Row]) -> Task:
        """Returns a task for rows of the case that `variant` belongs to."""
        case = variant.case
        donates = any(impl_named(case, row.impl_name).carry for row in rows)
        needs_wall_clock = case.clock != "device" or case.once or donates
        return Task(
            action=action,
            origin=variant.origin,
            case=case.name,
            rows=tuple(rows),
            card=self.card,
            options=self.options,
            folder=self.folder,
            on_wall_clock=action == "measure" and needs_wall_clock,
            data_parallel=case.data_parallel,
            # The estimate that skips slow rows is rough, and a gate must not lose a row to it.
            never_too_slow=frozenset(row.impl for row in rows if row.key in self.timed_before),
            by_kernel=action == "verify" and _is_checked_by_kernel(variant, rows[0]),
        )

    def plan(self, variants: Sequence[Variant]) -> RunPlan:
        plan, cases = RunPlan(), selection.by_case(variants)
        for of_case in cases:
            case = of_case[0].case
            if case.data_parallel and len(self.device.indices) < 2:
                if len(cases) == 1:  # It was asked for by name, so say why it has no result.
                    self._plan_skips(plan, of_case, "it needs several devices")
            elif all(impl.missing for impl in case.impls):
                self._plan_skips(plan, of_case)
            elif self.options.mode == "inspect":
                self._plan_inspect(plan, of_case)
            elif self.options.mode == "verify":
                self._plan_verify(plan, of_case)
            else:
                self._plan_bench(plan, of_case)
        if self.options.budget:
            for tasks in (plan.on_device, plan.on_host):
                tasks.sort(key=lambda task: headlines.rank(task.origin.suite, task.case))
        if self.device.platform == "cpu" and not self.options.max_time and plan.on_device:
            # A CPU's speed drifts over seconds, so a run with few rows times each for longer.
            share = CPU_SECONDS / sum(len(task.rows) for task in plan.on_device)
            options = dataclasses.replace(self.options, max_time=min(max(share, 0.1), 2.0))
            plan.on_device = [dataclasses.replace(task, options=options) for task in plan.on_device]
        return plan

    # Each of the methods below plans the variants of one case.

    def _plan_skips(self, plan: RunPlan, variants: Sequence[Variant], why: str = "") -> None:
        for variant in variants:
            row = self.row(variant).ended("skipped", why or str(variant.impl.missing))
            plan.reserve(row)
            plan.settled.append(row)

    def _plan_inspect(self, plan: RunPlan, variants: Sequence[Variant]) -> None:
        """Compiles each kernel and the baseline. The emulator then counts what a kernel does."""
        if not (kernels := _kernels(variants)):
            return
        for batch in itertools.batched([*kernels, *_baseline(variants)], ROWS_PER_HOST_TASK):
            task = self.task("compile", batch[0], [self.row(variant) for variant in batch])
            checks = tuple(check for variant in batch for check in self.checks(variant))
            plan.reserve(*task.rows)
            plan.on_host.append(dataclasses.replace(task, checks=checks))

    def checks(self, variant: Variant) -> Iterator[Task]:
        """Yields the tasks that check one kernel without a card."""
        impl = variant.impl
        if impl.kind != "pallas" or not self._emulates(impl) or interpreter_gap(impl, self.card):
            return
        if can_interpret(variant.case):
            small = self.row(variant, stand_in_of(variant.case), interpreted=True)
            yield self.task("measure", variant, [small])
        if compiler.available() and _needs_sample(variant):
            yield self.task("verify", variant, [self.row(variant, interpreted=True)])

    def _plan_verify(self, plan: RunPlan, variants: Sequence[Variant]) -> None:
        """Checks each kernel at full size and on its stand-in.

        Every row is a task of its own, since one may take minutes.
        """
        case = variants[0].case
        small = stand_in_of(case)
        suites_model = variants[0].origin.built_in and case.counts
        too_large = suites_model and (small or not can_interpret(case))
        for variant in _with_every_config(_kernels(variants)):
            full = self.row(variant, interpreted=not self.runs(variant.impl))
            plan.reserve(full)
            task = self.task("verify", variant, [full])
            if not full.interpreted:
                plan.on_device.append(task)
            elif too_large and not task.by_kernel:
                reason = "a whole model is emulated only as its stand-in"
                plan.settled.append(full.ended("skipped", reason))
            else:
                plan.on_host.append(task)

            if small and variant.impl.interpret:
                stand_in = self.row(variant, small, interpreted=True)
                plan.reserve(stand_in)
                if context.knows(self.card):
                    plan.on_host.append(self.task("verify", variant, [stand_in]))
                else:
                    reason = f"the emulator does not know {self.card.arch.name}"
                    plan.settled.append(stand_in.ended("skipped", reason))

    def _plan_bench(self, plan: RunPlan, variants: Sequence[Variant]) -> None:
        """Compiles each kernel, times what the device can run, and emulates what it cannot."""
        first, case = variants[0], variants[0].case
        platforms = {None, self.device.platform, "cuda" if self.device.capability else None}
        foreign = [variant for variant in variants if variant.impl.platform not in platforms]
        variants = [variant for variant in variants if variant not in foreign]
        runnable = [variant for variant in variants if self.runs(variant.impl)]
        cardless = [variant for variant in variants if not self.runs(variant.impl)]
        plan.reserve(*map(self.row, variants))
        if cardless:  # A library's predicted time is worth showing beside theirs.
            predicted = [one for one in foreign if self._prediction_from_sizes(one.impl)]
            self._plan_skips(plan, predicted, "it runs only on an NVIDIA card")

        compiled = _kernels(variants)
        if self._predicts_baseline(case):
            compiled += _baseline(variants)
        plan.on_host += self._host_tasks("compile", first, [*map(self.row, compiled)])

        # Each list holds the rows of one size, which are timed in the same rounds.
        on_cpu = self.device.platform == "cpu"
        timed = [[self.row(variant) for variant in runnable]]
        if on_cpu and (cpu_case := named_after(case, case.on_cpu)):
            timed = [[] if case.on_cpu is case.stand_in else self._rows_on(cpu_case, runnable)]
            plan.reserve(*timed[0])
        if (cardless or on_cpu) and (small := stand_in_of(case)):
            timed.append(self._rows_on(small, runnable))

        emulated = self._plan_small_checks(plan, cardless) if can_interpret(case) else []
        if self.options.time_interpreted:
            timed[-1] += emulated
        else:
            plan.on_host += self._host_tasks("measure", first, emulated)
        self._plan_full_size_checks(plan, cardless)

        plan.reserve(*timed[-1])
        for rows in filter(None, timed):
            task = self.task("measure", first, rows)
            # A baseline must be timed in the same rounds as its kernel, so it cannot be a copy.
            if self.device.card or any(row.kind == "pallas" for row in rows):
                plan.on_device.append(task)
            else:
                plan.time_once(sized(case, rows[0].case), task)

    def _predicts_baseline(self, case: Case) -> bool:
        """Whether a card matters to this case. One with no kernel may be meant for any device."""
        for_a_card = self.options.card != "auto" or any(x.kind == "pallas" for x in case.impls)
        return for_a_card and self.card.known and compiler.available() and not case.data_parallel

    def _plan_small_checks(self, plan: RunPlan, kernels: Sequence[Variant]) -> list[Row]:
        """Returns the rows that check these kernels without a card, on a stand-in if need be."""
        rows = []
        for variant in kernels:
            if not variant.impl.interpret:
                continue
            row = self.row(variant, stand_in_of(variant.case), interpreted=True)
            plan.reserve(row)
            if reason := interpreter_gap(variant.impl, self.card):
                plan.settled.append(row.ended("unsupported", reason))
            else:
                rows.append(row)
        return rows

    def _plan_full_size_checks(self, plan: RunPlan, kernels: Sequence[Variant]) -> None:
        for variant in kernels:
            if compiler.available() and self._emulates(variant.impl):
                task = self.task("verify", variant, [self.row(variant, interpreted=True)])
                if task.by_kernel or _needs_sample(variant):
                    plan.on_host.append(task)

    def _emulates(self, impl: Impl) -> bool:
        return bool(impl.interpret) and context.knows(self.card)

    def _rows_on(self, small: Case, variants: Sequence[Variant]) -> list[Row]:
        """Returns the rows of those variants whose `Impl` the smaller case has too."""
        names = {impl.name for impl in small.impls}
        return [self.row(variant, small) for variant in variants if variant.impl.name in names]

    def _host_tasks(self, action: Action, variant: Variant, rows: Sequence[Row]) -> list[Task]:
        batches = itertools.batched(rows, ROWS_PER_HOST_TASK)
        return [self.task(action, variant, batch) for batch in batches]


def _kernels(variants: Sequence[Variant]) -> list[Variant]:
    return [variant for variant in variants if variant.impl.kind == "pallas"]


def _baseline(variants: Sequence[Variant]) -> list[Variant]:
    """Returns the baseline's variant, if it is among these and XLA compiles it."""
    return [v for v in variants if v.name == BASELINE and v.impl.kind == "xla"]


def _with_every_config(variants: Sequence[Variant]) -> Iterator[Variant]:
    """Yields a variant for each config that an `Impl` lists, unless `--config` has chosen."""
    for variant in variants:
        impl = variant.impl
        if variant.overrides or not impl.configs:
            yield variant
            continue
        listed = (variant.fixing(identity_of(x) | dict(impl.config)) for x in impl.configs)
        default, *others = {one.name: one for one in listed}.values()
        yield dataclasses.replace(default, name=variant.name)
        yield from others


def interpreter_gap(impl: Impl, card: hardware.Card) -> str | None:
    """Returns why the interpreter cannot run a kernel, if the emulator cannot run it either."""
    emulated = compiler.available() and context.knows(card)
    return impl.interpret if isinstance(impl.interpret, str) and not emulated else None


def can_interpret(case: Case) -> bool:
    """Whether a case, or its stand-in, is small enough to run whole without a card."""
    return is_small(case) or case.stand_in is not None


def _needs_sample(variant: Variant) -> bool:
    """Whether the emulator runs a sample of the full size, to find faults that a stand-in hides.

    It does so for a user's kernels. The suites leave theirs to `--mode=verify`.
    """
    case = variant.case
    emulated_whole = is_small(case) and not case.stand_in
    return not (variant.origin.built_in or emulated_whole)


def _is_checked_by_kernel(variant: Variant, row: Row) -> bool:
    """Whether a row is that of a suite's whole model, at full size and without a card.

    Such a model is too large to emulate, and its stand-in's kernels choose other configs.
    """
    whole_model = variant.origin.built_in and bool(variant.case.counts and variant.case.stand_in)
    at_full_size = row.interpreted and not row.stands_in_for
    return whole_model and at_full_size and bool(variant.impl.interpret)


def combine(measured: Row | None, compiled: Row | None) -> Row:
    """Merges what running a row found with what compiling it found."""
    if not (measured and compiled):
        return next(row for row in (measured, compiled) if row)
    if measured.interpreted:
        if compiled.failed or compiled.status == "unsupported":
            return measured if measured.failed else compiled
        if measured.status in ("unsupported", "skipped") and compiled.code:
            row = dataclasses.replace(compiled)
            row.mark_unchecked(measured.message)
            if not row.counters:
                row.take_counts(measured)
            return row
    if (compiled.code or {}).get("overwritten_registers") and not measured.failed:
        return compiled  # It is a race, although the calls that were checked came out right.
    row = dataclasses.replace(measured, code=compiled.code, program_hash=compiled.program_hash)
    row.prediction = compiled.prediction or measured.prediction
    if compiled.counters:  # The simulator's, which cover the whole launch.
        row.take_counts(compiled)
    if compiled.inferred:  # A row that was too slow to time has not been traced.
        row.flops, row.precision, row.inferred = (
            compiled.flops,
            compiled.precision,
            compiled.inferred,
        )
    row.take_warnings(compiled)
    if compiled.failed:  # A timing stands, even if its code could not be read.
        row.warn(f"could not read its code: {compiled.message}")
    return row


def _repeat_command(variant: Variant, options: Options) -> str | None:
    """Returns the command that runs only this variant and its baseline, if any command can."""
    origin, case = variant.origin, variant.case
    if not origin.flag:
        return None
    impls = {variant.impl.name} | ({BASELINE} & {impl.name for impl in case.impls})
    command = [
        *("python", "-m", "pallas_bench.main", origin.flag),
        f"--benchmark_filter=^{re.escape(case.name)}$",
        f"--impls={as_list_flag(sorted(impls))}",
        *(f"--config={name}={value}" for name, value in variant.overrides.items()),
    ]
    suite = None if origin.file else SUITES.get(origin.suite)
    kept = set(suite.flags if suite else ())
    if suite and suite.case_flags:
        if suite.always_from_flags or own_shapes(options, origin.suite):
            command.append(f"--{suite.case_flags[0]}={case.shape}")
        else:
            kept -= set(suite.only_with_shapes)
        kept -= set(suite.case_flags)
    dropped = set(FLAGS) - kept
    command += [f for f in options.repeat_flags if f.lstrip("-").partition("=")[0] not in dropped]
    return shlex.join(command)
