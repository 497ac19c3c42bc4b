"""What a recipe may ask for that a loop of the user's own cannot honour."""

from qjax.errors import QjaxError
from qjax.graph.graph import Graph
from qjax.graph.op import WeightedOp
from qjax.graph.weights import frozen_by, statistics
from qjax.ranges.task import Task
from qjax.recipe import Recipe
from qjax.transform.sites import Site

_TRAINERS_OWN = {
    "batch_norm_batches": "To estimate statistics again, run the wrapped function over data.",
    "dampening": "It is a term of the loss, which is yours here.",
    "keep_codes": "It keeps a method's rounding, and there is none here.",
}


def check_recipe(recipe: Recipe) -> None:
    if recipe.methods:
        raise QjaxError("Methods change weights after training, and would undo it. Remove them here.")
    for option, advice in _TRAINERS_OWN.items():
        if recipe.train and getattr(recipe.train, option):
            raise QjaxError(f"train.{option} is for qjax.quantize, and Training cannot honour it. {advice}")


def check_codes_stay(task: Task, sites: list[Site]) -> None:
    """Refuses whatever would give the integer model other codes than those that were trained."""
    if task.plan.accumulator_limits:
        raise QjaxError(
            "accumulator_bits would change the weights' scales after training. Remove it here, or train "
            "under the limit with qjax.quantize."
        )
    if folded := [name for name in task.pins if ":folded_weight" in name]:
        raise QjaxError(
            f"{folded[0]!r} only exists after training, so it cannot have a range in tensor_ranges. "
            "Set fold_batch_norm=False, and give the range of the weight itself."
        )
    graph = task.source.graph
    weights = {node.name: node.inputs[1:2] for node in graph.live_nodes}
    for site in sites:
        grouped = any(own and own.scheme.group_size for own in (site.x, site.w))
        if grouped and any(_has_permuted_rows(task, weight) for weight in weights[site.node]):
            raise QjaxError(
                f"{site.node!r} reads a channels-first tensor that was flattened. The integer model has its "
                "rows in another order, and so other groups. Move the channels last before flattening, or "
                "override this layer with a scheme without groups."
            )


def _has_permuted_rows(task: Task, weight: str) -> bool:
    """The layout pass splits a matrix's rows into axes, transposes those, and merges them again."""
    return any(
        [op.kind for op, _ in origin.views[-3:]] == ["reshape", "transpose", "reshape"]
        and tuple(origin.views[-3][1]) == task.source.params[weight].shape
        for origin in task.source.graph.origins
        if origin.tensor == weight
    )


def untrained_narrow(task: Task, sites: list[Site]) -> str | None:
    """A warning, if the integer model rounds an activation coarsely that training leaves in float."""
    trained = {own.name for site in sites for own in (site.x, site.w) if own}
    left = [name for name in task.activations if task.schemes[name].bits < 8 and name not in trained]
    if not left:
        return None
    return (
        f"The tensors {left!r:.200} have fewer than 8 bits in the integer model, but training only rounds "
        "what products read. Give the narrow scheme as product_inputs, to the layers that read them."
    )


def fixed_leaves(graph: Graph, globs: tuple[str, ...]) -> frozenset[str]:
    """The paths of the batch norms' statistics, and of all that the globs match by path or by layer."""
    frozen = frozen_by(graph, globs)
    stored = {origin.tensor for origin in graph.origins}
    for node in graph.live_nodes:
        if isinstance(node.op, WeightedOp) and node.inputs[1] in frozen - stored:
            raise QjaxError(
                f"The weight of {node.name!r} is not a parameter as it stands, so freeze cannot tell which "
                "ones to hold. Leave the layer out of freeze, and mask its parameters in your optimizer."
            )
    parts = [origin for origin in graph.origins if any(op.kind == "slice" for op, _ in origin.views)]
    touched = {origin.leaf for origin in parts if origin.tensor in frozen}
    if split := [origin.leaf for origin in parts if origin.leaf in touched and origin.tensor not in frozen]:
        raise QjaxError(
            f"freeze matches only some of the layers that are stacked in {split[0]!r}, and an array is "
            "frozen as a whole. Freeze all of it, or keep those layers in an array of their own."
        )
    fixed = statistics(graph) | frozen
    return frozenset(origin.leaf for origin in graph.origins if origin.tensor in fixed)
