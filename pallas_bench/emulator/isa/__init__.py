"""The emulator's rules: one function for each family of PTX instructions.

A rule is given a `Decoder` for one instruction. It reads the modifiers and operands once, and
returns the closure that runs the instruction. Each file collects its rules in `RULES`, and
`GENERATIONS` lists the files that each PTX target has.

Throughout the emulator, "ISA" means NVIDIA's "Parallel Thread Execution ISA", version 9.1. Each
rule gives the number and the title of its section there. The title of an instruction's section is
cut down to the instruction's name. Numbers change between versions, so in another version search
for the title.

A launch's limits come from the CUDA programming guide, and a TMA descriptor's from the CUDA driver
API. Where the ISA's text is silent, the rules make the assumptions below, each followed by its
evidence. docs/emulator.md lists those that have no evidence.

- The layouts of MMA fragments, of tensor memory and of block scales, TMA's swizzles, and im2col's
  order of windows: JAX's, tokamax's and Triton's kernels give right values with them.
- The `16x64b` shape, an A of 64 rows in tensor memory, a transposed tf32 operand and sparsity
  metadata: they follow CUTLASS's layouts.
- A 4-bit or 6-bit value in a byte of tensor memory ends at bit 5: the ISA says so of `mma.sync`.
- One warp's `wgmma.wait_group` covers its warpgroup: JAX's clustered matmul and CUTLASS's
  sm90_pipeline.hpp rely on that.
- TMA clips each axis separately, a clipped load counts its whole box, and a copy of 0 bytes does
  nothing: JAX's GPU tests of out-of-bounds reads expect that.
- A TMA box must start on a 16-byte boundary: see Triton's issues 7385 and 9112.
- A tensor core drops a tf32 operand's low 13 bits: Triton's issue 10629 and JAX's issue 23182
  measure such errors.
- A TMA load of tf32 rounds to nearest even: a test in Triton's pull request 11751 expects that.
- `elect.sync` picks the lowest lane, `try_wait` blocks until it succeeds, and blocks go to the SMs
  in turn: the ISA allows all three.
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
