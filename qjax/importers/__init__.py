"""Ways in: JAX functions, ONNX, TFLite and the hub. They map to ops, and hold no quantization arithmetic."""
