"""Writes an integer model as ONNX nodes in the QDQ form, one family a file."""
