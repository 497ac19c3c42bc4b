"""Our own model file."""
