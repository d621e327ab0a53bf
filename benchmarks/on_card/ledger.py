"""A file through which several pytest processes share out tests and record how each ended.

Each process is a "lane". This module is also the pytest plugin that they run: `-p on_card.ledger
--ledger=FILE --lane=NAME`.
"""

import collections
import dataclasses
import json
import pathlib
import time

import pytest

from pallas_kernels import files

WAITING, RUNNING, TIMED_OUT = "not run", "running", "timed out"
MAX_TIMEOUTS = 2  # Of one test function. Its other cases would most likely hang too.


@dataclasses.dataclass(frozen=True)
class Entry:
    test: str
    state: str
    lane: str = ""
    since: float = 0.0
    report: str = ""


@dataclasses.dataclass(frozen=True)
class Ledger:
    path: pathlib.Path

    def read(self) -> dict[str, Entry]:
        """Returns the latest entry of each test."""
        lines = self.path.read_text("utf-8").split("\n")[:-1] if self.path.exists() else []
        return {entry.test: entry for entry in (Entry(**json.loads(line)) for line in lines)}

    def write(self, *entries: Entry) -> None:
        text = "".join(json.dumps(vars(entry)) + "\n" for entry in entries)
        with open(self.path, "ab", buffering=0) as file:  # One write, so that lines never mix.
            file.write(text.encode())

    def running(self, lane: str) -> Entry | None:
        return next((e for e in self.read().values() if (e.state, e.lane) == (RUNNING, lane)), None)

    def waiting(self) -> list[str]:
        entries = self.read().values()
        hung = collections.Counter(function_of(e.test) for e in entries if e.state == TIMED_OUT)
        tests = (entry.test for entry in entries if entry.state == WAITING)
        return [test for test in tests if hung[function_of(test)] < MAX_TIMEOUTS]

    def take(self, tests: list[str], lane: str) -> str | None:
        """Claims the next waiting test for this lane. The first lane to ask lists all the tests."""
        with files.lock(self.path):
            if not self.read():
                self.write(*(Entry(test, WAITING) for test in interleaved(tests)))
            if test := next(iter(self.waiting()), None):
                self.write(Entry(test, RUNNING, lane, time.time()))
            return test


def function_of(test: str) -> str:
    return test.partition("[")[0]


def interleaved(tests: list[str]) -> list[str]:
    """Puts every function's first case first, so that a short run covers every kernel."""
    seen: collections.Counter[str] = collections.Counter()

    def case_number(test: str) -> int:
        seen[function_of(test)] += 1
        return seen[function_of(test)]

    return sorted(tests, key=case_number)


_reports: list[pytest.TestReport] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ledger", type=pathlib.Path, help="The file that hands out the tests.")
    parser.addoption("--lane", help="This process's name in it.")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _reports.append(report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool:
    ledger, lane = Ledger(session.config.option.ledger), session.config.option.lane
    items = {item.nodeid: item for item in session.items}
    while test := ledger.take(list(items), lane):
        _reports.clear()
        items[test].ihook.pytest_runtest_protocol(item=items[test], nextitem=None)
        report = "\n".join(one.longreprtext for one in _reports if one.failed)
        skipped = any(one.skipped for one in _reports)
        state = "failed" if report else "skipped" if skipped else "passed"
        ledger.write(Entry(test, state, lane, report=report[-4000:]))
        if "CUDA_ERROR" in report:  # Every later call in this process would fail too.
            break
    return True
