"""`simulate`, which predicts the time of one launch."""

from collections.abc import Sequence

from pallas_bench.codegen.machine_code import MachineCode
from pallas_bench.simulator.result import Buffer, NotSimulated, Simulation
from pallas_kernels.hardware import Card


def simulate(code: MachineCode, buffers: Sequence[Buffer], card: Card, warm: bool) -> Simulation:
    """Predicts one launch. `buffers` are its operands, and then its results.

    If `warm`, L2 still holds what an earlier call with the same buffers left there.
    """
    raise NotSimulated("the simulator does not model any instruction yet")
