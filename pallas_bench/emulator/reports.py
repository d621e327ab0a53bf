"""Words the report of two accesses that conflict. Nothing here runs until a conflict is found."""

from collections.abc import Iterable

from pallas_bench.emulator.hazards import Hazard, Waivers
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Access, Earlier

PROXY_ADVICE = "an asynchronous operation needs a proxy fence (`commit_smem`) between the two"
TCGEN05_ADVICE = "an MMA's result needs `tcgen05.fence::after_thread_sync` after the wait for it"


def conflicts(
    memory: Memory,
    access: Access,
    verb: str,
    found: Iterable[tuple[int, Earlier]],
    waivers: Waivers,
) -> None:
    """Reports the earlier accesses that lack a barrier or a fence between them and `access`.

    `found` has each earlier access, with one offset in `memory` that both touch. It must list them
    all, because one that only warns would otherwise hide the rest.
    """
    site = access.agent.sites[access.epoch - 1]
    advice = TCGEN05_ADVICE if memory.space == "tensor" else PROXY_ADVICE
    # A race outranks a missing fence.
    for offset, earlier in sorted(found, key=lambda one: access.clock.covers(*one[1][:2])):
        both = (
            f"{access.agent.name} {verb} {memory.place(offset)}, which {earlier.agent.name} "
            f"{earlier.verb} at {earlier.agent.sites[earlier.epoch - 1]}"
        )
        if access.clock.covers(earlier.agent, earlier.epoch):
            waivers.report("fence", Hazard("fence", f"{both}; {advice}", site))
        else:
            detail = f"{both}; no barrier or wait orders the two"
            waivers.report("race", Hazard("race", detail, site))


def early_exit(
    memory: Memory, block: str, found: Iterable[tuple[int, Earlier]], waivers: Waivers
) -> None:
    """Reports the accesses to a block's shared memory that may still run when the block exits."""
    for offset, (agent, epoch, _) in found:
        place = memory.place(offset)
        detail = f"{agent.name} uses {place}, and {block} exits without waiting for that"
        waivers.report("race", Hazard("race", detail, agent.sites[epoch - 1]))
