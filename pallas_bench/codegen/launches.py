"""Lists the launches in a compiled program's HLO, with the work and the bytes of each."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pallas_bench.codegen import hlo, products, triton
from pallas_bench.codegen.hlo import Array, Computation, Op

_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    r"|.*-(done|update)"
)
_SLICES = ("slice", "dynamic-slice", "gather")
# Within a fusion, these only choose which elements are read, or they cost next to nothing.
_NO_ARITHMETIC = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "bitcast-convert"),
    *("broadcast", "reshape", "transpose", "reverse", "copy", "concatenate", "pad", "iota"),
    *("convert", "dynamic-update-slice", "scatter", "dot", "convolution", *_SLICES),
}
_UNMODELLED = ("sort", "ragged-dot", "scaled-dot")  # A fusion with one is not bound by its bytes.
_BRANCHES = ("branch_computations", "true_computation", "false_computation")

type Kind = Literal[
    "mosaic", "triton", "matmul", "convolution", "attention", "fusion", "copy", "other"
]


class Read(NamedTuple):
    """What a launch reads of one operand.

    Attributes:
      distance: The bytes that the program has moved since it began to write or read that array.
        It is None if no earlier launch in the same computation did either. A launch is taken to
        read first, and to write afterwards.
    """

    bytes: int
    distance: int | None


@dataclasses.dataclass(frozen=True)
class Launch:
    """An instruction that starts work on the card. All figures are for one of its `calls`.

    Attributes:
      kind: "mosaic" and "triton" are Pallas kernels. "other" is such as a sort or a collective.
      product: The largest matmul, convolution or attention that it computes.
      operations: The elementwise operations in a fusion.
      in_branch: It is in a branch of a conditional, so it may not run.
      in_open_loop: It is in a loop whose trips are decided at run time. `calls` is for one trip.
    """

    name: str
    kind: Kind
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    reads: tuple[Read, ...]
    written_bytes: int
    product: products.Matmul | products.Attention | None = None
    operations: int = 0
    calls: int = 1
    in_branch: bool = False
    in_open_loop: bool = False

    @property
    def is_pallas(self) -> bool:
        return self.kind in ("mosaic", "triton")

    @property
    def bytes(self) -> int:
        return sum(read.bytes for read in self.reads) + self.written_bytes


class Counts(NamedTuple):
    launches: int = 0
    xla_launches: int = 0
    xla_bytes: int = 0


def count(text: str) -> Counts:
    """Counts the launches in one call of a program, and the bytes that XLA's own ones move."""
    return _counts(listed(text))


def listed(text: str) -> list[Launch]:
    """Returns the launches in one call of a program, in the order that they run in.

    A loop's body counts once for each trip, or only once if the trips are decided at run time. A
    library call or a copy counts as one launch, and a conditional as its busiest branch.
    """
    computations, entry = hlo.parse(text)
    return _launches_in(entry, computations)


def pallas_calls(text: str) -> dict[str, Op]:
    """Returns every call of a Pallas kernel by name, in the order that XLA compiles them in."""
    computations, entry = hlo.parse(text)

    def walk(computation: str) -> Iterator[tuple[str, Op]]:
        for name, op in computations[computation].items():
            if _pallas_kind(op):
                yield name, op
            elif _runs_launches(op, computations):
                for inner in op.called("condition", "body", "to_apply", "calls", *_BRANCHES):
                    yield from walk(inner)

    return dict(walk(entry))


def _counts(launches: list[Launch]) -> Counts:
    by_xla = [launch for launch in launches if not launch.is_pallas]
    return Counts(
        sum(launch.calls for launch in launches),
        sum(launch.calls for launch in by_xla),
        sum(launch.calls * launch.bytes for launch in by_xla),
    )


def _launches_in(computation: str, computations: dict[str, Computation]) -> list[Launch]:
    ops = computations[computation]
    launches: list[Launch] = []
    moved = 0
    touched_at: dict[str, int] = {}  # What `moved` was when a launch last began on each array.
    for name, op in ops.items():
        if _FREE.fullmatch(op.opcode) or op.target == "AllocateBuffer":
            continue
        if _runs_launches(op, computations):
            found = _launches_under(op, computations)
        else:
            arrays = {operand: _origin(operand, ops) for operand in op.operands}
            distances = {
                operand: moved - touched_at[array]
                for operand, array in arrays.items()
                if array in touched_at
            }
            found = [_launch(name, ops, computations, distances)]
            touched_at |= dict.fromkeys(arrays.values(), moved)
            touched_at[name] = moved + found[0].bytes - found[0].written_bytes
        launches += found
        moved += sum(launch.calls * launch.bytes for launch in found)
    return launches


def _runs_launches(op: Op, computations: dict[str, Computation]) -> bool:
    """Whether an op is no launch itself, but runs those of another computation.

    XLA wraps a kernel in a fusion if it can give it a slice of an array without a copy.
    """
    if op.opcode == "fusion":
        return any(map(_pallas_kind, computations[op.called("calls")[0]].values()))
    return op.opcode in ("while", "call", "async", "conditional")


def _launches_under(op: Op, computations: dict[str, Computation]) -> list[Launch]:
    """Returns the launches of a loop, a conditional or a call."""
    if op.opcode == "while":
        trips = op.find(r'"known_trip_count":\{"n":"(\d+)"')
        body = _launches_in(op.called("body")[0], computations)
        if trips:
            return [dataclasses.replace(x, calls=x.calls * int(trips)) for x in body]
        return [dataclasses.replace(x, in_open_loop=True) for x in body]
    choices = [_launches_in(x, computations) for x in op.called("to_apply", "calls", *_BRANCHES)]
    busiest = max(choices, key=_counts)
    if op.opcode == "fusion":
        return [launch for launch in busiest if launch.is_pallas]
    if op.opcode == "conditional":
        return [dataclasses.replace(launch, in_branch=True) for launch in busiest]
    return busiest


def _origin(name: str, ops: Computation) -> str:
    """Returns the instruction whose buffer a value is a view of."""
    op = ops[name]
    if op.opcode == "bitcast" or op.opcode.endswith("-done"):
        return _origin(op.operands[0], ops)
    # The elements of a launch's result are written together, unlike those of a loop's state.
    if op.opcode == "get-tuple-element" and ops[op.operands[0]].opcode in ("fusion", "custom-call"):
        return op.operands[0]
    return name


def _launch(
    name: str, ops: Computation, computations: dict[str, Computation], distances: dict[str, int]
) -> Launch:
    op = ops[name]
    operands = tuple(array for operand in op.operands for array in ops[operand].arrays)
    if op.opcode == "fusion":
        inner = computations[op.called("calls")[0]]
        working = list(inner)
        read = _fusion_reads(op, inner)
        written = _written(inner[working[-1]], inner)
    else:
        inner, working = ops, [name]
        read = {operand: _read_by(op, operand, ops) for operand in op.operands}
        written = _written(op, ops)
    reads = tuple(Read(size, distances.get(operand)) for operand, size in read.items())
    if kind := _pallas_kind(op):
        return Launch(name, kind, operands, op.arrays, reads, written)

    steps = [inner[step] for step in working]
    found = [(step, product) for step in steps if (product := _product(step, inner))]
    main, product = max(found, key=lambda pair: pair[1].flops, default=(op, None))
    if isinstance(product, products.Attention):
        kind = "attention"
    elif product:
        kind = "convolution" if products.is_convolution(main) else "matmul"
    elif op.opcode == "fusion" and all(step.opcode not in _UNMODELLED for step in steps):
        kind = "fusion"
    else:
        kind = "copy" if op.opcode == "copy" else "other"
    operations = sum(_operations(step, inner) for step in steps) if kind == "fusion" else 0
    return Launch(name, kind, operands, op.arrays, reads, written, product, operations)


def _pallas_kind(op: Op) -> Kind | None:
    if op.target.startswith("mosaic_gpu"):
        return "mosaic"
    return "triton" if op.target == triton.CALL_TARGET else None


def _product(op: Op, ops: Computation) -> products.Matmul | products.Attention | None:
    if op.opcode not in ("dot", "convolution", "custom-call"):
        return None
    return products.read(op, [array for name in op.operands for array in ops[name].arrays])


def _operations(op: Op, ops: Computation) -> int:
    if op.opcode in _NO_ARITHMETIC:
        return 0
    if op.opcode == "reduce":
        return sum(array.size for name in op.operands for array in ops[name].arrays)
    window = math.prod(op.numbers(r"window=\{size=([\dx]+)"))
    return window * sum(array.size for array in op.arrays)


def _fusion_reads(fusion: Op, ops: Computation) -> dict[str, int]:
    """Returns how many bytes a fusion reads of each of its operands."""
    reads = dict.fromkeys(fusion.operands, 0)
    for name, op in ops.items():
        if op.opcode == "parameter":
            reads[fusion.operands[int(op.arguments)]] += _read(name, ops)
    return reads


def _read(name: str, ops: Computation) -> int:
    """Returns how many bytes of a value inside a fusion its users read."""
    if name == next(reversed(ops)):
        return ops[name].bytes
    parts = (
        _read(user, ops) if op.opcode == "bitcast" else _read_by(op, name, ops)
        for user, op in ops.items()
        if name in op.operands
    )
    return min(ops[name].bytes, sum(parts))


def _read_by(op: Op, name: str, ops: Computation) -> int:
    """Returns how many bytes of the operand `name` an op reads.

    A slice reads only what it returns, and an update in place reads none of its target.
    """
    if name == op.operands[0] and op.opcode in _SLICES:
        return op.bytes
    if name == op.operands[0] and op.opcode in ("dynamic-update-slice", "scatter"):
        return 0
    return ops[name].bytes


def _written(op: Op, ops: Computation) -> int:
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written(ops[name], ops) for name in op.operands)
    if op.opcode == "dynamic-update-slice":
        return ops[op.operands[1]].bytes
    if op.opcode == "scatter":
        return min(op.bytes, ops[op.operands[-1]].bytes)
    return op.bytes
