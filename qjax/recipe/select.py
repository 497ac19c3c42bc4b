"""The selection policy: which nodes are quantized at all (MindSpore Lite's `QuantStrategy`)."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt

from qjax.errors import unknown
from qjax.graph.graph import Graph, Node
from qjax.graph.op import OPS, WeightedOp
from qjax.ops.arithmetic import Multiply
from qjax.ops.conv import Conv
from qjax.ops.dense import MatMul
from qjax.options import Options

_TRANSPOSED = "transposed_conv"


def _known(kind: str) -> str:
    if kind not in OPS and kind != _TRANSPOSED:
        raise unknown("op kind", kind, sorted([*OPS, _TRANSPOSED]))
    return kind


Kinds = Annotated[
    tuple[Annotated[str, AfterValidator(_known)], ...],
    BeforeValidator(lambda kinds: (kinds,) if isinstance(kinds, str) else kinds),
]


def kinds_of(node: Node) -> set[str]:
    """The op's kind; a transposed convolution is a "transposed_conv" as well as a "conv"."""
    return {node.op.kind, _TRANSPOSED} if isinstance(node.op, Conv) and node.op.transposed else {node.op.kind}


class Select(Options):
    """Which nodes a `Recipe` quantizes.

    One that fails any of these tests computes in float, with float weights.

    Attributes:
        kinds: The op kinds to quantize, or None for all.
        skip: Op kinds to leave out.
        min_weight_size: The fewest elements in a layer's weight, or in the constant factor of a product.
        channel_threshold: A convolution needs more output channels than this.
    """

    kinds: Kinds | None = None
    skip: Kinds = ()
    min_weight_size: NonNegativeInt = 0
    channel_threshold: NonNegativeInt = 0

    def objection(self, node: Node, graph: Graph, specs: Mapping[str, Any]) -> str | None:
        """Why the node is left in float, or None. `specs` has each tensor's shape."""
        kinds = kinds_of(node)
        if skipped := kinds.intersection(self.skip):
            return f"skipped: {max(skipped)} is in select.skip"
        if self.kinds is not None and kinds.isdisjoint(self.kinds):
            return f"skipped: {node.op.kind} is not in select.kinds"
        factors = node.inputs[:2] if isinstance(node.op, WeightedOp | Multiply | MatMul) else ()
        weight = next((specs[name] for name in factors if graph.is_constant(name)), None)
        if weight is not None and weight.size < self.min_weight_size:
            return f"skipped: {weight.size} weights are fewer than min_weight_size {self.min_weight_size}"
        if isinstance(node.op, Conv) and (channels := specs[node.output].shape[-1]) <= self.channel_threshold:
            return f"skipped: {channels} channels do not exceed channel_threshold {self.channel_threshold}"
        return None
