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
    """Overrides any of the stages. Giving it a `name` makes it available to recipes and configs."""

    name: ClassVar[str]
    allocates: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    def restructure(self, model: Model, settings: Mapping[str, Settings], target: Target) -> Model:
        """`extend`, for any target. No runtime has the nodes that methods add."""
        return self.extend(model, settings) if target.unrestricted else model

    def extend(self, model: Model, settings: Mapping[str, Settings]) -> Model:
        """Before quantizers are placed for the generic target: the same function, with nodes to fill in."""
        return model

    def rewrite(self, task: Task) -> Model:
        """Before ranges are chosen: a float model that computes the same. Its graph may only gain biases."""
        return task.model

    def allocate(self, task: Task, settled: Container[tuple[str, str]]) -> Overrides:
        """If it `allocates`: overrides that take its place in the recipe, for no `settled` node and field."""
        return {}

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        """After ranges are chosen: rounds or corrects the weights."""
        return sim


AnyMethod = Annotated[InstanceOf[Method], BeforeValidator(lambda choice: choose("method", choice, METHODS))]
