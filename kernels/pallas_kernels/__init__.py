"""Pallas kernels for NVIDIA GPUs that read like `jax.numpy`.

Only the names in `__all__` are public. Other submodules may change in any release.
"""

from pallas_kernels import ptxas as _ptxas
from pallas_kernels import reference
from pallas_kernels._jax import quiet_an_unused_cuda_plugin
from pallas_kernels.attention.api import attention, packed_attention
from pallas_kernels.attention.kv_cache import append_kv_cache
from pallas_kernels.attention.problem import AttentionConfig
from pallas_kernels.conv.api import conv2d
from pallas_kernels.conv.problem import ConvConfig
from pallas_kernels.flax import dot_general, flax_attention, promote_dtype
from pallas_kernels.hardware import target
from pallas_kernels.matmul.api import matmul
from pallas_kernels.matmul.checkpoints import from_awq, from_gptq
from pallas_kernels.matmul.formats import QuantizedWeights
from pallas_kernels.matmul.fusions import gated_matmul, mlp, norm_matmul, swiglu_matmul
from pallas_kernels.matmul.grouped.api import ragged_dot
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.quantize import quantize
from pallas_kernels.reduction.api import (
    LayerNorm,
    RMSNorm,
    cross_entropy,
    elementwise,
    layer_norm,
    max,
    norm_with_skip,
    rms_norm,
    softmax,
    sum,
)
from pallas_kernels.reduction.geometry import RowConfig
from pallas_kernels.tuning import ConfigError, tuning_cache

__all__ = [
    "AttentionConfig",
    "ConfigError",
    "ConvConfig",
    "LayerNorm",
    "MatmulConfig",
    "QuantizedWeights",
    "RMSNorm",
    "RowConfig",
    "append_kv_cache",
    "attention",
    "conv2d",
    "cross_entropy",
    "dot_general",
    "elementwise",
    "flax_attention",
    "from_awq",
    "from_gptq",
    "gated_matmul",
    "layer_norm",
    "matmul",
    "max",
    "mlp",
    "norm_matmul",
    "norm_with_skip",
    "packed_attention",
    "promote_dtype",
    "quantize",
    "ragged_dot",
    "reference",
    "rms_norm",
    "softmax",
    "sum",
    "swiglu_matmul",
    "target",
    "tuning_cache",
]

quiet_an_unused_cuda_plugin()
_ptxas.choose()
