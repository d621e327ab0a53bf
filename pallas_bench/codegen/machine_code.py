"""Reads what ptxas and nvdisasm say about one kernel."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pallas_bench.codegen import wgmma_registers
from pallas_bench.codegen.wgmma_registers import Instruction
from pallas_kernels.hardware import SM90, WARP, Arch, Card

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_LABEL = re.compile(r"\.L_x_\d+")
# The tensor cores' instructions: a warp's, a warpgroup's (wgmma) and a block's (tcgen05).
_WARP_MMA = ("HMMA", "IMMA", "QMMA")
_WARPGROUP_MMA = ("HGMMA", "IGMMA", "QGMMA")
_TCGEN05_DEPTHS = {"f16": 16, "tf32": 8, "f8f6f4": 32, "i8": 32}
_MMA = (*_WARP_MMA, *_WARPGROUP_MMA, "UTCHMMA", "UTCIMMA", "UTCQMMA")
_LAUNCH = re.compile(r"call [^@]*@mosaic_gpu_(?:build_kernel_spec|launch_kernel)\((.*)\)")


class DumpError(RuntimeError):
    """The compiler's output is missing or unreadable, so nothing is known about the code."""


class Geometry(NamedTuple):
    grid: tuple[int, ...]  # In blocks.
    block: tuple[int, ...]
    smem_bytes: int


class _Sass(NamedTuple):
    instructions: list[Instruction]
    loops: list[slice]  # Each is a range of `instructions`.
    labels: dict[str, int]


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """One kernel's PTX, ptxas log and SASS, and the figures that can be read from them."""

    name: str
    ptx: str
    ptxas: str
    sass: str
    host: str  # The LLVM IR of the function that launches it. Triton's kernels have none.
    arch: Arch  # What it was meant for.
    geometry: Geometry | None = None  # Unless it is decided at run time.

    @property
    def assembled_for(self) -> str:
        return f"sm_{self._reported(r"for 'sm_(\d+)")}"

    @property
    def cluster(self) -> tuple[int, ...]:
        """The blocks of a cluster along each axis. Mosaic passes zeros for no cluster."""
        return tuple(max(1, size) for size in _launch_sizes(self.host)[3:6]) or (1, 1, 1)

    @property
    def registers(self) -> int:
        """The registers of each thread at launch, before `setmaxnreg` moves them."""
        return self._reported(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._reported(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        """The local memory of each thread, which holds its spilled registers."""
        return self._reported(r"(\d+) bytes stack frame")

    @property
    def serialized(self) -> bool:
        return "are serialized" in self.ptxas

    @property
    def has_sass(self) -> bool:
        """Whether the SASS was dumped. That needs nvdisasm, for which CUDA 12 has no wheel."""
        return bool(self.sass.strip())

    @property
    def instructions(self) -> list[Instruction]:
        return self._parsed.instructions

    @functools.cached_property
    def overwritten_registers(self) -> int:
        """How many instructions write a register that a running `wgmma` reads."""
        return len(wgmma_registers.overwrites(self.instructions, self.labels))

    @property
    def labels(self) -> dict[str, int]:
        """Each label's place among the instructions."""
        return self._parsed.labels

    def count(self, prefix: str | tuple[str, ...]) -> int:
        return _count(self.instructions, prefix)

    def main_loop(self, prefix: str | None = None) -> list[Instruction]:
        """Returns the shortest loop that holds this opcode and stores no output.

        With no opcode, it returns the innermost loop that has the most MMAs.
        """
        wanted = prefix or _MMA
        stores = ("STG", "UTMASTG") if self.count(_WARP_MMA) else self.arch.store_opcode
        spans = [s for s in self._parsed.loops if _count(self.instructions[s], wanted)]
        if not prefix:
            spans = [outer for outer in spans if not any(_inside(s, outer) for s in spans)]
        loops = [loop for span in spans if not _count(loop := self.instructions[span], stores)]
        return min(loops, key=lambda x: (0 if prefix else -_count(x, _MMA), len(x)), default=[])

    @property
    def instructions_per_mflop(self) -> float | None:
        """What a compute warp issues in its main loop, per MFLOP of four such warps.

        With tcgen05, one warp issues the MMAs of a whole block, or of two.
        """
        loop = self.main_loop()
        flops = sum(self._flops(i.opcode) for i in loop if i.opcode.startswith(_MMA))
        return len(loop) / (flops / 1e6) if flops else None

    @property
    def loader_instructions(self) -> float | None:
        """What a loader warp issues in its loop, per TMA load."""
        load = self.arch.load_opcode
        loop = self.main_loop(load)
        return len(loop) / _count(loop, load) if loop and not _count(loop, _MMA) else None

    @property
    def load_bits(self) -> int | None:
        """The widest load from global memory that a thread makes."""
        kinds = "LDG.E", "LD.E", "LDGSTS"
        loads = (i.opcode for i in self.instructions if i.opcode.startswith(kinds))
        widths = (re.search(r"\.[US]?(8|16|64|128)\b", opcode) for opcode in loads)
        return max((int(width[1]) if width else 32 for width in widths), default=None)

    def _flops(self, opcode: str) -> int:
        if shape := re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", opcode):
            return 2 * math.prod(map(int, shape.groups()))
        if shape := re.search(r"MMA\.(16|8)(8)(\d+)", opcode):
            return 4 * 2 * math.prod(map(int, shape.groups()))
        return self._tcgen05_flops

    @functools.cached_property
    def _tcgen05_flops(self) -> int:
        """The FLOPs of the kernel's smallest `tcgen05.mma`.

        Its shape is not in the opcode, but in a descriptor that is a constant of the PTX.
        """
        constants = dict(re.findall(r"mov\.[bu]32\s+(%r\d+), (-?\d+);", self.ptx))
        flops = []
        for kind, operand in re.findall(
            r"tcgen05\.mma\S*kind::(\w+)\S*(?:[^,;]*,){3} *(%?\w+)", self.ptx
        ):
            if (text := constants.get(operand, operand)).isdigit() and kind in _TCGEN05_DEPTHS:
                m, n = 16 * (int(text) >> 24 & 31), 8 * (int(text) >> 17 & 63)
                flops.append(2 * m * n * _TCGEN05_DEPTHS[kind])
        return min(flops, default=0)

    def _reported(self, pattern: str) -> int:
        if not (found := re.findall(pattern, self.ptxas)):
            raise DumpError(f"the ptxas log of {self.name} has no match for {pattern!r}")
        return max(map(int, found))

    @functools.cached_property
    def _parsed(self) -> _Sass:
        instructions: list[Instruction] = []
        loops = []
        labels: dict[str, int] = {}
        starts: dict[str, int] = {}  # The labels that a loop could return to.
        for line in self.sass.splitlines():
            if match := _INSTRUCTION.search(line):
                predicate, opcode, operands = match.groups()
                instructions.append(Instruction(opcode, operands.strip(), bool(predicate)))
                label = _LABEL.search(operands)
                if opcode == "EXIT" and not predicate:
                    starts = {}  # Barrier retries follow the exit and jump back; they are no loops.
                elif opcode.startswith("BRA") and label and label[0] in starts:
                    loops.append(slice(starts[label[0]], len(instructions)))
            elif (label := _LABEL.search(line)) and line.rstrip().endswith(":"):
                labels[label[0]] = starts[label[0]] = len(instructions)
        if not instructions:
            raise DumpError(f"no SASS was dumped for {self.name}; is nvdisasm in CUDA_ROOT/bin?")
        return _Sass(instructions, loops, labels)


def _count(instructions: Sequence[Instruction], prefix: str | tuple[str, ...]) -> int:
    return sum(instruction.opcode.startswith(prefix) for instruction in instructions)


def _inside(inner: slice, outer: slice) -> bool:
    return inner != outer and outer.start <= inner.start and inner.stop <= outer.stop


def split_dump(dump: str, arch: Arch) -> list[MachineCode]:
    """Splits Mosaic's dump, which has each kernel's PTX, ptxas log, SASS and host code in turn."""
    kernels = []
    for text in dump.split("// Generated by LLVM NVPTX Back-End")[1:]:
        name = re.search(r"\.entry (\w+?)(?:_mosaic_gpu_kernel\w*)?\(", text)
        log = list(re.finditer(r"^ptxas .*\n", text, re.MULTILINE))
        if not name or not log:
            raise DumpError("a kernel's dump has no entry point or no ptxas log")
        start, end = log[0].start(), log[-1].end()
        sass, _, host = text[end:].partition("; ModuleID")
        parts = text[:start], text[start:end], sass, host
        kernels.append(MachineCode(name[1], *parts, arch, _geometry(host)))
    return kernels


def _geometry(host: str) -> Geometry | None:
    sizes = _launch_sizes(host)
    return Geometry(sizes[:3], sizes[6:9], sizes[9]) if sizes else None


def _launch_sizes(host: str) -> tuple[int, ...]:
    """Reads a launch's sizes from its host code. There are none unless all are constants.

    After a pointer, the call has the grid, the cluster, the block and the shared memory.
    """
    call = _LAUNCH.search(host)
    words = [argument.split()[-1] for argument in call[1].split(",")[1:11]] if call else []
    return tuple(map(int, words)) if all(map(str.isdigit, words)) else ()


def _occupancy(card: Card, kernel: MachineCode) -> dict[str, Any]:
    """Returns the share of an SM's threads that the launch fills, and what limits it."""
    if not (geometry := kernel.geometry):
        return {}
    blocks, threads = math.prod(geometry.grid), -(-math.prod(geometry.block) // WARP) * WARP
    limits: dict[str, float] = {
        **card.arch.block_limits(threads, kernel.registers, geometry.smem_bytes)
    }
    limits["grid size"] = blocks / card.sms
    limit = min(limits, key=limits.__getitem__)
    return {
        "blocks": blocks,
        "threads": threads,
        "blocks_per_sm": limits[limit],
        "occupancy": limits[limit] * threads / card.arch.sm_threads,
        "occupancy_limit": limit,
    }


def summary(card: Card, kernels: Sequence[MachineCode], smem_bytes: int) -> dict[str, Any]:
    """Returns a row's `code`: the worst figures of its kernels, and their instruction counts."""

    def worst(*names: str) -> dict[str, Any]:
        found = {name: [getattr(kernel, name) for kernel in kernels] for name in names}
        return {
            name: max((value for value in values if value is not None), default=None)
            for name, values in found.items()
        }

    from_log = {
        "card": card.name,
        "arch": kernels[0].assembled_for if kernels else card.arch.name,
        **worst("registers", "spill_bytes", "serialized"),
        "smem_bytes": smem_bytes,
        "kernels": len(kernels),
    }
    if not all(kernel.has_sass for kernel in kernels):
        return from_log | _occupancy(card, kernels[0])
    # In a row of several kernels, the one with the most code is likely to be the main one.
    main = max(kernels, key=lambda kernel: len(kernel.instructions), default=None)
    return {
        **from_log,
        **worst("overwritten_registers", "instructions_per_mflop", "loader_instructions"),
        **(_occupancy(card, main) if main else {}),
        "load_bits": min(filter(None, (kernel.load_bits for kernel in kernels)), default=None),
        "hgmma": sum(kernel.count(_WARPGROUP_MMA) for kernel in kernels),
        "tma_loads": sum(kernel.count(SM90.load_opcode) for kernel in kernels),
    }
