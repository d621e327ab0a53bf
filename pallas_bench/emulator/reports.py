"""Words the report of two accesses that conflict. Nothing here runs until a conflict is found."""

from collections.abc import Iterable

from pallas_bench.emulator import known_patterns, source
from pallas_bench.emulator.hazards import Hazard, Kind, Waivers
from pallas_bench.emulator.known_patterns import Conflict, Use
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Access, Earlier, Read, read_by_warp

# How to wait for each kind of asynchronous operation, by how the name of its agent starts.
_LOAD_WAIT = "wait on the copy's barrier (`plgpu.barrier_wait`) before the buffer is used"
_WAITS = {
    "a TMA load": _LOAD_WAIT,
    "an asynchronous copy": _LOAD_WAIT,
    "a TMA store": "call `plgpu.wait_smem_to_gmem` before the store's buffer is used again",
    "a `cp.async`": "call `plgpu.wait_gmem_to_smem` before the buffer is used",
    "a wgmma": "call `plgpu.wgmma_wait` before the operand's buffer is freed or written",
    "a `tcgen05.mma`": "wait on the barrier that the MMA is committed to",
    "a `tcgen05.cp`": "wait on the barrier that the copy is committed to",
    "a `tcgen05.ld`": "call `plgpu.wait_load_tmem` before the columns are used again",
    "a `tcgen05.st`": "call `plgpu.commit_tmem` before the columns are used again",
}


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
    later = Use(access.agent.name, verb, access.agent.sites[access.epoch - 1], access.agent.cluster)
    races: dict[object, tuple[int, Use, Read | None]] = {}
    fences: dict[object, tuple[int, Use, Read | None]] = {}
    for offset, (agent, epoch, earlier_verb) in found:
        site = agent.sites[epoch - 1]
        alike = fences if access.clock.covers(agent, epoch) else races
        if (key := (site, earlier_verb)) not in alike:
            byte = memory.name, offset
            read = read_by_warp(access.agent, access.epoch, verb, byte)
            read = read or read_by_warp(agent, epoch, earlier_verb, byte)
            alike[key] = offset, Use(agent.name, earlier_verb, site, agent.cluster), read
    for offset, earlier, read in races.values():  # A race outranks a missing fence.
        _report("race", memory, offset, earlier, later, read, waivers)
    for offset, earlier, read in fences.values():
        _report("fence", memory, offset, earlier, later, read, waivers)


def early_exit(
    memory: Memory, block: str, found: Iterable[tuple[int, Earlier]], waivers: Waivers
) -> None:
    """Reports the accesses to a block's shared memory that may still run when the block exits."""
    for offset, (agent, epoch, _) in found:
        site = agent.sites[epoch - 1]
        if waivers.has_warned("race", site):
            continue
        where = place(memory, offset, site)
        detail = f"{agent.name} uses {where}, and {block} exits without waiting for that"
        if agent.name.startswith("a TMA store"):
            cure = "call `plgpu.wait_smem_to_gmem(0)` before the kernel ends"
        else:
            cure = "wait for it before the kernel ends, with a cluster barrier if it is remote"
        waivers.report("race", Hazard("race", detail, site, cure=cure))


def place(memory: Memory, offset: int, *sites: str) -> str:
    """Describes an offset by the buffer and the stage that the instructions at `sites` mean."""
    position = memory.position(offset)
    spoken = next(filter(None, map(source.ref_named_at, sites)), "")
    buffers = source.buffers_at(sites[0], memory.space, position)
    if not buffers:
        return memory.place(offset) + (f", here called `{spoken}`" if spoken else "")
    if any(source.buffers_at(site, memory.space, position) != buffers for site in sites[1:]):
        spoken = source.ref_named_at(sites[0])  # The other access was to an earlier scope's buffer.
    names = " or ".join(_slot(buffer, position, spoken) for buffer in buffers)
    return f"{names} in {memory.name}"


def mbarrier(memory: Memory, offset: int, site: str) -> str:
    """Describes the mbarrier at an offset of shared memory."""
    site = source.Site(site, source.source_of(site))  # An `init` comes before its barrier's scope.
    if source.buffers_at(site, memory.space, memory.position(offset)):
        return place(memory, offset, site)
    return f"the mbarrier at {memory.place(offset)}"


def _slot(buffer: source.Buffer, position: int, spoken: str) -> str:
    """Names a buffer and its stage. `spoken` is what a line that uses the buffer calls it."""
    index = (position - buffer.start) * buffer.slots // buffer.size
    name = buffer.name if buffer.name.isidentifier() else spoken or buffer.name  # As `refs[3]`.
    if buffer.role:
        text = f"stage {index} of " + (f"`{name}`" if name else buffer.role)
        facts = [buffer.role if name else "", buffer.type]
    elif name:
        text, facts = f"`{name}[{index}]`" if buffer.slots > 1 else f"`{name}`", [buffer.type]
    else:
        text = "a scratch buffer" if buffer.type else "an array of mbarriers"
        text, facts = f"index {index} of {text}" if buffer.slots > 1 else text, [buffer.type]
    return f"{text} ({', '.join(filter(None, facts))})" if any(facts) else text


def _report(
    kind: Kind,
    memory: Memory,
    offset: int,
    earlier: Use,
    later: Use,
    read: Read | None,
    waivers: Waivers,
) -> None:
    conflict = Conflict(kind, memory.space, memory.position(offset), earlier, later)
    pattern = known_patterns.match(conflict)
    known = f"{pattern.owner}'s own code {pattern.description}" if pattern else ""
    if waivers.has_warned(kind, later.site, earlier.site, known=known):
        return  # It can recur thousands of times in a launch.
    where = place(memory, offset, later.site, earlier.site)
    detail = (
        f"{later.agent} {later.verb} {where}, which {earlier.agent} {earlier.verb} "
        f"at {earlier.site}; {_lack(conflict)}"
    )
    hazard = Hazard(
        kind, detail, later.site, other_sites=[earlier.site], cure=_cure(conflict), known=known
    )
    hazard.read = read
    waivers.report(kind, hazard)


def _lack(conflict: Conflict) -> str:
    if conflict.kind == "race":
        return "no barrier or wait orders the two"
    fence = "`tcgen05.fence`" if conflict.space == "tensor" else "proxy fence"
    return f"no {fence} lies between the two"


def _cure(conflict: Conflict) -> str:
    """Returns the change that usually removes a conflict."""
    kind, space, _, earlier, later = conflict
    if kind == "fence":
        if space == "tensor":
            return (
                "put `tcgen05.fence::after_thread_sync` after the wait for the MMA or copy, as a "
                "`plgpu.Barrier` with `orders_tensor_core=True` does"
            )
        if space == "global":
            return "put `fence.proxy.async` after the ordinary access, or make both accesses by TMA"
        if earlier.verb == "reads":
            return "call `plgpu.commit_smem()` after the last read, before the buffer is freed"
        return "call `plgpu.commit_smem()` after the write, before the buffer is handed on"
    helper = source.origin_of(later.site).in_jax
    refill = helper and helper.function.startswith("emit_pipeline") and later.agent == "a TMA load"
    if refill and earlier.agent.startswith("a wgmma"):
        return (
            "end the step with `plgpu.wgmma_wait(0)`, or with `plgpu.wgmma_wait(1)` and "
            "`delay_release=1` in the input's `BlockSpec`"
        )
    if earlier.agent.startswith("a `tcgen05.mma`") and later.agent.startswith("a `tcgen05.cp`"):
        return "wait on the MMA's barrier first, or give each stage its own columns"
    for agent, wait in _WAITS.items():
        if earlier.agent.startswith(agent) and earlier.cluster == later.cluster:
            return wait
    if later.agent == "a TMA load" and space == "shared":
        return f"{_LOAD_WAIT}, and start a refill only once the buffer's readers have freed it"
    if space == "global":
        return "give each block and warpgroup its own part of the output, or add with atomics"
    return "have the first arrive on a `plgpu.Barrier` when it is done, and the second wait on it"
