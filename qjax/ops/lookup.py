"""An embedding whose table is a weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.graph.axes import Along, Axes
from qjax.graph.op import DEFAULT_RANGE, Op, Range, Role
from qjax.graph.size import Shape
from qjax.graph.target import Codes, Constants, Operand, Site, with_zero_point
from qjax.ops.movement import Gather
from qjax.schemes import QuantParams


@dataclass(frozen=True)
class Lookup(Op):
    """The columns of `table [width, tokens]` for some ids, as `[*ids, width]`. Ids are read as in `Gather`.

    The table is laid out as a head's weight is. It takes any scheme for weights, with a scale for each token
    or each group within one, and a tied head reads the same codes.
    """

    kind = "lookup"
    roles = (Role.WEIGHT,)

    def apply(self, table: Array, ids: Array) -> Array:
        return jnp.moveaxis(Gather(1).apply(table, ids), 0, -1)

    def result_axes(self, table: Shape, ids: Shape) -> Axes:
        return [*(Along(((1, axis),)) for axis in range(len(ids))), table[0]]

    def static_range(self, *inputs: Range) -> Range:
        return inputs[0] or DEFAULT_RANGE

    def supports(self, site: Site) -> bool:
        return site.constant[0] and site.output is not None

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        return site.rescaler.prepare([operands[0].params.scale], output.scale)

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        (table, zero_point), ids = inputs[0], inputs[1].values
        groups = np.arange(len(table)) // (site.scheme(0).group_size or len(table))

        def of_each_value(parameter: Array) -> Array:
            if parameter.size == 1:
                return parameter.reshape(())
            return self.apply(parameter.reshape(-1, table.shape[1]), ids)[..., groups]

        steps = Codes(self.apply(table, ids), of_each_value(zero_point)).steps
        own = {
            name: of_each_value(x) for name, x in constants.items() if name not in ("zero_point", "limits")
        }
        return with_zero_point(site.rescaler.apply(steps, own, site.rounding), constants)
