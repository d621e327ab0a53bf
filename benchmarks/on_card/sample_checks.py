"""The jobs that run every sample, each in a process of its own."""

import concurrent.futures
import math
import pathlib
import re
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from on_card import processes
from on_card.samples import SAMPLES
from on_card.steps import ON_CPU, UNPOOLED, JobContext, Result

SAMPLE_SECONDS = 60
REHEARSED = ["matmul_bf16"]
# compute-sanitizer prints such a line only if it watched the program to its end.
SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) .*$", re.MULTILINE)


class Finding(NamedTuple):
    ok: bool
    verdict: str
    detail: str = ""


def find_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(f"/usr/local/cuda/bin/{name}")


def sanitizer(tool: str) -> Callable[[JobContext], Result]:
    def job(context: JobContext) -> Result:
        if not (program := find_tool("compute-sanitizer")):
            return Result(context.rehearsal, "not run: this machine has no compute-sanitizer")

        def check(name: str) -> Finding:
            log = context.folder / f"{name}.txt"
            # XLA probes for features with calls that are meant to fail.
            options = ["--tool", tool, "--report-api-errors", "no", "--print-limit", "20"]
            command = [program, *options, *_sample(name, "1" if context.rehearsal else "card")]
            status = context.run(command, log, UNPOOLED, seconds=SAMPLE_SECONDS)
            return sanitizer_finding(status, log)

        result = _over_samples(context, check)
        return Result(result.ok or context.rehearsal, result.line)  # It needs a card to watch.

    return job


def sanitizer_finding(status: int | None, log: pathlib.Path) -> Finding:
    text = log.read_text("utf-8", "replace")
    summaries = list(SUMMARY.finditer(text))
    if refusal := re.search(
        r"^=+ Error: ((?:Device not supp|Target application term).*)", text, re.M
    ):
        return Finding(False, "unchecked", refusal[1])
    if faults := [found[0].lstrip("= ") for found in summaries if int(found[1])]:
        return Finding(False, "faulty", faults[0])
    if status != 0 or not summaries:
        return Finding(False, "unchecked", processes.why_it_ended(status, log))
    return Finding(True, "clean")


def emulator_against_card(context: JobContext) -> Result:
    card = ("stand-in", "1", ON_CPU) if context.rehearsal else ("card", "card", {})

    def check(name: str) -> Finding:
        files = []
        for side, where, variables in (card, ("emulator", "0", ON_CPU)):
            log, file = (context.folder / f"{name}.{side}.{end}" for end in ("txt", "npz"))
            command = [*_sample(name, where), str(file)]
            if (status := context.run(command, log, variables, seconds=SAMPLE_SECONDS)) != 0:
                return Finding(False, f"failed on the {side}", processes.why_it_ended(status, log))
            files.append(file)
        if (finding := compare(*files)).verdict == "identical":
            for file in files:
                file.unlink()
        return finding

    result = _over_samples(context, check)
    note = "a second emulation stood in for the card; " if context.rehearsal else ""
    return Result(result.ok, note + result.line)


def compare(card: pathlib.Path, emulator: pathlib.Path) -> Finding:
    """Compares two sets of outputs. Sums may be reordered, so rounding differences pass."""
    unequal, size, errors, within = 0, 0, [], True
    with np.load(card) as real, np.load(emulator) as emulated:
        for index, tolerance in enumerate(real["tolerances"]):
            a, b = (side[f"arr_{index}"].astype("float64") for side in (real, emulated))
            unequal, size = unequal + int((a != b).sum()), size + a.size
            finite = np.isfinite(a).all() and np.isfinite(b).all()
            scale = max(float(np.linalg.norm(b)), 1e-30)
            errors.append(float(np.linalg.norm(a - b)) / scale if finite else math.inf)
            within &= errors[-1] <= tolerance
    if within and not unequal:
        return Finding(True, "identical")
    detail = f"{unequal:,} of {size:,} values differ, relative error {max(errors):.1e}"
    return Finding(bool(within), "within rounding" if within else "different", detail)


def _sample(name: str, where: str) -> list[str]:
    return [sys.executable, "-m", "on_card.child", "sample", name, where]


def _over_samples(context: JobContext, check: Callable[[str], Finding]) -> Result:
    def in_time(name: str) -> Finding:
        return check(name) if context.seconds_left else Finding(False, "not run")

    names = REHEARSED if context.rehearsal else list(SAMPLES)
    with concurrent.futures.ThreadPoolExecutor(context.lanes) as pool:
        findings = dict(zip(names, pool.map(in_time, names), strict=True))
    lines = (f"{name}\t{finding.verdict}\t{finding.detail}\n" for name, finding in findings.items())
    (context.folder / "findings.tsv").write_text("".join(lines), "utf-8")
    verdicts = [finding.verdict for finding in findings.values()]
    tally = ", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in dict.fromkeys(verdicts))
    bad = [
        f"{name}: {finding.detail}"
        for name, finding in findings.items()
        if finding.detail and not finding.ok
    ]
    line = "; ".join([f"of {len(names)} samples, {tally}", *bad])
    return Result(all(finding.ok for finding in findings.values()), line)
