"""An elementwise function in the few operators that both TFLite Micro and Ethos-U run on codes.

Neither has an operator that looks values up in a table.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax.ops.elementwise import Elementwise
from qjax.targets.exporting import SPELLED_OUT, run_steps

# Up to so many operators that round, an 8-bit function stays in 8 bits, which halves its memory.
_NARROW_STEPS = 2
# A fitted function is this close to the real one. That is a step of 16 bits on a range of ±8.
# For a function that varies by less than 1 around zero, it is this share of what it varies by.
_TOLERANCE = 2.5e-4
_NEAR = np.linspace(0, 12, 385)
_DISTANCES = np.concatenate([_NEAR, np.geomspace(13, 512, 32)])
_UNARY = {"sigmoid": "LOGISTIC", "tanh": "TANH", "abs": "ABS", "leaky_relu": "LEAKY_RELU"}
EXACT = ("INPUT", "CONSTANT", "BOUND", "MAXIMUM", "MINIMUM")


class Step(NamedTuple):
    """An operator, or else the INPUT, a CONSTANT, or a BOUND: a constant on the grid of its operand."""

    code: str
    operands: tuple[int, ...]  # the places of earlier steps
    dtype: str
    number: float = 0.0  # a constant's value, or the slope of LEAKY_RELU


class Program(NamedTuple):
    """The last step gives the output's codes, which are then clipped to the real `bounds`."""

    steps: tuple[Step, ...]
    bounds: tuple[float, float]


class _Unspelled(Exception):
    pass


class _Value(NamedTuple):
    """A step's result. A clip waits until it is read, since that of the output costs nothing."""

    place: int
    lo: float = -math.inf
    hi: float = math.inf


@lru_cache(maxsize=256)
def spell(op: Elementwise, wide: bool) -> Program | None:
    """The function on int16 codes if `wide`, and else on int8 ones. None if it cannot be written."""
    edge = "int16" if wide else "int8"
    for write in (lambda f, x: run_steps(op, x, f), lambda f, x: _fitted(op, f, x)):
        try:
            program = _Speller(edge, edge).program(write)
            is_short = sum(step.code not in EXACT for step in program.steps) <= _NARROW_STEPS
            return program if wide or is_short else _Speller(edge, "int16").program(write)
        except _Unspelled:
            continue
    return None


class _Speller:
    def __init__(self, edge: str, dtype: str) -> None:
        self.edge, self.dtype, self.steps = edge, dtype, [Step("INPUT", (), edge)]

    def program(self, write: Callable[..., _Value]) -> Program:
        x = _Value(0) if self.dtype == self.edge else self._add("QUANTIZE", _Value(0))
        y = write(self, x)
        last = self.steps[y.place]
        has_own_grid = last.code in (*EXACT, "LOGISTIC", "TANH")
        if has_own_grid or last.dtype != self.edge or y.place != len(self.steps) - 1:
            self.steps.append(Step("QUANTIZE", (y.place,), self.edge))
        return Program(tuple(self.steps), (y.lo, y.hi))

    def __call__(self, function: str, *operands: Any) -> _Value:
        """One of `elementwise.FUNCTIONS`, of earlier values and numbers."""
        f = self
        match function, operands:
            case (("add" | "mul" | "max" | "min"), (float() as number, _Value() as x)):
                return f(function, x, number)
            case "clip", (_Value() as x, float() as lo, float() as hi):
                return _Value(x.place, *(min(max(bound, lo), hi) for bound in (x.lo, x.hi)))
            case "max", (x, float() as lo):
                return f("clip", x, lo, math.inf)
            case "min", (x, float() as hi):
                return f("clip", x, -math.inf, hi)
            case (("max" | "min"), (a, b)):
                return f("add", a, f(function, f("sub", b, a), 0.0))
            case ("add" | "sub", (x, 0.0)) | ("mul" | "pow", (x, 1.0)) | ("stop_gradient", (x,)):
                return x
            case (("add" | "sub" | "mul"), (a, b)):
                return self._add(function.upper(), a, b)
            case "div", (x, float() as divisor) if divisor:
                return f("mul", x, 1 / divisor)
            case "neg", (x,):
                return f("mul", x, -1.0)
            case "pow", (x, 2.0 | 3.0 | 4.0 as power):
                return f("mul", x, f("pow", x, power - 1))
            case "rsqrt", (x,):  # the kernel stops at a negative number
                return self._add("RSQRT", f("max", x, 0.0))
            case "hard_swish", (x,):
                is_native = self.dtype == "int8"
                return self._add("HARD_SWISH", x) if is_native else f("mul", x, f("hard_sigmoid", x))
            case (("gelu" | "gelu_tanh"), (x,)):
                # x * sigmoid(a x + b x³) is the tanh form. With other a and b it is within 2.8e-4 of GELU.
                a, b = (1.5957691, 0.0713548) if function == "gelu_tanh" else (1.6003, 0.0694)
                near = f("clip", x, -5.0, 5.0)
                return f("mul", x, f("sigmoid", f("mul", near, f("add", f("mul", f("square", near), b), a))))
            case (("square" | "silu" | "hard_sigmoid"), _):
                return SPELLED_OUT[function](f, *operands)
            case _, (x, *slope) if function in _UNARY:
                return self._add(_UNARY[function], x, number=slope[0] if slope else 0.0)
        raise _Unspelled

    def _add(self, code: str, *operands: Any, number: float = 0.0) -> _Value:
        return _Value(self._place_of(Step(code, tuple(map(self._read, operands)), self.dtype, number)))

    def _read(self, x: _Value | float) -> int:
        if not isinstance(x, _Value):
            if not math.isfinite(x):
                raise _Unspelled
            return self._place_of(Step("CONSTANT", (), self.dtype, x))
        place = x.place
        for code, bound in (("MAXIMUM", x.lo), ("MINIMUM", x.hi)):
            if math.isfinite(bound):
                constant = self._place_of(Step("BOUND", (place,), self.dtype, bound))
                place = self._place_of(Step(code, (place, constant), self.dtype))
        return place

    def _place_of(self, step: Step) -> int:
        if step not in self.steps:
            self.steps.append(step)
        return self.steps.index(step)


def _fitted(op: Elementwise, f: _Speller, x: _Value) -> _Value:
    """A smooth function that nears a line at each end, as ELU, softplus and Mish do.

    On each side of zero it is `f(0) + slope * x + p(tanh(rate * x))`, with a polynomial p.
    """
    with jax.ensure_compile_time_eval():
        sides = op.sample(np.stack([-_DISTANCES, _DISTANCES])).astype(np.float64)
    if not np.isfinite(sides).all() or not (unit := min(1.0, float(np.ptp(sides[:, : len(_NEAR)])))):
        raise _Unspelled
    total: Any = float(sides[0, 0])
    for sign, clip, values in zip((-1, 1), ("min", "max"), sides - total, strict=True):
        for term in _terms(f, f(clip, x, 0.0), sign * _DISTANCES, values / unit, unit):
            total = f("add", total, term)
    if not isinstance(total, _Value):
        raise _Unspelled
    return total


def _terms(f: _Speller, x: _Value, points: np.ndarray, values: np.ndarray, unit: float) -> Iterator[_Value]:
    """Their sum is `unit * values` at the points."""
    slope = round(float((values[-1] - values[-8]) / (points[-1] - points[-8])), 6)
    rest = values - slope * points
    if slope:
        yield f("mul", x, slope * unit)
    if np.abs(rest).max() <= _TOLERANCE:
        return
    for degree, rate in product(range(1, 9), (1.0, 0.5, 0.75, 0.375, 0.25, 1.5, 2.0)):
        powers = np.tanh(rate * points)[:, None] ** np.arange(degree, 0, -1)
        coefficients = np.linalg.lstsq(powers, rest)[0].round(6)
        if np.abs(powers @ coefficients - rest).max() <= _TOLERANCE:
            break
    else:
        raise _Unspelled
    t = f("tanh", f("mul", x, rate))
    first, *others = (coefficients * unit).tolist()
    result = f("mul", t, first)
    for coefficient in others:  # Horner's rule
        result = f("mul", f("add", result, coefficient), t)
    yield result
