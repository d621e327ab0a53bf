"""The job that runs `pytest -m gpu`, so that a hang or a crash costs only its own test."""

import collections
import concurrent.futures
import dataclasses
import sys
import time
from collections.abc import Sequence

from on_card import processes
from on_card.steps import UNPOOLED, Result, Turn

TEST_SECONDS = 120  # Some tests run a whole suite.
ON_CARD = ["-m", "gpu", "tests/gpu"]
REHEARSED = ["tests/harness/test_shape_lists.py"]
# Whatever plugins the machine has would slow each restart.
VARIABLES = UNPOOLED | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
BAD = ("failed", "crashed")


def run(turn: Turn, chosen: Sequence[str] | None = None, limit: float = TEST_SECONDS) -> Result:
    from on_card import ledger  # It needs pytest, which no other job does.

    chosen = chosen or (REHEARSED if turn.rehearsal else ON_CARD)

    def lane(turn: Turn, book: ledger.Ledger, name: str) -> str:
        """Starts pytest again and again until no test waits. Returns why it last ended."""
        log = turn.folder / f"{name}.txt"
        command = [
            *(sys.executable, "-m", "pytest", "-v", "-p", "on_card.ledger", "-p", "xdist.plugin"),
            *("-p", "no:cacheprovider", "--numprocesses=0", "--continue-on-collection-errors"),
            *(f"--override-ini=faulthandler_timeout={0.9 * limit}", *chosen),
            *(f"--ledger={book.path}", f"--lane={name}"),
        ]
        looked = time.monotonic()

        def stalled() -> bool:
            nonlocal looked
            if time.monotonic() < looked + 0.5:  # Reading the ledger is not free.
                return False
            looked = time.monotonic()
            return bool((entry := book.running(name)) and time.time() > entry.since + limit)

        while True:
            before = [entry for entry in book.read().values() if entry.lane == name]
            status = turn.run(command, log, VARIABLES, stalled=stalled)
            why = processes.why_it_ended(status, log)
            if entry := book.running(name):
                stopped = ledger.TIMED_OUT if turn.left else "cut short"
                state = stopped if status is None else "crashed"
                book.write(dataclasses.replace(entry, state=state, report=why))
            idle = before == [entry for entry in book.read().values() if entry.lane == name]
            if idle or not (turn.left and book.waiting()):
                return why

    shared = ledger.Ledger(turn.folder / "tests.jsonl")
    most = dataclasses.replace(turn, deadline=turn.deadline - 0.15 * turn.left)
    with concurrent.futures.ThreadPoolExecutor(turn.lanes) as pool:
        endings = list(pool.map(lambda i: lane(most, shared, f"lane{i}"), range(turn.lanes)))
    if not (entries := shared.read()):
        return Result(False, f"no test ran: {endings[0]}")
    states = {test: entry.state for test, entry in entries.items()}

    # Sharing the card can upset a clock or use up its memory, so failures run again, alone.
    alone = ledger.Ledger(turn.folder / "alone.jsonl")
    if turn.left and (failed := [test for test, state in states.items() if state in BAD]):
        alone.write(*(ledger.Entry(test, ledger.WAITING) for test in failed))
        lane(turn, alone, "alone")
        states |= {
            e.test: "passed only alone" for e in alone.read().values() if e.state == "passed"
        }

    counts = collections.Counter(states.values())
    parts = [f"of {len(states)} tests, " + ", ".join(f"{n} {s}" for s, n in counts.most_common())]
    logs = "".join(path.read_text("utf-8", "replace") for path in turn.folder.glob("lane*.txt"))
    if broken := any("error" in line for line in logs.splitlines() if line.startswith("collect")):
        parts.append("a test file could not be imported")
    if turn.rehearsal:
        parts.append("CPU tests stood in for the card's")
    bad = [test for test, state in states.items() if state in (*BAD, ledger.TIMED_OUT)]
    parts += [test.rpartition("/")[2] for test in bad]
    return Result(not broken and set(counts) <= {"passed", "skipped"}, "; ".join(parts))
