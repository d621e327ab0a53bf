"""Moves, selections and branches."""

import numpy as np

from pallas_bench.emulator import addresses, paths
from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules, bits_type, elements, size_of
from pallas_bench.emulator.program import Compute, Effect, Lanes, Registers
from pallas_bench.emulator.warp import Warp

RULES = Rules()


@RULES.of("mov")
def _mov(op: Decoder) -> Compute:
    """Copies a value, packs a vector into one register, or unpacks one.

    ISA: 9.7.9.3 "mov", 9.7.9.4 "mov".
    """
    kind = bits_type(declared := op.need(*TYPES))
    targets, sources = map(elements, op.operands)
    if len(sources) > 1:
        return _pack(op, kind, sources)
    if len(targets) > 1:
        return _unpack(op, kind, targets)
    source, stored = op.source(sources[0], declared)
    if stored != kind:
        return op.lanewise(lambda a: a, kind, kind)
    target, _ = op.target(targets[0], kind)
    op.file.copied_to.add(target)

    def copy(registers: Registers) -> None:
        registers[target] = registers[source]

    return Compute(copy, copies=True)


def _pack(op: Decoder, kind: str, sources: list[str]) -> Compute:
    part = f"b{8 * size_of(kind) // len(sources)}"
    write, readers = op.writer(op.operands[0], kind), [op.reader(s, part) for s in sources]

    def run(registers: Registers) -> None:
        write(registers, np.array([read(registers) for read in readers]).T.ravel())

    return Compute(run)


def _unpack(op: Decoder, kind: str, targets: list[str]) -> Compute:
    part = f"b{8 * size_of(kind) // len(targets)}"
    read, writers = op.reader(op.operands[1], kind), [op.writer(t, part) for t in targets]

    def run(registers: Registers) -> None:
        parts = read(registers).view(TYPES[part]).reshape(-1, len(writers)).T.copy()
        for write, value in zip(writers, parts, strict=True):
            write(registers, value)

    return Compute(run)


@RULES.of("selp")
def _selp(op: Decoder) -> Compute:
    """Selects one of two values by a predicate.

    ISA: 9.7.6.3 "selp".
    """
    kind = op.need(*TYPES)

    def select(a: np.ndarray, b: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        return np.where(chosen, a, b)

    return op.lanewise(select, kind, kind, kind, "pred")


@RULES.of("cvta")
def _cvta(op: Decoder) -> Compute:
    """Converts an address to or from its generic form. Here only shared addresses change.

    ISA: 9.7.9.20 "cvta".
    """
    to_space, kind = op.take("to"), op.need("u64")
    space = op.need("global", "param", "const", "local", "shared", "shared::cta", "shared::cluster")
    window = np.uint64(addresses.SHARED_WINDOW if space.startswith("shared") else 0)
    return op.lanewise(lambda a: a - window if to_space else a + window, kind, kind)


@RULES.of("bra")
def _bra(op: Decoder) -> Effect:
    """Sends the active lanes to a label.

    ISA: 9.7.12.3 "bra".
    """
    op.skip("uni")
    (target,) = paths.targets(op.instruction)
    return Effect(lambda warp, lanes: warp.branch(target, lanes))


@RULES.of("brx.idx")
def _indexed_branch(op: Decoder) -> Effect:
    """Sends each lane to the label that its index picks from a table.

    ISA: 9.7.12.4 "brx.idx".
    """
    op.skip("uni")
    read, targets = op.reader(op.operands[0], "u32"), paths.targets(op.instruction)

    def run(warp: Warp, lanes: Lanes) -> None:
        indices = read(warp.registers)
        taken = set(indices[lanes].tolist())
        if max(taken) >= len(targets):
            raise Hazard("out of bounds", f"it takes branch {max(taken)} of {len(targets)}")
        for index in taken:
            warp.branch(targets[index], lanes & (indices == index) if len(taken) > 1 else lanes)

    return Effect(run)


@RULES.of("ret", "exit")
def _exit(op: Decoder) -> Effect:
    """Ends the active lanes. Device functions have been inlined, so `ret` is `exit`.

    ISA: 9.7.12.6 "ret", 9.7.12.7 "exit".
    """
    op.skip("uni")
    return Effect(Warp.exit)


@RULES.of("trap")
def _trap(op: Decoder) -> Effect:
    """Reports a hazard, since a card would abort the launch.

    ISA: 9.7.19.4 "trap".
    """

    def run(warp: Warp, lanes: Lanes) -> None:
        raise Hazard("launch", f"{warp.agent.name} executes `trap`, which aborts the launch")

    return Effect(run)
