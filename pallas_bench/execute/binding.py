"""Turns a variant into a function to call: its config chosen, its target set."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels as pk
from pallas_bench import jax_private
from pallas_bench.case import Case, Impl, impl_named
from pallas_bench.execute.tasks import Task, Variant
from pallas_bench.measure import rates
from pallas_bench.results.rows import Row
from pallas_kernels import targets
from pallas_kernels.tuning import lookup
from pallas_kernels.tuning.tunable import fields_of


def bind(task: Task, full_case: Case, impl: Impl, variant: Variant, row: Row) -> Callable[..., Any]:
    """Records the choice in `row`. A stand-in runs with the config of its full-size case."""
    if impl.kind == "pallas" and not task.on_stand_in and variant.card.known:
        row.floor_ms = rates.floor_ms(row, variant.card)
    full = impl_named(full_case, variant.impl)
    if not (tunable := full.tunable):
        return impl.fn
    given = {**full.config, **variant.config}
    row.config, row.config_source = given or None, "given" if given else None
    config, row.config_source = lookup.choose(tunable, variant.card, given)
    row.config, row.config_type = fields_of(config), type(config).__name__
    row.config_label = tunable.label(config)
    if tunable.predict and not task.on_stand_in:
        prediction = tunable.predict(variant.card, config)
        row.prediction = {
            "time_ms": prediction.seconds * 1e3,
            "limit": prediction.limit,
            "slot_use": prediction.slot_use,
            "bytes_moved": prediction.bytes_moved,
        }
    return functools.partial(impl.fn, config=config)


def fresh(row: Row) -> Row:
    """A copy that a worker may fill in."""
    host = os.uname().nodename
    return dataclasses.replace(row, host=host, warnings=[], extra=dict(row.extra))


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Sends our kernels and users' own through the interpreter, and raises on a race."""
    params = targets.INTERPRETER.interpret_params
    assert params
    with (
        pk.target("interpreter"),
        plgpu.force_gpu_interpret_mode(params),
        jax_private.raising_on_races(),
    ):
        yield
        jax.effects_barrier()
