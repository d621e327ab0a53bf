"""Runs an ONNX model in JAX, by jaxonnxruntime, and in ONNX Runtime. Needs the extra `onnx`."""

import warnings
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jaxonnxruntime import call_onnx, config_class
from jaxonnxruntime.core.handler import Handler
from onnx import numpy_helper, version_converter

CPU = "CPUExecutionProvider"
REMOTE = "AzureExecutionProvider"  # It calls services, and leaves ordinary operators to the CPU.
OPSETS = range(13, 20)  # jaxonnxruntime has each operator in only some of these.
INT32 = np.iinfo(np.int32)
ONLY_FATAL = 4


class CannotRun(Exception):
    """One back end cannot run this model. Another may."""


def providers() -> list[str]:
    return [name for name in onnxruntime.get_available_providers() if name != REMOTE]


def in_onnx_runtime(
    model: onnx.ModelProto, provider: str, threads: int, optimize: bool = True
) -> Callable[[Mapping[str, np.ndarray]], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, ONLY_FATAL
    # Idle threads would spin on into the next implementation's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [provider], enable_fallback=False
        )
    except Exception as error:  # Its errors share no narrower base.
        raise CannotRun(f"ONNX Runtime cannot load it: {_gist(error)}") from None
    if provider not in session.get_providers():
        raise CannotRun(f"ONNX Runtime could not start its {provider}")
    if others := [out.name for out in session.get_outputs() if not _is_numeric(out.type)]:
        raise CannotRun(f"its output {others[0]!r} is no tensor of numbers, so can't be checked")

    def run(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(None, inputs)
        except Exception as error:
            raise CannotRun(f"ONNX Runtime fails on the made-up inputs: {_gist(error)}") from None

    return run


def in_jax(
    model: onnx.ModelProto, sample: Mapping[str, np.ndarray]
) -> Callable[..., list[jax.Array]]:
    """Converts a model to a JAX function of inputs that are shaped as those in `sample`.

    Any value that decides a shape is fixed at what it is for `sample`.
    """
    model = _at_a_known_opset(model)
    _adapt(model.graph)
    try:
        with (
            config_class.jaxort_only_allow_initializers_as_static_args(False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "Explicitly requested dtype")  # 64 bits become 32.
            fn, weights = call_onnx.call_onnx_model(
                model, {name: jnp.asarray(values) for name, values in sample.items()}
            )
    except Exception as error:  # An unknown attribute can raise any type of error.
        raise CannotRun(f"jaxonnxruntime cannot convert it: {_gist(error)}") from None
    return lambda *inputs: fn(weights, dict(zip(sample, inputs, strict=True)))


def _at_a_known_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy in the nearest opset at which jaxonnxruntime has all of its operators."""
    own = next((entry.version for entry in model.opset_import if not entry.domain), OPSETS[0])
    opsets = sorted({own, *OPSETS}, key=lambda opset: (opset < own, abs(opset - own)))
    lacking = {opset: _lacking(model, opset) for opset in opsets}
    for opset in (opset for opset in opsets if not lacking[opset]):
        try:
            converted = version_converter.convert_version(model, opset)
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError):
            continue
        if not _lacking(converted, opset):
            return converted
    if never := set.intersection(*lacking.values()):
        raise CannotRun(f"jaxonnxruntime has no {', '.join(sorted(never))}")
    raise CannotRun(
        f"jaxonnxruntime has no {', '.join(sorted(lacking[own]))} at opset {own}, "
        "and converting to another failed"
    )


def _lacking(model: onnx.ModelProto, opset: int) -> set[str]:
    known = {
        (handler.DOMAIN, handler.OP_TYPE)
        for handler in Handler.__subclasses__()
        if hasattr(handler, f"version_{handler.get_since_version(opset)}")
    }
    used = {(node.domain, node.op_type) for node in model.graph.node}
    return {".".join(filter(None, operator)) for operator in used - known}


def _adapt(graph: onnx.GraphProto) -> None:
    """Changes a graph in place to meet the assumptions that jaxonnxruntime does not check."""
    for index, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{index}"  # It tells nodes apart by name, which is optional.
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == onnx.TensorProto.INT64:
            # In JAX's 32 bits, the largest int64, which means "to the end", would wrap to -1.
            values = np.asarray(numpy_helper.to_array(tensor).clip(INT32.min, INT32.max))
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _is_numeric(type_name: str) -> bool:
    return type_name.startswith("tensor(") and type_name != "tensor(string)"


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
