"""What a run's gates found. It is stored as the context's `judgement`.

Failed rows are in the rows themselves, so this holds only what needs a baseline or a gate.
"""

from typing import NotRequired, TypedDict


class Remark(TypedDict):
    """One row, with a phrase such as "slower: 1.20 ms to 1.50 ms (+25%)"."""

    suite: str
    case: str
    impl: str
    text: str


class Judgement(TypedDict):
    status: int  # The exit status that the gates ask for, or that of an interruption.
    conclusions: list[str]  # One line for each gate.
    failures: list[Remark]  # The rows that a gate failed on.
    changes: list[Remark]  # The rows that moved since the baseline, the worst first.
    baseline: NotRequired[str]  # Its run folder's name.
    baseline_commit: NotRequired[str]
