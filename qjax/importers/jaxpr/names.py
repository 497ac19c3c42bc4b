"""Short names for a traced graph's nodes and tensors, after the user's modules and parameters."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from qjax.graph.graph import Graph, Node
from qjax.graph.op import Role
from qjax.ops.elementwise import Elementwise
from qjax.ops.opaque import Opaque
from qjax.readings.model import Model

Path = tuple[str, ...]

_CLIPS: dict[tuple[float, float] | None, str] = {(0.0, math.inf): "relu", (0.0, 6.0): "relu6"}
# Scopes that name no module of the user's: transformations, einsum's formula, Equinox's class names.
_NOISE = re.compile(r"[()]|->|^eqx\.")
_STEP = re.compile(r"step_\d+")


def name_nodes(model: Model) -> Model:
    """Calls a layer after the path of its parameters, and any other node after its scope and its op."""
    graph = model.graph
    leaves = {origin.tensor: tuple(origin.leaf.split("/")) for origin in graph.origins}
    paths = _without_collection(leaves)
    layers = {node.output: path for node in graph.live_nodes if (path := _weight_path(graph, node, paths))}
    root = _root_scope(graph, layers)

    taken = {*graph.input_names, *graph.outputs, *leaves}
    counts: Counter[str] = Counter()

    def claim(wanted: str) -> str:
        name = wanted
        while name in taken:
            counts[wanted] += 1
            name = f"{wanted}_{counts[wanted]}"
        taken.add(name)
        return name

    names = {}
    for node in graph.live_nodes:
        scope = _below(root, _scope(node))
        names[node.output] = claim(_wanted(node, scope, layers.get(node.output)))
    for node in graph.nodes:
        for index, tensor in enumerate(node.inputs):
            if (
                graph.is_constant(tensor)
                and tensor not in leaves
                and tensor not in names
                and node.output in names
            ):
                role = node.op.role(index)
                names[tensor] = claim(
                    f"{names[node.output]}/{'constant' if role is Role.ACTIVATION else role.value}"
                )
    for tensor in (*graph.producers, *model.params):
        if tensor not in names and tensor not in leaves:
            names[tensor] = claim("constant")
    tensors = {old: new for old, new in names.items() if old not in graph.outputs}
    nodes = (node.renamed(tensors).replace(name=names[node.output]) for node in graph.nodes)
    return Model(
        graph.replace(nodes), {tensors.get(name, name): value for name, value in model.params.items()}
    )


def _wanted(node: Node, scope: Path, weight: Path | None) -> str:
    if weight is None:
        return "/".join((*scope, _label(node)))
    steps = [part for part in scope if _STEP.fullmatch(part)]
    module = weight[:-1] or tuple(part for part in scope if part not in steps) or weight
    if module[0].isdigit():
        module = (f"layer_{module[0]}", *module[1:])
    return "/".join((*module, *steps)) if module != weight else "/".join((*module, *steps, _label(node)))


def _label(node: Node) -> str:
    op = node.op
    if isinstance(op, Elementwise) and len(op.steps) == 1:
        return _CLIPS.get(op.as_clip()) or op.steps[0][0]
    return op.primitive if isinstance(op, Opaque) else op.kind


def _scope(node: Node) -> Path:
    """Flax calls a method's scope `module.method`."""
    return tuple(part.split(".")[0] for part in node.name.split("/")[:-1] if not _NOISE.search(part))


def _below(root: Path, scope: Path) -> Path:
    """The scope without the root in front. The steps of a scan stay, also where it is around the root."""
    front = [index for index, part in enumerate(scope) if not _STEP.fullmatch(part)][: len(root)]
    if tuple(scope[index] for index in front) != root:
        return scope
    return tuple(part for index, part in enumerate(scope) if index not in front)


def _weight_path(graph: Graph, node: Node, paths: Mapping[str, Path]) -> Path | None:
    """The path of a layer's first weight that comes from the user's pytree."""
    for index, tensor in enumerate(node.inputs):
        embedding = node.op.kind in ("gather", "embedding") and index == 0
        if embedding or node.op.role(index) in (Role.WEIGHT, Role.PARAMETER):
            while graph.is_constant(tensor) and (view := graph.producers.get(tensor)) and view.inputs:
                tensor = view.inputs[0]
            if tensor in paths:
                return paths[tensor]
    return None


def _without_collection(paths: Mapping[str, Path]) -> dict[str, Path]:
    """Drops Flax's collections, and the "0" of a model that comes in a pair with its state."""
    first = [path for path in paths.values() if path[0] == "0" and len(path) > 2]
    later = {path[1:] for path in paths.values() if path[0] != "0"}
    paired = bool(first) and later.isdisjoint(path[1:] for path in first)  # unlike a list of blocks
    dropped = {"params", "batch_stats", *(["0"] if paired else [])}
    return {name: path[1:] if path[0] in dropped and path[1:] else path for name, path in paths.items()}


def _root_scope(graph: Graph, layers: Mapping[str, Path]) -> Path:
    """What scopes have in front of the parameters' paths: in Flax Linen, the name of the model's class."""
    for output, path in layers.items():
        scope = tuple(part for part in _scope(graph.producers[output]) if not _STEP.fullmatch(part))
        module = path[:-1]
        if module and scope[-len(module) :] == module:
            return scope[: -len(module)]
    return ()
