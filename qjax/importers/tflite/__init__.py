"""Reads LiteRT's `.tflite` files."""
