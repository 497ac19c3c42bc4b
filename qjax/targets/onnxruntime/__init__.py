"""The `onnxruntime` target: the fused integer kernels of ONNX Runtime's CPU provider."""

from qjax.graph.graph import Node
from qjax.graph.op import Op
from qjax.graph.target import IntegerForm, Runtime, Site, Target
from qjax.passes.spell_out import batch_norm_to_depthwise, spell_out_norms
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_shapes
from qjax.schemes import Scheme
from qjax.schemes.rounding import deterministic
from qjax.targets.onnxruntime import forms
from qjax.targets.onnxruntime.float32 import FloatMultiplier

# Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits. Up to this magnitude they always fit.
SAFE_INT8 = 64

_WEIGHTED = ("conv", "dense")
_INTEGER_KINDS = (
    *("conv", "dense", "matmul", "add", "subtract", "multiply", "maximum", "minimum", "prelu", "elementwise"),
    *("average_pool", "max_pool", "mean", "sum", "reduce_max", "reduce_min", "softmax", "resize"),
    *("identity", "reshape", "transpose", "broadcast", "slice", "pad", "concat", "where", "requantize"),
    *("gather", "gather_elements", "embedding", "argmax", "top_indices", "carry", "last", "stacked"),
)
_THROUGH_FLOAT = ("concat", "maximum", "minimum", "prelu", "requantize", "subtract", "where")


def takes_16_bits(op: Op) -> bool:
    """Whether the op is a table, a movement or one IEEE operation, which are exact at any width."""
    return op.kind in (*_THROUGH_FLOAT, "add", "multiply", "elementwise", "scan") or op.keeps_params(op)


def _objection(site: Site) -> str | None:
    weights = site.inputs[1] if site.op.kind in _WEIGHTED and site.constant[1] else None
    live = [scheme for scheme, constant in zip(site.inputs, site.constant, strict=True) if not constant]
    for scheme in filter(None, (*live, site.output)):
        if reason := _against_activations(scheme, 16 if takes_16_bits(site.op) else 8):
            return f"{reason}. Use activations='uint8' (or fewer bits), or None for float."
    if not any(live):  # only constants are quantized: the runtime dequantizes them, whatever they are
        return None
    if weights is not None:
        reason = _against_weights(weights, site.op.kind)
        return reason and f"{reason}. Use weights='int8' (or fewer bits), or 'uint8/tensor'."
    for scheme in filter(None, site.inputs):
        if scheme.bits > 8 and not takes_16_bits(site.op):
            return f"it computes {scheme.name} constants in float. Use constants='auto'."
    return None


def _against_activations(scheme: Scheme, most_bits: int) -> str | None:
    if scheme.bits > most_bits or not scheme.uniform:
        return f"it has no integer kernels for {scheme.name} activations"
    if scheme.granularity != "tensor":
        return f"its kernels take one scale for an activation, but {scheme.name} has several"
    if deterministic(scheme.rounding) != "half_even" or scheme.zero_point_first:
        return f"it rounds ties to even before it adds the zero point, unlike {scheme.name}"
    return None


def _against_weights(scheme: Scheme, kind: str) -> str | None:
    if scheme.bits > 8 or not scheme.uniform or scheme.group_size:
        return f"it has no integer kernels for {scheme.name} weights"
    if kind == "conv" and scheme.granularity == "channel" and not scheme.symmetric:
        return f"its convolution takes one zero point for all channels, but {scheme.name} has one for each"
    return None


def broadcast_second(model: Model) -> Model:
    """Puts the smaller operand of an addition second.

    QLinearAdd swaps its operands, and so rounds otherwise, when the first is broadcast along whichever axis
    the runtime keeps last. The export expands a first operand to rule that out; this saves it the work.
    """
    shapes = infer_shapes(model)

    def ordered(node: Node) -> Node:
        if node.op.kind != "add":
            return node
        first, second = (shapes[name] == shapes[node.output] for name in node.inputs)
        return node.replace(inputs=node.inputs[::-1]) if second and not first else node

    return rebuild(model, map(ordered, model.graph.nodes))


def _target(name: str, activations: str, shifted: bool, runtime: Runtime | None = None) -> Target:
    own: dict[str, IntegerForm] = {
        **dict.fromkeys(_THROUGH_FLOAT, forms.ThroughFloat()),
        "add": forms.FusedOnBytes(forms.Add(shifted)),
        "average_pool": forms.AveragePool(shifted),
        "mean": forms.Mean(),
        "multiply": forms.FusedOnBytes(forms.Multiply(shifted)),
        "pad": forms.KeptOrThroughFloat(),
        "resize": forms.Resize(),
        "softmax": forms.Softmax(),
        "sum": forms.Sum(),
    }
    return Target(
        name,
        weights=Scheme.parse("int8"),
        activations=Scheme.parse(activations),
        rescaler=FloatMultiplier(),
        integer_kinds=frozenset(_INTEGER_KINDS),
        forms=own,
        accumulator_bits=lambda site: 32,
        objection=_objection,
        rewrites=(spell_out_norms, batch_norm_to_depthwise, broadcast_second),
        runtime=runtime,
    )


_RUNTIME = Runtime(
    "ONNX Runtime",
    ".onnx",
    writer=f"{__name__}.export.writer:write",
    session=f"{__name__}.session:OnnxSession",
    extra="onnx",
    modules=("onnx", "onnxruntime"),
)
ONNXRUNTIME = _target("onnxruntime", "uint8", shifted=True, runtime=_RUNTIME)

# The same kernels on activations that stay int8, as in files from other quantizers.
ONNXRUNTIME_INT8 = _target("onnxruntime-int8", "int8-asym", shifted=False)
