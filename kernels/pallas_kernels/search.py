"""What every op's heuristic shares: checking a config's fields, and ranking the candidates."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pallas_kernels.tuning import Config, ConfigError


class Refusal(ConfigError):
    """A candidate that cannot work. The smaller its `distance`, the nearer it came."""

    def __init__(self, message: str, distance: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.distance = distance


def refuse_any(faults: Iterator[str], *distance: int) -> None:
    if fault := next(faults, None):
        raise Refusal(fault, distance)


def rank[Plan](
    drafts: Iterable[Plan],
    finish: Callable[[Plan], Plan],
    cost: Callable[[Plan], Any],
    preferences: Sequence[Callable[[Plan], bool]] = (),
    group: Callable[[Plan], Any] = lambda plan: None,
) -> list[Plan]:
    """The drafts that `finish` does not refuse, the cheapest first. Ties keep their order.

    Each preference drops the plans that lack it, unless their whole group does. If no draft can
    work, the nearest one's refusal shows what the given fields rule out.
    """
    plans, refusals = [], []
    for draft in drafts:
        try:
            plans.append(finish(draft))
        except Refusal as refusal:
            refusals.append(refusal)
    if not plans:
        raise ConfigError(str(min(refusals, key=lambda refusal: refusal.distance)))
    for preferred in preferences:
        served = {group(plan) for plan in plans if preferred(plan)}
        plans = [plan for plan in plans if group(plan) not in served or preferred(plan)]
    return sorted(plans, key=cost)


def interleaved[Plan](plans: Sequence[Plan], family: Callable[[Plan], Any]) -> list[Plan]:
    """For the tuner: the best of each family comes before the second best of any."""
    seen: collections.Counter[Any] = collections.Counter()

    def rank_in_family(plan: Plan) -> int:
        seen[family(plan)] += 1
        return seen[family(plan)]

    return sorted(plans, key=rank_in_family)


def options(config: Config, name: str, *values: Any) -> tuple[Any, ...]:
    """The values to try for a field: these, unless the config sets it."""
    return values if getattr(config, name) is None else (getattr(config, name),)


def combinations(config: Config, fields: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Every choice of the fields' `options`."""
    for values in itertools.product(*(options(config, name, *x) for name, x in fields.items())):
        yield dict(zip(fields, values, strict=True))


def config_of(plan: Any, config_type: type) -> Config:
    """Fields that only another generation's plans have stay None."""
    names = (field.name for field in dataclasses.fields(config_type))
    return config_type(**{name: getattr(plan, name, None) for name in names})


def validate(config: Config, **allowed: Sequence[Any]) -> None:
    """Each field that is set must be among its `allowed` values, or else a positive integer."""
    for name, value in vars(config).items():
        choices = allowed.get(name)
        if choices is None:
            valid, expected = type(value) is int and value > 0, "a positive integer"
        else:
            valid = type(value) is type(choices[0]) and value in choices
            expected = f"{', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}"
            if isinstance(choices, range):
                expected = f"an integer from {choices[0]} to {choices[-1]}"
        if value is not None and not valid:
            raise ConfigError(f"{name} must be {expected}, not {value!r}")
