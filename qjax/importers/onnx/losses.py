"""What an ONNX file does that its import will not."""

from collections.abc import Iterator

import onnx

from qjax.importers.onnx.parse import graphs_in

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
# Before it, every initializer had to be listed as an input.
_FIRST_IR_WITH_DEFAULTS = 4


def losses(proto: onnx.ModelProto) -> Iterator[str]:
    """The text of a warning for each kind."""
    stored = {tensor.name for tensor in proto.graph.initializer}
    defaults = [info.name for info in proto.graph.input if info.name in stored]
    if defaults and proto.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        yield (
            f"the inputs {defaults!r:.200} have default values and become constants, so neither the model "
            "nor its export takes them. To feed one, remove its initializer from the file."
        )
    casts = [
        (node, attribute.i)
        for graph in graphs_in(proto.graph)
        for node in graph.node
        for attribute in node.attribute
        if (node.op_type, attribute.name) == ("Cast", "to")
    ]
    halves = {name for node, to in casts if to == onnx.TensorProto.FLOAT16 for name in node.output}
    if rounded := [name for node, to in casts if to in _FLOATS for name in node.input if name in halves]:
        yield (
            f"the tensors {rounded!r:.200} are cast to float16 and back. qjax computes in float32 and does "
            "not round them, so results may differ. Remove those casts to compare like with like."
        )
