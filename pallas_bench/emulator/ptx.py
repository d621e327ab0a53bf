"""Parses the text of a PTX module that holds one kernel."""

import bisect
import dataclasses
import math
import re
from collections.abc import Iterator

from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.source import Site, Source

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)(?=\{)")
_STATEMENT = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[ \t]*(?P<column>\d*)[^\n]*"
    r"|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)"
)
_VARIABLE = re.compile(
    r"\.(param|shared|local|global|const)\s+(?:\.align\s+\d+\s+)?\.[a-z]+(\d+)\s+"
    r"(?:\.ptr\s+(?:\.\w+\s+)?\.align\s+\d+\s+)?([\w$]+)(?:\[(\d*)\])?(?:\s*=\s*\{?([^;}]*))?"
)
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")


@dataclasses.dataclass(eq=False)
class Scope:
    """A `{ }` block. Inline assembly opens one, and reuses register and label names in it."""

    parent: "Scope | None" = None
    registers: dict[str, str] = dataclasses.field(default_factory=dict)  # Name to type.
    parameters: set[str] = dataclasses.field(default_factory=set)  # Those that a `call` passes.
    labels: dict[str, int] = dataclasses.field(default_factory=dict)  # Name to instruction index.
    jump_tables: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # Of labels.

    def outwards(self) -> Iterator["Scope"]:
        yield self
        if self.parent:
            yield from self.parent.outwards()

    def type_of(self, register: str) -> str | None:
        """Returns a register's type. `%r<9>` declares `%r0` to `%r8`, and is stored as `%r<`."""
        numbered = register.rstrip("0123456789") + "<"
        return self.registers.get(register) or self.registers.get(numbered)


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str  # With its modifiers, such as "ld.global.v4.b32".
    operands: list[str]
    guard: str | None  # Such as "%p1" or "!%p1".
    scope: Scope
    site: str  # The Python file and line, or the opcode if the PTX has no lines.
    line: int = 0  # Its line in the PTX.


@dataclasses.dataclass(frozen=True)
class Variable:
    space: str
    name: str
    size: int
    initial: bytes


@dataclasses.dataclass(frozen=True)
class Module:
    name: str
    target: str
    variables: list[Variable]  # The kernel's parameters come first, in order.
    max_threads: int | None
    instructions: list[Instruction]


def parse(text: str, source: Source | None = None) -> Module:
    """Given the kernel's `source`, each instruction's site is a `Site`."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*)"', text))
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    entry, target = _ENTRY.search(text), re.search(r"\.target\s+(\w+)", text)
    if not (entry and target):
        raise NotEmulated("the PTX has no kernel entry or no target")
    name, parameters, directives = entry.groups()
    instructions, declarations = _body(text, entry.end(), files, source)
    outside = re.findall(r"^(?:\.\w+ )*\.(?:shared|global|const) .*", text[: entry.start()], re.M)
    threads = re.search(r"\.(?:max|req)ntid\s+([\d, ]+)", directives)
    return Module(
        name=re.sub(r"_mosaic_gpu_kernel\w*$", "", name),
        target=target[1],
        variables=[*map(_variable, [*split(parameters), *outside, *declarations])],
        max_threads=math.prod(map(int, split(threads[1]))) if threads else None,
        instructions=instructions,
    )


def split(operands: str) -> list[str]:
    """Splits at the commas that are outside brackets."""
    return [operand.strip() for operand in _OPERAND.findall(operands)]


def _body(
    text: str, start: int, files: dict[str, str], source: Source | None
) -> tuple[list[Instruction], list[str]]:
    """Returns the kernel's instructions, and its declarations of shared and local variables."""
    instructions: list[Instruction] = []
    declarations = []
    scope = outermost = Scope()
    site = "an unknown line" if files else None  # XLA drops the lines of Triton's kernels.
    column = 0
    line_ends = [end.start() for end in re.finditer("\n", text)]
    for statement in _STATEMENT.finditer(text, start):
        if statement["brace"] == "{":
            scope = Scope(scope)
        elif statement["brace"]:
            assert scope.parent
            if (scope := scope.parent) is outermost:
                break
        elif statement["file"]:
            if statement["line"] != "0":  # The compiler gives line 0 to code that it merged.
                site = f"{files.get(statement['file'], '?')}:{statement['line']}"
            column = int(statement["column"] or 0)
        elif statement["label"]:
            scope.labels[statement["label"]] = len(instructions)
        elif declared := re.match(r"\.reg\s*\.(\w+)\s+(.*)", statement["text"], re.DOTALL):
            for register in split(declared[2]):
                scope.registers[re.sub(r"\d+>", "", register)] = declared[1]
        elif statement["text"].startswith((".shared", ".local")):
            declarations.append(statement["text"])
        elif declared := re.fullmatch(r"\.param\s*\.(\w+)\s+(\w+)", statement["text"]):
            scope.registers[declared[2]] = declared[1]
            scope.parameters.add(declared[2])
        elif declared := re.match(r"\.branchtargets\s+(.*)", statement["text"], re.DOTALL):
            scope.jump_tables[next(reversed(scope.labels))] = split(declared[1])
        elif statement["text"].startswith(".pragma"):
            continue  # A hint to ptxas.
        elif parts := _INSTRUCTION.match(statement["text"]):
            place = site or f"`{parts[2]}`"
            place = Site(place, source, column) if source else place
            line = 1 + bisect.bisect(line_ends, statement.start("text"))
            guard, opcode, operands = parts.groups()
            instructions.append(Instruction(opcode, split(operands), guard, scope, place, line))
        elif statement["text"]:
            raise NotEmulated(f"the emulator cannot read the PTX `{statement['text']}`")
    return instructions, declarations


def _variable(declaration: str) -> Variable:
    if not (match := _VARIABLE.search(declaration)):
        raise NotEmulated(f"the emulator cannot read the PTX declaration `{declaration}`")
    space, bits, name, count, values = match.groups()
    itemsize = int(bits) // 8
    size = itemsize * (1 if count is None else int(count or 0))
    items = (int(value, 0) % 2 ** int(bits) for value in split(values or ""))
    initial = b"".join(item.to_bytes(itemsize, "little") for item in items)
    return Variable(space, name, size, initial.ljust(size, b"\0"))
