"""Writes an integer model as ONNX nodes in the QDQ form: the writer, its export and the emitters."""
