"""Makes JAX's CPU devices describe themselves as a card, so that GPU code takes its GPU path.

JAX and this project still see a CPU. JAX must go on compiling XLA's operations for it, and the
harness must never take the emulator for a card that it can time.
"""

import contextlib
from collections.abc import Iterator

from pallas_bench import compat
from pallas_kernels import ptxas
from pallas_kernels.hardware import Card

_SEE_THE_CPU = ("jax.", "jaxlib.", "pallas_bench.", "pallas_kernels.", "pallas_models.")
# These parts of JAX are tests and kernels like anyone else's.
_SEE_THE_CARD = ("jax._src.test_util.", "jax.experimental.pallas.ops.")


def described_as(card: Card, *, to_mosaic: bool) -> contextlib.AbstractContextManager[None]:
    """Gives JAX's devices the card's kind, compute capability, core count and shared memory.

    If Mosaic is told too, it refuses a kernel that needs more shared memory, as it does on a card.
    """

    def is_told(module: str) -> bool:
        return _sees_the_card(module) or (to_mosaic and module.startswith(compat.MOSAIC_MODULES))

    attributes = {
        "device_kind": card.device_kind,
        "compute_capability": "{}.{}".format(*card.arch.capability),
        "shared_memory_per_block_optin": card.arch.smem_bytes,
    }
    return compat.described_devices(attributes, card.sms, is_told)


@contextlib.contextmanager
def posing_as(card: Card) -> Iterator[None]:
    """Works as `described_as` does, and also makes the platform "gpu". It starts no back end."""
    major, minor, _ = map(int, (ptxas.version() or "0.0.0").split("."))
    with (
        described_as(card, to_mosaic=True),
        compat.cuda_platform(1000 * major + 10 * minor, _sees_the_card),
    ):
        yield


def _sees_the_card(module: str) -> bool:
    return f"{module}.".startswith(_SEE_THE_CARD) or not f"{module}.".startswith(_SEE_THE_CPU)
