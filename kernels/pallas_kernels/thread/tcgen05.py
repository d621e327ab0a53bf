"""The PTX instructions of the `tcgen05` kernels.

`blocks` is 2 where a pair of blocks multiplies as one (2-CTA), and else 1. An address in tensor
memory (TMEM) has its lane in the upper 16 bits and its column in the lower.
"""

from collections.abc import Callable, Sequence

from pallas_kernels.hardware import WARP
from pallas_kernels.thread import registers
from pallas_kernels.thread.instructions import block_barrier, braced, warp_barrier
from pallas_kernels.thread.registers import Register, constant, ptx

LANES, COLUMNS = 128, 512  # Of tensor memory, in 32-bit words.
MMA_K_BYTES = 32
# The instruction's kind for each type, and the type's number in an instruction descriptor.
_TYPES = {
    "float16": ("f16", 0),
    "bfloat16": ("f16", 1),
    "float32": ("tf32", 2),
    "float8_e4m3fn": ("f8f6f4", 0),
    "float8_e5m2": ("f8f6f4", 1),
    "int8": ("i8", 1),
}


def warp_index() -> Register:
    """Through a shuffle, which tells ptxas that every lane has the same one."""
    text = "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;"
    return ptx(text, registers.thread() // WARP, results=["b32"])[0]


def in_one_lane(body: Callable[[], object]) -> None:
    """Under `elect.sync`, ptxas keeps the body's values in uniform registers."""
    only_if(ptx("elect.sync _|$0, 0xffffffff;", results=["b1"])[0], body)
    warp_barrier()


def only_if(condition: registers.Predicate, body: Callable[[], object]) -> None:
    def run(_: None) -> None:
        body()

    registers.when(condition, run, None)


def synchronize(blocks: int) -> None:
    """A barrier for every thread of the block or the pair, which orders their `tcgen05` too."""
    fence("before")
    if blocks == 1:
        block_barrier()
    else:
        ptx("barrier.cluster.arrive.aligned;")
        ptx("barrier.cluster.wait.aligned;")
    fence("after")


def fence(side: str) -> None:
    """Orders `tcgen05` operations "before" an arrival, or "after" a wait."""
    ptx(f"tcgen05.fence::{side}_thread_sync;")


def init_barrier(barrier: Register, arrivals: int) -> None:
    ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", barrier)


def in_leader(address: Register, blocks: int) -> Register:
    """The same place in the shared memory of a pair's first block."""
    if blocks == 1:
        return address
    return ptx("mapa.shared::cluster.u32 $0, $1, 0;", address, results=["b32"], ordered=False)[0]


def arrive_as_warp(barrier: Register, blocks: int) -> None:
    """One arrival, once every lane is here. In a pair, the barrier may be the other block's."""
    fence("before")
    warp_barrier()
    text = f"@$1 mbarrier.arrive.shared::{'cta' if blocks == 1 else 'cluster'}.b64 _, [$0];"
    ptx(text, barrier, (registers.thread() % WARP).equals(0))


def load_box(
    target: Register, source: Register, corner: Sequence[Register], barrier: Register, blocks: int
) -> None:
    """A TMA load. With two blocks, its bytes may be counted on the other one's barrier."""
    opcode = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.tile"
    opcode += ".mbarrier::complete_tx::bytes" + ".cta_group::2" * (blocks == 2)
    text = f"{opcode} [$0], [$1, {braced(3, len(corner))}], [$2];"
    ptx(text, target, source, barrier, *reversed(corner))


def allocate(result: Register, columns: int, blocks: int) -> None:
    """A whole warp calls this. The address of the columns is written to shared memory."""
    group = f"cta_group::{blocks}.sync.aligned"
    ptx(f"tcgen05.alloc.{group}.shared::cta.b32 [$0], {columns};", result)
    ptx(f"tcgen05.relinquish_alloc_permit.{group};")


def deallocate(address: Register, columns: int, blocks: int) -> None:
    ptx(f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, {columns};", address)


def mma(
    acc: Register,
    left: Register,
    right: Register,
    add: registers.Predicate,
    *,
    types: tuple[str, str],
    k_major: tuple[bool, bool],
    columns: int,
    blocks: int,
    left_in_tmem: bool,
) -> None:
    """Starts `acc = left @ right`, or `+=`, with 128 rows in each block.

    An operand in shared memory is given by its descriptor. Sums are float32, or int32 for int8.
    """
    (kind, left_type), (_, right_type) = (_TYPES[name] for name in types)
    form = (2 if kind == "i8" else 1) << 4 | left_type << 7 | right_type << 10
    form |= (not k_major[0]) << 15 | (not k_major[1]) << 16
    form |= (columns // 8) << 17 | (blocks * LANES // 16) << 24
    opcode = f"tcgen05.mma.cta_group::{blocks}.kind::{kind}"
    text = f"{opcode} [$0], {'[$1]' if left_in_tmem else '$1'}, $2, {form}, $3;"
    ptx(text, acc, left, right, constant(add).differs(0) if isinstance(add, bool) else add)


def commit(barrier: Register, blocks: int) -> None:
    """Arrives on the barrier, in each block, when this thread's MMAs so far have finished."""
    opcode = f"tcgen05.commit.cta_group::{blocks}.mbarrier::arrive::one.shared::cluster"
    if blocks == 1:
        ptx(f"{opcode}.b64 [$0];", barrier)
    else:
        ptx(f"{opcode}.multicast::cluster.b64 [$0], $1;", barrier, constant(0b11, "b16"))


def load_lane(address: Register, count: int) -> list[Register]:
    """Consecutive columns of the thread's own lane. A warp can reach only its quarter of them."""
    load = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {braced(0, count)}, [${count}];"
    return ptx(f"{load}\ntcgen05.wait::ld.sync.aligned;", address, results=["b32"] * count)


def store_fragments(address: Register, words: Sequence[Register]) -> None:
    """Fills 16 lanes from 8 by 8 matrices as `ldmatrix` gives them: upper, lower, upper, ..."""
    opcode = f"tcgen05.st.sync.aligned.16x128b.x{len(words) // 2}.b32"
    ptx(f"{opcode} [$0], {braced(1, len(words))};", address, *words)


def await_stores() -> None:
    ptx("tcgen05.wait::st.sync.aligned;")
