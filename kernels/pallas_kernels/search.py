"""The search for a config, and the prediction of its time. All kernels share both.

A `Kernel` supplies its candidates, its checks and its costs. `search` ranks the candidates that
pass the checks, and the first of them is the default config.
"""

import abc
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from pallas_kernels.hardware import Card
from pallas_kernels.tuning import Config, ConfigError, Prediction, fields_of

# These figures are published ones. None has been fitted to our kernels on a card.
LAUNCH_SECONDS = 2e-6
SMEM_BYTES_PER_CYCLE = 128


class Plan(Protocol):
    """A problem on a card, with every field of the config chosen, and the sizes that follow."""

    @property
    def problem(self) -> Hashable: ...

    @property
    def card(self) -> Card: ...

    @property
    def config(self) -> Config: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """What a kernel's cost model says that one plan needs.

    Attributes:
      resources: The seconds that each resource is busy. They work at the same time.
      launch_seconds: The time for the kernel's launch, and for whatever XLA runs around it.
      slot_use: The share of the SMs' time that goes to useful work, and not to padding or to
        idling in the last wave.
      unhidden_share: Resources never overlap perfectly. This share of the time of all but the
        busiest one is added, so that of two plans with the same bound, the less busy one wins.
      unhidden_seconds: Any further time that nothing hides.
      bytes_moved: The memory traffic, where the launch geometry gives an exact count.
    """

    resources: Mapping[str, float]
    launch_seconds: float
    slot_use: float
    unhidden_share: float = 0.0
    unhidden_seconds: float = 0.0
    bytes_moved: int | None = None


def predict(costs: Costs) -> Prediction:
    """Adds up the busiest resource, a share of the others, and the launches."""
    bound = max(costs.resources.values())
    others = sum(costs.resources.values()) - bound
    unhidden = costs.unhidden_share * others + costs.unhidden_seconds
    limits = {**costs.resources, "launches": costs.launch_seconds}
    return Prediction(
        seconds=bound + unhidden + costs.launch_seconds,
        limit=max(limits, key=limits.__getitem__),
        slot_use=costs.slot_use,
        bytes_moved=costs.bytes_moved,
    )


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
      predicts: Whether it has `costs`, which users see as predictions. If not, it needs a `rank`.
    """

    family: str
    fields: Sequence[str] | None = None
    preferences: Sequence[Callable[[P], bool]] = ()
    execute: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    predicts = True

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

    def costs(self, plan: P) -> Costs:
        raise NotImplementedError(f"{type(self).__name__} has no cost model")

    def rank(self, plan: P) -> tuple[float, ...]:
        """Gives the key that plans are sorted by. By default, it is the predicted time."""
        return (predict(self.costs(plan)).seconds,)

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
