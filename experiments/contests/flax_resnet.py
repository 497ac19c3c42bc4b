"""ResNet-18's shapes in Flax, with batch norm folded, quantized by Qwix. Its weights are random."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import qwix


class ResNet18(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(64, (7, 7), 2, padding=3)(x))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = width // x.shape[-1]
            y = nn.Conv(width, (3, 3), padding=1)(nn.relu(nn.Conv(width, (3, 3), stride, padding=1)(x)))
            x = nn.relu(y + (x if stride == 1 else nn.Conv(width, (1, 1), stride)(x)))
        return nn.Dense(1000)(x.mean((1, 2)))


def qwix_runner(x: jax.Array) -> Callable[[], jax.Array]:
    """Real int8 products with static activation scales, calibrated on one image."""
    fields = {"weight_qtype": "int8", "act_qtype": "int8", "act_static_scale": True}
    observing = qwix.quantize_model(ResNet18(), qwix.QtProvider([qwix.QtRule(**fields)]))
    variables = observing.init(jax.random.key(0), x[:1])
    _, seen = observing.apply(variables, x[:1], mutable="quant_stats")
    model = qwix.quantize_model(ResNet18(), qwix.PtqProvider([qwix.QuantizationRule(**fields)]))
    outline = jax.eval_shape(model.init, jax.random.key(0), x[:1])["params"]
    params = qwix.quantize_params(variables["params"], outline, seen["quant_stats"])
    return partial(jax.jit(model.apply), {"params": params}, x)
