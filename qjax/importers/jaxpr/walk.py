"""Walks a jaxpr, inlining calls and unrolling scans, and hands each other equation to its rule."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from qjax.importers.jaxpr import indexing, pointwise, products  # noqa: F401  (they register their rules)
from qjax.importers.jaxpr.calls import body_and_constants, called_jaxpr
from qjax.importers.jaxpr.movement import stack, take_one
from qjax.importers.jaxpr.opaque import is_key, write_opaque
from qjax.importers.jaxpr.resizing import linear_resize
from qjax.importers.jaxpr.writer import BROADCASTING, RULES, Writer, output_shape
from qjax.ops.marked import marked_op

# A scan of more steps, counting those of the scans around it, stays one float node.
MAX_UNROLLED_STEPS = 256


class Walker:
    """A jaxpr's variable stands for a tensor that broadcasts to the variable's shape."""

    def __init__(self, writer: Writer) -> None:
        self.w = writer
        self._repeats = 1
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
            return self._layer(equation, inputs) or self.walk(callee, inputs)
        outputs: str | list[str] | None = None
        if name == "scan":
            outputs = self._scan(equation, inputs)
        elif name == "cond":
            outputs = self._branch(equation, inputs)
        elif name in RULES and not any(is_key(variable.aval) for variable in equation.invars):
            operands = inputs if name in BROADCASTING else self.expanded(inputs, equation.invars)
            outputs = RULES[name](self.w, equation, *operands)
        if outputs is None:
            outputs = write_opaque(self.w, equation, *self.expanded(inputs, equation.invars))
        return [outputs] if isinstance(outputs, str) else outputs

    def _layer(self, equation: Any, inputs: list[str]) -> list[str] | None:
        """The node for a call to a layer of `qjax.nn`. A derivative of one has its name, but is not it."""
        op = marked_op(equation.params.get("name", ""), tuple(v.aval.ndim for v in equation.invars))
        op = op or linear_resize(equation)
        if op is None or any("jvp(" in part for part in self.w.scope):
            return None
        return [self.w.add(op, *self.expanded(inputs, equation.invars), shape=output_shape(equation))]

    def _branch(self, equation: Any, inputs: list[str]) -> list[str] | None:
        """The branch that a constant selects. Of `lax.platform_dependent`, the default one."""
        branches, platforms = equation.params["branches"], equation.params.get("branches_platforms")
        if platforms and None in platforms:
            return self.walk(branches[platforms.index(None)], inputs[1:])
        if not self.w.is_constant(inputs[0]):
            return None
        return self.walk(branches[int(self.w.value(inputs[0]).clip(0, len(branches) - 1))], inputs[1:])

    def _scan(self, equation: Any, inputs: list[str]) -> list[str] | None:
        w, jaxpr, length = self.w, equation.params["jaxpr"], equation.params["length"]
        if jax.export.is_symbolic_dim(length) or not 0 < length * self._repeats <= MAX_UNROLLED_STEPS:
            return None
        # The operands are constants, carries and sequences, and the results carries and sequences.
        body = body_and_constants(jaxpr)[0]
        carried = _count_equal_ranks(equation.outvars, body.outvars)
        whole = _count_equal_ranks(equation.invars, body.invars)
        constants, carry = inputs[: whole - carried], inputs[whole - carried : whole]
        sequences = self.expanded(inputs[whole:], equation.invars[whole:])
        results, scope, repeats = {}, w.scope, self._repeats
        self._repeats *= length
        for step in reversed(range(length)) if equation.params["reverse"] else range(length):
            w.scope = (*scope, f"step_{step}")
            outputs = self.walk(jaxpr, [*constants, *carry, *(take_one(w, x, 0, step) for x in sequences)])
            carry, results[step] = outputs[:carried], self.expanded(outputs[carried:], body.outvars[carried:])
        w.scope, self._repeats = scope, repeats
        columns = zip(*(results[step] for step in range(length)), strict=True)
        return [*carry, *(stack(w, list(column), 0) for column in columns)]


def _count_equal_ranks(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
