"""The core of thread code: the bridge from Pallas, registers, control flow and inline PTX."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax

from pallas_kernels._jax import emit
from pallas_kernels._jax.emit import Kind, Layout, Nested
from pallas_kernels._jax.mosaic import Ref

# The layouts of `per_thread`'s results.
Scalar, Vector, Accumulator = emit.Scalar, emit.Vector, emit.Accumulator

type Integer = Register | int
type Predicate = Register | bool
# One thread's part of an `Accumulator`, whose docstring gives the order.
type Fragments = list[list[list[Register]]]


def per_thread(
    body: Callable[..., Sequence[Nested[Register]] | None],
    *args: object,
    results: Sequence[Layout] = (),
    writes: Sequence[Ref | None] = (),
    tables: Sequence[Ref] = (),
) -> list[jax.Array]:
    """Runs `body(*args)` as thread code, in every thread of the warpgroup.

    The arguments are pytrees, whose leaves reach `body` as follows.

        A scalar                   A `Register`
        An array with one axis     A list of registers (see `Vector`)
        An array with two axes     `Fragments` (see `Accumulator`)
        A ref in shared memory     A `Register` with its address
        A ref in global memory     A `GlobalArray`, or a `Table` if the ref is in `tables`

    Args:
      body: Returns a list with one entry for each of `results`, or None if there are none.
      *args: Pallas's values and refs.
      results: A `Scalar`, `Vector` or `Accumulator` for each array to return to Pallas.
      writes: The refs among the arguments that `body` changes.
      tables: The refs among the arguments that `body` reads by index, and not by address.
    """
    leaves, structure = jax.tree.flatten(args)
    is_table = [any(leaf is ref for ref in tables) for leaf in leaves]

    def convert(argument: Nested[emit.Value] | emit.Buffer, table: bool) -> object:
        if not isinstance(argument, emit.Buffer):
            return jax.tree.map(Register, argument)
        if table:
            return Table(argument)
        if argument.in_shared_memory:
            return Register(argument.address())
        return GlobalArray(argument.address(), argument)

    def emit_body(arguments: Iterator[Nested[emit.Value] | emit.Buffer]) -> list[list[emit.Value]]:
        returned = body(*jax.tree.unflatten(structure, map(convert, arguments, is_table)))
        return [_values(result) for result in returned or ()]

    return emit.inline(emit_body, leaves, results, writes)


def _operator(name: str, reflected: bool = False) -> Callable[[Register, Integer], Register]:
    def apply(self: Register, other: Integer) -> Register:
        if isinstance(other, Register):
            operand = other.value
        else:
            operand = emit.constant_like(other, self.value)
        if reflected:
            return Register(emit.integer_op(name, operand, self.value))
        return Register(emit.integer_op(name, self.value, operand))

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Register:
    """One thread's value. Its operators take integers and predicates, and emit one instruction.

    `<` and `>` are signed. `//`, `%` and `>>` are unsigned, so they take no negative values.
    """

    value: emit.Value

    __add__ = __radd__ = _operator("+")
    __sub__ = _operator("-")
    __rsub__ = _operator("-", reflected=True)
    __mul__ = __rmul__ = _operator("*")
    __floordiv__ = _operator("unsigned //")
    __mod__ = _operator("unsigned %")
    __and__ = __rand__ = _operator("&")
    __or__ = __ror__ = _operator("|")
    __xor__ = __rxor__ = _operator("^")
    __lshift__ = _operator("<<")
    __rlshift__ = _operator("<<", reflected=True)
    __rshift__ = _operator("unsigned >>")
    __lt__ = _operator("signed <")
    __gt__ = _operator("signed >")
    equals = _operator("==")
    differs = _operator("!=")
    within = _operator("unsigned <")  # One comparison for `0 <= self < other`.

    def wide(self) -> Register:
        """Extends a 32-bit integer to 64 bits, so that it can be added to a global address."""
        return Register(emit.sign_extend(self.value, "b64"))

    def bits(self) -> Register:
        """Reinterprets a float32 as a 32-bit word."""
        return Register(emit.bitcast(self.value, "b32"))

    def as_float(self) -> Register:
        """Reinterprets a 32-bit word as a float32."""
        return Register(emit.bitcast(self.value, "f32"))


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalArray(Register):
    """A register with the address of an array in global memory, which also knows its shape."""

    buffer: emit.Buffer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.shape

    @property
    def itemsize(self) -> int:
        return self.buffer.itemsize

    @property
    def row_stride(self) -> int:
        """The distance between two rows, in elements."""
        return self.buffer.strides[-2]

    def index(self, batch: Register) -> Integer:
        """Returns the index of a batch element's matrix. One matrix can serve the whole batch."""
        return batch if self.shape[0] > 1 else 0

    def matrix(self, batch: Register) -> Register:
        """Returns the address of a batch element's matrix."""
        stride = math.prod(self.shape[1:]) * self.itemsize
        return self + batch.wide() * stride if self.shape[0] > 1 else self

    def descriptor(self, box: tuple[int, ...], swizzle: int | None) -> Register:
        """Returns a TMA descriptor's address. The array must be a whole argument of the kernel."""
        return Register(self.buffer.tma_descriptor(box, swizzle))


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """An array with one axis, of which each thread loads single elements as `table[index]`."""

    buffer: emit.Buffer

    def __getitem__(self, index: Register) -> Register:
        return Register(self.buffer.load(index.value))


def constant(value: float, kind: Kind = "b32") -> Register:
    return Register(emit.constant(value, kind))


def thread() -> Register:
    """Returns this thread's index in its block."""
    return Register(emit.thread_index())


def minimum(x: Register, y: Integer) -> Register:
    """Returns the lesser of two integers, neither of which is negative."""
    return _operator("unsigned min")(x, y)


def select(condition: Predicate, if_true: Register, if_false: Integer) -> Register:
    if condition is True:
        return if_true
    if isinstance(if_false, int):
        if_false = if_true * 0 + if_false  # A register of the same width, which LLVM folds.
    if condition is False:
        return if_false
    return Register(emit.select(condition.value, if_true.value, if_false.value))


def ptx(
    text: str, *operands: Register, results: Sequence[Kind] = (), ordered: bool = True
) -> list[Register]:
    """Emits inline PTX, in which `$0`, `$1`, ... are the results and then the operands.

    `ordered` is CUDA's `asm volatile`. Without it, the compiler may move, merge or drop the code.
    """
    values = [operand.value for operand in operands]
    return [Register(value) for value in emit.inline_ptx(text, values, results, ordered)]


def opaque(value: Register) -> Register:
    """Returns the same 32 bits, but hides from the compiler how they were computed.

    The compiler then keeps this one value in a register, and not all that it was computed from.
    """
    return ptx("mov.b32 $0, $1;", value, results=["b32"], ordered=False)[0]


def loop[T](count: Integer, body: Callable[[Register, T], T], carry: T) -> T:
    """Runs `carry = body(index, carry)` `count` times. The carry is a pytree of registers."""

    def emit_body(index: emit.Value, values: Sequence[emit.Value]) -> list[emit.Value]:
        return _values(body(Register(index), _registers_like(carry, values)))

    end = constant(count) if isinstance(count, int) else count
    return _registers_like(carry, emit.for_loop(end.value, emit_body, _values(carry)))


def when[T](condition: Predicate, body: Callable[[T], T], carry: T) -> T:
    """Returns `body(carry)` in threads where the condition holds, and `carry` in the others."""
    if isinstance(condition, bool):
        return body(carry) if condition else carry
    values = emit.if_else(condition.value, lambda: _values(body(carry)), _values(carry))
    return _registers_like(carry, values)


def only_if(condition: Predicate, body: Callable[[], object]) -> None:
    """Runs `body` for its side effects, in the threads where the condition holds."""

    def run(_: None) -> None:
        body()

    when(condition, run, None)


def _values(registers: object) -> list[emit.Value]:
    return [register.value for register in jax.tree.leaves(registers)]


def _registers_like[T](tree: T, values: Iterable[emit.Value]) -> T:
    return jax.tree.unflatten(jax.tree.structure(tree), map(Register, values))
