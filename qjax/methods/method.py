"""The contract of a method."""

from collections.abc import Container, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, InstanceOf

from qjax.graph.target import Target
from qjax.options import Options, choose
from qjax.ranges.task import Task
from qjax.readings.model import Model
from qjax.readings.place import Settings
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import Scheme

# By node, the scheme of its "weights" or its "activations".
Overrides = dict[str, dict[str, Scheme]]
METHODS: dict[str, type["Method"]] = {}


class Method(Options):
    """The base of a pass that changes weights. A subclass overrides any of the three stages.

    Its annotated attributes are its options. With a class attribute `name`, recipes and configs can ask for
    it by that name. Within a stage, methods run in the order of the recipe.
    """

    name: ClassVar[str]
    allocates: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    def extend(self, model: Model) -> Model:
        """The first stage, which may add nodes with `qjax.insert`. They get quantizers like any others.

        It sees no data and may be called several times, so it should add nodes that change nothing yet, and
        leave their weights to `rewrite`.

        Args:
            model: The float model after folding and fusion.

        Returns:
            A float model that computes the same.
        """
        return model

    def restructure(self, model: Model, settings: Mapping[str, Settings], target: Target) -> Model:
        """Like `extend`, but internal: it follows the target's rewrites, and sees each node's schemes."""
        return model

    def rewrite(self, task: Task) -> Model:
        """The second stage, before ranges are chosen, which may change the values of float weights.

        Quantizers are placed by now, so the nodes must stay as they are, except that a layer may gain a bias.

        Args:
            task: The float model and the calibration data.

        Returns:
            A float model that computes the same, as from `task.model.replace(params=...)`.
        """
        return task.model

    def allocate(self, task: Task, settled: Container[tuple[str, str]]) -> Overrides:
        """If it `allocates`: overrides that take its place in the recipe, for no `settled` node and field."""
        return {}

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        """The last stage, after ranges are chosen, which may round or correct weights and move ranges.

        Args:
            sim: The simulation so far.
            task: The float model to stay close to, and the calibration data.

        Returns:
            A better simulation, as from `sim.replace(params=...)`.
        """
        return sim


AnyMethod = Annotated[InstanceOf[Method], BeforeValidator(lambda choice: choose("method", choice, METHODS))]
