"""Reads JSON configs and safetensors files, sharded or not."""

import json
import os
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike

from pallas_models.io import files
from pallas_models.io.errors import InputError

FLOAT_TYPES = {"F64": jnp.float64, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}


def read_json(path: pathlib.Path) -> dict[str, Any]:
    text = files.read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON object")
    return document


def shard_names(folder: pathlib.Path, stem: str = "model") -> list[str]:
    index = folder / f"{stem}.safetensors.index.json"
    if not os.path.exists(index):
        return [f"{stem}.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise InputError(f"{index} has no weight_map of file names")
    if outside := [name for name in shards.values() if pathlib.PurePath(name).name != name]:
        raise InputError(f"{index} names {outside[0]}, which is not in its own folder")
    return sorted(set(shards.values()))


class Checkpoint:
    """The tensors of `<stem>.safetensors`, or of its shards. Opening one reads only headers."""

    def __init__(self, folder: pathlib.Path, stem: str = "model") -> None:
        self.folder = folder
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, safetensors.safe_open] = {}
        for name in shard_names(folder, stem):
            file = _open(folder / name)
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                self.shapes[key], self._files[key] = tuple(file.get_slice(key).get_shape()), file

    def check(self, name: str, shape: tuple[int, ...], integer: bool = False) -> DTypeLike:
        """Returns a tensor's type, or raises `InputError` if it is not of this shape and kind."""
        if name not in self.shapes:
            raise InputError(f"the weights in {self.folder} have no tensor {name}")
        if self.shapes[name] != tuple(shape):
            raise InputError(
                f"{name} in {self.folder} has shape {self.shapes[name]}; "
                f"its config says {tuple(shape)}"
            )
        types, kind = ({"I32": jnp.int32}, "int32") if integer else (FLOAT_TYPES, "float")
        if (dtype := self._files[name].get_slice(name).get_dtype()) not in types:
            raise InputError(f"{name} in {self.folder} is {dtype}; only {kind} values are read")
        return types[dtype]

    def read(self, name: str, shape: tuple[int, ...], integer: bool = False) -> np.ndarray:
        self.check(name, shape, integer)
        return self._files[name].get_tensor(name)


def _open(path: pathlib.Path) -> safetensors.safe_open:
    if not os.path.isfile(path):
        raise InputError(f"{path} is missing; only safetensors weights are read")
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is truncated or damaged ({error}); delete it and fetch it again"
        ) from None
