"""Converters for LSTM, GRU and RNN: in each direction, one product of all the inputs and then a loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qjax.importers import operators
from qjax.importers.onnx.context import OPERATORS, OnnxContext, converts
from qjax.importers.values import Value, floats, refuse_if
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.dense import Dense
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Broadcast, Gather
from qjax.ops.requantize import Concat, Where

Function = Callable[[Value], Value]

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULT_FUNCTIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ONE_MINUS = Elementwise((("sub", 1.0, "x"),))
# Each activation, after the number of its parameters: none, alpha, or alpha and beta.
_FUNCTIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "affine": (2, lambda g, x, a, b: g.function(g.function(x, "mul", a), "add", b)),
    "elu": (1, lambda *given: OPERATORS["Elu"](*given)),
    "hardsigmoid": (2, lambda *given: OPERATORS["HardSigmoid"](*given)),
    "leakyrelu": (1, lambda *given: OPERATORS["LeakyRelu"](*given)),
    "relu": (0, lambda *given: OPERATORS["Relu"](*given)),
    "scaledtanh": (2, lambda g, x, a, b: g.function(g.function(g.function(x, "mul", b), "tanh"), "mul", a)),
    "sigmoid": (0, lambda g, x: g.function(x, "sigmoid")),
    "softplus": (0, lambda g, x: g.function(x, "softplus")),
    "softsign": (0, lambda *given: OPERATORS["Softsign"](*given)),
    "tanh": (0, lambda g, x: g.function(x, "tanh")),
    "thresholdedrelu": (1, lambda *given: OPERATORS["ThresholdedRelu"](*given)),
}


class _Cell(NamedTuple):
    """One direction. Each kind's method makes the new state from a step's input product and the old state."""

    g: OnnxContext
    weight: Value  # [hidden, gates * hidden]
    bias: Value | None  # where it cannot join the input's
    peepholes: Value | None
    functions: Sequence[Function]
    clip: float | None
    variant: bool  # input_forget, or linear_before_reset

    def rnn(self, x: Value, h: Value) -> list[Value]:
        return [self.gate(0, self.sum(x, self.product(h, self.weight), "gates"))]

    def lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        i, o, f, new = self.parts(self.sum(x, self.product(h, self.weight), "gates"), 4)
        peepholes = self.parts(self.peepholes, 3) if self.peepholes else []

        def gate(y: Value, index: int, c: Value) -> Value:
            return self.gate(0, self.sum(y, self.times(peepholes[index], c)) if peepholes else y)

        i = gate(i, 0, c)
        f = self.g.add(_ONE_MINUS, i) if self.variant else gate(f, 2, c)
        c = self.sum(self.times(f, c), self.times(i, self.gate(1, new)), "cell")
        return [self.times(gate(o, 1, c), self.functions[2](c), "hidden"), c]

    def gru(self, x: Value, h: Value) -> list[Value]:
        cut = partial(operators.split, self.g, axis=-1, lengths=[2 * h.shape[-1], h.shape[-1]])
        if self.variant:
            gates, new = cut(self.product(h, self.weight, self.bias))
        else:
            weights = [_named(part, self.weight) for part in cut(self.weight)]
            gates = self.product(h, weights[0])
        x_gates, x_new = cut(x)
        # Apart, so that z and 1 - z are each one table of the same sum.
        z, r = (self.gate(0, part) for part in self.parts(self.sum(x_gates, gates, "gates"), 2))
        new = self.times(r, new) if self.variant else self.product(self.times(r, h), weights[1])
        new = self.times(self.g.add(_ONE_MINUS, z), self.gate(1, self.sum(x_new, new)))
        return [self.sum(new, self.times(z, h), "hidden")]

    def gate(self, function: int, x: Value) -> Value:
        x = x if self.clip is None else self.g.function(x, "clip", -self.clip, self.clip)
        return self.functions[function](x)

    def parts(self, x: Value, count: int) -> list[Value]:
        return operators.split(self.g, x, -1, [x.shape[-1] // count] * count)

    def product(self, h: Value, weight: Value, bias: Value | None = None) -> Value:
        return self.g.add(Dense(), h, weight, bias, name="recurrent")

    def sum(self, a: Value, b: Value, name: str | None = None) -> Value:
        return self.g.add(Add(), a, b, name=name)

    def times(self, a: Value, b: Value, name: str | None = None) -> Value:
        return self.g.add(Multiply(), a, b, name=name)


@converts(*_DEFAULT_FUNCTIONS)
def recurrent(
    g: OnnxContext,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    kind, directions, prefix = g.node.op_type, _BACKWARDS[direction], g.prefix
    names = [name.decode() for name in activations or ()] or _DEFAULT_FUNCTIONS[kind] * len(directions)
    functions, count = (
        [*_functions(g, names, activation_alpha, activation_beta)],
        len(_DEFAULT_FUNCTIONS[kind]),
    )
    x = g.transpose(floats(x), (1, 0, 2) if layout else (0, 1, 2))
    batch, hidden = g.sizes(x)[1], r.shape[-1]
    sides = {each.shape[0] for each in (w, r, b, peepholes) if each}
    if sides != {len(directions)} or hidden_size not in (None, hidden):
        raise ValueError(f"its weights {w.shape} and {r.shape} do not fit its direction and its hidden size")
    if clip is not None and not clip > 0:
        raise ValueError(f"its clip is {clip}, and must be positive")

    def start(given: Value | None, side: int) -> Value:
        if given is None:
            return g.add(Broadcast((batch, hidden)), Value.known(np.float32(0)))
        return g.add(Gather(layout), given, Value.known(side))

    results = []
    for side, backwards in enumerate(directions):
        g.prefix = prefix + "reverse:" * side
        weight, recurrence = (g.transpose(_of_side(g, each, side), (1, 0)) for each in (w, r))
        bias = own_bias = None
        if b:
            halves = operators.split(g, _of_side(g, b, side), 0, [w.shape[1]] * 2)
            bias, own_bias = (_named(half, b) for half in halves)
            bias = bias if linear_before_reset else _named(g.add(Add(), bias, own_bias), b)
        cell = _Cell(
            g,
            recurrence,
            own_bias,
            peepholes and _of_side(g, peepholes, side),
            functions[side * count : (side + 1) * count],
            clip,
            bool(input_forget or linear_before_reset),
        )
        products = g.add(Dense(), x, weight, bias, name="input")
        initial = [start(given, side) for given in ((h, c) if kind == "LSTM" else (h,))]
        results.append(_run(g, getattr(cell, kind.lower()), products, initial, lengths, backwards))
    g.prefix = prefix
    series, *final = zip(*results, strict=True)
    return [
        g.transpose(_joined(g, series, 1), (2, 0, 1, 3) if layout else range(4)),
        *(_joined(g, state, layout) for state in final),
    ]


def _run(
    g: OnnxContext, cell: Any, x: Value, initial: list[Value], lengths: Value | None, backwards: bool
) -> list[Value]:
    """The outputs of all steps, and the last state. Past its length, a row keeps its state and gives 0."""
    steps, zero = g.sizes(x)[0], Value.known(np.float32(0))
    is_whole = lengths is None or (lengths.constant and set(np.ravel(lengths.data).tolist()) == {steps})  # type: ignore[arg-type]
    ends = None if is_whole or lengths is None else operators.unsqueeze(g, lengths, [1])

    def step(index: Value, *old: Value) -> list[Value]:
        new = cell(g.add(Gather(0), x, index), *old)
        if ends is None:
            return [*new, new[0]]
        within = g.add(Compare("lt"), index, ends)
        return [g.add(Where(), within, a, b) for a, b in zip([*new, new[0]], [*old, zero], strict=True)]

    *final, series = g.loop(steps, initial, step, backwards)
    if ends is not None:  # ONNX Runtime ends an empty sequence in the state 0
        started = g.add(Compare("gt"), ends, Value.known(0))
        final = [g.add(Where(), started, state, zero) for state in final]
    return [series, *final]


def _functions(
    g: OnnxContext, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Function]:
    """Each takes the next alpha and beta only if it has such a parameter."""
    parameters = iter(alphas), iter(betas)
    for name in names:
        refuse_if(name.lower() not in _FUNCTIONS, f"the activation {name!r}")
        count, function = _FUNCTIONS[name.lower()]
        given = [value for values in parameters[:count] if (value := next(values, None)) is not None]
        has_defaults = name.lower() in ("elu", "hardsigmoid", "leakyrelu") and not given
        refuse_if(len(given) < count and not has_defaults, f"{name} without its alpha or beta")
        yield partial(lambda function, given, x: function(g, x, *given), function, given)


def _named(part: Value, whole: Value) -> Value:
    """A part of a stored weight is called after it."""
    while whole.view_of:
        whole = whole.view_of[1]
    part.name = whole.name if part.constant else part.name
    return part


def _of_side(g: OnnxContext, weights: Value, side: int) -> Value:
    if weights.shape[0] == 1:  # a view, so that a weight which several nodes read stays one
        return operators.squeeze(g, weights, [0])
    return _named(g.add(Gather(0), weights, Value.known(side)), weights)


def _joined(g: OnnxContext, sides: Sequence[Value], axis: int) -> Value:
    """Along a new axis of directions."""

    def widened(y: Value) -> Value:
        if g.sizes(y)[-2] != 1:
            return operators.unsqueeze(g, y, [axis])
        # A reshape would not tell the new axis from a batch of 1.
        order = [*range(1, y.rank + 1)]
        return g.transpose(g.add(Broadcast((1,) * (y.rank + 1)), y), [*order[:axis], 0, *order[axis:]])

    return g.add(Concat(axis), *map(widened, sides)) if sides[1:] else widened(sides[0])
