"""What exporting shares between runtimes.

A *writer* is the function that makes one runtime's file. An *export* is the state of one call to it, and an
*emitter* adds one node's operators to an export. Each writer has a table of emitters by op kind.
"""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError, QjaxWarning, unknown
from qjax.files import atomic_write
from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.interface import OUTPUT_KINDS, Interface, Port
from qjax.graph.op import WeightedOp
from qjax.graph.shapes import graph_shapes, graph_specs, with_known_sizes
from qjax.graph.size import Dim, Size, substituted
from qjax.graph.target import Target
from qjax.ops.movement import Identity, Reshape
from qjax.ops.softmax import SENTINEL
from qjax.ops.weighted import bias_integers
from qjax.readings import encoding
from qjax.readings.integer import IntegerModel
from qjax.schemes import Scheme
from qjax.targets.free_axes import NotFree, require_fixed, unchecked_constraints, with_example_batch
from qjax.targets.plain_grids import on_plain_grids
from qjax.targets.unrolling import unroll

_EDGES = ("float", "integer")
# The entry of a file's metadata that holds what the user declared its outputs to be, as a JSON list.
_KINDS_KEY = "qjax.output_kinds"
# The one with the output that feeds each state input, as a JSON object of their names in the file.
_STATE_KEY = "qjax.state"
# The one with the names of the classes by index, as a JSON object. It means the same in every format.
LABELS_KEY = "qjax.id2label"
_UNMASK = (("gt", "x", SENTINEL), ("where", "t0", "x", 0.0))


class Edge(NamedTuple):
    """An input or an output of the model, and what the file declares for it."""

    tensor: str
    port: Port


class Export:
    """One model on its way into a file.

    Attributes:
        model, originals: the model with its loops written out, and the original name of each copy in it.
        specs: the type of each tensor, and its shape on the example inputs.
        shapes: its shape on any inputs. An emitter must go by these, or call `require_fixed`.
        inputs, outputs: the file's edges, once `declare` has given them their types.
        scope: the node or edge that is being written, after which new tensors are named.
        cautions: what to warn the user of once the file is made.
    """

    target: ClassVar[Target]  # whose arithmetic the runtime has

    def __init__(self, model: IntegerModel, edges: str | None) -> None:
        model, self.originals = unroll(model)
        self.model, self.plan, self.qparams = model, model.plan, jax.device_get(model.qparams)
        self.as_source = edges is None
        self.float_edges = model.plan.preserve_type if edges is None else edges == "float"
        self.specs = graph_specs(model.graph, model.constant_specs)
        self.shapes = graph_shapes(model.graph, self.specs)
        self.scope, self.taken = "", set[str]()
        self.cautions = [*unchecked_constraints(model.graph, self.shapes)]

    def original(self, name: str) -> str:
        """What the user's model calls a node or a tensor."""
        return self.originals.get(name, name)

    def widen(self, scheme: Scheme) -> None:
        """Notes that the file holds the values of a scheme's weights, and not their codes."""
        self.cautions.append(
            f"The file has no type for {scheme.name} weights and holds them as float32, so it is no smaller "
            "for them. Use a plain integer scheme, or save the model as .safetensors."
        )

    def fresh(self, wanted: str) -> str:
        return claim_name(wanted, self.taken)

    def is_integer(self, node: Node) -> bool:
        return node.name in self.plan.integer_nodes

    def rank(self, tensor: str) -> int:
        return self.specs[tensor].ndim

    def sizes(self, tensor: str) -> list[Any]:
        """A tensor's shape as the file finds it: an int on each fixed axis, and else a measurement of it."""
        return [self._length(tensor, axis) for axis in range(self.rank(tensor))]

    def _length(self, tensor: str, axis: int) -> Dim:
        size = self.shapes[tensor][axis]
        return Size.of(tensor, axis % self.rank(tensor)) if isinstance(size, Size) else size

    def settled(self, value: Any) -> Any:
        """An op, a tuple or a size in which only free axes are measured."""
        return substituted(with_known_sizes(value, self.shapes), lambda leaf: self._length(*leaf.arguments))

    def require_fixed(self, sizes: Any, reason: str) -> None:
        """Has the file written anew, with fixed inputs, if any size in an op, a tuple or a size varies."""
        require_fixed(self.model.graph, self.shapes, sizes, self.original(self.scope), reason)

    def evaluated(self, size: Dim, measure: Callable[[str, int], Any], combine: Callable[..., Any]) -> Any:
        """A settled size, from `measure(tensor, axis)` and `combine(function, a, b)` unless it is an int."""
        if not isinstance(size, Size):
            return size
        if size.function == "axis":
            return measure(*size.arguments)
        return combine(size.function, *(self.evaluated(part, measure, combine) for part in size.arguments))

    def new_shape(self, sizes: Iterable[Any]) -> Sequence[Any]:
        """For a reshape, where -1 takes the place of a lone free size."""
        return Reshape(self.settled(tuple(sizes))).shape

    def repeats_pixels(self, resize: Node) -> bool:
        """Whether a resize multiplies each free axis by a whole number, and so is alike at every size."""
        old, new = (self.shapes[name][1:-1] for name in (resize.inputs[0], resize.output))
        return getattr(resize.op, "coordinates", None) != "align_corners" and all(
            isinstance(b // a, int) and b // a * a == b and (isinstance(a, int) or example > 2)
            for a, b, example in zip(old, new, self.specs[resize.inputs[0]].shape[1:], strict=False)
            if isinstance(a, Size) or isinstance(b, Size)
        )

    def bias_steps(self, bias: str) -> np.ndarray:
        """The bias of an integer layer, as int32 or int64 `[channels]`."""
        with jax.enable_x64(True):
            return np.asarray(bias_integers(self.model.weights[bias]))

    def bias_unit(self, node: Node) -> np.ndarray:
        """What one step of an integer layer's bias is worth."""
        assert isinstance(node.op, WeightedOp)
        operands = encoding.operands(self.plan, node, self.qparams, self.model.weights)
        return np.asarray(node.op.unit(self.plan.site(node), operands))

    def declare(self, edges: Iterable[Edge]) -> None:
        """Takes the inputs and then the outputs, with their types in the source or else ""."""
        typed = [Edge(edge.tensor, dataclasses.replace(edge.port, dtype=self._type(edge))) for edge in edges]
        self.inputs, self.outputs = typed[: len(self.model.inputs)], typed[len(self.model.inputs) :]

    def _type(self, edge: Edge) -> str:
        """Unless the user chose the edges, codes stay codes where the source had them."""
        port, scheme, own = edge.port, self.plan.scheme(edge.tensor), self.specs[edge.tensor].dtype.name
        if scheme and not self.float_edges:
            return scheme.dtype.name
        if not self.has_codes(edge):
            return port.dtype or own
        if self.as_source and scheme and scheme.dtype.itemsize == jnp.dtype(port.dtype).itemsize:
            return port.dtype
        if self.as_source:
            self.cautions.append(
                f"The source's {port.name!r} is {port.dtype}, which does not fit this model's "
                f"{scheme.name if scheme else 'float'} values, so the new file has float32 there. Quantize "
                "that tensor to the source's width, or save with edges='float' or edges='integer'."
            )
        return own

    def has_codes(self, edge: Edge) -> bool:
        return self.specs[edge.tensor].dtype.kind == "f" and "int" in edge.port.dtype

    def passed_input(self, output: Edge) -> int | None:
        """The place of an input that an output repeats unrounded and in its type, so without narrowing."""
        name, producers = output.tensor, self.model.graph.producers
        while (node := producers.get(name)) and isinstance(node.op, Identity) and not node.clip:
            name = node.inputs[0]
        if name not in self.model.inputs or self.plan.scheme(name) or self.plan.scheme(output.tensor):
            return None
        place = self.model.inputs.index(name)
        return place if self.inputs[place].port.dtype == output.port.dtype else None

    def metadata(self, file_format: str) -> list[tuple[str, str | bytes]]:
        """The entries that the file carries: its source's if that had this format, and else the classes."""
        graph = self.model.graph
        entries = list(graph.interface.metadata if graph.interface else ())
        if graph.interface and graph.interface.format != file_format:
            entries = [entry for entry in entries if entry[0] == LABELS_KEY]
        if any(graph.output_kinds):
            entries.append((_KINDS_KEY, json.dumps(graph.output_kinds)))
        if graph.state:
            inputs, outputs = dict(self.inputs), dict(self.outputs)
            entries.append(
                (_STATE_KEY, json.dumps({inputs[x].name: outputs[y].name for x, y in graph.state}))
            )
        return entries


E = TypeVar("E", bound=Export)


def write_file(
    model: Any,
    path: Path,
    edges: str | None,
    start: Callable[..., E],
    content: Callable[[E], bytes],
    rewrite: Callable[[IntegerModel], IntegerModel] | None = None,
) -> None:
    """Checks what `save` was given, and writes the `content` of the export that `start` makes.

    That gets the model on plain grids, unless the format has a `rewrite` of its own.
    """
    if not isinstance(model, IntegerModel):
        raise QjaxError(
            f"A {path.suffix} file holds the IntegerModel from qjax.lower, not a {type(model).__name__}. "
            "Save other models as .safetensors."
        )
    for name, scheme in model.plan.token_schemes.items():
        raise QjaxError(
            f"A {path.suffix} file cannot hold the {scheme.name} scales that {name!r} finds on each call. "
            "Save the model as .safetensors, or use one scale per tensor."
        )
    if edges is not None and edges not in _EDGES:
        raise unknown("edges", edges, _EDGES)
    try:
        integer_edges = edges == "integer" if edges else not model.plan.preserve_type
        plain = rewrite(model) if rewrite else on_plain_grids(model, integer_edges)
        file, made = _written(with_example_batch(plain, 1), lambda model: start(model, edges), content)
    except QjaxError as error:
        raise QjaxError(f"Cannot write {path}: {error}") from error
    for name in (
        name for name in model.plan.views if name not in plain.plan.schemes.keys() | plain.plan.shared
    ):
        file.widen(model.plan.schemes[name])
    if model.plan.target is not (target := file.target) and target.runtime:
        file.cautions.append(
            f"This model has the arithmetic of the {model.plan.target.name} target, so the bits that "
            f'{target.runtime.name} computes from {path} may differ. Quantize with target="{target.name}" '
            "to fix it."
        )
    for caution in dict.fromkeys(file.cautions):
        warnings.warn(caution, QjaxWarning, stacklevel=4)
    with atomic_write(path) as temporary:
        temporary.write_bytes(made)


def _written(
    model: IntegerModel, start: Callable[[IntegerModel], E], content: Callable[[E], bytes]
) -> tuple[E, bytes]:
    """Starts again, with more axes fixed, whenever a node needs that."""
    cautions = []
    while True:
        try:
            made = content(file := start(model))
        except NotFree as obstacle:
            model, caution = obstacle.fixed(model)
            cautions.append(caution)
        else:
            file.cautions[:0] = cautions
            return file, made


def with_interface(graph: Graph, interface: Interface) -> Graph:
    """An imported graph with how its file is called, and the kinds and state that an export left there."""
    entries = dict(interface.metadata)
    inputs = dict(zip((port.name for port in interface.inputs), graph.input_names, strict=False))
    outputs = dict(zip((port.name for port in interface.outputs), graph.outputs, strict=False))
    try:
        kinds = tuple(json.loads(entries.get(_KINDS_KEY, "[]")))
        fit = len(kinds) in (0, len(graph.outputs)) and set(kinds) <= {None, *OUTPUT_KINDS}
    except (ValueError, TypeError):
        fit = False
    if not fit:
        raise QjaxError(f"its metadata {_KINDS_KEY!r} does not fit its outputs. Remove that entry.")
    try:
        state = tuple((inputs[x], outputs[y]) for x, y in json.loads(entries.get(_STATE_KEY, "{}")).items())
    except (AttributeError, LookupError, TypeError, ValueError):
        raise QjaxError(
            f"its metadata {_STATE_KEY!r} does not fit its inputs and outputs. Remove that entry."
        ) from None
    metadata = tuple(entry for entry in interface.metadata if entry[0] not in (_KINDS_KEY, _STATE_KEY))
    interface = dataclasses.replace(interface, metadata=metadata)
    return graph.replace(interface=interface, output_kinds=kinds, state=state)


def run_steps(op: Any, x: Any, emit: Callable[..., Any]) -> Any:
    """An op of one tensor as a program in float, with `emit(function, *operands)` for each step."""
    steps = _UNMASK if op.kind == "unmask" else getattr(op, "steps", ())
    results = {"x": x}
    for index, (function, *operands) in enumerate(steps):
        x = results[f"t{index}"] = emit(
            function, *(results[o] if isinstance(o, str) else o for o in operands)
        )
    return x


def _gelu_tanh(f: Callable[..., Any], x: Any) -> Any:
    half, cubic = f("mul", x, 0.5), f("add", x, f("mul", f("pow", x, 3.0), 0.044715))
    return f("mul", half, f("add", f("tanh", f("mul", cubic, math.sqrt(2 / math.pi))), 1.0))


def _hard_sigmoid(f: Callable[..., Any], x: Any, slope: float = 1 / 6, offset: float = 0.5) -> Any:
    return f("clip", f("add", f("mul", x, slope), offset), 0.0, 1.0)


# Functions in terms of others, for a runtime that has no operator for them. `f` emits one step.
SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "ne": lambda f, a, b: f("not", f("eq", a, b)),
    "square": lambda f, x: f("mul", x, x),
    "rsqrt": lambda f, x: f("div", 1.0, f("sqrt", x)),
    "expm1": lambda f, x: f("sub", f("exp", x), 1.0),
    "log1p": lambda f, x: f("log", f("add", x, 1.0)),
    "erfc": lambda f, x: f("sub", 1.0, f("erf", x)),
    "leaky_relu": lambda f, x, slope: f("where", f("ge", x, 0.0), x, f("mul", x, slope)),
    "elu": lambda f, x, alpha: f("where", f("gt", x, 0.0), x, f("mul", f("expm1", x), alpha)),
    "hard_sigmoid": _hard_sigmoid,
    "silu": lambda f, x: f("mul", x, f("sigmoid", x)),
    "gelu": lambda f, x: f("mul", f("mul", x, 0.5), f("add", f("erf", f("mul", x, math.sqrt(0.5))), 1.0)),
    "gelu_tanh": _gelu_tanh,
}
