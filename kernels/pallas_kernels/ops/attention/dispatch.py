"""Attention's kernel for each generation."""

from pallas_kernels.core import Table
from pallas_kernels.ops.attention.config import AttentionConfig, label
from pallas_kernels.ops.attention.sm80 import heuristics as sm80
from pallas_kernels.ops.attention.sm90 import heuristics as sm90

ATTENTION = Table(
    name=lambda problem: "attention",
    config_type=AttentionConfig,
    label=lambda problem, config: label(config),
    kernels={"sm80": sm80.KERNEL, "sm90": sm90.KERNEL},
)
