"""Scales that are found on each call: per token, or per group within a token."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.schemes.estimators import Estimator, lsq
from qjax.schemes.params import QuantParams, encode, steps_of, steps_with_gradients
from qjax.schemes.scheme import Scheme
from qjax.schemes.widths import finer


def round_tokens(
    scheme: Scheme,
    x: Array,
    bits: Array | float | None = None,
    estimator: Estimator = lsq,
    key: Array | None = None,
) -> Array:
    """Fake quantization of `x [..., channels]` with scales found from `x` itself, so that nothing clips."""
    channels = x.shape[-1]
    size = min(scheme.group_size or channels, channels)
    if scheme.scale_rule and (short := channels % size):  # padding would count in a mean
        keys = (None, None) if key is None else jax.random.split(key)
        parts = zip((x[..., :-short], x[..., -short:]), keys, strict=True)
        return jnp.concatenate([round_tokens(scheme, part, bits, estimator, own) for part, own in parts], -1)
    padded = jnp.pad(x, [*((0, 0),) * (x.ndim - 1), (0, -channels % size)])
    groups = padded.reshape(*x.shape[:-1], -1, size)
    by_token = scheme.replace(granularity="token", group_size=None)
    if scheme.outer_format and scheme.group_size:  # the token's groups lie as those of one channel do
        found = scheme.replace(group_columns=1).params(*by_token.observe(lax.stop_gradient(groups)))
        params = QuantParams.tree_unflatten(by_token, (found.scale, found.zero_point))
    else:
        params = token_params(by_token, lax.stop_gradient(groups))
    steps = steps_of(params, encode(params, groups, key))
    if bits is not None:
        steps = finer(params, groups, steps, bits)
    rounded = steps_with_gradients(params, steps, groups, estimator, clips=False)
    return rounded.reshape(padded.shape)[..., :channels]


def token_params(scheme: Scheme, x: Array) -> QuantParams:
    return scheme.params(*scheme.observe(x))
