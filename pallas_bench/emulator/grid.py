"""Runs one launch: its clusters one after another, in a seeded order."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from pallas_bench.emulator import addresses, counters, dependent_launch, packing
from pallas_bench.emulator.cluster import Block, Cluster
from pallas_bench.emulator.global_memory import GlobalBuffer, Traffic
from pallas_bench.emulator.hazards import Hazard, Waivers
from pallas_bench.emulator.kernel import Kernel
from pallas_bench.emulator.launch import Launch
from pallas_bench.emulator.memory import POISON, Memory
from pallas_bench.emulator.uninitialised import Uninitialised
from pallas_bench.emulator.warp import READY, Warp
from pallas_kernels.hardware import Card

MIN_SAMPLE = 3  # The first cluster, the last, and another.
ACCESS_WORK, WARP_WORK = 16, 64  # The cost of emulating an access, and of starting a warp.
MAX_SAMPLE_WORK = 3.2e7  # About two minutes. A sample stops here, even within a cluster.
# When more clusters than this have been woken, new ones start first. Otherwise each arrival at a
# barrier of the whole grid would make every earlier cluster poll it again.
FEW_WOKEN = 4
MAX_LISTED = 4096  # The order of more clusters than this is drawn as they start.


class TooMuchWork(RuntimeError):
    """A launch has run more instructions than its limit allows."""


class Grid:
    """One launch: the buffers and counters that its clusters share."""

    launch: Launch
    card: Card

    def __init__(
        self,
        kernel: Kernel,
        inputs: Sequence[np.ndarray],
        card: Card,
        seed: int,
        waivers: Waivers,
        stream: dependent_launch.Stream,
        fill: int = POISON,
        max_instructions: float = math.inf,
        only: Sequence[int] = (),
    ) -> None:
        """`fill` is the byte that outputs, shared memory and tensor memory start with.

        The launch raises `TooMuchWork` once its warps have run more than `max_instructions` in all.
        If `only` lists some clusters, just those run, in that order.
        """
        self.uninitialised = Uninitialised(fill)
        self.kernel, self.card, self.seed, self.waivers = kernel, card, seed, waivers
        self.program, self.launch = kernel.program, kernel.launch
        self.stretches = kernel.stretches
        variables = self.program.module.variables
        self.local_bytes = sum(-(-v.size // 16) * 16 for v in variables if v.space == "local")
        self.serials = itertools.count()  # Numbers the agents of all its clusters.
        self.new_warp: Callable[[Block, int], Warp] = Warp
        # For a special register and a block's rank, its value in each warp of any cluster.
        self.special_values: dict[tuple[str, int], list[np.ndarray]] = {}
        self.prints = 0
        self.skipped_prints: float = 0  # The first ones, which an earlier run has shown.
        self.instructions = self.accesses = 0  # Executed so far, each by one warp.
        self.tally = counters.Tally()
        # For each step, how often it was executed alone, and how often a straight run began there.
        self.single_steps = [0] * len(self.program.steps)
        self.straight_run_starts = [0] * len(self.program.steps)
        self.changes = 0  # Counts the events that a spinning warp could be waiting for.
        self._max_instructions, self._work_limit = max_instructions, math.inf
        self.stop_after = max_instructions  # Past this many instructions, a warp ends its turn.
        self.abandoned = False  # Whether a sample ended before its clusters did.
        # If a kernel lets the next one start before its own wait, three kernels can overlap.
        self.signalled_before_waiting = False
        self.clusters, self.clusters_run = math.prod(self.launch.cluster_grid), 0
        self._unstarted: Iterator[int] = iter(())
        # If the clusters start as on a card: those that wait for a free SM, and may be cancelled.
        self.queued: Iterator[int] | None = None
        self._only = only
        self.started: list[int] = []  # The clusters' numbers, in order.
        self.traffic = Traffic()

        self.regions: dict[int, Memory] = {}
        for index, variable in enumerate(variables):
            given = self.launch.parameters[index] if variable.space == "param" else variable.initial
            data = np.frombuffer(given, np.uint8)
            self.regions[addresses.FIRST_VARIABLE + index] = Memory(
                variable.name, data, writable=False
            )
        for index, array in enumerate(inputs):
            name = f"input {index} ({packing.describe(array)})"
            self.regions[kernel.input_region(index)] = Memory(
                name, packing.pack(array), writable=False
            )
        self._outputs = [*map(self._add_output, range(len(kernel.outputs)))]
        self.buffers = {x for at, x in self.regions.items() if at >= addresses.FIRST_BUFFER}
        if self.program.starts_early:
            # XLA may give an output the memory of anything that an earlier kernel uses.
            unfinished = (i for i, array in enumerate(inputs) if stream.is_writing(array))
            for memory in (
                *(self.regions[kernel.input_region(i)] for i in unfinished),
                *self._outputs,
            ):
                memory.guard = functools.partial(dependent_launch.check, waivers)

    @property
    def work(self) -> int:
        """The effort of emulating so far, in plain instructions. It sizes samples."""
        warps = self.clusters_run * math.prod(self.launch.cluster) * self.launch.warps
        return self.instructions + ACCESS_WORK * self.accesses + WARP_WORK * warps

    @property
    def over_limit(self) -> bool:
        work = self.instructions + ACCESS_WORK * self.accesses
        return work > self._work_limit or self.instructions > self.stop_after

    @property
    def complete(self) -> bool:
        return self.clusters_run == self.clusters and not self.abandoned

    def run(self, budget: float = math.inf) -> None:
        """Runs every cluster, or a sample if they would take more `work` than `budget`."""
        self._work_limit = MAX_SAMPLE_WORK if budget < math.inf else math.inf
        self.stop_after = min(self._max_instructions, self._work_limit)
        with self._naming_the_kernel():
            self.launch.check(self.program.module, self.kernel.registers, self.card)
            with np.errstate(all="ignore"):
                self._run_clusters(budget)
            self._count_instructions()

    def check_written(self) -> None:
        """Reports an output that the launch leaves partly unwritten."""
        with self._naming_the_kernel():
            for index, spec in enumerate(self.kernel.outputs):
                if index in self.kernel.aliases:
                    continue
                buffer = self._outputs[index]
                per_item = 8 // min(8, jax.dtypes.itemsize_bits(spec.dtype))
                if self.complete:
                    detail = _unwritten_values(buffer, spec.shape, per_item)
                else:
                    detail = None if self.abandoned else self._shortfall(buffer, per_item)
                if detail:
                    hazard = Hazard("launch", detail, self.program.steps[-1].site)
                    self.waivers.report("unwritten", hazard)

    @contextlib.contextmanager
    def _naming_the_kernel(self) -> Iterator[None]:
        name = self.program.module.name
        try:
            yield
        except Hazard as hazard:
            hazard.site = hazard.site or self.program.steps[-1].site
            hazard.kernel = name
            raise
        finally:
            for waived in self.waivers.found.values():
                waived.kernel = waived.kernel or name

    def print(self, text: str) -> None:
        """Shows what a lane prints, unless an earlier run of this launch has."""
        self.prints += 1
        if self.prints > self.skipped_prints:
            print(text, end="")

    def cancel(self) -> int | None:
        """Cancels a cluster that has not started, and returns its number if there was one."""
        number = next(self.queued or self._unstarted, None)
        self.clusters_run += number is not None
        return number

    def results(self, unwritten: int = POISON) -> list[np.ndarray]:
        """Returns the outputs, with the byte `unwritten` wherever no cluster stored."""
        results = []
        for index, (buffer, spec) in enumerate(
            zip(self._outputs, self.kernel.outputs, strict=True)
        ):
            data = buffer.data
            if not self.complete or index not in self.kernel.aliases:
                # Clusters that wait for each other may have stored sums that are not final.
                written = buffer.written[:, None] & (not self.abandoned)
                data = np.where(written, data.reshape(len(written), -1), np.uint8(unwritten))
            results.append(packing.unpack(data.ravel(), spec))
        return results

    def _count_instructions(self) -> None:
        executions = np.array(self.single_steps)
        for start in np.flatnonzero(self.straight_run_starts).tolist():
            end = start + self.stretches[start].length
            executions[start:end] += self.straight_run_starts[start]
        for step, count in zip(self.program.steps, executions.tolist(), strict=True):
            self.tally.add(step.site, "instructions", count)

    def _add_output(self, index: int) -> GlobalBuffer:
        spec, region = self.kernel.outputs[index], self.kernel.output_region(index)
        aliased = index in self.kernel.aliases
        if aliased:
            data = self.regions[region].data.copy()
        else:
            data = self.uninitialised.memory(packing.size(spec))
        name = f"output {index} ({packing.describe(spec)})"
        uninitialised = None if aliased else self.uninitialised
        buffer = GlobalBuffer(
            name, data, spec.dtype.itemsize, self.waivers, uninitialised, self.traffic
        )
        self.regions[region] = buffer
        return buffer

    def _order(self, sampling: bool) -> Iterator[int]:
        """Returns the clusters' numbers in a seeded order. A sample starts with both ends.

        In launch order, a stray store could be hidden by the later store of the block that owns the
        address.
        """
        ends = dict.fromkeys([0, self.clusters - 1] if sampling else [])
        others = (x for x in _shuffled(self.clusters, self.seed) if x not in ends)
        return itertools.chain(ends, others)

    def _start_as_on_a_card(self, max_resident: int) -> None:
        """Starts a first wave of clusters that cannot be cancelled, and queues the rest in order.

        Tests of cluster launch control count on that, although the ISA does not promise it. Odd
        seeds keep the shuffled order, in which any cluster may be cancelled. So does a grid that
        fills under half of the card, so that a small test takes the path of a large problem.
        """
        if self.seed % 2 or 2 * self.clusters < max_resident:
            return
        first_wave = list(range(min(self.clusters, max_resident)))
        random.Random(self.seed).shuffle(first_wave)
        self.queued = iter(range(max_resident, self.clusters))
        self._unstarted = itertools.chain(first_wave, self.queued)

    def _run_clusters(self, budget: float) -> None:
        """Runs one cluster at a time, and starts another early only if the others spin for it.

        A spinning cluster runs again when the address that it polls is written. It may also wait
        for another address, so all of them get a turn before a deadlock is reported.
        """
        max_resident = self.launch.resident_clusters(self.kernel.registers, self.card)
        resident: dict[int, Cluster] = {}
        woken = self.traffic.woken
        self._unstarted = self._order(sampling=budget < math.inf)
        if self._only:
            self._unstarted = iter(self._only)
        elif self.program.cancels_clusters and budget == math.inf:
            self._start_as_on_a_card(max_resident)
        while resident or self._only or not self._is_enough(budget):
            may_start = len(resident) < max_resident and not 0 < len(woken) <= FEW_WOKEN
            number = next(self._unstarted, None) if may_start else None
            if number is not None:
                resident[number] = Cluster(self, number)
                self.started.append(number)
                self.clusters_run += 1
                turns = [number]
            elif woken:
                turns = sorted(number for number in woken if number in resident)
                woken.clear()
            elif not resident:
                return
            elif not (turns := [n for n, cluster in resident.items() if cluster.can_move()]):
                raise next(iter(resident.values())).deadlock()
            for number in turns:
                cluster = resident[number]
                cluster.run()
                self._check_limit(cluster)
                if not cluster.warps:
                    resident.pop(number).close()
                if self.over_limit or (len(resident) > 1 and self.work > budget):
                    self.abandoned = True
                    return
                if cluster.warps:
                    self._put_to_sleep(cluster)

    def _is_enough(self, budget: float) -> bool:
        """Returns whether the clusters so far make a sample of a launch that is over `budget`."""
        if self.clusters_run < MIN_SAMPLE or self.work <= budget / 16:
            return False
        return self.work / self.clusters_run * self.clusters > budget

    def _put_to_sleep(self, cluster: Cluster) -> None:
        """Arranges for a cluster that cannot go on to wake when what it spins on is written."""
        if not any(warp.spinning for warp in cluster.warps):
            raise cluster.deadlock()
        for warp, (memory, offsets) in cluster.polled.items():
            if warp.spinning and isinstance(memory, GlobalBuffer):
                memory.watch(offsets, cluster.number)

    def _check_limit(self, running: Cluster) -> None:
        if self.instructions <= self._max_instructions:
            return
        warp = max(running.warps, key=lambda warp: warp.wait is READY, default=None)
        raise TooMuchWork(
            f"{self.program.module.name} passed the limit of {self._max_instructions:,.0f} warp "
            f"instructions, having started {self.clusters_run:,} of its {self.clusters:,} "
            f"{self._unit}" + (f"; {warp.agent.name} was at {warp.site}" if warp else "")
        )

    @property
    def _unit(self) -> str:
        return "blocks" if math.prod(self.launch.cluster) == 1 else "clusters"

    def _shortfall(self, buffer: GlobalBuffer, per_item: int) -> str | None:
        """Describes an output that a sample shows the whole launch cannot fill, if it does.

        A full share is the most that one sampled cluster wrote. The output falls short if a full
        share from every other cluster would not fill it. That says little about clusters whose work
        varies with the data, so at least half of the writers must have written a full share.
        """
        shares = list(buffer.written_by_cluster().values())
        share = max(shares, default=0)
        if shares.count(share) < max(2, len(shares) / 2):
            return None
        size, others = buffer.written.size, self.clusters - self.clusters_run
        if (missing := size - sum(shares) - share * others) <= 0:
            return None
        return (
            f"at least {missing * per_item:,} values of {buffer.name} are never written: the "
            f"launch has {self.clusters:,} {self._unit}, and none of the {self.clusters_run:,} "
            f"that were sampled writes more than {share * per_item:,}"
        )


def _shuffled(count: int, seed: int) -> Iterator[int]:
    """Yields the numbers below `count` in a seeded order.

    A large count is never listed whole. It gets the Fisher-Yates shuffle one step at a time, on a
    list of which only the entries that have moved are kept.
    """
    generator = random.Random(seed)
    if count <= MAX_LISTED:
        generator.shuffle(order := list(range(count)))
        yield from order
        return
    moved: dict[int, int] = {}
    for last in reversed(range(count)):
        chosen = generator.randint(0, last)
        yield moved.get(chosen, chosen)
        moved[chosen] = moved.get(last, last)
        moved.pop(last, None)


def _unwritten_values(buffer: GlobalBuffer, shape: tuple[int, ...], per_item: int) -> str | None:
    if (written := buffer.written).all():
        return None
    first = tuple(map(int, np.unravel_index(written.argmin() * per_item, shape)))
    count = np.count_nonzero(~written) * per_item
    return f"{count:,} values of {buffer.name} are never written; the first is at {first}"
