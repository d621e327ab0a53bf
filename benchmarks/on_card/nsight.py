"""The job that puts the worst row under Nsight Compute."""

import csv
import sys

from on_card import processes, runs
from on_card.sample_checks import find_tool
from on_card.steps import JobContext, Result
from pallas_bench.suites import headlines

# The cost model puts this headline furthest above its roofline.
PREDICTED_WORST = headlines.TF32
SHOWN = ("Compute (SM) Throughput", "DRAM Throughput", "L2 Cache Throughput", "Achieved Occupancy")
IMPORT_SECONDS = 10


def profile(context: JobContext) -> Result:
    if context.worst:
        headline, why = runs.KERNELS[context.worst], "as asked"
    elif found := runs.worst(context):
        headline, why = found[0], f"at {found[1]:.2f}x its roofline"
    else:
        headline, why = PREDICTED_WORST, "predicted to be the worst"
    title = f"{headline.title} ({why})"
    if not (ncu := find_tool("ncu")):
        return Result(context.rehearsal, f"{title}: not run: this machine has no ncu")
    log, report = context.folder / "log.txt", context.folder / "worst.ncu-rep"
    command = [
        *(ncu, "--set", "full", "--kernel-name", "regex:pallas_", "--launch-count", "4"),
        *("--clock-control", "none"),  # By default ncu locks the card's clocks.
        *("--export", str(report), sys.executable, "-m", "on_card.child", "row", headline.case),
        "0" if context.rehearsal else "card",
    ]
    status = context.run(
        command, log, seconds=max(context.seconds_left - IMPORT_SECONDS, context.seconds_left / 2)
    )
    if not report.exists():
        return Result(
            context.rehearsal, f"{title}: no report; {processes.why_it_ended(status, log)}"
        )
    table = context.folder / "details.csv"
    reading = [ncu, "--import", str(report), "--page", "details"]
    context.run([*reading, "--csv", "--log-file", str(table)], log)
    context.run([*reading, "--log-file", str(context.folder / "details.txt")], log)
    found_figures = figures(table.read_text("utf-8", "replace")) if table.exists() else None
    return Result(status == 0, f"{title}: {found_figures or 'see the report'}")


def figures(details: str) -> str | None:
    """Returns the first launch's main figures, from Nsight Compute's details page as CSV."""
    rows = list(csv.DictReader(line for line in details.splitlines() if not line.startswith("==")))
    first = {row.get("Metric Name"): row for row in rows if row.get("ID") == "0"}
    shown = [f"{name} {first[name]['Metric Value']}%" for name in SHOWN if name in first]
    return ", ".join(shown) or None
