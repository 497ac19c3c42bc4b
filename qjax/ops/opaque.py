"""Whatever a traced function does that no other op describes."""

from collections.abc import Callable
from dataclasses import dataclass

from jax import Array

from qjax.graph.op import FloatOp
from qjax.graph.size import Size


@dataclass(frozen=True)
class Opaque(FloatOp):
    """`function(sizes, *inputs)`, which runs the named JAX primitive. Being code, it cannot be saved."""

    kind = "opaque"

    primitive: str
    function: Callable[..., Array]
    sizes: tuple[int | Size, ...] = ()

    def apply(self, *inputs: Array) -> Array:
        return self.function(self.sizes, *inputs)
