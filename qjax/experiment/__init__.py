"""Comparisons of recipes, the configs that describe them, and their reports."""
