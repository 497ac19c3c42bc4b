"""Runs a `.tflite` file in LiteRT's reference kernels, for `verify`."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.targets.file_codes import EdgeGrid
from qjax.targets.litert.file.edges import fold_edges
from qjax.targets.litert.file.flatbuffer import CODES_SUFFIX, Operator, Subgraph, parse
from qjax.targets.litert.file.guards import fold_guards
from qjax.targets.litert.file.interpreter import invoke, open_interpreter
from qjax.targets.litert.file.serialize import pack
from qjax.targets.litert.limits import SOFTMAX_SUM_LIMIT, softmax_aborts


class Session:
    """A file in `BUILTIN_REF`. One whose batch is fixed runs once for each part of a larger batch."""

    def __init__(self, path: Path) -> None:
        self._path, self._subgraph, self._content = path, parse(path), path.read_bytes()
        self.name = f"LiteRT {version('ai-edge-litert')} (BUILTIN_REF)"
        self.input_dtypes = [np.dtype(tensor.dtype) for tensor in self._subgraph.inputs]
        self.grids = [
            EdgeGrid(np.dtype(x.dtype), float(x.scale[0]), int(x.zero_point[0])) if x.has_one_grid() else None
            for x in (*self._subgraph.inputs, *self._subgraph.outputs)
        ]
        self.float_nodes = [
            f"{operator.outputs[0].name} ({operator.code})"
            for operator in fold_edges(fold_guards(parse(path))).operators
            if operator.code not in ("QUANTIZE", "DEQUANTIZE")
            and any(t is not None and "float" in t.dtype for t in (*operator.inputs, *operator.outputs))
        ]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, operator in enumerate(self._subgraph.operators):
            if _can_abort(operator):
                self._check_softmax(index, inputs)
        return self._outputs(self._content, inputs)

    def capture(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The codes of each quantized tensor that is computed."""
        computed = {tensor.name for operator in self._subgraph.operators for tensor in operator.outputs}

        def codes(interpreter: Any, outputs: list[np.ndarray]) -> dict[str, np.ndarray]:
            return {
                detail["name"].removesuffix(CODES_SUFFIX): interpreter.get_tensor(detail["index"])
                for detail in interpreter.get_tensor_details()
                if detail["name"] in computed and detail["quantization"][0]
            }

        return self._collect(self._content, inputs, codes, keep_tensors=True)

    def _check_softmax(self, index: int, inputs: Sequence[np.ndarray]) -> None:
        """Runs the file up to this operator, since the integer model's codes need not be the file's."""
        *before, softmax = self._subgraph.operators[: index + 1]
        x = softmax.inputs[0]
        (codes,) = self._outputs(pack(Subgraph(self._subgraph.inputs, before, [x])), inputs)
        if softmax_aborts(codes, x.scale[0], softmax.options.get("beta", 1.0)):
            raise QjaxError(
                f"LiteRT cannot run {self._path} on these inputs: the 8-bit softmax "
                f"{softmax.outputs[0].name.removesuffix(CODES_SUFFIX)!r} gets a row in which no probability "
                f"exceeds 1/{SOFTMAX_SUM_LIMIT}, and its reference kernel would abort the process. "
                "Verify on other data, or give that node int16 activations."
            )

    def _outputs(self, content: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return list(self._collect(content, inputs, lambda _, outputs: dict(enumerate(outputs))).values())

    def _collect(
        self,
        content: bytes,
        inputs: Sequence[np.ndarray],
        select: Callable[..., dict],
        keep_tensors: bool = False,
    ) -> dict[Any, np.ndarray]:
        pairs = list(zip(self._subgraph.inputs, inputs, strict=True))
        counts = [
            len(x) // tensor.shape[0] if tensor.shape and 0 not in tensor.free else 1 for tensor, x in pairs
        ]
        parts = [
            np.split(x, count) if count > 1 else [x] * max(counts)
            for x, count in zip(inputs, counts, strict=True)
        ]
        try:
            interpreter = open_interpreter(content, keep_tensors)
            results = [select(interpreter, invoke(interpreter, part)) for part in zip(*parts, strict=True)]
        except (RuntimeError, ValueError) as error:
            raise QjaxError(f"LiteRT cannot run {self._path}: {error}") from error
        if len(results) == 1:
            return results[0]
        return {key: np.concatenate([np.atleast_1d(result[key]) for result in results]) for key in results[0]}


def _can_abort(operator: Operator) -> bool:
    """Whether this is an 8-bit softmax whose rows may be long enough to reach the kernel's limit."""
    if operator.code != "SOFTMAX" or operator.outputs[0].dtype not in ("int8", "uint8"):
        return False
    x = operator.inputs[0]
    return not x.shape or x.shape[-1] >= SOFTMAX_SUM_LIMIT or len(x.shape) - 1 in x.free
