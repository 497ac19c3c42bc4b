"""The `litert-micro` target: LiteRT's file, with the arithmetic and the operators of TFLite Micro."""

import dataclasses
from functools import partial

from qjax.graph.target import Runtime, Site
from qjax.passes.spell_out import batch_norm_to_depthwise, spell_out_norms
from qjax.targets.litert import ACTIVATIONS, LITERT, constraints, name_activations
from qjax.targets.litert_micro import forms


def _objection(site: Site) -> str | None:
    weight = site.inputs[1] if site.op.kind in ("conv", "dense") and site.constant[1] else None
    if weight and site.inputs[0] and weight.uniform and constraints.has_zero_point(weight):
        return (
            f"its weights have no zero point, unlike {weight.name}. Use weights='int{min(weight.bits, 8)}'."
        )
    return constraints.objection(site)


LITERT_MICRO = dataclasses.replace(
    LITERT,
    name="litert-micro",
    rescalers={**LITERT.rescalers, "dense": forms.dense_rescaler},
    forms={
        **LITERT.forms,
        "average_pool": forms.AveragePool(),
        "resize": forms.Resize(),
        "elementwise": forms.Activation(),
        "softmax": forms.Softmax(),
    },
    objection=_objection,
    rewrites=(
        spell_out_norms,
        batch_norm_to_depthwise,
        partial(name_activations, names=(*ACTIVATIONS, "silu", "hard_sigmoid")),
    ),
    runtime=Runtime(
        "TFLite Micro",
        ".tflite",
        writer=f"{__name__}.writer:write",
        session=f"{__name__}.session:MicroSession",
        extra="micro",
        modules=("ai_edge_litert", "tflite_micro"),
        buffers=f"{__name__}.arena:buffers",
    ),
)
