"""The harness as a function call: `run` for the whole command, and `bench` for one function."""

import contextlib
import dataclasses
import functools
import html
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
import jax

import pallas_kernels as pk
from pallas_bench import runner
from pallas_bench.case import BASELINE, Case, Impl, tree_bytes
from pallas_bench.cli import flags as command_flags
from pallas_bench.codegen import compiler, requirements
from pallas_bench.execute import selection
from pallas_bench.measure import device
from pallas_bench.options import as_list_flag
from pallas_bench.report import answer, table
from pallas_bench.results.rows import Row
from pallas_bench.suites import Origin
from pallas_bench.worker import checking
from pallas_kernels.hardware import Card
from pallas_kernels.tuning import identity_of

SUITE = "notebook"
# What `bench` passes on to its `Case`, and the flags that make sense within one process.
CASE_KEYS = ("reference", "flops", "bytes", "tolerance", "scale", "precision", "clock", "title")
BENCH_FLAGS = ("mode", "card", "cache", "seed", "max_time", "benchmark_repetitions", "min_speedup")


class Results(list[Row]):
    """A list of a run's rows, which prints as the command's tables.

    A row's attributes are its keys in results.json, such as `time_ms` and `speedup`.

    Attributes:
      status: The status that the command would exit with.
      folder: The run folder, or None if nothing was saved.
    """

    def __init__(self, outcome: runner.Outcome) -> None:
        super().__init__(outcome.run.rows)
        self._outcome = outcome
        self.status = int(outcome.status)
        self.folder = outcome.folder

    def __repr__(self) -> str:
        return "\n".join(map(str, self._outcome.console_lines())).strip()

    def _repr_html_(self) -> str:
        outcome = self._outcome
        lines = [*(one.conclusion for one in outcome.findings), *answer.lines(outcome.run)]
        lead = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return lead + "".join(map(table.as_html, outcome.tables))


def run(cases: Case | Iterable[Case] | str | os.PathLike[str] = (), /, **flags: Any) -> Results:
    """Runs cases in worker processes and saves the results, as `pallas-bench` does.

    If this process has used the GPU, it holds most of the memory that the workers need. To avoid
    that, set `XLA_PYTHON_CLIENT_PREALLOCATE=false` before you import JAX.

    Args:
      cases: A `Case`, several of them, or the path of a file of cases.
      **flags: The command's flags, such as `mode="inspect"`, `suite="matmul"` or
        `config={"stages": [2, 4]}`.

    Raises:
      ValueError: A flag or a file of cases is invalid.
    """
    arguments = [text for name, value in flags.items() for text in _as_flags(name, value)]
    origins = []
    if isinstance(cases, str | os.PathLike):
        arguments.append(f"--cases={os.fspath(cases)}")
    else:
        listed = [cases] if isinstance(cases, Case) else list(cases)
        if strays := [case for case in listed if not isinstance(case, Case)]:
            raise TypeError(f"run takes Cases, not {type(strays[0]).__name__}")
        # Each case is pickled alone, so that a task carries no more than it needs.
        origins = [Origin(SUITE, pickled=cloudpickle.dumps([case])) for case in listed]
    request = command_flags.parse(arguments, needs_cases=not origins)
    with command_flags.working_directory(request):
        origins = [*selection.origins(request.options), *origins]
        outcome = runner.execute(selection.select(origins, request.options), request)
    runner.deliver(outcome, request)
    return Results(outcome)


def bench(
    fn: Callable[..., Any],
    /,
    *arrays: Any,
    baseline: Callable[..., Any] | None = None,
    configs: Sequence[Any] = (),
    **settings: Any,
) -> Results:
    """Checks `fn(*arrays)` against `baseline(*arrays)` and times both, in this process.

    Without a GPU, a Pallas kernel is emulated and its time is predicted. Nothing is saved.

    Args:
      fn: The function to check and time.
      *arrays: Its arguments, in any form that a `Case` accepts as `inputs`.
      baseline: The same computation in plain JAX. Without it or a `reference`, no values are
        checked, and a Pallas kernel gives the status 2.
      configs: Instances of one dataclass. `fn` receives each as `config=`, in a row of its own,
        and the best config is reported.
      **settings: The `Case` fields `reference`, `flops`, `bytes`, `tolerance`, `scale`,
        `precision`, `clock` and `title`, and the flags `mode`, `card`, `cache`, `seed`, `max_time`,
        `benchmark_repetitions` and `min_speedup`. `bytes` defaults to the size of the inputs and
        outputs. The mode cannot be "tune".

    Returns:
      The `Results`, with `fn`'s rows first. A wrong result or a hazard sets their `status` to 2.
      Other errors are raised, unless they come from one of `configs`.
    """
    if unknown := [name for name in settings if name not in (*CASE_KEYS, *BENCH_FLAGS)]:
        known = ", ".join(("baseline", "configs", *CASE_KEYS, *BENCH_FLAGS))
        raise TypeError(f"bench has no keyword {unknown[0]!r}; it takes {known}")
    flags = [text for name in BENCH_FLAGS for text in _as_flags(name, settings.get(name))]
    request = command_flags.parse(flags, needs_cases=False)
    if request.options.mode == "tune":
        raise ValueError(
            "bench ranks its configs= and stores nothing; to tune, use pallas_bench.run"
        )
    fields = {name: settings[name] for name in CASE_KEYS if name in settings}
    if not (baseline or fields.get("reference")):
        fields["expected"] = checking.nothing_to_compare
    others = [Impl(BASELINE, baseline)] if baseline else []
    name = getattr(getattr(fn, "func", fn), "__name__", "function").strip("<>")
    own = Impl("jax", fn, configs=tuple(configs))
    case = Case(name, arrays, [own, *others], slowest_call=1e9, **fields)
    traced = _trace(own, case, request.options.target(device.probe().card))
    if requirements.holds_kernel(traced.jaxpr):
        own = dataclasses.replace(own, name="pallas", kind="pallas")
    least_bytes = case.bytes or tree_bytes((case.inputs, traced.out_info))
    case = dataclasses.replace(case, impls=[own, *others], bytes=least_bytes)
    first, *variants = selection.variants_of(Origin(SUITE, pickled=b""), case)
    swept = [first.fixing(identity_of(config)) for config in own.configs] or [first]
    variants = [*{variant.name: variant for variant in swept}.values(), *variants]
    outcome = runner.execute_here(variants, request)
    return Results(outcome)


def _trace(impl: Impl, case: Case, card: Card) -> jax.stages.Traced:
    """Traces a function under the first of its configs that it accepts."""
    bound: list[Callable[..., Any]] = [functools.partial(impl.fn, config=x) for x in impl.configs]
    *earlier, last = bound or [impl.fn]

    def trace(fn: Callable[..., Any]) -> jax.stages.Traced:
        with compiler.tracing_for(card) if compiler.available() else pk.target(card):
            return jax.jit(lambda *xs: fn(*xs)).trace(*case.inputs)

    for fn in earlier:
        with contextlib.suppress(Exception):  # That config's row will show the error.
            return trace(fn)
    return trace(last)


def _as_flags(name: str, value: object) -> list[str]:
    if value is None:
        return []
    if value is True or value is False:
        return [f"--{name}" if value else f"--no{name}"]
    if isinstance(value, Mapping):
        return [f"--{name}={field}={_joined(values)}" for field, values in value.items()]
    if isinstance(value, list | tuple):
        return [f"--{name}={as_list_flag(value)}"]
    return [f"--{name}={_joined(value)}"]


def _joined(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
