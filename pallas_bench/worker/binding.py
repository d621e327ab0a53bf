"""Binds a row to its case and its `Impl`, chooses its config, and sets where its kernels run."""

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
from pallas_bench.results import Row
from pallas_bench.results.prediction import Prediction
from pallas_bench.worker import messages, rates, work
from pallas_bench.worker.tasks import Task
from pallas_kernels import tuning
from pallas_kernels.hardware import Card
from pallas_kernels.launch import INTERPRET
from pallas_kernels.tuning import fields_of

# A stand-in keeps the card's config but gets few SMs, so that each block takes several tiles.
STAND_IN_SMS = 2
# Nine in ten held-out published times lie between these factors of the cost model's prediction.
# benchmarks/published/cost_fit.py reports them.
COST_MODEL_RANGE = 0.71, 1.33


class NoKernel(Exception):
    def __str__(self) -> str:
        return "this Pallas row holds no Pallas kernel"


class Skipped(Exception):
    """This machine cannot run a row. The message says why."""


def require_memory(needed: int, available: int) -> None:
    if needed > available:
        raise Skipped(f"checking it needs {needed:,} bytes of memory, and has {available:,}")


class Job:
    """A worker's state for one row of a task.

    Attributes:
      row: A copy of the task's row, for the action to fill in.
      case: The case that runs, which may be a stand-in.
      impl: The row's `Impl` in that case.
      full_case: The full-size case, which decides the config.
      proved: Whether the row has passed a check that could have failed.
    """

    def __init__(self, task: Task, full_case: Case, row: Row, tell: messages.Tell) -> None:
        self.task, self.options, self.card = task, task.options, task.card
        self.full_case = full_case
        self.case = sized(full_case, row.case)
        self.impl = impl_named(self.case, row.impl_name)
        self.tell = tell
        self.row = dataclasses.replace(
            row, host=os.uname().nodename, warnings=[], extra=dict(row.extra)
        )
        self.proved = False

    def begin(self) -> None:
        """Starts a phase, which has its own time limit. If the process dies, this row is blamed."""
        self.tell(messages.PhaseStarted(self.row.impl))

    def make_inputs(self, *names: str) -> Sequence[Any]:
        """Returns the case's inputs, with a seed that depends on `names`.

        Each row's first check has its own inputs, since a recycled buffer may still hold the right
        answer for those of the last row.
        """
        return inputs.make(self.case, inputs.seed_for(self.options.seed, self.case.name, *names))

    @functools.cached_property
    def argument_shapes(self) -> Sequence[Any]:
        """The shapes and types of the arguments of the `Impl`'s function."""
        prepare = self.impl.prepare
        return jax.eval_shape(prepare, *self.case.inputs) if prepare else self.case.inputs

    def arguments(self, given: Sequence[Any]) -> Sequence[Any]:
        """Returns the arguments of the `Impl`'s function, with copies of those that it donates."""
        args = tuple(self.impl.prepare(*given)) if self.impl.prepare else tuple(given)
        return (*inputs.duplicate(args[: self.impl.carry]), *args[self.impl.carry :])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Catches the errors that concern only this row and leave the worker usable."""
        self.begin()
        try:
            yield
        except Skipped as reason:
            self.row.status, self.row.message = "skipped", str(reason)
        except (pk.ConfigError, Unsupported) as error:
            self.row.status, self.row.message = "unsupported", str(error)
        except Hazard as hazard:
            self.row.status, self.row.message = "error", hazard.one_line
        except NoKernel as error:
            self.row.status, self.row.message = "error", str(error)


def bind(job: Job) -> Callable[..., Any]:
    """Chooses the row's config, records it in the row, and returns the function to call.

    A stand-in runs with the config of its full-size case.
    """
    impl, row, card = job.impl, job.row, job.card
    full = impl_named(job.full_case, impl.name)
    work_is_known = job.task.origin.built_in or work.infer(row, job.case)
    if impl.kind == "pallas" and not row.stands_in_for and card.known and work_is_known:
        row.floor_ms = rates.floor_ms(row, card)
    if not (tunable := full.tunable):
        return impl.fn
    given = {**full.config, **(row.config or {})}
    # If no config with these fields can work, the row still says which fields they were.
    row.config, row.config_source = given or None, "given" if given else None
    config, row.config_source = tuning.choose(tunable, card, given)
    row.config, row.config_type = fields_of(config), type(config).__name__
    row.config_label = tunable.label(config)
    if tunable.predict and not row.stands_in_for:
        row.prediction = _by_cost_model(tunable.predict(card, config), card)
    return functools.partial(impl.fn, config=config)


def _by_cost_model(expected: tuning.Prediction, card: Card) -> Prediction:
    """Returns the prediction that one of our kernels has until its compiled code is simulated."""
    ms = expected.seconds * 1e3
    return {
        "time_ms": ms,
        "low_ms": ms * COST_MODEL_RANGE[0],
        "high_ms": ms * COST_MODEL_RANGE[1],
        "limit": expected.limit,
        "by": "model",
        "card": card.name,
        "checked": False,
        "slot_use": expected.slot_use,
        "bytes_moved": expected.bytes_moved,
    }


@contextlib.contextmanager
def emulating(emulation: Emulation, job: Job) -> Iterator[None]:
    """Runs a row's kernels as their compiled PTX. Hazards that are waived become its warnings."""
    row = job.row
    emulation.waivers = Waivers(WAIVABLE if row.peer else ())  # We cannot fix a peer's.
    target = emulation.card
    if row.stands_in_for and row.config:
        target = dataclasses.replace(target, sms=STAND_IN_SMS)
    with context.emulating(emulation), pk.target(target):
        yield
    for hazard in emulation.waivers.found.values():
        row.warn(hazard.one_line)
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
