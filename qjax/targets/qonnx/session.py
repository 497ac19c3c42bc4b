"""A QONNX file in the executor of the `qonnx` package, as `verify` runs it."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

from qjax.errors import QjaxError, require
from qjax.targets.onnxruntime.ports import fed_inputs, onnx
from qjax.targets.qonnx import FLOAT_NODES_KEY
from qjax.targets.sessions import EdgeGrid, Session


class QonnxSession(Session):
    def __init__(self, path: Path) -> None:
        wrapper = require("qonnx.core.modelwrapper", "qonnx").ModelWrapper
        self._execute = require("qonnx.core.onnx_exec", "qonnx").execute_onnx
        self.path, self.name = path, f"qonnx {version('qonnx')}"
        try:
            self._model = wrapper(path.read_bytes())
            self.float_nodes = json.loads(self._model.get_metadata_prop(FLOAT_NODES_KEY) or "[]")
            self._inputs = fed_inputs(self._model.graph)
            types = [value.type.tensor_type for value in self._inputs]
            self.input_dtypes = [onnx.helper.tensor_dtype_to_np_dtype(own.elem_type) for own in types]
        except Exception as error:  # neither protobuf's errors nor qonnx's share a narrower base
            raise QjaxError(f"{self.name} cannot open {path}: {error}. Save the model again.") from error
        self.input_shapes = [tuple(dim.dim_value or None for dim in own.shape.dim) for own in types]

    def grids(self) -> list[EdgeGrid | None]:
        return []

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        tensors = self.capture(inputs)
        return [tensors[value.name] for value in self._model.graph.output]

    def capture(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        feed = {value.name: x for value, x in zip(self._inputs, inputs, strict=True)}
        try:
            return self._execute(self._model, feed, return_full_exec_context=True)
        except Exception as error:
            raise QjaxError(f"{self.name} cannot run {self.path}: {error}") from error
