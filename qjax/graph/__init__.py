"""One static graph and its three readings: float, simulated and integer."""
