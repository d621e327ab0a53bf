"""What the suites call each element type."""

from typing import Literal

from pallas_kernels.matmul import formats

# A float type's spelling in the names of cases.
SHORT_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}

# The tensor-core type that multiplies each element type. It is a case's `precision`.
PRECISION: dict[str, Literal["bf16", "f16", "tf32", "fp8", "int8"]] = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "tf32",
    "int8": "int8",
    **dict.fromkeys(formats.FP8, "fp8"),
}
