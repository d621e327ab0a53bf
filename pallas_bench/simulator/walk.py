"""Runs the few instructions that decide a kernel's branches and addresses, for many blocks at once.

Each register is one array with a lane for every thread of the chosen blocks, so a thousand blocks
cost little more than one. The arithmetic is the emulator's. No large array is read or made.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from pallas_bench.emulator import addresses, isa, packing, ptx, special_registers
from pallas_bench.emulator.isa.common import lanes as lane_rules
from pallas_bench.emulator.isa.decoder import TYPES, Decoder, RegisterFile, bits_type, elements
from pallas_bench.emulator.launch import WARP, Launch, unravel
from pallas_bench.emulator.program import Compute
from pallas_bench.simulator.flow import Flow
from pallas_bench.simulator.result import Buffer, NotSimulated

type Mask = np.ndarray  # One bool for each lane.
type Reader = Callable[[Registers], np.ndarray]
type Action = Callable[[Registers], None]
type Watch = Mapping[int, Sequence[Action]]

_ACROSS_LANES = ("shfl", "vote", "redux", "match", "activemask")


@dataclasses.dataclass
class Kernel:
    """What all the walks of one launch share.

    Attributes:
      launched: How many clusters start. With cluster launch control, they take over the others.
    """

    flow: Flow
    launch: Launch
    buffers: Sequence[Buffer]
    launched: int

    def __post_init__(self) -> None:
        self.file = RegisterFile(self.flow.module)
        self.rules = isa.rules_for(self.flow.module.target)
        self.cluster_size = math.prod(self.launch.cluster)
        self.cluster_warps = self.cluster_size * self.launch.warps
        sizes = (buffer.bytes for buffer in self.buffers)
        self.region_bytes = dict(enumerate(sizes, addresses.FIRST_BUFFER))
        self.contents = functools.cache(self._contents)
        self.step = functools.cache(
            lambda index: isa.decode_one(self.flow.instructions[index], self.rules, self.file)
        )

    def _contents(self, region: int) -> np.ndarray | None:
        """Returns the bytes of a parameter, a constant or a buffer, if they are known."""
        variables, number = self.flow.module.variables, region - addresses.FIRST_VARIABLE
        if 0 <= number < len(variables):
            is_parameter = variables[number].space == "param"
            data = self.launch.parameters[number] if is_parameter else variables[number].initial
            return np.frombuffer(data, np.uint8)
        if not 0 <= (number := region - addresses.FIRST_BUFFER) < len(self.buffers):
            return None
        values = self.buffers[number].values()
        return None if values is None else packing.pack(values)

    def needs_whole_warps(self, indices: Collection[int]) -> bool:
        """Whether the first lane of a warp cannot run these instructions alone."""
        return self.flow.loops_depend_on_lane or any(
            x.opcode.startswith(_ACROSS_LANES) and not _broadcasts_first_lane(x)
            for x in map(self.flow.instructions.__getitem__, indices)
        )


def _broadcasts_first_lane(instruction: ptx.Instruction) -> bool:
    return ".idx" in instruction.opcode and instruction.operands[2] in ("0", "0x0")


class Registers(dict[int, np.ndarray]):
    """The registers of threads that are at the same place. Other threads' lanes hold garbage.

    A write replaces an array and never changes it, so a copy of the dict is a snapshot.
    """

    def __init__(self, initial: Callable[[int], np.ndarray], active: Mask) -> None:
        super().__init__()
        self.initial, self.active = initial, active

    def __missing__(self, slot: int) -> np.ndarray:
        self[slot] = value = self.initial(slot)
        return value

    def of(self, active: Mask) -> "Registers":
        part = Registers(self.initial, active)
        part.update(self)
        return part

    def join(self, other: "Registers") -> None:
        for slot, value in other.items():
            if (own := self.setdefault(slot, value)) is not value:
                self[slot] = np.where(other.active, value, own)
        self.active = self.active | other.active


class Walk:
    """One pass through a kernel's control flow, for some of its clusters.

    Lanes are ordered by cluster, block, warp and thread.

    Args:
      needed: The instructions that must be computed exactly.
      wanted: Further instructions to compute. In those, a value that is not known reads as zero.
      whole_warps: If false, only the first thread of each warp has a lane.
    """

    def __init__(
        self,
        kernel: Kernel,
        clusters: Sequence[int] | np.ndarray,
        needed: Collection[int],
        wanted: Collection[int] = (),
        whole_warps: bool = True,
    ) -> None:
        self.kernel, self.flow, self._needed = kernel, kernel.flow, needed
        self._computed = {*needed, *wanted}
        self.width = WARP if whole_warps else 1
        self.warps = len(clusters) * kernel.cluster_warps
        self.lanes = self.warps * self.width
        self.guessed = False  # Whether an unknown value was read as zero.
        warp, self._lane = np.divmod(np.arange(self.lanes), self.width)
        block, self._warp = np.divmod(warp, kernel.launch.warps)
        cluster, self._rank = np.divmod(block, kernel.cluster_size)
        self._cluster = np.asarray(clusters)[cluster]
        self._counted: tuple[Mask | None, int] = None, 0
        self._initial = functools.cache(self._initial_value)

    def run(self, enter: Callable[[int, Registers], None], watch: Watch) -> None:
        """Runs every thread to its end.

        Args:
          enter: Is called at the start of each basic block. It may clear lanes of `active`.
          watch: For some instructions, what to call just before them.
        """
        blocks = self.flow.blocks
        compiled = functools.cache(lambda number: self._compile(number, watch))
        threads = self._warp * WARP + self._lane < math.prod(self.kernel.launch.block)
        waiting = {0: Registers(self._initial, threads)}
        with np.errstate(all="ignore"):
            while (number := min(waiting, default=len(blocks))) < len(blocks):
                registers = waiting.pop(number)
                before = registers.active
                enter(number, registers)
                if registers.active is not before and not registers.active.any():
                    continue
                actions, choose = compiled(number)
                for action in actions:
                    action(registers)
                for successor, group in choose(registers):
                    if successor in waiting:
                        waiting[successor].join(group)
                    elif successor < len(blocks):
                        waiting[successor] = group

    def reader(self, index: int, operand: str) -> Reader:
        """Returns a reader of an integer operand, or of an address such as `[%r1+8]`."""
        base, _, offset = operand.strip("[] ").partition("+")
        decoder = self._decoder(index)
        slot, stored = decoder.source(base.strip(), "b64")
        if not offset:
            return lambda registers: registers[slot]
        step = np.array(decoder.integer(offset.strip())).astype(TYPES[stored])
        return lambda registers: registers[slot] + step

    def enabled(self, index: int) -> Reader:
        """Returns a reader of the lanes that execute an instruction."""
        if not (guard := self.flow.instructions[index].guard):
            return lambda registers: registers.active
        read = self._decoder(index).reader(guard, "pred")
        return lambda registers: read(registers) & registers.active

    def warps_in(self, lanes: Mask) -> int:
        """Counts the warps that have any of these lanes. A walk asks about the same lanes often."""
        if lanes is not self._counted[0]:
            self._counted = lanes, int(lanes.reshape(-1, self.width).any(axis=1).sum())
        return self._counted[1]

    def _decoder(self, index: int) -> Decoder:
        return Decoder(self.flow.instructions[index], [], self.kernel.file)

    def _initial_value(self, slot: int) -> np.ndarray:
        file = self.kernel.file
        if name := next((name for name, at in file.special.items() if at == slot), None):
            return np.broadcast_to(self._special(name), self.lanes).astype(np.uint32)
        return np.repeat(file.initial[slot][:1], self.lanes)

    def _special(self, register: str) -> np.ndarray | int:
        place = special_registers.Place(
            self.kernel.launch, self._cluster, self._rank, self._warp, self._lane
        )
        return special_registers.value(register, place)

    def _compile(
        self, number: int, watch: Watch
    ) -> tuple[list[Action], Callable[[Registers], list[tuple[int, Registers]]]]:
        block = self.flow.blocks[number]
        actions: list[Action] = []
        for index in block.instructions:
            actions += watch.get(index, ())
            if index in self._computed:
                actions.append(self._action(index))
        return actions, self._branch(block.instructions[-1], block.successors)

    def _branch(
        self, index: int, successors: list[int]
    ) -> Callable[[Registers], list[tuple[int, Registers]]]:
        if len(successors) == 1:
            return lambda registers: [(successors[0], registers)]
        instruction, enabled = self.flow.instructions[index], self.enabled(index)

        def two_ways(registers: Registers) -> list[tuple[int, Registers]]:
            taken = enabled(registers)
            if not (count := np.count_nonzero(taken)):
                return [(successors[1], registers)]
            if count == np.count_nonzero(registers.active):
                return [(successors[0], registers)]
            sides = taken, registers.active & ~taken
            return [*zip(successors, map(registers.of, sides), strict=True)]

        if not instruction.opcode.startswith("brx"):
            return two_ways
        read = self.reader(index, instruction.operands[0])

        def by_table(registers: Registers) -> list[tuple[int, Registers]]:
            choice = np.where(enabled(registers), read(registers), len(successors) - 1)
            chosen = np.unique(choice[registers.active]).tolist()
            return [(successors[x], registers.of(registers.active & (choice == x))) for x in chosen]

        return by_table

    def _action(self, index: int) -> Action:
        instruction, decoder = self.flow.instructions[index], self._decoder(index)
        opcode = instruction.opcode
        if self.flow.is_unknown(index):
            run = self._zeros(decoder)
        elif opcode.startswith(("mbarrier", "elect")):
            run = self._given(decoder)
        elif opcode.startswith("ld."):
            run = self._load(index, decoder)
        elif opcode.startswith(("shfl", "vote", "redux")):
            run = self._across_lanes(decoder)
        elif opcode.startswith("clusterlaunchcontrol"):
            run = self._next_cluster(decoder)
        elif isinstance(action := self.kernel.step(index).action, Compute):
            run = action.run
        else:
            raise NotSimulated(f"it has no model of `{opcode}` ({instruction.site})")
        if not instruction.guard or self.flow.is_unknown(index):
            return run
        guard = decoder.reader(instruction.guard, "pred")
        written = [decoder.target(name, "b32")[0] for name in _results(instruction)]

        def guarded(registers: Registers) -> None:
            enabled, before = guard(registers), [registers[slot] for slot in written]
            run(registers)
            for slot, old in zip(written, before, strict=True):
                registers[slot] = np.where(enabled, registers[slot], old)

        return guarded

    def _zeros(self, op: Decoder) -> Action:
        targets = [op.target(name, "b32") for name in _results(op.instruction)]
        zeros = {slot: np.zeros(self.lanes, TYPES[kind]) for slot, kind in targets}

        def run(registers: Registers) -> None:
            self.guessed = True
            registers.update(zeros)

        return run

    def _given(self, op: Decoder) -> Action:
        """A wait succeeds, and `elect` chooses a warp's first lane."""
        *leader, flag = _results(op.instruction)
        values: dict[int, np.ndarray] = {
            op.target(name, "b32")[0]: np.zeros(self.lanes, np.uint32) for name in leader
        }
        values[op.target(flag, "pred")[0]] = (self._lane == 0) | (not leader)
        return lambda registers: registers.update(values)

    def _load(self, index: int, op: Decoder) -> Action:
        kind = bits_type(declared := op.instruction.opcode.rpartition(".")[2])
        writers = [op.writer(name, declared) for name in elements(op.operands[0])]
        read, enabled = self.reader(index, op.operands[1]), self.enabled(index)
        offsets = np.arange(TYPES[kind].itemsize * len(writers))

        def run(registers: Registers) -> None:
            lanes = np.flatnonzero(enabled(registers))
            address = read(registers)[lanes].astype(np.int64)
            values = np.zeros((self.lanes, len(offsets)), np.uint8)
            regions = address >> addresses.REGION_BITS
            for region in np.unique(regions).tolist():
                if (data := self.kernel.contents(region)) is not None:
                    starts = address[regions == region, None] - addresses.start_of(region)
                    values[lanes[regions == region]] = data.take(starts + offsets, mode="clip")
                elif index in self._needed:
                    raise NotSimulated(
                        "its branches depend on values that are not known before it runs "
                        f"({op.instruction.site})"
                    )
                else:
                    self.guessed = True
            for write, column in zip(writers, values.view(TYPES[kind]).T.copy(), strict=True):
                write(registers, column)

        return run

    def _across_lanes(self, op: Decoder) -> Action:
        mnemonic, _, mode, kind = op.instruction.opcode.split(".")[:4]
        target, *flag = _results(op.instruction)
        write = op.writer(target, kind)
        read = op.reader(op.operands[1], "pred" if mnemonic == "vote" else kind)
        if mnemonic == "shfl":
            write_flag = op.writer(flag[0] if flag else "_", "pred")
            lane, clamp = (op.reader(operand, "b32") for operand in op.operands[2:4])

            def shuffle(registers: Registers) -> None:
                offsets, clamps = (x(registers).view(np.int32) for x in (lane, clamp))
                source, valid = lane_rules.shuffle_sources(mode, offsets, clamps, self._lane)
                first = np.arange(self.lanes) - self._lane
                write(registers, read(registers)[first + source % self.width])
                write_flag(registers, valid)

            return shuffle

        def reduce(registers: Registers) -> None:
            values = read(registers).reshape(-1, self.width)
            if mnemonic == "redux":
                result = lane_rules.REDUCTIONS[mode].reduce(values, axis=1)
            elif mode == "ballot":
                result = values @ (1 << np.arange(self.width))
            else:
                every, some = values.all(axis=1), values.any(axis=1)
                result = {"all": every, "any": some, "uni": every == some}[mode]
            write(registers, np.repeat(result.astype(TYPES[kind]), self.width))

        return reduce

    def _next_cluster(self, op: Decoder) -> Action:
        """Cluster launch control deals the unstarted clusters to the running ones in turn."""
        launch, launched = self.kernel.launch, self.kernel.launched
        requests = self.kernel.file.slot("requests", "b32", 0)
        asks = "is_canceled" in op.instruction.opcode
        writers = [op.writer(x, "pred" if asks else "b32") for x in _results(op.instruction)]

        def run(registers: Registers) -> None:
            registers[requests] = registers[requests] + np.uint32(asks)
            number = self._cluster + launched * registers[requests].astype(np.int64)
            if asks:
                writers[0](registers, number < math.prod(launch.cluster_grid))
                return
            place = unravel(number, launch.cluster_grid)
            for write, axis, size in zip(writers, place, launch.cluster, strict=False):
                write(registers, (axis * size).astype(np.uint32))

        return run


def _results(instruction: ptx.Instruction) -> list[str]:
    return [name.strip() for x in elements(instruction.operands[0]) for name in x.split("|")]
