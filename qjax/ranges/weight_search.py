"""Chooses each weight's range by the error that it leaves in its layer's output.

A layer's inputs are strongly correlated, so of many nearly equal scales a few round the weights in a way
whose errors cancel. The weights' own squared error cannot see that. AIMET calls this "sequential MSE".
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from qjax.analysis.im2col import as_matrices, input_rows
from qjax.batching.masked_tokens import find_padding, padding_at, without_padding
from qjax.graph.graph import Node
from qjax.graph.op import WeightedOp
from qjax.kernels.dot import matmul
from qjax.programs import program
from qjax.progress import track
from qjax.ranges.search import best_range
from qjax.ranges.task import Ranges, Task
from qjax.readings.stepwise import activations
from qjax.schemes import QuantParams, scaling
from qjax.schemes.params import decode, encode, on_grid, plain_grid, with_values

# Of a channel's extremes. A range wider than they are may round better too.
_FRACTIONS = np.linspace(0.4, 1.2, 257)
# At 8 bits the gain lies in clipping large weights on inputs that hardly vary.
_FRACTIONS_AT_8_BITS = np.append(1, np.geomspace(1.1, 0.15, 47))
# A layer whose rounding noise is this far below its signal (42 dB) is left alone.
_NEGLIGIBLE = 6.3e-5
_EXAMPLES = 64
# A layer is judged on this many output positions: fewer where it has so many inputs that each is costly.
_ROWS, _ROWS_IF_WIDE, _WIDE = 16384, 1024, 1024
# Keeps the factorization going where inputs depend on each other. The rows have norm 1.
_RIDGE = 1e-13
# Up to this many weights, NumPy has tried every candidate before XLA would have compiled the search.
_SMALL = 2**16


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
        exact = rows.astype(np.float64)
        rows = np.linalg.cholesky(exact.mT @ exact + _RIDGE * np.eye(terms)).mT.astype(np.float32)
    fractions = _FRACTIONS if scheme.bits < 8 else _FRACTIONS_AT_8_BITS
    is_plain = scheme.uniform and scheme.rounding == "half_even" and not scheme.zero_point_first
    on_host = is_plain and not scheme.group_size and weight.size <= _SMALL
    errors = partial(_errors_on_host if on_host else _errors, weight=weight, rows=rows, damping=damping)
    return best_range(scheme, np.multiply.outer(fractions, lo), np.multiply.outer(fractions, hi), errors)


def _relative_noise(layer: Node, weight: np.ndarray, params: QuantParams, rows: np.ndarray) -> float:
    """The power that errors of scale² / 12 give the output, as a share of its own. `rows` have norm 1."""
    step = np.diff(params.scheme.levels).mean() if params.scheme.levels and params.scheme.mirrored else 1
    noise = np.square(np.asarray(params.scale, np.float64) * step).mean() / 12 * weight.shape[-1] / len(rows)
    signal = np.square(rows @ as_matrices(layer, weight), dtype=np.float64).sum()
    return noise / signal if signal else 0.0


def _errors_on_host(candidates: QuantParams, weight: Array, rows: np.ndarray, damping: float) -> np.ndarray:
    """`_errors`, for a plain grid with a scale for the tensor or for each channel."""
    channels = np.asarray(weight).reshape(-1, weight.shape[-1]).T.copy()
    unit, grids = max(np.abs(channels).max(), scaling.MIN_SCALE), plain_grid(candidates)
    found, (groups, _, terms) = [], rows.shape
    for part in np.array_split(grids, -(-grids.shape[1] * weight.size // 2**18), axis=1):
        rounding = (on_grid(np, channels, *part.reshape(3, part.shape[1], -1, 1)) - channels) / unit
        by_group = rounding.reshape(len(rounding), groups, -1, terms).swapaxes(0, 1)
        outputs = (by_group.reshape(groups, -1, terms) @ rows.mT).reshape(*by_group.shape[:-1], -1)
        by_channel = np.vecdot(outputs, outputs).swapaxes(0, 1).reshape(len(rounding), -1)
        found.append(by_channel + np.float32(damping) * np.vecdot(rounding, rounding))
    return np.concatenate(found) if candidates.scale.ndim > 1 else np.concatenate(found).sum(axis=1)


@program(shared=True)
def _errors(candidates: QuantParams, weight: Array, rows: Array, damping: float) -> Array:
    """`[candidates, *the scale's shape]`, from `rows [groups, positions, terms]`."""
    unit = jnp.maximum(jnp.abs(weight).max(), scaling.MIN_SCALE)

    def error(pair: tuple[Array, Array]) -> Array:
        params = with_values(candidates, *pair)
        rounding = (decode(params, encode(params, weight)) - weight) / unit
        own = scaling.total_by_scale(params.scheme, jnp.square(rounding))
        if params.scale.shape not in ((), weight.shape[-1:]):  # groups share an output, so each is on its own
            return own
        matrices = rounding.reshape(rows.shape[-1], len(rows), -1).swapaxes(0, 1)
        by_channel = jnp.square(matmul(rows, matrices)).sum(axis=1).reshape(-1)
        return (by_channel if params.scale.ndim else by_channel.sum()) + damping * own

    return lax.map(error, (candidates.scale, candidates.zero_point))
