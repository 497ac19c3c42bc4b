"""Ways in and out: JAX functions, ONNX, TFLite, the hub and our own file. They hold no arithmetic."""
