"""Where float32 operators between quantizers can give other codes than the integer model.

With scales that are powers of two, every product and sum is a whole multiple of one unit. Float32 holds those
exactly, in any order of summation, for as long as they fit its 24 bits.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from qjax.graph.graph import Node
from qjax.graph.op import ForwardingOp, RankingOp
from qjax.ops.elementwise import Elementwise
from qjax.ops.requantize import Merging, Requantize
from qjax.targets.exporting import Export
from qjax.targets.generic import GENERIC

_MANTISSA_BITS = 24
# The integer model takes a sign on a grid of 2^-18 of the scale, and so loses that of a smaller sum.
_SIGN_BITS = 17


def differences(file: Export) -> Iterator[str]:
    """The reasons why the file's codes may differ, each with its remedy. None for an exact file."""
    plan = file.plan
    if plan.target is not GENERIC:
        yield f'it has the arithmetic of the {plan.target.name} target (quantize with target="generic")'
    if odd := [name for name in plan.schemes if (np.frexp(file.qparams[name].scale)[0] != 0.5).any()]:
        yield (
            f"it has scales that are not powers of two, such as that of {file.original(odd[0])!r} "
            "(add /pow2 to the schemes)"
        )
    nodes = (node for node in file.model.graph.live_nodes if file.is_integer(node))
    if rounding := [*dict.fromkeys(file.original(node.name) for node in nodes if not _is_exact(file, node))]:
        yield (
            f"it has nodes that are not exact in float32, such as {rounding[:3]} "
            "(docs/hardware.md says which are)"
        )


def _is_exact(file: Export, node: Node) -> bool:
    op, output = node.op, file.plan.scheme(node.output)
    schemes = [scheme for scheme in file.plan.site(node).inputs if scheme]
    if isinstance(op, ForwardingOp | RankingOp) or getattr(op, "mode", None) == "nearest":
        return True
    if isinstance(op, Elementwise):
        return op.as_clip() is not None
    # The thresholds between three levels are met on a finer grid, whose step is no power of two.
    if (output and len(output.levels or ()) > 2) or any(scheme.group_size for scheme in schemes):
        return False
    if isinstance(op, Merging | Requantize):
        return True
    room = _SIGN_BITS if output and output.levels else _MANTISSA_BITS
    if node.name in file.plan.accumulator_bits:
        return file.plan.accumulator_bits[node.name] - 1 <= room
    bits = [scheme.bits for scheme in schemes]
    if op.kind in ("add", "subtract"):
        first, second = (np.log2(file.qparams[name].scale.max()) for name in node.inputs)
        return max(bits) + abs(first - second) + 1 <= room
    terms = _terms(op, file.specs[node.inputs[0]].shape)
    # A mean must also stay clear of the ties of its output's grid.
    spare = output.bits if output and op.kind in ("mean", "average_pool") else 0
    return terms is not None and max(sum(bits), spare + 1) + math.log2(terms or 1) <= room


def _terms(op: Any, shape: tuple[int, ...]) -> int | None:
    """How many products or values each result sums. None for an op that does more than that."""
    match op.kind:
        case "multiply" | "prelu":
            return 1
        case "matmul":
            return shape[-1]
        case "average_pool":
            return math.prod(op.window)
        case "mean" | "sum":
            return op.terms(shape)
    return None
