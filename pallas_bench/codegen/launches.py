"""Counts the launches in a compiled program's HLO, and the bytes that XLA's own ones move."""

import functools
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?(%[^\s(]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_WORKSPACE = re.compile(r", [su]8\[\d+\](\{0\})?\)$")  # The last result of a library call.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    r"|.*-(done|update)"
)
_PALLAS = re.compile(r'custom_call_target="(mosaic_gpu|__gpu\$xla\.gpu\.triton")')
_SLICES = ("slice", "dynamic-slice", "gather")


class Counts(NamedTuple):
    launches: int = 0
    xla_launches: int = 0
    xla_bytes: int = 0


class _Op(NamedTuple):
    type: str
    opcode: str
    operands: list[str]
    attributes: str


type _Computation = dict[str, _Op]  # In order, so the root is last.


def count(hlo: str) -> Counts:
    """Counts the launches in one call of a program.

    A loop's body counts once for each trip, or only once if the trips are decided at run time. A
    library call or a copy counts as one launch, and a conditional as its busiest branch.
    """
    computations, entry = _parse(hlo)

    def called(op: _Op, role: str) -> list[str]:
        found = re.findall(rf"\b(?:{role})=(\{{[^}}]*|%[^\s,]+)", op.attributes)
        return re.findall(r"%[^\s,]+", " ".join(found))

    @functools.cache
    def of_computation(name: str) -> Counts:
        ops = computations[name]
        return Counts(*map(sum, zip(*(of_op(op, ops) for op in ops.values()), strict=True)))

    def of_op(op: _Op, ops: _Computation) -> Counts:
        opcode = op.opcode.removesuffix("-start")
        if _FREE.fullmatch(opcode) or 'custom_call_target="AllocateBuffer"' in op.attributes:
            return Counts()
        if opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.attributes)
            body = of_computation(*called(op, "body"))
            return Counts(*(part * (int(trips[1]) if trips else 1) for part in body))
        if opcode in ("call", "async", "conditional"):
            roles = "to_apply|calls|branch_computations|true_computation|false_computation"
            return max(map(of_computation, called(op, roles)))
        if _PALLAS.search(op.attributes):
            return Counts(launches=1)
        if opcode == "fusion":
            return Counts(1, 1, _fusion_bytes(computations[called(op, "calls")[0]]))
        read = sum(_read_by(op, name, ops) for name in dict.fromkeys(op.operands))
        return Counts(1, 1, read + _written(op, ops))

    return of_computation(entry)


def _parse(hlo: str) -> tuple[dict[str, _Computation], str]:
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    entry = None
    for line in hlo.splitlines():
        if found := _INSTRUCTION.match(line):
            name, kind, opcode, operands, attributes = found.groups()
            current[name] = _Op(kind, opcode, re.findall(r"%[^\s,]+", operands), attributes)
        elif found := _COMPUTATION.match(line):
            current = computations[found[2]] = {}
            entry = found[2] if found[1] else entry
    if not (entry and computations[entry]):
        raise NotImplementedError("XLA prints its programs in an unknown form")
    return computations, entry


def _bytes(op: _Op) -> int:
    kind = _WORKSPACE.sub(")", op.type) if op.opcode == "custom-call" else op.type
    arrays = _ARRAY.findall(kind)
    return sum(int(b or 8) * math.prod(map(int, re.findall(r"\d+", s))) for b, s in arrays) // 8


def _fusion_bytes(ops: _Computation) -> int:
    parameters = (name for name, op in ops.items() if op.opcode == "parameter")
    return sum(_read(name, ops) for name in parameters) + _written([*ops.values()][-1], ops)


def _read(name: str, ops: _Computation) -> int:
    """Returns how many bytes of a value inside a fusion its users read."""
    parts = (
        _read(user, ops) if op.opcode == "bitcast" else _read_by(op, name, ops)
        for user, op in ops.items()
        if name in op.operands
    )
    return min(_bytes(ops[name]), sum(parts)) if name != [*ops][-1] else _bytes(ops[name])


def _read_by(op: _Op, name: str, ops: _Computation) -> int:
    """Returns how many bytes of the operand `name` an op reads.

    A slice reads only what it returns, and an update in place reads none of its target.
    """
    if name == op.operands[0] and op.opcode in (*_SLICES, "dynamic-update-slice"):
        return _bytes(op) if op.opcode in _SLICES else 0
    return _bytes(ops[name])


def _written(op: _Op, ops: _Computation) -> int:
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written(ops[name], ops) for name in op.operands)
    return _bytes(ops[op.operands[1]] if op.opcode == "dynamic-update-slice" else op)
