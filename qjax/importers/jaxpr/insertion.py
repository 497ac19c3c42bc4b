"""`insert`: a JAX function, traced into the graph of a float model."""

from collections.abc import Callable
from typing import Any

import jax

from qjax.errors import QjaxError
from qjax.graph.graph import claim_name
from qjax.graph.loops import Handover, Scan, Steps
from qjax.graph.size import shape_text
from qjax.importers.jaxpr.tracing import trace
from qjax.readings.model import Model, infer_shapes, infer_specs


def insert(
    model: Model,
    fn: Callable[[Any, jax.Array], jax.Array],
    params: Any = None,
    *,
    name: str,
    before: str | None = None,
    after: str | None = None,
) -> Model:
    """Puts a JAX function into a float model, in front of a node or behind it.

    Args:
        model: The float model, which stays as it is.
        fn: A function `fn(params, x)`, as `trace` takes. Its result has the shape and the type of `x`.
        params: A pytree of the function's weights. The one at the path `PATH` becomes `NAME/PATH`.
        name: The name of the function's last node. Any others are called `NAME/...`.
        before: A node whose first input goes through `fn`. Other readers of that tensor are not affected.
        after: A node whose result goes through `fn`, for all its readers. Give either this or `before`.

    Returns:
        The model with the new nodes and weights. Its inputs and outputs keep their names.
    """
    if not isinstance(model, Model):
        raise QjaxError(f"insert takes a float Model, not {type(model).__name__}.")
    if (before is None) == (after is None):
        raise QjaxError("insert takes the name of a node as either before= or after=.")
    graph, taken = model.graph, model.graph.names()
    node = graph.producers[model.node(str(after if before is None else before)).output]
    if isinstance(node.op, Steps | Scan | Handover) or not node.inputs:
        raise QjaxError(f"{node.name!r} is no layer, but of the kind {node.op.kind}. Name a layer beside it.")
    if name in taken:
        raise QjaxError(f"The model already has a node or a tensor called {name!r}. Give another name.")
    tensor = node.output if before is None else node.inputs[0]
    piece = _traced_on(model, tensor, fn, params)
    (x,), (y,) = piece.inputs, piece.outputs

    taken.add(name)
    inner = sorted(piece.graph.names())
    names = {own: claim_name(f"{name}/{own}", taken) for own in inner}
    # Behind a node, the old name stays with the readers.
    ends = {x: names[x], y: tensor} if before is None else {x: tensor, y: name}
    added = [
        own.renamed(names | ends).replace(name=name if own.output == y else names[own.name])
        for own in piece.graph.nodes
    ]
    if before is None:
        added.insert(0, node.replace(output=names[x]))
    else:
        added.append(node.replace(inputs=(name, *node.inputs[1:])))
    nodes = (new for old in graph.nodes for new in (added if old is node else [old]))
    return Model(graph.replace(nodes), model.stored | {names[own]: w for own, w in piece.stored.items()})


def _traced_on(model: Model, tensor: str, fn: Callable[..., Any], params: Any) -> Model:
    """`fn` as a model of its own that holds for every shape that the tensor can have."""
    shape, dtype = infer_shapes(model)[tensor], infer_specs(model)[tensor].dtype
    free = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    dims = (f"free{axis}" if axis in free else str(size) for axis, size in enumerate(shape))
    wanted = f"{tensor!r}, which is {dtype}{shape_text(shape)}"

    def checked(params: Any, x: jax.Array) -> jax.Array:
        y = fn(params, x)
        if (getattr(y, "shape", None), getattr(y, "dtype", None)) != (x.shape, x.dtype):
            raise QjaxError(f"The inserted function must return one array like {wanted}.")
        return y

    piece = trace(checked, params, jax.ShapeDtypeStruct(jax.export.symbolic_shape(", ".join(dims)), dtype))
    if free and (piece.graph.constraints or any(piece.graph.inputs[0].shape[axis] for axis in free)):
        raise QjaxError(
            f"The inserted function does not hold for all sizes of {wanted}. "
            "Pin them first, with model.specialize(shapes=...)."
        )
    return piece
