"""What makes an op work under JAX's meshes and type settings."""

from pallas_kernels.core.transforms.compat import lenient_promotion
from pallas_kernels.core.transforms.public import as_array, public
from pallas_kernels.core.transforms.rule import Axes, Rule, numbered

__all__ = ["Axes", "Rule", "as_array", "lenient_promotion", "numbered", "public"]
