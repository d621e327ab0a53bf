"""`emulate`: inside it, each Pallas kernel is compiled for a card and its PTX is run here."""

import contextlib
import dataclasses
import functools
import math
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import numpy as np

from pallas_bench import compat
from pallas_bench.codegen import compiler
from pallas_bench.emulator import isa, uninitialised
from pallas_bench.emulator.counters import Tally
from pallas_bench.emulator.dependent_launch import Stream
from pallas_bench.emulator.grid import Grid
from pallas_bench.emulator.hazards import WAIVABLE, Hazard, Waivers
from pallas_bench.emulator.kernel import Kernel
from pallas_bench.errors import Unsupported
from pallas_kernels import hardware


@dataclasses.dataclass
class Emulation:
    """The settings and the totals of the launches inside one `emulating` block.

    The settings are read at each launch, so changing the seed compiles nothing again.
    """

    card: hardware.Card
    seed: int = 0
    waivers: Waivers = dataclasses.field(default_factory=Waivers)
    launches: int = 0  # How many have run.
    tally: Tally = dataclasses.field(default_factory=Tally)
    failure: Exception | None = None
    stream: Stream = dataclasses.field(default_factory=Stream)

    def launch(self, kernel: Kernel, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Runs a kernel on these inputs, and returns its outputs."""
        grid = self._run_and_check(kernel, inputs)
        self.tally.merge(grid.tally)
        self.stream.add(grid, results := grid.results())
        return results

    def _run_and_check(
        self, kernel: Kernel, inputs: Sequence[np.ndarray], budget: float = math.inf
    ) -> Grid:
        """Runs a launch, and runs it again with other fills if it read uninitialised memory."""

        def run(fill: int) -> Grid:
            grid = Grid(kernel, inputs, self.card, self.seed, self.waivers, self.stream, fill)
            grid.run(budget)
            return grid

        def outputs(grid: Grid) -> list[bytes]:
            return [result.tobytes() for result in grid.results()]

        first, *others = uninitialised.FILLS
        grid = run(first)
        if grid.uninitialised.reads and not grid.abandoned:
            expected = outputs(grid)
            if any(outputs(run(fill)) != expected for fill in others):
                hazard = grid.uninitialised.hazard(grid.program.module.name)
                self.waivers.report("uninitialised", hazard)
        grid.check_written()
        return grid


_diverting = jax.make_user_context(False)  # Part of `jit`'s cache key.
# Callbacks run on XLA's threads, so this is shared by the whole process.
_open_emulations: list[Emulation] = []
_launching = threading.Lock()  # Several host devices call back side by side.


def knows(card: hardware.Card) -> bool:
    """Returns whether the emulator has the instructions of this card's generation."""
    return any(target.removesuffix("a") == card.arch.name for target in isa.GENERATIONS)


@contextlib.contextmanager
def emulate(card: str = "h100", seed: int = 0, *, warn: Collection[str] = ()) -> Iterator[None]:
    """Runs every Pallas kernel inside as the PTX that is compiled for `card`, on the CPU.

    It also sets `pallas_kernels.target`. It needs Linux and the `inspect` extra.

    Args:
      card: Such as "h100", "a100" or "b200".
      seed: Chooses the order of blocks and warps, and when copies land. Any six in a row cover
        every kind of schedule.
      warn: Checks that only warn, from "race" (unordered accesses), "fence" (a missing proxy
        fence), "unwritten" (an output that is not written whole) and "uninitialised" (a result
        that depends on memory which nothing has written).

    Raises:
      Hazard: A kernel has a race, a deadlock, a stray access, a missing fence or a bad launch,
        or it uses uninitialised memory.
      Unsupported: A kernel uses an instruction that the emulator does not know.
    """
    known = [name for name, one in hardware.CARDS.items() if knows(one)]
    if str(card).lower() not in known:
        raise ValueError(f"the emulator has no card {card!r}; choose from {', '.join(known)}")
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    checks = [warn] if isinstance(warn, str) else list(warn)
    if not set(checks) <= set(WAIVABLE):
        raise ValueError(f"warn takes any of {', '.join(WAIVABLE)}, not {warn!r}")
    emulation = Emulation(hardware.CARDS[card.lower()], int(seed), Waivers(checks))
    with emulating(emulation):
        yield
    for hazard in emulation.waivers.found.values():
        warnings.warn(str(hazard), RuntimeWarning, stacklevel=3)


@contextlib.contextmanager
def emulating(emulation: Emulation) -> Iterator[None]:
    """Works as `emulate` does, but with an `Emulation` that the caller can read afterwards."""
    if not compiler.available():
        raise Unsupported(compiler.INSTALL_HINT)
    _install()
    _open_emulations.append(emulation)
    try:
        with compiler.tracing_for(emulation.card), _diverting(True):
            yield
    except Exception as error:
        # XLA passes on only the text of an error in a callback.
        if emulation.failure and str(emulation.failure) in str(error):
            raise emulation.failure from None
        raise
    finally:
        _open_emulations.pop()


@functools.cache
def _install() -> None:
    """Makes JAX lower each kernel through `_compile` while an `emulating` block is open."""
    compat.register_cuda_plugin()
    compat.divert_kernels(lambda: _compile if _diverting.value else None)


def _compile(
    launch: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.core.ShapedArray],
    aliases: dict[int, int],
) -> Callable[..., list[np.ndarray]]:
    """Compiles one kernel for the card, and returns the callback that emulates its launch."""
    specs = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
    with _diverting(False), compat.outside_any_mesh():
        (code,) = compiler.compile_for(
            _open_emulations[-1].card, launch, *specs, sass=False
        ).kernels
        outputs = jax.eval_shape(launch, *specs)
    kernel = Kernel(code.ptx, code.ptxas, code.host, len(specs), outputs, aliases, code.geometry)
    _ = kernel.program, kernel.launch  # Refuses an unknown instruction now, and not in a callback.
    return functools.partial(_run, kernel, _open_emulations[-1])


def _run(kernel: Kernel, compiled_under: Emulation, *inputs: np.ndarray) -> list[np.ndarray]:
    emulation = _open_emulations[-1] if _open_emulations else compiled_under
    try:
        with _launching:
            emulation.launches += 1
            return emulation.launch(kernel, inputs)
    except (Hazard, Unsupported) as error:
        emulation.failure = error
        raise
