"""Tuned array kernels: integer and float products, and rescaling."""
