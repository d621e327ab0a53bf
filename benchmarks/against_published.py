"""Predicts our kernels on problems for which other people have published a measured time.

Usage: python benchmarks/against_published.py [--groups=PATTERN,...] [--first=N] [--jobs=N]

Our times are the simulator's predictions at the default configs. A ratio is ours over the published
time, so less than 1 is ahead. The published times come from the installed tokamax and
aiconfigurator-core; docs/performance.md has the command that installs them.
"""

import fnmatch
import pathlib
from collections.abc import Sequence

from absl import flags
from published import comparison
from published.comparison import Comparison, Pair
from published.groups import GROUPS
from published.problems import Published

from pallas_bench.cli import command_line
from pallas_bench.errors import Exit, UsageError
from pallas_bench.results import numbers


def define_sample_flags(values: flags.FlagValues) -> None:
    """Defines the flags that update_performance.py takes too."""
    text = "Take only this many problems from the start of each group's sample."
    flags.DEFINE_integer("first", None, text, lower_bound=1, flag_values=values)
    text = "The number of processes that predict the groups."
    flags.DEFINE_integer("jobs", 1, text, lower_bound=1, flag_values=values)
    text = "The folder that keeps each problem's prediction until its code or config changes."
    flags.DEFINE_string("cache", "runs/published", text, flag_values=values)


def compare(samples: dict[str, list[Published]], values: flags.FlagValues) -> dict[str, Comparison]:
    """Predicts each group's sample, and prints a line for each problem as it goes."""
    comparisons = {}
    with comparison.pairing(pathlib.Path(values.cache).expanduser(), values.jobs) as pairs_of:
        for name, sample in samples.items():
            print(_heading(name, sample), flush=True)
            pairs = []
            for pair in pairs_of(sample):
                pairs.append(pair)
                print(_line(pair), flush=True)
            comparisons[name] = Comparison(pairs)
    print("\nOur predicted time over the published time:")
    print("\n".join(_summary(*item) for item in comparisons.items()))
    return comparisons


def _heading(name: str, sample: Sequence[Published]) -> str:
    group = GROUPS[name]
    text = f"{name}: {len(sample)} of the {len(group.population())} problems"
    text += f" that take at most {group.longest_ms:g} ms."
    if skipped := group.times().skipped:
        reasons = (f"{count} with {reason}" for reason, count in skipped.items())
        text += f" Of the op's published calls, it skips {' and '.join(reasons)}."
    return text


def _published_time(published: Published) -> str:
    return f"{numbers.duration(published.seconds * 1e3):>8} by {published.source}"


def _line(pair: Pair) -> str:
    ours, label, theirs = pair.ours, pair.published.problem.label, _published_time(pair.published)
    if ours.refused:
        return f"  {label:18} {theirs}; [{ours.config}] not simulated: {ours.refused}"
    notes = [f"bound by {ours.limit}"]
    if not ours.is_default:
        notes.append("in place of the fused default")
    if ours.launches > 1:
        notes.append(f"{ours.launches} launches")
    if ours.spill_bytes:
        notes.append(f"spills {ours.spill_bytes} bytes")
    time = f"{numbers.duration(ours.seconds * 1e3):>8} predicted"
    return f"  {label:18} {pair.ratio:5.2f} = {time} / {theirs}  [{ours.config}] {', '.join(notes)}"


def _summary(name: str, group: Comparison) -> str:
    count = f"{len(group.simulated)} of {len(group.pairs)} simulated"
    if not group.simulated:
        return f"{name}: {count}"
    worst = f"worst {group.worst.ratio:.2f} ({group.worst.published.problem.label})"
    mean = f"geometric mean {group.ratio:.3f}"
    if fastest := group.fastest_seconds:
        mean += f" ({group.our_seconds.value / fastest:.3f} over each problem's fastest run)"
    return f"{name}: {mean}, {worst}, {count}"


def _samples(patterns: Sequence[str], first: int | None, text: str) -> dict[str, list[Published]]:
    for pattern in patterns:
        if not fnmatch.filter(GROUPS, pattern):
            raise UsageError(f"no group matches {pattern!r}; there are {', '.join(GROUPS)}")
    samples = {}
    for name, group in GROUPS.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            samples[name] = [one for one in group.sample()[:first] if text in one.problem.label]
    if not any(samples.values()):
        raise UsageError("--groups and --filter leave no problem; --list shows the samples")
    return {name: sample for name, sample in samples.items() if sample}


def main(arguments: Sequence[str]) -> int:
    values = flags.FlagValues()
    text = f"Names or shell patterns, of these groups: {', '.join(GROUPS)}."
    flags.DEFINE_list("groups", ["*"], text, flag_values=values)
    text = "Take only the sample's problems whose names hold this text."
    flags.DEFINE_string("filter", "", text, flag_values=values)
    text = "List the samples with their published times, and predict nothing."
    flags.DEFINE_bool("list", False, text, flag_values=values)
    define_sample_flags(values)
    if stray := command_line.parse(values, arguments, __doc__):
        raise UsageError(f"unexpected argument {stray[0]!r}; choose groups with --groups")
    samples = _samples(values.groups, values.first, values.filter)
    if not values.list:
        compare(samples, values)
        return Exit.OK
    for name, sample in samples.items():
        print(_heading(name, sample))
        for one in sample:
            print(f"  {one.problem.label:18} {_published_time(one)}")
    return Exit.OK


if __name__ == "__main__":
    command_line.run(main)
