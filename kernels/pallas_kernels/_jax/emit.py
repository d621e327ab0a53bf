"""Emits one thread's code as MLIR, for the `thread` package.

`inline` opens a place inside a Pallas kernel, and the other functions append scalar operations to
that place. They run while the kernel is lowered, which is after it has been traced.
"""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import source_info_util
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, memref, scf, vector

from pallas_kernels._jax.mosaic import SCALAR_LAYOUT, Ref, ref_type

type Value = ir.Value  # One thread's scalar. Other packages only pass it back to this module.
type Kind = Literal["b1", "b16", "b32", "b64", "f32"]  # A register's type, by its name in PTX.
type Nested[T] = T | Sequence[Nested[T]]

_THREADS = mosaic_utils.WARPGROUP_SIZE

# Reports should name the kernel's own line, and not a line of the language that it uses.
_LANGUAGE = (__file__, os.path.join(os.path.dirname(os.path.dirname(__file__)), "thread", ""))
for _path in _LANGUAGE:
    source_info_util.register_exclusion(_path)


def _kernel_line() -> ir.Location:
    """Returns the line of the kernel that is emitting code now."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LANGUAGE):
        frame = frame.f_back
    assert frame
    return ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)


# Scalar operations.

_INTEGER_OPS: dict[str, Callable[[Value, Value], Value]] = {
    "+": arith.addi,
    "-": arith.subi,
    "*": arith.muli,
    "&": arith.andi,
    "|": arith.ori,
    "^": arith.xori,
    "<<": arith.shli,
    "==": lambda x, y: arith.cmpi(arith.CmpIPredicate.eq, x, y),
    "!=": lambda x, y: arith.cmpi(arith.CmpIPredicate.ne, x, y),
    "signed <": lambda x, y: arith.cmpi(arith.CmpIPredicate.slt, x, y),
    "signed >": lambda x, y: arith.cmpi(arith.CmpIPredicate.sgt, x, y),
    "unsigned <": lambda x, y: arith.cmpi(arith.CmpIPredicate.ult, x, y),
    "unsigned //": arith.divui,
    "unsigned %": arith.remui,
    "unsigned >>": arith.shrui,
    "unsigned min": arith.minui,
}


def _type(kind: Kind) -> ir.Type:
    return ir.F32Type.get() if kind == "f32" else ir.IntegerType.get_signless(int(kind[1:]))


def constant(number: float, kind: Kind) -> Value:
    return mosaic.c(number, _type(kind))


def constant_like(number: int, like: Value) -> Value:
    return mosaic.c(number, like.type)


def integer_op(name: str, x: Value, y: Value) -> Value:
    """Applies one of `_INTEGER_OPS` to two integers of the same width."""
    return _INTEGER_OPS[name](x, y)


def sign_extend(x: Value, kind: Kind) -> Value:
    return arith.extsi(_type(kind), x)


def bitcast(x: Value, kind: Kind) -> Value:
    return arith.bitcast(_type(kind), x)


def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    return arith.select(condition, if_true, if_false)


def thread_index() -> Value:
    """Returns CUDA's `threadIdx.x`."""
    return arith.index_castui(_type("b32"), gpu.thread_id(gpu.Dimension.x))


def inline_ptx(
    text: str, operands: Sequence[Value], results: Sequence[Kind], volatile: bool
) -> list[Value]:
    """Emits inline assembly, in which `$0`, `$1`, ... are the results and then the operands."""
    types: dict[str, Any] = {"result_types": [_type(kind) for kind in results]} if results else {}
    with _kernel_line():
        returned = mosaic_utils.inline_ptx(
            text, *operands, **types, has_side_effects=volatile, convergent=".sync" in text
        )
    return [returned] if isinstance(returned, ir.Value) else list(returned or ())


# Control flow.


def for_loop(
    count: Value, body: Callable[[Value, Sequence[Value]], Sequence[Value]], carry: Sequence[Value]
) -> list[Value]:
    """Emits `for index in range(count): carry = body(index, carry)`, and returns the last carry."""
    start, step = constant(0, "b32"), constant(1, "b32")
    op = scf.ForOp(start, count, step, carry)  # type: ignore[call-arg,arg-type]
    with ir.InsertionPoint(op.body):
        scf.YieldOp(body(op.induction_variable, list(op.inner_iter_args)))
    return list(op.results)


def if_else(
    condition: Value, body: Callable[[], Sequence[Value]], otherwise: Sequence[Value]
) -> list[Value]:
    """Emits `body() if condition else otherwise`."""
    types = [value.type for value in otherwise]
    op = scf.IfOp(condition, types, has_else=True)  # type: ignore[call-arg,arg-type]
    with ir.InsertionPoint(op.then_block):
        scf.YieldOp(body())
    with ir.InsertionPoint(op.else_block):
        scf.YieldOp(otherwise)
    return list(op.results)


# Refs.


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A Pallas ref, as the code inside `inline` sees it."""

    _memref: ir.Value
    _context: mosaic.LaunchContext

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(ir.MemRefType(self._memref.type).shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        strides, _ = ir.MemRefType(self._memref.type).get_strides_and_offset()
        return tuple(strides)

    @property
    def itemsize(self) -> int:
        return mosaic_utils.bytewidth(ir.MemRefType(self._memref.type).element_type)

    @property
    def in_shared_memory(self) -> bool:
        return mosaic_utils.is_smem_ref(self._memref)

    def address(self) -> Value:
        """Returns the first element's address: 32 bits in shared memory, and 64 in global."""
        kind: Kind = "b32" if self.in_shared_memory else "b64"
        return llvm.ptrtoint(_type(kind), mosaic_utils.memref_ptr(self._memref))

    def load(self, index: Value) -> Value:
        """Loads one element of a buffer that has one axis."""
        return memref.load(self._memref, [arith.index_castui(ir.IndexType.get(), index)])

    def tma_descriptor(self, box: tuple[int, ...], swizzle: int | None) -> Value:
        """Returns the address of a TMA descriptor, which the host fills in before the launch."""
        return self._context._get_tma_desc(self._memref, (), None, box, swizzle, None)


# The three ways in which a Pallas array is spread over a warpgroup's threads. Each class splits an
# array into one thread's values, and joins such values into an array.


@dataclasses.dataclass(frozen=True)
class Scalar:
    """One value that is the same in every thread. As a result, it is an int32."""

    @property
    def pallas_type(self) -> plgpu.ShapeDtypeStruct:
        return plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), SCALAR_LAYOUT)

    def split(self, array: mosaic.FragmentedArray) -> Nested[Value]:
        return array.registers.item()

    def join(self, values: Sequence[Value]) -> mosaic.FragmentedArray:
        (value,) = values
        return mosaic.FragmentedArray.splat(value, (), SCALAR_LAYOUT.to_mgpu(), is_signed=True)


@dataclasses.dataclass(frozen=True)
class Vector:
    """A list of `count` values in each thread. As a result, they are float32.

    Pallas sees an array of `128 * count` values. Their order means nothing to it, so it should only
    apply elementwise operations to them, and pass them back to a thread's code.
    """

    count: int

    @property
    def pallas_type(self) -> plgpu.ShapeDtypeStruct:
        shape = (_THREADS * self.count,)
        layout = plgpu.Layout.WG_STRIDED(shape, vec_size=1)
        return plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), layout)

    def split(self, array: mosaic.FragmentedArray) -> Nested[Value]:
        return [vector.extract(register, [], [0]) for register in array.registers.flat]

    def join(self, values: Sequence[Value]) -> mosaic.FragmentedArray:
        single = ir.VectorType.get((1,), _type("f32"))
        return _float_array(self.pallas_type, [vector.broadcast(single, x) for x in values])


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """A matrix in the layout of the tensor cores' sums. As a result, it is float32.

    A thread's part is indexed `[row // 64][column // 8]`. Each entry lists the thread's two values
    in one row, and then its two values in the row 8 below. That makes four registers of float32, or
    two registers of a 16-bit type, as `mma.sync` takes them.
    """

    rows: int
    columns: int

    @property
    def pallas_type(self) -> plgpu.ShapeDtypeStruct:
        shape = (self.rows, self.columns)
        return plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), plgpu.Layout.WGMMA)

    def split(self, array: mosaic.FragmentedArray) -> Nested[Value]:
        def words(pair: Value) -> list[Value]:
            if array.mlir_dtype == _type("f32"):
                return [vector.extract(pair, [], [index]) for index in range(2)]
            return [mosaic_utils.bitcast(pair, _type("b32"))]

        pairs = array.registers.reshape(self.rows // 64, self.columns // 8, 2)
        return [[words(upper) + words(lower) for upper, lower in strips] for strips in pairs]

    def join(self, values: Sequence[Value]) -> mosaic.FragmentedArray:
        pair = ir.VectorType.get((2,), _type("f32"))
        pairs = [vector.from_elements(pair, values[i : i + 2]) for i in range(0, len(values), 2)]
        return _float_array(self.pallas_type, pairs)


type Layout = Scalar | Vector | Accumulator


def _float_array(like: plgpu.ShapeDtypeStruct, registers: list[Value]) -> mosaic.FragmentedArray:
    layout = like.layout.to_mgpu()
    held = np.fromiter(registers, object).reshape(layout.registers_shape(like.shape))
    return mosaic.FragmentedArray(_registers=held, _layout=layout, _is_signed=None)


def _layout_of(shape: tuple[int, ...]) -> Layout:
    if len(shape) == 0:
        return Scalar()
    if len(shape) == 1:
        return Vector(shape[0] // _THREADS)
    return Accumulator(*shape)


def inline(
    body: Callable[[Iterator[Nested[Value] | Buffer]], Sequence[Nested[Value]]],
    arguments: Sequence[jax.Array | Ref],
    results: Sequence[Layout],
    writes: Sequence[Ref | None],
) -> list[jax.Array]:
    """Adds the code that `body` emits to the kernel that is being traced.

    Args:
      body: Iterates over the arguments as one thread sees them, and returns that thread's values
        for each result.
      arguments: Refs, which become `Buffer`s, and arrays, whose number of axes decides their
        `Layout`.
      results: The layout of each result.
      writes: The refs among the arguments that `body` changes.
    """

    def argument_type(argument: jax.Array | Ref) -> object:
        if isinstance(argument, jax.Array):
            return _layout_of(argument.shape).pallas_type.layout
        return ref_type(write=any(argument is ref for ref in writes))

    @plgpu.inline_mgpu(
        arg_types=tuple(map(argument_type, arguments)),
        return_type=[layout.pallas_type for layout in results],
    )
    def lower(
        context: mosaic.LaunchContext, *lowered: mosaic.FragmentedArray | ir.Value
    ) -> list[mosaic.FragmentedArray]:
        returned = body(
            _layout_of(x.shape).split(x)
            if isinstance(x, mosaic.FragmentedArray)
            else Buffer(x, context)
            for x in lowered
        )
        return [
            layout.join(jax.tree.leaves(values))
            for layout, values in zip(results, returned, strict=True)
        ]

    return lower(*arguments)
