"""Runs a `.tflite` file in TFLite Micro, for `verify`."""

import math
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np

from qjax.errors import QjaxError, require
from qjax.targets.litert.file import interpreter as litert
from qjax.targets.litert.file.flatbuffer import CODES_SUFFIX, Subgraph
from qjax.targets.litert.file.serialize import pack, tensors_of
from qjax.targets.litert.session import LitertSession
from qjax.targets.litert_micro.interpreter import invoke, open_interpreter


def _check_shapes(content: bytes) -> None:
    """TFLite Micro trusts the stored shapes, and crashes on a wrong one. LiteRT works them out anew."""
    interpreter = litert.open_interpreter(content)
    stored = {detail["index"]: detail["shape"].tolist() for detail in interpreter.get_tensor_details()}
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:  # Other failures may be for a kernel that only TFLite Micro has.
        if "NumInputs" in str(error) or "NumOutputs" in str(error):
            raise
    for detail in interpreter.get_tensor_details():
        computed = detail["shape"].tolist()
        if math.prod(shape := stored.get(detail["index"], computed)) != math.prod(computed):
            raise ValueError(f"{detail['name']!r} is stored as {shape}, but is {computed}")


class MicroSession(LitertSession):
    """It runs a file at the shapes that it stores."""

    def __init__(self, path: Any) -> None:
        super().__init__(path)
        require("tflite_micro", "micro")
        try:
            _check_shapes(self._content)
        except (RuntimeError, ValueError) as error:
            raise QjaxError(f"{path} is damaged ({str(error).strip()}). Save or copy it again.") from error
        self.name = f"TFLite Micro {version('tflite-micro')}"
        self.input_shapes = [x.shape for x in self._subgraph.inputs]

    @cached_property
    def _interpreter(self) -> Any:
        return open_interpreter(self._subgraph, self._content)

    def capture(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        subgraph = self._subgraph
        interpreter = open_interpreter(subgraph, pack(subgraph), keep_tensors=True)
        invoke(interpreter, inputs, 0)
        computed = {tensor for operator in subgraph.operators for tensor in operator.outputs}
        return {
            x.name.removesuffix(CODES_SUFFIX): np.array(interpreter.GetTensor(index, 0)["tensor_data"])
            for index, x in enumerate(tensors_of(subgraph))
            if x in computed and x.scale is not None
        }

    def _run(self, part: Subgraph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            interpreter = self._interpreter if part is self._subgraph else open_interpreter(part, pack(part))
            return invoke(interpreter, inputs, len(part.outputs))
        except (RuntimeError, ValueError) as error:
            raise QjaxError(f"TFLite Micro cannot run {self._path}: {error}") from error
