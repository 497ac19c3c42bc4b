"""Any function of one tensor that acts on each value alone. Its integer form is a lookup table."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.graph.op import Op, Range, clip_range, clip_values, is_scale_free
from qjax.graph.target import Codes, Constants, Operand, Site
from qjax.promotion import elementwise, same_rank
from qjax.schemes import QuantParams
from qjax.schemes.estimators import straight_through
from qjax.schemes.params import decode, encode
from qjax.schemes.rounding import divide, divide_wide

# A function's name, then its operands: "x" is the input, "t3" the result of step 3, a float a constant.
Step = tuple[Any, ...]


def quotient(a: Any, b: Any) -> Array:
    """`a / b`, correctly rounded. XLA alone would multiply by `1 / b`, and `floor(41 / 41)` would be 0."""
    if any(getattr(x, "dtype", None) == jnp.float64 for x in (a, b) if isinstance(x, Array)):
        return divide_wide(jnp.asarray(a), jnp.asarray(b))
    return _quotient(a, b)


@jax.jit
def _quotient(a: Array, b: Array) -> Array:
    a, b = same_rank(a.astype(jnp.float32), b.astype(jnp.float32))
    return straight_through(divide(a, b), a / b)


def _hard_sigmoid(x: Array, slope: float = 1 / 6, offset: float = 0.5) -> Array:
    return clip_values(x * slope + offset, 0.0, 1.0)


def _gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _erfc(x: Array) -> Array:
    # JAX 0.12 lowers erfc through Python code that drops to float32 unless 64-bit types are on globally.
    return 1 - lax.erf(x) if x.dtype == jnp.float64 else lax.erfc(x)


def _softplus(x: Array) -> Array:
    positive = x > 0
    return jnp.where(positive, x, 0) + lax.log1p(lax.exp(jnp.where(positive, -x, x)))


def _lookup(x: Array, start: float, step: float, *values: float) -> Array:
    """The nearest of the `values`, which lie at `start + i * step`: a function that a file tabulates."""
    return jnp.take(
        np.array(values, np.float32), jnp.round((x - start) / step).astype(jnp.int32), mode="clip"
    )


# Tables evaluate these in float64, which rules out functions with derivative rules of their own (jax.nn).
FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": quotient,
    "pow": lambda x, y: x ** (int(y) if isinstance(y, float) and y.is_integer() else y),
    "max": jnp.maximum,
    "min": jnp.minimum,
    "neg": lax.neg,
    "abs": lax.abs,
    "sign": lax.sign,
    "floor": lax.floor,
    "ceil": lax.ceil,
    "round": jnp.round,
    "exp": lax.exp,
    "expm1": lax.expm1,
    "log": lax.log,
    "log1p": lax.log1p,
    "sqrt": lax.sqrt,
    "rsqrt": lax.rsqrt,
    "square": lax.square,
    "sin": lax.sin,
    "cos": lax.cos,
    "tanh": lax.tanh,
    "sigmoid": lax.logistic,
    "erf": lax.erf,
    "erfc": _erfc,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "and": jnp.logical_and,
    "or": jnp.logical_or,
    "not": jnp.logical_not,
    "where": jnp.where,
    "clip": clip_values,
    "leaky_relu": lambda x, slope: jnp.where(x >= 0, x, x * slope),
    "elu": lambda x, alpha: jnp.where(x > 0, x, alpha * lax.expm1(jnp.where(x > 0, 0, x))),
    "softplus": _softplus,
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x),
    "silu": lambda x: x * lax.logistic(x),
    "gelu": lambda x: 0.5 * x * _erfc(-x * math.sqrt(0.5)),
    "gelu_tanh": _gelu_tanh,
    "lookup": _lookup,
    "stop_gradient": lax.stop_gradient,
}

_BOOLEAN = ("gt", "ge", "lt", "le", "eq", "ne", "and", "or", "not")
_PROBE = np.concatenate([[-1e6, -1e5], np.linspace(-16, 16, 1025), [1e5, 1e6]]).astype(np.float32)


@dataclass(frozen=True)
class Elementwise(Op):
    """A short program over `FUNCTIONS`; the last step is the result."""

    kind = "elementwise"
    pointwise = True

    steps: tuple[Step, ...]

    @staticmethod
    def of(function: str, *constants: float) -> "Elementwise":
        """One function of the input, such as `of("tanh")` or `of("clip", 0, 6)`."""
        return Elementwise(((function, "x", *map(float, constants)),))

    def apply(self, x: Array) -> Array:
        results = {"x": x}
        for index, (function, *operands) in enumerate(self.steps):
            x = elementwise(FUNCTIONS[function], *(results[o] if isinstance(o, str) else o for o in operands))
            results[f"t{index}"] = x
        return x

    def forward_only(self) -> "Elementwise":
        names: dict[Any, Any] = {}
        steps: list[Step] = []
        for index, (function, *operands) in enumerate(self.steps):
            operands = [names.get(operand, operand) for operand in operands]
            if function != "stop_gradient":
                steps.append((function, *operands))
            names[f"t{index}"] = operands[0] if function == "stop_gradient" else f"t{len(steps) - 1}"
        return Elementwise(tuple(steps))

    def as_clip(self) -> tuple[float, float] | None:
        """The bounds, if this only clips, as ReLU does. Such a node can be fused into the one before."""
        lo, hi = -math.inf, math.inf
        for index, (function, *operands) in enumerate(self.steps):
            names, bounds = (
                [o for o in operands if isinstance(o, str)],
                [o for o in operands if not isinstance(o, str)],
            )
            if function not in ("clip", "max", "min") or names != [f"t{index - 1}" if index else "x"]:
                return None
            low, high = {"clip": bounds, "max": (bounds[0], math.inf), "min": (-math.inf, bounds[0])}[
                function
            ]
            lo, hi = (min(max(bound, low), high) for bound in (lo, hi))
        return lo, hi

    def commutes_with_scaling(self, *shapes: Any) -> bool:
        leaky = len(self.steps) == 1 and self.steps[0][0] == "leaky_relu"
        return leaky or (self.as_clip() is not None and is_scale_free(self.as_clip()))

    def sample(self, x: np.ndarray) -> np.ndarray:
        """The function's values at some points, for passes that reason about it."""
        return np.asarray(_compiled(self)(np.asarray(x, np.float32)))

    def matches(self, other: "Elementwise") -> bool:
        """Whether the two are the same function, however each is written."""
        return np.allclose(self.sample(_PROBE), other.sample(_PROBE), rtol=1e-5, atol=2e-6, equal_nan=True)

    def image(self, lo: float, hi: float) -> Range | None:
        """The least and the greatest result on `[lo, hi]`, where it is defined. None if that has a pole."""
        values = self.sample(np.append(np.linspace(lo, hi, len(_PROBE) - 1), np.clip(0, lo, hi)))
        values = values[~np.isnan(values)]
        return (
            (float(values.min()), float(values.max())) if values.size and np.isfinite(values).all() else None
        )

    def static_range(self, *inputs: Range) -> Range | None:
        """Arm NN's guesses for the ReLU family; the limits of a bounded function; else the input's image.

        A chain that ends in one of that family has its range, as the last of several layers would.
        """
        if bounds := self.as_clip():
            return clip_range(*bounds)
        if guess := next(filter(None, (tail._guess() for tail in self._tails())), None):
            return guess
        if self.matches(Elementwise.of("exp")) or self.matches(Elementwise.of("rsqrt")):
            return None  # as in Arm NN: the image of a guessed range would be far too wide
        probed = self.sample(_PROBE)
        if np.isfinite(probed).all() and probed[0] == probed[1] and probed[-1] == probed[-2]:
            return float(probed.min()), float(probed.max())
        return self.image(*inputs[0])

    def _guess(self) -> Range | None:
        if bounds := self.as_clip():
            return clip_range(*bounds) if math.isfinite(bounds[0]) else None
        if self.matches(Elementwise.of("abs")) or self.matches(Elementwise.of("softplus")):
            return clip_range(0.0, math.inf)
        probed = self.sample(_PROBE)
        slope = float(probed[0] / _PROBE[0])
        leaky = 0 < slope < 1 and np.allclose(probed, np.maximum(_PROBE, slope * _PROBE), rtol=1e-5)
        return (-5.0, 15.0) if leaky else None

    def _tails(self) -> Iterator["Elementwise"]:
        """The program, then each ending of it that reads only the one real result before it."""
        yield self
        for cut in range(1, len(self.steps)):
            names = {f"t{cut - 1}": "x"} | {f"t{i}": f"t{i - cut}" for i in range(cut, len(self.steps))}
            read = {o for _, *operands in self.steps[cut:] for o in operands if isinstance(o, str)}
            if read <= set(names) and self.steps[cut - 1][0] not in _BOOLEAN:
                yield Elementwise(
                    tuple((f, *(names.get(o, o) for o in rest)) for f, *rest in self.steps[cut:])
                )

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        scheme = site.scheme(0)
        x = decode(operands[0].params, lax.iota(jnp.int32, scheme.qmax - scheme.qmin + 1) + scheme.qmin)
        # Evaluated in float64 and rounded to float32, the table is the same on every backend.
        return {"table": encode(output, self.apply(x.astype(jnp.float64)).astype(jnp.float32))}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return jnp.take(
            constants["table"], inputs[0].values.astype(jnp.int32) - site.scheme(0).qmin, mode="clip"
        )


@lru_cache(maxsize=1024)
def _compiled(op: Elementwise) -> Callable[[np.ndarray], Array]:
    return jax.jit(op.apply)
