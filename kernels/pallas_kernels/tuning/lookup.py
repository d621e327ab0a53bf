"""Picks a config: the caller's, then the tuning cache's, the shipped table's, the heuristic's."""

import pathlib
import warnings
from collections.abc import Mapping
from typing import Any

import jax

from pallas_kernels.hardware.cards import Card
from pallas_kernels.tuning import cache
from pallas_kernels.tuning.tunable import Config, ConfigError, Tunable, identity_of

# In the cache's format, and filled only from real cards.
TABLE = pathlib.Path(__file__).with_name("table.json")


class TuningWarning(UserWarning):
    """A stored config was passed over."""


def choose(tunable: Tunable, card: Card, given: Mapping[str, Any]) -> tuple[Config, str]:
    """The config, and where it came from."""
    if given:
        return tunable.complete(card, given), "given"
    for source, path in (("cache", cache.current_path()), ("table", TABLE)):
        try:
            if path and (entry := _find(tunable, card, path, exact=source == "cache")):
                return tunable.complete(card, entry.config), source
        except cache.CacheError as error:
            warnings.warn(f"{error}; ignoring it", TuningWarning, stacklevel=2)
        except ConfigError as error:
            message = f"{path} has a bad config for {tunable.kernel} {tunable.problem}: {error}"
            warnings.warn(message, TuningWarning, stacklevel=2)
    return tunable.complete(card, {}), "heuristic"


def entry_for(tunable: Tunable, card: Card, config: Config, time_ms: float) -> cache.Entry:
    return cache.Entry(
        card=card.name,
        kernel=tunable.kernel,
        problem=tunable.problem,
        config=identity_of(config),
        jax=jax.__version__,
        source=tunable.source,
        time_ms=time_ms,
    )


def _find(tunable: Tunable, card: Card, path: pathlib.Path, exact: bool) -> cache.Entry | None:
    wanted = (card.name, tunable.kernel, tunable.problem)
    matches = [e for e in cache.read(path) if (e.card, e.kernel, e.problem) == wanted]
    fresh = [e for e in matches if (e.jax, e.source) == (jax.__version__, tunable.source)]
    if exact and matches and not fresh:
        raise cache.CacheError(
            f"the entry in {path} for {tunable.kernel} {tunable.problem} is stale: it was tuned "
            "with another JAX or another version of the kernel (run --mode=tune again)"
        )
    return next(iter(fresh or matches), None)
