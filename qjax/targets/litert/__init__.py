"""The `litert` target: the arithmetic of LiteRT's reference kernels (`BUILTIN_REF`), int8 and 16x8."""

from qjax.graph.target import Target
from qjax.passes.spell_out import batch_norm_to_depthwise, spell_out_norms
from qjax.schemes import Scheme
from qjax.targets.litert import constraints, forms, rescalers
from qjax.targets.litert.activations import Activation
from qjax.targets.litert.rewrites import name_activations
from qjax.targets.litert.softmax import Softmax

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
    forms={
        "add": forms.Add(),
        "subtract": forms.Add(),
        "average_pool": forms.AveragePool(),
        "mean": forms.Mean(),
        "resize": forms.Resize(),
        "elementwise": Activation(),
        "softmax": Softmax(),
    },
    accumulator_bits=lambda site: 48 if constraints.is_16_bit(site) else 32,
    objection=constraints.objection,
    adapt=constraints.adapt,
    rewrites=(spell_out_norms, batch_norm_to_depthwise, name_activations),
)
