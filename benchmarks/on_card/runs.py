"""The jobs that run the harness: the smoke run, the headline cases, tuning and the models."""

import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence

from on_card import processes
from on_card.steps import Result, Turn
from pallas_bench.report import summary
from pallas_bench.results import numbers, store
from pallas_bench.results.rows import Key, Row
from pallas_bench.suites.headlines import HEADLINES, Headline
from pallas_kernels import tuning
from pallas_kernels.files import write_atomically

KERNEL_SUITES = "matmul", "attention", "reduction", "quantized", "moe"
KERNELS = {one.case: one for one in HEADLINES if one.suite in KERNEL_SUITES}
MODELS = [one for one in HEADLINES if one.case not in KERNELS]
# More problems would leave each too little time to try anything but its default.
TUNED = [one for one in KERNELS.values() if one.suite != "reduction"][:6]
PHASE_SECONDS = 60  # For one import, compile, call or check. Longer than this is a hang.
OVERHEAD_SECONDS = 15  # The harness's budget counts neither its start nor its report.
TINY = ["--suite=sweep", "--shapes=64x128x128"]
SMOKE = [
    "--suite=sweep,reduction,attention",
    "--shapes=512x512x512",
    "--benchmark_filter=512x512x512|^softmax_bf16_1024x1024|^decode_bf16_1x1x1024x",
]


def choosing(headlines: Sequence[Headline]) -> list[str]:
    """The flags that choose these cases and no others."""
    suites = dict.fromkeys(one.suite for one in headlines)
    return [
        f"--suite={','.join(suites)}",
        f"--benchmark_filter=^({'|'.join(re.escape(one.case) for one in headlines)})$",
        *["--weights=random,llama=random:llama-7b"] * ("llama" in suites),
    ]


# JAX's own kernels offer configs too, but have no place in our table.
TUNING = [*choosing(TUNED), f"--impls={','.join(sorted({one.impl for one in TUNED}))}"]


def machine(turn: Turn) -> Result:
    log, facts = turn.folder / "log.txt", turn.folder / "machine.txt"
    status = turn.run([sys.executable, "-m", "on_card.child", "machine", str(facts)], log)
    if not facts.exists():
        return Result(False, processes.why_it_ended(status, log))
    return Result(status == 0 or turn.rehearsal, facts.read_text("utf-8").partition("\n")[0])


def smoke(turn: Turn) -> Result:
    flags = TINY if turn.rehearsal else [*SMOKE, "--impls=pallas,xla", "--max_time=0.1"]
    run, result = _harness(turn, flags)
    clocks = sorted({row.clock for row in run.rows if row.clock})
    return _adding(result, [f"clock: {', '.join(clocks)}"] if clocks else [])


def both_clocks(turn: Turn) -> Result:
    """A rehearsal has no kernel to see, and passes if both methods say so."""
    log, found = turn.folder / "log.txt", turn.folder / "times.txt"
    command = [sys.executable, "-m", "on_card.both_clocks", str(found)]
    status = turn.run([*command, "rehearse"] if turn.rehearsal else command, log)
    if not found.exists():
        return Result(False, processes.why_it_ended(status, log))
    line = found.read_text("utf-8")
    return Result(status == 0 and ("FAILED" in line) == turn.rehearsal, line)


def headlines_of(*suites: str) -> Callable[[Turn], Result]:
    def job(turn: Turn) -> Result:
        chosen = [one for one in KERNELS.values() if one.suite in suites]
        flags = [*choosing(chosen[:1]), "--impls=xla"] if turn.rehearsal else choosing(chosen)
        run, result = _harness(turn, flags)
        return _adding(result, _figures(run, chosen))

    return job


def models(turn: Turn) -> Result:
    tiny = ["--suite=gpt2", "--weights=random:tiny", "--benchmark_filter=prefill", "--impls=xla"]
    # A model may compile for minutes, so only a long silence counts as a hang.
    phase_seconds = max(PHASE_SECONDS, 0.6 * turn.left)
    run, result = _harness(turn, tiny if turn.rehearsal else choosing(MODELS), phase_seconds)
    return _adding(result, _figures(run, MODELS))


def tune(turn: Turn) -> Result:
    """Tunes a copy of the shipped table, which replaces it only after a run on a card."""
    table = turn.folder / "table.json"
    shutil.copyfile(tuning.TABLE, table)
    chosen = [*TINY, "--impls=pallas", "--tune_candidates=1"] if turn.rehearsal else TUNING
    flags = [*chosen, "--mode=tune", f"--tuning_cache={table}", "--max_time=0.2"]
    run, result = _harness(turn, flags)
    new = set(map(repr, tuning.read_cache(table))) - set(map(repr, tuning.read_cache(tuning.TABLE)))
    if turn.rehearsal or not (new and run.context.get("card")):
        ok = result.ok and turn.rehearsal
        return Result(ok, f"the shipped table is unchanged; {result.line}")
    write_atomically(tuning.TABLE, table.read_text("utf-8"))
    return Result(result.ok, f"{len(new)} of {len(TUNED)} problems are in the table; {result.line}")


def worst(turn: Turn) -> tuple[Headline, float] | None:
    """Of the headline kernels that this step has timed, the one furthest above its floor."""
    ratios = {}
    for path in turn.folder.parent.glob(f"*/latest/{store.RESULTS}"):
        for one, row in _timed(store.load(path), KERNELS.values()):
            if row.time_ms and row.floor_ms:
                ratios[one] = row.time_ms / row.floor_ms
    return max(ratios.items(), key=lambda pair: pair[1], default=None)


def name_the_worst(turn: Turn) -> Result:
    if not (found := worst(turn)):
        return Result(turn.rehearsal, "no headline kernel was timed on a card")
    one, ratio = found
    return Result(True, f"{one.title}, at {ratio:.2f}x its floor; give step 3 --worst={one.case}")


def _harness(
    turn: Turn, flags: Sequence[str], phase_seconds: float = PHASE_SECONDS
) -> tuple[store.Run, Result]:
    log = turn.folder / "console.txt"
    command = [
        *(sys.executable, "-m", "pallas_bench.main", *flags),
        *(["--device=cpu", "--max_time=0.01"] if turn.rehearsal else ["--device=gpu"]),
        f"--logdir={turn.folder}",
        f"--budget={max(turn.left - OVERHEAD_SECONDS, turn.left / 2, 1):.0f}",
        f"--phase_timeout={phase_seconds:.0f}",
    ]
    status = turn.run(command, log, {"COLUMNS": "200"})
    if not (turn.folder / "latest" / store.RESULTS).exists():
        return store.Run({}, []), Result(False, processes.why_it_ended(status, log))
    run = store.load(turn.folder / "latest")
    parts = [summary.tally(run)] if run.rows else []
    if unfinished := [row for row in run.rows if row.unfinished and not row.time_ms]:
        parts.append(f"{len(unfinished)} ran out of time")
    if failed := [row for row in run.rows if row.failed]:
        parts.append(f"{failed[0].case} {failed[0].impl}: {(failed[0].message or '')[:100]}")
    elif status != 0:
        parts.append(processes.why_it_ended(status, log))
    return run, Result(status == 0 and not unfinished, "; ".join(parts))


def _timed(run: store.Run, headlines: Iterable[Headline]) -> list[tuple[Headline, Row]]:
    """Only a card's times are ever shown."""
    rows = {row.key: row for row in run.rows if row.status == "ok" and row.time_ms}
    keyed = [(one, rows.get(Key(one.suite, one.case, one.impl))) for one in headlines]
    return [(one, row) for one, row in keyed if row and run.context.get("card")]


def _figures(run: store.Run, headlines: Sequence[Headline]) -> list[str]:
    return [
        f"{one.title}: {numbers.duration(row.time_ms)}"
        + f", {numbers.ratio(row.speedup)} XLA" * bool(row.speedup)
        for one, row in _timed(run, headlines)
    ]


def _adding(result: Result, parts: Sequence[str]) -> Result:
    return Result(result.ok, "; ".join([result.line, *parts]))
