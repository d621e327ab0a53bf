"""Finds an op's kernel for a card, and the config to run it with."""

import contextlib
import contextvars
import dataclasses
import inspect
import pathlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pallas_kernels.hardware.cards import Card
from pallas_kernels.tuning import lookup
from pallas_kernels.tuning.source import source_hash
from pallas_kernels.tuning.tunable import Config, ConfigError, Prediction, Tunable, fields_of

type Plan = Any  # A problem, a card and a full config, which its `config` gives back.

_recorded: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("recorded")


@contextlib.contextmanager
def recording_problems() -> Iterator[list[Any]]:
    """Gives a list that gains each problem whose config is looked up, and not given, inside."""
    token = _recorded.set(problems := list[Any]())
    try:
        yield problems
    finally:
        _recorded.reset(token)


@dataclasses.dataclass(frozen=True)
class Call[Problem]:
    """The static part of a call. The card is in it because a VJP may be traced later."""

    problem: Problem
    card: Card
    config: Config | None = None


class NoKernelError(ConfigError, RuntimeError):
    """An op has no kernel for this generation of GPU."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """One generation's implementation of an op.

    Attributes:
      ranked: `(problem, card, config)` to the plans that have the config's fields, the best first.
      execute: `(plan, *operands)` runs one.
      backward: The same for its gradients, if it has kernels of their own.
      takes: `(problem, card)` to whether it should get this problem, unless a config names it.
      search_order: Reorders those plans for the tuner.
      neighbours: Changes to a good plan's fields that the cost model cannot judge.
    """

    ranked: Callable[[Any, Card, Config], Sequence[Plan]]
    execute: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    predict: Callable[[Plan], Prediction] | None = None
    takes: Callable[[Any, Card], bool] = lambda problem, card: True
    search_order: Callable[[Sequence[Plan]], Sequence[Plan]] = list
    neighbours: Callable[[Plan], Sequence[Mapping[str, Any]]] = lambda plan: ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """An op's kernels by `Arch.family`.

    Those under "sm80" and "portable" serve every generation that has none of its own, or whose own
    does not take the problem. A config whose `kernel` field is set asks for a family by name.
    """

    name: Callable[[Any], str]  # Of a problem's kernel, in tuning caches.
    config_type: type  # Its file lies in the op's folder.
    label: Callable[[Any, Config], str]  # A problem's config in a few characters.
    kernels: Mapping[str, Kernel]

    def kernel(self, problem: Any, card: Card, config: Config | None = None) -> Kernel:
        families = [x for x in (card.arch.family, "sm80", "portable") if x in self.kernels]
        named = getattr(config, "kernel", None)
        if families and named in (*families, None):
            taking = (family for family in families if self.kernels[family].takes(problem, card))
            # If none takes it, the first one's own refusal says why.
            return self.kernels[named or next(taking, families[0])]
        what = f"{named} kernel" if named else "kernel"
        raise NoKernelError(
            f"{self.name(problem)} has no {what} for {card.name}, which is {card.arch.name}"
        )

    def checked(self, config: Config | None) -> Config:
        if config is not None and not isinstance(config, self.config_type):
            wanted = self.config_type.__name__
            raise TypeError(f"config must be {wanted}, not {type(config).__name__}")
        return config or self.config_type()

    def plan(self, problem: Any, card: Card, config: Config | None = None) -> Plan:
        """Under the config's fields if it sets any, else a tuned config, else the heuristic's."""
        if not (given := fields_of(self.checked(config))):
            _recorded.get([]).append(problem)
        chosen, _ = lookup.choose(self.tunable(problem), card, given)
        return self.kernel(problem, card, chosen).ranked(problem, card, chosen)[0]

    def run(self, plan: Plan, *operands: Any) -> Any:
        return self.kernel(plan.problem, plan.card, plan.config).execute(plan, *operands)

    def tunable(self, problem: Any) -> Tunable:
        def ranked(card: Card, given: Mapping[str, Any]) -> Sequence[Plan]:
            known = [field.name for field in dataclasses.fields(self.config_type)]
            if unknown := sorted(set(given) - set(known)):
                name = self.config_type.__name__
                raise ConfigError(f"{name} has no field {unknown[0]!r}; it has {', '.join(known)}")
            config = self.config_type(**given)
            return self.kernel(problem, card, config).ranked(problem, card, config)

        def search_space(card: Card) -> list[Config]:
            plans = self.kernel(problem, card).search_order(ranked(card, {}))
            return [plan.config for plan in plans]

        def predict(card: Card, config: Config) -> Prediction:
            model = self.kernel(problem, card, config).predict
            assert model
            return model(ranked(card, vars(config))[0])

        def neighbours(card: Card, config: Config) -> list[Config]:
            found = []
            kernel = self.kernel(problem, card, config)
            for change in kernel.neighbours(ranked(card, vars(config))[0]):
                with contextlib.suppress(ConfigError):
                    found.append(ranked(card, vars(config) | dict(change))[0].config)
            return found

        return Tunable(
            kernel=self.name(problem),
            problem=problem.key,
            source=source_hash(pathlib.Path(inspect.getfile(self.config_type)).parent),
            config_type=self.config_type,
            heuristic=lambda card, given: ranked(card, given)[0].config,
            search_space=search_space,
            predict=predict if all(k.predict for k in self.kernels.values()) else None,
            neighbours=neighbours,
            label=lambda config: self.label(problem, config),
        )
