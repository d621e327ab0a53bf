"""A kernel's basic blocks, and the instructions that a value depends on."""

import bisect
import collections
import dataclasses
import functools
import heapq
import re
from collections.abc import Collection, Iterable

from pallas_bench.emulator import paths, ptx
from pallas_bench.simulator.result import NotSimulated

type Register = tuple[ptx.Scope, str]

_NAME = re.compile(r"[%A-Za-z_][\w$]*")
_LANE = re.compile(r"%(tid|lane)")
_ENDS = ("ret", "exit", "trap")
_NO_RESULT = re.compile(r"bra|brx|nanosleep|call|tcgen05\.dealloc|bar(rier)?\.(?!.*red)")
# Another block writes what these read, so a loop that tests their result is waiting for it.
_POLLS = re.compile(r"atom\.|ld\..*(acquire|relaxed|volatile)")
# The simulator keeps neither shared memory nor the results of the tensor cores.
_UNKNOWN = re.compile(
    rf"{_POLLS.pattern}|ld\..*(shared|local)|ldmatrix|movmatrix|w?g?mma\.|tcgen05|bar|mbarrier\.arr"
)
_WAITS = ("mbarrier.try_wait", "mbarrier.test_wait")
# A walk gives these their results without reading their operands.
_GIVEN = (*_WAITS, "clusterlaunchcontrol.query_cancel")
# Code with any of these is too costly to guess whether it runs.
_COSTLY = re.compile(r"w?g?mma\.|tcgen05\.(mma|commit)|cp\.|mbarrier|bar(rier)?\.(?!warp)")
_GLOBAL_ACCESS = re.compile(r"(ld|st|atom|red)\.(?!.*(shared|local|param|const))")
SHORT_BRANCH = 64  # The same goes for more instructions than this, if they access global memory.


@dataclasses.dataclass
class Block:
    """Instructions that always run together, by their indices in the module.

    If there are several successors, the last instruction chooses: a `bra` has its target first, and
    a `brx` has its table. A successor past the last block means that the thread ends.
    """

    instructions: list[int]
    successors: list[int]


class Flow:
    """The control flow of a kernel, with every branch that the simulator cannot compute settled.

    A wait succeeds at once, since the replay supplies its time. A loop that polls global memory
    ends on its first trip. A short branch on the data, as inside `log`, takes its longer side.

    Attributes:
      blocks: Ordered so that a loop's body comes before what follows the loop, and both sides of a
        branch before their join. Threads that run the earliest block first therefore reconverge.
    """

    def __init__(self, module: ptx.Module) -> None:
        self.module, self.instructions = module, module.instructions
        self._lines = [instruction.line for instruction in self.instructions]
        self._writers: dict[Register, list[int]] = collections.defaultdict(list)
        for index, instruction in enumerate(self.instructions):
            for register in self.registers(index, _result(instruction)):
                self._writers[register].append(index)
        self._next = [self._targets(index) for index in range(len(self.instructions))]
        self._settle_waits_and_traps()
        self.blocks = self._make_blocks()
        if self._settle_branches_on_data():
            self.blocks = self._make_blocks()

    def registers(self, index: int, operands: Iterable[str | None]) -> set[Register]:
        """Returns the registers that some of an instruction's operands name."""
        scopes = list(self.instructions[index].scope.outwards())
        found = set()
        for name in _NAME.findall(" ".join(filter(None, operands))):
            if scope := next((scope for scope in scopes if scope.type_of(name)), None):
                found.add((scope, name))
        return found

    def has(self, opcode: str) -> bool:
        """Whether any instruction's opcode starts with this."""
        return any(instruction.opcode.startswith(opcode) for instruction in self.instructions)

    def at_line(self, line: int) -> int:
        """Returns the first instruction that is on this line of the PTX, or after it."""
        return min(bisect.bisect_left(self._lines, line), len(self._lines) - 1)

    def slice(self, registers: Iterable[Register], stop_at: tuple[str, ...] = ()) -> set[int]:
        """Returns the instructions whose results these registers may depend on."""
        seen = set(registers)
        pending, found = list(seen), set()
        while pending:
            for index in self._writers[pending.pop()]:
                if index not in found and not self.instructions[index].opcode.startswith(stop_at):
                    found.add(index)
                    pending += (new := self._inputs(index) - seen)
                    seen |= new
        return found

    def is_unknown(self, index: int) -> bool:
        """Whether the simulator cannot compute this instruction's result."""
        return bool(_UNKNOWN.match(self.instructions[index].opcode))

    def require_known(self, indices: Iterable[int], what: str) -> None:
        if unknown := [self.instructions[i] for i in sorted(indices) if self.is_unknown(i)]:
            opcode, site = unknown[0].opcode, unknown[0].site
            raise NotSimulated(f"{what} depend on the result of `{opcode}` ({site})")

    @functools.cached_property
    def control(self) -> set[int]:
        """The instructions that decide the branches."""
        found = self.slice(set().union(*map(self._condition, self._branching())))
        self.require_known(found, "its branches")
        return found

    @functools.cached_property
    def loops_depend_on_lane(self) -> bool:
        """Whether the lanes of a warp may go round a loop different numbers of times."""
        back_edges = [(x, to) for x, b in enumerate(self.blocks) for to in b.successors if to <= x]
        ends = (self.blocks[number] for edge in back_edges for number in edge)
        conditions = set().union(*(self._condition(x) for x in ends if len(x.successors) > 1))
        # Mosaic gives a warp's number to all its lanes with a shuffle.
        sources = self.slice(conditions, stop_at=("shfl.sync.idx",))
        return any(_LANE.search("".join(self.instructions[i].operands)) for i in sources)

    @functools.cached_property
    def block_of(self) -> dict[int, int]:
        """The block of each instruction that can run."""
        return {i: number for number, block in enumerate(self.blocks) for i in block.instructions}

    def _inputs(self, index: int) -> set[Register]:
        instruction = self.instructions[index]
        if self.is_unknown(index) or instruction.opcode.startswith(_GIVEN):
            return set()
        return self.registers(index, [instruction.guard, *instruction.operands[1:]])

    def _branching(self) -> list[Block]:
        return [block for block in self.blocks if len(block.successors) > 1]

    def _condition(self, block: Block) -> set[Register]:
        branch = self.instructions[last := block.instructions[-1]]
        return self.registers(last, [branch.guard, *branch.operands[:1]])

    def _targets(self, index: int) -> list[int]:
        instruction, end = self.instructions[index], len(self.instructions)
        mnemonic = instruction.opcode.partition(".")[0]
        if mnemonic not in ("bra", "brx", *_ENDS):
            return [index + 1]
        targets = [] if mnemonic in _ENDS else list(paths.targets(instruction))
        return (targets or [end]) + [index + 1] * bool(instruction.guard)

    def _settle_waits_and_traps(self) -> None:
        for index, instruction in enumerate(self.instructions):
            if not instruction.guard or len(targets := self._next[index]) != 2:
                continue
            (guard,) = self.registers(index, [instruction.guard])
            if all(self.instructions[i].opcode.startswith(_WAITS) for i in self._writers[guard]):
                self._next[index] = [targets[instruction.guard.startswith("!")]]
            elif instruction.opcode == "trap":
                self._next[index] = targets[1:]
            elif len(safe := [x for x in targets if not self._leads_to_trap(x)]) == 1:
                self._next[index] = safe

    def _leads_to_trap(self, index: int) -> bool:
        while index < len(self.instructions) and self._next[index] == [index + 1]:
            if "__assertfail" in "".join(self.instructions[index].operands):
                return True
            index += 1
        last = self.instructions[index : index + 1]
        return any(x.opcode == "trap" and not x.guard for x in last)

    def _settle_branches_on_data(self) -> bool:
        """Settles polling loops and short branches on the data. Returns whether there were any."""
        needed: set[int] = set()  # The loads that the other branches depend on.
        short: list[tuple[int, set[int], int]] = []
        settled = {}
        for number, block in enumerate(self.blocks):
            if len(block.successors) < 2:
                continue
            sources = {i for i in self.slice(self._condition(block)) if self.reads_data(i)}
            if not sources:
                continue
            last, side = block.instructions[-1], self._longer_side(number)
            if side is not None:
                short.append((last, sources, side))
            elif self._polls(number, sources):
                settled[last] = block.successors.index(max(block.successors))
            else:
                needed |= sources
        settled |= {last: side for last, sources, side in short if not sources <= needed}
        for last, side in settled.items():
            self._next[last] = [self._next[last][side]]
        return bool(settled)

    def reads_data(self, index: int) -> bool:
        opcode = self.instructions[index].opcode
        return self.is_unknown(index) or (opcode.startswith("ld.") and ".param" not in opcode)

    def _polls(self, number: int, sources: Collection[int]) -> bool:
        """Whether a block's branch ends or skips a loop that only waits for another block's write.

        The compiler may move the loop's first test in front of it.
        """
        first, done = min(self.blocks[number].successors), max(self.blocks[number].successors)
        body = (index for block in self.blocks[first:done] for index in block.instructions)
        opcodes = (self.instructions[index].opcode for index in body)
        if any(_COSTLY.match(opcode) or opcode.startswith("st.") for opcode in opcodes):
            return False
        return any(_POLLS.match(self.instructions[index].opcode) for index in sources)

    def _longer_side(self, number: int) -> int | None:
        """Returns the longer side of a branch, or None if either side loops or is costly."""
        successors = self.blocks[number].successors
        frontier, between = sorted(set(successors)), []
        while len(frontier) > 1:
            between.append(current := heapq.heappop(frontier))
            block = self.blocks[current]
            if current <= number or min(block.successors) <= current:
                return None
            if any(_COSTLY.match(self.instructions[i].opcode) for i in block.instructions):
                return None
            frontier = sorted({*frontier, *block.successors})
        opcodes = [
            self.instructions[i].opcode for x in between for i in self.blocks[x].instructions
        ]
        if len(opcodes) > SHORT_BRANCH and any(map(_GLOBAL_ACCESS.match, opcodes)):
            return None
        length = dict.fromkeys(frontier, 0)
        for current in reversed(between):
            block = self.blocks[current]
            length[current] = len(block.instructions) + max(length[x] for x in block.successors)
        return max(range(len(successors)), key=lambda side: length[successors[side]])

    def _make_blocks(self) -> list[Block]:
        end = len(self.instructions)
        reached, pending, entries = {0, end}, [0], collections.Counter([0])
        while pending:
            entries.update(targets := self._next[pending.pop()])
            pending += set(targets) - reached
            reached.update(targets)
        chains: dict[int, list[int]] = {}
        pending = [0]
        while pending:
            if (start := pending.pop()) == end or start in chains:
                continue
            chains[start] = chain = [start]
            while len(targets := self._next[chain[-1]]) == 1:
                if targets[0] == end or entries[targets[0]] > 1:
                    break
                chain.append(targets[0])
            pending += targets
        graph = {start: self._next[chain[-1]] for start, chain in chains.items()}
        graph[end] = []
        order = [start for start in _reconvergent_order(graph) if start != end]
        numbers = {start: number for number, start in enumerate([*order, end])}
        return [Block(chains[start], [numbers[x] for x in graph[start]]) for start in order]


def _result(instruction: ptx.Instruction) -> list[str]:
    first = instruction.operands[:1]
    return [] if _NO_RESULT.match(instruction.opcode) or "[" in "".join(first) else first


def _reconvergent_order(graph: dict[int, list[int]]) -> list[int]:
    """Returns a reverse postorder in which each loop's body comes before its exits."""
    order = _reverse_postorder(graph)
    place = {node: number for number, node in enumerate(order)}
    predecessors = collections.defaultdict(list)
    for node in order:
        for successor in graph[node]:
            predecessors[successor].append(node)
    depth: collections.Counter[int] = collections.Counter()
    for header in order:
        body, pending = set(), [x for x in predecessors[header] if place[x] >= place[header]]
        while pending:
            if (node := pending.pop()) not in body and place[node] >= place[header]:
                body.add(node)
                pending += predecessors[node] if node != header else []
        depth.update(body)
    return _reverse_postorder({x: sorted(graph[x], key=depth.__getitem__) for x in graph})


def _reverse_postorder(graph: dict[int, list[int]]) -> list[int]:
    finished, seen, path = [], {0}, [(0, iter(graph[0]))]
    while path:
        node, successors = path[-1]
        if (successor := next((x for x in successors if x not in seen), None)) is None:
            finished.append(node)
            path.pop()
        else:
            seen.add(successor)
            path.append((successor, iter(graph[successor])))
    return finished[::-1]
