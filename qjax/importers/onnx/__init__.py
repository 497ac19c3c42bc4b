"""ONNX files. Importing a module of this package needs the optional package onnx."""

from qjax.errors import require

require("onnx", "onnx")
