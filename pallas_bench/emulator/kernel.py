"""A compiled kernel, ready to run on arrays."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence

import jax

from pallas_bench.codegen.machine_code import Geometry
from pallas_bench.emulator import addresses, host, inlining, isa, ptx
from pallas_bench.emulator.hazards import NotEmulated
from pallas_bench.emulator.launch import Launch
from pallas_bench.emulator.program import Program
from pallas_bench.emulator.source import Source
from pallas_bench.emulator.stretches import Stretches


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A compiled kernel, as the three texts that Mosaic dumps: PTX, ptxas's log and host LLVM IR.

    A Triton kernel has no host code. It has a `geometry`, and its parameters are its buffers.
    """

    ptx: str
    ptxas: str
    host: str
    inputs: int
    outputs: Sequence[jax.ShapeDtypeStruct]
    aliases: Mapping[int, int]  # For each output that starts as an input, that input's index.
    geometry: Geometry | None = None
    source: Source | None = None  # For reports.

    @functools.cached_property
    def program(self) -> Program:
        # PTX that has been edited is no longer JAX's or Triton's, so no known pattern excuses it.
        source = self.source if self.source and self.source.ptx == self.ptx else None
        return isa.decode(ptx.parse(inlining.inlined(self.ptx), source))

    @functools.cached_property
    def stretches(self) -> Stretches:
        return Stretches(self.program)

    @functools.cached_property
    def launch(self) -> Launch:
        regions = [*map(self.input_region, range(self.inputs))]
        regions += map(self.output_region, range(len(self.outputs)))
        buffers = [*map(addresses.start_of, regions)]
        return launch_of(self.program.module, self.host, self.geometry, buffers)

    @functools.cached_property
    def registers(self) -> int:
        """The registers that each thread starts with. A card allocates them in eights."""
        used = max(map(int, re.findall(r"Used (\d+) registers", self.ptxas)))
        return -(-used // 8) * 8

    @property
    def trades_registers(self) -> bool:
        """Whether ptxas kept the kernel's `setmaxnreg` instructions."""
        return "'setmaxnreg' ignored" not in self.ptxas

    @functools.cached_property
    def checked_outputs(self) -> slice:
        """The outputs that must not depend on uninitialised memory.

        Mosaic's profiler adds a last output, and copies the unused part of its log there too.
        """
        profiled = re.search(r"st\.shared\.v2\.u32 \[\S+\], \{\S+, %clock\}", self.ptx)
        return slice(-1 if profiled and "%smid" in self.ptx else None)

    def input_region(self, index: int) -> int:
        return addresses.FIRST_BUFFER + index

    def output_region(self, index: int) -> int:
        return self.input_region(self.aliases.get(index, self.inputs + index))


def launch_of(
    module: ptx.Module, host_code: str, geometry: Geometry | None, buffers: Sequence[int]
) -> Launch:
    """Returns a kernel's launch on the buffers at these addresses."""
    sizes = [variable.size for variable in module.variables if variable.space == "param"]
    if host_code or not geometry:
        return host.launch_of(host_code, buffers, sizes)
    if sizes != [8] * len(buffers):
        raise NotEmulated(f"a kernel with {len(buffers)} buffers has {len(sizes)} parameters")
    grid, block, smem_bytes = geometry
    pointers = [address.to_bytes(8, "little") for address in buffers]
    return Launch(grid, (1, 1, 1), block, smem_bytes, pointers, {})
