"""Rewrites an integer model with codebooks or rounding functions as one on plain grids, for a runtime."""

from typing import Any

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import Node, claim_name
from qjax.ops.elementwise import Elementwise
from qjax.readings.integer import IntegerModel, assemble
from qjax.schemes import QuantParams
from qjax.schemes.packed import unpacked
from qjax.schemes.params import decode, encode
from qjax.schemes.views import View, making, moving


def on_plain_grids(model: IntegerModel, integer_edges: bool = False) -> IntegerModel:
    """The same values, with each view of a tensor as a tensor of its own, and each table as a node."""
    plan, graph = model.plan, model.graph
    if not plan.views:
        return model
    for name in (name for name, _ in graph.state if integer_edges and name in plan.views):
        raise QjaxError(
            f"the state {name!r} is {plan.schemes[name].name}, whose codes would leave the file on another "
            "grid than they enter on. Save with edges='float'."
        )
    own, weights = model.qparams, {name: unpacked(x) for name, x in model.weights.items()}
    qparams = {
        name: plan.views[name].params(own[name]) if name in plan.views else own[name] for name in plan.schemes
    }
    for name in weights.keys() & plan.views.keys():
        in_float = all(node.name in plan.float_ops for node in graph.consumers(name))
        if plan.views[name].scheme.bits > 8 and in_float and name not in plan.shared.values():
            weights[name] = decode(own[name], weights[name])
            del qparams[name]
        else:
            weights[name] = plan.views[name].read(weights[name])

    taken, shared, tables = graph.names(), dict(plan.shared), list[Node]()

    def table(tensor: str, view: View, source: str, result: str, clip: Any = None) -> Node:
        plain = plan.views[plan.owner(tensor)]
        qparams[source], qparams[result] = view.params(own[tensor]), plain.params(own[tensor])
        op = _lookup(view, plain, own[tensor], clip)
        tables.append(Node(claim_name(f"{tensor}:table", taken), op, (source,), result))
        return tables[-1]

    def finer(tensor: str) -> View:
        scheme = own[tensor].scheme
        if (view := making(scheme, plan.target.activations.rounding, 8)) is None:
            raise QjaxError(
                f"a runtime's 8 bits cannot tell the thresholds of {scheme.name} apart, which {tensor!r} "
                "has. Give it fewer levels, or save the model as .safetensors."
            )
        return view

    names = {x: claim_name(f"{x}:levels", taken) for x in graph.input_names if x in plan.views}
    nodes = [table(x, finer(x), x, name) for x, name in names.items()]
    shared = {name: names.get(owner, owner) for name, owner in shared.items()}
    for node in graph.live_nodes:
        name, is_integer = node.output, node.name in plan.integer_nodes
        node, moves = node.renamed(names), is_integer and plan.target.form(node.op).keeps_params(node.op)
        if plan.owner(name) not in plan.views or (moves and not node.clip and node.op.kind != "pad"):
            nodes.append(node)
            continue
        view = moving(own[name].scheme, plan.target.activations.rounding) if moves else finer(name)
        source = claim_name(f"{name}:finer", taken)
        nodes.append(node.replace(output=source, clip=None if is_integer else node.clip))
        assert view is not None
        nodes.append(table(name, view, source, name, node.clip if is_integer else None))
        if moves:
            shared[source] = shared[name]
    qparams = {name: params for name, params in qparams.items() if name not in shared}
    plain = plan.replace(
        graph=graph.replace(nodes, outputs=tuple(names.get(name, name) for name in graph.outputs)),
        schemes={name: params.scheme for name, params in qparams.items()},
        shared=shared,
        tied={name: source for name, source in plan.tied.items() if not {name, source} & names.keys()},
        integer_nodes=plan.integer_nodes | {node.name for node in tables},
    )
    return assemble(plain, qparams, weights)


def _lookup(source: View, result: View, own: QuantParams, clip: Any) -> Elementwise:
    """The real value on the grid of `result`, for each code on that of `source`."""
    codes = np.arange(source.scheme.qmin, source.scheme.qmax + 1, dtype=np.int32)
    limits = np.asarray(encode(own, np.float32(clip))) if clip else own.scheme.format.code_range
    made = source.made(jax.device_put(codes), own.zero_point).clip(*map(int, limits))
    values, grid = jax.device_get((decode(result.params(own), result.read(made)), source.params(own)))
    step = float(grid.scale)
    return Elementwise.of("lookup", (codes[0] - float(grid.zero_point)) * step, step, *values)
