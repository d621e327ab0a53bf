"""The card checks the emulator's rules for single instructions. Run with `pytest -m gpu`.

A failure here is most likely a fault in the emulator, or in a known answer.
"""

import pytest

import instruction_runs as runs
from instruction_cases import KNOWN, SWEEPS, for_target
from pallas_kernels import hardware

pytestmark = [pytest.mark.gpu, pytest.mark.any_card]


def test_the_card_gives_the_known_answers():
    cases = for_target(KNOWN, runs.target_of(hardware.current_card()))
    code = runs.known_code(case.code for case in cases)
    results = runs.through_mosaic(code, runs.NO_INPUTS, len(cases))
    wrong = [
        f"{case.code} gives {got[lane]:#x} in lane {lane}, and not {case.expected[lane]:#x}"
        for case, got in zip(cases, results, strict=True)
        for lane in (got != case.expected).nonzero()[0][:1]
    ]
    assert not wrong, "\n".join(wrong)


def test_the_card_gives_what_the_emulator_does(emulated):
    target, rounds = runs.target_of(hardware.current_card()), 2 if emulated else 64
    sweeps, inputs = for_target(SWEEPS, target), runs.operands(rounds)
    launch = runs.sweep_code(sweeps, rounds), inputs, rounds * len(sweeps)
    card = runs.through_mosaic(*launch).reshape(rounds, -1, 32)
    emulator = runs.in_emulator(*launch, target).reshape(rounds, -1, 32)
    found = (runs.mismatch(x, inputs, card[:, i], emulator[:, i]) for i, x in enumerate(sweeps))
    wrong = [f"on the card, {mismatch}" for mismatch in found if mismatch]
    assert not wrong, "\n".join(wrong)
