"""Lets one process compile for several generations.

Mosaic keeps the generation of the first kernel that it compiles, and names it in every later call
of ptxas. So it is made to find a `ptxas` that takes the generation from the PTX instead.
"""

import atexit
import functools
import os
import pathlib
import shlex
import shutil
import tempfile

from pallas_bench import compat

# XLA's own calls pass through unchanged.
_WRAPPER = r"""#!/bin/sh
target=
if [ -f "$1" ] && grep -q '^\.visible \.entry .*_mosaic_gpu_kernel' "$1"; then
  target=$(sed -n 's/^\.target \(sm_[0-9a-z]*\).*/\1/p' "$1")
fi
for word; do
  shift
  case $word in -arch=*) [ "$target" ] && word=-arch=$target;; esac
  set -- "$@" "$word"
done
exec {ptxas} "$@"
"""


def tool(name: str) -> str | None:
    return shutil.which(name, path=f"{compat.cuda_folder()}/bin") or shutil.which(name)


def environment() -> dict[str, str]:
    """Variables to compile under."""
    return {"PATH": os.pathsep.join([*_wrapper_folder(), os.environ.get("PATH", os.defpath)])}


@functools.cache
def _wrapper_folder() -> list[str]:
    """None if there is no ptxas. Mosaic remembers the path, so it lasts as long as the process."""
    if not (ptxas := shutil.which("ptxas") or tool("ptxas")):  # The order in which XLA looks.
        return []
    folder = tempfile.mkdtemp(prefix="pallas_bench_ptxas_")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    wrapper = pathlib.Path(folder, "ptxas")
    wrapper.write_text(_WRAPPER.format(ptxas=shlex.quote(os.path.abspath(ptxas))))
    wrapper.chmod(0o700)
    return [folder]
