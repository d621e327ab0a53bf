"""`python -m pallas_bench.main`: flags in, exit status out."""

from collections.abc import Sequence
from typing import NoReturn

import jax

from pallas_bench import command_line, flags, runner
from pallas_bench.errors import Exit
from pallas_bench.execute import selection
from pallas_bench.report import summary

__all__: list[str] = []


def main(arguments: Sequence[str]) -> int:
    options, values = flags.parse(arguments)
    selected = selection.select(selection.sources(options), options)
    if values.benchmark_list_tests:
        summary.print_lines(one.case.name for one in selected)
        return Exit.OK
    outcome = runner.execute(selected, options)
    logdir = command_line.quote_path(outcome.folder.parent)
    where = [f"Saved in {outcome.folder}", f"Charts: tensorboard --logdir {logdir}"]
    summary.print_lines([*summary.console_lines(outcome.run), *where])
    return outcome.status


def run() -> NoReturn:
    jax.config.update("jax_platforms", "cpu")  # Only workers may open the GPU.
    command_line.run(main)


if __name__ == "__main__":
    run()
