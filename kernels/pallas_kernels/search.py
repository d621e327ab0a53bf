"""The search for a config, and the cost model that predicts its time. All kernels share both.

A `Kernel` supplies its candidates, its checks, and the amounts of work in each of its launches.
`predict` turns those amounts into a time. `search` ranks the candidates that pass the checks, and
the first of them is the default config.
"""

import abc
import collections
import dataclasses
import functools
import itertools
import json
import pathlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pallas_kernels.hardware import Card
from pallas_kernels.tuning import Config, ConfigError, Prediction, fields_of

# Published figures and estimates that serve every generation. A rate is that of one SM.
SMEM_BYTES_PER_CYCLE = 128
LOAD_BYTES_PER_CYCLE = 64  # From L2.
STORE_BYTES_PER_CYCLE = 32
MMA_SYNC_FLOPS_PER_CYCLE = 2560  # Where the datasheet gives `wgmma`'s or `tcgen05`'s higher rate.
CLUSTER_SYNC_SECONDS = 0.2e-6
LOAD_LATENCY_SECONDS = 0.7e-6  # Tuned kernels hide it, so their times cannot be used to fit it.


class Constants(NamedTuple):
    """The fitted constants of one generation. benchmarks/published/cost_fit.py writes them.

    Attributes:
      launch_us: The fixed cost of a kernel: its launch, its first load and its last store.
      sm_speed: The SMs' speed under load, over the one that gives the card's sustained rate.
      hbm_share: The share of the card's sustained bandwidth that a typical kernel draws.
      hbm_ramp_us: The time that a kernel loses while its traffic to HBM builds up and dies down.
      unhidden_share: An SM's resources never overlap perfectly. This share of the time of all but
        the busiest one is added, so that of two plans with the same bound, the less busy one wins.
      queueing_share: The same for the SM, L2 and HBM, if they are equally busy. Queues shorten
        quickly with the load, so the added time falls with the square of a resource's.
      softmax_share: The share of a softmax that other warps' matmuls do not hide.
    """

    launch_us: float
    sm_speed: float
    hbm_share: float
    hbm_ramp_us: float
    unhidden_share: float
    queueing_share: float
    softmax_share: float


CONSTANTS_FILE = pathlib.Path(__file__).with_name("cost_constants.json")
CONSTANTS = {name: Constants(**x) for name, x in json.loads(CONSTANTS_FILE.read_text()).items()}


def generation(card: Card) -> str:
    """Names the entry of `CONSTANTS` for a card. A generation with none takes a similar one's."""
    if card.arch.family == "sm80":
        return "sm89" if card.arch.fp8 else "sm80"
    return "sm100" if card.arch.family == "sm100" else "sm90"


class Plan(Protocol):
    """A problem on a card, with every field of the config chosen, and the sizes that follow."""

    @property
    def problem(self) -> Hashable: ...

    @property
    def card(self) -> Card: ...

    @property
    def config(self) -> Config: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """The amounts of work in one launch, which may be ours or one of XLA's around it.

    Attributes:
      cycles: How long each of the busiest SM's resources works. They work at the same time.
      idle_cycles: How long they all wait, as for a barrier or for an epilogue that nothing hides.
      tail_cycles: How long it works after its last load has arrived, when the memory is idle.
      softmax_cycles: The arithmetic between its matmuls, which other warps' matmuls partly hide.
      loads: How many loads that SM waits for, one after another, while its resources work.
      idle_loads: How many it waits for with nothing else to do, apart from its first.
      load_bytes: The size of each of those loads. A large one takes longer to arrive whole.
      sm_bytes: What that SM loads in all.
      l2_bytes: What all SMs together load and store.
      hbm_bytes: The part of that which L2 does not hold.
      cluster_syncs: How many times a cluster's blocks all wait for each other.
      restarts: How many times all blocks end together and new ones start, which leaves the memory
        idle too. Each time has a launch's fixed cost.
    """

    cycles: Mapping[str, float] = dataclasses.field(default_factory=dict)
    idle_cycles: float = 0
    tail_cycles: float = 0
    softmax_cycles: float = 0
    loads: float = 0
    idle_loads: float = 0
    load_bytes: float = 0
    sm_bytes: float = 0
    l2_bytes: float = 0
    hbm_bytes: float = 0
    cluster_syncs: int = 0
    restarts: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """What one plan needs.

    Attributes:
      launches: The work of each launch. They run one after another.
      slot_use: The share of the SMs' time that goes to useful work, and not to padding or to
        idling in the last wave.
      bytes_moved: The memory traffic, where the launch geometry gives an exact count.
    """

    launches: Sequence[Work]
    slot_use: float
    bytes_moved: int | None = None


def tensor_cycles(card: Card, flops: float, *, mma_sync: bool = False) -> float:
    """Returns the cycles that one SM's tensor cores take for this many bf16 operations."""
    per_cycle = card.sustained_tflops * 1e12 / card.sms / card.sustained_hertz
    return flops / (min(per_cycle, MMA_SYNC_FLOPS_PER_CYCLE) if mma_sync else per_cycle)


def predict(costs: Costs, card: Card, constants: Constants | None = None) -> Prediction:
    """Adds up the launches, each of which takes its fixed cost and about its busiest resource."""
    constants = constants or CONSTANTS[generation(card)]
    limits: dict[str, float] = collections.defaultdict(float)
    for work in costs.launches:
        limit, seconds = _running_time(work, card, constants)
        limits[limit] += seconds + work.tail_cycles / (card.sustained_hertz * constants.sm_speed)
        fixed = constants.launch_us * 1e-6 + work.cluster_syncs * CLUSTER_SYNC_SECONDS
        limits["launches"] += (1 + work.restarts) * fixed
    return Prediction(
        seconds=sum(limits.values()),
        limit=max(limits, key=limits.__getitem__),
        slot_use=costs.slot_use,
        bytes_moved=costs.bytes_moved,
    )


def _running_time(work: Work, card: Card, constants: Constants) -> tuple[str, float]:
    """Returns the resource that binds a launch, and the launch's seconds without its fixed cost."""
    sm_limit, sm_seconds = _sm_time(work, card, constants)
    into_sm = work.sm_bytes / (LOAD_BYTES_PER_CYCLE * card.sustained_hertz)
    from_hbm = work.hbm_bytes / (card.sustained_gbps * 1e9 * constants.hbm_share)
    busy = {
        sm_limit: sm_seconds,
        "L2": max(work.l2_bytes / (card.l2_gbps * 1e9), into_sm),
        "HBM": from_hbm + min(from_hbm, constants.hbm_ramp_us * 1e-6),
    }
    limit = max(busy, key=busy.__getitem__)
    queueing = sum(x * x / busy[limit] for name, x in busy.items() if x and name != limit)
    return limit, busy[limit] + constants.queueing_share * queueing


def _sm_time(work: Work, card: Card, constants: Constants) -> tuple[str, float]:
    """Returns what binds the busiest SM, and its seconds if the memory keeps up."""
    cycle = 1 / (card.sustained_hertz * constants.sm_speed)
    busy = {name: cycle * cycles for name, cycles in work.cycles.items()}
    busy["load latency"] = work.loads * LOAD_LATENCY_SECONDS
    unhidden = constants.unhidden_share * (sum(busy.values()) - max(busy.values()))
    # A load can be used only once all of it has arrived.
    arriving = work.load_bytes / (LOAD_BYTES_PER_CYCLE * card.sustained_hertz)
    whole_load = LOAD_LATENCY_SECONDS + arriving
    busy["load latency"] = work.loads * whole_load
    limit = max(busy, key=busy.__getitem__)
    idle_cycles = work.idle_cycles + constants.softmax_share * work.softmax_cycles
    return limit, busy[limit] + unhidden + idle_cycles * cycle + work.idle_loads * whole_load


class Kernel[Problem, C: Config, P: Plan](abc.ABC):
    """One generation's implementation of an op, as the search and the tuner see it.

    Each method that ends in `_errors` yields messages for users. Only the first is read, so a
    later check may assume that the earlier ones passed.

    Attributes:
      family: The `Arch.family` that it is written for, which a config's `kernel` field can name.
      fields: The fields of the config that it has, or None if it has all of them.
      preferences: Tests of a plan. Each drops the plans that fail it, unless all of them do.
      execute: Takes a plan and the operands, and runs the kernel.
      backward: The same for the gradients, if they have kernels of their own.
    """

    family: str
    fields: Sequence[str] | None = None
    preferences: Sequence[Callable[[P], bool]] = ()
    execute: Callable[..., Any]
    backward: Callable[..., Any] | None = None

    def problem_errors(self, problem: Problem, card: Card) -> Iterator[str]:
        """Says why no config can run this problem. The op then tries a more general kernel."""
        yield from ()

    def given_errors(self, problem: Problem, card: Card, given: C) -> Iterator[str]:
        """Says which of the caller's fields no candidate can have."""
        for name in fields_of(given):
            if self.fields is not None and name not in ("kernel", *self.fields):
                yield (
                    f"the {self.family} kernel, which runs this on {card.name}, has no {name}; "
                    f"it has {', '.join(self.fields)}"
                )

    @abc.abstractmethod
    def candidates(self, problem: Problem, card: Card, given: C) -> Iterable[P]:
        """Gives the plans to consider. Each has the fields that `given` sets."""

    @abc.abstractmethod
    def config_errors(self, plan: P) -> Iterator[str]:
        """Says why a candidate cannot run."""

    def distance(self, plan: P) -> tuple[int, ...]:
        """Says how far a rejected candidate is from one that could run.

        This only chooses a message. If all candidates are rejected, the user sees the nearest
        one's error, which best shows what the caller's fields rule out.
        """
        return ()

    @abc.abstractmethod
    def costs(self, plan: P) -> Costs:
        """Gives the amounts of work in a plan's launches."""

    def prediction(self, plan: P) -> Prediction:
        return predict(self.costs(plan), plan.card)

    def rank(self, plan: P) -> tuple[float, ...]:
        """Gives the key that plans are sorted by. By default, it is the predicted time."""
        return (self.prediction(plan).seconds,)

    def preference_group(self, plan: P) -> Hashable:
        """A preference drops a plan only in favour of another one in the same group."""
        return None

    def reorder(self, plans: list[P]) -> list[P]:
        """Applies what the ranking cannot see. The first plan of the result is the default."""
        return plans

    def variety(self, plan: P) -> Hashable:
        """Groups plans that are much alike. The tuner tries one of each group before a second."""
        return None

    def tuning_order(self, plans: Sequence[P]) -> list[P]:
        """Puts the best plan of each variety before the second best of any."""
        seen: collections.Counter[Hashable] = collections.Counter()

        def place_in_variety(plan: P) -> int:
            seen[self.variety(plan)] += 1
            return seen[self.variety(plan)]

        return sorted(plans, key=place_in_variety)

    def neighbours(self, plan: P) -> Sequence[Mapping[str, Any]]:
        """Gives the tuner changes to a good plan's fields, which the cost model cannot judge."""
        return ()

    def modules(self, problem: Problem) -> list[str]:
        """Names the modules whose code the kernel is traced from. See `code_hash`."""
        return [function.__module__ for function in (self.execute, self.backward) if function]


@functools.lru_cache(maxsize=4096)
def search[Problem, C: Config, P: Plan](
    kernel: Kernel[Problem, C, P], problem: Problem, card: Card, given: C
) -> list[P]:
    """Returns the plans that can run and that have the fields which `given` sets, the best first.

    Raises `ConfigError` if there is none.
    """
    for errors in (kernel.problem_errors(problem, card), kernel.given_errors(problem, card, given)):
        if error := next(errors, None):
            raise ConfigError(error)
    candidates = list(dict.fromkeys(kernel.candidates(problem, card, given)))
    if not candidates:
        raise ConfigError(f"the {kernel.family} kernel has no config for this on {card.name}")
    plans = [plan for plan in candidates if not any(kernel.config_errors(plan))]
    if not plans:
        raise ConfigError(next(kernel.config_errors(min(candidates, key=kernel.distance))))
    for preferred in kernel.preferences:
        groups = {kernel.preference_group(plan) for plan in plans if preferred(plan)}
        plans = [
            plan for plan in plans if preferred(plan) or kernel.preference_group(plan) not in groups
        ]
    return kernel.reorder(sorted(plans, key=kernel.rank))


def with_first[P](first: P, plans: Sequence[P]) -> list[P]:
    """Moves one of the plans to the front."""
    return [first, *(plan for plan in plans if plan is not first)]


def options(given: Config, name: str, *values: Any) -> tuple[Any, ...]:
    """Returns the values to try for a field: these, unless the caller's config sets it."""
    return values if getattr(given, name) is None else (getattr(given, name),)


def combinations(given: Config, fields: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Yields every combination of the fields' `options`."""
    each = (options(given, name, *values) for name, values in fields.items())
    for values in itertools.product(*each):
        yield dict(zip(fields, values, strict=True))


def config_of[C: Config](plan: object, config_type: type[C]) -> C:
    """Reads a config off a plan. Fields that only another generation's plans have stay None."""
    names = (field.name for field in dataclasses.fields(config_type))
    return config_type(**{name: getattr(plan, name, None) for name in names})


def validate(config: Config, **allowed: Sequence[Any]) -> None:
    """Checks that each field that is set is among its `allowed` values, or a positive integer."""
    for name, value in vars(config).items():
        choices = allowed.get(name)
        if choices is None:
            valid, expected = type(value) is int and value > 0, "a positive integer"
        else:
            valid = type(value) is type(choices[0]) and value in choices
            *others, last = map(repr, choices)
            expected = f"{', '.join(others)} or {last}" if others else last
            if isinstance(choices, range):
                expected = f"an integer from {choices[0]} to {choices[-1]}"
        if value is not None and not valid:
            raise ConfigError(f"{name} must be {expected}, not {value!r}")
