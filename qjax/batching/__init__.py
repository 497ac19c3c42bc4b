"""A user's data as checked batches for a graph."""
