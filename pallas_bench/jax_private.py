"""The only module that touches JAX's private modules."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks


@contextlib.contextmanager
def raising_on_races() -> Iterator[None]:
    """JAX 0.11 only sets a flag on a race, and drops it when the next kernel starts."""
    detectors = []
    make = gpu_callbacks.GPURaceDetectionState

    def remember(*args: object, **kwargs: object) -> object:
        detectors.append(make(*args, **kwargs))  # type: ignore[arg-type]
        return detectors[-1]

    with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", remember):
        yield
    if any(detector.races_found for detector in detectors):
        raise RuntimeError("RACE DETECTED (log.txt names the two accesses)")


def reset_interpreter() -> None:
    """After a failure, the interpreter's state and the effects that it left are unusable."""
    gpu_callbacks.reset_gpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()
