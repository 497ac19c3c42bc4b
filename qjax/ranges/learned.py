"""Ranges learned by gradient descent on the simulated model, with the weights frozen."""

from typing import ClassVar

from qjax.ranges.calibrated import DEFAULT_PASS
from qjax.ranges.ruled import ruled_ranges
from qjax.ranges.task import AnyRangePass, RangePass, Ranges, Task
from qjax.training.settings import Learning
from qjax.training.trainer import train


class Learned(Learning, RangePass):
    """Learns every scale and zero point by gradient descent on the simulation, with the weights frozen.

    Attributes:
        start: The range pass to start from, or its name.
    """

    name = "learned"
    rereads_data: ClassVar[bool] = True

    start: AnyRangePass = DEFAULT_PASS

    def __call__(self, task: Task) -> Ranges:
        task.data.keep()
        ruled = ruled_ranges(task)
        start = task.replace(plan=task.plan.replace(pinned=task.plan.pinned.union(ruled)))
        sim = start.simulate({**self.start(task), **ruled})
        return train(sim, task.model, task.data, self, task.seed).params["ranges"]
