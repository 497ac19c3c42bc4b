"""Writes an integer model as LiteRT's operators: the writer, its export and the emitters."""
