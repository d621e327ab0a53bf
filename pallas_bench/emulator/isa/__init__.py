"""The emulator's rules: one function for each family of PTX instructions.

A rule is given a `Decoder` for one instruction. It reads the modifiers and operands once, and
returns the closure that runs the instruction. Each file collects its rules in `RULES`, and
`GENERATIONS` lists the files that each PTX target has.

Throughout the emulator, "ISA" means NVIDIA's "Parallel Thread Execution ISA", version 9.1. Each
rule gives the number and the title of its section there. The title of an instruction's section is
cut down to the instruction's name. Numbers change between versions, so in another version search
for the title. Where the ISA is silent, docs/emulator.md lists what the rules assume.
"""

from pallas_bench.emulator import ptx
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.isa.common import (
    async_copies,
    atomics,
    barriers,
    calls,
    conversions,
    floats,
    integers,
    lanes,
    loads,
    mma,
    moves,
)
from pallas_bench.emulator.isa.decoder import Decoder, RegisterFile, Rule
from pallas_bench.emulator.isa.sm90 import (
    bulk_copies,
    clusters,
    mbarriers,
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

_ARITHMETIC = (moves, integers, floats, conversions, lanes, mma)
_COMMON = (*_ARITHMETIC, loads, async_copies, atomics, barriers, calls)
_FROM_HOPPER = (*_COMMON, clusters, mbarriers, bulk_copies, remote_stores, registers)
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
    """Decodes a kernel, or raises `NotEmulated` if any instruction or modifier has no rule."""
    rules, file = rules_for(module.target), RegisterFile(module)
    steps = [decode_one(instruction, rules, file) for instruction in module.instructions]
    return Program(module, steps, file.initial, file.special, file.narrowest_shared_access)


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
                return decoder.finish(action)
    raise Decoder(instruction, [], file).refusal()
