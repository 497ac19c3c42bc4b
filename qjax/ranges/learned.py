"""Ranges learned by gradient descent on the simulated model, with the weights frozen."""

from typing import ClassVar

from qjax.ranges.calibrated import MSE
from qjax.ranges.ruled import ruled_ranges
from qjax.ranges.task import AnyRangePass, RangePass, Ranges, Task
from qjax.training.settings import Learning
from qjax.training.trainer import train


class Learned(Learning, RangePass):
    """Learns every scale and zero point, starting from another pass. `Learning` has the other options."""

    name = "learned"
    rereads_data: ClassVar[bool] = True

    start: AnyRangePass = MSE(weights=True)

    def __call__(self, task: Task) -> Ranges:
        task.data.keep()
        ruled = ruled_ranges(task)
        start = task.replace(plan=task.plan.replace(pinned=task.plan.pinned.union(ruled)))
        sim = start.simulate({**self.start(task), **ruled})
        return train(sim, task.model, task.data, self, task.seed).params["ranges"]
