"""The tensors of an integer model inside a QONNX graph. As in Brevitas, all are held as real values."""

import math
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.axes import Order
from qjax.graph.graph import Node
from qjax.graph.op import ForwardingOp
from qjax.ops.elementwise import Elementwise
from qjax.ops.requantize import Requantize
from qjax.readings.integer import IntegerModel
from qjax.schemes import Scheme, scaling
from qjax.schemes.rounding import deterministic, is_nearest
from qjax.schemes.views import reading
from qjax.targets.generic import GENERIC
from qjax.targets.onnxruntime.export.context import Argument, OnnxExport
from qjax.targets.qonnx import DOMAIN

# QONNX's HALF_UP takes ties away from zero. It has no rule that takes them up.
_MODES = {"half_even": "ROUND", "half_away": "HALF_UP", "floor": "FLOOR", "toward_zero": "DOWN"}
_BINARY, _TERNARY = (-1.0, 1.0), (-1.0, 0.0, 1.0)
_RELU, _UNBOUNDED = (0.0, math.inf), (-math.inf, math.inf)


class _Type(NamedTuple):
    """The whole numbers that a Quant node clamps to."""

    bits: int
    signed: bool
    narrow: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        half = 2 ** (self.bits - 1)
        return (self.narrow - half, half - 1) if self.signed else (0, 2 * half - 1 - self.narrow)

    @staticmethod
    def holding(lo: int, hi: int, bits: int = 2) -> "_Type":
        """The tightest one of at least so many bits."""
        signed = lo < 0
        bits = max(bits, max(hi, -1 - lo).bit_length() + signed)
        return _Type(bits, signed, signed and lo > -(2 ** (bits - 1)))


class QonnxExport(OnnxExport):
    target = GENERIC

    def __init__(self, model: IntegerModel, edges: str | None) -> None:
        super().__init__(model, edges, "native")
        self.scope = self.model.graph.live_nodes[0].name if self.model.graph.live_nodes else ""
        sizes = tuple(size for name in self.model.inputs for size in self.sizes(name))
        self.require_fixed(sizes, "and all others have static shapes in QONNX")
        self.model = self.model._with_graph(self.model.graph.replace(map(_with_clip, self.model.graph.nodes)))

    def op(self, op_type: str, *arguments: Argument, **attributes: Any) -> str:
        if op_type == "Gemm":  # FINN and hls4ml take none, and qonnx cannot lower one without a bias
            x, weight, bias = arguments
            product = self.op("MatMul", x, weight)
            return product if bias is None else self.op("Add", product, bias)
        # qonnx renames a tensor once in each node, so its cleanup would break one that reads it twice.
        names = [x if isinstance(x, str) else None for x in arguments]
        distinct = [
            self.op("Identity", name) if name and name in names[:place] else arguments[place]
            for place, name in enumerate(names)
        ]
        return super().op(op_type, *distinct, **attributes)

    def is_coded(self, tensor: str) -> bool:
        return False

    def fenced(self, x: str) -> str:
        return x

    def bias(self, name: str, steps: np.ndarray, unit: np.ndarray) -> str:
        """Its scale and zero point are vectors, which is what qonnx can take out of a convolution."""
        values = self.constant((steps * unit.astype(np.float64)).astype(np.float32), name)
        kind = _Type.holding(min(int(steps.min()), -1), int(steps.max()))._replace(narrow=False)
        return self._quant(values, unit.reshape(-1), kind, zero_point=[0])

    def _initializer(self, tensor: str, order: Order) -> str:
        """A constant has no zero point, which FINN would refuse. Its type is as wide as that takes."""
        if (scheme := self.plan.scheme(tensor)) is None:
            return super()._initializer(tensor, order)
        params, codes = self.qparams[tensor], np.asarray(self.model.weights[tensor])
        values, scale = (
            np.asarray(x).reshape((1,) * (len(order) - x.ndim) + x.shape).transpose(order)
            for x in (params.dequantize(codes), scaling.spread(scheme, params.scale, codes.shape))
        )
        if scheme.group_size:
            scale = np.broadcast_to(scale, values.shape)
        x, scale = self.constant(values, tensor), scale.reshape(()) if scale.size == 1 else scale
        if scheme.levels == _BINARY and scheme.symmetric:
            return self.op("BipolarQuant", x, scale, domain=DOMAIN)
        if scheme.uniform:
            lo, hi = scheme.qmin - params.zero_point.max(), scheme.qmax - params.zero_point.min()
            return self._quant(x, scale, _Type.holding(int(lo), int(hi), scheme.bits))
        if (view := reading(scheme)) is None:
            raise QjaxError(
                f"{self.original(tensor)!r} is {scheme.name}, whose values are not the multiples of a step "
                "that QONNX's Quant makes. Use an integer scheme, 'binary' or 'ternary'."
            )
        return self._quant(x, scale * np.float32(view.unit), _Type.holding(*view.scheme.format.code_range))

    def quantized(self, tensor: str, x: str, clip: tuple[float, float] | None = None) -> str:
        if (scheme := self.plan.scheme(tensor)) is None:
            return self._clipped(x, clip or _UNBOUNDED)
        params, mode = self.qparams[tensor], self._mode(tensor, scheme)
        if scheme.levels == _BINARY:
            # FINN takes a scale of 1 alone here, and the sign does not depend on it.
            sign = self.op("BipolarQuant", self._clipped(x, clip or _UNBOUNDED), np.float32(1), domain=DOMAIN)
            return sign if params.scale == 1 else self.op("Mul", sign, params.scale)
        zero = 1 if scheme.levels else int(params.zero_point)
        lo, hi = scheme.qmin - zero, scheme.qmax - zero
        steps = _Type.holding(lo, hi, scheme.bits)
        # An integer kernel adds the zero point last, whatever the scheme.
        from_floats = tensor in self.model.inputs or not self.is_integer(self.node)
        adds_first = scheme.zero_point_first and (from_floats or isinstance(self.node.op, Elementwise))
        is_plain = zero == 0 or (steps.limits == (lo, hi) and not adds_first)
        kind, shift = (steps, 0) if is_plain else (_Type.holding(scheme.qmin, scheme.qmax, scheme.bits), zero)

        low, high = (int(code) - zero for code in self._limits(tensor, clip))
        if clip and clip[0] == 0:
            x = self.op("Relu", x)
        if (low + shift > kind.limits[0] and not (clip and clip[0] == 0)) or high + shift < kind.limits[1]:
            x = self._clipped(x, (low * params.scale, high * params.scale))
        if shift and not adds_first:
            # Quant adds its zero point before it rounds, which would send ties another way.
            x, mode = self._quant(x, params.scale, steps, mode), "ROUND"
        return self._quant(x, params.scale, kind, mode, shift)

    def moved(self, x: str, order: Order | None = None) -> None:
        """Values that are on their grid already need no quantizer."""
        node, scheme = self.node, self.plan.scheme(self.node.output)
        stays = isinstance(node.op, ForwardingOp) and node.output in self.plan.shared and not node.clip
        if stays and scheme and (node.op.kind != "pad" or scheme.levels != _BINARY):
            self.keep(self.named(x), order)
        else:
            self.finish(x, order)

    def _mode(self, tensor: str, scheme: Scheme) -> str:
        """The rounding mode of an activation's Quant node."""
        name, rounding = self.original(tensor), deterministic(scheme.rounding)
        signs = scheme.symmetric and scheme.levels in (_BINARY, _TERNARY)
        if scheme.granularity != "tensor" or not (scheme.uniform or signs):
            raise QjaxError(
                f"{name!r} is {scheme.name}, but an activation in QONNX needs an integer scheme, 'binary' or "
                "'ternary', with one scale. Use one of those."
            )
        if scheme.levels == _BINARY and is_nearest(rounding):
            return "ROUND"
        if scheme.levels == _BINARY or not isinstance(rounding, str) or rounding not in _MODES:
            known = "the nearest level" if scheme.levels == _BINARY else ", ".join(_MODES)
            raise QjaxError(f"QONNX cannot round {name!r} as {scheme.name} does. Round it by {known}.")
        return _MODES[rounding]

    def _clipped(self, x: str, bounds: tuple[Any, Any]) -> str:
        if bounds == _UNBOUNDED:
            return x
        return self.op("Relu", x) if bounds == _RELU else self.op("Clip", x, *np.array(bounds, np.float32))

    def _quant(self, x: str, scale: Any, kind: _Type, mode: str = "ROUND", zero_point: Any = 0) -> str:
        constants = (np.asarray(value, np.float32) for value in (scale, zero_point, kind.bits))
        attributes = {"signed": int(kind.signed), "narrow": int(kind.narrow), "rounding_mode": mode}
        return self.op("Quant", x, *constants, domain=DOMAIN, **attributes)


def _with_clip(node: Node) -> Node:
    """A ReLU that is a node of its own is written as a fused one is, which is the form that FINN knows."""
    bounds = node.op.as_clip() if isinstance(node.op, Elementwise) and not node.clip else None
    return node.replace(op=Requantize(), clip=bounds) if bounds == _RELU else node
