"""`qjax inspect`: what a model file holds, node by node."""

from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from qjax.cli.shared import Constants, Shapes, Signature, pins, start_jax, stdout
from qjax.views.tables import as_text

_COLUMNS = ("node", "op", "scheme", "range", "scale", "zero point", "shape", "bytes", "in float because")


def inspect(
    file: Annotated[str, Argument(help="A float, simulated or integer model that qjax can load.")],
    signature: Signature = None,
    shapes: Shapes = None,
    constants: Constants = None,
) -> None:
    """Print each node's scheme, range, scale, zero point and weights, and what the model costs."""
    start_jax()
    import qjax

    model = qjax.load(file, signature=signature, **pins(shapes, constants))
    columns = {heading: itemgetter(place) for place, heading in enumerate(_COLUMNS)}
    stdout.print(f"{model!r}\n{as_text(columns, list(_rows(model)))}\n")
    stdout.print("\n".join(_costs(model, Path(file).expanduser())))


def _costs(model: Any, file: Path) -> Iterator[str]:
    from qjax.graph.shapes import batch_axes
    from qjax.readings.cost import multiply_adds
    from qjax.readings.memory import activation_bytes

    graph = model.graph
    if file.is_file():
        yield f"file size: {_file_bytes(file):,} bytes"
    call = f"its fixed batch of {graph.fixed_batch}" if (graph.fixed_batch or 1) > 1 else "one example"
    yield f"peak activation memory: {activation_bytes(model):,} bytes for {call}"
    yield f"multiply-adds: {multiply_adds(model):,} for one example"
    free = [
        f"axis {axis} of {x.name!r} at {x.example[axis]}"
        for x in graph.inputs
        for axis, size in enumerate(x.shape)
        if size is None and axis not in batch_axes(graph, x.sizes)
    ]
    if free:
        yield f"These count {', '.join(free)}. Give --shape for other sizes."


def _file_bytes(file: Path) -> int:
    """An ONNX file may keep its weights in others beside it."""
    files = {file}
    if file.suffix.lower() == ".onnx":
        import onnx

        weights = onnx.load(file, format="protobuf", load_external_data=False).graph.initializer
        entries = (entry for x in weights if x.data_location == x.EXTERNAL for entry in x.external_data)
        files |= {file.parent / entry.value for entry in entries if entry.key == "location"}
    return sum(each.stat().st_size for each in files)


def _rows(model: Any) -> Iterator[tuple[str, ...]]:
    """An activation's shape is that of one example and one step; only constants take bytes in a file."""
    import jax

    from qjax.graph.shapes import graph_shapes, graph_specs
    from qjax.passes.free_batch import batch_places
    from qjax.readings.integer import IntegerModel

    graph, qparams = model.graph, jax.device_get(getattr(model, "qparams", {}))
    reasons = model.plan.float_ops if hasattr(model, "plan") else {}
    specs = graph_specs(graph, model.constant_specs)
    batch = {name: min(axes) for name, axes in batch_places(graph, graph_shapes(graph, specs)).items()}

    def cells(tensor: str) -> tuple[str, ...]:
        spec, constant = specs[tensor], graph.is_constant(tensor)
        shape = "x".join(str(n) for axis, n in enumerate(spec.shape) if axis != batch.get(tensor)) or "1"
        size = ""
        if constant:
            stored = isinstance(model, IntegerModel)
            size = f"{model.weight_bytes(tensor) if stored else spec.size * spec.dtype.itemsize:,}"
        if tensor not in qparams:
            return str(spec.dtype), "", "", "", shape, size
        params = qparams[tensor]
        lo, hi = params.range
        bounds = f"[{lo.min():.6g}, {hi.max():.6g}]"
        return params.scheme.name, bounds, _span(params.scale), _span(params.zero_point), shape, size

    for name in graph.input_names:
        yield name, "input", *cells(name), ""
    for node in graph.live_nodes:
        op = node.op.kind + (" + clip({:g}, {:g})".format(*node.clip) if node.clip else "")
        yield node.name, op, *cells(node.output), reasons.get(node.name, "")
        for index, name in enumerate(node.inputs):
            if graph.is_constant(name):
                role = node.op.role(index).value.replace("activation", "constant")
                yield "", role, *cells(name), ""


def _span(values: Any) -> str:
    """One value, or the least and the greatest of several."""
    return "..".join(dict.fromkeys(f"{bound:.6g}" for bound in (values.min(), values.max())))
