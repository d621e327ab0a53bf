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


def values(data: np.ndarray, kind: str) -> np.ndarray:
    """Converts rows of an operand's bytes to float32 values."""
    if kind == "tf32":  # The low 13 bits are dropped.
        return (data.view(np.uint32) & 0xFFFFE000).view(np.float32)
    table = _decoding_table(kind)
    return table.take(data.view(np.uint16 if table.size > 256 else np.uint8))


@functools.cache
def _decoding_table(kind: str) -> np.ndarray:
    """Returns the value of every bit pattern, since a lookup is quicker than a conversion."""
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
    if matrix.dtype == np.int32:  # Sums of 32 products of bytes are exact in float32.
        total = matrix + product.astype(np.int64)
        matrix[...] = total.clip(-(2**31), 2**31 - 1) if saturate else total
    else:
        matrix += product


@RULES.of("mma.sync.aligned")
def _mma(op: Decoder) -> Effect:
    """Computes D = A B + C for one m16n8 tile.

    ISA: 9.7.14.5.14 "mma".
    """
    op.need("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
    op.need("row")
    op.need("col")
    kind, saturate = op.need("f32", "f16", "s32"), bool(op.take("satfinite"))
    a_kind, b_kind, _ = op.need(*OPERAND_TYPES), op.need(*OPERAND_TYPES), op.need(kind)
    targets = [op.target(name, "b32")[0] for name in elements(op.operands[0])]
    a, b, c = ([op.source(name, "b32")[0] for name in elements(x)] for x in op.operands[1:])
    read, dtype = operator.itemgetter(*a, *b, *c), TYPES[kind]
    # Kernels issue a great many of these, so each rearrangement is worked out once, as indices.
    words = np.arange(WARP * len(a + b), dtype=np.uint32).reshape(-1, WARP)
    a_index, b_index = (
        operand_rows(part, rows).view(np.uint32).astype(np.intp)
        for part, rows in ((words[: len(a)], 16), (words[len(a) :], 8))
    )
    places = np.arange(16 * 8, dtype=f"u{dtype.itemsize}").reshape(16, 8)
    d_index = d_registers(places).view(places.dtype).astype(np.intp)

    def run(warp: Warp, lanes: Lanes) -> None:
        registers = warp.registers
        given = np.concatenate(read(registers))
        product = values(given.take(a_index), a_kind).dot(values(given.take(b_index), b_kind).T)
        d = given[words.size :].reshape(-1, WARP).copy()
        accumulate(d.view(dtype), product.take(d_index), saturate)
        for slot, register in zip(targets, d, strict=True):
            registers[slot] = register

    return Effect(run, converged=True)
