"""Makes the most of a short time on a card: `python benchmarks/first_card.py STEP --out=DIR`.

Step 1 is a smoke run and the headline kernels. Step 2 is the on-card tests, compute-sanitizer, and
the emulator against the card. Step 3 is tuning, Nsight Compute and the models. Step 4 times
sweeps of configs, to test how predictions rank them.
"""

import math
import os
import pathlib
import sys
from collections.abc import Sequence

import jax
from absl import flags

# A bare checkout has nothing installed, and an installed copy may be of another commit.
sys.path.insert(1, str(pathlib.Path(__file__).resolve().parents[1] / "models"))
sys.path.insert(1, str(pathlib.Path(__file__).resolve().parents[1] / "kernels"))
sys.path.insert(1, str(pathlib.Path(__file__).resolve().parents[1]))

from on_card import nsight, on_card_tests, rankings, runs, sample_checks, steps
from on_card.steps import Job

from pallas_bench.cli import command_line
from pallas_bench.errors import UsageError
from pallas_bench.measure import device

SECONDS = 510
STEPS = {
    "1": [
        Job("smoke", 3, runs.smoke),
        Job("clocks", 2, runs.both_clocks),
        Job("attention", 5, runs.headlines_of("attention")),
        Job("reduction", 4, runs.headlines_of("reduction")),
        Job("quantized", 6, runs.headlines_of("quantized", "moe", "gated")),
        Job("matmul", 9, runs.headlines_of("matmul")),  # Last, to get all the time that is left.
        Job("worst", 0, runs.name_the_worst),
    ],
    "2": [
        Job("instructions", 2, on_card_tests.instructions),
        Job("tests", 11, on_card_tests.run),
        Job("memcheck", 4, sample_checks.sanitizer("memcheck")),
        Job("emulator", 3, sample_checks.emulator_against_card),
        Job("racecheck", 2, sample_checks.sanitizer("racecheck")),
    ],
    "3": [
        Job("tuning", 9, runs.tune),
        Job("ncu", 3, nsight.profile),
        Job("models", 8, runs.models),
    ],
    "4": [Job(name, 5, rankings.job_for(sweep)) for name, sweep in rankings.SWEEPS.items()],
}


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    text = "The folder for the step's archive and summary."
    flags.DEFINE_string("out", None, text, flag_values=values)
    flags.DEFINE_float("seconds", SECONDS, "The step's time.", flag_values=values)
    flags.DEFINE_list("only", None, "Give all the time to these jobs.", flag_values=values)
    text = "The headline case for Nsight Compute, as step 1 names it."
    flags.DEFINE_string("worst", None, text, flag_values=values)
    text = "Run on the CPU, with tiny work. It shows nothing about a card."
    flags.DEFINE_bool("rehearse", False, text, flag_values=values)
    given = command_line.parse(values, arguments, __doc__)
    if len(given) != 1 or given[0] not in STEPS:
        raise UsageError("name one step: 1, 2, 3 or 4")
    jobs = _chosen(given[0], values.only)
    if not values.out:
        raise UsageError("--out is missing: it names the folder for the archive and the summary")
    if not 0 < values.seconds < math.inf:
        raise UsageError(f"--seconds must be a positive number, not {values.seconds:g}")
    if values.worst is not None and values.worst not in runs.KERNELS:
        raise UsageError(f"--worst must be one of {' '.join(runs.KERNELS)}")
    if not (values.rehearse or device.nvidia_present()):
        raise UsageError("this machine has no NVIDIA card; --rehearse runs the step on the CPU")
    out = pathlib.Path(os.path.expanduser(values.out))
    return steps.run(given[0], jobs, out, values.seconds, values.rehearse, values.worst)


def _chosen(step: str, only: Sequence[str] | None) -> list[Job]:
    names = [job.name for job in STEPS[step]]
    if only is not None and not (only and set(only) <= set(names)):
        raise UsageError(f"--only: the jobs of step {step} are {', '.join(names)}")
    chosen = [job for job in STEPS[step] if job.name in (only or names)]
    return [Job("machine", 2, runs.machine), *chosen]


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # Only children may open the GPU.
    command_line.run(main)
