"""What a quantized model costs to run."""

from qjax.readings.cost import operation_terms
from qjax.readings.model import Model
from qjax.readings.simulated import SimulatedModel


def bit_operations(sim: SimulatedModel) -> int:
    """Multiplications × the bits of both factors, for one example. A float has 32 bits."""
    return round(
        sum(term.rate for term in operation_terms(Model(sim.graph, sim.params["weights"]), sim.plan))
    )
