"""Makes JAX's CPU devices describe themselves as a card, so that GPU code takes its GPU path.

JAX and this project still see a CPU. JAX must go on compiling XLA's operations for it, and the
harness must never take the emulator for a card that it can time.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

from pallas_bench import compat
from pallas_kernels import ptxas
from pallas_kernels.hardware import Card

_SEE_THE_CPU = ("jax.", "jaxlib.", "pallas_bench.", "pallas_kernels.", "pallas_models.")
# These parts of JAX are tests and kernels like anyone else's.
_SEE_THE_CARD = ("jax._src.test_util.", "jax.experimental.pallas.ops.")


@contextlib.contextmanager
def described_as(card: Card) -> Iterator[None]:
    """Gives CPU devices the card's kind, compute capability, core count and shared memory."""
    values = {
        "compute_capability": "{}.{}".format(*card.arch.capability),
        "core_count": card.sms,
        "shared_memory_per_block_optin": card.arch.smem_bytes,
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disguised(jax.Device, "device_kind", card.device_kind))
        for name, value in values.items():
            stack.enter_context(_added(name, value))
        yield


@contextlib.contextmanager
def posing_as(card: Card) -> Iterator[None]:
    """Works as `described_as` does, and also makes the platform "gpu". It starts no back end."""
    major, minor, _ = map(int, (ptxas.version() or "0.0.0").split("."))
    cuda_version = 1000 * major + 10 * minor
    real_default_backend = jax.default_backend

    def default_backend() -> str:
        return "gpu" if _caller_sees_the_card() else real_default_backend()

    with (
        described_as(card),
        _disguised(jax.Device, "platform", "gpu"),
        _disguised(compat.Client, "platform", "gpu"),
        _disguised(compat.Client, "platform_version", f"cuda {cuda_version}"),
        mock.patch.object(jax, "default_backend", default_backend),
        compat.cpu_as_gpu_backend(),
        compat.cuda_runtime_version(cuda_version),
    ):
        yield


def _caller_sees_the_card() -> bool:
    """Returns whether the code that called this function's caller is to be shown a card."""
    module = f"{sys._getframe(2).f_globals.get('__name__')}."
    return module.startswith(_SEE_THE_CARD) or not module.startswith(_SEE_THE_CPU)


_REAL: dict[tuple[type, str], Callable[[Any], Any]] = {
    (jax.Device, "device_kind"): vars(jax.Device)["device_kind"].fget,
    (jax.Device, "platform"): vars(jax.Device)["platform"].fget,
    (compat.Client, "platform"): vars(compat.Client)["platform"].fget,
    (compat.Client, "platform_version"): vars(compat.Client)["platform_version"].fget,
}


def _disguised(owner: type, name: str, value: str) -> contextlib.AbstractContextManager[Any]:
    """Changes an attribute of JAX's devices or clients, for the code that is to see a card."""

    def read(instance: Any) -> Any:
        return value if _caller_sees_the_card() else _REAL[owner, name](instance)

    return mock.patch.object(owner, name, property(read))


def _added(name: str, value: object) -> contextlib.AbstractContextManager[Any]:
    """Gives CPU devices an attribute that only GPUs have."""

    def read(device: jax.Device) -> object:
        if device.platform != "cpu":
            raise AttributeError(name)  # Python then asks the device itself.
        return value

    return mock.patch.object(jax.Device, name, property(read), create=True)
