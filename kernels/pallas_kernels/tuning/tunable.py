"""What a kernel offers so that its config can be looked up, predicted and searched for."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pallas_kernels.hardware.cards import Card

type Config = Any  # An instance of a frozen dataclass whose fields are JSON scalars, enums or None.


class ConfigError(ValueError):
    """A config that cannot work for this problem. The message gives the numbers."""


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a cost model expects of a config. Never a measurement."""

    seconds: float
    limit: str
    slot_use: float
    bytes_moved: int | None = None  # Where the launch geometry gives an exact count.


@dataclasses.dataclass(frozen=True)
class Tunable:
    """One kernel on one problem.

    Attributes:
      kernel: With `problem`, the key under which a winner is stored.
      source: Changes when the kernel's code does, which makes stored winners stale.
      config_type: The config's dataclass.
      search_space: Configs that can work, the most promising first.
      heuristic: The best config with the given fields. By default, the first that is listed.
      neighbours: Variants of a good config that the cost model cannot tell apart from it.
      label: A config in a few characters, for tables.
    """

    kernel: str
    problem: str
    source: str
    config_type: type
    search_space: Callable[[Card], Sequence[Config]]
    heuristic: Callable[[Card, Mapping[str, Any]], Config] | None = None
    predict: Callable[[Card, Config], Prediction] | None = None
    neighbours: Callable[[Card, Config], Sequence[Config]] | None = None
    label: Callable[[Config], str] = lambda config: " ".join(map(str, fields_of(config).values()))

    def complete(self, card: Card, given: Mapping[str, Any]) -> Config:
        """Raises `ConfigError` if no config with the given fields can work."""
        if self.heuristic:
            return self.heuristic(card, given)
        options = self.search_space(card)
        exact = [config for config in options if given == identity_of(config)]
        partial = [config for config in options if given.items() <= fields_of(config).items()]
        try:
            return next(iter(exact + partial), None) or _with_fields(options, given)
        except (TypeError, ValueError) as error:
            raise ConfigError(str(error)) from error


def fields_of(config: Config) -> dict[str, Any]:
    """The fields that a config sets, as JSON can hold them: an enum goes by its name."""
    values = ((field.name, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {name: _plain(value) for name, value in values if value is not None}


def identity_of(config: Config) -> dict[str, Any]:
    """What `Tunable.complete` takes to give this config back, even if it sets no field."""
    return fields_of(config) or {"defaults": True}


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    return value if isinstance(value, int | float | str) else str(value)


def _with_fields(listed: Sequence[Config], given: Mapping[str, Any]) -> Config:
    """The first config with these fields, which are in the form that `fields_of` gives."""

    def restored(name: str, plain: Any) -> Any:
        known = [getattr(config, name, None) for config in listed]
        known += [one for x in known if isinstance(x, enum.Enum) for one in type(x)]
        return next((x for x in known if x is not None and _plain(x) == plain), plain)

    return dataclasses.replace(listed[0], **{k: restored(k, x) for k, x in given.items()})
