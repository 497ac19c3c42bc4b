"""One node, as the functions that write operators see it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.size import Size
from qjax.targets.litert.constraints import has_zero_point, is_16_bit
from qjax.targets.litert.export.context import Exporter
from qjax.targets.litert.file.flatbuffer import CLIPS, Tensor, type_limits


class Call:
    """A node that is being written.

    Attributes:
        dtype: the type that the node's kernel computes in.
        output: the shape and quantization that its result must have, in that type.
        within: the codes (or real values) that the result is known to stay between.
    """

    def __init__(self, file: Exporter, node: Node) -> None:
        self.file, self.node, self.site = file, node, file.plan.site(node)
        self.op: Any = node.op
        self.sized_op: Any = node.sized_op(file.specs)  # at the shapes that the file stores
        self.dtype = self._kernel_type()
        self.output = file.describe(node.output, self.dtype)
        self.within = type_limits(self.output)

    def _kernel_type(self) -> str:
        site, kind = self.site, self.op.kind
        gives_floats = site.output is None and self.file.specs[self.node.output].dtype == np.float32
        if self.node.name not in self.file.plan.integer_nodes or gives_floats:
            return "float32"
        if is_16_bit(site):
            return "int16"
        # Only the old uint8 kernels take weights with a zero point, and pooling rounds by the codes' sign.
        if kind in ("conv", "dense") and has_zero_point(site.scheme(1)):
            return "uint8"
        return "uint8" if kind == "average_pool" and not site.scheme(0).signed else "int8"

    def input(self, index: int = 0) -> Tensor:
        return self.file.read(self.node.inputs[index], self.dtype)

    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.node.inputs))]

    def input_sizes(self) -> list[Any]:
        """The first input's shape, with a `Size` on each free axis."""
        name = self.node.inputs[0]
        return [self.file.settled(Size.of(name, axis)) for axis in range(self.file.specs[name].ndim)]

    def constant(self, name: str) -> np.ndarray:
        """A table or a code that was derived for this node."""
        return np.asarray(self.file.model.constants[self.node.name][name]).astype(np.int32)

    def carried(self, codes: Any) -> Any:
        """Codes of the node's output, as they are in the kernel's type."""
        return codes + self.file.offset(self.node.output, self.dtype)

    @property
    def limits(self) -> tuple[Any, Any]:
        """What the result must be clamped to: the fused clip, and the ends of the output's grid."""
        scheme = self.site.output
        if scheme is None or self.dtype == "float32":
            return self.node.clip or (-math.inf, math.inf)
        lowest, highest = self.constant("limits") if self.node.clip else (scheme.qmin, scheme.qmax)
        return self.carried(lowest), self.carried(highest)

    def fuse_clip(self) -> dict[str, int]:
        """The option that has an operator apply the node's clip, if the format has a name for that."""
        number = next((number for number, clip in CLIPS.items() if clip == self.node.clip), 0)
        if number and self.dtype == "float32":
            self.within = self.limits
        elif number and self.site.output:
            # Where the grid ends before the clip does, the operator does not know of it.
            ends = self.carried(self.site.output.qmin), self.carried(self.site.output.qmax)
            lowest, highest = (
                wide if limit == end else limit
                for limit, end, wide in zip(self.limits, ends, self.within, strict=True)
            )
            self.within = lowest, highest
        return {"fusedActivationFunction": number}

    def kept(self, result: Tensor) -> Tensor:
        """Finishes a node whose kernel leaves the codes on the grid of its input."""
        scheme = self.site.output
        if result.scale is not None and result.has_grid_of(self.output) and scheme == self.site.scheme(0):
            self.within = self.carried(scheme.qmin), self.carried(scheme.qmax)
        return self.file.convert(result, self.output)


Writer = Callable[[Call], Tensor]
