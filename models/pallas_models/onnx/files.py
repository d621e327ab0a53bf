"""Finds and checks an ONNX file, and makes up inputs for it. Needs the extra `onnx`."""

import dataclasses
import math
import os
import pathlib

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from pallas_models.io import hub
from pallas_models.io.errors import InputError

USUAL_PATHS = ("onnx/model.onnx", "model.onnx")
HOW_TO_GO_ON = "pass --onnx_models=FILE.onnx, which needs no network"
MAX_BYTES = 2**31 - 1  # The largest size of a protocol buffer.
MAX_INPUT_VALUES = 2**28
SEQUENCE_LENGTH, IMAGE_SIDE, IMAGE_CHANNELS = 128, 224, 3


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    table_rows: int | None  # The rows of the smallest stored table that this input indexes.

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if "mask" in self.name.lower():
            return np.ones(self.shape, self.dtype)
        if self.dtype.kind == "f":
            return rng.standard_normal(self.shape).astype(self.dtype)
        return rng.integers(self.table_rows or 2, size=self.shape).astype(self.dtype)


def find(name: str) -> pathlib.Path:
    """Resolves a file, a folder, `owner/model` on the hub, or `owner/model/path.onnx` there."""
    path = pathlib.Path(os.path.expanduser(name))
    if os.path.isfile(path):
        return path
    source, wanted = name, list(USUAL_PATHS)
    if path.suffix.lower() == ".onnx" and not os.path.isdir(path):
        parts = name.split("/", 2)
        source, wanted = "/".join(parts[:2]), parts[2:]
        if not wanted or not hub.HUB_NAME.fullmatch(source) or os.path.exists(parts[0]):
            raise InputError(f"there is no file {name}")
    for relative in wanted:
        # The pattern also brings weights that lie beside the graph, such as model.onnx_data.
        if os.path.isfile(path := hub.folder(source, [f"{relative}*"], HOW_TO_GO_ON) / relative):
            return path
    raise InputError(f"{source} has no {' or '.join(wanted)}; give the path of its .onnx file")


def read_inputs(path: pathlib.Path) -> list[Input]:
    """Returns a model's inputs, after checking that its file and external weights are whole."""
    graph = _parse(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    if path.stat().st_size + sum(_outside_bytes(path, t) for t in stored.values()) > MAX_BYTES:
        raise InputError(f"{path} and its weights are larger than the limit of 2 GiB")
    inputs = [_input(path, info, graph, stored) for info in graph.input if info.name not in stored]
    if not inputs:
        raise InputError(f"{path} takes no input, so its result is a constant")
    if sum(math.prod(one.shape) for one in inputs) > MAX_INPUT_VALUES:
        raise InputError(f"{path} takes more than the limit of {MAX_INPUT_VALUES:,} input values")
    return inputs


def load(path: pathlib.Path) -> onnx.ModelProto:
    """Loads a model and its external weights, which onnx will not read through the hub's links."""
    model = _parse(path)
    for tensor in filter(external_data_helper.uses_external_data, model.graph.initializer):
        info = external_data_helper.ExternalDataInfo(tensor)
        with (path.parent / info.location).open("rb") as file:
            file.seek(info.offset or 0)
            tensor.raw_data = file.read(_outside_bytes(path, tensor))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def _parse(path: pathlib.Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of 2 GiB")
        data = path.read_bytes()
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer; fetch the model with `git lfs pull`")
        model = onnx.load_model_from_string(data)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(f"{path} is truncated, damaged or no ONNX model")
    return model


def _outside_bytes(path: pathlib.Path, tensor: onnx.TensorProto) -> int:
    """Checks a tensor, and returns how many of its bytes are stored in another file."""
    try:
        if not external_data_helper.uses_external_data(tensor):
            onnx.checker.check_tensor(tensor)
            return 0
        info = external_data_helper.ExternalDataInfo(tensor)
    except (ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    location = pathlib.PurePath(info.location)
    if location.is_absolute() or ".." in location.parts:
        raise InputError(f"{path} names {location}, which is not in its own folder")
    weights = path.parent / location
    left = weights.stat().st_size - (info.offset or 0) if os.path.isfile(weights) else 0
    if left < (info.length or 1):
        raise InputError(f"{weights}, which holds weights of {path.name}, is missing or truncated")
    return info.length or left


def _input(
    path: pathlib.Path,
    info: onnx.ValueInfoProto,
    graph: onnx.GraphProto,
    stored: dict[str, onnx.TensorProto],
) -> Input:
    """Describes one input, and picks a usual size for each axis that the model leaves open."""
    tensor = info.type.tensor_type
    known = tensor.elem_type in onnx.helper.get_all_tensor_dtypes()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else np.dtype(object)
    if dtype.kind not in "fiub" or not tensor.HasField("shape"):
        raise InputError(
            f"{path}: the input {info.name!r} must be a tensor of known rank that holds "
            "floats, integers or bools"
        )
    rank = len(tensor.shape.dim)
    images = rank == 4 and (dtype.kind == "f" or dtype == np.uint8)
    open_sizes = [IMAGE_CHANNELS, IMAGE_SIDE, IMAGE_SIDE] if images else [SEQUENCE_LENGTH] * rank
    if images and tensor.shape.dim[3].dim_value in (1, IMAGE_CHANNELS):  # Channels come last.
        open_sizes.reverse()
    shape = tuple(
        dim.dim_value if dim.dim_value > 0 else size
        for dim, size in zip(tensor.shape.dim, [1, *open_sizes], strict=False)
    )
    rows = [
        stored[node.input[0]].dims[0]
        for node in graph.node
        if node.op_type == "Gather" and node.input[1:] == [info.name] and node.input[0] in stored
        if stored[node.input[0]].dims and not any(attribute.i for attribute in node.attribute)
    ]
    return Input(info.name, shape, dtype, min(rows, default=None))
