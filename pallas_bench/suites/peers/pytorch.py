"""PyTorch rows, on the same inputs and device as JAX's. PyTorch is imported only to run them."""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.case import Impl
from pallas_bench.errors import Unsupported


@functools.cache
def installed() -> bool:
    return importlib.util.find_spec("torch") is not None


class Output:
    """A tensor that the clocks can wait for, as they do for a JAX array."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def block_until_ready(self) -> "Output":
        if self.tensor.is_cuda:
            _torch().cuda.synchronize()
        return self


def impl(fn: Callable[..., Any]) -> Impl:
    """Returns a row for `fn(torch, *tensors)`, whose first argument is the `torch` module."""
    return Impl(
        "torch",
        lambda *tensors: Output(fn(_torch(), *tensors)),
        kind="host",
        prepare=lambda *inputs: tuple(map(to_tensor, inputs)),
        finish=lambda output, *_: to_numpy(output.tensor),
        missing=None if installed() else 'PyTorch is not installed: pip install ".[torch]"',
    )


@functools.cache
def _torch() -> ModuleType:
    import torch

    # JAX uses tf32 and tunes its convolutions by default, so PyTorch does the same here.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    return torch


def to_tensor(x: jax.Array) -> Any:
    torch = _torch()
    on_gpu = next(iter(x.devices())).platform == "gpu"
    if on_gpu and not torch.cuda.is_available():
        raise Unsupported("this PyTorch cannot use the GPU")
    host = np.array(x)
    if x.dtype == jnp.bfloat16:
        tensor = torch.from_numpy(host.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(host)
    return tensor.cuda() if on_gpu else tensor


def to_numpy(tensor: Any) -> np.ndarray:
    torch, tensor = _torch(), tensor.cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()
