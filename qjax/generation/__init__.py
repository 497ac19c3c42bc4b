"""Text from a decoder, one token at a time."""
