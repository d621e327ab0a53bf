"""The flags of `pallas_bench.main`, and how they become `Options`."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
from absl import flags

from pallas_bench import suites
from pallas_bench.cli import command_line
from pallas_bench.errors import UsageError
from pallas_bench.options import Options, Request, flags_of, names
from pallas_bench.results import store
from pallas_bench.suites import SUITES

USAGE = f"""
Checks Pallas kernels and times them against XLA.

Usage: python -m pallas_bench.main --suite=NAME [flags]

Examples:
  python -m pallas_bench.main --suite=matmul
  python -m pallas_bench.main --cases=examples/custom_kernel.py --mode=verify
  python -m pallas_bench.main --suite=matmul --mode=inspect --benchmark_filter=packed
  python -m pallas_bench.main --suite=matmul --benchmark_filter=^f16 --config=stages=2,3,4
  python -m pallas_bench.main --suite=matmul --mode=tune --device=gpu --budget=600
  python -m pallas_bench.main --suite=sweep --shapes=512x512x512,8x4096x4096 --dtypes=bf16,f32
  python -m pallas_bench.main --suite=gpt2 --benchmark_filter=decode --prompt="Once upon a time"
  python -m pallas_bench.main --cases=examples/custom_kernel.py --baseline=runs/latest

Suites:
{"\n".join(f"  {name:<11}{suite.about}" for name, suite in SUITES.items())}

Exit status: 0 fine; 1 bad flags or input; 2 a row was wrong, crashed or timed out, or too
little was checked; 3 a gate failed. Any --jax_* flag is passed on to JAX.
"""
# An upload's URL may hold a password, and the others apply to one invocation.
NOT_STORED = ("upload", "resume", "budget", "benchmark_out", "benchmark_format")
# Flags that choose rows or act on a whole run, which a command that repeats one row leaves out.
NOT_REPEATED = (
    *NOT_STORED,
    *("suite", "cases", "benchmark_filter", "impls", "config"),
    *("baseline", "min_speedup", "profile", "scheduler"),
)
MAY_CHANGE_ON_RESUME = (
    *("logdir", "budget", "timeout", "phase_timeout", "scheduler", "profile"),
    *("arguments", "repeat_flags"),
    *("baseline", "threshold", "force", "min_speedup", "benchmark_list_tests", "resume"),
)


def define() -> flags.FlagValues:
    return command_line.define(flags_of(Options) | suites.FLAGS | flags_of(Request))


def parse(arguments: Sequence[str], needs_cases: bool = True) -> Request:
    arguments = command_line.expand_flagfiles(arguments)
    # absl has no flag whose value is optional.
    following = [*arguments[1:], "-"]
    arguments = [
        "--resume=latest" if text == "--resume" and after.startswith("-") else text
        for text, after in zip(arguments, following, strict=False)
    ]
    values = define()
    command_line.parse(values, _split_jax_flags(arguments)[0], USAGE)
    return _resumed(arguments, values) if values.resume else _parse(arguments, needs_cases)


def working_directory(request: Request) -> contextlib.AbstractContextManager[None]:
    """Enters the folder that a resumed run began in, which its relative paths start from."""
    resumed = request.options.resume
    return _in_folder_of(store.load(resumed)) if resumed else contextlib.nullcontext()


def _in_folder_of(run: store.Run) -> contextlib.AbstractContextManager[None]:
    folder = run.context.get("working_directory", "")
    # It is gone if the project was moved, and the user is then likely to be in its new place.
    return contextlib.chdir(folder) if os.path.isdir(folder) else contextlib.nullcontext()


def _resumed(arguments: Sequence[str], values: flags.FlagValues) -> Request:
    """Returns a resumed run's stored flags, with any new ones that change no row."""
    path = values.resume
    if path.lower() in (store.LATEST, "true"):
        path = os.path.join(values.logdir, store.LATEST)
    run = store.load(folder := store.folder_of(path))
    stored = run.context.get("arguments") or []
    # These paths were typed just now, so they start from the present folder.
    added = [f"--baseline={_baseline_path(values.baseline)}"] if values.baseline else []
    if values.benchmark_out:
        added.append(f"--benchmark_out={os.path.abspath(os.path.expanduser(values.benchmark_out))}")
    with _in_folder_of(run):
        before, request = _parse(stored, True).options, _parse([*stored, *arguments, *added], True)
    for name, value in request.options.as_dict().items():
        if name not in MAY_CHANGE_ON_RESUME and value != before.as_dict()[name]:
            raise UsageError(f"--resume keeps the run's own --{name}; leave that flag out")
    if request.options.baseline in (str(folder), str(folder / store.RESULTS)):
        raise UsageError("--baseline is the run that is being resumed; name an earlier one")
    options = dataclasses.replace(request.options, resume=str(folder))
    return dataclasses.replace(request, options=options)


def _baseline_path(path: str) -> str:
    """Makes a path absolute. `LOGDIR/latest` stays a link, since it may mean an older run."""
    link = store.latest_link(path)
    return str(link.absolute()) if link else os.path.realpath(os.path.expanduser(path))


def _parse(arguments: Sequence[str], needs_cases: bool) -> Request:
    values = define()
    own, jax_flags = _split_jax_flags(arguments)
    if stray := command_line.parse(values, own, USAGE):
        raise UsageError(f"unexpected argument {stray[0]!r}; flags look like --suite=matmul")
    for name in ("timeout", "phase_timeout", "budget", "max_time"):
        if (seconds := values[name].value) is not None and not 0 < seconds < math.inf:
            raise UsageError(f"--{name} must be a positive number of seconds, not {seconds:g}")
    if values.min_speedup is not None and not 0 < values.min_speedup < math.inf:
        raise UsageError(f"--min_speedup must be a positive number, not {values.min_speedup:g}")
    for name in ("baseline", "upload", "scheduler", "benchmark_out"):
        if values[name].value == "":  # An unset shell variable must not turn a gate off.
            raise UsageError(f"--{name} is empty")
    for name in ("baseline", "min_speedup", "profile"):
        modes = ("bench", "inspect") if name == "baseline" else ("bench",)
        if values[name].value and values.mode not in modes:
            raise UsageError(f"--{name} needs --mode={' or '.join(modes)}, not {values.mode}")
    if values.profile and values.scheduler:
        raise UsageError("--profile saves traces on this machine; run it without --scheduler")
    if not values.logdir:
        raise UsageError("--logdir is empty; name a folder")
    if values.config and values.mode == "tune":
        raise UsageError("--config lists configs and --mode=tune searches for them; choose one")
    chosen = _suites(values, needs_cases)

    def parsed(kind: type) -> dict[str, Any]:
        return {name: flag.parse(values[name].value) for name, flag in flags_of(kind).items()}

    derived: dict[str, Any] = {
        "suite": chosen,
        "baseline": values.baseline and _baseline_path(values.baseline),
        "all_suites": "all" in map(str.lower, values.suite or ()),
        "suite_flags": suites.parse_flags(values, chosen),
        "jax_flags": names(jax_flags),
        "arguments": (*_serialized(values, NOT_STORED), *jax_flags),
        "repeat_flags": (*_serialized(values, NOT_REPEATED), *jax_flags),
    }
    return Request(options=Options(**parsed(Options) | derived), **parsed(Request))


def _split_jax_flags(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    own, theirs, remaining = [], [], iter(arguments)
    for argument in remaining:
        if not argument.startswith(("--jax_", "--nojax_")):
            own.append(argument)
            continue
        name, has_value, _ = argument.removeprefix("--").removeprefix("no").partition("=")
        if name not in jax.config.meta:
            raise UsageError(f"JAX {jax.__version__} has no flag --{name}")
        takes_next = not has_value and jax.config.meta[name][0] is not bool
        theirs.append(f"{argument}={next(remaining, '')}" if takes_next else argument)
    return own, theirs


def _serialized(values: flags.FlagValues, left_out: Sequence[str]) -> list[str]:
    """Turns the flags that were given back into arguments, apart from those in `left_out`."""
    given = [name for name in values if values[name].present and name not in left_out]
    if values.mode == "tune" and "config" in left_out:  # A trial is repeated with --config.
        given.remove("mode")
    lines = []
    for flag in (values[name] for name in given):
        # absl puts a repeated flag on several lines, but a prompt's own line breaks must stay.
        repeated = isinstance(flag, flags.MultiFlag)
        lines += flag.serialize().splitlines() if repeated else [flag.serialize()]
    return [line for line in lines if line]


def _suites(values: flags.FlagValues, needs_cases: bool) -> tuple[str, ...]:
    chosen = names([name.lower() for name in values.suite or ()])
    choices = f"choose from {', '.join(SUITES)} or all"
    if needs_cases and not chosen and not values.cases:
        raise UsageError(f"--suite is missing; {choices}, or give --cases=FILE.py")
    if unknown := [name for name in chosen if name not in (*SUITES, "all")]:
        raise UsageError(f"unknown suite {unknown[0]!r}; {choices}")
    return tuple(SUITES) if "all" in chosen else chosen
