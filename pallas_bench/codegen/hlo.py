"""Parses the text of a compiled HLO module."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?(%[^\s(]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_WORKSPACE = re.compile(r", [su]8\[\d+\](\{0\})?\)$")  # The last result of a library call.


class Array(NamedTuple):
    dtype: str  # As HLO names it, such as "bf16" or "s8".
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.bits * self.size // 8


class Op(NamedTuple):
    type: str
    opcode: str  # An op that runs asynchronously, such as `fusion-start`, has its plain opcode.
    arguments: str  # The text between its parentheses.
    operands: list[str]
    attributes: str

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The arrays that it returns, without a library's workspace."""
        is_library = self.target and not self.target.startswith(("mosaic_gpu", "__gpu$"))
        kind = _WORKSPACE.sub(")", self.type) if is_library else self.type
        return tuple(
            Array(dtype, int(bits or 8), tuple(map(int, re.findall(r"\d+", shape))))
            for dtype, bits, shape in _ARRAY.findall(kind)
        )

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @property
    def target(self) -> str:
        """What a custom call calls. It is empty for any other op."""
        return self.find(r'custom_call_target="([^"]*)"') if self.opcode == "custom-call" else ""

    def find(self, pattern: str) -> str:
        """Returns the pattern's group in the attributes, or "" if they do not match."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, pattern: str) -> list[int]:
        """Returns the integers within the pattern's group."""
        return [int(number) for number in re.findall(r"\d+", self.find(pattern))]

    def called(self, *roles: str) -> list[str]:
        """Returns the computations that these attributes name, in the order of `roles`."""
        found = (self.find(rf"\b{role}=(\{{[^}}]*|%[^\s,]+)") for role in roles)
        return re.findall(r"%[^\s,]+", " ".join(found))


type Computation = dict[str, Op]  # In the order that it runs in, so the root is last.


def parse(text: str) -> tuple[dict[str, Computation], str]:
    """Returns a module's computations by name, and the name of its entry."""
    computations: dict[str, Computation] = {}
    current: Computation = {}
    entry = None
    for line in text.splitlines():
        if found := _INSTRUCTION.match(line):
            name, kind, opcode, arguments, attributes = found.groups()
            operands = re.findall(r"%[^\s,]+", arguments)
            current[name] = Op(kind, opcode.removesuffix("-start"), arguments, operands, attributes)
        elif found := _COMPUTATION.match(line):
            current = computations[found[2]] = {}
            entry = found[2] if found[1] else entry
    if not (entry and computations[entry]):
        raise NotImplementedError("XLA prints its programs in an unknown form")
    return computations, entry
