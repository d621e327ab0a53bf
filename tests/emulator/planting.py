"""Records a sound kernel's launch, and edits its PTX or host code."""

import dataclasses
import re

import jax
import numpy as np

import pallas_bench as pb
from pallas_bench.emulator.context import Emulation, emulating
from pallas_bench.emulator.hazards import Waivers

FIRST, LAST = slice(1), slice(-1, None)


def record(card, fn, *args, warn=()):
    """The last launch's kernel, inputs and outputs."""
    launches = []

    class Recording(Emulation):
        def launch(self, kernel, inputs):
            launches.append((kernel, [*map(np.array, inputs)], super().launch(kernel, inputs)))
            return launches[-1][-1]

    with emulating(Recording(card, waivers=Waivers(warn))):
        jax.block_until_ready(jax.jit(fn)(*args))
    return launches[-1]


def edit(pattern, replacement="", which=slice(None), text="ptx"):
    """Replaces the chosen matches of a pattern."""

    def plant(kernel):
        code = getattr(kernel, text)
        matches = list(re.finditer(pattern, code))[which]
        assert matches, f"nothing matches {pattern}"
        for match in reversed(matches):
            code = code[: match.start()] + match.expand(replacement) + code[match.end() :]
        return dataclasses.replace(kernel, **{text: code})

    return plant


def drop(opcode, which=slice(None)):
    return edit(rf"(@!?%\w+\s+)?{opcode}[^;]*;", "", which)


def operand(opcode, value, which=slice(None)):
    """Replaces an instruction's last operand."""
    return edit(rf"({opcode}[^;]*[, \t])[%\w]+;", rf"\g<1>{value};", which)


def skip_waits(text, which=slice(None)):
    """Makes the barrier waits pass at once whose Python source has `text` in it."""

    def plant(kernel):
        sites = [i.site for i in kernel.program.module.instructions if "try_wait" in i.opcode]
        chosen = [index for index, site in enumerate(sites) if text in source_near(site)][which]
        assert chosen
        for index in reversed(chosen):
            where = slice(index, index + 1)
            kernel = edit(r"mbarrier.try_wait\S* P1,[^;]*;", "setp.eq.b32 P1, 0, 0;", where)(kernel)
        return kernel

    return plant


def source_near(site):
    file, line = site.rsplit(":", 1)
    with open(file, encoding="utf-8") as source:
        return "".join(source.readlines()[int(line) - 2 : int(line)])


def outcome(card, seed, faulty, inputs, right):
    """The kind of hazard, or else whether the values are "wrong" or the fault is "missed"."""
    try:
        outputs = Emulation(card, seed).launch(faulty, inputs)
    except pb.Hazard as hazard:
        assert re.match(rf"{hazard.kind} in \w+ at \S+\.py:\d+: ", str(hazard))
        return hazard.kind
    return "missed" if outputs[0].tobytes() == right[0].tobytes() else "wrong"
