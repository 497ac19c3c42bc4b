"""Bias correction."""

from collections.abc import Container

import jax.numpy as jnp
import numpy as np
from pydantic import PositiveInt

from qjax.analysis.im2col import as_matrices, input_rows
from qjax.graph.graph import Node, unique_name
from qjax.methods.blocks import changeable, layers
from qjax.methods.method import Method
from qjax.methods.walk import BlockWalk
from qjax.ranges.task import Task
from qjax.readings.model import Model, infer_specs
from qjax.readings.simulated import SimulatedModel


class BiasCorrection(Method):
    """Takes out the mean error of rounding weights: `bias = float bias + E[x · W] - E[x · quantized W]`.

    A layer without a bias gains one. It follows Nagel et al. 2019 (arXiv 1906.04721).

    Attributes:
        samples: The most calibration examples to use.
        sequential: Takes the second x from the quantized model, so that each channel regains its float mean.
            This helps with coarse activations, but in a deep network a few large errors can shift every
            output.
    """

    name = "bias_correction"

    samples: PositiveInt = 256
    sequential: bool = False

    def rewrite(self, task: Task) -> Model:
        return with_biases(task.model, {layer.name for layer in _quantized_layers(task)})

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        walk = BlockWalk(sim, task, self.samples)
        wanted = changeable(sim.graph, _quantized_layers(task), self.name, first=2)
        for layer in walk.layers(wanted, "Correcting biases"):
            _, weight, bias = layer.inputs
            rounded = np.asarray(walk.rounded(weight))
            exact, quantized, count = 0.0, 0.0, 0
            for x, quantized_x, _ in walk.inputs(layer):
                exact += _output_sum(layer, np.asarray(walk.reference[weight]), x)[0]
                total, positions = _output_sum(layer, rounded, quantized_x if self.sequential else x)
                quantized, count = quantized + total, count + positions
            walk.set(layer, bias, np.asarray(walk.reference[bias]) + (exact - quantized) / count)
        return walk.result()


def with_biases(model: Model, names: Container[str]) -> Model:
    """The model with a bias of zero in each of the named layers that has none."""
    specs, params, nodes = infer_specs(model), dict(model.stored), []
    for node in model.graph.nodes:
        if node.name in names and len(node.inputs) == 2:
            bias = unique_name(f"{node.name}:bias", specs)
            params[bias] = jnp.zeros(specs[node.output].shape[-1], jnp.float32)
            node = node.replace(inputs=(*node.inputs, bias))
        nodes.append(node)
    return Model(model.graph.replace(nodes), params)


def _quantized_layers(task: Task) -> list[Node]:
    return [layer for layer in layers(task.model.graph) if any(map(task.plan.scheme, layer.inputs))]


def _output_sum(layer: Node, weight: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, int]:
    """Each channel's sum before the bias, and its count. Being linear, the layer can run on a sum."""
    separate = x if x.ndim > 1 else x.reshape(-1, weight.shape[-2])
    rows = input_rows(layer, weight.shape, separate.sum(axis=0, keepdims=True))
    sums = rows.sum(axis=1, keepdims=True, dtype=np.float64) @ as_matrices(layer, weight)
    return sums.reshape(-1), rows.shape[1] * len(separate)
