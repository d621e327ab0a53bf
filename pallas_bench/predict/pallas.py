"""Finds the machine code of each Pallas launch in a program, and has the simulator time it."""

import functools
import hashlib
import re
from collections.abc import Sequence

import numpy as np

from pallas_bench.codegen import launches, triton
from pallas_bench.codegen.compiler import Program
from pallas_bench.codegen.hlo import Op
from pallas_bench.codegen.launches import Launch
from pallas_bench.codegen.machine_code import DumpError, MachineCode
from pallas_bench.predict.values import Operands
from pallas_bench.simulator import launch as simulator
from pallas_bench.simulator.result import Buffer, NotSimulated, Simulation
from pallas_kernels.hardware import Card

MAX_CACHED_SIMULATIONS = 512

type Outcome = Simulation | str  # A string is the simulator's reason for refusing.

_outcomes: dict[bytes, Outcome] = {}


def codes_by_launch(program: Program) -> dict[str, MachineCode]:
    """Returns the machine code that each Pallas call runs, by the name of its instruction.

    Names cannot tell Mosaic's kernels apart. But it dumps each distinct one when XLA first comes
    to a call of it, and the program's kernels start with those dumps.
    """
    calls = launches.pallas_calls(program.hlo)
    by_triton = {name: op for name, op in calls.items() if op.target == triton.CALL_TARGET}
    hashes = {
        name: op.find(r'kernel_hash = "((?:[^"\\]|\\.)*)"')
        for name, op in calls.items()
        if name not in by_triton
    }
    distinct = list(dict.fromkeys(hashes.values()))
    codes = {name: program.kernels[distinct.index(found)] for name, found in hashes.items()}
    return codes | _triton_codes(by_triton, program.kernels[len(distinct) :])


def _triton_codes(calls: dict[str, Op], kernels: Sequence[MachineCode]) -> dict[str, MachineCode]:
    """XLA numbers the kernels that share a name, as `add`, `add__1` and so on, in their order."""
    names = {name: re.findall(r'\bname = "(\w+)"', op.attributes)[-1] for name, op in calls.items()}
    sources = {name: op.find(r"backend_config=(.*)") for name, op in calls.items()}
    codes: dict[str, MachineCode] = {}
    for kernel_name in set(names.values()):
        numbered = {
            int(found[1] or 0): kernel
            for kernel in kernels
            if (found := re.fullmatch(rf"{kernel_name}(?:_+(\d+))?", kernel.name))
            and (kernel.name == kernel_name or kernel.name not in names.values())
        }
        # Each call has a kernel of its own, unless XLA shares one among calls of the same source.
        owners = {name: name for name in calls if names[name] == kernel_name}
        if len(owners) != len(numbered):
            owners = {name: sources[name] for name in owners}
        distinct = list(dict.fromkeys(owners.values()))
        if len(distinct) != len(numbered):
            raise DumpError(f"the Triton kernels named {kernel_name} do not match their calls")
        numbers = sorted(numbered)
        codes |= {name: numbered[numbers[distinct.index(x)]] for name, x in owners.items()}
    # One copy stands for all those of the same source, so that it is simulated once.
    by_source = {sources[name]: codes[name] for name in reversed(calls)}
    return {name: by_source[source] for name, source in sources.items()}


def simulate(
    code: MachineCode, launch: Launch, card: Card, warm: bool, values: Operands | None
) -> Outcome:
    """Simulates a launch. The outcome is kept for other rows, unless it depends on `values`."""
    sizes = [array.bytes for array in (*launch.operands, *launch.results)]
    facts = code.ptx, code.has_sass, code.host, code.geometry, sizes, card, warm
    key = hashlib.sha256(repr(facts).encode()).digest()
    if key in _outcomes:
        return _outcomes[key]

    shapes = tuple(array.shape for array in launch.operands)
    asked: list[int] = []

    def values_of(index: int) -> np.ndarray | None:
        asked.append(index)
        return values.of(shapes, index) if values else None

    buffers = [
        Buffer(array.bytes, functools.partial(values_of, index))
        for index, array in enumerate(launch.operands)
    ]
    buffers += [Buffer(array.bytes) for array in launch.results]
    outcome: Outcome
    try:
        outcome = simulator.simulate(code, buffers, card, warm)
    except NotSimulated as refusal:
        outcome = str(refusal)
    if not asked:
        _outcomes[key] = outcome
        if len(_outcomes) > MAX_CACHED_SIMULATIONS:
            del _outcomes[next(iter(_outcomes))]
    return outcome
