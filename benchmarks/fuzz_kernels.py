"""Runs seeded random calls of every kernel in the emulator, against float64 references.

python benchmarks/fuzz_kernels.py --count=1000
python benchmarks/fuzz_kernels.py --cards=a100,l4,b200,rtx5090
python benchmarks/fuzz_kernels.py --families=conv --first=17 --count=1   # repeats one call
"""

import collections
import concurrent.futures
import multiprocessing
import os
import pathlib
import sys
from collections.abc import Sequence

from absl import app, flags

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PALLAS_KERNELS_TUNING_CACHE"] = "off"
sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "tests"))

import random_calls
from pallas_kernels import hardware

FAMILIES = flags.DEFINE_list(
    "families",
    "matmul,rows,conv,matmul,rows,attention,attention_options,fusions,ragged,checkpoints",
    "Seeds take turns over these.",
)
CARDS = flags.DEFINE_list("cards", "h100", "Each round of the families takes the next of these.")
COUNT = flags.DEFINE_integer("count", 1000, "How many calls.", lower_bound=1)
FIRST = flags.DEFINE_integer("first", 0, "The first seed.", lower_bound=0)
JOBS = flags.DEFINE_integer("jobs", os.cpu_count() or 1, "Processes.", lower_bound=1)
CALLS_PER_PROCESS = 100  # JAX's caches only grow.


def attempt(family: str, seed: int, card: str) -> tuple[int, str | None]:
    """Returns how many launches a call made, and a description of its failure if it failed."""
    drawn: list[str] = []
    try:
        return random_calls.check(family, seed, drawn.append, hardware.CARDS[card]), None
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        return (
            0,
            f"--families={family} --cards={card} --first={seed}: {' '.join(drawn)}\n    {cause}",
        )


def main(argv: Sequence[str]) -> int:
    names = FAMILIES.value
    if argv[1:] or not names or not set(names) <= set(random_calls.FAMILIES):
        raise app.UsageError(f"give only flags, and --families from {list(random_calls.FAMILIES)}")
    if not CARDS.value or not set(CARDS.value) <= set(hardware.CARDS):
        raise app.UsageError(f"give --cards from {list(hardware.CARDS)}")
    seeds = range(FIRST.value, FIRST.value + COUNT.value)
    families = [names[seed % len(names)] for seed in seeds]
    chosen = [CARDS.value[seed // len(names) % len(CARDS.value)] for seed in seeds]
    launches, failures = 0, 0
    context = multiprocessing.get_context("spawn")
    for start in range(0, len(seeds), step := CALLS_PER_PROCESS * JOBS.value):
        with concurrent.futures.ProcessPoolExecutor(JOBS.value, context) as pool:
            batch = slice(start, start + step)
            calls = families[batch], seeds[batch], chosen[batch]
            for launched, failure in pool.map(attempt, *calls):
                launches, failures = launches + launched, failures + bool(failure)
                if failure:
                    print(failure, flush=True)
        print(f"{len(seeds[: batch.stop])} of {len(seeds)} calls done", file=sys.stderr)
    each = ", ".join(f"{count} {name}" for name, count in collections.Counter(families).items())
    print(f"{failures} of {len(seeds)} calls failed ({each}); the rest made {launches} launches")
    return 2 if failures else 0


if __name__ == "__main__":
    app.run(main)
