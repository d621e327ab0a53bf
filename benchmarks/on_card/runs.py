"""The jobs that run the harness: the smoke run, the headline cases, tuning and the models."""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence

from on_card import processes
from on_card.steps import JobContext, Result
from pallas_bench.errors import Exit
from pallas_bench.report import summary
from pallas_bench.results import numbers, store
from pallas_bench.results.rows import Row
from pallas_bench.suites.headlines import HEADLINES, Headline
from pallas_kernels import tuning
from pallas_kernels.files import write_atomically

KERNEL_SUITES = "matmul", "attention", "reduction", "quantized", "moe", "gated"
KERNELS = {headline.case: headline for headline in HEADLINES if headline.suite in KERNEL_SUITES}
MODELS = [headline for headline in HEADLINES if headline.case not in KERNELS]
# More problems would leave each too little time to try anything but its default.
TUNED = [headline for headline in KERNELS.values() if headline.suite != "reduction"][:6]
PHASE_SECONDS = 60  # For one import, compile, call or check. Longer than this is a hang.
OVERHEAD_SECONDS = 15  # The harness's budget counts neither its start nor its report.
TINY = ["--suite=sweep", "--shapes=64x128x128"]
SMOKE = [
    "--suite=sweep,reduction,attention",
    "--shapes=512x512x512",
    "--benchmark_filter=512x512x512|^softmax_bf16_1024x1024|^decode_bf16_1x1x1024x",
]


def flags_for(headlines: Sequence[Headline]) -> list[str]:
    """Returns the flags that choose these cases and no others."""
    suites = dict.fromkeys(headline.suite for headline in headlines)
    return [
        f"--suite={','.join(suites)}",
        f"--benchmark_filter=^({'|'.join(re.escape(headline.case) for headline in headlines)})$",
        *(["--weights=random,llama=random:llama-7b"] if "llama" in suites else []),
    ]


# JAX's own kernels offer configs too, but have no place in our table.
TUNING = [*flags_for(TUNED), f"--impls={','.join(sorted({headline.impl for headline in TUNED}))}"]


def machine(context: JobContext) -> Result:
    log, facts = context.folder / "log.txt", context.folder / "machine.txt"
    status = context.run([sys.executable, "-m", "on_card.child", "machine", str(facts)], log)
    if not facts.exists():
        return Result(False, processes.why_it_ended(status, log))
    return Result(status == 0 or context.rehearsal, facts.read_text("utf-8").partition("\n")[0])


def smoke(context: JobContext) -> Result:
    flags = TINY if context.rehearsal else [*SMOKE, "--impls=pallas,xla", "--max_time=0.1"]
    run, result = harness(context, flags)
    clocks = sorted({row.clock for row in run.rows if row.clock})
    return _with_details(result, [f"clock: {', '.join(clocks)}"] if clocks else [])


def both_clocks(context: JobContext) -> Result:
    """Times one case by both methods. A CPU has no kernels, so a rehearsal must see a failure."""
    log, found = context.folder / "log.txt", context.folder / "times.txt"
    command = [sys.executable, "-m", "on_card.both_clocks", str(found)]
    status = context.run([*command, "rehearse"] if context.rehearsal else command, log)
    if not found.exists():
        return Result(False, processes.why_it_ended(status, log))
    expected = Exit.ROW_FAILED if context.rehearsal else Exit.OK
    return Result(status == expected, found.read_text("utf-8"))


def headlines_of(*suites: str) -> Callable[[JobContext], Result]:
    def job(context: JobContext) -> Result:
        chosen = [headline for headline in KERNELS.values() if headline.suite in suites]
        flags = [*flags_for(chosen[:1]), "--impls=xla"] if context.rehearsal else flags_for(chosen)
        run, result = harness(context, flags)
        return _with_details(result, _figures(run, chosen))

    return job


def models(context: JobContext) -> Result:
    tiny = ["--suite=gpt2", "--weights=random:tiny", "--benchmark_filter=prefill", "--impls=xla"]
    # A model may compile for minutes, so only a long silence counts as a hang.
    phase_seconds = max(PHASE_SECONDS, 0.6 * context.seconds_left)
    run, result = harness(context, tiny if context.rehearsal else flags_for(MODELS), phase_seconds)
    return _with_details(result, _figures(run, MODELS))


def tune(context: JobContext) -> Result:
    """Tunes a copy of the shipped table, which replaces it only after a run on a card."""
    table = context.folder / "table.json"
    shutil.copyfile(tuning.TABLE, table)
    chosen = [*TINY, "--impls=pallas", "--tune_candidates=1"] if context.rehearsal else TUNING
    flags = [*chosen, "--mode=tune", f"--tuning_cache={table}", "--max_time=0.2"]
    run, result = harness(context, flags)
    new = set(map(repr, tuning.read_cache(table))) - set(map(repr, tuning.read_cache(tuning.TABLE)))
    if context.rehearsal or not (new and run.context.get("card")):
        ok = result.ok and context.rehearsal
        return Result(ok, f"the shipped table is unchanged; {result.line}")
    write_atomically(tuning.TABLE, table.read_text("utf-8"))
    return Result(result.ok, f"{len(new)} of {len(TUNED)} problems are in the table; {result.line}")


def worst(context: JobContext) -> tuple[Headline, float] | None:
    """Returns the timed headline kernel that is furthest above its roofline, and the factor."""
    ratios = {}
    for path in context.folder.parent.glob(f"*/latest/{store.RESULTS}"):
        for headline, row in _timed(store.load(path), KERNELS.values()):
            if row.time_ms and row.floor_ms:
                ratios[headline] = row.time_ms / row.floor_ms
    return max(ratios.items(), key=lambda pair: pair[1], default=None)


def name_the_worst(context: JobContext) -> Result:
    if not (found := worst(context)):
        return Result(context.rehearsal, "no headline kernel was timed on a card")
    headline, ratio = found
    return Result(
        True, f"{headline.title}, at {ratio:.2f}x its roofline; give step 3 --worst={headline.case}"
    )


def harness(
    context: JobContext, flags: Sequence[str], phase_seconds: float = PHASE_SECONDS
) -> tuple[store.Run, Result]:
    """Runs the harness within the job's time, and returns its stored run and a summary."""
    log = context.folder / "console.txt"
    command = [
        *(sys.executable, "-m", "pallas_bench.main", *flags),
        *(["--device=cpu", "--max_time=0.01"] if context.rehearsal else ["--device=gpu"]),
        f"--logdir={context.folder}",
        f"--budget={max(context.seconds_left - OVERHEAD_SECONDS, context.seconds_left / 2, 1):.0f}",
        f"--phase_timeout={phase_seconds:.0f}",
    ]
    status = context.run(command, log, {"COLUMNS": "200"})
    if not (context.folder / "latest" / store.RESULTS).exists():
        return store.Run({}, []), Result(False, processes.why_it_ended(status, log))
    run = store.load(context.folder / "latest")
    parts = [summary.tally(run)] if run.rows else []
    if unfinished := [row for row in run.rows if row.unfinished and not row.time_ms]:
        parts.append(f"{len(unfinished)} ran out of time")
    if failed := [row for row in run.rows if row.failed]:
        parts.append(f"{failed[0].case} {failed[0].impl}: {(failed[0].message or '')[:100]}")
    elif status != 0:
        parts.append(processes.why_it_ended(status, log))
    return run, Result(status == 0 and not unfinished, "; ".join(parts))


def _timed(run: store.Run, headlines: Iterable[Headline]) -> list[tuple[Headline, Row]]:
    """Pairs headlines with their timed rows. It returns none for a run without a card."""
    rows = {row.key: row for row in run.rows if row.status == "ok" and row.time_ms}
    keyed = [(headline, rows.get(headline.key)) for headline in headlines]
    return [(headline, row) for headline, row in keyed if row and run.context.get("card")]


def _figures(run: store.Run, headlines: Sequence[Headline]) -> list[str]:
    return [
        f"{headline.title}: {numbers.duration(row.time_ms)}"
        + (f", {numbers.ratio(row.speedup)} XLA" if row.speedup else "")
        for headline, row in _timed(run, headlines)
    ]


def _with_details(result: Result, parts: Sequence[str]) -> Result:
    return Result(result.ok, "; ".join([result.line, *parts]))
