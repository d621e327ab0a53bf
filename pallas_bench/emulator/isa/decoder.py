"""`Decoder`, with which a rule reads an instruction's modifiers and operands.

A `kind` is the name of a PTX type, such as "f32" or "bf16x2". A slot is an index into a warp's list
of registers.

ISA: 5.2.1 "Fundamental Types", 5.2.3 "Alternate Floating-Point Data Formats", 5.2.5.1 "Packed
Floating Point Data Types", 9.4.1 "Operand Size Exceeding Instruction-Type Size".
"""

import ast
import operator
import re
from collections.abc import Callable, Hashable, Mapping

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from pallas_bench.emulator import addresses, ptx, special_registers
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.launch import WARP
from pallas_bench.emulator.program import Compute, Effect, Registers, Step
from pallas_bench.emulator.source import origin_of

type Reader = Callable[[Registers], np.ndarray]
type Writer = Callable[[Registers, np.ndarray], None]
# A rule returns None if it is not for the instruction's types.
type Rule = Callable[["Decoder"], Compute | Effect | None]

UNKNOWN = "the emulator does not know "  # How every refusal starts.
_SIZES = (8, 16, 32, 64)
SIGNED = {f"s{bits}": f"int{bits}" for bits in _SIZES}
UNSIGNED = {f"{kind}{bits}": f"uint{bits}" for kind in "ub" for bits in _SIZES}
FLOATS: dict[str, type] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "f64": np.float64,
}
FP8: dict[str, type] = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
# A register of a packed type is read as 64 values: lane 0's low half, its high half, and so on.
_HALVES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "s16": np.int16, "u16": np.uint16} | FP8
PACKED = {f"{name}x2": dtype for name, dtype in (_HALVES | {"f32": np.float32}).items()}
INTEGERS = SIGNED | UNSIGNED
_OTHERS: dict[str, DTypeLike] = {"tf32": np.float32, "pred": bool, "b128": "V16"}
_TABLES: tuple[Mapping[str, DTypeLike], ...] = (INTEGERS, FLOATS, PACKED, _OTHERS)
TYPES = {name: np.dtype(dtype) for table in _TABLES for name, dtype in table.items()}
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: operator.lshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def size_of(kind: str) -> int:
    """Returns the bytes that one lane's value of this PTX type takes."""
    return TYPES[kind].itemsize * (2 if kind in PACKED else 1)


def bits_type(kind: str) -> str:
    """Returns the untyped PTX type, such as "b32", of the register that holds a `kind`."""
    return kind if kind == "pred" else f"b{8 * size_of(kind)}"


class Refusal(NotEmulated):
    """One instruction has no rule for its opcode, or for a `part` of it such as a modifier."""

    part = ""


class Rules(dict[str, Rule]):
    """The rules of one file, by opcode. `@RULES.of("add", "sub")` registers a function for both."""

    def of(self, *names: str) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return add


class RegisterFile:
    """Gives a slot to each register and each constant of a kernel."""

    def __init__(self, module: ptx.Module) -> None:
        self.initial: list[np.ndarray] = []
        self.special: dict[str, int] = {}
        self.narrowest_shared_access = 16
        # The slots that a `mov` or a `wgmma` writes. Only these can hold a `wgmma`'s placeholder.
        self.copied_to: set[int] = set()
        self.symbols: dict[str, int | None] = {}  # Addresses; None for shared memory.
        self._slots: dict[Hashable, int] = {}
        local = addresses.start_of(addresses.LOCAL)
        for index, variable in enumerate(module.variables):
            if variable.space == "local":
                self.symbols[variable.name] = local
                local += -(-variable.size // 16) * 16
            elif variable.space != "shared":
                self.symbols[variable.name] = addresses.start_of(addresses.FIRST_VARIABLE + index)
            elif variable.size > 1:  # Mosaic declares one byte, and takes its address.
                raise NotEmulated(f"the emulator has no static shared memory, as `{variable.name}`")
            else:
                self.symbols[variable.name] = None

    def slot(self, key: Hashable, kind: str, bits: int = -1) -> int:
        """Returns the slot for `key`, and allocates it with the initial value `bits` if it is new.

        By default every bit is set, so that an unwritten register reads as NaN.
        """
        if key not in self._slots:
            self._slots[key] = len(self.initial)
            size = size_of(kind)
            value = int(bits != 0) if kind == "pred" else bits % 2 ** (8 * size)
            self.initial.append(np.frombuffer(value.to_bytes(size, "little") * WARP, TYPES[kind]))
        return self._slots[key]


class Decoder:
    """One instruction, as a rule sees it.

    The rule consumes each modifier that it knows with `take`, `need` or `skip`. If any modifier is
    left over, the instruction is refused, so none is ever silently ignored.
    """

    def __init__(
        self, instruction: ptx.Instruction, modifiers: list[str], file: RegisterFile
    ) -> None:
        self.instruction, self.operands, self.file = instruction, instruction.operands, file
        self.mnemonic = instruction.opcode.partition(".")[0]
        self._modifiers = modifiers
        self._writes: list[int] = []
        self._reads: list[int] = []
        self._address: Reader | None = None
        self._immediates: list[int] = []

    def refusal(self, part: str = "") -> Refusal:
        """Returns the error for this instruction. `part` names the unknown part of it."""
        opcode, site = self.instruction.opcode, self.instruction.site
        refusal = Refusal(f"{UNKNOWN}{part}the instruction `{opcode}` ({site})")
        refusal.part = part
        return refusal

    def finish(self, action: Compute | Effect) -> Step:
        if self._modifiers:
            raise self.refusal(" and ".join(f"`.{name}`" for name in self._modifiers) + " in ")
        guard = self.reader(self.instruction.guard, "pred") if self.instruction.guard else None
        writes, reads = tuple(self._writes), tuple(self._reads)
        form = self._form() if isinstance(action, Compute) or action.batches else None
        return Step(action, guard, writes, self.instruction.site, reads, self._address, form)

    def _form(self) -> Hashable:
        """Returns all that a rule can have learnt of this instruction, apart from its slots."""
        instruction, slots = self.instruction, self._reads + self._writes
        syntax = re.sub(r"[^!{}|,]", "", ",".join([instruction.guard or "", *self.operands]))
        types = tuple(self.file.initial[slot].dtype for slot in slots)
        parts = [slots] if instruction.guard else [self._reads, self._writes]
        repeats = tuple(part.index(slot) for part in parts for slot in part)
        place = instruction.site, origin_of(instruction.site)
        return instruction.opcode, place, syntax, types, repeats, *self._immediates

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is among the choices."""
        found = next((modifier for modifier in self._modifiers if modifier in choices), None)
        if found:
            self._modifiers.remove(found)
        return found

    def take_matching(self, pattern: str) -> str | None:
        """Removes and returns the first modifier that matches a regular expression."""
        return self.take(*(m for m in self._modifiers if re.fullmatch(pattern, m)))

    def need(self, *choices: str) -> str:
        """Works as `take` does, but refuses the instruction if it has none of the choices."""
        if not (found := self.take(*choices)):
            raise self.refusal()
        return found

    def skip(self, *hints: str) -> None:
        """Removes modifiers that change no result, such as cache hints."""
        while self.take(*hints):
            pass

    def integer(self, operand: str) -> int:
        """Returns the value of an operand that must be an integer literal."""
        if (value := _literal(operand, "b64")) is None:
            raise self.refusal(f"the operand `{operand}` of ")
        self._immediates.append(value)
        return value

    def source(self, operand: str, kind: str) -> tuple[int, str]:
        """Returns the slot of an operand that is read, and the type that it is stored as."""
        slot, stored = self._source(operand, kind)
        self.note_read(slot)
        return slot, stored

    def _source(self, operand: str, kind: str) -> tuple[int, str]:
        if register := self._register(operand):
            return register
        if operand in self.file.symbols and self.file.symbols[operand] is None:
            operand = special_registers.SHARED_BASE
        if operand in special_registers.NAMES:
            self.file.special[operand] = self.file.slot(operand, "b32")
            return self.file.special[operand], "b32"
        if volatile := special_registers.VOLATILE.get(operand):
            return self.file.slot(operand, volatile.kind), volatile.kind
        value = self.file.symbols.get(operand) or _literal(operand, kind)
        if value is None:
            raise self.refusal(f"the operand `{operand}` of ")
        return self.file.slot((value, bits_type(kind)), bits_type(kind), value), bits_type(kind)

    def target(self, operand: str, kind: str) -> tuple[int, str]:
        """Returns the slot and stored type of an operand that is written. `_` discards it."""
        sink = bits_type(kind)
        found = (
            (self.file.slot(("_", sink), sink), sink) if operand == "_" else self._register(operand)
        )
        if not found:
            raise self.refusal(f"the operand `{operand}` of ")
        self.note_written(found[0])
        return found

    def note_read(self, slot: int) -> None:
        self._reads.append(slot)

    def note_written(self, slot: int) -> None:
        self._writes.append(slot)

    def reader(self, operand: str, kind: str) -> Reader:
        """Returns a function that reads an operand from the registers, as values of `kind`."""
        if operand.startswith("!"):
            plain = self.reader(operand[1:], kind)
            return lambda registers: ~plain(registers)
        slot, stored = self.source(operand, kind)
        dtype, raw = TYPES[kind], TYPES[bits_type(kind)]
        if TYPES[stored] == dtype:
            return lambda registers: registers[slot]
        if TYPES[stored] == raw:
            return lambda registers: registers[slot].view(dtype)
        return lambda registers: registers[slot].astype(raw).view(dtype)  # The low bits.

    def writer(self, operand: str, kind: str) -> Writer:
        """Returns a function that writes an operand. A wider register extends the value."""
        slot, stored = self.target(operand, kind)
        raw = TYPES[stored]
        widen = TYPES[kind] if kind in INTEGERS else TYPES[bits_type(kind)]

        def reinterpret(registers: Registers, value: np.ndarray) -> None:
            registers[slot] = value.view(raw)

        def extend(registers: Registers, value: np.ndarray) -> None:
            registers[slot] = value.view(widen).astype(raw)

        return reinterpret if stored == bits_type(kind) else extend

    def address(self, operand: str) -> Reader:
        """Returns a reader of `[base+offset]`, as int64. With a 32-bit base, the sum wraps."""
        base, _, rest = operand.strip("[] ").partition("+")
        slot, stored = self.source(base.strip(), "b64")
        offset, _ = self.source(rest.strip() or "0", stored)
        self._address = lambda registers: (registers[slot] + registers[offset]).astype(np.int64)
        return self._address

    def lanewise(self, fn: Callable[..., np.ndarray], result: str, *kinds: str) -> Compute:
        """Builds `d = fn(a, b, ...)`, where `fn` takes and returns arrays of these PTX types."""
        target, *sources = self.operands
        if len(sources) != len(kinds):
            raise self.refusal(f"{len(sources)} source operands for ")
        if len(kinds) == 2 and (direct := self._direct(fn, result, *kinds)):
            return direct
        write = self.writer(target, result)
        readers = [self.reader(*pair) for pair in zip(sources, kinds, strict=True)]
        match readers:
            case [a]:
                return Compute(lambda r: write(r, fn(a(r))))
            case [a, b]:
                return Compute(lambda r: write(r, fn(a(r), b(r))))
            case [a, b, c]:
                return Compute(lambda r: write(r, fn(a(r), b(r), c(r))))
        return Compute(lambda r: write(r, fn(*[read(r) for read in readers])))

    def _direct(self, fn: Callable[..., np.ndarray], *kinds: str) -> Compute | None:
        """Builds a faster `lanewise` for two operands whose registers need no widening.

        Most of the emulator's time goes to such instructions, so this form saves the calls of a
        reader for each operand. It returns None if the instruction does not qualify.
        """
        target, *sources = self.operands
        if any(source.startswith("!") for source in sources):
            return None
        found = [self.target(target, kinds[0]), *map(self.source, sources, kinds[1:])]
        if [stored for _, stored in found] != [*map(bits_type, kinds)]:
            return None
        (d, raw), (a, _), (b, _) = found
        d_type, a_type, b_type = TYPES[raw], TYPES[kinds[1]], TYPES[kinds[2]]

        def on_bits(r: Registers) -> None:
            r[d] = fn(r[a], r[b])

        def on_views(r: Registers) -> None:
            r[d] = fn(r[a].view(a_type), r[b].view(b_type)).view(d_type)

        return Compute(on_bits if all(k in UNSIGNED or k == "pred" for k in kinds) else on_views)

    def _register(self, name: str) -> tuple[int, str] | None:
        for scope in self.instruction.scope.outwards():
            if (declared := scope.type_of(name)) in TYPES:
                kind = bits_type(str(declared))
                return self.file.slot((scope, name), kind), kind
        return None


def elements(operand: str) -> list[str]:
    """Returns the registers of a vector operand `{a, b}`, or a list of the one plain operand."""
    return ptx.split(operand[1:-1]) if operand.startswith("{") else [operand]


def _literal(text: str, kind: str) -> int | None:
    """Returns the bits of a constant, or None if the text is not one.

    ISA: 4.5.1 "Integer Constants", 4.5.2 "Floating-Point Constants".
    """
    if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):
        return int(text[2:], 16)
    if kind in FLOATS and re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text):
        return int(np.array(float(text), TYPES[kind]).view(TYPES[bits_type(kind)]))
    try:
        return _constant(ast.parse(text.removesuffix("U"), mode="eval").body)
    except (SyntaxError, KeyError):
        return None


def _constant(node: ast.expr) -> int:
    """Evaluates an integer expression, such as the table of a `lop3`.

    Python's parser serves, because these operators bind as they do in PTX.

    ISA: 4.5.4 "Constant Expressions".
    """
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_constant(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_constant(left), _constant(right))
    raise KeyError(node)
