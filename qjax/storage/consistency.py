"""Whether the parts of a stored model fit together. A checksum only shows that they are as written."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import numpy as np

from qjax.devices import unchecked
from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.interface import OUTPUT_KINDS
from qjax.graph.loops import enclosing_loops, schedule
from qjax.graph.shapes import Specs, infer_spec, specs_of
from qjax.limits import check_tensor
from qjax.readings import encoding
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.readings.plan import Plan
from qjax.readings.reading import check_constraints, check_shape
from qjax.readings.simulated import SimulatedModel
from qjax.schemes.packed import unpacked


def check_model(model: Model | SimulatedModel | IntegerModel) -> None:
    """Raises unless the model runs on its example inputs, within the limits. Only shapes are computed."""
    graph = model.graph
    inputs = _inputs(graph)
    nodes = graph.live_nodes if isinstance(model, IntegerModel) else graph.nodes
    tensors, loops = _check_graph(graph, nodes, inputs, model.constant_specs), enclosing_loops(graph.nodes)
    _require(not any(map(loops.get, graph.outputs)), "an output lies inside a loop")
    if isinstance(model, Model):
        schedule(graph.nodes)
        return
    if isinstance(model, SimulatedModel):
        for name, params in model.params["ranges"].items():
            is_float32 = all(array.dtype == np.float32 for array in jax.tree.leaves(params))
            _require(is_float32, f"the range of {name!r} is not float32")
    _check_plan(model.plan)
    if isinstance(model, IntegerModel):
        _check_codes(model)
    with unchecked():
        results = jax.eval_shape(_activations, model, inputs)
    for name, result in results.items():
        shape = result.shape[len(loops.get(name, ())) :]
        _require(
            shape == tensors[name].shape or graph.producers[name].op.kind == "scan",
            f"the parameters of {name!r} do not fit its shape",
        )


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise QjaxError(problem)


def _inputs(graph: Graph) -> Specs:
    for spec in graph.inputs:
        check_tensor(f"The input {spec.name!r}", spec.example)
        _require(all(type(size) is int and size >= 0 for size in spec.example), f"{spec.name!r} has no shape")
        _require(all(size >= 0 for size in spec.sizes if type(size) is int), f"{spec.name!r} has no shape")
        _require(spec.batch_axis in (None, *range(len(spec.sizes))), f"{spec.name!r} lacks its batch axis")
        check_shape(spec, spec.example)
    specs = {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in graph.inputs}
    check_constraints(graph, specs)
    return specs


def _check_graph(graph: Graph, nodes: Iterable[Any], inputs: Specs, weights: Specs) -> Specs:
    """Returns the shape of every tensor."""
    hash(graph)
    nodes = list(nodes)
    _check_names("tensor", [*graph.input_names, *weights, *(node.output for node in nodes)])
    _require(isinstance(graph.outputs, tuple) and graph.outputs, "it has no outputs")
    _check_edges(graph)
    specs = inputs | weights
    for node in nodes:
        _check_present(node.reads, specs)
        _require(isinstance(node.name, str) and isinstance(node.inputs, tuple), f"{node.name!r} is no node")
        is_clip = node.clip is None or (len(node.clip) == 2 and float(node.clip[0]) <= node.clip[1])
        _require(is_clip, f"the clip of {node.name!r} is no range")
        specs[node.output] = infer_spec(node, specs)
        check_tensor(f"The result of {node.name!r}", specs[node.output].shape)
    _check_present(graph.outputs, specs)
    return specs


def _check_edges(graph: Graph) -> None:
    kinds, interface = graph.output_kinds, graph.interface
    fit = len(kinds) in (0, len(graph.outputs)) and set(kinds) <= {None, *OUTPUT_KINDS}
    _require(fit, "the kinds of its outputs do not fit them")
    _require(len(graph.output_axes) in (0, len(graph.outputs)), "the axes of its outputs do not fit them")
    for name, output in graph.state:
        _require(name in graph.input_names and output in graph.outputs, f"it has no state {name!r}")
    if interface is not None:
        counts = len(interface.inputs), len(interface.outputs)
        _require(counts == (len(graph.inputs), len(graph.outputs)), "its interface does not fit it")
        for port in (*interface.inputs, *interface.outputs):
            _require(isinstance(port.name, str) and np.dtype(port.dtype), f"{port.name!r} is no port")


def _check_names(what: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        _require(isinstance(name, str) and count == 1, f"{name!r} is not the name of one {what}")


def _check_present(names: Iterable[str], specs: Specs) -> None:
    missing = [name for name in names if name not in specs]
    _require(not missing, f"it lacks the tensors {missing}")


def _check_plan(plan: Plan) -> None:
    hash(plan)
    _require({type(plan.exact), type(plan.preserve_type)} == {bool}, "a flag of its plan is not a boolean")
    _check_names("node", (node.name for node in plan.graph.live_nodes))
    nodes = {node.name for node in plan.graph.nodes}
    strays = {*plan.integer_nodes, *plan.dynamic, *plan.accumulator_bits} - nodes
    strays |= {*plan.shared.values(), *plan.tied, *plan.tied.values()} - {*plan.schemes}
    _require(not strays, f"its plan names {sorted(strays)}, which it does not define")


def _check_codes(model: IntegerModel) -> None:
    """Kernels trust the type of each code, and that each table has its length."""
    plan = model.plan
    for name, scale in model.scales.items():
        values = np.asarray(scale)
        is_valid = values.dtype == np.float32 and np.isfinite(values).all() and (values > 0).all()
        _require(is_valid, f"the scale of {name!r} is not a positive float32")
    whole = {name: x for name, x in model.zero_points.items() if not plan.schemes[name].offset}
    for name, x in model.zero_points.items():
        _require(
            name in whole or (x.dtype == np.float32 and np.isfinite(x).all()),
            f"{name!r} has no finite offsets",
        )
    for name, codes in (*model.weights.items(), *whole.items()):
        if scheme := plan.scheme(name):
            _require(codes.dtype == scheme.dtype, f"{name!r} has {codes.dtype} codes, not {scheme.dtype}")
    for node, _ in encoding.biased_nodes(plan):
        _require(model.weights[node.inputs[2]].dtype == np.int32, f"the bias of {node.name!r} is not int32")
    expected = jax.eval_shape(partial(_derived, plan), model)
    for node, own in expected.items():
        _require(specs_of(own) == specs_of(model.constants[node]), f"the constants of {node!r} do not fit it")


def _derived(plan: Plan, model: IntegerModel) -> Any:
    weights = {name: unpacked(codes) for name, codes in model.weights.items()}
    return encoding.derive_constants(plan, model.qparams, weights)


def _activations(model: SimulatedModel | IntegerModel, inputs: Any) -> Any:
    tensors = model.forward(inputs)
    return {name: tensors[name] for name in model.graph.activations}
