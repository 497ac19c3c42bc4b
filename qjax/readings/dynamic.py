"""Dense layers that find the scales of their input on each call: per token, or per group within a token."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from qjax.graph.graph import Node
from qjax.graph.op import WeightedOp
from qjax.graph.target import Codes
from qjax.promotion import lifted
from qjax.readings.plan import Plan, multiplies_codes
from qjax.schemes import QuantParams, Scheme
from qjax.schemes.estimators import Estimator, lsq
from qjax.schemes.params import encode, steps_of, steps_with_gradients
from qjax.schemes.views import reading
from qjax.schemes.widths import finer


def execute_dynamic(
    plan: Plan, node: Node, values: Mapping[str, Array], weight: QuantParams | None, codes: Array
) -> Array:
    """`Σ (x - zx)(w - zw) · sx · sw + bias`, with an exact integer sum (ZeroQuant, arXiv 2206.01861).

    `weight` and `codes` are those of the layer's weight. Without integer kernels, the product is in float.
    """
    scheme, op = plan.dynamic[node.name], node.op
    assert isinstance(op, WeightedOp)
    # As around any float node, the barriers make XLA compile this alike whatever program it stands in.
    x, *bias = lax.optimization_barrier([values[name] for name in node.inputs[::2]])
    if weight is None or not multiplies_codes(scheme, weight.scheme):
        rounded = lax.optimization_barrier((round_tokens(scheme, x), values[node.inputs[1]]))
        with jax.default_matmul_precision("highest"):
            return lax.optimization_barrier(node.clipped(op.apply(*rounded, *bias)))
    tokens = lax.optimization_barrier(_token_params(scheme, x))
    tokens, token_codes = _on_a_grid(tokens, encode(tokens, x))
    weight, codes = _on_a_grid(*lax.optimization_barrier((weight, codes)))
    site = dataclasses.replace(plan.site(node), inputs=(tokens.scheme, weight.scheme))
    operands = (
        Codes(token_codes, tokens.zero_point.astype(jnp.int32)),
        Codes(codes, weight.zero_point.astype(jnp.int32)),
    )
    with jax.enable_x64(True):
        total = op.accumulate_per_token(site, *operands).astype(jnp.float32)
    y = total * (tokens.scale * lifted(weight.scale, total.ndim))
    return lax.optimization_barrier(node.clipped(y + lifted(bias[0], y.ndim) if bias else y))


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
    params = _token_params(scheme.replace(granularity="token", group_size=None), lax.stop_gradient(groups))
    steps = steps_of(params, encode(params, groups, key))
    if bits is not None:
        steps = finer(params, groups, steps, bits)
    rounded = steps_with_gradients(params, steps, groups, estimator, clips=False)
    return rounded.reshape(padded.shape)[..., :channels]


def _on_a_grid(params: QuantParams, codes: Array) -> tuple[QuantParams, Array]:
    view = reading(params.scheme)
    return (view.params(params), view.read(codes)) if view else (params, codes)


def _token_params(scheme: Scheme, x: Array) -> QuantParams:
    return scheme.params(*scheme.observe(x))
