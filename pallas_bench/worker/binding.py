"""Turns a variant into a function to call: its config chosen, its target set."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_bench import compat
from pallas_bench.case import Case, impl_named, sized
from pallas_bench.emulator import context
from pallas_bench.emulator.context import Emulation
from pallas_bench.emulator.hazards import WAIVABLE, Hazard, Waivers
from pallas_bench.errors import Unsupported
from pallas_bench.measure import inputs
from pallas_bench.worker import rates
from pallas_bench.worker.tasks import Task, Variant
from pallas_kernels import tuning
from pallas_kernels.launch import INTERPRET
from pallas_kernels.tuning import fields_of

# A stand-in keeps the card's config but gets few SMs, so that each block takes several tiles.
STAND_IN_SMS = 2


class NoKernel(Exception):
    def __str__(self) -> str:
        return "this Pallas row holds no Pallas kernel"


class Skipped(Exception):
    """This machine cannot run a row. The message says why."""


def require_memory(needed: int, available: int) -> None:
    if needed > available:
        raise Skipped(f"checking it needs {needed:,} bytes of memory, and has {available:,}")


class Job:
    """One variant's part of a task. `row` is a copy, for the action to fill in."""

    def __init__(self, task: Task, case: Case, variant: Variant, announce: Any) -> None:
        self.task, self.variant, self.options = task, variant, task.options
        self.full_case, self.announce = case, announce
        self.case = sized(case, variant.row.case)
        self.impl, self.full_impl = (impl_named(x, variant.impl) for x in (self.case, case))
        host, extra = os.uname().nodename, dict(variant.row.extra)
        self.row = dataclasses.replace(variant.row, host=host, warnings=[], extra=extra)
        self.proved = False  # Whether it has passed a check that could have failed.
        # Tells the parent which row to blame if the process dies.
        self.begin = functools.partial(announce, self.row.impl)

    def make_inputs(self, *names: str) -> Sequence[Any]:
        """Each row's first check has its own: a recycled buffer may hold the last right answer."""
        return inputs.make(self.case, inputs.seed_for(self.options.seed, self.case.name, *names))

    def arguments(self, given: Sequence[Any]) -> Sequence[Any]:
        args = tuple(self.impl.prepare(*given)) if self.impl.prepare else tuple(given)
        return (*inputs.duplicate(args[: self.impl.carry]), *args[self.impl.carry :])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Records the errors that cost only this row, and that leave the worker sound."""
        self.begin()
        try:
            yield
        except Skipped as reason:
            self.row.status, self.row.message = "skipped", str(reason)
        except (pk.ConfigError, Unsupported) as error:
            self.row.status, self.row.message = "unsupported", str(error)
        except (Hazard, NoKernel) as error:
            self.row.status, self.row.message = "error", str(error)


def bind(job: Job) -> Callable[..., Any]:
    """Records the choice in the row. A stand-in runs with the config of its full-size case."""
    impl, full, variant, row = job.impl, job.full_impl, job.variant, job.row
    if impl.kind == "pallas" and not row.stands_in_for and variant.card.known:
        row.floor_ms = rates.floor_ms(row, variant.card)
    if not (tunable := full.tunable):
        return impl.fn
    given = {**full.config, **variant.config}
    row.config, row.config_source = given or None, "given" if given else None
    config, row.config_source = tuning.choose(tunable, variant.card, given)
    row.config, row.config_type = fields_of(config), type(config).__name__
    row.config_label = tunable.label(config)
    if tunable.predict and not row.stands_in_for:
        prediction = tunable.predict(variant.card, config)
        row.prediction = dataclasses.asdict(prediction)
        row.prediction["time_ms"] = row.prediction.pop("seconds") * 1e3
    return functools.partial(impl.fn, config=config)


@contextlib.contextmanager
def emulating(emulation: Emulation, job: Job) -> Iterator[None]:
    """Runs a row's kernels as their compiled PTX. Hazards that are waived become its warnings."""
    row = job.row
    emulation.waivers = Waivers(WAIVABLE if row.peer else ())  # A peer's are not ours to fix.
    target = emulation.card
    if row.stands_in_for and row.config:
        target = dataclasses.replace(target, sms=STAND_IN_SMS)
    with context.emulating(emulation), pk.target(target):
        yield
    for hazard in emulation.waivers.found.values():
        row.warn(str(hazard))
    if not emulation.launches:
        raise NoKernel


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Sends our kernels and users' own through the interpreter, and raises on a race."""
    compat.interpret_triton_kernels()
    with (
        pk.target("interpreter"),
        compat.core_count(STAND_IN_SMS),
        plgpu.force_gpu_interpret_mode(INTERPRET),
        compat.raising_on_races(),
    ):
        yield
        jax.effects_barrier()
