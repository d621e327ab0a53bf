"""The public `conv2d`. Images and both kinds of channel may be split over devices."""

from typing import Any

from pallas_kernels.conv import api
from pallas_kernels.matmul.sharding import finished
from pallas_kernels.op import public
from pallas_kernels.sharding import Rule

_RESULT = ("batch", None, None, "outputs")
_OPERANDS = {
    "x": ("batch", None, None, "inputs"),
    "kernel": (None, None, "inputs", "outputs"),
    "bias": ("outputs",),
    "residual": _RESULT,
}


def _summed(over: tuple[str, ...], x: Any, kernel: Any, config: Any, **epilogue: Any) -> Any:
    return finished(over, api.conv2d(x, kernel, config=config), **epilogue)


conv2d = public(api.conv2d, lambda **_: Rule(_OPERANDS, _RESULT, _summed), list(_OPERANDS))
