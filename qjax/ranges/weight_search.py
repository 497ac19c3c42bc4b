"""Chooses each weight's range by the error that it leaves in its layer's output.

A layer's inputs are strongly correlated, so of many nearly equal scales a few round the weights in a way
whose errors cancel. The weights' own squared error cannot see that. AIMET calls this "sequential MSE".
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.analysis.im2col import as_matrices, input_rows
from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.graph.graph import Node
from qjax.graph.op import WeightedOp
from qjax.kernels.dot import matmul
from qjax.progress import track
from qjax.ranges.search import best_range
from qjax.ranges.task import Ranges, Task
from qjax.readings.stepwise import activations
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import decode, encode

# Of a channel's extremes. A range wider than they are may round better too.
_FRACTIONS = np.linspace(0.4, 1.2, 257)
# At 8 bits the gain lies in clipping large weights on inputs that hardly vary.
_FRACTIONS_AT_8_BITS = np.append(1, np.geomspace(1.1, 0.15, 47))
# A layer whose rounding noise is this far below its signal (42 dB) is left alone.
_NEGLIGIBLE = 6.3e-5
_EXAMPLES = 64
# A layer is judged on this many output positions: fewer where it has so many inputs that each is costly.
_ROWS, _ROWS_IF_WIDE, _WIDE = 16384, 1024, 1024


def search_weight_ranges(task: Task) -> Ranges:
    """Ranges for the weights of dense layers and convolutions of up to 8 bits, where rounding matters."""
    layers = [
        node
        for node in task.model.graph.live_nodes
        if isinstance(node.op, WeightedOp) and node.inputs[1] in task.weights
        if task.schemes[node.inputs[1]].bits <= 8 and not task.schemes[node.inputs[1]].scale_rule
    ]
    if not layers or task.calibration is None:  # a recipe for weights alone needs no data
        return {}
    # Texts have hundreds of positions each, so that one batch of them has enough.
    sample = task.data.sample(task.data.batch_size if task.streams else _EXAMPLES).inputs
    inputs = activations(task.model, sample, list(dict.fromkeys(layer.inputs[0] for layer in layers)))
    pairs = ((layer, x) for name, x in inputs for layer in layers if layer.inputs[0] == name)
    padding = find_padding(task.model, sample)
    return {
        layer.inputs[1]: _search(
            task, layer, without_padding(np.asarray(x), padding_at(task.model, layer, padding))
        )
        for layer, x in track(pairs, "Searching weight ranges", len(layers))
        if x.size
    }


def _search(task: Task, layer: Node, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    name = layer.inputs[1]
    weight, scheme, (lo, hi) = task.weights[name], task.schemes[name], task.extremes(name)
    terms = weight.size // weight.shape[-1]
    rows = input_rows(layer, weight.shape, x, _ROWS if terms <= _WIDE else _ROWS_IF_WIDE, task.seed)
    rows = rows / max(np.linalg.norm(rows), scaling.MIN_SCALE)
    if _relative_noise(layer, np.asarray(weight), scheme.params(lo, hi), rows) < _NEGLIGIBLE:
        return lo, hi
    # The weights' own error counts too, the more so the fewer rows there are to judge by.
    damping = 1 / (len(rows) * terms * np.sqrt(rows.shape[1]))
    if rows.shape[1] > terms:  # the same norms from fewer rows
        rows = np.linalg.qr(rows, mode="r")
    fractions = _FRACTIONS if scheme.bits < 8 else _FRACTIONS_AT_8_BITS
    errors = partial(_errors, weight=weight, rows=rows, damping=damping)
    return best_range(scheme, np.multiply.outer(fractions, lo), np.multiply.outer(fractions, hi), errors)


def _relative_noise(layer: Node, weight: np.ndarray, params: QuantParams, rows: np.ndarray) -> float:
    """The power that errors of scale² / 12 give the output, as a share of its own. `rows` have norm 1."""
    step = np.diff(params.scheme.levels).mean() if params.scheme.levels and params.scheme.mirrored else 1
    noise = np.square(np.asarray(params.scale, np.float64) * step).mean() / 12 * weight.shape[-1] / len(rows)
    signal = np.square(rows @ as_matrices(layer, weight), dtype=np.float64).sum()
    return noise / signal if signal else 0.0


@jax.jit
def _errors(candidates: QuantParams, weight: Array, rows: Array, damping: float) -> Array:
    """`[candidates, *the scale's shape]`, from `rows [groups, positions, terms]`."""
    unit = jnp.maximum(jnp.abs(weight).max(), scaling.MIN_SCALE)

    def error(params: QuantParams) -> Array:
        rounding = (decode(params, encode(params, weight)) - weight) / unit
        own = scaling.total_by_scale(params.scheme, jnp.square(rounding))
        if params.scale.shape not in ((), weight.shape[-1:]):  # groups share an output, so each is on its own
            return own
        matrices = rounding.reshape(rows.shape[-1], len(rows), -1).swapaxes(0, 1)
        by_channel = jnp.square(matmul(rows, matrices)).sum(axis=1).reshape(-1)
        return (by_channel if params.scale.ndim else by_channel.sum()) + damping * own

    return lax.map(error, candidates)
