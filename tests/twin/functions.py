"""The functions that a table can hold, on float64."""

import numpy as np
from scipy import special


def hard_sigmoid(x, slope=1 / 6, offset=0.5):
    return np.clip(x * slope + offset, 0, 1)


def lookup(x, start, step, *values):
    return np.float32(values)[np.clip(np.rint((x - start) / step), 0, len(values) - 1).astype(int)]


_AS_IN_NUMPY = "add abs sign floor ceil round exp expm1 log log1p sqrt square sin cos tanh where clip"
FUNCTIONS = {name: getattr(np, name) for name in _AS_IN_NUMPY.split()} | {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": special.expit,
    "erf": special.erf,
    "erfc": special.erfc,
    "leaky_relu": lambda x, slope: np.where(x >= 0, x, x * slope),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": lambda x: x * hard_sigmoid(x),
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "lookup": lookup,
}


def evaluate(steps, x):
    """The result of an elementwise op's program."""
    known = {"x": x}
    with np.errstate(all="ignore"):
        for index, (function, *operands) in enumerate(steps):
            x = known[f"t{index}"] = FUNCTIONS[function](*(known.get(name, name) for name in operands))
    return x
