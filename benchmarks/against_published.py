"""Predicts our kernels on problems for which other people have published a measured time.

Usage: python benchmarks/against_published.py [--groups=PATTERN,...] [--first=N] [--jobs=N]

Our times are the simulator's predictions at the default configs. A ratio is ours over the published
time, so less than 1 is ahead. The published times come from the installed tokamax and
aiconfigurator-core; docs/performance.md has the command that installs them.
"""

import concurrent.futures
import contextlib
import fnmatch
import functools
import multiprocessing
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from absl import flags
from published import our_times
from published.comparison import Comparison, Pair
from published.groups import GROUPS
from published.problems import Published

from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError
from pallas_bench.results import numbers


def chosen_groups(patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(GROUPS, pattern):
            raise UsageError(f"no group matches {pattern!r}; there are {', '.join(GROUPS)}")
    return [name for name in GROUPS if any(fnmatch.fnmatch(name, x) for x in patterns)]


@contextlib.contextmanager
def mapping_over(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a `map` that runs in this many processes."""
    if jobs == 1:
        yield map
        return
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(jobs, mp_context=spawn) as pool:
        yield pool.map


def pair_of(published: Published, cache: pathlib.Path) -> Pair:
    problem, ours = published.problem, our_times.predicted(published, cache)
    return Pair(problem.label, problem.flops, ours, published.seconds, published.source)


def heading(name: str, sample: Sequence[Published]) -> str:
    group = GROUPS[name]
    text = f"{name}: {len(sample)} of {len(group.population())} problems"
    text += f" that take at most {group.longest_ms:g} ms."
    if skipped := group.times().skipped:
        reasons = (f"{count} with {reason}" for reason, count in skipped.items())
        text += f" Of the op's published calls, it skips {' and '.join(reasons)}."
    return text


def published_time(seconds: float, source: str) -> str:
    return f"{numbers.duration(seconds * 1e3):>8} by {source}"


def line(pair: Pair) -> str:
    ours, published = pair.ours, published_time(pair.published_seconds, pair.source)
    if ours.refused:
        return f"  {pair.problem:18} {published}; [{ours.config}] not simulated: {ours.refused}"
    notes = [f"bound by {ours.limit}"]
    notes += ["in place of the fused default"] * (not ours.is_default)
    notes += [f"{ours.launches} launches"] * (ours.launches > 1)
    notes += [f"spills {ours.spill_bytes} bytes"] * (ours.spill_bytes > 0)
    return (
        f"  {pair.problem:18} {pair.ratio:5.2f} = {numbers.duration(ours.seconds * 1e3):>8} "
        f"predicted / {published}  [{ours.config}] {', '.join(notes)}"
    )


def summary(name: str, comparison: Comparison) -> str:
    count = f"{len(comparison.simulated)} of {len(comparison.pairs)} simulated"
    if not comparison.simulated:
        return f"{name}: {count}"
    worst = comparison.worst
    return (
        f"{name}: geometric mean {comparison.ratio:.3f}, "
        f"worst {worst.ratio:.2f} ({worst.problem}), {count}"
    )


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    define: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_list("groups", ["*"], f"Names or patterns, of: {', '.join(GROUPS)}.", **define)
    flags.DEFINE_integer("first", None, "Take only the start of each sample.", 1, **define)
    flags.DEFINE_string("filter", "", "Take only the problems whose name holds this.", **define)
    flags.DEFINE_integer("jobs", 1, "The number of processes.", 1, **define)
    flags.DEFINE_bool("list", False, "List the published times, and predict nothing.", **define)
    flags.DEFINE_string("cache", "runs/published", "A folder that keeps predictions.", **define)
    if others := command_line.parse(values, arguments, __doc__):
        raise UsageError(f"unexpected argument {others[0]!r}; choose groups with --groups")
    samples = {}
    for name in chosen_groups(values.groups):
        start = GROUPS[name].sample()[: values.first]
        samples[name] = [one for one in start if values.filter in one.problem.label]

    comparisons = {}
    predict = functools.partial(pair_of, cache=pathlib.Path(values.cache))
    with mapping_over(values.jobs) as mapped:
        for name, sample in samples.items():
            print(heading(name, sample), flush=True)
            if values.list:
                for one in sample:
                    print(f"  {one.problem.label:18} {published_time(one.seconds, one.source)}")
            elif sample:
                pairs = []
                for pair in mapped(predict, sample):
                    pairs.append(pair)
                    print(line(pair), flush=True)
                comparisons[name] = Comparison(sample[0].card, pairs)
    if comparisons:
        print("\nOur predicted time over the published time:")
        print("\n".join(summary(*item) for item in comparisons.items()))
    return Exit.OK


if __name__ == "__main__":
    command_line.run(main)
