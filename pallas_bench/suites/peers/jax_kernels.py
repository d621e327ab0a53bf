"""Access to the kernels that JAX ships in `jax.experimental.pallas.ops.gpu`."""

import importlib
import types

from pallas_bench.errors import Unsupported
from pallas_kernels.hardware import Card


def shipped(name: str) -> types.ModuleType:
    """Imports one of JAX's kernel modules. Only a row that runs the kernel pays for the import."""
    return importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")


def require_hopper(card: Card) -> None:
    if card.arch.family != "sm90":
        raise Unsupported(f"JAX's kernel needs a Hopper GPU, and {card.name} is {card.arch.name}")
