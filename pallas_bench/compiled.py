"""`compile`: the machine code that a function's kernels get on a card, without that card."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_bench.codegen import compiler
from pallas_bench.codegen.machine_code import MachineCode
from pallas_bench.emulator import context, devices
from pallas_bench.results import numbers
from pallas_kernels import hardware


class Launch(NamedTuple):
    """The sizes that a kernel is launched with.

    Attributes:
      grid: The grid's size in blocks.
      cluster: A cluster's size in blocks.
      block: A block's size in threads.
      smem_bytes: The dynamic shared memory of each block.
    """

    grid: tuple[int, ...]
    cluster: tuple[int, ...]
    block: tuple[int, ...]
    smem_bytes: int


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One compiled Pallas kernel.

    Attributes:
      name: The kernel's name.
      launch: Its `Launch`, or None if the sizes are decided at run time.
      registers: The registers of each thread at launch, before `setmaxnreg` moves them.
      spill_bytes: The bytes of registers that each thread stores to local memory.
      serialized: Whether ptxas had to wait after each `wgmma`.
      ptx: The PTX.
      sass: The machine code. It is empty if nvdisasm was not found.
      ptxas: The assembler's log.
    """

    name: str
    launch: Launch | None
    registers: int
    spill_bytes: int
    serialized: bool
    ptx: str = dataclasses.field(repr=False)
    sass: str = dataclasses.field(repr=False)
    ptxas: str = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A function that `compile` has compiled.

    Attributes:
      card: The card's name.
      kernels: A `Kernel` for each distinct Pallas kernel.
      hlo: The optimised HLO of the whole program.
    """

    card: str
    kernels: list[Kernel]
    hlo: str

    def __repr__(self) -> str:
        count = len(self.kernels)
        title = f"{numbers.counted(count, 'Pallas kernel')}, compiled for {self.card}"
        if not count:
            return title
        header = "kernel", "grid", "cluster", "block", "shared memory", "registers", "spills"
        rows = [list(header), *map(_cells, self.kernels)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += [f"ptxas serialised the wgmma of {k.name}." for k in self.kernels if k.serialized]
        return "\n".join([title, *lines])


def compile(fn: Callable[..., Any], /, *args: Any, card: str = "h100") -> Compiled:
    """Compiles `fn(*args)` for a card, and runs nothing. It needs Linux and the `inspect` extra.

    Args:
      fn: Any function that `jax.jit` accepts.
      *args: Arrays, numbers or `jax.ShapeDtypeStruct`s, or pytrees of them. Only their shapes,
        types and shardings are read. Bind any other argument with `functools.partial`.
      card: The card's name, such as "h100", "a100" or "b200".

    Raises:
      Unsupported: A kernel uses a feature that the card lacks.
    """
    if not (target := hardware.CARDS.get(str(card).lower())):
        raise ValueError(f"there is no card {card!r}; choose from {', '.join(hardware.CARDS)}")
    context.require_compiler()
    with context.suspended(), devices.described_as(target, to_mosaic=True):
        program = compiler.compile_for(target, fn, *jax.tree.map(_with_a_shape, args))
    return Compiled(target.name, [*map(_kernel, program.kernels)], program.hlo)


def _with_a_shape(argument: Any) -> Any:
    if isinstance(argument, int | float | complex):
        return jax.eval_shape(lambda number: number, argument)
    if not (hasattr(argument, "shape") and hasattr(argument, "dtype")):
        raise TypeError(
            f"compile takes arrays, numbers and jax.ShapeDtypeStructs, not {argument!r}; "
            "bind other arguments with functools.partial"
        )
    return argument


def _kernel(code: MachineCode) -> Kernel:
    sizes = code.geometry
    launch = Launch(sizes.grid, code.cluster, sizes.block, sizes.smem_bytes) if sizes else None
    figures = code.registers, code.spill_bytes, code.serialized
    sass = code.sass if code.has_sass else ""
    return Kernel(code.name, launch, *figures, code.ptx, sass, code.ptxas)


def _cells(kernel: Kernel) -> list[str]:
    if launch := kernel.launch:
        shapes = launch.grid, launch.cluster, launch.block
        sizes = [*("x".join(map(str, shape)) for shape in shapes), f"{launch.smem_bytes:,} B"]
    else:
        sizes = ["?"] * 4
    return [kernel.name, *sizes, str(kernel.registers), f"{kernel.spill_bytes:,} B"]
