"""The ops as plain JAX programs, to check a kernel against and to time it against.

These functions check no arguments, and take any float type. To get an op's own checks and its
behaviour in every edge case, call the op under `target("xla")` instead.
"""

from pallas_kernels.attention.reference import append_kv_cache, attention, rope, split_heads
from pallas_kernels.conv.problem import reference as conv2d
from pallas_kernels.matmul.reference import epilogue, gate, matmul
from pallas_kernels.reduction.reference import cross_entropy, layer_norm, rms_norm, softmax

__all__ = [
    "append_kv_cache",
    "attention",
    "conv2d",
    "cross_entropy",
    "epilogue",
    "gate",
    "layer_norm",
    "matmul",
    "rms_norm",
    "rope",
    "softmax",
    "split_heads",
]
