"""The library's uses of JAX's unstable parts. Each one raises if JAX has changed under it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_kernels.hardware import Arch

# The library's uses of JAX's unstable parts. Each one raises if JAX has changed under it.


type Ref = Any  # Pallas has no public type that covers both a ref and a view of one.

_ACCUMULATES = re.compile(r"setp\.ne(\.b32 p, \$\d+, 0; wgmma\.mma_async)")
_WGMMA_K = 16
SCALAR_LAYOUT = plgpu.Layout.WG_SPLAT(())


def ref_type(write: bool) -> plgpu.RefType:
    """Declares a ref argument of `inline_mgpu`. JAX 0.11 takes every such ref to be written."""
    return plgpu.RefType(write=write) if jax.__version_info__ >= (0, 12) else plgpu.RefType()


def store_with_conflicts(ref: Ref, value: jax.Array) -> None:
    """Stores where no bank-conflict-free pattern exists."""
    if jax.__version_info__ >= (0, 12):
        plgpu.store(ref, value, optimized=False)
    else:  # JAX 0.11 accepts conflicts in any untiled buffer.
        ref[...] = value


def untiled(ref: Ref) -> Ref:
    """Views a buffer of (..., 8, columns) tiles as the matrix that they make up."""
    untiling = plgpu.TilingTransform(ref.shape[-2:]).undo(ref.type)
    return dataclasses.replace(ref, transforms=(*ref.transforms, untiling))


def canonical_layout(tiling: Any, warp_dims: Any, lane_dims: Any) -> Any:
    """A tiled register layout whose tiling may have axes of size 1, which Pallas refuses."""
    raw = mosaic.TiledLayout(tiling, warp_dims, lane_dims, -1, _check_canonical=False)
    layout = raw.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def _index(value: Any) -> Any:
    """A Python integer or a kernel's scalar, as an index."""
    if isinstance(value, int):
        return mosaic.c(value, ir.IndexType.get())
    return arith.index_cast(ir.IndexType.get(), value.registers.item())


def load_clamped(
    ref: Ref, axes: Sequence[tuple[Any, int, int]], shape: tuple[int, ...], layout: Any
) -> jax.Array:
    """Loads value by value, with an axis's last value in place of any past its end.

    Each of `ref`'s `axes` has a start, the axis of the result that runs along it, and a step.
    """
    result = plgpu.ShapeDtypeStruct(shape, ref.dtype, layout)

    @plgpu.inline_mgpu(
        arg_types=(ref_type(write=False), *[SCALAR_LAYOUT] * len(axes)), return_type=result
    )
    def load(_: object, array: Any, *starts: Any) -> Any:
        def value(_: object, at: Any) -> Any:
            places, i32 = [], ir.IntegerType.get_signless(32)
            for start, (_, axis, step), size in zip(starts, axes, ref.shape, strict=True):
                # In 32 bits, since offsets that outlive a tile take registers from its sums.
                offset = arith.muli(arith.index_cast(i32, at[axis]), mosaic.c(step, i32))
                place = arith.minui(
                    arith.addi(start.registers.item(), offset), mosaic.c(size - 1, i32)
                )
                places.append(arith.index_castui(ir.IndexType.get(), place))
            return memref.load(array, places)

        zero = mosaic.c(0, ir.MemRefType(array.type).element_type)
        empty = mosaic.FragmentedArray.splat(zero, shape, layout.to_mgpu())
        return empty.foreach(value, create_array=True)

    return load(ref, *(jnp.int32(start) for start, _, _ in axes))


def store_clipped(tile: Ref, swizzle: int | None, out: Ref, corner: tuple[Any, Any]) -> None:
    """Copies what fits of a tile in shared memory into `out`, a value at a time and in row order.

    Unlike TMA, this takes rows of any stride. With `swizzle`, the tile's rows are that many bytes.
    """
    (rows, columns), itemsize = tile.shape, tile.dtype.itemsize
    threads = mosaic_utils.WARPGROUP_SIZE
    swizzled = plgpu.RefType((plgpu.SwizzleTransform(swizzle),) if swizzle else ())

    @plgpu.inline_mgpu(arg_types=(swizzled, plgpu.RefType(), SCALAR_LAYOUT, SCALAR_LAYOUT))
    def store(_: object, source: Any, target: Any, *starts: Any) -> None:
        thread = arith.index_castui(ir.IndexType.get(), mosaic.thread_idx())
        thread = arith.remui(thread, _index(threads))

        @mosaic.fori(_index(rows * columns // threads), ())
        def _each(step: Any, carry: Any) -> Any:
            flat = arith.addi(arith.muli(step, _index(threads)), thread)
            row, column = arith.divui(flat, _index(columns)), arith.remui(flat, _index(columns))
            stored_at = column
            if swizzle:  # Each 128 bytes permute their 16-byte chunks differently.
                turn = arith.remui(arith.divui(row, _index(128 // swizzle)), _index(swizzle // 16))
                stored_at = arith.xori(column, arith.muli(turn, _index(16 // itemsize)))
            value = memref.load(source, [row, stored_at])
            at = [
                arith.addi(_index(start), x) for start, x in zip(starts, (row, column), strict=True)
            ]
            inside = (
                arith.cmpi(arith.CmpIPredicate.ult, x, _index(size))
                for x, size in zip(at, out.shape, strict=True)
            )
            with mosaic.when(arith.andi(*inside)):
                memref.store(value, target, at)
            return carry

    store(tile, out, *map(jnp.int32, corner))


def store_interleaved(tile: Ref, transforms: Any, even: jax.Array, odd: jax.Array) -> None:
    """Stores the transposes of two accumulators as a tile's even and odd columns.

    The tile has 128-byte swizzled lines, and each thread stores pairs, so no bank has a conflict.
    """
    line, wgmma = 128 // tile.dtype.itemsize, plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), wgmma, wgmma))
    def store(_: object, tiles: Any, *halves: Any) -> None:
        found: list[list[Any]] = [[], []]
        for half, values in zip(halves, found, strict=True):
            half.foreach(lambda value, at, values=values: values.append((value, at)))
        for (first, (word, row)), (second, _) in zip(*found, strict=True):
            column, turn = arith.muli(word, _index(2)), arith.remui(row, _index(8))
            within = arith.xori(
                arith.remui(column, _index(line)), arith.muli(turn, _index(line // 8))
            )
            at = [arith.divui(row, _index(8)), arith.divui(column, _index(line)), turn, within]
            pair = vector.from_elements(ir.VectorType.get((2,), first.type), [first, second])
            vector.store(pair, tiles, at, alignment=2 * tile.dtype.itemsize)

    store(tile, even, odd)


def warpgroup_sum(arch: Arch, scratch: Ref, value: jax.Array, layout: Any) -> jax.Array:
    """Sums a strided vector. Pallas will not where several warpgroups would share its scratch."""
    if not arch.inline_ptx:
        return value.sum()

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout),
        return_type=plgpu.ShapeDtypeStruct((), value.dtype, SCALAR_LAYOUT),
    )
    def total(_: object, partials: Any, terms: Any) -> Any:
        return terms.reduce("add", [0], partials)

    return total(scratch, value)


def load_acquire(counter: Ref) -> jax.Array:
    """Reads the one int32 of a ref in global memory, which another block may be changing."""
    result = plgpu.ShapeDtypeStruct((), counter.dtype, SCALAR_LAYOUT)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def load(_: object, ref: Any) -> Any:
        value = mosaic_utils.inline_ptx(
            "ld.acquire.gpu.b32 $0, [$1];",
            mosaic_utils.memref_ptr(ref),
            result_types=ir.IntegerType.get_signless(32),
            has_side_effects=True,
        )
        return mosaic.FragmentedArray.splat(value, (), SCALAR_LAYOUT.to_mgpu(), is_signed=True)

    return load(counter)


def warp_uniform(value: jax.Array) -> jax.Array:
    """Shows ptxas that an int32 is the same in all of a warp's lanes, by taking the first's."""

    @plgpu.inline_mgpu(
        arg_types=(SCALAR_LAYOUT,),
        return_type=plgpu.ShapeDtypeStruct((), value.dtype, SCALAR_LAYOUT),
    )
    def broadcast(_: object, scalar: Any) -> Any:
        first = mosaic_utils.inline_ptx(
            "shfl.sync.idx.b32 $0, $1, 0, 31, -1;",
            scalar.registers.item(),
            result_types=ir.IntegerType.get_signless(32),
            has_side_effects=True,
        )
        return mosaic.FragmentedArray.splat(first, (), SCALAR_LAYOUT.to_mgpu(), is_signed=True)

    return broadcast(value)


def store_release(counter: Ref, value: jax.Array) -> None:
    """The warpgroup's one thread that issues its TMA copies writes what `load_acquire` reads."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR_LAYOUT))
    def store(_: object, ref: Any, scalar: Any) -> None:
        mosaic_utils.inline_ptx(
            "st.release.gpu.b32 [$0], $1;",
            mosaic_utils.memref_ptr(ref),
            scalar.registers.item(),
            predicate=mosaic_utils.single_thread_predicate(mosaic_utils.ThreadSubset.WARPGROUP),
            has_side_effects=True,
        )

    store(counter, value)


def fetch_and_increment(counter: Ref, before: Ref) -> None:
    """One thread adds 1 to an int32 in global memory, and stores its old value in another."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: object, source: Any, target: Any) -> None:
        leader = mosaic_utils.single_thread_predicate(mosaic_utils.ThreadSubset.WARPGROUP)
        old = mosaic_utils.inline_ptx(
            "@$2 atom.relaxed.gpu.add.u32 $0, [$1], 1;",
            mosaic_utils.memref_ptr(source),
            leader,  # `predicate=` is refused for an instruction that has a result.
            result_types=ir.IntegerType.get_signless(32),
            has_side_effects=True,
        )
        mosaic_utils.inline_ptx(
            "st.relaxed.gpu.b32 [$0], $1;",
            mosaic_utils.memref_ptr(target),
            old,
            predicate=leader,
            has_side_effects=True,
        )

    increment(counter, before)


def _inline(arch: Arch, emit: Callable[[], Any]) -> None:
    """For code that changes no value, so that a target without inline PTX can leave it out."""

    @plgpu.inline_mgpu()
    def lower(_: object) -> None:
        emit()

    if arch.inline_ptx:
        lower()


def warpgroup_barrier(arch: Arch) -> None:
    _inline(arch, mosaic.warpgroup_barrier)


def fence(arch: Arch, ptx: str) -> None:
    _inline(arch, lambda: mosaic_utils.inline_ptx(ptx, has_side_effects=True))


def overwrite_accumulator(arch: Arch, depth: int) -> None:
    """Call right after the first `plgpu.wgmma` into a new accumulator of 64 rows.

    Pallas zeroes a new accumulator and adds to it, and in attention those moves are a tenth of the
    main loop. The instruction has a flag to ignore the old value, and this sets it while lowering.
    """

    def edit() -> None:
        group: list[tuple[Any, str]] = []
        for op in reversed(list(ir.InsertionPoint.current.block.operations)):
            inline = "asm_string" in op.attributes
            text = ir.StringAttr(op.attributes["asm_string"]).value if inline else op.name
            if "wgmma.mma_async" in text:
                group.append((op, text))
            elif group and "wgmma.commit" in text:  # The end of an earlier matmul.
                break
        if len(group) != depth // _WGMMA_K or not _ACCUMULATES.search(group[-1][1]):
            raise NotImplementedError(f"JAX {jax.__version__} lowers wgmma in an unknown form")
        first, text = group[-1]
        first.attributes["asm_string"] = ir.StringAttr.get(_ACCUMULATES.sub(r"setp.eq\1", text))

    _inline(arch, edit)


# Hopper kernels' inline code, for what Pallas cannot say.


CHUNK = 16  # The most bytes that one thread moves at once.


def shift_right(arch: Arch, words: jax.Array, bits: int) -> jax.Array:
    """Shifts uint16 words in the `wgmma` layout, left if `bits` < 0. What comes in is undefined.

    That takes one instruction for the two words of a register, where a clean shift takes three.
    """
    if not (bits and arch.inline_ptx):
        return words << -bits if bits < 0 else words >> bits
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def shifted(_: object, array: Any) -> Any:
        i32, registers = ir.IntegerType.get_signless(32), array.registers.copy()
        shift = arith.shli if bits < 0 else arith.shrui
        for index, pair in enumerate(array.registers.flat):
            both = shift(mosaic_utils.bitcast(pair, i32), mosaic.c(abs(bits), i32))
            registers.flat[index] = mosaic_utils.bitcast(both, pair.type)
        return mosaic.FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=False)

    return shifted(words)


def store_rows(tile: Ref, transforms: Any, out: Ref, corner: tuple[Any, Any], stop: Any) -> None:
    """Copies a tile of 128-byte swizzled lines into `out`, but for the rows from `stop` on.

    Unlike TMA, this starts at any row and stops at any. The rows of `out` must be whole chunks.
    """
    (rows, columns), itemsize = tile.shape, tile.dtype.itemsize
    chunk, line = CHUNK // itemsize, 128 // itemsize
    rows_at_once = mosaic_utils.WARPGROUP_SIZE // 8  # Eight threads take a line.

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), plgpu.RefType(), *[SCALAR_LAYOUT] * 3))
    def store(_: object, tiles: Any, target: Any, *scalars: Any) -> None:
        i32 = ir.IntegerType.get_signless(32)
        values = ir.VectorType.get((chunk,), ir.MemRefType(target.type).element_type)
        top, left, end = (scalar.registers.item() for scalar in scalars)

        def c(value: int) -> Any:
            return mosaic.c(value, i32)

        def indices(*places: Any) -> list[Any]:
            return [arith.index_castui(ir.IndexType.get(), place) for place in places]

        def below(place: Any, limit: Any) -> Any:
            return arith.cmpi(arith.CmpIPredicate.slt, place, limit)

        thread = arith.remui(mosaic.thread_idx(), c(mosaic_utils.WARPGROUP_SIZE))
        own_row, own_chunk = arith.divui(thread, c(8)), arith.remui(thread, c(8))
        turn = arith.remui(own_row, c(8))
        swizzled = arith.muli(arith.xori(own_chunk, turn), c(chunk))
        for first_row in range(0, rows, rows_at_once):
            row = arith.addi(own_row, c(first_row))
            inside = below(arith.addi(top, row), end)
            if first_row + rows_at_once > rows:
                inside = arith.andi(inside, below(row, c(rows)))
            for nth in range(columns // line):
                offset = arith.addi(arith.muli(own_chunk, c(chunk)), c(nth * line))
                column = arith.addi(left, offset)
                with mosaic.when(arith.andi(inside, below(column, c(out.shape[1])))):
                    at = indices(arith.divui(row, c(8)), c(nth), turn, swizzled)
                    value = vector.load(values, tiles, at, alignment=CHUNK)
                    vector.store(
                        value, target, indices(arith.addi(top, row), column), alignment=CHUNK
                    )

    store(tile, out, *map(jnp.int32, (*corner, stop)))


# Makes TMA round float32 operands to tf32, on JAX's unstable parts.
#
# `wgmma` and `tcgen05.mma` read their operands from shared memory and drop the low 13 bits, which
# makes every product too small. TMA rounds to nearest even as it loads, at no cost, if the type in
# its descriptor is tf32. CUTLASS and Triton ask the driver for that type, but Mosaic's runtime has no
# code for it. So the host sets it in the float32 descriptor that Mosaic has encoded.


# On the device, `tensormap.replace.tile.elemtype` turns an f32 descriptor into a tf32 one by
# setting this bit in the 32-bit word at this offset. A test holds both to the code from ptxas.
TYPE_WORD, TF32_BIT = 8, 0x10000


def round_loads_to_tf32(arch: Arch, operands: Sequence[Ref]) -> None:
    """Call this after the last TMA load from these refs. It adds no instruction to the kernel."""

    @plgpu.inline_mgpu(arg_types=(ref_type(write=False),))
    def retype(context: Any, ref: Any) -> None:
        argument = _kernel_argument(ref)
        descriptors = [x for key, x in context.tma_descriptors.items() if key[0] == argument]
        if not descriptors:
            raise NotImplementedError(f"JAX {jax.__version__} has no TMA descriptor for this load")
        for descriptor in descriptors:
            (offset,) = descriptor.owner.attributes["rawConstantIndices"]
            context.scratch.host_init.append(functools.partial(_set_tf32, offset))

    for operand in operands:
        if operand.dtype == "float32" and arch.inline_ptx:  # The interpreter keeps all 23 bits.
            retype(operand)


def _kernel_argument(ref: Any) -> Any:
    """The whole array that a ref is a view of, as it is under `vmap`."""
    while ref.owner.name.startswith("memref."):
        ref = ref.owner.operands[0]
    return ref


def _set_tf32(offset: int, descriptors: Any) -> None:
    """Emits host code for the descriptor that lies `offset` bytes into `descriptors`."""
    i8, i32 = ir.IntegerType.get_signless(8), ir.IntegerType.get_signless(32)
    word = mosaic_utils.getelementptr(descriptors, [offset + TYPE_WORD], i8)
    llvm.store(arith.ori(llvm.load(i32, word), mosaic.c(TF32_BIT, i32)), word)
