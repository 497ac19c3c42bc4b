"""Cuts a graph into layers or blocks, which run on their own."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import jax
from jax import Array

from qjax.analysis.derivatives import frozen_constants, ruled_constants
from qjax.errors import QjaxWarning
from qjax.graph.graph import Graph, Node
from qjax.graph.interpreter import interpret
from qjax.graph.loops import Scan, flattened, schedule
from qjax.graph.op import ForwardingOp, WeightedOp
from qjax.ops.movement import Identity
from qjax.ops.tokens import RoundTokens
from qjax.programs import program
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.schemes import QuantParams
from qjax.schemes.params import fake_quantize

# A skip connection over more layers than this is cut, so that a U-Net is not one block.
_MAX_BLOCK_LAYERS = 8

# Takes a tensor's name, its parameters and its value to the value that nodes read.
Quantizer = Callable[[str, QuantParams, Array], Array]


def is_layer(graph: Graph, node: Node) -> bool:
    """Whether the node is a dense layer or a convolution whose weight and bias are constants."""
    return isinstance(node.op, WeightedOp) and all(map(graph.is_constant, node.inputs[1:]))


def layers(graph: Graph) -> list[Node]:
    return [node for node in graph.live_nodes if is_layer(graph, node)]


def changeable(graph: Graph, wanted: Sequence[Node], method: str, first: int = 1) -> list[Node]:
    """The layers whose inputs from `first` on have no latent weights behind them. It warns of the rest."""
    latent = ruled_constants(graph) - frozen_constants(graph)
    if left := [layer.name for layer in wanted if latent.intersection(layer.inputs[first:])]:
        warnings.warn(
            f"{method} leaves {left} as they are, since their weights are computed from latent ones, which a "
            "change would cut off. Recipe(train=True) trains those.",
            QjaxWarning,
            stacklevel=3,
        )
    return [layer for layer in wanted if layer.name not in left]


def units(graph: Graph) -> list[tuple[Node, ...]]:
    """What can run on its own, in order: a live node, or all the nodes of a loop."""
    return [tuple(flattened([item])) for item in schedule(graph.live_nodes)]


def blocks(graph: Graph, *, single_layers: bool = False) -> list[tuple[Node, ...]]:
    """The live nodes in runs that end where the fewest computed tensors are still needed.

    That is one tensor after a residual block. Tensors that no layer has touched, such as masks, do not count.
    A loop is never cut, and counts as one layer.
    """
    parts = units(graph)
    last_read = {name: index for index, unit in enumerate(parts) for node in unit for name in node.inputs}
    waiting: set[str] = set()
    gaps: list[tuple[int, int]] = []  # after each layer: the narrowest place before the next, and its width
    for index, unit in enumerate(parts):
        if has_layer := any(is_layer(graph, node) for node in unit):
            gaps.append((index + 1, len(parts)))
        if has_layer or any(waiting.intersection(node.inputs) for node in unit):
            waiting.update(node.output for node in unit)
        waiting = {name for name in waiting if last_read.get(name, 0) > index}
        if gaps and len(waiting) <= gaps[-1][1]:
            gaps[-1] = index + 1, len(waiting)
    cuts = [0]
    while gaps:
        widths = [max(width, 1) for _, width in gaps[: 1 if single_layers else _MAX_BLOCK_LAYERS]]
        chosen = widths.index(min(widths))
        cuts.append(gaps[chosen][0])
        gaps = gaps[chosen + 1 :]
    return [tuple(chain(*parts[start:stop])) for start, stop in pairwise(cuts)]


@dataclass(frozen=True)
class Piece:
    """Some nodes under numbered names, so that pieces which are built alike share one compilation.

    A tensor is quantized where it is read, not where it is made. The range of a piece's output can then be
    learned by the piece that has to work with it.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    owners: tuple[tuple[str, str], ...]  # each rounded copy of a tensor, with the owner of its range
    by_token: tuple[tuple[str, RoundTokens], ...] = ()  # by the output of each node that rounds its input so

    def run(
        self,
        constants: Tensors,
        ranges: ParamsByTensor | None,
        inputs: Tensors,
        quantizer: Quantizer = lambda _, params, x: fake_quantize(params, x),
    ) -> Tensors:
        """The outputs for one example, before their own quantizers. Without `ranges`, the float model's."""
        owners, by_token = dict(self.owners), dict(self.by_token)

        def apply(node: Node, tensors: Mapping[str, Array]) -> Array:
            if ranges is not None and node.output in by_token:
                x = by_token[node.output].rounded(tensors[node.inputs[0]])
                return node.apply({**tensors, node.inputs[0]: x})
            if ranges is None or node.output not in owners:
                return node.apply(tensors)
            return quantizer(node.inputs[0], ranges[owners[node.output]], tensors[node.inputs[0]])

        tensors = interpret(self.nodes, constants | inputs, apply)
        return {name: tensors[name] for name in self.outputs}


@program(static="piece")
def run_examples(piece: Piece, constants: Tensors, ranges: ParamsByTensor | None, inputs: Tensors) -> Tensors:
    return jax.vmap(lambda example: piece.run(constants, ranges, example))(inputs)


class Cut:
    """A piece of a plan, with the way between the graph's names and the piece's."""

    def __init__(self, plan: Plan, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        # Nodes that only move codes commute with rounding.
        forwarded = {n.output for n in nodes if isinstance(n.op, ForwardingOp) and n.output in plan.shared}
        forwarded |= {node.output for node in nodes if isinstance(node.op, Scan)}
        self.owners = {
            name: plan.grid(name)
            for node in nodes
            for name in node.inputs
            if node.output not in forwarded and plan.scheme(name) and not plan.graph.is_constant(name)
        }
        used = [*(name for node in nodes for name in (*node.reads, node.output)), *self.owners.values()]
        self.read = {name for node in nodes for name in node.reads}
        self.names = {name: str(index) for index, name in enumerate(dict.fromkeys(used))}
        copies = {self.names[name]: f"{self.names[name]}:rounded" for name in self.owners}
        own: dict[str, Node] = {}
        for node in nodes:
            step = node.renamed(self.names).replace(name=node.op.kind)
            if node.output not in forwarded:
                for x in filter(copies.get, step.inputs):
                    own.setdefault(copies[x], Node("round", Identity(), (x,), copies[x]))
                step = step.replace(inputs=tuple(copies.get(x, x) for x in step.inputs))
            own[step.output] = step
        owners = tuple((copies[self.names[name]], self.names[owner]) for name, owner in self.owners.items())
        tokens = tuple(
            (self.names[n.output], plan.by_token[n.name]) for n in nodes if n.name in plan.by_token
        )
        self.piece = Piece(tuple(own.values()), tuple(self.names[name] for name in outputs), owners, tokens)

    def inward(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that the piece reads, under its names."""
        return {own: values[name] for name, own in self.names.items() if name in self.read and name in values}

    def ranges(self, qparams: ParamsByTensor) -> ParamsByTensor:
        """The ranges of the activations that the piece reads, under its names."""
        return {self.names[owner]: qparams[owner] for owner in self.owners.values()}

    def outward(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[own] for name, own in self.names.items() if own in values}
