"""Neural-network quantization in JAX."""
