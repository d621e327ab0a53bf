"""A cluster of blocks, whose warps take turns under a seeded schedule."""

import math
import random
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from pallas_bench.emulator import addresses, special_registers
from pallas_bench.emulator.hazards import Hazard, NotEmulated
from pallas_bench.emulator.launch import Dim3
from pallas_bench.emulator.memory import Memory
from pallas_bench.emulator.ordering import Agent, Clock
from pallas_bench.emulator.shared_memory import SharedMemory
from pallas_bench.emulator.warp import Parts, Warp

if TYPE_CHECKING:
    from pallas_bench.emulator.grid import Grid

AGENTS_PER_WARP = 8  # The warp itself, and each kind of its asynchronous operations.
MIN_MBARRIERS = 64  # One instruction in a loop may initialise many.


class Block:
    """One thread block: its warps and its shared memory."""

    cluster: "Cluster"
    rank: int  # In its cluster.
    name: str

    def __init__(self, cluster: "Cluster", rank: int, index: Dim3) -> None:
        grid = cluster.grid
        self.cluster, self.rank = cluster, rank
        flat = grid.launch.grid[1:] == (1, 1)
        self.name = f"block {index[0] if flat else index}"
        self.shared = SharedMemory(
            f"the shared memory of {self.name}",
            grid.launch.dynamic_smem,
            grid.program.narrowest_shared_access,
            cluster.agents,
            grid.waivers,
            grid.uninitialised,
        )
        self.parts = Parts(self)
        self.exit_checks: list[Callable[[], None]] = []
        self.warps = [grid.new_warp(self, warp) for warp in range(grid.launch.warps)]
        self.running = len(self.warps)
        special_registers.fill(self.warps)

    def warp_exited(self) -> None:
        """Counts a warp out. After the last one, checks that the block leaves nothing running."""
        self.running -= 1
        if not self.running:
            known = self.cluster.new_clock()
            for warp in self.warps:
                known.join(warp.clock)
            self.shared.free(known, self.name)
            for check in self.exit_checks:
                check()


class Cluster:
    """The blocks that run together, and the schedule on which their warps take turns.

    The first warp in `warps` that is ready runs until it has to wait. The seed shuffles that list,
    and it also picks one of six kinds of schedule:

    The seed modulo 3 says when copies land: only when every warp waits, at once, or at random. With
    an even seed the list keeps its order, so that the last warps starve. With an odd seed it keeps
    being reshuffled, and even a wait that is already over ends a warp's turn.
    """

    grid: "Grid"

    def __init__(self, grid: "Grid", number: int) -> None:
        launch = grid.launch
        self.grid, self.number = grid, number
        self.reshuffles = grid.seed % 2 == 1
        self.agents: list[Agent] = []
        self.in_flight: list[Callable[[], None]] = []  # Calling one lands its copy.
        self.polled: dict[Warp, tuple[Memory, np.ndarray]] = {}  # Each warp's last atomic read.
        self.parts = Parts(self)
        mbarriers = grid.program.mbarriers and max(grid.program.mbarriers, MIN_MBARRIERS)
        size = math.prod(launch.cluster)
        self._most_agents = 1 + size * (launch.warps * AGENTS_PER_WARP + mbarriers)
        self.earlier_kernels = self.new_agent("an earlier kernel")
        self.blocks = [Block(self, rank, launch.block_index(number, rank)) for rank in range(size)]
        self._random = random.Random(f"{grid.seed} {number}")
        self.warps = [warp for block in self.blocks for warp in block.warps]  # Not yet exited.
        self._random.shuffle(self.warps)

    def new_agent(self, name: str) -> Agent:
        if len(self.agents) == self._most_agents:
            raise NotEmulated(f"the emulator takes {MIN_MBARRIERS} mbarriers made in a loop")
        agent = Agent(name, self.number, len(self.agents), next(self.grid.serials))
        self.agents.append(agent)
        return agent

    def new_clock(self) -> Clock:
        return Clock(self.number, np.zeros((3, self._most_agents), np.int32))

    def block_at(self, address: int) -> tuple[Block, int]:
        """Returns the block that a shared address is in, and the offset in that block."""
        rank, offset = divmod(address, 1 << addresses.RANK_BITS)
        if not 0 <= rank < len(self.blocks):
            raise Hazard(
                "out of bounds", f"no block of the cluster has shared address {address:#x}"
            )
        return self.blocks[rank], offset

    def run(self) -> None:
        """Runs until the cluster ends, nothing can move, or the launch is over its work limit."""
        copy_probability = (0, 1, 0.1)[self.grid.seed % 3]
        reshuffle_probability = 0.5 if self.reshuffles else 0
        while not self.grid.over_limit:
            warp = self._first_ready()
            if self.in_flight and (not warp or self._random.random() < copy_probability):
                self.in_flight.pop(self._random.randrange(len(self.in_flight)))()
            elif not warp:
                if not any(warp.run_other_lanes() for warp in self.warps):
                    return
            else:
                warp.take_turn()
                if not warp.wait:
                    self.warps.remove(warp)
                    warp.block.warp_exited()
                elif self._random.random() < reshuffle_probability:
                    self.warps.remove(warp)
                    self.warps.insert(self._random.randint(0, len(self.warps)), warp)

    def can_move(self) -> bool:
        """Returns whether a cluster that had to stop has a warp that can go on now."""
        return self._first_ready() is not None

    def close(self) -> None:
        """Frees a finished cluster's memory now, by breaking its cycles of references.

        Python's collector would come late, since it counts objects and not the bytes of arrays.
        """
        for block in self.blocks:
            for warp in block.warps:
                del warp.parts
            del block.parts, block.warps, block.exit_checks
        del self.parts, self.blocks, self.polled

    def _first_ready(self) -> Warp | None:
        for warp in self.warps:
            if warp.wait and warp.wait.ready():
                return warp
        return None

    def deadlock(self) -> Hazard:
        """Returns the report that lists what each warp is waiting for."""
        waiting: dict[tuple[str, str, str], list[int]] = {}
        for block in self.blocks:
            for warp in block.warps:
                if warp.wait:
                    key = block.name, warp.site, warp.wait.reason()
                    waiting.setdefault(key, []).append(warp.index)
        lines = [
            f"in {block}, warps {warps} wait at {site} for {reason}"
            for (block, site, reason), warps in waiting.items()
        ]
        first, *others = (site for _, site, _ in waiting)
        detail = "no warp can go on: " + "; ".join(lines)
        return Hazard("deadlock", detail, first, other_sites=others)
