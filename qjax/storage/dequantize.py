"""A simulated or an integer model as a float one that can be quantized again."""

import math

import jax
import numpy as np

from qjax.graph.graph import Node
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Identity
from qjax.ops.requantize import Requantize
from qjax.ops.tokens import RoundTokens
from qjax.passes.tidy import drop_identities, rebuild
from qjax.readings import encoding
from qjax.readings.encoding import ParamsByTensor
from qjax.readings.integer import IntegerModel
from qjax.readings.lowering import encode_weights
from qjax.readings.model import Model
from qjax.readings.plan import Plan
from qjax.readings.reading import Tensors
from qjax.readings.simulated import SimulatedModel
from qjax.schemes.file_values import real_bias
from qjax.schemes.packed import unpacked


def float_model(model: SimulatedModel | IntegerModel) -> Model:
    """Its weights and biases are the values of their codes, and no activation is rounded.

    Each use of a tied weight had a scale of its own, and so becomes a weight of its own.
    """
    plan = model.plan
    qparams, stored = (
        encode_weights(model) if isinstance(model, SimulatedModel) else (model.qparams, model.weights)
    )
    nodes = [_without_rounding(node, qparams) for node in plan.graph.live_nodes]
    return drop_identities(rebuild(Model(plan.graph, _real_weights(plan, qparams, stored)), nodes))


def _real_weights(plan: Plan, qparams: ParamsByTensor, stored: Tensors) -> Tensors:
    weights = {
        name: qparams[name].dequantize(unpacked(codes)) if name in qparams else codes
        for name, codes in stored.items()
    }
    for node, op in encoding.biased_nodes(plan):
        steps = np.asarray(stored[node.inputs[2]], order="C")
        unit = np.asarray(op.unit(plan.site(node), encoding.operands(plan, node, qparams, stored)))
        steps = steps.view(np.int64)[:, 0] if steps.ndim == 2 else steps
        weights[node.inputs[2]] = jax.device_put(real_bias(steps, unit))
    return weights


def _without_rounding(node: Node, qparams: ParamsByTensor) -> Node:
    if isinstance(node.op, Requantize | RoundTokens):
        return node.replace(
            op=Identity() if node.clip is None else Elementwise.of("clip", *node.clip), clip=None
        )
    if node.op.takes_clip and node.clip is None and node.output in qparams:
        # Other quantizers drop a ReLU or a ReLU6, and leave it to the ends of the grid.
        lo, hi = map(np.asarray, qparams[node.output].range)
        if (lo == 0).all():
            return node.replace(clip=(0.0, 6.0 if np.allclose(hi, 6) else math.inf))
    return node
