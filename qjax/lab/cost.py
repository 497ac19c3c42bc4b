"""What a quantized model costs to run."""

import math

from qjax.graph.model import Model, infer_specs
from qjax.graph.op import WeightedOp
from qjax.graph.simulated import SimulatedModel


def bit_operations(sim: SimulatedModel) -> int:
    """Multiplications × the bits of both factors, for one example (van Baalen et al. 2020, arXiv 2005.07093).

    It counts dense layers, convolutions and matrix products. A float has 32 bits.
    """
    specs, total = infer_specs(Model(sim.graph, sim.params["weights"])), 0.0
    for node in sim.graph.live_nodes:
        if isinstance(node.op, WeightedOp):
            gaps = getattr(node.op, "input_dilation", ())  # a transposed convolution skips its zeros
            terms = math.prod(specs[node.inputs[1]].shape[:-1]) / math.prod(gaps)
        elif node.op.kind == "matmul":
            terms = specs[node.inputs[0]].shape[-1]
        else:
            continue
        first, second = map(sim.plan.scheme, node.inputs[:2])
        bits = (scheme.bits if scheme else 32 for scheme in (sim.plan.dynamic.get(node.name, first), second))
        total += specs[node.output].size * terms * math.prod(bits)
    return round(total / sim.graph.inputs[0].example[0])
