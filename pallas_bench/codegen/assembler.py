"""Finds CUDA's assembler and disassembler, and checks that this machine can compile with them."""

import functools
import importlib.metadata
import os
import pathlib
import shutil
import subprocess

from pallas_bench import compat
from pallas_bench.codegen.machine_code import DumpError
from pallas_bench.errors import UsageError
from pallas_kernels import ptxas


def tool(name: str) -> str | None:
    """Returns the path of a CUDA tool.

    For ptxas, it is the one that Mosaic runs. Any other tool is JAX's own, or else the system's.
    """
    if name == "ptxas":
        return ptxas.choose()
    folders = [f"{compat.cuda_folder()}/bin", *os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def run(name: str, *arguments: str | pathlib.Path) -> subprocess.CompletedProcess[str]:
    """Runs a CUDA tool, and raises `DumpError` if it is missing or fails."""
    if not (path := tool(name)):
        raise DumpError(f"{name} was not found; the inspect extra brings it")
    done = subprocess.run([path, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise DumpError(f"{name} failed: {done.stderr.strip()}")
    return done


def disassembler_variables() -> dict[str, str]:
    """Returns the environment under which Mosaic finds nvdisasm. It looks in only one folder."""
    if not (path := tool("nvdisasm")):
        return {}
    return {"MOSAIC_GPU_CUDA_ROOT": str(pathlib.Path(path).resolve().parents[1])}


@functools.cache
def require_supported() -> None:
    """Refuses, in one message, an installation on which every Pallas row would fail."""
    if not (major := ptxas.cuda_major()):
        return
    plugin, jaxlib = map(importlib.metadata.version, (f"jax-cuda{major}-plugin", "jaxlib"))
    if plugin != jaxlib:
        raise UsageError(
            f"jax-cuda{major}-plugin is {plugin}, but jaxlib is {jaxlib}; run "
            f'`pip install "jax[cuda{major}-local]=={jaxlib}"` to make them match'
        )
    try:
        ptxas.require_supported()
    except ptxas.PtxasError as error:
        raise UsageError(str(error)) from None
