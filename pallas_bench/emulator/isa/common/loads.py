"""Loads and stores."""

import numpy as np

from pallas_bench.emulator.isa.common import atomics, spaces
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules, bits_type, elements, size_of
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes, Wait
from pallas_bench.emulator.warp import Warp

RULES = Rules()
_CACHE_HINTS = r"nc|ca|cg|cs|lu|cv|wb|wt|weak|L[12]::\w+"


def _shape(op: Decoder) -> tuple[str, str, int]:
    """Returns an access's state space, its type, and the bytes that one lane moves."""
    while op.take_matching(_CACHE_HINTS):
        pass
    space, kind = spaces.take_space(op), op.need(*TYPES)
    vectors = ("v2", "v4", "v8") if space in ("global", "generic") else ("v2", "v4")
    size = size_of(kind) * int((op.take(*vectors) or "v1")[1])
    spaces.note_width(op, space, size)
    return space, kind, size


def _gather(
    warp: Warp, targets: list[spaces.Target], lanes: int, size: int, atomic: bool = False
) -> np.ndarray:
    """Loads `size` bytes for each active lane, and returns a (lanes, size) array."""
    data = spaces.load(targets, lanes, size, warp.access(), atomic)
    spaces.count(warp, targets, size)
    return data


def scatter(
    warp: Warp, targets: list[spaces.Target], data: np.ndarray, atomic: bool = False
) -> None:
    """Stores each active lane's row of `data`, which is a (lanes, size) array of bytes."""
    access = warp.access()
    for memory, offsets, lanes in targets:
        memory.store(offsets, data[lanes], access, atomic)
    spaces.count(warp, targets, data.shape[1])
    warp.grid.changes += 1


@RULES.of("ld")
def _load(op: Decoder) -> Effect:
    """Loads a value or a vector. An ordered load ends the warp's turn, as a loop may spin on it.

    ISA: 9.7.9.8 "ld", 9.7.9.9 "ld.global.nc".
    """
    order = atomics.take_order(op, "relaxed", "acquire", "volatile")
    space, kind, size = _shape(op)
    writers = [op.writer(name, kind) for name in elements(op.operands[0])]
    address, raw = op.address(op.operands[1]), TYPES[bits_type(kind)]

    def run(warp: Warp, lanes: Lanes) -> Wait | None:
        targets = spaces.resolve(warp, space, at := address(warp.registers), lanes)
        columns = _gather(warp, targets, len(at), size, atomic=bool(order)).view(raw).T.copy()
        for write, column in zip(writers, columns, strict=True):
            write(warp.registers, column)
        if not order:
            return None
        atomics.acquire(warp, targets, order)
        return warp.poll()

    return Effect(run, batches=None if order else "memory")


@RULES.of("st")
def _store(op: Decoder) -> Effect:
    """Stores a value or a vector.

    ISA: 9.7.9.11 "st".
    """
    order = atomics.take_order(op, "relaxed", "release", "volatile")
    space, kind, _ = _shape(op)
    address = op.address(op.operands[0])
    readers = [op.reader(name, kind) for name in elements(op.operands[1])]

    def run(warp: Warp, lanes: Lanes) -> None:
        targets = spaces.resolve(warp, space, address(warp.registers), lanes)
        data = np.array([read(warp.registers) for read in readers]).T.copy().view(np.uint8)
        scatter(warp, targets, data, atomic=bool(order))
        if order:
            atomics.release(warp, targets, order)

    return Effect(run, batches=None if order else "memory")


def _matrices(op: Decoder) -> tuple[str, int, bool]:
    """Returns the state space, the count of matrices, and whether they are transposed."""
    op.need("m8n8")
    op.need("b16")
    return spaces.take_space(op), int(op.need("x1", "x2", "x4")[1]), bool(op.take("trans"))


def _addressing(lanes: Lanes, width: int, count: int) -> Lanes:
    """Returns the lanes that give addresses. Lanes 8i to 8i + 7 give the rows of matrix i."""
    return lanes if count == 4 else np.resize(lanes, width) & (np.arange(width) % WARP < 8 * count)


@RULES.of("ldmatrix.sync.aligned")
def _load_matrices(op: Decoder) -> Effect:
    """Loads 8x8 matrices. Lane t gets the 32-bit word t mod 4 of row t / 4 of each.

    ISA: 9.7.14.5.15 "ldmatrix".
    """
    space, count, transposed = _matrices(op)
    writers = [op.writer(name, "b32") for name in elements(op.operands[0])]
    address = op.address(op.operands[1])

    def run(warp: Warp, lanes: Lanes) -> None:
        at = address(warp.registers)
        targets = spaces.resolve(warp, space, at, _addressing(lanes, len(at), count))
        matrices = _gather(warp, targets, len(at), 16).view(np.uint16).reshape(-1, 4, 8, 8)
        words = (matrices.mT if transposed else matrices).swapaxes(0, 1).reshape(4, -1)
        for write, matrix in zip(writers, words[:count], strict=True):
            write(warp.registers, matrix)

    return Effect(run, converged=True, batches="memory")


@RULES.of("stmatrix.sync.aligned")
def _store_matrices(op: Decoder) -> Effect:
    """Stores 8x8 matrices from the layout that `ldmatrix` gives.

    ISA: 9.7.14.5.16 "stmatrix".
    """
    space, count, transposed = _matrices(op)
    address = op.address(op.operands[0])
    readers = [op.reader(name, "b32") for name in elements(op.operands[1])]

    def run(warp: Warp, lanes: Lanes) -> None:
        at = address(warp.registers)
        words = np.zeros((4, len(at)), np.uint32)
        words[:count] = [read(warp.registers) for read in readers]
        matrices = words.view(np.uint16).reshape(4, -1, 8, 8).swapaxes(0, 1)
        rows = (matrices.mT if transposed else matrices).ravel().view(np.uint8).reshape(-1, 16)
        scatter(warp, spaces.resolve(warp, space, at, _addressing(lanes, len(at), count)), rows)

    return Effect(run, converged=True, batches="memory")


@RULES.of("movmatrix.sync.aligned.m8n8.trans.b16")
def _transpose_matrix(op: Decoder) -> Effect:
    """Transposes an 8x8 matrix that is spread over the warp's registers.

    ISA: 9.7.14.5.17 "movmatrix".
    """
    transpose = op.lanewise(lambda a: a.view(np.uint16).reshape(8, 8).T.ravel(), "b32", "b32")
    return Effect(lambda warp, lanes: transpose.run(warp.registers), converged=True)
