"""benchmarks/jax_tests.py: how it counts, and its run over a made-up file of tests."""

import sys

import pytest

from support import ROOT

sys.path.append(str(ROOT / "benchmarks"))

import jax_tests
from jax_tests import Record

EXIT = "Hazard: race in k at t.py:1: a TMA store uses `x[0]`, and block 0 exits without waiting"
LISTED = "Tests.test_smem_aliasing_works_basic"
WRONG = Record(LISTED, status="failed", launches=1, report="AssertionError")


@pytest.mark.parametrize(
    ("method", "launches", "report", "waived", "outcome"),
    [
        (LISTED, 1, EXIT, None, "Confirmed hazard"),
        (LISTED, 1, EXIT, WRONG, "Failed"),
        (LISTED, 1, "Hazard: deadlock in k", None, "Unconfirmed hazard"),
        ("Tests.test_other", 1, EXIT, None, "Unconfirmed hazard"),
        ("Tests.test_other", 0, "Not emulated: `set`", None, "Refused"),
        ("Tests.test_other", 0, "TypeError", None, "Failed before a launch"),
        ("Tests.test_other", 1, "The launch was stopped by KeyError()", None, "Crash"),
    ],
)
def test_a_failure_counts_for_us_only_as_the_hazard_that_was_confirmed(
    method, launches, report, waived, outcome
):
    assert Record(method, "", "failed", launches, report, waived).outcome == outcome


TESTS = """
import os
from absl.testing import parameterized

class Tests(parameterized.TestCase):
    def test_dies(self):
        os._exit(70)

    @parameterized.parameters(range(8))
    def test_mostly_skips(self, case):
        if case != 5:
            self.skipTest("not this one")
"""


@pytest.mark.slow
@pytest.mark.weekly
@pytest.mark.compiles
def test_a_run_survives_a_crash_and_finds_the_case_that_does_not_skip(tmp_path):
    (tests := tmp_path / "made_up_test.py").write_text(TESTS)
    (path := tmp_path / "h100.jsonl").touch()
    jax_tests.run(tests, "h100", path, [])
    dies, skips = jax_tests.read(path).values()
    assert dies.outcome == "Crash"
    assert (skips.case, skips.outcome) == ("Tests::test_mostly_skips5", "Launches nothing")
