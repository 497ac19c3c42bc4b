"""Walks a jaxpr, inlining calls, and hands each other equation to its rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from qjax.importers.jaxpr import control, indexing, pointwise, products, updates  # noqa: F401  (they register their rules)
from qjax.importers.jaxpr.calls import body_and_constants, called_jaxpr
from qjax.importers.jaxpr.derivatives import has_users_rule, with_rule
from qjax.importers.jaxpr.opaque import is_key, write_opaque
from qjax.importers.jaxpr.resizing import linear_resize
from qjax.importers.jaxpr.writer import BROADCASTING, RULES, Writer, output_shape
from qjax.ops.marked import MARK, marked_op


class Walker:
    """A jaxpr's variable stands for a tensor that broadcasts to the variable's shape."""

    def __init__(self, writer: Writer) -> None:
        self.w = writer
        self.repeats = 1
        self._in_own_layer = False
        self._arrays: dict[int, tuple[Any, str]] = {}

    def walk(self, jaxpr: Any, inputs: Sequence[str]) -> list[str]:
        """Writes a jaxpr's equations, and returns its outputs."""
        body, constants = body_and_constants(jaxpr)
        given = (*map(self._constant, constants), *inputs)
        tensors = dict(zip((*body.constvars, *body.invars), given, strict=True))

        def read(atom: Any) -> str:
            if not isinstance(atom, Literal):
                return tensors[atom]
            aval: Any = atom.aval
            if aval.ndim:
                return self._constant(atom.val)
            return self.w.constant(np.asarray(atom.val, aval.dtype))

        outer = self.w.scope
        for equation in body.eqns:
            self.w.scope = (*outer, *filter(None, str(equation.source_info.name_stack).split("/")))
            outputs = self._equation(equation, [read(atom) for atom in equation.invars])
            tensors.update(zip(equation.outvars, outputs, strict=True))
        self.w.scope = outer
        return [read(atom) for atom in body.outvars]

    def expanded(self, tensors: Sequence[str], variables: Sequence[Any]) -> list[str]:
        """Tensors in the full shape of their variables."""
        pairs = zip(tensors, variables, strict=True)
        return [name if is_key(v.aval) else self.w.expand(name, v.aval.shape) for name, v in pairs]

    def _constant(self, array: Any) -> str:
        """An array that is closed over is one weight, however many functions use it."""
        if id(array) not in self._arrays:
            self._arrays[id(array)] = array, self.w.constant(array)
        return self._arrays[id(array)][1]

    def _equation(self, equation: Any, inputs: list[str]) -> list[str]:
        name = equation.primitive.name
        if (callee := called_jaxpr(equation)) is not None:
            return self._layer(equation, inputs) or self._call(equation, callee, inputs)
        outputs: str | list[str] | None = None
        if name == "scan":
            outputs = control.scan(self, equation, inputs)
        elif name == "cond":
            outputs = control.branch(self, equation, inputs)
        elif name in RULES and not any(is_key(variable.aval) for variable in equation.invars):
            operands = inputs if name in BROADCASTING else self.expanded(inputs, equation.invars)
            outputs = RULES[name](self.w, equation, *operands)
        if outputs is None:
            outputs = write_opaque(self.w, equation, *self.expanded(inputs, equation.invars))
        return [outputs] if isinstance(outputs, str) else outputs

    def _call(self, equation: Any, callee: Any, inputs: list[str]) -> list[str]:
        """What a call computes. The rules inside a layer of `qjax.nn` only speed its derivatives up."""
        outer = self._in_own_layer
        self._in_own_layer |= equation.params.get("name", "").startswith(MARK)
        results = self.walk(callee, inputs)
        self._in_own_layer = outer
        if outer or not has_users_rule(equation):
            return results
        arguments, results = self.expanded(inputs, equation.invars), self.expanded(results, equation.outvars)
        return with_rule(self.w, equation, arguments, results)

    def _layer(self, equation: Any, inputs: list[str]) -> list[str] | None:
        """The node for a call to a layer of `qjax.nn`. A derivative of one has its name, but is not it."""
        op = marked_op(equation.params.get("name", ""), tuple(v.aval.ndim for v in equation.invars))
        op = op or linear_resize(equation)
        if op is None or any("jvp(" in part for part in self.w.scope):
            return None
        return [self.w.add(op, *self.expanded(inputs, equation.invars), shape=output_shape(equation))]
