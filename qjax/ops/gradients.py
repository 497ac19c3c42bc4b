"""Ops that change no value, and keep the derivatives that a traced function asked for."""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array, lax

from qjax.graph.axes import Axes, aligned
from qjax.graph.op import ForwardingOp, Op, Role
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, Site
from qjax.ops.movement import Identity


class GradientOp(ForwardingOp):
    """The identity on its first input."""

    def forward_only(self) -> Op:
        return Identity()

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        return inputs[0].values


@dataclass(frozen=True)
class StopGradient(GradientOp):
    kind = "stop_gradient"
    pointwise = True

    def apply(self, x: Array) -> Array:
        return lax.stop_gradient(x)


@dataclass(frozen=True)
class CustomGradient(GradientOp):
    """`value`, with the derivatives that a `custom_jvp` or a `custom_vjp` gave it in its arguments.

    Other nodes compute the value, so that it has an integer form. `function(sizes, value, *arguments)`
    attaches the rule.
    """

    kind = "custom_gradient"
    function: Callable[..., Array]
    sizes: Shape = ()

    def role(self, index: int) -> Role:
        return Role.PASSIVE if index else Role.ACTIVATION

    def apply(self, value: Array, *arguments: Array) -> Array:
        return self.function(self.sizes, value, *arguments)

    def result_axes(self, value: Shape, *arguments: Shape) -> Axes:
        return aligned(value)
