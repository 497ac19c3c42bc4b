"""The `litert` target: the arithmetic of LiteRT's reference kernels (`BUILTIN_REF`), int8 and 16x8."""

from qjax.graph.graph import Node
from qjax.graph.target import Runtime, Target
from qjax.passes.recognise.activations import name_of
from qjax.passes.spell_out import batch_norm_to_depthwise, spell_out_norms
from qjax.passes.tidy import rebuild
from qjax.readings.model import Model, infer_specs, is_float
from qjax.schemes import Scheme
from qjax.targets.litert import constraints, forms, rescalers
from qjax.targets.litert.softmax import Softmax

_INTEGER_KINDS = (
    *("conv", "dense", "matmul", "add", "subtract", "multiply", "maximum", "minimum", "prelu", "elementwise"),
    *("average_pool", "max_pool", "mean", "sum", "reduce_max", "reduce_min", "softmax", "resize"),
    *("identity", "reshape", "transpose", "broadcast", "slice", "pad", "concat", "where", "requantize"),
    *("gather", "gather_elements", "embedding", "argmax", "top_indices", "carry", "last", "stacked"),
)
ACTIVATIONS = ("sigmoid", "tanh", "hard_swish", "abs", "gelu", "gelu_tanh", "elu", "leaky_relu")


def name_activations(model: Model, names: tuple[str, ...] = ACTIVATIONS) -> Model:
    """Writes a program as one function where it is one of these, which the runtime has operators for."""
    specs = infer_specs(model)

    def named(node: Node) -> Node:
        is_real = all(is_float(specs[name]) for name in (*node.inputs, node.output))
        return node.replace(op=name_of(node.op, names) or node.op) if is_real else node

    return rebuild(model, map(named, model.graph.nodes))


LITERT = Target(
    "litert",
    weights=Scheme.parse("int8"),
    activations=Scheme.parse("int8-asym/half_away"),
    rescaler=rescalers.TWICE,
    rescalers={
        "dense": rescalers.InFloat64(),
        "conv": rescalers.by_width,
        "matmul": rescalers.by_width,
        "sum": rescalers.OfAnySum(),
    },
    integer_kinds=frozenset(_INTEGER_KINDS),
    forms={
        "add": forms.Add(),
        "subtract": forms.Add(),
        "average_pool": forms.AveragePool(),
        "mean": forms.Mean(),
        "resize": forms.Resize(),
        "elementwise": forms.Activation(),
        "softmax": Softmax(),
    },
    accumulator_bits=lambda site: 48 if constraints.is_16_bit(site) else 32,
    objection=constraints.objection,
    adapt=constraints.adapt,
    rewrites=(spell_out_norms, batch_norm_to_depthwise, name_activations),
    runtime=Runtime(
        "LiteRT",
        ".tflite",
        writer=f"{__name__}.export.writer:write",
        session=f"{__name__}.session:LitertSession",
        extra="litert",
        modules=("ai_edge_litert",),
    ),
)
