"""Probes of whole nodes, derived and run as an integer model's are, so that the compiler fuses them alike."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from jax import Array
from numpy.lib.stride_tricks import sliding_window_view

from qjax.device_check.probe import ROUNDED, Probe, host_params, known_codes, known_steps, random_codes
from qjax.graph.graph import Graph, Input, Node
from qjax.graph.op import Op
from qjax.kernels.conv import conv_int8
from qjax.kernels.dot import matmul
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.layer_norm import LayerNorm
from qjax.ops.softmax import Softmax
from qjax.readings import encoding
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.integer import assemble
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.schemes import QuantParams, Scheme
from qjax.targets import get_target

# Takes int64 sums, and the float32 scales of the input, the weight and the output, to output steps.
Rescale = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_INT8 = Scheme.parse("int8-full")
# All products are 64 × 144 times 144 × 32, since a GPU's compiler tunes each shape anew.
_ROWS, _MATRIX = (64, 144), (144, 32)
_IMAGES, _KERNEL, _DEPTHWISE = (4, 4, 4, 16), (3, 3, 16, 32), (3, 3, 1, 16)


def probes() -> Iterator[Probe]:
    x, w = random_codes(_INT8, *_ROWS), random_codes(_INT8, *_MATRIX)
    yield Probe("the int8 matrix product", matmul, (x, w), _product(x, w))
    for name, shape in {"convolution": _KERNEL, "depthwise convolution": _DEPTHWISE}.items():
        x, w = random_codes(_INT8, *_IMAGES), random_codes(_INT8, *shape)
        yield Probe(f"the int8 {name}", _convolve, (x, w), _product(x, w))
    yield _layer("generic", "uint8", _MATRIX, _rounding_once)
    yield _layer("generic", "int16", _MATRIX, _rounding_once)
    yield _layer("generic", "uint8", _DEPTHWISE, _rounding_once)
    yield _layer("onnxruntime", "uint8", _KERNEL, _in_float32)
    yield _layer("litert", "int8-asym/half_away", _MATRIX, _in_float64)
    yield _layer("litert", "int8-asym/half_away", _KERNEL, _rounding_twice)
    yield _layer("litert", "int16-full/half_away", _KERNEL, _with_15_bits)
    yield from _functions()


def _convolve(x: Array, w: Array) -> Array:
    groups, padding = x.shape[-1] // w.shape[-2], [(1, 1)] * 2
    return conv_int8(x, w, strides=(1, 1), dilation=(1, 1), groups=groups, padding=padding, pad_value=0)


def _product(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    x, w = x.astype(np.int64), w.astype(np.int64)
    if w.ndim == 2:
        return x @ w
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcij,ijkc->nhwc" if w.shape[2] == 1 else "nhwcij,ijco->nhwo", windows, w)


def _layer(target: str, activations: str, shape: tuple[int, ...], rescale: Rescale) -> Probe:
    """It encodes float weights and a bias, and derives the multipliers. Some outputs saturate."""
    scheme, weights = Scheme.parse(f"{activations}/tensor"), Scheme.parse("int8/channel")
    op = Dense() if len(shape) == 2 else Conv((1, 1), "SAME", groups=_IMAGES[-1] // shape[-2])
    x, w = random_codes(scheme, *(_ROWS if len(shape) == 2 else _IMAGES)), random_codes(weights, *shape)
    zero_point, rng = 0 if scheme.symmetric else scheme.qmin + 101, np.random.default_rng(shape)
    sx, sw = np.float32(0.0371), rng.uniform(0.5, 1, shape[-1]).astype(np.float32)
    sy = np.float32(sx * 80 * np.sqrt(w.size / shape[-1]))
    sw[:4] = (
        sy / sx / np.array([64, 128, 256, 512], np.float32)
    )  # sums fall on ties, or within a last bit of them
    bias = rng.integers(-(2**14), 2**14, shape[-1])
    qparams = {
        "x": host_params(scheme, sx, zero_point),
        "w": host_params(weights, sw),
        "y": host_params(scheme, sy, zero_point),
    }
    steps = rescale(_product(known_steps(qparams["x"], x), w) + bias, *map(np.asarray, (sx, sw, sy)))
    floats = {"w": w * sw, "b": (bias * sx * sw).astype(np.float32)}
    kind = "depthwise" if shape == _DEPTHWISE else op.kind
    name = f"the {target} target's rescaled {scheme.dtype} {kind} layer"
    return Probe(
        name, _runner(target, op, qparams, floats), (qparams, floats, x), known_codes(qparams["y"], steps)
    )


def _multiplier(sx: np.ndarray, sw: np.ndarray, sy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    fraction, exponent = np.frexp(sx.astype(np.float64) * sw / sy)
    return ROUNDED["half_away"](fraction * 2**31).astype(np.int64), 31 - exponent.astype(np.int64)


def _rounding_once(sums: np.ndarray, *scales: np.ndarray) -> np.ndarray:
    multiplier, shift = _multiplier(*scales)
    return np.vectorize(lambda n, d: round(Fraction(int(n), int(d))))(sums * multiplier, 1 << shift)


def _rounding_twice(sums: np.ndarray, *scales: np.ndarray) -> np.ndarray:
    multiplier, shift = _multiplier(*scales)
    return ROUNDED["half_away"](((sums * multiplier + 2**30) >> 31) / (1 << shift - 31))


def _with_15_bits(sums: np.ndarray, *scales: np.ndarray) -> np.ndarray:
    multiplier, shift = _multiplier(*scales)
    short = np.minimum((multiplier + 2**15) >> 16, 2**15 - 1)
    return ROUNDED["half_up"](sums * short / (1 << shift - 16))


def _in_float32(sums: np.ndarray, sx: np.ndarray, sw: np.ndarray, sy: np.ndarray) -> np.ndarray:
    return np.rint(sums.astype(np.float32) * (sx * sw / sy))


def _in_float64(sums: np.ndarray, sx: np.ndarray, sw: np.ndarray, sy: np.ndarray) -> np.ndarray:
    return ROUNDED["half_away"](sums * (sx.astype(np.float64) * sw / sy))


def _functions() -> Iterator[Probe]:
    """A table is exact. The other two round on the way, and so may be a code from the real function."""
    scheme = Scheme.parse("uint8/tensor")
    x, given = random_codes(scheme, 64, 8), host_params(scheme, 0.0371, 101)
    real = (known_steps(given, x).astype(np.float32) * np.asarray(given.scale)).astype(np.float64)
    centred, gamma = real - real.mean(-1, keepdims=True), np.linspace(0.5, 1, 8, dtype=np.float32)

    def probe(name: str, op: Op, y: np.ndarray, output: QuantParams, tolerance: int, **floats: Any) -> Probe:
        qparams = {"x": given, "y": output}
        answer = known_codes(output, np.rint(y.astype(np.float32) / np.asarray(output.scale)))
        return Probe(name, _runner("generic", op, qparams, floats), (qparams, floats, x), answer, tolerance)

    yield probe("a lookup table", Elementwise.of("tanh"), np.tanh(real), host_params(scheme, 1 / 127, 128), 0)
    softmax = np.exp(real) / np.exp(real).sum(-1, keepdims=True)
    yield probe("the integer softmax", Softmax(), softmax, host_params(scheme, 1 / 255), 1)
    normalized = centred / centred.std(-1, keepdims=True) * gamma + gamma
    output = host_params(scheme, 0.02, 90)
    yield probe("the integer layer norm", LayerNorm(), normalized, output, 1, gamma=gamma, beta=gamma)


def _runner(target: str, op: Op, qparams: ParamsByTensor, floats: Tensors) -> Callable[..., Array]:
    graph = Graph((Input("x", (), ()),), (Node("node", op, ("x", *floats), "y"),), ("y",))
    schemes = {name: params.scheme for name, params in qparams.items()}
    return partial(_lower_and_run, Plan(graph, get_target(target), schemes, {}, frozenset({"node"})))


def _lower_and_run(plan: Plan, qparams: ParamsByTensor, floats: Tensors, x: Array) -> Array:
    return assemble(plan, qparams, encoding.encode_constants(plan, qparams, floats, {})).execute({"x": x})[
        "y"
    ]
