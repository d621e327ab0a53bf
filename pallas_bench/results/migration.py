"""Fills in the keys that a stored run lacks, so that all other code sees one form of results.

Format 1 only ever gains keys. Where a file lacks one, the same fact is in a name or a message, and
this is the only module that reads it from there. No stored value is changed.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pallas_bench.results.rows import Row


def upgrade_context(context: Mapping[str, Any]) -> dict[str, Any]:
    flags = context.get("flags", {})
    upgraded = dict(context)
    if "target" not in context:  # A run that has no `--card` was compiled for an H100.
        upgraded["target"] = flags.get("card", "h100")
    if "gate" not in context and flags.get("baseline"):
        # It may have failed its gate, so it must not become a baseline unless it is accepted.
        upgraded |= {"gate": "failed", "gate_assumed": True}
    return upgraded


def upgrade_row(row: Row, stored_keys: Collection[str], context: Mapping[str, Any]) -> None:
    """Sets the fields of `row` that are not among the keys that it was stored with."""
    message = row.message or ""
    if "absence" not in stored_keys:
        if message.startswith("not run: "):
            row.absence = "stopped"
        elif message.startswith("left out: "):
            row.absence = "left_out"
    if "variant_of" not in stored_keys and (name := re.fullmatch(r"(.+?)\[(\w+=.*)\]", row.impl)):
        row.variant_of = name[1]
        row.overrides = dict(re.findall(r"(\w+)=([^,]*)", name[2]))
    if "peer" not in stored_keys:
        row.peer = row.impl_name in ("jax_pallas", "tokamax")
    if "checked_on" not in stored_keys and row.kind == "pallas" and row.status == "ok":
        row.checked_on = "interpreter" if row.interpreted else "card"
    if "platform" not in stored_keys and row.device and not row.interpreted:
        row.platform = "cpu" if row.device.startswith("CPU") else context.get("platform")
    if "cpu_title" not in stored_keys and row.title and " (" in row.title:
        row.cpu_title = row.title.partition(" (")[0]
    if "sampled" not in stored_keys:
        row.sampled = (row.counted_on or "").startswith("a sample of ")
    if "counted_by" not in stored_keys and row.counters:
        row.counted_by = "emulator"
    if "checked_size" not in stored_keys and (row.counters or (row.checked_on or "card") != "card"):
        smaller = row.stands_in_for or row.counted_on not in (None, row.shape)
        row.checked_size = "sample" if row.sampled else "stand_in" if smaller else "full"
    if "why_unchecked" not in stored_keys and message.startswith("not checked: "):
        row.why_unchecked = message.removeprefix("not checked: ")
    if "doubts" not in stored_keys:
        row.doubts = [text for text in row.warnings if text.startswith("the check proves nothing")]
