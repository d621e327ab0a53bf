"""The grouped matmul's kernel for each generation."""

from pallas_kernels.core import Table
from pallas_kernels.ops.matmul.config import MatmulConfig, label
from pallas_kernels.ops.matmul.dispatch import with_fields
from pallas_kernels.ops.matmul.grouped.sm80 import heuristics as sm80
from pallas_kernels.ops.matmul.grouped.sm90 import heuristics as sm90

RAGGED_DOT = Table(
    name=lambda problem: "ragged_dot",
    config_type=MatmulConfig,
    label=lambda problem, config: label(config),
    kernels={
        "sm80": with_fields("sm80", sm80.KERNEL, *sm80.FIELDS),
        "sm90": with_fields("sm90", sm90.KERNEL, *sm90.FIELDS),
    },
)
