"""Decides what each machine does with each row, so that every machine reports something true."""

import dataclasses
import functools
import itertools
import pathlib
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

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
from pallas_bench.execute.selection import Pick, Selected, variant_name
from pallas_bench.measure.device import Device
from pallas_bench.options import Options, as_list_flag
from pallas_bench.results import Key, Row
from pallas_bench.results.plain import strict_json
from pallas_bench.suites import FLAGS, SUITES, LeftOut, Origin, headlines, own_shapes
from pallas_bench.suites.shapes import FORMS
from pallas_bench.worker.tasks import Task, Variant
from pallas_kernels import hardware
from pallas_kernels.tuning import identity_of

VARIANTS_PER_HOST_TASK = 4
CPU_SECONDS = 6
# Fields of a `Case` that neither its rows' times nor their checks depend on.
NO_BEARING_ON_A_ROW = ("name", "title", "cpu_title", "impls", "stand_in", "on_cpu")


@dataclasses.dataclass
class Agenda:
    on_device: list[Task] = dataclasses.field(default_factory=list)
    on_host: list[Task] = dataclasses.field(default_factory=list)
    settled: list[Row] = dataclasses.field(default_factory=list)
    order: list[Key] = dataclasses.field(default_factory=list)
    # By the key of a row that a CPU times, the rows of other cases that are the very same work.
    copies: dict[Key, list[Row]] = dataclasses.field(default_factory=dict)
    _timed: dict[Any, Sequence[Variant]] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        """As they are before any work is done."""
        tasks = (*self.on_device, *self.on_host)
        return [*self.settled, *(variant.row for task in tasks for variant in task.variants)]

    def is_repeat(self, case: Case, variants: Sequence[Variant]) -> bool:
        """Whether the very same work is timed and judged already. If so, notes copies."""
        impls = [impl_named(case, variant.impl) for variant in variants]
        configs = {variant.row.impl: variant.config for variant in variants}
        key = variants[0].row.suite, inputs_hash(case), _identity([case, impls, configs])
        if (first := self._timed.setdefault(key, variants)) is not variants:
            for source, copy in zip(first, variants, strict=True):
                self.copies.setdefault(source.row.key, []).append(copy.row)
        return first is not variants


def _identity(x: Any) -> object:
    """Equal for cases, or `Impl`s, that must give the same rows. An unknown object is itself."""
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
    device: Device
    options: Options
    folder: pathlib.Path
    timed_before: Collection[Key] = ()

    @property
    def card(self) -> hardware.Card:
        """The card that rows are compiled for, and their configs chosen for."""
        return self.options.target(self.device.card)

    def runs(self, impl: Impl) -> bool:
        return impl.kind != "pallas" or self.device.card is not None

    def variant(
        self, one: Selected, pick: Pick, small: Case | None = None, interpreted: bool = False
    ) -> Variant:
        case, named = small or one.case, pick.name != pick.impl.name
        impl = impl_named(case, pick.impl.name)
        peer = one.source.built_in and isinstance(pick.impl, Peer)
        row = Row(
            suite=one.source.suite,
            case=case.name,
            impl=pick.name,
            variant_of=impl.name if named else None,
            overrides=pick.config if named else None,
            absence="left_out" if isinstance(case, LeftOut) else None,
            kind=impl.kind,
            peer=peer,
            must_check=not peer and self._must_check(one, impl),
            stands_in_for=one.case.name if small else None,
            interpreted=interpreted,
            shape=case.shape,
            title=case.title or None,
            cpu_title=case.cpu_title or None,
            inputs_hash=inputs_hash(case),
            precision=case.precision,
            flops=case.flops or None,
            bytes=impl.bytes or case.bytes or None,
            note=impl.note,
            repeat=_repeat_command(one.source, one.case, pick, self.options),
            extra=strict_json(case.extra),
        )
        # The estimate that skips slow rows is rough, and a gate must not lose a row to it.
        however_slow = row.key in self.timed_before
        return Variant(row, impl.name, pick.config, self.card, interpreted, however_slow)

    def _must_check(self, one: Selected, impl: Impl) -> bool:
        """Whether this is a user's own kernel, or ours at a user's own shape."""
        if impl.kind != "pallas" or not impl.interpret or impl.missing:
            return False
        suite = one.source.suite
        own = not one.source.built_in or (suite in FORMS and bool(own_shapes(self.options, suite)))
        return own and self.options.mode != "tune"

    def task(self, action: Any, one: Selected, variants: Sequence[Variant]) -> Task:
        case = one.case
        names = {variant.impl for variant in variants}
        donates = any(impl.carry for impl in case.impls if impl.name in names)
        wall = action == "measure" and (case.clock != "device" or case.once or donates)
        how = self.options, self.folder, wall, case.data_parallel
        return Task(action, one.source, case.name, tuple(variants), *how)

    def agenda(self, selected: Sequence[Selected]) -> Agenda:
        agenda = Agenda()
        for one in selected:
            if one.case.data_parallel and len(self.device.peers) < 2:
                if len(selected) == 1:  # It was asked for by name.
                    self._skip(agenda, one, "it needs several devices")
            elif all(impl.missing for impl in one.case.impls):
                self._skip(agenda, one)
            elif self.options.mode == "inspect":
                self._inspect(agenda, one)
            elif self.options.mode == "verify":
                self._verify(agenda, one)
            else:
                self._bench(agenda, one)
        if self.options.budget:
            for queue in (agenda.on_device, agenda.on_host):
                queue.sort(key=lambda task: headlines.rank(task.source.suite, task.case))
        if self.device.platform == "cpu" and not self.options.max_time and agenda.on_device:
            # A CPU's speed wanders over seconds, so a short run can afford to watch for longer.
            share = CPU_SECONDS / sum(len(task.variants) for task in agenda.on_device)
            options = dataclasses.replace(self.options, max_time=min(max(share, 0.1), 2.0))
            agenda.on_device = [dataclasses.replace(t, options=options) for t in agenda.on_device]
        return agenda

    def _skip(self, agenda: Agenda, one: Selected, why: str | None = None) -> None:
        for pick in one.picks:
            row = self.variant(one, pick).row.ended("skipped", why or str(pick.impl.missing))
            agenda.order.append(row.key)
            agenda.settled.append(row)

    def _inspect(self, agenda: Agenda, one: Selected) -> None:
        picks = [p for p in one.picks if p.impl.kind == "pallas"]
        picks += _baseline(one.picks) if picks else []
        variants = []
        for pick in picks:
            variant = self.variant(one, pick)
            ours = pick.impl.kind == "pallas" and pick.impl.interpret
            if ours and context.knows(variant.card):
                variant = dataclasses.replace(variant, emulated=self._emulated(one, pick))
            variants.append(variant)
        agenda.order += [variant.row.key for variant in variants]
        self._add_host(agenda, "compile", one, variants)

    def _emulated(self, one: Selected, pick: Pick) -> tuple[Variant, ...]:
        """The case or its stand-in if either is small enough, and then a sample if it needs one."""
        found = []
        if can_interpret(one.case):
            found.append(self.variant(one, pick, stand_in_of(one.case), interpreted=True))
        if _needs_sample(one):
            full = self.variant(one, pick, interpreted=True)
            found.append(dataclasses.replace(full, sampled=True))
        return tuple(found)

    def _verify(self, agenda: Agenda, one: Selected) -> None:
        """A task for each row, since one may take minutes."""
        small = stand_in_of(one.case)
        for pick in _every_config([pick for pick in one.picks if pick.impl.kind == "pallas"]):
            full = self.variant(one, pick, interpreted=not self.runs(pick.impl))
            agenda.order.append(full.row.key)
            if not full.interpreted:
                agenda.on_device.append(self.task("verify", one, [full]))
            elif _checked_by_kernel(one) and pick.impl.interpret:
                by_kernel = dataclasses.replace(full, by_kernel=True)
                agenda.on_host.append(self.task("verify", one, [by_kernel]))
            elif one.case.counts and (small or not can_interpret(one.case)):
                reason = "a whole model is emulated only as its stand-in"
                agenda.settled.append(full.row.ended("skipped", reason))
            else:
                agenda.on_host.append(self.task("verify", one, [full]))
            if small and pick.impl.interpret:
                stand_in = self.variant(one, pick, small, interpreted=True)
                agenda.order.append(stand_in.row.key)
                if context.knows(self.card):
                    agenda.on_host.append(self.task("verify", one, [stand_in]))
                else:
                    reason = f"the emulator does not know {stand_in.card.arch.name}"
                    agenda.settled.append(stand_in.row.ended("skipped", reason))

    def _bench(self, agenda: Agenda, one: Selected) -> None:
        platforms = {None, self.device.platform, "cuda" if self.device.capability else None}
        picks = [pick for pick in one.picks if pick.impl.platform in platforms]
        full = {pick.name: self.variant(one, pick) for pick in picks}
        agenda.order += [variant.row.key for variant in full.values()]
        absent = [pick for pick in picks if not self.runs(pick.impl)]
        compiled = [full[pick.name] for pick in picks if pick.impl.kind == "pallas"]
        # A card counts the baseline's launches itself, and a whole model takes minutes to compile.
        if absent and compiler.available() and not (one.case.counts or one.case.on_cpu):
            compiled += [full[pick.name] for pick in _baseline(picks)]
        self._add_host(agenda, "compile", one, compiled)
        native = [pick for pick in picks if self.runs(pick.impl)]
        timed = [[full[pick.name] for pick in native]]

        def on(small: Case) -> list[Variant]:
            there = {impl.name for impl in small.impls}
            return [self.variant(one, pick, small) for pick in native if pick.impl.name in there]

        if self.device.platform == "cpu" and (small := named_after(one.case, one.case.on_cpu)):
            timed = [[] if one.case.on_cpu is one.case.stand_in else on(small)]
            agenda.order += [variant.row.key for variant in timed[0]]
        if (absent or self.device.platform == "cpu") and (small := stand_in_of(one.case)):
            timed.append(on(small))
        if can_interpret(one.case):
            self._interpret(agenda, one, absent, timed[-1])
        by_kernel = _checked_by_kernel(one)
        if (_needs_sample(one) or by_kernel) and compiler.available():
            for pick in (p for p in absent if p.impl.interpret and context.knows(self.card)):
                variant = self.variant(one, pick, interpreted=True)
                variant = dataclasses.replace(variant, by_kernel=by_kernel)
                agenda.on_host.append(self.task("verify", one, [variant]))
        agenda.order += [variant.row.key for variant in timed[-1]]
        for variants in filter(None, timed):
            # Beside a kernel, a baseline is timed in the same rounds.
            shareable = self.device.card is None and all(v.row.kind != "pallas" for v in variants)
            if not (
                shareable and agenda.is_repeat(sized(one.case, variants[0].row.case), variants)
            ):
                agenda.on_device.append(self.task("measure", one, variants))

    def _interpret(
        self, agenda: Agenda, one: Selected, picks: Sequence[Pick], timed: list[Variant]
    ) -> None:
        checked = []
        for pick in (pick for pick in picks if pick.impl.interpret):
            variant = self.variant(one, pick, stand_in_of(one.case), interpreted=True)
            agenda.order.append(variant.row.key)
            if reason := interpreter_gap(pick.impl, variant.card):
                agenda.settled.append(variant.row.ended("unsupported", reason))
            else:
                checked.append(variant)
        if self.options.time_interpreted:
            timed += checked
        else:
            self._add_host(agenda, "measure", one, checked)

    def _add_host(
        self, agenda: Agenda, action: str, one: Selected, variants: Sequence[Variant]
    ) -> None:
        batches = itertools.batched(variants, VARIANTS_PER_HOST_TASK)
        agenda.on_host += [self.task(action, one, batch) for batch in batches]


def _baseline(picks: Sequence[Pick]) -> list[Pick]:
    return [pick for pick in picks if pick.name == BASELINE and pick.impl.kind == "xla"]


def _every_config(picks: Sequence[Pick]) -> Iterator[Pick]:
    """Each config that an `Impl` lists, unless `--config` chose. The first keeps its name."""
    for pick in picks:
        configs = () if pick.config else pick.impl.configs
        listed = [identity_of(config) | dict(pick.impl.config) for config in configs]
        named = {variant_name(pick.name, config): config for config in listed}
        for index, (name, config) in enumerate(named.items()):
            yield Pick(name if index else pick.name, pick.impl, config)
        if not named:
            yield pick


def interpreter_gap(impl: Impl, card: hardware.Card) -> str | None:
    """Why the interpreter cannot run a kernel that cannot be emulated either."""
    emulated = compiler.available() and context.knows(card)
    return impl.interpret if isinstance(impl.interpret, str) and not emulated else None


def can_interpret(case: Case) -> bool:
    return is_small(case) or case.stand_in is not None


def _needs_sample(one: Selected) -> bool:
    """Whether a user's kernel runs at full size, where it may have faults that a stand-in hides.

    The suites leave theirs to `--mode=verify`. Samples of a whole model's kernels settle no value.
    """
    emulated_whole = is_small(one.case) and not one.case.stand_in
    return not (one.source.built_in or one.case.counts or emulated_whole)


def _checked_by_kernel(one: Selected) -> bool:
    """Whether this is one of the suites' whole models, whose stand-in has other configs."""
    return one.source.built_in and bool(one.case.counts and one.case.stand_in)


def combine(measured: Row | None, compiled: Row | None) -> Row:
    """One row from what running it and compiling it each found."""
    if not (measured and compiled):
        return next(row for row in (measured, compiled) if row)
    if measured.interpreted:
        if compiled.failed or compiled.status == "unsupported":
            return measured if measured.failed else compiled
        if measured.status in ("unsupported", "skipped") and compiled.code:
            row = dataclasses.replace(compiled)
            row.mark_unchecked(measured.message)
            return row
    if (compiled.code or {}).get("overwritten_registers") and not measured.failed:
        return compiled  # It is a race, although the calls that were checked came out right.
    row = dataclasses.replace(measured, code=compiled.code)
    row.take_warnings(compiled)
    if compiled.failed:  # A timing stands, even if its code could not be read.
        row.warn(f"could not read its code: {compiled.message}")
    return row


def _repeat_command(source: Origin, case: Case, pick: Pick, options: Options) -> str | None:
    if not source.flag:
        return None
    impls = {pick.impl.name} | ({BASELINE} & {impl.name for impl in case.impls})
    suite = None if source.file else SUITES.get(source.suite)
    command = ["python", "-m", "pallas_bench.main", source.flag]
    command += [
        f"--benchmark_filter=^{re.escape(case.name)}$",
        f"--impls={as_list_flag(sorted(impls))}",
    ]
    command += [f"--config={name}={value}" for name, value in pick.config.items()]
    own = set(suite.flags if suite else ())
    if suite and suite.case_flags:
        if suite.always_from_flags or own_shapes(options, source.suite):
            command.append(f"--{suite.case_flags[0]}={case.shape}")
        else:
            own -= set(suite.only_with_shapes)
        own -= set(suite.case_flags)
    foreign = set(FLAGS) - own
    command += [f for f in options.repeat_flags if f.lstrip("-").partition("=")[0] not in foreign]
    return shlex.join(command)
