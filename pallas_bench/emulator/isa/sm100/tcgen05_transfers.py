"""`tcgen05.ld` and `tcgen05.st`: a warp moves words between its registers and tensor memory."""

from collections.abc import Callable, Iterator

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, Rules, elements
from pallas_bench.emulator.isa.sm100.tcgen05_ordering import Operations
from pallas_bench.emulator.isa.sm100.tensor_memory import (
    LANE_GROUP,
    QUARTERS,
    TensorMemory,
    whole_warp,
)
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes, Registers
from pallas_bench.emulator.warp import Warp

RULES = Rules()
# For each shape, the lane and the column in tensor memory of register i of thread t.
# ISA: 9.7.16.2.3.1 "Memory Layout".
_FRAGMENTS: dict[str, Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "32x32b": lambda i, t: (t, i),
    "16x32bx2": lambda i, t: (t % 16, i),
    "16x64b": lambda i, t: (t // 4 + 8 * (t % 2), t // 2 % 2 + 2 * i),
    "16x128b": lambda i, t: (t // 4 + 8 * (i % 2), t % 4 + 4 * (i // 2)),
    "16x256b": lambda i, t: (t // 4 + 8 * (i // 2 % 2), 2 * (t % 4) + i % 2 + 8 * (i // 4)),
}


class _Transfer:
    """The words of tensor memory that a load or a store touches.

    `offsets` are the operands that follow the address. Only the shape 16x32bx2 has one, and its
    upper 16 threads add it to the address.
    """

    def __init__(
        self, op: Decoder, kind: str, registers: int, address: str, offsets: list[str]
    ) -> None:
        shape = op.need(*_FRAGMENTS)
        op.take_matching(r"x\d+")
        if len(offsets) != (shape == "16x32bx2"):
            raise op.refusal("the operands of ")
        lane, column = _FRAGMENTS[shape](*np.indices((registers, WARP)))
        # When packed, a register holds the low halves of two neighbouring columns.
        self._packed = bool(op.take("pack::16b" if kind == "ld" else "unpack::16b"))
        if self._packed:
            lane, column = lane.repeat(2, axis=1), 2 * column.repeat(2, axis=1)
            column[:, 1::2] += 1
        self._kind, self._address = kind, op.address(address)
        self._offsets = sorted({0, *map(op.integer, offsets)})
        self._rows, self._columns = int(lane.max()) + 1, int(column.max()) + 1
        # Each offset serves an equal share of the threads, and the shares are laid out alike.
        share = lane.shape[1] // len(self._offsets)
        self._places = lane[:, :share], column[:, :share]

    def load(self, warp: Warp, lanes: Lanes) -> np.ndarray:
        """Returns the words of each (register, thread)."""
        words = np.hstack([window[self._places] for window in self._windows(warp, lanes, "reads")])
        return words.astype(np.uint16, order="C").view(np.uint32) if self._packed else words

    def store(self, warp: Warp, lanes: Lanes, words: np.ndarray) -> None:
        shares = np.hsplit(words.view(np.uint16) if self._packed else words, len(self._offsets))
        for window, share in zip(self._windows(warp, lanes, "writes"), shares, strict=True):
            window[self._places] = share

    def _windows(self, warp: Warp, lanes: Lanes, verb: str) -> Iterator[np.ndarray]:
        """Yields a view of the rectangle of words at each offset.

        ISA: 9.7.16.8.1 "Access restrictions".
        """
        address = whole_warp(warp, lanes, self._address(warp.registers))
        own, memory = warp.index % QUARTERS * WARP, warp.block.parts[TensorMemory]
        warp.grid.accesses += 1
        access = warp.parts[Operations].begin_transfer(self._kind)
        for offset in self._offsets:
            first, column = divmod(address + offset, 2**16)
            if first < WARP:  # Mosaic leaves it to the hardware to add the warp's lanes.
                first += own
            if first % LANE_GROUP or not own <= first <= own + WARP - self._rows:
                detail = f"warp {warp.index} {verb} from lane {first} of tensor memory"
                raise Hazard("out of bounds", f"{detail}, but has only {own} to {own + WARP - 1}")
            yield memory.use(range(first, first + self._rows), column, self._columns, access, verb)


@RULES.of("tcgen05.st.sync.aligned")
def _store(op: Decoder) -> Effect:
    """Stores registers to the warp's own 32 lanes of tensor memory.

    ISA: 9.7.16.8.4 "tcgen05.st".
    """
    op.need("b32")
    address, *offsets, names = op.operands
    readers = [op.reader(name, "b32") for name in elements(names)]
    transfer = _Transfer(op, "st", len(readers), address, offsets)

    def run(warp: Warp, lanes: Lanes) -> None:
        transfer.store(warp, lanes, np.array([read(warp.registers) for read in readers]))

    return Effect(run, converged=True)


@RULES.of("tcgen05.ld.sync.aligned", "tcgen05.ld.red.sync.aligned")
def _load(op: Decoder) -> Effect:
    """Loads registers from the warp's own 32 lanes of tensor memory.

    The registers may be read before the load's wait, since the hardware tracks that dependency.

    ISA: 9.7.16.8.3 "tcgen05.ld", 9.7.16.6.4.5 "Register dependencies, same thread".
    """
    if ".red." in op.instruction.opcode:
        names, reduced, address, *offsets = op.operands
        reduce = _reduction(op, reduced)
    else:
        op.need("b32")
        names, address, *offsets = op.operands
        reduce = None
    writers = [op.writer(name, "b32") for name in elements(names)]
    transfer = _Transfer(op, "ld", len(writers), address, offsets)

    def run(warp: Warp, lanes: Lanes) -> None:
        words = np.ascontiguousarray(transfer.load(warp, lanes))
        for write, register in zip(writers, words, strict=True):
            write(warp.registers, register)
        if reduce:
            reduce(warp.registers, words)

    return Effect(run, converged=True)


def _reduction(op: Decoder, target: str) -> Callable[[Registers, np.ndarray], None]:
    """Returns a function that writes the least or the greatest of each thread's loaded words."""
    kind = op.need("f32", "u32", "s32")
    picks: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum}
    if kind == "f32" and not op.take("NaN"):
        picks = {"min": np.fmin, "max": np.fmax}
    pick, absolute = picks[op.need(*picks)], kind == "f32" and op.take("abs")
    write = op.writer(target, kind)

    def reduce(registers: Registers, words: np.ndarray) -> None:
        values = words.view(TYPES[kind])
        write(registers, pick.reduce(np.abs(values) if absolute else values))

    return reduce
