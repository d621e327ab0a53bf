"""Code for one thread inside a Pallas kernel, on JAX's unstable parts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm, scf, vector

type Kind = Literal["b1", "b16", "b32", "b64", "f32"]
type Integer = Register | int
type Predicate = Register | bool

_SCALAR = plgpu.Layout.WG_SPLAT(())
_THREADS = mosaic_utils.WARPGROUP_SIZE


def _type(kind: Kind) -> Any:
    return ir.F32Type.get() if kind == "f32" else ir.IntegerType.get_signless(int(kind[1:]))


def _binary(operation: Any) -> Callable[["Register", Integer], "Register"]:
    def apply(self: "Register", other: Integer) -> "Register":
        value = other.value if isinstance(other, Register) else mosaic.c(other, self.value.type)
        return Register(operation(self.value, value))

    return apply


def _comparison(predicate: Any) -> Callable[["Register", Integer], "Register"]:
    return _binary(lambda x, y: arith.cmpi(predicate, x, y))


@dataclasses.dataclass(frozen=True, eq=False)
class Register:
    """One thread's value. Comparisons are signed; `//`, `%` and `>>` take no negative values."""

    value: Any

    __add__ = __radd__ = _binary(arith.addi)
    __sub__ = _binary(arith.subi)
    __rsub__ = _binary(lambda x, y: arith.subi(y, x))
    __mul__ = __rmul__ = _binary(arith.muli)
    __floordiv__ = _binary(arith.divui)
    __mod__ = _binary(arith.remui)
    __and__ = __rand__ = _binary(arith.andi)
    __or__ = __ror__ = _binary(arith.ori)
    __xor__ = __rxor__ = _binary(arith.xori)
    __lshift__ = _binary(arith.shli)
    __rlshift__ = _binary(lambda x, y: arith.shli(y, x))
    __rshift__ = _binary(arith.shrui)
    __lt__ = _comparison(arith.CmpIPredicate.slt)
    __gt__ = _comparison(arith.CmpIPredicate.sgt)
    equals = _comparison(arith.CmpIPredicate.eq)
    differs = _comparison(arith.CmpIPredicate.ne)
    within = _comparison(arith.CmpIPredicate.ult)  # 0 <= self < other

    def wide(self) -> "Register":
        """A 32-bit integer in 64 bits, for an address in global memory."""
        return Register(arith.extsi(_type("b64"), self.value))

    def bits(self) -> "Register":
        return Register(arith.bitcast(_type("b32"), self.value))

    def as_float(self) -> "Register":
        return Register(arith.bitcast(_type("f32"), self.value))


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalArray(Register):
    """The address of a ref in global memory."""

    memref: Any
    context: Any  # Mosaic's, for the launch.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.memref.type.shape)

    @property
    def itemsize(self) -> int:
        return mosaic_utils.bytewidth(self.memref.type.element_type)

    def index(self, batch: Register) -> Integer:
        """Along the first axis. An array with one matrix serves the whole batch."""
        return batch if self.shape[0] > 1 else 0

    def matrix(self, batch: Register) -> Register:
        stride = math.prod(self.shape[1:]) * self.itemsize
        return self + batch.wide() * stride if self.shape[0] > 1 else self

    def descriptor(self, box: tuple[int, ...], swizzle: int | None) -> Register:
        """For TMA. The ref must be the whole of one of the kernel's arguments."""
        return Register(self.context._get_tma_desc(self.memref, (), None, box, swizzle, None))


minimum = _binary(arith.minui)


def constant(value: float, kind: Kind = "b32") -> Register:
    return Register(mosaic.c(value, _type(kind)))


def select(condition: Predicate, chosen: Register, otherwise: Integer) -> Register:
    if condition is True:
        return chosen
    other = (chosen * 0 + otherwise) if isinstance(otherwise, int) else otherwise
    return (
        other
        if condition is False
        else Register(arith.select(condition.value, chosen.value, other.value))
    )


def thread() -> Register:
    """This thread's index in its block."""
    return Register(arith.index_castui(_type("b32"), gpu.thread_id(gpu.Dimension.x)))


def ptx(
    text: str, *operands: Register, results: Sequence[Kind] = (), ordered: bool = True
) -> list[Register]:
    """`$0`, `$1`, ... are the results and then the operands. `ordered` ones keep their order."""
    types: dict[str, Any] = {"result_types": [_type(kind) for kind in results]} if results else {}
    values = (operand.value for operand in operands)
    out = mosaic_utils.inline_ptx(
        text, *values, **types, has_side_effects=ordered, convergent=".sync" in text
    )
    return [Register(x) for x in ([out] if isinstance(out, ir.Value) else out or ())]


def opaque(value: Register) -> Register:
    """The same 32 bits. The compiler keeps them in a register, and not what they are made from."""
    return ptx("mov.b32 $0, $1;", value, results=["b32"], ordered=False)[0]


def _values(tree: Any) -> list[Any]:
    return [register.value for register in jax.tree.leaves(tree)]


def _like[T](tree: T, values: Any) -> T:
    return jax.tree.unflatten(jax.tree.structure(tree), map(Register, values))


def loop[T](count: Integer, body: Callable[[Register, T], T], carry: T) -> T:
    """`lax.fori_loop` from 0, on a pytree of registers."""
    end = constant(count) if isinstance(count, int) else count
    bounds = constant(0).value, end.value, constant(1).value
    op: Any = scf.ForOp(*bounds, _values(carry))  # type: ignore[call-arg]
    with ir.InsertionPoint(op.body):
        index = Register(op.induction_variable)
        scf.YieldOp(_values(body(index, _like(carry, op.inner_iter_args))))
    return _like(carry, op.results)


def when[T](condition: Predicate, body: Callable[[T], T], carry: T) -> T:
    """`body(carry)` where the condition holds, and `carry` elsewhere."""
    if isinstance(condition, bool):
        return body(carry) if condition else carry
    types = [value.type for value in _values(carry)]
    op: Any = scf.IfOp(condition.value, types, has_else=True)  # type: ignore[call-arg]
    with ir.InsertionPoint(op.then_block):
        scf.YieldOp(_values(body(carry)))
    with ir.InsertionPoint(op.else_block):
        scf.YieldOp(_values(carry))
    return _like(carry, op.results)


def _layout(size: int) -> Any:
    return plgpu.Layout.WG_STRIDED((size,), vec_size=1)


def per_thread(
    body: Callable[..., Any], *args: Any, results: Sequence[int] = (), writes: Sequence[Any] = ()
) -> list[jax.Array]:
    """Runs `body` in each thread, on the registers that stand for pytrees of Pallas's values.

    A ref arrives as its address, and a scalar as a register. `body` returns lists of float32
    registers, of the lengths in `results`. Pallas gets each as an array in no order, which suits
    elementwise operations and comes back to a later call as such a list. `writes` are the refs
    among the arguments that it changes.
    """
    leaves, tree = jax.tree.flatten(args)

    def type_of(leaf: Any) -> Any:
        if hasattr(jax.typeof(leaf), "inner_aval"):
            read_only = jax.__version_info__ >= (0, 12) and all(leaf is not x for x in writes)
            return plgpu.RefType(write=False) if read_only else plgpu.RefType()
        return _layout(leaf.size) if leaf.ndim else _SCALAR

    def unwrapped(context: Any, x: Any) -> Any:
        if not isinstance(x, mosaic.FragmentedArray):
            pointer = mosaic_utils.memref_ptr(x)
            if mosaic_utils.is_smem_ref(x):
                return Register(llvm.ptrtoint(_type("b32"), pointer))
            return GlobalArray(llvm.ptrtoint(_type("b64"), pointer), x, context)
        if not x.shape:
            return Register(x.registers.item())
        return [Register(vector.extract(one, [], [0])) for one in x.registers.flat]

    def wrapped(registers: Sequence[Register]) -> Any:
        held = np.empty(len(registers), object)
        for index, register in enumerate(registers):
            held[index] = vector.broadcast(ir.VectorType.get((1,), _type("f32")), register.value)
        layout = _layout(_THREADS * len(held)).to_mgpu()
        return mosaic.FragmentedArray(_registers=held, _layout=layout, _is_signed=None)

    sizes = [_THREADS * count for count in results]
    types = [plgpu.ShapeDtypeStruct((size,), jnp.dtype("float32"), _layout(size)) for size in sizes]

    @plgpu.inline_mgpu(arg_types=tuple(map(type_of, leaves)), return_type=types)
    def inline(context: Any, *values: Any) -> list[Any]:
        registers = jax.tree.unflatten(tree, map(functools.partial(unwrapped, context), values))
        return [wrapped(x) for x in body(*registers) or ()]

    return inline(*leaves)
