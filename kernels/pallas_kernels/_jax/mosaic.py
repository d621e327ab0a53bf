"""What the kernels need and Pallas cannot express, written in Mosaic GPU and MLIR.

Each function here is called from an ordinary Pallas kernel, and acts for a whole warpgroup. Those
that take an `Arch` also work in JAX's interpreter, which cannot run inline code.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from pallas_kernels.hardware import Arch

if TYPE_CHECKING:
    from jax._src.pallas.mosaic_gpu.core import SomeLayout, WGMMAAbstractAccumulatorRef
    from jax._src.state.types import Transform

    class Ref(WGMMAAbstractAccumulatorRef):
        """Memory that a kernel can use: an argument, scratch, a barrier, or a view of any of those.

        At run time a ref is a tracer or a `TransformedRef`, and Pallas has no type for both. Its
        functions are annotated with abstract values instead, of which the base class is the
        narrowest. So this cannot be a `Protocol`: they would all refuse it.
        """

        shape: tuple[int, ...]
        ndim: int
        size: int
        dtype: np.dtype
        # `ref.at[index]` is a view, where `ref[index]` is a load.
        at: "_Views"  # type: ignore[assignment]

        def __getitem__(self, index: object) -> jax.Array: ...
        def __setitem__(self, index: object, value: jax.Array) -> None: ...
        def reshape(self, *shape: int | Sequence[int]) -> "Ref": ...  # type: ignore[override]
        def transpose(self, permutation: Sequence[int]) -> "Ref": ...  # type: ignore[override]

    class _Views:
        def __getitem__(self, index: object) -> Ref: ...

else:
    Ref = jax.Ref

type Index = jax.Array | int  # An int32 scalar that a kernel computes, or a constant.
type Transforms = tuple[Transform, ...]
type RegisterLayout = SomeLayout  # A member of `plgpu.Layout`, or what calling one returns.

SCALAR_LAYOUT = plgpu.Layout.WG_SPLAT(())  # One value, which every thread holds.
_LINE = 128  # The bytes that shared memory's banks span.
_CHUNK = 16  # The most bytes that one thread moves at once, and the unit of a swizzle.
_THREADS = mosaic_utils.WARPGROUP_SIZE


# Refs and layouts.


def ref_type(write: bool) -> plgpu.RefType:
    """Declares a ref argument of `inline_mgpu`. JAX 0.11 takes every such ref to be written."""
    return plgpu.RefType(write=write) if jax.__version_info__ >= (0, 12) else plgpu.RefType()


def as_ref(description: object) -> Ref:
    """Types a description of scratch, such as `plgpu.SMEM(...)`, as the ref that will replace it.

    Pallas allocates a pytree of descriptions, and gives the kernel the same pytree of refs.
    """
    return cast("Ref", description)


def untiled(ref: Ref, rank: int = 2) -> Ref:
    """Views a buffer of tiles, which are its last `rank` axes, as the array that they make up."""
    view: Any = ref  # Pallas's private `TransformedRef`.
    untiling = plgpu.TilingTransform(view.shape[-rank:]).undo(view.type)
    return dataclasses.replace(view, transforms=(*view.transforms, untiling))


def canonical_layout(
    tiling: plgpu.Tiling, warp_dims: tuple[int, ...], lane_dims: tuple[int, ...]
) -> RegisterLayout:
    """Returns `Layout.TILED` for a tiling that may have axes of size 1, which Pallas refuses."""
    raw = mosaic.TiledLayout(tiling, warp_dims, lane_dims, -1, _check_canonical=False)
    layout = raw.canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


# Loads and stores at the edges of arrays, and in unusual patterns.


def load_clamped(
    ref: Ref, axes: Sequence[tuple[Index, int, int]], shape: tuple[int, ...], layout: RegisterLayout
) -> jax.Array:
    """Loads an array value by value. An index past the end of an axis reads its last value.

    `axes` has `(start, result_axis, step)` for each of the ref's axes. The index along that axis is
    `start + step * i`, where `i` is the index along `result_axis` of the result.
    """

    @plgpu.inline_mgpu(
        arg_types=(ref_type(write=False), *[SCALAR_LAYOUT] * len(axes)),
        return_type=plgpu.ShapeDtypeStruct(shape, ref.dtype, layout),
    )
    def load(_: object, array: ir.Value, *starts: FragmentedArray) -> FragmentedArray:
        def load_one(_: object, position: Sequence[ir.Value]) -> ir.Value:
            indices = []
            for start, (_, axis, step), size in zip(starts, axes, ref.shape, strict=True):
                # These are in 32 bits, since offsets that outlive a tile take its sums' registers.
                offset = arith.muli(arith.index_cast(_i32(), position[axis]), _int32(step))
                index = arith.minui(arith.addi(_scalar(start), offset), _int32(size - 1))
                indices.append(arith.index_castui(ir.IndexType.get(), index))
            return memref.load(array, indices)

        zero = mosaic.c(0, ir.MemRefType(array.type).element_type)
        empty = FragmentedArray.splat(zero, shape, layout.to_mgpu())
        return empty.foreach(load_one, create_array=True)

    return load(ref, *(jnp.int32(start) for start, _, _ in axes))


def store(ref: Ref, value: jax.Array) -> None:
    """Does `ref[...] = value`, without the dead load that doubles the time to lower that."""
    if jax.__version_info__ >= (0, 12):
        plgpu.store(ref, value)
    else:
        ref[...] = value


def store_with_conflicts(ref: Ref, value: jax.Array) -> None:
    """Stores a value even though Pallas finds no pattern that is free of bank conflicts."""
    if jax.__version_info__ >= (0, 12):
        plgpu.store(ref, value, optimized=False)
    else:  # JAX 0.11 accepts conflicts in any untiled buffer.
        ref[...] = value


def store_clipped(tile: Ref, swizzle: int | None, out: Ref, corner: tuple[Index, Index]) -> None:
    """Copies a tile from shared memory to `corner` of `out`, leaving out what does not fit.

    Unlike TMA, this takes rows of any stride, since it stores one value at a time. If `swizzle` is
    given, the tile's rows are that many bytes long.
    """
    (rows, columns), itemsize = tile.shape, tile.dtype.itemsize
    tile_type = plgpu.RefType((plgpu.SwizzleTransform(swizzle),) if swizzle else ())

    @plgpu.inline_mgpu(arg_types=(tile_type, plgpu.RefType(), SCALAR_LAYOUT, SCALAR_LAYOUT))
    def store(_: object, source: ir.Value, target: ir.Value, *starts: FragmentedArray) -> None:
        thread = arith.index_castui(ir.IndexType.get(), mosaic.thread_idx())
        thread = arith.remui(thread, _index(_THREADS))

        @mosaic.fori(_index(rows * columns // _THREADS), ())
        def store_one(step: ir.Value, carry: tuple[()]) -> tuple[()]:
            flat = arith.addi(arith.muli(step, _index(_THREADS)), thread)
            row, column = arith.divui(flat, _index(columns)), arith.remui(flat, _index(columns))
            stored_column = column
            if swizzle:  # Each line of 128 bytes permutes its chunks differently.
                line = arith.divui(row, _index(_LINE // swizzle))
                pattern = arith.remui(line, _index(swizzle // _CHUNK))
                stored_column = arith.xori(column, arith.muli(pattern, _index(_CHUNK // itemsize)))
            value = memref.load(source, [row, stored_column])
            position = [
                arith.addi(arith.index_cast(ir.IndexType.get(), _scalar(start)), offset)
                for start, offset in zip(starts, (row, column), strict=True)
            ]
            inside = [
                arith.cmpi(arith.CmpIPredicate.ult, index, _index(size))
                for index, size in zip(position, out.shape, strict=True)
            ]
            with mosaic.when(arith.andi(*inside)):
                memref.store(value, target, position)
            return carry

    store(tile, out, *map(jnp.int32, corner))


def store_rows(
    tile: Ref, transforms: Transforms, out: Ref, corner: tuple[Index, Index], stop: Index
) -> None:
    """Copies a tile from shared memory to `corner` of `out`, leaving out the rows from `stop` on.

    Unlike TMA, this can start and stop at any row. The tile has swizzled lines of 128 bytes, and
    the rows of `out` are multiples of 16 bytes.
    """
    (rows, columns), itemsize = tile.shape, tile.dtype.itemsize
    chunk, line = _CHUNK // itemsize, _LINE // itemsize
    rows_at_once = _THREADS // 8  # Eight threads copy one line.

    def indices(*values: ir.Value) -> list[ir.Value]:
        return [arith.index_castui(ir.IndexType.get(), value) for value in values]

    def less(x: ir.Value, y: ir.Value) -> ir.Value:
        return arith.cmpi(arith.CmpIPredicate.slt, x, y)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), plgpu.RefType(), *[SCALAR_LAYOUT] * 3))
    def store(_: object, source: ir.Value, target: ir.Value, *scalars: FragmentedArray) -> None:
        chunk_type = ir.VectorType.get((chunk,), ir.MemRefType(target.type).element_type)
        top, left, end = map(_scalar, scalars)
        thread = arith.remui(mosaic.thread_idx(), _int32(_THREADS))
        own_row, own_chunk = arith.divui(thread, _int32(8)), arith.remui(thread, _int32(8))
        row_in_tile = arith.remui(own_row, _int32(8))  # The buffer is stored as tiles of 8 rows.
        swizzled = arith.muli(arith.xori(own_chunk, row_in_tile), _int32(chunk))
        for first_row in range(0, rows, rows_at_once):
            row = arith.addi(own_row, _int32(first_row))
            inside = less(arith.addi(top, row), end)
            if first_row + rows_at_once > rows:
                inside = arith.andi(inside, less(row, _int32(rows)))
            for strip in range(columns // line):
                offset = arith.addi(arith.muli(own_chunk, _int32(chunk)), _int32(strip * line))
                column = arith.addi(left, offset)
                with mosaic.when(arith.andi(inside, less(column, _int32(out.shape[1])))):
                    at = indices(arith.divui(row, _int32(8)), _int32(strip), row_in_tile, swizzled)
                    value = vector.load(chunk_type, source, at, alignment=_CHUNK)
                    at = indices(arith.addi(top, row), column)
                    vector.store(value, target, at, alignment=_CHUNK)

    store(tile, out, *map(jnp.int32, (*corner, stop)))


def store_interleaved(tile: Ref, transforms: Transforms, even: jax.Array, odd: jax.Array) -> None:
    """Stores the transposes of two accumulators as a tile's even and odd columns.

    The tile has swizzled lines of 128 bytes. Each thread stores pairs, so no bank has a conflict.
    """
    line, wgmma = _LINE // tile.dtype.itemsize, plgpu.Layout.WGMMA

    def elements(array: FragmentedArray) -> list[tuple[ir.Value, tuple[ir.Value, ...]]]:
        found = []
        array.foreach(lambda value, position: found.append((value, position)))
        return found

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), wgmma, wgmma))
    def store(_: object, target: ir.Value, even: FragmentedArray, odd: FragmentedArray) -> None:
        for (first, (pair, row)), (second, _) in zip(elements(even), elements(odd), strict=True):
            column, row_in_tile = arith.muli(pair, _index(2)), arith.remui(row, _index(8))
            swizzled = arith.xori(
                arith.remui(column, _index(line)), arith.muli(row_in_tile, _index(line // 8))
            )
            tile_row, strip = arith.divui(row, _index(8)), arith.divui(column, _index(line))
            both = vector.from_elements(ir.VectorType.get((2,), first.type), [first, second])
            at = [tile_row, strip, row_in_tile, swizzled]
            vector.store(both, target, at, alignment=2 * tile.dtype.itemsize)

    store(tile, even, odd)


# Arithmetic.


def warpgroup_sum(arch: Arch, scratch: Ref, value: jax.Array, layout: RegisterLayout) -> jax.Array:
    """Sums a vector in a strided layout, through scratch that belongs to this warpgroup.

    Pallas refuses its own sum in a kernel with several warpgroups, which would share its scratch.
    """
    if not arch.inline_ptx:
        return value.sum()

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout),
        return_type=plgpu.ShapeDtypeStruct((), value.dtype, SCALAR_LAYOUT),
    )
    def total(_: object, partial_sums: ir.Value, terms: FragmentedArray) -> FragmentedArray:
        return terms.reduce("add", [0], partial_sums)

    return total(scratch, value)


def reduce_in_threads(
    arch: Arch, kind: str, vectors: Sequence[jax.Array], layouts: Sequence[RegisterLayout]
) -> jax.Array:
    """Returns each thread's "sum" or "max" of its part of some strided float32 vectors.

    The result has 128 values, so vectors of any lengths then need only one reduction over threads.
    """
    if not arch.inline_ptx:
        every = jnp.concatenate(vectors).reshape(-1, _THREADS)
        return every.sum(axis=0) if kind == "sum" else every.max(axis=0)
    combine = arith.addf if kind == "sum" else arith.maximumf
    layout = plgpu.Layout.WG_STRIDED((_THREADS,), vec_size=1)
    result = plgpu.ShapeDtypeStruct((_THREADS,), jnp.dtype("float32"), layout)

    @plgpu.inline_mgpu(arg_types=tuple(layouts), return_type=result)
    def reduce(_: object, *arrays: FragmentedArray) -> FragmentedArray:
        values = [
            vector.extract(register, [], [index])
            for array in arrays
            for register in array.registers.flat
            for index in range(ir.VectorType(register.type).shape[0])
        ]
        # Four chains run side by side, which hides the latency of each step.
        chains = [functools.reduce(combine, values[i::4]) for i in range(min(4, len(values)))]
        total = functools.reduce(combine, chains)
        register = vector.broadcast(ir.VectorType.get((1,), total.type), total)
        registers = np.fromiter([register], object)
        return FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return reduce(*vectors)


def shift_right(arch: Arch, words: jax.Array, bits: int) -> jax.Array:
    """Shifts uint16 values in the `wgmma` layout to the right, or to the left if `bits` < 0.

    The bits that are shifted in are undefined. That takes one instruction for the two values in a
    register, where shifting in zeros takes three.
    """
    if not (bits and arch.inline_ptx):
        return words << -bits if bits < 0 else words >> bits
    layout = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def shifted(_: object, array: FragmentedArray) -> FragmentedArray:
        registers = array.registers.copy()
        shift = arith.shli if bits < 0 else arith.shrui
        for index, pair in enumerate(array.registers.flat):
            both = shift(mosaic_utils.bitcast(pair, _i32()), _int32(abs(bits)))
            registers.flat[index] = mosaic_utils.bitcast(both, pair.type)
        return FragmentedArray(_registers=registers, _layout=array.layout, _is_signed=False)

    return shifted(words)


def warp_uniform(value: jax.Array) -> jax.Array:
    """Shows ptxas that an int32 is the same in all lanes of a warp, by taking the first lane's."""
    result = plgpu.ShapeDtypeStruct((), value.dtype, SCALAR_LAYOUT)

    @plgpu.inline_mgpu(arg_types=(SCALAR_LAYOUT,), return_type=result)
    def broadcast(_: object, scalar: FragmentedArray) -> FragmentedArray:
        return _splat(_int32_ptx("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", _scalar(scalar)))

    return broadcast(value)


# Barriers, fences, and counters in global memory. A counter is a ref that holds one int32.


def warpgroup_barrier(arch: Arch) -> None:
    _unless_interpreted(arch, mosaic.warpgroup_barrier)


def fence(arch: Arch, ptx: str) -> None:
    """Emits a fence, which is given as its PTX instruction."""
    _unless_interpreted(arch, lambda: mosaic_utils.inline_ptx(ptx, has_side_effects=True))


def load_acquire(counter: Ref) -> jax.Array:
    """Reads a counter that another block may be changing."""
    result = plgpu.ShapeDtypeStruct((), counter.dtype, SCALAR_LAYOUT)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
    def load(_: object, ref: ir.Value) -> FragmentedArray:
        return _splat(_int32_ptx("ld.acquire.gpu.b32 $0, [$1];", mosaic_utils.memref_ptr(ref)))

    return load(counter)


def store_release(counter: Ref, value: jax.Array) -> None:
    """Writes a counter for `load_acquire`, from the thread that issues the warpgroup's TMA."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR_LAYOUT))
    def store(_: object, ref: ir.Value, scalar: FragmentedArray) -> None:
        mosaic_utils.inline_ptx(
            "st.release.gpu.b32 [$0], $1;",
            mosaic_utils.memref_ptr(ref),
            _scalar(scalar),
            predicate=_is_leader(),
            has_side_effects=True,
        )

    store(counter, value)


def fetch_and_increment(counter: Ref, before: Ref) -> None:
    """Atomically adds 1 to a counter, from one thread, and stores its old value in `before`."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType()))
    def increment(_: object, source: ir.Value, target: ir.Value) -> None:
        leader = _is_leader()
        # Mosaic refuses `predicate=` for an instruction that has a result.
        atomic = "@$2 atom.relaxed.gpu.add.u32 $0, [$1], 1;"
        old = _int32_ptx(atomic, mosaic_utils.memref_ptr(source), leader)
        mosaic_utils.inline_ptx(
            "st.relaxed.gpu.b32 [$0], $1;",
            mosaic_utils.memref_ptr(target),
            old,
            predicate=leader,
            has_side_effects=True,
        )

    increment(counter, before)


# Edits to the code that Pallas has already emitted. Unless it says otherwise, each one raises if
# that code has changed form.

_WGMMA_K = 16
# How Mosaic's inline assembly sets the flag that makes a `wgmma` add to its accumulator.
_ACCUMULATES = re.compile(r"setp\.ne(\.b32 p, \$\d+, 0; wgmma\.mma_async)")


def _text_of(op: ir.OpView) -> str:
    """Returns an op's inline PTX, or its name if it has none."""
    inline = "asm_string" in op.attributes
    return ir.StringAttr(op.attributes["asm_string"]).value if inline else op.name


def overwrite_accumulator(arch: Arch, depth: int) -> None:
    """Makes the `plgpu.wgmma` just before this call ignore its accumulator's old value.

    The accumulator must be new and have 64 rows, and `depth` is the matmul's size along k. Pallas
    zeroes a new accumulator and adds to it, and in attention those moves are a tenth of the main
    loop. The instruction has a flag to overwrite instead, which this sets while lowering.
    """

    def edit() -> None:
        instructions: list[tuple[ir.OpView, str]] = []  # The matmul's, from its last to its first.
        for op in reversed(list(ir.InsertionPoint.current.block.operations)):
            text = _text_of(op)
            if "wgmma.mma_async" in text:
                instructions.append((op, text))
            elif instructions and "wgmma.commit" in text:  # The end of an earlier matmul.
                break
        if len(instructions) != depth // _WGMMA_K or not _ACCUMULATES.search(instructions[-1][1]):
            raise NotImplementedError(f"JAX {jax.__version__} lowers wgmma in an unknown form")
        first, text = instructions[-1]
        first.attributes["asm_string"] = ir.StringAttr.get(_ACCUMULATES.sub(r"setp.eq\1", text))

    _unless_interpreted(arch, edit)


_RELEASING_ARRIVAL = "mbarrier.arrive.expect_tx.release.cluster"


def relax_last_arrival() -> None:
    """Takes the fence out of the `plgpu.async_store_smem` just before this call.

    Mosaic tells the other block's barrier how many bytes to expect with a releasing arrival, which
    ptxas makes a `MEMBAR.ALL.GPU`. The stores need none, since each signals that barrier itself.
    JAX 0.11 does not write that arrival as inline PTX, so there the fence stays.
    """

    @plgpu.inline_mgpu()
    def edit(_: object) -> None:
        for op in reversed(list(ir.InsertionPoint.current.block.operations)):
            if _RELEASING_ARRIVAL in (text := _text_of(op)):
                op.attributes["asm_string"] = ir.StringAttr.get(text.replace("release", "relaxed"))
                return

    edit()


# On the device, `tensormap.replace.tile.elemtype` turns an f32 descriptor into a tf32 one by
# setting this bit in the 32-bit word at this offset. A test compares both with the code from ptxas.
TYPE_WORD, TF32_BIT = 8, 0x10000


def round_loads_to_tf32(arch: Arch, operands: Sequence[Ref]) -> None:
    """Makes TMA round the float32 refs among `operands` to tf32. Call it after their last load.

    `wgmma` and `tcgen05.mma` read their operands from shared memory and drop the low 13 bits, which
    makes every product too small. If the type in its descriptor is tf32, TMA rounds to nearest even
    as it loads, at no cost. CUTLASS and Triton ask the driver for that type, but Mosaic's runtime
    has no code for it. So the host sets it in the float32 descriptor that Mosaic has encoded. This
    adds no instruction to the kernel.
    """

    @plgpu.inline_mgpu(arg_types=(ref_type(write=False),))
    def retype(context: mosaic.LaunchContext, ref: ir.Value) -> None:
        argument = _kernel_argument(ref)
        descriptors = [x for key, x in context.tma_descriptors.items() if key[0] == argument]
        if not descriptors:
            raise NotImplementedError(f"JAX {jax.__version__} has no TMA descriptor for this load")
        for descriptor in descriptors:
            pointer_op: Any = descriptor.owner  # An `llvm.getelementptr` into all the descriptors.
            (offset,) = pointer_op.attributes["rawConstantIndices"]
            context.scratch.host_init.append(functools.partial(_set_tf32, offset))

    for operand in operands:
        if operand.dtype == "float32" and arch.inline_ptx:  # The interpreter keeps all 23 bits.
            retype(operand)


def _kernel_argument(ref: ir.Value) -> ir.Value:
    """Returns the whole array that a ref is a view of. Under `vmap`, every operand is a view."""
    while not isinstance(ref.owner, ir.Block) and ref.owner.name.startswith("memref."):
        ref = ref.owner.operands[0]
    return ref


def _set_tf32(offset: int, descriptors: ir.Value) -> None:
    """Emits host code that retypes the descriptor which lies `offset` bytes into `descriptors`."""
    byte = ir.IntegerType.get_signless(8)
    word = mosaic_utils.getelementptr(descriptors, [offset + TYPE_WORD], byte)
    llvm.store(arith.ori(llvm.load(_i32(), word), _int32(TF32_BIT)), word)


# Shorthands for MLIR.


def _unless_interpreted(arch: Arch, emit: Callable[[], object]) -> None:
    """Emits code that changes no value, so that the interpreter can leave it out."""

    @plgpu.inline_mgpu()
    def lower(_: object) -> None:
        emit()

    if arch.inline_ptx:
        lower()


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


def _int32(value: int) -> ir.Value:
    return mosaic.c(value, _i32())


def _index(value: int) -> ir.Value:
    return mosaic.c(value, ir.IndexType.get())


def _scalar(array: FragmentedArray) -> ir.Value:
    return array.registers.item()


def _splat(value: ir.Value) -> FragmentedArray:
    return FragmentedArray.splat(value, (), SCALAR_LAYOUT.to_mgpu(), is_signed=True)


def _int32_ptx(text: str, *operands: ir.Value) -> ir.Value:
    return mosaic_utils.inline_ptx(text, *operands, result_types=_i32(), has_side_effects=True)


def _is_leader() -> ir.Value:
    """Returns a predicate that is true in one thread of the warpgroup."""
    return mosaic_utils.single_thread_predicate(mosaic_utils.ThreadSubset.WARPGROUP)
