"""Runs the host function that Mosaic compiles beside a kernel, to learn the kernel's launch.

That function is straight-line LLVM IR, which fills in TMA descriptors and then launches the kernel.
It does both by calling Mosaic's runtime (jaxlib/mosaic/gpu/runtime.cc), so the rules here follow
that runtime and not the PTX ISA.
"""

import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.launch import Launch
from pallas_bench.emulator.tensor_map import TYPE_WORD, TensorMap

# The runtime's type codes: the PTX type, and its size in bits.
_ELEMENTS = {
    8: ("u8", 2),
    0: ("u8", 4),
    1: ("u8", 8),
    2: ("u16", 16),
    3: ("u32", 32),
    4: ("u64", 64),
    5: ("f16", 16),
    6: ("f32", 32),
    7: ("bf16", 16),
    9: ("s32", 32),
    10: ("s64", 64),
}
# The host computes only sizes and offsets, which are not negative, so signedness does not matter.
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    **dict.fromkeys(("lshr", "ashr"), operator.rshift),
    **dict.fromkeys(("udiv", "sdiv"), operator.floordiv),
    **dict.fromkeys(("urem", "srem"), operator.mod),
}
_CASTS = ("ptrtoint", "inttoptr", "addrspacecast", "zext", "sext")
_FLAGS = re.compile(r"\b(?:inbounds|nuw|nsw|nneg|exact|disjoint) |, align \d+")


def launch_of(ir: str, buffers: Sequence[int], parameter_sizes: Sequence[int]) -> Launch:
    """Returns the launch that the host function `ir` makes.

    `buffers` are the addresses of the custom call's operands, and then of its results.
    """
    function = re.search(r"^define [^@]*@[^(]*\(([^)]*)\)[^{]*\{\n(.*?)^\}", ir, re.M | re.DOTALL)
    if not function:
        raise NotEmulated("Mosaic dumped no host function for this kernel")
    host = _Host(parameter_sizes)
    *others, table = (argument.split()[-1] for argument in _split(function[1]))
    host.values = dict.fromkeys(others, 0) | {table: host.allocate()}
    for index, address in enumerate(buffers):
        host.memory[host.values[table] + 8 * index] = address
    for line in function[2].splitlines():
        host.execute(_FLAGS.sub("", line.strip()))
    if not host.launch:
        raise NotEmulated("Mosaic's host function launches no kernel")
    return host.launch


class _Host:
    """An interpreter for that IR. Its memory holds a Python value at each stored address."""

    def __init__(self, parameter_sizes: Sequence[int]) -> None:
        self.parameter_sizes = parameter_sizes
        self.values: dict[str, Any] = {}
        self.memory: dict[int, int | TensorMap] = {}
        self.launch: Launch | None = None
        self._addresses = itertools.count(2**20, 2**20)

    def allocate(self) -> int:
        return next(self._addresses)

    def execute(self, line: str) -> None:
        name, _, expression = line.rpartition(" = ")
        opcode, _, rest = expression.partition(" ")
        self.values[name] = self._evaluate(opcode, rest, line)

    def _evaluate(self, opcode: str, rest: str, line: str) -> Any:
        parts = _split(rest)
        if opcode == "alloca":
            return self.allocate()
        if opcode in _CASTS:
            return self._value(rest.partition(" to ")[0])
        if opcode in _ARITHMETIC:
            return _ARITHMETIC[opcode](*map(self._value, parts))
        if opcode == "insertvalue":
            return self._value(parts[0]) | {tuple(parts[2:]): self._value(parts[1])}
        if opcode == "extractvalue":
            return self._value(parts[0])[tuple(parts[1:])]
        if opcode == "getelementptr":
            address, *indices = map(self._value, parts[1:])
            return address + _offset(parts[0], indices)
        if opcode == "load":
            address = self._value(parts[1])
            is_array = parts[0].startswith("[")
            return self._contents(address, _size(parts[0])) if is_array else self.memory[address]
        if opcode == "store":
            value, address = map(self._value, parts)
            stored = value if isinstance(value, dict) else {0: value}
            return self.memory.update({address + offset: x for offset, x in stored.items()})
        if opcode == "call" and (call := re.search(r"@(\w+)\((.*)\)", rest)):
            return self._call(call[1], [*map(self._value, _split(call[2]))])
        if opcode != "ret":
            raise NotEmulated(f"the emulator does not know `{line}` in Mosaic's host code")
        return None

    def _value(self, operand: str) -> Any:
        word = operand.split()[-1]
        if word in ("undef", "poison"):
            return {}
        return self.values[word] if word[0] == "%" else 0 if word == "null" else int(word)

    def _contents(self, start: int, size: int) -> dict[int, int | TensorMap]:
        return {at - start: x for at, x in self.memory.items() if start <= at < start + size}

    def _array(self, start: int, count: int, itemsize: int = 8) -> list[Any]:
        return [self.memory[start + itemsize * index] for index in range(count)]

    def _call(self, function: str, arguments: list[int]) -> None:
        descriptors: dict[str, Callable[..., TensorMap]] = {
            "mosaic_gpu_init_tma_desc": self._tiled_map,
            "mosaic_gpu_init_tma_im2col_desc": self._im2col_map,
        }
        if function in descriptors:
            self.memory[arguments[0]] = descriptors[function](*arguments[1:])
            self.memory[arguments[0] + TYPE_WORD] = 0  # Collects the bits that are set later.
        elif function in ("mosaic_gpu_build_kernel_spec", "mosaic_gpu_launch_kernel"):
            # The first is JAX 0.12's name and the second 0.11's; these positions are the same.
            self.launch = self._launch(arguments[1:10], arguments[10], arguments[13])
        else:
            raise NotEmulated(f"the emulator does not know Mosaic's host call `{function}`")

    def _tiled_map(
        self, base: int, code: int, rank: int, sizes: int, strides: int, swizzle: int, box: int
    ) -> TensorMap:
        element, bits = _ELEMENTS[code]
        shape, steps, window = (self._array(start, rank) for start in (sizes, strides, box))
        packing = max(1, 8 // bits)  # Types under a byte are moved as bytes.
        shape[-1], window[-1] = shape[-1] // packing, window[-1] // packing
        steps[:-1] = (step // packing for step in steps[:-1])
        itemsize = bits * packing // 8
        return TensorMap(base, element, itemsize, (*shape,), (*steps,), (*window,), swizzle)

    def _im2col_map(self, *arguments: int) -> TensorMap:
        base, code, rank, sizes, strides, swizzle, lower, upper, channels, pixels, steps = arguments
        element, bits = _ELEMENTS[code]
        shape, distances = (tuple(self._array(start, rank)) for start in (sizes, strides))
        spatial = (self._array(start, rank - 2, itemsize=4) for start in (lower, upper, steps))
        windows = tuple(
            range(low, size + high, step)
            for size, low, high, step in zip(shape[1:-1], *spatial, strict=True)
        )
        box = pixels, channels
        return TensorMap(base, element, bits // 8, shape, distances, box, swizzle, windows)

    def _launch(self, sizes: list[int], smem: int, pointers: int) -> Launch:
        parameters, tensor_maps = [], {}
        starts = self._array(pointers, len(self.parameter_sizes))
        for index, (start, size) in enumerate(zip(starts, self.parameter_sizes, strict=True)):
            data = bytearray(size + 8)
            for offset, value in sorted(self._contents(start, size).items()):
                if isinstance(value, TensorMap):
                    (bits,) = self._array(start + offset + TYPE_WORD, 1)
                    tensor_maps[index, offset] = value.with_bits(bits)
                else:
                    data[offset : offset + 8] = (value % 2**64).to_bytes(8, "little")
            parameters.append(bytes(data[:size]))
        cluster = tuple(size or 1 for size in sizes[3:6])
        return Launch(tuple(sizes[:3]), cluster, tuple(sizes[6:]), smem, parameters, tensor_maps)


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets, which nest here."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[{(") - (character in "]})")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _size(kind: str) -> int:
    """Returns the size in bytes of an LLVM type."""
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", kind):
        return int(array[1]) * _size(array[2])
    if kind.startswith("{"):
        return sum(map(_field_size, _split(kind[1:-1])))
    sizes = {"ptr": 8, "half": 2, "bfloat": 2, "float": 4, "double": 8}
    return sizes.get(kind.split()[0]) or int(kind[1:]) // 8


def _field_size(field: str) -> int:
    """Returns a struct field's size. Mosaic's pointers and byte arrays need no padding."""
    if (size := _size(field)) % 8:
        raise NotEmulated(f"the emulator cannot lay out a host struct with a `{field}` field")
    return size


def _offset(kind: str, indices: Sequence[int]) -> int:
    """Returns the byte offset that a `getelementptr` on this type computes."""
    offset = indices[0] * _size(kind)
    for index in indices[1:]:
        if kind.startswith("{"):
            fields = _split(kind[1:-1])
            offset, kind = offset + sum(map(_field_size, fields[:index])), fields[index]
        else:
            kind = kind[1:-1].partition(" x ")[2]
            offset += index * _size(kind)
    return offset
