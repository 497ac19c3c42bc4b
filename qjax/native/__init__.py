"""Optional C++ kernels for the CPU, behind `jax.ffi`. They stand in for whole nodes, and give XLA's bits."""
