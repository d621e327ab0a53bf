"""The parts of jobs that may open the card, and so run in processes of their own.

python -m on_card.child machine FILE
python -m on_card.child sample NAME card|SEED [FILE.npz]
python -m on_card.child row CASE card|SEED

With a seed, the emulator takes the card's place.
"""

import contextlib
import functools
import importlib.metadata
import pathlib
import platform
import sys
from collections.abc import Callable

import jax
import numpy as np

import pallas_bench
from on_card.samples import SAMPLES
from pallas_bench import suites
from pallas_bench.case import impl_named
from pallas_bench.measure import device, inputs, tolerances
from pallas_bench.options import Options
from pallas_bench.suites.headlines import HEADLINES
from pallas_kernels import hardware, tuning

NO_CARD = "error: JAX found no Hopper card"


def machine(file: str) -> None:
    here = device.probe()
    driver = f", driver {here.driver}" if here.driver else ""
    software = f"JAX {jax.__version__}, ptxas {here.ptxas}, Python {platform.python_version()}"
    line = f"{here.kind}{driver}, {software}"
    packages = sorted(f"{one.name} {one.version}" for one in importlib.metadata.distributions())
    lines = [line if here.hopper else f"no Hopper card: {line}", repr(here), *packages, ""]
    pathlib.Path(file).write_text("\n".join(lines), "utf-8")
    if not here.hopper:
        sys.exit(NO_CARD)


def sample(name: str, where: str, file: str | None = None) -> None:
    with _running_on(where):
        outputs = SAMPLES[name].run()
    if file:
        limits = [tolerances.of_type(x.dtype) for x in outputs]
        np.savez(file, *(x.astype("float32") for x in outputs), tolerances=limits)


def row(name: str, where: str) -> None:
    """Calls a headline's kernel once, with the config that the harness would give it."""
    headline = next(one for one in HEADLINES if one.case == name)
    case = suites.load(suites.Origin(headline.suite), Options())[name]
    if where != "card" and case.stand_in:
        case = case.stand_in
    impl = impl_named(case, headline.impl)
    assert impl.tunable
    with _running_on(where):
        config, source = tuning.choose(impl.tunable, hardware.current_card(), impl.config)
        print(config, source)
        call = jax.jit(functools.partial(impl.fn, config=config))
        given = inputs.make(case, 0)
        jax.block_until_ready(call(*(impl.prepare(*given) if impl.prepare else given)))


def _running_on(where: str) -> contextlib.AbstractContextManager[object]:
    if where != "card":
        return pallas_bench.emulate("h100", seed=int(where))
    if not device.probe().hopper:
        sys.exit(NO_CARD)
    return contextlib.nullcontext()


if __name__ == "__main__":
    actions: dict[str, Callable[..., None]] = {"machine": machine, "sample": sample, "row": row}
    if len(sys.argv) < 3 or sys.argv[1] not in actions:
        sys.exit(__doc__)
    actions[sys.argv[1]](*sys.argv[2:])
