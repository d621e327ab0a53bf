"""The jobs that run `pytest -m gpu`, so that a hang or a crash costs only its own test."""

import collections
import concurrent.futures
import dataclasses
import sys
import time
from collections.abc import Sequence

from on_card import processes
from on_card.steps import UNPOOLED, JobContext, Result

TEST_SECONDS = 120  # Some tests run a whole suite.
INSTRUCTIONS = "tests/gpu/test_instructions_on_card.py"
ON_CARD = ["-m", "gpu", "tests/gpu", f"--ignore={INSTRUCTIONS}"]
REHEARSED = ["tests/harness/suites/test_shape_lists.py"]
# Whatever plugins the machine has would slow each restart.
VARIABLES = UNPOOLED | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
BAD = ("failed", "crashed")


def instructions(context: JobContext) -> Result:
    """Has the card check the emulator's rules for single instructions."""
    return run(context, ["-m", "gpu", INSTRUCTIONS, *(["--emulate=1"] * context.rehearsal)])


def run(
    context: JobContext, chosen: Sequence[str] | None = None, limit: float = TEST_SECONDS
) -> Result:
    from on_card import ledger  # It needs pytest, which no other job does.

    chosen = chosen or (REHEARSED if context.rehearsal else ON_CARD)

    def lane(context: JobContext, tests: ledger.Ledger, name: str) -> str:
        """Restarts pytest until no test is waiting, and returns why it last ended."""
        log = context.folder / f"{name}.txt"
        command = [
            *(sys.executable, "-m", "pytest", "-v", "-p", "on_card.ledger", "-p", "xdist.plugin"),
            *("-p", "no:cacheprovider", "--numprocesses=0", "--continue-on-collection-errors"),
            *(f"--override-ini=faulthandler_timeout={0.9 * limit}", *chosen),
            *(f"--ledger={tests.path}", f"--lane={name}"),
        ]
        looked = time.monotonic()

        def stalled() -> bool:
            nonlocal looked
            if time.monotonic() < looked + 0.5:  # Reading the ledger is not free.
                return False
            looked = time.monotonic()
            return bool((entry := tests.running(name)) and time.time() > entry.since + limit)

        while True:
            before = [entry for entry in tests.read().values() if entry.lane == name]
            status = context.run(command, log, VARIABLES, stalled=stalled)
            why = processes.why_it_ended(status, log)
            if entry := tests.running(name):
                stopped = ledger.TIMED_OUT if context.seconds_left else "cut short"
                state = stopped if status is None else "crashed"
                tests.write(dataclasses.replace(entry, state=state, report=why))
            idle = before == [entry for entry in tests.read().values() if entry.lane == name]
            if idle or not (context.seconds_left and tests.waiting()):
                return why

    shared = ledger.Ledger(context.folder / "tests.jsonl")
    first_pass = dataclasses.replace(
        context, deadline=context.deadline - 0.15 * context.seconds_left
    )
    with concurrent.futures.ThreadPoolExecutor(context.lanes) as pool:
        endings = list(
            pool.map(lambda i: lane(first_pass, shared, f"lane{i}"), range(context.lanes))
        )
    if not (entries := shared.read()):
        return Result(False, f"no test ran: {endings[0]}")
    states = {test: entry.state for test, entry in entries.items()}

    # Sharing the card can upset a clock or use up its memory, so failures run again, alone.
    alone = ledger.Ledger(context.folder / "alone.jsonl")
    if context.seconds_left and (
        failed := [test for test, state in states.items() if state in BAD]
    ):
        alone.write(*(ledger.Entry(test, ledger.WAITING) for test in failed))
        lane(context, alone, "alone")
        states |= {
            e.test: "passed only alone" for e in alone.read().values() if e.state == "passed"
        }

    counts = collections.Counter(states.values())
    parts = [f"of {len(states)} tests, " + ", ".join(f"{n} {s}" for s, n in counts.most_common())]
    logs = "".join(path.read_text("utf-8", "replace") for path in context.folder.glob("lane*.txt"))
    if broken := any("error" in line for line in logs.splitlines() if line.startswith("collect")):
        parts.append("a test file could not be imported")
    if context.rehearsal:
        parts.append("CPU tests stood in for the card's")
    bad = [test for test, state in states.items() if state in (*BAD, ledger.TIMED_OUT)]
    parts += [test.rpartition("/")[2] for test in bad]
    return Result(not broken and set(counts) <= {"passed", "skipped"}, "; ".join(parts))
