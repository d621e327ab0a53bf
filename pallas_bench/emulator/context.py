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
from pallas_bench.emulator import devices, isa, subnormals, uninitialised, unused_loads
from pallas_bench.emulator.compat import record_sources, recorded_source
from pallas_bench.emulator.counters import NAMES, Tally
from pallas_bench.emulator.dependent_launch import Stream
from pallas_bench.emulator.grid import Grid, TooMuchWork
from pallas_bench.emulator.hazards import Hazard, Waivers
from pallas_bench.emulator.kernel import Kernel
from pallas_bench.emulator.source import Source
from pallas_bench.errors import Unsupported
from pallas_kernels import hardware

MAX_INSTRUCTIONS = 2e7  # Of one launch. Emulating that many takes a few minutes.


@dataclasses.dataclass
class Emulation:
    """The settings and the totals of the launches inside one `emulate` block.

    Attributes:
      seed: The schedule. It is read at each launch, so changing it compiles nothing again.
      max_instructions: The most warp instructions that one launch may run.
      launches: The number of launches so far.
    """

    card: hardware.Card
    seed: int = 0
    waivers: Waivers = dataclasses.field(default_factory=Waivers)
    max_instructions: float = math.inf
    launches: int = 0
    tally: Tally = dataclasses.field(default_factory=Tally)
    stream: Stream = dataclasses.field(default_factory=Stream)
    # What stopped a launch. XLA passes on only the text of an error in a callback.
    failures: list[BaseException] = dataclasses.field(default_factory=list)
    refusals: list[Unsupported] = dataclasses.field(default_factory=list)  # Raised while compiling.

    @property
    def counters(self) -> dict[str, int]:
        """The counters, summed over the launches that ran to their end.

        `instructions` counts PTX instructions, once for each warp. `global_bytes` is what was
        requested from global memory, ignoring caches. `excess_sectors` counts the 32-byte sectors
        that uncoalesced accesses wasted. `bank_conflicts` counts extra passes over shared memory,
        and `barriers` counts the waits of warps.
        """
        return dict.fromkeys(NAMES, 0) | self.tally.totals

    @property
    def hazards(self) -> list[Hazard]:
        """The hazards that stopped a launch, and then those that only warn."""
        stopping = [error for error in self.failures if isinstance(error, Hazard)]
        return [*stopping, *self.waivers.found.values()]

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

        def run(fill: int, only: Sequence[int] = ()) -> Grid:
            def new_grid(waivers: Waivers) -> Grid:
                settings = self.card, self.seed, waivers, self.stream
                return Grid(kernel, inputs, *settings, fill, self.max_instructions, only)

            return unused_loads.run(new_grid, self.waivers, budget, prints=fill == first)

        def outputs(grid: Grid) -> list[bytes]:
            return [result.tobytes() for result in grid.results()[kernel.checked_outputs]]

        first, *others = uninitialised.FILLS
        grid = run(first)
        in_doubt = grid.uninitialised.reads and not grid.abandoned
        if in_doubt and not uninitialised.readers_are_unaffected(grid, run):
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
def emulate(
    card: str = "h100",
    seed: int = 0,
    *,
    warn: Collection[str] = (),
    max_instructions: float = MAX_INSTRUCTIONS,
) -> Iterator[Emulation]:
    """Returns a context in which every Pallas kernel is compiled for `card` and run on the CPU.

    It also sets `pallas_kernels.target`, and a kernel's own `interpret=` is ignored. Use it from
    one thread at a time. It needs Linux and the `inspect` extra.

    Args:
      card: The card's name, such as "h100", "a100" or "b200".
      seed: Chooses the order in which blocks and warps run and copies land. Six consecutive seeds
        cover every kind of schedule.
      warn: The checks that should only warn, out of "race", "fence", "unwritten" and
        "uninitialised". To waive one line, give "race at kernels.py:27" or "kernels.py:27".
      max_instructions: The most warp instructions that one launch may run.

    Yields:
      An `Emulation`, whose `launches`, `counters` and `hazards` describe the kernels that have run.

    Raises:
      Hazard: A kernel has a hazard. If the code inside catches it, leaving the context raises it
        again.
      Unsupported: A kernel uses a feature that the card or the emulator lacks.
      RuntimeError: A launch ran more than `max_instructions`.
    """
    emulation = configured(card, seed, warn=warn, max_instructions=max_instructions)
    with emulating(emulation), devices.described_as(emulation.card, to_mosaic=False):
        yield emulation
    for hazard in emulation.waivers.found.values():
        try:
            warnings.warn(str(hazard), RuntimeWarning, stacklevel=3)
        except RuntimeWarning as warning:
            if not hazard.known:
                raise
            # The user cannot mend it, so it must not fail a suite that runs with `-W error`.
            warnings.showwarning(warning, RuntimeWarning, __file__, 0)


def configured(
    card: str, seed: int, *, warn: Collection[str] = (), max_instructions: float = MAX_INSTRUCTIONS
) -> Emulation:
    """Checks the arguments of `emulate`, and returns an `Emulation` with those settings."""
    known = [name for name, one in hardware.CARDS.items() if knows(one)]
    if str(card).lower() not in known:
        raise ValueError(f"the emulator has no card {card!r}; choose from {', '.join(known)}")
    if not isinstance(seed, int | np.integer):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    if not (isinstance(max_instructions, int | float) and max_instructions > 0):
        raise ValueError(f"max_instructions must be a positive number, not {max_instructions!r}")
    return Emulation(hardware.CARDS[card.lower()], int(seed), Waivers(warn), max_instructions)


def require_compiler() -> None:
    if not compiler.available():
        raise Unsupported(compiler.INSTALL_HINT)


@contextlib.contextmanager
def emulating(emulation: Emulation) -> Iterator[None]:
    """Emulates the kernels inside, and on leaving raises an error of theirs that was caught."""
    try:
        with diverting(emulation):
            yield
    except Exception as error:
        if error in emulation.failures or not emulation.failures:
            raise
        raise _first(emulation.failures)  # noqa: B904  The later error is no cause of it.
    if emulation.failures:
        raise _first(emulation.failures)


@contextlib.contextmanager
def diverting(emulation: Emulation) -> Iterator[None]:
    """Emulates the kernels inside, and leaves it to the caller to read `emulation.failures`."""
    require_compiler()
    _install()
    _open_emulations.append(emulation)
    try:
        with compiler.tracing_for(emulation.card), _diverting(True):
            yield
    finally:
        _open_emulations.pop()


def suspended() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which kernels are lowered as usual, even inside `emulate`."""
    return _diverting(False)


def _first(failures: Sequence[BaseException]) -> BaseException:
    """Returns the first interrupt, or else the first error."""
    return min(failures, key=lambda failure: isinstance(failure, Exception))


@contextlib.contextmanager
def _raising_failures() -> Iterator[None]:
    """Raises what stopped a launch inside, in place of XLA's error."""
    failures = _open_emulations[-1].failures
    earlier = len(failures)
    try:
        yield
    except Exception:
        if not failures[earlier:]:
            raise
    if failures[earlier:]:
        compat.forget_failed_calls()
        failure = _first(failures[earlier:])
        is_report = isinstance(failure, Hazard | Unsupported | TooMuchWork)
        # The emulator's own frames say nothing about a fault in a kernel.
        raise failure.with_traceback(None) if is_report else failure


@functools.cache
def _install() -> None:
    """Makes JAX lower each kernel through `_compile` while an `emulating` block is open."""
    compat.surround_calls(lambda: _raising_failures() if _diverting.value else None)
    compat.divert_kernels(lambda: _compile if _diverting.value else None)
    record_sources(lambda: _diverting.value)


def _compile(
    launch: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.core.ShapedArray],
    aliases: dict[int, int],
) -> Callable[..., list[np.ndarray]]:
    """Compiles one kernel for the card, and returns the callback that emulates its launch."""
    specs = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
    emulation = _open_emulations[-1]
    try:
        with suspended(), compat.outside_any_mesh():
            (code,) = compiler.compile_for(emulation.card, launch, *specs, sass=False).kernels
            outputs = jax.eval_shape(launch, *specs)
        texts = code.ptx, code.ptxas, code.host
        source = recorded_source() if code.host else Source(by_triton=True)
        source.ptx = code.ptx
        kernel = Kernel(*texts, len(specs), outputs, aliases, code.geometry, source)
        _ = kernel.program, kernel.launch  # An unknown instruction is refused before anything runs.
    except Hazard as hazard:
        emulation.failures.append(hazard)
        raise
    except Unsupported as refusal:
        emulation.refusals.append(refusal)
        raise
    return functools.partial(_run, kernel, emulation)


def _run(kernel: Kernel, compiled_under: Emulation, *inputs: np.ndarray) -> list[np.ndarray]:
    emulation = _open_emulations[-1] if _open_emulations else compiled_under
    try:
        with _launching, subnormals.kept():
            emulation.launches += 1
            return emulation.launch(kernel, inputs)
    except BaseException as error:
        emulation.failures.append(error)
        raise
