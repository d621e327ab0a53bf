"""`simulate`, which predicts the time of one launch.

1. `census` counts how often every block runs each part of the code, and picks the busiest SM.
2. `bursts` takes the cost of each part from the SASS.
3. `trace` lists the events of that SM's warps, or the first part of a long kernel's.
4. `traffic` estimates how much of what the launch loads comes from HBM.
5. `replay` times the events, and `timing` extends that to the whole launch.
"""

from collections.abc import Sequence

from pallas_bench.codegen.machine_code import MachineCode
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.simulator import constants, explain, timing, workload
from pallas_bench.simulator.result import Buffer, NotSimulated, Simulation
from pallas_kernels.hardware import Card


def simulate(code: MachineCode, buffers: Sequence[Buffer], card: Card, warm: bool) -> Simulation:
    """Predicts one launch. `buffers` are its operands, and then its results.

    If `warm`, L2 still holds what an earlier call with the same buffers left there.
    """
    try:
        work = workload.prepare(code, buffers, card, warm)
    except NotEmulated as error:
        raise NotSimulated(str(error)) from None
    table, spread = constants.for_card(card), constants.spread(card)
    # No published kernel uses `mma.sync` on a card that has faster instructions.
    if work.uses_mma_sync and card.arch.family != "sm80":
        spread = constants.unchecked_spread()
    timed = timing.time(work, table)
    roles = explain.roles(timed.replay, work.sites, work.causes)
    return Simulation(
        seconds=timed.seconds,
        low=timed.seconds * spread.low,
        high=timed.seconds * spread.high,
        checked=spread.checked,
        limit=explain.limit(timed.busiest, roles, table.launch_us * 1e-6 / timed.seconds),
        busy=timed.busy,
        roles=roles,
        counts=work.counts,
        least=work.traffic.hbm / (card.datasheet_gbps * 1e9),
    )
