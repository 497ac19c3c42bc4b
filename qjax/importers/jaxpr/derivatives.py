"""Keeps the derivative rules that a user gave a function."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.errors import QjaxWarning
from qjax.graph import jax_dims
from qjax.importers.jaxpr.calls import body_and_constants
from qjax.importers.jaxpr.opaque import as_operands, run_jaxpr
from qjax.importers.jaxpr.writer import Writer, is_floating
from qjax.ops.gradients import CustomGradient

_JAX = str(Path(jax.__file__).parent / "_")
# JAX's functions whose rules come from `defjvps`. Such a rule lies in JAX, whoever wrote its parts.
_WITH_PARTIAL_RULES = ("relu", "relu6", "logit")


def has_users_rule(equation: Any) -> bool:
    """JAX's own rules, such as that of `softplus`, only compute the true derivative more carefully."""
    if equation.primitive.name != "custom_jvp_call":
        return equation.primitive.name == "custom_vjp_call"
    function = body_and_constants(equation.params["call_jaxpr"])[0].debug_info
    rule = equation.params["jvp_jaxpr_fun"].debug_info
    in_jax = all(_JAX in info.func_src_info for info in (function, rule))
    return not in_jax or (rule.func_name == "jvp" and function.func_name not in _WITH_PARTIAL_RULES)


def with_rule(w: Writer, equation: Any, arguments: Sequence[str], results: Sequence[str]) -> list[str]:
    """The results of a call, which have been written as plain nodes, with the derivatives of its rule."""
    first = equation.params["num_consts"]  # JAX differentiates in nothing that the function closes over
    moved = tuple(i for i, variable in enumerate(equation.invars) if i >= first and is_floating(variable))
    kept = list(results)
    floats = [index for index, variable in enumerate(equation.outvars) if moved and is_floating(variable)]
    for index in floats:
        try:
            rule = _rule(equation, moved, [index])
            if index == floats[0] and floats[1:] and equation.primitive.name == "custom_vjp_call":
                _warn_unless_additive(w, _rule(equation, moved, floats), len(arguments))
        except Exception as error:  # the user's code, which need not have been written for this call
            message = f"A custom derivative is left out, since it fails: {type(error).__name__}: {error}"
            warnings.warn(message, QjaxWarning, stacklevel=2)
            continue
        attach = _with_tangents if equation.primitive.name == "custom_jvp_call" else _with_cotangents
        op = CustomGradient(partial(attach, rule, moved, tuple(w.variables)), tuple(w.variables.values()))
        kept[index] = w.add(op, results[index], *arguments, shape=w.shapes[results[index]])
    return kept


def _rule(equation: Any, moved: Sequence[int], indices: Sequence[int]) -> Any:
    """A jaxpr from the arguments and their tangents to some results', or from their cotangents back."""

    def result(arguments: Sequence[Array], *varied: Array) -> list[Array]:
        operands = (dict(zip(moved, varied, strict=True)).get(i, x) for i, x in enumerate(arguments))
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
        return [results[index] for index in indices]

    def push(arguments: Sequence[Array], tangents: list[Array]) -> Any:
        return jax.jvp(partial(result, arguments), [arguments[i] for i in moved], tangents)[1]

    def pull(arguments: Sequence[Array], cotangents: list[Array]) -> Any:
        return jax.vjp(partial(result, arguments), *(arguments[i] for i in moved))[1](cotangents)

    inputs, outputs = (
        [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in variables]
        for variables in (equation.invars, equation.outvars)
    )
    if equation.primitive.name == "custom_jvp_call":
        return jax.make_jaxpr(push)(inputs, [inputs[i] for i in moved])
    return jax.make_jaxpr(pull)(inputs, [outputs[index] for index in indices])


def _warn_unless_additive(w: Writer, rule: Any, count: int) -> None:
    """Each result's node runs the backward rule alone, with zeros for the others. Most rules are linear."""
    sizes = {name: size.evaluate(w.builder.specs) for name, size in w.variables.items()}
    random = np.random.default_rng(0)
    values = [
        random.uniform(0.5, 1.5, [jax_dims.evaluate(dim, sizes) for dim in x.aval.shape]).astype(x.aval.dtype)
        for x in body_and_constants(rule)[0].invars
    ]
    pull = jax.jit(partial(_run, rule, tuple(sizes), tuple(sizes.values())))

    def pulled(scales: np.ndarray) -> np.ndarray:
        cotangents = ((x * scale).astype(x.dtype) for x, scale in zip(values[count:], scales, strict=True))
        return np.concatenate([np.ravel(x) for x in pull(*values[:count], *cotangents)])

    for scales in (size * np.eye(len(values) - count) for size in (1e-2, 1e3)):
        whole = pulled(scales.sum(0))
        if np.abs(sum(map(pulled, scales)) - whole).max(initial=0) > 0.05 * np.abs(whole).max(initial=0):
            message = (
                "A custom_vjp with several results has a backward rule that is not linear. The model runs it "
                "for each result alone and adds up, which gives other gradients. Return one joined array."
            )
            warnings.warn(message, QjaxWarning, stacklevel=2)
            return


def _run(rule: Any, names: Sequence[str], sizes: Sequence[int], *inputs: Array) -> list[Array]:
    operands = as_operands(inputs, body_and_constants(rule)[0].invars)
    return [
        jnp.asarray(y, jnp.float32) for y in run_jaxpr(rule, dict(zip(names, sizes, strict=True)), *operands)
    ]


def _with_tangents(rule: Any, moved: Sequence[int], names: Any, sizes: Any, *inputs: Array) -> Array:
    @jax.custom_jvp
    def call(value: Array, *arguments: Array) -> Array:
        return value

    @call.defjvp
    def push(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return call(*primals), _run(rule, names, sizes, *primals[1:], *(tangents[1 + i] for i in moved))[0]

    return call(*inputs)


def _with_cotangents(rule: Any, moved: Sequence[int], names: Any, sizes: Any, *inputs: Array) -> Array:
    @jax.custom_vjp
    def call(value: Array, *arguments: Array) -> Array:
        return value

    def pull(arguments: Sequence[Array], cotangent: Array) -> tuple[Array | None, ...]:
        found = dict(zip(moved, _run(rule, names, sizes, *arguments, cotangent), strict=True))
        return None, *map(found.get, range(len(arguments)))

    call.defvjp(lambda value, *arguments: (value, arguments), pull)
    return call(*inputs)
