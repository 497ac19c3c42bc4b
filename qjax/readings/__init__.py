"""The three readings of a graph: float, simulated and integer, and the steps from one to the next."""
