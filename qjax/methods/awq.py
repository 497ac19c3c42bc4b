"""Activation-aware weight quantization."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pydantic import PositiveInt

from qjax.analysis.im2col import input_rows
from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.errors import QjaxError
from qjax.graph.deferred import loaded
from qjax.kernels.dot import matmul
from qjax.methods.channels import dense_readers, scalable_by, with_scales_moved
from qjax.methods.method import Method
from qjax.programs import program
from qjax.progress import track
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.stepwise import activations
from qjax.schemes import Scheme
from qjax.schemes.params import fake_quantize

_ALPHAS = np.linspace(0, 1, 11, dtype=np.float32)
_ROWS = 512
# A channel that is silent on the calibration data counts as this share of the mean one.
_FLOOR = 1e-2


class AWQ(Method):
    """Enlarges the weights of a layer's largest inputs, so that they round finely: `x·W = (x / s)·(s W)`.

    `s = mean|x|^alpha`, with the alpha from 0 to 1 that leaves the least error in the layers' outputs. The
    division is folded into the norm or the dense layer that makes x, also through a gate's product.

    It follows Lin et al. 2023 (arXiv 2306.00978).

    Attributes:
        samples: The most calibration examples to use.
    """

    name = "awq"

    samples: PositiveInt = 8

    def rewrite(self, task: Task) -> Model:
        model = task.model
        found = {
            x: (layers, sources)
            for x in model.graph.activations
            if (layers := dense_readers(model, x)) and (sources := scalable_by(model, x))
            if any(layer.inputs[1] in task.schemes for layer in layers)
            if task.plan.pinned.isdisjoint([x, *sources, *(name for n in layers for name in n.inputs[:2])])
        }
        if not found:
            raise QjaxError(
                "awq finds no quantized dense layer whose input comes from a norm or from another dense "
                "layer. Remove it from methods."
            )
        sample = task.data.sample(self.samples).inputs
        padding, result = find_padding(model, sample), model
        for name, x in track(activations(model, sample, list(found)), "AWQ", len(found)):
            layers, sources = found[name]
            real = without_padding(np.asarray(x), padding_at(model, layers[0], padding))
            weights = [layer.inputs[1] for layer in layers]
            rows = input_rows(layers[0], model.stored[weights[0]].shape, real, _ROWS, task.seed)[0]
            scales = _candidates(np.abs(real).reshape(-1, rows.shape[-1]).mean(axis=0))
            errors = sum(
                np.asarray(_errors(task.schemes[weight], loaded(result.stored[weight]), rows, scales))
                for weight in weights
                if weight in task.schemes
            )
            if not np.isfinite(errors).all():
                raise QjaxError(f"The inputs of {layers[0].name!r} overflow in AWQ. Check the data's scale.")
            result = with_scales_moved(result, scales[np.argmin(errors)], sources, weights)
        return result


def _candidates(sizes: np.ndarray) -> np.ndarray:
    """`[alphas, channels]`, each with a geometric mean of 1."""
    logs = np.log(np.maximum(sizes, _FLOOR * sizes.mean() or 1))
    return np.exp(np.outer(_ALPHAS, logs - logs.mean()), dtype=np.float32)


@program(static="scheme")
def _errors(scheme: Scheme, weight: Array, rows: Array, scales: Array) -> Array:
    def error(scale: Array) -> Array:
        scaled = weight * scale[:, None]
        rounded = fake_quantize(scheme.params(*scheme.observe(scaled)), scaled)
        return jnp.square(matmul(rows, (rounded - scaled) / scale[:, None])).sum()

    return lax.map(error, scales)
