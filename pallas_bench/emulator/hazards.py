"""What the emulator reports."""

import dataclasses
import re
from collections.abc import Collection
from typing import Literal

from pallas_bench.errors import Unsupported

type Kind = Literal["race", "deadlock", "out of bounds", "fence", "uninitialised", "launch"]

# A kernel can fail these checks and still run to its end, so they may be made warnings.
WAIVABLE = ("race", "fence", "unwritten", "uninitialised")


class Hazard(RuntimeError):
    """A fault in a compiled kernel that could give wrong values, a hang or a crash on a card.

    Attributes:
      kind: "race", "deadlock", "out of bounds", "fence", "uninitialised" or "launch".
      kernel: The kernel's name.
      site: The Python file and line that the faulty instruction came from, as "file:line".
    """

    def __init__(self, kind: Kind, detail: str, site: str = "", kernel: str = "") -> None:
        super().__init__(kind, detail)
        self.kind, self.detail, self.site, self.kernel = kind, detail, site, kernel

    def __str__(self) -> str:
        text = f"{self.kind} in {self.kernel} at {self.site}: {self.detail}"
        return re.sub(r"\S*/site-packages/", "", text)


class NotEmulated(Unsupported):
    """The kernel uses something that the emulator has no rule for."""


@dataclasses.dataclass
class Waivers:
    """The checks that only warn, and the hazards that they found, one for each site."""

    checks: Collection[str] = ()
    found: dict[tuple[str, str], Hazard] = dataclasses.field(default_factory=dict)

    def report(self, check: str, hazard: Hazard) -> None:
        """Raises the hazard, or only records it if its check is waived."""
        if check not in self.checks:
            raise hazard
        self.found.setdefault((check, hazard.site), hazard)
