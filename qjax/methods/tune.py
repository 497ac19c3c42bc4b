"""A short distillation of the whole network on calibration data."""

from pydantic import NonNegativeFloat, PositiveInt

from qjax.methods.method import Method
from qjax.ranges.task import Task
from qjax.readings.simulated import SimulatedModel
from qjax.training.settings import Train
from qjax.training.trainer import train


class Tune(Train, Method):
    """Learns ranges and biases after the weights have been rounded, and changes a code only under pressure.

    It is a short distillation of the whole network (Hubara et al. 2020, arXiv 2006.10518). It takes the
    options of `Train`, but reads the calibration data alone.
    """

    name = "tune"

    steps: PositiveInt = 300
    learning_rate: NonNegativeFloat | None = 3e-3
    scale_rate: NonNegativeFloat = 3e-3
    keep_codes: bool = True

    def refine(self, sim: SimulatedModel, task: Task) -> SimulatedModel:
        # Its options are for this run alone, and do not stay with the model.
        return SimulatedModel(sim.plan, train(sim, task.model, task.data, self, task.seed).params)
