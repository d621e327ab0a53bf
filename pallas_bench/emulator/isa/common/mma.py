"""`mma.sync`: one warp's matrix multiplication, from registers to registers."""

import functools
import operator

import numpy as np

from pallas_bench.emulator.isa.decoder import FP8, TYPES, Decoder, Rules, elements
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Effect, Lanes
from pallas_bench.emulator.warp import Warp

RULES = Rules()
OPERAND_TYPES = {name: TYPES[name] for name in ("f16", "bf16", "tf32", "s8", "u8")}
OPERAND_TYPES |= {name: np.dtype(dtype) for name, dtype in FP8.items()}
_NIBBLES = ("s4", "u4")


def values(data: np.ndarray, kind: str) -> np.ndarray:
    """Converts rows of an operand's bytes to float32 values."""
    if kind == "tf32":  # The low 13 bits are dropped.
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    if kind == "bf16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    table = _decoding_table(kind)
    decoded = table.take(data.view(np.uint16 if len(table) > 256 else np.uint8), axis=0)
    return decoded.reshape(*data.shape[:-1], -1)


@functools.cache
def _decoding_table(kind: str) -> np.ndarray:
    """Returns the values in every bit pattern, since a lookup is quicker than a conversion."""
    if kind in _NIBBLES:
        nibbles = (np.arange(256)[:, None] >> [0, 4]) & 15
        return ((nibbles ^ 8) - 8 if kind == "s4" else nibbles).astype(np.float32)
    dtype = OPERAND_TYPES[kind]
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    return patterns.view(dtype).astype(np.float32)


def operand_rows(registers: np.ndarray, rows: int) -> np.ndarray:
    """Gathers the bytes of 8 or 16 rows of an operand from a warp's (register, lane) words.

    Lane t has word t mod 4 of row t / 4. Registers step through the rows by 8, and then along k.

    ISA: 9.7.14.5.8 "Matrix Fragments for mma.m16n8k16 with floating point type",
    9.7.15.5.1.1 "Register Fragments".
    """
    by_index = registers.reshape(-1, rows // 8, 8, 4)
    return by_index.transpose(1, 2, 0, 3).copy().reshape(rows, -1).view(np.uint8)


def d_matrix(registers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Gathers a warp's (16, n) accumulator from its (register, lane) words.

    Value i of lane t is at row t / 4 + 8 (i / 2 mod 2), column 8 (i / 4) + 2 (t mod 4) + i mod 2.

    ISA: 9.7.14.5.8 "Matrix Fragments for mma.m16n8k16 with floating point type",
    9.7.15.5.1.1 "Register Fragments".
    """
    per_lane = registers.T.copy().view(dtype)
    by_index = per_lane.reshape(8, 4, -1, 2, 2)  # t / 4, t mod 4, i / 4, i / 2 mod 2, i mod 2
    return by_index.transpose(3, 0, 2, 1, 4).reshape(16, -1)


def d_registers(matrix: np.ndarray) -> np.ndarray:
    """Spreads an accumulator over (register, lane) words. It is the inverse of `d_matrix`."""
    by_index = matrix.reshape(2, 8, -1, 4, 2).transpose(1, 3, 2, 0, 4)
    return by_index.reshape(32, -1).view(np.uint32).T.copy()


def accumulate(matrix: np.ndarray, product: np.ndarray, saturate: bool) -> None:
    """Adds a product to an accumulator in place. `saturate` clamps int32 sums."""
    if matrix.dtype == np.int32:  # The sums of one instruction are exact in float32.
        total = matrix + product.astype(np.int64)
        matrix[...] = total.clip(-(2**31), 2**31 - 1) if saturate else total
    else:
        matrix += product


@RULES.of("mma.sync.aligned")
def _mma(op: Decoder) -> Effect:
    """Computes D = A B + C for one m16n8 tile.

    ISA: 9.7.14.5.14 "mma".
    """
    if op.take("block_scale"):
        raise op.refusal("the block scales of ")
    op.need("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32", "m16n8k64")
    op.need("row")
    op.need("col")
    kind, saturate = op.need("f32", "f16", "s32"), bool(op.take("satfinite"))
    a_kind, b_kind = (op.need(*OPERAND_TYPES, *_NIBBLES) for _ in "ab")
    dtype = TYPES[op.need(kind)]
    targets = [op.target(name, "b32")[0] for name in elements(op.operands[0])]
    a, b, c = ([op.source(name, "b32")[0] for name in elements(x)] for x in op.operands[1:])
    read = operator.itemgetter(*a, *b, *c)

    def run(warp: Warp, lanes: Lanes) -> None:
        given = np.concatenate(read(warp.registers)).reshape(len(a + b + c), -1)
        tiles = given.shape[1] // WARP
        a_index, b_index, d_index = _fragment_indices(len(a), len(b), dtype.itemsize, tiles)
        product = values(given.take(a_index), a_kind) @ values(given.take(b_index), b_kind).mT
        d = given[-len(c) :]
        accumulate(d.view(dtype), product.take(d_index), saturate)
        for slot, register in zip(targets, d, strict=True):
            warp.registers[slot] = register

    return Effect(run, converged=True, batches="registers")


@functools.cache
def _fragment_indices(a: int, b: int, itemsize: int, tiles: int) -> tuple[np.ndarray, ...]:
    """Works out the rearrangements of a batch of `mma`s once, as indices.

    `a` and `b` are the numbers of those operands' registers. The first two results pick each tile's
    A and B from the (register, lane) words. The third picks D's registers from the products.
    """
    words = np.arange((a + b) * tiles * WARP, dtype=np.uint32).reshape(a + b, tiles, WARP)
    a_index, b_index = (
        np.array(
            [operand_rows(tile, rows).view(np.uint32) for tile in part.swapaxes(0, 1)], np.intp
        )
        for part, rows in ((words[:a], 16), (words[a:], 8))
    )
    places = np.arange(16 * 8, dtype=f"u{itemsize}").reshape(16, 8)
    one_tile = d_registers(places).view(places.dtype).astype(np.intp)
    return a_index, b_index, np.hstack([one_tile + tile * places.size for tile in range(tiles)])
