"""Pure functions from one float model to another."""
