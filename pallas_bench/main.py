"""`python -m pallas_bench.main`: flags in, exit status out."""

import json
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax

from pallas_bench import runner
from pallas_bench.cli import command_line, flags
from pallas_bench.errors import Exit, UsageError
from pallas_bench.execute import selection
from pallas_bench.report import google_benchmark, summary
from pallas_bench.results import store

__all__: list[str] = []


def main(arguments: Sequence[str]) -> int:
    request = flags.parse(arguments)
    with flags.working_directory(request):
        variants = selection.select(selection.origins(request.options), request.options)
        if request.options.benchmark_list_tests:
            names = [of_case[0].case.name for of_case in selection.by_case(variants)]
            as_json = json.dumps({"benchmarks": [{"name": name} for name in names]})
            summary.print_lines([as_json] if request.benchmark_format == "json" else names)
            return Exit.OK
        outcome = runner.execute(variants, request)
    assert outcome.folder
    logdir = shlex.quote(str(outcome.folder.parent))
    where = [
        f"Every row: {outcome.folder / 'summary.md'}",
        f"Charts: tensorboard --logdir {logdir}",
    ]
    if any(row.profile for row in outcome.run.rows):
        traces = shlex.quote(str(outcome.folder / "profile"))
        where.append(f"Traces: xprof --logdir {traces} (it comes with the profile extra)")
    link = store.latest_link(request.options.baseline or "")
    if outcome.status == Exit.GATE_FAILED and link and link.parent.samefile(outcome.folder.parent):
        folder = shlex.quote(str(outcome.folder))
        where.append(f"If the change is meant: python -m pallas_bench.accept {folder}")
    for_people = request.benchmark_format == "console"
    problem: Exception | None = None
    try:
        runner.deliver(outcome, request)
    except UsageError as error:
        problem = error
    try:
        summary.print_lines([*outcome.console_lines(), *where], stderr=not for_people)
        if not for_people:
            brief = request.benchmark_display_aggregates_only
            brief |= request.benchmark_report_aggregates_only
            sys.stdout.write(google_benchmark.render(outcome.run, request.benchmark_format, brief))
        sys.stdout.flush()
    except (BrokenPipeError, SystemExit):  # The pipe was closed. rich then raises SystemExit.
        command_line.discard_output()
    except OSError as error:
        command_line.discard_output()
        problem = problem or UsageError(f"could not print the results: {error.strerror}")
    return command_line.complain(problem, outcome.status) if problem else outcome.status


def run() -> NoReturn:
    jax.config.update("jax_platforms", "cpu")  # Only workers may open the GPU.
    command_line.run(main)


if __name__ == "__main__":
    run()
