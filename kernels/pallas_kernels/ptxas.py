"""Chooses the assembler for Mosaic's kernels, and refuses one that is known to be bad.

Mosaic takes the first `ptxas` on PATH when it first compiles, and keeps it for the life of the
process. It ignores the one that pip installed beside JAX, so a launcher for that one goes on PATH.
"""

import functools
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess

from pallas_kernels import _jax

ENVIRONMENT_VARIABLE = "PALLAS_KERNELS_PTXAS"
# That of CUDA 12.9.1. Those before CUDA 12.8 cannot assemble our Hopper kernels, and JAX reports
# that those from 12.8.0 to 12.9.0 miscompile its attention kernel.
OLDEST = (12, 9, 86)

_LAUNCHER = pathlib.Path(__file__).with_name("ptxas_launcher")
_LAUNCHED = "_PALLAS_KERNELS_CHOSEN_PTXAS"  # The launcher runs the program that this names.
# By CUDA's major version: the wheel that has ptxas, and its folder in the `nvidia` package.
_WHEELS = {13: ("nvidia-cuda-nvcc", "cu13"), 12: ("nvidia-cuda-nvcc-cu12", "cuda_nvcc")}
_TOOLKITS = ("/usr/local/cuda/bin", "/opt/cuda/bin")  # Where Mosaic looks after PATH.


class PtxasError(RuntimeError):
    """The assembler cannot be run, or cannot be trusted."""


def cuda_major() -> int | None:
    """The CUDA version of JAX's plugin, or None if no plugin is installed."""
    return next((n for n in _WHEELS if importlib.util.find_spec(f"jax_cuda{n}_plugin")), None)


@functools.cache
def choose() -> str | None:
    """Settles which ptxas Mosaic runs in this process, and returns its path.

    It is the one that `PALLAS_KERNELS_PTXAS` names, or else the wheel's, or else the system's.
    """
    if not (major := cuda_major()):
        return None
    folders = [x for x in os.get_exec_path() if os.path.basename(x) != _LAUNCHER.name]
    system = shutil.which("ptxas", path=os.pathsep.join([*folders, *_TOOLKITS]))
    if _jax.mosaic_has_lowered_a_kernel():  # Before this library was imported.
        return os.environ.get(_LAUNCHED, system)
    if not (path := os.environ.get(ENVIRONMENT_VARIABLE) or _in_wheel(major) or system):
        return None
    os.environ[_LAUNCHED] = os.path.abspath(shutil.which(path) or os.path.expanduser(path))
    os.environ["PATH"] = os.pathsep.join([str(_LAUNCHER), *folders])
    return os.environ[_LAUNCHED]


def _in_wheel(major: int) -> str | None:
    """Only the plugin's own CUDA version will do: a newer one makes code that drivers refuse."""
    spec = importlib.util.find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or []
    folders = [os.path.join(root, _WHEELS[major][1], "bin") for root in roots]
    return shutil.which("ptxas", path=os.pathsep.join(folders))


@functools.cache
def version() -> str | None:
    """What the chosen ptxas says that it is, such as "13.0.88". None if there is none."""
    if not (path := choose()):
        return None
    # Mosaic passes over a launcher that fails, so this asks by way of the launcher too.
    program = _LAUNCHER / "ptxas" if path == os.environ.get(_LAUNCHED) else path
    try:
        done = subprocess.run([program, "--version"], capture_output=True, text=True)
    except PermissionError:
        raise PtxasError(f"{program} is not executable; run `chmod +x` on it") from None
    except OSError as error:
        raise PtxasError(f"cannot run {program}: {error.strerror}") from None
    if done.returncode or not (found := re.search(r"\bV(\d+\.\d+\.\d+)\b", done.stdout)):
        raise PtxasError(f"{path} is not a working ptxas: `ptxas --version` names no version")
    return found[1]


@functools.cache
def require_supported() -> None:
    """Raises `PtxasError` if kernels would be assembled by a ptxas that is too old."""
    if not (found := version()) or tuple(map(int, found.split("."))) >= OLDEST:
        return
    if choose() != os.environ.get(_LAUNCHED):
        advice = "import pallas_kernels before any other Mosaic kernel is compiled"
    elif os.environ.get(ENVIRONMENT_VARIABLE):
        advice = f"unset {ENVIRONMENT_VARIABLE}, or name a newer one there"
    else:
        advice = f"run `pip install --upgrade {_WHEELS[cuda_major() or 13][0]}`"
    raise PtxasError(
        f"{choose()} is ptxas {found}, and those before {'.'.join(map(str, OLDEST))} (CUDA 12.9.1) "
        f"reject or miscompile Mosaic's kernels; {advice}"
    )
