"""`tcgen05.mma`: one thread starts a block's matrix multiplication, or that of a pair of blocks.

Each quarter of the lanes of tensor memory computes its own part of the product, and reads only its
own lanes. So the matrices here have a leading axis of quarters.

ISA: 9.7.16.10.5 "Data Path Layout Organization".
"""

import dataclasses
from typing import TYPE_CHECKING

import ml_dtypes
import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.common import mma
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.isa.sm100 import (
    instruction_descriptors,
    matrix_descriptors,
    narrow_floats,
)
from pallas_bench.emulator.isa.sm100.instruction_descriptors import KINDS, Form, Operand, Qualifiers
from pallas_bench.emulator.isa.sm100.tcgen05_ordering import Operations, in_tensor_memory
from pallas_bench.emulator.isa.sm100.tensor_memory import (
    LANES,
    QUARTERS,
    TensorMemory,
    cta_group,
    take_cta_group,
)
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.ordering import Access
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.cluster import Block

RULES = Rules()
WORK = 8  # What one costs to emulate, in loads and stores.
_SCALE_BLOCKS = {
    "scale_vec::1X": 32,
    "scale_vec::2X": 32,
    "scale_vec::4X": 16,
    "block32": 32,
    "block16": 16,
}
# The value of every byte as a scale. They are float64, because A's may undo B's beyond float32.
# A ue4m3 with its top bit set is undefined, and reads as NaN.
_BYTES = np.arange(256, dtype=np.uint8)
_SCALES = {
    "ue8m0": _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float64),
    "ue4m3": _BYTES.clip(max=0x7F).view(ml_dtypes.float8_e4m3fn).astype(np.float64),
}
_MEANINGFUL_METADATA = np.isin(range(16), [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b0110, 0b1110])


@dataclasses.dataclass
class _Quarters:
    """The lanes of a block's tensor memory that one MMA uses: all, or half of each quarter."""

    memory: TensorMemory
    access: Access
    first_lane: int
    lanes: int  # In each quarter.

    def read(self, address: int, columns: int) -> np.ndarray:
        """Returns a copy of some columns, as (quarter, lane, byte) bytes."""
        words = np.concatenate(self.use(address, columns, "reads"))
        return words.view(np.uint8).reshape(QUARTERS, self.lanes, -1)

    def use(self, address: int, columns: int, verb: str) -> list[np.ndarray]:
        """Returns a view of some columns for each run of neighbouring lanes."""
        lane, column = divmod(address, 2**16)
        if lane != self.first_lane:
            detail = f"an MMA {verb} from lane {lane}, but its accumulator starts at lane"
            raise Hazard("out of bounds", f"{detail} {self.first_lane}")
        runs = [range(LANES)]
        if self.lanes < WARP:
            runs = [range(start, start + self.lanes) for start in range(lane, LANES, WARP)]
        return [self.memory.use(run, column, columns, self.access, verb) for run in runs]


def _from_shared(block: "Block", descriptor: int, operand: Operand, access: Access) -> np.ndarray:
    """Reads an operand from shared memory, as (rows, k) values."""
    rows, depth, kind, bits = operand.rows, operand.depth, operand.type, operand.bits
    if not operand.k_major:
        data = matrix_descriptors.mn_major(block.shared, descriptor, rows, depth, bits // 8, access)
        return mma.values(data, kind).T
    data = matrix_descriptors.k_major(block.shared, descriptor, rows, depth * bits // 8, access)
    if bits == 8 and kind in narrow_floats.BITS:
        data = narrow_floats.decompress(data, narrow_floats.BITS[kind])
    return _values(data, operand)


def _from_tensor_memory(quarters: _Quarters, address: int, a: Operand) -> np.ndarray:
    """Reads A from tensor memory, as (quarter, row, k) values."""
    data = quarters.read(address, a.depth * a.bits // 32)
    return _values(np.concatenate(data), a).reshape(QUARTERS, quarters.lanes, a.depth)


def _values(data: np.ndarray, operand: Operand) -> np.ndarray:
    if operand.bits == 4:
        return narrow_floats.from_pairs(data)
    if operand.type in narrow_floats.BITS:
        return narrow_floats.from_containers(data, operand.type)
    return mma.values(data, operand.type)


def _scales(
    quarters: _Quarters, address: int, rows: int, first_byte: int, count: int, scale_type: str
) -> np.ndarray:
    """Reads `count` scales for each row of an operand, as (quarter, row, count) values.

    Every quarter has a copy of the scales. Those of row r are in the bytes of its lane r mod 32 and
    column r / 32. Under a k of 96 they can go on in a second word, which follows the first words of
    128 rows, or of 256.

    ISA: 9.7.16.10.7.2 "Scale Factor A ID", 9.7.16.10.7.3 "Scale Factor B ID".
    """
    columns, stride = -(-rows // WARP), 4 if rows <= LANES else 8
    words = [
        quarters.read(address + word * stride, columns).reshape(QUARTERS, WARP, columns, 4)
        for word in range(-(-(first_byte + count) // 4))
    ]
    chosen = np.concatenate(words, axis=-1)[..., first_byte : first_byte + count]
    return _SCALES[scale_type].take(chosen.swapaxes(1, 2).reshape(QUARTERS, -1, count)[:, :rows])


def _scaled(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    return values * scales.repeat(values.shape[-1] // scales.shape[-1], axis=-1)


def _expanded(a: np.ndarray, quarters: _Quarters, address: int, form: Form) -> np.ndarray:
    """Returns a sparse A with its zeros, from its stored values and their metadata.

    Four bits of metadata say which two of four places along k hold values. For 4-bit types, a place
    is a pair of values. A row's metadata fills two columns of its lane. For 16-bit types it takes
    one word, and rows r and r + 8 share their two lanes: the first lane has both rows' first half.

    ISA: 9.7.16.10.8 "Sparse Matrices".
    """
    if form.a.bits == 16:
        data = quarters.read(address + form.sparsity_selector, 1)
        data = data.reshape(-1, 2, 8, 2, 2).swapaxes(1, 3).reshape(LANES, -1)
    else:
        data = quarters.read(address, 2).reshape(LANES, -1)
    metadata = np.stack([data & 15, data >> 4], axis=-1).reshape(LANES, -1)
    if not (meaningful := _MEANINGFUL_METADATA.take(metadata)).all():
        row, group = np.argwhere(~meaningful)[0]
        detail = f"row {row} of a sparse MMA has the metadata {metadata[row, group]:#06b}"
        raise Hazard("out of bounds", f"{detail}, which the ISA leaves undefined")
    stored = a.reshape(*metadata.shape, 2, -1)
    places = np.stack([metadata & 3, metadata >> 2], axis=-1)
    dense = np.zeros((*metadata.shape, 4, stored.shape[-1]), a.dtype)
    np.put_along_axis(dense, places[..., None], stored, axis=2)
    return dense.reshape(QUARTERS, WARP, -1)


def _accumulate(
    quarters: _Quarters, address: int, product: np.ndarray, form: Form, add: bool
) -> None:
    """Adds a product to the accumulator at `address`, or overwrites it.

    ISA: 9.7.16.10.4.1 "Packing format for matrix D in Tensor Memory".
    """
    columns = product.shape[-1]
    runs = quarters.use(address, columns, "adds to" if add else "writes")
    for words, part in zip(runs, product.reshape(len(runs), -1, columns), strict=True):
        d: np.ndarray = words.view(form.result)[:, :: 4 // np.dtype(form.result).itemsize]
        if not add:
            words[...] = 0
        mma.accumulate(d, part, form.saturate)


def _issue(warp: Warp, qualifiers: Qualifiers, a_in_tmem: bool, operands: dict[str, int]) -> None:
    """Computes one MMA.

    With 128 rows in a block, each quarter has 32 of them. With 64 rows, each quarter of a single
    block has 16. In a pair, two quarters have the 64 rows of the left half of the product, and the
    other two those of its right half.

    ISA: 9.7.16.10.5.1 "Layout A (M = 256)", 9.7.16.10.5.2 "Layout B (M = 128 + cta-group::2 + Dense
    A matrix)", 9.7.16.10.5.4 "Layout D (M = 128 + cta-group::1)", 9.7.16.10.5.6 "Layout F (M = 64 +
    non .ws mode)".
    """
    form = instruction_descriptors.decode(operands["descriptor"], qualifiers)
    blocks = cta_group(warp, qualifiers.blocks)
    halved = len(blocks) == 2 and form.a.rows < LANES
    lanes = WARP if halved else form.a.rows // QUARTERS
    first_lane = operands["d"] >> 16
    if first_lane not in range(0, WARP, lanes):
        raise Hazard("out of bounds", f"an accumulator cannot start at lane {first_lane}")
    warp.grid.accesses += WORK
    access = warp.parts[Operations].begin_mma()
    parts = [_from_shared(block, operands["b"], form.b, access) for block in blocks]
    all_of_b = np.repeat(parts, 2, axis=0) if halved else np.concatenate(parts)
    for block in blocks:
        quarters = _Quarters(block.parts[TensorMemory], in_tensor_memory(access), first_lane, lanes)
        if a_in_tmem:
            a = _from_tensor_memory(quarters, operands["a"], form.a)
        else:
            a = _from_shared(block, operands["a"], form.a, access)
            a = (np.concatenate([a, a]) if halved else a).reshape(QUARTERS, lanes, -1)
        b = all_of_b
        if qualifiers.scale_block:
            each = form.a.depth // qualifiers.scale_block, form.scale_type
            a_scales = _scales(quarters, operands["a_scales"], form.a.rows, form.a.scale_id, *each)
            b_scales = _scales(quarters, operands["b_scales"], b.shape[-2], form.b.scale_id, *each)
            own_rows = np.arange(LANES).reshape(QUARTERS, WARP, 1) % form.a.rows
            a, b = _scaled(a, np.take_along_axis(a_scales, own_rows, 1)), _scaled(b, b_scales)
        if qualifiers.sparse:
            a = _expanded(a, quarters, operands["metadata"], form)
        if b.ndim == 2:  # All quarters have the same B, and one product is quicker than four.
            a = a.reshape(-1, a.shape[-1])
        product = (-a if form.negated else a) @ b.swapaxes(-1, -2)
        _accumulate(quarters, operands["d"], product, form, bool(operands["add"]))


@RULES.of("tcgen05.mma")
def _mma(op: Decoder) -> Effect:
    """Computes D = A B + D. A is in shared or tensor memory, and D is in tensor memory.

    A may be sparse, and A and B may have a scale for each block of values along k. In a pair, each
    block has its own rows of A and D, and supplies half of B's columns.

    ISA: 9.7.16.10.9.1 "tcgen05.mma", 9.7.16.10.9.2 "tcgen05.mma.sp".
    """
    kind, sparse, scale_block = op.need(*KINDS), bool(op.take("sp")), 0
    a_in_tmem = op.operands[1].startswith("[")
    types = {"d": "address", "a": "address" if a_in_tmem else "b64", "b": "b64"}
    if sparse:
        types["metadata"] = "address"
    types["descriptor"] = "b32"
    if KINDS[kind].scaled:
        op.need("block_scale")
        scale_block = _SCALE_BLOCKS[op.take(*_SCALE_BLOCKS) or "block32"]
        types |= {"a_scales": "address", "b_scales": "address"}
    types["add"] = "pred"
    if len(op.operands) != len(types):
        raise op.refusal("the lane masks or the scale of ")
    qualifiers = Qualifiers(kind, take_cta_group(op), sparse, scale_block)
    readers = {
        name: op.address(text) if types[name] == "address" else op.reader(text, types[name])
        for name, text in zip(types, op.operands, strict=True)
    }

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            operands = {name: int(read(warp.registers)[lane]) for name, read in readers.items()}
            _issue(warp, qualifiers, a_in_tmem, operands)

    return Effect(run)
