"""Pallas kernels for NVIDIA Hopper that read like `jax.numpy`.

Only the names in `__all__` are public. Submodules may change in any release.
"""

from pallas_kernels.gemm.api import matmul
from pallas_kernels.gemm.config import MatmulConfig
from pallas_kernels.gemm.weights import QuantizedWeights, quantize
from pallas_kernels.targets import target
from pallas_kernels.tuning.cache import tuning_cache
from pallas_kernels.tuning.tunable import ConfigError

__all__ = [
    "ConfigError",
    "MatmulConfig",
    "QuantizedWeights",
    "matmul",
    "quantize",
    "target",
    "tuning_cache",
]
