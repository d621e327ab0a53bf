"""`--mode=tune`: finds the fastest config of every kernel that offers a search space."""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Sequence

from pallas_bench.case import stand_in_of
from pallas_bench.errors import Unsupported, UsageError
from pallas_bench.execute import planning, selection
from pallas_bench.execute.selection import Variant
from pallas_bench.execute.session import Session
from pallas_bench.results import Row
from pallas_bench.results.rows import Status
from pallas_bench.worker.rates import DISPATCH_MS
from pallas_kernels import tuning
from pallas_kernels.hardware import Card
from pallas_kernels.tuning import Config, ConfigError, Tunable, fields_of, identity_of, tuning_cache

CANDIDATES, REHEARSAL_CANDIDATES = 24, 2
FINALISTS = 3
PRUNE_RATIO = 1.5  # A config that is predicted to be this much slower than the best is not tried.
WALL_TIE = 1.02  # Wall times within this ratio count as equal.
DISPATCH_BOUND = 1.5  # A wall time this far above the device time is set by Python's dispatch.
COMPILE_BATCH = 8
TRIAL_SECONDS = 60  # For each phase of a trial.
SECONDS_PER_PROBLEM = 120
# After these shares of a problem's time, no new candidate is tried, and then no new neighbour.
TRIALS_END, NEIGHBOURS_END = 0.6, 0.8


def tune(session: Session, variants: Sequence[Variant]) -> None:
    # A resumed run keeps the searches that it finished.
    done_before = {row.key for row in session.recorder.run.rows if not row.unfinished}
    searches = [s for s in _searches(session, variants) if s.outcome.key not in done_before]
    session.progress.expect(sum(search.limit + 1 for search in searches))
    for done, search in enumerate(searches):
        left = session.stop.deadline - time.monotonic()
        search.run(SECONDS_PER_PROBLEM if math.isinf(left) else left / (len(searches) - done))


def check_tunable(variants: Sequence[Variant]) -> None:
    if not any(variant.impl.tunable for variant in variants):
        raise UsageError("--mode=tune: no chosen implementation offers a search space")


def _searches(session: Session, variants: Sequence[Variant]) -> list["Search"]:
    """Returns one search for each kernel and problem, however many variants share them."""
    found: dict[tuple[str, str], Search] = {}
    for of_case in selection.by_case(variants):
        # An `Impl` that fixes no config field is preferred, since a winner applies to it.
        for variant in sorted(of_case, key=lambda variant: bool(variant.impl.config)):
            if tunable := variant.impl.tunable:
                key = tunable.kernel, tunable.problem
                found.setdefault(key, Search(session, variant, tunable))
    return list(found.values())


def prune(tunable: Tunable, card: Card, limit: int) -> list[Config]:
    """Returns at most `limit` configs, leaving out those that the cost model finds far slower."""
    configs = list(tunable.search_space(card))
    if tunable.predict:
        seconds = [tunable.predict(card, config).seconds for config in configs]
        slowest = max(PRUNE_RATIO * min(seconds), seconds[0])  # The default is always tried.
        configs = [config for config, s in zip(configs, seconds, strict=True) if s <= slowest]
    return configs[:limit]


def pick_winner(finalists: Sequence[Row]) -> Row | None:
    """Returns the finalist with the best wall time, which includes the gaps between launches.

    Device time breaks a tie. Finalists also count as tied if Python's dispatch sets their wall
    times, since dispatch takes about as long for every config and hides any smaller difference.
    """
    timed = [row for row in finalists if row.time_ms and row.wall_ms]
    times = [(row.wall_ms or 0, row.time_ms or 0) for row in timed]
    fastest = min((wall for wall, _ in times), default=0)
    near = min(DISPATCH_MS, DISPATCH_BOUND * fastest)
    dispatching = [wall for wall, ms in times if DISPATCH_BOUND * ms < wall <= near]
    tie = WALL_TIE * max([fastest, *dispatching])
    tied = (row for row in timed if (row.wall_ms or 0) <= tie)
    return min(tied, key=lambda row: row.time_ms or 0, default=None)


@dataclasses.dataclass
class Search:
    """The search for one kernel's best config on one problem."""

    session: Session
    variant: Variant
    tunable: Tunable
    trials: dict[str, tuple[Config, Row]] = dataclasses.field(default_factory=dict)

    @property
    def rehearsal(self) -> bool:
        """Whether there is no card. The search then runs in the emulator, and stores nothing."""
        return not self.session.planner.runs(self.variant.impl)

    @property
    def card(self) -> Card:
        return self.session.planner.card

    @property
    def outcome(self) -> Row:
        return self._row(None)

    @property
    def limit(self) -> int:
        default = REHEARSAL_CANDIDATES if self.rehearsal else CANDIDATES
        return self.session.planner.options.tune_candidates or default

    def run(self, seconds: float) -> None:
        start, card = time.monotonic(), self.card
        steps_before = self.session.progress.done
        if stop := self.session.stop.reason:
            self._settle(self.outcome.stopped(stop))
        elif obstacle := self._obstacle():
            self._settle(self.outcome.ended(*obstacle))
        else:
            self._try(prune(self.tunable, card, self.limit), start + TRIALS_END * seconds)
            if (ranked := self._ranked()) and self.tunable.neighbours and not self.rehearsal:
                neighbours = self.tunable.neighbours(card, ranked[0])
                self.session.progress.expect(len(neighbours))
                steps_before += len(neighbours)
                self._try(neighbours, start + NEIGHBOURS_END * seconds)
            self._confirm()
        self.session.progress.skip_to(steps_before + self.limit + 1)

    def _obstacle(self) -> tuple[Status, str] | None:
        """Returns the status and the message of a search that cannot start."""
        try:
            self.tunable.search_space(self.card)
        except (Unsupported, ConfigError) as error:
            return "unsupported", str(error)
        if not self.rehearsal:
            return None
        if not planning.can_interpret(self.variant.case):
            return "skipped", "no card, and too large to rehearse"
        gap = planning.interpreter_gap(self.variant.impl, self.card)
        if gap or not self.variant.impl.interpret:
            return "unsupported", f"no card, and {gap or 'it is not run without one'}"
        return None

    def _row(self, config: Config | None, full_size: bool = False) -> Row:
        """Returns the blank row of one trial, or without a config the row of the outcome.

        A rehearsal compiles at `full_size`, but runs on the case's stand-in.
        """
        variant = self.variant if config is None else self.variant.fixing(identity_of(config))
        if full_size or not self.rehearsal:
            return self.session.planner.row(variant)
        return self.session.planner.row(variant, stand_in_of(variant.case), interpreted=True)

    def _measure(self, configs: Sequence[Config]) -> list[Row]:
        task = self.session.planner.task("measure", self.variant, [*map(self._row, configs)])
        options = dataclasses.replace(task.options, time_interpreted=self.rehearsal)
        if self.rehearsal:
            options = dataclasses.replace(options, benchmark_repetitions=1)
        elif len(configs) == 1:  # A candidate that hangs must not take the whole budget.
            seconds = min(options.phase_timeout or math.inf, TRIAL_SECONDS)
            options = dataclasses.replace(options, phase_timeout=seconds)
        pool = self.session.host_pool if self.rehearsal else self.session.device_pool
        ((_, rows),) = pool.map([dataclasses.replace(task, options=options)])
        return rows

    def _try(self, configs: Sequence[Config], deadline: float) -> None:
        """Compiles a batch of candidates on all cores, and then times them with the cores idle."""
        planner = self.session.planner
        new = [c for c in configs if self._row(c).impl not in self.trials]
        for batch in itertools.batched(new, COMPILE_BATCH):
            if self.session.stop.reason or (self.trials and time.monotonic() > deadline):
                return
            blanks = [self._row(config, full_size=True) for config in batch]
            builds = [planner.task("compile", self.variant, [blank]) for blank in blanks]
            compiled = {rows[0].impl: rows[0] for _, rows in self.session.host_pool.map(builds)}
            for config in batch:
                if self.trials and time.monotonic() > deadline:
                    return
                blank = self._row(config)
                built = compiled[blank.impl]
                if built.code_fault:
                    row = blank.ended("unsupported", f"dropped: {built.code_fault}")
                else:
                    (row,) = self._measure([config])
                row = dataclasses.replace(
                    row, code=built.code, prediction=built.prediction, config=fields_of(config)
                )
                row.config_label, row.trial = self.tunable.label(config), "candidate"
                self.trials[row.impl] = config, row
                self._settle(row)

    def _ranked(self) -> list[Config]:
        """Returns the configs that have been timed, the fastest first."""
        timed = [(config, row) for config, row in self.trials.values() if row.time_ms]
        # If the profiler failed in some trials, only the wall clock is common to all of them.
        one_clock = len({row.clock for _, row in timed}) == 1
        timed.sort(key=lambda trial: (trial[1].time_ms if one_clock else trial[1].wall_ms) or 0)
        return [config for config, _ in timed]

    def _confirm(self) -> None:
        """Races the best few and the default in alternating rounds, and stores the winner."""
        outcome, ranked = self.outcome, self._ranked()
        if not ranked:
            ended = self.session.stop.reason
            self._settle(
                outcome.stopped(ended) if ended else outcome.ended("error", "no config worked")
            )
            return
        default, _ = next(iter(self.trials.values()))
        finalists = [c for i, c in enumerate(ranked) if i < FINALISTS or c == default]
        rows = self._measure(finalists)
        for row in rows:
            config, first = self.trials[row.impl]
            if row.status != "skipped":
                row.code, row.prediction, row.trial = first.code, first.prediction, "finalist"
                self.trials[row.impl] = config, row
                self.session.record(row)
        if not (winner := pick_winner(rows)):
            failure = rows[0]
            self._settle(outcome.ended(failure.status, f"no finalist confirmed: {failure.message}"))
            return
        won = dataclasses.replace(winner, impl=outcome.impl, config_source="tuned", trial="winner")
        won.variant_of = won.overrides = None
        won.message = self._store(self.trials[winner.impl][0], won)
        self._settle(won)

    def _store(self, config: Config, row: Row) -> str:
        if self.rehearsal:
            return "a rehearsal without a card: nothing is stored"
        flag = self.session.planner.options.tuning_cache
        with tuning_cache(flag) if flag else contextlib.nullcontext():
            path = tuning.cache_path()
        if not path:
            return "not stored: the tuning cache is off"
        entry = tuning.entry_for(self.tunable, self.card, config, row.time_ms or 0)
        try:
            if moved := tuning.store_entry(path, entry):
                row.warnings = [*row.warnings, f"the cache was damaged, and is kept as {moved}"]
        except (OSError, tuning.CacheError) as error:
            row.status = "error"
            return f"could not store the winner: {error}"
        return f"stored in {path}"

    def _settle(self, row: Row) -> None:
        self.session.record(row)
        self.session.progress.advance([row])
