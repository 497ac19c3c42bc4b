"""Converters for TFLite's LSTM, RNN and SVDF. Their variable tensors become the model's state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.graph import claim_name
from qjax.graph.interface import Port
from qjax.importers import operators
from qjax.importers.context import Converter
from qjax.importers.tflite.context import TfliteContext
from qjax.importers.values import Value, refuse_if
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.layer_norm import LayerNorm
from qjax.ops.movement import Gather
from qjax.ops.requantize import Concat
from qjax.targets.litert.file.flatbuffer import CLIPS, Operator, Subgraph, Tensor

# The new state, of which the first is the output, from a step's input product and the old state.
Cell = Callable[..., list[Value]]

_TANH = 4
_NORM_EPSILON = 1e-8
_LSTM_WEIGHTS = 17  # the operands between an LSTM's input and its state


def with_state_edges(subgraph: Subgraph) -> Subgraph:
    """Each variable becomes a float input, and its last value an output that feeds it.

    An operator gets a further output for each variable that it updates.
    """
    first: dict[Tensor, Tensor] = {}
    latest: dict[Tensor, Tensor] = {}
    taken = {x.name for each in subgraph.operators for x in (*each.inputs, *each.outputs) if x}

    def rewritten(operator: Operator) -> Operator:
        variables = [x for x in operator.inputs if x and x.variable and operator.code in CONVERTERS]
        for x in (x for x in variables if x not in first):
            name = claim_name(x.name, taken) if x.name in (y.name for y in first.values()) else x.name
            first[x] = latest[x] = Tensor(name, x.shape, free=(0,) * _has_free_batch(operator, subgraph))
        inputs = [latest.get(x, x) for x in operator.inputs]
        latest.update(
            {x: first[x].replace(name=claim_name(f"{first[x].name}:next", taken)) for x in variables}
        )
        options = dict(operator.options)
        if variables:  # here it is the cell's function, and no clip of the result
            options["function"] = options.pop("fusedActivationFunction", 0)
            inputs = [*map(_signed, inputs)]
            if inputs[0].scale is not None:  # The integer kernels ignore it.
                options["function"] = _TANH if "LSTM" in operator.code else 0
        return Operator(operator.code, inputs, [*operator.outputs, *(latest[x] for x in variables)], options)

    converted, source = [*map(rewritten, subgraph.operators)], subgraph.interface
    if not first or source is None:
        return subgraph
    ports = [[Port(x.name, x.dtype, x.name) for x in side.values()] for side in (first, latest)]
    interface = dataclasses.replace(
        source, inputs=(*source.inputs, *ports[0]), outputs=(*source.outputs, *ports[1])
    )
    outputs = [*(latest.get(y, y) for y in subgraph.outputs), *latest.values()]
    return Subgraph([*subgraph.inputs, *first.values()], converted, outputs, interface, variables=len(first))


def _signed(x: Any) -> Any:
    """These kernels read the bytes of uint8 weights as int8, which is what old converters meant."""
    if x is None or x.dtype != "uint8" or x.data is None or x.scale is None:
        return x
    return x.replace(dtype="int8", data=x.data.view(np.int8), zero_point=0 * x.zero_point)


def _has_free_batch(operator: Operator, subgraph: Subgraph) -> bool:
    """The runtime cannot resize a variable, so a file seldom says that its batch is free."""
    if operator.options.get("timeMajor"):
        return 1 in operator.inputs[0].free
    return any(0 in x.free for x in (operator.inputs[0], *subgraph.inputs[:1]))


def _function(g: TfliteContext, x: Value) -> Value:
    if (number := g.option("function")) == _TANH:
        return g.function(x, "tanh")
    refuse_if(number not in CLIPS, "the activation SIGN_BIT")
    return g.function(x, "clip", *clip) if (clip := CLIPS[number]) else x


def _clipped(g: TfliteContext, x: Value, option: str) -> Value:
    return g.function(x, "clip", -limit, limit) if (limit := g.option(option)) > 0 else x


def _joined(g: TfliteContext, parts: Sequence[Value | None]) -> Value:
    """The weights or biases of all the gates as one, which is called after the first."""
    given = [part for part in parts if part]
    whole = g.add(Concat(0), *given) if given[1:] else given[0]
    whole.name = given[0].name if whole.constant else whole.name
    return whole


def _dense(g: TfliteContext, x: Value, weight: Value, bias: Value | None, name: str) -> Value:
    return g.add(Dense(), x, g.transpose(weight, (1, 0)), bias, name=name)


def _lstm(g: TfliteContext, x: Value, given: Sequence[Any]) -> tuple[Value, Cell]:
    """The gates come in the order input, forget, cell, output. Without the first, it is 1 - forget."""
    weights, recurrent, (*peepholes, last_peephole), biases = given[:4], given[4:8], given[8:11], given[11:15]
    peepholes, (projection, projection_bias) = [*peepholes, None, last_peephole], given[15:17]
    norms, gates = given[17:] or [None] * 4, range(weights[0] is None, 4)
    # A layer norm comes before its gate's bias.
    products = _dense(
        g, x, _joined(g, weights), None if norms[1] else _joined(g, biases[gates[0] :]), "input"
    )
    recurrence = _joined(g, recurrent)
    refuse_if(recurrence.rank != 2, "a diagonal recurrence")

    def cell(x: Value, h: Value, c: Value) -> list[Value]:
        total = g.add(Add(), x, _dense(g, h, recurrence, None, "recurrent"), name="gates")
        parts = dict(zip(gates, operators.split(g, total, -1, [c.shape[-1]] * len(gates)), strict=True))

        def gate(index: int, c: Value) -> Value:
            y = parts[index]
            y = g.add(Add(), y, g.add(Multiply(), peepholes[index], c)) if peepholes[index] else y
            y = g.add(LayerNorm(_NORM_EPSILON), y, norms[index], biases[index]) if norms[index] else y
            return _function(g, y) if index == 2 else g.function(y, "sigmoid")

        forget = gate(1, c)
        admit = gate(0, c) if 0 in gates else g.add(Elementwise((("sub", 1.0, "x"),)), forget)
        terms = g.add(Multiply(), forget, c), g.add(Multiply(), admit, gate(2, c))
        c = _clipped(g, g.add(Add(), *terms, name="cell"), "cellClip")
        h = g.add(Multiply(), gate(3, c), _function(g, c), name="hidden")
        if projection:
            h = _clipped(g, _dense(g, h, projection, projection_bias, "projection"), "projClip")
        return [h, c]

    return products, cell


def _rnn(g: TfliteContext, x: Value, given: Sequence[Any]) -> tuple[Value, Cell]:
    weight, recurrence, bias = given

    def cell(x: Value, h: Value) -> list[Value]:
        return [_function(g, g.add(Add(), x, _dense(g, h, recurrence, None, "recurrent"), name="gates"))]

    return _dense(g, x, weight, bias, "input"), cell


def _run(
    g: TfliteContext, x: Value, cell: Cell, state: Sequence[Value], backwards: bool = False
) -> list[Value]:
    """The outputs of all steps, and the last state. A matrix is one step."""
    if x.rank == 2:
        return [(new := cell(x, *state))[0], *new]
    axis = 0 if g.option("timeMajor") or g.operator.code == "LSTM" else 1

    def step(index: Value, *old: Value) -> list[Value]:
        return [*(new := cell(g.add(Gather(axis), x, index), *old)), new[0]]

    *final, series = g.loop(g.sizes(x)[axis], state, step, backwards)
    return [g.transpose(series, (axis, 1 - axis, 2)), *final]


def _one_lstm(g: TfliteContext, x: Value, *given: Any) -> list[Value]:
    refuse_if(g.option("kernelType"), "its basic kernel")
    weights, (h, c, *norms) = given[:_LSTM_WEIGHTS], given[_LSTM_WEIGHTS:]
    return _run(g, *_lstm(g, x, [*weights, *norms]), [h, c])


def _both_ways(
    g: TfliteContext, layer: Any, x: Value, sides: Sequence[Any], extra: Sequence[Any]
) -> list[Value]:
    """Each side is its weights and its state. An auxiliary input without weights feeds the backward one."""
    refuse_if(any(extra[1:]), "an auxiliary input with weights of its own")
    products, cell = layer(g, x, sides[0][0])
    forward, *first = _run(g, products, cell, sides[0][1])
    g.prefix += "reverse:"
    products, cell = layer(g, extra[0] or x, sides[1][0])
    backward, *second = _run(g, products, cell, sides[1][1], backwards=True)
    series = [g.add(Concat(2), forward, backward)] if g.option("mergeOutputs") else [forward, backward]
    return [*series, *first, *second]


def _two_lstms(g: TfliteContext, x: Value, *given: Any) -> list[Value]:
    weights, rest = given[: 2 * _LSTM_WEIGHTS], given[2 * _LSTM_WEIGHTS :]
    sides = (weights[:_LSTM_WEIGHTS], rest[:2]), (weights[_LSTM_WEIGHTS:], rest[2:4])
    return _both_ways(g, _lstm, x, sides, rest[4:])


def _two_rnns(g: TfliteContext, x: Value, *given: Any) -> list[Value]:
    return _both_ways(g, _rnn, x, ((given[:3], given[3:4]), (given[4:7], given[7:8])), given[8:])


def _svdf(g: TfliteContext, x: Value, features: Value, time: Value, bias: Any, state: Value) -> list[Value]:
    """A dense layer, and a filter over its last results (Nakkiran et al., Interspeech 2015).

    The state holds those frame by frame, oldest first, so that the filter is a grouped convolution.
    """
    (filters, memory), rank, batch = time.shape, g.option("rank"), g.sizes(x)[0]
    newest = _dense(g, x, features, None, "input")
    state = g.add(Concat(1), operators.crop(g, state, [(0, 0), (filters, 0)]), newest, name="memory")
    window = g.transpose(g.reshape(time, (filters // rank, rank, memory, 1)), (2, 3, 1, 0))
    frames = g.reshape(state, (batch, memory, 1, filters))
    y = g.add(Conv(groups=filters // rank), frames, window, bias, name="time")
    return [g.reshape(_function(g, y), (batch, filters // rank)), state]


def _layer(kind: str, convert: Converter) -> Converter:
    """Its nodes are called `kind:...`, as those of an ONNX layer are."""

    def converter(g: TfliteContext, x: Value, *given: Any) -> list[Value]:
        if g.on_codes:
            raise QjaxError(
                "qjax does not reproduce the arithmetic of this layer in a quantized file. Load it with "
                "as_float=True, and quantize that."
            )
        g.prefix = f"{claim_name(kind, g.layers)}:"
        results, g.prefix = convert(g, x, *given), ""
        return results

    return converter


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _layer("lstm", _one_lstm)),
    **dict.fromkeys(
        ("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"),
        _layer("rnn", lambda g, x, *given: _run(g, *_rnn(g, x, given[:3]), given[3:])),
    ),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _layer("lstm", _two_lstms),
    "BIDIRECTIONAL_SEQUENCE_RNN": _layer("rnn", _two_rnns),
    "SVDF": _layer("svdf", _svdf),
}
