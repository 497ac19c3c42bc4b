"""Turns the user's code in schemes to data: a subclass to its grid or codebook, a rounding to thresholds."""

import dataclasses
import warnings
from functools import cache

import jax.numpy as jnp
import numpy as np

from qjax.errors import QjaxError, QjaxWarning
from qjax.ops.tokens import RoundTokens
from qjax.readings.integer import IntegerModel
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import Scheme
from qjax.schemes.number_formats import Grid
from qjax.schemes.packed import unpacked
from qjax.schemes.rounding import Thresholds


def with_plain_schemes(model: SimulatedModel | IntegerModel) -> SimulatedModel | IntegerModel:
    """A model that computes the same values, and whose plan holds none of the user's classes."""
    plan, lowered = model.plan, isinstance(model, IntegerModel)
    for name in (name for name, scheme in plan.token_schemes.items() if callable(scheme.scale_rule)):
        raise QjaxError(
            f"A file holds no code, and {name!r} runs the scale rule of {plan.token_schemes[name].name} on "
            "each call. Use a named rule, or one scale per tensor."
        )
    if not lowered and (ruled := [name for name, own in plan.schemes.items() if callable(own.scale_rule)]):
        warnings.warn(
            f"A file holds no code, so the scale rules of {ruled!r:.200} are left out. The model that is "
            "loaded has the same scales, but further training will not follow those rules.",
            QjaxWarning,
            stacklevel=4,
        )
    thresholds = cache(Thresholds.of)

    def as_data(name: str, own: Scheme) -> Scheme:
        rounds_again = not (lowered and name in model.weights)  # type: ignore[union-attr]
        scheme = _plain(name, own, rounds_again)
        if callable(scheme.rounding) and not isinstance(scheme.rounding, Thresholds):
            rounding = thresholds(scheme.rounding, scheme.qmax - scheme.qmin) if rounds_again else "half_even"
            if rounding is None:
                raise QjaxError(
                    f"A file holds a rounding function as its thresholds, but that of {name!r} takes some "
                    "larger values to smaller whole numbers, and so has none."
                )
            scheme = scheme.replace(rounding=rounding)
        return scheme.replace(scale_rule=None) if callable(scheme.scale_rule) else scheme

    def by_token(name: str, own: Scheme) -> Scheme:
        if type(own) is not Scheme:
            raise QjaxError(
                f"A file holds no code, and {name!r} runs the scheme {type(own).__name__} on each call. Use "
                "a plain Scheme, or one scale per tensor."
            )
        return as_data(name, own)

    nodes = (
        node.replace(op=RoundTokens(by_token(node.name, node.op.scheme), node.op.axis))
        if isinstance(node.op, RoundTokens)
        else node
        for node in plan.graph.nodes
    )
    plain = plan.replace(
        graph=plan.graph.replace(nodes),
        schemes={name: as_data(name, own) for name, own in plan.schemes.items()},
        dynamic={name: by_token(name, own) for name, own in plan.dynamic.items()},
    )
    if isinstance(model, SimulatedModel):
        return SimulatedModel(plain, model.stored)
    weights = dict(model.weights)
    for name, codes in model.weights.items():
        own, stored = plan.scheme(name), plain.scheme(name)
        if own and stored and stored.levels and own.format != stored.format:
            values = np.asarray(own.format.decode(unpacked(codes)))
            weights[name] = jnp.asarray(
                np.searchsorted(np.array(stored.levels, np.float32), values), stored.dtype
            )
    return IntegerModel(plain, weights, model.scales, model.zero_points, model.constants)


def _plain(tensor: str, own: Scheme, rounds_again: bool) -> Scheme:
    plain = Scheme(**{field.name: getattr(own, field.name) for field in dataclasses.fields(Scheme)})
    if plain.format == own.format:
        return plain
    values = np.unique(np.asarray(own.format.decode(jnp.arange(own.qmin, own.qmax + 1))))
    if isinstance(own.format, Grid):
        plain = plain.replace(limits=(own.qmin, own.qmax), levels=None)
    else:
        plain = plain.replace(limits=None, levels=tuple(values.tolist()))
    if plain.symmetric != own.symmetric or (rounds_again and not _round_alike(own, plain, values)):
        raise QjaxError(
            f"A file holds no code, and the scheme {type(own).__name__} of {tensor!r} does not round as "
            "a grid or a symmetric codebook of its values would. Give it as Scheme(levels=...)."
        )
    return plain


def _round_alike(own: Scheme, plain: Scheme, values: np.ndarray) -> bool:
    """Tries each value, and points near both ends and on both sides of the middle of each gap."""
    fractions = np.array([0, 0.01, 0.49, 0.51, 0.99, 1], np.float32)[:, None]
    probe, zero = jnp.asarray(values[:-1] * (1 - fractions) + values[1:] * fractions), jnp.float32(0)
    first, second = (s.format.decode(s.format.encode(probe, zero, s.rounding, None)) for s in (own, plain))
    return np.array_equal(first, second)
