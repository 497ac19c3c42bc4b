"""More bits for state that accumulates, such as an LSTM's cell.

Rounding loses any update of less than half a step, and a gate that is a step short of 1 forgets within 256
steps. So the sums that carry a state forward are wide, and so are the products and gates that they add up, as
in the integer LSTM of Li and Alvarez 2021 (arXiv 2101.05453). All else reads a copy in its own scheme.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node
from qjax.graph.loops import fed_back
from qjax.graph.op import ForwardingOp
from qjax.graph.target import Target
from qjax.ops.elementwise import Elementwise
from qjax.readings.model import Model
from qjax.readings.place import Settings, place
from qjax.readings.plan import Plan
from qjax.schemes import Scheme

_SUMS = ("add", "subtract")
_WIDE = Scheme.parse("int16").replace(narrow=False)
_SQUARE = Elementwise.of("pow", 2)


def place_with_state(
    model: Model,
    nodes: Mapping[str, Settings],
    inputs: Mapping[str, Settings],
    target: Target,
    state: Scheme | str | None,
) -> tuple[Model, Plan]:
    """`place`, with this scheme for accumulating state. "auto" widens as much as the target runs on codes."""
    graph = model.graph
    if state is None or not (path := accumulating(graph)):
        return place(model, nodes, inputs, target)
    terms = path | _terms(graph, path)
    choices = terms | _squares(graph), terms, path
    if isinstance(state, Scheme):
        return place(model, _widened(graph, nodes, target, choices[0], path, state), inputs, target)
    narrow = place(model, nodes, inputs, target)
    for wide in choices:
        try:
            placed = place(model, _widened(graph, nodes, target, wide, path, None), inputs, target)
        except QjaxError:  # the target cannot run it
            continue
        if placed[1].float_ops.keys() <= narrow[1].float_ops.keys():
            return placed
    return narrow


def accumulating(graph: Graph) -> set[str]:
    """The tensors by which a carry or a state reaches its next value linearly, if a sum is among them."""
    found: set[str] = set()
    for old, new in (dict(graph.state) | fed_back(graph.nodes)).items():
        after = _closure([old], lambda x: (n.output for n in graph.consumers(x) if x in _linear_in(n)))
        before = _closure([new], lambda x: _linear_in(graph.producers[x]) if x in graph.producers else ())
        if any(_kind(graph, name) in _SUMS for name in after & before):
            found |= after & before
    return found


def _closure(start: Iterable[str], step: Callable[[str], Iterable[str]]) -> set[str]:
    waiting = [*start]
    found = set(waiting)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _kind(graph: Graph, tensor: str) -> str | None:
    return graph.producers[tensor].op.kind if tensor in graph.producers else None


def _linear_in(node: Node) -> tuple[str, ...]:
    """The inputs that the node only moves, scales, adds or clips."""
    if isinstance(node.op, Elementwise):
        scales = all(
            function in ("add", "sub", "mul", "neg", "clip", "stop_gradient")
            for function, *_ in node.op.steps
        )
        return node.inputs if scales and not _is_square(node) else ()
    if isinstance(node.op, ForwardingOp):
        return node.inputs[:1]
    return node.inputs if node.op.kind in (*_SUMS, "multiply", "concat", "where") else ()


def _terms(graph: Graph, path: set[str]) -> set[str]:
    """The products that join the path, and the functions that make their factors."""

    def operands(tensor: str) -> Iterable[str]:
        if _kind(graph, tensor) not in (*_SUMS, "multiply"):
            return ()
        inputs = (name for name in graph.producers[tensor].inputs if not graph.is_constant(name))
        return (name for name in inputs if _kind(graph, name) in ("multiply", "elementwise"))

    return _closure(path, operands)


def _is_square(node: Node | None) -> bool:
    return bool(node and isinstance(node.op, Elementwise) and node.op.matches(_SQUARE))


def _squares(graph: Graph) -> set[str]:
    """The squares and their sum under a root or a logarithm, as in the magnitude of a spectrum.

    They need twice the bits of the values around them, and the state would add up what they lose.
    """
    return {
        name
        for node in graph.live_nodes
        if node.op.kind == "add" and all(_is_square(graph.producers.get(x)) for x in node.inputs)
        if all(isinstance(reader.op, Elementwise) for reader in graph.consumers(node.output))
        for name in (*node.inputs, node.output)
    }


def _widened(
    graph: Graph,
    nodes: Mapping[str, Settings],
    target: Target,
    wide: set[str],
    path: set[str],
    given: Scheme | None,
) -> dict[str, Settings]:
    """The settings with `given` for the `wide` tensors; or without it, with 16 bits in the place of 8."""

    def moved(tensor: str) -> Iterable[str]:
        moves = (node for node in graph.consumers(tensor) if target.form(node.op).keeps_params(node.op))
        return (node.output for node in moves if node.inputs[0] == tensor)

    reached, roots, found = _closure(wide, moved), _squares(graph) & wide, dict(nodes)
    for node in graph.live_nodes:
        own, narrow = nodes[node.name], nodes[node.name].activations
        if not narrow or own.skipped or not (given or (narrow.bits == 8 and narrow.uniform)):
            continue
        is_wide = node.output in wide and not own.requantize  # which marks an override
        # A table has an entry for each code of its input, so a gate reads the narrow copy too.
        is_gate = isinstance(node.op, Elementwise) and node.output not in path
        if (is_gate or not is_wide) and (reached - roots).intersection(node.inputs):
            own = dataclasses.replace(own, reads=own.reads or narrow)
        if is_wide:
            scheme = target.adapt(given or _WIDE.replace(rounding=narrow.rounding))
            constants = scheme if own.constants == narrow and not own.parameters else own.constants
            own = dataclasses.replace(own, activations=scheme, constants=constants)
        found[node.name] = own
    return found
