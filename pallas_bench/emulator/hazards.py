"""What the emulator reports, and which reports only warn."""

import difflib
import os
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from pallas_bench.emulator import source
from pallas_bench.emulator.ordering import Read
from pallas_bench.errors import Unsupported

type Kind = Literal["race", "deadlock", "out of bounds", "fence", "uninitialised", "launch"]

# A kernel can fail these checks and still run to its end, so they may be made warnings.
WAIVABLE = ("race", "fence", "unwritten", "uninitialised")
MAX_QUOTED_SITES, MAX_QUOTE_WIDTH = 4, 100

# By kind or by check, for hazards that bring no cure of their own.
_CURES = {
    "deadlock": "check that each barrier gets all its arrivals and bytes, on every path",
    "out of bounds": "check the index against the buffer's shape, and mask or pad the last block",
    "unwritten": "check that the grid covers the output, and that no condition skips a store",
    "uninitialised": "write the whole buffer first, or mask its unwritten part with `jnp.where`",
}


class Hazard(RuntimeError):
    """A fault in a compiled kernel that could give wrong values, a hang or a crash on a GPU.

    Attributes:
      kind: "race", "deadlock", "out of bounds", "fence", "uninitialised" or "launch".
      kernel: The kernel's name.
      site: The line of your code that the faulty instruction came from, as "file:line".
      other_sites: The other lines that take part, such as the earlier access of a race.
      cure: The change that usually removes the hazard, if there is one.
      known: Describes the fault if it is a known pattern in JAX's or Triton's own code, which only
        warns. Otherwise it is empty.
    """

    def __init__(
        self,
        kind: Kind,
        detail: str,
        site: str = "",
        kernel: str = "",
        *,
        other_sites: Sequence[str] = (),
        cure: str = "",
        known: str = "",
    ) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail, self.site, self.kernel = kind, detail, site, kernel
        self.other_sites, self.known = tuple(other_sites), known
        self.cure = "" if known else cure or _CURES.get(kind, "")
        self.unmatched_waivers: Sequence[str] = ()
        self.read: Read | None = None  # The hazard is void if this read's value is never used.

    @property
    def one_line(self) -> str:
        """The report without its quoted source, for a table."""
        return self._headline + (f". Usual cure: {self.cure}" if self.cure else "")

    @property
    def _headline(self) -> str:
        text = f"{self.kind} in {self.kernel} at {self.site}: {self.detail}"
        if self.known:
            text += f". This only warns: {self.known}, which is known to work on cards"
        return re.sub(r"\S*/site-packages/", "", text)

    def __str__(self) -> str:
        quotes = ("\n".join(_quote(site)) for site in (self.site, *self.other_sites))
        lines = [self._headline, *[*filter(None, dict.fromkeys(quotes))][:MAX_QUOTED_SITES]]
        if self.cure:
            lines.append(f"  Usual cure: {self.cure}.")
        if self.unmatched_waivers:
            lines.append(f"  These waivers do not cover it: {', '.join(self.unmatched_waivers)}.")
        return "\n".join(lines)


def _quote(site: str) -> Iterator[str]:
    """Yields the user's line at a site, and then the line of JAX's that it leads to, if any."""

    def quoted(site: str) -> str:
        text = textwrap.shorten(source.line_at(site), MAX_QUOTE_WIDTH, placeholder=" ...")
        return f"{os.path.basename(site)}: {text}"

    if source.line_at(site):
        yield f"  {quoted(site)}"
    if line := source.origin_of(site).in_jax:
        yield f"    in JAX's `{line.function}`, {quoted(line.site)}"


class NotEmulated(Unsupported):
    """The kernel uses something that the emulator has no rule for."""


class _Waiver(NamedTuple):
    text: str
    check: str | None  # None stands for every check.
    site: str | None  # None stands for every line.

    def covers(self, check: str, sites: Sequence[str]) -> bool:
        """Returns whether it names the check and any of the sites, by the end of its path."""
        named = not self.site or any(f"/{site}".endswith(f"/{self.site}") for site in sites)
        return named and self.check in (None, check)


def _parse_waiver(text: object) -> _Waiver:
    """Reads "race", "race at kernels.py:27" or "kernels.py:27"."""
    forms = (
        f"warn takes any of {', '.join(WAIVABLE)}, or one line, "
        "as in 'race at kernels.py:27' or 'kernels.py:27'"
    )
    if not isinstance(text, str):
        raise ValueError(f"{forms}; not {text!r}")
    parts = re.fullmatch(r"([a-zA-Z ]*)|([a-zA-Z ]+?) at (.*)|(.*)", text.strip(), re.DOTALL)
    assert parts
    check, site = parts[1] or parts[2], parts[3] or parts[4]
    if (check or not site) and check not in WAIVABLE:
        close = difflib.get_close_matches(str(check).lower(), WAIVABLE, n=1)
        guess = f". Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{forms}; not {check or text!r}{guess}")
    if not site:
        return _Waiver(text, check, None)
    if not check and site.split()[0].rstrip(":") in WAIVABLE:
        raise ValueError(f"{forms}; {text!r} lacks the word 'at'")
    if not re.fullmatch(r"[^:].*:[1-9]\d*", site):
        raise ValueError(f"{forms}; {site!r} is not a file and a line")
    return _Waiver(text, check, os.path.normpath(site.strip()).lstrip("/"))


class Waivers:
    """Decides which hazards only warn, and keeps those.

    Attributes:
      checks: The waivers, each spelt as "race", "race at kernels.py:27" or "kernels.py:27".
      found: The hazards that only warn: one for each check and site, and for each known pattern.
    """

    def __init__(self, checks: Collection[str] = ()) -> None:
        self.checks = [checks] if isinstance(checks, str) else list(checks)
        self.found: dict[tuple[str, str], Hazard] = {}
        self._waivers = [*map(_parse_waiver, self.checks)]

    def report(self, check: str, hazard: Hazard) -> None:
        """Raises the hazard, or only records it if it is waived or is a known pattern."""
        hazard.cure = hazard.cure or _CURES.get(check, "")
        if not hazard.known and not self._waives(check, (hazard.site, *hazard.other_sites)):
            hazard.unmatched_waivers = [repr(one.text) for one in self._waivers if one.site]
            raise hazard
        self.found.setdefault((check, hazard.known or hazard.site), hazard)

    def has_warned(self, check: str, site: str, *other_sites: str, known: str = "") -> bool:
        """Returns whether `report` would do nothing with such a hazard."""
        if known:
            return (check, known) in self.found
        return (check, site) in self.found and self._waives(check, (site, *other_sites))

    def _waives(self, check: str, sites: Sequence[str]) -> bool:
        return any(waiver.covers(check, sites) for waiver in self._waivers)
