"""`tcgen05.cp`: one thread starts a copy from shared memory to tensor memory."""

import numpy as np

from pallas_bench.emulator.hazards import Hazard
from pallas_bench.emulator.isa.decoder import Decoder, Rules
from pallas_bench.emulator.isa.sm100 import matrix_descriptors, narrow_floats
from pallas_bench.emulator.isa.sm100.tcgen05_ordering import Operations, in_tensor_memory
from pallas_bench.emulator.isa.sm100.tensor_memory import (
    LANES,
    TensorMemory,
    cta_group,
    take_cta_group,
)
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

RULES = Rules()
# The rows and the bytes of a row that each shape copies.
_SHAPES = {"128x256b": (128, 32), "128x128b": (128, 16), "64x128b": (64, 16), "32x128b": (32, 16)}
# By a shape's rows and its multicast, which 32 of the rows each quarter of the lanes receives.
_QUARTERS = {
    (128, None): [0, 1, 2, 3],
    (64, "warpx2::02_13"): [0, 1, 0, 1],
    (64, "warpx2::01_23"): [0, 0, 1, 1],
    (32, "warpx4"): [0, 0, 0, 0],
}
_COMPRESSED_BITS = {"b4x16_p64": 4, "b6x16_p32": 6}


@RULES.of("tcgen05.cp")
def _copy(op: Decoder) -> Effect:
    """Copies the rows of a K-major matrix to the lanes of tensor memory.

    In a pair, each block copies from its own shared memory to its own tensor memory.

    ISA: 9.7.16.9.2 "tcgen05.cp".
    """
    count = take_cta_group(op)
    rows, row_bytes = _SHAPES[op.need(*_SHAPES)]
    if not (quarters := _QUARTERS.get((rows, op.take_matching(r"warpx.*")))):
        raise op.refusal("the multicast of ")
    source_rows = np.arange(rows).reshape(-1, WARP)[quarters].ravel()
    bits = _COMPRESSED_BITS[op.need(*_COMPRESSED_BITS)] if op.take("b8x16") else None
    readers = op.address(op.operands[0]), op.reader(op.operands[1], "b64")

    def issue(warp: Warp, address: int, descriptor: int) -> None:
        lane, column = divmod(address, 2**16)
        if lane:
            raise Hazard("out of bounds", f"a `tcgen05.cp` cannot start at lane {lane}")
        warp.grid.accesses += 1
        access = warp.parts[Operations].begin_copy()
        for block in cta_group(warp, count):
            data = matrix_descriptors.k_major(block.shared, descriptor, rows, row_bytes, access)
            if bits:
                data = narrow_floats.decompress(data, bits)
            words = block.parts[TensorMemory].use(
                range(LANES), column, row_bytes // 4, in_tensor_memory(access), "writes"
            )
            words[...] = data.view(np.uint32)[source_rows]

    def run(warp: Warp, lanes: Lanes) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            issue(warp, *(int(read(warp.registers)[lane]) for read in readers))

    return Effect(run)
