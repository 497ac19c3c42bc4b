"""The graph that all else is written against: nodes, sizes, and the contracts of ops and targets."""
