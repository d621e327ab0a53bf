"""Keeps subnormal floats while a launch runs, as a card does for instructions without `.ftz`."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

_DEFAULT_ENVIRONMENT = ctypes.c_void_p(-1)  # FE_DFL_ENV, in <fenv.h>.
_ENVIRONMENT_BYTES = 64  # An fenv_t has 32 on x86-64, and 8 on Arm.


@functools.cache
def _libm() -> ctypes.CDLL:
    return ctypes.CDLL("libm.so.6")


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Puts this thread's floating-point unit in its default mode.

    XLA sets it to flush subnormals to zero, and JAX 0.11 leaves it so during a callback.
    """
    saved = ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    _libm().fegetenv(saved)
    _libm().fesetenv(_DEFAULT_ENVIRONMENT)
    try:
        yield
    finally:
        _libm().fesetenv(saved)
