"""Experiments: metrics, comparisons, configs and their reports."""
