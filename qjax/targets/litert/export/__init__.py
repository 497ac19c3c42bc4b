"""Writes an integer model as LiteRT's operators, one family a file."""
