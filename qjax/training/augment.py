"""Stretches a small data set for distillation, where the float model answers for whatever it is shown."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.readings.model import is_float
from qjax.readings.reading import Tensors

_MAX_CHANNELS = 4
_SHIFT_DIVISOR = 16


def shifted(inputs: Tensors, key: Array) -> Tensors:
    """Moves each image of a lone image input by a few pixels, repeating its edge. Other inputs stay."""
    (name, x), *others = inputs.items()
    if others or x.ndim != 4 or not is_float(x) or min(x.shape[1], x.shape[3]) > _MAX_CHANNELS:
        return inputs
    # The channel axis, whether first or last, is too short to move.
    reach = [size // _SHIFT_DIVISOR for size in x.shape[1:]]
    if not any(reach):
        return inputs
    padded = jnp.pad(x, [(0, 0), *((pixels, pixels) for pixels in reach)], mode="edge")
    corners = jax.random.randint(key, (len(x), 3), 0, 2 * jnp.asarray([reach]) + 1)
    return {
        name: jax.vmap(lambda image, corner: lax.dynamic_slice(image, corner, x.shape[1:]))(padded, corners)
    }
