"""The conversions between floats and codes at the edges of a `.tflite` file."""

import dataclasses
from collections import Counter

from qjax.targets.litert.file.flatbuffer import Operator, Subgraph, Tensor


def fold_edges(subgraph: Subgraph) -> Subgraph:
    """Drops QUANTIZE at an input and DEQUANTIZE at an output, which every `IntegerModel` does itself.

    A CAST from or to a float type that graphs lack may lie outside them. The tensors take the edges' names.
    """
    inputs, outputs = list(subgraph.inputs), list(subgraph.outputs)
    read = Counter(tensor for operator in subgraph.operators for tensor in operator.inputs)

    def folds_input(operator: Operator) -> bool:
        x, y = _converted(operator, "QUANTIZE") or (None, None)
        if x is None or y is None or x not in inputs or read[x] != 1 or x in outputs or y in outputs:
            return False
        inputs[inputs.index(x)], y.name, y.free = y, x.name, x.free
        return True

    def folds_output(operator: Operator) -> bool:
        x, y = _converted(operator, "DEQUANTIZE") or (None, None)
        if x is None or y is None or y not in outputs or read[y]:
            return False
        if x in inputs + outputs and x.name != y.name:
            return False
        outputs[:], x.name = [x if output is y else output for output in outputs], y.name
        read[x] -= 1
        return True

    operators = [operator for operator in subgraph.operators if not folds_input(operator)]
    operators = [operator for operator in reversed(operators) if not folds_output(operator)][::-1]
    return dataclasses.replace(subgraph, inputs=inputs, operators=operators, outputs=outputs)


def _converted(operator: Operator, code: str) -> tuple[Tensor, Tensor] | None:
    """The input and output, if the operator goes between floats and codes by `code`, or casts floats."""
    x, y = next(iter(operator.inputs), None), next(iter(operator.outputs), None)
    if x is None or y is None or x.data is not None:
        return None
    if operator.code == "CAST":
        return (x, y) if "float" in x.dtype and "float" in y.dtype else None
    return (x, y) if operator.code == code and (x.scale is None) != (y.scale is None) else None
