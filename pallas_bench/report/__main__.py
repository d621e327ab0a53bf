"""`python -m pallas_bench.report RUN...`: builds TensorBoard's history from saved runs."""

import os
import pathlib
from collections.abc import Sequence

from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError, cause_of
from pallas_bench.execute import selection
from pallas_bench.execute.baselines import Baseline
from pallas_bench.options import Flag
from pallas_bench.report import events, gates, headline, plots, summary, upload
from pallas_bench.results import Run, completeness, speedup_gate, store, verdicts
from pallas_bench.results.verdicts import Standing

USAGE = """
Adds saved runs to a logdir's TensorBoard, oldest first. A run that an earlier release wrote there
is written again in today's form, at the same step.

Usage: python -m pallas_bench.report [RUN...] [flags]

Each RUN is a run folder or its results.json. With none, it takes every run in --logdir.
"""


def main(arguments: Sequence[str]) -> int:
    logdir_flag = Flag("string", "runs", "Where TensorBoard events go.")
    upload_flag = Flag("string", None, "Also copy each run folder to this URL.")
    values = command_line.define({"logdir": logdir_flag, "upload": upload_flag})
    paths = [
        pathlib.Path(os.path.expanduser(path))
        for path in command_line.parse(values, arguments, USAGE)
    ]
    logdir = pathlib.Path(os.path.expanduser(values.logdir))
    paths = paths or [file.parent for file in sorted(logdir.glob(f"*.sha_*/{store.RESULTS}"))]
    if not paths:
        raise UsageError(f"{logdir} has no runs, so name a run folder or a results.json")
    # Every file is read before anything is written, but only one run is held at a time.
    paths.sort(key=lambda path: str(store.load(path).context.get("date")))
    store.start_log(logdir).unlink()
    for index, path in enumerate(paths):
        run = store.load(path)
        if "judgement" not in run.context:
            _judge_again(run, paths[:index])
        try:
            images = {name: draw() for name, draw in plots.plots(run).items()}
            step = events.write(logdir, run, images)
        except Exception as error:  # A full disk, or a file that was edited by hand.
            raise UsageError(f"cannot add {path} to {logdir}: {cause_of(error)}") from None
        verdict = f"{headline.of(run).word}, {headline.commit(run)}, {headline.date(run)}"
        summary.print_lines([f"step {step}: {verdict}, {path}"])
        if values.upload:
            if not path.is_dir() and path.name != store.RESULTS:
                raise UsageError(f"--upload copies run folders, and {path} is not in one")
            upload.upload(run, (path if path.is_dir() else path.parent).resolve(), values.upload)
    return Exit.OK


def _judge_again(run: Run, earlier: Sequence[pathlib.Path]) -> None:
    """Works out what the gates found, for a run of a release that did not store it.

    That needs the baseline, which can be found only if it was the logdir's own `latest`.
    """
    findings, flags = [], run.flags
    if baseline := flags.get("baseline"):
        own = pathlib.Path(flags.get("logdir", "runs"), store.LATEST)
        # If the run did not store whether it passed, nothing could confirm the baseline.
        if (
            pathlib.Path(baseline) not in (own, own / store.RESULTS)
            or "gate_assumed" in run.context
        ):
            return
        force = bool(flags.get("force"))
        try:
            folders = [store.folder_of(path) for path in reversed(earlier)]
            old = Baseline(baseline, run, folders).for_run(run, force)
            selected = selection.selected_by(run, old)
            comparison = verdicts.compare(old, run, flags.get("threshold"), selected, force)
        except UsageError:
            return
        findings.append(gates.comparison_finding(comparison, old, run))
    if least := flags.get("min_speedup"):
        findings.append(gates.speedup_finding(speedup_gate.judge(run, least)))
    if not (findings or run.unfinished) and (shortfall := completeness.shortfall(run)):
        findings.append(gates.shortfall_finding(shortfall))
    # The true baseline may be gone, and slower rows were measured again. So these findings count
    # only if they agree with what the run stored.
    failed_then = verdicts.standing(run) in (Standing.FAILED, Standing.ACCEPTED)
    if not baseline or failed_then == any(one.status for one in findings):
        run.context["judgement"] = gates.judgement(findings)


if __name__ == "__main__":
    command_line.run(main)
