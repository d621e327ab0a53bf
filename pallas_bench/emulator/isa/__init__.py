"""The emulator's rules: one function for each family of PTX instructions.

A rule is given a `Decoder` for one instruction. It reads the modifiers and operands once, and
returns the closure that runs the instruction. Each file collects its rules in `RULES`, and
`GENERATIONS` lists the files that each PTX target has.

Throughout the emulator, "ISA" means NVIDIA's "Parallel Thread Execution ISA", version 9.1. Each
rule gives the number and the title of its section there. The title of an instruction's section is
cut down to the instruction's name. Numbers change between versions, so in another version search
for the title. Where the ISA is silent, docs/emulator.md lists what the rules assume.
"""

import re

from pallas_bench.emulator import ptx
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.isa.common import (
    async_copies,
    atomics,
    barriers,
    calls,
    conversions,
    floats,
    hints,
    integers,
    lanes,
    loads,
    mbarriers,
    mma,
    moves,
    subwords,
    timers,
)
from pallas_bench.emulator.isa.decoder import UNKNOWN, Decoder, Refusal, RegisterFile, Rule
from pallas_bench.emulator.isa.sm90 import (
    bulk_copies,
    clusters,
    registers,
    remote_stores,
    wgmma,
)
from pallas_bench.emulator.isa.sm100 import (
    launch_control,
    tcgen05_copies,
    tcgen05_mma,
    tcgen05_ordering,
    tcgen05_transfers,
    tensor_memory,
)
from pallas_bench.emulator.program import Program, Step

MAX_LISTED = 12  # The most missing instructions that one refusal names.
_ARITHMETIC = (moves, integers, subwords, floats, conversions, lanes, mma)
_COMMON = (*_ARITHMETIC, loads, async_copies, atomics, barriers, mbarriers, calls, hints)
_FROM_HOPPER = (*_COMMON, clusters, bulk_copies, remote_stores, registers)
_TCGEN05 = (tensor_memory, tcgen05_ordering, tcgen05_transfers, tcgen05_copies, tcgen05_mma)
_WITH_TCGEN05 = (*_FROM_HOPPER, *_TCGEN05, launch_control)
GENERATIONS = {
    **dict.fromkeys(("sm_80", "sm_86", "sm_89"), _COMMON),
    "sm_90a": (*_FROM_HOPPER, wgmma),
    "sm_100a": _WITH_TCGEN05,
    "sm_103a": _WITH_TCGEN05,
    "sm_120a": (*_FROM_HOPPER, launch_control),
}


def decode(module: ptx.Module) -> Program:
    """Decodes a kernel, or raises one `NotEmulated` that lists everything that has no rule."""
    rules, file = rules_for(module.target), RegisterFile(module)
    steps: list[Step] = []
    missing: dict[tuple[str, str], Refusal] = {}
    for instruction in module.instructions:
        try:
            steps.append(decode_one(instruction, rules, file))
        except Refusal as refusal:
            # An unknown modifier is listed once, whichever others it is combined with.
            name = instruction.opcode.partition(".")[0] if refusal.part else instruction.opcode
            missing.setdefault((name, refusal.part), refusal)
    if missing:
        raise NotEmulated(_listed([*missing.values()]))
    timers.warn_if_read(module)
    return Program(module, steps, file.initial, file.special, file.narrowest_shared_access)


def _listed(refusals: list[Refusal]) -> str:
    """Joins refusals into one message, which shows the first `MAX_LISTED` and counts the rest."""
    items = [re.sub(r"[^\s(]*/site-packages/", "", str(x)).removeprefix(UNKNOWN) for x in refusals]
    if len(items) > MAX_LISTED:
        items[MAX_LISTED:] = [f"{len(items) - MAX_LISTED} more"]
    return UNKNOWN + "; nor ".join(items)


def rules_for(target: str) -> dict[str, list[Rule]]:
    """Returns the rules of a PTX target, by the start of the opcodes that they are for."""
    if target not in GENERATIONS:
        known = ", ".join(GENERATIONS)
        raise NotEmulated(f"the emulator runs PTX for {known}, not for {target}")
    rules: dict[str, list[Rule]] = {}
    for family in GENERATIONS[target]:
        for name, rule in family.RULES.items():
            rules.setdefault(name, []).append(rule)
    return rules


def decode_one(
    instruction: ptx.Instruction, rules: dict[str, list[Rule]], file: RegisterFile
) -> Step:
    """Decodes one instruction with the rule whose name is the longest prefix of its opcode.

    Several rules can share a name, as integer and float `add` do. The first that accepts the
    instruction's types is used.
    """
    words = instruction.opcode.split(".")
    for length in range(len(words), 0, -1):
        for rule in rules.get(".".join(words[:length]), ()):
            decoder = Decoder(instruction, words[length:], file)
            if action := rule(decoder):
                return decoder.finish(timers.refreshing(decoder, action))
    raise Decoder(instruction, [], file).refusal()
