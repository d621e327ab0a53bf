"""`python -m pallas_bench.compare OLD NEW`: judges one saved run against another."""

import dataclasses
from collections.abc import Sequence

from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError
from pallas_bench.execute import selection
from pallas_bench.execute.baselines import Baseline
from pallas_bench.options import Flag, Options, flags_of, parse_threshold
from pallas_bench.report import gates, kernels, summary
from pallas_bench.report.headline import Note
from pallas_bench.results import store, verdicts

__all__: list[str] = []

USAGE = """
Judges each timed row by its time, and each other Pallas row by its predicted time and its counts.

Usage: python -m pallas_bench.compare OLD NEW [flags]

OLD and NEW are run folders, or their results.json. As OLD, LOGDIR/latest passes over runs that
failed.

Exit status: 0 fine; 1 bad input; 2 a row of NEW failed or was not checked; 3 a row is slower,
predicted slower, incomparable or missing, a count grew, or no row or no kernel could be judged.
"""


def main(arguments: Sequence[str]) -> int:
    shared = {name: flags_of(Options)[name] for name in ("threshold", "force")}
    text = "Append the verdicts to this file as Markdown, as for a job summary."
    values = command_line.define(shared | {"markdown": Flag("string", None, text)})
    paths = command_line.parse(values, arguments, USAGE)
    if len(paths) != 2:
        raise UsageError(f"name two runs, OLD and NEW, not {len(paths)}")
    threshold = parse_threshold(values.threshold)
    given, new = Baseline.at(paths[0]), store.load(paths[1])
    if given.named.is_same_run(new):
        raise UsageError(f"OLD and NEW are both the run {new.name}, so nothing can be judged")
    old = given.for_run(new, values.force)
    selected = selection.selected_by(new, old)
    comparison = verdicts.compare(old, new, threshold, selected, values.force)
    finding = gates.comparison_finding(comparison, old, new)
    if unchecked := kernels.unchecked(new.rows):
        gaps = [(kernel.row.key, f"not checked: {kernel.why_unchecked}") for kernel in unchecked]
        finding = dataclasses.replace(
            finding,
            unjudged=[*gaps, *finding.unjudged],
            failures=[*(Note(*gap) for gap in gaps), *finding.failures],
            status=Exit.ROW_FAILED,
        )
    summary.print_lines(finding.console_lines())
    if values.markdown:
        try:
            command_line.write_file(values.markdown, "--markdown", gates.markdown(finding), "a")
        except UsageError as error:
            return command_line.complain(error, finding.status)
    return finding.status


if __name__ == "__main__":
    command_line.run(main)
