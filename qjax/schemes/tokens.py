"""Scales that are found on each call: per token, or per group within a token."""

import jax.numpy as jnp
from jax import Array, lax

from qjax.schemes.estimators import straight_through
from qjax.schemes.params import QuantParams, decode, encode, steps_of, values_of_steps
from qjax.schemes.scheme import Scheme
from qjax.schemes.widths import finer


def round_tokens(scheme: Scheme, x: Array, bits: Array | float | None = None) -> Array:
    """Fake quantization of `x [..., channels]` with scales found from `x` itself, so that nothing clips."""
    channels = x.shape[-1]
    size = min(scheme.group_size or channels, channels)
    if scheme.scale_rule and (short := channels % size):  # padding would count in a mean
        return jnp.concatenate(
            [round_tokens(scheme, part) for part in (x[..., :-short], x[..., -short:])], -1
        )
    padded = jnp.pad(lax.stop_gradient(x), [*((0, 0),) * (x.ndim - 1), (0, -channels % size)])
    groups = padded.reshape(*x.shape[:-1], -1, size)
    by_token = scheme.replace(granularity="token", group_size=None)
    if scheme.outer_format and scheme.group_size:  # the token's groups lie as those of one channel do
        found = scheme.replace(group_columns=1).params(*by_token.observe(groups))
        params = QuantParams.tree_unflatten(by_token, (found.scale, found.zero_point))
    else:
        params = token_params(by_token, groups)
    codes = encode(params, groups)
    rounded = decode(params, codes)
    if bits is not None:
        rounded = values_of_steps(params, finer(params, groups, steps_of(params, codes), bits))
    return straight_through(rounded.reshape(padded.shape)[..., :channels], x)


def token_params(scheme: Scheme, x: Array) -> QuantParams:
    return scheme.params(*scheme.observe(x))
