"""`--mode=tune`: finds the fastest config of every kernel that offers a search space.

A card times the candidates, and the winner is stored. Without a card they are ranked by their
predicted times, and nothing is stored.
"""

import abc
import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pallas_bench.errors import Unsupported, UsageError
from pallas_bench.execute import selection
from pallas_bench.execute.selection import Variant
from pallas_bench.execute.session import Session
from pallas_bench.results import Row, ranking
from pallas_bench.worker.rates import DISPATCH_MS
from pallas_kernels import tuning
from pallas_kernels.hardware import Card
from pallas_kernels.tuning import Config, ConfigError, Tunable, fields_of, identity_of, tuning_cache

FINALISTS = 3
PRUNE_RATIO = 1.5  # A config that is predicted to be this much slower than the best is not tried.
WALL_TIE = 1.02  # Wall times within this ratio count as equal.
DISPATCH_BOUND = 1.5  # A wall time this far above the device time is set by Python's dispatch.
COMPILE_BATCH = 8
TRIAL_SECONDS = 60  # For each phase of a trial.
SECONDS_PER_PROBLEM = 120
# After these shares of a problem's time, no new candidate is tried, and then no new neighbour.
TRIALS_END, NEIGHBOURS_END = 0.6, 0.8
NOT_STORED = "the best by prediction; only a measured winner is stored"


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
                kind = TimedSearch if session.planner.runs(variant.impl) else PredictedSearch
                found.setdefault(key, kind(session, variant, tunable))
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
class Search(abc.ABC):
    """The search for one kernel's best config on one problem."""

    CANDIDATES: ClassVar[int]  # How many configs it tries, unless `--tune_candidates` is given.

    session: Session
    variant: Variant
    tunable: Tunable
    trials: dict[str, tuple[Config, Row]] = dataclasses.field(default_factory=dict)

    @property
    def card(self) -> Card:
        return self.session.planner.card

    @property
    def outcome(self) -> Row:
        """The blank row that will say what the search found."""
        return self.session.planner.row(self.variant)

    @property
    def limit(self) -> int:
        return self.session.planner.options.tune_candidates or self.CANDIDATES

    def run(self, seconds: float) -> None:
        progress = self.session.progress
        steps = progress.done + self.limit + 1
        if stop := self.session.stop.reason:
            self._settle(self.outcome.stopped(stop))
        elif obstacle := self._obstacle():
            self._settle(self.outcome.ended("unsupported", obstacle))
        else:
            steps += self._search(prune(self.tunable, self.card, self.limit), seconds)
        progress.skip_to(steps)

    @abc.abstractmethod
    def _search(self, configs: Sequence[Config], seconds: float) -> int:
        """Records the trials and the outcome. Returns how many more configs it took on."""

    def _obstacle(self) -> str | None:
        try:
            self.tunable.search_space(self.card)
        except (Unsupported, ConfigError) as error:
            return str(error)
        return None

    def _variant(self, config: Config) -> Variant:
        return self.variant.fixing(identity_of(config))

    def _row(self, config: Config) -> Row:
        return self.session.planner.row(self._variant(config))

    def _compiled(self, configs: Sequence[Config], deadline: float) -> Iterator[tuple[Config, Row]]:
        """Yields each new config with its compiled row. The cores are idle whenever it yields."""
        planner = self.session.planner
        new = [config for config in configs if self._row(config).impl not in self.trials]
        for batch in itertools.batched(new, COMPILE_BATCH):
            if self.session.stop.reason or (self.trials and time.monotonic() > deadline):
                return
            builds = [planner.task("compile", self.variant, [self._row(c)]) for c in batch]
            compiled = {rows[0].impl: rows[0] for _, rows in self.session.host_pool.map(builds)}
            for config in batch:
                yield config, compiled[self._row(config).impl]

    def _add_candidate(self, config: Config, row: Row) -> None:
        row.config, row.config_label = fields_of(config), self.tunable.label(config)
        row.trial = "candidate"
        self.trials[row.impl] = config, row
        self._settle(row)

    def _as_outcome(self, row: Row) -> Row:
        return dataclasses.replace(row, impl=self.outcome.impl, variant_of=None, overrides=None)

    def _settle(self, row: Row) -> None:
        self.session.record(row)
        self.session.progress.advance([row])


class PredictedSearch(Search):
    """Ranks configs by their predicted times, and checks the best in the emulator."""

    CANDIDATES = 8

    def _search(self, configs: Sequence[Config], seconds: float) -> int:
        for config, row in self._compiled(configs, time.monotonic() + TRIALS_END * seconds):
            self._add_candidate(config, row)
        best = self._best_that_is_not_wrong()
        if stop := self.session.stop.reason:
            self._settle(self.outcome.stopped(stop))
        elif best:
            best = self._as_outcome(best)
            best.trial, best.message = "predicted_best", NOT_STORED
            self._settle(best)
        else:
            self._settle(self._without_a_ranking())
        return 0

    def _best_that_is_not_wrong(self) -> Row | None:
        for row in ranking.by_prediction(row for _, row in self.trials.values()):
            config, _ = self.trials[row.impl]
            checks = list(self.session.planner.checks(self._variant(config)))
            for _, (found,) in self.session.host_pool.map(checks):
                if not row.failed:
                    row.take_check(found)
            if row.checked_on and not row.failed:
                row.status, row.interpreted = "ok", True
            elif not checks:
                row.mark_unchecked("the emulator has no case to run for it")
            self.session.record(row)
            if not row.failed:
                return row
        return None

    def _without_a_ranking(self) -> Row:
        working = [row for _, row in self.trials.values() if not row.failed]
        working = [row for row in working if row.status != "unsupported"]
        if not working:
            return self.outcome.ended("error", "no config worked")
        row = working[0]
        refusal = row.prediction.get("refused") if row.prediction else None
        why = row.grave_code_fault or refusal or row.message or "; ".join(row.warnings)
        return self.outcome.ended("skipped", f"no config can be ranked without a card: {why}")


class TimedSearch(Search):
    """Times configs on the card, and stores the fastest in the tuning cache."""

    CANDIDATES = 24

    def _search(self, configs: Sequence[Config], seconds: float) -> int:
        start = time.monotonic()
        self._try(configs, start + TRIALS_END * seconds)
        neighbours: Sequence[Config] = ()
        if (ranked := self._ranked()) and self.tunable.neighbours:
            neighbours = self.tunable.neighbours(self.card, ranked[0])
            self.session.progress.expect(len(neighbours))
            self._try(neighbours, start + NEIGHBOURS_END * seconds)
        self._confirm()
        return len(neighbours)

    def _measure(self, configs: Sequence[Config]) -> list[Row]:
        task = self.session.planner.task("measure", self.variant, [*map(self._row, configs)])
        options = task.options
        if len(configs) == 1:  # A candidate that hangs must not take the whole budget.
            seconds = min(options.phase_timeout or math.inf, TRIAL_SECONDS)
            options = dataclasses.replace(options, phase_timeout=seconds)
        ((_, rows),) = self.session.device_pool.map([dataclasses.replace(task, options=options)])
        return rows

    def _try(self, configs: Sequence[Config], deadline: float) -> None:
        for config, built in self._compiled(configs, deadline):
            if self.trials and time.monotonic() > deadline:
                return
            if fault := built.grave_code_fault:
                row = self._row(config).ended("unsupported", f"dropped: {fault}")
            else:
                (row,) = self._measure([config])
            row.code, row.prediction = built.code, built.prediction
            self._add_candidate(config, row)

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
        won = self._as_outcome(winner)
        won.config_source, won.trial = "tuned", "winner"
        won.message = self._store(self.trials[winner.impl][0], won)
        self._settle(won)

    def _store(self, config: Config, row: Row) -> str:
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
