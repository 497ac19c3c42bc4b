"""Whatever a traced function does that no other op describes."""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from qjax.graph.axes import Axes
from qjax.graph.op import FloatOp
from qjax.graph.size import Shape


@dataclass(frozen=True)
class Opaque(FloatOp):
    """`function(sizes, *inputs)`, which runs the named JAX primitive. Being code, it cannot be saved."""

    kind = "opaque"

    primitive: str
    function: Callable[..., Array]
    sizes: Shape = ()
    shape: Shape | None = None  # of the result

    def apply(self, *inputs: Array) -> Array:
        return self.function(self.sizes, *inputs)

    def result_axes(self, *shapes: Shape) -> Axes | None:
        return None if self.shape is None else list(self.shape)
