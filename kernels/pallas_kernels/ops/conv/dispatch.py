"""The convolution's kernel for each generation."""

from pallas_kernels.core import Table
from pallas_kernels.ops.conv.config import SM80_FIELDS, TILE_FIELDS, ConvConfig, label
from pallas_kernels.ops.conv.sm80 import heuristics as sm80
from pallas_kernels.ops.conv.sm90 import heuristics as sm90
from pallas_kernels.ops.matmul.dispatch import with_fields

CONV = Table(
    name=lambda problem: "conv2d",
    config_type=ConvConfig,
    label=label,
    kernels={
        "sm80": with_fields("sm80", sm80.KERNEL, *SM80_FIELDS),
        "sm90": with_fields("sm90", sm90.KERNEL, *TILE_FIELDS, "tiling", "multicast"),
    },
)
