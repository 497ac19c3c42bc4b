"""The contract of a range pass."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
from pydantic import BeforeValidator

from qjax.batching.batches import Batches
from qjax.errors import QjaxError, unknown
from qjax.graph.deferred import OnDemand, any_deferred
from qjax.options import Options, choose
from qjax.progress import track
from qjax.ranges.known import fed_back_ranges, with_what_is_known
from qjax.readings import streamed
from qjax.readings.model import Model, stored_constants
from qjax.readings.plan import Plan
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams, Scheme, scaling
from qjax.training.rules import carrying
from qjax.training.settings import Train

# By tensor: bounds (scalars, or arrays at the scheme's granularity), or finished parameters.
Ranges = Mapping[str, tuple[Any, Any] | QuantParams]


@dataclass(frozen=True, eq=False)
class Task:
    """What a range pass or a method is given.

    Attributes:
        model: The float model after folding, whose tensors are the ones to quantize.
        source: The model as it was given to `quantize`, batch norms included.
        seed: The seed that was given to `quantize`.
    """

    model: Model
    plan: Plan
    source: Model
    calibration: Batches | None = None
    seed: int = 0
    # The ranges that the user fixed, by tensor. They replace whatever a pass returns for those.
    pins: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def schemes(self) -> Mapping[str, Scheme]:
        """The scheme of every tensor that has a range of its own, weights included."""
        return self.plan.schemes

    @property
    def streams(self) -> bool:
        return any_deferred(self.model.stored)

    @cached_property
    def activations(self) -> tuple[str, ...]:
        """The tensors that a pass must give ranges for. Weights default to their minimum and maximum."""
        return tuple(name for name in self.schemes if not self.model.graph.is_constant(name))

    @cached_property
    def weights(self) -> OnDemand:
        """The values of the quantized constants, by tensor name."""
        return OnDemand({name: x for name, x in stored_constants(self.model).items() if name in self.schemes})

    @property
    def data(self) -> Batches:
        """The calibration data. Iterating over it gives one `Batch` after another."""
        if self.calibration is None:
            raise QjaxError(
                "This recipe needs calibration data. Without any, use static or propagate ranges, and no "
                "method that reads data."
            )
        return self.calibration

    def simulate(self, ranges: Ranges) -> SimulatedModel:
        """Builds the simulation that some ranges would give.

        Args:
            ranges: By tensor, `QuantParams` or `(lo, hi)`, as scalars or with an entry for each scale. They
                must cover `activations`. A weight that is left out gets its minimum and maximum.

        Returns:
            The simulation.
        """
        for name in ranges:
            if name not in self.model.graph.tensors:
                raise unknown("tensor in a range pass's result:", name, self.schemes)
        ranges = {**ranges, **self.pins}
        if missing := [name for name in self.activations if name not in ranges]:
            raise QjaxError(f"The range pass gave no range for {missing}. It must cover task.activations.")
        names = track(self.schemes, "Finding scales", len(self.schemes)) if self.streams else self.schemes
        params = {
            name: self._params(name, ranges[name] if name in ranges else self.extremes(name))
            for name in names
        }
        tied = {*self.plan.tied, *self.plan.tied.values()}
        found = {name: ranges[name] if name in ranges else self.extremes(name) for name in tied}
        params |= {name: self._params(name, own) for name, own in fed_back_ranges(self.plan, found).items()}
        params, fills = with_what_is_known(self.model, self.plan, params, ranges)
        params |= {name: params[source] for name, source in self.plan.tied.items()}
        weights = self.model.stored | jax.device_put(fills)
        sim = SimulatedModel(self.plan, {"weights": weights, "ranges": params})
        # Passes and methods choose ranges, so none may follow its weights yet.
        return (
            carrying(sim, Train(weight_ranges="learned")) if sim.rules().ranges_that_are("derived") else sim
        )

    def extremes(self, weight: str) -> tuple[np.ndarray, np.ndarray]:
        """A weight's minimum and maximum at its scheme's granularity, or the bounds of its scale rule."""
        lo, hi = streamed.observe(self.schemes[weight], self.weights.stored[weight])
        reach = np.maximum(np.abs(lo), np.abs(hi))
        # An all-zero channel could take any scale. A fine one keeps its bias, which is all that it has.
        fills = reach.any() and scaling.holds_zero(self.schemes[weight])
        return lo, np.where(reach == 0, reach[reach > 0].min(initial=1), hi) if fills else hi

    def replace(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)

    def _params(self, name: str, found: tuple[Any, Any] | QuantParams) -> QuantParams:
        scheme = self.schemes[name]
        if not isinstance(found, QuantParams) and (not np.iterable(found) or len(found) != 2):
            raise QjaxError(f"The range of {name!r} must be (lo, hi) or QuantParams, not {found!r:.60}.")
        try:
            params = found if isinstance(found, QuantParams) else scheme.params(*found)
        except QjaxError as error:
            raise QjaxError(f"Tensor {name!r}: {error}") from None
        shape = params.scale.shape
        if name in self.weights or scheme.granularity == "tensor":
            spec = jax.ShapeDtypeStruct(np.shape(self.weights.stored.get(name, 0)), np.float32)
            shape = jax.eval_shape(scheme.observe, spec)[0].shape
        if params.scale.shape not in (shape, ()):
            raise QjaxError(
                f"Tensor {name!r} needs ranges of shape {shape} for {scheme.name}, not {params.scale.shape}."
            )
        return QuantParams(
            scheme, *(np.broadcast_to(part, shape) for part in (params.scale, params.zero_point))
        )


PASSES: dict[str, Callable[..., "RangePass"]] = {}


class RangePass(Options):
    """A pass with options. Giving it a `name` makes it available to recipes and configs by that name."""

    name: ClassVar[str]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" in vars(cls):
            PASSES[cls.name] = cls

    @property
    def rereads_data(self) -> bool:
        """Whether it goes over the calibration data more than once."""
        return False

    def __call__(self, task: Task) -> Ranges:
        raise NotImplementedError


AnyRangePass = Annotated[
    Callable[[Task], Ranges], BeforeValidator(lambda choice: choose("range pass", choice, PASSES))
]
