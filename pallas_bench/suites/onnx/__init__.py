"""The `onnx` suite: ONNX models in JAX and in ONNX Runtime."""
