"""The PTX instructions of Blackwell's tensor cores (`tcgen05`), as functions of thread code.

These tensor cores keep their sums in tensor memory (TMEM), which has 128 lanes of 512 columns. An
address there has its lane in the upper 16 bits and its column in the lower.

The argument `blocks` is 2 where a pair of blocks multiplies as one (2-CTA), and otherwise 1.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from pallas_kernels.hardware import WARP
from pallas_kernels.thread.instructions import block_barrier, braced, elect_one_lane, warp_barrier
from pallas_kernels.thread.registers import (
    Integer,
    Predicate,
    Register,
    constant,
    only_if,
    ptx,
    thread,
)

LANES, COLUMNS = 128, 512  # The shape of tensor memory, in 32-bit words.
MMA_K_BYTES = 32  # The length along k of one `tcgen05.mma`.
# For each type, the instruction's kind, and the type's number in an instruction descriptor.
_TYPES = {
    "float16": ("f16", 0),
    "bfloat16": ("f16", 1),
    "float32": ("tf32", 2),
    "float8_e4m3fn": ("f8f6f4", 0),
    "float8_e5m2": ("f8f6f4", 1),
    "int8": ("i8", 1),
}


# Roles and synchronisation.


def warp_index() -> Register:
    """Returns the warp's index in its block. A shuffle shows ptxas that all lanes agree on it."""
    text = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
    return ptx(text, thread() // WARP, results=["b32"])[0]


def in_one_lane(body: Callable[[], object]) -> None:
    """Runs `body` in one elected lane, where ptxas keeps its values in uniform registers."""
    only_if(elect_one_lane(), body)
    warp_barrier()


def synchronize(blocks: int) -> None:
    """Waits for every thread of the block or the pair, and orders their `tcgen05` operations."""
    fence("before")
    if blocks == 1:
        block_barrier()
    else:
        ptx("barrier.cluster.arrive.aligned;")
        ptx("barrier.cluster.wait.aligned;")
    fence("after")


def warpgroup_barrier() -> None:
    """Waits for the warpgroup's four warps. Barrier 0 is the whole block's."""
    threads = 4 * WARP
    ptx(f"bar.sync $0, {threads};", thread() // threads + 1)


def fence(side: Literal["before", "after"]) -> None:
    """Orders `tcgen05` operations before the next arrival on a barrier, or after the last wait."""
    ptx(f"tcgen05.fence::{side}_thread_sync;")


def in_leader(address: Register, blocks: int) -> Register:
    """Maps an address in shared memory to the same place in the pair's first block."""
    if blocks == 1:
        return address
    return ptx("mapa.shared::cluster.u32 $0, $1, 0;", address, results=["b32"], ordered=False)[0]


def arrive_as_warp(barrier: Register, blocks: int) -> None:
    """Arrives once, when every lane is here. In a pair, the barrier may be the other block's."""
    fence("before")
    warp_barrier()
    text = f"@$1 mbarrier.arrive.shared::{'cta' if blocks == 1 else 'cluster'}.b64 _, [$0];"
    ptx(text, barrier, (thread() % WARP).equals(0))


# Loading and multiplying.


def load_box(
    target: Register,
    descriptor: Register,
    corner: Sequence[Register],
    barrier: Register,
    blocks: int,
) -> None:
    """Starts a TMA load. In a pair, the barrier that counts its bytes may be the other block's."""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.tile"
    opcode += ".mbarrier::complete_tx::bytes" + ".cta_group::2" * (blocks == 2)
    text = f"{opcode} [$0], [$1, {braced(3, len(corner))}], [$2];"
    ptx(text, target, descriptor, barrier, *reversed(corner))


def prefetch_box(descriptor: Register, corner: Sequence[Register]) -> None:
    """Starts to bring a box into L2."""
    opcode = f"cp.async.bulk.prefetch.tensor.{len(corner)}d.L2.global.tile"
    ptx(f"{opcode} [$0, {braced(1, len(corner))}];", descriptor, *reversed(corner))


def mma(
    acc: Register,
    left: Register,
    right: Register,
    add: Predicate,
    *,
    types: tuple[str, str],
    k_major: tuple[bool, bool],
    columns: Integer,
    blocks: int,
    left_in_tmem: bool,
) -> None:
    """Starts `acc += left @ right`, or `acc = left @ right` if `add` is false.

    Each block computes 128 rows. The sums are float32, or int32 for int8. An operand in shared
    memory is given by its matrix descriptor, and one in tensor memory by its address.
    """
    (kind, left_type), (_, right_type) = (_TYPES[name] for name in types)
    sum_type = 2 if kind == "i8" else 1
    rows = blocks * LANES
    descriptor = sum_type << 4 | left_type << 7 | right_type << 10
    descriptor |= (not k_major[0]) << 15 | (not k_major[1]) << 16
    descriptor |= (rows // 16) << 24
    opcode = f"tcgen05.mma.cta_group::{blocks}.kind::{kind}"
    text = f"{opcode} [$0], {'[$1]' if left_in_tmem else '$1'}, $2, $3, $4;"
    adds = constant(add).differs(0) if isinstance(add, bool) else add
    ptx(text, acc, left, right, constant(descriptor) | (columns // 8) << 17, adds)


def commit(barrier: Register, blocks: int) -> None:
    """Arrives on the barrier, in each block, when this thread's `mma`s so far have finished."""
    opcode = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    if blocks == 1:
        ptx(f"{opcode}.b64 [$0];", barrier)
    else:
        ptx(f"{opcode}.multicast::cluster.b64 [$0], $1;", barrier, constant(0b11, "b16"))


# Tensor memory.


def allocate(result: Register, columns: int, blocks: int) -> None:
    """Allocates columns, and writes their address to `result` in shared memory. Takes a warp."""
    group = f"cta_group::{blocks}.sync.aligned"
    ptx(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], {columns};", result)
    ptx(f"tcgen05.relinquish_alloc_permit.{group};")


def deallocate(address: Register, columns: int, blocks: int) -> None:
    ptx(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, {columns};", address)


def load_lane(address: Register, count: int) -> list[Register]:
    """Loads `count` columns of the thread's own lane. Each warp reaches a quarter of the lanes."""
    load = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {braced(0, count)}, [${count}];"
    return ptx(f"{load}\ntcgen05.wait::ld.sync.aligned;", address, results=["b32"] * count)


def store_fragments(address: Register, words: Sequence[Register]) -> None:
    """Starts to fill 16 lanes from 8 by 8 matrices, as `ldmatrix` gives them.

    The words alternate between the upper 8 lanes and the lower 8.
    """
    opcode = f"tcgen05.st.sync.aligned.16x128b.x{len(words) // 2}.b32"
    ptx(f"{opcode} [$0], {braced(1, len(words))};", address, *words)


def await_stores() -> None:
    ptx("tcgen05.wait::st.sync.aligned;")
