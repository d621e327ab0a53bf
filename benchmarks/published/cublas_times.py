"""Reads the cuBLAS times that NVIDIA publishes in the `aiconfigurator-core` package.

Each is the time of `x @ w.T`, with `x` of shape (m, k) and `w` of shape (n, k), as SGLang's or
TensorRT-LLM's linear layer runs it through PyTorch. The package's vLLM rows are left out, because
they time weights that were never filled, on which a card draws less power and runs faster.
"""

import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

import numpy as np

# The package's folder for each of our cards.
SYSTEMS = {
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "a100": "a100_sxm",
    "l40s": "l40s",
    "b200": "b200_sxm",
    "gb200": "gb200",
    "b300": "b300_sxm",
    "gb300": "gb300",
}
# For each precision, the package's name for it and the frameworks that hand it to cuBLAS.
# SGLang has an FP8 kernel of its own.
_PRECISIONS = {"bf16": ("bfloat16", ("sglang", "trtllm")), "fp8": ("fp8", ("trtllm",))}


class Times(NamedTuple):
    """Arrays with one entry for each measurement. A shape appears once for each source."""

    m: np.ndarray
    n: np.ndarray
    k: np.ndarray
    seconds: np.ndarray
    source: np.ndarray  # The framework and its version, such as "sglang 0.5.14".

    def where(self, mask: np.ndarray) -> "Times":
        return Times(*(column[mask] for column in self))


@functools.cache
def read(card: str, precision: str = "bf16") -> Times:
    """Returns the times of a card in `SYSTEMS`, for "bf16" or "fp8".

    An FP8 time includes a kernel that first converts `x` from bf16. An A100 has no FP8 times.
    """
    from pyarrow import parquet

    dtype, frameworks = _PRECISIONS[precision]
    folder = _data_folder() / SYSTEMS[card] / "gemm"
    parts = []
    for framework in frameworks:
        for path in sorted(folder.glob(f"{framework}/*/gemm_perf.parquet")):
            table = parquet.read_table(path, filters=[("gemm_dtype", "=", dtype)])
            m, n, k, ms = (table[name].to_numpy() for name in ("m", "n", "k", "latency"))
            parts.append((m, n, k, ms / 1e3, np.full(len(m), f"{framework} {path.parent.name}")))
    return Times(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _data_folder() -> Path:
    # Finding the package, without importing it, spares us its dependencies.
    spec = importlib.util.find_spec("aiconfigurator_core")
    if not (spec and spec.origin):
        raise ModuleNotFoundError("the cuBLAS times need: pip install aiconfigurator-core pyarrow")
    return Path(spec.origin).parent / "systems" / "data"
