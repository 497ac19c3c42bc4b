"""`qjax inspect`: what a model file holds, node by node."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Annotated, Any

from typer import Argument

from qjax.cli.shared import Signature, start_jax, stdout
from qjax.views.tables import as_text

_COLUMNS = ("node", "op", "scheme", "range", "scale", "zero point", "shape", "bytes", "in float because")


def inspect(
    file: Annotated[str, Argument(help="A float, simulated or integer model that qjax can load.")],
    signature: Signature = None,
) -> None:
    """Print each node's scheme, range, scale, zero point and size, with its weights below it."""
    start_jax()
    import qjax

    model = qjax.load(file, signature=signature)
    columns = {heading: itemgetter(place) for place, heading in enumerate(_COLUMNS)}
    stdout.print(f"{model!r}\n{as_text(columns, list(_rows(model)))}")


def _rows(model: Any) -> Iterator[tuple[str, ...]]:
    """An activation's shape is that of one example, and in a loop of one step.

    Only constants take bytes in a file.
    """
    import jax

    from qjax.graph.shapes import batch_axes, graph_shapes, graph_specs
    from qjax.readings.integer import IntegerModel

    graph, qparams = model.graph, jax.device_get(getattr(model, "qparams", {}))
    reasons = model.plan.float_ops if hasattr(model, "plan") else {}
    example = {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in graph.inputs}
    specs = jax.eval_shape(lambda model, inputs: dict(model.forward(inputs)), model, example)

    steps = graph_specs(graph, model.constant_specs)
    shapes = graph_shapes(graph, steps)

    def one_example(tensor: str) -> list[int]:
        batch = batch_axes(graph, shapes[tensor]) if graph.fixed_batch is None else [graph.batch_axis(tensor)]
        return [size for axis, size in enumerate(steps[tensor].shape) if axis not in batch]

    def cells(tensor: str) -> tuple[str, ...]:
        spec, constant = specs[tensor], graph.is_constant(tensor)
        sizes = spec.shape if constant else one_example(tensor)
        shape = "x".join(map(str, sizes)) or "1"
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
