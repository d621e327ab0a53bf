"""One run from start to end: it measures the chosen variants, judges them and writes reports."""

import dataclasses
import pathlib
from collections.abc import Iterator, Sequence

import rich.text

from pallas_bench.cli import command_line
from pallas_bench.codegen import assembler, compiler
from pallas_bench.errors import Exit, UsageError, cause_of
from pallas_bench.execute import selection
from pallas_bench.execute.selection import Variant
from pallas_bench.execute.session import Session, local_session, open_session
from pallas_bench.options import Options, Request
from pallas_bench.report import gates, google_benchmark, headline, kernels, summary, tables, upload
from pallas_bench.report.progress import Progress
from pallas_bench.report.publish import Unwritten, publish
from pallas_bench.report.table import Table
from pallas_bench.results import Run, completeness, speedup_gate, store, verdicts
from pallas_bench.results.verdicts import Standing
from pallas_bench.tune import search, traced

CONFIRMATIONS = 2  # How many times a row that looks slower is measured again.
MAX_NAMED_FILES = 8


@dataclasses.dataclass(frozen=True)
class Outcome:
    run: Run
    folder: pathlib.Path | None  # None if nothing was saved.
    findings: Sequence[gates.Finding]
    status: Exit
    unwritten: Sequence[Unwritten] = ()

    @property
    def tables(self) -> list[Table]:
        return [*tables.brief(self.run), *(t for finding in self.findings for t in finding.tables)]

    def console_lines(self) -> Iterator[rich.text.Text | str]:
        lines = [*summary.console_lines(self.run)]
        lines += [line for finding in self.findings for line in finding.console_lines()]
        return map(summary.for_terminal, lines)


def execute(variants: Sequence[Variant], request: Request) -> Outcome:
    options = request.options
    if options.mode == "tune":
        variants = traced.with_kernels_of_models(variants)
    _check_ready(variants, request)
    findings: list[gates.Finding] = []
    with Progress() as progress, open_session(variants, options, progress) as session:
        recorder = session.recorder
        recorder.context.pop("judgement", None)  # A resumed run is judged again.
        try:
            if options.mode == "tune":
                search.tune(session, variants)
                recorder.finish()
                findings = _shortfall(session)
            else:
                findings = _measure_and_judge(session, variants, options)
            interrupted = session.stop.interrupted.is_set()
            recorder.context["judgement"] = gates.judgement(findings, interrupted)
        except UsageError as error:
            recorder.context["judgement"] = gates.refusal(error)
            raise
        finally:  # A comparison that is refused leaves the run itself whole.
            recorder.save()
            failure = recorder.failure
            unwritten = [Unwritten(store.RESULTS, cause_of(failure))] if failure else []
            unwritten += publish(run := recorder.run, recorder.folder, findings)
        interrupted = session.stop.interrupted.is_set()
        status = Exit.INTERRUPTED if interrupted else _status(run, findings)
    return Outcome(run, recorder.folder, findings, status, unwritten)


def execute_here(variants: Sequence[Variant], request: Request) -> Outcome:
    """Runs the variants of one case in this process, and saves nothing."""
    options = request.options
    _check_ready(variants, request)
    with local_session(variants, options, Progress(quiet=True)) as session:
        findings = _measure_and_judge(session, variants, options)
    session.recorder.context["judgement"] = gates.judgement(findings)
    return Outcome(run := session.recorder.run, None, findings, _status(run, findings))


def deliver(outcome: Outcome, request: Request) -> None:
    """Writes `--benchmark_out` and uploads. Raises one error for all that could not be written."""
    problems = []
    if outcome.unwritten:
        first, *others = outcome.unwritten
        problem = f"could not write {first.name} ({first.cause})"
        if others:
            problem += f", nor {', '.join(other.name for other in others[:MAX_NAMED_FILES])}"
        problems.append(problem)
    try:
        if request.benchmark_out:
            form, brief = request.benchmark_out_format, request.benchmark_report_aggregates_only
            text = google_benchmark.render(outcome.run, form, brief)
            command_line.write_file(request.benchmark_out, "--benchmark_out", text)
    except UsageError as error:
        problems.append(str(error))
    try:
        if request.upload and outcome.folder:
            upload.upload(outcome.run, outcome.folder, request.upload)
    except UsageError as error:
        problems.append(str(error))
    if problems:
        raise UsageError("; ".join(problems))


def _check_ready(variants: Sequence[Variant], request: Request) -> None:
    """Raises the errors that would otherwise come only after all the measuring."""
    if request.options.mode == "tune":
        search.check_tunable(variants)
    has_kernel = any(variant.impl.kind == "pallas" for variant in variants)
    if has_kernel:
        assembler.require_supported()
    if (mode := request.options.mode) in ("inspect", "verify"):
        if not compiler.available():
            raise UsageError(compiler.INSTALL_HINT)
        if not has_kernel:
            raise UsageError(f"--mode={mode}: no chosen implementation is a Pallas kernel")
    if request.benchmark_out:
        command_line.check_writable(request.benchmark_out, "--benchmark_out")
    if request.upload:
        upload.open_destination(request.upload)


def _measure_and_judge(
    session: Session, variants: Sequence[Variant], options: Options
) -> list[gates.Finding]:
    plan = session.planner.plan(variants)
    session.carry_out(plan)
    session.recorder.finish()
    judged, standing = [], None
    if baseline := session.baseline:
        run = session.recorder.run
        chosen = selection.selected_by(run, baseline)
        comparison = verdicts.compare(
            baseline, run, options.threshold, chosen, options.force, verdicts.CONFIRMED_DRIFT
        )
        for _ in range(CONFIRMATIONS):
            if suspects := verdicts.suspects(comparison):
                again = session.measure_again(plan, suspects)
                comparison = verdicts.confirm(comparison, baseline, again)
        judged.append(gates.comparison_finding(comparison, baseline, session.recorder.run))
        standing = comparison.standing
    if options.min_speedup is not None:
        gate = speedup_gate.judge(session.recorder.run, options.min_speedup)
        judged.append(gates.speedup_finding(gate))
        standing = Standing.FAILED if gate.status else standing
    if standing and kernels.unchecked(session.recorder.run.rows):
        standing = Standing.FAILED
    if standing and not session.stop.interrupted.is_set():
        session.recorder.context["gate"] = standing
    if options.profile:
        session.profile(plan)
    # A gate that failed has said already which rows it lacks.
    return judged if any(one.status for one in judged) else [*_shortfall(session), *judged]


def _shortfall(session: Session) -> list[gates.Finding]:
    run = session.recorder.run
    if session.stop.interrupted.is_set() or kernels.unchecked(run.rows):
        return []  # The status and the report say so already.
    return [gates.shortfall_finding(found)] if (found := completeness.shortfall(run)) else []


def _status(run: Run, findings: Sequence[gates.Finding]) -> Exit:
    return Exit.ROW_FAILED if headline.failed_rows(run) else gates.status(findings)
