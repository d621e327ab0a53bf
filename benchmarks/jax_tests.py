"""Runs one case of every method of JAX's Mosaic GPU tests in the emulator, and counts the outcomes.

python benchmarks/jax_tests.py path/to/mosaic_gpu_test.py --out=runs/jax_tests
python benchmarks/jax_tests.py path/to/mosaic_gpu_test.py --out=runs/jax_tests --rerun

A run goes on from the records in `--out`, and starts pytest again if a test kills it. This file is
also the pytest plugin that picks and records the cases. docs/emulator.md has the results.

A method's cases are ordered by a hash of their ids and the card, and the first that does not skip
is run under seed 0. Tests that skip or launch no kernel are not counted. A hazard is confirmed only
if it matches an entry in jax_tests_confirmed.py. Its test then runs again with hazards as warnings,
and must pass unless that file excuses it.

Use JAX 0.11.2, because 0.12.1 lacks a function that many of the tests call. A run takes about 13
minutes on one core.
"""

import argparse
import collections
import dataclasses
import hashlib
import inspect
import json
import os
import pathlib
import re
import subprocess
import sys

import pytest
from jax_tests_confirmed import CONFIRMED, NEVER_LAUNCH, WRONG_IF_WAIVED

# How the report of each kind of failure begins.
FAILURES = {"Hazard": "Hazard: ", "Refused": "Not emulated: ", "Too much work": "Cut short: "}
WAIVABLE = ("race", "fence", "unwritten", "uninitialised")

GOOD = ("Passed", "Confirmed hazard")
BAD = (
    "Unconfirmed hazard",
    "Refused",
    "Too much work",
    "Failed before a launch",
    "Failed",
    "Crash",
)
UNCOUNTED = ("Launches nothing", "Skipped")


@dataclasses.dataclass
class Record:
    """What became of one method. It stays a crash unless the process lives to say otherwise."""

    method: str
    case: str = ""
    status: str = "crashed"  # Or pytest's "passed", "failed" or "skipped".
    launches: int = 0
    report: str = ""
    waived: "Record | None" = None  # After a hazard: the same case, with hazards as warnings.

    @property
    def outcome(self) -> str:
        """The row of the table that this record counts in."""
        name = self.method.rpartition(".")[2]
        if self.status == "skipped":
            return "Skipped"
        if self.status == "crashed" or self.report.startswith("The launch was stopped"):
            return "Crash"
        if name in NEVER_LAUNCH or (self.status == "passed" and not self.launches):
            return "Launches nothing"
        if self.status == "passed":
            return "Passed"
        if self.report.startswith(FAILURES["Hazard"]):
            # A hazard must not hide a failure of another kind.
            if self.waived and self.waived.outcome in BAD[1:] and name not in WRONG_IF_WAIVED:
                return self.waived.outcome
            return "Confirmed hazard" if self.cause else "Unconfirmed hazard"
        for outcome, start in FAILURES.items():
            if self.report.startswith(start):
                return outcome
        return "Failed" if self.launches else "Failed before a launch"

    @property
    def cause(self) -> str | None:
        """The confirmed cause that this record's hazard matches, if there is one."""
        name = self.method.rpartition(".")[2]
        for cause in CONFIRMED:
            if name in cause.methods and re.search(cause.pattern, self.report):
                return cause.title
        return None


def read(path: pathlib.Path) -> dict[str, Record]:
    """Returns the last record of each method in a file."""
    records = {}
    for line in path.read_text().splitlines():
        record = Record(**(fields := json.loads(line)))
        record.waived = fields["waived"] and Record(**fields["waived"])
        records[record.method] = record
    return records


def append(path: pathlib.Path, record: Record) -> None:
    with path.open("a") as file:
        print(json.dumps(dataclasses.asdict(record)), file=file)


class Survey:
    """The part that runs inside pytest. It takes over the loop over the tests."""

    def __init__(self, path: pathlib.Path, card: str) -> None:
        self.path, self.card, self.record = path, card, Record("")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("the file could not be imported")
        methods = collections.defaultdict(list)
        for item in session.items:
            assert isinstance(item, pytest.Function) and item.cls, "each test must be a method"
            function = inspect.unwrap(getattr(item.cls, item.name))
            methods[f"{item.cls.__name__}.{function.__name__}"].append(item)
        done = read(self.path)
        for method, cases in methods.items():
            if method not in done:
                append(self.path, Record(method))
                append(self.path, self._first_that_runs(method, cases))
        return True

    def _first_that_runs(self, method: str, cases: list[pytest.Function]) -> Record:
        """Tries the cases in the order of a hash, since a method's first is often its simplest."""

        def rank(case: pytest.Function) -> bytes:
            return hashlib.sha256(f"{self.card} {case.nodeid.partition('::')[2]}".encode()).digest()

        for case in sorted(cases, key=rank):
            record = self._run(method, case)
            if record.status != "skipped":
                break
        if record.report.startswith(FAILURES["Hazard"]):
            case.add_marker(pytest.mark.pallas_emulate(warn=WAIVABLE))
            record.waived = self._run(method, case)
        return record

    def _run(self, method: str, case: pytest.Function) -> Record:
        self.record = Record(method, case.nodeid.partition("::")[2], "passed")
        case.ihook.pytest_runtest_protocol(item=case, nextitem=None)
        return self.record

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.record.launches = int(str(dict(report.user_properties).get("pallas_launches", 0)))
        if not report.passed and self.record.status == "passed":
            crash = getattr(report.longrepr, "reprcrash", None)
            self.record.status = report.outcome
            self.record.report = crash.message if crash else report.longreprtext


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--records", type=pathlib.Path)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Survey(config.option.records, config.option.pallas_emulate))


def run(tests: pathlib.Path, card: str, path: pathlib.Path, options: list[str]) -> None:
    """Runs the methods that have no record in `path`."""
    here = pathlib.Path(__file__)
    search_path = os.pathsep.join([str(here.parent), *sys.path])
    command = [sys.executable, "-m", "pytest", str(tests), f"--pallas-emulate={card}", "--tb=line"]
    command += ["-p", "pallas_bench.pytest_plugin", "-p", here.stem, f"--records={path}"]
    command += [
        f"--config-file={os.devnull}",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        "--tb=line",
    ]
    with path.with_suffix(".log").open("w") as log:
        while True:
            before = len(read(path))
            environment = os.environ | {"PYTHONPATH": search_path}
            code = subprocess.call([*command, *options], stdout=log, stderr=log, env=environment)
            if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
                return
            if len(read(path)) == before:
                sys.exit(f"pytest ran no test; see {log.name}")


def show(cards: dict[str, list[Record]]) -> None:
    """Prints each failure, and then the tables of outcomes and of confirmed hazards."""

    def row(title: str, cells: list[object]) -> None:
        print("|", " | ".join(map(str, [title, *cells])), "|")

    for card, records in cards.items():
        for record in records:
            if record.outcome in BAD:
                report = " ".join((record.waived or record).report.split() or record.report.split())
                print(f"{card} {record.case or record.method}: {record.outcome}: {report[:200]}")
    counts = [collections.Counter(record.outcome for record in one) for one in cards.values()]
    totals = [sum(count[outcome] for outcome in GOOD + BAD) for count in counts]
    good = [sum(count[outcome] for outcome in GOOD) for count in counts]
    print()
    row("Outcome", [*cards])
    for outcome in GOOD + BAD + UNCOUNTED:
        row(outcome, [count[outcome] for count in counts])
    shares = [f"{a} of {b} ({a / max(b, 1):.1%})" for a, b in zip(good, totals, strict=True)]
    row("Passed or confirmed", [*shares])
    print()
    row("Confirmed hazard", [*cards])
    confirmed = [[r.cause for r in one if r.outcome == GOOD[-1]] for one in cards.values()]
    for cause in CONFIRMED:
        row(cause.title, [titles.count(cause.title) for titles in confirmed])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other options, such as -k, go to pytest.",
    )
    parser.add_argument("tests", type=pathlib.Path, help="JAX's tests/pallas/mosaic_gpu_test.py.")
    parser.add_argument("--out", type=pathlib.Path, required=True, help="A folder for the records.")
    parser.add_argument("--cards", default="h100,b200")
    parser.add_argument("--rerun", action="store_true", help="Run again what has not passed.")
    arguments, options = parser.parse_known_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    cards = {}
    for card in arguments.cards.split(","):
        path = arguments.out / f"{card}.jsonl"
        path.touch()
        if arguments.rerun:
            kept = [one for one in read(path).values() if one.status in ("passed", "skipped")]
            path.write_text("")
            for record in kept:
                append(path, record)
        run(arguments.tests, card, path, options)
        cards[card] = list(read(path).values())
    show(cards)


if __name__ == "__main__":
    main()
