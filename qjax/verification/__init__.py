"""Runs an exported file in its real runtime, beside the integer model."""
