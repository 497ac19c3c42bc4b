"""Runs a `.tflite` file in LiteRT's reference kernels, for `verify`."""

from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.targets.litert.file.detection import without_stale_rows
from qjax.targets.litert.file.edges import fold_edges
from qjax.targets.litert.file.flatbuffer import CODES_SUFFIX, Subgraph, parse
from qjax.targets.litert.file.guards import SOFTMAX_SUM_LIMIT, can_abort, fold_guards
from qjax.targets.litert.file.interpreter import invoke, open_interpreter
from qjax.targets.litert.file.serialize import pack
from qjax.targets.sessions import EdgeGrid, Session


class LitertSession(Session):
    """A file in `BUILTIN_REF`."""

    def __init__(self, path: Path) -> None:
        self._path, self._subgraph, self._content = path, parse(path), path.read_bytes()
        self.name = f"LiteRT {version('ai-edge-litert')} (BUILTIN_REF)"
        for operator in (operator for operator in self._subgraph.operators if not operator.outputs):
            raise QjaxError(
                f"{path} is damaged, or not this model's file: its {operator.code} has no output."
            )
        self.input_dtypes = [np.dtype(tensor.dtype) for tensor in self._subgraph.inputs]
        self.input_shapes = [
            tuple(None if axis in x.free else size for axis, size in enumerate(x.shape))
            for x in self._subgraph.inputs
        ]
        self.float_nodes = [
            f"{operator.outputs[0].name} ({operator.code})"
            for operator in fold_edges(fold_guards(parse(path))).operators
            if operator.code not in ("QUANTIZE", "DEQUANTIZE")
            and any(t is not None and "float" in t.dtype for t in (*operator.inputs, *operator.outputs))
        ]

    @cached_property
    def _interpreter(self) -> Any:
        return open_interpreter(self._content)

    def grids(self) -> list[EdgeGrid | None]:
        return [
            EdgeGrid(np.dtype(x.dtype), float(x.scale[0]), int(x.zero_point[0])) if x.has_one_grid() else None
            for x in (*self._subgraph.inputs, *self._subgraph.outputs)
        ]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, operator in enumerate(self._subgraph.operators):
            if can_abort(operator):
                self._check_softmax(index, inputs)
        return without_stale_rows(self._subgraph, self._run(self._subgraph, inputs))

    def capture(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The codes of each quantized tensor that is computed."""
        computed = {tensor.name for operator in self._subgraph.operators for tensor in operator.outputs}
        interpreter = open_interpreter(self._content, keep_tensors=True)
        invoke(interpreter, inputs)
        return {
            detail["name"].removesuffix(CODES_SUFFIX): interpreter.get_tensor(detail["index"])
            for detail in interpreter.get_tensor_details()
            if detail["name"] in computed and detail["quantization"][0]
        }

    def _check_softmax(self, index: int, inputs: Sequence[np.ndarray]) -> None:
        """Runs the file up to this operator, since the integer model's codes need not be the file's."""
        *before, softmax = self._subgraph.operators[: index + 1]
        x = softmax.inputs[0]
        (codes,) = self._run(Subgraph(self._subgraph.inputs, before, [x]), inputs)
        logits = codes.astype(np.float64) * x.scale[0] * softmax.options.get("beta", 1.0)
        sums = np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)
        if (sums > SOFTMAX_SUM_LIMIT - 0.5).any():  # with a margin for the kernel's fixed point
            raise QjaxError(
                f"{self.name} cannot run {self._path} on these inputs: the 8-bit softmax "
                f"{softmax.outputs[0].name.removesuffix(CODES_SUFFIX)!r} gets a row in which no probability "
                f"exceeds 1/{SOFTMAX_SUM_LIMIT}, and its reference kernel would abort the process. "
                "Verify on other data, or give that node int16 activations."
            )

    def _run(self, part: Subgraph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs of the file's subgraph, or of a beginning of it."""
        try:
            return invoke(
                self._interpreter if part is self._subgraph else open_interpreter(pack(part)), inputs
            )
        except (RuntimeError, ValueError) as error:
            raise QjaxError(f"LiteRT cannot run {self._path}: {error}") from error
